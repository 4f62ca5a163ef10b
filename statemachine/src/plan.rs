//! `plan.json`: every resource of a deployment, decided here so that CDK and Terraform only map it.

use std::collections::{BTreeMap, BTreeSet};

use indexmap::IndexMap;
use lakegate_config::{
    deployment::{Deployment, Function},
    file::{Architecture, Trigger, Vpc},
};
use lakegate_core::Result;
use serde::Serialize;
use serde_json::Value;

use crate::{
    ACCOUNT, PARTITION, REGION, access, history,
    monitoring::{self, Alarm},
    triggers::{self, EventRule, Schedule},
};

/// The content of `plan.json`.
#[derive(Serialize)]
pub struct Plan {
    pub format: u32,
    /// Names the stack and the schedule group.
    pub name: String,
    pub account: Option<String>,
    pub region: Option<String>,
    pub tags: IndexMap<String, String>,
    pub bucket: String,
    pub dead_letter_queue: String,
    pub log_retention_days: u32,
    pub architecture: Architecture,
    pub environment: BTreeMap<&'static str, String>,
    pub functions: BTreeMap<String, FunctionPlan>,
    pub machines: BTreeMap<String, MachinePlan>,
    pub machine_policy: Vec<Value>,
    pub schedules: BTreeMap<String, Schedule>,
    pub scheduler_policy: Vec<Value>,
    pub rules: BTreeMap<String, EventRule>,
    pub alarms: BTreeMap<String, Alarm>,
    pub dashboard: String,
}

/// A Lambda function and its role's policy.
#[derive(Serialize)]
pub struct FunctionPlan {
    pub name: String,
    pub zip: String,
    pub memory_mb: u32,
    pub storage_mb: u32,
    pub timeout_seconds: u32,
    /// Whether schedules or rules invoke it, so that its failures go to the dead-letter queue.
    pub asynchronous: bool,
    pub vpc: Option<Vpc>,
    pub policy: Vec<Value>,
}

/// A state machine's name, and the path of its definition.
#[derive(Serialize)]
pub struct MachinePlan {
    pub name: String,
    pub definition: String,
}

/// Decides every resource of `deployment`. Fails if a role's policy or an execution's history would be too large.
pub fn build_plan(deployment: &Deployment) -> Result<Plan> {
    for pipeline in deployment.pipelines.values() {
        history::select_poll_schedule(deployment, pipeline)?;
    }
    let hosting = &deployment.hosting;
    let functions = list_required_functions(deployment);
    let machine = |name: &String| MachinePlan {
        name: format!("{}{name}", deployment.format_machine_prefix()),
        definition: format!("machines/{name}.asl.json"),
    };
    let function = |function: &Function| Ok((function.to_string(), build_function_plan(deployment, *function)?));
    let mut tags = hosting.tags.clone();
    tags.insert("lakegate:deployment".into(), deployment.name.clone());
    Ok(Plan {
        format: 2,
        name: deployment.format_prefix(),
        account: hosting.account.clone(),
        region: hosting.region.clone(),
        tags,
        bucket: deployment.format_bucket_name(ACCOUNT, REGION),
        dead_letter_queue: access::format_dead_letter_queue_name(deployment),
        log_retention_days: hosting.log_retention_days,
        architecture: hosting.architecture,
        environment: BTreeMap::from([
            ("LAKEGATE_BUCKET", deployment.format_bucket_name(ACCOUNT, REGION)),
            ("LAKEGATE_MACHINES", deployment.format_machine_arn_prefix(PARTITION, REGION, ACCOUNT)),
        ]),
        functions: functions.iter().map(function).collect::<Result<_>>()?,
        machines: deployment.pipelines.keys().map(|name| (name.clone(), machine(name))).collect(),
        machine_policy: access::build_machine_policy(deployment),
        schedules: triggers::build_schedules(deployment, &functions)?,
        scheduler_policy: access::build_scheduler_policy(deployment, &functions),
        rules: triggers::build_event_rules(deployment),
        alarms: monitoring::build_alarms(deployment),
        dashboard: monitoring::build_dashboard(deployment),
    })
}

fn list_required_functions(deployment: &Deployment) -> BTreeSet<Function> {
    let mut functions = BTreeSet::from([Function::Settle]);
    // It outlives the last trigger that polls, to drop the slot of a removed pipeline.
    functions.extend(deployment.list_postgres_connections().map(|_| Function::Poll));
    for pipeline in deployment.pipelines.values() {
        functions.extend(pipeline.list_leaves().iter().filter_map(|step| step.action.function()));
        functions.extend(match pipeline.trigger {
            Some(Trigger::NewRows(_) | Trigger::Changes(_)) => Some(Function::Poll),
            Some(Trigger::Schedule(_) | Trigger::Event(_) | Trigger::NewObject(_)) => Some(Function::Dispatch),
            Some(Trigger::After(_)) | None => None,
        });
    }
    functions
}

fn build_function_plan(deployment: &Deployment, function: Function) -> Result<FunctionPlan> {
    // Set from the peaks in docs/performance.md, with room for large rows and for the keys of `duplicates`.
    let (memory_mb, storage_mb, timeout_seconds) = match function {
        // A capture reads whole transactions, and `extract` keeps a batch's changes on disk.
        Function::Poll if deployment.has_changes_trigger() => (256, 512, 900),
        Function::Extract if deployment.has_changes_trigger() => (512, 10_240, 900),
        Function::Poll => (128, 512, 300),
        Function::Dispatch | Function::Settle => (128, 512, 240),
        Function::Dataproc => (128, 512, 120),
        Function::Extract => (512, 1024, 900),
        Function::Archive | Function::Databricks | Function::Query => (256, 4096, 900),
        Function::Load | Function::Reconcile => (512, 10_240, 900),
        Function::Check => (1024, 10_240, 900),
    };
    let connections = access::list_connections(deployment, function);
    let vpc = deployment.hosting.vpc.clone().filter(|_| connections.iter().any(|c| c.capabilities().needs_vpc));
    Ok(FunctionPlan {
        name: deployment.format_function_name(function),
        zip: format!("functions/{function}.zip"),
        memory_mb: deployment.hosting.memory.get(&function.to_string()).copied().unwrap_or(memory_mb),
        storage_mb,
        timeout_seconds,
        asynchronous: function.needs_deployment(),
        policy: access::build_function_policy(deployment, function, vpc.is_some())?,
        vpc,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tests::{compile_file, compile_pipeline};

    #[test]
    fn plan_has_only_the_functions_in_use() {
        let plan = build_plan(&compile_pipeline(
            "trigger: { new_rows: { connection: db, table: t } }, steps: [archive: { to: s3://lake }]",
        ))
        .unwrap();
        assert_eq!(plan.functions.keys().collect::<Vec<_>>(), ["archive", "extract", "poll", "settle"]);
    }

    #[test]
    fn changes_trigger_enlarges_poll_and_extract() {
        for (trigger, expected) in [
            ("new_rows: { connection: db, table: t }", (128, 300, 1024)),
            ("changes: { connection: db, publication: all }", (256, 900, 10_240)),
        ] {
            let keys = format!("trigger: {{ {trigger} }}, steps: [notify: {{ to: slack, text: hi }}]");
            let functions = build_plan(&compile_pipeline(&keys)).unwrap().functions;
            let (poll, extract) = (&functions["poll"], &functions["extract"]);
            assert_eq!((poll.memory_mb, poll.timeout_seconds, extract.storage_mb), expected);
        }
    }

    #[test]
    fn file_without_postgres_has_no_poll() {
        let mut deployment = compile_pipeline("steps: [notify: { to: slack, text: hi }]");
        deployment.connections.shift_remove("db");
        let plan = build_plan(&deployment).unwrap();
        assert_eq!(plan.functions.keys().collect::<Vec<_>>(), ["settle"]);
        assert_eq!(plan.rules.keys().collect::<Vec<_>>(), ["execution.ended"]);
    }

    #[test]
    fn only_functions_that_open_postgres_or_trino_join_the_vpc() {
        for (connection, expected) in [("db", true), ("trino", true), ("lakehouse", false), ("google", false)] {
            let pipelines =
                format!("pipelines: {{ p: {{ steps: [query: {{ connection: {connection}, sql: select 1 }}] }} }}");
            let plan =
                build_plan(&compile_file(&format!("vpc: {{ subnets: a, security_groups: b }}\n{pipelines}"))).unwrap();
            assert_eq!(plan.functions["query"].vpc.is_some(), expected, "{connection}");
            assert!(plan.functions["settle"].vpc.is_none());
        }
    }
}
