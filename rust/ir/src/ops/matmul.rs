//! Matrix products.

use serde::{Deserialize, Serialize};

use super::{Primitive, ensure};
use crate::{Layout, Sizes, Type, Typed, Types, Use};

/// What a float32 matmul or convolution may do to its factors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Precision {
    Highest,
    /// Round them to 11 significant bits, for NVIDIA's tensor cores. Sums stay float32.
    Tf32,
    /// Round the first to 8 bits, with a scale for every 128 values or fewer along the depth, if the
    /// second is widened from int8. The compiler then has it [read](crate::Backend::takes_int8) as int8.
    Int8,
    /// They are bfloat16 values already, as the compiler has found. Subnormals may count as zero.
    #[serde(skip)]
    Bf16,
}

impl Precision {
    /// That of a product's derivatives, which pass straight through the rounding of a factor.
    pub fn of_gradient(self) -> Precision {
        if self == Precision::Int8 { Precision::Highest } else { self }
    }
}

/// `(batch.., m, k)` by `(batch.., k, n)`, on float32 or float64.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Matmul {
    pub precision: Precision,
}

impl Primitive for Matmul {
    fn name(&self) -> String {
        match self.precision {
            Precision::Highest | Precision::Bf16 => "matmul",
            Precision::Tf32 => "matmul_tf32",
            Precision::Int8 => "matmul_int8",
        }
        .into()
    }

    fn infer(&self, inputs: &[Typed], _: Option<Typed>) -> Option<Types> {
        let &[a, b] = inputs else { return None };
        let ((stack, [_, k]), (other, [depth, _])) =
            (a.shape.split_last_chunk()?, b.shape.split_last_chunk()?);
        ensure!(a.is_wide_float() && b.dtype == a.dtype && (stack, k) == (other, depth));
        let mut sizes = Sizes::from_slice(a.sizes);
        sizes[a.rank() - 1] = b.sizes[a.rank() - 1];
        Type::only(a.dtype, &sizes)
    }

    fn takes_halves(&self) -> bool {
        true
    }

    fn is_product(&self) -> bool {
        true
    }

    fn bias_axis(&self, rank: usize) -> Option<usize> {
        rank.checked_sub(1)
    }

    fn multiply_adds(&self, inputs: &[Use], _: &[usize], result: &Layout) -> usize {
        result.numel().saturating_mul(inputs[0].last_size())
    }
}
