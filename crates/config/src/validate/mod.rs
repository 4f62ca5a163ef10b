//! Validates names, references and combinations of keys. Every problem is reported, not just the first.

mod catalog;
mod metadata_columns;
mod overlaps;
mod renames;
mod rules;
mod source;
mod steps;
mod trigger;

use crate::{deployment::Pipeline, node::Content, problem::Position};
use indexmap::IndexMap;
use lakegate_core::value::Scalar;
use lakegate_core::{
    Error, Result,
    arn::Arn,
    redact::redact_credentials,
    value::{Value, Values},
};
use lakegate_sql::Dialect;

pub(crate) use self::overlaps::normalize_prefix;

use crate::{
    deployment::{Deployment, Function},
    file::{Alert, Connection, DatabricksConnection, PostgresConnection, Rule},
    node::Node,
    problem::{Problem, Problems, suggest_name},
};

const RETENTION_DAYS: [u32; 22] =
    [1, 3, 5, 7, 14, 30, 60, 90, 120, 150, 180, 365, 400, 545, 731, 1096, 1827, 2192, 2557, 2922, 3288, 3653];
const CHANNELS: &[&str] = &["slack", "discord", "sns"];
const ENGINES: &[&str] = &["postgres", "trino", "databricks", "gcp"];

#[derive(Default)]
struct Diagnostics(Problems);

impl Diagnostics {
    fn add_error(&mut self, node: &Node, error: Error) {
        self.0.0.push(Problem::at(node.position, error));
    }

    fn require_that(&mut self, holds: bool, node: &Node, message: impl std::fmt::Display, fix: impl Into<String>) {
        if !holds {
            self.add_error(node, Error::invalid(message).with_fix(fix));
        }
    }

    fn record_result<T>(&mut self, node: &Node, result: Result<T>) -> Option<T> {
        result.map_err(|error| self.add_error(node, error)).ok()
    }

    fn validate_name(&mut self, node: &Node, name: &str, limit: usize) {
        let plain = name.starts_with(|c: char| c.is_ascii_alphabetic())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c));
        let fix = format!("start with a letter and use at most {limit} of A-Z, a-z, 0-9, _ and -");
        self.require_that(plain && name.len() <= limit, node, format!("`{name}` cannot be a name here"), fix);
    }

    /// Checks the value of `key` without quoting it, since it could be the secret itself.
    fn validate_secret_name(&mut self, node: &Node, key: &str, secret: &str) {
        // Secrets that a service manages have `!` in their names, as in `rds!db-…`.
        let is_name = !secret.is_empty() && secret.chars().all(|c| c.is_ascii_alphanumeric() || "/_+=.@-!".contains(c));
        self.require_that(
            is_name || parse_resource(secret, "secretsmanager").is_some_and(|name| name.starts_with("secret:")),
            node.get_key(key),
            format!("`{key}` must be the name or ARN of a secret"),
            "store the value in Secrets Manager and write its name here",
        );
    }

    fn resolve_connection<'a>(
        &mut self,
        deployment: &'a Deployment,
        node: &Node,
        name: &str,
        kinds: &[&str],
    ) -> Option<&'a Connection> {
        let expected = kinds.join(" or ");
        let Some(connection) = deployment.connections.get(name) else {
            let matching: Vec<&String> = deployment
                .connections
                .iter()
                .filter(|(_, c)| kinds.contains(&c.kind()))
                .map(|(name, _)| name)
                .collect();
            let fix = if matching.is_empty() {
                format!("add a {expected} connection under `connections`")
            } else {
                suggest_name(name, &matching)
            };
            self.add_error(node, Error::invalid(format!("there is no connection `{name}`")).with_fix(fix));
            return None;
        };
        let fits = kinds.contains(&connection.kind());
        self.require_that(
            fits,
            node,
            format!("`{name}` is a {} connection", connection.kind()),
            format!("name a {expected} connection"),
        );
        fits.then_some(connection)
    }

    fn validate_channels(&mut self, deployment: &Deployment, node: &Node, names: &[String]) {
        for (index, name) in names.iter().enumerate() {
            self.resolve_connection(deployment, node.get_item(index), name, CHANNELS);
        }
    }
}

/// Returns every problem of `deployment`, with positions from `root`.
pub fn validate_deployment(deployment: &Deployment, root: &Node) -> Result<(), Problems> {
    let mut diagnostics = Diagnostics::default();
    validate_hosting(&mut diagnostics, deployment, root);
    for (name, connection) in &deployment.connections {
        self::validate_connection(
            &mut diagnostics,
            deployment,
            connection,
            root.get_or_self("connections").get_or_self(name),
        );
    }
    let all = root.get_or_self("pipelines");
    renames::validate_renames(&mut diagnostics, deployment, all);
    for (name, pipeline) in &deployment.pipelines {
        let node = all.get_or_self(name);
        // A state machine's name has 80 characters, and a schedule's 64 with its suffix.
        diagnostics.validate_name(
            all.get_key(name),
            name,
            80_usize.saturating_sub(deployment.format_machine_prefix().len()).min(60),
        );
        if let Some(Alert { to, .. }) = &pipeline.metadata.alert {
            diagnostics.validate_channels(
                deployment,
                node.get("alert").unwrap_or(root.get_or_self("alert")).get_or_self("to"),
                to,
            );
        }
        for param in pipeline.metadata.params.keys() {
            diagnostics.validate_name(node.get_or_self("params").get_key(param), param, 64);
        }
        let zone =
            node.get_or_self("trigger").get_or_self("schedule").get("timezone").unwrap_or(root.get_or_self("timezone"));
        if diagnostics.record_result(zone, pipeline.metadata.calendar.get_zone()).is_some() {
            trigger::validate_trigger(&mut diagnostics, deployment, pipeline, node.get_or_self("trigger"));
            steps::validate_steps(&mut diagnostics, deployment, pipeline, node.get_or_self("steps"));
        }
    }
    diagnostics.0.or_ok(())
}

/// Fails if the steps of `pipeline` are invalid with `params` in place of its defaults.
pub fn validate_params(deployment: &Deployment, pipeline: &Pipeline, params: &IndexMap<String, Scalar>) -> Result<()> {
    let list_errors = |pipeline: &Pipeline| {
        let (mut diagnostics, node) =
            (Diagnostics::default(), Node { position: Position::new(1, 1), content: Content::Null });
        steps::validate_steps(&mut diagnostics, deployment, pipeline, &node);
        diagnostics.0.0.into_iter().map(|problem| problem.error).collect::<Vec<_>>()
    };
    let mut overridden = pipeline.clone();
    (overridden.metadata.params, overridden.metadata.required_params) = (params.clone(), Vec::new());
    // A deployed definition lacks what only the file has, so some errors are not the parameters' doing.
    let unrelated = list_errors(pipeline);
    list_errors(&overridden)
        .into_iter()
        .find(|error| !unrelated.contains(error))
        .map_or(Ok(()), |error| Err(error.with_context("--param")))
}

/// Validates the rules of `lakegate check` on files, which has no history and no quarantine.
pub fn validate_file_rules(rules: &[Rule], node: &Node) -> Result<(), Problems> {
    let mut diagnostics = Diagnostics::default();
    let context = rules::RuleContext {
        dialect: Dialect::Polars,
        values: &Values::new(),
        can_quarantine: false,
        has_history: false,
    };
    rules::validate_rules(&mut diagnostics, rules, node, &context);
    diagnostics.0.or_ok(())
}

/// Validates the rules of `lakegate check` on a table of `dialect`. It has a period, but no quarantine.
pub fn validate_table_rules(rules: &[Rule], node: &Node, dialect: Dialect) -> Result<(), Problems> {
    let mut diagnostics = Diagnostics::default();
    let time = jiff::Timestamp::UNIX_EPOCH.to_zoned_datetime(jiff::tz::TimeZone::UTC);
    let values = Values::from([
        ("date".into(), Value::Date(time.date())),
        ("period.start".into(), Value::Time(time.clone())),
        ("period.end".into(), Value::Time(time)),
    ]);
    let context = rules::RuleContext { dialect, values: &values, can_quarantine: false, has_history: true };
    rules::validate_rules(&mut diagnostics, rules, node, &context);
    diagnostics.0.or_ok(())
}

fn validate_hosting(diagnostics: &mut Diagnostics, deployment: &Deployment, root: &Node) {
    let (name, hosting) = (&deployment.name, &deployment.hosting);
    let plain =
        name.split('-').all(|word| !word.is_empty() && word.chars().all(|c| matches!(c, 'a'..='z' | '0'..='9')));
    diagnostics.require_that(
        plain && name.len() <= 25,
        root.get_or_self("name"),
        format!("`{name}` cannot be part of a bucket's name"),
        "use lower-case letters, digits and single hyphens; name and environment together have at most 25",
    );
    let environment =
        deployment.environment.as_ref().map_or(root, |name| root.get_or_self("environments").get_or_self(name));
    let is_account = |id: &String| id.len() == 12 && id.chars().all(|c| c.is_ascii_digit());
    diagnostics.require_that(
        hosting.account.iter().all(is_account),
        environment.get_or_self("account"),
        "this is not an AWS account id",
        "write its 12 digits",
    );
    diagnostics.require_that(
        hosting.vpc.iter().all(|vpc| !vpc.subnets.is_empty() && !vpc.security_groups.is_empty()),
        environment.get("vpc").unwrap_or(root.get_or_self("vpc")),
        "a VPC placement needs a subnet and a security group",
        "name at least one of each",
    );
    diagnostics.require_that(
        RETENTION_DAYS.contains(&hosting.log_retention_days),
        root.get_or_self("log_retention_days"),
        "CloudWatch Logs does not offer this retention",
        format!("use one of {RETENTION_DAYS:?}"),
    );
    for (key, value) in &hosting.tags {
        let is_plain = |text: &str, limit| {
            text.chars().count() <= limit && text.chars().all(|c| c.is_alphanumeric() || " _.:/=+-@".contains(c))
        };
        diagnostics.require_that(
            is_plain(key, 128) && is_plain(value, 256) && !key.is_empty() && !key.starts_with("aws:"),
            environment.get_or_self("tags").get(key).unwrap_or(root.get_or_self("tags").get_or_self(key)),
            format!("AWS would reject the tag `{key}`"),
            "use letters, digits, spaces and _.:/=+-@",
        );
    }
    for (index, key) in hosting.kms_keys.iter().enumerate() {
        diagnostics.require_that(
            parse_resource(key, "kms").is_some_and(|resource| resource.starts_with("key/")),
            root.get_or_self("kms_keys").get_item(index),
            format!("`{key}` is not a key ARN; in an IAM policy, an alias or a key id grants nothing"),
            "write arn:PARTITION:kms:REGION:ACCOUNT:key/ID, which `aws kms describe-key --key-id ALIAS` prints",
        );
    }
    let functions = Function::ALL.map(|function| function.to_string());
    for (function, megabytes) in &hosting.memory {
        let node = root.get_or_self("memory");
        diagnostics.require_that(
            functions.contains(function),
            node.get_key(function),
            format!("there is no function `{function}`"),
            suggest_name(function, &functions),
        );
        diagnostics.require_that(
            (128..=10_240).contains(megabytes),
            node.get_or_self(function),
            "Lambda has no such memory size",
            "use 128 to 10240",
        );
    }
}

/// The resource field of `text`, if that is an ARN of `service`.
fn parse_resource<'a>(text: &'a str, service: &str) -> Option<&'a str> {
    Arn::parse(text).filter(|arn| arn.service == service).map(|arn| arn.resource)
}

fn validate_connection(diagnostics: &mut Diagnostics, deployment: &Deployment, connection: &Connection, node: &Node) {
    if let Some(secret) = connection.secret() {
        diagnostics.validate_secret_name(node, "secret", secret);
    }
    let address = match connection {
        Connection::Postgres(PostgresConnection { host, .. })
        | Connection::Databricks(DatabricksConnection { host, .. }) => host.as_ref(),
        Connection::Trino(trino) => trino.url.as_ref(),
        Connection::Iceberg(iceberg) => iceberg.url.as_ref(),
        Connection::Gcp(_) | Connection::Slack(_) | Connection::Discord(_) | Connection::Sns(_) => None,
    };
    diagnostics.require_that(
        address.is_none_or(|address| redact_credentials(address) == *address),
        node,
        "this address has a password or a token in it, which would reach the plan and the execution history",
        "move the credentials to the secret",
    );
    match connection {
        Connection::Postgres(postgres) => diagnostics.require_that(
            postgres.max_connections.is_none_or(|count| (1..=40).contains(&count)),
            node.get_or_self("max_connections"),
            "`max_connections` is out of range",
            "use 1 to 40",
        ),
        Connection::Gcp(gcp) => diagnostics.require_that(
            gcp.secret.is_some() != gcp.identity_provider.is_some(),
            node,
            "a gcp connection needs either `secret` or `identity_provider`",
            "give exactly one of them",
        ),
        Connection::Sns(sns) => {
            diagnostics.require_that(
                parse_resource(&sns.topic, "sns").is_some_and(|name| !name.contains(':')),
                node.get_or_self("topic"),
                "this is not a topic's ARN",
                "write arn:PARTITION:sns:REGION:ACCOUNT:NAME",
            );
            diagnostics.require_that(
                !sns.topic.ends_with(".fifo"),
                node.get_or_self("topic"),
                "a FIFO topic accepts neither alerts nor CloudWatch alarms",
                "use a standard topic",
            );
        }
        Connection::Databricks(databricks) => diagnostics.require_that(
            databricks
                .warehouse
                .iter()
                .all(|path| !path.contains('/') || path.contains("/warehouses/") || path.contains("/endpoints/")),
            node.get_or_self("warehouse"),
            "this is not a SQL warehouse; a cluster's path does not work",
            "write the warehouse's id, or its HTTP path /sql/1.0/warehouses/ID",
        ),
        Connection::Iceberg(iceberg) => catalog::validate_catalog(diagnostics, deployment, iceberg, node),
        Connection::Trino(_) | Connection::Slack(_) | Connection::Discord(_) => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::test_support::*;

    #[test]
    fn each_mistake_is_reported_once_with_position_cause_and_fix() {
        for (body, parts) in [
            ("    stesp: []\n".into(), ["f.yaml:8:5", "unknown key `stesp`", "did you mean `steps`"]),
            (format_check("rules: [nuls: {}]"), ["f.yaml:12:19", "`nuls`", "did you mean `nulls`"]),
            (format_check("rules: [nulls: { colum: a }]"), ["f.yaml:12:28", "unknown key `colum`", "`column`"]),
            (format_check("rules: []"), ["f.yaml:12", "check nothing", "row_count"]),
            (format_check("rules: [nulls: { max: 0.05 }]"), ["f.yaml:12", "`0.05`", "such as 5%"]),
            (format_check("rules: [nulls: { max: }]"), ["f.yaml:12", "found nothing", "Fix"]),
            (format_check("rules: [metric: { sql: avg(a) }]"), ["f.yaml:12", "never fail", "`min`"]),
            (format_check("rules: [row_count: { min: {{ params.n }} }]"), ["f.yaml:12", "YAML", "in quotes"]),
            (format_check("rules: [failed_rows: { condition: a in (1, 2) }]"), ["f.yaml:12", "unknown key `2)`", "in quotes"]),
            (format_check("where: {{ date }} = day"), ["f.yaml:12", "YAML", "in quotes"]),
            (format_check("where: a = {{ dat }}\n          rules: [row_count]"), ["f.yaml:12", "no value `dat`", "date"]),
            (format_check("where: a = 'x-{{ date }}'\n          rules: [row_count]"), ["f.yaml:12", "stands inside", "concat"]),
            (format_check("where: a) or (true\n          rules: [row_count]"), ["f.yaml:12", "not one SQL expression", "brackets"]),
            (format_check("where: a = {{ date | format('YYYY') }}\n          rules: [row_count]"), ["f.yaml:12", "every day", "%Y"]),
            (format_check("rules: [range: { column: a, from: 10, to: 1 }]"), ["f.yaml:12", "above `to`", "swap"]),
            (format_batch_pipeline("[archive: { to: s3://lake }]").replace("t }", "t, where: at < NOW() }"), ["f.yaml:8", "clock", "fixed time"]),
            (format_batch_pipeline("[archive: { to: s3://lake }]").replace("t }", "t, where: id in (select 1) }"), ["f.yaml:8", "subquery", "own columns"]),
            (format_batch_pipeline("[archive: { to: s3://lake }]").replace("t }", "t, columns: [dt] }"), ["f.yaml:9", "`dt`", "partition_key"]),
            (format_batch_pipeline("[archive: { to: s3://lake, partition_key: _day }]"), ["f.yaml:9", "partition key", "start with a letter"]),
            (format_batch_pipeline("[parallel: [archive: { to: s3://lake }, check: { of: batch, rules: [nulls] }]]"), ["f.yaml:9", "even if the check fails", "before `parallel`"]),
            (format_batch_pipeline("[check: { of: batch, quarantine: { to: s3://lake/raw/bad, max: 1 }, rules: [nulls: { severity: quarantine }] }, archive: { to: s3://lake/raw }]"), ["f.yaml:9", "inside the prefix", "beside"]),
            (format_batch_pipeline("[archive: { to: s3://lake/p }, delete_rows: {}]") + "  q:\n" + &format_batch_pipeline("[archive: { to: s3://lake/q }]").replace("table: t", "table: public.T"), ["f.yaml:9", "`q` also reads", "remove `delete_rows`"]),
            (format_check("where: a ~ E'{{ date }}'\n          rules: [row_count]"), ["f.yaml:12", "prefixed literal", "remove the prefix"]),
            ("    steps: [archive: { to: s3://lake/ }]\n".into(), ["f.yaml:8", "only a `new_rows` or `changes` pipeline", "Fix"]),
            ("    steps: [query: { connection: slack, sql: select 1 }]\n".into(), ["f.yaml:8", "is a slack connection", "postgres or"]),
            ("    steps: [query: { connection: db, sql: delete from t }]\n".into(), ["f.yaml:8", "only read", "`execute`"]),
            ("    steps: [notify: { to: slak, text: hi }]\n".into(), ["f.yaml:8", "no connection `slak`", "did you mean `slack`"]),
            ("    steps: [for_each: { items: [], check: { connection: db, table: t, rules: [row_count] } }]\n".into(), ["f.yaml:8", "`items`", "Fix"]),
            ("    trigger: { after: p }\n    steps: [notify: { to: slack, text: hi }]\n".into(), ["f.yaml:8", "cycle: p after p", "Fix"]),
            ("    trigger: { new_rows: { connection: db, table: t, every: 30s } }\n    steps: [archive: { to: s3://lake }]\n".into(), ["f.yaml:8", "whole minutes", "1m"]),
            (format_batch_pipeline("[archive: { to: s3://lake/a }, archive: { to: s3://lake/a/ }]"), ["f.yaml:9", "overwrite", "its own directory"]),
            (format_batch_pipeline("[ready: { marker: s3://lake/_SUCCESS }]"), ["f.yaml:9", "undelivered", "`otherwise: fail`"]),
            ("    steps: []\n    steps: []\n".into(), ["f.yaml:9", "duplicate", "keep one"]),
        ] {
            let error = load_deployment(&format!("{HEAD}{body}")).err().unwrap_or_else(|| panic!("this was accepted:\n{body}")).to_string();
            assert_contains(&error, &parts);
            assert_eq!(error.matches("f.yaml:").count(), 1, "{error}");
        }
    }

    #[test]
    fn credential_in_the_file_is_not_echoed() {
        let error = load_deployment(&format!(
            "{}    steps: [notify: {{ to: slack, text: hi }}]",
            HEAD.replace("secret: db", "secret: 'postgres://u:marked@h/d'")
        ))
        .unwrap_err()
        .to_string();
        assert!(error.contains("name or ARN") && !error.contains("marked"), "{error}");
    }

    #[test]
    fn reports_all_problems_in_file_order() {
        let error =
            compile_pipeline("    steps:\n      - notify: { to: x, text: a }\n      - notify: { to: y, text: a }")
                .unwrap_err()
                .message;
        assert!(error.find("f.yaml:9:").unwrap() < error.find("f.yaml:10:").unwrap(), "{error}");
    }

    #[test]
    fn rejects_a_password_in_a_connection_address() {
        let head = HEAD.replace("secret: db", "secret: db, host: 'postgres://u:marked@h'");
        let error =
            load_deployment(&format!("{head}    steps: [notify: {{ to: slack, text: hi }}]")).unwrap_err().message;
        assert!(error.contains("has a password or a token") && !error.contains("marked"), "{error}");
    }

    #[test]
    fn engines_are_the_connections_with_a_dialect_and_channels_the_rest() {
        let schema = crate::build_json_schema();
        assert_eq!(
            schema["definitions"]["Connection"]["oneOf"].as_array().unwrap().len(),
            ENGINES.len() + CHANNELS.len() + ["iceberg"].len()
        );
        for kind in ENGINES.iter().chain(CHANNELS) {
            let keys = match *kind {
                "sns" => "topic: t",
                "gcp" => "project: p",
                _ => "secret: s",
            };
            let node = Node::parse(&format!("{{ type: {kind}, {keys} }}")).unwrap();
            let connection: Connection = serde::Deserialize::deserialize(&node).unwrap();
            assert_eq!((connection.kind(), connection.dialect().is_some()), (*kind, ENGINES.contains(kind)));
        }
    }

    #[test]
    fn aws_resources_are_accepted_only_in_forms_that_work() {
        let format_topic = |arn| format!("connections: {{ c: {{ type: sns, topic: '{arn}' }} }}");
        let format_secret = |id| format!("connections: {{ c: {{ type: slack, secret: '{id}' }} }}");
        let format_key = |key| format!("kms_keys: ['{key}']\n{}", format_secret("s"));
        for (settings, expected_error) in [
            (format_secret("rds!db-0a1b2c3d"), None),
            (format_secret("arn:aws-cn:secretsmanager:cn-north-1:1:secret:rds!db-0a-AbCdEf"), None),
            (format_secret("arn:aws:ssm:eu-west-1:1:parameter/db"), Some("name or ARN of a secret")),
            (format_topic("arn:aws-us-gov:sns:us-gov-west-1:1:ops"), None),
            (format_topic("arn:aws:sns:eu-west-1:1:ops.fifo"), Some("FIFO")),
            (format_topic("arn:aws:sqs:eu-west-1:1:ops"), Some("not a topic's ARN")),
            (format_key("arn:aws:kms:eu-west-1:1:key/0a1b"), None),
            (format_key("arn:aws:kms:eu-west-1:1:alias/data"), Some("grants nothing")),
            (format_key("alias/data"), Some("grants nothing")),
            (format_key("0a1b"), Some("grants nothing")),
        ] {
            let pipelines = "pipelines: { p: { steps: [notify: { to: c, text: hi }] } }";
            let result = load_deployment(&format!("version: 1\nname: shop\n{settings}\n{pipelines}"));
            match expected_error {
                Some(expected_error) => assert_contains(result.unwrap_err(), &[expected_error]),
                None => drop(result.unwrap()),
            }
        }
    }
}
