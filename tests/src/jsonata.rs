//! Evaluates the few JSONata forms that the compiler emits. Any other form panics.

use serde_json::Value;

/// `template` with each `{% … %}` string replaced by its value. `states` is what `$states` names.
pub fn evaluate_template(template: &Value, states: &Value) -> Value {
    match template {
        Value::String(text) => match text.strip_prefix("{% ").and_then(|rest| rest.strip_suffix(" %}")) {
            Some(expression) => evaluate_expression(expression, states),
            None => template.clone(),
        },
        Value::Object(fields) => {
            fields.iter().map(|(name, value)| (name.clone(), evaluate_template(value, states))).collect()
        }
        _ => template.clone(),
    }
}

fn evaluate_expression(expression: &str, states: &Value) -> Value {
    let evaluate_between = |prefix: &str, suffix: &str| {
        Some(evaluate_expression(expression.strip_prefix(prefix)?.strip_suffix(suffix)?, states))
    };
    let look_up = || states.pointer(&expression.strip_prefix("$states")?.replace('.', "/")).cloned();
    evaluate_between("", " > 0")
        .map(|value| (value.as_i64().unwrap() > 0).into())
        .or_else(|| evaluate_between("$count(", ")").map(|list| list.as_array().unwrap().len().into()))
        .or_else(|| evaluate_between("$max([0, ", "])").map(|value| value.as_i64().unwrap().max(0).into()))
        .or_else(look_up)
        .unwrap_or_else(|| panic!("`{expression}` is undefined in {states}"))
}
