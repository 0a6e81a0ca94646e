use egress_common::api::{Machine, ReadyGateway, Reason, Tunnel, VmProfile};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::cluster::status::nodes::{NodeView, nodes_of};

const DEADLINE: i64 = 600;

/// A gateway that the nodes `a` and `b` serve. `a` is cordoned.
struct Pool {
    key: &'static str,
    states: Nodes,
    status: Vec<GatewayNode>,
}

impl Pool {
    fn new() -> Self {
        let state = |name: &str| {
            let mut state =
                NodeView { ready: true, agent_running: true, cordoned: name == "a", ..Default::default() };
            state.report.ready_gateway_configurations.push(ReadyGateway {
                static_gateway_configuration: "team/gw".to_owned(),
                interface_name: "wg-6000".to_owned(),
                public_key: "old".to_owned(),
                ..Default::default()
            });
            (name.to_owned(), state)
        };
        Self { key: "old", states: ["a", "b"].map(state).into(), status: Vec::new() }
    }

    fn state(&mut self, name: &str) -> &mut NodeView {
        self.states.get_mut(name).unwrap()
    }

    fn report(&mut self, name: &str) -> &mut ReadyGateway {
        &mut self.state(name).report.ready_gateway_configurations[0]
    }

    /// Whether `a` is ready at this second, why, and the second at which its drain began.
    fn at(&mut self, second: i64) -> (bool, Reason, Option<i64>) {
        let gateway = Key::new("team", "gw");
        let machines = ["a", "b"].map(|name| Machine { name: name.to_owned(), ..Default::default() }).into();
        let tunnel =
            Tunnel { port: Some(6000), profiles: vec![VmProfile::default()], machines, ..Default::default() };
        let mut nodes = nodes_of(&gateway, &tunnel, self.key, &self.states);
        let clock = Clock {
            now: Timestamp::from_second(second).unwrap(),
            drain_deadline: Duration::from_secs(DEADLINE.unsigned_abs()),
        };
        apply(&gateway, (self.key, tunnel.port), &mut nodes, &self.status, &self.states, clock);
        self.status = nodes;
        let a = &self.status[0];
        (a.ready, a.reason.clone(), a.drain.as_ref().map(|drain| drain.started_at.0.as_second()))
    }

    fn drained() -> Self {
        let mut pool = Self::new();
        pool.at(0);
        assert_eq!(pool.at(DEADLINE + 1), (false, Reason::Drained, Some(0)));
        pool
    }
}

#[test]
fn a_drain_ends_once_pods_have_had_notice_and_no_connection_is_left() {
    let mut pool = Pool::new();
    pool.report("a").connections = Some(0);
    assert_eq!(pool.at(0), (true, Reason::Draining, Some(0)));
    assert_eq!(pool.at(5), (true, Reason::Draining, Some(0)));
    for connections in [None, Some(3)] {
        pool.report("a").connections = connections;
        assert_eq!(pool.at(6), (true, Reason::Draining, Some(0)));
        assert_eq!(pool.status[0].drain.as_ref().unwrap().connections, connections);
    }
    pool.report("a").connections = Some(0);
    assert_eq!(pool.at(6), (false, Reason::Drained, Some(0)));
    assert!(pool.status[1].ready && pool.status[1].drain.is_none());
}

#[test]
fn without_its_agent_a_node_drains_until_the_deadline() {
    let mut pool = Pool::new();
    pool.report("a").connections = Some(0);
    pool.state("a").agent_running = false;
    assert_eq!(pool.at(0), (false, Reason::AgentNotRunning, Some(0)));
    assert_eq!(pool.at(DEADLINE), (false, Reason::AgentNotRunning, Some(0)));
    assert_eq!(pool.at(DEADLINE + 1), (false, Reason::Drained, Some(0)));
}

#[test]
fn a_dead_node_has_nothing_to_drain() {
    let mut pool = Pool::new();
    pool.state("a").ready = false;
    assert_eq!(pool.at(0), (false, Reason::NodeNotReady, None));
}

#[test]
fn a_node_stays_drained_while_it_leaves_the_load_balancer_and_restarts() {
    let mut pool = Pool::drained();
    pool.state("a").report = Default::default();
    assert_eq!(pool.at(700), (false, Reason::Drained, Some(0)));
    pool.state("a").ready = false;
    assert_eq!(pool.at(701), (false, Reason::Drained, Some(0)));
}

#[test]
fn uncordoning_ends_a_drain_and_the_next_starts_afresh() {
    let mut pool = Pool::drained();
    for second in [700, 800] {
        pool.state("a").cordoned = false;
        assert_eq!(pool.at(second), (true, Reason::Serving, None));
        pool.state("a").cordoned = true;
        assert_eq!(pool.at(second), (true, Reason::Draining, Some(second)));
    }
}

#[test]
fn the_last_node_serves_even_if_it_was_drained() {
    for mut pool in [Pool::new(), Pool::drained()] {
        pool.state("b").ready = false;
        assert_eq!(pool.at(700), (true, Reason::LastNode, None));
        (pool.state("b").ready, pool.state("b").cordoned) = (true, true);
        assert_eq!(pool.at(701), (true, Reason::LastNode, None));
        pool.state("b").cordoned = false;
        assert_eq!(pool.at(702), (true, Reason::Draining, Some(702)));
    }
}

#[test]
fn a_new_key_neither_finishes_nor_undoes_a_drain() {
    let mut pool = Pool::new();
    pool.at(0);
    pool.key = "new";
    pool.report("a").connections = Some(0);
    for name in ["b", "a"] {
        assert_eq!(pool.at(700), (false, Reason::Provisioning, Some(0)));
        pool.report(name).public_key = "new".to_owned();
    }
    assert_eq!(pool.at(701), (false, Reason::Drained, Some(0)));
    pool.key = "newer";
    assert_eq!(pool.at(702), (false, Reason::Drained, Some(0)));
}

#[test]
fn a_restart_of_the_successors_agent_does_not_undo_a_drain() {
    let mut pool = Pool::drained();
    pool.state("b").agent_running = false;
    assert_eq!(pool.at(700), (false, Reason::Drained, Some(0)));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_drain_begins_and_ends_only_while_another_node_can_take_the_traffic(
        moments in prop::collection::vec((0i64..400, 0u32..2, [prop::bool::weighted(0.7); 4]), 1..20),
    ) {
        let (mut pool, mut now, mut before) = (Pool::new(), 0, (false, false));
        for (wait, connections, [a_cordoned, b_open, b_ready, b_has_agent]) in moments {
            now += wait;
            pool.report("a").connections = Some(connections);
            pool.state("a").cordoned = a_cordoned;
            let b = pool.state("b");
            (b.cordoned, b.ready, b.agent_running) = (!b_open, b_ready, b_has_agent);
            let (_, reason, begun) = pool.at(now);
            let after = (begun.is_some(), reason == Reason::Drained);
            if (after.0 && !before.0) || (after.1 && !before.1) {
                prop_assert!(a_cordoned && b_open && b_ready && b_has_agent);
            }
            before = after;
        }
    }
}
