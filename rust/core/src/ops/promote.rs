//! Bringing operands to one dtype and one shape.

use burnish_ir::{DType, Device, Kind, Number, Quantity, Result, Scalar, Size, Sizes, Tuple, bail};

use crate::{Value, device, precision, scope};

/// An operand: a tensor's value, or a number that takes on the dtype of the tensors beside it.
#[derive(Clone, Copy)]
pub enum Term<'a> {
    Value(&'a Value),
    Number(Number),
    /// A number that is computed from free sizes.
    Free(Quantity),
}

impl<'a> From<&'a Value> for Term<'a> {
    fn from(value: &'a Value) -> Self {
        Term::Value(value)
    }
}

impl From<f64> for Term<'_> {
    fn from(x: f64) -> Self {
        Term::Number(Number::Float(x))
    }
}

impl From<i128> for Term<'_> {
    fn from(x: i128) -> Self {
        Term::Number(Number::Int(x))
    }
}

impl From<Quantity> for Term<'_> {
    fn from(x: Quantity) -> Self {
        if x.is_free() { Term::Free(x) } else { Term::Number(x.example()) }
    }
}

impl From<Size> for Term<'_> {
    fn from(x: Size) -> Self {
        Quantity::from(x).into()
    }
}

impl<'a> Term<'a> {
    /// With a plain number in the place of a free one, on the condition that it stays that.
    pub fn fixed(self) -> Self {
        if let Term::Free(number) = self { Term::Number(number.fix()) } else { self }
    }

    /// The number that it is in this call, if it is one.
    fn example(self) -> Option<Number> {
        match self {
            Term::Value(_) => None,
            Term::Number(number) => Some(number),
            Term::Free(number) => Some(number.example()),
        }
    }

    pub fn value(self) -> Option<&'a Value> {
        if let Term::Value(value) = self { Some(value) } else { None }
    }

    pub fn sizes(self) -> &'a [Size] {
        self.value().map_or(&[], Value::sizes)
    }

    /// Its dtype when it stands alone.
    pub fn dtype(self) -> DType {
        match self {
            Term::Value(value) => value.dtype,
            Term::Number(number) => number.default_dtype(),
            Term::Free(number) => number.example().default_dtype(),
        }
    }

    /// As a value of `dtype` and `shape`. A number is put on `device`.
    pub fn to_value(self, dtype: DType, shape: &[Size], device: Device) -> Result<Value> {
        match self {
            Term::Value(value) => value.cast(dtype)?.broadcast_to(shape),
            Term::Free(number) if dtype.is_complex() => Term::Free(number)
                .to_value(dtype.real(), &[], device)?
                .cast(dtype)?
                .broadcast_to(shape),
            Term::Free(number) => {
                // Whether it fits is checked again for each new set of sizes.
                Term::Number(number.example()).to_value(dtype, &[], device)?;
                let record = |context: &mut scope::Context| {
                    Some(context.trace.as_mut()?.record_number(number, dtype, device))
                };
                match scope::with(record) {
                    Some(scalar) => scalar?.broadcast_to(shape),
                    None => self.fixed().to_value(dtype, shape, device),
                }
            }
            Term::Number(number) if dtype.is_complex() => {
                super::complex::constant(number, dtype, device)?.broadcast_to(shape)
            }
            Term::Number(number) if number.fits(dtype) => {
                Ok(Value::splat(Scalar::new(number, dtype), shape, device))
            }
            Term::Number(number) => {
                bail!(
                    DType,
                    "{number} does not fit in {dtype}; convert the tensor to a wider dtype";
                    value = number.to_string(), dtype = dtype
                )
            }
        }
    }
}

/// The dtype of an operation on tensors of `dtypes` and on `numbers`. A number decides it only if
/// it is of a later kind than every tensor.
pub fn promote(
    dtypes: impl Iterator<Item = DType>,
    numbers: impl Iterator<Item = Number>,
) -> Option<DType> {
    // Floats first, so that int64 and uint64 beside a float32 do not make a float64 on the way.
    let (mut floats, mut others) = (None, None);
    for dtype in dtypes {
        let group: &mut Option<DType> =
            if dtype.kind() >= Kind::Float { &mut floats } else { &mut others };
        *group = Some(group.map_or(dtype, |so_far| so_far.promote(dtype)));
    }
    let later = |a: DType, b: DType| match b.kind() > a.kind() {
        true if a.is_float() => a.complex(),
        true => b,
        false => a,
    };
    floats.or(others).into_iter().chain(numbers.map(Number::default_dtype)).reduce(later)
}

pub(super) fn common_dtype(terms: &[Term]) -> DType {
    let dtypes = terms.iter().filter_map(|term| term.value()).map(Value::dtype);
    promote(dtypes, terms.iter().filter_map(|term| term.example())).expect("there is a term")
}

pub(super) fn common_device(terms: &[Term]) -> Result<Device> {
    terms.iter().find_map(|term| term.value()).map_or_else(device::default, |x| Ok(x.device))
}

/// What an axis of size `from` is taken as, to broadcast to `to`: 1, or `to` itself. A free size
/// is taken to be 1 only if nothing else fits.
#[inline]
pub(super) fn stretched(from: Size, to: Size) -> Option<Size> {
    match from {
        _ if from.is(1) => Some(Size::ONE),
        _ if from.matches(to) => Some(to),
        _ => from.matches(1).then_some(Size::ONE),
    }
}

/// The shape that all of `shapes` broadcast to.
pub(crate) fn common_shape(shapes: &[&[Size]]) -> Result<Sizes> {
    let rank = shapes.iter().map(|shape| shape.len()).max().unwrap_or(0);
    let mut common = Sizes::from_elem(Size::ONE, rank);
    for shape in shapes {
        for (so_far, &size) in common.iter_mut().rev().zip(shape.iter().rev()) {
            if so_far.is(1) {
                *so_far = size;
            } else if stretched(size, *so_far).is_none() {
                if so_far.matches(1) {
                    *so_far = size;
                    continue;
                }
                let all: Vec<_> = shapes.iter().map(|shape| Tuple(shape).to_string()).collect();
                bail!(
                    Shape,
                    "shapes {} cannot be broadcast together: sizes {so_far} and {size} differ",
                    all.join(" and ");
                    first = shapes[0], other = *shape
                );
            }
        }
    }
    Ok(common)
}

/// `new` with the dtype and device of `target`, broadcast to `shape`, if that loses no kind.
pub fn storable(new: Term, target: &Value, shape: &[Size]) -> Result<Value> {
    if new.dtype().kind() > target.dtype.kind() {
        bail!(
            DType,
            "cannot store {} in a tensor of {}; convert it with astype first",
            new.dtype(), target.dtype;
            expected = target.dtype, got = new.dtype()
        );
    }
    if let Some(new) = new.value().filter(|new| new.device != target.device) {
        bail!(
            Device,
            "cannot store a value from {} in a tensor on {}; move it with `to`",
            new.device,
            target.device
        );
    }
    new.to_value(target.dtype, shape, target.device)
}

/// The input, weight and bias of a layer that is a product, in one dtype and as `autocast` has it.
pub(super) fn layer_factors(
    input: &Value,
    weight: &Value,
    bias: Option<&Value>,
) -> Result<(Value, Value, Option<Value>)> {
    let (input, weight) = (precision::factor(input)?, precision::factor(weight)?);
    let bias = bias.map(precision::factor).transpose()?;
    layer_dtype(&input, &[Some(&weight), bias.as_ref()])?;
    Ok((input, weight, bias))
}

/// The dtype that a layer's input and weights share.
pub(super) fn layer_dtype(input: &Value, weights: &[Option<&Value>]) -> Result<DType> {
    let dtype = input.dtype;
    if let Some(other) = weights.iter().flatten().find(|weight| weight.dtype != dtype) {
        bail!(
            DType,
            "the input is {dtype} but the weights are {}; convert the input with astype, or the \
             model with `to`",
            other.dtype;
            expected = other.dtype, got = dtype
        );
    }
    if !dtype.is_float() {
        bail!(DType, "expected a float input, got {dtype}; convert it with astype"; got = dtype);
    }
    Ok(dtype)
}
