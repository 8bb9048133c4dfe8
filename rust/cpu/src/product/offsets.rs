//! Several strided axes, counted through as if they were one.

use std::mem::MaybeUninit;
use std::ops::Range;

use smallvec::SmallVec;

/// The offsets of the positions of some axes, in row-major order.
#[derive(Clone, Debug, Default)]
pub struct Offsets(SmallVec<[(usize, isize); 4]>);

impl FromIterator<(usize, isize)> for Offsets {
    /// Takes each axis's size and stride, from the outermost.
    fn from_iter<I: IntoIterator<Item = (usize, isize)>>(axes: I) -> Offsets {
        let mut merged = Offsets::default();
        for (size, stride) in axes.into_iter().filter(|&(size, _)| size != 1) {
            match merged.0.last_mut() {
                Some(outer) if outer.1 == stride * size as isize => {
                    *outer = (outer.0 * size, stride)
                }
                _ => merged.0.push((size, stride)),
            }
        }
        merged
    }
}

impl Offsets {
    pub fn line(size: usize, stride: isize) -> Offsets {
        [(size, stride)].into_iter().collect()
    }

    /// These axes, and within them the `inner` ones.
    pub fn around(&self, inner: &Offsets) -> Offsets {
        self.0.iter().chain(&inner.0).copied().collect()
    }

    /// Every `step`th position, where that divides the innermost axis.
    pub fn every(&self, step: usize) -> Offsets {
        let (&(size, stride), outer) = self.0.split_last().expect("there are that many");
        outer.iter().copied().chain([(size / step, stride * step as isize)]).collect()
    }

    pub fn len(&self) -> usize {
        self.0.iter().map(|&(size, _)| size).product()
    }

    /// The distance between neighbours, if it is the same throughout.
    pub fn stride(&self) -> Option<isize> {
        match self.0[..] {
            [] => Some(1),
            [(_, stride)] => Some(stride),
            _ => None,
        }
    }

    /// Numbers that tell it from any other.
    pub fn key(&self) -> impl Iterator<Item = isize> {
        let axes = self.0.iter().flat_map(|&(size, stride)| [size as isize, stride]);
        [self.0.len() as isize].into_iter().chain(axes)
    }

    pub fn at(&self, mut index: usize) -> isize {
        let Some((&(_, outermost), inner)) = self.0.split_first() else { return 0 };
        let mut offset = 0;
        for &(size, stride) in inner.iter().rev() {
            offset += (index % size) as isize * stride;
            index /= size;
        }
        offset + index as isize * outermost
    }

    /// Cuts `range` into evenly strided lines: where in the range each starts, its first offset,
    /// its stride and its length.
    pub fn lines(&self, range: Range<usize>) -> impl Iterator<Item = (usize, isize, isize, usize)> {
        let (size, stride) = self.0.last().copied().unwrap_or((1, 0));
        let (mut at, mut left_in_line) = (0, size - range.start % size);
        std::iter::from_fn(move || {
            let len = left_in_line.min(range.len() - at);
            let line = (len > 0).then(|| (at, self.at(range.start + at), stride, len));
            (at, left_in_line) = (at + len, size);
            line
        })
    }

    /// Fills `table` with the offsets from position `start` on.
    pub fn fill<'a>(&self, start: usize, table: &'a mut [MaybeUninit<isize>]) -> &'a [isize] {
        for (at, mut offset, stride, len) in self.lines(start..start + table.len()) {
            for entry in &mut table[at..at + len] {
                entry.write(offset);
                offset += stride;
            }
        }
        // SAFETY: the lines cover the whole table.
        unsafe { table.assume_init_ref() }
    }
}
