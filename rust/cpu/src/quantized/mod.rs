//! Products with quantized weights. All arithmetic here is float32, on the weights' exact values.

mod blocks;
mod int8;
mod integer;
mod siblings;
#[cfg(target_arch = "x86_64")]
mod x86;

use burnish_ir::{Arg, Dequantize, KernelCall, Operand, QuantizedMatmul, Result, Scheme, Task};

use self::blocks::{Row, Rows};
pub use self::int8::Int8Product;
pub use self::siblings::Siblings;
use crate::executable::{CpuKernel, Launch};
use crate::memory::{self, Scratch};
use crate::product::Small;
use crate::simd::Entry;
use crate::threads::{self, Shared};

/// With more rows of `x` than this, weights are decoded into memory and used for all of them.
const FEW_ROWS: usize = 3;
/// How many rows of the weight, and how much of their depth, are decoded at once. They stay in the
/// second-level cache. Every block's length divides the depth.
const PANEL: usize = 64;
const DEPTH: usize = 768;

#[inline]
fn bytes(scheme: Scheme, values: usize) -> usize {
    let (each, size) = scheme.block();
    values / each * size * scheme.dtype().size()
}

pub struct DequantizePlan {
    scheme: Scheme,
    decode: Entry<Row>,
    operands: [Operand; 2],
}

impl DequantizePlan {
    pub fn new(scheme: Scheme, input: &Operand, output: &Operand) -> Self {
        DequantizePlan {
            scheme,
            decode: blocks::kernels(scheme).0,
            operands: [input.clone(), output.clone()],
        }
    }
}

impl Launch for DequantizePlan {
    unsafe fn run(&self, inputs: &[Arg], outputs: &[Arg]) -> Result<()> {
        let (each, len) = (self.scheme.block().0, self.operands[1].layout.numel());
        let [from, to] = &self.operands;
        let starts = Shared::new([
            memory::operand_address(&inputs[0], from),
            memory::operand_address(&outputs[0], to),
        ]);
        let tasks = threads::task_count(len / each, 2 * len);
        threads::for_each(tasks, &|task| {
            let (own, [from, to]) = (threads::share(len / each, tasks, task), *starts.get());
            // SAFETY: the caller's contract, and each task has its own blocks.
            unsafe {
                let (blocks, values) = (
                    from.add(bytes(self.scheme, own.start * each)),
                    to.cast::<f32>().add(own.start * each),
                );
                (self.decode)(&Row { blocks, values, len: own.len() * each });
            }
        });
        Ok(())
    }
}

pub struct QuantizedPlan {
    scheme: Scheme,
    decode: Entry<Row>,
    dot: Entry<Rows>,
    /// Of `x` and a decoded panel.
    product: Small<f32>,
    operands: [Operand; 3],
    /// The rows of `x`, the depth, and the rows of the weight.
    sizes: [usize; 3],
}

#[derive(Clone, Copy)]
struct Pointers {
    x: *const f32,
    blocks: *const u8,
    y: *mut f32,
}

impl Pointers {
    fn of([x, blocks, y]: &[Operand; 3], inputs: &[Arg], outputs: &[Arg]) -> Pointers {
        Pointers {
            x: memory::operand_address(&inputs[0], x).cast(),
            blocks: memory::operand_address(&inputs[1], blocks),
            y: memory::operand_address(&outputs[0], y).cast(),
        }
    }
}

/// Between the rows of a decoded panel. An odd number of cache lines spreads them over the sets.
const PITCH: usize = DEPTH + 16;

impl QuantizedPlan {
    pub fn new(scheme: Scheme, operands: [Operand; 3], sizes: [usize; 3]) -> Self {
        let [rows, depth, columns] = sizes;
        let (decode, dot) = blocks::kernels(scheme);
        #[cfg(target_arch = "x86_64")]
        let dot = x86::dot(scheme, depth).unwrap_or(dot);
        let panel = [rows, depth.min(DEPTH), columns.min(PANEL)];
        let product = Small::new(panel, [depth as isize, 1], [1, PITCH as isize], columns as isize);
        QuantizedPlan { scheme, decode, dot, product, operands, sizes }
    }

    /// Streams the weight through once, in groups of rows that stay in the first-level cache.
    ///
    /// # Safety
    /// The pointers cover dense operands of `self.sizes`, and nothing else uses the result.
    unsafe fn run_few(&self, pointers: Pointers) {
        let ([rows, depth, columns], shared) = (self.sizes, Shared::new(pointers));
        let groups = columns.div_ceil(4);
        // Each thread has one long run of memory, which is what prefetching needs.
        let tasks =
            threads::task_count(groups, rows * depth * columns).min(2 * threads::thread_count());
        threads::for_each(tasks, &|task| {
            let (own, Pointers { x, blocks, y }) =
                (threads::share(groups, tasks, task), *shared.get());
            let (start, end) = (4 * own.start, columns.min(4 * own.end));
            let step = if rows == 1 { end - start } else { 4 };
            for (first, row) in
                (start..end).step_by(step).flat_map(|first| (0..rows).map(move |row| (first, row)))
            {
                // SAFETY: the caller's contract, and each task has its own columns of the result.
                unsafe {
                    let (blocks, sums) = (
                        blocks.add(first * bytes(self.scheme, depth)),
                        y.add(row * columns + first),
                    );
                    (self.dot)(&Rows {
                        blocks,
                        rows: step.min(end - first),
                        depth,
                        x: x.add(row * depth),
                        sums,
                    });
                }
            }
        });
    }

    /// # Safety
    /// The pointers cover dense operands of `self.sizes`, and nothing else uses the result.
    unsafe fn run_many(&self, pointers: Pointers) {
        let ([rows, depth, columns], shared) = (self.sizes, Shared::new(pointers));
        // Tasks share out each panel's rows of the result, so that few panels still go round evenly.
        let lines = columns.div_ceil(PANEL) * rows;
        let wanted = threads::task_count(lines, (rows + 8).saturating_mul(depth * columns) / 4);
        let tasks =
            wanted.min((columns / (4 * PANEL)).max(1).next_multiple_of(threads::thread_count()));
        threads::for_each(tasks, &|task| {
            let (own, Pointers { x, blocks, y }) =
                (threads::share(lines, tasks, task), *shared.get());
            let mut scratch = Scratch::new(PANEL * PITCH * size_of::<f32>());
            let decoded = scratch.start().cast::<f32>();
            for panel in own.start / rows..own.end.div_ceil(rows) {
                let top = own.start.saturating_sub(panel * rows);
                let (height, left) = (rows.min(own.end - panel * rows) - top, panel * PANEL);
                let width = PANEL.min(columns - left);
                for first in (0..depth).step_by(DEPTH) {
                    let len = DEPTH.min(depth - first);
                    // SAFETY: the caller's contract. The scratch holds a panel, and each task has its
                    // own part of the result.
                    unsafe {
                        for column in 0..width {
                            let blocks =
                                blocks.add(bytes(self.scheme, (left + column) * depth + first));
                            (self.decode)(&Row {
                                blocks,
                                values: decoded.add(column * PITCH),
                                len,
                            });
                        }
                        let (x, y) = (x.add(top * depth + first), y.add(top * columns + left));
                        self.product.run([height, len, width], x, decoded, y, first > 0);
                    }
                }
            }
        });
    }
}

impl Launch for QuantizedPlan {
    unsafe fn run(&self, inputs: &[Arg], outputs: &[Arg]) -> Result<()> {
        let pointers = Pointers::of(&self.operands, inputs, outputs);
        // SAFETY: the caller's contract, and the operands are contiguous.
        unsafe {
            if self.sizes[0] <= FEW_ROWS { self.run_few(pointers) } else { self.run_many(pointers) }
        };
        Ok(())
    }
}

impl CpuKernel for Dequantize {
    fn prepare(&self, _: &KernelCall, task: &Task) -> Box<dyn Launch> {
        Box::new(DequantizePlan::new(
            self.scheme,
            &task.inputs[0].operand,
            &task.outputs[0].operand,
        ))
    }
}

impl CpuKernel for QuantizedMatmul {
    fn prepare(&self, _: &KernelCall, task: &Task) -> Box<dyn Launch> {
        let operands =
            [&task.inputs[0], &task.inputs[1], &task.outputs[0]].map(|it| it.operand.clone());
        let [x, _, y] = operands.each_ref().map(|it| &it.layout.shape);
        let sizes = [y[0], x[1], y[1]];
        Box::new(QuantizedPlan::new(self.scheme, operands, sizes))
    }
}
