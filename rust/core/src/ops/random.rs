//! Counter-based random numbers.
//!
//! The state is a uint64 tensor `[key, counter]`. Element `i` of a draw is a function of
//! `Philox(key, counter + i)`, so draws fuse, replay and resume like any other computation.

use std::f64::consts::TAU;

use burnish_ir::{
    BinaryOp, DType, Device, Kind, Prim, Result, Size, Tuple, bail, check_shape, examples,
};

use super::creation::iota;
use super::{Term, unary};
use crate::composite::{composite, label};
use crate::dispatch::apply;
use crate::value::Data;
use crate::{Tensor, Value, batch, device};

/// What to draw, and from which state.
#[derive(Clone, Copy)]
pub struct Draw<'a> {
    pub state: &'a Tensor,
    pub shape: &'a [Size],
    pub dtype: DType,
    pub device: Device,
}

impl Draw<'_> {
    /// Advances the state, and runs `define` on `words` tensors of random uint64 and on
    /// `arguments`.
    fn run(
        self,
        name: &'static str,
        words: usize,
        arguments: &[Value],
        define: impl FnOnce(&[Value], &[Value]) -> Result<Value>,
    ) -> Result<Value> {
        check_shape(&examples(self.shape))?;
        for argument in arguments.iter().filter(|it| it.rank() > 0) {
            argument.broadcast_to(self.shape)?;
        }
        let count: Size = self.shape.iter().product();
        device::check_dtype(self.device, self.dtype)?;
        let mut state = self.state.modify(|state| advance(state, count * words))?;
        self.state.mark_as_counter()?;
        if let Some(number) = batch::example_number()? {
            state = for_example(&state, &number.to_device(state.device)?)?;
        }
        let state = state.to_device(self.device)?;
        let inputs: Vec<_> = [&state].into_iter().chain(arguments).collect();
        composite(label!(name, shape = self.shape, dtype = self.dtype, words), &inputs, |v| {
            let part = |at: usize| v[0].narrow(0, at, 1)?.reshape(&[]);
            let key = part(0)?.broadcast_to(self.shape)?;
            let positions = iota(count, self.device)?.reshape(self.shape)?.cast(DType::U64)?;
            let word = |word: usize| {
                let start = if word == 0 { part(1)? } else { part(1)?.add(count * word)? };
                let counter = positions.add(&start)?;
                apply(Prim::Binary(BinaryOp::Philox), &[&key, &counter])
            };
            define(&(0..words).map(word).collect::<Result<Vec<_>>>()?, &v[1..])?.cast(self.dtype)
        })
    }

    /// Parameters of a float distribution, in the dtype that it is worked out in.
    fn float_arguments(self, terms: [Term; 2]) -> Result<Vec<Value>> {
        if !self.dtype.is_float() {
            bail!(DType, "expected a float dtype, got {}", self.dtype; got = self.dtype);
        }
        terms
            .iter()
            .map(|term| term.to_value(self.dtype.widened(), term.sizes(), self.device))
            .collect()
    }
}

fn advance(state: &Value, by: Size) -> Result<Value> {
    if state.dtype != DType::U64 || state.sizes() != [2] {
        bail!(
            Argument,
            "expected a random state of uint64(2,), got {}{}",
            state.dtype,
            Tuple(state.sizes())
        );
    }
    if let Data::Buffer(_) = state.data
        && state.device == Device::CPU
        && !crate::is_tracing()
    {
        let mut words = [0u64; 2];
        let host = state.to_contiguous_host()?;
        bytemuck::cast_slice_mut(&mut words)
            .copy_from_slice(host.bytes().expect("made contiguous"));
        words[1] = words[1].wrapping_add(by.fix() as u64);
        return Value::from_bytes(bytemuck::cast_slice(&words), &[2], DType::U64, Device::CPU);
    }
    composite(label!("advance", by), &[state], |v| {
        v[0].add(&iota(2.into(), state.device)?.cast(DType::U64)?.mul(by)?)
    })
}

/// Under `vmap`, each example has a key of its own, and all share the counter.
fn for_example(state: &Value, number: &Value) -> Result<Value> {
    // Inverted, so that the new keys are not words of this stream.
    let parent = unary::bitwise_invert(&state.narrow(0, 0, 1)?.reshape(&[])?)?;
    let key = apply(Prim::Binary(BinaryOp::Philox), &[&parent, &number.cast(DType::U64)?])?;
    iota(2.into(), state.device)?.eq(0)?.select(&key, state)
}

/// The top bits of `word` as a multiple of `2^-bits` in [0, 1), exact in `dtype`.
fn fraction(word: &Value, bits: i32, dtype: DType) -> Result<Value> {
    let integer = if bits < 32 { DType::I32 } else { DType::I64 };
    word.shr(i128::from(64 - bits))?.cast(integer)?.cast(dtype)?.mul(0.5f64.powi(bits))
}

/// The bits of a float's significand. With more, rounding could reach 1.
fn precision(dtype: DType) -> i32 {
    match dtype {
        DType::BF16 => 8,
        DType::F16 => 11,
        DType::F64 => 53,
        _ => 24,
    }
}

pub fn uniform(draw: Draw, low: Term, high: Term) -> Result<Value> {
    draw.run("uniform", 1, &draw.float_arguments([low, high])?, |words, bounds| {
        let unit = fraction(&words[0], precision(draw.dtype), draw.dtype.widened())?;
        unit.mul(&bounds[1].sub(&bounds[0])?)?.add(&bounds[0])
    })
}

/// The Box-Muller transform: `sqrt(-2 log(u)) cos(2 pi v)`, with `u` in (0, 1].
pub fn normal(draw: Draw, loc: Term, scale: Term) -> Result<Value> {
    if let Term::Number(scale) = scale.fixed()
        && scale.to_f64() < 0.0
    {
        bail!(Argument, "expected a scale of at least 0, got {scale}");
    }
    let dtype = draw.dtype.widened();
    let double = dtype == DType::F64;
    draw.run(
        "normal",
        1 + usize::from(double),
        &draw.float_arguments([loc, scale])?,
        |words, arguments| {
            // Float32 takes both from one word: 31 bits for `u`, whose small values make the tails.
            let bits = if double { 53 } else { 31 };
            let u = fraction(&words[0], bits, dtype)?.add(0.5f64.powi(bits))?;
            let rest = if double { words[1].clone() } else { words[0].mul(1i128 << 32)? };
            let angle = fraction(&rest, precision(dtype), dtype)?.mul(TAU)?;
            let radius = unary::sqrt(&unary::log(&u)?.mul(-2.0)?)?;
            radius.mul(&unary::cos(&angle)?)?.mul(&arguments[1])?.add(&arguments[0])
        },
    )
}

pub fn bernoulli(draw: Draw, p: Term) -> Result<Value> {
    if let Term::Number(p) = p.fixed()
        && !(0.0..=1.0).contains(&p.to_f64())
    {
        bail!(Argument, "expected a probability from 0 to 1, got {p}");
    }
    let p = p.to_value(DType::F32, p.sizes(), draw.device)?.stop_gradient();
    draw.run("bernoulli", 1, &[p], |words, p| fraction(&words[0], 24, DType::F32)?.lt(&p[0]))
}

/// The upper half of the 128-bit product, from 32-bit pieces.
fn high_product(a: &Value, b: &Value) -> Result<Value> {
    let split = |x: &Value| Result::Ok((x.shr(32)?, x.and(0xFFFF_FFFF)?));
    let ((a1, a0), (b1, b0)) = (split(a)?, split(b)?);
    let (carry, middle) = split(&a1.mul(&b0)?.add(&a0.mul(&b0)?.shr(32)?)?)?;
    a1.mul(&b1)?.add(&carry)?.add(&a0.mul(&b1)?.add(&middle)?.shr(32)?)
}

/// [`integers`] of int64, below a bound that may be free.
pub fn indices(draw: Draw, high: Size) -> Result<Value> {
    if draw.dtype != DType::I64 || high <= 0 || high > 1usize << 32 {
        return integers(draw, 0, high.fix().into());
    }
    let size = Term::from(high).to_value(DType::U64, &[], draw.device)?;
    draw.run("indices", 1, &[size], |words, size| high_product(&words[0], &size[0]))
}

/// Integers in `low..high`: the floor of a random fraction times the range. The fraction has at
/// least 32 bits more than the range, which bounds the bias by `2^-32`.
pub fn integers(draw: Draw, low: i128, high: i128) -> Result<Value> {
    let (least, greatest) = draw.dtype.int_range();
    if draw.dtype.kind() >= Kind::Float {
        bail!(DType, "expected an integer dtype, got {}", draw.dtype; got = draw.dtype);
    }
    if low >= high || low < least || high - 1 > greatest {
        bail!(
            Argument,
            "expected {least} <= low < high <= {} for {}, got {low} and {high}",
            greatest + 1, draw.dtype;
            low = low, high = high
        );
    }
    let range = high - low;
    let word = |n: i128| Term::from(i128::from(n as u64)).to_value(DType::U64, &[], draw.device);
    draw.run(
        if range == 1 << 64 { "words" } else { "integers" },
        if range > 1 << 32 { 2 } else { 1 },
        &[word(low)?, word(range)?],
        |words, arguments| {
            let (low, size) = (&arguments[0], &arguments[1]);
            let mut offset = high_product(&words[0], size)?;
            if range == 1 << 64 {
                offset = words[0].clone();
            } else if let Some(finer) = words.get(1) {
                let fraction = words[0].mul(size)?;
                offset = offset.add(&fraction.add(&high_product(finer, size)?)?.lt(&fraction)?)?;
            }
            offset.add(low)
        },
    )
}
