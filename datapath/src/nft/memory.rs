//! Reading our table is much of what a look at a namespace costs. The kernel numbers each change to a
//! namespace's rules, so a listing holds until that number moves.

use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Context;
use nix::libc::{NFPROTO_UNSPEC, NFT_MSG_GETGEN};

use super::attribute::GENERATION;
use super::wire::{Attributes, Ruleset};
use super::{Listing, Transaction};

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
        let generation = generation(&Ruleset::open()?)?;
        match &*seen {
            Some(seen) if seen.generation == generation => Ok(seen.listing.clone()),
            _ if generation == FIRST_GENERATION => Ok(None),
            _ => Ok(seen.insert(Seen { generation, listing: super::listing::list()? }).listing.clone()),
        }
    }

    /// `listing` is what the transaction makes. Blocks, and acts on the thread's namespace.
    ///
    /// Returns its socket. To close that blocks until the kernel has freed the old rules, which takes far longer than the change.
    pub(crate) fn apply(&self, transaction: &Transaction, listing: Listing) -> anyhow::Result<Ruleset> {
        let mut seen = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let ruleset = Ruleset::open()?;
        let before = generation(&ruleset)?;
        let present = seen.take().filter(|seen| seen.generation == before).and_then(|seen| seen.listing);
        match present.is_some_and(|present| present.fingerprint.has_frame_of(&listing.fingerprint)) {
            true => transaction.commit_sets(&ruleset)?,
            false => transaction.commit(&ruleset)?,
        }
        let after = generation(&ruleset)?;
        // Unless someone else's change came in between.
        *seen =
            (after == before.wrapping_add(1)).then_some(Seen { generation: after, listing: Some(listing) });
        Ok(ruleset)
    }
}

fn generation(ruleset: &Ruleset) -> anyhow::Result<u32> {
    let reply = ruleset.get(NFT_MSG_GETGEN, NFPROTO_UNSPEC, Attributes::default());
    let number =
        reply.context("cannot ask the kernel about nftables")?.and_then(|found| found.number(GENERATION));
    number.context("the kernel did not number its nftables rules")
}
