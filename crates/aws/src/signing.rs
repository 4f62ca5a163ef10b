//! Signs requests to AWS endpoints that no SDK client covers.

use std::time::SystemTime;

use aws_credential_types::provider::ProvideCredentials;
use aws_sigv4::{
    http_request::{PayloadChecksumKind, SignableBody, SignableRequest, SigningSettings, sign},
    sign::v4::SigningParams,
};
use aws_types::SdkConfig;
use lakegate_core::{Error, ErrorKind, Result, error::format_error_chain};

use crate::config::select_resource_region;

/// One service in one region.
pub struct SignedEndpoint {
    config: SdkConfig,
    service: &'static str,
}

impl SignedEndpoint {
    /// `service` in the region of `resource` if that is an ARN, and otherwise in that of `config`.
    pub fn new(config: &SdkConfig, service: &'static str, resource: &str) -> Self {
        Self { config: select_resource_region(config, resource), service }
    }

    fn get_region(&self) -> &str {
        self.config.region().map_or("", AsRef::as_ref)
    }

    /// The service's URL, or the one that `AWS_ENDPOINT_URL` sets.
    pub fn format_url(&self) -> String {
        let (service, region) = (self.service, self.get_region());
        let suffix = if region.starts_with("cn-") { ".cn" } else { "" };
        let default_url = format!("https://{service}.{region}.amazonaws.com{suffix}");
        self.config.endpoint_url().map_or(default_url, |url| url.trim_end_matches('/').into())
    }

    /// The headers of Signature Version 4 for a request, which also cover its `headers`.
    pub async fn sign_request(
        &self,
        method: &str,
        url: &str,
        headers: &[(&str, &str)],
        body: &[u8],
    ) -> Result<Vec<(String, String)>> {
        let provider =
            self.config.credentials_provider().ok_or_else(|| Error::internal("no AWS credentials are set"))?;
        let credentials = provider.provide_credentials().await.map_err(|error| {
            ErrorKind::AccessDenied.with_message(format!("cannot load AWS credentials: {}", format_error_chain(&error)))
        })?;
        let (identity, mut settings) = (credentials.into(), SigningSettings::default());
        settings.payload_checksum_kind = PayloadChecksumKind::XAmzSha256;
        let parameters = SigningParams::builder().identity(&identity).region(self.get_region()).name(self.service);
        let parameters = parameters.time(SystemTime::now()).settings(settings).build().map_err(Error::internal)?;
        let request = SignableRequest::new(method, url, headers.iter().copied(), SignableBody::Bytes(body));
        let signed = sign(request.map_err(Error::internal)?, &parameters.into()).map_err(Error::internal)?;
        Ok(signed.output().headers().map(|(name, value)| (name.to_owned(), value.to_owned())).collect())
    }
}
