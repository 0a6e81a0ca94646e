//! What the property tests share.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::Value;

pub fn seeded() -> ProptestConfig {
    ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() }
}

/// Often with keys and values that our parsers look for.
pub fn json() -> impl Strategy<Value = Value> {
    let text = "10\\.0\\.0\\.1/8|fd00::1/8|egress-cni|\\PC{0,4}";
    let leaf = prop_oneof![Just(Value::Null), (-1i64..3).prop_map(Value::from), text.prop_map(Value::from)];
    leaf.prop_recursive(3, 24, 4, |inner| {
        let key = "address|interface|sandbox|plugins|type|inherited|command|[a-z]{0,3}";
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
            prop::collection::btree_map(key, inner, 0..4).prop_map(Value::from_iter),
        ]
    })
}
