//! What files hold, and whether they are sound.

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use hry_core::descriptor::TensorDescriptor;

use crate::dataset::OpenFiles;
use crate::error::Context;
use crate::formats::Content;
use crate::mapping::sections;
use crate::store::{ReadOptions, Source};
use crate::table::Table;
use crate::{Format, Progress, Result, Storage};

/// What one file holds.
#[derive(Debug)]
#[non_exhaustive]
pub struct Inspection {
    /// Its path or URL.
    pub file: String,
    /// Its format.
    pub format: Format,
    /// Its size in bytes.
    pub size: u64,
    /// Its schema and, if known, its number of rows, if it is a table.
    pub table: Option<(SchemaRef, Option<u64>)>,
    /// Each tensor's name and descriptor, and the composite that it is a member of.
    pub tensors: Vec<(String, TensorDescriptor, Option<String>)>,
    /// Each KV entry's key, type, and value as text.
    pub kv: Vec<[String; 3]>,
}

/// Describes each file that `path` names, from its footer and descriptors.
pub fn inspect(path: &str, storage: &Storage) -> Result<Vec<Inspection>> {
    let describe = |(_, open): &(String, Arc<crate::formats::OpenFile>)| {
        let file = open.object.location.to_string();
        let mut found = Inspection {
            file,
            format: open.format,
            size: open.object.size,
            table: None,
            tensors: Vec::new(),
            kv: Vec::new(),
        };
        match &open.content {
            Content::Batches(batches) => {
                let rows =
                    batches.knows_rows().then(|| batches.zones().last().map_or(0, |zone| zone.end));
                found.table = Some((Arc::clone(batches.schema()), rows));
            }
            Content::Tensors(file) => {
                let placed = Source::open(&file.object, &ReadOptions::default())
                    .and_then(|source| file.describe_all(&source))
                    .in_file(&found.file)?;
                let name = |tensor| file.name(tensor).to_owned();
                found.tensors = placed
                    .iter()
                    .enumerate()
                    .map(|(at, placed)| {
                        (name(at), placed.descriptor.clone(), file.head(at).map(name))
                    })
                    .collect();
                found.table =
                    Table::new(file, &[]).ok().map(|table| (table.schema, Some(table.rows)));
                found.kv = file
                    .kv
                    .iter()
                    .map(|(key, value)| {
                        [key.clone(), sections::kv_type(value), sections::kv_text(value)]
                    })
                    .collect();
            }
        }
        Ok(found)
    };
    OpenFiles::open(storage, path, &[Format::Hurray])?.files.iter().map(describe).collect()
}

/// A file that passed [`verify`].
#[derive(Debug)]
#[non_exhaustive]
pub struct Verified {
    /// Its path or URL.
    pub file: String,
    /// Whether it has data checksums, which were then checked.
    pub has_checksums: bool,
    /// What is unusual about it, or could not be checked.
    pub warnings: Vec<String>,
}

/// Checks structure, checksums, sparse invariants and declared statistics against the data, and
/// the files of any index.
pub fn verify(path: &str, storage: &Storage, progress: &Progress) -> Result<Vec<Verified>> {
    let check = |(_, open): &(String, Arc<crate::formats::OpenFile>)| {
        let (file, tensors) = (open.object.location.to_string(), open.tensors()?);
        let warnings = crate::table::verify(tensors, progress).in_file(&file)?;
        Ok(Verified { file, has_checksums: tensors.has_own_manifest(), warnings })
    };
    let files = OpenFiles::open(storage, path, &[Format::Hurray])?.files;
    let mut verified = files.iter().map(check).collect::<Result<Vec<_>>>()?;
    let sound = |file| Verified { file, has_checksums: true, warnings: Vec::new() };
    verified.extend(super::indexes::verify(path, storage, progress)?.into_iter().map(sound));
    Ok(verified)
}
