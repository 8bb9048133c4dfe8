//! Views, and the copies that put tensors together.

use std::sync::Arc;

use burnish_ir::{
    Axes, Dims, Layout, Prim, ReduceOp, Region, Result, Scatter, Size, Sizes, Tuple, View, bail,
    check_shape, error, examples, same_sizes,
};

use super::promote::{promote, stretched};
use super::{Derivative, zeros_like};
use crate::dispatch::{apply, apply_as};
use crate::value::Data;
use crate::{Value, in_place};

/// An axis of a tensor of `rank`, where negative numbers count from the end.
pub(super) fn axis_of(axis: i64, rank: usize) -> Result<usize> {
    let position = if axis < 0 { axis.saturating_add(rank as i64) } else { axis };
    if !(0..rank as i64).contains(&position) {
        bail!(
            Axis,
            "axis {axis} is out of range for a tensor of {rank} axes";
            axis = axis, rank = rank
        );
    }
    Ok(position as usize)
}

/// Distinct axes of a tensor of `rank`; all of them for `None`.
pub(super) fn axes_of(axes: Option<&[i64]>, rank: usize) -> Result<Dims> {
    let Some(axes) = axes else { return Ok((0..rank).collect()) };
    let mut found = Dims::new();
    for &axis in axes {
        let position = axis_of(axis, rank)?;
        if found.contains(&position) {
            bail!(Shape, "axis {position} is named twice in {}", Tuple(axes); axis = axis);
        }
        found.push(position);
    }
    Ok(found)
}

/// A shape as users write it.
pub fn check_sizes(sizes: &[Size]) -> Result<&[Size]> {
    if let Some(&size) = sizes.iter().find(|&&size| size < 0) {
        bail!(Shape, "sizes cannot be negative, got {}", Tuple(sizes); size = size);
    }
    check_shape(&examples(sizes)).map(|()| sizes)
}

/// [`check_sizes`], for a shape that comes from native code.
pub fn shape_of(sizes: &[i64]) -> Result<burnish_ir::Dims> {
    check_sizes(&sizes.iter().map(|&size| Size::new(size)).collect::<Sizes>()).map(examples)
}

/// The unchecked forms, for other operations to build on.
impl Value {
    fn view(&self, view: View<Size>, shape: &[Size]) -> Result<Value> {
        apply_as(Prim::View(view), &[self], shape, self.dtype)
    }

    pub(crate) fn reshape(&self, shape: &[Size]) -> Result<Value> {
        if same_sizes(self.sizes(), shape) {
            Ok(self.clone())
        } else {
            self.view(View::Reshape, shape)
        }
    }

    /// A vector as a tensor of `rank` whose other axes have size 1.
    pub(crate) fn along(&self, rank: usize, axis: usize) -> Result<Value> {
        self.reshape(
            &(0..rank).map(|a| if a == axis { self.size() } else { Size::ONE }).collect::<Sizes>(),
        )
    }

    /// With a new axis of size 1 at `axis`.
    pub(crate) fn unsqueeze(&self, axis: usize) -> Result<Value> {
        let mut shape = Sizes::from_slice(self.sizes());
        shape.insert(axis, Size::ONE);
        self.reshape(&shape)
    }

    pub(crate) fn permute(&self, axes: Dims) -> Result<Value> {
        if axes.is_sorted() {
            Ok(self.clone())
        } else {
            apply(Prim::View(View::Permute(axes)), &[self])
        }
    }

    pub(crate) fn slice(
        &self,
        region: impl Into<Arc<Region<Size>>>,
        shape: &[Size],
    ) -> Result<Value> {
        let region = region.into();
        if same_sizes(self.sizes(), shape) && region.steps.iter().all(|&step| step == 1) {
            return Ok(self.clone());
        }
        self.view(View::Slice(region), shape)
    }

    /// The `len` positions from `start` on `axis`.
    pub(crate) fn narrow(
        &self,
        axis: usize,
        start: impl Into<Size>,
        len: impl Into<Size>,
    ) -> Result<Value> {
        let mut shape = Sizes::from_slice(self.sizes());
        shape[axis] = len.into();
        self.slice(Region::along(self.rank(), axis, start.into()), &shape)
    }

    /// With the axes `first` and `first + 1` made one.
    pub(super) fn merge_axes(&self, first: usize) -> Result<Value> {
        let mut shape = Sizes::from_slice(self.sizes());
        shape[first] = shape[first] * shape[first + 1];
        shape.remove(first + 1);
        self.reshape(&shape)
    }

    pub(super) fn move_axis(&self, from: usize, to: usize) -> Result<Value> {
        let mut axes: Dims = (0..self.rank()).filter(|&axis| axis != from).collect();
        axes.insert(to, from);
        self.permute(axes)
    }

    /// As `shape`, whose first axis is here part of `axis`, and the slower part.
    pub(super) fn pull_out(&self, axis: usize, shape: &[Size]) -> Result<Value> {
        let mut split = Sizes::from_slice(&shape[1..]);
        split.insert(axis, shape[0]);
        self.reshape(&split)?.move_axis(axis, 0)
    }

    /// The inverse of [`Self::pull_out`].
    pub(crate) fn fold_into(&self, axis: usize) -> Result<Value> {
        self.move_axis(0, axis)?.merge_axes(axis)
    }

    /// This one is checked.
    pub fn broadcast_to(&self, shape: &[Size]) -> Result<Value> {
        if same_sizes(self.sizes(), shape) {
            return Ok(self.clone());
        }
        let padded = shape.len().checked_sub(self.rank()).and_then(|extra| {
            let own =
                self.sizes().iter().zip(&shape[extra..]).map(|(&from, &to)| stretched(from, to));
            std::iter::repeat_n(Some(Size::ONE), extra).chain(own).collect::<Option<Sizes>>()
        });
        let Some(padded) = padded else {
            bail!(
                Shape,
                "cannot broadcast shape {} to {}",
                Tuple(self.sizes()), Tuple(shape);
                shape = self.sizes(), target = shape
            );
        };
        // With nothing to record, the two views are one change of strides.
        if matches!(self.data, Data::Buffer(_))
            && crate::in_place::suits(self)
            && shape.iter().all(|size| size.known().is_some_and(|size| size > 0))
        {
            let (shape, extra) = (examples(shape), shape.len() - self.rank());
            check_shape(&shape)?;
            let own = self.layout.axes().map(|(size, stride)| if size == 1 { 0 } else { stride });
            let strides = std::iter::repeat_n(0, extra).chain(own).collect();
            let layout = Layout { shape, strides, offset: self.layout.offset };
            return Ok(Value::new(self.data.clone(), self.dtype, layout, self.device));
        }
        let ranked = self.reshape(&padded)?;
        if same_sizes(&padded, shape) { Ok(ranked) } else { ranked.view(View::Broadcast, shape) }
    }
}

pub(super) fn view_derivative(view: &View<Size>, d: &Derivative) -> Result<Option<Value>> {
    let (x, g) = (&d.inputs[0], d.cotangent());
    let gradient = match view {
        View::Bitcast => return Ok(None),
        View::Reshape => g.reshape(x.sizes()),
        // The one place where broadcasting is undone.
        View::Broadcast => {
            g.reduce(ReduceOp::Sum, (0..x.rank()).filter(|&axis| x.sizes()[axis].is(1)).collect())
        }
        View::Permute(axes) => {
            let mut inverse = axes.clone();
            axes.iter().enumerate().for_each(|(to, &from)| inverse[from] = to);
            g.permute(inverse)
        }
        View::Slice(region) => update(&zeros_like(x), g, region.clone()),
    };
    gradient.map(Some)
}

/// `prim`, which has no kernel of its own, for operands that have one more axis, at `place`. It does
/// the same all along that.
pub(super) fn with_extra_axis(prim: &Prim<Size>, place: usize) -> Prim<Size> {
    let moved = |axis: usize| axis + usize::from(axis >= place);
    let region = |region: &Region<Size>| {
        let mut region = region.clone();
        region.starts.insert(place, Size::ZERO);
        region.steps.insert(place, 1);
        Arc::new(region)
    };
    match prim {
        Prim::Reduce(op, axes) => Prim::Reduce(*op, axes.iter().map(moved).collect()),
        Prim::View(View::Permute(axes)) => {
            let mut axes: Dims = axes.iter().copied().map(moved).collect();
            axes.insert(place, place);
            Prim::View(View::Permute(axes))
        }
        Prim::View(View::Slice(slice)) => Prim::View(View::Slice(region(slice))),
        Prim::Update(slice) => Prim::Update(region(slice)),
        &Prim::Gather { axis, rule } => Prim::Gather { axis: moved(axis), rule },
        &Prim::Scatter(how) => Prim::Scatter(Scatter { axis: moved(how.axis), ..how }),
        &Prim::Concat { axis } => Prim::Concat { axis: moved(axis) },
        Prim::Unary(_)
        | Prim::Binary(_)
        | Prim::Select
        | Prim::Cast
        | Prim::Transfer
        | Prim::View(View::Reshape | View::Broadcast | View::Bitcast) => prim.clone(),
        Prim::Fill(_) | Prim::Iota | Prim::Kernel(_) => unreachable!("{prim:?} has no such rule"),
    }
}

/// `x` with `new`, of the same dtype and rank, in `region`.
pub(crate) fn update(
    x: &Value,
    new: &Value,
    region: impl Into<Arc<Region<Size>>>,
) -> Result<Value> {
    apply(Prim::Update(region.into()), &[x, new])
}

/// Whether handling `part` alone is much cheaper than handling `whole`.
pub(crate) fn is_small_part(part: &Value, whole: &Value) -> bool {
    (1..=whole.layout.numel() / 8).contains(&part.layout.numel())
}

/// It takes the cotangent `g`, whose memory it may then write over.
pub(crate) fn update_derivative(
    region: &Arc<Region<Size>>,
    g: Value,
    new: &Value,
    wanted: &[bool],
) -> Result<Vec<Option<Value>>> {
    let by_new = || match g.slice(region.clone(), new.sizes())? {
        part if wanted[0] && in_place::suits(&part) && is_small_part(&part, &g) => {
            part.copy_as(part.dtype)
        }
        part => Ok(part),
    };
    let by_new = wanted[1].then(by_new).transpose()?;
    let by_old = wanted[0].then(|| in_place::update(g, &zeros_like(new), region.clone()));
    Ok(vec![by_old.transpose()?, by_new])
}

/// One size may be -1, which stands for what the others leave.
pub fn reshape(x: &Value, sizes: &[Size]) -> Result<Value> {
    let mismatch = |why: &str| {
        error!(
            Shape,
            "cannot reshape {} with {} elements to {}{why}",
            Tuple(x.sizes()), x.size(), Tuple(sizes);
            shape = x.sizes(), target = Tuple(sizes).to_string()
        )
    };
    let mut negative = (0..sizes.len()).filter(|&axis| sizes[axis] < 0);
    let (mut shape, open) = (Sizes::from_slice(sizes), negative.next());
    if open.is_some_and(|axis| sizes[axis] != -Size::ONE) || negative.next().is_some() {
        return Err(mismatch(": only one size may be -1, and none lower"));
    }
    open.iter().for_each(|&axis| shape[axis] = Size::ONE);
    let (known, total): (Size, _) = (shape.iter().product(), x.size());
    match open {
        Some(axis) if known > 0 && total % known == 0 => shape[axis] = total / known,
        None if known == total => {}
        _ => return Err(mismatch("")),
    }
    x.reshape(&shape)
}

pub fn permute_dims(x: &Value, axes: &[i64]) -> Result<Value> {
    if axes.len() != x.rank() {
        bail!(
            Shape,
            "expected {} axes for shape {}, got {}",
            x.rank(), Tuple(x.sizes()), Tuple(axes);
            shape = x.sizes()
        );
    }
    x.permute(axes_of(Some(axes), x.rank())?)
}

/// All the axes in reverse.
pub fn transpose(x: &Value) -> Result<Value> {
    x.permute((0..x.rank()).rev().collect())
}

pub fn swapaxes(x: &Value, first: i64, second: i64) -> Result<Value> {
    let mut axes: Dims = (0..x.rank()).collect();
    axes.swap(axis_of(first, x.rank())?, axis_of(second, x.rank())?);
    x.permute(axes)
}

pub fn matrix_transpose(x: &Value) -> Result<Value> {
    if x.rank() < 2 {
        bail!(Shape, "expected at least 2 axes, got shape {}", Tuple(x.sizes()); shape = x.sizes());
    }
    swapaxes(x, -1, -2)
}

pub fn moveaxis(x: &Value, source: &[i64], destination: &[i64]) -> Result<Value> {
    if source.len() != destination.len() {
        bail!(
            Shape,
            "expected as many destinations as sources, got {} and {}",
            Tuple(source),
            Tuple(destination)
        );
    }
    let (source, destination) =
        (axes_of(Some(source), x.rank())?, axes_of(Some(destination), x.rank())?);
    let mut staying = (0..x.rank()).filter(|axis| !source.contains(axis));
    let moved = |to| destination.iter().position(|&axis| axis == to).map(|at| source[at]);
    x.permute((0..x.rank()).filter_map(|to| moved(to).or_else(|| staying.next())).collect())
}

/// With a new axis of size 1 at each of `axes`, which count in the result.
pub fn expand_dims(x: &Value, axes: &[i64]) -> Result<Value> {
    let mut axes = axes_of(Some(axes), x.rank() + axes.len())?;
    axes.sort_unstable();
    axes.into_iter().try_fold(x.clone(), |x, axis| x.unsqueeze(axis))
}

/// Drops `axes`, or every axis of size 1.
pub fn squeeze(x: &Value, axes: Option<&[i64]>) -> Result<Value> {
    let named = axes_of(axes, x.rank())?;
    if let Some(&axis) = named.iter().find(|&&axis| axes.is_some() && x.sizes()[axis] != 1) {
        bail!(
            Shape,
            "axis {axis} of shape {} does not have size 1",
            Tuple(x.sizes());
            axis = axis, shape = x.sizes()
        );
    }
    let dropped: Axes = named.into_iter().filter(|&axis| x.sizes()[axis] == 1).collect();
    x.reshape(&dropped.remove(x.sizes()))
}

pub fn flip(x: &Value, axes: Option<&[i64]>) -> Result<Value> {
    let mut region = Region::along(x.rank(), 0, Size::ZERO);
    for axis in axes_of(axes, x.rank())? {
        (region.starts[axis], region.steps[axis]) = (x.sizes()[axis] - 1, -1);
    }
    x.slice(region, x.sizes())
}

/// Joins along `axis`, or joins the flattened tensors for `None`.
pub fn concat(parts: &[Value], axis: Option<i64>) -> Result<Value> {
    let Some(dtype) = promote(parts.iter().map(Value::dtype), std::iter::empty()) else {
        bail!(Argument, "expected at least one tensor, got none");
    };
    let prepare = |x: &Value| {
        if axis.is_some() { x.cast(dtype) } else { x.cast(dtype)?.reshape(&[x.size()]) }
    };
    let parts = parts.iter().map(prepare).collect::<Result<Vec<_>>>()?;
    let first = parts[0].sizes();
    let axis = axis_of(axis.unwrap_or(0), first.len())?;
    for (position, part) in parts.iter().enumerate().skip(1) {
        if part.rank() != first.len()
            || (0..first.len()).any(|a| a != axis && part.sizes()[a] != first[a])
        {
            bail!(
                Shape,
                "shapes may differ only on axis {axis}: tensor 0 has {}, tensor {position} has \
                 {}",
                Tuple(first), Tuple(part.sizes());
                first = first, other = part.sizes(), axis = axis
            );
        }
    }
    apply(Prim::Concat { axis }, &parts.iter().collect::<Vec<_>>())
}

pub(super) fn concat_derivative(
    axis: usize,
    d: &Derivative,
    wanted: &[bool],
) -> Result<Vec<Option<Value>>> {
    let mut end = Size::ZERO;
    let piece = |(part, &wanted): (&Value, &bool)| {
        let len = part.sizes()[axis];
        end = end + len;
        wanted.then(|| d.cotangent().narrow(axis, end - len, len)).transpose()
    };
    d.inputs.iter().zip(wanted).map(piece).collect()
}

pub fn stack(parts: &[Value], axis: i64) -> Result<Value> {
    if let Some(position) = parts.iter().position(|part| part.sizes() != parts[0].sizes()) {
        let (first, other) = (parts[0].sizes(), parts[position].sizes());
        bail!(
            Shape,
            "shapes must be equal: tensor 0 has {}, tensor {position} has {}",
            Tuple(first), Tuple(other);
            first = first, other = other
        );
    }
    concat(
        &parts.iter().map(|part| expand_dims(part, &[axis])).collect::<Result<Vec<_>>>()?,
        Some(axis),
    )
}
