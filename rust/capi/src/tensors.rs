//! Making tensors, and reading them.

use std::ffi::{c_char, c_void};

use burnish_core::ops::random::{self, Draw};
use burnish_core::ops::{self, Term};
use burnish_core::{DType, Device, Kind, Number, Result, Size, Tensor, Value};

use crate::arguments::{
    self, axes, bn_dtype, code_of, dtype_of, fill, fill_text, giving, list, making,
};
use crate::entry::{BN_ERROR_BUFFER, Failure, Outcome, bn_status, entry};
use crate::handles::{TENSORS, bn_tensor};

/// A copy of `size` bytes, which are all of the tensor's elements in row-major order. With a rank of
/// 0, `shape` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bn_tensor_from_bytes(
    data: *const c_void,
    size: usize,
    shape: *const i64,
    rank: usize,
    dtype: bn_dtype,
    device: *const c_char,
    out: *mut *mut bn_tensor,
) -> bn_status {
    // SAFETY: the crate's contract.
    unsafe {
        making("bn_tensor_from_bytes", out, || {
            let (shape, dtype) = (ops::shape_of(axes("shape", shape, rank)?)?, dtype_of(dtype)?);
            let (bytes, device) = (list("data", data.cast(), size)?, arguments::device(device)?);
            let needed = shape.iter().product::<usize>() * dtype.size();
            if size < needed {
                let reason = format!("`data` has {size} bytes, and the tensor takes {needed}");
                return Err(Failure(BN_ERROR_BUFFER, reason));
            }
            // Any byte but 0 is true.
            let stored = if dtype == DType::Bool { DType::U8 } else { dtype };
            Ok(Value::from_bytes(bytes, &shape, stored, device)?.cast(dtype)?)
        })
    }
}

/// Copies the elements to `buffer` in row-major order. They take `bn_tensor_byte_size` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bn_tensor_to_bytes(
    x: *const bn_tensor,
    buffer: *mut c_void,
    capacity: usize,
) -> bn_status {
    entry("bn_tensor_to_bytes", || {
        let x = TENSORS.get(x)?;
        arguments::check_room("buffer", buffer.cast::<u8>(), capacity, byte_size(&x))?;
        let host = x.to_contiguous_host()?;
        // SAFETY: the crate's contract.
        unsafe { fill("buffer", buffer.cast(), capacity, host.bytes().expect("it is contiguous")) }
    })
}

fn byte_size(x: &Value) -> usize {
    x.numel() * x.dtype().size()
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn bn_tensor_byte_size(x: *const bn_tensor, out: *mut usize) -> bn_status {
    // SAFETY: the crate's contract.
    unsafe { giving("bn_tensor_byte_size", out, || Ok(byte_size(&TENSORS.get(x)?))) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn bn_tensor_dtype(x: *const bn_tensor, out: *mut bn_dtype) -> bn_status {
    // SAFETY: the crate's contract.
    unsafe { giving("bn_tensor_dtype", out, || Ok(code_of(TENSORS.get(x)?.dtype()))) }
}

/// The most axes that a tensor has.
pub const BN_MAX_RANK: usize = 32;
const _: () = assert!(BN_MAX_RANK == burnish_core::MAX_RANK);

#[unsafe(no_mangle)]
pub unsafe extern "C" fn bn_tensor_rank(x: *const bn_tensor, out: *mut usize) -> bn_status {
    // SAFETY: the crate's contract.
    unsafe { giving("bn_tensor_rank", out, || Ok(TENSORS.get(x)?.rank())) }
}

/// Writes the size of each axis. `capacity` counts elements.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bn_tensor_shape(
    x: *const bn_tensor,
    shape: *mut i64,
    capacity: usize,
) -> bn_status {
    entry("bn_tensor_shape", || {
        let sizes: Vec<i64> = TENSORS.get(x)?.shape().iter().map(|&size| size as i64).collect();
        // SAFETY: the crate's contract.
        unsafe { fill("shape", shape, capacity, &sizes) }
    })
}

/// The name of its device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bn_tensor_device(
    x: *const bn_tensor,
    name: *mut c_char,
    capacity: usize,
) -> bn_status {
    entry("bn_tensor_device", || {
        // SAFETY: the crate's contract.
        unsafe { fill_text(name, capacity, &TENSORS.get(x)?.device().to_string()) }
    })
}

/// The same elements on another device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bn_tensor_to_device(
    x: *const bn_tensor,
    device: *const c_char,
    out: *mut *mut bn_tensor,
) -> bn_status {
    // SAFETY: the crate's contract.
    unsafe {
        making("bn_tensor_to_device", out, || {
            Ok(TENSORS.get(x)?.to_device(arguments::device(device)?)?)
        })
    }
}

/// Frees the handle. Tensors that were made from it keep their values.
#[unsafe(no_mangle)]
pub extern "C" fn bn_tensor_free(x: *mut bn_tensor) -> bn_status {
    entry("bn_tensor_free", || TENSORS.remove(x).map(drop))
}

/// `value` as an integer if it is one and `dtype` is no float, so that it is checked to fit.
fn number(value: f64, dtype: DType) -> Number {
    let is_whole = dtype.kind() < Kind::Float && value.fract() == 0.0 && value.abs() < 2e19;
    if is_whole { Number::Int(value as i128) } else { Number::Float(value) }
}

/// `value` everywhere.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bn_full(
    value: f64,
    shape: *const i64,
    rank: usize,
    dtype: bn_dtype,
    device: *const c_char,
    out: *mut *mut bn_tensor,
) -> bn_status {
    // SAFETY: the crate's contract.
    unsafe {
        making("bn_full", out, || {
            let (shape, dtype) = (ops::shape_of(axes("shape", shape, rank)?)?, dtype_of(dtype)?);
            let fill = Term::Number(number(value, dtype));
            Ok(ops::full(Size::constants(&shape), fill, dtype, arguments::device(device)?)?)
        })
    }
}

/// `start, start + step, ...`, up to `stop` and without it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bn_arange(
    start: f64,
    stop: f64,
    step: f64,
    dtype: bn_dtype,
    device: *const c_char,
    out: *mut *mut bn_tensor,
) -> bn_status {
    // SAFETY: the crate's contract.
    unsafe {
        making("bn_arange", out, || {
            let dtype = dtype_of(dtype)?;
            let [start, stop, step] = [start, stop, step].map(|x| number(x, dtype));
            Ok(ops::arange(start, stop, step, Some(dtype), arguments::device(device)?)?)
        })
    }
}

/// The first draw of a generator with `seed`, with the parameters 0 and 1.
unsafe fn drawn(
    distribution: fn(Draw, Term, Term) -> Result<Value>,
    seed: u64,
    shape: &[i64],
    dtype: bn_dtype,
    device: *const c_char,
) -> Outcome<Value> {
    let words = [seed, 0].map(u64::to_ne_bytes).concat();
    let state = &Tensor::new(Value::from_bytes(&words, &[2], DType::U64, Device::CPU)?);
    // SAFETY: the caller's contract.
    let (shape, device) = (&ops::shape_of(shape)?, unsafe { arguments::device(device) }?);
    Ok(distribution(
        Draw { state, shape: Size::constants(shape), dtype: dtype_of(dtype)?, device },
        0.0.into(),
        1.0.into(),
    )?)
}

/// Floats from 0 up to 1, as Python's `bn.random.Generator(seed).uniform` first gives them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bn_random_uniform(
    seed: u64,
    shape: *const i64,
    rank: usize,
    dtype: bn_dtype,
    device: *const c_char,
    out: *mut *mut bn_tensor,
) -> bn_status {
    // SAFETY: the crate's contract.
    unsafe {
        making("bn_random_uniform", out, || {
            drawn(random::uniform, seed, axes("shape", shape, rank)?, dtype, device)
        })
    }
}

/// Floats from the standard normal distribution.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bn_random_normal(
    seed: u64,
    shape: *const i64,
    rank: usize,
    dtype: bn_dtype,
    device: *const c_char,
    out: *mut *mut bn_tensor,
) -> bn_status {
    // SAFETY: the crate's contract.
    unsafe {
        making("bn_random_normal", out, || {
            drawn(random::normal, seed, axes("shape", shape, rank)?, dtype, device)
        })
    }
}
