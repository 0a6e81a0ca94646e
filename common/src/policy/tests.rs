use std::collections::BTreeMap;

use proptest::collection::vec;
use proptest::option::of;
use proptest::prelude::*;
use proptest::sample::select;
use serde_json::{Value, json};

use super::*;
use crate::testing::seeded;

/// From a small space, so that ranges often nest. Some have host bits.
fn cidr() -> impl Strategy<Value = String> {
    (0u8..16, prop_oneof![Just(0), 27u8..=32]).prop_map(|(host, length)| format!("192.0.2.{host}/{length}"))
}

fn policy() -> impl Strategy<Value = Value> {
    let peer = prop_oneof![
        6 => (cidr(), vec(cidr(), 0..3)).prop_map(|(cidr, except)| json!({"ipBlock": {"cidr": cidr, "except": except}})),
        1 => select(vec![json!({"ipBlock": {"cidr": "::/0"}}), json!({"podSelector": {}}), json!({"namespaceSelector": {}})]),
    ];
    let numbers = prop_oneof![
        3 => (1..5, of(0..3)).prop_map(|(port, more)| (json!(port), json!(more.map(|more| port + more)))),
        1 => select(vec![Value::Null, json!("https")]).prop_map(|port| (port, Value::Null)),
    ];
    let port = (of(select(vec!["TCP", "UDP", "SCTP"])), numbers)
        .prop_map(|(protocol, (port, end))| json!({"protocol": protocol, "port": port, "endPort": end}));
    let rule = (vec(peer, 0..3), vec(port, 0..3)).prop_map(|(to, ports)| json!({"to": to, "ports": ports}));
    let types =
        select(vec![json!(["Egress"]), json!(["Ingress", "Egress"]), json!(["Ingress"]), Value::Null]);
    (select(vec!["team", "team", "other"]), of("web|db"), types, vec(rule, 0..3)).prop_map(|(namespace, app, types, rules)| {
        let pods = app.map_or(json!({}), |app| json!({"matchLabels": {"app": app}}));
        json!({"metadata": {"namespace": namespace}, "spec": {"podSelector": pods, "policyTypes": types, "egress": rules}})
    })
}

/// Kubernetes' rules, read straight off the manifests, for a pod `app=web` in `team`.
fn reference(policies: &[Value], destination: Ipv4Addr, protocol: &str, port: u64) -> bool {
    let list = |value: &Value| value.as_array().cloned().unwrap_or_default();
    let holds = |cidr: &Value| {
        cidr.as_str().unwrap_or("").parse().is_ok_and(|range: Ipv4Net| range.contains(&destination))
    };
    let peer_matches =
        |peer: &Value| holds(&peer["ipBlock"]["cidr"]) && !list(&peer["ipBlock"]["except"]).iter().any(holds);
    let port_matches = |entry: &Value| {
        let in_range = |first| first <= port && port <= entry["endPort"].as_u64().unwrap_or(first);
        entry["protocol"].as_str().unwrap_or("TCP") == protocol
            && (entry["port"].is_null() || entry["port"].as_u64().is_some_and(in_range))
    };
    let applies = |policy: &&Value| {
        let spec = &policy["spec"];
        policy["metadata"]["namespace"] == "team"
            && spec["podSelector"]["matchLabels"]["app"] != "db"
            && (list(&spec["policyTypes"]).contains(&json!("Egress"))
                || spec["policyTypes"].is_null() && !list(&spec["egress"]).is_empty())
    };
    let applying: Vec<_> = policies.iter().filter(applies).collect();
    applying.is_empty()
        || applying.iter().flat_map(|policy| list(&policy["spec"]["egress"])).any(|rule| {
            let (to, ports) = (list(&rule["to"]), list(&rule["ports"]));
            (to.is_empty() || to.iter().any(peer_matches))
                && (ports.is_empty() || ports.iter().any(port_matches))
        })
}

#[test]
fn blocks_and_ports_cost_their_sum_up_to_the_limits() {
    let rule = |blocks: u32, ports: Vec<u32>| {
        let to = (0..blocks)
            .map(|index| json!({"ipBlock": {"cidr": format!("{}/32", Ipv4Addr::from_bits(index * 2))}}));
        json!({"to": Vec::from_iter(to), "ports": Vec::from_iter(ports.iter().map(|port| json!({"port": port * 2 + 1})))})
    };
    let pod = PodInfo { labels: Some(BTreeMap::new()), ..Default::default() };
    let cost = |rules: Vec<Value>| {
        let (key, policy) = (
            Key::new("", "big"),
            Policy::of(&serde_json::from_value(json!({"spec": {"egress": rules}})).unwrap()).unwrap(),
        );
        let restriction = Restriction::of(&pod, [(&key, &policy)]).unwrap();
        restriction.excess(&pod).map_or(Ok((restriction.entries(), restriction.permits().len())), Err)
    };
    assert_eq!(cost(vec![rule(5000, (0..11_000).collect())]), Ok((16_000, 1)));
    assert_eq!(cost(vec![rule(1, vec![443]); 1000]), Ok((2000, 1)));
    assert!(cost(vec![rule(10_000, (0..10_001).collect())]).unwrap_err().contains("20000 ranges and ports"));
    assert!(
        cost((0..257).map(|port| rule(1, vec![port])).collect()).unwrap_err().contains("256 different lists")
    );
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn the_compiled_permits_agree_with_a_plain_reading(policies in vec(policy(), 0..4)) {
        let read = |(index, policy): (usize, &Value)| {
            let key = Key::new(policy["metadata"]["namespace"].as_str()?, &index.to_string());
            Some((key, Policy::of(&serde_json::from_value(policy.clone()).unwrap())?))
        };
        let compiled: BTreeMap<_, _> = policies.iter().enumerate().filter_map(read).collect();
        let pod = PodInfo { namespace: "team".into(), labels: Some([("app".into(), "web".into())].into()), ..Default::default() };
        let permits = Restriction::of(&pod, &compiled).map(|found| found.permits());
        for destination in (0..16).chain([40]).map(|host| Ipv4Addr::new(192, 0, 2, host)) {
            for (name, number) in [("TCP", 6), ("UDP", 17), ("SCTP", 132), ("ICMP", 1)] {
                for port in 1..7 {
                    let allowed = permits.as_ref().is_none_or(|all| all.iter().any(|permit| permit.allows(destination, number, port)));
                    prop_assert_eq!(allowed, reference(&policies, destination, name, port.into()), "{} {} {}", destination, name, port);
                }
            }
        }
    }
}
