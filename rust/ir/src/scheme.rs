//! How a frozen weight is stored: in GGUF's blocks, or as halves.

use std::str::FromStr;

use crate::{DType, Error, Result, bail};

/// Below, `d` and `m` are float16, and a block's fields are in order.
///
/// Sixteen bytes of *nibbles* hold values 0 to 15 in their low halves and 16 to 31 in their high
/// ones. In the `K` schemes, 32 bytes hold two runs of 32 values in that way.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scheme {
    /// `d`, and 32 int8: `d * q`.
    Q8_0,
    /// `d`, and nibbles: `d * (q - 8)`.
    Q4_0,
    /// `d`, `m`, and nibbles: `d * q + m`.
    Q4_1,
    /// `d`, 32 fifth bits, and nibbles: `d * (q - 16)`.
    Q5_0,
    /// `d`, `m`, 32 fifth bits, and nibbles: `d * q + m`.
    Q5_1,
    /// `d`, `m`, 12 bytes with a scale and a minimum of 6 bits for each of 8 runs, and nibbles:
    /// `d * scale * q - m * minimum`.
    Q4K,
    /// The same, and before the nibbles 32 bytes whose bit `r` is a fifth bit of run `r`.
    Q5K,
    /// 128 bytes of nibbles, 64 with the two top bits, an int8 scale for every 16 values, and `d`:
    /// `d * scale * (q - 32)`.
    Q6K,
    F16,
    BF16,
}

impl Scheme {
    const NAMES: [(Scheme, &str); 10] = [
        (Scheme::Q8_0, "q8_0"),
        (Scheme::Q4_0, "q4_0"),
        (Scheme::Q4_1, "q4_1"),
        (Scheme::Q5_0, "q5_0"),
        (Scheme::Q5_1, "q5_1"),
        (Scheme::Q4K, "q4_k"),
        (Scheme::Q5K, "q5_k"),
        (Scheme::Q6K, "q6_k"),
        (Scheme::F16, "float16"),
        (Scheme::BF16, "bfloat16"),
    ];

    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize].1
    }

    /// Of the tensor that holds the blocks.
    pub fn dtype(self) -> DType {
        match self {
            Scheme::F16 => DType::F16,
            Scheme::BF16 => DType::BF16,
            _ => DType::U8,
        }
    }

    /// The values in a block, and the elements of that tensor that it takes.
    pub const fn block(self) -> (usize, usize) {
        match self {
            Scheme::Q8_0 => (32, 34),
            Scheme::Q4_0 => (32, 18),
            Scheme::Q4_1 => (32, 20),
            Scheme::Q5_0 => (32, 22),
            Scheme::Q5_1 => (32, 24),
            Scheme::Q4K => (256, 144),
            Scheme::Q5K => (256, 176),
            Scheme::Q6K => (256, 210),
            Scheme::F16 | Scheme::BF16 => (1, 1),
        }
    }
}

impl FromStr for Scheme {
    type Err = Error;

    fn from_str(name: &str) -> Result<Scheme> {
        let Some(&(scheme, _)) = Self::NAMES.iter().find(|known| known.1 == name) else {
            let names = Self::NAMES.map(|known| known.1).join(", ");
            bail!(Argument, "expected one of the schemes {names}, got {name:?}"; scheme = name.to_owned());
        };
        Ok(scheme)
    }
}
