//! Fetching the next tile while this one is computed.
//!
//! An interpreter touches memory in bursts: a step waits for its whole tile, and the steps after it
//! leave the memory idle. Asking for a few lines of the next tile before each step overlaps the
//! two.

use super::instruction::{Access, Instruction, Stage};
use super::tiling::{Tiling, is_run};

pub fn interleave(stages: &mut [Stage], tiling: &Tiling) {
    if !tiling.is_long() {
        return;
    }
    // Passes over a block of one tile all work on the same memory.
    let together = if tiling.reduced.len() == 1 { stages.len() } else { 1 };
    stages.chunks_mut(together).for_each(|passes| spread_out(passes, tiling));
}

fn spread_out(passes: &mut [Stage], tiling: &Tiling) {
    let computes =
        |step: &Instruction| matches!(step, Instruction::Call { .. } | Instruction::Fold { .. });
    let code = || passes.iter().flat_map(|pass| &pass.elements);
    let steps = code().filter(|step| computes(step)).count();
    // One step streams from end to end, which the hardware follows by itself.
    if steps < 2 {
        return;
    }
    let next_tile = |step: &Instruction| {
        let (Instruction::Load { from: access, .. } | Instruction::Store { to: access, .. }) =
            *step
        else {
            return None;
        };
        let distance = tiling.step(access.stream).filter(|&distance| distance != 0)?;
        let lines = (tiling.height * tiling.width * access.size).div_ceil(64);
        is_run(access.strides, [tiling.height, tiling.width]).then_some((
            access,
            distance * access.size as isize,
            lines,
        ))
    };
    // In reverse, so that the stream that is needed first is popped first.
    let mut wanted: Vec<(Access, isize, usize)> = code().filter_map(next_tile).collect();
    wanted.reverse();
    let share = wanted.iter().map(|&(.., lines)| lines).sum::<usize>().div_ceil(steps);

    for pass in passes {
        for step in std::mem::take(&mut pass.elements) {
            let mut left = if computes(&step) { share } else { 0 };
            while let Some((from, start, all)) = wanted.pop_if(|_| left > 0) {
                let lines = all.min(left);
                pass.elements.push(Instruction::Prefetch { from, start, lines });
                wanted.extend((lines < all).then_some((
                    from,
                    start + 64 * lines as isize,
                    all - lines,
                )));
                left -= lines;
            }
            pass.elements.push(step);
        }
    }
}
