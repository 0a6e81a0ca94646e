use proptest::prelude::*;
use serde_json::{Value, json};

use super::*;
use crate::testing::seeded;

fn selectors(name: &str, second: i64, spec: Value) -> (Key, GatewaySelectors) {
    let created = Timestamp::from_second(second).unwrap().to_string();
    let gateway = json!({"metadata": {"creationTimestamp": created}, "spec": spec});
    (parse_reference("team", name), GatewaySelectors::of(&serde_json::from_value(gateway).unwrap()))
}

fn pod(annotations: Value, spec: Value) -> Pod {
    let metadata = json!({"namespace": "team", "labels": {"app": "web"}, "annotations": annotations});
    serde_json::from_value(json!({"metadata": metadata, "spec": spec})).unwrap()
}

fn namespace_info(labels: Value, annotations: Value) -> NamespaceInfo {
    let namespace = json!({"metadata": {"name": "team", "labels": labels, "annotations": annotations}});
    NamespaceInfo::of(&serde_json::from_value(namespace).unwrap())
}

#[test]
fn the_annotation_wins_then_the_oldest_selector_then_the_default() {
    let web = json!({"podSelector": {"matchLabels": {"app": "web"}}});
    let mut all_selectors = BTreeMap::from([
        selectors("a-young", 3, web.clone()),
        selectors("old", 2, json!({"podSelector": {}})),
        selectors("same-second", 2, web.clone()),
        selectors(
            "others",
            1,
            json!({"podSelector": {"matchExpressions": [{"key": "app", "operator": "DoesNotExist"}]}}),
        ),
        selectors("silent", 1, json!({})),
        selectors("foreign/gw", 0, web),
    ]);
    let namespace_info = namespace_info(json!({}), json!({GATEWAY_ANNOTATION: "shared/default"}));
    let choose = |annotations: Value, all_selectors: &BTreeMap<Key, GatewaySelectors>| {
        let choice = PodInfo::of(&pod(annotations, Value::Null), "ours")
            .choose(Some(&namespace_info), all_selectors)
            .unwrap();
        let overruled = Vec::from_iter(choice.overruled.iter().map(|key| key.name.as_str())).join(" ");
        format!("{} {:?} [{overruled}]", choice.gateway, choice.source)
    };
    let named = json!({GATEWAY_ANNOTATION: " a-young "});
    assert_eq!(choose(named, &all_selectors), "team/a-young Annotation [old same-second]");
    assert_eq!(choose(json!({}), &all_selectors), "team/old PodSelector [same-second a-young]");
    all_selectors.retain(|_, selectors| selectors.created < Timestamp::from_second(2).ok());
    assert_eq!(choose(json!({}), &all_selectors), "shared/default NamespaceDefault []");
    assert_eq!(PodInfo::of(&pod(json!({}), Value::Null), "ours").choose(None, &all_selectors), None);
}

#[test]
fn our_own_pods_static_ones_and_those_on_the_hosts_network_are_never_chosen() {
    let all_selectors = BTreeMap::from([selectors("all", 1, json!({"podSelector": {}}))]);
    let is_chosen =
        |pod: &Pod, own_namespace| PodInfo::of(pod, own_namespace).choose(None, &all_selectors).is_some();
    let marked = pod(json!({OWN_POD_ANNOTATION: "true"}), Value::Null);
    assert_eq!([is_chosen(&marked, "team"), is_chosen(&marked, "ours")], [false, true]);
    assert!(!is_chosen(&pod(json!({MIRROR_ANNOTATION: "hash"}), Value::Null), "ours"));
    assert!(!is_chosen(&pod(json!({}), json!({"hostNetwork": true, "containers": []})), "ours"));
}

#[test]
fn a_deleted_gateways_selector_outranks_only_the_default_and_holds_new_pods_until_it_ends() {
    let (at, namespace_info) = (
        |second| Timestamp::from_second(second).unwrap(),
        namespace_info(json!({}), json!({GATEWAY_ANNOTATION: "default"})),
    );
    let chosen = |state, live: &[(Key, GatewaySelectors)], created| {
        let record = Record { gateway: Key::new("team", "gone"), selector: Default::default(), state };
        let record = Record::read(&record.write("record").unwrap()).unwrap().to_selectors();
        let pod = PodInfo { created, ..PodInfo::of(&pod(json!({}), Value::Null), "ours") };
        let all_selectors = live.iter().chain([&record]).map(|(key, selectors)| (key, selectors));
        pod.choose(Some(&namespace_info), all_selectors).unwrap().gateway.name
    };
    for state in [State::Live, State::Holding] {
        assert_eq!(chosen(state, &[], None), "gone");
        assert_eq!(chosen(state, &[selectors("gone", 1, json!({}))], None), "default");
        assert_eq!(chosen(state, &[selectors("heir", 1, json!({"podSelector": {}}))], None), "heir");
    }
    let by_age = [Some(at(5)), Some(at(6)), None].map(|created| chosen(State::Ended(at(5)), &[], created));
    assert_eq!(by_age, ["gone", "default", "default"]);
}

#[test]
fn little_is_kept_of_a_huge_pod_and_no_selector_misses_it() {
    let mut huge = pod(json!({GATEWAY_ANNOTATION: "é".repeat(100_000)}), Value::Null);
    huge.labels_mut().extend((0..MOST_LABELS).map(|number| (number.to_string(), String::new())));
    let huge = PodInfo::of(&huge, "ours");
    assert!(format!("{huge:?}").len() < 1000);
    let all_selectors =
        BTreeMap::from([selectors("gw", 1, json!({"podSelector": {"matchLabels": {"app": "web"}}}))]);
    assert!(PodInfo { named_gateway: None, ..huge }.choose(None, &all_selectors).is_some());
}

#[test]
fn only_its_own_namespace_needs_no_consent() {
    let gold = namespace_info(json!({"tier": "gold"}), json!({}));
    for (allowed, expected) in [
        (Value::Null, false),
        (json!({}), true),
        (json!({"matchLabels": {"tier": "gold"}}), true),
        (json!({"matchExpressions": [{"key": "tier", "operator": "NotIn", "values": ["gold"]}]}), false),
    ] {
        let (key, selectors) = selectors("shared/gw", 1, json!({"allowedNamespaces": allowed}));
        assert_eq!(selectors.consents(&key, "team", Some(&gold)), expected, "{allowed}");
        assert!(selectors.consents(&key, "shared", None) && !selectors.consents(&key, "team", None));
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_reference_is_read_back(text in "[ab /]{0,6}") {
        let gateway = parse_reference("a", &text);
        prop_assert_eq!(parse_reference("a", &write_reference("a", &gateway)), gateway.clone());
        prop_assert_eq!(is_well_formed(&gateway), text.split('/').count() < 3 && text.split('/').all(|part| !part.trim().is_empty()));
    }
}
