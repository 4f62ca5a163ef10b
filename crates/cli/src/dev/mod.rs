//! `dev`: runs the pipeline file on a local AWS emulator. Only the deployment is adapted, never a function or a machine.

mod alerts;
mod emulator;
mod progress;
mod resources;
mod rows;
mod session;
mod setup;
mod slots;
mod writes;

use std::{env, path::Path, process::Command};

use clap::{Args, Subcommand};
use lakegate_config::deployment::Deployment;
use lakegate_core::{Error, ErrorKind, Result};
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};

use self::{
    alerts::AlertReceiver,
    emulator::Emulator,
    session::{Session, SessionRecord},
    setup::Setup,
};
use crate::{
    arguments::{self, Arguments, GlobalOptions},
    client::DeploymentClient,
    compile,
    deployed::FileState,
    installation::Installation,
    output::{ExitStatus, Output, print_stderr},
};

/// The value of `--env` that selects the running session. No environment of a file can have this name.
pub const ENVIRONMENT: &str = "@dev";

/// The arguments of `lakegate dev`.
#[derive(Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct DevArguments {
    /// Run only this pipeline; can be repeated
    #[arg(long = "pipeline", value_name = "NAME")]
    pipelines: Vec<String>,
    /// Allow the listed writes to real systems without asking
    #[arg(long)]
    yes: bool,
    #[command(subcommand)]
    command: Option<DevCommand>,
}

#[derive(Subcommand)]
enum DevCommand {
    /// Print the rows that the running session has delivered
    Rows {
        /// An s3:// prefix, or an Iceberg table as NAMESPACE.TABLE
        target: String,
    },
}

/// For `dev` and `--env @dev`, replaces the process's AWS settings with the emulator's. No child inherits the user's.
///
/// # Safety
/// No other thread may be running.
#[expect(unsafe_code)]
pub unsafe fn isolate_environment(Arguments { project, command }: &Arguments) -> Result<()> {
    use arguments::Command::{Deploy, Destroy, Dev};
    let endpoint = match command {
        Dev(DevArguments { command: None, .. }) => None,
        Dev(_) => Some(session::find_running_session(&project.file)?.endpoint),
        _ if !is_selected(project) => return Ok(()),
        Deploy { .. } | Destroy { .. } => {
            return Err(Error::invalid(format!(
                "--env {ENVIRONMENT} selects a session, which cannot be deployed or destroyed"
            ))
            .with_fix("Ctrl-C removes the session; to apply an edit, start it again"));
        }
        _ => Some(session::find_running_session(&project.file)?.endpoint),
    };
    for (name, _) in env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"AWS_")) {
        // SAFETY: the caller guarantees that there is no other thread.
        unsafe { env::remove_var(name) };
    }
    for (name, value) in emulator::list_aws_variables(endpoint.as_deref()) {
        // SAFETY: as above.
        unsafe { env::set_var(name, value) };
    }
    Ok(())
}

/// Whether `--env` selects the running session.
pub fn is_selected(project: &GlobalOptions) -> bool {
    project.env.as_deref() == Some(ENVIRONMENT)
}

/// The pipeline file as it is now, adapted as the running session adapted it.
pub fn load_session_deployment(project: &GlobalOptions) -> Result<Deployment> {
    let setup = session::find_running_session(&project.file)?.setup;
    Ok(setup.adapt_deployment(project.read_document()?.compile_deployment(setup.environment.as_deref())?))
}

/// Like [`load_session_deployment`]. If the file has become invalid, the deployment has only the session's name.
pub fn identify_session_deployment(project: &GlobalOptions) -> Result<(Deployment, FileState)> {
    let name = session::find_running_session(&project.file)?.setup.name;
    Ok(match load_session_deployment(project) {
        Ok(deployment) => (deployment, FileState::Valid),
        Err(_) => (Deployment::from_name(&name)?, FileState::Invalid),
    })
}

/// `lakegate dev`.
pub async fn run_dev(project: &GlobalOptions, arguments: DevArguments, output: Output) -> Result<ExitStatus> {
    if let Some(DevCommand::Rows { target }) = &arguments.command {
        return rows::print_rows(&session::find_running_session(&project.file)?, target).await;
    }
    for stale in session::list_stale_sessions()? {
        if let Err(error) = stale.remove().await {
            print_stderr(format!("warning: {error}"));
        }
    }
    let environment = project.env.as_deref().filter(|name| *name != ENVIRONMENT);
    let original = project.read_document()?.compile_deployment(environment)?;
    let (setup, mut secrets) = Setup::build(&original, &arguments.pipelines, &|name| env::var(name).ok())?;
    let deployment = setup.adapt_deployment(original);
    setup.notes.iter().for_each(print_stderr);
    writes::confirm_writes(&writes::list_real_writes(&deployment), arguments.yes)?;
    let slots = slots::connect_to_sources(&deployment).await?;
    let receiver = AlertReceiver::start().await?;
    secrets.extend(receiver.list_webhook_secrets(&deployment));

    let port = emulator::find_free_port()?;
    let endpoint = emulator::format_endpoint(port);
    let session = Session::create(SessionRecord { file: project.file.canonicalize()?, endpoint, setup, slots })?;
    let mut emulator = None;
    let result = async {
        let program = emulator::install_emulator()?;
        let deploy_command = prepare_deploy_command(&deployment, &session.directory.join("plan"))?;
        let interrupt = listen_for_signals()?;
        let emulator = emulator.insert(Emulator::spawn(&program, port, &session.directory)?);
        let serve = async {
            print_stderr(format!("Starting the emulator. Its log is {}", emulator.log.display()));
            emulator.wait_until_listening().await?;
            let client = emulator::create_client(deployment, &session.record.endpoint);
            resources::create_resources(&client, &secrets).await?;
            print_stderr("Deploying to it.");
            emulator.run_tool(deploy_command).await?;
            print_instructions(&client, &session.record, project, output);
            tokio::select! {
                result = progress::print_progress(&client) => result,
                error = emulator.wait_for_exit() => Err(error),
            }
        };
        tokio::select! { biased; () = interrupt => Ok(()), result = serve => result }
    }
    .await;
    // The functions must have ended before the slots are dropped, or a poll could create one again.
    if let Some(emulator) = emulator {
        emulator.stop().await;
    }
    let removal = session.remove().await;
    if let (Err(_), Err(error)) = (&result, &removal) {
        print_stderr(format!("warning: {error}"));
    }
    result.and(removal)?;
    print_stderr("Stopped. The emulator's data is deleted.");
    Ok(ExitStatus::Success)
}

/// Writes the plan to `out`, and returns the command of the CDK app that deploys it.
fn prepare_deploy_command(deployment: &Deployment, out: &Path) -> Result<Command> {
    let installation = Installation::locate_installation();
    let functions = compile::write_plan(deployment, out)?;
    let zips = installation.find_function_zips(deployment.hosting.architecture, &functions, true)?;
    compile::write_functions(deployment, &zips.unwrap_or_default(), out)?;
    let mut node = Command::new("node");
    node.arg(installation.cdk_app()?.join("dist/bin/deploy.js")).arg(out);
    Ok(node)
}

/// Handles SIGINT, SIGTERM and SIGHUP from now on. The future completes at the first.
fn listen_for_signals() -> Result<impl Future<Output = ()>> {
    let (mut interrupt, mut terminate, mut hangup) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?, signal(SignalKind::hangup())?);
    Ok(async move {
        tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {}, _ = hangup.recv() => {} }
    })
}

fn print_instructions(client: &DeploymentClient, record: &SessionRecord, project: &GlobalOptions, output: Output) {
    let deployment = &client.deployment;
    let pipelines: Vec<&str> = deployment.pipelines.keys().map(String::as_str).collect();
    let data = json!({"deployment": deployment.name, "endpoint": record.endpoint, "pipelines": pipelines});
    output.print_result(&data, || {
        let file = if project.has_default_file() { String::new() } else { format!(" -f {}", project.file.display()) };
        let mut commands = vec![deployment.format_command("status")];
        commands.extend(deployment.pipelines.values().take(3).map(|pipeline| {
            let verb = if progress::is_polled(pipeline) { "poll" } else { "run" };
            deployment.format_command(format!("{verb} {}", pipeline.name()))
        }));
        commands.extend(rows::suggest_target(deployment).map(|target| format!("lakegate dev rows {target}")));
        let commands: String = commands.iter().map(|command| format!("\n  {command}{file}")).collect();
        format!(
            "Running {} at {}. Ctrl-C stops it. In another terminal:{commands}",
            pipelines.join(", "),
            record.endpoint
        )
    });
}

fn build_missing_program_error(program: &std::ffi::OsStr, error: &std::io::Error, fix: &str) -> Error {
    ErrorKind::NotFound.with_message(format!("cannot run {}: {error}", program.display())).with_fix(fix)
}
