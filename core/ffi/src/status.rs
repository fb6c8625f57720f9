//! How failures cross the boundary.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::io::ErrorKind;
use std::panic::{AssertUnwindSafe, catch_unwind};

/// The outcome of a call. After any but `HURRAY_OK`, `hurray_last_error` gives the cause.
pub type HurrayStatus = i32;

/// Success.
pub const HURRAY_OK: HurrayStatus = 0;
/// A pointer that is needed is null.
pub const HURRAY_ERR_NULL_POINTER: HurrayStatus = 1;
/// Text is not UTF-8.
pub const HURRAY_ERR_UTF8: HurrayStatus = 2;
/// An argument or a file breaks a rule of the format, or a limit.
pub const HURRAY_ERR_INVALID: HurrayStatus = 3;
/// The input may be valid, but is of a later version or too large for this library.
pub const HURRAY_ERR_UNSUPPORTED: HurrayStatus = 4;
/// The operating system or the write callback failed.
pub const HURRAY_ERR_IO: HurrayStatus = 5;
/// There is no such file, tensor, buffer or entry.
pub const HURRAY_ERR_NOT_FOUND: HurrayStatus = 6;
/// The file exists, and `HURRAY_WRITE_OVERWRITE` was not given.
pub const HURRAY_ERR_EXISTS: HurrayStatus = 7;
/// A fault in this library.
pub const HURRAY_ERR_INTERNAL: HurrayStatus = 8;

pub(crate) struct Failure(pub HurrayStatus, pub String);

pub(crate) type Result<T> = std::result::Result<T, Failure>;

impl Failure {
    pub fn invalid(cause: impl Into<String>) -> Self {
        Self(HURRAY_ERR_INVALID, cause.into())
    }

    /// Says what the failure belongs to.
    pub fn within(self, place: impl std::fmt::Display) -> Self {
        Self(self.0, format!("{place}: {}", self.1))
    }
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        let status = match error.kind() {
            ErrorKind::NotFound => HURRAY_ERR_NOT_FOUND,
            ErrorKind::AlreadyExists => HURRAY_ERR_EXISTS,
            _ => HURRAY_ERR_IO,
        };
        Self(status, error.to_string())
    }
}

impl From<hry_core::Error> for Failure {
    fn from(error: hry_core::Error) -> Self {
        match error {
            hry_core::Error::Io(error) => error.into(),
            hry_core::Error::Unsupported(cause) => Self(HURRAY_ERR_UNSUPPORTED, cause),
            other => Self::invalid(other.to_string()),
        }
    }
}

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// Runs the body of an exported function, which must not unwind into C.
pub(crate) fn guarded(body: impl FnOnce() -> Result<()>) -> HurrayStatus {
    let outcome = catch_unwind(AssertUnwindSafe(body))
        .unwrap_or_else(|_| Err(Failure(HURRAY_ERR_INTERNAL, "the library panicked".into())));
    let Err(Failure(status, cause)) = outcome else { return HURRAY_OK };
    let message = CString::new(cause.replace('\0', "\\0")).unwrap_or_default();
    // The storage is gone once the thread has begun to exit.
    LAST_ERROR.try_with(|last| last.replace(message)).ok();
    status
}

/// The cause of this thread's last failure, in UTF-8. It is valid until the next failure.
#[unsafe(no_mangle)]
pub extern "C" fn hurray_last_error() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_panic_becomes_a_status() {
        assert_eq!(super::guarded(|| panic!("on purpose")), super::HURRAY_ERR_INTERNAL);
    }
}
