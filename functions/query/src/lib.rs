//! The steps that run where the data is: `query`, `execute`, `check`, `for_each` and `ready`.

mod check;
mod each;
mod engine;
mod ready;
mod session_zone;
mod table_check;

pub use engine::open_engine;
pub use table_check::{QueryRunner, TableCheck};

use lakegate_config::{
    deployment::{QueryStep, Route},
    file::{Execute, Query},
};
use lakegate_core::Error;
use lakegate_core::Result;
use lakegate_runtime::{Invocation, PartWriter, StepContext, StepOutcome, StepResult, delivery, run_step};
use lakegate_sql::SqlWriter;
use lakegate_state::progress::PartProgress;
use lakegate_state::task::{Task, TaskResponse};

/// Runs a step that needs a SQL engine, or `ready`.
pub async fn handle_task(invocation: &Invocation<'_>, task: Task) -> Result<TaskResponse> {
    let result = run_step(invocation, task, async |context| {
        let Some(Route::Query(step)) = context.step.action.route() else {
            return Err(context.build_misrouted_error().into());
        };
        match step {
            QueryStep::Query(step) => run_query(context, step).await,
            QueryStep::Execute(step) => run_execute(context, step).await,
            QueryStep::Check(step, table) => check::run_check(context, step, table).await,
            QueryStep::ForEach(step) => Ok(each::aggregate_item_results(context, step).await?),
            QueryStep::Ready(step, subject) => ready::wait_until_ready(context, step, subject).await,
        }
    })
    .await;
    lakegate_postgres::close_dropped_sessions().await;
    result
}

async fn run_query(context: &StepContext<'_>, step: &Query) -> Result<StepResult, StepOutcome> {
    // A large result takes several invocations to save, and is read only once.
    if context.get_progress::<PartProgress>()?.manifest_key.is_none() {
        let statements = crate::engine::open_runner(context, &step.connection).await?;
        session_zone::reject_zone_dependence(&statements, &step.sql).await?;
        let sql = SqlWriter::new(statements.engine.dialect(), &context.values).render_statement(&step.sql)?;
        let mut parts = PartWriter::new(&context.aws.store, context.generate_unique_prefix());
        statements.run_query("query", &sql, &mut parts).await?;
        let key = parts.publish_manifest().await?;
        context
            .update_progress(|progress: &mut PartProgress| _ = progress.manifest_key.get_or_insert(key.clone()))
            .await?;
    }
    let key = context
        .get_progress::<PartProgress>()?
        .manifest_key
        .ok_or_else(|| Error::internal("the query saved no result"))?;
    let result = lakegate_runtime::records::load_manifest(context.aws, &key).await?;
    let done = match &step.save {
        Some(_) => delivery::build_delivery_result(delivery::write_directory(context, &result).await?, &result),
        None => {
            delivery::remove_superseded_outputs(context, &[]).await?;
            StepResult::default().with_value("rows", result.row_count())
        }
    };
    Ok(StepResult { manifest: Some(key), ..done })
}

async fn run_execute(context: &StepContext<'_>, step: &Execute) -> Result<StepResult, StepOutcome> {
    let statements = crate::engine::open_runner(context, &step.connection).await?;
    session_zone::reject_zone_dependence(&statements, &step.sql).await?;
    statements
        .run_write(&SqlWriter::new(statements.engine.dialect(), &context.values).render_statement(&step.sql)?)
        .await?;
    Ok(StepResult::default())
}
