//! `dev rows`: prints what a session has delivered to the emulator.

use std::io::Write;

use lakegate_aws::Aws;
use lakegate_columnar::text::{TextSink, convert_parquet};
use lakegate_config::{
    deployment::{Deployment, TargetName},
    file::{Connection, Format},
};
use lakegate_core::{Error, ErrorKind, Result, location::ObjectUrl};
use lakegate_iceberg::Catalog;

use super::{
    emulator::{ACCOUNT, REGION, build_config},
    session::SessionRecord,
    setup::is_rest_catalog,
};
use crate::output::ExitStatus;

/// An argument of `dev rows` for the first step of `deployment` that delivers to the emulator.
pub fn suggest_target(deployment: &Deployment) -> Option<String> {
    deployment.pipelines.values().find_map(|pipeline| {
        let table = pipeline.list_loads().first().map(|(_, load)| load.build_target_pattern(pipeline));
        let mut targets = pipeline.list_leaves().into_iter().filter_map(|step| step.action.file_target());
        let prefix = targets.find(|target| target.connection.is_none()).map(|target| target.to.fixed_prefix().into());
        table.map(|table| table.to_string().replace('*', "TABLE")).or(prefix)
    })
}

/// Stdout, on which a closed pipe, as after `| head`, ends the process without an error.
struct PipeOutput;

impl Write for PipeOutput {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        match std::io::stdout().write(bytes) {
            Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => std::process::exit(0),
            result => result,
        }
    }

    fn flush(&mut self) -> std::io::Result<()> {
        std::io::stdout().flush()
    }
}

/// Prints the rows of `target` as JSON Lines. CSV files are printed as they are.
pub async fn print_rows(record: &SessionRecord, target: &str) -> Result<ExitStatus> {
    let machines = format!("arn:aws:states:{REGION}:{ACCOUNT}:stateMachine:");
    let aws = Aws::new(&build_config(&record.endpoint), String::new(), machines);
    let exists = if target.contains("://") {
        print_files(&aws, &ObjectUrl::parse_s3(target)?).await?
    } else {
        print_table(&aws, record, target).await?
    };
    if !exists {
        return Err(ErrorKind::NotFound
            .with_message(format!("the session has delivered nothing to {target}"))
            .with_fix("check the name, and see `lakegate status --env @dev`"));
    }
    Ok(ExitStatus::Success)
}

async fn print_files(aws: &Aws, prefix: &ObjectUrl) -> Result<bool> {
    let mut has_files = false;
    for object in aws.objects().list_objects(prefix, usize::MAX).await? {
        let extension = object.key.rsplit('.').next();
        let Some(format) = Format::ALL.into_iter().find(|format| Some(format.extension()) == extension) else {
            continue;
        };
        let file = aws.objects().download_object(&ObjectUrl { key: object.key, ..prefix.clone() }).await?;
        match format {
            Format::Parquet => convert_parquet(file.path(), Format::Jsonl, PipeOutput)?,
            Format::Jsonl | Format::Csv => std::io::copy(&mut file.reopen()?, &mut PipeOutput)?,
        };
        has_files = true;
    }
    Ok(has_files)
}

async fn print_table(aws: &Aws, record: &SessionRecord, target: &str) -> Result<bool> {
    let (namespace, table) = target.rsplit_once('.').ok_or_else(|| {
        Error::invalid(format!("`{target}` names no files and no table"))
            .with_fix("write s3://BUCKET/PREFIX or NAMESPACE.TABLE")
    })?;
    let name = TargetName { namespace: namespace.split('.').map(Into::into).collect(), table: table.into() };
    for connection in record.setup.connections.values().filter(|connection| !is_rest_catalog(connection)) {
        let Connection::Iceberg(connection) = connection else { continue };
        let catalog = Catalog::open(aws, connection).await?;
        let Some(table) = catalog.load_table(&name).await? else { continue };
        let (columns, mut sink) = (table.list_columns(), TextSink::new(PipeOutput, Format::Jsonl));
        for file in table.list_data_files(table.get_current_snapshot_id()).await? {
            let mut reader = table.read_rows(&file, &columns).await?;
            while let Some(batch) = reader.next_batch().await? {
                sink.push(&batch)?;
            }
        }
        return Ok(true);
    }
    Ok(false)
}
