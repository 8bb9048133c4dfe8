//! Convolution, by the method that suits its window and its sizes.

mod direct;
mod padding;
mod winograd;

use std::sync::Arc;

use burnish_ir::{Conv, ConvKind, DType, KernelCall, Layout, Task, Use, Window};

use self::direct::Direct;
use self::winograd::Winograd;
use crate::epilogue;
use crate::executable::{CpuKernel, Launch};

impl CpuKernel for Conv {
    fn input_layout(&self, _: &[usize]) -> Option<Layout> {
        None
    }

    fn result_layout(&self, _: usize, shape: &[usize], _: &[Use]) -> Layout {
        self.channels_innermost(shape)
    }

    fn prepare(&self, call: &KernelCall, task: &Task) -> Box<dyn Launch> {
        let across = usize::from(self.kind != ConvKind::WeightGrad);
        let conv = &spread(self, task, &call.epilogue.as_ref().expect("it has one").result.layout);
        epilogue::prepare(call, task, across, |inputs, result, relu| {
            if inputs[0].dtype != DType::F32 {
                return Box::new(Direct::<f64>::new(conv, inputs, result, relu));
            }
            match Winograd::new(conv, inputs, result, relu) {
                Some(winograd) => Box::new(winograd),
                None => Box::new(Direct::<f32>::new(conv, inputs, result, relu)),
            }
        })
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
