//! A local file whose lock shows that a process is alive.

use std::fs::{File, TryLockError};

use super::Location;
use super::location::Place;
use crate::Result;
use crate::error::Context;

/// Held until it is dropped, or its process ends.
#[derive(Debug)]
pub(crate) struct Lock {
    location: Location,
    _file: File,
}

impl Lock {
    /// An object store has no locks.
    pub fn acquire(location: Location) -> Result<Option<Self>> {
        let Place::Local(path) = &location.place else { return Ok(None) };
        let file = File::create(path).in_file(&location)?;
        // Without a lock, this process only looks dead, as it does on an object store.
        file.lock().ok();
        Ok(Some(Self { location, _file: file }))
    }

    pub fn is_held(location: &Location) -> bool {
        let Place::Local(path) = &location.place else { return false };
        File::open(path)
            .is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        self.location.delete().ok();
    }
}
