//! Printing the rows of a result.

use std::io::Write;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, StringArray};
use arrow::datatypes::{DataType, Field, FieldRef, Float32Type, Float64Type, SchemaRef};
use arrow::error::ArrowError;
use arrow::json::writer::{
    Encoder, EncoderFactory, EncoderOptions, LineDelimited, NullableEncoder, make_encoder,
};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use hry::Result;
use hry::core::descriptor::TensorDescriptor;
use hry::mapping::{STORED_TENSOR, TensorType};

use super::args::OutputFormat;
use super::printable;

/// The values of a long list that a table shows.
const SHOWN_VALUES: usize = 4;
const MAX_WHOLE_LIST: usize = 16;
/// A table is printed once it has this many rows, so that a long result is not held in memory.
const TABLE_ROWS: usize = 10_000;

pub enum Printer<W: Write> {
    Table { out: W, schema: SchemaRef, cells: Vec<Vec<String>>, printed: bool },
    Csv(Box<arrow::csv::Writer<W>>),
    Json(Box<arrow::json::Writer<W, LineDelimited>>),
    Arrow(Box<arrow::ipc::writer::StreamWriter<W>>),
}

impl<W: Write> Printer<W> {
    pub fn new(format: OutputFormat, out: W, schema: SchemaRef) -> Result<Self> {
        let mut names = std::collections::HashSet::new();
        if format == OutputFormat::Json
            && let Some(field) = schema.fields().iter().find(|field| !names.insert(field.name()))
        {
            return Err(hry::Error::Invalid(format!(
                "JSON cannot hold two columns named `{}`; rename one with AS",
                field.name()
            )));
        }
        let mut printer = match format {
            OutputFormat::Table => Self::Table {
                out,
                cells: vec![Vec::new(); schema.fields().len()],
                schema: Arc::clone(&schema),
                printed: false,
            },
            OutputFormat::Csv => Self::Csv(arrow::csv::Writer::new(out).into()),
            OutputFormat::Json => Self::Json(
                arrow::json::WriterBuilder::new()
                    .with_explicit_nulls(true)
                    .with_encoder_factory(Arc::new(Floats))
                    .build(out)
                    .into(),
            ),
            OutputFormat::Arrow => {
                Self::Arrow(arrow::ipc::writer::StreamWriter::try_new(out, &schema)?.into())
            }
        };
        if format == OutputFormat::Csv {
            printer.print(&RecordBatch::new_empty(schema))?;
        }
        Ok(printer)
    }

    pub fn print(&mut self, batch: &RecordBatch) -> Result<()> {
        match self {
            Self::Table { schema, cells, .. } => {
                for ((cells, field), array) in
                    cells.iter_mut().zip(schema.fields()).zip(batch.columns())
                {
                    cells.extend(table_cells(field, array)?);
                }
                if cells.first().is_some_and(|cells| cells.len() >= TABLE_ROWS) {
                    self.flush_table()?;
                }
            }
            Self::Csv(writer) => {
                let columns = batch
                    .schema_ref()
                    .fields()
                    .iter()
                    .zip(batch.columns())
                    .map(|(field, array)| Ok((field.name(), flat(field, array)?)));
                if batch.num_columns() > 0 {
                    writer.write(&RecordBatch::try_from_iter(
                        columns.collect::<Result<Vec<_>>>()?,
                    )?)?;
                }
            }
            Self::Json(writer) => writer.write(batch)?,
            Self::Arrow(writer) => writer.write(batch)?,
        }
        Ok(())
    }

    fn flush_table(&mut self) -> Result<()> {
        if let Self::Table { out, schema, cells, printed } = self
            && cells.first().is_some_and(|cells| !cells.is_empty() || !*printed)
        {
            let columns = schema
                .fields()
                .iter()
                .zip(cells)
                .map(|(field, cells)| (field.name().as_str(), std::mem::take(cells)));
            writeln!(out, "{}", text_table(columns)?)?;
            *printed = true;
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<()> {
        self.flush_table()?;
        let mut out = match self {
            Self::Table { out, .. } => out,
            Self::Csv(writer) => writer.into_inner(),
            Self::Json(writer) => writer.into_inner(),
            Self::Arrow(writer) => writer.into_inner()?,
        };
        Ok(out.flush()?)
    }
}

/// Line breaks are kept, since plans need them.
pub fn text_table<'a>(columns: impl Iterator<Item = (&'a str, Vec<String>)>) -> Result<String> {
    let cell = |text: &String| text.split('\n').map(printable).collect::<Vec<_>>().join("\n");
    let heading = |name: &str| {
        if name.chars().count() > 60 {
            format!("{}…", name.chars().take(59).collect::<String>())
        } else {
            name.to_owned()
        }
    };
    let columns = columns.map(|(name, cells)| {
        (
            printable(&heading(name)),
            Arc::new(StringArray::from_iter_values(cells.iter().map(cell))) as ArrayRef,
        )
    });
    Ok(arrow::util::pretty::pretty_format_batches(&[RecordBatch::try_from_iter(columns)?])?
        .to_string())
}

pub fn describe_type(field: &Field) -> String {
    match (TensorType::of(field), field.data_type()) {
        (Ok(Some(tensor)), DataType::FixedSizeList(item, _)) => {
            format!("{}{:?}", item.data_type().to_string().to_lowercase(), tensor.shape)
        }
        (_, data_type) => data_type.to_string(),
    }
}

fn table_cells(field: &Field, array: &ArrayRef) -> Result<Vec<String>> {
    let options = FormatOptions::new().with_null("NULL");
    let (whole, is_tensor) =
        (ArrayFormatter::try_new(array, &options)?, matches!(TensorType::of(field), Ok(Some(_))));
    let cell = |row: usize| -> Result<String> {
        let items = match array.data_type() {
            _ if array.is_null(row) => None,
            DataType::FixedSizeList(..) => Some(array.as_fixed_size_list().value(row)),
            DataType::List(_) => Some(array.as_list::<i32>().value(row)),
            DataType::LargeList(_) => Some(array.as_list::<i64>().value(row)),
            DataType::Struct(_) if field.extension_type_name() == Some(STORED_TENSOR) => {
                let descriptor = TensorDescriptor::decode(
                    array.as_struct().column(1).as_binary::<i32>().value(row),
                )?;
                return Ok(format!(
                    "{}{} {}",
                    descriptor.element_type(),
                    descriptor.shape(),
                    descriptor.layout().name()
                ));
            }
            _ => None,
        };
        let Some(items) = items.filter(|items| {
            is_tensor || (items.len() > MAX_WHOLE_LIST && items.data_type().is_numeric())
        }) else {
            return Ok(whole.value(row).try_to_string()?);
        };
        let formatter = ArrayFormatter::try_new(&items, &options)?;
        let mut shown = (0..items.len().min(SHOWN_VALUES))
            .map(|item| formatter.value(item).try_to_string())
            .collect::<Result<Vec<_>, _>>()?;
        shown.extend((items.len() > SHOWN_VALUES).then(|| "…".to_owned()));
        let label = if is_tensor {
            describe_type(field)
        } else {
            format!("{}[{}]", items.data_type().to_string().to_lowercase(), items.len())
        };
        Ok(format!("{label} [{}]", shown.join(", ")))
    };
    (0..array.len()).map(cell).collect()
}

/// CSV has no nesting, so a nested value becomes JSON text.
fn flat(field: &FieldRef, array: &ArrayRef) -> Result<ArrayRef> {
    if !array.data_type().is_nested() {
        return Ok(Arc::clone(array));
    }
    let options =
        EncoderOptions::default().with_explicit_nulls(true).with_encoder_factory(Arc::new(Floats));
    let mut encoder = make_encoder(field, array, &options)?;
    let text = |row| {
        let mut json = Vec::new();
        array
            .is_valid(row)
            .then(|| encoder.encode(row, &mut json))
            .map(|()| String::from_utf8_lossy(&json).into_owned())
    };
    Ok(Arc::new((0..array.len()).map(text).collect::<StringArray>()))
}

/// Writes NaN and the infinities as strings, where Arrow's own encoder writes null.
#[derive(Debug)]
struct Floats;

struct FloatEncoder(ArrayRef);

impl Encoder for FloatEncoder {
    fn encode(&mut self, index: usize, out: &mut Vec<u8>) {
        let narrow = self.0.as_primitive_opt::<Float32Type>().map(|floats| floats.value(index));
        let wide =
            narrow.map_or_else(|| self.0.as_primitive::<Float64Type>().value(index), f64::from);
        let written = match wide {
            f64::INFINITY => serde_json::to_writer(out, "Infinity"),
            f64::NEG_INFINITY => serde_json::to_writer(out, "-Infinity"),
            _ if wide.is_nan() => serde_json::to_writer(out, "NaN"),
            _ if narrow.is_some() => serde_json::to_writer(out, &narrow),
            _ => serde_json::to_writer(out, &wide),
        };
        written.expect("a number can be written to memory");
    }
}

impl EncoderFactory for Floats {
    fn make_default_encoder<'a>(
        &self,
        _: &'a FieldRef,
        array: &'a dyn Array,
        _: &'a EncoderOptions,
    ) -> Result<Option<NullableEncoder<'a>>, ArrowError> {
        let target = match array.data_type() {
            DataType::Float32 => DataType::Float32,
            DataType::Float16 | DataType::Float64 => DataType::Float64,
            _ => return Ok(None),
        };
        Ok(Some(NullableEncoder::new(
            Box::new(FloatEncoder(arrow::compute::cast(array, &target)?)),
            array.nulls().cloned(),
        )))
    }
}
