//! Reading by NumPy's indices, in terms of slices and gathers.

use burnish_ir::{DType, Dims, IndexRule, Number, Region, Result, Size, Sizes, Tuple, bail};

use smallvec::SmallVec;

use super::Expr;
use super::gather::{locate, take_axis};
use super::promote::common_shape;
use crate::Value;
use crate::composite::{composite, label};
use crate::value::{Data, is_known_empty};

pub(super) const RULE: IndexRule = IndexRule::new("index", true);
/// For offsets that [`flat_offsets`] has checked.
pub(super) const CHECKED: IndexRule = IndexRule { wraps: false, ..RULE };

/// One entry of `x[..]`.
#[derive(Clone)]
pub enum Index {
    Int(Size),
    Slice {
        start: Option<Size>,
        stop: Option<Size>,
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
    pub(super) region: Region<Size>,
    /// The region's size on each axis of the tensor.
    pub(super) sizes: Sizes,
    /// The shape without the axes that integers took, and with the new ones.
    pub(super) shape: Sizes,
    /// The tensor's axis for each of those, unless it is new.
    pub(super) sources: SmallVec<[Option<usize>; 4]>,
    /// Each array, and its first axis in `shape`.
    pub(super) arrays: Vec<(Value, usize)>,
    /// Where the arrays' common shape goes among the other axes of the result.
    pub(super) place: usize,
}

/// A slice's first position, length and step on an axis of `size`, by Python's rules.
fn resolve_slice(bounds: [Option<Size>; 2], step: i64, size: Size) -> Result<(Size, Size, isize)> {
    if step == 0 {
        bail!(Argument, "a slice's step cannot be 0");
    }
    let (low, high) = if step > 0 { (Size::ZERO, size) } else { (-Size::ONE, size - 1) };
    let clamp = |bound: Size| if bound < 0 { (bound + size).max(low) } else { bound.min(high) };
    let [start, stop] = bounds.map(|bound| bound.map(clamp));
    let (start, span) = match step > 0 {
        true => (start.unwrap_or(low), stop.unwrap_or(high) - start.unwrap_or(low)),
        false => (start.unwrap_or(high), start.unwrap_or(high) - stop.unwrap_or(low)),
    };
    let len = span.max(0).div_ceil(step.unsigned_abs() as usize);
    // With one element or none, the step is never taken.
    Ok(match len.known() {
        Some(0) => (Size::ZERO, len, 1),
        Some(1) => (start, len, 1),
        _ => (start, len, step as isize),
    })
}

/// With `keep_masks`, a mask stays one array, and does not become its true positions.
pub(super) fn resolve(x: &Value, indices: &[Index], keep_masks: bool) -> Result<Selection> {
    let spanned: usize = indices.iter().map(Index::span).sum();
    if spanned > x.rank() {
        bail!(
            Index,
            "too many indices: shape {} has {} axes, and {spanned} were indexed",
            Tuple(x.sizes()), x.rank();
            shape = x.sizes()
        );
    }
    if indices.iter().filter(|index| matches!(index, Index::Ellipsis)).count() > 1 {
        bail!(Index, "an index can have only one ellipsis");
    }
    let (mut region, mut sizes) =
        (Region::along(x.rank(), 0, Size::ZERO), Sizes::from_slice(x.sizes()));
    let (mut sources, mut arrays, mut axis) = (SmallVec::<[_; 4]>::new(), Vec::new(), 0);
    // For each integer and array, its place in `indices` and in `shape`.
    let mut advanced = Vec::new();
    for (entry, index) in indices.iter().enumerate() {
        if matches!(index, Index::Int(_) | Index::Array(_)) {
            advanced.push((entry, sources.len()));
        }
        let span = if let Index::Ellipsis = index { x.rank() - spanned } else { index.span() };
        match index {
            &Index::Int(position) => {
                let size = sizes[axis];
                let start = if position < 0 { position + size } else { position };
                if start < 0 || start >= size {
                    return Err(RULE.out_of_range(position.fix(), size.fixed()).with("axis", axis));
                }
                (region.starts[axis], sizes[axis]) = (start, Size::ONE);
            }
            Index::Slice { start, stop, step } => {
                (region.starts[axis], sizes[axis], region.steps[axis]) =
                    resolve_slice([*start, *stop], step.unwrap_or(1), sizes[axis])?;
                sources.push(Some(axis));
            }
            Index::NewAxis => sources.push(None),
            Index::Ellipsis => sources.extend((axis..axis + span).map(Some)),
            Index::Array(array) => {
                let covered = if span == 0 { &[Size::ONE] } else { &sizes[axis..axis + span] };
                let is_mask = array.dtype == DType::Bool;
                // As in NumPy, a mask's axis of size 0 fits any axis.
                let fits = |(own, &size): (&Size, &Size)| own.matches(size) || own.matches(0);
                if is_mask && !array.sizes().iter().zip(covered).all(fits) {
                    bail!(
                        Index,
                        "a mask of shape {} does not match the indexed axes {}",
                        Tuple(array.sizes()), Tuple(covered);
                        mask = array.sizes(), shape = covered
                    );
                }
                let positions = match is_mask && !keep_masks {
                    true if array.is_empty() => {
                        vec![Value::zeros(&[Size::ZERO], DType::I64, array.device); span]
                    }
                    true => nonzero(&array.reshape(covered)?)?,
                    false => vec![array.clone()],
                };
                arrays.extend(positions.into_iter().zip(sources.len()..));
                sources.extend((axis..axis + span).map(Some).chain((span == 0).then_some(None)));
            }
        }
        axis += span;
    }
    sources.extend((axis..x.rank()).map(Some));
    let shape = sources.iter().map(|source| source.map_or(Size::ONE, |axis| sizes[axis])).collect();
    let adjacent = advanced.windows(2).all(|pair| pair[0].0 + 1 == pair[1].0);
    let place = advanced.first().filter(|_| adjacent).map_or(0, |&(_, place)| place);
    Ok(Selection { region, sizes, shape, sources, arrays, place })
}

/// The positions of the elements other than zero, one vector for each axis.
pub fn nonzero(x: &Value) -> Result<Vec<Value>> {
    if x.rank() == 0 {
        bail!(Shape, "expected at least one axis, got none"; shape = x.sizes());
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
            let (words, mut found) = (bytes.as_chunks_mut::<8>().0, 0);
            // Each element is written down, and stays only if it counts, so that nothing branches.
            let mut note = |position: usize, flag: u8| {
                if let Some(word) = words.get_mut(found) {
                    *word = (position as i64).to_le_bytes();
                }
                found += usize::from(flag != 0);
            };
            for block in flags.chunks((stride * covered[axis]).max(1)) {
                match stride {
                    1 => block.iter().enumerate().for_each(|(at, &flag)| note(at, flag)),
                    _ => (block.chunks(stride).enumerate())
                        .for_each(|(at, run)| run.iter().for_each(|&flag| note(at, flag))),
                }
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
    let mut merged: Sizes = order.iter().map(|&axis| shape[axis]).collect();
    order.insert_many(place, indexed());
    merged.insert(place, indexed().map(|axis| &shape[axis]).product());
    let x = x.permute(order)?;
    if arrays.len() == 1 {
        return take_axis(&x.reshape(&merged)?, first, place, RULE);
    }

    let sizes: Sizes = indexed().map(|axis| shape[axis]).collect();
    let arrays: Vec<Value> = arrays.iter().map(|(array, _)| array.clone()).collect();
    selection.common_shape()?;
    let (x, strides) = match spanned(&x, place..place + arrays.len()) {
        Some(found) => found,
        None => (x.reshape(&merged)?, row_major(&sizes)),
    };
    take_axis(&x, &flat_offsets(&arrays, &sizes, &strides)?, place, CHECKED)
}

/// `x` with one axis for all the memory that `axes` span, and their strides along that. It saves the
/// copy that a reshape may need, where there is nothing to record.
fn spanned(x: &Value, axes: std::ops::Range<usize>) -> Option<(Value, Sizes)> {
    let own = || x.layout.axes().take(axes.end).skip(axes.start);
    let is_stored = matches!(x.data, Data::Buffer(_)) && crate::in_place::suits(x);
    (is_stored
        && x.device == burnish_ir::Device::CPU
        && own().all(|(size, stride)| size == 1 || stride >= 0))
    .then_some(())?;
    let strides = || own().map(|(size, stride)| if size == 1 { 0 } else { stride as usize });
    let last: usize = own().zip(strides()).map(|((size, _), stride)| (size - 1) * stride).sum();
    let mut layout = x.layout.clone();
    layout.shape.drain(axes.start + 1..axes.end);
    layout.strides.drain(axes.start + 1..axes.end);
    (layout.shape[axes.start], layout.strides[axes.start]) = (last + 1, 1);
    let view = Value::new(x.data.clone(), x.dtype, layout, x.device);
    Some((view, strides().map(Size::from).collect()))
}

/// The strides of a contiguous tensor.
pub(super) fn row_major(sizes: &[Size]) -> Sizes {
    (1..=sizes.len()).map(|axis| sizes[axis..].iter().product()).collect()
}

/// `sum(arrays * strides)`, where each array is checked against its size. A bad index gives an
/// offset far below zero.
pub(super) fn flat_offsets(arrays: &[Value], sizes: &[Size], strides: &[Size]) -> Result<Value> {
    composite(
        label!("flat_offsets", sizes, strides),
        &arrays.iter().collect::<Vec<_>>(),
        |arrays| {
            let shape = common_shape(&arrays.iter().map(Value::sizes).collect::<Vec<_>>())?;
            let (mut sum, mut good) = (Expr::from(0), Expr::from(Number::Bool(true)));
            for ((array, &size), &stride) in arrays.iter().zip(sizes).zip(strides) {
                // As in NumPy, an index is not checked if nothing is selected.
                let array =
                    if is_known_empty(&shape) { &array.broadcast_to(&shape)? } else { array };
                let (positions, found) = locate(array, size, RULE)?;
                (sum, good) = (Expr::from(&positions) * stride + sum, Expr::from(&found) & good);
            }
            good.select(sum, i128::from(i64::MIN / 2)).value()
        },
    )
}

impl Selection {
    /// The region of `x`, with the axes that the entries other than arrays give it.
    pub(super) fn view(&self, x: &Value) -> Result<Value> {
        x.slice(self.region.clone(), &self.sizes)?.reshape(&self.shape)
    }

    pub(super) fn common_shape(&self) -> Result<Sizes> {
        let shapes: Vec<_> = self.arrays.iter().map(|(array, _)| array.sizes()).collect();
        common_shape(&shapes)
            .map_err(|error| burnish_ir::error!(Index, "the index arrays' {}", error.reason()))
    }
}
