//! C's pointers and codes as arguments and results. Each `unsafe` function here has the crate's
//! contract for the pointer that it is given.

use std::ffi::{CStr, c_char};
use std::path::PathBuf;

use burnish_core::{DType, Device, Value, device};

use crate::entry::{BN_ERROR_ARGUMENT, BN_ERROR_BUFFER, Failure, Outcome, bn_status, entry};
use crate::handles::{TENSORS, Table, bn_tensor};

/// One of the codes from `BN_BOOL` to `BN_COMPLEX128`. Elements are in the machine's byte order. A
/// bool takes one byte, and a complex number is its real and then its imaginary part.
pub type bn_dtype = i32;

pub const BN_BOOL: bn_dtype = 1;
pub const BN_INT8: bn_dtype = 2;
pub const BN_INT16: bn_dtype = 3;
pub const BN_INT32: bn_dtype = 4;
pub const BN_INT64: bn_dtype = 5;
pub const BN_UINT8: bn_dtype = 6;
pub const BN_UINT16: bn_dtype = 7;
pub const BN_UINT32: bn_dtype = 8;
pub const BN_UINT64: bn_dtype = 9;
pub const BN_FLOAT16: bn_dtype = 10;
pub const BN_BFLOAT16: bn_dtype = 11;
pub const BN_FLOAT32: bn_dtype = 12;
pub const BN_FLOAT64: bn_dtype = 13;
pub const BN_COMPLEX64: bn_dtype = 14;
pub const BN_COMPLEX128: bn_dtype = 15;

const DTYPES: [(bn_dtype, DType); 15] = [
    (BN_BOOL, DType::Bool),
    (BN_INT8, DType::I8),
    (BN_INT16, DType::I16),
    (BN_INT32, DType::I32),
    (BN_INT64, DType::I64),
    (BN_UINT8, DType::U8),
    (BN_UINT16, DType::U16),
    (BN_UINT32, DType::U32),
    (BN_UINT64, DType::U64),
    (BN_FLOAT16, DType::F16),
    (BN_BFLOAT16, DType::BF16),
    (BN_FLOAT32, DType::F32),
    (BN_FLOAT64, DType::F64),
    (BN_COMPLEX64, DType::C64),
    (BN_COMPLEX128, DType::C128),
];

pub fn refusal(reason: String) -> Failure {
    Failure(BN_ERROR_ARGUMENT, reason)
}

pub fn unknown(what: &str, code: i32) -> Failure {
    refusal(format!("{code} is the code of no {what}"))
}

pub fn dtype_of(code: bn_dtype) -> Outcome<DType> {
    DTYPES.iter().find(|known| known.0 == code).map(|it| it.1).ok_or_else(|| unknown("dtype", code))
}

pub fn code_of(dtype: DType) -> bn_dtype {
    DTYPES.iter().find(|known| known.1 == dtype).expect("every dtype has a code").0
}

fn check<T>(name: &str, pointer: *const T, len: usize) -> Outcome<()> {
    if pointer.is_null() || !pointer.is_aligned() {
        return Err(refusal(format!("`{name}` is NULL or misaligned")));
    } else if len > isize::MAX as usize / size_of::<T>() {
        return Err(refusal(format!("`{name}` cannot have {len} elements")));
    }
    Ok(())
}

/// With no elements, the pointer may be anything.
pub unsafe fn list<'a, T>(name: &str, start: *const T, len: usize) -> Outcome<&'a [T]> {
    if len == 0 {
        return Ok(&[]);
    }
    check(name, start, len)?;
    // SAFETY: the caller's contract, and it is not null.
    Ok(unsafe { std::slice::from_raw_parts(start, len) })
}

/// Sizes or axes, of which no tensor has more than its greatest rank.
pub unsafe fn axes<'a>(name: &str, start: *const i64, len: usize) -> Outcome<&'a [i64]> {
    let most = burnish_core::MAX_RANK;
    if len > most {
        return Err(refusal(format!("`{name}` has {len} elements, and may have {most}")));
    }
    // SAFETY: the caller's contract.
    unsafe { list(name, start, len) }
}

pub unsafe fn text<'a>(name: &str, start: *const c_char) -> Outcome<&'a str> {
    check(name, start, 1)?;
    // SAFETY: the caller's contract, and it is not null.
    unsafe { CStr::from_ptr(start) }.to_str().map_err(|_| refusal(format!("`{name}` is not UTF-8")))
}

pub unsafe fn path(start: *const c_char) -> Outcome<PathBuf> {
    // SAFETY: the caller's contract.
    unsafe { text("path", start) }.map(PathBuf::from)
}

pub unsafe fn device(name: *const c_char) -> Outcome<Device> {
    if name.is_null() {
        return Ok(device::default()?);
    }
    // SAFETY: the caller's contract.
    let device = unsafe { text("device", name) }?.parse()?;
    Ok(device::backend(device).map(|_| device)?)
}

pub fn check_room<T>(name: &str, buffer: *mut T, capacity: usize, needed: usize) -> Outcome<()> {
    if capacity < needed {
        let reason = format!("`{name}` has room for {capacity}, and needs it for {needed}");
        return Err(Failure(BN_ERROR_BUFFER, reason));
    }
    if needed == 0 { Ok(()) } else { check(name, buffer, needed) }
}

pub unsafe fn fill<T: Copy>(
    name: &str,
    buffer: *mut T,
    capacity: usize,
    items: &[T],
) -> Outcome<()> {
    check_room(name, buffer, capacity, items.len())?;
    if !items.is_empty() {
        // SAFETY: the caller's contract, and there is room.
        unsafe { buffer.copy_from_nonoverlapping(items.as_ptr(), items.len()) };
    }
    Ok(())
}

pub unsafe fn fill_text(buffer: *mut c_char, capacity: usize, text: &str) -> Outcome<()> {
    // SAFETY: the caller's contract.
    unsafe { fill("name", buffer.cast(), capacity, &[text.as_bytes(), &[0]].concat()) }
}

/// Runs the function `name`, whose result goes to `out`.
pub unsafe fn giving<T>(name: &str, out: *mut T, f: impl FnOnce() -> Outcome<T>) -> bn_status {
    entry(name, || {
        check("out", out, 1)?;
        // SAFETY: the caller's contract, and it is not null.
        f().map(|result| unsafe { out.write(result) })
    })
}

/// As [`giving`], for a new handle.
pub unsafe fn adding<H, T: Clone>(
    name: &str,
    table: &Table<H, T>,
    out: *mut *mut H,
    f: impl FnOnce() -> Outcome<T>,
) -> bn_status {
    // SAFETY: the caller's contract. It is cleared last, since it may be one of the inputs.
    unsafe {
        let status = giving(name, out, || f().map(|object| table.add(object)));
        if status != 0 && check("out", out, 1).is_ok() {
            out.write(std::ptr::null_mut());
        }
        status
    }
}

/// As [`giving`], for a new tensor.
pub unsafe fn making(
    name: &str,
    out: *mut *mut bn_tensor,
    f: impl FnOnce() -> Outcome<Value>,
) -> bn_status {
    // SAFETY: the caller's contract.
    unsafe { adding(name, &TENSORS, out, f) }
}

pub unsafe fn tensors(name: &str, start: *const *mut bn_tensor, len: usize) -> Outcome<Vec<Value>> {
    // SAFETY: the caller's contract.
    unsafe { list(name, start, len) }?.iter().map(|&handle| TENSORS.get(handle)).collect()
}
