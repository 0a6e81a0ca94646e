//! What to do about each reason. The troubleshooting page is the one place that says so.

use egress_common::review::{Finding, Outcome};

const PAGE: &str = include_str!("../../docs/troubleshooting.md");
const FOR_AZURES_CODES: &str = "Resolve the error that Azure gives in the message. The call is tried again.";

pub fn add(findings: &mut [Finding]) {
    for finding in findings.iter_mut().filter(|found| found.outcome != Outcome::Ok && found.remedy.is_empty())
    {
        let fallback = if finding.reason.is_empty() { "" } else { FOR_AZURES_CODES };
        finding.remedy = find(&finding.reason).unwrap_or_else(|| fallback.to_owned());
    }
}

/// The last cell of the first row whose first cell names the reason.
fn find(reason: &str) -> Option<String> {
    let quoted = format!("`{reason}`");
    let mut rows = PAGE.lines().filter_map(|line| line.strip_prefix("| ")?.strip_suffix(" |"));
    let row = rows.find(|row| row.split(" | ").next().is_some_and(|reasons| reasons.contains(&quoted)))?;
    Some(plain(row.rsplit(" | ").next()?) + ".")
}

/// Without code marks, and with each link as a path in the docs.
fn plain(markdown: &str) -> String {
    markdown.replace("](", " (docs/").replace(['`', '['], "")
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::path::Path;

    use super::*;

    fn is_reason(word: &str) -> bool {
        word.starts_with(|first: char| first.is_ascii_uppercase())
            && word.contains(|letter: char| letter.is_ascii_lowercase())
            && word.chars().all(|letter| letter.is_ascii_alphabetic())
    }

    fn collect(path: &Path, reasons: &mut BTreeSet<String>) {
        if path.is_dir() {
            return path.read_dir().unwrap().for_each(|entry| collect(&entry.unwrap().path(), reasons));
        } else if path.ends_with("tests.rs") {
            return;
        }
        let source = std::fs::read_to_string(path).unwrap();
        let code: String =
            source.split("#[cfg(test)]\nmod tests").next().unwrap().split_whitespace().collect();
        // Where there are findings, such constants name checks.
        let code = if code.contains("Finding::") { code.replace("&str=", "") } else { code };
        for marker in ["Verdict::no(", "Error::new(", "reason:", "uncovered(", "explain(node,", "&str=", "{("]
        {
            let words =
                code.split(marker).skip(1).filter_map(|rest| rest.strip_prefix('"')?.split('"').next());
            reasons.extend(words.filter(|word| is_reason(word)).map(str::to_owned));
        }
    }

    #[test]
    fn every_reason_in_the_source_has_a_remedy() {
        let root = Path::new(&std::env::var("CARGO_MANIFEST_DIR").unwrap()).join("..");
        let mut reasons = BTreeSet::new();
        for folder in ["cli/src", "common/src/api", "controller/src", "gateway-agent/src", "pod-agent/src"] {
            collect(&root.join(folder), &mut reasons);
        }
        for sample in ["BasicLoadBalancer", "Drained", "GatewayTunnelMissing", "NoHandshake", "PoolNotFound"]
        {
            assert!(reasons.contains(sample), "the search has missed {sample}");
        }
        // A condition's type, and the reason of a false `Degraded`.
        reasons.retain(|reason| {
            find(reason).is_none() && !["NodesReady", "AsExpected"].contains(&reason.as_str())
        });
        assert!(reasons.is_empty(), "docs/troubleshooting.md has no row for {reasons:?}");
    }

    #[test]
    fn a_remedy_is_plain_text() {
        assert_eq!(
            plain("Tag the [pool](install.md#pool) with `x`"),
            "Tag the pool (docs/install.md#pool) with x"
        );
    }
}
