/// Why bytes could not be read, or a tensor could not be written.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The input breaks a rule of the format.
    #[error("{0}")]
    Invalid(String),
    /// The input is valid, but what was asked of it is not defined or is past a limit.
    #[error("{0}")]
    Unsupported(String),
    /// A value cannot be stored in the type that was asked for.
    #[error("{target} cannot hold the value {value:?}")]
    Unrepresentable {
        /// The value's row-major position in the tensor.
        element: u64,
        /// The value.
        value: f64,
        /// The type that it does not fit.
        target: crate::ElementType,
    },
    /// The caller's reader or writer failed.
    #[error(transparent)]
    Io(#[from] std::io::Error),
}

/// A result with this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

macro_rules! invalid {
    ($($message:tt)*) => { $crate::Error::Invalid(format!($($message)*)) };
}

macro_rules! unsupported {
    ($($message:tt)*) => { $crate::Error::Unsupported(format!($($message)*)) };
}

macro_rules! ensure {
    ($condition:expr, $($message:tt)*) => {
        if $condition {
        } else {
            return Err($crate::error::invalid!($($message)*));
        }
    };
}

pub(crate) use {ensure, invalid, unsupported};

impl Error {
    /// Names the tensor that a broken rule belongs to.
    pub(crate) fn in_tensor(self, name: &str) -> Self {
        match self {
            Self::Invalid(cause) => invalid!("tensor `{name}`: {cause}"),
            Self::Unsupported(cause) => unsupported!("tensor `{name}`: {cause}"),
            other => other,
        }
    }
}
