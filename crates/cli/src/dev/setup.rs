//! Decides which pipelines a session runs, and adapts their connections and the deployment to the emulator.

use std::io::Read;

use indexmap::IndexMap;
use lakegate_config::{
    deployment::{Action, Deployment, Hosting, Pipeline, ReconciledSource, Step},
    file::{Architecture, CatalogKind, Connection, IcebergConnection, Trigger, WebhookConnection},
};
use lakegate_core::{Error, Result};
use lakegate_postgres::Settings;
use serde::{Deserialize, Serialize};
use url::{Host, Url};

use super::emulator::{ACCOUNT, REGION};
use crate::local_secrets::{LocalSecrets, format_variable_name, parse_secret};

/// The variable with the key of `hash` masks, and the name of that secret on the emulator.
const MASK_KEY_VARIABLE: &str = "LAKEGATE_MASK_KEY";
/// Where tables of a remote `rest` catalog go on the emulator.
const REST_LOCATION: &str = "s3://lakegate-dev-catalogs";

/// The text of each secret, by its name on the emulator.
pub type SecretTexts = IndexMap<String, String>;

/// How a session differs from the pipeline file. It holds no secret.
#[derive(Serialize, Deserialize)]
pub struct Setup {
    /// The deployment's name. It is random, and the names of slots and the ids of runs derive from it.
    pub name: String,
    /// The environment of the file.
    pub environment: Option<String>,
    pub pipelines: Vec<String>,
    pub connections: IndexMap<String, Connection>,
    /// What the user is told at the start.
    #[serde(skip)]
    pub notes: Vec<String>,
}

impl Setup {
    /// Selects the pipelines `requested`, or else all whose connections have a variable.
    pub fn build(
        deployment: &Deployment,
        requested: &[String],
        read_variable: &dyn Fn(&str) -> Option<String>,
    ) -> Result<(Self, SecretTexts)> {
        requested.iter().try_for_each(|name| deployment.get_pipeline(name).map(drop))?;
        let (mut connections, mut notes) = (IndexMap::new(), Vec::new());
        let mut real_connections = IndexMap::new();
        for (name, connection) in &deployment.connections {
            match emulate_connection(name, connection) {
                Some(emulated) => connections.insert(name.clone(), emulated),
                None => real_connections.insert(name.clone(), connection.clone()),
            };
        }
        LocalSecrets::attach_with(&mut real_connections, read_variable)?;
        let mut secrets = SecretTexts::new();
        for (name, mut connection) in real_connections {
            let variable = format_variable_name(&name);
            if let Some(text) = read_variable(&variable) {
                if let Connection::Postgres(postgres) = &mut connection {
                    // Functions have another working directory, so `sslrootcert` is read here.
                    postgres.ca = Settings::new(&parse_secret(&variable, &text)?, postgres)?.ca;
                }
                secrets.insert(variable, text);
            } else if !matches!(connection, Connection::Iceberg(IcebergConnection { secret: None, .. })) {
                continue;
            }
            connections.insert(name, connection);
        }

        let pipelines = select_pipelines(deployment, requested, &connections, &mut notes)?;
        let is_used = |name: &String| pipelines.iter().any(|pipeline| list_connections(pipeline).contains(&name));
        connections.retain(|name, connection| matches!(connection, Connection::Slack(_)) || is_used(name));
        secrets.retain(|variable, _| connections.values().any(|connection| connection.secret() == Some(variable)));
        for (name, connection) in &connections {
            if is_rest_catalog(&deployment.connections[name]) && !is_rest_catalog(connection) {
                notes.push(format!("The remote catalog `{name}` is replaced with one on the emulator."));
            }
        }
        if pipelines.iter().any(|pipeline| has_hash_mask(pipeline)) {
            let key = read_variable(MASK_KEY_VARIABLE);
            notes.extend(
                key.is_none().then(|| format!("`hash` masks use a random key: {MASK_KEY_VARIABLE} is not set.")),
            );
            let key = key.map_or_else(|| generate_hex(32), Ok)?;
            parse_secret(MASK_KEY_VARIABLE, &key)?;
            secrets.insert(MASK_KEY_VARIABLE.into(), key);
        }
        let disabled = pipelines.iter().filter(|pipeline| !pipeline.enabled);
        notes.extend(
            disabled.map(|pipeline| format!("The trigger of `{}` is off: `enabled` is false.", pipeline.name())),
        );
        notes.extend(pipelines.iter().filter_map(|pipeline| describe_omitted_upstream(pipeline, &pipelines)));
        let setup = Self {
            name: format!("dev-{}", generate_hex(8)?),
            environment: deployment.environment.clone(),
            pipelines: pipelines.iter().map(|pipeline| pipeline.name().into()).collect(),
            connections,
            notes,
        };
        Ok((setup, secrets))
    }

    /// `deployment` as the session runs it.
    pub fn adapt_deployment(&self, mut deployment: Deployment) -> Deployment {
        deployment.name.clone_from(&self.name);
        // Every command that an alert or an error quotes then selects the session, and not a real deployment.
        deployment.environment = Some(super::ENVIRONMENT.into());
        deployment.connections.clone_from(&self.connections);
        deployment.pipelines.retain(|name, _| self.pipelines.contains(name));
        let architecture = if cfg!(target_arch = "aarch64") { Architecture::Arm64 } else { Architecture::X86_64 };
        deployment.hosting = Hosting {
            account: None,
            region: None,
            vpc: None,
            kms_keys: Vec::new(),
            architecture,
            ..deployment.hosting
        };
        for pipeline in deployment.pipelines.values_mut() {
            // A session has no earlier state, and its record names each slot after the pipeline's current name.
            pipeline.renamed_from = None;
            pipeline.metadata.environment.clone_from(&deployment.environment);
            if let Some(Trigger::NewRows(source)) = &mut pipeline.trigger {
                replace_mask_secret(&mut source.mask_secret);
            } else if let Some(Trigger::Changes(source)) = &mut pipeline.trigger {
                replace_mask_secret(&mut source.mask_secret);
            }
            pipeline.steps.iter_mut().for_each(replace_step_mask_secret);
        }
        deployment
    }
}

/// `byte_count` random bytes in hexadecimal.
pub fn generate_hex(byte_count: usize) -> Result<String> {
    let mut bytes = vec![0; byte_count];
    std::fs::File::open("/dev/urandom")?.read_exact(&mut bytes)?;
    Ok(bytes.iter().map(|byte| format!("{byte:02x}")).collect())
}

/// Whether `connection` is an Iceberg catalog outside AWS.
pub fn is_rest_catalog(connection: &Connection) -> bool {
    matches!(connection, Connection::Iceberg(IcebergConnection { catalog: CatalogKind::Rest, .. }))
}

/// The local replacement of `connection`, or `None` if it reaches the real system.
fn emulate_connection(name: &str, connection: &Connection) -> Option<Connection> {
    let build_catalog = |catalog, location, warehouse| {
        Some(Connection::Iceberg(IcebergConnection { catalog, location, warehouse, url: None, secret: None }))
    };
    match connection {
        Connection::Postgres(_) | Connection::Databricks(_) | Connection::Trino(_) | Connection::Gcp(_) => None,
        Connection::Slack(_) | Connection::Discord(_) | Connection::Sns(_) => {
            Some(Connection::Slack(WebhookConnection { secret: format!("alerts/{name}") }))
        }
        Connection::Iceberg(IcebergConnection { catalog, location, warehouse, url, .. }) => match catalog {
            CatalogKind::Glue => build_catalog(CatalogKind::Glue, location.clone(), None),
            CatalogKind::S3Tables => {
                let bucket = warehouse.as_deref()?.rsplit('/').next()?;
                let arn = format!("arn:aws:s3tables:{REGION}:{ACCOUNT}:bucket/{bucket}");
                build_catalog(CatalogKind::S3Tables, location.clone(), Some(arn))
            }
            CatalogKind::Rest if url.as_deref().is_some_and(is_loopback_url) => None,
            // S3 is the emulator, so a commit to the real catalog would refer to files that its storage does not have.
            CatalogKind::Rest => build_catalog(CatalogKind::Glue, Some(format!("{REST_LOCATION}/{name}/")), None),
        },
    }
}

fn is_loopback_url(url: &str) -> bool {
    Url::parse(url).is_ok_and(|url| match url.host() {
        Some(Host::Domain(name)) => name == "localhost",
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        None => false,
    })
}

fn list_connections(pipeline: &Pipeline) -> Vec<&String> {
    let mut names: Vec<_> = pipeline.list_leaves().iter().flat_map(|step| step.action.list_connections()).collect();
    names.extend(match &pipeline.trigger {
        Some(Trigger::NewRows(source)) => Some(&source.connection),
        Some(Trigger::Changes(source)) => Some(&source.connection),
        Some(Trigger::NewObject(source)) => source.connection.as_ref(),
        Some(Trigger::Schedule(_) | Trigger::After(_) | Trigger::Event(_)) | None => None,
    });
    names.sort();
    names.dedup();
    names
}

/// The pipelines that `pipeline` reconciles.
fn list_reconciled_pipelines(pipeline: &Pipeline) -> impl Iterator<Item = &String> {
    pipeline.list_leaves().into_iter().filter_map(|step| {
        if let Action::Reconcile(reconcile) = &step.action { Some(&reconcile.settings.pipeline) } else { None }
    })
}

/// A pipeline runs with all of its steps or not at all, so that no run succeeds without one of its gates.
fn select_pipelines<'a>(
    deployment: &'a Deployment,
    requested: &[String],
    connections: &IndexMap<String, Connection>,
    notes: &mut Vec<String>,
) -> Result<Vec<&'a Pipeline>> {
    let is_requested = |name: &String| requested.is_empty() || requested.contains(name);
    let find_missing_variables = |pipeline: &Pipeline| {
        let missing = list_connections(pipeline).into_iter().filter(|name| !connections.contains_key(*name));
        let variables: Vec<String> = missing.map(|name| format_variable_name(name)).collect();
        (!variables.is_empty()).then(|| format!("needs {}", variables.join(" and ")))
    };
    let (mut selected, mut omissions) = (Vec::new(), Vec::new());
    for (name, pipeline) in deployment.pipelines.iter().filter(|(name, _)| is_requested(name)) {
        let is_omitted = |other: &&String| {
            !is_requested(other) || deployment.pipelines.get(*other).and_then(find_missing_variables).is_some()
        };
        let omitted_subject = list_reconciled_pipelines(pipeline).find(is_omitted);
        match find_missing_variables(pipeline).or(omitted_subject.map(|other| format!("needs the pipeline `{other}`")))
        {
            Some(reason) => omissions.push(format!("`{name}` {reason}")),
            None => selected.push(pipeline),
        }
    }
    if selected.is_empty() || !(requested.is_empty() || omissions.is_empty()) {
        return Err(Error::invalid(omissions.join("; ")).with_fix(
            "set each variable to its connection's secret, such as postgres://USER:PASSWORD@HOST/DATABASE, \
             and give --pipeline for each pipeline that another needs",
        ));
    }
    notes.extend(omissions.iter().map(|omission| format!("Not running: {omission}.")));
    Ok(selected)
}

/// A note if `pipeline` starts after one that is not among `selected`.
fn describe_omitted_upstream(pipeline: &Pipeline, selected: &[&Pipeline]) -> Option<String> {
    let Some(Trigger::After(after)) = &pipeline.trigger else { return None };
    let omitted = after.list_members().iter().find(|name| selected.iter().all(|other| other.name() != *name))?;
    Some(format!("Only `run` starts `{}`, since `{omitted}` is not running.", pipeline.name()))
}

fn has_hash_mask(pipeline: &Pipeline) -> bool {
    pipeline.new_rows().is_some_and(|source| source.get_mask_secret().is_some())
        || pipeline.changes().is_some_and(|source| source.get_mask_secret().is_some())
}

fn replace_mask_secret(secret: &mut Option<String>) {
    if let Some(name) = secret {
        *name = MASK_KEY_VARIABLE.into();
    }
}

fn replace_step_mask_secret(step: &mut Step) {
    match &mut step.action {
        Action::Extract(source) | Action::DeleteRows(source) => replace_mask_secret(&mut source.mask_secret),
        Action::ExtractChanges(source) => replace_mask_secret(&mut source.mask_secret),
        Action::Reconcile(reconcile) => match reconcile.subject.as_mut().map(|subject| &mut subject.source) {
            Some(ReconciledSource::NewRows(source)) => replace_mask_secret(&mut source.mask_secret),
            Some(ReconciledSource::Changes(source)) => replace_mask_secret(&mut source.mask_secret),
            None => {}
        },
        Action::Parallel(branches) => branches.iter_mut().for_each(replace_step_mask_secret),
        Action::Archive(_)
        | Action::Land(_)
        | Action::Load(_)
        | Action::DatabricksJob(_)
        | Action::DataprocBatch(_)
        | Action::Query(_)
        | Action::Execute(_)
        | Action::Check(_)
        | Action::Ready(_)
        | Action::Notify(_)
        | Action::ForEach(_) => {}
    }
}

#[cfg(test)]
pub(super) mod tests {
    use std::path::Path;

    use lakegate_config::Document;
    use lakegate_core::to_json;

    use super::*;

    const HEAD: &str = "
version: 1
name: shop
environments: { prod: { account: '123456789012', region: eu-west-1 } }
vpc: { subnets: [subnet-1], security_groups: [sg-1] }
alert: { to: [chat, email] }
connections:
  db: { type: postgres, secret: real/postgres }
  trino: { type: trino, secret: real/trino }
  lakehouse: { type: databricks, secret: real/databricks, warehouse: abc }
  chat: { type: discord, secret: real/discord }
  email: { type: sns, topic: 'arn:aws:sns:eu-west-1:123456789012:real' }
  glue: { type: iceberg, catalog: glue, location: 's3://warehouse/tables/' }
  tables: { type: iceberg, catalog: s3tables, warehouse: 'arn:aws:s3tables:eu-west-1:123456789012:bucket/lake' }
  remote: { type: iceberg, catalog: rest, url: 'https://catalog.example.com', secret: real/catalog }
  local: { type: iceberg, catalog: rest, url: 'http://127.0.0.1:8181' }
pipelines:";
    const MIRROR: &str = "
  mirror:
    trigger:
      changes: { connection: db, publication: all, mask_secret: real/key, tables: { public.t: { mask: { a: hash } } } }
    steps:
      - load: { connection: tables, into: 'a.{{ table.name }}' }
      - load: { connection: remote, into: 'b.{{ table.name }}' }
  verify: { steps: [reconcile: { pipeline: mirror }] }
  gate: { steps: [check: { connection: trino, table: a.b.c, rules: [row_count] }] }";

    /// Adapts a file of `pipelines`, with a variable for each of `connections`.
    pub fn adapt_file(
        pipelines: &str,
        requested: &[&str],
        connections: &[&str],
    ) -> Result<(Deployment, Setup, SecretTexts)> {
        let document = Document::parse(Path::new("lakegate.yaml"), format!("{HEAD}{pipelines}"))?;
        let deployment = document.compile_deployment(None)?;
        let read_variable = |variable: &str| {
            let is_set = connections.iter().any(|name| format_variable_name(name) == variable);
            is_set.then(|| "postgres://etl:hunter2@127.0.0.1/shop".to_owned())
        };
        let requested: Vec<String> = requested.iter().map(ToString::to_string).collect();
        let (setup, secrets) = Setup::build(&deployment, &requested, &read_variable)?;
        Ok((setup.adapt_deployment(deployment), setup, secrets))
    }

    #[test]
    fn adapted_deployment_names_no_real_account_secret_topic_or_catalog() {
        let (deployment, setup, secrets) = adapt_file(MIRROR, &[], &["db", "chat", "remote"]).unwrap();
        let text = to_json(&(&deployment, &setup));
        for unexpected in ["real", "123456789012", "eu-west-1", "subnet-1", "example.com", "hunter2"] {
            assert!(!text.contains(unexpected), "{unexpected} is in {text}");
        }
        assert_eq!(secrets.keys().collect::<Vec<_>>(), ["LAKEGATE_SECRET_DB", "LAKEGATE_MASK_KEY"]);
        assert_eq!(deployment.format_command("resync mirror"), "lakegate resync mirror --env @dev");
        assert!(deployment.pipelines.values().all(|pipeline| pipeline.metadata.environment == deployment.environment));
    }

    #[test]
    fn each_session_has_its_own_name_and_mask_key() {
        let [first, second] = [(); 2].map(|()| adapt_file(MIRROR, &[], &["db"]).unwrap());
        assert_ne!(first.0.name, second.0.name);
        assert_ne!(first.2[MASK_KEY_VARIABLE], second.2[MASK_KEY_VARIABLE]);
    }

    #[test]
    fn pipeline_without_a_variable_is_omitted_with_a_note() {
        let (deployment, setup, _) = adapt_file(MIRROR, &[], &["db"]).unwrap();
        assert_eq!(deployment.pipelines.keys().collect::<Vec<_>>(), ["mirror", "verify"]);
        assert_eq!(setup.notes[0], "Not running: `gate` needs LAKEGATE_SECRET_TRINO.");
    }

    #[test]
    fn follower_of_an_omitted_pipeline_has_a_note_and_no_former_name() {
        let follower = "{ renamed_from: old, trigger: { after: gate }, steps: [notify: { to: chat, text: hi }] }";
        let (deployment, setup, _) = adapt_file(&format!("{MIRROR}\n  next: {follower}"), &[], &["db"]).unwrap();
        assert_eq!(setup.notes.last().unwrap(), "Only `run` starts `next`, since `gate` is not running.");
        assert_eq!(deployment.pipelines["next"].renamed_from, None);
    }

    #[test]
    fn requested_pipeline_must_be_able_to_run() {
        let get_message = |requested: &[&str]| adapt_file(MIRROR, requested, &["db"]).err().unwrap().message;
        assert_eq!(get_message(&["mirror", "gate"]), "`gate` needs LAKEGATE_SECRET_TRINO");
        assert_eq!(get_message(&["verify"]), "`verify` needs the pipeline `mirror`");
        assert_eq!(get_message(&["other"]), "there is no pipeline `other`");
        assert!(adapt_file(MIRROR, &[], &[]).err().unwrap().message.starts_with("`mirror` needs LAKEGATE_SECRET_DB;"));
    }
}
