use egress_common::api::{Machine, ReadyGateway, Reason};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::cluster::status::NodeView;

fn guard() -> Guard {
    Guard { node: "a".to_owned(), revision: "1".to_owned(), ..Default::default() }
}

fn node(cordoned: bool) -> NodeView {
    NodeView { ready: true, agent_running: true, cordoned, ..Default::default() }
}

/// For the node `a`. Each gateway gives the node's reason in its stored status, and in the one that is due.
fn steps(state: NodeView, gateways: &[(Reason, Option<Reason>)], guards: &[Guard]) -> Vec<Step> {
    let status = |reason: &Reason| {
        let machine = Machine { name: "a".to_owned(), ..Default::default() };
        let node = GatewayNode {
            machine,
            ready: *reason == Reason::Serving,
            reason: reason.clone(),
            ..Default::default()
        };
        StaticGatewayConfigurationStatus { nodes: vec![node], ..Default::default() }
    };
    let states = Nodes::from([("a".to_owned(), state)]);
    let mut demand = Demand::default();
    for (stored, due) in gateways {
        demand.add(
            &Key::new("team", "gw"),
            Some(&status(stored)),
            due.as_ref().map(status).as_ref(),
            &states,
        );
    }
    plan(&demand, &states, guards, Some("1"))
}

#[test]
fn only_an_uncordoned_node_that_carries_a_gateway_gets_a_guard() {
    for reason in [Reason::Serving, Reason::AgentNotRunning] {
        let gateways = [(reason.clone(), Some(reason.clone()))];
        assert_eq!(steps(node(false), &gateways, &[]), [Step::Create("a".to_owned())]);
        assert!(steps(node(false), &gateways, &[guard()]).is_empty());
        assert!(steps(node(true), &gateways, &[]).is_empty());
    }
    assert!(steps(node(false), &[(Reason::Provisioning, Some(Reason::Provisioning))], &[]).is_empty());
}

#[test]
fn a_guard_goes_only_when_no_gateway_can_need_its_node() {
    let drained = (Reason::Drained, Some(Reason::Drained));
    for gateways in [vec![], vec![drained.clone()], vec![(Reason::NodeNotReady, Some(Reason::NodeNotReady))]]
    {
        assert_eq!(steps(node(true), &gateways, &[guard()]), [Step::Delete(guard())]);
    }
    for other in [
        (Reason::Serving, Some(Reason::Drained)),
        (Reason::Drained, Some(Reason::Serving)),
        (Reason::Drained, Some(Reason::Provisioning)),
        (Reason::Drained, None),
    ] {
        assert!(steps(node(true), &[drained.clone(), other.clone()], &[guard()]).is_empty(), "{other:?}");
    }
}

#[test]
fn no_guard_goes_while_a_node_reports_another_key() {
    let mut state = node(true);
    state.report.ready_gateway_configurations.push(ReadyGateway {
        static_gateway_configuration: "team/gw".to_owned(),
        public_key: "old".to_owned(),
        ..Default::default()
    });
    assert!(steps(state, &[(Reason::Drained, Some(Reason::Drained))], &[guard()]).is_empty());
}

#[test]
fn a_failed_evicted_or_outdated_guard_is_replaced_unless_its_node_is_cordoned() {
    let gateways = [(Reason::Serving, Some(Reason::Serving))];
    for old in [
        Guard { ended: true, ..guard() },
        Guard { evicted: true, ..guard() },
        Guard { revision: "0".to_owned(), ..guard() },
    ] {
        let guards = [old.clone()];
        assert!(steps(node(true), &gateways, &guards).is_empty());
        assert_eq!(steps(node(false), &gateways, &guards), [Step::Replace(old)]);
    }
}

#[test]
fn an_evicted_guard_is_released_once_when_its_node_has_drained_or_died() {
    let evicted = Guard { evicted: true, ..guard() };
    for reason in [Reason::Drained, Reason::NodeNotReady] {
        let plan = |guard: &Guard| {
            steps(node(true), &[(reason.clone(), Some(reason.clone()))], std::slice::from_ref(guard))
        };
        assert_eq!(plan(&evicted), [Step::Delete(evicted.clone())]);
        assert_eq!(plan(&Guard { released: true, ..evicted.clone() }), []);
    }
}

#[test]
fn a_guard_that_the_kubelet_keeps_refusing_is_reported_until_one_runs() {
    let demand = Demand { carrying: ["a".to_owned()].into(), ..Default::default() };
    let refused = Guard { ended: true, message: "Too many pods".to_owned(), ..guard() };
    let mut causes = BTreeMap::new();
    for (guards, is_reported) in [
        (vec![], false),
        (vec![guard()], false),
        (vec![refused], true),
        (vec![], true),
        (vec![guard()], true),
        (vec![Guard { running: true, ..guard() }], false),
    ] {
        causes = unguarded(&demand, &guards, true, &BTreeMap::new(), &causes);
        assert_eq!(causes.get("a").is_some_and(|cause| cause.ends_with("Too many pods")), is_reported);
    }
    assert!(unguarded(&demand, &[], false, &BTreeMap::new(), &causes)["a"].contains("PodTemplate"));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn one_plan_is_enough_and_no_node_that_may_carry_traffic_loses_its_guard(
        nodes in prop::collection::vec(any::<([bool; 3], Option<[bool; 4]>)>(), 0..6),
    ) {
        let (mut demand, mut states, mut guards) = (Demand::default(), Nodes::new(), Vec::new());
        for (index, ([carrying, in_doubt, cordoned], present)) in nodes.into_iter().enumerate() {
            let name = index.to_string();
            demand.carrying.extend(carrying.then(|| name.clone()));
            demand.in_doubt.extend(in_doubt.then(|| name.clone()));
            states.insert(name.clone(), node(cordoned));
            guards.extend(present.map(|[is_current, ended, evicted, released]| {
                Guard { node: name, revision: u8::from(is_current).to_string(), ended, evicted, released, ..guard() }
            }));
        }
        for step in plan(&demand, &states, &guards, Some("1")) {
            match step {
                Step::Create(node) | Step::Replace(Guard { node, .. }) => {
                    prop_assert!(!states[&node].cordoned);
                    guards.retain(|old| old.node != node);
                    guards.push(Guard { node, ..guard() });
                }
                Step::Delete(gone) => {
                    prop_assert!(!demand.carrying.contains(&gone.node) && !demand.in_doubt.contains(&gone.node));
                    guards.retain(|old| *old != gone);
                }
            }
        }
        prop_assert_eq!(plan(&demand, &states, &guards, Some("1")), []);
    }
}
