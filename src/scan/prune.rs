//! Ruling out rows without reading them: by zone maps, and by searching sorted columns.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, BooleanArray, UInt32Array, UInt64Array, make_comparator};
use arrow::compute::{cast, sort};
use arrow::datatypes::SchemaRef;
use datafusion::common::pruning::PruningStatistics;
use datafusion::common::stats::Precision;
use datafusion::common::{Column, ColumnStatistics, ScalarValue};
use datafusion::physical_expr::conjunction;
use datafusion::physical_expr::utils::{Guarantee, LiteralGuarantee};
use datafusion::physical_optimizer::pruning::{PruningPredicate, PruningPredicateBuilder};

use super::evaluate::Expr;
use super::prunable;
use crate::Result;
use crate::dataset::{Dataset, Fragment, Rows};
use crate::table::{Selection, ZoneStats};

/// A column that must equal one of `values`, which are sorted.
struct Lookup {
    column: usize,
    values: ArrayRef,
}

pub(super) struct Pruner {
    schema: SchemaRef,
    predicate: Option<PruningPredicate>,
    lookups: Vec<Lookup>,
}

/// The first index below `len` for which `is_before` is false.
fn partition_point(len: usize, is_before: impl Fn(usize) -> bool) -> usize {
    let (mut low, mut high) = (0, len);
    while low < high {
        let middle = low.midpoint(high);
        (low, high) = if is_before(middle) { (middle + 1, high) } else { (low, middle) };
    }
    low
}

impl Pruner {
    pub fn new(filters: &[Expr], schema: &SchemaRef) -> Self {
        let filter = &conjunction(prunable::conditions(filters, schema));
        // Lists of values are looked up here, where their length costs little.
        let builder = PruningPredicateBuilder::new().with_file_schema(Arc::clone(schema));
        let predicate =
            builder.try_build(Arc::clone(filter)).ok().filter(|predicate| !predicate.always_true());
        let lookup = |guarantee: LiteralGuarantee| {
            let column = schema
                .index_of(guarantee.column.name())
                .ok()
                .filter(|_| guarantee.guarantee == Guarantee::In)?;
            let values = sort(&ScalarValue::iter_to_array(guarantee.literals).ok()?, None).ok()?;
            // Equal floats can sort apart, as the two zeros do.
            let exact = values.data_type() == schema.field(column).data_type()
                && !values.data_type().is_floating();
            (exact && values.logical_null_count() == 0).then_some(Lookup { column, values })
        };
        Self {
            schema: Arc::clone(schema),
            predicate,
            lookups: LiteralGuarantee::analyze(filter).into_iter().filter_map(lookup).collect(),
        }
    }

    /// For each zone, whether it may hold a row that passes.
    pub fn keep(&self, fragment: &dyn Fragment) -> Vec<bool> {
        let zones = Zones {
            schema: &self.schema,
            fragment,
            rows: fragment.zones().iter().map(|zone| zone.end - zone.start).collect(),
        };
        let kept = self.predicate.as_ref().and_then(|predicate| predicate.prune(&zones).ok());
        let mut kept = kept.unwrap_or_else(|| vec![true; zones.rows.len()]);
        for Lookup { column, values } in &self.lookups {
            let Some(ZoneStats { min, max, .. }) = fragment.zone_stats(*column) else { continue };
            let compare = |bounds: &ArrayRef| {
                make_comparator(values, &cast(bounds, values.data_type())?, Default::default())
            };
            let (Ok(to_min), Ok(to_max)) = (compare(&min), compare(&max)) else { continue };
            for (zone, keep) in kept
                .iter_mut()
                .enumerate()
                .filter(|(zone, _)| min.is_valid(*zone) && max.is_valid(*zone))
            {
                let first = partition_point(values.len(), |value| to_min(value, zone).is_lt());
                *keep &= first < values.len() && to_max(first, zone).is_le();
            }
        }
        kept
    }

    /// Narrows a whole span of rows to those that a search of a sorted column finds.
    pub fn search(
        &self,
        fragment: &dyn Fragment,
        rows: &dyn Rows,
        all: Selection,
    ) -> Result<Selection> {
        let Some(Lookup { column, values }) =
            self.lookups.iter().find(|lookup| fragment.is_sorted(lookup.column))
        else {
            return Ok(all);
        };
        let keys = rows.read(*column, &all)?;
        let (compare, mut picked) =
            (make_comparator(&keys, values, Default::default())?, Vec::new());
        let first = partition_point(values.len(), |value| compare(0, value).is_gt());
        for value in
            (first..values.len()).take_while(|&value| compare(keys.len() - 1, value).is_ge())
        {
            let start = partition_point(keys.len(), |row| compare(row, value).is_lt());
            picked.extend(
                (start..keys.len())
                    .take_while(|&row| compare(row, value).is_eq())
                    .map(|row| row as u32),
            );
        }
        Ok(Selection { span: all.span, picked: Some(UInt32Array::from(picked)) })
    }
}

struct Zones<'a> {
    schema: &'a SchemaRef,
    fragment: &'a dyn Fragment,
    rows: UInt64Array,
}

impl Zones<'_> {
    fn stats(&self, column: &Column) -> Option<ZoneStats> {
        self.fragment.zone_stats(self.schema.index_of(column.name()).ok()?)
    }
}

impl PruningStatistics for Zones<'_> {
    fn min_values(&self, column: &Column) -> Option<ArrayRef> {
        Some(self.stats(column)?.min)
    }

    fn max_values(&self, column: &Column) -> Option<ArrayRef> {
        Some(self.stats(column)?.max)
    }

    fn num_containers(&self) -> usize {
        self.rows.len()
    }

    fn null_counts(&self, column: &Column) -> Option<ArrayRef> {
        Some(Arc::new(self.stats(column)?.nulls))
    }

    fn row_counts(&self) -> Option<ArrayRef> {
        self.fragment.rows().map(|_| Arc::new(self.rows.clone()) as ArrayRef)
    }

    fn contained(&self, _: &Column, _: &HashSet<ScalarValue>) -> Option<BooleanArray> {
        None
    }
}

/// What exact zone maps prove about a whole column.
pub(crate) fn column_statistics(dataset: &Dataset, column: usize) -> Option<ColumnStatistics> {
    let (mut bounds, mut nulls, mut known) = (Vec::new(), 0, true);
    for fragment in dataset.fragments.iter().filter(|fragment| fragment.rows() != Some(0)) {
        let stats = fragment
            .zone_stats(column)
            .filter(|stats| stats.exact && stats.nulls.null_count() == 0)?;
        let is_known = |(zone, rows): (usize, std::ops::Range<u64>)| {
            stats.min.is_valid(zone) || stats.nulls.value(zone) == rows.end - rows.start
        };
        known &= fragment.zones().into_iter().enumerate().all(is_known);
        for (&count, rows) in stats.nulls.values().iter().zip(fragment.zones()) {
            // DataFusion would subtract a damaged count from the rows.
            nulls += (count <= rows.end - rows.start).then_some(count as usize)?;
        }
        bounds.extend([stats.min, stats.max]);
    }
    let bounds =
        arrow::compute::concat(&bounds.iter().map(AsRef::as_ref).collect::<Vec<_>>()).ok()?;
    let extreme = |descending| {
        let options = arrow::compute::SortOptions { descending, nulls_first: false };
        let first = arrow::compute::sort_limit(&bounds, Some(options), Some(1)).ok()?;
        let same_type = first.data_type() == dataset.schema.field(column).data_type();
        ScalarValue::try_from_array(&first, 0)
            .ok()
            .filter(|value| known && same_type && !value.is_null())
    };
    let [min_value, max_value] = [false, true]
        .map(|descending| extreme(descending).map_or(Precision::Absent, Precision::Exact));
    Some(ColumnStatistics {
        null_count: Precision::Exact(nulls),
        min_value,
        max_value,
        ..ColumnStatistics::new_unknown()
    })
}

/// Whether the column ascends through every file and from each file to the next.
pub(crate) fn is_sorted(dataset: &Dataset, column: usize) -> bool {
    let mut last: Option<ArrayRef> = None;
    dataset.fragments.iter().filter(|fragment| fragment.rows() != Some(0)).all(|fragment| {
        let Some(stats) = fragment.is_sorted(column).then(|| fragment.zone_stats(column)).flatten()
        else {
            return false;
        };
        last.replace(stats.max).is_none_or(|max| {
            make_comparator(&max, &stats.min, Default::default())
                .is_ok_and(|compare| compare(max.len() - 1, 0).is_le())
        })
    })
}
