//! New tensors.

use burnish_ir::{
    DType, Device, Kind, Number, Prim, Result, Scalar, Size, Type, bail, check_shape, examples,
};

use super::Term;
use crate::composite::{composite, label};
use crate::dispatch::evaluate;
use crate::value::Data;
use crate::{Value, device, scope};

/// For a real `x`.
pub(crate) fn full_like(x: &Value, fill: f64) -> Value {
    Value::splat(Scalar::new(Number::Float(fill), x.dtype), x.sizes(), x.device)
}

pub(crate) fn zeros_like(x: &Value) -> Value {
    Value::zeros(x.sizes(), x.dtype, x.device)
}

/// `0..len` as int64.
pub(crate) fn iota(len: Size, device: Device) -> Result<Value> {
    evaluate(&Prim::Iota, &[], &Type::new(DType::I64, &[len]), device)
}

/// The position along `axis`, shaped to broadcast against `x`.
pub(crate) fn positions(x: &Value, axis: usize) -> Result<Value> {
    iota(x.sizes()[axis], x.device)?.along(x.rank(), axis)
}

pub fn full(shape: &[Size], fill: Term, dtype: DType, device: Device) -> Result<Value> {
    check_shape(&examples(shape))?;
    device::check_dtype(device, dtype)?;
    let moved = fill.value().map(|fill| fill.cast(dtype)?.to_device(device)).transpose()?;
    let value = moved.as_ref().map_or(fill, Term::Value).to_value(dtype, shape, device)?;
    // A trace needs no memory for it. Otherwise it is made now, so that a lack of memory shows
    // here.
    match value.real_form().data {
        Data::Splat(_) if !scope::is_tracing() => value.copy_as(dtype),
        _ => Ok(value),
    }
}

pub fn arange(
    start: Number,
    stop: Number,
    step: Number,
    dtype: Option<DType>,
    device: Device,
) -> Result<Value> {
    device::backend(device)?;
    let exact = |x: Number| match x {
        Number::Float(_) | Number::Complex(..) => None,
        Number::Bool(x) => Some(i128::from(x)),
        Number::Int(x) => Some(x),
    };
    if [start, stop, step].iter().any(|x| matches!(x, Number::Complex(..))) {
        bail!(DType, "expected real bounds and a real step, got {start}, {stop} and {step}");
    }
    let integers = exact(start).zip(exact(stop)).zip(exact(step));
    let dtype = dtype.unwrap_or(if integers.is_some() { DType::I64 } else { DType::F32 });
    let estimate = ((stop.to_f64() - start.to_f64()) / step.to_f64()).ceil();
    if !estimate.is_finite() {
        bail!(
            Argument,
            "expected finite bounds and a step other than 0, got {start}, {stop} and {step}"
        );
    }
    let (len, work) = match integers {
        Some(((start, stop), step)) => {
            let len = (stop.saturating_sub(start) * step.signum())
                .max(0)
                .unsigned_abs()
                .div_ceil(step.unsigned_abs());
            (
                usize::try_from(len).unwrap_or(usize::MAX),
                if dtype.real().is_float() { DType::F64 } else { DType::I64 },
            )
        }
        // The quotient may underflow to 0, and the start still lie before the stop.
        None => {
            let has_start = (stop.to_f64() - start.to_f64()) * step.to_f64().signum() > 0.0;
            ((estimate as usize).max(has_start.into()), DType::F64)
        }
    };
    // An infinite step times 0 would be NaN.
    let step = if len == 1 { Number::Int(0) } else { step };
    check_shape(&[len])?;
    if let Some(((start, _), step)) = integers.filter(|_| len > 0 && dtype.kind() == Kind::Int) {
        for end in [start, start.saturating_add(step.saturating_mul(len as i128 - 1))] {
            Term::from(end).to_value(dtype, &[], device)?;
        }
    }
    let maker = if device::supports(device, work)? { device } else { Device::CPU };
    let [start, step] = [start, step].map(|x| Value::splat(Scalar::new(x, work), &[], maker));
    let values = composite(label!("arange", len, dtype), &[&start, &step], |v| {
        iota(len.into(), maker)?.cast(work)?.mul(&v[1])?.add(&v[0])?.cast(dtype)
    });
    values?.to_device(device)
}

/// [`arange`] for integer bounds that may be free.
pub fn range(
    start: Size,
    stop: Size,
    step: Size,
    dtype: Option<DType>,
    device: Device,
) -> Result<Value> {
    let dtype = dtype.unwrap_or(DType::I64);
    let len = if step > 0 {
        (stop - start).max(0).div_ceil(step)
    } else {
        (start - stop).max(0).div_ceil(-step)
    };
    if step != 0 && len.vanishes() {
        return Ok(Value::zeros(&[Size::ZERO], dtype, device));
    } else if step == 0 {
        let [start, stop, step] = [start, stop, step].map(|it| Number::Int(it.fix().into()));
        return arange(start, stop, step, Some(dtype), device);
    }
    let (least, greatest) = dtype.int_range();
    let fits = |end: &Size| *end >= Size::new(least) && *end <= Size::new(greatest);
    let is_narrow = dtype.kind() == Kind::Int && dtype.size() < 8 || dtype.is_unsigned_int();
    if let Some(end) =
        [start, start + (len - 1).max(0) * step].iter().find(|end| is_narrow && !fits(end))
    {
        Term::from(*end).to_value(dtype, &[], device)?;
    }
    let steps = iota(len, device)?;
    let scaled = if step.is(1) { steps } else { steps.mul(step)? };
    if start.is(0) { scaled } else { scaled.add(start)? }.cast(dtype)
}

/// Ones on the diagonal that is `k` places above the main one.
pub fn eye(rows: Size, columns: Size, k: i64, dtype: DType, device: Device) -> Result<Value> {
    check_shape(&examples(&[rows, columns]))?;
    device::backend(device)?;
    let k = Value::splat(Scalar::new(Number::Int(k.into()), DType::I64), &[], device);
    composite(label!("eye", rows, columns, dtype), &[&k], |v| {
        let (across, down) = (iota(columns, device)?.sub(&v[0])?, iota(rows, device)?.along(2, 0)?);
        // Floats compare in one short loop, and no larger number rounds to a row's.
        if dtype == DType::F32 && rows.known().is_some_and(|rows| rows < 1 << 24) {
            return across.cast(dtype)?.eq(&down.cast(dtype)?)?.select(1.0, 0.0);
        }
        across.eq(&down)?.cast(dtype)
    })
}
