//! Locations and files as another process can find them. They carry no options or credentials.

use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::location::Place;
use super::object::Version;
use super::{Location, Object, Storage};
use crate::error::{Context, invalid};
use crate::{Error, Result};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct PortableLocation {
    name: String,
    /// Another process has another working directory.
    absolute: Option<PathBuf>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct PortableObject {
    location: PortableLocation,
    version: Version,
}

impl PortableLocation {
    pub fn of(location: &Location) -> Result<Self> {
        let absolute = match &location.place {
            Place::Local(path) => Some(std::path::absolute(path)?),
            Place::Remote(_) => None,
            _ => return Err(invalid!("other processes cannot reach it")).in_file(location),
        };
        Ok(Self { name: location.name.clone(), absolute })
    }

    pub fn locate(&self, storage: &Storage) -> Result<Location> {
        match &self.absolute {
            Some(path) => {
                Ok(Location { name: self.name.clone(), place: Place::Local(path.clone()) })
            }
            None => storage.locate(&self.name),
        }
    }
}

impl PortableObject {
    pub fn of(object: &Object) -> Result<Self> {
        Ok(Self {
            location: PortableLocation::of(&object.location)?,
            version: object.version.clone(),
        })
    }

    /// The same version of the file. An object store checks that with each read.
    pub fn find(&self, storage: &Storage) -> Result<Arc<Object>> {
        let location = self.location.locate(storage)?;
        let Version::Local { size, times, .. } = self.version else {
            return Ok(Object::new(location, self.version.clone()));
        };
        // Machines that share a file system give a file different numbers.
        let found = location.stat()?.ok_or(Error::Removed).and_then(|found| match found.version {
            Version::Local { times: now, .. } if found.size == size && now[..2] == times[..2] => {
                Ok(found)
            }
            _ => Err(Error::Changed),
        });
        found.in_file(&location)
    }
}
