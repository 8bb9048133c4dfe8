//! A stable sort of unsigned keys.
//!
//! Each key is packed above its position. No two such words are equal, so any sort is stable.

use std::slice::{from_raw_parts, from_raw_parts_mut};

use burnish_ir::{Arg, ArgSort, DType, KernelCall, Result, Task};

use crate::executable::{CpuKernel, Launch};
use crate::memory;
use crate::threads::{self, Shared};

struct SortPlan {
    rows: usize,
    len: usize,
    offsets: [isize; 2],
    wide_keys: bool,
}

impl CpuKernel for ArgSort {
    fn prepare(&self, _: &KernelCall, task: &Task) -> Box<dyn Launch> {
        let (keys, out) = (&task.inputs[0].operand, &task.outputs[0].operand);
        let len = *out.layout.shape.last().expect("there is an axis");
        let offsets = [keys.layout.offset, out.layout.offset];
        let wide_keys = keys.dtype == DType::U64;
        Box::new(SortPlan { rows: out.layout.numel() / len, len, offsets, wide_keys })
    }
}

impl SortPlan {
    /// Sorts words that `pack` makes of a key and a position, and writes what `unpack` finds there.
    ///
    /// # Safety
    /// That of [`Launch::run`], with keys of type `K`.
    unsafe fn sort<K: Copy, W: Copy + Ord>(
        &self,
        [keys, out]: [&Arg; 2],
        pack: impl Fn(K, usize) -> W + Sync,
        unpack: impl Fn(W) -> i64 + Sync,
    ) -> Result<()> {
        let SortPlan { rows, len, offsets, .. } = *self;
        let tasks = threads::task_count(rows, 8 * rows * len * (len.ilog2() as usize + 1));
        let scratch = memory::allocate(tasks * len * size_of::<W>())?;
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
                        from_raw_parts_mut(words.add(task * len), len),
                    )
                };
                for (position, (word, &key)) in words.iter_mut().zip(keys).enumerate() {
                    *word = pack(key, position);
                }
                words.sort_unstable();
                out.iter_mut().zip(words).for_each(|(out, word)| *out = unpack(*word));
            }
        });
        Ok(())
    }
}

impl Launch for SortPlan {
    unsafe fn run(&self, inputs: &[Arg], outputs: &[Arg]) -> Result<()> {
        let args = [&inputs[0], &outputs[0]];
        let wide = |key: u64, position: usize| u128::from(key) << 64 | position as u128;
        let low_half = |word: u128| word as i64;
        // SAFETY: the caller's contract, and the keys' type is the operand's.
        unsafe {
            if self.wide_keys {
                self.sort(args, wide, low_half)
            } else if self.len > u32::MAX as usize {
                self.sort(args, |key: u32, position| wide(key.into(), position), low_half)
            } else {
                let pack = |key: u32, position: usize| u64::from(key) << 32 | position as u64;
                self.sort(args, pack, |word| i64::from(word as u32))
            }
        }
    }
}
