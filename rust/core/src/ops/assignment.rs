//! Writing by NumPy's indices, in terms of updates and scatters.

use burnish_ir::{
    DType, Dims, Layout, Prim, Region, Result, Scatter, Size, Sizes, same_sizes, sizes,
};

use super::gather::{as_indices, scatter};
use super::indexing::{CHECKED, Index, RULE, Selection, flat_offsets, resolve, row_major};
use super::{Term, iota, storable, update};
use crate::value::is_known_empty;
use crate::{Value, scope};

/// `x[indices] = values`, checked and ready to be carried out.
pub(crate) struct Write {
    pub destination: Destination,
    /// Of the dtype of `x`, and the shape of the region or of `x[indices]`.
    pub values: Value,
    adds: bool,
}

pub(crate) enum Destination {
    Region(Region<Size>),
    Arrays(Selection),
}

/// `x` with `new` put or added at `indices`. Of several puts to one element, the last stays.
pub fn assign_at(x: &Value, indices: &[Index], new: Term, adds: bool) -> Result<Value> {
    Write::new(x, indices, new, adds)?.applied_to(x)
}

/// `new` as values for `x`, broadcast to `shape`. As in NumPy, it may have extra leading axes of
/// size 1.
fn fitted(new: Term, x: &Value, shape: &[Size]) -> Result<Value> {
    let extra = new.sizes().len().saturating_sub(shape.len());
    let trimmed = new.value().filter(|new| new.sizes()[..extra].iter().all(|&size| size == 1));
    let trimmed = trimmed.map(|new| new.reshape(&new.sizes()[extra..])).transpose()?;
    storable(trimmed.as_ref().map_or(new, Term::Value), x, shape)
}

impl Selection {
    /// The axes of the region that no array indexes.
    fn free_axes(&self) -> impl Iterator<Item = usize> {
        (0..self.shape.len())
            .filter(|&axis| self.arrays.iter().all(|&(_, indexed)| indexed != axis))
    }

    /// The array and its axis, if one alone indexes the whole of a tensor. That is a scatter along
    /// the axis, with no offset for each element.
    fn only_array(&self, shape: &[Size]) -> Option<(&Value, usize)> {
        let [(array, axis)] = &self.arrays[..] else { return None };
        let is_whole = same_sizes(&self.shape, shape)
            && same_sizes(&self.sizes, shape)
            && self.region.steps.iter().all(|&step| step == 1);
        (is_whole && self.place == *axis && !is_known_empty(shape)).then_some((array, *axis))
    }
}

impl Write {
    pub fn to_region(region: Region<Size>, values: Value) -> Write {
        Write { destination: Destination::Region(region), values, adds: false }
    }

    pub fn new(x: &Value, indices: &[Index], new: Term, adds: bool) -> Result<Write> {
        let mut arrays = indices
            .iter()
            .filter_map(|index| if let Index::Array(a) = index { Some(a) } else { None });
        // One value through one mask needs no list of positions, so it can be traced. But it passes
        // over all of `x`, which is not worth it for a mask of long rows.
        let suits = |mask: &Value| {
            let is_known = !scope::is_tracing() && !mask.is_traced();
            let is_short =
                mask.is_known_empty() || (is_known && mask.numel() <= x.layout.numel() / 16);
            mask.dtype == DType::Bool && !is_short
        };
        let is_masked = matches!((arrays.next(), arrays.next()), (Some(mask), None) if suits(mask))
            && new.sizes().iter().all(|size| size.matches(1));
        let selection = resolve(x, indices, is_masked)?;
        if !is_masked && !selection.arrays.is_empty() {
            let mut shape: Sizes =
                selection.free_axes().map(|axis| selection.shape[axis]).collect();
            shape.insert_many(selection.place, selection.common_shape()?);
            let values = fitted(new, x, &shape)?;
            return Ok(Write { destination: Destination::Arrays(selection), values, adds });
        }
        let mut values = fitted(new, x, &selection.shape)?;
        if adds {
            values = selection.view(x)?.add(&values)?;
        }
        if let Some((mask, axis)) = selection.arrays.first() {
            let after = selection.shape.len() - axis - mask.rank();
            let mask = mask.reshape(&[mask.sizes(), &vec![Size::ONE; after]].concat())?;
            values = mask.select(&values, &selection.view(x)?)?;
        }
        let values = values.reshape(&selection.sizes)?;
        Ok(Write::to_region(selection.region, values))
    }

    pub fn applied_to(&self, x: &Value) -> Result<Value> {
        let selection = match &self.destination {
            Destination::Region(_)
                if same_sizes(self.values.sizes(), x.sizes()) && self.is_in_order() =>
            {
                return Ok(self.values.clone());
            }
            Destination::Region(region) => return update(x, &self.values, region.clone()),
            Destination::Arrays(selection) => selection,
        };
        if let Some((Prim::Scatter(how), operands)) = self.as_primitive(x)? {
            return scatter(how, x, &operands[0], &operands[1]);
        }
        let (how, offsets, values) =
            self.flattened(selection, &row_major(x.sizes()), Size::ZERO)?;
        scatter(how, &x.reshape(&[x.size()])?, &offsets, &values)?.reshape(x.sizes())
    }

    /// The one primitive that it is on `x`, if it is one, and the operands that follow `x`.
    pub fn as_primitive(&self, x: &Value) -> Result<Option<(Prim<Size>, Vec<Value>)>> {
        let selection = match &self.destination {
            Destination::Region(region) => {
                return Ok(Some((Prim::Update(region.clone().into()), vec![self.values.clone()])));
            }
            Destination::Arrays(selection) => selection,
        };
        let Some((array, axis)) = selection.only_array(x.sizes()) else { return Ok(None) };
        let (indices, values) = self.along(x, &as_indices(array)?, axis)?;
        let how = Scatter { axis, rule: RULE, adds: self.adds };
        Ok(Some((Prim::Scatter(how), vec![indices, values])))
    }

    fn is_in_order(&self) -> bool {
        matches!(&self.destination, Destination::Region(region) if region.steps.iter().all(|&step| step == 1))
    }

    /// The operands of a scatter into `x` at `positions` of `axis`.
    fn along(&self, x: &Value, positions: &Value, axis: usize) -> Result<(Value, Value)> {
        let mut shape = Sizes::from_slice(x.sizes());
        shape[axis] = positions.size();
        Ok((positions.along(x.rank(), axis)?.broadcast_to(&shape)?, self.values.reshape(&shape)?))
    }

    /// A scatter that does the same to the memory of `x`, its operands in real form, and its target.
    /// The indices have been checked, so it does not fail half way.
    pub fn in_memory(
        &self,
        selection: &Selection,
        x: &Value,
    ) -> Result<(Scatter, [Value; 2], Layout)> {
        let (is_complex, layout) = (x.dtype.is_complex(), &x.real_form().layout);
        if let Some((array, axis)) = selection.only_array(x.sizes())
            && layout.strides.iter().all(|&stride| stride >= 0)
        {
            let positions =
                flat_offsets(std::slice::from_ref(array), &[x.sizes()[axis]], &[Size::ONE])?;
            let (mut indices, values) = self.along(x, &positions, axis)?;
            let values = values.real_form().clone();
            if is_complex {
                indices = positions.along(x.rank() + 1, axis)?.broadcast_to(values.sizes())?;
            }
            let how = Scatter { axis, rule: CHECKED, adds: self.adds };
            return Ok((how, [indices, values], layout.clone()));
        }
        // All that lies between the first element and the last, as a vector.
        let (low, high) = layout.span();
        let mut strides: Sizes =
            layout.strides.iter().map(|&stride| Size::new(stride as i64)).collect();
        let gap = if is_complex { strides.pop() } else { None };
        let first = Size::new((layout.offset - low) as i64);
        let (how, mut offsets, mut values) = self.flattened(selection, &strides, first)?;
        if let Some(gap) = gap {
            let (len, parts) = (offsets.size(), iota(2.into(), x.device)?.mul(gap)?);
            offsets = offsets.reshape(&sizes![len, 1])?.add(&parts)?.reshape(&[len * 2])?;
            values = values.real_form().reshape(&[len * 2])?;
        }
        let vector = Layout { offset: low, ..Layout::contiguous(&[high.abs_diff(low)]) };
        Ok((how, [offsets, values], vector))
    }

    /// A scatter that does the same to the memory of a tensor with `strides`, whose first element
    /// is at `first`, and its two vectors.
    fn flattened(
        &self,
        selection: &Selection,
        strides: &[Size],
        first: Size,
    ) -> Result<(Scatter, Value, Value)> {
        let Region { starts, steps } = &selection.region;
        let start =
            starts.iter().zip(strides).fold(first, |sum, (&start, &stride)| sum + start * stride);
        let stride = |axis: usize| match selection.sources[axis] {
            Some(source) => strides[source] * Size::new(steps[source] as i64),
            None => Size::ZERO,
        };
        let (arrays, axes): (Vec<Value>, Dims) = selection.arrays.iter().cloned().unzip();
        let (sizes, strides): (Sizes, Sizes) =
            axes.iter().map(|&axis| (selection.shape[axis], stride(axis))).unzip();
        let picked = flat_offsets(&arrays, &sizes, &strides)?;
        let (rank, place, count) = (self.values.rank(), selection.place, picked.rank());
        let mut offsets =
            picked.reshape(&[picked.sizes(), &vec![Size::ONE; rank - place - count]].concat())?;
        if !start.is(0) {
            offsets = offsets.add(start)?;
        }
        for (position, axis) in selection.free_axes().enumerate() {
            let steps = iota(selection.shape[axis], picked.device)?.mul(stride(axis))?;
            offsets = offsets
                .add(&steps.along(rank, position + if position < place { 0 } else { count })?)?;
        }
        let (how, len) =
            (Scatter { axis: 0, rule: CHECKED, adds: self.adds }, [self.values.size()]);
        Ok((how, offsets.reshape(&len)?, self.values.reshape(&len)?))
    }
}
