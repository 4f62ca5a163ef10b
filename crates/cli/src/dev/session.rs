//! A session's directory in the cache. Its process holds a lock there, so an unlocked directory is left from a crash.

use std::{
    fs::{self, DirBuilder, File, TryLockError},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use lakegate_core::{Error, ErrorKind, Result, to_json};
use serde::{Deserialize, Serialize};

use super::{
    setup::Setup,
    slots::{self, SlotRecord},
};
use crate::installation::get_cache_directory;

const RECORD_FILE: &str = "session.json";
const LOCK_FILE: &str = "lock";

/// What other processes must know of a session. It is written before the emulator starts, and holds no secret.
#[derive(Serialize, Deserialize)]
pub struct SessionRecord {
    /// The canonical path of the pipeline file.
    pub file: PathBuf,
    pub endpoint: String,
    pub setup: Setup,
    pub slots: Vec<SlotRecord>,
}

/// A session whose lock this process holds.
pub struct Session {
    pub directory: PathBuf,
    pub record: SessionRecord,
    _lock: File,
}

/// The directory of all sessions. While it is locked, no other process creates a session or tests the lock of one.
struct Registry {
    directory: PathBuf,
    _lock: File,
}

impl Registry {
    fn lock() -> Result<Self> {
        let directory = std::path::absolute(get_cache_directory().join("dev/sessions"))?;
        DirBuilder::new().recursive(true).mode(0o700).create(&directory).map_err(|error| {
            Error::invalid(format!("cannot create {}: {error}", directory.display()))
                .with_fix("set LAKEGATE_CACHE to a writable directory")
        })?;
        let lock = File::create(directory.with_extension("lock"))?;
        lock.lock()?;
        Ok(Self { directory, _lock: lock })
    }

    /// The records of running sessions, and the stale sessions.
    fn scan_sessions(&self) -> Result<(Vec<SessionRecord>, Vec<Session>)> {
        let (mut running, mut stale) = (Vec::new(), Vec::new());
        for entry in fs::read_dir(&self.directory)? {
            let directory = entry?.path();
            // A session that is being removed lacks these files.
            let (Ok(text), Ok(lock)) = (fs::read(directory.join(RECORD_FILE)), File::open(directory.join(LOCK_FILE)))
            else {
                continue;
            };
            let Ok(record) = serde_json::from_slice(&text) else { continue };
            match lock.try_lock() {
                Ok(()) => stale.push(Session { directory, record, _lock: lock }),
                Err(TryLockError::WouldBlock) => running.push(record),
                Err(TryLockError::Error(error)) => return Err(error.into()),
            }
        }
        Ok((running, stale))
    }
}

impl Session {
    /// Stores `record`. Fails if its pipeline file has a running session.
    pub fn create(record: SessionRecord) -> Result<Self> {
        let registry = Registry::lock()?;
        if registry.scan_sessions()?.0.iter().any(|other| other.file == record.file) {
            return Err(Error::invalid(format!("`lakegate dev` is already running for {}", record.file.display()))
                .with_fix("stop it, or use it with `--env @dev`"));
        }
        let directory = registry.directory.join(&record.setup.name);
        fs::create_dir(&directory)?;
        let lock = File::create(directory.join(LOCK_FILE))?;
        lock.lock()?;
        fs::write(directory.join(RECORD_FILE), to_json(&record))?;
        // It must survive a power failure, as the slots do.
        File::open(directory.join(RECORD_FILE))?.sync_all()?;
        Ok(Self { directory, record, _lock: lock })
    }

    /// Deletes the session's data and drops its slots. If that fails, the record stays for the next start.
    pub async fn remove(self) -> Result<()> {
        for entry in fs::read_dir(&self.directory)? {
            let path = entry?.path();
            if path.is_dir() {
                // The last statement reports a failure, which must not keep a slot from being dropped.
                let _ = fs::remove_dir_all(path);
            }
        }
        slots::drop_slots(&self.record).await.map_err(|error| {
            let fix = error.fix.clone().unwrap_or_default();
            error.with_fix(format!("{fix}, and delete {}", self.directory.display()))
        })?;
        Ok(fs::remove_dir_all(&self.directory)?)
    }
}

/// Locks and returns the sessions whose process has ended.
pub fn list_stale_sessions() -> Result<Vec<Session>> {
    Ok(Registry::lock()?.scan_sessions()?.1)
}

/// The record of the running session of the pipeline file `file`.
pub fn find_running_session(file: &Path) -> Result<SessionRecord> {
    let path = file.canonicalize().unwrap_or_else(|_| file.into());
    let registry = Registry::lock()?;
    let running = registry.scan_sessions()?.0;
    running.into_iter().find(|record| record.file == path).ok_or_else(|| {
        ErrorKind::NotFound
            .with_message(format!("`lakegate dev` is not running for {}", path.display()))
            .with_fix("start it in another terminal, or name its pipeline file with -f")
    })
}
