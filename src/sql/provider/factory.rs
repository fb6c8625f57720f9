//! Tables that SQL names by their paths.

use std::path::Path;
use std::sync::Arc;

use arrow::datatypes::{Schema, SchemaRef};
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider, TableProviderFactory, UrlTableFactory};
use datafusion::common::{Result, TableReference, plan_err};
use datafusion::datasource::dynamic_file::DynamicListTableFactory;
use datafusion::datasource::provider_as_source;
use datafusion::logical_expr::planner::{
    PlannedRelation, RelationPlanner, RelationPlannerContext, RelationPlanning,
};
use datafusion::logical_expr::{CreateExternalTable, LogicalPlanBuilder};
use datafusion::sql::sqlparser::ast::{ObjectName, ObjectNamePart, TableFactor};

use super::plans::follow_writes;
use super::{HurrayTable, Origin};
use crate::Storage;
use crate::runtime::workers::in_place;
use crate::sql::blocking;
use crate::write::WriteOptions;

/// Whether a table's name can only be a path. The catalog is not told which names were in quotes.
fn is_path(name: &str) -> bool {
    name.contains(['/', '.', '*']) || name == "-"
}

fn is_text(path: &str) -> bool {
    let lower = path.to_lowercase();
    [".csv", ".json", ".ndjson"].iter().any(|extension| lower.ends_with(extension))
        && !lower.ends_with(".index.json")
}

/// The word in `'train'`, if it names a file or directory. The catalog would take it for a table.
pub(in crate::sql) fn bare_path(name: &ObjectName) -> Option<&str> {
    let [ObjectNamePart::Identifier(word)] = &name.0[..] else { return None };
    let is_bare = word.quote_style == Some('\'') && !is_path(&word.value);
    (is_bare && Path::new(&word.value).exists()).then_some(&word.value)
}

/// DataFusion's own tables, for the paths of CSV and JSON files.
#[derive(Debug)]
pub(in crate::sql) struct TextFactory(pub DynamicListTableFactory);

#[async_trait]
impl UrlTableFactory for TextFactory {
    async fn try_new(&self, path: &str) -> Result<Option<Arc<dyn TableProvider>>> {
        if is_text(path) { self.0.try_new(path).await } else { Ok(None) }
    }
}

/// `FROM 'path'` and `CREATE EXTERNAL TABLE`.
#[derive(Debug)]
pub(in crate::sql) struct Factory(pub Storage);

fn open_path(storage: &Storage, path: &str) -> crate::Result<Arc<dyn TableProvider>> {
    Ok(Arc::new(HurrayTable::open(storage.clone(), path, None, WriteOptions::default())?))
}

#[async_trait]
impl UrlTableFactory for Factory {
    async fn try_new(&self, path: &str) -> Result<Option<Arc<dyn TableProvider>>> {
        crate::store::refuse_secrets(path)?;
        if is_text(path) || !is_path(path) {
            return Ok(None);
        }
        let storage = self.0.clone();
        let path = path.to_owned();
        blocking(move || open_path(&storage, &path)).await.map(Some)
    }
}

impl RelationPlanner for Factory {
    fn plan_relation(
        &self,
        relation: TableFactor,
        context: &mut dyn RelationPlannerContext,
    ) -> Result<RelationPlanning> {
        if let TableFactor::Table { name, alias, args: None, .. } = &relation {
            if let Some(path) = bare_path(name) {
                let source = provider_as_source(in_place(|| open_path(&self.0, path))?);
                let plan =
                    LogicalPlanBuilder::scan(TableReference::bare(path), source, None)?.build()?;
                return Ok(RelationPlanning::Planned(
                    PlannedRelation::new(plan, alias.clone()).into(),
                ));
            }
            let name = context.object_name_to_table_reference(name.clone())?;
            if let Ok(table) = context.context_provider().get_table_source(name)
                && let Some(view) = table.get_logical_plan()
            {
                follow_writes(&view)?;
            }
        }
        Ok(RelationPlanning::Original(relation.into()))
    }
}

#[async_trait]
impl TableProviderFactory for Factory {
    async fn create(
        &self,
        _: &dyn Session,
        command: &CreateExternalTable,
    ) -> Result<Arc<dyn TableProvider>> {
        let [path] = &command.locations[..] else {
            return plan_err!("a table has one LOCATION; a glob can name several files");
        };
        let (storage, mut options) = WriteOptions::from_sql(&self.0, &command.options)?;
        if options.overwrite || options.append {
            return plan_err!(
                "a table takes no option `overwrite` or `append`; use INSERT OVERWRITE or INSERT INTO"
            );
        }
        options.format = Some(command.file_type.parse()?);
        options.partition_by.clone_from(&command.table_partition_cols);
        let schema: Option<SchemaRef> = Some(command.schema.as_arrow())
            .filter(|schema| schema.fields().len() > options.partition_by.len())
            .map(|schema| Schema::clone(schema).into());
        let is_inferred = schema.is_none();
        let path = path.clone();
        let mut table =
            blocking(move || HurrayTable::open(storage, &path, schema.as_ref(), options)).await?;
        let schema = &table.dataset.schema;
        if let Some(Origin { options: Some(options), .. }) = &mut table.origin {
            options.check_keeps(schema)?;
            for key in options.partition_by.iter_mut().filter(|key| schema.index_of(key).is_err()) {
                let mut alike =
                    schema.fields().iter().filter(|field| field.name().eq_ignore_ascii_case(key));
                match (alike.next(), alike.next()) {
                    (Some(field), None) => key.clone_from(field.name()),
                    _ => return plan_err!("PARTITIONED BY names `{key}`, which is no column"),
                }
            }
        }
        if is_inferred {
            table = table.lasting();
        }
        table.follows_writes = true.into();
        table.defaults.clone_from(&command.column_defaults);
        Ok(Arc::new(table))
    }
}
