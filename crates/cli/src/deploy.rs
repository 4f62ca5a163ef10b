//! `deploy`: `synth`, `diff`, then the CDK app.

use std::{path::Path, process::Command};

use lakegate_config::deployment::Function;
use lakegate_core::{ErrorKind, Result};
use lakegate_runtime::renaming;
use serde_json::json;

use crate::{
    capture,
    client::DeploymentClient,
    compile,
    confirm::require_confirmation,
    destroy,
    diff::DeploymentDiff,
    installation::{self, Installation},
    output::{self, ExitStatus, Output},
};

/// Fails on a topic that would drop alarms, and warns of one that alarms omit.
async fn check_alarm_topics(client: &DeploymentClient) -> Result<()> {
    for topic in lakegate_statemachine::list_all_alarm_topics(&client.deployment) {
        match client.aws.diagnose_alarm_topic(&topic).await {
            Ok(None) => {}
            Err(error) if error.kind == ErrorKind::InvalidInput => return Err(error),
            // Deploying needs no permission to read a topic.
            Ok(Some(warning)) | Err(warning) => output::print_stderr(format!("warning: {warning}")),
        }
    }
    Ok(())
}

/// Shows the diff, and unless `is_confirmed` asks if it affects data or cannot be computed.
async fn review_changes(client: &DeploymentClient, is_confirmed: bool) -> Result<()> {
    let refusal = match DeploymentDiff::load(client).await {
        Ok(diff) => {
            output::print_stderr(diff.format_text());
            diff.affects_data.then_some("nothing was deployed, since this change affects data")
        }
        Err(error) => {
            output::print_stderr(format!("warning: cannot compare the file with the deployment: {error}"));
            Some("nothing was deployed, since the effect on data is unknown")
        }
    };
    refusal.filter(|_| !is_confirmed).map_or(Ok(()), |refusal| require_confirmation("Deploy anyway?", refusal))
}

/// Ends the pause of an earlier `destroy`, and has `settle` carry out renames now instead of at its timer.
async fn start_pipelines(client: &DeploymentClient) -> Result<()> {
    destroy::end_teardown(client).await?;
    for pipeline in client.deployment.pipelines.values() {
        if renaming::is_rename_pending(&client.aws, pipeline).await? {
            let settle = client.deployment.format_function_name(Function::Settle);
            return client.functions.invoke_function(&settle, &json!({})).await.map(drop);
        }
    }
    Ok(())
}

/// `lakegate deploy`.
pub async fn deploy_stack(
    client: &DeploymentClient,
    out: &Path,
    is_confirmed: bool,
    output: Output,
) -> Result<ExitStatus> {
    let (deployment, home) = (&client.deployment, Installation::locate_installation());
    let functions = compile::write_plan(deployment, out)?;
    check_alarm_topics(client).await?;
    let zips = home.find_function_zips(deployment.hosting.architecture, &functions, true)?.unwrap_or_default();
    compile::write_functions(deployment, &zips, out)?;
    review_changes(client, is_confirmed).await?;
    let mut node = Command::new("node");
    node.arg(home.cdk_app()?.join("dist/bin/deploy.js")).arg(out).env("AWS_REGION", &client.region);
    installation::run_program(&mut node, "install Node.js 26 or later")?;
    // With `--yes`, deploying needs no access to the work bucket or the functions.
    if let Err(error) = start_pipelines(client).await {
        output::print_stderr(format!("warning: any rename waits for the five-minute timer: {}", error.message));
    }
    for warning in capture::list_abandoned_slots(client).await.unwrap_or_default() {
        output::print_stderr(format!("warning: {warning}"));
    }
    let data = json!({"stack": deployment.format_prefix(), "region": client.region, "bucket": client.aws.store.bucket});
    output.print_result(&data, || {
        let [doctor, status] = ["doctor", "status"].map(|command| deployment.format_command(command));
        format!(
            "Deployed {} to {}. `{doctor}` tries its connections, and `{status}` shows its runs.",
            deployment.format_prefix(),
            client.region
        )
    });
    Ok(ExitStatus::Success)
}
