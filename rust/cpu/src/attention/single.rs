//! Attention for one query at a time, as in decoding text. A vector's lanes then go along the keys.

use std::marker::PhantomData;
use std::slice::from_raw_parts_mut;

use burnish_ir::{DType, Limit};

use super::{Panel, Role};
use crate::product::Small;
use crate::simd::{self, Entry, Isa, Routine};
use crate::softmax_tile::Float;

/// With more queries, a tile's lanes are better used across them.
pub const MAX_QUERIES: usize = 6;
/// How many keys are taken at once. Their scores fit in a panel's room for tiles.
const KEYS: usize = 512;
const LANES: usize = 16;
/// So many rows of a run are asked for at once. The hardware follows a longer run by itself.
const FIRST_ROWS: usize = 32;

pub struct Single<T> {
    scale: T,
    scores: Small<T>,
    sums: Small<T>,
    advance: Entry<Line<T>>,
}

/// Whole chunks of scores, and the peak and the sum of their odds. Nothing else touches them.
type Line<T> = (*mut [T; LANES], usize, *mut [T; 2]);

impl<T: Float> Single<T> {
    /// It takes the widths of a key and a value, and the strides of the query, the key and the value.
    pub fn new(
        scale: f64,
        [key_width, value_width]: [usize; 2],
        [query, key, value]: [[isize; 2]; 3],
    ) -> Self {
        Single {
            scale: T::narrow(scale),
            scores: Small::new([1, key_width, KEYS], query, [key[1], key[0]], 0),
            sums: Small::new([1, KEYS, value_width], [0, 1], value, 0),
            advance: simd::select::<Advance<T>>(),
        }
    }

    /// # Safety
    /// That of `Launch::run`, and the query `row` is the panel's.
    pub(super) unsafe fn forward(&self, panel: &Panel<T>, row: usize) {
        let (plan, zero, one) = (panel.plan, T::from(0.0), T::from(1.0));
        let (query, output) = (panel.start(Role::Query, row), panel.start(Role::Output, row));
        let (mut peak, mut total) = (T::HIDDEN, zero);
        // SAFETY: the caller's contract. The limit does not exceed the number of keys.
        unsafe {
            let scale = |factor: T| {
                panel.update(Role::Output, row..row + 1, |_, row| {
                    row.iter_mut().for_each(|y| *y = *y * factor)
                });
            };
            let limits = panel.matrix::<i64>(Role::Limits, row).expect("it is an input");
            let [unseen, limit] = [Limit::Start, Limit::End].map(|it| it as usize).map(|column| {
                if column < plan.limits { (*limits.at(0, column)).max(0) as usize } else { 0 }
            });
            panel.clear(Role::Output, row..row + 1);
            for first in (unseen..limit).step_by(KEYS) {
                let (count, start) = (KEYS.min(limit - first), panel.scores.cast::<T>());
                if row == 0 && panel.head.is_multiple_of(plan.group) {
                    panel
                        .runs(first..first + count, false)
                        .for_each(|[_, len, row]| prefetch(panel, row, len));
                }
                for [at, len, row] in panel.runs(first..first + count, false) {
                    let key = panel.start(Role::Key, row);
                    self.scores.run([1, plan.key_width, len], query, key, start.add(at), false);
                }
                let (scores, spare) =
                    from_raw_parts_mut(start, count.next_multiple_of(LANES)).split_at_mut(count);
                scores.iter_mut().for_each(|score| *score = *score * self.scale);
                spare.fill(T::HIDDEN);
                mask(panel, row, first, scores);

                let mut found = [peak, zero];
                (self.advance)(&(start.cast(), count.div_ceil(LANES), &mut found));
                let shrinkage = (peak - found[0].or_zero()).exponential();
                (peak, total) = (found[0], total * shrinkage + found[1]);
                if !output.is_null() {
                    scale(shrinkage);
                    for [at, len, row] in panel.runs(first..first + count, true) {
                        let value = panel.start(Role::Value, row);
                        self.sums.run(
                            [1, len, plan.value_width],
                            start.add(at),
                            value,
                            output,
                            true,
                        );
                    }
                }
            }
            let share = if total == zero { one } else { one / total };
            scale(share);
            panel.update(Role::Statistics, row..row + 1, |_, row| {
                row.copy_from_slice(&[peak.or_zero(), share])
            });
        }
    }
}

/// Asks for the start of a run of keys and values, which a model's weights have pushed out of the caches.
fn prefetch<T: Float>(panel: &Panel<T>, first: usize, len: usize) {
    for (role, width) in [(Role::Key, panel.plan.key_width), (Role::Value, panel.plan.value_width)]
    {
        let matrix = panel.matrix::<T>(role, first).expect("it is an input");
        for row in 0..len.min(FIRST_ROWS) {
            for column in (0..width).step_by(64 / size_of::<T>()) {
                simd::prefetch(matrix.at(row, column).cast());
            }
        }
    }
}

/// # Safety
/// The keys from `first` on, one for each score, are in the mask if there is one.
unsafe fn mask<T: Float>(panel: &Panel<T>, row: usize, first: usize, scores: &mut [T]) {
    let Some((_, stack)) = &panel.plan.stacks[Role::Mask as usize] else { return };
    let (bools, floats) = panel
        .matrix::<u8>(Role::Mask, row)
        .zip(panel.matrix::<T>(Role::Mask, row))
        .expect("there is one");
    for (key, score) in (first..).zip(scores) {
        // SAFETY: the caller's contract, and the mask's type is its operand's.
        *score = unsafe {
            match stack.operand.dtype {
                DType::Bool if *bools.at(0, key) == 0 => T::HIDDEN,
                DType::Bool => *score,
                _ => *score + *floats.at(0, key),
            }
        };
    }
}

/// Raises the peak to the highest score, turns the scores into odds against it, and sums those.
struct Advance<T>(PhantomData<T>);

impl<T: Float> Routine for Advance<T> {
    type Args = Line<T>;

    #[inline(always)]
    unsafe fn run<S: Isa>(_: S, &(scores, chunks, found): &Line<T>) {
        // SAFETY: the contract of `Line`.
        let (scores, [peak, total]) = unsafe { (from_raw_parts_mut(scores, chunks), &mut *found) };
        // A NaN is passed over here, and reaches the total through its own odds.
        let higher = |a: T, b: T| if b > a { b } else { a };
        let (mut peaks, mut sums) = ([*peak; LANES], [T::from(0.0); LANES]);
        for chunk in &*scores {
            for lane in 0..LANES {
                peaks[lane] = higher(peaks[lane], chunk[lane]);
            }
        }
        *peak = peaks.into_iter().fold(*peak, higher);
        let shift = peak.or_zero();
        for score in scores.as_flattened_mut() {
            *score = (*score - shift).exponential();
        }
        for chunk in &*scores {
            for lane in 0..LANES {
                sums[lane] += chunk[lane];
            }
        }
        *total = sums.into_iter().fold(*total, |a, b| a + b);
    }
}
