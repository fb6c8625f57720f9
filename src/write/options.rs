use std::collections::HashMap;
use std::path::PathBuf;

use hry_core::ElementType;
use hry_core::encode::Encoding;
use hry_core::values::ValueType;

use crate::error::{ensure, invalid};
use crate::mapping::tensor_type::leaf_type;
use crate::mapping::values::value_type;
use crate::runtime::Budget;
use crate::{Encodings, Format, Result, Storage};

/// How the names of the settings of object stores start.
const STORES: [&str; 3] = ["aws", "azure", "google"];

/// How data is written, by `convert` and by `COPY`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct WriteOptions {
    /// Replace the data that is at the destination.
    pub overwrite: bool,
    /// Add to the rows of a directory, in its format, partitions, casts and quantization.
    pub append: bool,
    /// The format, if the destination's extension does not give it.
    pub format: Option<Format>,
    /// Columns to make into tensor columns, each with its shape.
    pub shapes: Vec<(String, Vec<usize>)>,
    /// Columns or tensors to cast or quantize.
    pub encodings: Encodings,
    /// The types that columns had before they became Arrow. They are stored so again, unless
    /// `encodings` says otherwise or the format lacks the type.
    pub narrow_types: Vec<(String, ElementType)>,
    /// Columns whose values become Hive directories.
    pub partition_by: Vec<String>,
    /// The most bytes of values in one part of a directory.
    pub max_file_size: u64,
    /// Where to keep what does not fit in memory. By default, beside a local destination.
    pub temp_dir: Option<PathBuf>,
    /// Whether parts leave out the types of their partition keys, as those of other writers do.
    pub(crate) untyped_keys: bool,
    /// Whether SQL gave settings for the object store with them, which stay in this process.
    pub(crate) has_storage_options: bool,
    pub(crate) budget: Budget,
}

impl Default for WriteOptions {
    fn default() -> Self {
        Self {
            overwrite: false,
            append: false,
            format: None,
            shapes: Vec::new(),
            encodings: Encodings::default(),
            narrow_types: Vec::new(),
            partition_by: Vec::new(),
            max_file_size: 1 << 30,
            temp_dir: None,
            untyped_keys: false,
            has_storage_options: false,
            budget: Budget::default(),
        }
    }
}

impl WriteOptions {
    /// Sets an option from text, as the command line and SQL spell it: `shape`, `cast` and
    /// `quantize` take `COLUMN=VALUE`, and each call adds to them.
    pub fn set(&mut self, option: &str, text: &str) -> Result<()> {
        let unreadable = |what: &str| invalid!("{option} takes {what}, not `{text}`");
        // Both a name and a quantization may contain `=`, so the first split that parses counts.
        fn assignment<T, E: Into<crate::Error>>(
            text: &str,
            parse: impl Fn(&str) -> Result<T, E>,
        ) -> Option<Result<(String, T)>> {
            let splits = text.match_indices('=').map(|(at, _)| {
                parse(&text[at + 1..])
                    .map(|value| (text[..at].to_owned(), value))
                    .map_err(Into::into)
            });
            splits.reduce(|first, next| first.or_else(|error| next.map_err(|_| error)))
        }
        match option {
            "shape" => {
                let sizes = |sizes: &str| {
                    sizes
                        .split(',')
                        .map(|size| size.trim().parse().map_err(|_| unreadable("COLUMN=3,32,32")))
                        .collect()
                };
                self.shapes
                    .push(assignment(text, sizes).ok_or_else(|| unreadable("COLUMN=3,32,32"))??);
            }
            "cast" | "quantize" => {
                let encoding = |value: &str| {
                    if option == "cast" {
                        value.parse().map(Encoding::Cast)
                    } else {
                        value.parse().map(Encoding::Quantize)
                    }
                };
                let (name, encoding) = assignment(text, encoding).ok_or_else(|| {
                    unreadable(if option == "cast" { "COLUMN=TYPE" } else { "COLUMN=SCHEME" })
                })??;
                self.encodings.push(name, encoding);
            }
            "overwrite" => {
                self.overwrite =
                    text.to_lowercase().parse().map_err(|_| unreadable("true or false"))?
            }
            "append" => {
                self.append =
                    text.to_lowercase().parse().map_err(|_| unreadable("true or false"))?
            }
            "max_file_size" => {
                self.max_file_size = text
                    .parse::<bytesize::ByteSize>()
                    .map_err(|_| unreadable("a size such as 1GiB"))?
                    .0
            }
            "temp_dir" => self.temp_dir = Some(text.into()),
            _ => {
                return Err(invalid!(
                    "unknown option `{option}`; use overwrite, append, shape, cast, quantize, max_file_size or temp_dir"
                ));
            }
        }
        Ok(())
    }

    /// Fails if rows written with these options would not read back as `schema`.
    pub(crate) fn check_keeps(&self, schema: &arrow::datatypes::Schema) -> Result<()> {
        ensure!(
            self.shapes.is_empty(),
            "a table's columns keep their shapes; use the option `shape` with COPY"
        );
        for field in schema.fields() {
            let leaf = leaf_type(field.data_type());
            let stored = match self.encodings.find(field.name(), leaf.is_floating(), usize::MAX) {
                Some((Encoding::Cast(target), _)) => target.value_type(),
                Some((Encoding::Quantize(_), _)) => Some(ValueType::F32),
                None => continue,
            };
            ensure!(
                stored == value_type(leaf),
                "the table's options would change the type of column `{}`, which is {leaf}",
                field.name()
            );
        }
        Ok(())
    }

    /// Reads `OPTIONS (…)`. Keys such as `aws.region` go to the storage, and `;` separates columns.
    pub(crate) fn from_sql(
        storage: &Storage,
        given: &HashMap<String, String>,
    ) -> Result<(Storage, Self)> {
        let (mut storage, mut options) = (storage.clone(), Self::default());
        for (key, value) in given {
            match key.strip_prefix("format.") {
                Some(option @ ("shape" | "cast" | "quantize")) => {
                    value.split(';').try_for_each(|part| options.set(option, part.trim()))?
                }
                Some(option) => options.set(option, value)?,
                None if !STORES.iter().any(|store| key.starts_with(store)) => {
                    options.set(key, value)?
                }
                None => {
                    (storage, options.has_storage_options) = (storage.with_option(key, value), true)
                }
            }
        }
        Ok((storage, options))
    }
}
