//! Converts text files to Parquet, with a part for each byte range. Repeats until the inferred types are stable.

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::atomic::{AtomicUsize, Ordering},
};

use indexmap::{IndexMap, map::Entry};
use lakegate_columnar::FileLayout;
use lakegate_core::{Error, Result};
use tempfile::{NamedTempFile, TempPath};

use crate::{
    Format, RangeEnd, TextTable,
    file::TextFile,
    infer::{ColumnInferences, LineFormatter, TypeInference},
    limits::check_column_count,
    precision::NumberStorage,
    rows::{Rows, is_stored, list_stored_fields},
    usage::RuleUsage,
};

/// One file of the table.
pub struct Source<'a> {
    pub name: &'a str,
    pub file: &'a TextFile<'a>,
    pub format: Box<dyn Format + 'a>,
}

/// The bytes that become one part.
struct Chunk<'a> {
    source: &'a Source<'a>,
    /// The total size of the earlier files, which makes an offset unique in the table.
    base_offset: u64,
    range: Range<u64>,
}

/// Writes the columns that `usage` reads to temporary Parquet files, using up to `threads` threads.
pub fn convert_to_parquet(sources: &[Source], usage: &RuleUsage, threads: u64) -> Result<TextTable> {
    let mut initial = ColumnInferences::new();
    for source in sources {
        let names = source.format.get_header().0;
        lakegate_columnar::require_distinct_names(names.iter().map(String::as_str))
            .map_err(|error| error.with_context(source.name))?;
        initial.extend(names.iter().map(|name| (name.clone(), TypeInference::new(usage.get_column_usage(name)))));
        check_column_count(initial.len()).map_err(|error| error.with_context(source.name))?;
    }

    // The first rows nearly always show the types, so one pass is nearly always enough.
    let whole_files = split_chunks(sources, 1)?;
    let mut inferences = whole_files[0].read_rows(Rows::new(usage, &initial, None))?.inferences;

    let split_files = split_chunks(sources, threads)?;
    let mut chunks = &split_files;
    loop {
        let Some((mut found, temporary, layouts)) = run_pass(usage, &inferences, chunks, threads)? else {
            chunks = &whole_files;
            continue;
        };

        if list_stored_fields(&found) == list_stored_fields(&inferences) {
            found.values_mut().filter(|_| !usage.quotes_values).for_each(TypeInference::withhold_examples);
            let format_line = |offset| format_line(&whole_files, offset);
            let may_group_with_points = sources.iter().any(|source| source.format.may_group_with_points());
            for (name, inference) in &found {
                inference.require_unambiguous(name, &format_line, may_group_with_points).map_err(
                    |error| match sources {
                        [source] => error.with_context(source.name),
                        _ => error,
                    },
                )?;
            }
            let part_names = chunks.iter().map(|chunk| chunk.source.name.into()).collect();
            let ambiguous = found.iter().filter(|(_, inference)| inference.is_ambiguous(may_group_with_points));
            let ambiguous = ambiguous.map(|(name, _)| name.clone()).collect();
            return Ok(TextTable {
                part_names,
                layouts,
                ambiguous,
                has_inferred_types: true,
                ..build_table(&format_line, &found, temporary)
            });
        }
        inferences = found;
    }
}

/// Divides each file by its proportion of `threads`.
fn split_chunks<'a>(sources: &'a [Source], threads: u64) -> Result<Vec<Chunk<'a>>> {
    let total_bytes = sources.iter().map(|source| source.file.end).sum::<u64>().max(1);
    let (mut chunks, mut base_offset) = (Vec::new(), 0);
    for source @ Source { file, format, .. } in sources {
        let count = (file.end * threads).div_ceil(total_bytes).max(1);
        let ranges = file.split_ranges(format.get_header().1, count, |offset| format.is_likely_row_boundary(offset));
        let ranges = ranges.map_err(|error| error.with_context(source.name))?;
        chunks.extend(ranges.into_iter().map(|range| Chunk { source, base_offset, range }));
        base_offset += file.end + 1;
    }
    Ok(chunks)
}

/// The line at `offset` of the table, with its file's name if there are several.
fn format_line(files: &[Chunk], offset: u64) -> String {
    let Chunk { source, base_offset, .. } = files.iter().rfind(|file| file.base_offset <= offset).unwrap_or(&files[0]);
    let line = source.file.find_line_number(offset - base_offset);
    if files.len() > 1 { format!("line {line} of {}", source.name) } else { format!("line {line}") }
}

impl Chunk<'_> {
    fn read_rows(&self, mut rows: Rows) -> Result<ChunkSummary> {
        rows.base_offset = self.base_offset;
        let end = self.source.format.read_range(self.range.clone(), &mut rows);
        end.and_then(|end| Ok(ChunkSummary { end, columns: rows.list_present_columns(), inferences: rows.finish()? }))
            .map_err(|error| error.with_context(self.source.name))
    }
}

struct ChunkSummary {
    end: RangeEnd,
    columns: Vec<String>,
    inferences: ColumnInferences,
}

fn build_table(format_line: LineFormatter, inferences: &ColumnInferences, temporary: Vec<TempPath>) -> TextTable {
    let parts = temporary.iter().map(|part| part.to_path_buf()).collect();
    let mut table = TextTable { parts, temporary, ..TextTable::default() };
    for (index, (name, inference)) in inferences.iter().enumerate() {
        table.unread.extend((!is_stored(index, inference)).then(|| name.clone()));
        table.untyped.extend(inference.is_untyped().then(|| name.clone()));
        table.as_written.extend(inference.get_raw_text_name(name).map(|raw_name| (name.clone(), raw_name)));
        table.text_causes.extend(inference.explain_text_type(format_line).map(|cause| (name.clone(), cause)));
        if let Some(NumberStorage::Decimal { digits, scale }) = inference.select_number_storage() {
            table.decimals.push((name.clone(), digits, scale));
        }
    }
    table
}

/// The inferred types, the parts, and the columns of each file.
type Pass = (ColumnInferences, Vec<TempPath>, Vec<FileLayout>);

/// `None` if a range ends inside a value, so that the next one was misread.
fn run_pass(usage: &RuleUsage, inferences: &ColumnInferences, chunks: &[Chunk], threads: u64) -> Result<Option<Pass>> {
    let next_index = AtomicUsize::new(0);
    let write_part = |chunk: &Chunk| {
        let (part, path) = NamedTempFile::new()?.into_parts();
        chunk.read_rows(Rows::new(usage, inferences, Some(part))).map(|summary| (summary, path))
    };
    let write_parts = || {
        let indices = std::iter::repeat_with(|| next_index.fetch_add(1, Ordering::Relaxed));
        indices.map_while(|index| Some((index, write_part(chunks.get(index)?)))).collect::<Vec<_>>()
    };
    let results: Result<Vec<_>, _> = std::thread::scope(|scope| {
        let threads: Vec<_> = (0..threads).map(|_| scope.spawn(write_parts)).collect();
        threads.into_iter().map(|thread| thread.join()).collect::<Vec<_>>().into_iter().collect()
    });
    let results: BTreeMap<_, _> =
        results.map_err(|_| Error::internal("the conversion stopped"))?.into_iter().flatten().collect();
    let (mut found, mut parts, mut layouts) = (IndexMap::new(), Vec::new(), Vec::<FileLayout>::new());
    for (index, result) in results {
        let (ChunkSummary { end: RangeEnd::BetweenRows, columns, inferences }, part) = result? else { return Ok(None) };
        match layouts.last_mut() {
            Some(layout) if layout.name == chunks[index].source.name => {
                let added: Vec<String> = columns.into_iter().filter(|name| !layout.columns.contains(name)).collect();
                layout.columns.extend(added);
            }
            _ => layouts.push(FileLayout { name: chunks[index].source.name.into(), file_count: 1, columns }),
        }
        for (name, inference) in inferences {
            match found.entry(name) {
                Entry::Occupied(earlier) => TypeInference::merge_from(earlier.into_mut(), inference),
                Entry::Vacant(none) => drop(none.insert(inference)),
            }
        }
        check_column_count(found.len()).map_err(|error| error.with_context(chunks[index].source.name))?;
        parts.push(part);
    }
    Ok(Some((found, parts, layouts)))
}

#[cfg(test)]
mod tests {
    use arrow_array::RecordBatch;
    use fastrand::Rng;
    use lakegate_columnar::text::format_strings;

    use super::*;
    use crate::{csv::Csv, jsonl::JsonLines};

    /// Each column draws from one of these, and rarely from another.
    const FORMATS: [&[&str]; 7] = [
        &["1", "-20", "", "NA"],
        &["1.5", "2e3", "7", "7", "12345678901234567.89"],
        &["1,5", "3", "2e3"],
        &["2027-01-31", ""],
        &["2027-01-31T15:00:00Z", "2027-02-01"],
        &["true", "FALSE"],
        &["5\" disk", "\n", "\"", "a\r\nb", "\n1,2,3\n1,2,3\n1,2,3\n1,2,3\n1,2,3\n1,2,3\n1,2,3\n1,2,3\n1,2,3\n"],
    ];

    fn generate_rows(random: &mut Rng) -> Vec<[&'static str; 3]> {
        let (primary, outlier) = ([(); 3].map(|()| random.choice(FORMATS).unwrap()), random.usize(..7));
        let cell = |random: &mut Rng, primary: &[&'static str]| {
            *(if random.u8(..200) == 0 { FORMATS[outlier] } else { primary })
                .get(random.usize(..5))
                .unwrap_or(&primary[0])
        };
        (0..random.usize(1..200)).map(|_| primary.map(|primary| cell(random, primary))).collect()
    }

    fn format_csv(rows: &[[&str; 3]], line_break: &str) -> String {
        let field = |text: &str| {
            let needs_quotes = text.contains([',', '\n']) || text.starts_with('"');
            if needs_quotes { format!("\"{}\"", text.replace('"', "\"\"")) } else { text.into() }
        };
        [["a", "b", "c"]].iter().chain(rows).map(|row| row.map(field).join(",") + line_break).collect()
    }

    fn format_json_lines(rows: &[[&str; 3]]) -> String {
        let line = |row: &[&str; 3]| {
            let value = |text: &str| serde_json::from_str(text).unwrap_or(serde_json::Value::from(text));
            let entries = ["a", "b", "c"].iter().zip(row).filter(|(_, text)| !text.is_empty());
            format!("{}\n", entries.map(|(key, text)| (*key, value(text))).collect::<serde_json::Value>())
        };
        rows.iter().map(line).collect()
    }

    /// How many parts there were, their types, and their rows.
    fn read_table(text: &str, threads: u64) -> (usize, String, Vec<Vec<Option<String>>>) {
        let saved = NamedTempFile::new().unwrap();
        std::fs::write(&saved, text).unwrap();
        let rules = [serde_json::from_str(r#"{"nulls": {}}"#).unwrap()];
        let file = TextFile::new(saved.path()).unwrap();
        let format: Box<dyn Format> =
            if text.starts_with('{') { Box::new(JsonLines(&file)) } else { Box::new(Csv::new(&file).unwrap()) };
        let sources = [Source { name: "", file: &file, format }];
        let table = convert_to_parquet(&sources, &RuleUsage::new(&rules), threads).unwrap();
        let rows = |batch: Result<RecordBatch>| {
            let batch = batch.unwrap();
            let columns: Vec<_> = batch.columns().iter().map(|column| format_strings(column).unwrap()).collect();
            (0..batch.num_rows()).map(move |row| columns.iter().map(|column| column[row].clone()).collect())
        };
        let batches = table.parts.iter().flat_map(|part| lakegate_columnar::read_parquet(part, None).unwrap());
        let types =
            format!("{} {:?}", lakegate_columnar::read_schema(table.parts.last().unwrap()).unwrap(), table.decimals);
        (table.parts.len(), types, batches.flat_map(rows).collect())
    }

    #[test]
    fn any_number_of_threads_reads_the_same_rows() {
        let mut split_count = 0;
        for seed in 0..120 {
            let mut random = Rng::with_seed(seed);
            let rows = generate_rows(&mut random);
            for text in [format_csv(&rows, "\n"), format_csv(&rows, "\r\n"), format_json_lines(&rows)] {
                let ((_, types, sequential), (parts, same_types, parallel)) =
                    (read_table(&text, 1), read_table(&text, random.u64(2..6)));
                assert_eq!((types, &sequential), (same_types, &parallel), "seed {seed}");
                split_count += usize::from(parts > 1);
            }
        }
        assert!(split_count > 180, "only {split_count} of 360 files were divided");
    }
}
