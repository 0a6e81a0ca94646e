//! What a write would change in a document, in a few words for each difference.

use serde_json::Value;

use crate::azure::json::items;

/// Only what `after` has is compared, as a Compute write leaves the rest alone.
pub fn describe(before: &Value, after: &Value) -> Vec<String> {
    let mut lines = Vec::new();
    compare("", "", before, after, &mut lines);
    lines
}

fn identity(item: &Value) -> Option<&str> {
    item["name"].as_str().or(item["id"].as_str())
}

fn find<'a>(list: &'a Value, name: &str) -> Option<&'a Value> {
    items(list).iter().find(|item| identity(item).is_some_and(|other| other.eq_ignore_ascii_case(name)))
}

/// `owner` is the nearest named thing above, and `field` the key under which the values are.
fn compare(owner: &str, field: &str, before: &Value, after: &Value, lines: &mut Vec<String>) {
    let position = if owner.is_empty() { String::new() } else { format!(" in {owner}") };
    match after {
        _ if before == after => {}
        Value::Object(fields) => {
            for (key, value) in fields {
                let label = match key.as_str() {
                    "id" => field.to_owned(),
                    "name" | "tier" => format!("{field}.{key}"),
                    _ => key.clone(),
                };
                compare(owner, &label, &before[key], value, lines);
            }
        }
        Value::Array(list) if list.iter().all(|item| identity(item).is_some()) => {
            for (name, item) in list.iter().filter_map(|item| Some((identity(item)?, item))) {
                match find(before, name) {
                    Some(old) => compare(name, "", old, item, lines),
                    None => lines.push(format!("+ {field} {name}{position}")),
                }
            }
            let gone = items(before).iter().filter_map(identity).filter(|name| find(after, name).is_none());
            lines.extend(gone.map(|name| format!("- {field} {name}{position}")));
        }
        _ if before.is_null() => lines.push(format!("+ {field} {after}{position}")),
        _ => lines.push(format!("~ {field} {before} -> {after}{position}")),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn names_what_comes_goes_and_changes() {
        let probe = |name: &str, port: u16| json!({"name": name, "properties": {"port": port}});
        let before =
            json!({"etag": "1", "properties": {"probes": [probe("a", 1), probe("b", 1), probe("c", 1)]}});
        let after = json!({"properties": {"probes": [probe("c", 1), probe("a", 2), probe("d", 1)]}});
        assert_eq!(describe(&before, &after), ["~ port 1 -> 2 in a", "+ probes d", "- probes b"]);
        assert!(describe(&before, &before).is_empty());
    }
}
