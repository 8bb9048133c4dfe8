//! The elementwise primitives.
//!
//! A thread holds a half as a float32, and an integer of 8 or 16 bits as one of 32.

use burnish_ir::{BinaryOp, DType, Kind, Number, ReduceOp, Scalar, UnaryOp};

use super::math::{self, choose, settle};
use crate::code::{Function, Local, Term, Var, constant, hide, parameter, repeat, select};

/// The type in which a thread holds `dtype`.
pub fn held(dtype: DType) -> DType {
    match dtype {
        DType::I8 | DType::I16 => DType::I32,
        DType::U8 | DType::U16 => DType::U32,
        _ => dtype.widened(),
    }
}

/// Drops the bits of an integer that `dtype` lacks.
fn wrap(x: Var, dtype: DType) -> Var {
    match 8 * (x.dtype.size() - dtype.size()) {
        0 => x,
        unused => x << unused >> unused,
    }
}

/// The value of stored `bits`.
pub fn decode(bits: Var, dtype: DType) -> Var {
    match dtype {
        DType::Bool => bits.to(DType::U32).ne(0),
        DType::F16 | DType::BF16 => math::from_half(bits.to(DType::U32), dtype),
        DType::I8 | DType::I16 => wrap(bits.to(DType::I32), dtype),
        DType::U8 | DType::U16 => bits.to(DType::U32),
        _ => bits.bitcast(dtype),
    }
}

/// The bits to store for `x`.
pub fn encode(x: Var, dtype: DType) -> Var {
    match dtype {
        DType::Bool | DType::I8 | DType::U8 => x.to(DType::U32).to(DType::U8),
        DType::F16 | DType::BF16 => math::to_half(x, dtype).to(DType::U16),
        DType::I16 | DType::U16 => x.to(DType::U16),
        _ => x.bits(),
    }
}

/// A scalar that is given at each launch.
pub fn scalar(value: Scalar) -> Var {
    match held(value.dtype()) {
        DType::Bool => parameter(value.bits(), DType::U32).ne(0),
        dtype => parameter(Scalar::new(value.number(), dtype).bits(), dtype),
    }
}

pub fn cast(x: Var, to: DType) -> Var {
    match (x.dtype.kind(), to) {
        (Kind::Bool, _) => x.to(held(to)),
        (Kind::Float, DType::Bool) => !math::is_zero(x),
        (_, DType::Bool) => x.ne(0),
        (_, DType::F16 | DType::BF16) => math::from_half(math::to_half(x, to), to),
        (_, DType::F32 | DType::F64) if x.dtype == to => x,
        (_, DType::F32 | DType::F64) => settle(x.to(to)),
        (Kind::Float, DType::U64) => saturate(x, to),
        // By way of int64, a negative or large float wraps into a narrow integer, as in NumPy.
        (Kind::Float, _) => wrap(saturate(x, DType::I64).to(held(to)), to),
        _ => wrap(x.to(held(to)), to),
    }
}

/// The float `x` as the nearest value of the 64-bit `to` towards zero, and NaN as 0.
fn saturate(x: Var, to: DType) -> Var {
    let (least, greatest) = to.int_range();
    let (low, high) = (x.le(least as f64), x.ge(greatest as f64));
    let within = choose(low | high | math::is_nan(x), x.like(0.0), x).to(to);
    let bound = select(low, constant(Scalar::lowest(to)), constant(Scalar::highest(to)));
    select((low | high) & !math::is_nan(x), bound, within)
}

pub fn unary(op: UnaryOp, x: Var, dtype: DType) -> Var {
    let float = dtype.is_float();
    match op {
        UnaryOp::Not if dtype == DType::Bool => !x,
        UnaryOp::Not => wrap(!x, dtype),
        UnaryOp::Neg if float => -x,
        UnaryOp::Neg => wrap(-x, dtype),
        UnaryOp::Abs if float => math::abs(x),
        UnaryOp::Abs => wrap(select(x.lt(0), -x, x), dtype),
        UnaryOp::Sign if float => {
            math::keep_nan(x, choose(math::is_zero(x), x.like(0.0), math::copysign(x.like(1.0), x)))
        }
        UnaryOp::Sign => x.gt(0).to(x.dtype) - x.lt(0).to(x.dtype),
        UnaryOp::Relu if float => choose(math::is_negative(x), x.like(0.0), x),
        UnaryOp::Relu => x.max(0),
        UnaryOp::Floor => math::integral(Function::Floor, x),
        UnaryOp::Ceil => math::integral(Function::Ceil, x),
        UnaryOp::Trunc => math::trunc(x),
        UnaryOp::Round => math::round(x),
        UnaryOp::Sqrt => settle(math::sqrt(x)),
        UnaryOp::Exp => settle(math::exp(x)),
        UnaryOp::Expm1 => settle(math::expm1(x)),
        UnaryOp::Log => settle(math::log(x)),
        UnaryOp::Log1p => settle(math::log1p(x)),
        UnaryOp::Sin => settle(math::sin(x)),
        UnaryOp::Cos => settle(math::cos(x)),
        UnaryOp::Tanh => settle(math::tanh(x)),
        UnaryOp::Erf => settle(math::erf(x)),
        UnaryOp::Sigmoid => settle(math::sigmoid(x)),
    }
}

/// `dtype` is that of the operands.
pub fn binary(op: BinaryOp, a: Var, b: Var, dtype: DType) -> Var {
    match (dtype.kind(), op) {
        (Kind::Float, _) => float_binary(op, a, b),
        (Kind::Bool, BinaryOp::And | BinaryOp::Min) => a & b,
        (Kind::Bool, BinaryOp::Or | BinaryOp::Max) => a | b,
        (Kind::Bool, BinaryOp::Xor) => a ^ b,
        (Kind::Bool, _) => integer_binary(op, a.to(DType::U32), b.to(DType::U32), DType::U32),
        _ => integer_binary(op, a, b, dtype),
    }
}

fn float_binary(op: BinaryOp, a: Var, b: Var) -> Var {
    let extreme = |wins| choose(math::ordered(wins, a, b) | math::is_nan(a), a, b);
    match op {
        // `a + -a` and `a / a` are not 0 and 1 for every `a`.
        BinaryOp::Add => settle(a + settle(b)),
        BinaryOp::Div => settle(a / settle(b)),
        // CubeCL itself takes `a - a` for 0.
        BinaryOp::Sub => settle(a - hide(b)),
        BinaryOp::Mul => settle(a * b),
        BinaryOp::FloorDiv => math::divmod(a, b).0,
        BinaryOp::Rem => math::divmod(a, b).1,
        BinaryOp::Pow => settle(math::pow(a, b)),
        BinaryOp::Max => extreme(Var::gt),
        BinaryOp::Min => extreme(Var::lt),
        BinaryOp::Eq => math::ordered(Var::eq, a, b),
        BinaryOp::Ne => !float_binary(BinaryOp::Eq, a, b),
        BinaryOp::Lt => math::ordered(Var::lt, a, b),
        BinaryOp::Le => math::ordered(Var::le, a, b),
        _ => unreachable!("no {op:?} for floats"),
    }
}

fn integer_binary(op: BinaryOp, a: Var, b: Var, dtype: DType) -> Var {
    let width = 8 * dtype.size();
    // As in NumPy, a count that is negative or too large shifts every bit out.
    let shift = || (b.bits().lt(width), b & (width - 1));
    match op {
        BinaryOp::Add => wrap(a + b, dtype),
        BinaryOp::Sub => wrap(a - b, dtype),
        BinaryOp::Mul => wrap(a * b, dtype),
        BinaryOp::FloorDiv => wrap(integer_divmod(a, b).0, dtype),
        BinaryOp::Rem => integer_divmod(a, b).1,
        BinaryOp::Pow => wrap(integer_power(a, b, width), dtype),
        BinaryOp::Max => a.max(b),
        BinaryOp::Min => a.min(b),
        BinaryOp::And => a & b,
        BinaryOp::Or => a | b,
        BinaryOp::Xor => a ^ b,
        BinaryOp::Shl => {
            let (within, count) = shift();
            select(within, wrap(a << count, dtype), 0)
        }
        BinaryOp::Shr => {
            let (within, count) = shift();
            select(within, a >> count, a >> (width - 1) >> 1)
        }
        BinaryOp::Eq => a.eq(b),
        BinaryOp::Ne => a.ne(b),
        BinaryOp::Lt => a.lt(b),
        BinaryOp::Le => a.le(b),
        BinaryOp::Philox => philox(a, b),
        BinaryOp::Div => unreachable!("integers are divided as floats"),
    }
}

/// Floored, and zeros for a divisor of 0. Only sizes are divided, which cannot overflow.
fn integer_divmod(a: Var, b: Var) -> (Var, Var) {
    let signed = a.dtype.is_signed_int();
    let size = |x: Var| if signed { select(x.lt(0), -x, x).bits() } else { x };
    let mut quotient = (size(a) / size(b).max(1)).to(a.dtype);
    if signed {
        let opposite = (a ^ b).lt(0);
        let inexact = (size(quotient) * size(b)).ne(size(a));
        quotient = select(opposite, -quotient - inexact.to(a.dtype), quotient);
    }
    (select(b.ne(0), quotient, 0), select(b.ne(0), a - quotient * b, 0))
}

fn integer_power(base: Var, exponent: Var, width: usize) -> Var {
    let (power, square) = (Local::new(base.like(1)), Local::new(base));
    repeat(width.of(DType::U32), |bit| {
        let is_set = (exponent >> bit.to(base.dtype) & 1).ne(0);
        power.set(power.get() * select(is_set, square.get(), 1));
        square.set(square.get() * square.get());
    });
    power.get()
}

/// The first two output words of Philox-4x32-10, for a counter whose upper two words are zero.
fn philox(key: Var, counter: Var) -> Var {
    const FACTORS: [u64; 2] = [0xD251_1F53, 0xCD9E_8D57];
    const BUMPS: [u64; 2] = [0x9E37_79B9, 0xBB67_AE85];
    let split = |x: Var| [x, x >> 32].map(|half| half.to(DType::U32));
    let (key, [low, high]) = (split(key), split(counter));
    let words = [low, high, low.like(0), low.like(0)].map(Local::new);
    repeat(10.of(DType::U32), |round| {
        let old = words.map(Local::get);
        for side in 0..2 {
            let (source, factor) = (old[2 - 2 * side], FACTORS[1 - side]);
            let key = key[side] + round * BUMPS[side];
            words[2 * side].set(source.mul_high(factor) ^ old[2 * side + 1] ^ key);
            words[2 * side + 1].set(source * factor);
        }
    });
    words[0].get().to(DType::U64) | words[1].get().to(DType::U64) << 32
}

pub fn identity(op: ReduceOp, dtype: DType) -> Var {
    match op.identity(dtype).number() {
        Number::Bool(value) => i32::from(value).of(DType::U32).ne(0),
        number => constant(Scalar::new(number, held(dtype))),
    }
}

pub fn combine(op: ReduceOp, a: Var, b: Var, dtype: DType) -> Var {
    match op {
        ReduceOp::Sum if dtype.is_float() => a + b,
        ReduceOp::Sum => binary(BinaryOp::Add, a, b, dtype),
        ReduceOp::Prod => binary(BinaryOp::Mul, a, b, dtype),
        ReduceOp::Max => binary(BinaryOp::Max, a, b, dtype),
        ReduceOp::Min => binary(BinaryOp::Min, a, b, dtype),
    }
}
