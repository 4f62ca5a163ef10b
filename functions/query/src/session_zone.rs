//! Rejects a `query` or an `execute` whose date or time value the engine would convert in an unrelated time zone.

use lakegate_columnar::CollectingSink;
use lakegate_connector::engine::extract_single_row;
use lakegate_core::{Error, ErrorKind, template::Template};
use lakegate_quality::{find_column, get_time_type, is_expected_zone};
use lakegate_runtime::{StatementRunner, StepOutcome};
use lakegate_sql::{Sql, SqlWriter, TimeComparison, TimeType};

const PURPOSE: &str = "session zone";

/// Fails if `template` compares an instant with a local date or time, in neither UTC nor the pipeline's zone.
pub async fn reject_zone_dependence(statements: &StatementRunner<'_>, template: &Template) -> Result<(), StepOutcome> {
    let (context, engine) = (statements.context, &statements.engine);
    let writer = SqlWriter::new(engine.dialect(), &context.values);
    let Some(zone_sql) = engine.dialect().get_condition_syntax().and_then(|syntax| syntax.render_session_zone()) else {
        return Ok(());
    };
    let comparisons = writer.find_time_comparisons(template)?;
    // An invocation that only polls the statement does not test it again.
    let is_submitted = context.get_step_record().operations.iter().any(|operation| {
        operation.attempt == context.entered.attempt
            && operation.purpose.as_ref().is_some_and(|purpose| !purpose.starts_with(PURPOSE))
    });
    if comparisons.is_empty() || is_submitted {
        return Ok(());
    }
    let (sql, mut result) = (writer.build_sql(format!("SELECT {zone_sql}")), CollectingSink::default());
    statements.run_query(PURPOSE, &sql, &mut result).await?;
    let zone = extract_single_row(&result)?.into_iter().flatten().next().unwrap_or_default();
    if is_expected_zone(&zone, &context.definition.pipeline.calendar.get_zone()?, context.invocation.now()) {
        return Ok(());
    }
    for table in writer.list_table_candidates(template)? {
        // The warehouse is running by now, and a recorded failure would be submitted again after each wait.
        let run_query = async |sql: Sql| {
            let mut result = CollectingSink::default();
            engine.read_result(&sql, context.get_deadline(), &mut result).await.map(|()| result)
        };
        let render_probe = |_: &[String]| writer.build_sql(format!("SELECT * FROM {table} LIMIT 0"));
        let columns = match engine.load_columns(&table, &render_probe, context.get_deadline(), run_query).await {
            // The path is not a table. If it should be one, the statement itself reports that.
            Err(error) if matches!(error.kind, ErrorKind::QueryFailed | ErrorKind::AccessDenied) => continue,
            columns => columns?,
        };
        for comparison in &comparisons {
            let column_type = find_column(&columns, &comparison.column).and_then(get_time_type);
            if let Some(column_type) = column_type.filter(|column_type| comparison.depends_on_zone(*column_type)) {
                return Err(build_zone_error(comparison, column_type, &zone).into());
            }
        }
    }
    Ok(())
}

fn build_zone_error(comparison: &TimeComparison, column_type: TimeType, zone: &str) -> Error {
    let TimeComparison { column, value_name, .. } = comparison;
    let (type_name, value) = match column_type {
        TimeType::Date => ("DATE", "{{ date }}".into()),
        TimeType::Local => ("TIMESTAMP_NTZ", format!("TIMESTAMP_NTZ '{{{{ {value_name} }}}}'")),
        TimeType::Instant => ("TIMESTAMP", "{{ period.start }}".into()),
    };
    Error::invalid(format!(
        "`{column}` is a {type_name}, so its comparison with `{value_name}` depends on the warehouse's time zone, \
         which is {zone}: neither UTC nor the pipeline's zone"
    ))
    .with_fix(format!("write a value of the column's type, as in {column} >= {value}, or set `timezone` to that zone"))
}
