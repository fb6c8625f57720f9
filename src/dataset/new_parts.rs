//! The parts that a write has put in a directory, and not yet committed.

use serde::{Deserialize, Serialize};

use super::file_fragment::RowSource;
use super::snapshot::{Entry, Summary, decode_schema, encode_schema};
use crate::formats::OpenFile;
use crate::store::{Location, StagedFile};
use crate::{Error, Format, Result};

/// A part that has been published, as one process tells another of it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct NewPart {
    path: String,
    size: u64,
    /// Its rows and its encoded schema, if it is a table on its own.
    table: Option<(u64, String)>,
}

impl NewPart {
    pub(super) fn into_entry(self) -> Result<Entry> {
        let summary = match self.table {
            Some((rows, schema)) => Some(Summary { rows, schema: decode_schema(&schema)? }),
            None => None,
        };
        Ok(Entry { path: self.path, size: Some(self.size), summary })
    }
}

/// Dropping it removes the parts, unless they are kept.
#[derive(Debug)]
pub(crate) struct NewParts {
    pub root: Location,
    /// How their names start.
    prefix: String,
    /// Every path that was given out, since a failed upload may have landed.
    paths: Vec<String>,
    published: Vec<NewPart>,
    pub(super) is_kept: bool,
    /// Whether a part may yet arrive, from a request that seemed to fail or from another process.
    has_stragglers: bool,
}

impl NewParts {
    pub fn new(root: Location, prefix: String) -> Self {
        Self {
            root,
            prefix,
            paths: Vec::new(),
            published: Vec::new(),
            is_kept: false,
            has_stragglers: false,
        }
    }

    /// Where the next part goes. `directory` is empty or ends with a slash.
    pub fn next(&mut self, directory: &str, format: Format) -> Result<Location> {
        let path =
            format!("{directory}{}{:06}.{}", self.prefix, self.paths.len(), format.extension());
        let location = self.root.join(&path)?;
        self.paths.push(path);
        Ok(location)
    }

    /// Publishes the file that was staged for the last location. An Arrow file's footer does not
    /// count its `rows`, so they are given if they are known.
    pub fn publish(&mut self, file: StagedFile, rows: Option<u64>) -> Result<()> {
        let path = self.paths.last().cloned().unwrap_or_default();
        let (written, _) = OpenFile::open(&file.to_object(path.clone())?)?;
        let source = RowSource::of(&written, &[]).ok().filter(|source| !source.has_shards());
        let table = source
            .and_then(|source| Some((source.rows().or(rows)?, encode_schema(source.schema()))));
        let part = NewPart { path, size: file.size()?, table };
        if let Err(error) = file.publish() {
            self.has_stragglers |= matches!(error, Error::Store(_) | Error::UnknownOutcome(_));
            // No snapshot will name the part, whether it is there or not.
            return Err(if let Error::UnknownOutcome(cause) = error { *cause } else { error });
        }
        self.published.push(part);
        Ok(())
    }

    /// The prefix under which other processes can add parts, each with [`Self::join`].
    #[cfg(feature = "cluster")]
    pub fn share(&mut self) -> String {
        self.has_stragglers = true;
        self.prefix.clone()
    }

    /// Parts for the write of another process. `label` must differ from that of any other task.
    #[cfg(feature = "cluster")]
    pub fn join(root: Location, shared: &str, label: &str) -> Result<Self> {
        let prefix = format!("{shared}{label}-");
        let dataset = super::names::PartName::of(&prefix).and_then(|name| name.dataset);
        let id = root.join(&super::head::id_path(dataset.unwrap_or_default()))?;
        crate::error::ensure!(
            id.stat()?.is_some(),
            "this node finds no write under way in {root}; every node must reach the same storage"
        );
        Ok(Self::new(root, prefix))
    }

    /// Adds parts that another process has published under the same prefix.
    #[cfg(feature = "cluster")]
    pub fn adopt(&mut self, parts: Vec<NewPart>) {
        self.paths.extend(parts.iter().map(|part| part.path.clone()));
        self.published.extend(parts);
    }

    /// Removes every other file with the prefix: what repeated tasks have left.
    #[cfg(feature = "cluster")]
    pub fn remove_unadopted(&self) -> Result<()> {
        let listed = self.root.list(|_| true)?.into_iter().map(|(path, _)| path);
        let own: std::collections::HashSet<_> = self.paths.iter().collect();
        let is_left = |path: &String| {
            super::names::file_name(path).starts_with(&self.prefix) && !own.contains(path)
        };
        crate::store::remove_abandoned(&self.root, usize::MAX);
        self.root.delete_below(&listed.filter(is_left).collect::<Vec<_>>())
    }

    /// The parts that were published since the last call.
    pub fn take(&mut self) -> Vec<NewPart> {
        std::mem::take(&mut self.published)
    }

    /// Leaves the parts to a snapshot, or to the process that makes one.
    #[cfg(feature = "cluster")]
    pub fn keep(&mut self) {
        self.is_kept = true;
    }

    /// Says whether they are all gone for good.
    pub(super) fn remove(&mut self) -> bool {
        let is_gone = self.root.delete_below(&self.paths).is_ok();
        self.paths.clear();
        is_gone && !self.has_stragglers
    }
}

impl Drop for NewParts {
    fn drop(&mut self) {
        if !self.is_kept {
            self.remove();
        }
    }
}
