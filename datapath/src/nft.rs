//! Our one nftables table in a namespace: described whole, and replaced in one transaction.

mod memory;

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Write;
use std::process::{Command, Stdio};

use anyhow::Context;
use nftables::helper::{self, DEFAULT_NFT, NftablesError};
use serde_json::{Value, json};

pub use memory::Memory;

const FAMILY: &str = "inet";
pub const NAME: &str = "static-egress";

#[derive(Clone, Default, PartialEq, Hash)]
pub struct Table {
    counters: Vec<String>,
    sets: Vec<Set>,
    chains: Vec<Chain>,
}

impl std::fmt::Debug for Table {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.fingerprint().fmt(f)
    }
}

#[derive(Clone, PartialEq, Hash)]
struct Set {
    /// `set` or `map`.
    kind: &'static str,
    name: &'static str,
    declaration: Value,
    elements: Vec<Value>,
}

#[derive(Clone, PartialEq, Hash)]
pub struct Chain {
    pub name: &'static str,
    pub kind: &'static str,
    pub hook: &'static str,
    pub priority: i32,
    pub policy: &'static str,
    /// Each is a list of statements.
    pub rules: Vec<Vec<Value>>,
}

/// Enough to tell that a table is an old version, or that rules or elements came or went.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Fingerprint {
    /// How many rules carry each comment. Ours carry the digest of their table.
    rules: BTreeMap<String, usize>,
    elements: usize,
}

/// The table as the kernel has it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Listing {
    pub fingerprint: Fingerprint,
    /// The entries of its maps.
    pub mappings: BTreeMap<String, String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Count {
    pub packets: u64,
    pub bytes: u64,
}

impl Listing {
    pub fn has_rules(&self) -> bool {
        !self.fingerprint.rules.is_empty()
    }
}

impl Table {
    /// Keeps its count when the table is applied again.
    pub fn counter(self, name: &str) -> Self {
        self.counters([name.to_owned()])
    }

    pub fn counters(mut self, names: impl IntoIterator<Item = String>) -> Self {
        self.counters.extend(names);
        self
    }

    pub fn set(self, name: &'static str, of: Value, elements: impl Iterator<Item = Value>) -> Self {
        self.declare("set", name, json!({"type": of}), elements)
    }

    /// The ranges must not overlap.
    pub fn ranges(self, name: &'static str, of: &str, ranges: impl Iterator<Item = ipnet::IpNet>) -> Self {
        let elements = ranges.map(words::prefix);
        self.declare("set", name, json!({"type": of, "flags": ["interval"]}), elements)
    }

    pub fn map(
        self,
        name: &'static str,
        (from, to): (&str, &str),
        entries: impl Iterator<Item = (String, String)>,
    ) -> Self {
        let elements = entries.map(|entry| json!(entry));
        self.declare("map", name, json!({"type": from, "map": to}), elements)
    }

    fn declare(
        mut self,
        kind: &'static str,
        name: &'static str,
        declaration: Value,
        elements: impl Iterator<Item = Value>,
    ) -> Self {
        let elements = elements.collect();
        self.sets.push(Set { kind, name, declaration, elements });
        self
    }

    pub fn chain(mut self, chain: Chain) -> Self {
        self.chains.push(chain);
        self
    }

    fn digest(&self) -> String {
        let mut hasher = DefaultHasher::new();
        self.hash(&mut hasher);
        format!("{:016x}", hasher.finish())
    }

    pub fn fingerprint(&self) -> Fingerprint {
        let rules = self.chains.iter().map(|chain| chain.rules.len()).sum();
        Fingerprint {
            rules: BTreeMap::from([(self.digest(), rules)]),
            elements: self.sets.iter().map(|set| set.elements.len()).sum(),
        }
    }

    /// What [`list`] would return once this table is applied.
    pub fn listing(&self) -> Listing {
        let entries = self.sets.iter().flat_map(|set| &set.elements);
        Listing { fingerprint: self.fingerprint(), mappings: entries.filter_map(read_mapping).collect() }
    }

    /// Flushes rather than deletes: a deleted chain stays hooked, and empty, for a moment after
    /// the transaction, and its policy would drop live traffic.
    fn apply(&self) -> anyhow::Result<()> {
        let digest = self.digest();
        let mut commands = vec![json!({"add": the_table()}), json!({"flush": the_table()})];
        for name in &self.counters {
            commands.push(json!({"add": {"counter": member([&json!({"name": name})])}}));
        }
        for set in &self.sets {
            let name = json!({"name": set.name});
            commands.push(json!({"add": {set.kind: member([&name, &set.declaration])}}));
            commands.push(json!({"flush": {set.kind: member([&name])}}));
            if !set.elements.is_empty() {
                let elements = json!({"elem": set.elements});
                commands.push(json!({"add": {"element": member([&name, &elements])}}));
            }
        }
        for Chain { name, kind, hook, priority, policy, rules } in &self.chains {
            let chain = json!({"name": name, "type": kind, "hook": hook, "prio": priority, "policy": policy});
            commands.push(json!({"add": {"chain": member([&chain])}}));
            for statements in rules {
                let rule = json!({"chain": name, "expr": statements, "comment": digest});
                commands.push(json!({"add": {"rule": member([&rule])}}));
            }
        }
        run(&commands).map(drop)
    }
}

pub fn delete() -> anyhow::Result<()> {
    run(&[json!({"add": the_table()}), json!({"delete": the_table()})]).map(drop)
}

fn list() -> anyhow::Result<Option<Listing>> {
    Ok(query(&["list", "table", FAMILY, NAME])?.as_ref().map(read_listing))
}

/// No rule may refer to them any more.
pub fn delete_counters(names: &[String]) -> anyhow::Result<()> {
    let delete = |name| json!({"delete": {"counter": member([&json!({"name": name})])}});
    run(&Vec::from_iter(names.iter().map(delete))).map(drop)
}

/// Our named counters.
pub fn counters() -> anyhow::Result<BTreeMap<String, Count>> {
    Ok(read_counters(&query(&["list", "counters", "table", FAMILY, NAME])?.unwrap_or_default()))
}

/// `None` if there is no such object. Untyped: the crate cannot parse all that `nft` prints.
pub fn query(command: &[&str]) -> anyhow::Result<Option<Value>> {
    match helper::get_current_ruleset_raw(DEFAULT_NFT, command) {
        Ok(text) => serde_json::from_str(&text).map(Some).context("nft printed invalid JSON"),
        Err(NftablesError::NftFailed { stderr, .. }) if stderr.contains("No such file or directory") => {
            Ok(None)
        }
        Err(NftablesError::NftFailed { stderr, .. }) => anyhow::bail!("nft failed: {}", stderr.trim()),
        Err(error) => Err(error.into()),
    }
}

/// The objects of one kind in a reply.
pub fn objects<'a>(reply: &'a Value, kind: &'a str) -> impl Iterator<Item = &'a Value> {
    reply["nftables"].as_array().into_iter().flatten().filter_map(move |object| object.get(kind))
}

fn read_listing(reply: &Value) -> Listing {
    let mut listing = Listing::default();
    for rule in objects(reply, "rule") {
        let comment = rule["comment"].as_str().unwrap_or_default().to_owned();
        *listing.fingerprint.rules.entry(comment).or_default() += 1;
    }
    let sets = objects(reply, "set").chain(objects(reply, "map"));
    for elements in sets.filter_map(|set| set["elem"].as_array()) {
        listing.fingerprint.elements += elements.len();
        listing.mappings.extend(elements.iter().filter_map(read_mapping));
    }
    listing
}

fn read_counters(reply: &Value) -> BTreeMap<String, Count> {
    let read = |counter: &Value| {
        let count = Count { packets: counter["packets"].as_u64()?, bytes: counter["bytes"].as_u64()? };
        Some((counter["name"].as_str()?.to_owned(), count))
    };
    objects(reply, "counter").filter_map(read).collect()
}

fn read_mapping(element: &Value) -> Option<(String, String)> {
    Some((element[0].as_str()?.to_owned(), element[1].as_str()?.to_owned()))
}

/// One transaction. Returns what `nft` printed.
pub fn run(commands: &[Value]) -> anyhow::Result<String> {
    let batch = json!({"nftables": commands}).to_string();
    // The crate would let nft write its complaint into our log, as plain text.
    let mut command = Command::new("nft");
    command.args(["-j", "-f", "-"]).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut nft = command.spawn().context("cannot run nft")?;
    let sent = nft.stdin.take().map(|mut input| input.write_all(batch.as_bytes()));
    let output = nft.wait_with_output()?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    let first_line = complaint.trim().lines().next().unwrap_or_default();
    anyhow::ensure!(output.status.success(), "nft failed ({}): {first_line}", output.status);
    sent.transpose().context("cannot write to nft")?;
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

fn the_table() -> Value {
    json!({"table": {"family": FAMILY, "name": NAME}})
}

/// An object in our table, with the fields of all `parts`.
fn member<const N: usize>(parts: [&Value; N]) -> Value {
    let place = json!({"family": FAMILY, "table": NAME});
    let fields = [&place].into_iter().chain(parts).filter_map(Value::as_object).flatten();
    fields.map(|(key, value)| (key.clone(), value.clone())).collect()
}

/// The words that rules are written in.
pub mod words {
    use serde::Serialize;
    use serde_json::{Value, json};

    pub const RAW: i32 = -300;
    pub const MANGLE: i32 = -150;
    pub const FILTER: i32 = 0;
    pub const SOURCE_NAT: i32 = 100;
    /// Sees packets as they will leave.
    pub const AFTER_NAT: i32 = 200;

    pub fn meta(key: &str) -> Value {
        json!({"meta": {"key": key}})
    }

    pub fn ct(key: &str) -> Value {
        json!({"ct": {"key": key}})
    }

    pub fn field(protocol: &str, field: &str) -> Value {
        json!({"payload": {"protocol": protocol, "field": field}})
    }

    pub fn prefix(range: impl Into<ipnet::IpNet>) -> Value {
        let range = range.into();
        json!({"prefix": {"addr": range.network(), "len": range.prefix_len()}})
    }

    pub fn is(left: Value, right: impl Serialize) -> Value {
        json!({"match": {"op": "==", "left": left, "right": right}})
    }

    pub fn is_not(left: Value, right: impl Serialize) -> Value {
        json!({"match": {"op": "!=", "left": left, "right": right}})
    }

    pub fn has_flag(left: Value, flags: impl Serialize) -> Value {
        json!({"match": {"op": "in", "left": left, "right": flags}})
    }

    pub fn assign(key: Value, value: Value) -> Value {
        json!({"mangle": {"key": key, "value": value}})
    }

    pub fn count(counter: &str) -> Value {
        json!({"counter": counter})
    }

    /// One lookup, however many counters there are. A key that has none ends the rule.
    pub fn count_by(key: Value, counters: impl Iterator<Item = (String, String)>) -> Value {
        json!({"counter": {"map": {"key": key, "data": {"set": Vec::from_iter(counters)}}}})
    }

    /// A statement with no arguments, such as `accept`, `drop`, `counter` or `notrack`.
    pub fn then(statement: &str) -> Value {
        json!({statement: null})
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::btree_map;
    use proptest::prelude::*;

    use super::*;
    use crate::model;

    proptest! {
        #![proptest_config(model::config())]

        #[test]
        fn a_listing_is_read_back(
            mappings in btree_map(".*", ".*", 0..5),
            rules in btree_map(".*", 1usize..4, 0..3),
            counters in btree_map(".*", any::<(u64, u64)>().prop_map(|(packets, bytes)| Count { packets, bytes }), 0..3),
            members in 0usize..5,
        ) {
            let mut all = vec![
                json!({"metainfo": {}}),
                json!({"map": {"elem": Vec::from_iter(&mappings)}}),
                json!({"set": {"elem": vec!["10.0.0.1"; members]}}),
                json!({"set": {"name": "empty"}}),
            ];
            all.extend(rules.iter().flat_map(|(comment, count)| vec![json!({"rule": {"comment": comment}}); *count]));
            all.extend(counters.iter().map(|(name, count)| json!({"counter": {"name": name, "packets": count.packets, "bytes": count.bytes}})));
            let reply = json!({"nftables": all});
            let fingerprint = Fingerprint { rules, elements: mappings.len() + members };
            prop_assert_eq!(read_listing(&reply), Listing { fingerprint, mappings });
            prop_assert_eq!(read_counters(&reply), counters);
        }

        #[test]
        fn nonsense_is_never_taken_for_a_table_of_ours(reply in model::nft_nonsense()) {
            prop_assert_ne!(read_listing(&reply).fingerprint, Table::default().fingerprint());
            read_counters(&reply);
        }
    }
}
