//! The table functions.

use std::sync::Arc;

use datafusion::catalog::{TableFunctionArgs, TableFunctionImpl, TableProvider};
use datafusion::common::{Result, plan_err};

use super::{HurrayTable, Origin, PREFERRED, View};
use crate::Storage;
use crate::dataset::OpenFiles;
use crate::dataset::catalog;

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
        let files = OpenFiles::open(&self.0, path, &PREFERRED)?;
        // It refuses Parquet and Arrow.
        catalog::tensor_files(&files)?;
        let origin = Origin {
            storage: self.0.clone(),
            format: files.files[0].1.format,
            is_file: files.is_file,
            view: self.1,
            names: names.to_vec(),
            options: None,
        };
        Ok(Arc::new(HurrayTable::new(self.1.open(path, &files, names, None)?.into(), Some(origin))))
    }
}
