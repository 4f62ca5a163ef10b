//! `LAKEGATE_SECRET_<CONNECTION>`: a connection's secret in the environment, which takes precedence over Secrets Manager.

use indexmap::IndexMap;
use lakegate_aws::SecretStore;
use lakegate_config::file::{Connection, PostgresConnection, TrinoConnection};
use lakegate_core::{Error, Result, secret::Secret};

/// The secrets that the environment holds, by the name of their variable.
#[derive(Default)]
pub struct LocalSecrets(IndexMap<String, Secret>);

/// The variable for the connection `name`.
pub fn format_variable_name(name: &str) -> String {
    format!("LAKEGATE_SECRET_{}", name.to_uppercase().replace('-', "_"))
}

impl LocalSecrets {
    /// Reads the variable of each of `connections`, and makes those that have one refer to it.
    pub fn attach_to<'a>(connections: impl IntoIterator<Item = (&'a String, &'a mut Connection)>) -> Result<Self> {
        Self::attach_with(connections, |variable| std::env::var(variable).ok())
    }

    /// Like [`Self::attach_to`], with the variables of `read_variable`.
    pub fn attach_with<'a>(
        connections: impl IntoIterator<Item = (&'a String, &'a mut Connection)>,
        read_variable: impl Fn(&str) -> Option<String>,
    ) -> Result<Self> {
        let mut secrets = IndexMap::new();
        for (name, connection) in connections {
            let variable = format_variable_name(name);
            let Some(text) = read_variable(&variable) else { continue };
            // Renamed, so that another connection with the same secret keeps the stored one.
            connection.replace_secret(variable.clone());
            if secrets.insert(variable.clone(), parse_secret(&variable, &text)?).is_some() {
                return Err(Error::invalid(format!("{variable} matches `{name}` and another connection"))
                    .with_fix("rename one, so that their names differ by more than case, `-` and `_`"));
            }
        }
        Ok(Self(secrets))
    }

    /// Whether no connection has a variable.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Makes `store` return these secrets.
    pub fn add_to_store(self, store: &mut SecretStore) {
        self.0.into_iter().for_each(|(name, secret)| store.add_local_secret(name, secret));
    }
}

/// Parses `text`, the value of `variable`, which may not be empty.
pub fn parse_secret(variable: &str, text: &str) -> Result<Secret> {
    let secret = Secret::new(variable.into(), text)?;
    // A CI system sets a secret that it withholds, or does not have, to empty text.
    if text.trim().is_empty() {
        return Err(secret.build_error("is empty", "give it the connection's secret, or unset it"));
    }
    Ok(secret)
}

/// The connection that the variable of `name` defines without a pipeline file, if it names Postgres or Trino.
pub fn infer_connection(name: &str) -> Result<Option<Connection>> {
    let variable = format_variable_name(name);
    let Ok(text) = std::env::var(&variable) else { return Ok(None) };
    let secret = parse_secret(&variable, &text)?;
    let (url, rds_engine) = (
        secret.get_text_or_field(&["url", "jdbc_url"]).unwrap_or_default(),
        secret.get_field(&["engine"]).or(secret.get_field(&["dbname"]).map(|_| "postgres".into())),
    );
    Ok(match url.split_once("://").map(|(scheme, _)| scheme).or(rds_engine.as_deref()) {
        Some("postgres" | "postgresql" | "aurora-postgresql" | "jdbc:postgresql") => {
            Some(Connection::Postgres(PostgresConnection::default()))
        }
        Some("jdbc:trino") => Some(Connection::Trino(TrinoConnection::default())),
        _ => None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn attach_secrets(names: &[&str], text: &str) -> Result<Vec<String>> {
        let connection = Connection::Postgres(PostgresConnection { secret: "shared".into(), ..Default::default() });
        let mut connections: IndexMap<_, _> = names.iter().map(|name| (name.to_string(), connection.clone())).collect();
        LocalSecrets::attach_with(&mut connections, |name| (name == "LAKEGATE_SECRET_MY_DB").then(|| text.into()))?;
        Ok(connections.values().map(|connection| connection.secret().unwrap().into()).collect())
    }

    #[test]
    fn variable_replaces_only_the_secret_of_its_connection() {
        assert_eq!(attach_secrets(&["my-db", "other"], "x").unwrap(), ["LAKEGATE_SECRET_MY_DB", "shared"]);
    }

    #[test]
    fn empty_or_ambiguous_variable_is_rejected() {
        assert_eq!(attach_secrets(&["my_db"], " ").unwrap_err().message, "LAKEGATE_SECRET_MY_DB is empty");
        assert!(attach_secrets(&["my_db", "My-db"], "x").unwrap_err().message.contains("another connection"));
    }
}
