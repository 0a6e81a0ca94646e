//! Removing kube-egress-gateway's iptables rules.

use std::io::ErrorKind;
use std::time::Duration;

use crate::Netns;

const DEADLINE: Duration = Duration::from_secs(30);

/// Asking iptables-legacy would create the table, and tools that pick a mode would then see it.
/// Blocks, and acts on the thread's namespace.
pub fn has_legacy_table(table: &str) -> anyhow::Result<bool> {
    match std::fs::read_to_string("/proc/thread-self/net/ip_tables_names") {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
        names => Ok(names?.lines().any(|name| name == table)),
    }
}

/// Rules and chains to remove from one table, in both of iptables' modes.
pub struct Removal(Vec<(&'static str, String)>);

impl Removal {
    /// `is_doomed` is given each rule, without its `-A`, and each chain's name.
    pub async fn find(
        netns: &Netns,
        table: &'static str,
        is_doomed: fn(&str) -> bool,
    ) -> anyhow::Result<Self> {
        let mut scripts = Vec::new();
        let has_legacy = netns.run(move || has_legacy_table(table)).await?;
        for mode in ["nft"].into_iter().chain(has_legacy.then_some("legacy")) {
            let saved = netns
                .execute(&format!("iptables-{mode}-save"), &["-t", table], String::new(), DEADLINE)
                .await?;
            let commands = deletions(&saved, is_doomed);
            scripts.extend((!commands.is_empty()).then(|| (mode, format!("*{table}\n{commands}COMMIT\n"))));
        }
        Ok(Self(scripts))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub async fn apply(self, netns: &Netns) -> anyhow::Result<()> {
        for (mode, script) in self.0 {
            netns
                .execute(&format!("iptables-{mode}-restore"), &["--noflush", "--wait=10"], script, DEADLINE)
                .await?;
        }
        Ok(())
    }
}

fn deletions(saved: &str, is_doomed: fn(&str) -> bool) -> String {
    let rules = saved.lines().filter_map(|line| line.strip_prefix("-A ")).filter(|rule| is_doomed(rule));
    let chains = saved.lines().filter_map(|line| line.strip_prefix(':')?.split(' ').next());
    let chains = chains.filter(|chain| is_doomed(chain)).map(|chain| format!("-X {chain}\n"));
    rules.map(|rule| format!("-D {rule}\n")).chain(chains).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::config())]

        #[test]
        fn only_what_is_doomed_is_deleted_and_rules_go_before_chains(others in "([-:#*A-Z \"]{0,12}\n){0,6}") {
            let saved = format!("{others}:old - [0:0]\n{others}-A INPUT -j old\n{others}");
            prop_assert_eq!(deletions(&saved, |text| text.contains("old")), "-D INPUT -j old\n-X old\n");
        }
    }
}
