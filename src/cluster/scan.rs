//! A scan that is dealt out in shares, one for each partition.
//!
//! The shares are the rows of an in-memory input. Ballista cuts such an input down to each task's
//! partitions, so a task learns of its own files only, and no row is read twice.

use std::fmt;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, StringArray, UInt64Array};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeIterator, TreeNodeRecursion};
use datafusion::common::{Result, Statistics};
use datafusion::config::ConfigOptions;
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::metrics::{
    BaselineMetrics, ExecutionPlanMetricsSet, MetricsSet, RecordOutput,
};
use datafusion::physical_plan::statistics::{StatisticsArgs, StatisticsContext};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};
use futures::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};

use super::Plan;
use super::partitions::same_partitions;
use crate::dataset::OpenFiles;
use crate::dataset::{self, View, catalog};
use crate::scan::{Part, ReadPlan, Scan, Span, Top};
use crate::sql::blocking;
use crate::sql::exec::ScanExec;
use crate::store::portable::PortableObject;
use crate::{Error, Storage};

type Expr = Arc<dyn PhysicalExpr>;

/// About a gigabyte. A larger scan has more shares than the session's `target_partitions`.
const MAX_SHARE_PARTS: usize = 128;

/// Consecutive rows of a dataset.
#[derive(Serialize, Deserialize)]
struct Share {
    number: u64,
    files: Vec<SharedFile>,
}

#[derive(Serialize, Deserialize)]
struct SharedFile {
    object: PortableObject,
    /// Its path below the dataset.
    relative: String,
    span: Span,
}

/// All of a scan but its files, schemas and expressions.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct ScanSettings {
    name: String,
    /// The tensors to read as rows, unless this is the catalog.
    names: Option<Vec<String>>,
    limit: Option<usize>,
    /// The output that a top-k sorts by, its `k`, and whether it descends.
    top: Option<(usize, usize, bool)>,
    pushdown: bool,
    verify_checksums: bool,
    /// Whether a last column holds the number of the share, by which source order is restored.
    numbered: bool,
}

#[derive(Clone, Debug)]
pub(super) struct SharedScan {
    pub settings: ScanSettings,
    pub dataset_schema: SchemaRef,
    pub filters: Vec<Expr>,
    pub exprs: Vec<Expr>,
    pub schema: SchemaRef,
    pub storage: Storage,
    /// Only the client knows them.
    pub statistics: Option<Arc<Statistics>>,
}

#[derive(Debug)]
pub(super) struct SharedScanExec {
    pub scan: Arc<SharedScan>,
    shares: Plan,
    properties: Arc<PlanProperties>,
    metrics: ExecutionPlanMetricsSet,
}

impl SharedScan {
    pub fn plan(self, shares: Plan) -> Plan {
        let number =
            self.settings.numbered.then(|| Field::new("hry.share", DataType::UInt64, false).into());
        let fields: Vec<_> = self.schema.fields().iter().cloned().chain(number).collect();
        let schema = Schema::new_with_metadata(fields, self.schema.metadata().clone());
        let properties = same_partitions(schema.into(), &shares);
        Arc::new(SharedScanExec {
            scan: self.into(),
            shares,
            properties,
            metrics: ExecutionPlanMetricsSet::new(),
        })
    }

    fn open(&self, share: Share) -> crate::Result<Scan> {
        let ScanSettings { name, names, limit, pushdown, verify_checksums, .. } = &self.settings;
        let find =
            |file: &SharedFile| Ok((file.relative.clone(), file.object.find(&self.storage)?));
        let objects = share.files.iter().map(find).collect::<crate::Result<_>>()?;
        // As with one file, shards are not put in order again: the client has done that.
        let files = OpenFiles::of_objects(&self.storage, objects, true)?;
        let dataset = match names {
            Some(names) => dataset::rows(name, &files, names, Some(&self.dataset_schema))?,
            None => catalog::dataset(name, catalog::tensor_files(&files)?, false),
        };
        Ok(Scan {
            filters: self.filters.clone(),
            exprs: self.exprs.clone(),
            schema: Arc::clone(&self.schema),
            limit: *limit,
            top: self.settings.top.map(|(output, k, descending)| Top {
                key: Arc::clone(&self.exprs[output]),
                k,
                descending,
                nulls_first: false,
                recall: 1.0,
            }),
            pushdown: *pushdown,
            verify_checksums: *verify_checksums,
            spans: Some(share.files.into_iter().map(|file| file.span).collect()),
            ..Scan::new(dataset.into(), Some(&[]))?
        })
    }
}

impl SharedScanExec {
    /// The same scan with a last column that gives the order of the shares.
    pub fn numbered(&self) -> Plan {
        let mut scan = SharedScan { statistics: None, ..SharedScan::clone(&self.scan) };
        scan.settings.numbered = true;
        scan.plan(Arc::clone(&self.shares))
    }
}

/// Replaces each scan with a shared one.
#[derive(Debug)]
pub(super) struct ShareScans(pub Storage);

fn shares(scan: &Scan, target: usize) -> crate::Result<Vec<Share>> {
    let parts = ReadPlan::of(scan).parts;
    let count = target.min(parts.len()).max(parts.len().div_ceil(MAX_SHARE_PARTS)).max(1);
    let first_addresses = scan.dataset.first_addresses();
    let file = |parts: &[Part]| {
        let fragment = parts[0].fragment;
        let relative = match &scan.dataset.view {
            View::Rows { relative_paths, .. } => relative_paths[fragment].clone(),
            View::Catalog | View::Metadata => String::new(),
        };
        Ok(SharedFile {
            object: PortableObject::of(scan.dataset.fragments[fragment].object())?,
            relative,
            span: Span {
                rows: parts[0].rows.start..parts[parts.len() - 1].rows.end,
                first_address: first_addresses[fragment],
            },
        })
    };
    let share = |number: usize| {
        let own = &parts[number * parts.len() / count..(number + 1) * parts.len() / count];
        Ok(Share {
            number: number as u64,
            files: own
                .chunk_by(|a, b| a.fragment == b.fragment)
                .map(file)
                .collect::<crate::Result<_>>()?,
        })
    };
    (0..count).map(share).collect()
}

fn in_memory(scan: Scan) -> Result<Plan> {
    let schema = Arc::clone(&scan.schema);
    let batches = scan.start(Default::default())?.blocking().collect::<crate::Result<_>>()?;
    Ok(MemorySourceConfig::try_new_exec(&[batches], schema, None)?)
}

impl PhysicalOptimizerRule for ShareScans {
    fn name(&self) -> &str {
        "hurray_share_scans"
    }

    fn schema_check(&self) -> bool {
        true
    }

    fn optimize(&self, plan: Plan, config: &ConfigOptions) -> Result<Plan> {
        let share = |node: Plan| {
            let Some(ScanExec { scan, .. }) = node.downcast_ref() else {
                return Ok(Transformed::no(node));
            };
            // The client has the footers already.
            if matches!(scan.dataset.view, View::Metadata) {
                return in_memory(scan.clone()).map(Transformed::yes);
            }
            let schema = Arc::new(Schema::new(vec![Field::new("share", DataType::Utf8, false)]));
            let mut partitions = Vec::new();
            for share in shares(scan, config.execution.target_partitions)? {
                let json =
                    StringArray::from(vec![serde_json::to_string(&share).map_err(Error::from)?]);
                partitions
                    .push(vec![RecordBatch::try_new(Arc::clone(&schema), vec![Arc::new(json)])?]);
            }
            let shared = SharedScan {
                settings: ScanSettings {
                    name: scan.dataset.name.clone(),
                    names: if let View::Rows { names, .. } = &scan.dataset.view {
                        Some(names.clone())
                    } else {
                        None
                    },
                    limit: scan.limit,
                    top: scan.top.as_ref().and_then(|top| {
                        let output =
                            scan.exprs.iter().position(|expr| *expr == Arc::clone(&top.key))?;
                        Some((output, top.k, top.descending))
                    }),
                    pushdown: scan.pushdown,
                    verify_checksums: scan.verify_checksums,
                    numbered: false,
                },
                dataset_schema: Arc::clone(&scan.dataset.schema),
                filters: scan.filters.clone(),
                exprs: scan.exprs.clone(),
                schema: Arc::clone(&scan.schema),
                storage: self.0.clone(),
                statistics: Some(
                    StatisticsContext::new().compute(node.as_ref(), &StatisticsArgs::new())?,
                ),
            };
            Ok(Transformed::yes(shared.plan(MemorySourceConfig::try_new_exec(
                &partitions,
                schema,
                None,
            )?)))
        };
        Ok(plan.transform_up(share)?.data)
    }
}

impl DisplayAs for SharedScanExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        let SharedScan { settings, exprs, filters, .. } = &*self.scan;
        let list =
            |exprs: &[Expr]| exprs.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
        write!(
            f,
            "{}: source={}, projection=[{}], filters=[{}]",
            self.name(),
            settings.name,
            list(exprs),
            list(filters)
        )
    }
}

impl ExecutionPlan for SharedScanExec {
    fn name(&self) -> &str {
        "HurraySharedScanExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Plan> {
        vec![&self.shares]
    }

    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        vec![false]
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Plan>) -> Result<Plan> {
        Ok(SharedScan::clone(&self.scan).plan(children.swap_remove(0)))
    }

    fn apply_expressions(
        &self,
        visit: &mut dyn FnMut(&Expr) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        self.scan.exprs.iter().chain(&self.scan.filters).apply_until_stop(visit)
    }

    fn statistics_from_inputs(
        &self,
        _: &[Arc<Statistics>],
        args: &StatisticsArgs,
    ) -> Result<Arc<Statistics>> {
        let whole = self.scan.statistics.clone().filter(|_| args.partition().is_none());
        Ok(whole.unwrap_or_else(|| Statistics::new_unknown(&self.schema()).into()))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let (scan, schema, baseline) =
            (Arc::clone(&self.scan), self.schema(), BaselineMetrics::new(&self.metrics, partition));
        let shares = self.shares.execute(partition, Arc::clone(&context))?.map_ok(|batch| {
            let parse = |json| Ok(serde_json::from_str::<Share>(json).map_err(Error::from)?);
            stream::iter(
                batch
                    .column(0)
                    .as_string::<i32>()
                    .iter()
                    .flatten()
                    .map(parse)
                    .collect::<Vec<Result<_>>>(),
            )
        });
        let read = move |share: Share| {
            let (scan, schema, context) =
                (Arc::clone(&scan), Arc::clone(&schema), Arc::clone(&context));
            async move {
                let number = scan.settings.numbered.then_some(share.number);
                let opened = blocking(move || scan.open(share)).await?;
                let label = move |batch: Result<RecordBatch>| {
                    let batch = batch?;
                    let Some(number) = number else { return Ok(batch) };
                    let numbers: ArrayRef =
                        Arc::new(UInt64Array::from_value(number, batch.num_rows()));
                    Ok(RecordBatch::try_new(
                        Arc::clone(&schema),
                        [batch.columns(), &[numbers]].concat(),
                    )?)
                };
                Result::<_>::Ok(ScanExec::plan(opened).execute(0, context)?.map(label))
            }
        };
        let batches = shares
            .try_flatten()
            .and_then(read)
            .try_flatten()
            .map_ok(move |batch| batch.record_output(&baseline));
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches)))
    }
}
