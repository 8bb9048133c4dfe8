//! A product and the fused kernel after it, which takes each block while that is in the cache.

use burnish_ir::{Arg, ConvKind, Followed, Op, Operand, Result, StepOp};
use smallvec::SmallVec;

use crate::executable::Launch;
use crate::product::{Finish, Producer};
use crate::{fused, memory};

pub struct EpiloguePlan {
    product: Box<dyn Producer>,
    factors: usize,
    /// The output that holds the product on the way, or else the bytes that it needs.
    home: std::result::Result<usize, usize>,
    /// The length of the result's rows in memory.
    width: usize,
    rectangles: Option<fused::Rectangles>,
    whole: fused::FusedPlan,
}

impl EpiloguePlan {
    pub fn new(
        how: &Followed,
        product: Box<dyn Producer>,
        inputs: &[Operand],
        outputs: &[Operand],
    ) -> EpiloguePlan {
        let Followed { factors, result, tail, .. } = how;
        let inputs = [std::slice::from_ref(result), &inputs[*factors..]].concat();
        let shape = &result.layout.shape;
        let width = match how.product {
            Op::Conv(ConvKind::WeightGrad, ..) => shape[0],
            Op::Conv(..) => shape[1],
            _ => shape[shape.len() - 1],
        };
        // An output that is the product itself is copied from its home after others are stored.
        let is_product = |output: &usize| tail.steps[tail.outputs[*output]].op == StepOp::Load(0);
        let is_kept = (0..outputs.len()).any(|output| is_product(&output));
        let fits = |output: &usize| {
            let Operand { dtype, layout } = &outputs[*output];
            (*dtype, layout.offset) == (result.dtype, 0) && layout.same_strides(&result.layout)
        };
        let home = (0..outputs.len()).filter(fits).find(|output| !is_kept || is_product(output));
        EpiloguePlan {
            product,
            factors: *factors,
            home: home.ok_or(result.layout.numel() * result.dtype.size()),
            width,
            rectangles: fused::Rectangles::new(tail, &inputs, outputs, width),
            whole: fused::FusedPlan::new(tail, &inputs, outputs),
        }
    }
}

impl Launch for EpiloguePlan {
    unsafe fn run(&self, inputs: &[Arg], outputs: &[Arg]) -> Result<()> {
        let buffer;
        let result = match self.home {
            Ok(output) => outputs[output],
            Err(bytes) => {
                buffer = memory::allocate(bytes)?;
                Arg { buffer: &buffer, offset: 0 }
            }
        };
        let (factors, others) = inputs.split_at(self.factors);
        let reads: SmallVec<[Arg; 8]> =
            [result].into_iter().chain(others.iter().copied()).collect();
        // SAFETY: the caller's contract. The tail writes over the product only where it has just
        // read it, and the product hands over each of its blocks once.
        unsafe {
            match self.rectangles.as_ref().filter(|_| self.product.has_blocks(self.width)) {
                Some(rectangles) => {
                    let (run, width) = (rectangles.bind(&reads, outputs), self.width);
                    let finish: Finish = &|first, sides| run([first / width, first % width], sides);
                    self.product.produce(factors, &result, Some(finish))
                }
                None => {
                    self.product.produce(factors, &result, None)?;
                    self.whole.run(&reads, outputs)
                }
            }
        }
    }
}
