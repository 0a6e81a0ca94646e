//! YAML, with each top-level scalar as it was typed. A subnet named `010` or `no` is neither 10 nor false.

use std::fmt;

use anyhow::{anyhow, ensure};
use serde::Deserializer;
use serde::de::{IgnoredAny, MapAccess, Visitor};
use serde_json::{Map, Value};

pub(super) fn parse(text: &str) -> anyhow::Result<Value> {
    let mut document = serde_saphyr::from_str(text).map_err(unreadable)?;
    if let Value::Object(entries) = &mut document {
        // To YAML, a `//` comment in JSON is the start of the next key, which would then be skipped.
        ensure!(
            !entries.keys().any(|key| key.contains('"')),
            "it is neither JSON nor YAML: there is a comment or other text before a key"
        );
        serde_saphyr::with_deserializer_from_str(text, |yaml| yaml.deserialize_map(AsTyped(entries)))
            .map_err(unreadable)?;
    }
    Ok(document)
}

/// Only the position is reported: the parser quotes the input, which may be the secret.
fn unreadable(error: serde_saphyr::Error) -> anyhow::Error {
    let place = error.location().map(|place| format!(" (line {}, column {})", place.line(), place.column()));
    anyhow!("it is neither JSON nor YAML{}", place.unwrap_or_default())
}

/// Replaces the numbers and booleans of a first reading with their text.
struct AsTyped<'a>(&'a mut Map<String, Value>);

impl<'de> Visitor<'de> for AsTyped<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        while let Some(key) = entries.next_key::<String>()? {
            match self.0.get_mut(&key) {
                Some(value @ (Value::Bool(_) | Value::Number(_))) => {
                    *value = Value::String(entries.next_value()?);
                }
                _ => {
                    entries.next_value::<IgnoredAny>()?;
                }
            }
        }
        Ok(())
    }
}
