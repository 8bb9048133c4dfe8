//! Element types and their promotion.

use std::fmt;

/// The type of a tensor's elements. Each is stored as itself; a bool takes one byte. Graphs and
/// backends never see a complex type, only pairs of its parts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DType {
    Bool,
    I8,
    I16,
    I32,
    I64,
    U8,
    U16,
    U32,
    U64,
    F16,
    BF16,
    F32,
    F64,
    C64,
    C128,
}

/// A family of dtypes, ordered so that a later kind can take the values of an earlier one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Bool,
    Int,
    Float,
    Complex,
}

use DType::*;

impl DType {
    /// Every dtype, in the order of its discriminant.
    pub const ALL: [DType; 15] =
        [Bool, I8, I16, I32, I64, U8, U16, U32, U64, F16, BF16, F32, F64, C64, C128];

    /// The name that NumPy gives the same type.
    pub fn name(self) -> &'static str {
        match self {
            Bool => "bool",
            I8 => "int8",
            I16 => "int16",
            I32 => "int32",
            I64 => "int64",
            U8 => "uint8",
            U16 => "uint16",
            U32 => "uint32",
            U64 => "uint64",
            F16 => "float16",
            BF16 => "bfloat16",
            F32 => "float32",
            F64 => "float64",
            C64 => "complex64",
            C128 => "complex128",
        }
    }

    pub fn from_name(name: &str) -> Option<DType> {
        Self::ALL.into_iter().find(|dtype| dtype.name() == name)
    }

    /// Bytes in one element.
    pub fn size(self) -> usize {
        match self {
            Bool | I8 | U8 => 1,
            I16 | U16 | F16 | BF16 => 2,
            I32 | U32 | F32 => 4,
            I64 | U64 | F64 | C64 => 8,
            C128 => 16,
        }
    }

    pub fn kind(self) -> Kind {
        match self {
            Bool => Kind::Bool,
            F16 | BF16 | F32 | F64 => Kind::Float,
            C64 | C128 => Kind::Complex,
            _ => Kind::Int,
        }
    }

    pub fn is_float(self) -> bool {
        self.kind() == Kind::Float
    }

    pub fn is_complex(self) -> bool {
        matches!(self, C64 | C128)
    }

    /// The type of a complex number's parts. Any other type is its own.
    pub fn real(self) -> DType {
        match self {
            C64 => F32,
            C128 => F64,
            _ => self,
        }
    }

    /// The complex type that goes with this one.
    pub fn complex(self) -> DType {
        if self.real() == F64 { C128 } else { C64 }
    }

    /// The unsigned integer of the same size.
    pub fn bits(self) -> DType {
        [U8, U16, U32, U64][self.real().size().ilog2() as usize]
    }

    pub fn is_signed_int(self) -> bool {
        matches!(self, I8 | I16 | I32 | I64)
    }

    pub fn is_unsigned_int(self) -> bool {
        matches!(self, U8 | U16 | U32 | U64)
    }

    /// The type that arithmetic on this one is done in: float32 for the halves.
    pub fn widened(self) -> DType {
        if matches!(self, F16 | BF16) { F32 } else { self }
    }

    /// This type if it is a float or complex, and otherwise the default float.
    pub fn or_float(self) -> DType {
        if self.kind() >= Kind::Float { self } else { F32 }
    }

    /// The least and greatest value of a bool or integer type.
    pub fn int_range(self) -> (i128, i128) {
        let bits = 8 * self.real().size() as u32;
        match self {
            Bool => (0, 1),
            _ if self.is_signed_int() => (-(1 << (bits - 1)), (1 << (bits - 1)) - 1),
            _ => (0, (1 << bits) - 1),
        }
    }

    /// The type of an operation between two tensors: NumPy's within a kind, and across kinds
    /// the operand of the later kind.
    pub fn promote(self, other: DType) -> DType {
        if self == other {
            return self;
        }
        if self.is_complex() || other.is_complex() {
            return self.real().promote(other.real()).complex();
        }
        if self.kind() != other.kind() {
            return if self.kind() > other.kind() { self } else { other };
        }
        let wider = if self.size() > other.size() { self } else { other };
        if self.is_float() {
            return if self.size() == other.size() { F32 } else { wider };
        }
        if self.is_signed_int() == other.is_signed_int() {
            return wider;
        }
        let (signed, unsigned) = if self.is_signed_int() { (self, other) } else { (other, self) };
        match unsigned {
            _ if signed.size() > unsigned.size() => signed,
            U8 => I16,
            U16 => I32,
            U32 => I64,
            _ => F64,
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
