//! The `lakegate` command. Data goes to stdout; progress and errors go to stderr.

mod arguments;
mod capture;
mod check;
mod client;
mod compile;
mod confirm;
mod deploy;
mod deployed;
mod destroy;
mod dev;
mod diff;
mod doctor;
mod export;
mod init;
mod inspect;
mod installation;
mod interrupt;
mod local_secrets;
mod logs;
mod output;
mod pause;
mod poll;
mod proofs;
mod recovery;
mod report;
mod rules;
mod show;
mod start;
mod status;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use lakegate_core::{Result, redact::redact_credentials};
use lakegate_state::resume::RetryOptions;

use crate::{
    arguments::{Arguments, Command},
    client::DeploymentClient,
    output::{ExitStatus, Output},
};

fn main() -> ExitCode {
    lakegate_runtime::keep_freed_memory();
    let arguments = Arguments::try_parse().unwrap_or_else(exit_with_usage);
    if matches!(arguments.command, Command::Check { .. } | Command::Rules(rules::RulesCommand::Suggest(_))) {
        // SAFETY: no thread has been started yet.
        #[expect(unsafe_code)]
        unsafe {
            lakegate_file_check::configure_polars()
        };
    }
    let output = Output { json: arguments.project.json };
    // SAFETY: no thread has been started yet.
    #[expect(unsafe_code)]
    if let Err(error) = unsafe { dev::isolate_environment(&arguments) } {
        output.print_error(&error);
        return ExitCode::from(2);
    }
    let environment = arguments.project.env.clone();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    match runtime.map_err(Into::into).and_then(|runtime| runtime.block_on(run_command(arguments, output))) {
        Ok(ExitStatus::Success) => ExitCode::SUCCESS,
        Ok(ExitStatus::Failed) => ExitCode::from(1),
        Ok(ExitStatus::Error) => ExitCode::from(2),
        Err(error) => {
            output.print_error(&error.with_environment(environment.as_deref()));
            ExitCode::from(2)
        }
    }
}

/// Prints the help or a usage error. The latter quotes arguments, which can hold a password.
fn exit_with_usage(error: clap::Error) -> Arguments {
    let text = error.render().to_string();
    if !error.use_stderr() || redact_credentials(&text) == text {
        error.exit()
    }
    output::print_stderr(redact_credentials(&text));
    std::process::exit(error.exit_code())
}

async fn run_command(Arguments { project, command }: Arguments, output: Output) -> Result<ExitStatus> {
    let client = async || DeploymentClient::connect_deployed(&project).await;
    let reader = async || DeploymentClient::connect_for_reading(&project).await;
    let starter = async |allows_difference: bool| {
        let client = client().await?;
        if allows_difference { Ok(client) } else { client.require_same_definition().map(|()| client) }
    };
    match command {
        Command::Init { template, name } => init::write_template(&project.file, template, name, output),
        Command::Dev(arguments) => dev::run_dev(&project, arguments, output).await,
        Command::Validate => compile::validate_file(&project, output),
        Command::Synth { out } => compile::synthesize_plan(&project.load_deployment()?, &out, output),
        Command::Schema { markdown, rules } => Ok(compile::print_schema(markdown, rules)),
        Command::Deploy { out, yes } => {
            deploy::deploy_stack(&DeploymentClient::connect(project.load_deployment()?).await?, &out, yes, output).await
        }
        Command::Diff => diff::print_diff(&DeploymentClient::connect(project.load_deployment()?).await?, output).await,
        Command::Destroy { yes } => {
            destroy::destroy_deployment(&DeploymentClient::connect_if_deployed(&project).await?, yes, output).await
        }
        Command::Doctor => doctor::run_doctor(project.load_deployment()?, output).await,
        Command::Run { pipeline, date, params, no_wait, deployed } => {
            start::run_pipeline(&starter(deployed).await?, &pipeline, date, params, !no_wait, output).await
        }
        Command::Poll { pipeline, no_wait } => poll::poll_pipeline(&client().await?, &pipeline, !no_wait, output).await,
        Command::Backfill(range) => start::backfill_periods(&starter(range.deployed).await?, range, output).await,
        Command::Retry { run, from, done, force, no_wait } => {
            start::retry_run(&client().await?, &run, &RetryOptions { from, done, force }, !no_wait, output).await
        }
        Command::Skip { run } => recovery::skip_run(&client().await?, &run, output).await,
        Command::Pause(selection) => pause::pause_pipelines(&client().await?, &selection, output).await,
        Command::Resume(selection) => pause::resume_pipelines(&client().await?, &selection, output).await,
        Command::Accept { pipeline, gaps: true, .. } => {
            recovery::accept_gaps(&client().await?, &pipeline, output).await
        }
        Command::Accept { pipeline, slot_dropped: true, .. } => {
            recovery::accept_dropped_slot(&client().await?, &pipeline, output).await
        }
        Command::Accept { pipeline, slot_dropped: false, .. } => {
            recovery::accept_change(&client().await?, &pipeline, output).await
        }
        Command::Resync { pipeline, table: Some(table) } => {
            recovery::resync_table(&client().await?, &pipeline, &table, output).await
        }
        Command::Resync { pipeline, table: None } => {
            recovery::resync_pipeline(&client().await?, &pipeline, output).await
        }
        Command::Status(arguments) => {
            status::print_status(DeploymentClient::connect_if_deployed(&project).await?, arguments, output).await
        }
        Command::Logs { run, follow } => logs::print_logs(&client().await?, &run, follow, output).await,
        Command::Runs { pipeline, limit } => inspect::list_runs(&reader().await?, pipeline, limit, output).await,
        Command::Show { run } => show::show_run(&reader().await?, &run, output).await,
        Command::Report { pipelines, out, days } => {
            report::write_report(&reader().await?.select_pipelines(&pipelines)?, &out, days, output).await
        }
        Command::Export(export) => export::export_table(export, output).await,
        Command::Check(arguments) => check::run_check(&project, arguments, output).await,
        Command::Rules(rules::RulesCommand::Suggest(arguments)) => {
            rules::suggest::suggest_rules(&project, arguments, output).await
        }
        Command::Rules(rules::RulesCommand::Import(arguments)) => rules::import::import_rules(&arguments, output),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "lakegate", &mut script);
            output::print_stdout(String::from_utf8_lossy(&script));
            Ok(ExitStatus::Success)
        }
    }
}
