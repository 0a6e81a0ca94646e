//! What the controller did in a life that is being replayed.

use std::sync::{Arc, LazyLock, Mutex};

use egress_e2e::cloud::{Logged, items, text};
use serde_json::Value;

static IS_REPLAY: LazyLock<bool> = LazyLock::new(|| std::env::var_os("SEED").is_some());

#[derive(Clone, Default)]
pub struct Trace(Arc<Mutex<Vec<String>>>);

fn describe(record: &Value) -> Option<String> {
    let placement: Value = serde_json::from_str(record["data"]["placement"].as_str()?).ok()?;
    let (site, observed) = (&placement["site"], &placement["observed"]);
    let flags = ["admitted", "leaving"].into_iter().filter(|flag| site[flag] == true);
    let conditions =
        observed["conditions"].as_object()?.values().filter(|condition| condition["holds"] == false);
    let words = [
        &placement["role"],
        &placement["owner"]["name"],
        &placement["addresses"],
        &site["names"]["ipConfiguration"],
    ];
    let words =
        words.into_iter().chain(conditions.map(|condition| &condition["reason"])).map(text).chain(flags);
    Some(format!(
        "{:.6} {}, pool {:.4}, {} holders, {} profiles",
        text(&placement["id"]),
        Vec::from_iter(words).join(" "),
        text(&site["pool"]["id"]),
        items(&observed["holders"]).len(),
        items(&observed["profiles"]).len(),
    ))
}

impl Trace {
    pub fn on_cluster_write(&self, calls: usize, old: &Value, new: &Value) {
        if !*IS_REPLAY {
            return;
        }
        let change = match (describe(old), describe(new)) {
            (old, Some(new)) if old.as_ref() != Some(&new) => new,
            (Some(old), None) => format!("forget {old}"),
            _ => return,
        };
        self.0.lock().unwrap().push(format!("after {calls} calls:     {change}"));
    }

    pub fn merged_with(&self, history: &[String], calls: &[Logged]) -> Vec<String> {
        let writes = calls.iter().enumerate().filter(|(_, call)| *IS_REPLAY && call.method != "GET");
        let writes = writes.map(|(index, call)| {
            format!("after {index} calls:   {} {} {}", call.method, call.path, call.status)
        });
        let mut all = [history.to_vec(), self.0.lock().unwrap().clone(), writes.collect()].concat();
        all.sort_by_key(|line| {
            line.strip_prefix("after ").and_then(|rest| rest.split(' ').next()?.parse::<usize>().ok())
        });
        all
    }
}
