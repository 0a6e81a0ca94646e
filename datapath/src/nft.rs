//! Our one nftables table in a namespace: described whole, and replaced in one transaction.

pub mod attribute;
mod compiler;
mod contents;
mod listing;
mod memory;
pub mod syntax;
pub mod wire;

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use anyhow::Context;
use nftables::schema::{self, NfCmd, NfListObject};
use nftables::types::NfFamily;
use nix::libc::{NFPROTO_INET, NFT_MSG_DELOBJ, NFT_MSG_DELTABLE, NFT_MSG_NEWTABLE};
use rtnetlink::packet_core::NLM_F_CREATE;
use serde_json::{Value, json};

use attribute::object;
pub use compiler::Transaction;
pub use listing::{Count, Fingerprint, Listing, comment, counters};
pub use memory::Memory;
use syntax::Family;
use wire::{Attributes, Message, Ruleset};

use crate::{Ranges, Shared};

const FAMILY: i32 = NFPROTO_INET;
const FAMILY_NAME: &str = "inet";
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
    name: String,
    declaration: Value,
    elements: Elements,
}

/// A set's elements. As JSON each takes a kilobyte, so they are written out only when they are needed.
#[derive(Clone)]
struct Elements {
    count: usize,
    digest: u64,
    each: Arc<Each>,
}

type Each = dyn Fn(&mut dyn FnMut(Value)) + Send + Sync;

impl PartialEq for Elements {
    fn eq(&self, other: &Self) -> bool {
        self.digest == other.digest
    }
}

impl Hash for Elements {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.digest.hash(state);
    }
}

impl Elements {
    fn new<T: Hash + Send + Sync + 'static>(
        items: Shared<T>,
        belongs: impl Fn(&T) -> bool + Send + Sync + 'static,
        write: fn(&T) -> Value,
    ) -> Self {
        let mut hasher = DefaultHasher::new();
        let count = items.iter().filter(|item| belongs(item)).inspect(|item| item.hash(&mut hasher)).count();
        let each = move |take: &mut dyn FnMut(Value)| {
            items.iter().filter(|item| belongs(item)).map(write).for_each(take)
        };
        Self { count, digest: hasher.finish(), each: Arc::new(each) }
    }

    fn few(elements: impl Iterator<Item = Value>) -> Self {
        Self::new(elements.collect(), |_| true, Value::clone)
    }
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

impl Table {
    /// Keeps its count when the table is applied again.
    pub fn counter(self, name: &str) -> Self {
        self.counters([name.to_owned()])
    }

    pub fn counters(mut self, names: impl IntoIterator<Item = String>) -> Self {
        self.counters.extend(names);
        self
    }

    pub fn set(self, name: &str, of: Value, elements: impl Iterator<Item = Value>) -> Self {
        self.declare("set", name, json!({"type": of}), Elements::few(elements))
    }

    /// A set of those items that belong in it.
    pub fn long_set<T: Hash + Send + Sync + 'static>(
        self,
        name: &str,
        declaration: Value,
        items: &Shared<T>,
        belongs: impl Fn(&T) -> bool + Send + Sync + 'static,
        write: fn(&T) -> Value,
    ) -> Self {
        self.declare("set", name, declaration, Elements::new(items.clone(), belongs, write))
    }

    /// A set of the ranges of one family.
    pub fn ranges(self, name: &str, family: Family, ranges: &Ranges) -> Self {
        self.long_set(
            name,
            json!({"type": format!("ipv{}_addr", family.number()), "flags": ["interval"]}),
            ranges,
            move |range| range.addr().is_ipv4() == (family == Family::V4),
            |range| syntax::prefix(*range),
        )
    }

    pub fn map(
        self,
        name: &str,
        (from, to): (&str, &str),
        entries: impl Iterator<Item = (String, String)>,
    ) -> Self {
        let elements = Elements::few(entries.map(|entry| json!(entry)));
        self.declare("map", name, json!({"type": from, "map": to}), elements)
    }

    fn declare(mut self, kind: &'static str, name: &str, declaration: Value, elements: Elements) -> Self {
        self.sets.push(Set { kind, name: name.to_owned(), declaration, elements });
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
            elements: self.sets.iter().map(|set| set.elements.count).sum(),
        }
    }

    /// What the kernel would list once this table is applied.
    pub fn listing(&self) -> Listing {
        let mut listing = Listing { fingerprint: self.fingerprint(), ..Listing::default() };
        for Set { name, declaration, elements, .. } in &self.sets {
            if *declaration == json!({"type": "ifname", "map": "ipv4_addr"}) {
                (elements.each)(&mut |entry| {
                    let link_and_address = entry[0].as_str().zip(entry[1].as_str());
                    listing
                        .mappings
                        .extend(link_and_address.map(|(link, address)| (link.into(), address.into())));
                });
            } else if *declaration == json!({"type": "ipv4_addr"}) {
                let members = listing.addresses.entry(name.clone()).or_default();
                (elements.each)(&mut |member| {
                    members.extend(serde_json::from_value::<std::net::Ipv4Addr>(member))
                });
            }
        }
        listing
    }

    pub async fn compile(&self) -> anyhow::Result<Transaction> {
        compiler::compile(self).await
    }

    /// Whether [`Self::compile`] would return at once.
    pub fn is_compiled(&self) -> bool {
        compiler::has(self)
    }

    /// In nft's JSON, for a namespace that has no table yet.
    fn script(&self) -> String {
        let table = schema::Table { family: NfFamily::INet, name: NAME.into(), handle: None };
        let mut commands = vec![json!(NfCmd::Add(NfListObject::Table(table))).to_string()];
        let add = |kind: &str, object: Value| json!({"add": {kind: object}}).to_string();
        for name in &self.counters {
            commands.push(add("counter", member([&json!({"name": name})])));
        }
        for set in &self.sets {
            let name = json!({"name": set.name});
            commands.push(add(set.kind, member([&name, &set.declaration])));
            let mut elements = Vec::new();
            (set.elements.each)(&mut |element| elements.push(element.to_string()));
            if !elements.is_empty() {
                let command = add("element", member([&name, &json!({"elem": []})]));
                commands.push(command.replacen("[]", &format!("[{}]", elements.join(",")), 1));
            }
        }
        for Chain { name, kind, hook, priority, policy, rules } in &self.chains {
            let chain = json!({"name": name, "type": kind, "hook": hook, "prio": priority, "policy": policy});
            commands.push(add("chain", member([&chain])));
            let rule = |statements| add("rule", member([&json!({"chain": name, "expr": statements})]));
            commands.extend(rules.iter().map(rule));
        }
        format!(r#"{{"nftables": [{}]}}"#, commands.join(","))
    }
}

pub fn delete() -> anyhow::Result<()> {
    // Made first, so that it is no error if it has gone.
    commit(&[
        Message::new(NFT_MSG_NEWTABLE, FAMILY, NLM_F_CREATE, our_table()),
        Message::new(NFT_MSG_DELTABLE, FAMILY, 0, our_table()),
    ])
}

/// No rule may refer to them any more.
pub fn delete_counters(names: &[String]) -> anyhow::Result<()> {
    let delete = |name: &String| {
        let counter = our_table().with_text(object::NAME, name).with_number(object::TYPE, object::COUNTER);
        Message::new(NFT_MSG_DELOBJ, FAMILY, 0, counter)
    };
    commit(&Vec::from_iter(names.iter().map(delete)))
}

fn commit<'a>(changes: impl IntoIterator<Item = &'a Message>) -> anyhow::Result<()> {
    Ruleset::open()?.commit(changes).context("the kernel refused the nftables transaction")
}

fn our_table() -> Attributes {
    Attributes::default().with_text(attribute::TABLE, NAME)
}

/// An object in our table, with the fields of all `parts`.
fn member<const N: usize>(parts: [&Value; N]) -> Value {
    let place = json!({"family": FAMILY_NAME, "table": NAME});
    let fields = [&place].into_iter().chain(parts).filter_map(Value::as_object).flatten();
    fields.map(|(key, value)| (key.clone(), value.clone())).collect()
}
