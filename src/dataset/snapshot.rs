//! A snapshot: the files of a dataset after one commit. `docs/format.md` describes its JSON.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use base64::prelude::{BASE64_STANDARD, Engine};
use indexmap::IndexSet;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::Result;
use crate::error::{ensure, invalid};
use crate::store::Object;

const VERSION: u32 = 1;
/// How many of the latest writes, and of the latest revoked ones, a snapshot names.
const REMEMBERED_WRITES: usize = 128;

/// How new rows are stored.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Settings {
    /// The extension of the parts.
    pub format: String,
    pub partition_by: Vec<String>,
    /// Each is `cast` or `quantize`, and `COLUMN=VALUE`.
    pub encodings: Vec<(String, String)>,
}

/// What planning needs of a part, so that its footer can wait.
#[derive(Clone, Debug)]
pub(crate) struct Summary {
    pub rows: u64,
    pub schema: SchemaRef,
}

#[derive(Clone, Debug)]
pub(super) struct Entry {
    pub path: String,
    /// Only the dataset's own parts have one. Another file is named just to keep its place.
    pub size: Option<u64>,
    pub summary: Option<Summary>,
}

/// The last ids of a sequence, and the length of all of it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct History {
    pub count: u64,
    latest: Vec<String>,
}

impl History {
    pub fn push(&mut self, id: &str) {
        self.count += 1;
        self.latest.push(id.to_owned());
        self.latest.drain(..self.latest.len().saturating_sub(REMEMBERED_WRITES));
    }

    /// The ids after the first `count`, unless some of them are forgotten.
    pub fn since(&self, count: u64) -> Option<&[String]> {
        let newer = usize::try_from(self.count.checked_sub(count)?).ok()?;
        Some(&self.latest[self.latest.len().checked_sub(newer)?..])
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct Snapshot {
    /// The id that new parts carry.
    pub dataset: String,
    pub settings: Settings,
    pub files: Vec<Entry>,
    /// The [`tombstone`]s of the files without the dataset's id that commits have replaced.
    pub removed: BTreeSet<String>,
    /// Their [`loose_tombstone`]s, by the write. They hold until it has removed the files.
    pub removing: BTreeMap<String, BTreeSet<String>>,
    /// The write that made each snapshot. Its count is this snapshot's number.
    pub writes: History,
    /// The writes whose parts were cleared away, and which therefore must not commit.
    pub revoked: History,
}

/// Tombstones are hashes, since a path may hold the values of deleted rows.
fn hash(path: &str, stamp: &str) -> String {
    hex::encode(&Sha256::digest(format!("{path}\n{stamp}"))[..12])
}

/// Stands for one version of a file, and so not for the same bytes when they are put back.
pub(super) fn tombstone(path: &str, object: &Object) -> String {
    hash(path, &object.stamp())
}

/// Stands for a file in any copy of its directory.
pub(super) fn loose_tombstone(path: &str, object: &Object) -> String {
    hash(path, &object.size.to_string())
}

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    dataset: String,
    settings: Settings,
    schemas: Vec<String>,
    files: Vec<StoredEntry>,
    removed: BTreeSet<String>,
    removing: BTreeMap<String, BTreeSet<String>>,
    writes: History,
    revoked: History,
}

#[derive(Serialize, Deserialize)]
struct StoredEntry {
    path: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    size: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    rows: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    schema: Option<usize>,
}

pub(super) fn encode_schema(schema: &SchemaRef) -> String {
    parquet::arrow::encode_arrow_schema(schema)
}

pub(super) fn decode_schema(text: &str) -> Result<SchemaRef> {
    let bytes = BASE64_STANDARD.decode(text).map_err(|error| invalid!("{error}"))?;
    Ok(Arc::new(arrow::ipc::convert::try_schema_from_ipc_buffer(&bytes)?))
}

/// Commits delete the files that a snapshot names, so none may lie outside its directory.
fn is_below(path: &str) -> bool {
    path.split('/').all(|name| !matches!(name, "" | "." | ".."))
}

impl Snapshot {
    pub fn number(&self) -> u64 {
        self.writes.count
    }

    pub fn encode(&self) -> Result<Vec<u8>> {
        let mut schemas = IndexSet::new();
        let mut files = Vec::new();
        for Entry { path, size, summary } in &self.files {
            files.push(StoredEntry {
                path: path.clone(),
                size: *size,
                rows: summary.as_ref().map(|summary| summary.rows),
                schema: summary.as_ref().map(|summary| schemas.insert_full(&summary.schema).0),
            });
        }
        Ok(serde_json::to_vec(&Stored {
            version: VERSION,
            dataset: self.dataset.clone(),
            settings: self.settings.clone(),
            schemas: schemas.into_iter().map(encode_schema).collect(),
            files,
            removed: self.removed.clone(),
            removing: self.removing.clone(),
            writes: self.writes.clone(),
            revoked: self.revoked.clone(),
        })?)
    }

    pub fn decode(json: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let Versioned { version } = serde_json::from_slice(json)?;
        ensure!(
            version <= VERSION,
            "it is a snapshot of version {version}; this release reads up to {VERSION}, so upgrade hry"
        );
        let stored: Stored = serde_json::from_slice(json)?;
        let is_id = stored.dataset.len() == 16 && hex::decode(&stored.dataset).is_ok();
        ensure!(is_id, "its dataset id is damaged");
        let schemas: Vec<_> =
            stored.schemas.iter().map(|text| decode_schema(text)).collect::<Result<_>>()?;
        let mut files = Vec::new();
        for StoredEntry { path, size, rows, schema } in stored.files {
            ensure!(is_below(&path), "it names `{path}`, which is not below its directory");
            let schema = schema.and_then(|index| schemas.get(index).cloned());
            let summary = rows.zip(schema).map(|(rows, schema)| Summary { rows, schema });
            files.push(Entry { path, size, summary });
        }
        Ok(Self {
            dataset: stored.dataset,
            settings: stored.settings,
            files,
            removed: stored.removed,
            removing: stored.removing,
            writes: stored.writes,
            revoked: stored.revoked,
        })
    }
}
