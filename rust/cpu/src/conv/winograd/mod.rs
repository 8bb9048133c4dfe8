//! Winograd's convolution, for square windows of 3 to 5 taps with a stride of 1.
//!
//! A tile of 6 x 6 inputs and the window are taken to 36 points, at each of which the sum over the
//! channels is a matmul. For a window of 3 x 3, that gives 16 outputs with a quarter of the
//! multiplications. The error is about 1e-6 of the tile's largest terms.

mod correlation;
mod grid;
mod transform;
mod weight_grad;

use std::sync::OnceLock;

use burnish_ir::{Arg, Conv, ConvKind, Layout, Operand, Precision, Result};

use self::correlation::Correlation;
use self::grid::{Grid, three};
use self::transform::{Cells, POINTS};
use self::weight_grad::WeightGrad;
use super::direct::Direct;
use super::padding::Padding;
use crate::finish::Finish;
use crate::product::{OnBlock, Pointers, Producer};
use crate::simd;

/// Transforming the weight takes about as long as the products of this many tiles.
const WEIGHT_COST: usize = 6;
/// Transforming a vector of a tile takes about as long as this many multiply-adds for each point.
const TILE_COST: usize = 8;

enum Direction {
    Correlation(Correlation),
    WeightGrad(WeightGrad),
}

pub struct Winograd {
    direction: Direction,
    /// For each factor that has positions, and whose channels are not innermost.
    copies: [Option<Padding>; 2],
    /// What the direct sum is made from, when it is first needed.
    given: (Conv, Vec<Operand>, Layout),
    direct: OnceLock<Direct<f32>>,
}

impl Winograd {
    /// `None` unless it is allowed, and faster than the direct sum.
    pub fn new(conv: &Conv, inputs: &[Operand], out: &Layout) -> Option<Winograd> {
        let (window, layouts) = (&*conv.window, [&inputs[0].layout, &inputs[1].layout, out]);
        let [planes, rows, columns] = three(&window.size, 1);
        let suits = conv.precision != Precision::Highest
            && conv.groups(layouts) == 1
            && window.stride.iter().all(|&stride| stride == 1)
            && (3..=5).contains(&columns)
            && (rows == columns || rows == 1)
            && planes <= u8::BITS as usize;
        suits.then_some(())?;

        let margins = vec![(0, 0); window.size.len()];
        let (first_copy, first) = Padding::new(&inputs[0], &margins);
        let (second_copy, second) = match conv.kind {
            ConvKind::WeightGrad => Padding::new(&inputs[1], &margins),
            _ => (None, inputs[1].layout.clone()),
        };
        // The gradient by the input slides the mirrored window over the cotangent.
        let padding = |d: usize| match conv.kind {
            ConvKind::InputGrad => {
                ((window.size[d] - 1) * window.dilation[d]) as isize - window.padding[d] as isize
            }
            _ => window.padding[d] as isize,
        };
        let paddings: Vec<isize> = (0..window.size.len()).map(padding).collect();
        let positions = if conv.kind == ConvKind::WeightGrad { &second } else { out };
        let grid = Grid::new(window, &paddings, [&first, positions]);

        let lanes = simd::lanes_in_use::<f32>();
        let [read, made] = [first.shape[1], positions.shape[1]];
        let [products, tiles] =
            [planes * read * made.div_ceil(lanes), grid.len()].map(|n| n as f64);
        let vectors = (planes * read.div_ceil(lanes) + made.div_ceil(lanes)) as f64;
        let own = products * (tiles + WEIGHT_COST as f64) + vectors * tiles * TILE_COST as f64;
        let direct = products * (positions.numel() / made * rows * columns) as f64;
        (1.25 * own * grid.points() as f64 <= direct).then_some(())?;

        let direction = match conv.kind {
            ConvKind::WeightGrad => {
                Direction::WeightGrad(WeightGrad::new(grid, [&first, &second, out]))
            }
            kind => {
                let is_mirrored = kind == ConvKind::InputGrad;
                let layouts = [&first, &second, out];
                Direction::Correlation(Correlation::new(grid, layouts, is_mirrored))
            }
        };
        Some(Winograd {
            direction,
            copies: [first_copy, second_copy],
            given: (conv.clone(), inputs.to_vec(), out.clone()),
            direct: OnceLock::new(),
        })
    }

    /// Tells whether all the results are finite.
    ///
    /// # Safety
    /// That of [`Producer::produce`].
    unsafe fn attempt(
        &self,
        inputs: &[Arg],
        output: &Arg,
        finish: &Finish<u8>,
        on_block: Option<OnBlock>,
    ) -> Result<bool> {
        let mut pointers = Pointers::new(inputs, output, finish);
        // SAFETY: the caller's contract, and each direction was made for the layouts of the copies.
        unsafe {
            let _copies = Padding::copy_factors(&self.copies, inputs, &mut pointers)?;
            match &self.direction {
                Direction::Correlation(it) => it.run(pointers, &inputs[1], on_block),
                Direction::WeightGrad(it) => it.run(pointers),
            }
        }
    }
}

impl Producer for Winograd {
    fn has_blocks(&self, pitch: usize) -> bool {
        matches!(&self.direction, Direction::Correlation(it) if it.has_blocks(pitch))
    }

    /// An infinity or a NaN spreads over its whole tile, so the direct sum then starts again.
    unsafe fn produce(
        &self,
        inputs: &[Arg],
        output: &Arg,
        finish: &Finish<u8>,
        on_block: Option<OnBlock>,
    ) -> Result<()> {
        // SAFETY: the caller's contract.
        unsafe {
            if self.attempt(inputs, output, finish, on_block)? {
                return Ok(());
            }
            let (conv, operands, out) = &self.given;
            let direct = self.direct.get_or_init(|| Direct::new(conv, operands, out));
            direct.produce(inputs, output, finish, None)?;
        }
        let columns = self.given.2.shape[1];
        on_block.inspect(|on_block| on_block(0, [self.given.2.numel() / columns, columns]));
        Ok(())
    }
}

/// A matrix for each point, in working memory.
#[derive(Clone, Copy)]
struct Matrices {
    start: *mut f32,
    /// From one to the next. An odd number of cache lines spreads them over the cache's sets.
    pitch: usize,
}

impl Matrices {
    fn pitch(elements: usize) -> usize {
        (elements.div_ceil(16) | 1) * 16
    }

    fn at(self, point: usize) -> *mut f32 {
        self.start.wrapping_add(point * self.pitch)
    }

    /// The run at `offset` in each.
    fn cells(self, offset: usize) -> Cells {
        let pitch = self.pitch as isize;
        Cells::all(self.start.wrapping_add(offset), [POINTS as isize * pitch, pitch])
    }
}
