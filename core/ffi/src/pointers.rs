//! From the caller's pointers to checked references, under the crate's one contract.

use std::ffi::{CStr, OsStr, c_char};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::status::{Failure, HURRAY_ERR_NULL_POINTER, HURRAY_ERR_UTF8, Result};

/// Borrowed bytes.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct HurrayIoSlice {
    /// The first byte. It may be null if `len` is 0.
    pub ptr: *const u8,
    /// The number of bytes.
    pub len: usize,
}

impl From<&[u8]> for HurrayIoSlice {
    fn from(bytes: &[u8]) -> Self {
        Self { ptr: bytes.as_ptr(), len: bytes.len() }
    }
}

fn null(what: &str) -> Failure {
    Failure(HURRAY_ERR_NULL_POINTER, format!("`{what}` is null"))
}

pub(crate) unsafe fn shared<'a, T>(pointer: *const T, what: &str) -> Result<&'a T> {
    unsafe { pointer.as_ref() }.ok_or_else(|| null(what))
}

pub(crate) unsafe fn exclusive<'a, T>(pointer: *mut T, what: &str) -> Result<&'a mut T> {
    unsafe { pointer.as_mut() }.ok_or_else(|| null(what))
}

pub(crate) unsafe fn array<'a, T>(first: *const T, count: usize, what: &str) -> Result<&'a [T]> {
    if count == 0 {
        return Ok(&[]);
    }
    if std::alloc::Layout::array::<T>(count).is_err() {
        return Err(Failure::invalid(format!("`{what}` cannot have a length of {count}")));
    }
    if first.is_null() {
        Err(null(what))
    } else {
        Ok(unsafe { std::slice::from_raw_parts(first, count) })
    }
}

pub(crate) unsafe fn text<'a>(first: *const u8, length: usize, what: &str) -> Result<&'a str> {
    std::str::from_utf8(unsafe { array(first, length, what) }?)
        .map_err(|error| Failure(HURRAY_ERR_UTF8, format!("`{what}` is not UTF-8: {error}")))
}

pub(crate) unsafe fn path<'a>(path: *const c_char) -> Result<&'a Path> {
    unsafe { shared(path, "path") }?;
    Ok(OsStr::from_bytes(unsafe { CStr::from_ptr(path) }.to_bytes()).as_ref())
}

/// Stores what `make` gives at `out`, which need not be initialized.
pub(crate) unsafe fn store<T>(out: *mut T, make: impl FnOnce() -> Result<T>) -> Result<()> {
    if out.is_null() {
        return Err(null("out"));
    }
    unsafe { out.write(make()?) };
    Ok(())
}

/// Stores a new handle at `out`, or null on failure.
pub(crate) unsafe fn hand_over<T>(
    out: *mut *mut T,
    make: impl FnOnce() -> Result<T>,
) -> Result<()> {
    unsafe {
        store(out, || Ok(std::ptr::null_mut()))?;
        store(out, || Ok(Box::into_raw(Box::new(make()?))))
    }
}

pub(crate) unsafe fn free<T>(handle: *mut T) {
    if !handle.is_null() {
        drop(unsafe { Box::from_raw(handle) });
    }
}
