//! SDK errors as ours.

use std::error::Error as _;

use aws_credential_types::provider::error::CredentialsError;
use aws_smithy_runtime_api::client::{orchestrator::HttpResponse, result::SdkError};
use aws_smithy_types::error::metadata::ProvideErrorMetadata;
use lakegate_core::{
    Error, ErrorKind,
    error::{Cause, format_error_chain},
};

pub(crate) fn get_http_status<E>(error: &SdkError<E, HttpResponse>) -> Option<u16> {
    error.raw_response().map(|response| response.status().as_u16())
}

/// Names what could not be done and why.
pub fn convert_sdk_error<E>(action: &str, error: &SdkError<E, HttpResponse>) -> Error
where
    E: ProvideErrorMetadata + std::error::Error + 'static,
{
    if std::iter::successors(error.source(), |error| (*error).source()).any(|error| error.is::<CredentialsError>()) {
        let error = ErrorKind::AccessDenied
            .with_message(format!("cannot {action} without AWS credentials"))
            .with_fix("set AWS_PROFILE or the AWS_ACCESS_KEY_ID variables, or run `aws sso login`");
        return Error { cause: Some(Cause::MissingCredentials), ..error };
    }
    let code = error.code().unwrap_or_default();
    let cause = match (error.message(), get_http_status(error)) {
        (Some(message), _) => format!("{code}: {message}"),
        (None, Some(status)) => format!("HTTP {status} {code}"),
        (None, None) => format_error_chain(error),
    };
    let message = format!("cannot {action}: {}", cause.trim());
    match get_http_status(error) {
        _ if ["Throttl", "SlowDown", "RequestTimeout", "ExpiredToken"].iter().any(|mark| code.contains(mark)) => Error::unavailable(message),
        None | Some(200..=299 | 429 | 500..) => Error::unavailable(message),
        Some(status) if status == 403 || code.contains("AccessDenied") || code.contains("Decryption") => ErrorKind::AccessDenied
            .with_message(message)
            .with_fix("deploy the current file, and check the resource's own policy; list customer-managed keys under `kms_keys`"),
        Some(status) if status == 404 || code.contains("NotFound") || code.contains("DoesNotExist") => {
            let error = ErrorKind::NotFound.with_message(message).with_fix("create it, or correct its name in the pipeline file");
            Error { cause: (code == "NoSuchBucket").then_some(Cause::MissingBucket), ..error }
        }
        Some(301) => Error::invalid(message).with_fix("use a bucket in the deployment's region"),
        Some(_) => Error::invalid(message),
    }
}
