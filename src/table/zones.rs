//! Zone maps: exact bounds and counts for each range of rows of each scalar column.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, ArrowNumericType, AsArray, BooleanArray, LargeStringArray, PrimitiveArray,
    RecordBatch, UInt64Array, make_comparator,
};
use arrow::array::{downcast_primitive_array, downcast_temporal_array};
use arrow::compute::{self, cast, concat, nullif};
use arrow::datatypes::{DataType, Float64Type, Schema, UInt64Type};

use crate::Result;

const FIRST_ZONE_ROWS: u64 = 8192;
/// Zones are joined in pairs to keep a file to about this many over all its columns.
const MAX_CELLS: usize = 4096;
const MIN_ZONES: usize = 16;
/// Longer strings are cut to bounds that are no longer values.
const MAX_STRING_CHARS: usize = 48;

/// What is known about one column in each zone. A null is unknown.
#[derive(Clone, Debug)]
pub(crate) struct ZoneStats {
    pub min: ArrayRef,
    pub max: ArrayRef,
    pub nulls: UInt64Array,
    /// Whether every bound that is known is a value of the column.
    pub exact: bool,
}

impl ZoneStats {
    pub(super) fn read(maps: &RecordBatch, column: usize) -> Option<Self> {
        // The maps are in the order of their columns, of which there may be thousands.
        let fields = maps.schema_ref().fields();
        let number = |name: &str| name.split_once('.').and_then(|(number, _)| number.parse().ok());
        let first = fields.partition_point(|field| number(field.name()) < Some(column));
        let part = |part: &str| {
            let name = format!("{column}.{part}");
            let offset = fields[first..].iter().take(4).position(|field| *field.name() == name)?;
            Some(maps.column(first + offset))
        };
        // NaN sorts outside every bound, on the side of its sign.
        let has_nan =
            BooleanArray::from_unary(part("nans")?.as_primitive_opt::<UInt64Type>()?, |nans| {
                nans > 0
            });
        let (min, max) =
            (nullif(part("min")?, &has_nan).ok()?, nullif(part("max")?, &has_nan).ok()?);
        let exact = !min.data_type().is_string();
        Some(Self { min, max, nulls: part("nulls")?.as_primitive_opt()?.clone(), exact })
    }
}

#[derive(Clone)]
struct Zone {
    /// The least and greatest value, NaN aside.
    bounds: ArrayRef,
    nulls: u64,
    nans: u64,
}

impl Zone {
    fn of(array: &ArrayRef) -> Result<Option<Self>> {
        let nulls = array.logical_null_count() as u64;
        let mut values = match array.data_type() {
            DataType::Dictionary(_, values) if values.is_string() => {
                cast(array, &DataType::LargeUtf8)?
            }
            data_type if data_type.is_string() => cast(array, &DataType::LargeUtf8)?,
            DataType::Interval(_) => return Ok(None),
            _ => Arc::clone(array),
        };
        if array.data_type().is_floating() {
            let is_nan = BooleanArray::from_unary(
                cast(array, &DataType::Float64)?.as_primitive::<Float64Type>(),
                f64::is_nan,
            );
            values = if is_nan.true_count() > 0 { nullif(array, &is_nan)? } else { values };
        }
        Ok(bounds(&values).map(|bounds| Self {
            bounds,
            nulls,
            nans: values.logical_null_count() as u64 - nulls,
        }))
    }

    fn merge(&mut self, other: &Self) -> Result<()> {
        self.bounds = bounds(&concat(&[&self.bounds, &other.bounds])?)
            .unwrap_or_else(|| Arc::clone(&self.bounds));
        self.nulls += other.nulls;
        self.nans += other.nans;
        Ok(())
    }
}

fn bounds(values: &ArrayRef) -> Option<ArrayRef> {
    fn primitive<T: ArrowNumericType>(values: &PrimitiveArray<T>) -> ArrayRef {
        let bounds = PrimitiveArray::<T>::from_iter([compute::min(values), compute::max(values)]);
        Arc::new(bounds.with_data_type(values.data_type().clone()))
    }
    Some(downcast_primitive_array!(
        values => primitive(values),
        DataType::Boolean => {
            let flags = values.as_boolean();
            Arc::new(BooleanArray::from(vec![compute::min_boolean(flags), compute::max_boolean(flags)]))
        }
        DataType::LargeUtf8 => {
            let strings = values.as_string::<i64>();
            let lower = compute::min_string(strings).map(|least| least.chars().take(MAX_STRING_CHARS).collect());
            Arc::new(LargeStringArray::from(vec![lower, compute::max_string(strings).map(upper_bound)]))
        }
        _ => return None,
    ))
}

/// A short string that is not less than `greatest`.
fn upper_bound(greatest: &str) -> String {
    match greatest.char_indices().skip(MAX_STRING_CHARS).find(|&(_, next)| next != char::MAX) {
        Some((cut, _)) => format!("{}{}", &greatest[..cut], char::MAX),
        None => greatest.to_owned(),
    }
}

fn ascends(array: &ArrayRef) -> bool {
    array.null_count() == 0
        && arrow::array::downcast_integer_array!(
            array => array.values().is_sorted(),
            _ => downcast_temporal_array!(array => array.values().is_sorted(), _ => false),
        )
}

struct ColumnZones {
    index: usize,
    zones: Vec<Zone>,
    sorted: bool,
}

pub(super) struct ZoneBuilder {
    columns: Vec<ColumnZones>,
    rows: u64,
    pub zone_rows: u64,
}

impl ZoneBuilder {
    /// Maps every column of a suitable type for which `wanted` holds.
    pub fn new(schema: &Schema, wanted: impl Fn(usize) -> bool) -> Self {
        let suits = |&index: &usize| {
            let data_type = schema.field(index).data_type();
            wanted(index)
                && !data_type.is_nested()
                && matches!(Zone::of(&arrow::array::new_empty_array(data_type)), Ok(Some(_)))
        };
        let column = |index| ColumnZones { index, zones: Vec::new(), sorted: true };
        Self {
            columns: (0..schema.fields().len()).filter(suits).map(column).collect(),
            rows: 0,
            zone_rows: FIRST_ZONE_ROWS,
        }
    }

    pub fn append(&mut self, batch: &RecordBatch) -> Result<()> {
        let max_zones =
            (MAX_CELLS / self.columns.len().max(1)).max(MIN_ZONES).next_multiple_of(2) as u64;
        let mut done = 0;
        while done < batch.num_rows() {
            if self.rows == max_zones * self.zone_rows {
                self.join_pairs()?;
            }
            let filled = self.rows % self.zone_rows;
            let count = ((self.zone_rows - filled) as usize).min(batch.num_rows() - done);
            for ColumnZones { index, zones, sorted } in &mut self.columns {
                let values = batch.column(*index).slice(done, count);
                let Some(zone) = Zone::of(&values)? else { continue };
                let follows = |last: &Zone| {
                    make_comparator(&last.bounds, &zone.bounds, Default::default())
                        .is_ok_and(|cmp| cmp(1, 0).is_le())
                };
                *sorted = *sorted && ascends(&values) && zones.last().is_none_or(follows);
                match zones.last_mut().filter(|_| filled > 0) {
                    Some(last) => last.merge(&zone)?,
                    None => zones.push(zone),
                }
            }
            done += count;
            self.rows += count as u64;
        }
        Ok(())
    }

    fn join_pairs(&mut self) -> Result<()> {
        for column in &mut self.columns {
            let join = |pair: &mut [Zone]| {
                let mut joined = pair[0].clone();
                joined.merge(&pair[1]).map(|()| joined)
            };
            column.zones = column.zones.chunks_exact_mut(2).map(join).collect::<Result<_>>()?;
        }
        self.zone_rows *= 2;
        Ok(())
    }

    /// The columns that ascend and have no nulls.
    pub fn sorted(&self) -> Vec<usize> {
        self.columns
            .iter()
            .filter(|column| column.sorted && self.rows > 0)
            .map(|column| column.index)
            .collect()
    }

    /// One row for each zone, and four columns for each column that is mapped.
    pub fn finish(&self) -> Result<Option<RecordBatch>> {
        let mut arrays = Vec::new();
        for ColumnZones { index, zones, .. } in self.columns.iter().filter(|_| self.rows > 0) {
            let bound = |side| {
                let bounds: Vec<_> = zones.iter().map(|zone| zone.bounds.slice(side, 1)).collect();
                concat(&bounds.iter().map(AsRef::as_ref).collect::<Vec<_>>())
            };
            let count = |of: fn(&Zone) -> u64| {
                Arc::new(UInt64Array::from_iter_values(zones.iter().map(of))) as ArrayRef
            };
            let parts = [
                ("min", bound(0)?),
                ("max", bound(1)?),
                ("nulls", count(|z| z.nulls)),
                ("nans", count(|z| z.nans)),
            ];
            arrays.extend(parts.map(|(part, array)| (format!("{index}.{part}"), array)));
        }
        Ok((!arrays.is_empty()).then(|| RecordBatch::try_from_iter(arrays)).transpose()?)
    }
}
