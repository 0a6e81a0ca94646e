//! Reading our table is much of what a look at a namespace costs. The kernel numbers each change to a
//! namespace's rules, so a listing holds until that number moves.

use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Context;
use netlink_packet_netfilter::nftables::{GenAttribute, GenMessage, NfTablesMessage};
use netlink_packet_netfilter::{NetfilterMessageInner, NetfilterProtoFamily};
use rtnetlink::packet_core::NLM_F_ACK;
use rtnetlink::sys::Socket;
use rtnetlink::sys::protocols::NETLINK_NETFILTER;

use super::wire::Ruleset;
use super::{Listing, Transaction};
use crate::netfilter;

/// Of a namespace that has never had a rule, as a new pod's.
const FIRST_GENERATION: u32 = 1;

/// What was last seen of our table in one namespace. Never use it for another.
#[derive(Clone, Default)]
pub struct Memory(Arc<Mutex<Option<Seen>>>);

struct Seen {
    generation: u32,
    listing: Option<Listing>,
}

impl Memory {
    /// Blocks, and acts on the thread's namespace.
    pub(crate) fn list(&self) -> anyhow::Result<Option<Listing>> {
        let mut seen = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let generation = Generations::open()?.current()?;
        match &*seen {
            Some(seen) if seen.generation == generation => Ok(seen.listing.clone()),
            _ if generation == FIRST_GENERATION => Ok(None),
            _ => Ok(seen.insert(Seen { generation, listing: super::listing::list()? }).listing.clone()),
        }
    }

    /// `listing` is what the transaction makes. Blocks, and acts on the thread's namespace.
    ///
    /// Returns its sockets. To close one blocks until the kernel has freed the old rules, which takes far longer than the change.
    pub(crate) fn apply(
        &self,
        transaction: &Transaction,
        listing: Listing,
    ) -> anyhow::Result<impl Send + use<>> {
        let mut seen = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let (generations, ruleset) = (Generations::open()?, Ruleset::open()?);
        let before = generations.current()?;
        let present = seen.take().filter(|seen| seen.generation == before).and_then(|seen| seen.listing);
        match present.is_some_and(|present| present.fingerprint.has_frame_of(&listing.fingerprint)) {
            true => transaction.commit_sets(&ruleset)?,
            false => transaction.commit(&ruleset)?,
        }
        let generation = before.wrapping_add(1);
        // Unless someone else's change came in between.
        *seen = (generations.current()? == generation).then_some(Seen { generation, listing: Some(listing) });
        Ok((generations, ruleset))
    }
}

struct Generations(Socket);

impl Generations {
    fn open() -> anyhow::Result<Self> {
        Ok(Self(Socket::new(NETLINK_NETFILTER)?))
    }

    fn current(&self) -> anyhow::Result<u32> {
        let (request, mut found) = (NfTablesMessage::GetGen(GenMessage { attributes: Vec::new() }), None);
        let asked =
            netfilter::ask(&self.0, NetfilterProtoFamily::Unspec, request.into(), NLM_F_ACK, |reply| {
                if let NetfilterMessageInner::NfTables(NfTablesMessage::NewGen(reply)) = reply {
                    found = reply.attributes.into_iter().find_map(|attribute| match attribute {
                        GenAttribute::Id(generation) => Some(generation),
                        _ => None,
                    });
                }
            });
        asked.context("cannot ask the kernel about nftables")?;
        found.context("the kernel did not number its nftables rules")
    }
}
