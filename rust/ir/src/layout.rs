//! Where a tensor's elements lie in a buffer.

use std::cmp::Reverse;
use std::iter::Product;

use smallvec::{SmallVec, smallvec};

use crate::{Region, View};

/// A shape, or a list of axes.
pub type Dims = SmallVec<[usize; 4]>;
pub type Strides = SmallVec<[isize; 4]>;

/// A set of axes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Axes(u64);

impl Axes {
    pub fn contains(self, axis: usize) -> bool {
        self.0 >> axis & 1 == 1
    }

    pub fn iter(self) -> impl Iterator<Item = usize> {
        (0..(u64::BITS - self.0.leading_zeros()) as usize).filter(move |&axis| self.contains(axis))
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    /// `shape` with each of these axes shrunk to 1.
    pub fn shrink<S: Copy + From<usize>>(self, shape: &[S]) -> SmallVec<[S; 4]> {
        let size = |(axis, &size)| if self.contains(axis) { S::from(1) } else { size };
        shape.iter().enumerate().map(size).collect()
    }

    /// `shape` without these axes.
    pub fn remove<S: Copy>(self, shape: &[S]) -> SmallVec<[S; 4]> {
        (0..shape.len()).filter(|&axis| !self.contains(axis)).map(|axis| shape[axis]).collect()
    }

    /// How many elements of `shape` a reduction over these axes puts into each result.
    pub fn count<'a, S: Product<&'a S>>(self, shape: &'a [S]) -> S {
        (0..shape.len()).filter(|&axis| self.contains(axis)).map(|axis| &shape[axis]).product()
    }
}

impl FromIterator<usize> for Axes {
    fn from_iter<I: IntoIterator<Item = usize>>(axes: I) -> Axes {
        Axes(axes.into_iter().fold(0, |set, axis| set | 1 << axis))
    }
}

/// Element `i` lies at `offset + sum(i[axis] * strides[axis])`, counted in elements. A stride
/// may be negative, or zero for a broadcast axis.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    pub shape: Dims,
    pub strides: Strides,
    pub offset: isize,
}

/// Every operation clones some, and a `SmallVec` would do that an element at a time.
impl Clone for Layout {
    #[inline]
    fn clone(&self) -> Layout {
        if self.shape.spilled() || self.strides.spilled() {
            return Layout {
                shape: self.shape[..].into(),
                strides: self.strides[..].into(),
                ..*self
            };
        }
        // SAFETY: it holds only plain numbers, and owns no memory.
        unsafe { std::ptr::read(self) }
    }
}

impl Layout {
    /// Dense and row-major.
    pub fn contiguous(shape: &[usize]) -> Layout {
        Layout::dense(shape, 0..shape.len())
    }

    /// Dense, with the axes laid out in `order`, from outermost to innermost.
    pub fn dense(shape: &[usize], order: impl DoubleEndedIterator<Item = usize>) -> Layout {
        let mut strides: Strides = smallvec![0; shape.len()];
        let mut stride = 1;
        for axis in order.rev() {
            strides[axis] = stride;
            stride *= shape[axis].max(1) as isize;
        }
        Layout { shape: Dims::from_slice(shape), strides, offset: 0 }
    }

    /// Dense, for a shape `(batch, channels, spatial..)`, with the channels innermost.
    pub fn channels_last(shape: &[usize]) -> Layout {
        Layout::dense(shape, [0].into_iter().chain(2..shape.len()).chain([1]))
    }

    /// One element seen at every position.
    pub fn splat(shape: &[usize]) -> Layout {
        Layout { shape: Dims::from_slice(shape), strides: smallvec![0; shape.len()], offset: 0 }
    }

    pub fn numel(&self) -> usize {
        self.shape.iter().product()
    }

    /// The size and stride of each axis, from the first.
    pub fn axes(&self) -> impl DoubleEndedIterator<Item = (usize, isize)> + Clone + '_ {
        self.shape.iter().copied().zip(self.strides.iter().copied())
    }

    /// The lowest offset of any element, and one past the highest. The layout is not empty.
    pub fn span(&self) -> (isize, isize) {
        let reaches = self.axes().map(|(size, stride)| (size as isize - 1) * stride);
        reaches.fold((self.offset, self.offset + 1), |(low, high), r| {
            (low + r.min(0), high + r.max(0))
        })
    }

    pub fn is_contiguous(&self) -> bool {
        fills_without_gaps(self.axes())
    }

    /// Whether the elements fill `offset..offset + numel` in some order of the axes.
    pub fn is_dense(&self) -> bool {
        self.is_contiguous()
            || fills_without_gaps(self.order().iter().map(|&a| (self.shape[a], self.strides[a])))
    }

    /// Whether some element is seen at more than one position through a zero stride.
    pub fn is_broadcast(&self) -> bool {
        self.axes().any(|(size, stride)| size > 1 && stride == 0)
    }

    /// The axes from the longest stride to the shortest.
    pub fn order(&self) -> Dims {
        let mut order: Dims = (0..self.shape.len()).collect();
        order.sort_by_key(|&axis| Reverse(self.strides[axis].unsigned_abs()));
        order
    }

    /// The axis along which neighbours lie closest, if there is more than one element.
    pub fn innermost(&self) -> Option<usize> {
        let moving = self.axes().enumerate().filter(|&(_, (size, stride))| size > 1 && stride != 0);
        moving.min_by_key(|&(_, (_, stride))| stride.unsigned_abs()).map(|(axis, _)| axis)
    }

    /// This layout, of the shape of `from`, in the shape of `to`. Those two are dense, and pair up
    /// their positions by where they lie in memory.
    pub fn restated(&self, from: &Layout, to: &Layout) -> Option<Layout> {
        let (order, target) = (from.order(), to.order());
        let sorted = |layout: &Layout, order: &Dims| -> Dims {
            order.iter().map(|&axis| layout.shape[axis]).collect()
        };
        let walked = self.view(&View::Permute(order.clone()), &sorted(self, &order))?;
        let mut strides: Strides = smallvec![0; target.len()];
        for (&axis, stride) in target.iter().zip(walked.reshaped_strides(&sorted(to, &target))?) {
            strides[axis] = stride;
        }
        Some(Layout { shape: to.shape.clone(), strides, offset: self.offset })
    }

    /// Whether the two walk memory alike. The stride of an axis of size 1 never matters.
    pub fn same_strides(&self, other: &Layout) -> bool {
        self.shape == other.shape
            && self.axes().zip(&other.strides).all(|((size, a), &b)| size == 1 || a == b)
    }

    /// The layout of a view whose shape is `shape`, or `None` for a reshape that needs a copy.
    pub fn view(&self, view: &View, shape: &[usize]) -> Option<Layout> {
        let strides = match view {
            View::Reshape => self.reshaped_strides(shape)?,
            View::Broadcast => self.axes().map(|(n, s)| if n == 1 { 0 } else { s }).collect(),
            View::Permute(axes) => axes.iter().map(|&axis| self.strides[axis]).collect(),
            View::Bitcast => self.strides.clone(),
            View::Slice(region) => return Some(self.slice(region, shape)),
        };
        Some(Layout { shape: Dims::from_slice(shape), strides, offset: self.offset })
    }

    pub fn slice(&self, region: &Region, shape: &[usize]) -> Layout {
        let start: isize =
            region.starts.iter().zip(&self.strides).map(|(&i, s)| i as isize * s).sum();
        // The step of an axis with one element may be anything, and could overflow a stride.
        let step = |axis: usize| if shape[axis] > 1 { region.steps[axis] } else { 1 };
        let strides = (0..shape.len()).map(|axis| step(axis) * self.strides[axis]).collect();
        Layout { shape: Dims::from_slice(shape), strides, offset: self.offset + start }
    }

    /// A dense layout for a copy that can be seen in `shape`. If the reshape leaves the innermost
    /// axis whole, as upsampling does the channels, the axes keep their order in memory.
    pub fn for_reshape(&self, shape: &[usize]) -> Layout {
        let products = |shape: &[usize]| -> Dims {
            let mut product = 1;
            let times = |size| {
                product *= size;
                product
            };
            shape.iter().map(times).collect()
        };
        let (own, ends) = (products(&self.shape), products(shape));
        // The axes that merge or split together stay row-major among themselves.
        let moving: Dims = (0..own.len()).filter(|&axis| self.shape[axis] > 1).collect();
        let mut groups: Vec<&[usize]> =
            moving.split_inclusive(|&axis| ends.contains(&own[axis])).collect();
        if !self.innermost().is_some_and(|axis| groups.contains(&&[axis][..])) {
            return Layout::contiguous(&self.shape);
        }
        let strides = |group: &[usize]| {
            group.iter().map(|&axis| self.strides[axis].unsigned_abs()).filter(|&it| it > 0).min()
        };
        groups.sort_by_key(|group| Reverse(strides(group).unwrap_or(usize::MAX)));
        let units = (0..own.len()).filter(|axis| !moving.contains(axis));
        Layout::dense(&self.shape, units.chain(groups.concat()))
    }

    /// Deals out the old axes to the new ones from the innermost. Old axes merge into one run
    /// only while each continues where the one before it ends.
    fn reshaped_strides(&self, shape: &[usize]) -> Option<Strides> {
        let mut old = self.axes().rev().filter(|&(size, _)| size != 1);
        let mut strides: Strides = smallvec![0; shape.len()];
        let (mut left, mut stride) = (1, 1);
        for (axis, &size) in shape.iter().enumerate().rev() {
            while left % size != 0 {
                let (next_size, next_stride) = old.next()?;
                if left == 1 {
                    stride = next_stride;
                } else if next_stride != stride * left as isize {
                    return None;
                }
                left *= next_size;
            }
            strides[axis] = stride;
            stride *= size as isize;
            left /= size;
        }
        Some(strides)
    }
}

fn fills_without_gaps(axes: impl DoubleEndedIterator<Item = (usize, isize)>) -> bool {
    let mut expected = 1;
    axes.rev().all(|(size, stride)| {
        let fits = size == 1 || stride == expected;
        expected *= size.max(1) as isize;
        fits
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The offset of each element, in row-major order.
    fn offsets(layout: &Layout) -> Vec<isize> {
        layout.axes().fold(vec![layout.offset], |starts, (size, stride)| {
            let along = |start: isize| (0..size as isize).map(move |at| start + at * stride);
            starts.into_iter().flat_map(along).collect()
        })
    }

    /// Dense, permuted, sliced, reversed and broadcast layouts of 24 elements.
    fn layouts() -> Vec<Layout> {
        let region = Region { starts: smallvec![1, 5, 0], steps: smallvec![1, -2, 1] };
        vec![
            Layout::contiguous(&[2, 3, 4]),
            Layout::channels_last(&[2, 3, 4]),
            Layout::dense(&[4, 1, 6], [2, 1, 0].into_iter()),
            Layout::contiguous(&[3, 6, 4]).slice(&region, &[2, 3, 4]),
            Layout::contiguous(&[2, 1, 4]).view(&View::Broadcast, &[2, 3, 4]).unwrap(),
        ]
    }

    #[test]
    fn a_reshape_without_a_copy_keeps_the_order_of_the_elements() {
        let shapes: [&[usize]; 6] = [&[24], &[6, 4], &[2, 12], &[2, 3, 2, 2], &[4, 6], &[1, 24, 1]];
        let mut views = 0;
        for (layout, shape) in layouts().iter().flat_map(|it| shapes.map(|shape| (it, shape))) {
            if let Some(view) = layout.view(&View::Reshape, shape) {
                assert_eq!(offsets(&view), offsets(layout), "{layout:?} as {shape:?}");
                views += 1;
            }
        }
        assert_eq!(views, 10);
    }

    #[test]
    fn a_copy_for_a_reshape_is_dense_and_keeps_the_channels_innermost() {
        let shapes: [&[usize]; 5] = [&[24], &[6, 4], &[2, 12], &[2, 3, 2, 2], &[3, 1, 8]];
        for (layout, shape) in layouts().iter().flat_map(|it| shapes.map(|shape| (it, shape))) {
            let copy = layout.for_reshape(shape);
            assert!(copy.is_dense() && copy.view(&View::Reshape, shape).is_some());
        }
        let pixels = Layout::channels_last(&[2, 3, 4, 1]);
        let doubled = pixels.view(&View::Broadcast, &[2, 3, 4, 2]).unwrap().for_reshape(&[2, 3, 8]);
        assert_eq!(
            doubled.view(&View::Reshape, &[2, 3, 8]),
            Some(Layout::channels_last(&[2, 3, 8]))
        );
    }

    #[test]
    fn the_span_and_density_agree_with_the_offsets() {
        for layout in layouts() {
            let mut all = offsets(&layout);
            all.sort_unstable();
            assert_eq!(layout.span(), (all[0], all[23] + 1));
            let fills = all.iter().copied().eq(layout.offset..layout.offset + 24);
            assert_eq!(layout.is_dense(), fills, "{layout:?}");
        }
    }

    #[test]
    fn a_restated_layout_pairs_the_same_elements() {
        let (from, to) = (Layout::channels_last(&[2, 3, 4]), Layout::contiguous(&[8, 3]));
        let bias = Layout::contiguous(&[1, 3, 1]).view(&View::Broadcast, &[2, 3, 4]).unwrap();
        let pairs = |memory: &Layout, other: &Layout| {
            let mut pairs: Vec<_> = offsets(memory).into_iter().zip(offsets(other)).collect();
            pairs.sort_unstable();
            pairs
        };
        assert_eq!(pairs(&to, &bias.restated(&from, &to).unwrap()), pairs(&from, &bias));
        assert_eq!(Layout::contiguous(&[2, 3, 4]).restated(&from, &to), None);
    }

    #[test]
    fn a_step_that_is_never_taken_cannot_overflow() {
        let region = Region { starts: smallvec![2, 0], steps: smallvec![isize::MAX, 1] };
        assert_eq!(offsets(&Layout::contiguous(&[3, 2]).slice(&region, &[1, 2])), [4, 5]);
    }
}
