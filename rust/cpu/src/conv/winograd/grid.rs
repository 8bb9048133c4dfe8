//! Where the tiles of a correlation lie.

use std::ops::Range;

use burnish_ir::{Layout, Window};

use super::transform::{Cells, POINTS};

/// A tile's extent along one axis. The pairs are for the input and for the output.
#[derive(Clone, Copy)]
struct Span {
    offsets: [isize; 2],
    present: [u8; 2],
}

struct Axis {
    spans: Vec<Span>,
    /// From one cell to the next, in the input and in the output.
    steps: [isize; 2],
}

/// The tiles, in the order of the output's positions.
///
/// The last two axes are transformed, or the last alone if the window has one row. The taps along a
/// third axis count as further channels.
pub struct Grid {
    /// The planes, the rows and the columns.
    axes: [Axis; 3],
    batch: usize,
    batch_strides: [isize; 2],
    /// The window's size on those axes.
    pub taps: [usize; 3],
    /// Whether a row of tiles covers whole, consecutive rows of the output.
    pub is_dense: bool,
}

/// One tile.
pub struct Place<'a> {
    grid: &'a Grid,
    spans: [Span; 3],
    example: isize,
}

/// `list`, with `unit` for the leading axes that it lacks.
pub fn three<T: Copy>(list: &[T], unit: T) -> [T; 3] {
    std::array::from_fn(|axis| (axis + list.len()).checked_sub(3).map_or(unit, |at| list[at]))
}

impl Grid {
    /// Output `o` reads the inputs `o + tap * dilation - paddings[axis]`.
    pub fn new(window: &Window, paddings: &[isize], layouts: [&Layout; 2]) -> Grid {
        let (taps, dilations) = (three(&window.size, 1), three(&window.dilation, 1));
        let axis = |d: usize| {
            let sizes = layouts.map(|it| three(&it.shape[2..], 1)[d] as isize);
            let strides = layouts.map(|it| three(&it.strides[2..], 0)[d]);
            let (step, padding) = (dilations[d] as isize, three(paddings, 0)[d]);
            let outputs = if d == 0 || taps[d] == 1 { 1 } else { POINTS + 1 - taps[d] };
            let cells = [outputs + taps[d] - 1, outputs];
            let span = |first: isize| {
                let firsts = [first - padding, first];
                let present = |side: usize| {
                    let has = |cell: &usize| {
                        (0..sizes[side]).contains(&(firsts[side] + *cell as isize * step))
                    };
                    (0..cells[side]).filter(has).fold(0, |bits, cell| bits | 1 << cell)
                };
                Span {
                    offsets: [0, 1].map(|s| firsts[s] * strides[s]),
                    present: [0, 1].map(present),
                }
            };
            // With dilation, the outputs of a tile are as far apart as the taps.
            let firsts = (0..sizes[1]).filter(|at| at / step % outputs as isize == 0);
            Axis { spans: firsts.map(span).collect(), steps: strides.map(|stride| stride * step) }
        };
        Grid {
            axes: [0, 1, 2].map(axis),
            batch: layouts[0].shape[0],
            batch_strides: layouts.map(|it| it.strides[0]),
            taps,
            is_dense: dilations[1..] == [1, 1],
        }
    }

    pub fn len(&self) -> usize {
        self.batch * self.axes.iter().map(|axis| axis.spans.len()).product::<usize>()
    }

    pub fn is_planar(&self) -> bool {
        self.taps[1] > 1
    }

    pub fn points(&self) -> usize {
        if self.is_planar() { POINTS * POINTS } else { POINTS }
    }

    pub fn place(&self, mut index: usize) -> Place<'_> {
        let mut spans = [self.axes[0].spans[0]; 3];
        for (span, axis) in spans.iter_mut().zip(&self.axes).rev() {
            *span = axis.spans[index % axis.spans.len()];
            index /= axis.spans.len();
        }
        Place { grid: self, spans, example: index as isize }
    }

    /// Calls `f` with the offset and the length of each run of positions in the outputs of `tiles`.
    /// The grid is dense.
    pub fn runs(&self, tiles: Range<usize>, mut f: impl FnMut(isize, usize)) {
        let (across, mut first) = (self.axes[2].spans.len(), tiles.start);
        while first < tiles.end {
            let (start, count) = (first % across, (across - first % across).min(tiles.end - first));
            let cells = |span: &Span| span.present[1].count_ones() as usize;
            let width: usize = self.axes[2].spans[start..][..count].iter().map(cells).sum();
            let place = self.place(first);
            let (offset, height) = (place.offset(1), cells(&place.spans[1]));
            match count == across {
                true => f(offset, height * width),
                false => (0..height as isize)
                    .for_each(|row| f(offset + row * self.axes[1].steps[1], width)),
            }
            first += count;
        }
    }
}

impl Place<'_> {
    fn offset(&self, side: usize) -> isize {
        let spans = self.spans.iter().map(|span| span.offsets[side]);
        self.example * self.grid.batch_strides[side] + spans.sum::<isize>()
    }

    fn cells(&self, side: usize, start: *const f32, plane: usize) -> Cells {
        let ([planes, rows, columns], spans) = (&self.grid.axes, &self.spans);
        let has_plane = spans[0].present[side] >> plane & 1 == 1;
        let offset = self.offset(side) + plane as isize * planes.steps[side];
        Cells {
            start: start.wrapping_offset(offset).cast_mut(),
            strides: [rows.steps[side], columns.steps[side]],
            present: [if has_plane { spans[1].present[side] } else { 0 }, spans[2].present[side]],
        }
    }

    /// What the tile reads of one `plane` of its window, in an input that starts at `start`.
    pub fn input(&self, start: *const f32, plane: usize) -> Cells {
        self.cells(0, start, plane)
    }

    pub fn output(&self, start: *const f32) -> Cells {
        self.cells(1, start, 0)
    }
}
