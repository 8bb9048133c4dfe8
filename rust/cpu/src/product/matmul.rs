//! Matmul as a product.

use burnish_ir::{
    Arg, BinaryOp, Epilogue, Fused, Layout, Level, Operand, Result, Step, StepOp, UnaryOp,
};

use super::{Finish, Geometry, Offsets, Pointers, Producer, Product, dots};
use crate::executable::Launch;
use crate::simd::Real;
use crate::{fused, memory};

pub struct Matmul<T> {
    product: Product<T>,
    bias_offset: isize,
    /// If the product makes the result's transpose: what turns it back, and applies the epilogue.
    turning: Option<fused::FusedPlan>,
}

impl<T: Real> Matmul<T> {
    pub fn new(inputs: &[Operand], c: &Layout, epilogue: Epilogue) -> Self {
        let geometry = geometry(&inputs[0].layout, &inputs[1].layout, c);
        let bias_offset = inputs.get(2).map_or(0, |bias| bias.layout.offset);
        match transposed(&geometry) {
            Some(transposed) => {
                let turning = Some(turning::<T>(&geometry, epilogue, bias_offset));
                Matmul { product: Product::new(transposed, false), bias_offset, turning }
            }
            None => Matmul {
                product: Product::new(geometry, epilogue.relu),
                bias_offset,
                turning: None,
            },
        }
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
fn turning<T: Real>(g: &Geometry, epilogue: Epilogue, bias_offset: isize) -> fused::FusedPlan {
    let (shape, dtype) = ([g.c_rows.len(), g.columns], T::DTYPE);
    let operand = |strides: [isize; 2], offset| Operand {
        dtype,
        layout: Layout { shape: shape[..].into(), strides: strides[..].into(), offset },
    };
    let (mut inputs, mut ops) = (vec![operand([1, shape[0] as isize], 0)], vec![StepOp::Load(0)]);
    if epilogue.bias {
        inputs.push(operand([0, 1], bias_offset));
        ops.extend([StepOp::Load(1), StepOp::Binary(BinaryOp::Add, 0, 1)]);
    }
    ops.extend(epilogue.relu.then_some(StepOp::Unary(UnaryOp::Relu, ops.len() - 1)));
    let kernel = Fused {
        outputs: vec![ops.len() - 1],
        steps: ops.into_iter().map(|op| Step { op, dtype, level: Level::Element }).collect(),
        ..Fused::empty(&shape, Default::default())
    };
    fused::FusedPlan::new(&kernel, &inputs, &[operand([shape[1] as isize, 1], g.starts[2])])
}

impl<T: Real> Producer for Matmul<T> {
    fn has_blocks(&self, pitch: usize) -> bool {
        self.turning.is_none() && self.product.has_blocks(pitch)
    }

    unsafe fn produce(&self, inputs: &[Arg], output: &Arg, finish: Option<Finish>) -> Result<()> {
        // SAFETY: the geometry comes from the layouts that the caller's buffers cover, and the
        // buffer for a transposed result is as large as that.
        unsafe {
            let Some(turning) = &self.turning else {
                return self.product.run(Pointers::new(inputs, output, self.bias_offset), finish);
            };
            let g = &self.product.geometry;
            let buffer = memory::allocate(g.c_rows.len() * g.columns * size_of::<T>())?;
            let turned = Arg { buffer: &buffer, offset: 0 };
            self.product.run(Pointers::new(&[inputs[1], inputs[0]], &turned, 0), None)?;
            turning.run(&[turned, inputs[inputs.len() - 1]][..inputs.len() - 1], &[*output])
        }
    }
}
