//! nftables' netlink messages. They are untyped, so that nothing in another program's rules can fail a
//! reading, and nothing of ours is lost when it is sent again.

use std::io::{self, ErrorKind};

use nix::libc::{NFNL_MSG_BATCH_BEGIN, NFNL_MSG_BATCH_END, NFNL_SUBSYS_NFTABLES};
use nix::sys::socket::{setsockopt, sockopt};
use rtnetlink::packet_core::{
    DefaultNla, Emitable, NLA_HEADER_SIZE, NLA_TYPE_MASK, NLM_F_ACK, NLM_F_DUMP, NetlinkDeserializable,
    NetlinkHeader, NetlinkSerializable,
};
use rtnetlink::sys::Socket;
use rtnetlink::sys::protocols::NETLINK_NETFILTER;

use super::attribute::LIST_ELEMENT;
use crate::netfilter;

/// A change to any table of the namespace interrupts a dump.
const DUMP_ATTEMPTS: usize = 20;
/// Family, version and resource id.
const HEADER_LENGTH: usize = 4;

/// A run of netlink attributes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Attributes(pub Vec<u8>);

impl Attributes {
    pub fn list<'a>(elements: impl IntoIterator<Item = &'a Self>) -> Self {
        elements.into_iter().fold(Self::default(), |list, element| list.with(LIST_ELEMENT, &element.0))
    }

    pub fn with(mut self, kind: u16, value: &[u8]) -> Self {
        let (attribute, start) = (DefaultNla::new(kind, value.to_vec()), self.0.len());
        self.0.resize(start + attribute.buffer_len(), 0);
        attribute.emit(&mut self.0[start..]);
        self
    }

    pub fn with_text(self, kind: u16, text: &str) -> Self {
        self.with(kind, &[text.as_bytes(), &[0]].concat())
    }

    pub fn with_number(self, kind: u16, number: u32) -> Self {
        self.with(kind, &number.to_be_bytes())
    }

    /// Only the attributes of the kinds that `keeps` accepts.
    pub fn filtered(&self, keeps: impl Fn(u16) -> bool) -> Self {
        let kept = self.iter().filter(|(kind, _)| keeps(*kind));
        kept.fold(Self::default(), |all, (kind, value)| all.with(kind, value))
    }

    fn iter(&self) -> impl Iterator<Item = (u16, &[u8])> {
        each_attribute(&self.0)
    }

    pub fn get(&self, kind: u16) -> Option<&[u8]> {
        self.iter().find(|(found, _)| *found == kind).map(|(_, value)| value)
    }

    /// The attributes inside one. There are none if it is absent.
    pub fn nested(&self, kind: u16) -> Self {
        Self(self.get(kind).unwrap_or_default().to_vec())
    }

    /// The elements of the list in one attribute.
    pub fn elements(&self, kind: u16) -> Vec<Self> {
        self.nested(kind).iter().map(|(_, element)| Self(element.to_vec())).collect()
    }

    pub fn text(&self, kind: u16) -> Option<&str> {
        text(self.get(kind)?)
    }

    pub fn number(&self, kind: u16) -> Option<u32> {
        self.get(kind)?.try_into().ok().map(u32::from_be_bytes)
    }

    pub fn long_number(&self, kind: u16) -> Option<u64> {
        self.get(kind)?.try_into().ok().map(u64::from_be_bytes)
    }
}

/// The kind and the value of each attribute of a run, up to the first that is not whole. `NlasIterator` makes several
/// calls for each, and a gateway node reads about 70 for every connection.
pub fn each_attribute(mut bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    std::iter::from_fn(move || {
        let [length, kind] = bytes.as_chunks().0.first_chunk()?.map(u16::from_ne_bytes);
        let value = bytes.get(NLA_HEADER_SIZE..length.into())?;
        bytes = bytes.get(usize::from(length).next_multiple_of(4)..).unwrap_or_default();
        Some((kind & NLA_TYPE_MASK, value))
    })
}

/// The text before the first zero byte.
pub fn text(bytes: &[u8]) -> Option<&str> {
    str::from_utf8(bytes.split(|byte| *byte == 0).next()?).ok()
}

/// The entries of the user data that `nft` keeps with a rule or a set, each with its type.
pub fn user_data(mut bytes: &[u8]) -> impl Iterator<Item = (u8, &[u8])> {
    std::iter::from_fn(move || {
        let ([kind, length], rest) = bytes.split_first_chunk()?;
        let value;
        (value, bytes) = rest.split_at_checked(usize::from(*length))?;
        Some((*kind, value))
    })
}

/// One entry of user data. `value` is at most 255 bytes long.
pub fn user_data_entry(kind: u8, value: &[u8]) -> Vec<u8> {
    [&[kind, value.len() as u8], value].concat()
}

/// What is read may be of any of netfilter's subsystems.
#[derive(Clone, Debug)]
pub struct Message {
    pub message_type: u16,
    family: u8,
    flags: u16,
    pub attributes: Attributes,
}

impl Message {
    /// `command` is one of `NFT_MSG_*`, and `family` one of `NFPROTO_*`.
    pub fn new(command: i32, family: i32, flags: u16, attributes: Attributes) -> Self {
        let message_type = (NFNL_SUBSYS_NFTABLES << 8 | command) as u16;
        Self { message_type, family: family as u8, flags, attributes }
    }

    fn batch_boundary(message_type: i32) -> Self {
        Self { message_type: message_type as u16, family: 0, flags: 0, attributes: Attributes::default() }
    }
}

impl NetlinkSerializable for Message {
    fn message_type(&self) -> u16 {
        self.message_type
    }

    fn buffer_len(&self) -> usize {
        HEADER_LENGTH + self.attributes.0.len()
    }

    fn serialize(&self, buffer: &mut [u8]) {
        // The resource id tells which subsystem a batch is for. Other messages ignore it.
        buffer[..HEADER_LENGTH].copy_from_slice(&[self.family, 0, 0, NFNL_SUBSYS_NFTABLES as u8]);
        buffer[HEADER_LENGTH..self.buffer_len()].copy_from_slice(&self.attributes.0);
    }
}

impl NetlinkDeserializable for Message {
    type Error = io::Error;

    fn deserialize(header: &NetlinkHeader, payload: &[u8]) -> io::Result<Self> {
        let ([family, ..], rest) =
            payload.split_first_chunk::<HEADER_LENGTH>().ok_or(ErrorKind::InvalidData)?;
        let attributes = Attributes(rest.to_vec());
        Ok(Self { message_type: header.message_type, family: *family, flags: header.flags, attributes })
    }
}

/// The nftables of the namespace in which this was opened. Its calls block.
pub struct Ruleset(Socket);

impl Ruleset {
    pub fn open() -> io::Result<Self> {
        Socket::new(NETLINK_NETFILTER).map(Self)
    }

    /// What `read` makes of each object that the kernel finds for `filter`.
    pub fn dump<T>(
        &self,
        command: i32,
        family: i32,
        filter: Attributes,
        read: impl Fn(Attributes) -> Option<T>,
    ) -> io::Result<Vec<T>> {
        let request = netfilter::encode(Message::new(command, family, 0, filter), NLM_F_DUMP);
        for _ in 0..DUMP_ATTEMPTS {
            let mut found = Vec::new();
            self.0.send(&request, 0)?;
            match netfilter::receive(&self.0, |reply: Message| found.extend(read(reply.attributes))) {
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                received => return received.map(|()| found),
            }
        }
        Err(io::Error::other("the nftables rules keep changing"))
    }

    /// The one object that `which` names.
    pub fn get(&self, command: i32, family: i32, which: Attributes) -> io::Result<Option<Attributes>> {
        let mut found = None;
        self.0.send(&netfilter::encode(Message::new(command, family, 0, which), NLM_F_ACK), 0)?;
        match netfilter::receive(&self.0, |reply: Message| found = Some(reply.attributes)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            received => received.map(|()| found),
        }
    }

    /// Makes all the changes or none.
    pub fn commit<'a>(&self, changes: impl IntoIterator<Item = &'a Message>) -> io::Result<()> {
        let [begin, end] = [NFNL_MSG_BATCH_BEGIN, NFNL_MSG_BATCH_END].map(Message::batch_boundary);
        let encode = |message: &Message| netfilter::encode(message.clone(), message.flags);
        let mut batch = encode(&begin);
        changes.into_iter().for_each(|change| batch.append(&mut encode(change)));
        batch.append(&mut encode(&end));
        setsockopt(&self.0, sockopt::SndBufForce, &batch.len())?;
        self.0.send(&batch, 0)?;
        // The kernel has done the work by now, and answers only what failed.
        self.0.set_non_blocking(true)?;
        let outcome = match netfilter::receive(&self.0, |_: Message| {}) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(()),
            received => received,
        };
        // More errors may follow the first.
        while outcome.is_err()
            && !self.0.recv_from_full().is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
        {}
        self.0.set_non_blocking(false)?;
        outcome
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::select;
    use rtnetlink::packet_core::NlasIterator;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::config())]

        #[test]
        fn attributes_are_read_back(name in "[a-z-]{0,9}", number: u32, bytes in vec(any::<u8>(), 0..9)) {
            let inner = Attributes::default().with_text(1, &name).with_number(2, number).with(3, &bytes);
            let outer = Attributes::default().with(7, &Attributes::list([&inner, &inner]).0);
            prop_assert_eq!(outer.elements(7), [inner.clone(), inner.clone()]);
            prop_assert_eq!((inner.text(1), inner.number(2), inner.get(3)), (Some(&*name), Some(number), Some(&*bytes)));
            prop_assert_eq!(inner.filtered(|kind| kind == 2), Attributes::default().with_number(2, number));
            let entries = [user_data_entry(4, &bytes), user_data_entry(0, &[])].concat();
            prop_assert_eq!(Vec::from_iter(user_data(&entries)), [(4, &*bytes), (0, &[][..])]);
        }

        #[test]
        fn any_bytes_give_the_attributes_that_the_library_finds(bytes in vec(select(&[0u8, 0, 0, 0, 3, 4, 5, 8, 0x80, 0xc0]), 0..40)) {
            let found = NlasIterator::new(&bytes).map_while(Result::ok).map(|found| (found.kind(), found.value().to_vec()));
            prop_assert_eq!(Vec::from_iter(each_attribute(&bytes).map(|(kind, value)| (kind, value.to_vec()))), Vec::from_iter(found));
        }

        #[test]
        fn nonsense_yields_no_more_than_it_holds(bytes in vec(0u8..12, 0..40)) {
            let attributes = Attributes(bytes.clone());
            prop_assert!(attributes.iter().map(|(_, value)| value.len()).sum::<usize>() <= bytes.len());
            prop_assert!(user_data(&bytes).map(|(_, value)| value.len()).sum::<usize>() <= bytes.len());
        }
    }
}
