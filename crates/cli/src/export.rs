//! `export`: the code of `extract`, into a local file.

use std::path::Path;

use lakegate_columnar::{FileSink, RecordBatchSink, text::TextSink};
use lakegate_config::file::{Format, NewRows, PostgresConnection};
use lakegate_core::{Error, ErrorKind, Result, secret::Secret, template::Template};
use lakegate_postgres::{Session, Settings, SourceTable};
use serde_json::json;

use crate::{
    arguments::Export,
    output::{ExitStatus, Output},
};

/// Runs `lakegate export`: copies a Postgres table to a local file, in the format that its extension names.
pub async fn export_table(export: Export, output: Output) -> Result<ExitStatus> {
    let format = parse_file_format(&export.out)?;
    let read_variable = |name| std::env::var(name).ok();
    let defaults = PostgresConnection {
        user: read_variable("PGUSER").or(read_variable("USER")),
        database: read_variable("PGDATABASE"),
        port: read_variable("PGPORT").and_then(|port| port.parse().ok()),
        ..Default::default()
    };
    let mut settings = Settings::new(&Secret::new("the URL".into(), &export.url)?, &defaults)?;
    settings.password = settings.password.or(read_variable("PGPASSWORD"));
    settings.apply_default_options(&read_variable("PGOPTIONS").unwrap_or_default())?;
    let Export { table, out, columns, exclude, as_text, filter, .. } = export;
    let config = NewRows { table, columns, exclude, as_text, filter: filter.map(Template), ..Default::default() };

    let convert_write_error = |error: std::io::Error| {
        Error::invalid(format!("cannot write {}: {error}", out.display()))
            .with_fix("check that its directory exists and may be written")
    };
    // Renamed on completion, so a failed export leaves an existing file unchanged.
    let directory = out.parent().filter(|directory| !directory.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let partial = tempfile::Builder::new()
        .prefix(".lakegate-")
        .make_in(directory, |path| std::fs::File::create_new(path))
        .map_err(convert_write_error)?;

    let session = Session::connect(settings, None).await?;
    let source = SourceTable::open_untracked(&session, &config).await?;
    let copy_into = async |sink: &mut dyn RecordBatchSink| {
        source.copy_all_rows(sink).await.map_err(|error| {
            // The other cause of this error kind, an oversized row, has its own fix.
            if error.kind == ErrorKind::ValueOutOfRange && !session.has_oversized_row() {
                error.with_fix("fix the row, or write the column as text with --as-text")
            } else {
                error
            }
        })
    };
    let rows = match format {
        Format::Parquet => {
            let mut sink = FileSink::new(partial.as_file().try_clone()?);
            copy_into(&mut sink).await?;
            sink.finish()?
        }
        Format::Csv | Format::Jsonl => {
            let mut sink = TextSink::new(partial.as_file(), format);
            copy_into(&mut sink).await?;
            sink.row_count()
        }
    };
    session.close().await;
    let bytes = partial.persist(&out).map_err(|error| convert_write_error(error.error))?.metadata()?.len();
    output.print_result(&json!({"file": out, "rows": rows, "bytes": bytes}), || {
        format!("Wrote {rows} rows to {} ({bytes} bytes)", out.display())
    });
    Ok(ExitStatus::Success)
}

fn parse_file_format(path: &Path) -> Result<Format> {
    let extension = path.extension().unwrap_or_default();
    Format::ALL.into_iter().find(|format| extension.eq_ignore_ascii_case(format.extension())).ok_or_else(|| {
        Error::invalid(format!("the extension of {} names no format that `export` writes", path.display()))
            .with_fix("end the file name with .parquet, .csv or .jsonl")
    })
}
