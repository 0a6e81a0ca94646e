use std::collections::BTreeSet;

use proptest::prelude::*;

use super::draft::*;
use super::*;
use crate::azure::arbitrary::{misshapen, seeded};
use crate::azure::json::items;

fn config() -> Config {
    let file = "{location: l, subscriptionId: s, resourceGroup: g, vnetName: v, subnetName: n, useManagedIdentityExtension: true}";
    Config::parse(file.as_bytes(), &Default::default()).unwrap()
}

fn pool_spec(pool: &str, rules: &[(u8, Option<u16>)]) -> PoolSpec {
    let rule = |(number, port): &(u8, Option<u16>)| Rule {
        name: format!("{pool}-{number}"),
        probe_path: format!("/gw/{number}"),
        port: *port,
        avoided_ports: Vec::new(),
    };
    PoolSpec {
        pool_id: pool.to_owned(),
        subnet: config().frontend_subnet(None),
        zones: Vec::new(),
        tags: Tags::default(),
        probe_port: 8082,
        rules: rules.iter().map(rule).collect(),
        unwanted_rules: Vec::new(),
        notes: Vec::new(),
        known_ports: Arc::default(),
        has_members: false,
    }
}

fn leaving(pool_spec: &PoolSpec) -> PoolSpec {
    PoolSpec {
        rules: Vec::new(),
        unwanted_rules: pool_spec.rules.iter().map(|rule| rule.name.clone()).collect(),
        ..pool_spec.clone()
    }
}

fn apply(existing: Option<&Value>, pool_spec: &PoolSpec) -> Option<Value> {
    plan(&config(), existing, &[pool_spec], PortScope::Frontend).map_or(existing.cloned(), |write| write.body)
}

fn ports(balancer: &Value) -> BTreeMap<&str, u16> {
    items(&balancer["properties"][RULES])
        .iter()
        .map(|rule| (json::text(&rule["name"]), port_of(rule).unwrap()))
        .collect()
}

#[test]
fn each_pool_counts_ports_from_6000_and_fills_gaps() {
    let first = apply(None, &pool_spec("a", &[(0, None), (1, Some(6002))]));
    let second = apply(first.as_ref(), &pool_spec("b", &[(0, None)]));
    let third = apply(second.as_ref(), &pool_spec("a", &[(2, None), (0, None), (1, None)])).unwrap();
    assert_eq!(ports(&third), [("a-0", 6000), ("a-1", 6002), ("a-2", 6001), ("b-0", 6000)].into());
}

#[test]
fn a_drifted_port_goes_back_to_the_one_that_pods_use() {
    let mut balancer = apply(None, &pool_spec("a", &[(0, None)])).unwrap();
    balancer["properties"][RULES][0]["properties"]["frontendPort"] = json!(6500);
    balancer["properties"][RULES][0]["properties"]["allowBackendPortConflict"] = json!(true);
    let repaired = apply(Some(&balancer), &pool_spec("a", &[(0, Some(6000))])).unwrap();
    assert_eq!(ports(&repaired)["a-0"], 6000);
    assert_eq!(repaired["properties"][RULES][0]["properties"]["allowBackendPortConflict"], true);
}

#[test]
fn where_ports_may_have_to_be_unique_only_a_new_rule_avoids_another_frontends() {
    let first = apply(None, &pool_spec("a", &[(0, None), (1, None)]));
    let both = apply(first.as_ref(), &pool_spec("b", &[(0, None)]));
    for recorded in [None, Some(6000)] {
        let grown = pool_spec("b", &[(0, recorded), (1, None)]);
        let written = plan(&config(), both.as_ref(), &[&grown], PortScope::Balancer).unwrap().body.unwrap();
        assert_eq!((ports(&written)["b-0"], ports(&written)["b-1"]), (6000, 6002));
    }
}

#[test]
fn a_gateway_that_moves_in_does_not_take_a_port_that_is_about_to_be_recorded() {
    let resident = apply(None, &pool_spec("a", &[(1, None)]));
    let both = apply(resident.as_ref(), &pool_spec("a", &[(0, Some(6000)), (1, None)])).unwrap();
    assert_eq!(ports(&both), [("a-0", 6001), ("a-1", 6000)].into());
}

#[test]
fn a_foreign_child_keeps_the_balancer_and_a_frontend() {
    let ours = pool_spec("a", &[(0, None)]);
    let mut balancer = apply(None, &ours).unwrap();
    balancer["properties"][PROBES].as_array_mut().unwrap().push(json!({"name": "theirs"}));
    let left = apply(Some(&balancer), &leaving(&ours)).unwrap();
    assert_eq!(left["properties"][PROBES], json!([{"name": "theirs"}]));
    assert_eq!((items(&left["properties"][FRONTENDS]).len(), ports(&left).len()), (1, 0));
}

fn rules() -> impl Strategy<Value = Vec<(u8, Option<u16>)>> {
    prop::collection::btree_map(0u8..6, prop::option::of(5999u16..6004), 1..6)
        .prop_map(|rules| rules.into_iter().collect())
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn no_reply_causes_a_panic(balancer in misshapen(apply(None, &pool_spec("a", &[(0, None)])).unwrap()), rules in rules()) {
        let wanted = pool_spec("a", &rules);
        apply(Some(&balancer), &wanted);
        apply(Some(&balancer), &leaving(&wanted));
    }

    #[test]
    fn one_write_converges_with_distinct_ports(old in rules(), new in rules()) {
        let before = apply(None, &pool_spec("a", &old));
        let wanted = pool_spec("a", &new);
        let after = apply(before.as_ref(), &wanted).unwrap();
        prop_assert_eq!(plan(&config(), Some(&after), &[&wanted], PortScope::Frontend), None);
        let ports = ports(&after);
        prop_assert_eq!(ports.values().collect::<BTreeSet<_>>().len(), ports.len());
        prop_assert!(ports.values().all(|port| PORTS.contains(port)));
    }

    #[test]
    fn a_pool_that_leaves_takes_only_its_own(a in rules(), b in rules()) {
        let (a, b) = (pool_spec("a", &a), pool_spec("b", &b));
        let only_a = apply(None, &a);
        let both = apply(only_a.as_ref(), &b);
        prop_assert_eq!(&apply(both.as_ref(), &leaving(&b)), &only_a);
        prop_assert_eq!(apply(only_a.as_ref(), &leaving(&a)), None);
    }
}
