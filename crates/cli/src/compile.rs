//! `validate`, `synth` and `schema`: commands that need only the file.

use std::{
    fs::{self, File},
    io::Write,
    path::Path,
};

use lakegate_config::deployment::{Deployment, Function};
use lakegate_core::{Error, Result, to_json};
use serde::Serialize;
use serde_json::json;
use zip::{ZipWriter, write::SimpleFileOptions};

use crate::{
    arguments::GlobalOptions,
    installation::Installation,
    output::{self, ExitStatus, Output},
};

/// Step Functions takes a definition of 1 MB, and a task's input of 256 KiB.
const MACHINE_LIMIT: usize = 1_000_000;
const STEP_LIMIT: usize = 200_000;

/// `lakegate validate`.
pub fn validate_file(project: &GlobalOptions, output: Output) -> Result<ExitStatus> {
    let source = project.read_document()?;
    let all: Vec<Option<String>> = source.list_environments().into_iter().map(Some).collect();
    let mut checked = Vec::new();
    for environment in if project.env.is_some() || all.is_empty() { vec![project.env.clone()] } else { all } {
        let deployment = source.compile_deployment(environment.as_deref())?;
        lakegate_statemachine::build_plan(&deployment)?;
        compile_machines(&deployment)?;
        checked.push(deployment);
    }
    let (mut data, mut text) = (Vec::new(), String::new());
    for deployment in &checked {
        let (name, pipelines) = (&deployment.name, deployment.pipelines.keys().collect::<Vec<_>>());
        let measures = deployment.allocate_measure_metrics();
        let rule_count: usize = measures.iter().map(|step| step.rule_count).sum();
        let metric_count: usize = measures.iter().map(|step| step.published_count).sum();
        text += &format!("{name} is valid: {} pipeline(s), {metric_count} Measure metric(s)\n", pipelines.len());
        if metric_count < rule_count {
            text += &format!("  {} more rule(s) exceed `max_measure_metrics`\n", rule_count - metric_count);
        }
        data.push(json!({"deployment": name, "pipelines": pipelines, "measures": rule_count, "measure_metrics": metric_count}));
    }
    output.print_result(&data, || text);
    Ok(ExitStatus::Success)
}

fn compile_machines(deployment: &Deployment) -> Result<Vec<(&String, String)>> {
    let compile = |(name, pipeline)| {
        let text = format_json(&lakegate_statemachine::compile_machine(deployment, pipeline));
        if text.len() > MACHINE_LIMIT || text.lines().any(|line| line.len() > STEP_LIMIT) {
            return Err(Error::invalid(format!(
                "`{name}` is too large for Step Functions: a step may be 200 kB, and a pipeline 1 MB"
            ))
            .with_fix("move long SQL into a view, or split the pipeline"));
        }
        Ok((name, text))
    };
    deployment.pipelines.iter().map(compile).collect()
}

fn format_json(value: &impl Serialize) -> String {
    serde_json::to_string_pretty(value).unwrap_or_default() + "\n"
}

/// `lakegate synth`.
pub fn synthesize_plan(deployment: &Deployment, out: &Path, output: Output) -> Result<ExitStatus> {
    let functions = write_plan(deployment, out)?;
    let zips =
        Installation::locate_installation().find_function_zips(deployment.hosting.architecture, &functions, false)?;
    match &zips {
        Some(zips) => write_functions(deployment, zips, out)?,
        None => output::print_stderr(
            "The plan lacks the functions' zips, which this installation has yet to build. `lakegate deploy` builds them.",
        ),
    }
    let data =
        json!({"plan": out.join("plan.json"), "pipelines": deployment.pipelines.len(), "functions": zips.is_some()});
    output.print_result(&data, || {
        format!("Wrote {} and {} state machine(s)", out.join("plan.json").display(), deployment.pipelines.len())
    });
    Ok(ExitStatus::Success)
}

/// Writes the plan and the machines, and returns the functions that they need.
pub fn write_plan(deployment: &Deployment, out: &Path) -> Result<Vec<Function>> {
    let (plan, machines) = (lakegate_statemachine::build_plan(deployment)?, compile_machines(deployment)?);
    let write = || {
        fs::create_dir_all(out.join("machines"))?;
        // Only files of ours go: `out` may be a directory that has others.
        for entry in fs::read_dir(out.join("machines"))? {
            let path = entry?.path();
            if path.to_string_lossy().ends_with(".asl.json") {
                fs::remove_file(path)?;
            }
        }
        for (name, text) in &machines {
            fs::write(out.join(&plan.machines[*name].definition), text)?;
        }
        fs::write(out.join("plan.json"), format_json(&plan))
    };
    write().map_err(|error| {
        Error::invalid(format!("cannot write to {}: {error}", out.display()))
            .with_fix("choose another directory with --out")
    })?;
    Ok(Function::ALL.into_iter().filter(|function| plan.functions.contains_key(&function.to_string())).collect())
}

/// Writes the function zips of the deployment to `out`.
pub fn write_functions(deployment: &Deployment, zips: &[(Function, std::path::PathBuf)], out: &Path) -> Result<()> {
    fs::create_dir_all(out.join("functions"))?;
    for (function, built) in zips {
        let path = out.join(format!("functions/{function}.zip"));
        // Not `fs::copy`, which would pass on an installation's read-only mode.
        std::io::copy(&mut File::open(built)?, &mut File::create(&path)?)?;
        if function.needs_deployment() {
            let mut zip =
                ZipWriter::new_append(File::options().read(true).write(true).open(&path)?).map_err(Error::internal)?;
            // A fixed time, so that an unchanged file deploys nothing.
            let options =
                SimpleFileOptions::default().last_modified_time(zip::DateTime::default()).unix_permissions(0o644);
            zip.start_file("deployment.json", options).map_err(Error::internal)?;
            zip.write_all(to_json(deployment).as_bytes())?;
            zip.finish().map_err(Error::internal)?;
        }
    }
    Ok(())
}

/// `lakegate schema`.
pub fn print_schema(markdown: bool, rules: bool) -> ExitStatus {
    output::print_stdout(if markdown {
        lakegate_config::render_reference_page()
    } else if rules {
        format_json(&lakegate_config::build_rules_schema())
    } else {
        schema_text()
    });
    ExitStatus::Success
}

/// The JSON Schema of the pipeline file.
pub fn schema_text() -> String {
    format_json(&lakegate_config::build_json_schema())
}
