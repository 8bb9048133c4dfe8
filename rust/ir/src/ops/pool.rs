//! Pooling.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Primitive, Window, ensure};
use crate::{Size, Typed, Types, examples};

/// Its result's type has to be asked for.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Pool {
    pub kind: PoolKind,
    #[serde(with = "crate::serial::shared")]
    pub window: Arc<Window>,
}

/// Two pairs of transposes. Padding never wins a maximum and adds nothing to a sum.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PoolKind {
    /// `(v, x)`: `v` where each window of `x` has its first maximum. Max-pooling is `(x, x)`.
    Max,
    /// `(g, x)`: adds each `g` where its window of `x` has its first maximum.
    MaxGrad,
    /// `(x)`: the sum of each window.
    Sum,
    /// `(g)`: adds each `g` to its whole window.
    SumGrad,
}

impl Pool {
    /// A window's taps are numbered in float32, which counts exactly up to here.
    pub const MAX_TAPS: usize = 1 << 24;
}

impl Primitive for Pool {
    fn name(&self) -> String {
        ["max_pool", "max_pool_grad", "sum_pool", "sum_pool_grad"][self.kind as usize].into()
    }

    fn infer(&self, inputs: &[Typed], asked: Option<Typed>) -> Option<Types> {
        let (result, window) = (asked?, &*self.window);
        ensure!(result.is_wide_float() && inputs.iter().all(|x| x.dtype == result.dtype));
        let (large, small) = match (self.kind, inputs) {
            (PoolKind::Max, [v, x]) if v.shape == x.shape => (x.shape, result.shape),
            (PoolKind::MaxGrad, [g, x]) if x.shape == result.shape => (x.shape, g.shape),
            (PoolKind::Sum, [x]) => (x.shape, result.shape),
            (PoolKind::SumGrad, [g]) => (result.shape, g.shape),
            _ => return None,
        };
        let Window { size, padding, .. } = window;
        let taps = size.iter().fold(1usize, |taps, &size| taps.saturating_mul(size));
        ensure!(window.slides(large, small) && large[1] == small[1]);
        ensure!((1..=Pool::MAX_TAPS).contains(&taps));
        ensure!(padding.iter().zip(size).all(|(&padding, size)| padding <= size / 2));
        let gives = |ceil| {
            let sizes = window.output_sizes(Size::constants(large), padding, ceil);
            sizes.is_ok_and(|sizes| *examples(&sizes) == small[2..])
        };
        ensure!(gives(false) || gives(true));
        result.kept()
    }
}
