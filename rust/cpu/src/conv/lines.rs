//! A convolution's result, a line along its last axis at a time.

use burnish_ir::{Layout, Window};

/// A line that the window reaches: its offset, and which of the window's lines lies on it.
pub type Row = (isize, usize);

/// The lines of the operand that the window slides over, and those that are made of them.
pub struct Lines {
    pub window: Window,
    /// Whether the window's positions are those that are read, as in the gradient by the input.
    pub is_transposed: bool,
    pub read: Layout,
    pub made: Layout,
}

impl Lines {
    /// How many are made.
    pub fn len(&self) -> usize {
        self.made.shape[0] * self.made.shape[2..self.made.shape.len() - 1].iter().product::<usize>()
    }

    /// The position on spatial axis `d` that `tap` reads for `position`, unless that is padding.
    fn source(&self, d: usize, position: usize, tap: usize) -> Option<usize> {
        let Window { stride, dilation, padding, .. } = &self.window;
        let source = match self.is_transposed {
            false => (position * stride[d] + tap * dilation[d]).checked_sub(padding[d])?,
            true => {
                let scaled = (position + padding[d]).checked_sub(tap * dilation[d])?;
                scaled.is_multiple_of(stride[d]).then(|| scaled / stride[d])?
            }
        };
        (source < self.read.shape[2 + d]).then_some(source)
    }

    /// Sets `rows` to those that `line` is made of, and gives its own offset.
    pub fn locate(&self, mut line: usize, rows: &mut Vec<Row>) -> isize {
        let (Lines { read, made, window, .. }, mut taps) = (self, 1);
        let mut offset = made.offset;
        rows.clear();
        rows.push((read.offset, 0));
        for d in (0..window.size.len() - 1).rev() {
            let (position, inner) = (line % made.shape[2 + d], rows.len());
            for tap in 0..window.size[d] {
                let Some(source) = self.source(d, position, tap) else { continue };
                let step = source as isize * read.strides[2 + d];
                (0..inner).for_each(|at| rows.push((rows[at].0 + step, rows[at].1 + tap * taps)));
            }
            rows.drain(..inner);
            offset += position as isize * made.strides[2 + d];
            (line, taps) = (line / made.shape[2 + d], taps * window.size[d]);
        }
        rows.iter_mut().for_each(|row| row.0 += line as isize * read.strides[0]);
        offset + line as isize * made.strides[0]
    }
}
