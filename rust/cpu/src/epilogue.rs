//! A matmul or a convolution, and its epilogue.
//!
//! The steps of a [`Finish`] are applied in registers. Any further ones take each block of the
//! result while that is in the cache.

use burnish_ir::{Arg, BinaryOp, Epilogue, KernelCall, Layout, Operand, Result, StepOp, Task};
use smallvec::SmallVec;

use crate::executable::{Launch, operands};
use crate::finish::Finish;
use crate::fused::{FusedPlan, Rectangles};
use crate::memory;
use crate::product::{OnBlock, Producer};

struct ProductPlan {
    product: Box<dyn Producer>,
    /// The bias, the scale and the shift, each with its position among the task's inputs.
    vectors: [Option<(usize, Operand)>; 3],
    relu: bool,
    ceiling: Option<f32>,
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

/// `produce` gets the factors and the result's layout, whose rows lie along its axis `across`.
pub fn prepare(
    call: &KernelCall,
    task: &Task,
    across: usize,
    produce: impl FnOnce(&[Operand], &Layout) -> Box<dyn Producer>,
) -> Box<dyn Launch> {
    let mut epilogue = call.epilogue.clone().expect("a product has one");
    let (mut vectors, mut relu, mut ceiling) = ([None, None, None], false, None);
    if call.op.bias_axis(epilogue.result.layout.shape.len()) == Some(across) {
        let dtype = epilogue.result.dtype;
        vectors = [BinaryOp::Add, BinaryOp::Mul, BinaryOp::Add].map(|op| {
            let at = epilogue.take_vector(op, &task.inputs, across, |it| it.dtype == dtype)?;
            Some((at, task.inputs[at].operand.clone()))
        });
        (relu, ceiling) = (epilogue.take_relu(), epilogue.take_ceiling());
    }
    let product = produce(&operands(&task.inputs[..2]), &epilogue.result.layout);
    let rest = (!epilogue.is_plain(&task.outputs)).then(|| Rest::new(epilogue, task, across));
    Box::new(ProductPlan { product, vectors, relu, ceiling, rest })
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
        let [bias, scale, shift] = self.vectors.each_ref().map(|vector| match vector {
            Some((at, operand)) => memory::operand_address(&inputs[*at], operand).cast_const(),
            None => std::ptr::null(),
        });
        let finish = &Finish { bias, scale, shift, relu: self.relu, ceiling: self.ceiling };
        let Some(rest) = &self.rest else {
            // SAFETY: the contract is the same.
            return unsafe { self.product.produce(inputs, &outputs[0], finish, None) };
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
                    self.product.produce(inputs, &result, finish, Some(each))
                }
                None => {
                    self.product.produce(inputs, &result, finish, None)?;
                    rest.whole.run(&reads, outputs)
                }
            }
        }
    }
}
