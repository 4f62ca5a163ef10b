//! The server's settings, the role and the slots.

use lakegate_core::{Error, ErrorKind, Result};
use serde::Deserialize;

use super::Finding;
use crate::{Session, quote_string, replication::wal::FLUSH_LSN};

/// The first major version that decodes on a standby.
const STANDBY_DECODING_VERSION: u32 = 16;
/// A slot that is polled retains far less.
const LARGE_RETAINED_BYTES: u64 = 1 << 30;
/// RDS takes this parameter in megabytes.
const SUGGESTED_WAL_LIMIT_MB: u64 = 50 << 10;

const QUERY: &str = "json_build_object(
  'version', current_setting('server_version_num')::int / 10000,
  'wal_level', current_setting('wal_level'),
  'is_standby', pg_is_in_recovery(),
  'has_feedback', current_setting('hot_standby_feedback')::bool,
  'has_primary_slot', current_setting('primary_slot_name') <> '',
  'has_wal_limit', current_setting('max_slot_wal_keep_size') <> '-1',
  'max_slots', current_setting('max_replication_slots')::int,
  'is_rds', to_regrole('rds_replication') IS NOT NULL,
  'is_aurora', to_regproc('aurora_version') IS NOT NULL,
  'role', quote_ident(current_user),
  'can_replicate', (SELECT rolsuper OR rolreplication OR pg_has_role(to_regrole('rds_replication'), 'MEMBER') IS TRUE
                    FROM pg_roles WHERE rolname = current_user),
  'slots', ARRAY(
    SELECT json_build_object('name', slot_name, 'is_in_database', database IS NOT DISTINCT FROM current_database(),
      'is_lost', wal_status IS NOT DISTINCT FROM 'lost', 'retained_bytes', greatest(($flush_lsn) - restart_lsn, 0)::bigint)
    FROM pg_replication_slots ORDER BY slot_name))";

/// What decides whether a server can keep a logical slot.
#[derive(Default, Deserialize)]
pub struct ServerSetup {
    pub version: u32,
    wal_level: String,
    is_standby: bool,
    has_feedback: bool,
    has_primary_slot: bool,
    has_wal_limit: bool,
    max_slots: usize,
    is_rds: bool,
    is_aurora: bool,
    /// The current role, quoted.
    pub role: String,
    can_replicate: bool,
    slots: Vec<SlotUsage>,
}

#[derive(Deserialize)]
struct SlotUsage {
    name: String,
    is_in_database: bool,
    is_lost: bool,
    retained_bytes: u64,
}

impl ServerSetup {
    /// Reads the setup of the session's server.
    pub async fn load(session: &Session) -> Result<Self> {
        session.query_value(&QUERY.replace("$flush_lsn", FLUSH_LSN)).await
    }

    /// The problems and the advice for a pipeline whose slots start with `slot_prefix`.
    pub fn list_findings(&self, slot_prefix: &str) -> Vec<Finding> {
        let problems =
            [self.check_wal_level(), self.check_standby(), self.check_role(), self.check_free_slot(slot_prefix)];
        let advice = [self.check_primary_slot(), self.check_wal_limit()];
        let mut findings: Vec<Finding> = problems.into_iter().flatten().map(Finding::Problem).collect();
        findings.extend(advice.into_iter().flatten().map(Finding::Advice));
        let own_kind = self.slots.iter().filter(|slot| slot.is_in_database && slot.name.starts_with("lakegate_"));
        findings.extend(own_kind.filter_map(|slot| slot.check_retention(slot.name.starts_with(slot_prefix))));
        findings
    }

    /// How to set the parameter `name`. RDS has no `ALTER SYSTEM`.
    fn format_setting_fix(&self, name: &str, value: &str, needs_restart: bool) -> String {
        if self.is_rds {
            let group = if self.is_aurora { "DB cluster parameter group" } else { "DB parameter group" };
            let reboot = if needs_restart { ", and reboot the instance" } else { "" };
            format!("set `{name}` to {value} in the {group}{reboot}")
        } else if needs_restart {
            format!("as a superuser, run this and then restart the server:\nALTER SYSTEM SET {name} = {value};")
        } else {
            format!("as a superuser, run:\nALTER SYSTEM SET {name} = {value};\nSELECT pg_reload_conf();")
        }
    }

    fn check_wal_level(&self) -> Option<Error> {
        let (name, value) = if self.is_rds { ("rds.logical_replication", "1") } else { ("wal_level", "logical") };
        let scope = if self.is_standby { " on this standby and on its primary" } else { "" };
        (self.wal_level != "logical").then(|| {
            Error::invalid(format!("`wal_level` is {}, and must be logical{scope}", self.wal_level))
                .with_fix(self.format_setting_fix(name, value, true))
        })
    }

    fn check_standby(&self) -> Option<Error> {
        if self.is_standby && self.version < STANDBY_DECODING_VERSION {
            let message = format!(
                "the server is a standby on Postgres {}, and a standby has logical slots only from {STANDBY_DECODING_VERSION}",
                self.version
            );
            return Some(Error::invalid(message).with_fix("connect to the primary"));
        }
        (self.is_standby && !self.has_feedback).then(|| {
            Error::invalid(
                "`hot_standby_feedback` is off, so a vacuum on the primary can invalidate this standby's slot",
            )
            .with_fix(self.format_setting_fix(
                "hot_standby_feedback",
                if self.is_rds { "1" } else { "on" },
                false,
            ))
        })
    }

    fn check_primary_slot(&self) -> Option<Error> {
        (self.is_standby && self.version >= STANDBY_DECODING_VERSION && !self.has_primary_slot && !self.is_rds).then(
            || {
                Error::invalid(
                    "`primary_slot_name` is unset, so this standby's slot can be invalidated while it is disconnected",
                )
                .with_fix("create a physical slot on the primary, and set `primary_slot_name` to it on the standby")
            },
        )
    }

    fn check_role(&self) -> Option<Error> {
        let role = &self.role;
        let sql = if self.is_rds {
            format!("GRANT rds_replication TO {role};")
        } else {
            format!("ALTER ROLE {role} REPLICATION;")
        };
        (!self.can_replicate).then(|| {
            ErrorKind::AccessDenied
                .with_message(format!("the role {role} may not use replication slots"))
                .with_fix(format!("as an administrator, run:\n{sql}"))
        })
    }

    fn check_free_slot(&self, slot_prefix: &str) -> Option<Error> {
        let has_own_slot = self.slots.iter().any(|slot| slot.is_in_database && slot.name.starts_with(slot_prefix));
        (!has_own_slot && self.slots.len() >= self.max_slots).then(|| {
            let fix = self.format_setting_fix("max_replication_slots", &(self.max_slots + 10).to_string(), true);
            Error::invalid(format!("no replication slot is free: `max_replication_slots` is {}", self.max_slots))
                .with_fix(format!("drop a slot that nothing uses; or {fix}"))
        })
    }

    fn check_wal_limit(&self) -> Option<Error> {
        (!self.has_wal_limit).then(|| {
            let fix = self.format_setting_fix("max_slot_wal_keep_size", &SUGGESTED_WAL_LIMIT_MB.to_string(), false);
            Error::invalid("`max_slot_wal_keep_size` is unset, so a slot that is no longer polled can fill the server's disk")
                .with_fix(format!("choose a limit in MB that the disk can spare; past it, the pipeline needs a `resync`. For example, {fix}"))
        })
    }
}

impl SlotUsage {
    fn check_retention(&self, is_own: bool) -> Option<Finding> {
        let name = &self.name;
        if is_own && self.is_lost {
            let message = format!("the server has invalidated the slot {name}");
            return Some(Finding::Problem(ErrorKind::SourceChanged.with_message(message)));
        }
        let fix = if is_own {
            "`lakegate status` shows whether capture has stopped; a long transaction also retains WAL".into()
        } else {
            format!(
                "it is not this pipeline's. If its own pipeline is gone, run:\nSELECT pg_drop_replication_slot({});",
                quote_string(name)
            )
        };
        let error = Error::invalid(format!("the slot {name} retains {} MB of WAL", self.retained_bytes >> 20));
        (self.retained_bytes >= LARGE_RETAINED_BYTES).then(|| Finding::Advice(error.with_fix(fix)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_setup() -> ServerSetup {
        let (wal_level, role) = ("logical".into(), "etl".into());
        ServerSetup {
            version: 18,
            wal_level,
            role,
            has_wal_limit: true,
            max_slots: 9,
            can_replicate: true,
            ..Default::default()
        }
    }

    fn list_fixes(setup: &ServerSetup) -> Vec<String> {
        let findings = setup.list_findings("lakegate_own_").into_iter();
        findings.filter_map(|(Finding::Problem(error) | Finding::Advice(error))| error.fix).collect()
    }

    #[test]
    fn aurora_gets_parameters_and_a_grant_instead_of_alter_statements() {
        let setup = ServerSetup {
            wal_level: "replica".into(),
            is_rds: true,
            is_aurora: true,
            can_replicate: false,
            ..build_setup()
        };
        assert_eq!(
            list_fixes(&setup),
            [
                "set `rds.logical_replication` to 1 in the DB cluster parameter group, and reboot the instance",
                "as an administrator, run:\nGRANT rds_replication TO etl;"
            ]
        );
    }

    #[test]
    fn only_a_large_slot_of_another_pipeline_in_this_database_gets_a_drop_statement() {
        let slots = [
            ("lakegate_own_1", true, 1 << 30),
            ("lakegate_large_1", true, 1 << 30),
            ("lakegate_small_1", true, 1 << 20),
            ("lakegate_elsewhere_1", false, 1 << 30),
            ("debezium", true, 1 << 30),
        ];
        let slots = slots.map(|(name, is_in_database, retained_bytes)| SlotUsage {
            name: name.into(),
            is_in_database,
            is_lost: false,
            retained_bytes,
        });
        let fixes = list_fixes(&ServerSetup { slots: slots.into(), ..build_setup() });
        assert_eq!(fixes.len(), 2);
        assert!(!fixes[0].contains("pg_drop") && fixes[1].ends_with("pg_drop_replication_slot('lakegate_large_1');"));
    }
}
