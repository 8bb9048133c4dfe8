//! The one way into the core: it maps errors to codes, keeps their text, and stops panics.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use burnish_core::{Error, ErrorKind};

/// `BN_OK`, or one of the `BN_ERROR_` codes.
pub type bn_status = i32;

pub const BN_OK: bn_status = 0;
/// A handle is null, has been freed, or is of another kind.
pub const BN_ERROR_HANDLE: bn_status = 1;
/// Some other argument is null, or has a value that the function does not accept.
pub const BN_ERROR_ARGUMENT: bn_status = 2;
/// A buffer is too short for the result. Nothing has been written to it.
pub const BN_ERROR_BUFFER: bn_status = 3;
pub const BN_ERROR_SHAPE: bn_status = 4;
pub const BN_ERROR_DTYPE: bn_status = 5;
/// An index lies outside its axis. On a GPU, the next read reports it.
pub const BN_ERROR_INDEX: bn_status = 6;
/// A device is missing or lost, or tensors are on different devices.
pub const BN_ERROR_DEVICE: bn_status = 7;
pub const BN_ERROR_OUT_OF_MEMORY: bn_status = 8;
/// A program is truncated, altered, or newer than this library.
pub const BN_ERROR_FORMAT: bn_status = 9;
/// A file cannot be read or written.
pub const BN_ERROR_FILE: bn_status = 10;
/// A bug in Burnish.
pub const BN_ERROR_INTERNAL: bn_status = 11;

pub struct Failure(pub bn_status, pub String);

pub type Outcome<T> = Result<T, Failure>;

impl From<Error> for Failure {
    fn from(error: Error) -> Failure {
        let status = match error.kind() {
            ErrorKind::Shape | ErrorKind::Axis => BN_ERROR_SHAPE,
            ErrorKind::DType => BN_ERROR_DTYPE,
            ErrorKind::Index => BN_ERROR_INDEX,
            ErrorKind::Device => BN_ERROR_DEVICE,
            ErrorKind::OutOfMemory | ErrorKind::Overflow => BN_ERROR_OUT_OF_MEMORY,
            ErrorKind::Format => BN_ERROR_FORMAT,
            ErrorKind::Argument | ErrorKind::Trace => BN_ERROR_ARGUMENT,
            ErrorKind::File => BN_ERROR_FILE,
            ErrorKind::Interrupted | ErrorKind::Internal => BN_ERROR_INTERNAL,
        };
        Failure(status, error.reason().into())
    }
}

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// Runs `f` as the function `name`.
pub fn entry(name: &str, f: impl FnOnce() -> Outcome<()>) -> bn_status {
    let Failure(status, reason) = match catch_unwind(AssertUnwindSafe(f)) {
        Ok(Ok(())) => return BN_OK,
        Ok(Err(failure)) => failure,
        Err(payload) => {
            let text = payload.downcast_ref::<String>().map(String::as_str);
            let text = text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no message");
            let reason =
                format!("internal error: {text}; this is a bug in Burnish, please report it");
            Failure(BN_ERROR_INTERNAL, reason)
        }
    };
    let text = CString::new(format!("{name}: {reason}").replace('\0', "\\0")).unwrap_or_default();
    // A thread that is ending may have lost its variables, and then only gets the code.
    let _ = LAST_ERROR.try_with(|last| last.replace(text));
    status
}

/// Why the last call that failed on this thread did so, or "". The text lasts until the next one
/// fails, as freeing NULL does, so read it before cleaning up.
#[unsafe(no_mangle)]
pub extern "C" fn bn_last_error() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// The library's version, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn bn_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
