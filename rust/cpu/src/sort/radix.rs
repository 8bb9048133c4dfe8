//! Sorting a long row by the leading bits of its keys.

use std::slice::from_raw_parts_mut;

use crate::threads::{self, Shared};

/// Comparisons sort a row of up to this length faster.
const SHORT: usize = 256;
/// The counts of this many bits' buckets, and a line of each, stay in the caches.
const MAX_BITS: u32 = 11;

/// Sorts words that are in order wherever their keys are equal. `spare` is as long.
pub fn sort<W: Copy + Ord>(words: &mut [W], spare: &mut [W], key: &(impl Fn(W) -> u64 + Sync)) {
    if words.len() <= SHORT {
        return words.sort_unstable();
    }
    let keys = words.iter().map(|&word| key(word));
    let (least, most) = keys.fold((u64::MAX, 0), |(low, high), it| (low.min(it), high.max(it)));
    let Some(highest_bit) = (most - least).checked_ilog2() else { return };
    let shift = (highest_bit + 1).saturating_sub(MAX_BITS.min(words.len().ilog2() - 2));
    let bucket = |word: W| ((key(word) - least) >> shift) as usize;
    let mut ends = vec![0; ((most - least) >> shift) as usize + 1];
    words.iter().for_each(|&word| ends[bucket(word)] += 1);
    ends.iter_mut().fold(0, |start, count| start + std::mem::replace(count, start));
    for &word in &*words {
        let end = &mut ends[bucket(word)];
        spare[*end] = word;
        *end += 1;
    }
    // Buckets differ in size, so a task takes those that end in its share of the words.
    let shared = Shared::new((words.as_mut_ptr(), spare.as_mut_ptr()));
    threads::share_out(words.len(), 16 * words.len(), &|own| {
        let [first, last] = [own.start, own.end].map(|at| ends.partition_point(|&end| end <= at));
        for bucket in first..last {
            let start = bucket.checked_sub(1).map_or(0, |before| ends[before]);
            let (words, spare) = *shared.get();
            // SAFETY: each bucket lies in both, and belongs to one task.
            let [words, spare] = [words, spare]
                .map(|all| unsafe { from_raw_parts_mut(all.add(start), ends[bucket] - start) });
            words.copy_from_slice(spare);
            sort(words, spare, key);
        }
    });
}
