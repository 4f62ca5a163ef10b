//! External systems. A connection holds the name of a secret, never its value.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use lakegate_sql::Dialect;

use super::{CatalogKind, IcebergConnection};

/// An external system; `type` selects which.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(tag = "type")]
pub enum Connection {
    Postgres(PostgresConnection),
    Databricks(DatabricksConnection),
    Trino(TrinoConnection),
    Gcp(GcpConnection),
    Iceberg(IcebergConnection),
    Slack(WebhookConnection),
    Discord(WebhookConnection),
    Sns(SnsConnection),
}

/// The properties of a connection that validation, IAM and the state machine depend on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ConnectionCapabilities<'a> {
    /// The value of `type` in the pipeline file.
    pub kind: &'static str,
    /// The name or ARN of the secret that it reads.
    pub secret: Option<&'a str>,
    /// The dialect of its SQL, if it runs any.
    pub dialect: Option<Dialect>,
    /// Whether its statements and jobs outlive an invocation, so that they are polled, and cancelled by `settle`.
    pub is_asynchronous: bool,
    /// Whether the functions that open it run in the deployment's VPC.
    pub needs_vpc: bool,
}

impl Connection {
    /// Returns the properties of this connection.
    pub fn capabilities(&self) -> ConnectionCapabilities<'_> {
        let (kind, secret, dialect, is_asynchronous, needs_vpc) = match self {
            Self::Postgres(postgres) => ("postgres", Some(&postgres.secret), Some(Dialect::Postgres), false, true),
            Self::Databricks(host) => ("databricks", Some(&host.secret), Some(Dialect::Databricks), true, false),
            Self::Trino(trino) => ("trino", Some(&trino.secret), Some(Dialect::Trino), false, true),
            Self::Gcp(gcp) => ("gcp", gcp.secret.as_ref(), Some(Dialect::BigQuery), true, false),
            // A `rest` catalog may be private, like a Trino cluster.
            Self::Iceberg(iceberg) => {
                ("iceberg", iceberg.secret.as_ref(), None, false, iceberg.catalog == CatalogKind::Rest)
            }
            Self::Slack(webhook) => ("slack", Some(&webhook.secret), None, false, false),
            Self::Discord(webhook) => ("discord", Some(&webhook.secret), None, false, false),
            Self::Sns(_) => ("sns", None, None, false, false),
        };
        ConnectionCapabilities { kind, secret: secret.map(String::as_str), dialect, is_asynchronous, needs_vpc }
    }

    /// See [`ConnectionCapabilities::kind`].
    pub fn kind(&self) -> &'static str {
        self.capabilities().kind
    }

    /// See [`ConnectionCapabilities::secret`].
    pub fn secret(&self) -> Option<&str> {
        self.capabilities().secret
    }

    /// Makes it read the secret `name`, if its type takes a secret.
    pub fn replace_secret(&mut self, name: String) {
        match self {
            Self::Postgres(PostgresConnection { secret, .. })
            | Self::Databricks(DatabricksConnection { secret, .. })
            | Self::Trino(TrinoConnection { secret, .. })
            | Self::Slack(WebhookConnection { secret })
            | Self::Discord(WebhookConnection { secret }) => *secret = name,
            Self::Gcp(GcpConnection { secret, .. }) | Self::Iceberg(IcebergConnection { secret, .. }) => {
                *secret = Some(name)
            }
            Self::Sns(_) => {}
        }
    }

    /// See [`ConnectionCapabilities::dialect`].
    pub fn dialect(&self) -> Option<Dialect> {
        self.capabilities().dialect
    }
}

/// Postgres 13 or later. Keys here fill in what the secret lacks.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PostgresConnection {
    /// The name or ARN of a secret that holds RDS JSON, a `postgres://` URL or a JDBC URL.
    pub secret: String,
    /// The server's name.
    pub host: Option<String>,
    /// Default: 5432.
    pub port: Option<u16>,
    /// Default: postgres.
    pub database: Option<String>,
    /// The role to log in as.
    pub user: Option<String>,
    /// Default: verify-full.
    pub sslmode: Option<SslMode>,
    /// A PEM file with a certificate authority of your own, relative to the pipeline file.
    pub ca_file: Option<String>,
    /// The same, as PEM text.
    pub ca: Option<String>,
    /// How many slices of one large batch are read concurrently. Default: 4.
    pub max_connections: Option<u32>,
}

/// Whether a Postgres connection uses verified TLS or none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum SslMode {
    #[default]
    VerifyFull,
    Disable,
}

/// A Databricks workspace.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DatabricksConnection {
    /// The name or ARN of a secret that holds `host` with `token`, or with `client_id` and `client_secret`.
    pub secret: String,
    /// The workspace's address, if the secret lacks it.
    pub host: Option<String>,
    /// A SQL warehouse's id or HTTP path. Needed for SQL only.
    pub warehouse: Option<String>,
}

/// A Trino cluster. Keys here fill in what the secret lacks.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TrinoConnection {
    /// The name or ARN of a secret that holds a `jdbc:trino://` URL, or `url` with `user` and `password` or `token`.
    pub secret: String,
    /// An `https://` or `jdbc:trino://` URL without credentials.
    pub url: Option<String>,
    /// For table names that name no catalog.
    pub catalog: Option<String>,
    /// For table names that name no schema.
    pub schema: Option<String>,
    /// A PEM file with a certificate authority of your own, relative to the pipeline file.
    pub ca_file: Option<String>,
    /// The same, as PEM text.
    pub ca: Option<String>,
}

/// A Google Cloud project: BigQuery, Dataproc and Cloud Storage.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct GcpConnection {
    /// The name or ARN of a secret that holds a service-account key. Leave it out to use `identity_provider`.
    pub secret: Option<String>,
    /// For keyless access: `projects/NUMBER/locations/global/workloadIdentityPools/POOL/providers/PROVIDER`.
    pub identity_provider: Option<String>,
    /// The service account that keyless access acts as.
    pub service_account: Option<String>,
    /// The project that runs, and pays for, queries and batches.
    pub project: String,
    /// Where Dataproc batches run.
    pub region: Option<String>,
    /// Where BigQuery jobs run. Default: where their tables are.
    pub location: Option<String>,
    /// A BigQuery query that would bill more bytes fails free of charge.
    pub max_bytes_billed: Option<i64>,
    /// Other addresses for Google's APIs, as with Private Service Connect. The secret may hold this key too.
    pub endpoints: Option<GcpEndpoints>,
}

/// Base URLs of Google's APIs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct GcpEndpoints {
    /// In place of `https://bigquery.googleapis.com`.
    pub bigquery: Option<String>,
    /// In place of `https://REGION-dataproc.googleapis.com`.
    pub dataproc: Option<String>,
    /// In place of `https://storage.googleapis.com`.
    pub storage: Option<String>,
    /// In place of `https://sts.googleapis.com`.
    pub sts: Option<String>,
}

/// A Slack or Discord channel.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct WebhookConnection {
    /// The name or ARN of a secret that holds the webhook's URL.
    pub secret: String,
}

/// Email, through an SNS topic.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SnsConnection {
    /// The ARN of a standard topic.
    pub topic: String,
}
