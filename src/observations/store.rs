//! A directory with one file for each tensor.

use std::collections::HashSet;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

use super::{NdTensorInput, StoredTensor};
use crate::error::{Context, ensure, invalid};
use crate::runtime::Budget;
use crate::store::{Location, SpoolSpace, StagedFile};
use crate::table::{BATCH_BYTES, TableWriter};
use crate::{Encodings, Error, Progress, Result, Storage};

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');
/// The longest file name that file systems take.
const MAX_NAME_BYTES: usize = 255;

/// Tensors in a local or remote directory, which is created by the first [`Store::put`].
#[derive(Clone, Debug)]
pub struct Store {
    root: Location,
    storage: Storage,
}

impl Store {
    /// The store at a path or URL.
    pub fn open(path: &str, storage: &Storage) -> Result<Self> {
        Ok(Self { root: storage.locate(path)?, storage: storage.clone() })
    }

    fn locate(&self, tensor_id: &str) -> Result<Location> {
        let mut name = format!("{}.hry", utf8_percent_encode(tensor_id, ESCAPED));
        // Listings would skip such a name.
        if name.starts_with(['.', '_']) {
            name = format!("%{:02X}{}", name.as_bytes()[0], &name[1..]);
        }
        ensure!(
            name.len() <= MAX_NAME_BYTES,
            "tensor_id: its file name would be longer than {MAX_NAME_BYTES} bytes"
        );
        self.root.join(&name)
    }

    /// The file of a tensor, by which SQL reads it. The id is percent-encoded in its name.
    pub fn path(&self, tensor_id: &str) -> Result<String> {
        Ok(self.locate(tensor_id)?.to_string())
    }

    /// The ids of the tensors, sorted.
    pub fn tensor_ids(&self) -> Result<Vec<String>> {
        let id = |(name, _): &(String, _)| {
            Some(percent_decode_str(name.strip_suffix(".hry")?).decode_utf8().ok()?.into_owned())
        };
        let mut ids: Vec<_> = self
            .root
            .list(|path| !path.starts_with(['.', '_']) && !path.contains('/'))?
            .iter()
            .filter_map(id)
            .collect();
        ids.sort_unstable();
        Ok(ids)
    }

    /// Adds a tensor, whole or not at all. One with its id must not be there.
    pub fn put(&self, tensor: &NdTensorInput) -> Result<()> {
        self.put_all(std::slice::from_ref(tensor))
    }

    /// Adds tensors in turn, after checking all of them.
    pub fn put_all(&self, tensors: &[NdTensorInput]) -> Result<()> {
        let (mut ids, taken) =
            (HashSet::new(), |id: &str| invalid!("tensor_id: the store already has `{id}`"));
        for tensor @ NdTensorInput { tensor_id, .. } in tensors {
            tensor.validate()?;
            tensor.batch_of(0..0)?;
            ensure!(ids.insert(tensor_id), "tensor_id: `{tensor_id}` occurs twice");
            self.locate(tensor_id)?.stat()?.map_or(Ok(()), |_| Err(taken(tensor_id)))?;
        }
        tensors.iter().try_for_each(|tensor| {
            let location = self.locate(&tensor.tensor_id)?;
            match write(tensor, location.clone()) {
                Err(Error::AlreadyExists) => Err(taken(&tensor.tensor_id)),
                other => other.in_file(location),
            }
        })
    }

    /// Opens a tensor, reading only its footer.
    pub fn tensor(&self, tensor_id: &str) -> Result<StoredTensor> {
        let location = self.locate(tensor_id)?;
        let object = self.storage.file(&location)?.ok_or(Error::NotFound);
        object.and_then(|object| StoredTensor::open(&object, &self.storage)).in_file(location)
    }
}

fn write(tensor: &NdTensorInput, location: Location) -> Result<()> {
    let space = SpoolSpace::new(location.scratch_directory(), &Budget::default());
    let file = StagedFile::replacing(location, false, &[], space.directory(), Progress::default())?;
    let mut writer =
        TableWriter::new(&file, tensor.batch_of(0..0)?.schema(), &Encodings::default(), &space)?;
    let (rows, width) = (tensor.shape[0], tensor.row_bytes());
    let step = (BATCH_BYTES / (width + 64)).max(1);
    for start in (0..rows).step_by(step) {
        writer.write(&tensor.batch_of(start..rows.min(start + step))?)?;
    }
    for (row, _) in
        tensor.row_presence.iter().flatten().enumerate().filter(|(_, present)| !**present)
    {
        writer.keep_under_null(2, &tensor.data[row * width..][..width])?;
    }
    writer.finish(&file)?;
    file.publish().map(drop)
}
