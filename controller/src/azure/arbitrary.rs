//! Inputs for the property tests of parsers.

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use serde_json::Value;

pub fn seeded() -> ProptestConfig {
    ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() }
}

/// With control characters, which `any::<String>()` leaves out.
pub fn text() -> impl Strategy<Value = String> {
    prop::collection::vec(any::<char>(), 0..12).prop_map(String::from_iter)
}

/// `clean` in any case and with any padding.
pub fn spelling(clean: &str) -> impl Strategy<Value = String> + use<> {
    let letters: Vec<_> =
        clean.chars().map(|c| select(vec![c.to_ascii_lowercase(), c.to_ascii_uppercase()])).collect();
    ("[ \t]{0,2}", letters, "[ \t]{0,2}")
        .prop_map(|(before, letters, after)| format!("{before}{}{after}", String::from_iter(letters)))
}

/// `clean` with a few stretches replaced, which gets further into a parser than noise does.
pub fn damaged(clean: &str) -> impl Strategy<Value = String> + use<> {
    let clean: Vec<_> = clean.chars().collect();
    let patch = prop_oneof![text(), r#"[-/\\.%?#*&:,"{}\[\] \n0-9e]{0,3}"#];
    prop::collection::vec((any::<Index>(), 0usize..8, patch), 1..4).prop_map(move |edits| {
        let mut text = clean.clone();
        for (position, length, patch) in edits {
            let start = position.index(text.len() + 1);
            text.splice(start..text.len().min(start + length), patch.chars());
        }
        String::from_iter(text)
    })
}

fn json() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        text().prop_map(Value::from),
    ];
    leaf.prop_recursive(2, 8, 3, |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..3).prop_map(Value::from),
            prop::collection::vec((text(), inner), 0..3).prop_map(Value::from_iter),
        ]
    })
}

/// `clean` with a few of its parts, at any depth, replaced by anything.
pub fn misshapen(clean: Value) -> impl Strategy<Value = Value> {
    let places = pointers(&clean);
    prop::collection::vec((select(places), json()), 1..4).prop_map(move |edits| {
        let mut document = clean.clone();
        for (position, value) in edits {
            if let Some(part) = document.pointer_mut(&position) {
                *part = value;
            }
        }
        document
    })
}

fn pointers(value: &Value) -> Vec<String> {
    let children: Vec<_> = match value {
        Value::Object(fields) => fields.iter().map(|(key, child)| (key.clone(), child)).collect(),
        Value::Array(list) => {
            list.iter().enumerate().map(|(index, child)| (index.to_string(), child)).collect()
        }
        _ => Vec::new(),
    };
    let below = children
        .into_iter()
        .flat_map(|(key, child)| pointers(child).into_iter().map(move |rest| format!("/{key}{rest}")));
    below.chain([String::new()]).collect()
}
