//! Deployed Lambda functions and their logs, as the CLI uses them. It makes three kinds of request, so it links no SDK for them.

use std::time::Duration;

use aws_types::SdkConfig;
use jiff::Timestamp;
use lakegate_connector::http::{self, ErrorResponse, Idempotency};
use lakegate_core::{Error, ErrorKind, Result};
use reqwest::{Method, Response, StatusCode, Url, header};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::SignedEndpoint;

/// Above Lambda's limit for an invocation.
const INVOCATION_TIMEOUT: Duration = Duration::from_mins(16);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);

/// A client of Lambda and CloudWatch Logs.
pub struct Functions {
    lambda: SignedEndpoint,
    logs: SignedEndpoint,
}

/// One event of a log group.
#[derive(Deserialize)]
pub struct LogEvent {
    pub message: String,
}

impl Functions {
    /// A client with `config`.
    pub fn new(config: &SdkConfig) -> Self {
        Self { lambda: SignedEndpoint::new(config, "lambda", ""), logs: SignedEndpoint::new(config, "logs", "") }
    }

    /// Where the zip of the function `name` can be downloaded for ten minutes. `None` if there is no such function.
    pub async fn locate_code(&self, name: &str) -> Result<Option<Url>> {
        let path = format!("/2015-03-31/functions/{name}");
        let response = send_request(&self.lambda, Method::GET, &path, &[], "", REQUEST_TIMEOUT).await?;
        if response.status() == StatusCode::NOT_FOUND {
            return Ok(None);
        }
        let function: Value = http::read_json("Lambda", require_success("lambda:GetFunction", response).await?).await?;
        let url = function["Code"]["Location"].as_str().and_then(|url| Url::parse(url).ok());
        let mut url =
            url.ok_or_else(|| Error::unavailable(format!("Lambda gave no location for the code of {name}")))?;
        // A response that came with TLS is not followed without it.
        if self.lambda.format_url().starts_with("https:") {
            let _ = url.set_scheme("https");
        }
        Ok(Some(url))
    }

    /// The file at `url`. With `tail_bytes`, all but that many bytes at its end may be zeros.
    pub async fn download_code(&self, url: &Url, tail_bytes: Option<u64>) -> Result<Vec<u8>> {
        let build_request = async || {
            let range = tail_bytes.map(|bytes| (header::RANGE, format!("bytes=-{bytes}")));
            Ok(range.into_iter().fold(http::get_shared_client()?.get(url.clone()), |request, (name, value)| {
                request.header(name, value)
            }))
        };
        let response = http::send_with_retries("S3", Idempotency::Idempotent, build_request).await?;
        let response = require_success("lambda:GetFunction", response).await?;
        let offset =
            response.headers().get(header::CONTENT_RANGE).and_then(|range| parse_range_start(range.to_str().ok()?));
        let mut bytes = vec![0; offset.unwrap_or_default()];
        bytes.extend(response.bytes().await.map_err(|error| http::convert_body_error("S3", error))?);
        Ok(bytes)
    }

    /// Invokes the function `name`, and waits for its result. The request may be repeated.
    pub async fn invoke_function(&self, name: &str, event: &Value) -> Result<Value> {
        let path = format!("/2015-03-31/functions/{name}/invocations");
        let response =
            send_request(&self.lambda, Method::POST, &path, &[], &event.to_string(), INVOCATION_TIMEOUT).await?;
        let response = require_success("lambda:InvokeFunction", response).await?;
        let has_failed = response.headers().contains_key("x-amz-function-error");
        let result: Value = http::read_json("Lambda", response).await?;
        if has_failed {
            let kind = result["errorType"].as_str().and_then(ErrorKind::from_name).unwrap_or(ErrorKind::Unavailable);
            return Err(
                kind.with_message(format!("{name}: {}", result["errorMessage"].as_str().unwrap_or("it failed")))
            );
        }
        Ok(result)
    }

    /// The events of the function `name` from `start` to `end` that contain `term`, which has no quote.
    pub async fn search_logs(&self, name: &str, term: &str, start: Timestamp, end: Timestamp) -> Result<Vec<LogEvent>> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Page {
            #[serde(default)]
            events: Vec<LogEvent>,
            next_token: Option<String>,
        }
        let headers =
            [("content-type", "application/x-amz-json-1.1"), ("x-amz-target", "Logs_20140328.FilterLogEvents")];
        let mut request = json!({
            "logGroupName": format!("/aws/lambda/{name}"),
            "filterPattern": format!("\"{term}\""),
            "startTime": start.as_millisecond(),
            "endTime": end.as_millisecond(),
        });
        let mut events = Vec::new();
        for throttled_count in 0..8 {
            // A page can be empty and still have a successor.
            let failure = loop {
                let response =
                    send_request(&self.logs, Method::POST, "/", &headers, &request.to_string(), REQUEST_TIMEOUT)
                        .await?;
                if response.status() == StatusCode::BAD_REQUEST {
                    break http::read_json::<Value>("CloudWatch Logs", response).await?;
                }
                let page: Page =
                    http::read_json("CloudWatch Logs", require_success("logs:FilterLogEvents", response).await?)
                        .await?;
                events.extend(page.events);
                let Some(token) = page.next_token else { return Ok(events) };
                request["nextToken"] = token.into();
            };
            // This protocol gives every client error the status 400.
            match failure["__type"].as_str().and_then(|code| code.rsplit('#').next()).unwrap_or_default() {
                "ResourceNotFoundException" => return Ok(events),
                "ThrottlingException" => tokio::time::sleep(Duration::from_millis(100 << throttled_count)).await,
                code => {
                    let message = failure["message"].as_str().or(failure["Message"].as_str()).unwrap_or_default();
                    return Err(ErrorKind::AccessDenied
                        .with_message(format!("cannot read the logs of {name}: {code}: {message}"))
                        .with_fix("check that your credentials have logs:FilterLogEvents"));
                }
            }
        }
        Err(Error::unavailable(format!("cannot read the logs of {name}: the requests are throttled")))
    }
}

pub(crate) async fn send_request(
    endpoint: &SignedEndpoint,
    method: Method,
    path: &str,
    headers: &[(&str, &str)],
    body: &str,
    timeout: Duration,
) -> Result<Response> {
    let url = format!("{}{path}", endpoint.format_url());
    let build_request = async || {
        let signature = endpoint.sign_request(method.as_str(), &url, headers, body.as_bytes()).await?;
        let headers =
            headers.iter().copied().chain(signature.iter().map(|(name, value)| (name.as_str(), value.as_str())));
        let request = http::get_shared_client()?.request(method.clone(), &url).timeout(timeout).body(body.to_owned());
        Ok(headers.fold(request, |request, (name, value)| request.header(name, value)))
    };
    http::send_with_retries("AWS", Idempotency::Idempotent, build_request).await
}

async fn require_success(action: &str, response: Response) -> Result<Response> {
    if response.status().is_success() {
        return Ok(response);
    }
    let error = ErrorResponse::from_response(response).await.to_error(action);
    Err(match error.kind {
        ErrorKind::AccessDenied => {
            error.with_fix(format!("give your credentials {action} on the deployment's functions"))
        }
        _ => error,
    })
}

/// The first offset in a `Content-Range`. A zip for Lambda is far below the limit here.
fn parse_range_start(range: &str) -> Option<usize> {
    range.strip_prefix("bytes ")?.split_once('-')?.0.parse().ok().filter(|start| *start < 1 << 30)
}

#[cfg(test)]
mod tests {
    #[test]
    fn content_range_gives_its_start() {
        assert_eq!(["bytes 900-999/1000", "bytes */1000"].map(super::parse_range_start), [Some(900), None]);
    }
}
