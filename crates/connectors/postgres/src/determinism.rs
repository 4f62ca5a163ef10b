//! Verifies through `pg_proc` and the parser that a filter or a view gives the same answer for a row at any time.

use lakegate_core::{Error, Result, compute_digest, to_json};
use lakegate_sql::filter::{Expression, build_clock_error};
use serde::Deserialize;
use tokio_postgres::error::SqlState;

use crate::{Session, convert_error, dependencies::FIRST_USER_OID, quote_string};

/// Built-in stable functions that depend only on settings that every session fixes, such as `TimeZone`.
const FIXED_BY_SESSION: [&str; 38] = [
    "anytextcat",
    "array_to_json",
    "array_to_string",
    "concat",
    "concat_ws",
    "convert",
    "convert_from",
    "convert_to",
    "date",
    "date_add",
    "date_part",
    "date_subtract",
    "date_trunc",
    "extract",
    "format",
    "generate_series",
    "json_build_array",
    "json_build_object",
    "json_populate_record",
    "json_to_record",
    "json_to_recordset",
    "jsonb_build_array",
    "jsonb_build_object",
    "jsonb_populate_record",
    "jsonb_to_record",
    "jsonb_to_recordset",
    "length",
    "make_timestamptz",
    "overlaps",
    "quote_literal",
    "quote_nullable",
    "row_to_json",
    "textanycat",
    "time",
    "timestamp",
    "timezone",
    "to_json",
    "to_jsonb",
];
/// Those that also read the locale, which then becomes part of the source's identity.
const FIXED_BY_LOCALE: [&str; 6] = ["money", "numeric", "to_char", "to_date", "to_number", "to_timestamp"];
const TIME_TYPES: [&str; 4] = ["date", "timestamp", "timestamptz", "interval"];
const OPERATIONS: [&str; 8] = ["lt", "le", "eq", "ne", "gt", "ge", "pl", "mi"];

/// A call matches every overload that takes its number of arguments. An operator counts if it has no built-in namesake.
const QUERY: &str = "
SELECT json_build_object(
  'locale', concat_ws(' ', current_setting('lc_time'), current_setting('lc_numeric'), current_setting('lc_monetary')),
  'functions', ARRAY(
      SELECT json_build_object('oid', p.oid::bigint, 'name', proname, 'volatility', provolatile,
        'bodies', ARRAY(
            WITH RECURSIVE called(oid) AS (
                SELECT p.oid WHERE p.oid >= 16384
              UNION
                SELECT callee.oid FROM called JOIN pg_proc caller USING (oid) JOIN pg_proc callee ON callee.oid >= 16384 AND (
                    lower(callee.proname) = ANY (regexp_split_to_array(lower(caller.prosrc), '\\W+'))
                    OR callee.oid IN (SELECT refobjid FROM pg_depend WHERE classid = 'pg_proc'::regclass AND objid = caller.oid)))
            SELECT concat(f.prosrc, to_jsonb(f) ->> 'prosqlbody') FROM called JOIN pg_proc f USING (oid) ORDER BY oid))
      FROM pg_proc p WHERE p.oid = ANY ($oids::oid[] || ARRAY(
          SELECT f.oid FROM json_to_recordset($calls) AS c(schema name, name name, argument_count int)
          JOIN pg_proc f ON f.proname = c.name AND c.argument_count >= f.pronargs - f.pronargdefaults
            AND (c.argument_count <= f.pronargs OR f.provariadic <> 0)
          JOIN pg_namespace n ON n.oid = f.pronamespace AND coalesce(n.nspname = c.schema, pg_function_is_visible(f.oid))
        UNION ALL
          SELECT oprcode FROM pg_operator o WHERE o.oid >= 16384 AND strpos($filter, oprname) > 0
            AND NOT EXISTS (SELECT FROM pg_operator b WHERE b.oprname = o.oprname AND b.oid < 16384)))
      ORDER BY p.oid))";

#[derive(Deserialize)]
struct Lookup {
    locale: String,
    functions: Vec<Function>,
}

#[derive(Deserialize)]
struct Function {
    oid: u32,
    name: String,
    volatility: char,
    /// Of a user-defined function and of those that it calls.
    bodies: Vec<String>,
}

impl Function {
    fn is_deterministic(&self) -> bool {
        let name = self.name.as_str();
        let mut parts = name.split('_');
        // The operators between dates and times, such as `timestamptz_lt_date`.
        let is_time_operator = parts.next().is_some_and(|part| TIME_TYPES.contains(&part))
            && parts.next().is_some_and(|part| OPERATIONS.contains(&part));
        let is_listed = FIXED_BY_SESSION.contains(&name) || FIXED_BY_LOCALE.contains(&name) || name == "timestamptz";
        self.volatility == 'i' || (self.oid < FIRST_USER_OID && (is_listed || is_time_operator))
    }
}

/// Fails if `filter` or one of `view_function_oids` calls a function that is not deterministic.
/// Returns a digest of what could still change their results: the bodies of user-defined functions, and the locale.
pub async fn verify_functions(session: &Session, filter: &str, view_function_oids: Vec<u32>) -> Result<String> {
    let calls = Expression::parse(filter)?.find_function_calls();
    if filter == "true" && view_function_oids.is_empty() {
        return Ok(String::new());
    }
    let (head, tail) = QUERY.split_once("$filter").unwrap_or_default();
    let head = head
        .replace("$oids", &crate::format_oid_array(view_function_oids))
        .replace("$calls", &quote_string(&to_json(&calls)));
    let Lookup { locale, functions } = session.query_value(&[&head, &quote_string(filter), tail].concat()).await?;
    if let Some(function) = functions.iter().find(|function| !function.is_deterministic()) {
        return Err(Error::invalid(format!(
            "`where` or the view calls {}(), which is not IMMUTABLE: a row is read once, so one that matches only later would be lost",
            function.name
        ))
        .with_fix("use functions of the row alone; declare your own IMMUTABLE if they read neither tables nor the clock"));
    }
    let bodies = functions.iter().flat_map(|function| &function.bodies).map(String::as_str);
    let uses_locale = functions.iter().any(|function| FIXED_BY_LOCALE.contains(&function.name.as_str()));
    let parts: Vec<&str> = bodies.chain(uses_locale.then_some(locale.as_str())).collect();
    Ok(if parts.is_empty() { String::new() } else { compute_digest(&parts) })
}

/// Fails if Postgres reads a literal of `filter`, such as `'today'`, as a time. Only it knows the literal's type.
pub async fn verify_time_literals(session: &Session, table: &str, filter: &str) -> Result<()> {
    for (literal, probe) in Expression::parse(filter)?.build_time_probes() {
        let result =
            session.client.simple_query(&format!("SAVEPOINT probe; SELECT FROM {table} WHERE {probe} LIMIT 0")).await;
        match result {
            Err(error) if error.code() == Some(&SqlState::INVALID_DATETIME_FORMAT) => {
                return Err(build_clock_error("`where`", literal));
            }
            Err(error) if error.as_db_error().is_none() => return Err(convert_error(error, "")),
            _ => drop(session.execute("ROLLBACK TO probe").await?),
        }
    }
    Ok(())
}
