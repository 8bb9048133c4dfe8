//! Convolution.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Precision, Primitive, Window, ensure};
use crate::{Dims, Layout, Result, Tuple, Typed, Types, Use, bail, check_shape};

/// The CPU plans a matmul for each position within a stride that some tap reaches.
const MAX_PHASES: usize = 1 << 16;

/// Its result's type has to be asked for. The number of groups follows from the channels.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Conv {
    pub kind: ConvKind,
    #[serde(with = "crate::serial::shared")]
    pub window: Arc<Window>,
    pub precision: Precision,
}

/// Convolution is linear in `x`, `w` and the cotangent `g`, so these three are closed under
/// differentiation. `w` is `(out channels, in channels / groups, window..)`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ConvKind {
    /// `(x, w)` to the output.
    Forward,
    /// `(g, w)` to the shape of `x`.
    InputGrad,
    /// `(x, g)` to the shape of `w`.
    WeightGrad,
}

impl Conv {
    /// Which of the two operands and the result is the input, the weight and the output.
    pub fn roles<T>(&self, [a, b, result]: [T; 3]) -> [T; 3] {
        match self.kind {
            ConvKind::Forward => [a, b, result],
            ConvKind::InputGrad => [result, b, a],
            ConvKind::WeightGrad => [a, result, b],
        }
    }

    /// For the layouts of the two operands and the result.
    pub fn groups(&self, layouts: [&Layout; 3]) -> usize {
        let [x, w, _] = self.roles(layouts);
        x.shape[1] / w.shape[1]
    }

    /// The layout of a result whose rows are output channels. Against the weight, that of its
    /// gradient is one plain transpose, which an update reads quickly.
    pub fn channels_innermost(&self, shape: &[usize]) -> Layout {
        match self.kind {
            ConvKind::WeightGrad => Layout::dense(shape, (1..shape.len()).chain([0])),
            ConvKind::Forward | ConvKind::InputGrad => Layout::channels_last(shape),
        }
    }

    pub fn check_phases(&self) -> Result<()> {
        let Window { size, stride, .. } = &*self.window;
        let each = size.iter().zip(stride).map(|(size, stride)| *size.min(stride));
        if self.kind == ConvKind::InputGrad && each.fold(1, usize::saturating_mul) > MAX_PHASES {
            bail!(
                Argument,
                "in a transposed convolution or an input's gradient, a window and its stride may \
                 share at most {MAX_PHASES} positions, got {} and {}",
                Tuple(size),
                Tuple(stride)
            );
        }
        Ok(())
    }
}

impl Primitive for Conv {
    fn name(&self) -> String {
        let name = ["conv", "conv_input_grad", "conv_weight_grad"][self.kind as usize];
        if self.precision == Precision::Int8 { format!("{name}_int8") } else { name.into() }
    }

    fn infer(&self, inputs: &[Typed], asked: Option<Typed>) -> Option<Types> {
        let (&[a, b], result) = (<&[_; 2]>::try_from(inputs).ok()?, asked?);
        ensure!(a.is_wide_float() && [b.dtype, result.dtype] == [a.dtype; 2]);
        if [a, b, result].into_iter().any(Typed::is_empty) {
            return result.kept();
        }
        let ([x, w, y], window) = (self.roles([a.shape, b.shape, result.shape]), &*self.window);
        let Window { size, stride, dilation, padding } = window;
        ensure!(window.slides(x, y) && w.get(2..) == Some(size) && w[0] == y[1]);
        ensure!(x[1].is_multiple_of(w[1]) && w[0].is_multiple_of(x[1] / w[1]));
        // Padding "same" may add one zero at the end, and a transposed convolution some elements.
        let fits = |d: usize| {
            let [input, output, size, stride, dilation, padding] =
                [x[2 + d], y[2 + d], size[d], stride[d], dilation[d], padding[d]]
                    .map(|n| n as i128);
            let spare = input + 2 * padding - ((output - 1) * stride + (size - 1) * dilation + 1);
            (-1..stride.max(dilation)).contains(&spare)
        };
        ensure!((0..size.len()).all(fits) && self.check_phases().is_ok());
        // A backend may pad an operand by the window's reach.
        let padded = (0..size.len()).map(|d| 2 * (x[2 + d] + 2 * padding[d]));
        check_shape(&[x[0], x[1].max(y[1])].into_iter().chain(padded).collect::<Dims>()).ok()?;
        result.kept()
    }

    fn takes_halves(&self) -> bool {
        true
    }

    fn is_product(&self) -> bool {
        true
    }

    fn bias_axis(&self, _: usize) -> Option<usize> {
        (self.kind == ConvKind::Forward).then_some(1)
    }

    fn multiply_adds(&self, inputs: &[Use], _: &[usize], result: &Layout) -> usize {
        let [_, w, y] = self.roles([&inputs[0].operand.layout, &inputs[1].operand.layout, result]);
        y.numel().saturating_mul(w.numel() / w.shape[0])
    }
}
