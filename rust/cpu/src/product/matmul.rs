//! Matmul as a product.

use burnish_ir::{
    Arg, BinaryOp, DType, Fused, KernelCall, Layout, Level, Matmul, Operand, Precision, Result,
    Step, StepOp, Task, UnaryOp,
};

use super::{Geometry, Offsets, OnBlock, Pointers, Producer, Product, dots};
use crate::executable::{CpuKernel, Launch};
use crate::simd::Real;
use crate::{epilogue, fused, memory, threads};

impl CpuKernel for Matmul {
    fn input_layout(&self, _: &[usize]) -> Option<Layout> {
        None
    }

    fn prepare(&self, call: &KernelCall, task: &Task) -> Box<dyn Launch> {
        let across = task.inputs[0].operand.layout.shape.len() - 1;
        epilogue::prepare(call, task, across, |inputs, result, relu| match inputs[0].dtype {
            DType::F32 => Box::new(MatmulPlan::<f32>::new(inputs, result, relu, self.precision)),
            _ => Box::new(MatmulPlan::<f64>::new(inputs, result, relu, self.precision)),
        })
    }
}

struct MatmulPlan<T> {
    bias_offset: isize,
    /// With both ways, this one is for a weight that stays packed. They add in the same order.
    straight: Option<Product<T>>,
    turned: Option<Turned<T>>,
}

/// The product that makes the result's transpose, and what turns it back, with any bias and ReLU.
struct Turned<T>(Product<T>, fused::FusedPlan);

impl<T: Real> MatmulPlan<T> {
    fn new(inputs: &[Operand], c: &Layout, relu: bool, precision: Precision) -> Self {
        let g = geometry(&inputs[0].layout, &inputs[1].layout, c);
        let bias_offset = inputs.get(2).map(|bias| bias.layout.offset);
        let turned = transposed(&g).map(|transposed| {
            Turned(
                Product::new(transposed, false, Precision::Highest),
                turning::<T>(&g, bias_offset, relu),
            )
        });
        let is_alike = dots::is_contiguous(&g) && precision != Precision::Bf16;
        let straight = (turned.is_none() || is_alike).then(|| Product::new(g, relu, precision));
        MatmulPlan { bias_offset: bias_offset.unwrap_or(0), straight, turned }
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
        bias_batch: 0,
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

/// From the transposed result and the bias to the result.
fn turning<T: Real>(g: &Geometry, bias_offset: Option<isize>, relu: bool) -> fused::FusedPlan {
    let (shape, dtype) = ([g.c_rows.len(), g.columns], T::DTYPE);
    let operand = |strides: [isize; 2], offset| Operand {
        dtype,
        layout: Layout { shape: shape[..].into(), strides: strides[..].into(), offset },
    };
    let (mut inputs, mut ops) = (vec![operand([1, shape[0] as isize], 0)], vec![StepOp::Load(0)]);
    if let Some(bias_offset) = bias_offset {
        inputs.push(operand([0, 1], bias_offset));
        ops.extend([StepOp::Load(1), StepOp::Binary(BinaryOp::Add, 0, 1)]);
    }
    ops.extend(relu.then_some(StepOp::Unary(UnaryOp::Relu, ops.len() - 1)));
    let kernel = Fused {
        outputs: vec![ops.len() - 1],
        steps: ops.into_iter().map(|op| Step { op, dtype, level: Level::Element }).collect(),
        ..Fused::empty(&shape, Default::default())
    };
    fused::FusedPlan::new(&kernel, &inputs, &[operand([shape[1] as isize, 1], g.starts[2])])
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
        on_block: Option<OnBlock>,
    ) -> Result<()> {
        // SAFETY: the geometry comes from the layouts that the caller's buffers cover, and the
        // buffer for a transposed result is as large as that.
        unsafe {
            let is_best =
                |it: &&Product<T>| self.turned.is_none() || it.packed(&inputs[1]).is_some();
            if let Some(product) = self.straight.as_ref().filter(is_best) {
                let pointers = Pointers::new(inputs, output, self.bias_offset);
                return product.run(pointers, &inputs[1], on_block);
            }
            let Turned(product, turning) = self.turned.as_ref().expect("there is one way");
            let (rows, columns) = (product.geometry.columns, product.geometry.c_rows.len());
            let buffer = memory::allocate(rows * columns * size_of::<T>())?;
            let turned = Arg { buffer: &buffer, offset: 0 };
            product.run(Pointers::new(&[inputs[1], inputs[0]], &turned, 0), &inputs[0], None)?;
            turning.run(&[turned, inputs[inputs.len() - 1]][..inputs.len() - 1], &[*output])?;
            if let Some((on_block, straight)) = on_block.zip(self.straight.as_ref()) {
                let start = straight.geometry.starts[2] as usize;
                threads::share_out(rows, 8 * rows * columns, &|own| {
                    on_block(start + own.start * columns, [own.len(), columns])
                });
            }
        }
        Ok(())
    }
}
