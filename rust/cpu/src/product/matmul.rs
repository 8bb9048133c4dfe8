//! Matmul as a product.

use burnish_ir::{Arg, DType, KernelCall, Layout, Matmul, Operand, Precision, Result, Task};

use super::{Geometry, Offsets, OnBlock, Pointers, Producer, Product, dots};
use crate::copy::{CopyArgs, copier};
use crate::executable::{CpuKernel, Launch};
use crate::finish::Finish;
use crate::quantized::Int8Product;
use crate::simd::Real;
use crate::threads::Shared;
use crate::{epilogue, memory, threads};

impl CpuKernel for Matmul {
    fn input_layout(&self, _: &[usize]) -> Option<Layout> {
        None
    }

    fn prepare(&self, call: &KernelCall, task: &Task) -> Box<dyn Launch> {
        let across = task.inputs[0].operand.layout.shape.len() - 1;
        epilogue::prepare(call, task, across, |inputs, result| match inputs[1].dtype {
            DType::I8 => Box::new(Int8Product::of_matmul(inputs, result)),
            DType::F32 => Box::new(MatmulPlan::<f32>::new(inputs, result, self.precision)),
            _ => Box::new(MatmulPlan::<f64>::new(inputs, result, self.precision)),
        })
    }
}

struct MatmulPlan<T> {
    /// With both ways, this one is for a weight that stays packed. They add in the same order.
    straight: Option<Product<T>>,
    /// The product that makes the result's transpose.
    turned: Option<Product<T>>,
    /// The offset of the result.
    start: isize,
}

impl<T: Real> MatmulPlan<T> {
    fn new(inputs: &[Operand], c: &Layout, precision: Precision) -> Self {
        let g = geometry(&inputs[0].layout, &inputs[1].layout, c);
        let is_alike = dots::is_contiguous(&g) && precision != Precision::Bf16;
        let turned = transposed(&g).map(|it| {
            let mut product = Product::new(it, Precision::Highest);
            product.blocking.dots.take_if(|_| is_alike);
            product
        });
        let straight = (turned.is_none() || is_alike).then(|| Product::new(g, precision));
        MatmulPlan { straight, turned, start: c.offset }
    }
}

fn geometry(a: &Layout, b: &Layout, c: &Layout) -> Geometry {
    let (row, column) = (c.shape.len() - 2, c.shape.len() - 1);
    // Batches that share `b` are just more rows, which saves packing it again for each.
    let shares_b = b.axes().take(row).all(|(size, stride)| size == 1 || stride == 0);
    let batch_axes = if shares_b { 0 } else { row };
    let rows = |layout: &Layout| layout.axes().take(column).skip(batch_axes).collect();
    Geometry {
        starts: [a.offset, b.offset, c.offset],
        batches: [a, b, c].map(|layout| layout.axes().take(batch_axes).collect()),
        a_rows: rows(a),
        a_depth: Offsets::line(a.shape[column], a.strides[column]),
        b_depth: Offsets::line(b.shape[row], b.strides[row]),
        b_column: b.strides[column],
        c_rows: rows(c),
        columns: c.shape[column],
        finish_batch: 0,
    }
}

/// `b.T @ a.T`, if that is faster. It is for a small batch through a layer, whose weight is then
/// read where it lies and not packed, and for a few columns that would leave most lanes empty.
fn transposed(g: &Geometry) -> Option<Geometry> {
    let (rows, depth, down) = (g.c_rows.len(), g.a_depth.len(), g.a_rows.stride()?);
    // The rows become lanes, and the more there are, the fewer may be left empty.
    let is_small = rows <= 32 || (rows <= 96 && rows.next_multiple_of(16) <= rows + rows / 6);
    let saves_packing = g.b_column != 1 && is_small && 2 * rows <= g.columns && depth >= 128;
    let fills_lanes = down == 1 && g.columns <= 4 && rows >= 16 * g.columns && depth >= 16;
    let is_faster = g.batches[2].len() == 1 && !dots::suit(g) && (saves_packing || fills_lanes);
    is_faster.then(|| Geometry {
        starts: [g.starts[1], g.starts[0], 0],
        a_rows: Offsets::line(g.columns, g.b_column),
        a_depth: g.b_depth.clone(),
        b_depth: g.a_depth.clone(),
        b_column: down,
        c_rows: Offsets::line(g.columns, rows as isize),
        columns: rows,
        ..Geometry::default()
    })
}

impl<T: Real> Producer for MatmulPlan<T> {
    fn has_blocks(&self, pitch: usize) -> bool {
        let is_whole = |it: &Product<T>| self.turned.is_none() || it.geometry.columns == pitch;
        self.straight.as_ref().is_some_and(|it| it.has_blocks(pitch) && is_whole(it))
    }

    unsafe fn produce(
        &self,
        inputs: &[Arg],
        output: &Arg,
        finish: &Finish<u8>,
        on_block: Option<OnBlock>,
    ) -> Result<()> {
        // SAFETY: the geometry comes from the layouts that the caller's buffers cover, and the
        // buffer for a transposed result is as large as that.
        unsafe {
            let pointers = Pointers::<T>::new(inputs, output, finish);
            let is_best =
                |it: &&Product<T>| self.turned.is_none() || it.packed(&inputs[1]).is_some();
            if let Some(product) = self.straight.as_ref().filter(is_best) {
                return product.run(pointers, &inputs[1], on_block);
            }
            let product = self.turned.as_ref().expect("there is one way");
            let (rows, columns) = (product.geometry.columns, product.geometry.c_rows.len());
            let buffer = memory::allocate(rows * columns * size_of::<T>())?;
            let (a, b, c) = (pointers.b, pointers.a, memory::first::<T>(&buffer));
            product.run(Pointers { a, b, c, finish: Finish::NONE }, &inputs[0], None)?;
            let shared = Shared::new((c, pointers));
            threads::share_out(rows.div_ceil(8), 8 * rows * columns, &|own| {
                let (turned, Pointers { c, finish, .. }) = *shared.get();
                let (first, height) = (8 * own.start, rows.min(8 * own.end) - 8 * own.start);
                let start = self.start as usize + first * columns;
                copier(size_of::<T>())(&CopyArgs {
                    to: c.add(start).cast(),
                    to_strides: [columns as isize, 1],
                    from: turned.add(first).cast(),
                    from_strides: [1, rows as isize],
                    height,
                    width: columns,
                });
                (0..height)
                    .for_each(|row| finish.apply_to_row(c.add(start + row * columns), columns));
                on_block.inspect(|on_block| on_block(start, [height, columns]));
            });
        }
        Ok(())
    }
}
