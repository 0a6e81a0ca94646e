use proptest::prelude::*;

use super::*;
use crate::testing;

/// A rule as `iptables -S` prints it, and its direction if it is ours.
fn rule() -> impl Strategy<Value = (String, Option<Direction>)> {
    let link = prop::sample::select(vec![HOST_VETH, "host-gateway2"]);
    let comment = prop::sample::select(vec![Some(COMMENT), Some("theirs"), None]);
    (any::<bool>(), link, comment, any::<bool>(), any::<bool>()).prop_map(
        |(inward, link, comment, accepts, narrowed)| {
            let (flag, direction) =
                if inward { ("-i", Direction::FromGateway) } else { ("-o", Direction::ToGateway) };
            let line = format!(
                "-A FORWARD {flag} {link}{}{} -j {}",
                if narrowed { " -p tcp" } else { "" },
                comment.map(|text| format!(" -m comment --comment {text}")).unwrap_or_default(),
                if accepts { "ACCEPT" } else { "DROP" },
            );
            let ours = link == HOST_VETH && comment == Some(COMMENT) && accepts && !narrowed;
            (line, ours.then_some(direction))
        },
    )
}

proptest! {
    #![proptest_config(testing::config())]

    #[test]
    fn only_our_own_rules_are_taken_for_ours(rules in prop::collection::vec(rule(), 0..40), drops: bool) {
        let mut lines = vec![format!("-P FORWARD {}", if drops { "DROP" } else { "ACCEPT" })];
        let mut ours = BTreeSet::new();
        for ((line, direction), handle) in rules.into_iter().zip(1u64..) {
            lines.push(line);
            ours.extend(direction.map(|direction| Pass { direction, handle }));
        }
        let chain = read_legacy(&lines.join("\n"));
        prop_assert_eq!((chain.passes, chain.drops_by_default), (ours, drops));
    }

    #[test]
    fn nonsense_holds_nothing_of_ours(text in "(?s).*") {
        prop_assert!(read_legacy(&text).passes.is_empty());
    }
}
