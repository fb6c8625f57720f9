//! The KV entry that lets one read of a file's tail plan any query. `docs/format.md` specifies it.

use std::sync::{Arc, OnceLock};

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use arrow::ipc::convert::try_schema_from_ipc_buffer;
use arrow::ipc::reader::read_record_batch;
use arrow::ipc::root_as_message;
use arrow::ipc::writer::StreamWriter;
use hry_core::crc32c;
use hry_core::file::{HEADER_LENGTH, Header, KvValue};
use serde::{Deserialize, Serialize};

use super::checksums::Checksums;
use super::storage::ColumnStorage;
use crate::Result;
use crate::error::{ensure, invalid};
use crate::mapping::sections;
use crate::runtime::pipeline::without_panic;

pub(crate) const MANIFEST_KEY: &str = "hry.manifest";
pub(super) const VERSION: u32 = 2;
/// Other writers start at 64, so a file that they saved again has a different header.
pub(super) const FIRST_DESCRIPTOR_OFFSET: u64 = 1288;
/// Version 1 does not record the size of its blocks.
const VERSION_1_BLOCK_BYTES: u64 = 1 << 20;

/// How the columns of a table are stored.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Layout {
    pub rows: u64,
    pub columns: Vec<ColumnStorage>,
    pub zone_rows: u64,
    /// Columns that ascend and have no nulls.
    pub sorted: Vec<usize>,
}

#[derive(Clone, Debug)]
pub(crate) struct TableManifest {
    pub(super) schema: SchemaRef,
    pub(super) layout: Layout,
    encoded_zones: Vec<u8>,
    zones: OnceLock<Option<RecordBatch>>,
}

impl TableManifest {
    pub(super) fn new(
        schema: SchemaRef,
        layout: Layout,
        zones: Option<RecordBatch>,
    ) -> Result<Self> {
        let encoded_zones =
            zones.as_ref().map(|zones| ipc(&zones.schema(), Some(zones))).transpose()?;
        Ok(Self {
            schema,
            layout,
            encoded_zones: encoded_zones.unwrap_or_default(),
            zones: zones.into(),
        })
    }

    /// Forgets what was only true of the values that were written.
    pub(super) fn distrust(&mut self) {
        (self.encoded_zones, self.zones) = Default::default();
        self.layout.sorted.clear();
    }

    pub(super) fn has_zones(&self) -> bool {
        !self.encoded_zones.is_empty()
    }

    pub(super) fn zones(&self) -> Option<&RecordBatch> {
        let decode = || without_panic(|| Ok(read_batch(&self.encoded_zones)));
        self.zones.get_or_init(|| decode().ok().flatten()).as_ref()
    }
}

/// The one batch of an IPC stream. Arrow's stream reader would allocate any length that is claimed.
fn read_batch(stream: &[u8]) -> Option<RecordBatch> {
    fn message(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
        let (length, rest) = bytes.get(4..)?.split_first_chunk()?;
        rest.split_at_checked(u32::from_le_bytes(*length) as usize)
    }
    let schema = try_schema_from_ipc_buffer(stream)
        .ok()
        .filter(|schema| schema.fields().iter().all(|field| !field.data_type().is_nested()))?;
    let (header, body) = message(message(stream)?.1)?;
    let header = root_as_message(header).ok()?;
    let batch = header.header_as_record_batch().filter(|batch| batch.compression().is_none())?;
    read_record_batch(
        &body.into(),
        batch,
        schema.into(),
        &Default::default(),
        None,
        &header.version(),
    )
    .ok()
}

fn ipc(schema: &SchemaRef, batch: Option<&RecordBatch>) -> Result<Vec<u8>> {
    let options =
        arrow::ipc::writer::IpcWriteOptions::try_new(8, false, arrow::ipc::MetadataVersion::V5)?;
    let mut writer = StreamWriter::try_new_with_options(Vec::new(), schema, options)?;
    batch.into_iter().try_for_each(|batch| writer.write(batch))?;
    Ok(writer.into_inner()?)
}

/// What ties a manifest to the file that it was written for.
pub(super) fn binding(header: &Header, index_crc: u32) -> Vec<u8> {
    [&header.encode()[..HEADER_LENGTH], &index_crc.to_le_bytes()].concat()
}

pub(super) fn kv_checksum(entries: &[(String, KvValue)]) -> Vec<u8> {
    crc32c(sections::kv_to_json(entries).as_bytes()).to_le_bytes().to_vec()
}

#[derive(Debug, Default)]
pub(super) struct Manifest {
    /// The version that it was read in. It is always written in the latest.
    pub version: u32,
    pub binding: Vec<u8>,
    pub kv_checksum: Vec<u8>,
    /// Each descriptor, in write order.
    pub descriptors: Vec<u8>,
    pub checksums: Checksums,
    pub table: Option<Arc<TableManifest>>,
}

impl Manifest {
    pub fn encode(&self) -> Result<Vec<u8>> {
        let (schema, layout, zones) = match self.table.as_deref() {
            Some(table) => (
                ipc(&table.schema, None)?,
                serde_json::to_vec(&table.layout)?,
                &table.encoded_zones[..],
            ),
            None => (Vec::new(), Vec::new(), &[][..]),
        };
        let checksums = [&[self.checksums.block_bytes as u32], &self.checksums.values[..]].concat();
        let mut body = Vec::new();
        for section in [
            &self.binding[..],
            &self.kv_checksum,
            &self.descriptors,
            bytemuck::cast_slice(&checksums),
            &schema,
            &layout,
            zones,
        ] {
            body.extend((section.len() as u64).to_le_bytes());
            body.extend_from_slice(section);
        }
        Ok([&VERSION.to_le_bytes()[..], &crc32c(&body).to_le_bytes(), &body].concat())
    }

    pub fn decode(value: &KvValue) -> Result<Self> {
        let damaged = || invalid!("its manifest is damaged");
        let KvValue::Bytes(bytes) = value else { return Err(damaged()) };
        let (&prefix, mut body) = bytes.split_first_chunk::<8>().ok_or_else(damaged)?;
        let [version, checksum] = bytemuck::cast::<_, [u32; 2]>(prefix);
        ensure!(
            (1..=VERSION).contains(&version),
            "its manifest has version {version}; this release reads up to {VERSION}, so upgrade hry"
        );
        ensure!(crc32c(body) == checksum, "its manifest is damaged: the checksum does not match");
        let mut section = || {
            let length =
                bytemuck::pod_read_unaligned::<u64>(body.split_off(..8).ok_or_else(damaged)?);
            body.split_off(..length as usize).ok_or_else(damaged)
        };
        let (binding, kv_checksum, descriptors) =
            (section()?.to_vec(), section()?.to_vec(), section()?.to_vec());
        let mut values: Vec<u32> = bytemuck::pod_collect_to_vec(section()?);
        let block_bytes = match version {
            1 => VERSION_1_BLOCK_BYTES,
            _ if values.is_empty() => return Err(damaged()),
            _ => values.remove(0).into(),
        };
        if !binding.is_empty() && !block_bytes.is_power_of_two() {
            return Err(damaged());
        }
        let checksums = Checksums { block_bytes, values };
        let (schema, layout, zones) = (section()?, section()?, section()?);
        let mut table = None;
        if !schema.is_empty() {
            let schema = without_panic(|| Ok(Arc::new(try_schema_from_ipc_buffer(schema)?)))?;
            let layout: Layout = serde_json::from_slice(layout)?;
            if layout.columns.len() != schema.fields().len() || layout.zone_rows == 0 {
                return Err(damaged());
            }
            table = Some(Arc::new(TableManifest {
                schema,
                layout,
                encoded_zones: zones.to_vec(),
                zones: OnceLock::new(),
            }));
        }
        Ok(Self { version, binding, kv_checksum, descriptors, checksums, table })
    }
}
