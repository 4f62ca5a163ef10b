//! `destroy`: stops a deployment's work, drops its slots and removes its stack. Every step can be repeated.

use std::time::Duration;

use futures::{StreamExt, TryStreamExt};
use jiff::Timestamp;
use lakegate_aws::Stacks;
use lakegate_config::{
    deployment::Function,
    file::{Connection, PostgresConnection},
};
use lakegate_core::{Error, ErrorKind, Result, error::Cause};
use lakegate_runtime::{abandoned, records, renaming};
use lakegate_state::{
    keys,
    pipeline::PipelineState,
    run::{NextAction, Run},
    teardown::Teardown,
    transition::RunEvent,
};
use serde_json::json;
use tokio::time::{Instant, sleep};

use crate::{
    client::DeploymentClient,
    confirm::require_confirmation,
    output::{ExitStatus, Output, print_stderr},
};

/// What `infra/cdk/lib/app.ts` gives the stack of `lakegate deploy`.
const STACK_DESCRIPTION: &str = "Lakegate pipelines";
const POLL_INTERVAL: Duration = Duration::from_secs(2);
/// How long runs may take to be cancelled, and a capture to release its slot.
const STOP_TIMEOUT: Duration = Duration::from_mins(2);

/// What manages the deployment's resources.
#[derive(PartialEq)]
enum Owner {
    Lakegate,
    /// The user's CDK app, with its stack's name.
    Cdk(String),
    Terraform,
    /// There are no resources.
    Nobody,
}

/// `lakegate destroy`.
pub async fn destroy_deployment(client: &DeploymentClient, is_confirmed: bool, output: Output) -> Result<ExitStatus> {
    let (deployment, stacks) = (&client.deployment, Stacks::new(client.aws.config()));
    let (stack_name, owner, states) =
        (deployment.format_prefix(), find_owner(client, &stacks).await?, load_states(client).await?);
    if owner != Owner::Nobody {
        print_stderr(describe_plan(client, &owner, &states).await?);
        if !is_confirmed {
            require_confirmation(
                &format!("Destroy `{}`?", deployment.name),
                "nothing was destroyed without confirmation",
            )?;
        }
    }
    let (mut cancelled_runs, mut dropped_slots) = (Vec::new(), Vec::new());
    if client.is_deployed {
        stop_triggers(client, &states).await?;
        cancelled_runs = cancel_runs(client).await?;
        dropped_slots = drop_slots(client).await?;
    } else {
        for (name, state) in states.iter().filter(|(_, state)| may_have_slot(state)) {
            let statement = abandoned::format_drop_statement(&client.aws, name, state);
            print_stderr(format!(
                "warning: no function is left to drop the slot of `{name}`; run `{statement}` on its source"
            ));
        }
    }
    if owner == Owner::Lakegate {
        delete_stack(&stacks, &stack_name).await?;
    }
    let (bucket, command) = (&client.aws.store.bucket, format_removal_command(&owner));
    if command.is_none() {
        end_teardown(client).await?;
    }
    let data = json!({
        "deployment": deployment.name,
        "removed": command.is_none(),
        "cancelled_runs": cancelled_runs,
        "dropped_slots": dropped_slots,
        "bucket": bucket,
        "command": command,
    });
    output.print_result(&data, || {
        let (name, kept) = (&deployment.name, format!("The work bucket {bucket} and all delivered data are kept."));
        let (stopped, command) = (format!("`{name}` is stopped and has no slots. {kept}"), command.clone().unwrap_or_default());
        match &owner {
            Owner::Lakegate => format!("Removed the stack {stack_name}. {kept}"),
            Owner::Nobody => format!("`{name}` is not deployed in this account and region ({}).", client.region),
            Owner::Cdk(stack) => format!(
                "{stopped}\nYour CDK app owns its resources. Delete the construct and deploy, or remove all of {stack} with:\n\n  {command}"
            ),
            Owner::Terraform => format!(
                "{stopped}\nNo CloudFormation stack owns its resources. If your Terraform module is named `lakegate`, remove them with:\n\n  {command}"
            ),
        }
    });
    Ok(ExitStatus::Success)
}

/// Ends the pause that `destroy` set on any pipeline.
pub async fn end_teardown(client: &DeploymentClient) -> Result<()> {
    for (name, _) in load_states(client).await?.iter().filter(|(_, state)| state.teardown.is_some()) {
        records::update_state(&client.aws, name, |state| {
            state.end_teardown();
            Ok(())
        })
        .await?;
    }
    Ok(())
}

async fn find_owner(client: &DeploymentClient, stacks: &Stacks) -> Result<Owner> {
    let name = client.deployment.format_prefix();
    Ok(match stacks.find_stack(&name).await? {
        Some(_) if stacks.find_template_description(&name).await?.as_deref() == Some(STACK_DESCRIPTION) => {
            Owner::Lakegate
        }
        _ if !client.is_deployed => Owner::Nobody,
        _ => {
            let function = client.deployment.format_function_name(Function::Settle);
            stacks.find_owning_stack(&function).await?.map_or(Owner::Terraform, Owner::Cdk)
        }
    })
}

fn format_removal_command(owner: &Owner) -> Option<String> {
    match owner {
        Owner::Lakegate | Owner::Nobody => None,
        Owner::Cdk(stack) => Some(format!("aws cloudformation delete-stack --stack-name {stack}")),
        Owner::Terraform => {
            let kept = ["bucket", "bucket_public_access_block", "bucket_policy"]
                .map(|resource| format!("module.lakegate.aws_s3_{resource}.work"));
            Some(format!("terraform state rm {} && terraform destroy -target=module.lakegate", kept.join(" ")))
        }
    }
}

/// The state of every pipeline, removed ones included, under its current name.
async fn load_states(client: &DeploymentClient) -> Result<Vec<(String, PipelineState)>> {
    let aws = &client.aws;
    let mut names = match aws.objects().list_directories(&aws.store.format_url(keys::PIPELINES), None, usize::MAX).await
    {
        Err(error) if error.cause == Some(Cause::MissingBucket) => return Ok(Vec::new()),
        names => names?,
    };
    names.extend(client.deployment.pipelines.keys().cloned());
    names.sort();
    names.dedup();
    let reads = futures::stream::iter(names).map(async |name| -> Result<_> {
        let (state, successor) = renaming::inspect_state(aws, &name).await?.unwrap_or_default();
        Ok(successor.is_none().then_some((name, state)))
    });
    Ok(reads.buffered(16).try_collect::<Vec<_>>().await?.into_iter().flatten().collect())
}

fn may_have_slot(state: &PipelineState) -> bool {
    state.capture.as_ref().is_some_and(|capture| capture.may_have_slot())
}

async fn describe_plan(client: &DeploymentClient, owner: &Owner, states: &[(String, PipelineState)]) -> Result<String> {
    let deployment = &client.deployment;
    let mut steps = vec!["stop every trigger".to_owned()];
    let open_runs = if states.is_empty() { Vec::new() } else { client.load_open_runs().await? };
    steps.extend(open_runs.iter().map(|run| format!("cancel {} and its jobs", run.id)));
    steps.extend(states.iter().filter(|(_, state)| may_have_slot(state)).map(|(name, _)| {
        format!("drop the replication slot of `{name}`, which then needs `resync` after a later deploy")
    }));
    steps.push(match owner {
        Owner::Lakegate => format!("remove the stack {}, with its logs", deployment.format_prefix()),
        Owner::Cdk(_) | Owner::Terraform | Owner::Nobody => "print the command that removes its resources".into(),
    });
    Ok(format!(
        "Destroying `{}` in {} will:\n  - {}\nThe work bucket {} and all delivered data are kept.",
        deployment.name,
        client.region,
        steps.join("\n  - "),
        client.aws.store.bucket
    ))
}

async fn stop_triggers(client: &DeploymentClient, states: &[(String, PipelineState)]) -> Result<()> {
    let (aws, deployment) = (&client.aws, &client.deployment);
    let writes = futures::stream::iter(states).map(async |(name, _)| {
        let teardown = Teardown { machine_created: aws.executions.get_machine_creation_time(name).await? };
        records::update_state(aws, name, |state| {
            // The capture of a rename's source is on its way here.
            let pipeline =
                deployment.pipelines.get(name).filter(|pipeline| state.find_rename_source(pipeline).is_none());
            let connection = pipeline.and_then(|pipeline| deployment.connections.get(&pipeline.changes()?.connection));
            state.begin_teardown(teardown.clone(), connection.and_then(get_postgres_settings), Timestamp::now());
            Ok(())
        })
        .await
    });
    writes.buffered(4).try_collect().await
}

fn get_postgres_settings(connection: &Connection) -> Option<&PostgresConnection> {
    if let Connection::Postgres(settings) = connection { Some(settings) } else { None }
}

/// Ends every open run, and has `settle`, which has the secrets, cancel their jobs. Returns their ids.
async fn cancel_runs(client: &DeploymentClient) -> Result<Vec<String>> {
    let (aws, deadline, mut ids) = (&client.aws, Instant::now() + STOP_TIMEOUT, Vec::new());
    let settle = client.deployment.format_function_name(Function::Settle);
    // The first round also starts any claimed run and completes any rename, which the next one then finds.
    for round in 0.. {
        let mut runs = client.load_open_runs().await?;
        runs.retain(|run| {
            run.completion.as_ref().is_none_or(|end| !end.settled || matches!(end.next_action, NextAction::RetryAt(_)))
        });
        if runs.is_empty() && round > 0 {
            break;
        }
        for run in &runs {
            let abort = |run: &mut Run| run.apply_event(RunEvent::DestroyRequested, Timestamp::now());
            records::update_run(aws, &run.id, abort).await?;
            aws.executions.stop_execution(run).await?;
            if !ids.contains(&run.id.to_string()) {
                print_stderr(format!("Cancelling {}", run.id));
                ids.push(run.id.to_string());
            }
        }
        let settled = client.functions.invoke_function(&settle, &json!({})).await;
        if Instant::now() > deadline {
            let cause = settled.err().map(|error| format!(": {}", error.message)).unwrap_or_default();
            return Err(ErrorKind::TimedOut
                .with_message(format!("`settle` has not ended every run, so the stack was not removed{cause}"))
                .with_fix("`lakegate runs` lists them; run `destroy` again once their jobs can be cancelled"));
        }
        sleep(if round > 0 { POLL_INTERVAL } else { Duration::ZERO }).await;
    }
    Ok(ids)
}

/// Returns the pipelines whose slots were dropped. Fails with the SQL if any slot remains.
async fn drop_slots(client: &DeploymentClient) -> Result<Vec<String>> {
    let (mut dropped, mut problems, mut fixes) = (Vec::new(), Vec::new(), Vec::new());
    for (name, state) in load_states(client).await?.into_iter().filter(|(_, state)| may_have_slot(state)) {
        print_stderr(format!("Dropping the replication slot of {name}"));
        match request_drop(client, &name).await {
            Ok(()) => dropped.push(name),
            Err(error) => {
                problems.push(format!("the slot of `{name}` cannot be dropped: {}", error.message));
                fixes.push(abandoned::format_drop_instructions(&client.aws, &client.deployment, &name, &state));
            }
        }
    }
    if problems.is_empty() {
        return Ok(dropped);
    }
    let [destroy, deploy] = ["destroy", "deploy"].map(|command| client.deployment.format_command(command));
    Err(Error::invalid(format!("the pipelines are paused and nothing was removed, since {}", problems.join("; ")))
        .with_fix(format!(
            "{}. Then run `{destroy}` again; `{deploy}` or `lakegate resume` instead ends the pause",
            fixes.join("; ")
        )))
}

async fn request_drop(client: &DeploymentClient, name: &str) -> Result<()> {
    let (poll, deadline) = (client.deployment.format_function_name(Function::Poll), Instant::now() + STOP_TIMEOUT);
    loop {
        let response = client.functions.invoke_function(&poll, &json!({"teardown": name})).await?;
        let state = records::load_state(&client.aws, name).await?;
        if !may_have_slot(&state) {
            return Ok(());
        }
        let error: Error = serde_json::from_value(response["detail"].clone()).map_err(Error::internal)?;
        // Once the capture is stopped, `poll` has connected, and a capture in progress soon releases the slot.
        let is_stopped = state.capture.is_some_and(|capture| capture.slot.is_none());
        if !is_stopped || !error.kind.is_transient() || Instant::now() > deadline {
            return Err(error);
        }
        sleep(POLL_INTERVAL).await;
    }
}

async fn delete_stack(stacks: &Stacks, name: &str) -> Result<()> {
    print_stderr(format!("Removing the stack {name}"));
    stacks.delete_stack(name).await?;
    loop {
        sleep(POLL_INTERVAL).await;
        match stacks.find_stack(name).await? {
            None => return Ok(()),
            Some(stack) if stack.status.ends_with("_IN_PROGRESS") => {}
            Some(stack) => {
                return Err(Error::invalid(format!("the stack {name} is {}: {}", stack.status, stack.status_reason))
                    .with_fix("its events in the CloudFormation console give the cause; then run `destroy` again"));
            }
        }
    }
}
