//! Where a tensor's elements lie in a buffer.

use std::cmp::Reverse;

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

    /// Bit `n` is set for axis `n`.
    pub fn bits(self) -> u64 {
        self.0
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    /// `shape` with each of these axes shrunk to 1.
    pub fn shrink(self, shape: &[usize]) -> Dims {
        shape.iter().enumerate().map(|(axis, &n)| if self.contains(axis) { 1 } else { n }).collect()
    }

    /// `shape` without these axes.
    pub fn remove(self, shape: &[usize]) -> Dims {
        (0..shape.len()).filter(|&axis| !self.contains(axis)).map(|axis| shape[axis]).collect()
    }

    /// How many elements of `shape` a reduction over these axes puts into each result.
    pub fn count(self, shape: &[usize]) -> usize {
        (0..shape.len()).filter(|&axis| self.contains(axis)).map(|axis| shape[axis]).product()
    }
}

impl FromIterator<usize> for Axes {
    fn from_iter<I: IntoIterator<Item = usize>>(axes: I) -> Axes {
        Axes(axes.into_iter().fold(0, |set, axis| set | 1 << axis))
    }
}

/// Element `i` lies at `offset + sum(i[axis] * strides[axis])`, counted in elements. A stride
/// may be negative, or zero for a broadcast axis.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    pub shape: Dims,
    pub strides: Strides,
    pub offset: isize,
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
        let strides = region.steps.iter().zip(&self.strides).map(|(step, s)| step * s).collect();
        Layout { shape: Dims::from_slice(shape), strides, offset: self.offset + start }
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
