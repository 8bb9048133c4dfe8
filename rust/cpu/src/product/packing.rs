//! Copying factors into the forms that the kernel reads.
//!
//! For the bfloat16 kernel, an element is a *pair*: two neighbours along the depth in one word.

use std::ops::Range;

use super::Offsets;
use crate::copy::{Copier, CopyArgs, copier};
use crate::memory::Scratch;
use crate::simd::{self, Entry, Isa, Routine};

/// `to[i]` pairs the float32 words `low[i * step]` and `high[i * step]`, for a step of 1 or 2.
/// The result overlaps neither.
struct Pairs {
    to: *mut u32,
    low: *const u32,
    high: *const u32,
    len: usize,
}

struct Pair<const STEP: usize>;

impl<const STEP: usize> Routine for Pair<STEP> {
    type Args = Pairs;

    #[inline(always)]
    unsafe fn run<S: Isa>(_: S, &Pairs { to, low, high, len }: &Pairs) {
        // SAFETY: the contract of `Pairs`.
        unsafe {
            for (at, to) in std::slice::from_raw_parts_mut(to, len).iter_mut().enumerate() {
                let [low, high] = match STEP {
                    1 => [*low.add(at), *high.add(at)],
                    _ => low.cast::<[u32; 2]>().add(at).read(),
                };
                *to = low >> 16 | high & 0xFFFF_0000;
            }
        }
    }
}

pub struct Packer {
    copy: Copier,
    /// The loops that pair two rows and that pair neighbours, if the kernel takes pairs.
    pairs: Option<[Entry<Pairs>; 2]>,
}

impl Packer {
    pub fn new<T>(in_pairs: bool) -> Packer {
        let pairs = in_pairs.then(|| [simd::select::<Pair<1>>(), simd::select::<Pair<2>>()]);
        Packer { copy: copier(size_of::<T>()), pairs }
    }

    pub fn in_pairs(&self) -> bool {
        self.pairs.is_some()
    }

    /// How many elements a stretch of the depth becomes.
    pub fn steps(&self, depth: usize) -> usize {
        if self.in_pairs() { depth.div_ceil(2) } else { depth }
    }

    /// Copies `width` columns of the rows `depth` of `b` into a panel whose rows are `pitch` apart.
    ///
    /// # Safety
    /// `b` covers those rows and columns, and `to` has room for the panel.
    pub unsafe fn panel<T>(
        &self,
        (to, pitch): (*mut T, usize),
        (b, rows, across): (*const T, &Offsets, isize),
        depth: Range<usize>,
        width: usize,
    ) {
        let (len, even) = (depth.len(), depth.len().next_multiple_of(2));
        let mut scratch = self.pairs.map(|_| Scratch::new(even * pitch * size_of::<T>()));
        let plain = scratch.as_mut().map_or(to, |scratch| scratch.start().cast());
        // SAFETY: the caller's contract, and the scratch has an even number of rows.
        unsafe {
            if pitch != width {
                // Stale lanes are never stored, but subnormals among them would be slow.
                plain.write_bytes(0, pitch * len);
            }
            for (at, offset, stride, height) in rows.lines(depth) {
                let (to, from) = (plain.add(at * pitch), b.offset(offset));
                self.copy((to, pitch), from, [stride, across], [height, width]);
            }
            let Some([pair_rows, _]) = self.pairs else { return };
            plain.add(len * pitch).write_bytes(0, (even - len) * pitch);
            for row in 0..even / 2 {
                let (to, low) = (to.add(row * pitch).cast(), plain.add(2 * row * pitch));
                pair_rows(&Pairs { to, low: low.cast(), high: low.add(pitch).cast(), len: pitch });
            }
        }
    }

    /// Copies the stretch `depth` of the rows `group` of `a` into rows that are `pitch` apart.
    ///
    /// # Safety
    /// `a` covers those elements, and `to` has room for the rows.
    pub unsafe fn rows<T>(
        &self,
        (to, pitch): (*mut T, usize),
        (a, rows, along): (*const T, &Offsets, &Offsets),
        group: Range<usize>,
        depth: Range<usize>,
    ) {
        let (count, len) = (group.len(), depth.len());
        let gather = |to: *mut T, pitch: usize| {
            for (row, row_offset, down, height) in rows.lines(group.clone()) {
                for (at, offset, stride, width) in along.lines(depth.clone()) {
                    // SAFETY: the caller's contract.
                    unsafe {
                        let (to, from) = (to.add(row * pitch + at), a.offset(row_offset + offset));
                        self.copy((to, pitch), from, [down, stride], [height, width]);
                    }
                }
            }
        };
        let Some([_, pair_neighbours]) = self.pairs else { return gather(to, pitch) };
        let is_direct = along.stride() == Some(1) && len.is_multiple_of(2);
        let bytes = 2 * count * pitch * size_of::<T>();
        let mut scratch = (!is_direct).then(|| Scratch::new(bytes));
        let plain = scratch.as_mut().map(|scratch| scratch.start().cast::<T>());
        plain.inspect(|&plain| gather(plain, 2 * pitch));
        for row in 0..count {
            // SAFETY: the caller's contract, and a row of the scratch has room for whole pairs.
            unsafe {
                let from = match plain.map(|plain| plain.add(2 * row * pitch)) {
                    Some(from) => {
                        from.add(len).write_bytes(0, len % 2);
                        from.cast_const()
                    }
                    None => a.offset(rows.at(group.start + row)).add(depth.start),
                };
                let (to, low) = (to.add(row * pitch).cast(), from.cast());
                pair_neighbours(&Pairs { to, low, high: low, len: len.div_ceil(2) });
            }
        }
    }

    /// Copies a rectangle into contiguous rows that are `pitch` apart.
    ///
    /// # Safety
    /// Each pointer covers its rectangle, and the two do not overlap.
    unsafe fn copy<T>(
        &self,
        (to, pitch): (*mut T, usize),
        from: *const T,
        from_strides: [isize; 2],
        [height, width]: [usize; 2],
    ) {
        let (to, from, to_strides) = (to.cast(), from.cast(), [pitch as isize, 1]);
        // SAFETY: the caller vouches for both rectangles.
        unsafe { (self.copy)(&CopyArgs { to, to_strides, from, from_strides, height, width }) }
    }
}
