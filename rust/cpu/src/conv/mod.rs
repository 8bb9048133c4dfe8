//! Convolution, by the method that suits its window and its sizes.

mod direct;
mod padding;
mod winograd;

use burnish_ir::{Conv, ConvKind, DType, KernelCall, Layout, Task, Use};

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
        epilogue::prepare(call, task, across, |inputs, result, relu| {
            if inputs[0].dtype != DType::F32 {
                return Box::new(Direct::<f64>::new(self, inputs, result, relu));
            }
            match Winograd::new(self, inputs, result, relu) {
                Some(winograd) => Box::new(winograd),
                None => Box::new(Direct::<f32>::new(self, inputs, result, relu)),
            }
        })
    }
}
