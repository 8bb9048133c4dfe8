//! Convolution between a few channels, such as a blur or a stencil, with the lanes along its lines.

use burnish_ir::{Conv, ConvKind};

use crate::product::{FEW_CHANNELS, Geometry};

/// A shorter line leaves as many lanes empty as the channels would.
const MIN_LINE: usize = 16;

/// For the shapes of the operand that the window slides over, and of the other that has positions.
pub fn suits(conv: &Conv, read: &[usize], made: &[usize]) -> bool {
    let stride = &conv.window.stride;
    let slides = match conv.kind {
        ConvKind::InputGrad => &stride[..],
        ConvKind::Forward | ConvKind::WeightGrad => &stride[stride.len() - 1..],
    };
    slides.iter().all(|&stride| stride == 1)
        && read[1] <= 2 * FEW_CHANNELS
        && made[1] <= FEW_CHANNELS
        && made[made.len() - 1].min(read[read.len() - 1]) >= MIN_LINE
}

/// The transposed product for each line of `len` positions. `a` and `c` are contiguous along those,
/// and the channels of `c` are `channel_step` apart.
pub fn turned(g: Geometry, len: usize, channel_step: isize) -> Geometry {
    let [a_lines, c_lines] = [&g.a_rows, &g.c_rows].map(|rows| rows.every(len));
    let [a, b, c] = &g.batches;
    let still = [(c_lines.len(), 0)].into_iter().collect();
    Geometry {
        starts: [g.starts[1], g.starts[0], g.starts[2]],
        batches: [b.around(&still), a.around(&a_lines), c.around(&c_lines)],
        a_rows: [(g.columns, g.b_column)].into_iter().collect(),
        a_depth: g.b_depth,
        b_depth: g.a_depth,
        b_column: 1,
        c_rows: [(g.columns, channel_step)].into_iter().collect(),
        columns: len,
        finish_batch: 0,
    }
}
