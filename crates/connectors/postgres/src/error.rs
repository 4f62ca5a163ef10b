//! Postgres errors as ours, each with its fix.

use lakegate_core::{
    Error, ErrorKind,
    error::{Cause, format_error_chain},
};
use rustls::CertificateError;
use tokio_postgres::error::{DbError, ErrorPosition, SqlState};

use crate::Settings;

/// The fix for a statement that a standby cancelled in order to replay WAL.
pub(crate) const RECOVERY_CONFLICT_FIX: &str =
    "on the standby, turn `hot_standby_feedback` on or raise `max_standby_streaming_delay`; or read from the primary";

/// Converts the error of the statement `sql`, which is empty for a login or a `PREPARE`.
/// The server's message is kept only if it cannot quote a row value.
pub fn convert_error(error: tokio_postgres::Error, sql: &str) -> Error {
    let Some(server) = error.as_db_error() else {
        return Error::unavailable(format!("Postgres: {}", format_error_chain(&error)))
            .with_cause(Cause::ConnectionLost);
    };
    let code = server.code().code();
    // Postgres names the routine of each error. One without is a pooler's, such as Supavisor's for a full pool.
    if code == "XX000" && server.routine().is_none() {
        return Error::unavailable(format!("Postgres: {}", server.message()));
    }
    if !has_safe_message(server, sql) {
        let withheld = Error::withheld("Postgres", &format!("SQLSTATE {code}"));
        return if is_transient(code) { Error::unavailable(withheld.message) } else { withheld };
    }
    // The detail is left out, since it quotes rows.
    let message = format!("Postgres: {}", server.message());
    match code {
        "42501" if server.routine() == Some("check_enable_rls") => ErrorKind::AccessDenied
            .with_message(message)
            .with_fix("a policy could hide rows unnoticed; use a role with BYPASSRLS"),
        "42501" => ErrorKind::AccessDenied.with_message(message).with_cause(Cause::MissingPrivilege).with_fix(
            "GRANT SELECT (column, …) on the columns that are read, and USAGE on their schema, to the role; writing needs its own privilege",
        ),
        "42P01" | "3F000" => ErrorKind::NotFound
            .with_message(message)
            .with_fix("create it, or correct its name; quote a name that has capitals"),
        "3D000" => ErrorKind::NotFound
            .with_message(message)
            .with_fix("correct the database's name in the secret or the connection"),
        "25001" | "2D000" => ErrorKind::QueryFailed.with_message(message).with_fix(
            "run it in an `execute` with no BEGIN, SAVEPOINT, LOCK or SET LOCAL before it, or after a COMMIT",
        ),
        "57014" => ErrorKind::TimedOut.with_message(message).with_fix(
            "narrow the work; the limit is the step's `timeout`, one invocation, or a `statement_timeout` in the URL's `options`",
        ),
        _ if is_recovery_conflict(server) => Error::unavailable(message).with_fix(RECOVERY_CONFLICT_FIX),
        _ if code.starts_with("28") => ErrorKind::AccessDenied.with_message(message),
        // PgBouncer logs in to the server at the first statement, and reports a wrong password as a protocol violation.
        "08P01" if server.message().contains("authentication failed") => ErrorKind::AccessDenied.with_message(message),
        _ if is_transient(code) => Error::unavailable(message),
        _ => ErrorKind::QueryFailed.with_message(message),
    }
}

/// Converts the error of a login with `settings`.
pub(crate) fn convert_login_error(error: tokio_postgres::Error, settings: &Settings) -> Error {
    let cause = format_error_chain(&error);
    let denied = |fix: &str| ErrorKind::AccessDenied.with_message(&cause).with_fix(fix);
    let credentials = format!("correct the user and password in {}, and check pg_hba.conf", settings.origin);
    // tokio-postgres gives this cause and the missing password only as text.
    if cause.contains("does not support TLS") {
        return denied("turn TLS on at the server, or choose to do without by `sslmode=disable`");
    }
    // Poolers report a wrong password under other SQLSTATEs, so only the message identifies it.
    if cause.contains("password missing") || cause.contains("authentication failed") {
        return denied(&credentials);
    }
    let io_error = std::error::Error::source(&error).and_then(|source| source.downcast_ref::<std::io::Error>());
    match io_error.and_then(|error| error.get_ref()?.downcast_ref()) {
        Some(rustls::Error::InvalidCertificate(CertificateError::UnknownIssuer)) => {
            return denied(
                "give the PEM file of the server's authority as the connection's `ca_file` (on your own machine, also as sslrootcert=FILE in the URL). \
                 On Amazon RDS in GovCloud, China or a newer region, that is the region's certificate bundle",
            );
        }
        Some(rustls::Error::InvalidCertificate(_)) => {
            return denied(
                "connect by the name on the server's certificate, and check its dates and that `ca_file` (or sslrootcert) is its authority",
            );
        }
        _ => {}
    }
    // A full pool, or a database with ALLOW_CONNECTIONS false.
    let is_temporary = matches!(error.code().map(SqlState::code), Some("XX000" | "55000"));
    match convert_error(error, "") {
        error if is_temporary => Error::unavailable(error.message),
        error if error.kind == ErrorKind::AccessDenied && error.fix.is_none() => error.with_fix(credentials),
        error if error.cause == Some(Cause::MissingPrivilege) => {
            error.with_fix("GRANT CONNECT on the database to the role")
        }
        error => error,
    }
}

/// Whether the server could not convert text between its encoding and the client's.
pub(crate) fn is_encoding_error(error: &tokio_postgres::Error) -> bool {
    matches!(error.code(), Some(&SqlState::CHARACTER_NOT_IN_REPERTOIRE | &SqlState::UNTRANSLATABLE_CHARACTER))
}

/// The server's own message is left out, since it quotes bytes of the value.
pub(crate) fn build_encoding_error(encoding: &str) -> Error {
    ErrorKind::QueryFailed
        .with_message(format!(
            "a text value cannot be converted between the database's encoding, {encoding}, and UTF-8"
        ))
        .with_fix("correct the value, or leave its column out; `WHERE name ~ '[^[:ascii:]]'` finds the candidates")
        .with_cause(Cause::InvalidEncoding)
}

/// Serialization failures have the same SQLSTATE, and the message depends on `lc_messages`.
fn is_recovery_conflict(error: &DbError) -> bool {
    error.code().code().starts_with("40")
        && matches!(error.routine(), Some("ProcessInterrupts" | "ProcessRecoveryConflictInterrupt"))
}

fn is_transient(code: &str) -> bool {
    code == "55P03" || ["08", "40", "53", "57", "58"].iter().any(|class| code.starts_with(class))
}

/// Whether the primary message is known to hold no row value. Functions such as `to_tsquery` and `RAISE` report
/// values under any SQLSTATE, so the class alone does not decide.
fn has_safe_message(error: &DbError, sql: &str) -> bool {
    let code = error.code().code();
    let quotes_only_sql = || {
        let mut quoted = error.message().split('"').skip(1).step_by(2).peekable();
        let sql = sql.to_lowercase();
        error.where_().is_none() && quoted.peek().is_some() && quoted.all(|text| sql.contains(&text.to_lowercase()))
    };
    match code.get(..2).unwrap_or_default() {
        _ if matches!(
            error.routine(),
            Some("exec_stmt_raise" | "exec_stmt_assert" | "PLy_output" | "PLy_elog_impl")
        ) =>
        {
            false
        }
        "22" => code == "22012",
        // An error with a position in our statement comes from the parser, before any row is read.
        _ if sql.is_empty() || matches!(error.position(), Some(ErrorPosition::Original(_))) => true,
        "08" | "21" | "23" | "25" | "28" | "2D" | "40" | "53" | "57" | "58" => true,
        _ => ["42501", "55P03", "42804", "42809", "42P10"].contains(&code) || quotes_only_sql(),
    }
}
