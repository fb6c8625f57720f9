//! Reading a stored tensor, whole or by observation id.

use std::hash::BuildHasher;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use arrow::array::{Array, AsArray, LargeStringArray};
use arrow::buffer::BooleanBuffer;
use arrow::compute::concat;
use arrow::datatypes::DataType;
use foldhash::fast::RandomState;
use hashbrown::hash_table::{Entry, HashTable};

use super::NdTensorInput;
use super::batch::COLUMNS;
use crate::dataset::OpenFiles;
use crate::error::{Context, ensure, invalid};
use crate::mapping::values::cast;
use crate::store::{Object, ReadOptions};
use crate::table::{Selection, Table, TableReader};
use crate::{Result, Storage};

const DATA: usize = 2;

/// One version of a tensor in a store. Its ids are read, once, by the first call that needs them.
pub struct StoredTensor {
    table: Arc<Table>,
    reader: TableReader,
    empty: NdTensorInput,
    keys: OnceLock<Keys>,
}

/// Everything about the rows but their data.
struct Keys {
    observations: LargeStringArray,
    samples: Option<LargeStringArray>,
    presence: Option<BooleanBuffer>,
    /// The rows that are absent, which is also the order of their bytes in the file.
    absent: Vec<usize>,
    hasher: RandomState,
    /// Each row, by the hash of its observation id.
    rows: HashTable<usize>,
}

impl Keys {
    fn find(&self, id: &str) -> Result<usize> {
        let found =
            self.rows.find(self.hasher.hash_one(id), |&row| self.observations.value(row) == id);
        found.copied().ok_or_else(|| invalid!("it has no observation `{id}`"))
    }
}

/// A file that SQL or another program wrote may repeat an id.
fn index(ids: &LargeStringArray, hasher: &RandomState) -> Result<HashTable<usize>> {
    let (mut rows, hash) =
        (HashTable::with_capacity(ids.len()), |row: &usize| hasher.hash_one(ids.value(*row)));
    for row in 0..ids.len() {
        match rows.entry(hash(&row), |&other| ids.value(other) == ids.value(row), hash) {
            Entry::Vacant(place) => place.insert(row),
            Entry::Occupied(_) => {
                return Err(invalid!("observation_ids: `{}` occurs twice", ids.value(row)));
            }
        };
    }
    Ok(rows)
}

impl StoredTensor {
    pub(super) fn open(object: &Arc<Object>, storage: &Storage) -> Result<Self> {
        let options = ReadOptions { map_files: true, ..ReadOptions::default() };
        let files =
            OpenFiles::of_objects(storage, vec![(String::new(), Arc::clone(object))], true)?;
        let file = files.files[0].1.tensors()?;
        let table = Arc::new(Table::new(file, &COLUMNS.map(String::from))?);
        Ok(Self {
            empty: NdTensorInput::empty(&table.schema)?,
            reader: TableReader::open(&table, &options)?,
            table,
            keys: OnceLock::new(),
        })
    }

    /// All dimensions. The first is the number of observations.
    pub fn shape(&self) -> Vec<usize> {
        [&[self.table.rows as usize], &self.empty.shape[1..]].concat()
    }

    /// The tensor as it was put, with the bytes under its absent rows.
    pub fn read(&self) -> Result<NdTensorInput> {
        self.with_keys(|keys| self.rows(keys, &Vec::from_iter(0..self.table.rows as usize)))
    }

    /// The rows of the observations `ids`, in that order, repeats included. No other data is read.
    pub fn gather(&self, ids: &[impl AsRef<str>]) -> Result<NdTensorInput> {
        self.with_keys(|keys| {
            self.rows(
                keys,
                &ids.iter().map(|id| keys.find(id.as_ref())).collect::<Result<Vec<_>>>()?,
            )
        })
    }

    fn with_keys(
        &self,
        read: impl FnOnce(&Keys) -> Result<NdTensorInput>,
    ) -> Result<NdTensorInput> {
        let checked = || {
            // A mapping of a file that was cut short must not be touched.
            self.reader.tensors.source.check_unchanged()?;
            let keys = match self.keys.get() {
                Some(keys) => keys,
                None => self.read_keys().map(|keys| self.keys.get_or_init(|| keys))?,
            };
            read(keys)
                .and_then(|tensor| self.reader.tensors.source.check_unchanged().map(|()| tensor))
        };
        checked().in_file(&self.table.file.object.location)
    }

    fn read_keys(&self) -> Result<Keys> {
        let all = Selection::all(0..self.table.rows);
        let ids = |column: usize| {
            let mut pieces = Vec::new();
            all.clone().in_pieces(&mut |rows| {
                cast(&self.reader.read(column, &rows)?, &DataType::LargeUtf8)
                    .map(|piece| pieces.push(piece))
            })?;
            let ids = concat(&pieces.iter().map(AsRef::as_ref).collect::<Vec<_>>())?;
            ensure!(ids.null_count() == 0, "column `{}` has a null", COLUMNS[column]);
            Ok::<_, crate::Error>(ids.as_string().clone())
        };
        let presence = self.reader.read_nulls(DATA, &all)?.map(|nulls| nulls.into_inner());
        let (observations, hasher) = (ids(0)?, RandomState::default());
        Ok(Keys {
            rows: index(&observations, &hasher)?,
            observations,
            samples: self.empty.sample_ids.as_ref().map(|_| ids(1)).transpose()?,
            absent: presence
                .iter()
                .flat_map(|presence| (!presence).set_indices().collect::<Vec<_>>())
                .collect(),
            presence,
            hasher,
        })
    }

    fn rows(&self, keys: &Keys, rows: &[usize]) -> Result<NdTensorInput> {
        let pick =
            |ids: &LargeStringArray| rows.iter().map(|&row| ids.value(row).to_owned()).collect();
        let is_present =
            |&row: &usize| keys.presence.as_ref().is_none_or(|presence| presence.value(row));
        let (width, mut tensor) = (self.empty.row_bytes(), self.empty.clone());
        let spans = |rows: &mut dyn Iterator<Item = usize>| -> Vec<Range<u64>> {
            rows.map(|row| row as u64..row as u64 + 1).collect()
        };
        tensor.shape[0] = rows.len();
        (tensor.observation_ids, tensor.sample_ids) =
            (pick(&keys.observations), keys.samples.as_ref().map(pick));
        if tensor.row_presence.is_some() || keys.presence.is_some() {
            tensor.row_presence = Some(rows.iter().map(is_present).collect());
        }
        tensor.data = self.reader.copy_rows(DATA, spans(&mut rows.iter().copied()))?;
        let absent = || rows.iter().enumerate().filter(|(_, row)| !is_present(row));
        let places =
            spans(&mut absent().map(|(_, row)| keys.absent.partition_point(|other| other < row)));
        if let Some(kept) = self.reader.copy_under_nulls(DATA, places, width as u64)? {
            absent().zip(kept.chunks(width.max(1))).for_each(|((at, _), bytes)| {
                tensor.data[at * width..][..width].copy_from_slice(bytes)
            });
        }
        Ok(tensor)
    }
}
