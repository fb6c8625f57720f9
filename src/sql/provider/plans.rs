//! Our tables within a logical plan.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use datafusion::catalog::TableProvider;
use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNodeRecursion};
use datafusion::datasource::listing::ListingTable;
use datafusion::datasource::{provider_as_source, source_as_provider};
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder};

use super::HurrayTable;
use crate::store::Object;
use crate::{Storage, dataset};

fn for_each_table(plan: &LogicalPlan, mut visit: impl FnMut(&dyn TableProvider)) -> Result<()> {
    plan.apply_with_subqueries(|node| {
        if let LogicalPlan::TableScan(scan) = node
            && let Ok(provider) = source_as_provider(&scan.source)
        {
            visit(&*provider);
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(())
}

/// Makes the tables of a plan that is kept, as a view's is, show what is written later.
pub(super) fn follow_writes(plan: &LogicalPlan) -> Result<()> {
    for_each_table(plan, |provider| {
        if let Some(table) = provider.downcast_ref::<HurrayTable>() {
            table.follows_writes.store(true, Relaxed);
        }
    })
}

/// [`follow_writes`], for a plan that may still change: its columns then also allow for later NULLs.
pub(in crate::sql) fn with_lasting_tables(plan: LogicalPlan) -> Result<LogicalPlan> {
    let replace_table = |node| {
        let LogicalPlan::TableScan(scan) = &node else {
            return node.recompute_schema().map(Transformed::yes);
        };
        let provider = source_as_provider(&scan.source).ok();
        let table = provider.as_ref().and_then(|provider| provider.downcast_ref::<HurrayTable>());
        let Some(table) = table.filter(|table| !table.follows_writes.load(Relaxed)) else {
            return Ok(Transformed::no(node));
        };
        let source = provider_as_source(Arc::new(table.lasting()));
        let lasting = LogicalPlanBuilder::scan_with_filters(
            scan.table_name.clone(),
            source,
            scan.projection.clone(),
            scan.filters.clone(),
        );
        lasting?.build().map(Transformed::yes)
    };
    Ok(plan.transform_up_with_subqueries(replace_table)?.data)
}

/// Whether `plan` reads the table at `path`.
pub(in crate::sql) fn reads_table(plan: &LogicalPlan, path: &str) -> Result<bool> {
    let mut found = false;
    for_each_table(plan, |provider| {
        let table = provider.downcast_ref::<HurrayTable>();
        found |= table.is_some_and(|table| Path::new(table.path()) == Path::new(path));
    })?;
    Ok(found)
}

/// The files that a plan reads, taken before the optimizer can remove a scan.
pub(in crate::sql) fn sources(plan: &LogicalPlan, storage: &Storage) -> Result<Vec<Arc<Object>>> {
    // What cannot be listed fails the query later, or holds nothing to replace.
    let listed = |storage: &Storage, path: &str| {
        let files = dataset::list(storage, path).map(|listing| listing.files).unwrap_or_default();
        files.into_iter().map(|file| file.object)
    };
    let mut objects = Vec::new();
    for_each_table(plan, |provider| {
        if let Some(table) = provider.downcast_ref::<HurrayTable>() {
            objects.extend(table.dataset.objects());
            if let Some(origin) =
                table.origin.as_ref().filter(|_| table.follows_writes.load(Relaxed))
            {
                objects.extend(listed(&origin.storage, &table.dataset.name));
            }
        } else if let Some(table) = provider.downcast_ref::<ListingTable>() {
            let extension = &table.options().file_extension;
            for url in table.table_paths() {
                let path =
                    url.get_url().to_file_path().map(|path| path.to_string_lossy().into_owned());
                let files = listed(storage, path.as_deref().unwrap_or(url.as_str()));
                objects.extend(files.filter(|file| {
                    !url.is_collection() || file.location.as_str().ends_with(extension)
                }));
            }
        }
    })?;
    Ok(objects)
}
