//! The description of a table.

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::{IpAddr, Ipv4Addr};
use std::ops::RangeInclusive;
use std::sync::Arc;

use egress_model::{Ranges, Shared};
use nftables::schema::{self, NfCmd, NfListObject, SetFlag, SetTypeValue};
use nftables::types::NfFamily;
use serde::Serialize;
use serde_json::json;

use super::listing::{Fingerprint, Listing};
use super::syntax::{self, ChainType, Expression, Family, Hook, Policy, Rule, SetType};
use super::{DIGEST_CHAIN, EXPIRING, METER, NAME, learned};

#[derive(Clone, Default, PartialEq)]
pub struct Table {
    counters: Vec<String>,
    sets: Vec<Set>,
    chains: Vec<Chain>,
    /// The digest of all that has been added, in order, but for the sets' elements.
    frame: u64,
    /// What can be read back from its sets.
    contents: Listing,
}

impl std::fmt::Debug for Table {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.fingerprint().fmt(f)
    }
}

/// A base chain.
#[derive(Clone, PartialEq)]
pub struct Chain {
    pub name: &'static str,
    pub kind: ChainType,
    pub hook: Hook,
    pub priority: i32,
    pub policy: Policy,
    pub rules: Vec<Rule>,
}

/// A named set or map.
#[derive(Clone, PartialEq)]
struct Set {
    name: String,
    shape: Shape,
    elements: Elements,
}

#[derive(Clone, PartialEq, Hash)]
enum Shape {
    /// Its members are single values, or several joined.
    Plain(Vec<SetType>),
    /// The same, but each may have a timeout.
    Expiring(Vec<SetType>),
    Intervals(SetType),
    Map(SetType, SetType),
}

/// A set's elements. As expressions they take far more memory, so they are written out only when they are needed.
#[derive(Clone)]
struct Elements {
    count: usize,
    digest: u64,
    each: Arc<Each>,
}

type Each = dyn Fn(&mut dyn FnMut(Expression)) + Send + Sync;

impl PartialEq for Elements {
    fn eq(&self, other: &Self) -> bool {
        self.digest == other.digest
    }
}

impl Elements {
    fn none() -> Self {
        Self::new(Shared::<u32>::default(), |_| true, |number| syntax::value(*number))
    }

    fn new<T: Hash + Send + Sync + 'static>(
        items: Shared<T>,
        belongs: impl Fn(&T) -> bool + Send + Sync + 'static,
        write: fn(&T) -> Expression,
    ) -> Self {
        let mut hasher = DefaultHasher::new();
        let count = items.iter().filter(|item| belongs(item)).inspect(|item| item.hash(&mut hasher)).count();
        let each = move |take: &mut dyn FnMut(Expression)| {
            items.iter().filter(|item| belongs(item)).map(write).for_each(take)
        };
        Self { count, digest: hasher.finish(), each: Arc::new(each) }
    }
}

impl Table {
    /// Each keeps its count when the table is applied again.
    pub fn counters(mut self, names: impl IntoIterator<Item = String>) -> Self {
        for name in names {
            self.add_to_frame(&name);
            self.counters.push(name);
        }
        self
    }

    /// A set whose members have the fields of `types`.
    pub fn set<T: Hash + Send + Sync + 'static>(
        self,
        name: &str,
        types: &[SetType],
        items: Shared<T>,
        write: fn(&T) -> Expression,
    ) -> Self {
        self.declare(name, Shape::Plain(types.to_vec()), Elements::new(items, |_| true, write))
    }

    /// A set of single addresses. A [`Listing`] has its members.
    pub fn addresses(mut self, name: &str, addresses: impl IntoIterator<Item = Ipv4Addr>) -> Self {
        let addresses = Shared::from_iter(addresses);
        self.contents.addresses.insert(name.to_owned(), addresses.iter().copied().collect());
        self.set(name, &[SetType::Ipv4Addr], addresses, |address| syntax::value(*address))
    }

    /// A set of intervals, of those items that belong in it.
    pub fn intervals<T: Hash + Send + Sync + 'static>(
        self,
        name: &str,
        of: SetType,
        items: &Shared<T>,
        belongs: impl Fn(&T) -> bool + Send + Sync + 'static,
        write: fn(&T) -> Expression,
    ) -> Self {
        self.declare(name, Shape::Intervals(of), Elements::new(items.clone(), belongs, write))
    }

    /// A set of the ranges of one family.
    pub fn ranges(self, name: &str, family: Family, ranges: &Ranges) -> Self {
        let belongs = move |range: &ipnet::IpNet| range.addr().is_ipv4() == (family == Family::V4);
        self.intervals(name, family.address_type(), ranges, belongs, |range| syntax::prefix(*range))
    }

    /// A set of the spans of one family.
    pub fn spans(self, name: &str, family: Family, spans: &Shared<RangeInclusive<IpAddr>>) -> Self {
        let belongs = move |span: &RangeInclusive<IpAddr>| span.start().is_ipv4() == (family == Family::V4);
        self.intervals(name, family.address_type(), spans, belongs, syntax::span)
    }

    /// A set that the DNS proxy fills. Applying the table keeps its elements.
    pub fn learned(self, set: learned::Set) -> Self {
        let of = set.family().map_or(SetType::Mark, Family::address_type);
        self.set(&set.name(), &[of], Shared::<u32>::default(), |number| syntax::value(*number))
    }

    /// A set that [`super::expiring`] fills. Applying the table keeps its elements.
    pub fn expiring(self, name: &str, types: &[SetType]) -> Self {
        debug_assert!(name.starts_with(EXPIRING));
        self.declare(name, Shape::Expiring(types.to_vec()), Elements::none())
    }

    /// A set of addresses that a rule fills, each with a rate or a count. Applying the table keeps its elements, and
    /// they keep their limit. So the name must change with that.
    pub fn meter(self, name: &str, is_of_rates: bool) -> Self {
        debug_assert!(name.starts_with(METER));
        let shape = if is_of_rates { Shape::Expiring } else { Shape::Plain };
        self.declare(name, shape(vec![SetType::Ipv4Addr]), Elements::none())
    }

    /// A map from links to addresses. A [`Listing`] has its entries.
    pub fn address_of_link(mut self, name: &str, entries: Shared<(String, Ipv4Addr)>) -> Self {
        self.contents.mappings.extend(entries.iter().cloned());
        let write = |(link, address): &(String, Ipv4Addr)| {
            Expression::List(vec![syntax::value(link.as_str()), syntax::value(*address)])
        };
        self.declare(
            name,
            Shape::Map(SetType::Ifname, SetType::Ipv4Addr),
            Elements::new(entries, |_| true, write),
        )
    }

    /// A map from addresses to marks.
    pub fn mark_of_address(self, name: &str, entries: Shared<(Ipv4Addr, u32)>) -> Self {
        let write = |(address, mark): &(Ipv4Addr, u32)| {
            Expression::List(vec![syntax::value(*address), syntax::value(*mark)])
        };
        self.declare(
            name,
            Shape::Map(SetType::Ipv4Addr, SetType::Mark),
            Elements::new(entries, |_| true, write),
        )
    }

    fn declare(mut self, name: &str, shape: Shape, elements: Elements) -> Self {
        self.add_to_frame((name, &shape));
        self.sets.push(Set { name: name.to_owned(), shape, elements });
        self
    }

    pub fn chain(mut self, chain: Chain) -> Self {
        let Chain { name, kind, hook, priority, policy, rules } = &chain;
        // The crate's statements cannot be hashed.
        self.add_to_frame((name, kind, hook, priority, policy, to_json(rules)));
        self.chains.push(chain);
        self
    }

    fn add_to_frame(&mut self, part: impl Hash) {
        let mut hasher = DefaultHasher::new();
        (self.frame, part).hash(&mut hasher);
        self.frame = hasher.finish();
    }

    /// That of its frame, a hyphen, and that of its elements.
    pub(super) fn digest(&self) -> String {
        let mut elements = DefaultHasher::new();
        self.sets.iter().for_each(|set| set.elements.digest.hash(&mut elements));
        format!("{:016x}-{:016x}", self.frame, elements.finish())
    }

    pub fn fingerprint(&self) -> Fingerprint {
        Fingerprint {
            digest: Some(self.digest()),
            rules: self.chains.iter().map(|chain| chain.rules.len()).sum(),
            elements: self.sets.iter().map(|set| set.elements.count).sum(),
        }
    }

    /// What the kernel would list once this table is applied.
    pub fn listing(&self) -> Listing {
        Listing { fingerprint: self.fingerprint(), ..self.contents.clone() }
    }

    /// In nft's JSON, for a namespace that has no table yet.
    pub(super) fn script(&self) -> String {
        let (family, table) = (NfFamily::INet, || NAME.into());
        let add = |object| to_json(&NfCmd::Add(object));
        let mut commands =
            vec![add(NfListObject::Table(schema::Table { family, name: table(), handle: None }))];
        for name in &self.counters {
            let counter = schema::Counter {
                family,
                table: table(),
                name: name.into(),
                bytes: Some(0),
                ..Default::default()
            };
            commands.push(add(NfListObject::Counter(counter)));
        }
        for set in &self.sets {
            commands.push(add(set.declaration()));
            // As text one by one, because a list of them all would take megabytes.
            let mut elements = Vec::new();
            (set.elements.each)(&mut |element| elements.push(to_json(&element)));
            if !elements.is_empty() {
                let none = schema::Element {
                    family,
                    table: table(),
                    name: (&set.name).into(),
                    elem: Vec::new().into(),
                };
                commands.push(add(NfListObject::Element(none)).replacen(
                    "[]",
                    &format!("[{}]", elements.join(",")),
                    1,
                ));
            }
        }
        let empty_chain = |name: &'static str| schema::Chain {
            family,
            table: table(),
            name: name.into(),
            ..Default::default()
        };
        // The crate's rule can hold only the crate's statements.
        let add_rule = |chain: &str, rule: &Rule| {
            json!({"add": {"rule": {"family": family, "table": NAME, "chain": chain, "expr": rule}}})
                .to_string()
        };
        for Chain { name, kind, hook, priority, policy, rules } in &self.chains {
            commands.push(add(NfListObject::Chain(schema::Chain {
                _type: Some(*kind),
                hook: Some(*hook),
                prio: Some(*priority),
                policy: Some(*policy),
                ..empty_chain(name)
            })));
            commands.extend(rules.iter().map(|rule| add_rule(name, rule)));
        }
        commands.push(add(NfListObject::Chain(empty_chain(DIGEST_CHAIN))));
        commands.push(add_rule(DIGEST_CHAIN, &vec![syntax::DROP]));
        format!(r#"{{"nftables": [{}]}}"#, commands.join(","))
    }
}

impl Set {
    fn declaration(&self) -> NfListObject<'_> {
        let (family, table, name) = (NfFamily::INet, NAME.into(), (&self.name).into());
        let joined = |types: &[SetType]| match types {
            [only] => SetTypeValue::Single(*only),
            _ => SetTypeValue::Concatenated(types.to_vec().into()),
        };
        let (set_type, flags) = match &self.shape {
            Shape::Plain(types) => (joined(types), None),
            Shape::Expiring(types) => (joined(types), Some(HashSet::from([SetFlag::Timeout]))),
            Shape::Intervals(of) => (SetTypeValue::Single(*of), Some(HashSet::from([SetFlag::Interval]))),
            Shape::Map(from, to) => {
                let (set_type, map) = (SetTypeValue::Single(*from), SetTypeValue::Single(*to));
                return NfListObject::Map(Box::new(schema::Map {
                    family,
                    table,
                    name,
                    set_type,
                    map,
                    ..Default::default()
                }));
            }
        };
        NfListObject::Set(Box::new(schema::Set {
            family,
            table,
            name,
            set_type,
            flags,
            ..Default::default()
        }))
    }
}

/// It cannot fail for the crate's types. If it did, `nft` would refuse the script.
fn to_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).unwrap_or_default()
}
