//! Many files as one table: their schemas are united by name, and a `key=value` directory is a column.

use std::path::Path;

use indexmap::IndexMap;
use lakegate_columnar::{FileLayout, TextTable};
use lakegate_config::file::ColumnType;
use lakegate_core::{Error, Result};
use lakegate_quality::Column;
use polars::prelude::{
    DataType, Expr, Field, IdxCa, IdxSize, IntoColumn, NULL, NamedFrom, Schema, Series, UnionArgs, col, concat, lit,
};

use super::{ROW_INDEX, Table};
use crate::{
    engine::convert_planning_error,
    scan::{ColumnFilter, describe_file},
};

/// What Hive and Spark name the directory of NULL.
const NULL_PARTITION: &str = "__HIVE_DEFAULT_PARTITION__";
/// polars has a fixed cost for each file and pass, which for small files exceeds that of copying their columns.
const MIN_MERGED_FILES: u64 = 32;
const MAX_MERGED_MEAN_ROWS: u64 = 10_000;
const FILE_ROW_INDEX: &str = "_lakegate_file_row_index";
const UNION_ROW_INDEX: &str = "_lakegate_union_row_index";
const RUN_ROW_INDEX: &str = "_lakegate_run_row_index";

/// The files that a table's rows come from.
#[derive(Default)]
pub struct Origins {
    /// Each file's name, with the index of its first row in the table.
    starts: Vec<(String, u64)>,
    partial_columns: Vec<PartialColumn>,
}

/// A used column that some files lack.
pub struct PartialColumn {
    pub name: String,
    /// How many files lack it.
    pub file_count: usize,
    pub first_file: String,
}

impl Table {
    /// Opens the parts of `text`, whose schemas may differ.
    pub(super) fn open_parts(text: &TextTable, is_used: ColumnFilter) -> Result<Self> {
        let (mut starts, mut runs, mut row_count, mut last_schema) = (Vec::<(String, u64)>::new(), Vec::new(), 0, None);
        for (index, (part, name)) in text.parts.iter().zip(&text.part_names).enumerate() {
            if starts.last().is_none_or(|(last, _)| last != name) {
                starts.push((name.clone(), row_count));
            }
            let description = (text.parts.len() > 1).then(|| describe_file(part)).transpose();
            let (schema, rows) = description.map_err(|error| error.with_context(name))?.unzip();
            match runs.last_mut() {
                Some((_, end)) if schema == last_schema => *end += 1,
                _ => runs.push((index, index + 1)),
            }
            (last_schema, row_count) = (schema, row_count + rows.unwrap_or_default());
        }
        let file_count = text.parts.len() as u64;
        let merges = file_count >= MIN_MERGED_FILES && row_count / file_count <= MAX_MERGED_MEAN_ROWS;
        let open_run = |&(start, end): &(usize, usize)| {
            let table = Self::open_columns(&text.parts[start..end], is_used, merges).map_err(|error| {
                let is_unreadable = |index: &usize| {
                    end - start == 1 || Self::open_columns(&[&text.parts[*index]], is_used, merges).is_err()
                };
                error.with_context(&text.part_names[(start..end).find(is_unreadable).unwrap_or(start)])
            })?;
            Ok(Run { table, name: &text.part_names[start], file_count: end - start })
        };
        let mut runs = runs.iter().map(open_run).collect::<Result<Vec<_>>>()?;
        let parquet_layouts: Vec<FileLayout> = runs.iter().map(Run::to_layout).collect();
        let layouts = if text.layouts.is_empty() { &parquet_layouts } else { &text.layouts };
        let partial_columns = find_partial_columns(layouts, is_used)?;
        let mut table = if runs.len() == 1 { runs.remove(0).table } else { unite_runs(runs, is_used)? };
        table.origins = Origins { starts, partial_columns };
        Ok(table)
    }

    /// Adds a column for each key in the files' paths that is not a column already.
    pub(super) fn add_partition_columns(mut self, is_used: ColumnFilter) -> Result<Self> {
        let starts = &self.origins.starts;
        let mut partitions: IndexMap<&str, Vec<Option<String>>> = IndexMap::new();
        for (index, (name, _)) in starts.iter().enumerate() {
            for (key, value) in parse_partitions(name) {
                partitions.entry(key).or_insert_with(|| vec![None; starts.len()])[index] = value;
            }
        }
        partitions.retain(|key, _| self.columns.iter().all(|column| !column.name.eq_ignore_ascii_case(key)));
        let (mut schema, mut expressions) = (Schema::clone(&self.schema), Vec::new());
        for (key, texts) in partitions {
            let (kind, values) = infer_partition_type(key, &texts)?;
            self.columns.push(Column::new(key, kind));
            if is_used(key) {
                schema.insert(key.into(), values.dtype().clone());
                expressions.push(select_by_file(starts.iter().map(|(_, start)| *start).collect(), values).alias(key));
            }
        }
        if !expressions.is_empty() {
            self.frame = self.frame.with_row_index(FILE_ROW_INDEX, None).with_columns(expressions);
            self.schema = schema.into();
        }
        Ok(self)
    }

    /// Adds the column [`ROW_INDEX`], which rules do not see and a sample can select.
    #[must_use]
    pub fn add_row_index(mut self) -> Self {
        self.frame = self.frame.with_row_index(ROW_INDEX, None);
        self
    }

    /// The file of the row at `index`, and the row's number there, from 1.
    pub fn locate_row(&self, index: u64) -> (&str, u64) {
        let origin = self.origins.starts.iter().rfind(|(_, start)| *start <= index);
        origin.map_or(("", index + 1), |(name, start)| (name, index - start + 1))
    }

    /// The used columns that some files lack.
    pub fn list_partial_columns(&self) -> &[PartialColumn] {
        &self.origins.partial_columns
    }

    /// The columns that every file has.
    pub(crate) fn list_complete_columns(&self) -> Vec<Column> {
        let is_partial =
            |column: &Column| self.list_partial_columns().iter().any(|partial| partial.name == column.name);
        self.columns.iter().filter(|column| !is_partial(column)).cloned().collect()
    }
}

/// Fails where a missing column is more likely a file of another table, or the same column in another case.
fn find_partial_columns(layouts: &[FileLayout], is_used: ColumnFilter) -> Result<Vec<PartialColumn>> {
    // An empty file has no columns, and no rows to misread.
    let layouts: Vec<&FileLayout> = layouts.iter().filter(|layout| !layout.columns.is_empty()).collect();
    let mut first_files: IndexMap<&str, &str> = IndexMap::new();
    for FileLayout { name, columns, .. } in &layouts {
        if !first_files.is_empty() && !columns.iter().any(|column| first_files.contains_key(column.as_str())) {
            return Err(Error::invalid(format!("{name} has no column in common with {}", layouts[0].name))
                .with_fix("give it the same header, or leave it out with a glob"));
        }
        columns.iter().for_each(|column| _ = first_files.entry(column).or_insert(name));
    }
    let mut partial_columns = Vec::new();
    for (name, file) in first_files.iter().filter(|(name, _)| is_used(name)) {
        let mut lacking = layouts.iter().filter(|layout| layout.columns.iter().all(|column| column != name)).peekable();
        let Some(first_file) = lacking.peek().map(|layout| layout.name.clone()) else { continue };
        if let Some((other, other_file)) =
            first_files.iter().find(|(other, _)| *other != name && other.to_lowercase() == name.to_lowercase())
        {
            return Err(Error::invalid(format!(
                "`{name}` in {file} and `{other}` in {other_file} differ only in case"
            ))
            .with_fix("give the column one name, or check those files separately"));
        }
        let file_count = lacking.map(|layout| layout.file_count).sum();
        partial_columns.push(PartialColumn { name: name.to_string(), file_count, first_file });
    }
    Ok(partial_columns)
}

/// Consecutive files with one schema.
struct Run<'a> {
    table: Table,
    /// That of the first file.
    name: &'a str,
    file_count: usize,
}

impl Run<'_> {
    fn to_layout(&self) -> FileLayout {
        let columns = self.table.columns.iter().map(|column| column.name.clone()).collect();
        FileLayout { name: self.name.into(), file_count: self.file_count, columns }
    }

    /// The used column with exactly this `name` and its stored type, unless it is missing or has the type NULL.
    fn find_typed_column(&self, name: &str) -> Option<(&Column, &DataType)> {
        let column = self.table.columns.iter().find(|column| column.name == name)?;
        (!self.table.untyped.contains(&column.name)).then_some((column, self.table.schema.get(name)?))
    }
}

fn unite_runs(runs: Vec<Run>, is_used: ColumnFilter) -> Result<Table> {
    let mut columns: IndexMap<&str, Column> = IndexMap::new();
    for column in runs.iter().flat_map(|run| &run.table.columns) {
        columns.entry(&column.name).or_insert_with(|| column.clone());
    }
    let (mut schema, mut untyped) = (Schema::default(), Vec::new());
    for (name, column) in columns.iter_mut().filter(|(name, _)| is_used(name)) {
        let dtype = unite_types(&runs, name)?.map(|(typed, dtype)| {
            column.clone_from(typed);
            dtype
        });
        untyped.extend(dtype.is_none().then(|| name.to_string()));
        schema.insert((*name).into(), dtype.unwrap_or(DataType::String));
    }
    let select_columns = |run: &Run| {
        let values = schema.iter().map(|(name, dtype)| {
            let stored = if run.find_typed_column(name).is_some() { Expr::Column(name.clone()) } else { lit(NULL) };
            stored.strict_cast(dtype.clone()).alias(name.clone())
        });
        // `with_columns` repeats a constant for each row, which a `select` of constants alone would not.
        let frame =
            run.table.frame.clone().with_row_index(RUN_ROW_INDEX, None).with_columns(values.collect::<Vec<_>>());
        frame.select(schema.iter_names().cloned().map(Expr::Column).chain([col(RUN_ROW_INDEX)]).collect::<Vec<_>>())
    };
    let frame = concat(runs.iter().map(select_columns).collect::<Vec<_>>(), UnionArgs::default())
        .map_err(convert_planning_error)?;
    // polars panics if a count of the rows reaches the union itself. It cannot move this filter out of the way.
    let frame = frame.with_row_index(UNION_ROW_INDEX, None).filter(col(UNION_ROW_INDEX).is_not_null());
    schema.insert(RUN_ROW_INDEX.into(), polars::prelude::IDX_DTYPE);
    Ok(Table {
        frame,
        schema: schema.into(),
        columns: columns.into_values().collect(),
        untyped,
        unsupported: runs.iter().flat_map(|run| run.table.unsupported.clone()).collect(),
        decimals: Vec::new(),
        origins: Origins::default(),
        _transcoded: runs.into_iter().flat_map(|run| run.table._transcoded).collect(),
    })
}

/// A type that holds every value of the column `name` exactly. `None` if no file gives it a type.
fn unite_types<'a>(runs: &'a [Run], name: &str) -> Result<Option<(&'a Column, DataType)>> {
    let mut typed = runs.iter().filter_map(|run| Some((run.name, run.find_typed_column(name)?)));
    let Some((first_file, (first, dtype))) = typed.next() else { return Ok(None) };
    let mut united = dtype.clone();
    let is_narrow = |dtype: &DataType| dtype.is_integer() && !matches!(dtype, DataType::UInt64 | DataType::Int128);
    for (file, (column, dtype)) in typed {
        let get_meaning = |column: &Column| (column.kind, column.text_type, column.is_naive, column.is_single);
        united = match (&united, dtype) {
            _ if get_meaning(column) != get_meaning(first) => None,
            (united, dtype) if united == dtype => Some(dtype.clone()),
            (united, dtype) if is_narrow(united) && is_narrow(dtype) => Some(DataType::Int64),
            (DataType::Decimal(digits, scale), DataType::Decimal(other_digits, other_scale))
                if scale == other_scale =>
            {
                Some(DataType::Decimal(*digits.max(other_digits), *scale))
            }
            _ => None,
        }
        .ok_or_else(|| {
            let (first_type, other_type) = (first.format_type(), column.format_type());
            Error::invalid(format!(
                "`{name}` has the type {first_type} ({united}) in {first_file}, and {other_type} ({dtype}) in {file}"
            ))
            .with_fix("check the files of each type separately, with a glob")
        })?;
    }
    Ok(Some((first, united)))
}

/// The `key=value` directories of the path `name`.
fn parse_partitions(name: &str) -> impl Iterator<Item = (&str, Option<String>)> {
    let directories = Path::new(name).parent().into_iter().flatten().filter_map(|segment| segment.to_str());
    directories.filter_map(|directory| directory.split_once('=')).filter(|(key, _)| !key.is_empty()).map(
        |(key, value)| {
            (
                key,
                (value != NULL_PARTITION)
                    .then(|| percent_encoding::percent_decode_str(value).decode_utf8_lossy().into()),
            )
        },
    )
}

/// Dates or integers if every value is one, and otherwise text.
fn infer_partition_type(key: &str, texts: &[Option<String>]) -> Result<(ColumnType, Series)> {
    fn parse_all<T>(texts: &[Option<String>], parse: impl Fn(&str) -> Option<T>) -> Option<Vec<Option<T>>> {
        texts.iter().map(|text| text.as_deref().map_or(Some(None), |text| parse(text).map(Some))).collect()
    }
    let parse_days = |text: &str| {
        let date = jiff::civil::Date::strptime("%Y-%m-%d", text).ok()?;
        i32::try_from(date.duration_since(jiff::civil::date(1970, 1, 1)).as_hours() / 24).ok()
    };
    Ok(if let Some(days) = parse_all(texts, parse_days) {
        (ColumnType::Date, Series::new(key.into(), days).cast(&DataType::Date).map_err(convert_planning_error)?)
    } else if let Some(numbers) = parse_all(texts, |text| text.parse::<i64>().ok()) {
        (ColumnType::Integer, Series::new(key.into(), numbers))
    } else {
        (ColumnType::Text, Series::new(key.into(), texts))
    })
}

/// For each row, the element of `values` at the index of its file. `starts` has the first row of each file.
fn select_by_file(starts: Vec<u64>, values: Series) -> Expr {
    let dtype = values.dtype().clone();
    col(FILE_ROW_INDEX).map(
        move |rows| {
            let find_file = |row: IdxSize| starts.partition_point(|start| *start <= u64::from(row)) as IdxSize - 1;
            let files = IdxCa::from_vec("".into(), rows.idx()?.into_no_null_iter().map(find_file).collect());
            Ok(values.take(&files)?.with_name(FILE_ROW_INDEX.into()).into_column())
        },
        move |_, field| Ok(Field::new(field.name.clone(), dtype.clone())),
    )
}
