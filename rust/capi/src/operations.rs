//! Operations on tensors. They broadcast and promote as their namesakes in Python do.

use burnish_core::Size;
use burnish_core::ops::{self, Index, Over};

use crate::arguments::{self, bn_dtype, dtype_of, making, tensors, unknown};
use crate::entry::bn_status;
use crate::handles::{TENSORS, bn_tensor};

/// One of the codes from `BN_NEGATIVE` to `BN_ISFINITE`. Rounding takes halves to the even side.
pub type bn_unary_op = i32;

pub const BN_NEGATIVE: bn_unary_op = 100;
pub const BN_ABS: bn_unary_op = 101;
pub const BN_SIGN: bn_unary_op = 102;
pub const BN_SQRT: bn_unary_op = 103;
pub const BN_RSQRT: bn_unary_op = 104;
pub const BN_EXP: bn_unary_op = 105;
pub const BN_EXPM1: bn_unary_op = 106;
pub const BN_LOG: bn_unary_op = 107;
pub const BN_LOG1P: bn_unary_op = 108;
pub const BN_SIN: bn_unary_op = 109;
pub const BN_COS: bn_unary_op = 110;
pub const BN_TANH: bn_unary_op = 111;
pub const BN_ERF: bn_unary_op = 112;
pub const BN_SIGMOID: bn_unary_op = 113;
pub const BN_RELU: bn_unary_op = 114;
pub const BN_FLOOR: bn_unary_op = 115;
pub const BN_CEIL: bn_unary_op = 116;
pub const BN_TRUNC: bn_unary_op = 117;
pub const BN_ROUND: bn_unary_op = 118;
pub const BN_LOGICAL_NOT: bn_unary_op = 119;
pub const BN_ISNAN: bn_unary_op = 120;
pub const BN_ISFINITE: bn_unary_op = 121;

/// One of the codes from `BN_ADD` to `BN_BITWISE_XOR`. A remainder has the divisor's sign.
pub type bn_binary_op = i32;

pub const BN_ADD: bn_binary_op = 200;
pub const BN_SUBTRACT: bn_binary_op = 201;
pub const BN_MULTIPLY: bn_binary_op = 202;
pub const BN_DIVIDE: bn_binary_op = 203;
pub const BN_FLOOR_DIVIDE: bn_binary_op = 204;
pub const BN_REMAINDER: bn_binary_op = 205;
pub const BN_POW: bn_binary_op = 206;
pub const BN_MAXIMUM: bn_binary_op = 207;
pub const BN_MINIMUM: bn_binary_op = 208;
pub const BN_EQUAL: bn_binary_op = 209;
pub const BN_NOT_EQUAL: bn_binary_op = 210;
pub const BN_LESS: bn_binary_op = 211;
pub const BN_LESS_EQUAL: bn_binary_op = 212;
pub const BN_GREATER: bn_binary_op = 213;
pub const BN_GREATER_EQUAL: bn_binary_op = 214;
pub const BN_LOGICAL_AND: bn_binary_op = 215;
pub const BN_LOGICAL_OR: bn_binary_op = 216;
pub const BN_BITWISE_AND: bn_binary_op = 217;
pub const BN_BITWISE_OR: bn_binary_op = 218;
pub const BN_BITWISE_XOR: bn_binary_op = 219;

/// One of the codes from `BN_SUM` to `BN_LOGSUMEXP`. A variance divides by the count itself.
pub type bn_reduce_op = i32;

pub const BN_SUM: bn_reduce_op = 300;
pub const BN_PROD: bn_reduce_op = 301;
pub const BN_MEAN: bn_reduce_op = 302;
pub const BN_VAR: bn_reduce_op = 303;
pub const BN_STD: bn_reduce_op = 304;
pub const BN_MAX: bn_reduce_op = 305;
pub const BN_MIN: bn_reduce_op = 306;
pub const BN_ANY: bn_reduce_op = 307;
pub const BN_ALL: bn_reduce_op = 308;
pub const BN_LOGSUMEXP: bn_reduce_op = 309;

/// A function of each element.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bn_unary(
    op: bn_unary_op,
    x: *const bn_tensor,
    out: *mut *mut bn_tensor,
) -> bn_status {
    // SAFETY: the crate's contract.
    unsafe {
        making("bn_unary", out, || {
            let f = match op {
                BN_NEGATIVE => ops::negative,
                BN_ABS => ops::abs,
                BN_SIGN => ops::sign,
                BN_SQRT => ops::sqrt,
                BN_RSQRT => ops::rsqrt,
                BN_EXP => ops::exp,
                BN_EXPM1 => ops::expm1,
                BN_LOG => ops::log,
                BN_LOG1P => ops::log1p,
                BN_SIN => ops::sin,
                BN_COS => ops::cos,
                BN_TANH => ops::tanh,
                BN_ERF => ops::erf,
                BN_SIGMOID => ops::sigmoid,
                BN_RELU => ops::relu,
                BN_FLOOR => ops::floor,
                BN_CEIL => ops::ceil,
                BN_TRUNC => ops::trunc,
                BN_ROUND => ops::round,
                BN_LOGICAL_NOT => ops::logical_not,
                BN_ISNAN => ops::isnan,
                BN_ISFINITE => ops::isfinite,
                _ => return Err(unknown("unary operation", op)),
            };
            Ok(f(&TENSORS.get(x)?)?)
        })
    }
}

/// A function of each pair of elements. Shapes broadcast and dtypes promote, as in Python.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bn_binary(
    op: bn_binary_op,
    a: *const bn_tensor,
    b: *const bn_tensor,
    out: *mut *mut bn_tensor,
) -> bn_status {
    // SAFETY: the crate's contract.
    unsafe {
        making("bn_binary", out, || {
            let f = match op {
                BN_ADD => ops::add,
                BN_SUBTRACT => ops::subtract,
                BN_MULTIPLY => ops::multiply,
                BN_DIVIDE => ops::divide,
                BN_FLOOR_DIVIDE => ops::floor_divide,
                BN_REMAINDER => ops::remainder,
                BN_POW => ops::pow,
                BN_MAXIMUM => ops::maximum,
                BN_MINIMUM => ops::minimum,
                BN_EQUAL => ops::equal,
                BN_NOT_EQUAL => ops::not_equal,
                BN_LESS => ops::less,
                BN_LESS_EQUAL => ops::less_equal,
                BN_GREATER => ops::greater,
                BN_GREATER_EQUAL => ops::greater_equal,
                BN_LOGICAL_AND => ops::logical_and,
                BN_LOGICAL_OR => ops::logical_or,
                BN_BITWISE_AND => ops::bitwise_and,
                BN_BITWISE_OR => ops::bitwise_or,
                BN_BITWISE_XOR => ops::bitwise_xor,
                _ => return Err(unknown("binary operation", op)),
            };
            Ok(f((&TENSORS.get(a)?).into(), (&TENSORS.get(b)?).into())?)
        })
    }
}

/// `a` where `condition` holds, and `b` elsewhere.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bn_where(
    condition: *const bn_tensor,
    a: *const bn_tensor,
    b: *const bn_tensor,
    out: *mut *mut bn_tensor,
) -> bn_status {
    // SAFETY: the crate's contract.
    unsafe {
        making("bn_where", out, || {
            let (condition, a, b) = (&TENSORS.get(condition)?, &TENSORS.get(a)?, &TENSORS.get(b)?);
            Ok(ops::select(condition, a.into(), b.into())?)
        })
    }
}

/// Reduces over `count` axes, or over all if `axes` is NULL and `count` is 0. Here and below, a
/// negative axis counts from the end.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bn_reduce(
    op: bn_reduce_op,
    x: *const bn_tensor,
    axes: *const i64,
    count: usize,
    keepdims: bool,
    out: *mut *mut bn_tensor,
) -> bn_status {
    // SAFETY: the crate's contract.
    unsafe {
        making("bn_reduce", out, || {
            let given = arguments::axes("axes", axes, count)?;
            let (x, over) =
                (&TENSORS.get(x)?, Over { axes: (!axes.is_null()).then_some(given), keepdims });
            Ok(match op {
                BN_SUM => ops::sum(x, over, None),
                BN_PROD => ops::prod(x, over, None),
                BN_MEAN => ops::mean(x, over, None),
                BN_VAR => ops::var(x, over, 0.0, None),
                BN_STD => ops::std(x, over, 0.0, None),
                BN_MAX => ops::max(x, over),
                BN_MIN => ops::min(x, over),
                BN_ANY => ops::any(x, over),
                BN_ALL => ops::all(x, over),
                BN_LOGSUMEXP => ops::logsumexp(x, over),
                _ => return Err(unknown("reduction", op)),
            }?)
        })
    }
}

/// The int64 position of the first greatest element along `axis`, which is removed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bn_argmax(
    x: *const bn_tensor,
    axis: i64,
    out: *mut *mut bn_tensor,
) -> bn_status {
    // SAFETY: the crate's contract.
    unsafe { making("bn_argmax", out, || Ok(ops::argmax(&TENSORS.get(x)?, Some(axis), false)?)) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn bn_argmin(
    x: *const bn_tensor,
    axis: i64,
    out: *mut *mut bn_tensor,
) -> bn_status {
    // SAFETY: the crate's contract.
    unsafe { making("bn_argmin", out, || Ok(ops::argmin(&TENSORS.get(x)?, Some(axis), false)?)) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn bn_softmax(
    x: *const bn_tensor,
    axis: i64,
    out: *mut *mut bn_tensor,
) -> bn_status {
    // SAFETY: the crate's contract.
    unsafe { making("bn_softmax", out, || Ok(ops::softmax(&TENSORS.get(x)?, axis)?)) }
}

/// NumPy's `matmul`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bn_matmul(
    a: *const bn_tensor,
    b: *const bn_tensor,
    out: *mut *mut bn_tensor,
) -> bn_status {
    // SAFETY: the crate's contract.
    unsafe { making("bn_matmul", out, || Ok(ops::matmul(&TENSORS.get(a)?, &TENSORS.get(b)?)?)) }
}

/// NumPy's `astype`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bn_cast(
    x: *const bn_tensor,
    dtype: bn_dtype,
    out: *mut *mut bn_tensor,
) -> bn_status {
    // SAFETY: the crate's contract.
    unsafe { making("bn_cast", out, || Ok(TENSORS.get(x)?.cast(dtype_of(dtype)?)?)) }
}

/// One size may be -1, for whatever is left.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bn_reshape(
    x: *const bn_tensor,
    shape: *const i64,
    rank: usize,
    out: *mut *mut bn_tensor,
) -> bn_status {
    // SAFETY: the crate's contract.
    unsafe {
        making("bn_reshape", out, || {
            let shape = arguments::axes("shape", shape, rank)?.iter().map(|&size| Size::new(size));
            Ok(ops::reshape(&TENSORS.get(x)?, &shape.collect::<Vec<_>>())?)
        })
    }
}

/// Axis `i` of the result is axis `axes[i]` of `x`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bn_permute(
    x: *const bn_tensor,
    axes: *const i64,
    rank: usize,
    out: *mut *mut bn_tensor,
) -> bn_status {
    // SAFETY: the crate's contract.
    unsafe {
        making("bn_permute", out, || {
            Ok(ops::permute_dims(&TENSORS.get(x)?, arguments::axes("axes", axes, rank)?)?)
        })
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn bn_broadcast_to(
    x: *const bn_tensor,
    shape: *const i64,
    rank: usize,
    out: *mut *mut bn_tensor,
) -> bn_status {
    // SAFETY: the crate's contract.
    unsafe {
        making("bn_broadcast_to", out, || {
            let shape = ops::shape_of(arguments::axes("shape", shape, rank)?)?;
            Ok(TENSORS.get(x)?.broadcast_to(Size::constants(&shape))?)
        })
    }
}

/// Python's `start:stop:step` along `axis`. INT64_MIN and INT64_MAX stand for the two ends.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bn_slice(
    x: *const bn_tensor,
    axis: i64,
    start: i64,
    stop: i64,
    step: i64,
    out: *mut *mut bn_tensor,
) -> bn_status {
    // SAFETY: the crate's contract.
    unsafe {
        making("bn_slice", out, || {
            let [start, stop] = [start, stop].map(|end| Some(Size::new(end)));
            let slice = [Index::Slice { start, stop, step: Some(step) }];
            let first = ops::swapaxes(&TENSORS.get(x)?, axis, 0)?;
            Ok(ops::swapaxes(&ops::index(&first, &slice)?, axis, 0)?)
        })
    }
}

/// NumPy's `take`: `axis` is replaced by the axes of the integer `indices`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bn_take(
    x: *const bn_tensor,
    indices: *const bn_tensor,
    axis: i64,
    out: *mut *mut bn_tensor,
) -> bn_status {
    // SAFETY: the crate's contract.
    unsafe {
        making("bn_take", out, || {
            Ok(ops::take(&TENSORS.get(x)?, &TENSORS.get(indices)?, Some(axis))?)
        })
    }
}

/// Joins `count` tensors along `axis`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bn_concat(
    parts: *const *mut bn_tensor,
    count: usize,
    axis: i64,
    out: *mut *mut bn_tensor,
) -> bn_status {
    // SAFETY: the crate's contract.
    unsafe {
        making("bn_concat", out, || Ok(ops::concat(&tensors("parts", parts, count)?, Some(axis))?))
    }
}
