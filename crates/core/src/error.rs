//! The one error type. Its kind is the name that Step Functions sees, and decides what is retried.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::redact::redact_credentials;

/// A result whose error defaults to [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Keeps a cause far below the payload limit of Step Functions.
const MESSAGE_LIMIT: usize = 6000;

/// The class of an error. Variant names are external: Step Functions and stored records use them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ErrorKind {
    /// A transient error of a network or service.
    Unavailable,
    /// The invocation ran out of time after saving its progress.
    Unfinished,
    /// An earlier step must run again before this one can.
    StaleResult,
    /// Another execution owns the run.
    Superseded,
    InvalidInput,
    BadSecret,
    AccessDenied,
    NotFound,
    QueryFailed,
    QualityBreach,
    NoData,
    NotReady,
    JobFailed,
    TimedOut,
    Aborted,
    /// A write was sent and may or may not have taken effect.
    OutcomeUnknown,
    SchemaChanged,
    SourceChanged,
    /// An open transaction or a lagging standby keeps new rows from being read.
    HorizonStuck,
    ValueOutOfRange,
    Internal,
}

impl ErrorKind {
    /// The error name that Step Functions sees.
    pub fn name(self) -> String {
        format!("{self:?}")
    }

    /// The inverse of [`Self::name`]; `None` for a name that is not Lakegate's.
    pub fn from_name(name: &str) -> Option<Self> {
        serde_json::from_value(name.into()).ok()
    }

    /// Whether a retry can succeed without any change by the user.
    pub fn is_transient(self) -> bool {
        matches!(self, Self::Unavailable | Self::Unfinished)
    }

    /// Whether `accept` or `resync` is what resolves it.
    pub fn is_source_change(self) -> bool {
        matches!(self, Self::SchemaChanged | Self::SourceChanged)
    }

    /// Creates an error of this kind, with `message` redacted and truncated.
    pub fn with_message(self, message: impl fmt::Display) -> Error {
        let message = redact_credentials(&crate::truncate_text(&message.to_string(), 4 * MESSAGE_LIMIT));
        Error { kind: self, message: crate::truncate_text(&message, MESSAGE_LIMIT), fix: None, cause: None }
    }
}

/// A kind, a message for the user, and optionally how to fix the cause.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fix: Option<String>,
    /// For callers in this process. It is not stored, and so not compared.
    #[serde(skip)]
    pub cause: Option<Cause>,
}

/// A cause that a caller must tell apart from others of the same [`ErrorKind`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// S3 answered `NoSuchBucket`.
    MissingBucket,
    /// A request to AWS was not sent, as there are no credentials.
    MissingCredentials,
    /// The deployment has no functions.
    NotDeployed,
    /// A template names a value that is not defined.
    MissingTemplateValue,
    /// The database role lacks a privilege.
    MissingPrivilege,
    /// A value cannot be converted between the database's encoding and UTF-8.
    InvalidEncoding,
    /// The database closed the connection without an error message.
    ConnectionLost,
    /// A table no longer has the definition that its rows were to be read by.
    TableChanged,
    /// The changes of the table with this OID must send whole rows.
    NeedsFullIdentity(u32),
}

impl PartialEq for Error {
    fn eq(&self, other: &Self) -> bool {
        (self.kind, &self.message, &self.fix) == (other.kind, &other.message, &other.fix)
    }
}

impl Error {
    /// Creates an [`ErrorKind::InvalidInput`] error.
    pub fn invalid(message: impl fmt::Display) -> Self {
        ErrorKind::InvalidInput.with_message(message)
    }

    /// Creates an [`ErrorKind::Internal`] error.
    pub fn internal(message: impl fmt::Display) -> Self {
        ErrorKind::Internal.with_message(message)
    }

    /// Creates an [`ErrorKind::Unavailable`] error, which is retried.
    pub fn unavailable(message: impl fmt::Display) -> Self {
        ErrorKind::Unavailable.with_message(message)
    }

    /// An error that `engine` raised while it evaluated rows. Its own text can quote a row value, so only `code` is kept.
    pub fn withheld(engine: &str, code: &str) -> Self {
        ErrorKind::QueryFailed
            .with_message(format!(
                "{engine} failed with {code}; its message is withheld because it can quote a row value"
            ))
            .with_fix("run the SQL there to see the message; check casts, patterns and column types")
    }

    /// Sets the advice that is shown after the message.
    #[must_use]
    pub fn with_fix(mut self, fix: impl Into<String>) -> Self {
        self.fix = Some(fix.into());
        self
    }

    /// Sets the cause that callers in this process can test for.
    #[must_use]
    pub fn with_cause(self, cause: Cause) -> Self {
        Self { cause: Some(cause), ..self }
    }

    /// Adds `--env environment` to each command that the fix quotes.
    #[must_use]
    pub fn with_environment(self, environment: Option<&str>) -> Self {
        Self { fix: self.fix.map(|fix| crate::command::add_environment(&fix, environment)), ..self }
    }

    /// Prefixes the message with `context`.
    #[must_use]
    pub fn with_context(self, context: impl fmt::Display) -> Self {
        Self { fix: self.fix, cause: self.cause, ..self.kind.with_message(format!("{context}: {}", self.message)) }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)?;
        self.fix.iter().try_for_each(|fix| write!(f, "\nFix: {fix}"))
    }
}

impl std::error::Error for Error {}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::internal(error)
    }
}

/// An error with its sources, which is where HTTP and TLS libraries keep the cause.
pub fn format_error_chain(error: &(dyn std::error::Error + 'static)) -> String {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |cause| cause.source()) {
        let cause = cause.to_string();
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kind_round_trips_through_its_external_name() {
        assert_eq!(ErrorKind::OutcomeUnknown.name(), "OutcomeUnknown");
        assert_eq!(ErrorKind::from_name("OutcomeUnknown"), Some(ErrorKind::OutcomeUnknown));
        assert_eq!(ErrorKind::from_name("States.Timeout"), None);
    }

    #[test]
    fn message_is_redacted_and_truncated() {
        assert_eq!(Error::invalid("postgres://u:hunter2@h/d").message, "postgres://u:***@h/d");
        assert_eq!(Error::invalid("é".repeat(7000)).message.chars().count(), 6000);
    }

    #[test]
    fn context_keeps_kind_and_fix() {
        let error = Error::unavailable("refused").with_fix("retry").with_context("cannot connect");
        assert_eq!(error.kind, ErrorKind::Unavailable);
        assert_eq!(error.to_string(), "cannot connect: refused\nFix: retry");
    }
}
