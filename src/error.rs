use std::sync::Arc;

use arrow::error::ArrowError;
use datafusion::error::DataFusionError;
use itertools::Itertools;
use parquet::errors::ParquetError;

type Foreign = Box<dyn std::error::Error + Send + Sync>;

/// Why an operation failed. Its message names the file, column and row where they are known.
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The cause lies in a file or directory.
    #[error("{file}: {cause}")]
    File {
        /// Its path or URL.
        file: String,
        /// What went wrong there.
        cause: Box<Error>,
    },
    /// The cause lies in a column.
    #[error("column `{column}`: {cause}")]
    Column {
        /// Its name.
        column: String,
        /// What went wrong there.
        cause: Box<Error>,
    },
    /// The cause lies in a tensor.
    #[error("tensor `{tensor}`: {cause}")]
    Tensor {
        /// Its name.
        tensor: String,
        /// What went wrong there.
        cause: Box<Error>,
    },
    /// The cause lies in a call of an SQL function.
    #[error("{function}: {cause}")]
    Function {
        /// Its name.
        function: &'static str,
        /// What went wrong there.
        cause: Box<Error>,
    },
    /// The cause lies in a row.
    #[error("row {row}: {cause}")]
    Row {
        /// Its position, counted from 0.
        row: u64,
        /// What went wrong there.
        cause: Box<Error>,
    },
    /// Nothing is at the path.
    #[error("no such file or directory")]
    NotFound,
    /// The directory holds nothing that can be read.
    #[error("the directory holds no data files")]
    NoFiles,
    /// The destination holds data, and overwriting was not asked for.
    #[error("already exists; use --overwrite, or the option `overwrite`, to replace it")]
    AlreadyExists,
    /// A file was removed after it was listed, as a commit does with the parts that it replaces.
    #[error("it changed while it was being read: a write has removed it; run the query again")]
    Removed,
    /// A file was replaced or edited after it was listed.
    #[error("it changed while it was being read; run the query again")]
    Changed,
    /// Another write came first, and this one cannot follow it. Nothing was written.
    #[error("another write conflicts with this one: {0}; run it again")]
    Conflict(&'static str),
    /// The store failed at the last step of a write, and could not say whether it had taken effect.
    #[error("the write may or may not have taken effect; look before running it again: {0}")]
    UnknownOutcome(Box<Error>),
    /// A write took effect, but the files that it replaced are still there.
    #[error("the write took effect, but left the files that it replaced; run `hry compact`: {0}")]
    NotCleanedUp(Box<Error>),
    /// The rows asked for hold too many bytes for one batch.
    #[error("the rows are too large for one batch")]
    BatchTooLarge,
    /// The work was cancelled.
    #[error("cancelled")]
    Cancelled,
    /// The input or the request is not valid.
    #[error("{0}")]
    Invalid(String),
    /// The Hurray format was violated, or a value does not fit its type.
    #[error(transparent)]
    Format(hry_core::Error),
    /// An object store refused, or could not be reached.
    #[error("{0}")]
    Store(String),
    /// The operating system refused.
    #[error(transparent)]
    Io(std::io::Error),
    /// Another library failed.
    #[error(transparent)]
    External(Foreign),
}

/// A result with this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// The cause, without the file, column, tensor and row around it.
    pub fn root(&self) -> &Self {
        match self {
            Self::File { cause, .. }
            | Self::Column { cause, .. }
            | Self::Tensor { cause, .. }
            | Self::Function { cause, .. }
            | Self::Row { cause, .. } => cause.root(),
            root => root,
        }
    }

    /// Whether the work only lost a race with a write, and can simply be run again.
    pub fn is_transient(&self) -> bool {
        matches!(self.root(), Self::Removed | Self::Conflict(_))
    }

    /// Takes back an error of ours that passed through another library.
    fn recover(error: Foreign) -> Self {
        let error = match error.downcast::<Self>() {
            Ok(ours) => return *ours,
            Err(other) => other,
        };
        error.downcast::<std::io::Error>().map_or_else(Self::External, |io| (*io).into())
    }

    pub(crate) fn at_row(self, row: u64) -> Self {
        Self::Row { row, cause: self.into() }
    }

    /// Names the row of a value that does not fit, given the row that each element is in.
    pub(crate) fn at_element(self, row_of: impl FnOnce(u64) -> u64) -> Self {
        match self {
            Self::Format(hry_core::Error::Unrepresentable { element, .. }) => {
                self.at_row(row_of(element))
            }
            other => other,
        }
    }

    /// Counts a row from the start of its table rather than of its batch.
    pub(crate) fn renumber_row(self, place: &dyn Fn(u64) -> u64) -> Self {
        match self {
            Self::Row { row, cause } => Self::Row { row: place(row), cause },
            Self::Column { column, cause } => {
                Self::Column { column, cause: cause.renumber_row(place).into() }
            }
            Self::Function { function, cause } => {
                Self::Function { function, cause: cause.renumber_row(place).into() }
            }
            other => other,
        }
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        match error.downcast::<Self>() {
            Ok(ours) => ours,
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Self::NotFound,
            Err(error) => Self::Io(error),
        }
    }
}

impl From<hry_core::Error> for Error {
    fn from(error: hry_core::Error) -> Self {
        match error {
            hry_core::Error::Io(error) => error.into(),
            other => Self::Format(other),
        }
    }
}

impl From<ArrowError> for Error {
    fn from(error: ArrowError) -> Self {
        match error {
            ArrowError::ExternalError(error) => Self::recover(error),
            ArrowError::IoError(_, error) => error.into(),
            other => Self::External(other.into()),
        }
    }
}

impl From<ParquetError> for Error {
    fn from(error: ParquetError) -> Self {
        match error {
            ParquetError::External(error) => Self::recover(error),
            other => Self::External(other.into()),
        }
    }
}

/// Ballista, and a `main` that returns an error, show this form to users.
impl std::fmt::Debug for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        std::fmt::Display::fmt(self, f)
    }
}

fn is_removal(error: &DataFusionError) -> bool {
    let DataFusionError::External(cause) = error.find_root() else { return false };
    cause.downcast_ref::<Error>().is_some_and(|ours| matches!(ours.root(), Error::Removed))
}

impl From<DataFusionError> for Error {
    fn from(error: DataFusionError) -> Self {
        match error {
            DataFusionError::External(error) => Self::recover(error),
            DataFusionError::ArrowError(error, _) => (*error).into(),
            DataFusionError::Shared(error) => match Arc::try_unwrap(error) {
                Ok(error) => error.into(),
                Err(shared) if is_removal(&shared) => Self::Removed,
                Err(shared) => Self::External(DataFusionError::Shared(shared).into()),
            },
            DataFusionError::Diagnostic(_, error) => (*error).into(),
            DataFusionError::Context(_, error)
                if matches!(
                    error.find_root(),
                    DataFusionError::External(_) | DataFusionError::Plan(_)
                ) =>
            {
                (*error).into()
            }
            other => Self::External(other.into()),
        }
    }
}

impl From<object_store::Error> for Error {
    fn from(error: object_store::Error) -> Self {
        let reply = StoreFailure::of(&error);
        match error {
            object_store::Error::NotFound { .. } if reply.code() != Some("NoSuchBucket") => {
                Self::NotFound
            }
            object_store::Error::AlreadyExists { .. } => Self::AlreadyExists,
            object_store::Error::Precondition { .. } => Self::Changed,
            _ => Self::Store(reply.description()),
        }
    }
}

/// An error and those that caused it.
pub(crate) fn causes<'a>(
    error: &'a (dyn std::error::Error + 'static),
) -> impl Iterator<Item = &'a (dyn std::error::Error + 'static)> {
    std::iter::successors(Some(error), |error| error.source())
}

/// What a store said. `object_store` gives the XML of a reply only within its own message.
pub(crate) struct StoreFailure {
    request: String,
    xml: String,
}

impl StoreFailure {
    pub fn of(error: &object_store::Error) -> Self {
        let mut request = error.to_string();
        for cause in causes(error).map(ToString::to_string) {
            if !request.contains(&cause) {
                request = format!("{request}: {cause}");
            }
        }
        let xml = request.split_off(request.find('<').unwrap_or(request.len()));
        Self { request, xml }
    }

    fn element(&self, name: &str) -> Option<&str> {
        Some(self.xml.split_once(&format!("<{name}>"))?.1.split_once('<')?.0)
    }

    /// The protocol's name for the failure, such as `NoSuchKey`.
    pub fn code(&self) -> Option<&str> {
        self.element("Code")
    }

    /// Without the rest of the reply: AWS echoes the request there, with its session token.
    fn description(&self) -> String {
        let request = self.request.trim_end_matches([' ', ':']);
        [Some(request), self.code(), self.element("Message")].into_iter().flatten().join(": ")
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        invalid!("invalid JSON: {error}")
    }
}

impl From<Error> for DataFusionError {
    fn from(error: Error) -> Self {
        Self::External(error.into())
    }
}

impl From<Error> for ParquetError {
    fn from(error: Error) -> Self {
        Self::External(error.into())
    }
}

impl From<Error> for std::io::Error {
    fn from(error: Error) -> Self {
        Self::other(error)
    }
}

/// Says where an error happened. An error that names its file is complete, and stays as it is.
pub(crate) trait Context<T>: Sized {
    fn wrap(self, wrap: impl FnOnce(Box<Error>) -> Error) -> Result<T>;

    fn in_file(self, file: impl ToString) -> Result<T> {
        self.wrap(|cause| Error::File { file: file.to_string(), cause })
    }

    fn in_column(self, column: &str) -> Result<T> {
        self.wrap(|cause| match *cause {
            Error::Tensor { tensor, cause } if tensor == column => Error::Tensor { tensor, cause },
            _ => Error::Column { column: column.to_owned(), cause },
        })
    }

    fn in_tensor(self, tensor: &str) -> Result<T> {
        self.wrap(|cause| match *cause {
            Error::Tensor { .. } => *cause,
            _ => Error::Tensor { tensor: tensor.to_owned(), cause },
        })
    }
}

impl<T, E: Into<Error>> Context<T> for Result<T, E> {
    fn wrap(self, wrap: impl FnOnce(Box<Error>) -> Error) -> Result<T> {
        self.map_err(|error| match error.into() {
            error @ (Error::File { .. } | Error::Cancelled | Error::BatchTooLarge) => error,
            error => wrap(error.into()),
        })
    }
}

macro_rules! invalid {
    ($($message:tt)*) => { $crate::Error::Invalid(format!($($message)*)) };
}

macro_rules! ensure {
    ($condition:expr, $($message:tt)*) => {
        if $condition {
        } else {
            return Err($crate::error::invalid!($($message)*).into());
        }
    };
}

pub(crate) use {ensure, invalid};
