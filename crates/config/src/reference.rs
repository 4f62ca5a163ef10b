//! The JSON Schema and the reference page, both made from the file's types.

use std::fmt::Write;

use crate::{
    file::{File, Rule},
    rule_list::PER_COLUMN_MEASURES,
};
use serde_json::{Value, json};

const RULE_KEYS: [&str; 9] = ["name", "description", "where", "severity", "min", "max", "above", "below", "usual"];

/// Returns the JSON Schema (draft 7) of the pipeline file.
pub fn build_json_schema() -> Value {
    generate_schema::<File>()
}

/// Returns the JSON Schema (draft 7) of a rules file: a list of rules, alone or under the key `rules`.
pub fn build_rules_schema() -> Value {
    let schema = generate_schema::<Vec<Rule>>();
    let list = json!({"type": "array", "items": schema["items"], "minItems": 1});
    let keyed =
        json!({"type": "object", "properties": {"rules": list}, "required": ["rules"], "additionalProperties": false});
    json!({"$schema": schema["$schema"], "title": "Rules", "anyOf": [list, keyed], "definitions": schema["definitions"]})
}

/// The schema of `T`, with the short forms of rules, which their types do not have.
fn generate_schema<T: schemars::JsonSchema>() -> Value {
    let mut schema =
        schemars::generate::SchemaSettings::draft07().into_generator().into_root_schema_for::<T>().to_value();
    let definitions = &mut schema["definitions"];
    for measure in PER_COLUMN_MEASURES {
        let definition = &mut definitions[measure[..1].to_uppercase() + &measure[1..]];
        if let Some(properties) = definition["properties"].as_object_mut() {
            let description = "In place of `column`: one rule for each of these.";
            let columns =
                json!({"description": description, "type": "array", "items": {"type": "string"}, "minItems": 1});
            properties.shift_insert(1, "columns".into(), columns);
        }
        definition["not"] = json!({"required": ["column", "columns"]});
        if let Some(required) = definition.get_mut("required").and_then(Value::as_array_mut) {
            required.retain(|key| key != "column");
            definition["anyOf"] = json!([{"required": ["column"]}, {"required": ["columns"]}]);
        }
    }
    if let Some(choices) = definitions["Rule"]["oneOf"].as_array_mut() {
        choices.push(json!({"description": "A rule without keys.", "enum": ["row_count", "nulls"]}));
    }
    schema
}

/// Returns `docs/reference.md`.
pub fn render_reference_page() -> String {
    let schema = build_json_schema();
    let definitions = &schema["definitions"];
    let mut page = String::from(
        "# Reference\n\nEvery key of the pipeline file, as `lakegate schema --markdown` prints it. Keys in bold are \
         required. Every rule also takes the keys listed under [RowCount](#rowcount).\n",
    );
    write_section(&mut page, "File", &schema, definitions);
    for (name, definition) in definitions.as_object().into_iter().flatten() {
        if has_section(definition) {
            write_section(&mut page, name, definition, definitions);
        }
    }
    page
}

fn has_section(definition: &Value) -> bool {
    definition["type"] == "object" || definition["oneOf"].is_array()
}

fn write_section(page: &mut String, name: &str, definition: &Value, definitions: &Value) {
    let _ = write!(page, "\n## {name}\n\n{}\n", get_description(definition));
    let choices = definition["oneOf"].as_array().map_or(std::slice::from_ref(definition), Vec::as_slice);
    let is_rule = name != "RowCount" && definition["properties"]["severity"].is_object();
    let (mut rows, mut variants) = (String::new(), String::new());
    for choice in choices {
        if let Some(tag) = choice["properties"]["type"]["const"].as_str() {
            write_section(&mut variants, &format!("{name}: {tag}"), &remove_tag(choice), definitions);
            continue;
        }
        if let Some(word) = choice["const"].as_str() {
            let _ = writeln!(rows, "| `{word}` | | {} |", get_description(choice));
        }
        for (key, property) in choice["properties"].as_object().into_iter().flatten() {
            let required = choices.len() == 1
                && choice["required"].as_array().is_some_and(|keys| keys.contains(&key.as_str().into()));
            let mark = if required { "**" } else { "" };
            let meaning = get_description(if choices.len() == 1 { property } else { choice });
            if !(is_rule && RULE_KEYS.contains(&key.as_str())) {
                let _ = writeln!(rows, "| {mark}`{key}`{mark} | {} | {meaning} |", format_type(property, definitions));
            }
        }
    }
    if !rows.is_empty() {
        let _ = write!(page, "\n| Key | Type | Meaning |\n|---|---|---|\n{rows}");
    }
    page.push_str(&variants);
}

fn remove_tag(variant: &Value) -> Value {
    let mut variant = variant.clone();
    variant["properties"].as_object_mut().and_then(|keys| keys.shift_remove("type"));
    variant
}

fn get_description(schema: &Value) -> String {
    schema["description"].as_str().unwrap_or_default().replace('\n', " ")
}

fn format_type(schema: &Value, definitions: &Value) -> String {
    if let Some(name) = schema["$ref"].as_str().and_then(|path| path.rsplit('/').next()) {
        return match &definitions[name] {
            definition if has_section(definition) => format!("[{name}](#{})", name.to_lowercase()),
            Value::Object(definition) if definition.contains_key("enum") => {
                let words = definition["enum"].as_array().into_iter().flatten().filter_map(Value::as_str);
                words.map(|word| format!("`{word}`")).collect::<Vec<_>>().join(", ")
            }
            definition if ["PartitionBy", "After"].contains(&name) => {
                let shapes = definition["anyOf"].as_array().into_iter().flatten();
                shapes.map(|shape| format_type(shape, definitions)).collect::<Vec<_>>().join(", or ")
            }
            _ => name.to_lowercase(),
        };
    }
    if let Some(inner) = schema["anyOf"].get(0).or(schema["allOf"].get(0)) {
        return format_type(inner, definitions);
    }
    match schema["type"].get(0).unwrap_or(&schema["type"]).as_str() {
        Some("array") => format!("list of {}", format_type(&schema["items"], definitions)),
        Some("object") => format!("map of {}", format_type(&schema["additionalProperties"], definitions)),
        Some("string") => "text".into(),
        other => other.unwrap_or("anything").into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rules_schema_has_the_rules_of_the_pipeline_file_with_their_short_forms() {
        let (schema, file_schema) = (build_rules_schema(), build_json_schema());
        assert_eq!(schema["anyOf"][0]["items"]["$ref"], "#/definitions/Rule");
        assert_eq!(schema["anyOf"][1]["properties"]["rules"], schema["anyOf"][0]);
        for name in ["Nulls", "Range", "Allowed", "Pattern", "Freshness"] {
            let definition = &schema["definitions"][name];
            assert_eq!(definition, &file_schema["definitions"][name]);
            assert_eq!(definition["properties"]["columns"]["type"], "array", "{name}");
        }
        assert_eq!(schema["definitions"]["Pattern"]["required"], json!(["regex"]));
    }
}
