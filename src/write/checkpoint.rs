//! Writing tensor by tensor, for files that are not tables or that must stay exactly as they are.

use std::collections::HashMap;
use std::io::Write;
use std::sync::Arc;

use arrow::array::AsArray;
use arrow::datatypes::Schema;
use hry_core::descriptor::TensorDescriptor;
use hry_core::file::KvSection;
use hry_core::values::value_form;

use crate::dataset::Dataset;
use crate::dataset::catalog;
use crate::error::{Context, ensure, invalid};
use crate::formats::{numpy, safetensors, tabular_writer};
use crate::mapping::size::batch_bytes;
use crate::mapping::{sections, stored};
use crate::runtime::Budget;
use crate::runtime::pipeline::Pipeline;
use crate::runtime::workers::cores;
use crate::scan::Scan;
use crate::store::{ReadOptions, SpoolSpace, StagedFile};
use crate::table::{
    Container, Encoded, HurrayWriter, Placed, Saving, Table, TensorFile, TensorReader,
    encode_tensor,
};
use crate::{Encodings, Format, Progress, Result};

pub(super) const INTERMEDIATE: &str = "a temporary file";
/// The schema metadata that marks a table as one row for each tensor of a file.
const CONTAINER_KEY: &str = "hurray.container";

type Tensors = Vec<(Arc<TensorReader>, usize)>;

/// The tensors of some files, on their way into one.
pub(crate) struct Checkpoint {
    files: Vec<Arc<TensorFile>>,
    pub encodings: Encodings,
    /// Give statistics to the tensors that have none.
    pub add_statistics: bool,
    /// Keep what describes a table's companion tensors.
    pub raw: bool,
}

impl Checkpoint {
    pub fn new(files: Vec<Arc<TensorFile>>) -> Self {
        Self { files, encodings: Encodings::default(), add_statistics: false, raw: false }
    }

    /// Every tensor, members included.
    fn tensors(&self) -> Result<Tensors> {
        let (mut tensors, mut origins) = (Vec::new(), HashMap::new());
        for file in &self.files {
            let location = &file.object.location;
            let reader =
                Arc::new(TensorReader::open(file, &ReadOptions::default()).in_file(location)?);
            file.describe_all(&reader.source).in_file(location)?;
            for tensor in 0..file.len() {
                if let Some(other) = origins.insert(file.name(tensor), location) {
                    return Err(invalid!(
                        "tensor `{}` is in both {other} and {location}; convert them to a directory",
                        file.name(tensor)
                    ));
                }
                tensors.push((Arc::clone(&reader), tensor));
            }
        }
        Ok(tensors)
    }

    fn kv(&self, of: impl Fn(&Arc<TensorFile>) -> Result<KvSection>) -> Result<KvSection> {
        let mut merged = indexmap::IndexMap::new();
        for file in &self.files {
            for (key, value) in of(file)? {
                let known = merged.entry(key.clone()).or_insert_with(|| value.clone());
                ensure!(
                    sections::kv_text(known) == sections::kv_text(&value),
                    "the files disagree on the KV entry `{key}`; convert them to a directory"
                );
            }
        }
        Ok(merged.into_iter().collect())
    }

    pub fn write(
        self,
        file: &StagedFile,
        format: Format,
        space: &Arc<SpoolSpace>,
        progress: &Progress,
    ) -> Result<Vec<Saving>> {
        if format == Format::Hurray {
            return self.write_hurray(file, space, progress);
        }
        if !self.encodings.is_empty()
            || (self.add_statistics && (format.is_tabular() || format == Format::Stream))
        {
            let quantizes = self
                .encodings
                .iter()
                .any(|encoding| matches!(encoding, hry_core::encode::Encoding::Quantize(_)));
            ensure!(
                !quantizes || format.is_tabular() || format == Format::Stream,
                ".{} files cannot hold quantized tensors",
                format.extension()
            );
            let step = StagedFile::intermediate(space.directory(), progress.clone())?;
            let savings = self.write_hurray(&step, space, progress)?;
            let files =
                crate::dataset::OpenFiles::of_object(&step.to_object(INTERMEDIATE.into())?)?;
            Self::new(catalog::tensor_files(&files)?).write(file, format, space, progress)?;
            return Ok(savings);
        }
        let tensors = self.tensors()?;
        if format.is_tabular() {
            return self.write_rows(file, format);
        }
        self.check_tables(format)?;
        let mut out = file.writer(0)?;
        match format {
            Format::Stream => tensors.iter().try_for_each(|(reader, tensor)| {
                let descriptor = reader.descriptor(*tensor)?;
                out.write_all(&descriptor.encode()?)?;
                (0..descriptor.buffers().len())
                    .try_for_each(|buffer| reader.copy_buffer(*tensor, buffer, &mut out))
            })?,
            Format::Safetensors => safetensors::write(
                &mut out,
                &with_values(tensors),
                &self.kv(|file| Ok(file.kv.clone()))?,
            )?,
            Format::Npz => numpy::write_npz(&mut out, &with_values(tensors))?,
            _ => match &with_values(tensors)[..] {
                [(reader, tensor)] => numpy::write_npy(&mut out, reader, *tensor)?,
                many => {
                    return Err(invalid!(
                        "a .npy file holds one tensor, not {}; write .npz",
                        many.len()
                    ));
                }
            },
        }
        out.flush()?;
        Ok(Vec::new())
    }

    /// Without the manifest, companions would pass for values, and nulls for zeros.
    fn check_tables(&self, format: Format) -> Result<()> {
        for file in self.files.iter().filter(|file| file.table_manifest().is_some() && !self.raw) {
            let table = Table::new(file, &[])?;
            if let Some(column) =
                (0..table.schema.fields().len()).find(|&column| !table.is_one_tensor(column))
            {
                let (name, format) = (table.schema.field(column).name(), format.extension());
                return Err(invalid!(
                    "a .{format} file cannot hold column `{name}`, which is not a dense tensor of numbers without nulls"
                ));
            }
        }
        Ok(())
    }

    fn write_hurray(
        &self,
        file: &StagedFile,
        space: &Arc<SpoolSpace>,
        progress: &Progress,
    ) -> Result<Vec<Saving>> {
        let tensors = Arc::new(self.tensors()?);
        self.encodings.check(tensors.iter().map(|(reader, tensor)| reader.file.name(*tensor)))?;
        progress.expect(
            self.files
                .iter()
                .flat_map(|file| file.roots().map(|tensor| file.footprint(tensor)))
                .sum(),
        );
        let only = Some(&self.files[0]).filter(|_| self.files.len() == 1);
        let table = only.map(TensorFile::manifest_for_copy).transpose()?.flatten();
        let container = Container {
            kv: self.kv(|file| Ok(file.kv.clone()))?,
            sorted_index: only.is_some_and(|file| file.header.sorted_index),
            table,
        };
        let mut writer = HurrayWriter::new(file, container)?;

        let (shared, encodings, add_statistics, space) =
            (Arc::clone(&tensors), self.encodings.clone(), self.add_statistics, Arc::clone(space));
        let prepared =
            Pipeline::spawn(tensors.len(), cores(), &Budget::default(), move |index, emit| {
                let (reader, tensor) = &shared[index];
                let prepared = prepare(reader, *tensor, &encodings, add_statistics, &space);
                // Counting the source's bytes keeps it in the page cache until it is copied.
                emit(
                    prepared
                        .in_tensor(reader.file.name(*tensor))
                        .in_file(&reader.file.object.location)?,
                    reader.file.footprint(*tensor) as usize / 8,
                )
            })?;
        let mut savings = Vec::new();
        for ((reader, tensor), prepared) in tensors.iter().zip(prepared.blocking()) {
            let (name, bytes_before) =
                (reader.file.name(*tensor), reader.descriptor(*tensor)?.byte_size());
            match prepared? {
                Prepared::Copied(descriptor) => writer.add(name, &descriptor, |buffer, out| {
                    reader.copy_buffer(*tensor, buffer, out)
                })?,
                Prepared::Encoded(Encoded { descriptor, buffers, loss }) => {
                    savings.push(Saving {
                        name: name.to_owned(),
                        bytes_before,
                        bytes_after: descriptor.byte_size(),
                        loss,
                    });
                    writer.add(name, &descriptor, |buffer, out| buffers[buffer].copy_to(out))?;
                }
            }
            progress.advance(bytes_before)?;
        }
        writer.finish().map(|()| savings)
    }

    /// The catalog, less its `file` column, with the KV section in its metadata.
    fn write_rows(&self, file: &StagedFile, format: Format) -> Result<Vec<Saving>> {
        let columns: Vec<_> = (0..catalog::SCHEMA.fields().len())
            .filter(|&column| {
                !matches!(catalog::SCHEMA.field(column).name().as_str(), "file" | "member_of")
            })
            .collect();
        let mut scan =
            Scan::new(catalog::dataset("", self.files.clone(), true).into(), Some(&columns))?;
        let sorted_index = matches!(&self.files[..], [file] if file.header.sorted_index);
        let metadata = [
            (
                CONTAINER_KEY.to_owned(),
                serde_json::json!({ "sorted_index": sorted_index }).to_string(),
            ),
            (sections::KV_KEY.to_owned(), sections::kv_to_json(&self.kv(TensorFile::portable_kv)?)),
        ];
        scan.schema =
            Arc::new(Schema::new_with_metadata(scan.schema.fields().clone(), metadata.into()));
        let mut writer = tabular_writer(file, format, &scan.schema)?;
        for batch in scan.start(ReadOptions::default())?.blocking() {
            let batch = batch?;
            writer.write(&batch, batch_bytes(&batch))?;
        }
        writer.finish(file)
    }
}

/// Partitions and overlays as one tensor each, and groups as their members.
fn with_values(mut tensors: Tensors) -> Tensors {
    tensors.retain(|(reader, tensor)| reader.file.stands_alone(*tensor));
    tensors
}

enum Prepared {
    Copied(TensorDescriptor),
    Encoded(Encoded),
}

fn prepare(
    reader: &TensorReader,
    tensor: usize,
    encodings: &Encodings,
    add_statistics: bool,
    space: &Arc<SpoolSpace>,
) -> Result<Prepared> {
    let descriptor = reader.descriptor(tensor)?;
    let (stored, shape) = (descriptor.element_type(), descriptor.shape());
    let encoding = encodings.find(
        reader.file.name(tensor),
        stored.is_float() && descriptor.quantization().is_none(),
        shape.rank(),
    );
    let is_simple = reader.file.stands_alone(tensor)
        && descriptor.layout().composition().is_none()
        && !stored.is_complex();
    ensure!(
        is_simple || encoding.is_none_or(|(_, required)| !required),
        "composites, their members and complex numbers cannot be cast or quantized"
    );
    // A safetensors boolean takes a byte, and a Hurray boolean a bit.
    let packs = add_statistics && hry_core::values::has_bytewise_size(descriptor);
    let encoding = encoding
        .filter(|_| is_simple)
        .or(packs.then_some((hry_core::encode::Encoding::Cast(stored), true)));
    let per_row =
        shape.iter().skip(1).fold(1u64, |product, &size| product.saturating_mul(size)).max(1);
    let encoded = encoding.map(|encoding| {
        encode_tensor(encoding, shape, None, |range| reader.values(tensor, &[range]), space)
    });
    let encoded = encoded
        .transpose()
        .map_err(|error| error.at_element(|element| element / per_row))?
        .flatten();
    reader.release(tensor);
    Ok(match encoded {
        Some(encoded) => Prepared::Encoded(Encoded {
            descriptor: encoded.descriptor.with_shard(descriptor.shard().cloned())?,
            ..encoded
        }),
        None if add_statistics && descriptor.statistics().is_none() && !stored.is_complex() => {
            let statistics = reader.summarize(tensor)?.statistics(value_form(descriptor)?.0);
            Prepared::Copied(descriptor.clone().with_statistics(Some(statistics))?)
        }
        None => Prepared::Copied(descriptor.clone()),
    })
}

/// Whether a table is one that [`Checkpoint`] wrote.
pub(crate) fn is_checkpoint(schema: &Schema) -> bool {
    schema.metadata().contains_key(CONTAINER_KEY)
        && ["name", "member_names", "tensor"].iter().all(|name| schema.index_of(name).is_ok())
}

/// Unpacks such a table into a temporary file.
pub(crate) fn read_rows(
    dataset: Dataset,
    space: &SpoolSpace,
    progress: &Progress,
) -> Result<TensorFile> {
    let (schema, name) = (Arc::clone(&dataset.schema), dataset.name.clone());
    let columns = ["name", "member_names", "tensor"]
        .iter()
        .map(|name| schema.index_of(name))
        .collect::<Result<Vec<_>, _>>()?;
    let file = StagedFile::intermediate(space.directory(), progress.clone())?;
    let (mut out, mut position, mut tensors) = (file.writer(0)?, 0, Vec::new());
    for batch in
        Scan::new(dataset.into(), Some(&columns))?.start(ReadOptions::default())?.blocking()
    {
        let (batch, text) = (batch?, arrow::datatypes::DataType::Utf8);
        let names = arrow::compute::cast(batch.column(0), &text)?;
        let members = arrow::compute::cast(
            batch.column(1),
            &arrow::datatypes::DataType::new_list(text, true),
        )?;
        for row in 0..batch.num_rows() {
            let (name, members) =
                (names.as_string::<i32>().value(row), members.as_list::<i32>().value(row));
            let tensor = stored::from_array(&batch.column(2).slice(row, 1))?
                .remove(0)
                .ok_or_else(|| invalid!("it is null"))
                .in_tensor(name)?
                .tensor;
            let names: Vec<_> =
                [name].into_iter().chain(members.as_string::<i32>().iter().flatten()).collect();
            ensure!(
                names.len() == tensor.nodes().len(),
                "tensor `{name}` does not have one name for each member"
            );
            for (name, node) in names.into_iter().zip(tensor.nodes()) {
                node.buffers().iter().try_for_each(|buffer| out.write_all(buffer))?;
                tensors.push((
                    name.to_owned(),
                    Placed::end_to_end(node.descriptor().clone(), position),
                ));
                position += node.descriptor().byte_size();
            }
        }
    }
    out.flush()?;
    let kv = schema
        .metadata()
        .get(sections::KV_KEY)
        .map(|json| sections::kv_from_json(json))
        .transpose()?;
    let mut unpacked =
        TensorFile::from_parts(&file.to_object(name)?, tensors, kv.unwrap_or_default())?;
    unpacked.header.sorted_index = serde_json::from_str::<serde_json::Value>(
        &schema.metadata()[CONTAINER_KEY],
    )?["sorted_index"]
        == true;
    Ok(unpacked)
}
