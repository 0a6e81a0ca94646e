//! The troubleshooting page.

use egress_common::remedies::{Row, SECTIONS};

use crate::markdown::{row, table};

const INTRODUCTION: &str = "\
# Troubleshooting

Start with [`kubectl egress`](cli.md). It names a reason in brackets, and prints that reason's remedy from this page.

| Question | Command |
|---|---|
| Why is this pod not leaving from my address? | `kubectl egress explain POD DESTINATION` |
| Is anything wrong with my gateways? | `kubectl egress status -A` |
| Is anything wrong with the cluster, the pools or the identity? | `kubectl egress check` |
";

pub fn page() -> String {
    let mut page = INTRODUCTION.to_owned();
    for section in SECTIONS {
        page += &format!("\n## {}\n", section.title);
        if !section.introduction.is_empty() {
            page += &format!("\n{}\n", section.introduction);
        }
        page += &table(&["Reason", "Meaning", "Remedy"], &String::from_iter(section.rows.iter().map(line)));
    }
    page
}

fn line(Row { reasons, meaning, remedy }: &Row) -> String {
    let names = Vec::from_iter(reasons.iter().map(|reason| format!("`{reason}`")));
    row(&[&names.join(", "), meaning, remedy])
}
