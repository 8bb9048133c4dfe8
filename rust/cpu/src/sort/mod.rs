//! A stable sort of unsigned keys, or of the least of them.
//!
//! Each key is packed above its position. No two such words are equal, so any sort is stable.

mod radix;

use std::slice::{from_raw_parts, from_raw_parts_mut};

use burnish_ir::{Arg, ArgSort, DType, KernelCall, Result, Task};

use crate::executable::{CpuKernel, Launch};
use crate::memory;
use crate::threads::{self, Shared};

/// Up to this many of the least keys are kept in order as a row goes by.
const FEW: usize = 4;
/// How many keys are compared with a bound at once.
const RUN: usize = 16;

struct SortPlan {
    rows: usize,
    len: usize,
    /// How many of each row's positions are wanted.
    first: usize,
    offsets: [isize; 2],
    wide_keys: bool,
}

impl CpuKernel for ArgSort {
    fn prepare(&self, _: &KernelCall, task: &Task) -> Box<dyn Launch> {
        let (keys, out) = (&task.inputs[0].operand, &task.outputs[0].operand);
        let len = *out.layout.shape.last().expect("there is an axis");
        let offsets = [keys.layout.offset, out.layout.offset];
        let wide_keys = keys.dtype == DType::U64;
        Box::new(SortPlan {
            rows: out.layout.numel() / len,
            len,
            first: self.first.unwrap_or(len),
            offsets,
            wide_keys,
        })
    }
}

impl SortPlan {
    /// Sorts words that `pack` makes of a key and a position, and writes what `unpack` finds there.
    ///
    /// # Safety
    /// That of [`Launch::run`], with keys of type `K`.
    unsafe fn sort<K: Copy + Ord, W: Copy + Ord>(
        &self,
        [keys, out]: [&Arg; 2],
        pack: impl Fn(K, usize) -> W + Sync,
        unpack: impl Fn(W) -> i64 + Sync,
        key: impl Fn(W) -> u64 + Sync,
    ) -> Result<()> {
        let SortPlan { rows, len, first, offsets, .. } = *self;
        let tasks = threads::task_count(rows, 8 * rows * len * (first.ilog2() as usize + 1));
        let scratch = memory::allocate(2 * tasks * len * size_of::<W>())?;
        let pointers = Shared::new((
            memory::address::<K>(keys, offsets[0]),
            memory::address::<i64>(out, offsets[1]),
            memory::address::<W>(&Arg { buffer: &scratch, offset: 0 }, 0),
        ));
        threads::for_each(tasks, &|task| {
            let (keys, out, words) = *pointers.get();
            for row in threads::share(rows, tasks, task) {
                // SAFETY: the caller's contract. Each task has its own rows and its own words.
                let (keys, out, words) = unsafe {
                    (
                        from_raw_parts(keys.add(row * len), len),
                        from_raw_parts_mut(out.add(row * len), len),
                        from_raw_parts_mut(words.add(2 * task * len), 2 * len),
                    )
                };
                let (words, spare) = words.split_at_mut(len);
                let words = select(keys, first, words, &pack, &unpack);
                match first == len && len > FEW {
                    true => radix::sort(words, spare, &key),
                    false => words.sort_unstable(),
                }
                out.iter_mut().zip(words).for_each(|(out, word)| *out = unpack(*word));
            }
        });
        Ok(())
    }
}

/// The words of the `count` least keys, in any order. `words` has room for all.
fn select<'a, K: Copy + Ord, W: Copy + Ord>(
    keys: &[K],
    count: usize,
    words: &'a mut [W],
    pack: impl Fn(K, usize) -> W,
    unpack: impl Fn(W) -> i64,
) -> &'a mut [W] {
    let seen = if count <= FEW { count } else { keys.len().min(4 * count) };
    for (position, (word, &key)) in words.iter_mut().zip(&keys[..seen]).enumerate() {
        *word = pack(key, position);
    }
    if count <= FEW {
        // Each word sinks to its place with no branch, since those would be mispredicted.
        let least = &mut words[..count];
        least.sort_unstable();
        for (start, run) in (count..).step_by(RUN).zip(keys[count..].chunks(RUN)) {
            if has_less(run, keys[unpack(least[count - 1]) as usize]) {
                for (position, &key) in (start..).zip(run) {
                    let mut word = pack(key, position);
                    least
                        .iter_mut()
                        .for_each(|it| (*it, word) = ((*it).min(word), (*it).max(word)));
                }
            }
        }
        return least;
    }
    // Later keys matter only if they are below the greatest of the best so far, which few are.
    let (mut kept, mut position) = (seen, seen);
    while kept > count {
        let bound = keys[unpack(*words[..kept].select_nth_unstable(count - 1).1) as usize];
        kept = count;
        while kept < 4 * count && position < keys.len() {
            let run = &keys[position..keys.len().min(position + RUN)];
            if has_less(run, bound) {
                for (position, &key) in (position..).zip(run) {
                    words[kept] = pack(key, position);
                    kept += usize::from(key < bound);
                }
            }
            position += run.len();
        }
    }
    &mut words[..count]
}

#[inline]
fn has_less<K: Copy + Ord>(keys: &[K], bound: K) -> bool {
    keys.iter().fold(false, |found, &key| found | (key < bound))
}

impl Launch for SortPlan {
    unsafe fn run(&self, inputs: &[Arg], outputs: &[Arg]) -> Result<()> {
        let args = [&inputs[0], &outputs[0]];
        let wide = |key: u64, position: usize| u128::from(key) << 64 | position as u128;
        let (low_half, high_half) = (|word: u128| word as i64, |word: u128| (word >> 64) as u64);
        // SAFETY: the caller's contract, and the keys' type is the operand's.
        unsafe {
            if self.wide_keys {
                self.sort(args, wide, low_half, high_half)
            } else if self.len > u32::MAX as usize {
                self.sort(
                    args,
                    |key: u32, position| wide(key.into(), position),
                    low_half,
                    high_half,
                )
            } else {
                let pack = |key: u32, position: usize| u64::from(key) << 32 | position as u64;
                self.sort(args, pack, |word| i64::from(word as u32), |word| word >> 32)
            }
        }
    }
}
