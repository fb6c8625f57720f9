//! One file of a table, in any format.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use hry_core::encode::Encoding;

use super::checkpoint::{self, Checkpoint};
use crate::dataset;
use crate::dataset::OpenFiles;
use crate::error::ensure;
use crate::formats::ipc::IpcWriter;
use crate::formats::parquet::ParquetWriter;
use crate::scan::Scan;
use crate::store::{ReadOptions, SpoolSpace, StagedFile};
use crate::table::{Saving, Table, TableWriter};
use crate::{Encodings, Format, Progress, Result};

enum Writer {
    Hurray(Box<TableWriter>),
    Parquet(Box<ParquetWriter>),

    /// By way of a Hurray file. Only its writer makes whole tensors of columns, casts them, and
    /// drops what lies under nulls and in unused buffers, all of which Arrow IPC would write out.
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
            _ => {
                let step = StagedFile::intermediate(space.directory(), progress.clone())?;
                Writer::Indirect(
                    Self::new(step, Format::Hurray, schema, encodings, space, progress)?.into(),
                )
            }
        };
        Ok(Self { file, format, writer, space: Arc::clone(space), progress: progress.clone() })
    }

    /// Writes a scan of a Hurray file, which holds nothing hidden, straight to Parquet or Arrow.
    pub fn export(
        file: StagedFile,
        format: Format,
        schema: &SchemaRef,
        scan: Scan,
        options: &ReadOptions,
    ) -> Result<StagedFile> {
        let batches = scan.start(options.clone())?.blocking();
        if format == Format::Arrow {
            let mut writer = IpcWriter::new(file.writer(0)?, schema)?;
            batches.into_iter().try_for_each(|batch| writer.write(&batch?))?;
            return writer.finish().map(|()| file);
        }
        let mut writer = ParquetWriter::new(file.writer(0)?, schema)?;
        batches.into_iter().try_for_each(|batch| {
            batch.and_then(|batch| writer.write(&batch, crate::mapping::size::batch_bytes(&batch)))
        })?;
        writer.finish().map(|()| file)
    }

    /// `bytes` is the size of the batch's values.
    pub fn write(&mut self, batch: &RecordBatch, bytes: usize) -> Result<()> {
        match &mut self.writer {
            Writer::Hurray(writer) => writer.write(batch),
            Writer::Parquet(writer) => writer.write(batch, bytes),

            Writer::Indirect(part) => part.write(batch, bytes),
        }
    }

    pub fn finish(self) -> Result<(StagedFile, Vec<Saving>)> {
        let savings = match self.writer {
            Writer::Hurray(writer) => writer.finish(&self.file)?,
            Writer::Parquet(writer) => writer.finish().map(|()| Vec::new())?,

            Writer::Indirect(part) => {
                let (step, savings) = part.finish()?;
                let files =
                    OpenFiles::of_object(&step.to_object(checkpoint::INTERMEDIATE.into())?)?;
                let tensors = files.files[0].1.tensors()?;
                if self.format.is_tabular() {
                    let (schema, scan) = (
                        Table::new(tensors, &[])?.schema,
                        Scan::new(dataset::rows("", &files, &[], None)?.into(), None)?,
                    );
                    return Ok((
                        Self::export(
                            self.file,
                            self.format,
                            &schema,
                            scan,
                            &ReadOptions::default(),
                        )?,
                        savings,
                    ));
                }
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
