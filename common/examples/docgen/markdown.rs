//! Markdown tables, and the words for a JSON schema.

use serde_json::Value;

pub fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

pub fn properties(schema: &Value) -> impl Iterator<Item = (&String, &Value)> {
    schema["properties"].as_object().into_iter().flatten()
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn one_line(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

pub fn code(value: &Value) -> String {
    match value {
        Value::String(text) if !text.is_empty() => format!("`{text}`"),
        other => format!("`{other}`"),
    }
}

pub fn row(cells: &[&str]) -> String {
    let cells: Vec<_> = cells.iter().map(|cell| one_line(cell).replace('|', "\\|")).collect();
    format!("| {} |\n", cells.join(" | "))
}

pub fn table(header: &[&str], rows: &str) -> String {
    format!("\n{}|{}\n{rows}", row(header), "---|".repeat(header.len()))
}

/// What a schema accepts, in a few words. Of several types, the first is the usual one.
pub fn type_name(schema: &Value) -> String {
    let choices = items(&schema["enum"]);
    if choices.first().is_some_and(Value::is_boolean) {
        return "boolean".to_owned();
    }
    if !choices.is_empty() {
        return choices.iter().map(code).collect::<Vec<_>>().join(" or ");
    }
    let name = match text(items(&schema["type"]).first().unwrap_or(&schema["type"])) {
        "" => "any".to_owned(),
        "array" if schema["items"]["type"].is_null() => "list".to_owned(),
        "array" => format!("list of {}", type_name(&schema["items"])),
        "object" if schema["additionalProperties"].is_object() => "map".to_owned(),
        "string" if schema["format"] == "date-time" => "time".to_owned(),
        other => other.to_owned(),
    };
    match (schema["minimum"].as_f64(), schema["maximum"].as_f64(), schema["maxItems"].as_u64()) {
        (Some(least), Some(most), _) => format!("{name}, {least} to {most}"),
        (_, _, Some(most)) => format!("{name}, at most {most}"),
        _ => name,
    }
}
