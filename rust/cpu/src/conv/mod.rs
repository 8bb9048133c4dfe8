//! Convolution, by the method that suits its window and its sizes.

mod direct;
mod grouped;
mod lines;
mod padding;
mod planar;
mod scattered;
mod winograd;

use std::sync::Arc;

use burnish_ir::{Conv, ConvKind, DType, KernelCall, Layout, Operand, Task, Use, Window};

use self::direct::Direct;
pub use self::direct::positions;
use self::grouped::Grouped;
pub use self::padding::Padding;
use self::scattered::Scattered;
use self::winograd::Winograd;
use crate::epilogue;
use crate::executable::{CpuKernel, Launch, operands};
use crate::product::Producer;
use crate::quantized::Int8Product;
use crate::simd::Real;

impl CpuKernel for Conv {
    fn input_layout(&self, _: &[usize]) -> Option<Layout> {
        None
    }

    fn result_layout(&self, _: usize, shape: &[usize], inputs: &[Use]) -> Layout {
        match self.kind != ConvKind::WeightGrad
            && inputs[1].operand.dtype != DType::I8
            && planar::suits(self, &inputs[0].operand.layout.shape, shape)
        {
            true => Layout::contiguous(shape),
            false => self.channels_innermost(shape),
        }
    }

    fn prepare(&self, call: &KernelCall, task: &Task) -> Box<dyn Launch> {
        let result = &call.epilogue.as_ref().expect("it has one").result.layout;
        let conv = &spread(self, task, result);
        let across = match self.kind {
            ConvKind::WeightGrad => 0,
            _ if is_planar(conv, &operands(&task.inputs), result) => result.shape.len() - 1,
            _ => 1,
        };
        epilogue::prepare(call, task, across, |inputs, result| match inputs[1].dtype {
            DType::I8 => {
                Box::new(Int8Product::of_conv(&inputs[0], &inputs[1].layout, result, &conv.window))
            }
            DType::F32 => choose::<f32>(conv, inputs, result),
            _ => choose::<f64>(conv, inputs, result),
        })
    }
}

fn is_planar(conv: &Conv, inputs: &[Operand], result: &Layout) -> bool {
    let made = if conv.kind == ConvKind::WeightGrad { &inputs[1].layout } else { result };
    inputs[1].dtype != DType::I8 && planar::suits(conv, &inputs[0].layout.shape, &made.shape)
}

/// About how many times as fast as the direct sum Winograd's method is.
const WINOGRAD_GAIN: f64 = 2.5;

fn choose<T: Real>(conv: &Conv, inputs: &[Operand], result: &Layout) -> Box<dyn Producer> {
    if is_planar(conv, inputs, result) {
        return Box::new(Direct::<T>::new(conv, inputs, result));
    } else if let Some(grouped) = Grouped::<T>::new(conv, inputs, result) {
        return Box::new(grouped);
    }
    let winograd = (T::DTYPE == DType::F32).then(|| Winograd::new(conv, inputs, result)).flatten();
    let rival = if winograd.is_some() { WINOGRAD_GAIN } else { 1.0 };
    match (Scattered::<T>::new(conv, inputs, result, rival), winograd) {
        (Some(scattered), _) => Box::new(scattered),
        (None, Some(winograd)) => Box::new(winograd),
        (None, None) => Box::new(Direct::<T>::new(conv, inputs, result)),
    }
}

/// A transposed convolution from one position, as a generator starts with, gives each output a
/// single tap. With a stride past all of them, it is the same and multiplies no zeros.
fn spread(conv: &Conv, task: &Task, result: &Layout) -> Conv {
    let (mut conv, positions) = (conv.clone(), &task.inputs[0].operand.layout.shape[2..]);
    if conv.kind == ConvKind::InputGrad && positions.iter().all(|&size| size == 1) {
        let Window { size, stride, dilation, padding } = Arc::make_mut(&mut conv.window);
        for (d, stride) in stride.iter_mut().enumerate() {
            *stride = (size[d] * dilation[d]).max(result.shape[2 + d] + padding[d]);
        }
    }
    conv
}
