//! How a dataset stores its rows, which it remembers so that new rows are stored alike.

use arrow::datatypes::{Schema, SchemaRef};
use hry_core::encode::Encoding;

use super::options::WriteOptions;
use crate::dataset::merge::unify;
use crate::dataset::{Base, OpenFiles, Settings, hive};
use crate::error::ensure;
use crate::formats::Content;
use crate::mapping::tensor_type::declared_shape;
use crate::table::Table;
use crate::{Encodings, Format, Result};

/// The rules as [`WriteOptions::set`] takes them.
pub(crate) fn spelled_encodings(encodings: &Encodings) -> Vec<(String, String)> {
    let spell = |(name, encoding): &(String, Encoding)| match encoding {
        Encoding::Cast(target) => ("cast".to_owned(), format!("{name}={target}")),
        Encoding::Quantize(spec) => ("quantize".to_owned(), format!("{name}={spec}")),
    };
    encodings.rules.iter().map(spell).collect()
}

pub(super) fn of(options: &WriteOptions) -> Settings {
    Settings {
        format: options.format.unwrap_or(Format::Hurray).extension().to_owned(),
        partition_by: options.partition_by.clone(),
        encodings: spelled_encodings(&options.encodings),
    }
}

/// The rules that would store a table's columns as they are stored.
pub(super) fn encodings_of(table: &Table) -> Encodings {
    let mut encodings = Encodings::default();
    for (column, field) in table.schema.fields().iter().enumerate() {
        if let Some(encoding) = table.encoding(column) {
            encodings.push(glob::Pattern::escape(field.name()), encoding);
        }
    }
    encodings
}

/// The settings that a snapshot has, or else those that the last file shows.
fn remembered(base: &Base) -> Result<Option<Settings>> {
    let Some((last, format)) = base.files.last() else { return Ok(None) };
    if let Some(settings) = base.settings() {
        return Ok(Some(settings.clone()));
    }
    let mut encodings = Encodings::default();
    let opened = OpenFiles::of_listed(&base.storage, std::slice::from_ref(last))?;
    if let (Content::Tensors(tensors), Format::Hurray) = (&opened.files[0].1.content, format) {
        encodings = encodings_of(&Table::new(tensors, &[])?);
    }
    Ok(Some(Settings {
        format: format.extension().to_owned(),
        partition_by: hive::parse(&last.path).map(|(key, _)| key).collect(),
        encodings: spelled_encodings(&encodings),
    }))
}

/// Makes `options` write rows with `columns` as the table in `base` stores them.
pub(super) fn follow(base: &Base, columns: &Schema, options: &mut WriteOptions) -> Result<()> {
    let Some(settings) = remembered(base)? else { return Ok(()) };
    let format: Format = settings.format.parse()?;
    let asked = options.format.unwrap_or(format);
    ensure!(
        asked.family() == format.family(),
        "its files are .{}, and .{} files among them could not be read",
        format.extension(),
        asked.extension()
    );
    options.format = Some(format);
    ensure!(
        options.partition_by.is_empty() || options.partition_by == settings.partition_by,
        "it is partitioned by [{}], not by [{}]",
        settings.partition_by.join(", "),
        options.partition_by.join(", ")
    );
    options.partition_by = settings.partition_by;

    let mut stored = WriteOptions::default();
    settings.encodings.iter().try_for_each(|(option, text)| stored.set(option, text))?;
    let given = &options.encodings.rules;
    stored.encodings.rules.retain(|(pattern, _)| {
        let applies =
            columns.fields().iter().any(|field| Encodings::matches(pattern, field.name()));
        applies && given.iter().all(|(own, _)| own != pattern)
    });
    options.encodings.rules.splice(..0, stored.encodings.rules);
    Ok(())
}

/// Keys that another writer has left without a type stay so, since a later value may not fit ours.
pub(super) fn follow_keys<'a>(
    files: impl Iterator<Item = &'a SchemaRef>,
    options: &mut WriteOptions,
) {
    let mut files = files.peekable();
    options.untyped_keys = files.peek().is_some()
        && !files.any(|file| hive::may_have_typed_keys(file, &options.partition_by));
}

/// Makes tensors of the lists among `columns` that the table has as tensors.
pub(super) fn follow_shapes<'a>(
    files: impl Iterator<Item = &'a SchemaRef>,
    columns: &Schema,
    options: &mut WriteOptions,
) -> Result<()> {
    for stored in files.flat_map(|file| file.fields()) {
        if let Some(shape) = declared_shape(stored)?
            && let Ok(given) = columns.field_with_name(stored.name())
            && declared_shape(given)?.is_none()
            && (shape.len() > 1 || unify(stored, given).is_none())
            && options.shapes.iter().all(|(name, _)| name != stored.name())
        {
            options.shapes.push((stored.name().clone(), shape));
        }
    }
    Ok(())
}
