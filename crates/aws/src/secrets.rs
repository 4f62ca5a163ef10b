//! Secrets Manager, behind a short cache. No error here quotes a secret's value.

use std::{
    cell::RefCell,
    collections::HashMap,
    time::{Duration, Instant},
};

use aws_types::SdkConfig;
use lakegate_core::secret::Secret;
use lakegate_core::{Error, ErrorKind, Result, arn::Arn};

use crate::{config::select_resource_region, error::convert_sdk_error};

const CACHE_TTL: Duration = Duration::from_secs(900);

/// A Secrets Manager client with a cache.
pub struct SecretStore {
    config: SdkConfig,
    /// By the region of an ARN; `None` for a name.
    clients: RefCell<HashMap<Option<String>, aws_sdk_secretsmanager::Client>>,
    cache: RefCell<HashMap<String, (Instant, Secret)>>,
    /// Secrets that the CLI was given, which take precedence.
    local: HashMap<String, Secret>,
}

impl SecretStore {
    /// A store whose clients are created on first use.
    pub fn new(config: &SdkConfig) -> Self {
        Self { config: config.clone(), clients: RefCell::default(), cache: RefCell::default(), local: HashMap::new() }
    }

    /// Makes `secret` the value of `name`, without Secrets Manager.
    pub fn add_local_secret(&mut self, name: String, secret: Secret) {
        self.local.insert(name, secret);
    }

    /// The secret `name`, from the cache if it is recent.
    pub async fn get_secret(&self, name: &str) -> Result<Secret> {
        if let Some((_, secret)) = self.cache.borrow().get(name).filter(|(fetched, _)| fetched.elapsed() < CACHE_TTL) {
            return Ok(secret.clone());
        }
        let secret = self.fetch_secret(name).await?;
        self.cache.borrow_mut().insert(name.into(), (Instant::now(), secret.clone()));
        Ok(secret)
    }

    /// The current value, without reading or filling the cache.
    pub async fn fetch_secret(&self, name: &str) -> Result<Secret> {
        if let Some(secret) = self.local.get(name) {
            return Ok(secret.clone());
        }
        Secret::new(format!("the secret `{name}`"), &self.fetch_text(name).await?)
    }

    /// The current value, exactly as it is stored.
    pub async fn fetch_text(&self, name: &str) -> Result<String> {
        let region = Arn::parse(name).map(|arn| arn.region.to_owned());
        let create_client = || aws_sdk_secretsmanager::Client::new(&select_resource_region(&self.config, name));
        let client = self.clients.borrow_mut().entry(region.clone()).or_insert_with(create_client).clone();
        let response = client.get_secret_value().secret_id(name).send().await.map_err(|error| {
            if error.as_service_error().is_some_and(|error| error.is_resource_not_found_exception()) {
                let fix = match &region {
                    Some(region) => format!("copy its ARN from `aws secretsmanager list-secrets --region {region}`"),
                    None => {
                        format!("aws secretsmanager create-secret --name {name} --secret-string file://secret.json")
                    }
                };
                return ErrorKind::BadSecret.with_message(format!("the secret `{name}` does not exist")).with_fix(fix);
            }
            convert_sdk_error(&format!("read the secret `{name}`"), &error)
        })?;
        Ok(response.secret_string.unwrap_or_default())
    }

    /// Runs `work`, and once more with fresh secrets if cached ones may be why it failed: they get rotated.
    pub async fn retry_with_fresh_secrets<T, E>(
        &self,
        error_of: impl Fn(&E) -> Option<&Error>,
        work: impl AsyncFn() -> Result<T, E>,
    ) -> Result<T, E> {
        let had_cached = !self.cache.borrow().is_empty();
        let result = work().await;
        let kind = result.as_ref().err().and_then(error_of).map(|error| error.kind);
        if matches!(
            kind,
            Some(ErrorKind::AccessDenied | ErrorKind::BadSecret | ErrorKind::Unavailable | ErrorKind::NotFound)
        ) {
            self.cache.borrow_mut().clear();
            if had_cached && matches!(kind, Some(ErrorKind::AccessDenied | ErrorKind::BadSecret)) {
                return work().await;
            }
        }
        result
    }
}
