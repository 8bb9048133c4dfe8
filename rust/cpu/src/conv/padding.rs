//! A zero-padded copy of an operand.

use burnish_ir::{
    Arg, Axes, Buffer, DType, Fused, Layout, Level, Operand, Region, Result, Scalar, Step, StepOp,
};

use crate::executable::Launch;
use crate::product::Pointers;
use crate::{fused, memory};

#[derive(Clone, Copy, PartialEq)]
pub enum Arrangement {
    ChannelsLast,
    Planar,
}

/// The kernels that fill a padded copy.
pub struct Padding {
    bytes: usize,
    interior: fused::FusedPlan,
    margins: Vec<fused::FusedPlan>,
}

impl Padding {
    /// Also gives the layout to read the operand by: positions within the margins, which are
    /// `(before, after)` for each spatial axis, lie outside its shape and read as zero.
    pub fn new(x: &Operand, margins: &[(usize, usize)]) -> (Option<Padding>, Layout) {
        Padding::arranged(x, margins, Arrangement::ChannelsLast)
    }

    pub fn arranged(
        x: &Operand,
        margins: &[(usize, usize)],
        how: Arrangement,
    ) -> (Option<Padding>, Layout) {
        let (dtype, shape) = (x.dtype, &x.layout.shape);
        let innermost = if how == Arrangement::Planar { shape.len() - 1 } else { 1 };
        if margins.iter().all(|&margin| margin == (0, 0))
            && (shape[innermost] == 1 || x.layout.strides[innermost] == 1)
        {
            return (None, x.layout.clone());
        }
        let (mut padded, mut region) = (shape.clone(), Region::along(shape.len(), 0, 0));
        for (axis, &(before, after)) in (2..).zip(margins) {
            padded[axis] += before + after;
            region.starts[axis] = before;
        }
        let whole = match how {
            Arrangement::Planar => Layout::contiguous(&padded),
            Arrangement::ChannelsLast => Layout::channels_last(&padded),
        };
        let layout = whole.slice(&region, shape);
        let slabs = (2..).zip(margins).flat_map(|(axis, &(before, after))| {
            [(axis, 0, before), (axis, before + shape[axis], after)]
        });
        let margins =
            slabs.filter(|&(.., thickness)| thickness > 0).map(|(axis, start, thickness)| {
                let mut slab = padded.clone();
                slab[axis] = thickness;
                zero(dtype, whole.slice(&Region::along(slab.len(), axis, start), &slab))
            });
        let target = Operand { dtype, layout: layout.clone() };
        let interior = fused::FusedPlan::new(
            &Fused::copy(shape, dtype, dtype),
            std::slice::from_ref(x),
            &[target],
        );
        let bytes = whole.numel().saturating_mul(dtype.size());
        (Some(Padding { bytes, interior, margins: margins.collect() }), layout)
    }

    /// # Safety
    /// `x` covers the operand that this was made for.
    pub unsafe fn copy(&self, x: &Arg) -> Result<Buffer> {
        let buffer = memory::allocate(self.bytes)?;
        let padded = [Arg { buffer: &buffer, offset: 0 }];
        // SAFETY: the caller's contract, and the buffer is new and holds the padded layout.
        unsafe {
            self.margins.iter().try_for_each(|margin| margin.run(&[], &padded))?;
            self.interior.run(&[*x], &padded)?;
        }
        Ok(buffer)
    }

    /// Makes the `copies` of a product's factors, and points at them for as long as they are held.
    ///
    /// # Safety
    /// That of [`Self::copy`], for each.
    pub unsafe fn copy_factors<T>(
        copies: &[Option<Padding>; 2],
        factors: &[Arg],
        pointers: &mut Pointers<T>,
    ) -> Result<[Option<Buffer>; 2]> {
        // SAFETY: the caller's contract.
        let copy = |at: usize| copies[at].as_ref().map(|it| unsafe { it.copy(&factors[at]) });
        let copies = [copy(0).transpose()?, copy(1).transpose()?];
        pointers.a = copies[0].as_ref().map_or(pointers.a, |it| memory::first(it));
        pointers.b = copies[1].as_ref().map_or(pointers.b, |it| memory::first(it));
        Ok(copies)
    }
}

pub fn zero(dtype: DType, layout: Layout) -> fused::FusedPlan {
    let kernel = Fused {
        steps: vec![Step { op: StepOp::Scalar(0), dtype, level: Level::Element }],
        outputs: vec![0],
        scalars: vec![Scalar::zero(dtype)],
        ..Fused::empty(&layout.shape, Axes::default())
    };
    fused::FusedPlan::new(&kernel, &[], &[Operand { dtype, layout }])
}
