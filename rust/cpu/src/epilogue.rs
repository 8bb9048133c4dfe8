//! A matmul or a convolution, and its epilogue.
//!
//! A bias and a ReLU are applied in registers. Any further steps take each block of the result
//! while that is in the cache.

use burnish_ir::{Arg, Epilogue, KernelCall, Layout, Operand, Result, StepOp, Task};
use smallvec::{SmallVec, smallvec};

use crate::executable::{Launch, operands};
use crate::fused::{FusedPlan, Rectangles};
use crate::memory;
use crate::product::{OnBlock, Producer};

struct ProductPlan {
    product: Box<dyn Producer>,
    /// The positions among the task's inputs of the two factors, and of the bias if there is one.
    operands: SmallVec<[usize; 3]>,
    rest: Option<Rest>,
}

/// The steps that are not done in registers.
struct Rest {
    inputs: Vec<usize>,
    /// The output that holds the product on the way, or else the bytes that it needs.
    home: std::result::Result<usize, usize>,
    /// The length of the result's rows in memory.
    width: usize,
    rectangles: Option<Rectangles>,
    whole: FusedPlan,
}

/// `produce` gets the factors and any bias, the result's layout, and whether a ReLU follows. The
/// result's rows lie along its axis `across`.
pub fn prepare(
    call: &KernelCall,
    task: &Task,
    across: usize,
    produce: impl FnOnce(&[Operand], &Layout, bool) -> Box<dyn Producer>,
) -> Box<dyn Launch> {
    let mut epilogue = call.epilogue.clone().expect("a product has one");
    let (mut positions, mut relu): (SmallVec<_>, _) = (smallvec![0, 1], false);
    if let Some(axis) = call.op.bias_axis(epilogue.result.layout.shape.len()) {
        let dtype = epilogue.result.dtype;
        positions.extend(epilogue.take_bias(&task.inputs, axis, |bias| bias.dtype == dtype));
        relu = epilogue.take_relu();
    }
    let own: Vec<_> = positions.iter().map(|&at: &usize| task.inputs[at].operand.clone()).collect();
    let product = produce(&own, &epilogue.result.layout, relu);
    let rest = (!epilogue.is_plain(&task.outputs)).then(|| Rest::new(epilogue, task, across));
    Box::new(ProductPlan { product, operands: positions, rest })
}

impl Rest {
    fn new(Epilogue { result, kernel, inputs }: Epilogue, task: &Task, across: usize) -> Rest {
        let others = inputs.iter().map(|&at| task.inputs[at].operand.clone());
        let reads: Vec<_> = [result.clone()].into_iter().chain(others).collect();
        let (outputs, width) = (operands(&task.outputs), result.layout.shape[across]);
        // An output that is the product itself is copied from its home after others are stored.
        let is_product =
            |output: &usize| kernel.steps[kernel.outputs[*output]].op == StepOp::Load(0);
        let is_kept = (0..outputs.len()).any(|output| is_product(&output));
        let fits = |output: &usize| {
            let Operand { dtype, layout } = &outputs[*output];
            (*dtype, layout.offset) == (result.dtype, 0) && layout.same_strides(&result.layout)
        };
        let home = (0..outputs.len()).filter(fits).find(|output| !is_kept || is_product(output));
        Rest {
            inputs,
            home: home.ok_or(result.layout.numel() * result.dtype.size()),
            width,
            rectangles: Rectangles::new(&kernel, &reads, &outputs, width),
            whole: FusedPlan::new(&kernel, &reads, &outputs),
        }
    }
}

impl Launch for ProductPlan {
    unsafe fn run(&self, inputs: &[Arg], outputs: &[Arg]) -> Result<()> {
        let own: SmallVec<[Arg; 3]> = self.operands.iter().map(|&at| inputs[at]).collect();
        let Some(rest) = &self.rest else {
            // SAFETY: the contract is the same.
            return unsafe { self.product.produce(&own, &outputs[0], None) };
        };
        let buffer;
        let result = match rest.home {
            Ok(output) => outputs[output],
            Err(bytes) => {
                buffer = memory::allocate(bytes)?;
                Arg { buffer: &buffer, offset: 0 }
            }
        };
        let reads: SmallVec<[Arg; 8]> =
            [result].into_iter().chain(rest.inputs.iter().map(|&at| inputs[at])).collect();
        // SAFETY: the caller's contract. The epilogue writes over the product only where it has
        // just read it, and the product hands over each of its blocks once.
        unsafe {
            match rest.rectangles.as_ref().filter(|_| self.product.has_blocks(rest.width)) {
                Some(rectangles) => {
                    let (run, width) = (rectangles.bind(&reads, outputs), rest.width);
                    let each: OnBlock = &|first, sides| run([first / width, first % width], sides);
                    self.product.produce(&own, &result, Some(each))
                }
                None => {
                    self.product.produce(&own, &result, None)?;
                    rest.whole.run(&reads, outputs)
                }
            }
        }
    }
}
