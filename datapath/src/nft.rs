//! Our one nftables table in a namespace: described whole, and brought up to date in one transaction.
//!
//! A [`Table`] is written in [`syntax`]. The `compiler` turns it into netlink messages, and a [`Listing`] is what
//! the kernel has now.

pub mod attribute;
mod compiler;
mod contents;
pub mod expiring;
pub mod learned;
mod listing;
mod memory;
pub mod syntax;
mod table;
pub mod wire;

use anyhow::Context;
use nix::libc::{NFPROTO_INET, NFT_MSG_DELOBJ, NFT_MSG_DELTABLE, NFT_MSG_NEWTABLE};
use rtnetlink::packet_core::NLM_F_CREATE;

use attribute::object;
pub use compiler::{Transaction, Uncompilable};
pub use contents::{EXPIRING, LEARNED, METER};
pub use listing::{Count, Listing, comment, counter, counters};
pub use memory::Memory;
pub use table::{Chain, Table};
use wire::{Attributes, Message, Ruleset};

const FAMILY: i32 = NFPROTO_INET;
pub const NAME: &str = "static-egress";
/// No packet comes to this chain. Its one rule's comment has the digests of the table's description and of its contents.
const DIGEST_CHAIN: &str = "digest";

pub fn delete() -> anyhow::Result<()> {
    // Made first, so that it is no error if it has gone.
    commit(
        &Ruleset::open()?,
        &[
            Message::new(NFT_MSG_NEWTABLE, FAMILY, NLM_F_CREATE, our_table()),
            Message::new(NFT_MSG_DELTABLE, FAMILY, 0, our_table()),
        ],
    )
}

/// No rule may refer to them any more.
pub fn delete_counters(names: &[String]) -> anyhow::Result<()> {
    let delete = |name: &String| {
        let counter = our_table().with_text(object::NAME, name).with_number(object::TYPE, object::COUNTER);
        Message::new(NFT_MSG_DELOBJ, FAMILY, 0, counter)
    };
    commit(&Ruleset::open()?, &Vec::from_iter(names.iter().map(delete)))
}

fn commit<'a>(ruleset: &Ruleset, changes: impl IntoIterator<Item = &'a Message>) -> anyhow::Result<()> {
    ruleset.commit(changes).context("the kernel refused the nftables transaction")
}

fn our_table() -> Attributes {
    Attributes::default().with_text(attribute::TABLE, NAME)
}
