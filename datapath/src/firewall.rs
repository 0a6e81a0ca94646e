//! Other software's forward chains. A packet must pass every one of them, so one that drops by
//! default needs accept rules of ours in it. Everything here blocks, and acts on the thread's namespace.

use std::collections::BTreeSet;
use std::process::Command;

use anyhow::{Context, ensure};
use serde_json::{Value, json};

use crate::nft::words::{is, meta, then};
use crate::{iptables, nft};

/// The link by which gateway traffic crosses the host.
pub const HOST_VETH: &str = "host-gateway";

const COMMENT: &str = nft::NAME;
const LEGACY_CHAIN: &str = "FORWARD";

#[derive(Clone, Debug, PartialEq)]
pub struct ForwardChain {
    pub place: Place,
    pub drops_by_default: bool,
    pub passes: BTreeSet<Pass>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Place {
    /// Which includes iptables-nft.
    Nftables {
        family: String,
        table: String,
        chain: String,
    },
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

    fn nft_match(self) -> Value {
        is(meta(if self == Self::FromGateway { "iifname" } else { "oifname" }), HOST_VETH)
    }

    /// As `iptables -S` prints it.
    fn legacy_rule(self) -> [&'static str; 9] {
        let flag = if self == Self::FromGateway { "-i" } else { "-o" };
        [LEGACY_CHAIN, flag, HOST_VETH, "-m", "comment", "--comment", COMMENT, "-j", "ACCEPT"]
    }
}

/// Reading a chain can be slow beside a large kube-proxy, so the caller may ask for fewer.
#[derive(Clone, Copy, PartialEq)]
pub enum Which {
    All,
    Dropping,
}

pub fn list(which: Which) -> anyhow::Result<Vec<ForwardChain>> {
    let mut chains = read_chains(&nft::query(&["list", "chains"])?.unwrap_or_default());
    chains.retain(|chain| which == Which::All || chain.drops_by_default);
    for found in &mut chains {
        if let Place::Nftables { family, table, chain } = &found.place {
            // As JSON, because a name may be one of nft's keywords.
            let request = json!({"list": {"chain": {"family": family, "table": table, "name": chain}}});
            let reply =
                nft::run(&[request]).with_context(|| format!("cannot list {family} {table} {chain}"))?;
            found.passes = read_passes(&serde_json::from_str(&reply).context("nft printed invalid JSON")?);
        }
    }
    if iptables::has_legacy_table("filter")? {
        chains.push(read_legacy(&iptables_legacy("-S", &[LEGACY_CHAIN])?));
    }
    Ok(chains)
}

/// At the end of the chain, so that what its owner drops on purpose is still dropped.
pub fn append(place: &Place, direction: Direction) -> anyhow::Result<()> {
    let Place::Nftables { family, table, chain } = place else {
        return iptables_legacy("-A", &direction.legacy_rule()).map(drop);
    };
    // The shape that iptables-nft writes, which refuses to list a table with anything else in it.
    let statements = [direction.nft_match(), then("counter"), then("accept")];
    let rule =
        json!({"family": family, "table": table, "chain": chain, "expr": statements, "comment": COMMENT});
    nft::run(&[json!({"add": {"rule": rule}})]).map(drop)
}

pub fn delete(place: &Place, pass: Pass) -> anyhow::Result<()> {
    let Place::Nftables { family, table, chain } = place else {
        return iptables_legacy("-D", &pass.direction.legacy_rule()).map(drop);
    };
    let rule = json!({"family": family, "table": table, "chain": chain, "handle": pass.handle});
    nft::run(&[json!({"delete": {"rule": rule}})]).map(drop)
}

fn iptables_legacy(verb: &str, arguments: &[&str]) -> anyhow::Result<String> {
    let output = Command::new("iptables-legacy").args(["-w", "10", verb]).args(arguments).output();
    let output = output.context("cannot run iptables-legacy")?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "iptables-legacy failed: {}", complaint.trim());
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

fn read_chains(reply: &Value) -> Vec<ForwardChain> {
    let read = |chain: &Value| {
        let text = |key: &str| chain[key].as_str().map(str::to_owned);
        let family = text("family").filter(|family| family == "ip" || family == "inet")?;
        Some(ForwardChain {
            place: Place::Nftables { family, table: text("table")?, chain: text("name")? },
            drops_by_default: chain["policy"] == "drop",
            passes: BTreeSet::new(),
        })
    };
    nft::objects(reply, "chain").filter(|chain| chain["hook"] == "forward").filter_map(read).collect()
}

fn read_passes(reply: &Value) -> BTreeSet<Pass> {
    let read = |rule: &Value| {
        let statements = rule["expr"].as_array()?;
        // iptables-restore turns our comment into an extension, whose text nft does not show.
        let is_comment = |statement: &Value| statement["xt"]["name"] == "comment";
        if rule["comment"] != COMMENT && !statements.iter().any(is_comment) {
            return None;
        }
        let effective =
            statements.iter().filter(|found| !is_comment(found) && found.get("counter").is_none());
        let is_ours = |direction: &Direction| effective.clone().eq(&[direction.nft_match(), then("accept")]);
        Some(Pass { direction: Direction::BOTH.into_iter().find(is_ours)?, handle: rule["handle"].as_u64()? })
    };
    nft::objects(reply, "rule").filter_map(read).collect()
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
