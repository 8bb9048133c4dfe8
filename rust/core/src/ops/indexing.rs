//! NumPy's indexing, in terms of slices and gathers.

use burnish_ir::{DType, Dims, IndexRule, Region, Result, Tuple, bail};

use super::Term;
use super::creation::iota;
use super::gather::take_axis;
use super::promote::{common_shape, storable};
use crate::Value;

const RULE: IndexRule = IndexRule { op: "index", wraps: true };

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

/// What the entries other than arrays select.
struct Basic {
    region: Region,
    /// The region's size on each axis of the tensor.
    sizes: Dims,
    /// The shape without the axes that integers took, and with the new ones.
    shape: Dims,
    /// Each array, and its first axis in `shape`.
    arrays: Vec<(Value, usize)>,
    /// Where the arrays' common shape goes among the other axes of the result.
    place: usize,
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

fn resolve(x: &Value, indices: &[Index]) -> Result<Basic> {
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
                let positions = if array.dtype == DType::Bool {
                    nonzero(array, covered)?
                } else {
                    vec![array.clone()]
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
    Ok(Basic { region, sizes, shape, arrays, place })
}

/// The positions of a mask's true elements, one vector for each of the axes of `covered`.
fn nonzero(mask: &Value, covered: &[usize]) -> Result<Vec<Value>> {
    if mask.rank() > 0 && mask.shape() != covered {
        bail!(
            Index,
            "a mask of shape {} does not match the indexed axes {}",
            Tuple(mask.shape()), Tuple(covered);
            mask = mask.shape(), shape = covered
        );
    }
    if mask.is_traced() {
        bail!(
            Trace,
            "the shape of x[mask] depends on the mask's values, which jit does not know; use \
             bn.where(mask, x, 0) and keep the shape"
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
    let Basic { region, sizes, shape, arrays, place } = resolve(x, indices)?;
    let x = x.slice(region, &sizes)?.reshape(&shape)?;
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

    let shapes: Vec<_> = arrays.iter().map(|(array, _)| array.shape()).collect();
    let common = common_shape(&shapes)
        .map_err(|error| burnish_ir::error!(Index, "the index arrays' {}", error.reason()))?;
    let mut flat = Term::from(0).to_value(DType::I64, &common, x.device)?;
    for (array, axis) in &arrays {
        // Looking each index up in 0..size checks it and counts negative ones from the end.
        let positions =
            take_axis(&iota(shape[*axis], x.device)?, &array.broadcast_to(&common)?, 0, RULE)?;
        flat = flat.mul(shape[*axis] as i128)?.add(&positions)?;
    }
    take_axis(&x, &flat, place, RULE)
}

/// For `x[indices] = new`: the region, and `new` with its shape and the dtype of `x`.
pub(crate) fn placement(x: &Value, indices: &[Index], new: Term) -> Result<(Region, Value)> {
    if indices.iter().any(|index| matches!(index, Index::Array(_))) {
        bail!(
            Argument,
            "assignment takes integers, slices, None and `...` as indices, not arrays; for a \
             mask, use x.assign(bn.where(mask, value, x))"
        );
    }
    let Basic { region, sizes, shape, .. } = resolve(x, indices)?;
    // As in NumPy, the value may have extra leading axes of size 1.
    let extra = new.shape().len().saturating_sub(shape.len());
    let trimmed = new.value().filter(|new| new.shape()[..extra].iter().all(|&size| size == 1));
    let trimmed = trimmed.map(|new| new.reshape(&new.shape()[extra..])).transpose()?;
    Ok((region, storable(trimmed.as_ref().map_or(new, Term::Value), x, &shape)?.reshape(&sizes)?))
}
