use proptest::prelude::*;

use super::*;
use crate::model;

/// A rule as both tools print it, and its direction if it is ours.
fn rule() -> impl Strategy<Value = (Value, String, Option<Direction>)> {
    let link = prop::sample::select(vec![HOST_VETH, "host-gateway2"]);
    let comment = prop::sample::select(vec![Some(COMMENT), Some("theirs"), None]);
    (any::<bool>(), link, comment, any::<bool>(), any::<bool>()).prop_map(
        |(inward, link, comment, accepts, narrowed)| {
            let (key, flag, direction) = match inward {
                true => ("iifname", "-i", Direction::FromGateway),
                false => ("oifname", "-o", Direction::ToGateway),
            };
            let verdict = if accepts { "accept" } else { "drop" };
            let mut statements = vec![is(meta(key), link), json!({"counter": {"packets": 1, "bytes": 2}})];
            statements.extend(narrowed.then(|| is(meta("l4proto"), "tcp")));
            statements.push(then(verdict));
            let line = format!(
                "-A FORWARD {flag} {link}{}{} -j {}",
                if narrowed { " -p tcp" } else { "" },
                comment.map(|text| format!(" -m comment --comment {text}")).unwrap_or_default(),
                verdict.to_uppercase(),
            );
            let ours = link == HOST_VETH && comment == Some(COMMENT) && accepts && !narrowed;
            (json!({"expr": statements, "comment": comment}), line, ours.then_some(direction))
        },
    )
}

proptest! {
    #![proptest_config(model::config())]

    #[test]
    fn only_our_own_rules_are_taken_for_ours(rules in prop::collection::vec(rule(), 0..40), drops: bool) {
        let mut objects = Vec::new();
        let mut lines = vec![format!("-P FORWARD {}", if drops { "DROP" } else { "ACCEPT" })];
        let mut ours = BTreeSet::new();
        for ((mut object, line, direction), handle) in rules.into_iter().zip(1u64..) {
            object["handle"] = json!(handle);
            objects.push(json!({"rule": object}));
            lines.push(line);
            ours.extend(direction.map(|direction| Pass { direction, handle }));
        }
        prop_assert_eq!(&read_passes(&json!({"nftables": objects})), &ours);
        let chain = read_legacy(&lines.join("\n"));
        prop_assert_eq!((chain.passes, chain.drops_by_default), (ours, drops));
    }

    #[test]
    fn only_ipv4_forward_chains_are_listed(
        family in "ip|inet|ip6|bridge", hook in prop::option::of("forward|input"), name in ".*", drops: bool,
    ) {
        let policy = if drops { "drop" } else { "accept" };
        let chain = json!({"family": family, "table": "t", "name": name, "hook": hook, "policy": policy});
        let listed = ["ip", "inet"].contains(&family.as_str()) && hook.as_deref() == Some("forward");
        let place = Place::Nftables { family, table: "t".to_owned(), chain: name };
        let expected = listed.then_some(ForwardChain { place, drops_by_default: drops, passes: BTreeSet::new() });
        prop_assert_eq!(read_chains(&json!({"nftables": [{"chain": chain}]})), Vec::from_iter(expected));
    }

    #[test]
    fn nonsense_holds_nothing_of_ours(reply in model::nft_nonsense(), text in "(?s).*") {
        prop_assert_eq!(read_chains(&reply), vec![]);
        prop_assert!(read_passes(&reply).is_empty() && read_legacy(&text).passes.is_empty());
    }
}
