//! The table functions.

use std::sync::Arc;

use datafusion::catalog::{TableFunctionArgs, TableFunctionImpl, TableProvider};
use datafusion::common::{Result, plan_err};

use super::{HurrayTable, Origin, PREFERRED, View};
use crate::dataset::DataFiles;
use crate::dataset::catalog;
use crate::runtime::retry::retrying;
use crate::runtime::workers::in_place;
use crate::{Format, Storage};

pub(in crate::sql) const TABLE_FUNCTIONS: [(&str, View); 3] = [
    ("read_hurray", View::Rows),
    ("hurray_tensors", View::Tensors),
    ("hurray_metadata", View::Metadata),
];

#[derive(Debug)]
pub(in crate::sql) struct ViewFunction(pub Storage, pub View);

impl TableFunctionImpl for ViewFunction {
    fn call_with_args(&self, args: TableFunctionArgs) -> Result<Arc<dyn TableProvider>> {
        let texts = args
            .exprs()
            .iter()
            .map(|expr| Some(expr.as_literal()?.try_as_str()??.to_owned()))
            .collect::<Option<Vec<_>>>();
        let (path, names) = match (texts.as_deref(), self.1) {
            (Some([path, names @ ..]), view) if names.is_empty() || matches!(view, View::Rows) => {
                (path, names)
            }
            _ => {
                return plan_err!(
                    "expected a path in quotes and, for read_hurray, any names of tensors"
                );
            }
        };
        let Self(storage, view) = self;
        let open = || {
            let files = DataFiles::list(storage, path, &PREFERRED)?;
            if files.format.is_none_or(Format::is_tabular) {
                // It refuses Parquet and Arrow.
                catalog::tensor_files(&files.open(storage)?)?;
            }
            let origin = Origin {
                storage: storage.clone(),
                format: files.format.unwrap_or(Format::Hurray),
                is_file: files.is_file,
                view: *view,
                names: names.to_vec(),
                listing: None,
                options: None,
            };
            Ok(HurrayTable::new(
                view.open(storage, path, &files, names, None)?.into(),
                Some(origin),
            ))
        };
        Ok(Arc::new(in_place(|| retrying(open))?))
    }
}
