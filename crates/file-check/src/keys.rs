//! Measures `duplicates` and `orphans`, which each take a pass of their own.

use lakegate_config::file::{ColumnType, DuplicateCount, NullKeys};
use lakegate_core::{Error, Result};
use lakegate_quality::{Column, KeyComparison, choose_key_comparison, require_column};
use polars::prelude::*;

use crate::{
    Table,
    engine::{collect_frame, convert_planning_error},
    sql::{coerce::unify_terms, term::Term, types::Type},
};

/// The values of `keys` in `rows`, as the columns `0`, `1`, ….
fn select_nullable_keys(rows: LazyFrame, keys: &[Term]) -> LazyFrame {
    rows.select(
        keys.iter().enumerate().map(|(index, key)| key.expr.clone().alias(index.to_string())).collect::<Vec<_>>(),
    )
}

/// Like [`select_nullable_keys`], without the keys that have a NULL.
fn select_keys(rows: LazyFrame, keys: &[Term]) -> LazyFrame {
    select_nullable_keys(rows, keys).drop_nulls(None)
}

/// The columns of [`select_nullable_keys`].
fn list_key_columns(keys: &[Term]) -> Vec<Expr> {
    (0..keys.len()).map(|index| col(index.to_string())).collect()
}

fn evaluate_count(frame: LazyFrame, aggregate: Expr) -> Result<u64> {
    let count = collect_frame(frame.select([aggregate]))?.columns()[0].get(0).ok().and_then(|count| count.extract());
    count.ok_or_else(|| Error::internal("polars gave no row count"))
}

fn count_frame_rows(frame: LazyFrame) -> Result<u64> {
    evaluate_count(frame, len())
}

/// The value of a `duplicates` rule with these `count` and `nulls`, from the row count of each key.
pub fn count_repetitions(rows: LazyFrame, keys: &[Term], count: DuplicateCount, nulls: NullKeys) -> Result<u64> {
    let row_count = || col("row_count").cast(DataType::Int64);
    let aggregate = match count {
        DuplicateCount::Surplus => (row_count() - lit(1)).sum(),
        DuplicateCount::Keys => len(),
        DuplicateCount::Rows => row_count().sum(),
    };
    evaluate_count(select_repeated_keys(rows, keys, nulls), aggregate)
}

/// Each key that occurs more than once, with its `row_count`.
fn select_repeated_keys(rows: LazyFrame, keys: &[Term], nulls: NullKeys) -> LazyFrame {
    let frame = match nulls {
        NullKeys::Ignore => select_keys(rows, keys),
        NullKeys::Equal => select_nullable_keys(rows, keys),
    };
    frame.group_by(list_key_columns(keys)).agg([len().alias("row_count")]).filter(col("row_count").gt(lit(1)))
}

/// `columns` of the `rows` that have one of the first `limit` repeated keys.
pub fn select_duplicate_rows(
    rows: LazyFrame,
    keys: &[Term],
    nulls: NullKeys,
    columns: &[Expr],
    limit: u32,
) -> LazyFrame {
    let repeated = select_repeated_keys(rows.clone(), keys, nulls).limit(limit);
    join_on_keys(rows, keys, columns, repeated, JoinType::Semi)
}

/// `columns` of the `rows` that [`count_orphans`] counts.
pub fn select_orphan_rows(
    rows: LazyFrame,
    own: &[Term],
    referenced: &Table,
    other: &[Term],
    columns: &[Expr],
) -> LazyFrame {
    let rows = own.iter().fold(rows, |rows, key| rows.filter(key.expr.clone().is_not_null()));
    join_on_keys(rows, own, columns, select_keys(referenced.frame.clone(), other), JoinType::Anti)
}

fn join_on_keys(rows: LazyFrame, keys: &[Term], columns: &[Expr], other: LazyFrame, how: JoinType) -> LazyFrame {
    let names: Vec<String> = (0..keys.len()).map(|index| format!("_lakegate_key_{index}")).collect();
    let selected =
        keys.iter().zip(&names).map(|(key, name)| key.expr.clone().alias(name)).chain(columns.iter().cloned());
    let arguments = JoinArgs { nulls_equal: true, ..how.into() };
    let own_names: Vec<Expr> = names.iter().map(col).collect();
    rows.select(selected.collect::<Vec<_>>()).join(other, own_names, list_key_columns(keys), arguments).select(columns)
}

/// The number of distinct `keys` in `rows`, leaving out those with a NULL.
pub fn count_distinct(rows: LazyFrame, keys: &[Term]) -> Result<u64> {
    match keys {
        // Integers can be counted in a fraction of the time and memory that hashing them takes.
        [key] if key.kind.get_dtype() == DataType::Int64 => {
            let frame = collect_frame(select_keys(rows, keys))?;
            Ok(count_distinct_integers(frame.columns()[0].i64().map_err(convert_planning_error)?) as u64)
        }
        _ => count_frame_rows(select_keys(rows, keys).unique(None, UniqueKeepStrategy::Any)),
    }
}

fn count_distinct_integers(column: &Int64Chunked) -> usize {
    let list_values = || column.downcast_iter().flat_map(|chunk| chunk.values().iter().copied());
    let (low, high) = list_values().fold((i64::MAX, i64::MIN), |(low, high), value| (low.min(value), high.max(value)));
    // Ids lie close together, so a bit for each possible one is smaller than a sorted copy.
    let word_count = (high.abs_diff(low) / 64) as usize;
    if word_count < column.len() {
        let mut words = vec![0_u64; word_count + 1];
        list_values().map(|value| value.abs_diff(low) as usize).for_each(|bit| words[bit / 64] |= 1 << (bit % 64));
        return words.iter().map(|word| word.count_ones() as usize).sum();
    }
    let mut sorted: Vec<i64> = Vec::with_capacity(column.len());
    sorted.extend(list_values());
    sorted.sort_unstable();
    sorted.chunk_by(|a, b| a == b).count()
}

/// The text that the source's engine prints for `column`.
fn select_text(table: &Table, column: &Column) -> Result<Term> {
    let value = table.select_column(&column.name)?;
    // These are BigQuery's decimals, which have no trailing zeros.
    let is_normalized = matches!(column.source_type.as_deref(), Some("NUMERIC" | "BIGNUMERIC"));
    if is_normalized { Ok(value.to_number_key()) } else { value.cast_to_text() }
}

/// The column `own_name` of `table` and the column `other_name` of `referenced`, in one representation.
pub fn select_join_keys(
    table: &Table,
    own_name: &str,
    referenced: &Table,
    other_name: &str,
    referenced_name: &str,
) -> Result<[Term; 2]> {
    let select = |table: &Table, name: &str| match table.select_column(name)? {
        // Its key is text, which hides that it is a number.
        number if number.kind == Type::Numeric => Ok(number),
        _ => table.select_key(name),
    };
    let own: Term = select(table, own_name)?;
    let other: Term = select(referenced, other_name).map_err(|error: Error| error.with_context(referenced_name))?;
    let is_typed = own.kind != Type::Null && other.kind != Type::Null;
    let columns = [require_column(table.columns(), own_name)?, require_column(referenced.columns(), other_name)?];
    // An inferred type does not say how its values are printed.
    let is_declared = columns.iter().all(|column| column.source_type.is_some() || column.kind == ColumnType::Text);
    if is_typed && is_declared && choose_key_comparison(columns[0], columns[1])? == KeyComparison::Text {
        return Ok([select_text(table, columns[0])?, select_text(referenced, columns[1])?]);
    }
    if is_typed && own.kind.is_calendar() != other.kind.is_calendar() {
        return Err(Error::invalid(format!(
            "only one of `{own_name}` and `{other_name}` of {referenced_name} holds dates or times"
        ))
        .with_fix("give both keys the same type"));
    }
    let to_text = |key: &Term| if key.kind.is_number() { Ok(key.to_number_key()) } else { key.cast_to_text() };
    let to_nanoseconds = |key: &Term| key.map_expr(Type::Time, |_| key.to_nanoseconds());
    Ok(match unify_terms(&[&own, &other]).as_deref() {
        _ if own.kind == other.kind && own.kind != Type::Numeric => [own, other],
        _ if is_typed && own.kind.is_calendar() => [to_nanoseconds(&own), to_nanoseconds(&other)],
        Ok([first, second]) if !first.kind.is_float() && first.kind != Type::Numeric => [first.clone(), second.clone()],
        // Keys of other types match where they have the same text, so 7 matches 7.0 and '7', but not '007'.
        _ => [to_text(&own)?, to_text(&other)?],
    })
}

/// The number of `rows` whose key `own` has no NULL and is missing from the key `other` of `referenced`.
pub fn count_orphans(rows: LazyFrame, own: &[Term], referenced: &Table, other: &[Term]) -> Result<u64> {
    let (other, names) = (select_keys(referenced.frame.clone(), other), list_key_columns(own));
    count_frame_rows(select_keys(rows, own).join(other, &names, &names, JoinType::Anti.into()))
}
