//! The writer for one file of a table, in any format.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;

use super::casting::CastingWriter;
use super::checkpoint::{self, Checkpoint};
use crate::dataset::{OpenFiles, catalog};
use crate::formats::BatchWriter;
use crate::store::{SpoolSpace, StagedFile};
use crate::table::{Saving, TableWriter};
use crate::{Encodings, Format, Progress, Result};

pub(super) fn file_writer(
    file: &StagedFile,
    format: Format,
    schema: &SchemaRef,
    encodings: &Encodings,
    space: &Arc<SpoolSpace>,
    progress: &Progress,
) -> Result<Box<dyn BatchWriter>> {
    if format.is_tabular() {
        return Ok(Box::new(CastingWriter::new(file, format, schema, encodings, space)?));
    }
    if format == Format::Hurray {
        return Ok(Box::new(TableWriter::new(file, Arc::clone(schema), encodings, space)?));
    }
    let step = StagedFile::intermediate(space.directory(), progress.clone())?;
    Ok(Box::new(TensorsWriter {
        table: TableWriter::new(&step, Arc::clone(schema), encodings, space)?,
        step,
        format,
        space: Arc::clone(space),
        progress: progress.clone(),
    }))
}

/// Streams, safetensors and NumPy hold whole columns, which are first gathered in a Hurray file.
struct TensorsWriter {
    table: TableWriter,
    step: StagedFile,
    format: Format,
    space: Arc<SpoolSpace>,
    progress: Progress,
}

impl BatchWriter for TensorsWriter {
    fn write(&mut self, batch: &RecordBatch, _: usize) -> Result<()> {
        self.table.write(batch)
    }

    fn finish(self: Box<Self>, file: &StagedFile) -> Result<Vec<Saving>> {
        let savings = self.table.finish(&self.step)?;
        let gathered =
            OpenFiles::of_object(&self.step.to_object(checkpoint::INTERMEDIATE.into())?)?;
        let tensors = Checkpoint::new(catalog::tensor_files(&gathered)?);
        tensors.write(file, self.format, &self.space, &self.progress)?;
        Ok(savings)
    }
}
