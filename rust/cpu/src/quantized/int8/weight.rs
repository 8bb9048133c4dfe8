//! A weight of int8, and its panels: some of its rows, interleaved word by word.

use burnish_ir::Layout;

use super::tile::{Kernel, RUN, Rows};
use crate::memory::Scratch;
use crate::product::Offsets;

/// Where the elements of `(outputs, channels, window..)` lie.
pub struct Weight {
    pub start: isize,
    pub outputs: (usize, isize),
    channels: (usize, isize),
    taps: Offsets,
}

impl Weight {
    pub fn new(w: &Layout) -> Weight {
        let [outputs, channels] = [0, 1].map(|axis| (w.shape[axis], w.strides[axis]));
        Weight { start: w.offset, outputs, channels, taps: w.axes().skip(2).collect() }
    }

    /// The bytes of each output in a panel.
    pub fn depth(&self) -> usize {
        self.taps.len() * self.channels.0.next_multiple_of(RUN)
    }

    /// Numbers that tell its panels from any other packed form.
    pub fn key(&self, kernel: &Kernel) -> Vec<isize> {
        let axes = [self.outputs, self.channels].map(|(size, stride)| [size as isize, stride]);
        let form = [1, kernel.width as isize, kernel.zero as isize, self.start];
        form.into_iter().chain(axes.into_iter().flatten()).chain(self.taps.key()).collect()
    }

    /// Makes the panel whose first output is `first`.
    ///
    /// # Safety
    /// `w` covers the weight, and `to` has room for a panel.
    pub unsafe fn pack(&self, kernel: &Kernel, w: *const u8, first: usize, to: *mut u8) {
        let ((outputs, down), (channels, across)) = (self.outputs, self.channels);
        let (depth, lanes) = (self.depth(), kernel.lanes);
        let is_in_order = self.taps.len() == 1 || self.taps.stride() == Some(channels as isize);
        let is_direct = is_in_order && across == 1 && down > 0 && channels.is_multiple_of(RUN);
        for top in (first..first + kernel.width).step_by(lanes) {
            let (to, runs) = (to.wrapping_add(4 * (top - first)), depth / RUN);
            let from = w.wrapping_offset(self.start + top as isize * down);
            // SAFETY: the caller's contract. Rows that cannot be read as they lie are copied first.
            unsafe {
                if is_direct && top + lanes <= outputs {
                    (kernel.interleave)(&Rows { from, pitch: down as usize, runs, to });
                    continue;
                }
                let mut scratch = Scratch::new(lanes * depth);
                let rows = std::slice::from_raw_parts_mut(scratch.start(), lanes * depth);
                rows.fill(0);
                for (row, bytes) in
                    (0..).zip(rows.chunks_mut(depth).take(outputs.saturating_sub(top)))
                {
                    for (tap, bytes) in bytes.chunks_mut(depth / self.taps.len()).enumerate() {
                        let from = from.offset(row * down + self.taps.at(tap));
                        (0..)
                            .zip(&mut bytes[..channels])
                            .for_each(|(at, it)| *it = *from.offset(at * across));
                    }
                }
                (kernel.interleave)(&Rows { from: rows.as_ptr(), pitch: depth, runs, to });
            }
        }
    }
}
