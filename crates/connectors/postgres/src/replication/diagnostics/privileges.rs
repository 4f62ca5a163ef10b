//! The privileges that snapshots need. A grant never has a column that the pipeline leaves out or redacts.

use std::collections::BTreeSet;

use lakegate_core::{Error, ErrorKind, truncate_text};
use lakegate_state::capture::{CaptureState, CapturedTable, Treatment};

use super::relations::{Relation, Relations};
use crate::quote_identifier;

/// What `role` lacks on the published tables of `state`.
pub fn check_privileges(state: &CaptureState, relations: &Relations, role: &str) -> Vec<Error> {
    let (mut grants, mut denied_names, mut secured_names) = (BTreeSet::new(), Vec::new(), Vec::new());
    for table in state.list_published_tables() {
        let Some(relation) = relations.find_relation(table.definition.oid) else { continue };
        let schema = quote_identifier(&table.definition.schema);
        let usage = (!relation.can_use_schema).then(|| format!("GRANT USAGE ON SCHEMA {schema} TO {role};"));
        let missing: Vec<String> = usage.into_iter().chain(format_select_grant(table, relation, role)).collect();
        denied_names.extend((!missing.is_empty()).then_some(relation.name.as_str()));
        secured_names.extend(relation.has_row_security.then_some(relation.name.as_str()));
        grants.extend(missing);
    }
    let build_error = |names: Vec<&str>, problem: &str, fix: String| {
        let message = format!("{problem} {}", truncate_text(&names.join(", "), 2000));
        (!names.is_empty()).then(|| ErrorKind::AccessDenied.with_message(message).with_fix(fix))
    };
    let denied = build_error(
        denied_names,
        &format!("the role {role} may not read all that a snapshot needs of"),
        format!("as their owner, run:\n{}", Vec::from_iter(grants).join("\n")),
    );
    let secured = build_error(
        secured_names,
        "row-level security could hide rows from a snapshot of",
        format!("as an administrator, run:\nALTER ROLE {role} BYPASSRLS;"),
    );
    denied.into_iter().chain(secured).collect()
}

fn format_select_grant(table: &CapturedTable, relation: &Relation, role: &str) -> Option<String> {
    let read = table.list_columns().filter(|(_, policy)| policy.treatment < Treatment::Redact && !policy.is_unapproved);
    let names: Vec<&str> = read.map(|(column, _)| column.identity.name.as_str()).collect();
    let reads_all = names.len() == table.columns.len();
    let system_names = ["ctid"].into_iter().chain(table.definition.is_partitioned.then_some("tableoid"));
    let denied =
        names.into_iter().chain(system_names).filter(|name| relation.denied_columns.iter().any(|other| other == name));
    let denied: Vec<String> = denied.map(quote_identifier).collect();
    let columns = if reads_all { String::new() } else { format!(" ({})", denied.join(", ")) };
    (!denied.is_empty()).then(|| format!("GRANT SELECT{columns} ON {} TO {role};", relation.name))
}
