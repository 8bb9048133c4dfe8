//! A kernel without reductions, run on one rectangle of a matrix at a time.

use burnish_ir::{Arg, Fused, Layout, Operand};

use super::FusedPlan;
use super::machine::Machine;
use super::tiling::Tiling;
use crate::threads::Shared;

/// From this length, a row is enough work for each of the interpreter's steps.
const LONG_ROW: usize = 192;

pub struct Rectangles(FusedPlan);

impl Rectangles {
    /// The matrix is the dense first input in its order in memory, in rows of `width`. Every other
    /// operand has to be such a matrix too, with any strides.
    pub fn new(
        kernel: &Fused,
        inputs: &[Operand],
        outputs: &[Operand],
        width: usize,
    ) -> Option<Self> {
        let first = &inputs[0].layout;
        let matrix = Layout::contiguous(&[first.numel() / width, width]);
        let (mut kernel, mut operands) = (kernel.clone(), [inputs, outputs].concat());
        for layout in operands.iter_mut().map(|it| &mut it.layout).chain(&mut kernel.indices) {
            *layout = layout.restated(first, &matrix)?;
        }
        kernel.shape = matrix.shape;
        let (inputs, outputs) = operands.split_at(inputs.len());
        let tiling = Tiling::loose(&kernel, inputs, outputs);
        Some(Rectangles(FusedPlan::with_tiling(&kernel, inputs, outputs, tiling)))
    }

    /// A function that runs the kernel, which cannot fail, given a rectangle's corner and sides.
    ///
    /// # Safety
    /// That of `Launch::run`, for as long as the function is used. Its rectangles lie in the
    /// matrix, and no two overlap.
    pub unsafe fn bind(
        &self,
        inputs: &[Arg],
        outputs: &[Arg],
    ) -> impl Fn([usize; 2], [usize; 2]) + Sync {
        let (plan, bases) = (&self.0, Shared::new(self.0.bases(inputs, outputs)));
        let width = plan.operands[0].layout.shape[1];
        move |[top, left], [rows, columns]| {
            let (mut machine, capacity) = (Machine::new(plan, bases.get(), 0), plan.tiling.width);
            // Several rows that are not whole have to be copied into a tile, and one need not be.
            let is_long = columns >= LONG_ROW && columns < width;
            let height = if is_long { 1 } else { (capacity / columns).max(1) };
            for row in (0..rows).step_by(height) {
                for column in (0..columns).step_by(capacity) {
                    let sides = [height.min(rows - row), capacity.min(columns - column)];
                    // SAFETY: the caller's contract, and the tile fits in a register.
                    unsafe { machine.run_tile([top + row, left + column], sides) }
                        .expect("it cannot fail");
                }
            }
        }
    }
}
