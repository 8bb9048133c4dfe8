//! A product's tile on NVIDIA's tensor cores, with the next two slices always on their way.
//!
//! Slices are copied into shared memory without passing through registers, and lie there as they do
//! in their factor. Each warp takes 32 columns of the tile, and an equal share of its rows.

use burnish_ir::DType::{BF16, F16, F32, U32};

use super::factor::{Factor, Fetching};
use super::fragments::{RUN, SIDE, Tile};
use super::product::{Block, Depths, LEFT, Product, RIGHT, Tiling};
use super::{Array, LaunchPlan, sums};
use crate::code::ptx::{self, Staging, WARP};
use crate::code::{Local, Side, THREADS, Term, Var, barrier, repeat, select, when};

/// Of a slice.
pub const DEPTH: usize = 32;
const STAGES: usize = 3;
const WARP_COLUMNS: usize = 32;

/// For a product that is large enough for tensor cores.
pub fn suits(plan: &LaunchPlan, product: &Product, fetching: [Fetching; 2]) -> bool {
    plan.capabilities.is_ampere
        && plan.may_need_alignment()
        && matches!(product.inputs[LEFT].dtype, F16 | BF16)
        && fetching.iter().all(|it| it.run == RUN)
        && product.inputs.iter().all(Array::is_aligned)
}

pub fn multiply(tiling: &Tiling, factors: &[Factor; 2], depths: Depths, thread: Var) -> Block {
    let (half, widths) = (factors[LEFT].dtype(), tiling.block.map(|count| sums::SIDE * count));
    let along_depth = tiling.fetching.map(|it| it.along_depth);
    // A line and a depth, as the row and the column that they are in memory.
    fn oriented<T>(along_depth: bool, line: T, depth: T) -> [T; 2] {
        if along_depth { [line, depth] } else { [depth, line] }
    }
    let shapes = [LEFT, RIGHT].map(|side| oriented(along_depth[side], widths[side], DEPTH));
    let bytes = shapes.map(|[lines, width]| lines * Tile::stride(width));
    let (stage, lane) = (bytes[LEFT] + bytes[RIGHT], thread.to(U32));
    let staging = Staging::new(STAGES * stage);
    let tile = |side: usize, staging: Staging| {
        let [lines, width] = shapes[side];
        Tile { staging, start: side * bytes[LEFT], half, lines, width, thread: lane }
    };

    let across = widths[RIGHT] / WARP_COLUMNS;
    let spans = [widths[LEFT] / (THREADS / WARP / across), WARP_COLUMNS];
    let corner = [thread / WARP / across * spans[LEFT], thread / WARP % across * spans[RIGHT]];
    // The warp's squares of a factor at a depth.
    let squares = |side: usize, stage: Staging, depth: usize| -> Vec<[Var; 4]> {
        let (is_along, role) = (along_depth[side], [Side::Left, Side::Right][side]);
        let pace = if is_along { Tile::stride(DEPTH) } else { half.size() };
        let own = tile(side, stage.after(corner[side].to(U32) * pace));
        let square = |line: usize| own.square(oriented(is_along, line, depth), is_along, role);
        (0..spans[side]).step_by(SIDE).map(square).collect()
    };
    let zeros = |_| (0..WARP_COLUMNS / RUN).map(|_| [0.0.of(F32); 4].map(Local::new)).collect();
    let sums: sums::Grid<[Local; 4]> = (0..spans[LEFT] / SIDE).map(zeros).collect();

    let vacant = Local::new(0.of(U32));
    repeat(depths.slices + (STAGES - 1), |turn| {
        // After this, the oldest slice is whole, and no warp still reads the one before it.
        ptx::await_copies(true);
        barrier();
        let places = Factor::locate(factors, depths.start + turn * DEPTH, depths.end);
        for (side, factor) in factors.iter().enumerate() {
            let tile = tile(side, staging.after(vacant.get()));
            for (share, &(at, valid)) in factor.shares.iter().zip(&places[side]) {
                let [row, column] = oriented(along_depth[side], share.line, share.depth);
                let to = tile.address(row.to(U32), column.to(U32));
                tile.staging.copy(to, factor.runs(), at, valid);
            }
        }
        ptx::commit_copies();
        let next = vacant.get() + stage;
        let oldest = select(next.lt(STAGES * stage), next, 0);
        vacant.set(oldest);
        when(turn.ge(STAGES - 1), || {
            for depth in (0..DEPTH).step_by(SIDE) {
                let [left, right] =
                    [LEFT, RIGHT].map(|side| squares(side, staging.after(oldest), depth));
                for (sums, left) in sums.iter().zip(left) {
                    for (sums, &factor) in sums.iter().zip(right.as_flattened().as_chunks().0) {
                        ptx::accumulate(half, left, factor, sums);
                    }
                }
            }
        });
    });
    ptx::await_copies(false);
    in_runs(&sums, corner, thread)
}

/// A thread has two neighbouring columns of each block. It swaps with the next thread, so that one
/// has four of a block, and the other four of the next block.
fn in_runs(sums: &sums::Grid<[Local; 4]>, corner: [Var; 2], thread: Var) -> Block {
    let is_even = (thread % 2).eq(0);
    let run = |[first, second]: &[[Local; 4]; 2], line: usize| {
        let [[a, b], [c, d]] = [first, second].map(|it| [0, 1].map(|at| it[2 * line + at].get()));
        let [e, f] =
            [(c, a), (d, b)].map(|(x, y)| select(is_even, x, y).bits().exchange(1).bitcast(F32));
        [(a, e), (b, f), (e, c), (f, d)].map(|(even, odd)| select(is_even, even, odd))
    };
    let rows = sums.iter().flat_map(|blocks| {
        [0, 1].map(|line| blocks.as_chunks().0.iter().flat_map(|two| run(two, line)).collect())
    });
    let (row, column) = (thread % WARP / 4, thread % 2 * RUN + thread % 4 / 2 * sums::RUN);
    let places = [
        (0..2 * sums.len()).map(|at| corner[LEFT] + row + at * RUN).collect(),
        (0..WARP_COLUMNS / 4).map(|at| corner[RIGHT] + column + (at / 4 * SIDE + at % 4)).collect(),
    ];
    (places, rows.collect())
}
