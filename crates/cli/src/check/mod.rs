//! `check`: evaluates rules on files or live tables, with the functions' own code.

pub mod dataset;
mod files;
mod format;
pub mod live;
mod result;
mod tables;

use lakegate_config::Document;
use lakegate_core::{Error, Result};
use lakegate_state::report::Verdict;

pub use self::format::{CheckFormat, format_measures};
use self::result::{CheckResult, get_worst_verdict};
use crate::{
    arguments::{CheckArguments, GlobalOptions},
    interrupt::run_interruptible,
    output::{self, ExitStatus, Output},
};

/// `lakegate check`.
pub async fn run_check(project: &GlobalOptions, arguments: CheckArguments, output: Output) -> Result<ExitStatus> {
    let is_text = arguments.format == CheckFormat::Text;
    if output.json && !is_text {
        return Err(Error::invalid("--json and --format both select the output's format").with_fix("pass one of them"));
    }
    // Other formats are stored and published by CI systems.
    let reads_samples = arguments.samples || (is_text && !output.json && !arguments.no_samples);
    let subject = arguments.pipeline.clone().or(arguments.table.table.clone()).unwrap_or(arguments.data.join(", "));
    let build_results = |findings| vec![CheckResult { subject: subject.clone(), step: None, findings }];
    let read_rules = || Document::read(arguments.rules.as_deref().unwrap_or("".as_ref()));
    let results = async {
        if let Some(name) = &arguments.pipeline {
            let deployment = project.load_deployment()?;
            return run_interruptible(tables::check_pipeline(&deployment, name, &arguments, reads_samples)).await;
        }
        Ok(build_results(Ok(if arguments.data.is_empty() {
            run_interruptible(tables::check_table(project, &arguments, &read_rules()?, reads_samples)).await?
        } else {
            files::check_files(&arguments, &read_rules()?.parse_rules()?, reads_samples).await?
        })))
    };
    let results = match results.await {
        Err(error) if is_text => return Err(error),
        // A report that shows the error is better than a missing one.
        results => results.unwrap_or_else(|error| build_results(Err(error))),
    };
    match arguments.format {
        CheckFormat::Text => output.print_result(&format::build_json(&results), || format::format_text(&results, true)),
        CheckFormat::Junit => output::print_stdout(format::format_junit(&results)?),
        CheckFormat::Markdown => output::print_stdout(format::format_markdown(&results)),
    }
    if !is_text {
        output::print_stderr(format::format_text(&results, false));
    }
    Ok(match get_worst_verdict(&results) {
        Verdict::Error => ExitStatus::Error,
        verdict => ExitStatus::from_success(!verdict.is_blocking()),
    })
}
