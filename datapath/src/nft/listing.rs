//! Reading our table from the kernel, which is asked for that table alone. Everything here blocks, and
//! acts on the thread's namespace.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use anyhow::Context;
use nix::libc::{NFT_MSG_GETOBJ, NFT_SET_ELEM_INTERVAL_END};

use super::attribute::{data, element, object, rule, set};
use super::contents::Contents;
use super::wire::{self, Attributes, Ruleset};
use super::{DIGEST_CHAIN, FAMILY, our_table};

/// The numbers that `nft` gives to the types `ipv4_addr` and `ifname`.
const IPV4_ADDRESS: u32 = 7;
const LINK_NAME: u32 = 41;

/// Enough to tell that a table is an old version, or has been changed.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Fingerprint {
    /// Of its description. `None` if it has been changed since we wrote it.
    pub(super) digest: Option<String>,
    pub(super) rules: usize,
    pub(super) elements: usize,
}

impl Fingerprint {
    /// Whether both are as we wrote them, and differ at most in their sets' elements.
    pub(super) fn has_frame_of(&self, other: &Self) -> bool {
        let [own, others] = [self, other].map(|table| Some(table.digest.as_ref()?.split_once('-')?.0));
        own.is_some() && own == others
    }
}

/// The table as the kernel has it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Listing {
    pub fingerprint: Fingerprint,
    /// The entries of its maps from link names to addresses.
    pub mappings: BTreeMap<String, Ipv4Addr>,
    /// The members of its sets of single IPv4 addresses, by the set's name.
    pub(super) addresses: BTreeMap<String, BTreeSet<Ipv4Addr>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Count {
    pub packets: u64,
    pub bytes: u64,
}

impl Listing {
    pub fn has_rules(&self) -> bool {
        self.fingerprint.rules > 0
    }

    pub fn has_elements(&self) -> bool {
        self.fingerprint.elements > 0
    }

    pub fn addresses_in(&self, set: &str) -> BTreeSet<Ipv4Addr> {
        self.addresses.get(set).cloned().unwrap_or_default()
    }

    fn add_set(&mut self, declaration: &Attributes, members: &[Attributes]) {
        self.fingerprint.elements += members.iter().filter(|member| !ends_a_range(member)).count();
        let address =
            |member: &Attributes, part| <[u8; 4]>::try_from(value(member, part)).ok().map(Ipv4Addr::from);
        let number = |kind| declaration.number(kind).unwrap_or_default();
        match [set::KEY_TYPE, set::DATA_TYPE, set::FLAGS].map(number) {
            [LINK_NAME, IPV4_ADDRESS, _] => self.mappings.extend(members.iter().filter_map(|member| {
                let link = wire::text(&value(member, element::KEY))?.to_owned();
                Some((link, address(member, element::DATA)?))
            })),
            [IPV4_ADDRESS, 0, 0] => {
                let name = declaration.text(set::NAME).unwrap_or_default().to_owned();
                self.addresses.insert(
                    name,
                    members.iter().filter_map(|member| address(member, element::KEY)).collect(),
                );
            }
            _ => {}
        }
    }
}

pub(super) fn list() -> anyhow::Result<Option<Listing>> {
    let read = Ruleset::open().and_then(|ruleset| Contents::read(&ruleset));
    let Some(contents) = read.context("cannot read the nftables table")? else { return Ok(None) };
    let (mut listing, if_unchanged) = (Listing::default(), format!(" {}", contents.digest()));
    for rule in &contents.rules {
        if rule.text(rule::CHAIN) == Some(DIGEST_CHAIN) {
            let digest = comment(rule).and_then(|comment| comment.strip_suffix(&if_unchanged));
            listing.fingerprint.digest = digest.map(str::to_owned);
        } else {
            listing.fingerprint.rules += 1;
        }
    }
    contents.sets.iter().for_each(|(set, members)| listing.add_set(set, members));
    Ok(Some(listing))
}

/// Our named counters.
pub fn counters() -> anyhow::Result<BTreeMap<String, Count>> {
    let read = |counter: Attributes| Some((counter.text(object::NAME)?.to_owned(), read_count(&counter)?));
    let filter = our_table().with_number(object::TYPE, object::COUNTER);
    let counters = Ruleset::open()?.dump(NFT_MSG_GETOBJ, FAMILY, filter, read);
    Ok(counters.context("cannot read the nftables counters")?.into_iter().collect())
}

/// One of them. It is zero if there is none.
pub fn counter(ruleset: &Ruleset, name: &str) -> anyhow::Result<Count> {
    let which = our_table().with_text(object::NAME, name).with_number(object::TYPE, object::COUNTER);
    let found = ruleset.get(NFT_MSG_GETOBJ, FAMILY, which).context("cannot read an nftables counter")?;
    Ok(found.as_ref().and_then(read_count).unwrap_or_default())
}

fn read_count(counter: &Attributes) -> Option<Count> {
    let data = counter.nested(object::DATA);
    Some(Count {
        packets: data.long_number(object::COUNTER_PACKETS)?,
        bytes: data.long_number(object::COUNTER_BYTES)?,
    })
}

pub fn comment(rule: &Attributes) -> Option<&str> {
    let (_, text) = wire::user_data(rule.get(rule::USER_DATA)?).find(|(kind, _)| *kind == rule::COMMENT)?;
    wire::text(text)
}

/// The bytes of an element's key or data.
pub(super) fn value(member: &Attributes, part: u16) -> Vec<u8> {
    member.nested(part).nested(data::VALUE).0
}

/// The kernel keeps a range as two elements.
pub(super) fn ends_a_range(member: &Attributes) -> bool {
    member.number(element::FLAGS).is_some_and(|flags| flags & NFT_SET_ELEM_INTERVAL_END as u32 != 0)
}
