//! The library's errors as the exceptions that Python programs expect.

use pyo3::PyErr;
use pyo3::exceptions::{PyFileExistsError, PyFileNotFoundError, PyOSError, PyValueError};

pyo3::create_exception!(hry, Error, PyValueError, "A file, query or argument is not valid.");
pyo3::create_exception!(
    hry,
    ConflictError,
    Error,
    "Another write came first. Nothing was written, and the call can be repeated."
);

pub fn exception(error: impl Into<hry::Error>) -> PyErr {
    let error = error.into();
    let message = error.to_string();
    match error.root() {
        hry::Error::NotFound | hry::Error::NoFiles => PyFileNotFoundError::new_err(message),
        hry::Error::AlreadyExists => PyFileExistsError::new_err(message),
        hry::Error::Io(cause) => std::io::Error::new(cause.kind(), message).into(),
        hry::Error::Store(_) | hry::Error::UnknownOutcome(_) | hry::Error::NotCleanedUp(_) => {
            PyOSError::new_err(message)
        }
        hry::Error::Conflict(_) | hry::Error::Removed => ConflictError::new_err(message),
        _ => Error::new_err(message),
    }
}
