//! The words that rules are written in.

use serde::Serialize;
use serde_json::{Value, json};

pub const RAW: i32 = -300;
pub const MANGLE: i32 = -150;
pub const FILTER: i32 = 0;
pub const SOURCE_NAT: i32 = 100;
/// Sees packets as they will leave.
pub const AFTER_NAT: i32 = 200;

#[derive(Clone, Copy, PartialEq)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub fn number(self) -> u8 {
        if self == Self::V4 { 4 } else { 6 }
    }

    pub fn destination(self) -> Value {
        field(if self == Self::V4 { "ip" } else { "ip6" }, "daddr")
    }
}

pub fn meta(key: &str) -> Value {
    json!({"meta": {"key": key}})
}

pub fn ct(key: &str) -> Value {
    json!({"ct": {"key": key}})
}

pub fn field(protocol: &str, field: &str) -> Value {
    json!({"payload": {"protocol": protocol, "field": field}})
}

pub fn prefix(range: impl Into<ipnet::IpNet>) -> Value {
    let range = range.into();
    json!({"prefix": {"addr": range.network(), "len": range.prefix_len()}})
}

pub fn is(left: Value, right: impl Serialize) -> Value {
    json!({"match": {"op": "==", "left": left, "right": right}})
}

pub fn is_not(left: Value, right: impl Serialize) -> Value {
    json!({"match": {"op": "!=", "left": left, "right": right}})
}

pub fn has_flag(left: Value, flags: impl Serialize) -> Value {
    json!({"match": {"op": "in", "left": left, "right": flags}})
}

pub fn assign(key: Value, value: Value) -> Value {
    json!({"mangle": {"key": key, "value": value}})
}

pub fn count(counter: &str) -> Value {
    json!({"counter": counter})
}

/// One lookup, however many counters there are. A key that has none ends the rule.
pub fn count_by(key: Value, counters: impl Iterator<Item = (String, String)>) -> Value {
    json!({"counter": {"map": {"key": key, "data": {"set": Vec::from_iter(counters)}}}})
}

/// A statement with no arguments, such as `accept`, `drop`, `counter` or `notrack`.
pub fn then(statement: &str) -> Value {
    json!({statement: null})
}
