//! The generator of docs/values.md, on charts of a few values.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

fn generate(values: &str, group: Value) -> Result<String, String> {
    let folder = tempfile::tempdir().unwrap();
    let group = json!({"type": "object", "properties": group});
    let schema = json!({"properties": {"first": group, "second": group}});
    fs::write(folder.path().join("values.yaml"), values).unwrap();
    fs::write(folder.path().join("values.schema.json"), schema.to_string()).unwrap();
    let docgen = std::env::current_exe().unwrap().parent().unwrap().with_file_name("examples/docgen");
    let output = Command::new(docgen).args([folder.path(), folder.path()]).output().unwrap();
    match output.status.success() {
        true => Ok(fs::read_to_string(folder.path().join("values.md")).unwrap()),
        false => Err(String::from_utf8(output.stderr).unwrap()),
    }
}

#[test]
fn every_value_needs_a_description_and_a_place_in_the_schema() {
    let schema = || json!({"size": {"type": "integer", "minimum": 1, "maximum": 9}});
    let values = "first:\n  # Here and below, how big\n  # it is.\n  size: 1\nsecond:\n  size: 2\n";
    let page = generate(values, schema()).unwrap();
    assert!(page.contains("| `second.size` | integer, 1 to 9 | `2` | How big it is. |"), "{page}");

    for (values, complaint) in [
        (values.replace("Here and below, how", "How"), "second.size has no description"),
        (format!("{values}  # Its colour.\n  colour: red\n"), "values.schema.json lacks second.colour"),
        (format!("{values}# Another.\nthird: true\n"), "values.schema.json lacks third"),
    ] {
        let error = generate(&values, schema()).unwrap_err();
        assert!(error.contains(complaint), "{error}");
    }
}
