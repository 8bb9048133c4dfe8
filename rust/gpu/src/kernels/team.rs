//! Combining a value over some of a group's threads, the *lanes* of a team.
//!
//! Lanes in one subgroup exchange their values directly, and the rest meet in shared memory.

use burnish_ir::{DType, ReduceOp};

use super::elementwise::{combine, held};
use super::math::{choose, settle};
use crate::code::{Shared, THREADS, Var, barrier, when};

/// Each round through shared memory divides the lanes by this.
const RADIX: usize = 8;

/// Which threads are a team. Both numbers are powers of two.
#[derive(Clone, Copy)]
pub struct Team {
    pub lanes: usize,
    /// From the number of one lane's thread to that of the next.
    pub pace: usize,
}

impl Team {
    pub fn lane(self, thread: Var) -> Var {
        thread / self.pace % self.lanes
    }
}

/// What a thread combines with.
pub struct Combiner {
    thread: Var,
    subgroup: usize,
    /// A word for each thread, of 32 and of 64 bits.
    shared: [Option<Shared>; 2],
}

impl Combiner {
    pub fn new(thread: Var, subgroup: usize) -> Combiner {
        Combiner { thread, subgroup, shared: [None; 2] }
    }

    /// Gives every lane the same result. All of the group's threads have to come here.
    pub fn combine(&mut self, mut team: Team, op: ReduceOp, mut value: Var, dtype: DType) -> Var {
        let (thread, has_others) = (self.thread, team.lanes > 1);
        let settled = |value: Var| if dtype.is_float() { settle(value) } else { value };
        while team.lanes > 1 && team.pace < self.subgroup {
            let own = settled(value);
            let other = unpack(exchange(pack(own), team.pace), dtype);
            // Of two equal extremes, such as zeros of both signs, both lanes have to take the same.
            let [a, b] = match op {
                ReduceOp::Max | ReduceOp::Min if dtype.is_float() => {
                    let is_first = (thread & team.pace).eq(0);
                    [choose(is_first, own, other), choose(is_first, other, own)]
                }
                _ => [own, other],
            };
            value = combine(op, a, b, dtype);
            team = Team { lanes: team.lanes / 2, pace: team.pace * 2 };
        }
        if team.lanes > 1 {
            value = self.meet(team, op, value, dtype);
        }
        if has_others { settled(value) } else { value }
    }

    fn meet(&mut self, team: Team, op: ReduceOp, value: Var, dtype: DType) -> Var {
        let (Team { mut lanes, pace }, thread, word) = (team, self.thread, pack(value).dtype);
        let shared = *self.shared[usize::from(word == DType::U64)]
            .get_or_insert_with(|| Shared::new(word, THREADS, None));
        let gather = |first: Var, count: usize, pace: usize| {
            let values = (0..count).map(|at| unpack(shared.load(first + at * pace), dtype));
            values.reduce(|a, b| combine(op, a, b, dtype)).expect("some lanes")
        };
        let lane = team.lane(thread);
        shared.store(thread, pack(value));
        barrier();
        while lanes > RADIX {
            lanes /= RADIX;
            when(lane.lt(lanes), || {
                shared.store(thread, pack(gather(thread, RADIX, lanes * pace)))
            });
            barrier();
        }
        let value = gather(thread - lane * pace, lanes, pace);
        barrier();
        value
    }
}

fn exchange(word: Var, mask: usize) -> Var {
    let half = |half: Var| half.to(DType::U32).exchange(mask).to(word.dtype);
    if word.dtype == DType::U64 { half(word) | half(word >> 32) << 32 } else { half(word) }
}

/// A value as an unsigned word.
pub fn pack(value: Var) -> Var {
    if value.dtype == DType::Bool { value.to(DType::U32) } else { value.bits() }
}

/// The value of `dtype` that was packed into `word`, which may have been widened since.
pub fn unpack(word: Var, dtype: DType) -> Var {
    match held(dtype) {
        DType::Bool => word.ne(0),
        dtype if dtype.size() == 8 => word.bitcast(dtype),
        dtype => word.to(DType::U32).bitcast(dtype),
    }
}
