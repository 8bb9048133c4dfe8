//! Register allocation.

use burnish_ir::Level;

use super::instruction::{Register, Stage};
use super::tiling::Tiling;

/// Gives each register its place in scratch memory, and returns how much that takes. A tile's
/// place is reused after its last read, which keeps the working set in the L1 cache.
pub fn assign(stages: &[Stage], registers: &mut [Register], tiling: &Tiling) -> usize {
    let mut end = 0;
    let mut claim = |bytes: usize| {
        // The extra line keeps registers of power-of-two sizes out of each other's cache sets.
        let home = end;
        end += bytes.next_multiple_of(64) + 64;
        home
    };
    let rows = tiling.rows([tiling.height, tiling.width]);
    for register in registers.iter_mut().filter(|register| register.level == Level::Row) {
        register.home = claim(rows * register.size);
    }

    let code: Vec<_> =
        stages.iter().flat_map(|stage| stage.invariants.iter().chain(&stage.elements)).collect();
    let mut last_read = vec![usize::MAX; registers.len()];
    for (at, instruction) in code.iter().enumerate() {
        instruction.registers().1.iter().for_each(|&read| last_read[read] = at);
    }
    let mut free: Vec<Register> = Vec::new();
    for (at, instruction) in code.iter().enumerate() {
        let (written, read) = instruction.registers();
        for &written in written {
            let register = &mut registers[written];
            let spare =
                free.iter().rposition(|spare| spare.size == register.size && !register.pinned);
            register.home = match spare {
                Some(spare) => free.remove(spare).home,
                None => claim(tiling.height * tiling.width * register.size),
            };
        }
        for &read in read {
            let register = registers[read];
            if last_read[read] == at && register.level == Level::Element && !register.pinned {
                last_read[read] = usize::MAX;
                free.push(register);
            }
        }
    }
    end
}
