//! Gathering one tile.

use burnish_ir::{IndexRule, Result};

use crate::{copy, simd};

/// How many rows ahead to ask for one, since the hardware cannot guess it.
const ROWS_AHEAD: usize = 4;

/// The operand of a gather, at one tile.
#[derive(Clone, Copy)]
pub struct Source {
    pub start: *const u8,
    pub strides: [isize; 2],
    /// The size and stride of the indexed axis.
    pub axis: (usize, isize),
    pub rule: IndexRule,
}

impl Source {
    /// `indices` has one for each element or, if it comes with a stride, one for each row.
    ///
    /// # Safety
    /// `out` has room for the tile, and the indices and the source cover it.
    pub unsafe fn gather<T: Copy>(
        &self,
        out: *mut T,
        (indices, by_row): (*const i64, Option<isize>),
        [height, width]: [usize; 2],
    ) -> Result<()> {
        let (Source { strides: [down, across], rule, .. }, (size, stride)) = (*self, self.axis);
        let locate = |index: i64| match rule.locate(index, size) {
            Some(position) => Ok(position as isize * stride),
            None => Err(rule.out_of_range(index, size)),
        };
        for row in 0..height {
            // SAFETY: each position is checked, and the caller vouches for the tiles.
            unsafe {
                let start = self.start.cast::<T>().wrapping_offset(row as isize * down);
                let out = std::slice::from_raw_parts_mut(out.add(row * width), width);
                let Some(step) = by_row else {
                    let indices = std::slice::from_raw_parts(indices.add(row * width), width);
                    for (column, (y, &index)) in (0..).zip(out.iter_mut().zip(indices)) {
                        *y = *start.offset(column * across + locate(index)?);
                    }
                    continue;
                };
                let later = *indices.offset((row + ROWS_AHEAD).min(height - 1) as isize * step);
                let later = (later as isize).wrapping_mul(stride);
                simd::prefetch(start.wrapping_offset(later).cast());
                let own = locate(*indices.offset(row as isize * step))?;
                let line = start.offset(own);
                if across == 1 {
                    copy::copy_run(out.as_mut_ptr(), line, width, later.wrapping_sub(own));
                } else {
                    (0..).zip(out).for_each(|(column, y)| *y = *line.offset(column * across));
                }
            }
        }
        Ok(())
    }
}
