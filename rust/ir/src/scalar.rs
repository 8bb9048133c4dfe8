//! Single values, with and without a dtype.

use std::fmt;

use half::{bf16, f16};

use crate::{DType, Kind};

/// A number as a host language has it: of a kind, but of no particular width.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Number {
    Bool(bool),
    Int(i128),
    Float(f64),
    Complex(f64, f64),
}

impl Number {
    /// The dtype that this number has when no tensor decides.
    pub fn default_dtype(self) -> DType {
        match self {
            Number::Bool(_) => DType::Bool,
            Number::Int(_) => DType::I64,
            Number::Float(_) => DType::F32,
            Number::Complex(..) => DType::C64,
        }
    }

    /// The real part.
    pub fn to_f64(self) -> f64 {
        match self {
            Number::Bool(x) => f64::from(u8::from(x)),
            Number::Int(x) => x as f64,
            Number::Float(x) | Number::Complex(x, _) => x,
        }
    }

    pub fn imaginary(self) -> f64 {
        if let Number::Complex(_, y) = self { y } else { 0.0 }
    }

    pub fn is_zero(self) -> bool {
        self.to_f64() == 0.0 && self.imaginary() == 0.0
    }

    /// Whether `dtype` holds this number without wrapping. A float's fraction does not count.
    pub fn fits(self, dtype: DType) -> bool {
        let (low, high) = dtype.int_range();
        match self {
            Number::Complex(..) => dtype.is_complex() || dtype == DType::Bool,
            _ if dtype.kind() != Kind::Int => true,
            Number::Bool(_) => true,
            Number::Int(x) => (low..=high).contains(&x),
            Number::Float(x) => x.is_finite() && (low..=high).contains(&(x as i128)),
        }
    }
}

impl fmt::Display for Number {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Number::Bool(x) => f.write_str(if *x { "True" } else { "False" }),
            Number::Int(x) => write!(f, "{x}"),
            Number::Float(x) => write!(f, "{x:?}"),
            Number::Complex(x, y) => write!(f, "({x:?}{y:+?}j)"),
        }
    }
}

/// The step from float64 on the way to a half. The odd neighbour keeps track of whether it was
/// exact, so the two steps together round once.
pub fn round_to_odd(x: f64) -> f32 {
    let near = x as f32;
    if f64::from(near) == x || !near.is_finite() {
        return near;
    }
    let towards_zero = near.to_bits() - u32::from(f64::from(near).abs() > x.abs());
    f32::from_bits(towards_zero | 1)
}

/// One element of a real dtype, held as its bits, so that equality is exact for NaN and -0.0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Scalar {
    dtype: DType,
    bits: u64,
}

impl Scalar {
    /// Rounds or wraps `number` into `dtype`.
    pub fn new(number: Number, dtype: DType) -> Scalar {
        let bits = match (dtype, number) {
            (DType::Bool, _) => u64::from(!number.is_zero()),
            (DType::F16, _) => f16::from_f32(round_to_odd(number.to_f64())).to_bits().into(),
            (DType::BF16, _) => bf16::from_f32(round_to_odd(number.to_f64())).to_bits().into(),
            (DType::F32, _) => (number.to_f64() as f32).to_bits().into(),
            (DType::F64, _) => number.to_f64().to_bits(),
            (_, Number::Int(x)) => x as u64,
            _ => number.to_f64() as i128 as u64,
        };
        Scalar { dtype, bits: bits & (u64::MAX >> (64 - 8 * dtype.size())) }
    }

    pub fn zero(dtype: DType) -> Scalar {
        Scalar { dtype, bits: 0 }
    }

    /// The same bits, as a dtype of the same size.
    pub fn bitcast(self, dtype: DType) -> Scalar {
        Scalar { dtype, ..self }
    }

    /// Reads one element from its little-endian bytes.
    pub fn from_bytes(bytes: &[u8], dtype: DType) -> Scalar {
        let mut word = [0; 8];
        word[..dtype.size()].copy_from_slice(&bytes[..dtype.size()]);
        Scalar { dtype, bits: u64::from_le_bytes(word) }
    }

    /// The least value of `dtype`: minus infinity for a float.
    pub fn lowest(dtype: DType) -> Scalar {
        let int = Number::Int(dtype.int_range().0);
        Scalar::new(if dtype.is_float() { Number::Float(f64::NEG_INFINITY) } else { int }, dtype)
    }

    /// The greatest value of `dtype`: infinity for a float.
    pub fn highest(dtype: DType) -> Scalar {
        let int = Number::Int(dtype.int_range().1);
        Scalar::new(if dtype.is_float() { Number::Float(f64::INFINITY) } else { int }, dtype)
    }

    pub fn dtype(self) -> DType {
        self.dtype
    }

    /// The element in the low bytes of a word.
    pub fn bits(self) -> u64 {
        self.bits
    }

    pub fn number(self) -> Number {
        let unused = 64 - 8 * self.dtype.size();
        match self.dtype {
            DType::Bool => Number::Bool(self.bits != 0),
            DType::F16 => Number::Float(f16::from_bits(self.bits as u16).to_f64()),
            DType::BF16 => Number::Float(bf16::from_bits(self.bits as u16).to_f64()),
            DType::F32 => Number::Float(f32::from_bits(self.bits as u32).into()),
            DType::F64 => Number::Float(f64::from_bits(self.bits)),
            dtype if dtype.is_signed_int() => {
                Number::Int((((self.bits << unused) as i64) >> unused).into())
            }
            _ => Number::Int(self.bits.into()),
        }
    }
}
