//! IAM: each role gets what the file makes it use, and no more.

use std::collections::BTreeSet;

use lakegate_config::{
    deployment::*,
    file::{AlertEvent, Connection, Trigger},
};
use lakegate_core::{Error, Result, template::Template, to_json};
use lakegate_state::keys;
use serde_json::{Value, json};

use crate::{
    ACCOUNT, PARTITION, REGION, format_arn,
    reconcile_access::{allow_reconciled_targets, list_reconciled_pipelines},
    target_access::allow_targets,
};

/// A role's inline policies hold 10,240 characters; filling in the account and region adds some.
const POLICY_LIMIT: usize = 9500;

/// `None` if there are no `resources`.
pub fn build_allow_statement(actions: &[&str], resources: impl IntoIterator<Item = String>) -> Option<Value> {
    let resources: BTreeSet<String> = resources.into_iter().collect();
    (!resources.is_empty()).then(|| json!({"Effect": "Allow", "Action": actions, "Resource": resources}))
}

/// The name of the queue for failed asynchronous invocations.
pub fn format_dead_letter_queue_name(deployment: &Deployment) -> String {
    format!("{}-dead-letters", deployment.format_prefix())
}

fn list_steps(deployment: &Deployment, function: Function) -> impl Iterator<Item = &Step> {
    deployment
        .pipelines
        .values()
        .flat_map(|pipeline| pipeline.list_leaves())
        .filter(move |step| step.action.function() == Some(function))
}

/// The connections that a function opens.
pub fn list_connections(deployment: &Deployment, function: Function) -> Vec<&Connection> {
    let mut names: BTreeSet<&String> =
        list_steps(deployment, function).flat_map(|step| step.action.list_connections()).collect();
    for pipeline in deployment.pipelines.values() {
        let leaves = pipeline.list_leaves();
        if leaves.iter().any(|step| step.action.is_job() && step.action.function() == Some(function)) {
            names.extend(pipeline.metadata.get_recipients(AlertEvent::Submitted));
        }
        match function {
            // A file does not show which connection has the slot of a removed pipeline.
            Function::Poll => names.extend(deployment.list_postgres_connections().map(|(name, _)| name)),
            Function::Settle => {
                names.extend(pipeline.metadata.alert.iter().flat_map(|alert| &alert.to));
                let file_recipients = deployment.alert.iter().flat_map(|alert| &alert.to);
                names.extend(file_recipients.filter(|name| deployment.connections.contains_key(*name)));
                // It cancels the jobs and statements that a stopped execution or a removed pipeline leaves behind.
                let connections = deployment.connections.iter();
                names.extend(connections.filter(|(_, c)| c.capabilities().is_asynchronous).map(|(name, _)| name));
            }
            Function::Dispatch => names.extend(pipeline.new_object().and_then(|trigger| trigger.connection.as_ref())),
            Function::Extract | Function::Archive | Function::Databricks => {}
            Function::Load | Function::Reconcile | Function::Dataproc | Function::Query | Function::Check => {}
        }
    }
    names.into_iter().map(|name| &deployment.connections[name]).collect()
}

/// The secrets with the keys of `hash` masks, which only the functions that read rows of a source need.
fn list_mask_secrets(deployment: &Deployment, function: Function) -> impl Iterator<Item = &str> {
    let subjects = list_reconciled_pipelines(deployment).into_iter().filter(move |_| function == Function::Reconcile);
    let own = deployment.pipelines.values().filter_map(move |pipeline| match (function, pipeline.trigger.as_ref()?) {
        (Function::Poll | Function::Extract, Trigger::Changes(source)) => source.get_mask_secret(),
        (Function::Extract, Trigger::NewRows(source)) => source.get_mask_secret(),
        _ => None,
    });
    own.chain(subjects.filter_map(|(subject, _)| subject.source.get_mask_secret()))
}

/// Whether `function` starts runs. Without a trigger that polls, `poll` only drops slots.
fn starts_runs(deployment: &Deployment, function: Function) -> bool {
    function.needs_deployment()
        && (function != Function::Poll || deployment.pipelines.values().any(|pipeline| pipeline.metadata.has_batches))
}

/// Returns the statements of `function`'s role. Fails above `POLICY_LIMIT`.
pub fn build_function_policy(deployment: &Deployment, function: Function, in_vpc: bool) -> Result<Vec<Value>> {
    let connections = list_connections(deployment, function);
    let topics = connections
        .iter()
        .filter_map(|connection| if let Connection::Sns(sns) = connection { Some(sns.topic.clone()) } else { None });
    let machines = format_arn("states", &format!("stateMachine:{}*", deployment.format_machine_prefix()));
    let executions = format_arn("states", &format!("execution:{}*", deployment.format_machine_prefix()));
    let (controls, settles) = (function.needs_deployment(), function == Function::Settle);
    let mut policy = vec![
        build_allow_statement(
            &["logs:CreateLogStream", "logs:PutLogEvents"],
            [format_arn("logs", &format!("log-group:/aws/lambda/{}:*", deployment.format_function_name(function)))],
        ),
        build_allow_statement(
            &["secretsmanager:GetSecretValue"],
            connections
                .iter()
                .filter_map(|connection| connection.secret())
                .chain(list_mask_secrets(deployment, function))
                .map(format_secret_arn),
        ),
        build_allow_statement(&["kms:Decrypt", "kms:GenerateDataKey"], deployment.hosting.kms_keys.clone()),
        build_allow_statement(&["sns:Publish"], topics),
        build_allow_statement(&["states:StartExecution"], starts_runs(deployment, function).then(|| machines.clone())),
        build_allow_statement(&["states:DescribeStateMachine"], settles.then_some(machines)),
        build_allow_statement(&["states:DescribeExecution"], settles.then_some(executions)),
        build_allow_statement(&["events:PutEvents"], settles.then(|| format_arn("events", "event-bus/default"))),
        build_allow_statement(
            &["sqs:SendMessage"],
            controls.then(|| format_arn("sqs", &format_dead_letter_queue_name(deployment))),
        ),
        // Lambda manages a function's network interfaces with its role, and these actions take no narrower resource.
        build_allow_statement(
            &[
                "ec2:CreateNetworkInterface",
                "ec2:DescribeNetworkInterfaces",
                "ec2:DescribeSubnets",
                "ec2:DeleteNetworkInterface",
                "ec2:AssignPrivateIpAddresses",
                "ec2:UnassignPrivateIpAddresses",
            ],
            in_vpc.then(|| "*".into()),
        ),
    ];
    policy.extend(allow_work_bucket(deployment, function));
    policy.extend(allow_user_buckets(deployment, function));
    if function == Function::Load {
        policy.extend(allow_targets(deployment, deployment.pipelines.values(), true));
    }
    if function == Function::Reconcile {
        policy.extend(allow_reconciled_targets(deployment));
    }
    let policy: Vec<Value> = policy.into_iter().flatten().collect();
    if to_json(&policy).len() > POLICY_LIMIT {
        return Err(Error::invalid(format!(
            "the `{function}` function uses more secrets, tables and S3 directories than one IAM role can list"
        ))
        .with_fix("split the file into two deployments"));
    }
    Ok(policy)
}

/// The prefixes of the work bucket that a role writes, reads and deletes.
type Grants = [&'static [&'static str]; 3];

/// Every function that starts runs or has steps writes the records of runs.
const RUN_GRANTS: Grants = [&["runs/", keys::OPEN], &[], &[]];
/// With a `changes` trigger, `poll`, `extract` and `reconcile` capture.
const CAPTURE_GRANTS: Grants = [&[keys::CHANGES], &[], &[]];

/// The queued runs of every pipeline.
const QUEUES: &str = "pipelines/*/queue/";

/// What `function` needs outside any step.
fn get_function_grants(function: Function) -> Option<Grants> {
    match function {
        Function::Poll => Some([&["pipelines/"], &[], &[]]),
        Function::Dispatch => Some([&["pipelines/"], &[], &[QUEUES]]),
        // Segments outlive the last `changes` trigger of a file by `keep_files`.
        Function::Settle => {
            Some([&["pipelines/", "journal/"], &[keys::FILES], &[keys::OPEN, keys::FILES, keys::CHANGES, QUEUES]])
        }
        Function::Extract | Function::Archive | Function::Databricks => None,
        Function::Load | Function::Reconcile | Function::Dataproc | Function::Query | Function::Check => None,
    }
}

/// The steps of a function share their grants, so that a deploy revokes none from a running execution.
fn get_step_grants(route: Route<'_>) -> Grants {
    use QueryStep::*;
    match route {
        Route::Extract(ExtractStep::Extract(_) | ExtractStep::ExtractChanges(_) | ExtractStep::DeleteRows(_)) => {
            [&[keys::FILES, "pipelines/"], &[], &[keys::FILES]]
        }
        Route::Archive(ArchiveStep::Archive) => [&[], &[keys::FILES], &[]],
        Route::Load(LoadStep::Load(_)) | Route::Reconcile(ReconcileStep::Reconcile(..)) => {
            [&[keys::FILES, "pipelines/"], &[], &[]]
        }
        Route::Databricks(DatabricksStep::Land | DatabricksStep::Job(_)) => [&["pipelines/"], &[keys::FILES], &[]],
        Route::Dataproc(DataprocStep::Batch(_)) | Route::Settle(SettleStep::Notify(_)) => [&["pipelines/"], &[], &[]],
        Route::Query(Query(_) | Execute(_) | Check(..) | Ready(..) | ForEach(_))
        | Route::Check(CheckStep::Check { .. }) => [&[keys::FILES], &["pipelines/", "journal/"], &[]],
    }
}

fn allow_work_bucket(deployment: &Deployment, function: Function) -> Vec<Option<Value>> {
    let bucket = format!("arn:{PARTITION}:s3:::{}", deployment.format_bucket_name(ACCOUNT, REGION));
    let routes = list_steps(deployment, function).filter_map(|step| step.action.route());
    let mut grants: Vec<Grants> = routes.map(get_step_grants).chain(get_function_grants(function)).collect();
    let mut subjects = list_reconciled_pipelines(deployment).into_iter().map(|(subject, _)| &subject.metadata.name);
    let captures = (matches!(function, Function::Poll | Function::Extract) && deployment.has_changes_trigger())
        || (function == Function::Reconcile && subjects.any(|name| deployment.captures_changes(name)));
    grants.extend((!function.needs_deployment() || starts_runs(deployment, function)).then_some(RUN_GRANTS));
    grants.extend(captures.then_some(CAPTURE_GRANTS));
    let [writes, reads, deletes] = [0, 1, 2].map(|index| {
        grants.iter().flat_map(|grant| grant[index]).map(|prefix| format!("{bucket}/{prefix}*")).collect::<Vec<_>>()
    });
    vec![
        // Without this, S3 answers a missing key with 403.
        build_allow_statement(&["s3:ListBucket"], [bucket.clone()]),
        build_allow_statement(&["s3:GetObject", "s3:PutObject", "s3:AbortMultipartUpload"], writes),
        build_allow_statement(&["s3:GetObject"], reads),
        build_allow_statement(&["s3:DeleteObject"], deletes),
    ]
}

fn allow_user_buckets(deployment: &Deployment, function: Function) -> Vec<Option<Value>> {
    let specs = || list_steps(deployment, function).map(|step| step.action.spec());
    let targets = specs().filter_map(|spec| spec.file_target).filter(|target| target.connection.is_none());
    let s3 = format_s3_arn;
    let bucket_of = |path: &str| s3(path.split('/').next().unwrap_or_default());
    let triggers = deployment.pipelines.values().filter_map(Pipeline::new_object);
    let patterns = triggers.filter(|_| function == Function::Dispatch).map(|trigger| &trigger.pattern);
    let markers = specs().filter_map(|spec| spec.marker).chain(patterns);
    let marker_paths: Vec<&str> = markers.filter_map(|marker| marker.fixed_prefix().strip_prefix("s3://")).collect();
    let directories = widen_prefixes(targets.map(|target| get_fixed_prefix(target.to)).collect());
    vec![
        // A retry deletes the files that it supersedes.
        build_allow_statement(
            &["s3:PutObject", "s3:GetObject", "s3:DeleteObject", "s3:AbortMultipartUpload"],
            directories.iter().map(|path| s3(path) + "*"),
        ),
        build_allow_statement(&["s3:GetObject"], marker_paths.iter().map(|path| s3(path) + "*")),
        build_allow_statement(&["s3:ListBucket"], marker_paths.iter().map(|path| bucket_of(path))),
    ]
}

fn get_fixed_prefix(to: &Template) -> String {
    let path = &to.fixed_prefix()["s3://".len()..];
    if to.is_fixed() && !path.ends_with('/') { format!("{path}/") } else { path.into() }
}

/// A matrix can name more directories than a policy holds. Above 40, the deepest are replaced by their parents.
pub fn widen_prefixes(directories: Vec<String>) -> BTreeSet<String> {
    let mut directories: BTreeSet<String> = directories.into_iter().collect();
    let depth = |path: &String| path.trim_end_matches('/').matches('/').count();
    while let Some(deepest) =
        directories.iter().map(depth).max().filter(|deepest| directories.len() > 40 && *deepest > 0)
    {
        let parent = |path: String| match path.trim_end_matches('/').rfind('/') {
            Some(end) if depth(&path) == deepest => path[..=end].to_owned(),
            _ => path,
        };
        directories = directories.into_iter().map(parent).collect();
    }
    directories
}

/// The ARN of the bucket or object at `path`, which has no `s3://`.
pub fn format_s3_arn(path: &str) -> String {
    format!("arn:{PARTITION}:s3:::{}", escape_resource_path(path))
}

/// Characters that IAM or a deploying tool would interpret match as any one character.
fn escape_resource_path(path: &str) -> String {
    path.replace(['*', '$', '{', '@'], "?")
}

fn format_secret_arn(secret: &str) -> String {
    // Secrets Manager appends six characters to a name. A given ARN may or may not have them.
    if secret.starts_with("arn:") {
        format!("{secret}*")
    } else {
        format_arn("secretsmanager", &format!("secret:{secret}-??????"))
    }
}

fn allow_invocation(deployment: &Deployment, functions: impl Iterator<Item = Function>) -> Option<Value> {
    build_allow_statement(
        &["lambda:InvokeFunction"],
        functions
            .map(|function| format_arn("lambda", &format!("function:{}", deployment.format_function_name(function)))),
    )
}

/// Returns the statements of the state machines' role.
pub fn build_machine_policy(deployment: &Deployment) -> Vec<Value> {
    let used = Function::ALL.into_iter().filter(|function| list_steps(deployment, *function).next().is_some());
    allow_invocation(deployment, used).into_iter().collect()
}

/// Returns the statements of EventBridge Scheduler's role.
pub fn build_scheduler_policy(deployment: &Deployment, functions: &BTreeSet<Function>) -> Vec<Value> {
    let scheduled = functions.iter().copied().filter(|function| starts_runs(deployment, *function));
    [
        allow_invocation(deployment, scheduled),
        build_allow_statement(&["sqs:SendMessage"], [format_arn("sqs", &format_dead_letter_queue_name(deployment))]),
    ]
    .into_iter()
    .flatten()
    .collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tests::compile_pipeline;

    /// The resources on which `function` may call `action`, outside the work bucket.
    fn list_resources(deployment: &Deployment, function: Function, action: &str) -> Vec<String> {
        let policy = build_function_policy(deployment, function, false).unwrap();
        let statements =
            policy.iter().filter(|statement| statement["Action"].as_array().unwrap().contains(&action.into()));
        let resources = statements.flat_map(|statement| statement["Resource"].as_array().unwrap());
        let names = resources.map(|arn| arn.as_str().unwrap().rsplit(':').next().unwrap().to_owned());
        names.filter(|name| !name.starts_with("lakegate-shop")).collect()
    }

    #[test]
    fn function_reads_only_the_secrets_of_its_steps() {
        let deployment =
            compile_pipeline("steps: [query: { connection: db, sql: select 1 }, notify: { to: slack, text: hi }]");
        assert_eq!(list_resources(&deployment, Function::Query, "secretsmanager:GetSecretValue"), ["db-??????"]);
    }

    /// The functions that may call `action` on a resource that ends with `suffix`.
    fn list_allowed_functions(deployment: &Deployment, action: &str, suffix: &str) -> Vec<String> {
        let has_entry = |list: &Value, suffix: &str| {
            list.as_array().unwrap().iter().any(|entry| entry.as_str().unwrap().ends_with(suffix))
        };
        let is_allowed =
            |statement: &Value| has_entry(&statement["Action"], action) && has_entry(&statement["Resource"], suffix);
        let functions = crate::build_plan(deployment).unwrap().functions.into_iter();
        functions.filter(|(_, function)| function.policy.iter().any(is_allowed)).map(|(name, _)| name).collect()
    }

    fn compile_source(trigger: &str) -> Deployment {
        compile_pipeline(&format!("trigger: {{ {trigger} }}, steps: [query: {{ connection: trino, sql: select 1 }}]"))
    }

    #[test]
    fn only_poll_and_extract_read_segments_and_the_mask_key() {
        let deployment = compile_source(
            "changes: { connection: db, publication: all, mask_secret: mask-key, tables: { t: { mask: { a: hash } } } }",
        );
        for (action, suffix) in [
            ("s3:PutObject", "/changes/*"),
            ("s3:GetObject", "/changes/*"),
            ("GetSecretValue", ":mask-key-??????"),
            ("GetSecretValue", ":db-??????"),
        ] {
            assert_eq!(list_allowed_functions(&deployment, action, suffix), ["extract", "poll"], "{action} {suffix}");
        }
        assert_eq!(list_allowed_functions(&deployment, "s3:DeleteObject", "/changes/*"), ["settle"]);
    }

    #[test]
    fn only_extract_reads_the_mask_key_of_new_rows() {
        let deployment =
            compile_source("new_rows: { connection: db, table: t, mask_secret: mask-key, mask: { a: hash } }");
        assert_eq!(list_allowed_functions(&deployment, "GetSecretValue", ":mask-key-??????"), ["extract"]);
    }

    #[test]
    fn new_rows_gets_no_access_to_segments() {
        let deployment = compile_source("new_rows: { connection: db, table: t }");
        assert!(list_allowed_functions(&deployment, "s3:GetObject", "/changes/*").is_empty());
    }

    #[test]
    fn poll_without_a_trigger_can_only_drop_slots() {
        let deployment = compile_pipeline("steps: [notify: { to: slack, text: hi }]");
        assert_eq!(list_allowed_functions(&deployment, "GetSecretValue", ":db-??????"), ["poll"]);
        assert_eq!(list_allowed_functions(&deployment, "s3:PutObject", "/pipelines/*"), ["poll", "settle"]);
        assert_eq!(list_allowed_functions(&deployment, "s3:PutObject", "/runs/*"), ["settle"]);
        assert_eq!(list_allowed_functions(&deployment, "states:StartExecution", ""), ["settle"]);
    }

    #[test]
    fn settle_opens_alert_channels_and_asynchronous_connections() {
        let deployment = compile_pipeline("alert: { to: email }, steps: [query: { connection: db, sql: select 1 }]");
        let kinds: Vec<_> = list_connections(&deployment, Function::Settle).into_iter().map(Connection::kind).collect();
        assert_eq!(kinds, ["sns", "gcp", "databricks"]);
    }

    #[test]
    fn write_access_ends_at_the_first_template_value() {
        let deployment = compile_pipeline(
            "trigger: { new_rows: { connection: db, table: t } }, steps: [archive: { to: s3://lake/a }, archive: { to: 's3://lake/b/x{{ date }}' }, land: { connection: lakehouse, to: 'dbfs:/a' }]",
        );
        assert_eq!(list_resources(&deployment, Function::Archive, "s3:PutObject"), ["lake/a/*", "lake/b/x*"]);
        assert!(list_resources(&deployment, Function::Databricks, "s3:PutObject").is_empty());
    }

    #[test]
    fn s3_marker_gets_read_access_only() {
        let deployment = compile_pipeline(
            "steps: [ready: { marker: s3://lake/done }, ready: { connection: google, marker: gs://other/done }]",
        );
        assert_eq!(list_resources(&deployment, Function::Query, "s3:GetObject"), ["lake/done*"]);
        assert_eq!(list_resources(&deployment, Function::Query, "s3:ListBucket"), ["lake"]);
        assert!(list_resources(&deployment, Function::Query, "s3:PutObject").is_empty());
    }

    #[test]
    fn only_dispatch_gets_access_to_the_markers_of_new_object() {
        let compile_trigger = |keys: &str| {
            compile_pipeline(&format!(
                "trigger: {{ new_object: {{ {keys} }} }}, steps: [notify: {{ to: slack, text: hi }}]"
            ))
        };
        let deployment = compile_trigger("pattern: 's3://drop/dt={{ date }}/ok'");
        assert_eq!(list_resources(&deployment, Function::Dispatch, "s3:GetObject"), ["drop/dt=*"]);
        assert_eq!(list_resources(&deployment, Function::Dispatch, "s3:ListBucket"), ["drop"]);
        assert!(list_resources(&deployment, Function::Settle, "s3:GetObject").is_empty());
        let deployment = compile_trigger("pattern: 'gs://drop/{{ date }}/ok', connection: google");
        assert_eq!(list_connections(&deployment, Function::Dispatch)[0].kind(), "gcp");
    }

    #[test]
    fn more_than_40_prefixes_widen_to_their_parent() {
        let widen = |count| widen_prefixes((0..count).map(|index| format!("lake/raw/t{index}/")).collect());
        assert_eq!(widen(40).len(), 40);
        assert_eq!(widen(41), BTreeSet::from(["lake/raw/".to_owned()]));
    }

    #[test]
    fn wildcards_and_variables_in_a_path_match_one_character() {
        assert_eq!(escape_resource_path("lake/*/${x}@"), "lake/?/??x}?");
    }
}
