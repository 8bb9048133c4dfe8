//! Reading by NumPy's indices, in terms of slices and gathers.

use burnish_ir::{DType, Dims, IndexRule, Layout, Number, Region, Result, Tuple, bail};

use super::Expr;
use super::gather::{locate, take_axis};
use super::promote::common_shape;
use crate::Value;
use crate::dispatch::fused;

pub(super) const RULE: IndexRule = IndexRule::new("index", true);
/// For offsets that [`flat_offsets`] has checked.
pub(super) const CHECKED: IndexRule = IndexRule { wraps: false, ..RULE };

/// One entry of `x[..]`.
#[derive(Clone)]
pub enum Index {
    Int(i64),
    Slice {
        start: Option<i64>,
        stop: Option<i64>,
        step: Option<i64>,
    },
    NewAxis,
    Ellipsis,
    /// Integers, or a mask.
    Array(Value),
}

impl Index {
    /// How many axes of the tensor it uses up.
    fn span(&self) -> usize {
        match self {
            Index::NewAxis | Index::Ellipsis => 0,
            Index::Array(mask) if mask.dtype == DType::Bool => mask.rank(),
            _ => 1,
        }
    }
}

/// What an index selects: a region, and positions in it that arrays give.
pub(crate) struct Selection {
    pub(super) region: Region,
    /// The region's size on each axis of the tensor.
    pub(super) sizes: Dims,
    /// The shape without the axes that integers took, and with the new ones.
    pub(super) shape: Dims,
    /// Each array, and its first axis in `shape`.
    pub(super) arrays: Vec<(Value, usize)>,
    /// Where the arrays' common shape goes among the other axes of the result.
    pub(super) place: usize,
}

/// A slice's first position, length and step on an axis of `size`, by Python's rules.
fn resolve_slice(
    bounds: [Option<i64>; 2],
    step: i64,
    size: usize,
) -> Result<(usize, usize, isize)> {
    if step == 0 {
        bail!(Argument, "a slice's step cannot be 0");
    }
    let size = size as i64;
    let (first, end) = if step > 0 { (0, size) } else { (size - 1, -1) };
    let clamp = |bound: i64| {
        (if bound < 0 { bound + size } else { bound }).clamp(first.min(end), first.max(end))
    };
    let (start, stop) = (bounds[0].map_or(first, clamp), bounds[1].map_or(end, clamp));
    let len =
        (((stop - start) * step.signum()).max(0) as u64).div_ceil(step.unsigned_abs()) as usize;
    // With one element or none, the step is never taken, and might overflow a stride.
    Ok(if len > 1 {
        (start as usize, len, step as isize)
    } else {
        (start.max(0) as usize * len, len, 1)
    })
}

/// With `keep_masks`, a mask stays one array, and does not become its true positions.
pub(super) fn resolve(x: &Value, indices: &[Index], keep_masks: bool) -> Result<Selection> {
    let spanned: usize = indices.iter().map(Index::span).sum();
    if spanned > x.rank() {
        bail!(
            Index,
            "too many indices: shape {} has {} axes, and {spanned} were indexed",
            Tuple(x.shape()), x.rank();
            shape = x.shape()
        );
    }
    if indices.iter().filter(|index| matches!(index, Index::Ellipsis)).count() > 1 {
        bail!(Index, "an index can have only one ellipsis");
    }
    let (mut region, mut sizes) = (Region::along(x.rank(), 0, 0), Dims::from_slice(x.shape()));
    let (mut shape, mut arrays, mut axis) = (Dims::new(), Vec::new(), 0);
    // For each integer and array, its place in `indices` and in `shape`.
    let mut advanced = Vec::new();
    for (entry, index) in indices.iter().enumerate() {
        if matches!(index, Index::Int(_) | Index::Array(_)) {
            advanced.push((entry, shape.len()));
        }
        let span = if let Index::Ellipsis = index { x.rank() - spanned } else { index.span() };
        match index {
            Index::Int(position) => {
                let size = sizes[axis];
                let start = RULE
                    .locate(*position, size)
                    .ok_or_else(|| RULE.out_of_range(*position, size).with("axis", axis))?;
                (region.starts[axis], sizes[axis]) = (start, 1);
            }
            Index::Slice { start, stop, step } => {
                (region.starts[axis], sizes[axis], region.steps[axis]) =
                    resolve_slice([*start, *stop], step.unwrap_or(1), sizes[axis])?;
                shape.push(sizes[axis]);
            }
            Index::NewAxis => shape.push(1),
            Index::Ellipsis => shape.extend_from_slice(&sizes[axis..axis + span]),
            Index::Array(array) => {
                let covered = if span == 0 { &[1] } else { &sizes[axis..axis + span] };
                let is_mask = array.dtype == DType::Bool;
                // As in NumPy, a mask's axis of size 0 fits any axis.
                let fits = |(&own, &size): (&usize, &usize)| own == size || own == 0;
                if is_mask && !array.shape().iter().zip(covered).all(fits) {
                    bail!(
                        Index,
                        "a mask of shape {} does not match the indexed axes {}",
                        Tuple(array.shape()), Tuple(covered);
                        mask = array.shape(), shape = covered
                    );
                }
                let positions = match is_mask && !keep_masks {
                    true if array.numel() == 0 => {
                        vec![Value::zeros(&[0], DType::I64, array.device); span]
                    }
                    true => nonzero(&array.reshape(covered)?)?,
                    false => vec![array.clone()],
                };
                arrays.extend(positions.into_iter().zip(shape.len()..));
                shape.extend_from_slice(covered);
            }
        }
        axis += span;
    }
    shape.extend_from_slice(&sizes[axis..]);
    let adjacent = advanced.windows(2).all(|pair| pair[0].0 + 1 == pair[1].0);
    let place = advanced.first().filter(|_| adjacent).map_or(0, |&(_, place)| place);
    Ok(Selection { region, sizes, shape, arrays, place })
}

/// The positions of the elements other than zero, one vector for each axis.
pub fn nonzero(x: &Value) -> Result<Vec<Value>> {
    if x.rank() == 0 {
        bail!(Shape, "expected at least one axis, got none"; shape = x.shape());
    }
    let (mask, covered) = (x.cast(DType::Bool)?, x.shape());
    if mask.is_traced() {
        bail!(
            Trace,
            "the shape of x[mask], nonzero and unique depends on values, which jit and vmap do not \
             know; use bn.where(mask, x, 0) and keep the shape"
        );
    }
    let host = mask.to_contiguous_host()?;
    let flags = host.bytes().expect("made contiguous");
    let count = flags.iter().filter(|&&flag| flag != 0).count();
    let positions = |axis: usize| {
        let stride: usize = covered[axis + 1..].iter().product();
        Value::from_fill(&[count], DType::I64, mask.device, |bytes| {
            let found = flags.iter().enumerate().filter(|&(_, &flag)| flag != 0);
            for (word, (at, _)) in bytes.chunks_exact_mut(8).zip(found) {
                word.copy_from_slice(&((at / stride % covered[axis]) as i64).to_le_bytes());
            }
            Ok(())
        })
    };
    (0..covered.len()).map(positions).collect()
}

/// `x[indices]`.
pub fn index(x: &Value, indices: &[Index]) -> Result<Value> {
    let selection = resolve(x, indices, false)?;
    let (x, Selection { shape, arrays, place, .. }) = (selection.view(x)?, &selection);
    let place = *place;
    let Some((first, _)) = arrays.first() else { return Ok(x) };

    // Bring the indexed axes together, and make them one.
    let indexed = || arrays.iter().map(|&(_, axis)| axis);
    let mut order: Dims = (0..shape.len()).filter(|&axis| !indexed().any(|a| a == axis)).collect();
    let mut merged: Dims = order.iter().map(|&axis| shape[axis]).collect();
    order.insert_many(place, indexed());
    merged.insert(place, indexed().map(|axis| shape[axis]).product());
    let x = x.permute(order)?.reshape(&merged)?;
    if arrays.len() == 1 {
        return take_axis(&x, first, place, RULE);
    }

    let sizes: Dims = indexed().map(|axis| shape[axis]).collect();
    let arrays: Vec<Value> = arrays.iter().map(|(array, _)| array.clone()).collect();
    selection.common_shape()?;
    let flat = flat_offsets(&arrays, &sizes, &Layout::contiguous(&sizes).strides)?;
    take_axis(&x, &flat, place, CHECKED)
}

/// `sum(arrays * strides)`, where each array is checked against its size. A bad index gives an
/// offset far below zero.
pub(super) fn flat_offsets(arrays: &[Value], sizes: &[usize], strides: &[isize]) -> Result<Value> {
    let settings: Vec<u64> =
        sizes.iter().zip(strides).flat_map(|(&n, &s)| [n as u64, s as u64]).collect();
    fused("flat_offsets", &settings, &arrays.iter().collect::<Vec<_>>(), |arrays| {
        let shape = common_shape(&arrays.iter().map(Value::shape).collect::<Vec<_>>())?;
        let (mut sum, mut good) = (Expr::from(0), Expr::from(Number::Bool(true)));
        for ((array, &size), &stride) in arrays.iter().zip(sizes).zip(strides) {
            // As in NumPy, an index is not checked if nothing is selected.
            let array = if shape.contains(&0) { &array.broadcast_to(&shape)? } else { array };
            let (positions, found) = locate(array, size, RULE)?;
            (sum, good) =
                (Expr::from(&positions) * stride as i128 + sum, Expr::from(&found) & good);
        }
        good.select(sum, i128::from(i64::MIN / 2)).value()
    })
}

impl Selection {
    /// The region of `x`, with the axes that the entries other than arrays give it.
    pub(super) fn view(&self, x: &Value) -> Result<Value> {
        x.slice(self.region.clone(), &self.sizes)?.reshape(&self.shape)
    }

    pub(super) fn common_shape(&self) -> Result<Dims> {
        let shapes: Vec<_> = self.arrays.iter().map(|(array, _)| array.shape()).collect();
        common_shape(&shapes)
            .map_err(|error| burnish_ir::error!(Index, "the index arrays' {}", error.reason()))
    }
}
