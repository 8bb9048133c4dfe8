//! Weights that are stored in blocks of few bits, or as 16-bit floats.

use serde::{Deserialize, Serialize};

use super::{Primitive, ensure, only};
use crate::{DType, Layout, Scheme, Sizes, Type, Typed, Types, Use};

/// Float32 of `(m, k)` by the transpose of `n` rows of blocks, each of `k` values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct QuantizedMatmul {
    pub scheme: Scheme,
    /// Whether the first factor may be rounded to 8 bits, with a scale for every 32 values or fewer.
    #[serde(default)]
    pub rounds: bool,
}

impl Primitive for QuantizedMatmul {
    fn name(&self) -> String {
        format!("matmul_{}", self.scheme.name())
    }

    fn infer(&self, inputs: &[Typed], _: Option<Typed>) -> Option<Types> {
        let (&[x, blocks], (values, size)) =
            (<&[_; 2]>::try_from(inputs).ok()?, self.scheme.block());
        let (&[_, k], &[_, stored]) = (x.shape, blocks.shape) else { return None };
        ensure!(x.dtype == DType::F32 && blocks.dtype == self.scheme.dtype());
        ensure!(k.is_multiple_of(values) && k / values * size == stored);
        Type::only(x.dtype, &[x.sizes[0], blocks.sizes[0]])
    }

    fn takes_halves(&self) -> bool {
        true
    }

    fn multiply_adds(&self, inputs: &[Use], _: &[usize], result: &Layout) -> usize {
        result.numel().saturating_mul(inputs[0].last_size())
    }
}

/// From bytes along the last axis to float32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Dequantize {
    pub scheme: Scheme,
}

impl Primitive for Dequantize {
    fn name(&self) -> String {
        format!("dequantize_{}", self.scheme.name())
    }

    fn infer(&self, inputs: &[Typed], _: Option<Typed>) -> Option<Types> {
        let (blocks, (values, size)) = (only(inputs)?, self.scheme.block());
        ensure!([blocks.dtype, self.scheme.dtype()] == [DType::U8; 2]);
        ensure!(blocks.shape.last()?.is_multiple_of(size));
        let (mut sizes, last) = (Sizes::from_slice(blocks.sizes), blocks.rank() - 1);
        sizes[last] = sizes[last] / size * values;
        Type::only(DType::F32, &sizes)
    }
}
