//! Authorizes requests to a catalog: with the function's role, a fixed token or OAuth client credentials.

use std::cell::RefCell;

use lakegate_aws::SignedEndpoint;
use lakegate_connector::http::{
    ErrorResponse, Idempotency, get_shared_client, is_private, read_json, send_with_retries,
};
use lakegate_core::{ErrorKind, Result, secret::Secret};
use serde::Deserialize;
use url::Url;

use super::SERVICE;

pub enum Authorizer {
    Anonymous,
    Role(Box<SignedEndpoint>),
    Token(String),
    Client(Box<OAuthClient>),
}

pub struct OAuthClient {
    token_url: Url,
    form: [(&'static str, String); 4],
    token: RefCell<Option<String>>,
}

impl Authorizer {
    /// Reads `secret` for the catalog at `catalog_url`.
    pub fn from_secret(secret: &Secret, catalog_url: &str) -> Result<Self> {
        if let Some(token) = secret.get_text_or_field(&["token"]) {
            return Ok(Self::Token(token));
        }
        let Some((id, client_secret)) = secret.get_field(&["client_id"]).zip(secret.get_field(&["client_secret"]))
        else {
            return Err(secret.build_error("has no credentials", "store `token`, or `client_id` and `client_secret`"));
        };
        let token_url = secret.get_field(&["token_url"]).unwrap_or_else(|| format!("{catalog_url}/v1/oauth/tokens"));
        let token_url = Url::parse(&token_url).ok().filter(is_private);
        let token_url =
            token_url.ok_or_else(|| secret.build_error("has an invalid `token_url`", "give an https:// URL"))?;
        let scope = secret.get_field(&["scope"]).unwrap_or("catalog".into());
        let form = [
            ("grant_type", "client_credentials".into()),
            ("client_id", id),
            ("client_secret", client_secret),
            ("scope", scope),
        ];
        Ok(Self::Client(OAuthClient { token_url, form, token: RefCell::default() }.into()))
    }

    /// The headers that authorize one request.
    pub async fn build_headers(&self, method: &str, url: &Url, body: &[u8]) -> Result<Vec<(String, String)>> {
        let token = match self {
            Self::Anonymous => return Ok(Vec::new()),
            Self::Role(endpoint) => return endpoint.sign_request(method, url.as_str(), &[], body).await,
            Self::Token(token) => token.clone(),
            Self::Client(client) => client.get_token().await?,
        };
        Ok(vec![("authorization".into(), format!("Bearer {token}"))])
    }

    /// Discards a token that the catalog rejected, and returns whether another can be fetched.
    pub fn discard_token(&self) -> bool {
        matches!(self, Self::Client(client) if client.token.take().is_some())
    }
}

impl OAuthClient {
    async fn get_token(&self) -> Result<String> {
        #[derive(Deserialize)]
        struct TokenResponse {
            access_token: String,
        }
        if let Some(token) = self.token.borrow().clone() {
            return Ok(token);
        }
        let build_request = async || Ok(get_shared_client()?.post(self.token_url.clone()).form(&self.form));
        let response = send_with_retries(SERVICE, Idempotency::Idempotent, build_request).await?;
        if !response.status().is_success() {
            let message = ErrorResponse::from_response(response).await.to_error("the token endpoint").message;
            let fix = "check `client_id` and `client_secret` in the secret, and set `scope` or `token_url` there if the catalog needs them";
            return Err(ErrorKind::AccessDenied.with_message(message).with_fix(fix));
        }
        let token = read_json::<TokenResponse>(SERVICE, response).await?.access_token;
        Ok(self.token.borrow_mut().insert(token).clone())
    }
}
