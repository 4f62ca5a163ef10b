//! SDK settings. A function has its credentials in its environment, so it links no provider chain.

use std::time::Duration;

use aws_credential_types::{
    Credentials,
    credential_fn::provide_credentials_fn,
    provider::{SharedCredentialsProvider, error::CredentialsError},
};
use aws_smithy_async::{rt::sleep::TokioSleep, time::SystemTimeSource};
use aws_smithy_http_client::tls::{Provider, rustls_provider::CryptoMode};
use aws_smithy_runtime_api::client::{behavior_version::BehaviorVersion, http::SharedHttpClient};
use aws_smithy_types::{retry::RetryConfig, timeout::TimeoutConfig};
use aws_types::{SdkConfig, region::Region, sdk_config::Builder};
use lakegate_core::{Error, Result, arn::Arn};

/// S3 closes a connection that has been idle for about 20 seconds, and a NAT gateway drops it silently after 350.
const POOL_IDLE_TIMEOUT: Duration = Duration::from_secs(10);

/// The HTTP client of every SDK client.
pub fn http_client() -> SharedHttpClient {
    aws_smithy_http_client::Builder::new()
        .pool_idle_timeout(POOL_IDLE_TIMEOUT)
        .tls_provider(Provider::Rustls(CryptoMode::Ring))
        .build_https()
}

/// The SDK settings that functions and the CLI share.
pub fn sdk_defaults() -> Builder {
    let timeouts =
        TimeoutConfig::builder().connect_timeout(Duration::from_secs(5)).read_timeout(Duration::from_secs(60));
    SdkConfig::builder()
        .behavior_version(BehaviorVersion::latest())
        .http_client(http_client())
        .sleep_impl(TokioSleep::new())
        .time_source(SystemTimeSource::new())
        .retry_config(RetryConfig::standard().with_max_attempts(4).with_initial_backoff(Duration::from_millis(200)))
        .timeout_config(timeouts.build())
}

/// Settings without credentials: every request fails with [`lakegate_core::error::Cause::MissingCredentials`], unsent.
pub fn build_offline_config() -> SdkConfig {
    let provider = provide_credentials_fn(|| async { Err(CredentialsError::not_loaded("not signed in to AWS")) });
    sdk_defaults()
        .region(Region::new("us-east-1"))
        .credentials_provider(SharedCredentialsProvider::new(provider))
        .build()
}

/// `config` with the region of `resource`, if that is an ARN. A service finds only the resources of its own region.
pub(crate) fn select_resource_region(config: &SdkConfig, resource: &str) -> SdkConfig {
    match Arn::parse(resource) {
        Some(arn) => config.to_builder().region(Region::new(arn.region.to_owned())).build(),
        None => config.clone(),
    }
}

/// The SDK configuration from Lambda's environment variables.
pub fn lambda_config() -> Result<SdkConfig> {
    let optional = |name: &str| std::env::var(name).ok().filter(|value| !value.is_empty());
    let required = |name: &str| optional(name).ok_or_else(|| Error::internal(format!("{name} is not set")));
    let (id, key) = (required("AWS_ACCESS_KEY_ID")?, required("AWS_SECRET_ACCESS_KEY")?);
    let credentials = Credentials::new(id, key, optional("AWS_SESSION_TOKEN"), None, "environment");
    let mut config = sdk_defaults().region(Region::new(required("AWS_REGION")?));
    config.set_credentials_provider(Some(SharedCredentialsProvider::new(credentials)));
    config.set_endpoint_url(optional("AWS_ENDPOINT_URL"));
    Ok(config.build())
}
