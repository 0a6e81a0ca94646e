//! Which of a worker's endpoints to probe, and when.
//!
//! | An endpoint | Is probed |
//! |---|---|
//! | That is new, silent or has just come back | All the time, until it has settled |
//! | That is a node's *sentinel*: the first at its address that answers | Every few seconds |
//! | On a node at which another has begun to miss | Once |
//! | That a pod doubts | Once, and in a hurry if it misses. Then so are the gateway's other nodes |
//!
//! So an idle worker's probes grow with the nodes that it uses, and not with their gateways.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::{Health, Liveness};
use crate::pod::Reports;
use crate::wireguard::{Endpoint, PublicKey};

/// Less a part of [`SPREAD_MILLIS`], so that workers that saw a node return together drift apart.
const SENTINEL_INTERVAL: Duration = Duration::from_secs(5);
const SPREAD_MILLIS: u32 = 200;
/// However many pods doubt an endpoint that answers.
const DOUBT_INTERVAL: Duration = Duration::from_millis(50);
/// The probe with which an endpoint's trouble is passed on.
const TELLING_MISS: u32 = 3;

/// What is behind an endpoint.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Target {
    pub gateway: PublicKey,
    /// The load balancer is probed only while no node answers: it leads to one of them, and two
    /// sessions with one key end each other.
    pub is_balancer: bool,
}

pub type Targets = BTreeMap<Endpoint, Target>;

/// All of one worker's probes.
#[derive(Debug)]
pub struct Schedule {
    sentinel_interval: Duration,
    entries: BTreeMap<Endpoint, Entry>,
}

#[derive(Debug)]
struct Entry {
    target: Target,
    liveness: Liveness,
    request: Request,
}

/// What has been asked of an endpoint since its last answer.
#[derive(Debug, Default)]
struct Request {
    probe_at: Option<Instant>,
    is_doubted: bool,
    /// Another endpoint's trouble is the reason. That is not passed on, or slow nodes would keep each other awake.
    is_second_hand: bool,
    has_told_node: bool,
    has_told_gateway: bool,
}

impl Schedule {
    /// `worker` is any number in which workers differ.
    pub fn new(worker: u32) -> Self {
        let spread = Duration::from_millis((worker % SPREAD_MILLIS).into());
        Self { sentinel_interval: SENTINEL_INTERVAL - spread, entries: BTreeMap::new() }
    }

    /// Takes up those of the targets that are worth probing now, which answers and misses change too.
    pub fn aim(&mut self, targets: &Targets, now: Instant) {
        let is_hopeless = |liveness: &Liveness| match liveness.health(now) {
            Health::Silent => !liveness.has_ever_answered(),
            health => health == Health::GivenUp,
        };
        // Nodes first, so that a new gateway's balancer finds them.
        let known = self.gateways_with(|_| true);
        let hopeful = self.gateways_with(|entry| !entry.target.is_balancer && !is_hopeless(&entry.liveness));
        let is_wanted = |target: &Target| {
            !target.is_balancer || known.contains(&target.gateway) && !hopeful.contains(&target.gateway)
        };
        self.entries.retain(|endpoint, _| targets.get(endpoint).is_some_and(is_wanted));
        for (endpoint, &target) in targets.iter().filter(|(_, target)| is_wanted(target)) {
            let new = || Entry { target, liveness: Liveness::default(), request: Request::default() };
            let entry = self.entries.entry(*endpoint).or_insert_with(new);
            // A new key does not make it another node.
            if std::mem::replace(&mut entry.target, target) != target {
                entry.request.probe_at = Some(now);
            }
        }
    }

    /// The endpoints that have been taken up.
    pub fn targets(&self) -> impl Iterator<Item = (Endpoint, Target)> {
        self.entries.iter().map(|(endpoint, entry)| (*endpoint, entry.target))
    }

    /// Notes that something that a pod has sent to the endpoint may have gone unanswered.
    pub fn doubt(&mut self, endpoint: Endpoint, now: Instant) {
        let Some(gateway) = self.entries.get(&endpoint).map(|entry| entry.target.gateway) else { return };
        let may_hurry = self.may_hurry(gateway, now);
        if let Some(entry) = self.entries.get_mut(&endpoint) {
            entry.ask(entry.liveness.last_sent.map_or(now, |sent| now.max(sent + DOUBT_INTERVAL)), may_hurry);
            (entry.request.is_doubted, entry.request.is_second_hand) = (true, false);
        }
    }

    /// When each endpoint that is not resting should next be probed.
    pub fn next_probes(&self, now: Instant) -> impl Iterator<Item = (Endpoint, Instant)> {
        let mut last_watched = None;
        self.entries.iter().filter_map(move |(endpoint, Entry { liveness, request, .. })| {
            let is_sentinel =
                liveness.health(now).answers() && last_watched.replace(endpoint.ip()) != Some(endpoint.ip());
            let routine =
                liveness.last_sent.filter(|_| is_sentinel).map(|sent| sent + self.sentinel_interval);
            let due = [liveness.next_probe(now), routine, request.probe_at].into_iter().flatten().min()?;
            Some((*endpoint, due))
        })
    }

    /// Notes a probe, and says whether to start a handshake with it. Without keys, that is all there is to send.
    pub fn sent(&mut self, endpoint: Endpoint, has_keys: bool, now: Instant) -> bool {
        let Some(Entry { target, liveness, request }) = self.entries.get_mut(&endpoint) else { return false };
        let (shakes_hands, gateway) = (liveness.sent(has_keys, now), target.gateway);
        request.probe_at = None;

        let tells = liveness.silence.misses >= TELLING_MISS && !request.is_second_hand;
        let tells_node = tells && !std::mem::replace(&mut request.has_told_node, true);
        let tells_gateway =
            tells && request.is_doubted && !std::mem::replace(&mut request.has_told_gateway, true);
        if tells_node || tells_gateway {
            let may_hurry = self.may_hurry(gateway, now);
            for (other, entry) in self.entries.iter_mut().filter(|(other, _)| **other != endpoint) {
                let is_sibling = tells_gateway && entry.target.gateway == gateway;
                if is_sibling || tells_node && other.ip() == endpoint.ip() {
                    entry.request.is_second_hand |=
                        !entry.request.is_doubted && entry.liveness.silence.misses == 0;
                    entry.ask(now, is_sibling && may_hurry);
                }
            }
        }
        shakes_hands
    }

    /// Notes an answer, and says whether the endpoint now rests.
    pub fn answered(&mut self, endpoint: Endpoint, now: Instant) -> bool {
        let Some(entry) = self.entries.get_mut(&endpoint) else { return false };
        entry.liveness.answered(now);
        entry.request = Request::default();
        let gateway = entry.target.gateway;
        if self.may_hurry(gateway, now) {
            let siblings = self.entries.values_mut().filter(|entry| entry.target.gateway == gateway);
            siblings.for_each(|sibling| sibling.liveness.other_node_answered());
        }
        self.next_probes(now).all(|(other, _)| other != endpoint)
    }

    /// Silence means nothing until some node of the gateway has answered: it may not know our key.
    pub fn reports(&self, now: Instant) -> Reports {
        let trusted = self.gateways_with(|entry| entry.liveness.has_ever_answered());
        let entries = self.entries.iter().filter(|(_, entry)| trusted.contains(&entry.target.gateway));
        entries.map(|(endpoint, entry)| (*endpoint, entry.liveness.report(now))).collect()
    }

    /// Where answers are slow, a hurry would add to the load and move pods to and fro.
    fn may_hurry(&self, gateway: PublicKey, now: Instant) -> bool {
        !self.entries.values().any(|entry| entry.target.gateway == gateway && entry.liveness.may_be_slow(now))
    }

    fn gateways_with(&self, is_it: impl Fn(&Entry) -> bool) -> BTreeSet<PublicKey> {
        self.entries.values().filter(|entry| is_it(entry)).map(|entry| entry.target.gateway).collect()
    }
}

impl Entry {
    fn ask(&mut self, time: Instant, is_hurried: bool) {
        self.liveness.silence.is_hurried |= is_hurried && self.liveness.has_ever_answered();
        // After a miss it is being probed anyway.
        if self.liveness.silence.misses == 0 {
            self.request.probe_at = Some(self.request.probe_at.map_or(time, |earlier| earlier.min(time)));
        }
    }
}

#[cfg(test)]
mod tests;
