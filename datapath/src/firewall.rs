//! Other software's forward chains. A packet must pass every one of them, so one that drops by
//! default needs accept rules of ours in it.

mod nftables;

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::Context;

use crate::{Netns, iptables, nft};
pub use nftables::ChainName;
#[cfg(test)]
pub use nftables::Family;

/// The link by which gateway traffic crosses the host.
pub const HOST_VETH: &str = "host-gateway";

const COMMENT: &str = nft::NAME;
const LEGACY_CHAIN: &str = "FORWARD";
/// For a run of iptables-legacy, which may wait 10 s for its lock.
const LEGACY_DEADLINE: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, PartialEq)]
pub struct ForwardChain {
    pub place: Place,
    pub drops_by_default: bool,
    pub passes: BTreeSet<Pass>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Place {
    Nftables(ChainName),
    Legacy,
}

/// One of our accept rules.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Pass {
    pub direction: Direction,
    /// Tells copies apart: the rule's handle in nftables, and its line in iptables-legacy.
    pub handle: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Direction {
    FromGateway,
    ToGateway,
}

impl Direction {
    pub const BOTH: [Self; 2] = [Self::FromGateway, Self::ToGateway];

    /// As `iptables -S` prints it.
    fn legacy_rule(self) -> [&'static str; 9] {
        let flag = if self == Self::FromGateway { "-i" } else { "-o" };
        [LEGACY_CHAIN, flag, HOST_VETH, "-m", "comment", "--comment", COMMENT, "-j", "ACCEPT"]
    }
}

/// Which forward chains to read.
#[derive(Clone, Copy, PartialEq)]
pub enum Which {
    All,
    Dropping,
}

pub async fn list(netns: &Netns, which: Which) -> anyhow::Result<Vec<ForwardChain>> {
    let read = move || {
        let chains = nftables::list(which).context("cannot list the forward chains")?;
        Ok((chains, iptables::has_legacy_table("filter")?))
    };
    let (mut chains, has_legacy) = netns.run(read).await?;
    if has_legacy {
        chains.push(read_legacy(&iptables_legacy(netns, "-S", &[LEGACY_CHAIN]).await?));
    }
    Ok(chains)
}

/// Adds our rule at the end of the chain, so that what its owner drops on purpose is still dropped.
pub async fn append(netns: &Netns, place: Place, direction: Direction) -> anyhow::Result<()> {
    match place {
        Place::Nftables(chain) => netns.run(move || Ok(chain.append(direction)?)).await,
        Place::Legacy => iptables_legacy(netns, "-A", &direction.legacy_rule()).await.map(drop),
    }
}

pub async fn delete(netns: &Netns, place: Place, pass: Pass) -> anyhow::Result<()> {
    match place {
        Place::Nftables(chain) => netns.run(move || Ok(chain.delete(pass)?)).await,
        Place::Legacy => iptables_legacy(netns, "-D", &pass.direction.legacy_rule()).await.map(drop),
    }
}

async fn iptables_legacy(netns: &Netns, verb: &str, arguments: &[&str]) -> anyhow::Result<String> {
    let arguments = [&["-w", "10", verb], arguments].concat();
    netns.execute("iptables-legacy", &arguments, String::new(), LEGACY_DEADLINE).await
}

fn read_legacy(listing: &str) -> ForwardChain {
    let read = |(line, handle): (&str, u64)| {
        let words = line.strip_prefix("-A ")?.split_whitespace().map(|word| word.trim_matches('"'));
        let direction = Direction::BOTH.into_iter().find(|found| words.clone().eq(found.legacy_rule()))?;
        Some(Pass { direction, handle })
    };
    ForwardChain {
        place: Place::Legacy,
        drops_by_default: listing
            .lines()
            .any(|line| line.split_whitespace().eq(["-P", LEGACY_CHAIN, "DROP"])),
        passes: listing.lines().zip(0..).filter_map(read).collect(),
    }
}

#[cfg(test)]
mod tests;
