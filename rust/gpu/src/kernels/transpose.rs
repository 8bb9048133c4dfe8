//! Fused kernels with no reduction, some of whose inputs lie across the outputs.
//!
//! A group takes a square tile. Its threads read those inputs along their own nearest axis, and
//! turn them in shared memory, so that neighbours read neighbours and write neighbours.

use burnish_ir::Level;

use super::LaunchPlan;
use super::elementwise::held;
use super::steps::{Steps, clamp};
use super::walk::{Divisor, Walk, add_offsets};
use crate::code::{Shared, THREADS, Var, barrier, when};

const SIDE: usize = 32;
/// One more word in each row puts a column's words in different banks.
const STRIDE: usize = SIDE + 1;
/// Tiles of 64-bit words for this many inputs fit in any device's shared memory.
const MAX_TURNED: usize = 3;

/// Does nothing unless some input is worth turning.
pub fn plan(plan: &mut LaunchPlan, steps: Steps, walk: &Walk) -> Option<()> {
    let mut rest = walk.clone();
    let across = rest.take_nearest(steps.leader());
    let is_far =
        |&(_, input): &(usize, usize)| across.innermost(input).1.unsigned_abs() >= SIDE / 4;
    let down = rest.take_nearest(steps.loads().find(is_far)?.1);
    let turned = steps.loads().filter(is_far).filter(|&(_, input)| down.pace(input) == 1);
    let turned: Vec<(usize, usize)> = turned.take(MAX_TURNED).collect();
    if turned.is_empty() || across.len().min(down.len()) < SIDE / 2 {
        return None;
    }
    let tiles = [&down, &across].map(|walk| walk.len().div_ceil(SIDE));
    plan.kernel("transpose", rest.len() * tiles[0] * tiles[1], steps.reach(), |group, thread| {
        let (group, column_tile) = Divisor::new(tiles[1]).divide(group);
        let (batch, row_tile) = Divisor::new(tiles[0]).divide(group);
        let (bound, batch) = (steps.bind(), rest.offsets(batch));
        let point = |row: Var, column: Var| {
            let (row, has_row) = clamp(row_tile * SIDE + row, down.len());
            let (column, has_column) = clamp(column_tile * SIDE + column, across.len());
            let within = add_offsets(&down.offsets(row), &across.offsets(column));
            bound.point(add_offsets(&batch, &within), has_row & has_column)
        };
        let (near, first) = (thread % SIDE, thread / SIDE);
        let lines: Vec<Var> = (0..SIDE).step_by(THREADS / SIDE).map(|at| first + at).collect();
        let bits = |step: usize| steps.fused.steps[step].dtype.bits();
        let tile = |&(step, _): &(usize, usize)| {
            (step, Shared::new(held(bits(step)), SIDE * STRIDE, None))
        };
        let shared: Vec<(usize, Shared)> = turned.iter().map(tile).collect();
        for &line in &lines {
            let mut at = point(near, line);
            for &(step, tile) in &shared {
                bound.value(step, &mut at, &[]);
                tile.store(near * STRIDE + line, bound.bits(step, &at).to(held(bits(step))));
            }
        }
        barrier();
        let evaluate = |&line: &Var| {
            let mut at = point(line, near);
            for &(step, tile) in &shared {
                at.bits[step] = Some(tile.load(line * STRIDE + near).to(bits(step)));
            }
            bound.outputs(Level::Element).for_each(|(_, step)| _ = bound.value(step, &mut at, &[]));
            at
        };
        for at in lines.iter().map(evaluate).collect::<Vec<_>>() {
            when(at.valid, || (0..steps.outputs.len()).for_each(|output| bound.store(output, &at)));
        }
    });
    Some(())
}
