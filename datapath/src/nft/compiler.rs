//! Turns a table's description into netlink messages, by having `nft` load it into an empty namespace and
//! reading it back.
//!
//! `nft` must not run where other software has tables. Whatever it is asked, it first loads all their
//! chains and sets, and it crashes on sets that a later version has made.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::Context;
use nix::libc::{
    NFT_MSG_DELCHAIN, NFT_MSG_DELRULE, NFT_MSG_DELSET, NFT_MSG_DELSETELEM, NFT_MSG_GETOBJ, NFT_MSG_GETSET,
    NFT_MSG_NEWCHAIN, NFT_MSG_NEWOBJ, NFT_MSG_NEWRULE, NFT_MSG_NEWSET, NFT_MSG_NEWSETELEM, NFT_MSG_NEWTABLE,
};
use rtnetlink::packet_core::{NLM_F_APPEND, NLM_F_CREATE};
use tokio::sync::{OnceCell, Semaphore};

use super::attribute::{TABLE, chain, element, elements, expression, object, rule, set, table};
use super::contents::{self, Contents, is_anonymous, is_filled_apart, is_meter, members};
use super::listing::{ends_a_range, value};
use super::wire::{self, Attributes, Message, Ruleset};
use super::{DIGEST_CHAIN, FAMILY, Table, our_table};
use crate::Netns;

/// Shorter than a pod's ADD, so that its failure can name the cause.
const DEADLINE: Duration = Duration::from_secs(20);
/// The pods of one gateway have the same table, unless NetworkPolicy applies.
const CACHED_TABLES: usize = 8;
/// An attribute holds at most 64 KiB.
const ELEMENTS_PER_MESSAGE: usize = 256;

/// The context of an error of `nft`, such as a kernel's lack of a module that a rule needs.
#[derive(Debug)]
pub struct Uncompilable;

impl std::fmt::Display for Uncompilable {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("cannot compile it")
    }
}

/// The changes that replace our table in any namespace.
#[derive(Clone)]
pub struct Transaction(Arc<Changes>);

struct Changes {
    /// The table, its counters and its chains, all without rules.
    setup: Vec<Message>,
    named_sets: Vec<Message>,
    /// With the sets that are part of them.
    rules: Vec<Message>,
    /// Replaces the rule of the [`DIGEST_CHAIN`].
    digest: Vec<Message>,
    chains: BTreeSet<String>,
    sets: BTreeSet<String>,
}

impl Transaction {
    /// Blocks, and acts on the thread's namespace.
    pub(super) fn commit(&self, ruleset: &Ruleset) -> anyhow::Result<()> {
        let removals = self.removals(ruleset).context("cannot read the nftables table")?;
        let Changes { setup, named_sets, rules, digest, .. } = &*self.0;
        super::commit(ruleset, [setup, named_sets, rules, digest, &removals].into_iter().flatten())
    }

    /// The same for a table that has all else already. Rules are most of what a change costs the kernel.
    pub(super) fn commit_sets(&self, ruleset: &Ruleset) -> anyhow::Result<()> {
        super::commit(ruleset, self.0.named_sets.iter().chain(&self.0.digest))
    }

    /// Of the chains and sets that the table has now, and should not.
    fn removals(&self, ruleset: &Ruleset) -> io::Result<Vec<Message>> {
        let mut removals = Vec::new();
        if contents::table_flags(ruleset)?.is_none() {
            return Ok(removals);
        }
        for (command, name, present, wanted) in [
            (NFT_MSG_DELSET, set::NAME, contents::named_sets(ruleset)?, &self.0.sets),
            (NFT_MSG_DELCHAIN, chain::NAME, contents::chains(ruleset)?, &self.0.chains),
        ] {
            let unwanted =
                present.iter().filter(|found| found.text(name).is_some_and(|name| !wanted.contains(name)));
            removals.extend(unwanted.map(|found| Message::new(command, FAMILY, 0, only(found, &[name]))));
        }
        Ok(removals)
    }
}

/// Pods that start together share one run of `nft`.
type Slot = Arc<OnceCell<Transaction>>;

impl Table {
    pub async fn compile(&self) -> anyhow::Result<Transaction> {
        compile(self).await
    }

    /// Whether [`Self::compile`] would return at once.
    pub fn is_compiled(&self) -> bool {
        let digest = self.digest();
        cache().iter().any(|(known, slot)| *known == digest && slot.initialized())
    }
}

async fn compile(table: &Table) -> anyhow::Result<Transaction> {
    // A run takes tens of megabytes for the longest lists.
    static RUNS: Semaphore = Semaphore::const_new(2);
    let digest = table.digest();
    let slot = slot_for(&digest);
    let run = async || {
        let _run = RUNS.acquire().await?;
        let netns = Netns::empty().await?;
        netns
            .execute("nft", &["--json", "--file", "-"], table.script(), DEADLINE)
            .await
            .context(Uncompilable)?;
        let changes = netns.run(move || read_back(&digest).context("cannot read back what nft made")).await?;
        anyhow::Ok(Transaction(Arc::new(changes)))
    };
    slot.get_or_try_init(run).await.cloned()
}

fn cache() -> MutexGuard<'static, VecDeque<(String, Slot)>> {
    static CACHE: Mutex<VecDeque<(String, Slot)>> = Mutex::new(VecDeque::new());
    CACHE.lock().unwrap_or_else(PoisonError::into_inner)
}

fn slot_for(digest: &str) -> Slot {
    let mut cache = cache();
    let known = cache.iter().position(|(known, _)| known == digest).and_then(|place| cache.remove(place));
    let (digest, slot) = known.unwrap_or_else(|| (digest.to_owned(), Slot::default()));
    cache.push_front((digest, Arc::clone(&slot)));
    cache.truncate(CACHED_TABLES);
    slot
}

/// Flushes rather than deletes: a deleted chain stays hooked, and empty, for a moment after the
/// transaction, and its policy would drop live traffic.
fn read_back(description: &str) -> anyhow::Result<Changes> {
    let ruleset = Ruleset::open()?;
    let contents = Contents::read(&ruleset)?.context("there is no table")?;
    let comment = format!("{description} {}\0", contents.digest());
    let comment = wire::user_data_entry(rule::COMMENT, comment.as_bytes());
    let all = |command| ruleset.dump(command, FAMILY, our_table(), Some);
    let mut setup = vec![
        create(NFT_MSG_NEWTABLE, our_table().with_number(table::FLAGS, 0)),
        Message::new(NFT_MSG_DELRULE, FAMILY, 0, our_table()),
    ];
    for counter in all(NFT_MSG_GETOBJ)? {
        setup.push(create(NFT_MSG_NEWOBJ, only(&counter, &[object::NAME, object::TYPE, object::DATA])));
    }
    for found in &contents.chains {
        setup.push(create(
            NFT_MSG_NEWCHAIN,
            only(found, &[chain::NAME, chain::HOOK, chain::POLICY, chain::TYPE]),
        ));
    }
    let (mut anonymous, mut named_sets, mut rules) = (BTreeMap::new(), Vec::new(), Vec::new());
    for (found, id) in all(NFT_MSG_GETSET)?.iter().zip(1..) {
        let mut name = found.text(set::NAME).unwrap_or_default().to_owned();
        if is_anonymous(found) {
            // Its name may be taken where it is going, so the kernel gets a pattern, and rules get the id.
            let pattern = format!("{}%d", name.trim_end_matches(|last: char| last.is_ascii_digit()));
            anonymous.insert(std::mem::replace(&mut name, pattern.clone()), (pattern, id));
        }
        let changes = if is_anonymous(found) { &mut rules } else { &mut named_sets };
        changes.extend(replace_set(found, (&name, id), members(&ruleset, found)?));
    }
    let mut digest =
        vec![Message::new(NFT_MSG_DELRULE, FAMILY, 0, our_table().with_text(rule::CHAIN, DIGEST_CHAIN))];
    for found in &contents.rules {
        let expressions = found.elements(rule::EXPRESSIONS);
        let expressions = Vec::from_iter(expressions.into_iter().map(|one| portable(one, &anonymous)));
        let attributes =
            only(found, &[rule::CHAIN]).with(rule::EXPRESSIONS, &Attributes::list(&expressions).0);
        let append =
            |attributes| Message::new(NFT_MSG_NEWRULE, FAMILY, NLM_F_CREATE | NLM_F_APPEND, attributes);
        match found.text(rule::CHAIN) {
            Some(DIGEST_CHAIN) => digest.push(append(attributes.with(rule::USER_DATA, &comment))),
            _ => rules.push(append(attributes)),
        }
    }
    let name = |found: &Attributes, kind| found.text(kind).map(str::to_owned);
    Ok(Changes {
        setup,
        named_sets,
        rules,
        digest,
        chains: contents.chains.iter().filter_map(|found| name(found, chain::NAME)).collect(),
        sets: contents.sets.iter().filter_map(|(found, _)| name(found, set::NAME)).collect(),
    })
}

fn replace_set(found: &Attributes, (name, id): (&str, u32), mut members: Vec<Attributes>) -> Vec<Message> {
    // The rest describes the set's type to nft, in ways on which its older versions crash.
    let byte_orders = wire::user_data(found.get(set::USER_DATA).unwrap_or_default())
        .filter(|(kind, _)| set::BYTE_ORDERS.contains(kind))
        .flat_map(|(kind, value)| wire::user_data_entry(kind, value));
    let kept = [
        set::FLAGS,
        set::KEY_TYPE,
        set::KEY_LENGTH,
        set::DATA_TYPE,
        set::DATA_LENGTH,
        set::DESCRIPTION,
        set::OBJECT_TYPE,
    ];
    let declaration = only(found, &kept)
        .with_text(set::NAME, name)
        .with_number(set::ID, id)
        .with(set::USER_DATA, &Vec::from_iter(byte_orders));
    let target = our_table().with_text(elements::SET, name).with_number(elements::SET_ID, id);

    let mut changes = vec![create(NFT_MSG_NEWSET, declaration)];
    if !is_anonymous(found) && !is_filled_apart(found) && !is_meter(found) {
        changes.push(Message::new(NFT_MSG_DELSETELEM, FAMILY, 0, target.clone()));
    }
    // In any other order the kernel takes ranges to overlap.
    members.sort_by_cached_key(|member| (value(member, element::KEY), !ends_a_range(member)));
    for some in members.chunks(ELEMENTS_PER_MESSAGE) {
        changes
            .push(create(NFT_MSG_NEWSETELEM, target.clone().with(elements::LIST, &Attributes::list(some).0)));
    }
    changes
}

/// An expression as the kernel listed it, in the form in which the kernel accepts it.
fn portable(listed: Attributes, anonymous: &BTreeMap<String, (String, u32)>) -> Attributes {
    let data = listed.nested(expression::DATA);
    let refer_by_id = |name_kind, id_kind| {
        let (pattern, id) = anonymous.get(data.text(name_kind)?)?;
        Some(data.filtered(|kind| kind != name_kind).with_text(name_kind, pattern).with_number(id_kind, *id))
    };
    let changed = match listed.text(expression::NAME) {
        Some("lookup") => refer_by_id(expression::LOOKUP_SET, expression::LOOKUP_SET_ID),
        Some("objref") => refer_by_id(expression::OBJREF_SET, expression::OBJREF_SET_ID),
        // One that writes a TCP option is listed with flags, but refused with any.
        Some("exthdr") if data.get(expression::EXTHDR_SOURCE_REGISTER).is_some() => {
            Some(data.filtered(|kind| kind != expression::EXTHDR_FLAGS))
        }
        // One is listed with a timeout even if its set can have none.
        Some("dynset") if data.long_number(expression::DYNSET_TIMEOUT) == Some(0) => {
            Some(data.filtered(|kind| kind != expression::DYNSET_TIMEOUT))
        }
        _ => None,
    };
    match changed {
        Some(data) => listed.filtered(|kind| kind != expression::DATA).with(expression::DATA, &data.0),
        None => listed,
    }
}

/// Its table, and these attributes. Others, such as its handle, hold only where it was listed.
fn only(found: &Attributes, kinds: &[u16]) -> Attributes {
    found.filtered(|kind| kind == TABLE || kinds.contains(&kind))
}

fn create(command: i32, attributes: Attributes) -> Message {
    Message::new(command, FAMILY, NLM_F_CREATE, attributes)
}
