//! Paths and URLs, and the few things that are done to what they name.

use std::collections::BTreeSet;
use std::fmt;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::sync::Arc;

use object_store::ObjectStoreExt;
use object_store::path::Path;
use url::Url;

use super::remote::{Remote, block_on};
use super::{Object, Storage};
use crate::error::{Context, ensure, invalid};
use crate::{Error, Result};

/// Standard input as a source, and standard output as a destination.
const PIPE: &str = "-";

#[derive(Clone, Debug)]
pub(super) enum Place {
    Local(PathBuf),
    Remote(Remote),
    /// An unlinked file that stands in for something that cannot be read at random.
    Temporary(Arc<File>),
    Pipe,
}

/// A file or directory, which need not exist. It displays as the user wrote it.
#[derive(Clone, Debug)]
pub(crate) struct Location {
    pub(super) name: String,
    pub(super) place: Place,
}

/// A location's name is shown in errors, plans and results, so it may hold no password or token.
pub(crate) fn refuse_secrets(text: &str) -> Result<()> {
    let Some((scheme, rest)) = text.split_once("://") else { return Ok(()) };
    let authority = rest.split('/').next().unwrap_or_default();
    // A secret key may itself hold a slash, and Azure spells a container as a user.
    let has_password = rest.contains('@')
        && authority
            .split_once(':')
            .is_some_and(|(_, after)| !authority.starts_with('[') && after.parse::<u16>().is_err());
    let is_web = scheme.starts_with("http");
    ensure!(
        !has_password && !(is_web && (authority.contains('@') || rest.contains('?'))),
        "a {scheme}:// URL cannot hold credentials or a query; give credentials in the environment or as options"
    );
    Ok(())
}

/// `a`, `a/b` and `a/b/c` for the last of them.
fn prefixes(path: &str) -> impl Iterator<Item = &str> {
    path.match_indices('/').map(|(slash, _)| &path[..slash]).chain([path])
}

fn is_gone(error: &walkdir::Error) -> bool {
    error.io_error().is_some_and(|cause| cause.kind() == ErrorKind::NotFound)
}

impl Storage {
    pub(crate) fn locate(&self, text: &str) -> Result<Location> {
        refuse_secrets(text)?;
        let place = || {
            ensure!(!text.is_empty(), "the path is empty");
            let Some((scheme, rest)) = text.split_once("://") else {
                return Ok(if text == PIPE { Place::Pipe } else { Place::Local(text.into()) });
            };
            let url =
                |text: &str| Url::parse(text).map_err(|error| invalid!("invalid URL: {error}"));
            if scheme == "file" {
                return url(text)?
                    .to_file_path()
                    .map(Place::Local)
                    .map_err(|()| invalid!("invalid file URL"));
            }
            let (host, key) = rest.split_once('/').unwrap_or((rest, ""));
            ensure!(!host.is_empty(), "the URL names no bucket");
            // Keys of object stores are taken literally, as their own tools take them.
            let path = if scheme.starts_with("http") {
                Path::from_url_path(key)
            } else {
                Path::parse(key)
            };
            let path = path.map_err(object_store::Error::from)?;
            Ok(Place::Remote(Remote {
                store: self.client(&url(&format!("{scheme}://{host}"))?)?,
                path,
            }))
        };
        let place: Result<Place> = place();
        Ok(Location { name: text.to_owned(), place: place.in_file(text)? })
    }

    /// A remote name that looks like a file's is read at once, unless its footer may be cached.
    fn find(&self, location: &Location) -> Result<Option<Arc<Object>>> {
        let Place::Remote(remote) = &location.place else { return location.stat() };
        if location.extension().is_none()
            || remote.path.as_ref().is_empty()
            || self.has_cached(location)
        {
            return location.stat();
        }
        match remote.clone().probe() {
            Ok(Some((meta, ends))) => {
                let object = Object::remote(location.clone(), meta);
                *object.probed.lock() = Some(ends);
                Ok(Some(object))
            }
            Ok(None) => location.stat(),
            Err(Error::NotFound) => Ok(None),
            Err(error) => Err(error).in_file(location),
        }
    }

    /// The file at `location`. A pipe is read to its end, once.
    pub(crate) fn file(&self, location: &Location) -> Result<Option<Arc<Object>>> {
        let is_pipe =
            |path: &PathBuf| fs::metadata(path).is_ok_and(|kind| !kind.is_file() && !kind.is_dir());
        let mut pipes = self.pipes.lock();
        let mut input: Box<dyn io::Read> = match &location.place {
            _ if pipes.contains_key(&location.name) => {
                return Ok(pipes.get(&location.name).cloned());
            }
            Place::Pipe => Box::new(io::stdin()),
            Place::Local(path) if is_pipe(path) => Box::new(File::open(path).in_file(location)?),
            _ => {
                drop(pipes);
                return self.find(location);
            }
        };
        let mut copy = tempfile::tempfile()?;
        io::copy(&mut input, &mut copy).in_file(location)?;
        let object = Object::temporary(location.name.clone(), copy)?;
        pipes.insert(location.name.clone(), Arc::clone(&object));
        Ok(Some(object))
    }
}

impl Location {
    pub fn is_remote(&self) -> bool {
        matches!(self.place, Place::Remote(_))
    }

    pub fn is_pipe(&self) -> bool {
        matches!(self.place, Place::Pipe)
    }

    pub fn is_directory(&self) -> bool {
        matches!(&self.place, Place::Local(path) if path.is_dir())
    }

    pub fn working_directory() -> Self {
        Self { name: String::new(), place: Place::Local(".".into()) }
    }

    pub fn as_str(&self) -> &str {
        &self.name
    }

    /// What all spellings of a remote location share: its bucket and key.
    pub(super) fn identity(&self) -> (&str, &str) {
        match &self.place {
            Place::Remote(remote) => {
                (self.name.split('/').nth(2).unwrap_or_default(), remote.path.as_ref())
            }
            _ => ("", &self.name),
        }
    }

    pub fn file_name(&self) -> &str {
        self.name.rsplit('/').next().unwrap_or_default()
    }

    /// The extension in lower case.
    pub fn extension(&self) -> Option<String> {
        Some(std::path::Path::new(self.file_name()).extension()?.to_str()?.to_ascii_lowercase())
    }

    /// A local directory where files that are bound for this location can be kept.
    pub fn scratch_directory(&self) -> PathBuf {
        let Place::Local(path) = &self.place else { return std::env::temp_dir() };
        path.ancestors().find(|directory| directory.is_dir()).unwrap_or(".".as_ref()).to_owned()
    }

    /// The location `relative` below this one; its parts are separated by `/`.
    pub fn join(&self, relative: &str) -> Result<Self> {
        let place = match &self.place {
            Place::Local(path) => Place::Local(path.join(relative)),
            Place::Remote(Remote { store, path }) => {
                let path =
                    Path::parse(format!("{path}/{relative}")).map_err(object_store::Error::from)?;
                Place::Remote(Remote { store: Arc::clone(store), path })
            }
            _ => return Err(invalid!("{self} is not a directory")),
        };
        let separator = if self.name.is_empty() || self.name.ends_with('/') { "" } else { "/" };
        Ok(Self { name: format!("{self}{separator}{relative}"), place })
    }

    /// The directory that holds this location.
    pub fn parent(&self) -> Self {
        let trimmed = self.name.trim_end_matches('/');
        let name = trimmed[..trimmed.rfind('/').map_or(0, |slash| slash + 1)].to_owned();
        let place = match &self.place {
            Place::Local(path) => Place::Local(
                path.parent().filter(|parent| *parent != "").unwrap_or(".".as_ref()).to_owned(),
            ),
            Place::Remote(Remote { store, path }) => Place::Remote(Remote {
                store: Arc::clone(store),
                path: path.parent().unwrap_or_default(),
            }),
            other => other.clone(),
        };
        Self { name, place }
    }

    /// The file that is here, if it is one.
    pub fn stat(&self) -> Result<Option<Arc<Object>>> {
        let found = match self.place.clone() {
            Place::Local(path) => fs::metadata(path)
                .map(|metadata| metadata.is_file().then(|| Object::local(self.clone(), &metadata)))
                .map_err(Error::from),
            Place::Remote(Remote { store, path })
                if !self.name.ends_with('/') && !path.as_ref().is_empty() =>
            {
                block_on(async move { Ok(store.head(&path).await?) })
                    .map(|meta| Some(Object::remote(self.clone(), meta)))
            }
            _ => Ok(None),
        };
        match found {
            Err(Error::NotFound) => Ok(None),
            other => other.in_file(self),
        }
    }

    /// The files at any depth below, with their relative paths, in no order. `enter` says which
    /// relative paths, of files and directories alike, are of interest.
    pub fn list(&self, enter: impl Fn(&str) -> bool) -> Result<Vec<(String, Arc<Object>)>> {
        match &self.place {
            Place::Local(root) if root.is_dir() => self.walk(root, enter),
            Place::Remote(remote) => {
                let prefix = remote.path.as_ref().len();
                let mut found = Vec::new();
                for meta in remote.clone().list().in_file(self)? {
                    let path = meta.location.as_ref()[prefix..].trim_start_matches('/').to_owned();
                    if !path.is_empty() && prefixes(&path).all(&enter) {
                        let object = Object::remote(self.join(&path)?, meta);
                        found.push((path, object));
                    }
                }
                Ok(found)
            }
            _ => Ok(Vec::new()),
        }
    }

    fn walk(
        &self,
        root: &std::path::Path,
        enter: impl Fn(&str) -> bool,
    ) -> Result<Vec<(String, Arc<Object>)>> {
        let relative = |entry: &walkdir::DirEntry| {
            entry.path().strip_prefix(root).unwrap_or(entry.path()).to_string_lossy().into_owned()
        };
        let mut found = Vec::new();
        let walk = walkdir::WalkDir::new(root).follow_links(true).min_depth(1);
        for entry in walk.into_iter().filter_entry(|entry| enter(&relative(entry))) {
            let (metadata, entry) = match entry.and_then(|entry| Ok((entry.metadata()?, entry))) {
                // What was deleted meanwhile is not there; a broken link is missing data.
                Err(error)
                    if error.path().is_some_and(|path| !path.is_symlink() && is_gone(&error)) =>
                {
                    continue;
                }
                other => other.map_err(|error| invalid!("{error}")).in_file(self)?,
            };
            if metadata.is_file() {
                let path = relative(&entry);
                let place = Place::Local(entry.into_path());
                let object = Object::local(Self { place, ..self.join(&path)? }, &metadata);
                found.push((path, object));
            }
        }
        Ok(found)
    }

    /// The directory above this one, and this one's name in it.
    pub fn step_up(&self) -> Option<(Self, String)> {
        match &self.place {
            Place::Local(path) => {
                let path = path.canonicalize().ok()?;
                let parent = path.parent()?;
                let name = parent.to_string_lossy().into_owned();
                let above = Self { name, place: Place::Local(parent.to_owned()) };
                Some((above, path.file_name()?.to_string_lossy().into_owned()))
            }
            Place::Remote(remote) => Some((self.parent(), remote.path.filename()?.to_owned())),
            _ => None,
        }
    }

    /// Whether `file` lies below this directory, however the two are spelled.
    pub fn contains(&self, file: &Self) -> bool {
        match (&self.place, &file.parent().place) {
            (Place::Local(own), Place::Local(other)) => {
                let paths = own.canonicalize().ok().zip(other.canonicalize().ok());
                paths.is_some_and(|(own, other)| other.starts_with(own))
            }
            (Place::Remote(own), Place::Remote(other)) => {
                self.identity().0 == file.identity().0 && other.path.prefix_matches(&own.path)
            }
            _ => false,
        }
    }

    /// Whether the way from this directory to `relative` has a symbolic link in it.
    pub fn has_link_to(&self, relative: &str) -> bool {
        let Place::Local(root) = &self.place else { return false };
        prefixes(relative).any(|step| root.join(step).is_symlink())
    }

    /// Deletes files below this directory durably, and the directories that this empties.
    pub fn delete_below(&self, paths: &[String]) -> Result<()> {
        if let Place::Remote(remote) = &self.place
            && !paths.is_empty()
        {
            let key = |path: &String| Path::parse(format!("{}/{path}", remote.path));
            let keys: Result<Vec<_>, _> = paths.iter().map(key).collect();
            return remote
                .clone()
                .delete_all(keys.map_err(object_store::Error::from)?)
                .in_file(self);
        }
        let mut touched = BTreeSet::new();
        for path in paths {
            self.join(path)?.delete()?;
            let mut directories: Vec<_> = prefixes(path).collect();
            directories.pop();
            while directories
                .last()
                .is_some_and(|last| self.join(last).is_ok_and(|it| it.remove_if_empty()))
            {
                directories.pop();
            }
            touched.insert(directories.pop().unwrap_or_default());
        }
        touched.into_iter().try_for_each(|directory| self.join(directory)?.sync_directory())
    }

    /// Deletes the file, if it is there.
    pub fn delete(&self) -> Result<()> {
        let outcome = match self.place.clone() {
            Place::Local(path) => fs::remove_file(path).map_err(Error::from),
            Place::Remote(remote) => remote.delete(),
            _ => Ok(()),
        };
        match outcome {
            Err(Error::NotFound) => Ok(()),
            other => other.in_file(self),
        }
    }

    /// Removes a local directory if it is empty, and says whether it did.
    pub fn remove_if_empty(&self) -> bool {
        matches!(&self.place, Place::Local(path) if fs::remove_dir(path).is_ok())
    }

    /// Makes a local directory's entries durable.
    pub(super) fn sync_directory(&self) -> Result<()> {
        let Place::Local(path) = &self.place else { return Ok(()) };
        match File::open(path).and_then(|directory| directory.sync_all()) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            other => other.in_file(self),
        }
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}
