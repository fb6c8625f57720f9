//! One file of a table, in any format.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use hry_core::encode::Encoding;

use super::checkpoint::{self, Checkpoint};
use crate::error::ensure;
use crate::formats::OpenFiles;
use crate::formats::ipc::IpcWriter;
use crate::formats::parquet::ParquetWriter;
use crate::sql::dataset;
use crate::sql::scan::Scan;
use crate::store::{ReadOptions, SpoolSpace, StagedFile};
use crate::table::{Saving, TableWriter};
use crate::{Encodings, Format, Progress, Result};

enum Writer {
    Hurray(Box<TableWriter>),
    Parquet(Box<ParquetWriter>),
    Arrow(Box<IpcWriter>),
    /// Only the Hurray writer makes whole tensors of columns and casts them, so the formats that
    /// need either are written from a Hurray file.
    Indirect(Box<Part>),
}

pub(super) struct Part {
    file: StagedFile,
    format: Format,
    writer: Writer,
    space: Arc<SpoolSpace>,
    progress: Progress,
}

impl Part {
    pub fn new(
        file: StagedFile,
        format: Format,
        schema: &SchemaRef,
        encodings: &Encodings,
        space: &Arc<SpoolSpace>,
        progress: &Progress,
    ) -> Result<Self> {
        let is_native = |encoding| matches!(encoding, Encoding::Cast(to) if to.value_type().map(|of| of.element_type()) == Some(to));
        ensure!(
            !format.is_tabular() || encodings.iter().all(is_native),
            ".{} files cannot hold that type or quantization; write .hry",
            format.extension()
        );
        let writer = match format {
            Format::Hurray => Writer::Hurray(
                TableWriter::new(&file, Arc::clone(schema), encodings, space)?.into(),
            ),
            Format::Parquet if encodings.is_empty() => {
                Writer::Parquet(ParquetWriter::new(file.writer(0)?, schema)?.into())
            }
            Format::Arrow if encodings.is_empty() => {
                Writer::Arrow(IpcWriter::new(file.writer(0)?, schema)?.into())
            }
            _ => {
                let step = StagedFile::intermediate(space.directory(), progress.clone())?;
                Writer::Indirect(
                    Self::new(step, Format::Hurray, schema, encodings, space, progress)?.into(),
                )
            }
        };
        Ok(Self { file, format, writer, space: Arc::clone(space), progress: progress.clone() })
    }

    /// `bytes` is the size of the batch's values.
    pub fn write(&mut self, batch: &RecordBatch, bytes: usize) -> Result<()> {
        match &mut self.writer {
            Writer::Hurray(writer) => writer.write(batch),
            Writer::Parquet(writer) => writer.write(batch, bytes),
            Writer::Arrow(writer) => writer.write(batch),
            Writer::Indirect(part) => part.write(batch, bytes),
        }
    }

    /// Writes all that a scan gives, and finishes.
    pub fn write_scan(mut self, scan: Scan, options: &ReadOptions) -> Result<StagedFile> {
        for batch in scan.start(options.clone())?.blocking() {
            let batch = batch?;
            self.write(&batch, super::batch_bytes(&batch))?;
        }
        Ok(self.finish()?.0)
    }

    pub fn finish(self) -> Result<(StagedFile, Vec<Saving>)> {
        let savings = match self.writer {
            Writer::Hurray(writer) => writer.finish(&self.file)?,
            Writer::Parquet(writer) => writer.finish().map(|()| Vec::new())?,
            Writer::Arrow(writer) => writer.finish().map(|()| Vec::new())?,
            Writer::Indirect(part) => {
                let (step, savings) = part.finish()?;
                let files =
                    OpenFiles::of_object(&step.into_object(checkpoint::INTERMEDIATE.into())?)?;
                if self.format.is_tabular() {
                    let scan = Scan::new(dataset::rows("", &files, &[], None)?.into(), None)?;
                    let part = Self::new(
                        self.file,
                        self.format,
                        &scan.schema,
                        &Encodings::default(),
                        &self.space,
                        &self.progress,
                    )?;
                    return Ok((part.write_scan(scan, &ReadOptions::default())?, savings));
                }
                let tensors = files.files[0].1.tensors()?;
                return Ok((
                    Checkpoint::new(vec![Arc::clone(tensors)])
                        .write(self.file, self.format, &self.space, &self.progress)?
                        .0,
                    savings,
                ));
            }
        };
        Ok((self.file, savings))
    }
}
