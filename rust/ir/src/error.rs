//! The one error type. Its kinds are the error classes that users catch.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use crate::{DType, Dims, Size, examples};

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    Shape,
    /// A shape error that NumPy also counts as one of indexing.
    Axis,
    DType,
    Index,
    Device,
    Trace,
    OutOfMemory,
    /// A shape whose count of elements overflows, which is a fault of both shape and memory.
    Overflow,
    Format,
    Argument,
    File,
    /// The user has pressed Ctrl-C.
    Interrupted,
    /// A fault in Burnish itself.
    Internal,
}

/// A value involved in an error, for programs to read.
#[derive(Clone, Debug, PartialEq)]
pub enum Detail {
    Int(i128),
    Shape(Vec<usize>),
    DType(DType),
    Text(String),
}

/// Boxed, so that a `Result` stays small on the path where nothing fails.
#[derive(Clone, Debug)]
pub struct Error(Box<Fields>);

#[derive(Clone, Debug)]
struct Fields {
    kind: ErrorKind,
    op: Option<&'static str>,
    reason: String,
    details: Vec<(&'static str, Detail)>,
    foreign: Option<Arc<dyn Any + Send + Sync>>,
}

impl Error {
    #[cold]
    pub fn new(kind: ErrorKind, reason: String) -> Error {
        Error(Box::new(Fields { kind, op: None, reason, details: Vec::new(), foreign: None }))
    }

    /// Carries the host language's own error, from a callback back to the caller.
    pub fn carrying(foreign: impl Any + Send + Sync) -> Error {
        let mut error = Error::new(ErrorKind::Internal, "a callback failed".into());
        error.0.foreign = Some(Arc::new(foreign));
        error
    }

    pub fn carried<T: Any>(&self) -> Option<&T> {
        self.0.foreign.as_ref()?.downcast_ref()
    }

    pub fn with(mut self, name: &'static str, value: impl Into<Detail>) -> Error {
        self.0.details.push((name, value.into()));
        self
    }

    /// Names the operation, unless the error already has one. Entry points call this, so a
    /// composite reports the name that the user called and not that of one of its parts.
    pub fn in_op(mut self, op: &'static str) -> Error {
        self.0.op.get_or_insert(op);
        self
    }

    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    pub fn op(&self) -> &'static str {
        self.0.op.unwrap_or("burnish")
    }

    pub fn reason(&self) -> &str {
        &self.0.reason
    }

    pub fn details(&self) -> &[(&'static str, Detail)] {
        &self.0.details
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.op(), self.reason())
    }
}

impl std::error::Error for Error {}

/// Builds an [`Error`] from a kind, a format string and details:
/// `error!(Shape, "axis {axis} is out of range"; axis = axis)`.
#[macro_export]
macro_rules! error {
    ($kind:ident, $($arg:expr),+ $(; $($name:ident = $value:expr),+)?) => {
        $crate::Error::new($crate::ErrorKind::$kind, format!($($arg),+))
            $($(.with(stringify!($name), $value))+)?
    };
}

/// Returns early with an [`error!`].
#[macro_export]
macro_rules! bail {
    ($($token:tt)+) => { return Err($crate::error!($($token)+).into()) };
}

macro_rules! detail_from {
    ($($source:ty => |$x:ident| $detail:expr,)+) => {$(
        impl From<$source> for Detail {
            fn from($x: $source) -> Detail { $detail }
        }
    )+};
}

detail_from! {
    usize => |x| Detail::Int(x as i128),
    isize => |x| Detail::Int(x as i128),
    i64 => |x| Detail::Int(x.into()),
    i128 => |x| Detail::Int(x),
    &[usize] => |x| Detail::Shape(x.to_vec()),
    &Dims => |x| Detail::Shape(x.to_vec()),
    Size => |x| Detail::Int(x.example().into()),
    &[Size] => |x| Detail::Shape(examples(x).to_vec()),
    DType => |x| Detail::DType(x),
    String => |x| Detail::Text(x),
}

/// Shows a slice as Python shows a tuple: `()`, `(3,)`, `(2, 3)`.
pub struct Tuple<'a, T>(pub &'a [T]);

impl<T: fmt::Display> fmt::Display for Tuple<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let items: Vec<String> = self.0.iter().map(T::to_string).collect();
        write!(f, "({}{})", items.join(", "), if items.len() == 1 { "," } else { "" })
    }
}
