//! Copying a rectangle of elements between any two pairs of strides.

use std::marker::PhantomData;

use crate::simd::{self, Entry, Isa, Routine};

/// Strides are in elements, for rows and then for columns. Every element of the rectangle is
/// readable at `from` and writable at `to`, and the two do not overlap.
#[derive(Clone, Copy)]
pub struct CopyArgs {
    pub to: *mut u8,
    pub to_strides: [isize; 2],
    pub from: *const u8,
    pub from_strides: [isize; 2],
    pub height: usize,
    pub width: usize,
}

pub type Copier = Entry<CopyArgs>;

/// The copy for elements of `size` bytes.
pub fn copier(size: usize) -> Copier {
    match size {
        1 => simd::select::<Rectangle<u8>>(),
        2 => simd::select::<Rectangle<u16>>(),
        4 => simd::select::<Rectangle<u32>>(),
        _ => simd::select::<Rectangle<u64>>(),
    }
}

struct Rectangle<T>(PhantomData<T>);

impl<T: Copy> Routine for Rectangle<T> {
    type Args = CopyArgs;

    #[inline(always)]
    unsafe fn run<S: Isa>(_: S, args: &CopyArgs) {
        let CopyArgs { mut to_strides, mut from_strides, mut height, mut width, .. } = *args;
        // Let the inner loop run along the destination, unless it would be too short to get going.
        let is_short = |side: usize, other: usize| side == 1 || (side <= 4 && other >= 16);
        if is_short(width, height) || (to_strides[0] == 1 && !is_short(height, width)) {
            to_strides.reverse();
            from_strides.reverse();
            (height, width) = (width, height);
        }
        let ([to_row, to_column], [from_row, from_column]) = (to_strides, from_strides);
        let (to, from) = (args.to.cast::<T>(), args.from.cast::<T>());

        #[cfg(target_arch = "x86_64")]
        if size_of::<T>() == 4
            && S::FMA
            && to_column == 1
            && from_row == 1
            && from_column != 0
            && height.min(width) >= 8
        {
            // The last block in each direction overlaps the one before.
            let starts =
                |side: usize| (0..side).step_by(8).map(move |at| at.min(side - 8) as isize);
            for column in starts(width) {
                for row in starts(height) {
                    // SAFETY: the block lies in the rectangle, and an x86 set with FMA has AVX.
                    unsafe {
                        let to = to.offset(row * to_row + column).cast();
                        let from = from.offset(row + column * from_column).cast::<f32>();
                        // Two blocks share their source's cache lines, so each asks for half of those
                        // that the next eight columns will need.
                        let ahead = from.wrapping_offset((8 + (row & 8) / 2) * from_column);
                        for column in 0..4 {
                            simd::prefetch(ahead.wrapping_offset(column * from_column).cast());
                        }
                        transpose_block(to, to_row, from, from_column);
                    }
                }
            }
            return;
        }

        for row in 0..height as isize {
            // SAFETY: every address lies in the rectangle.
            unsafe {
                let (to, from) = (to.offset(row * to_row), from.offset(row * from_row));
                match (to_column, from_column) {
                    (1, 0) => std::slice::from_raw_parts_mut(to, width).fill(*from),
                    (1, 1) => copy_run(to, from, width, 8 * from_row),
                    (1, 2) => take_every::<T, 2>(to, from, width),
                    (1, 3) => take_every::<T, 3>(to, from, width),
                    (1, 4) => take_every::<T, 4>(to, from, width),
                    #[cfg(target_arch = "x86_64")]
                    (2, 1) if size_of::<T>() == 4 && size_of::<S::f32s>() == 64 => {
                        interleave(to.cast(), from.cast(), width)
                    }
                    _ => {
                        for column in 0..width as isize {
                            // Volatile keeps the compiler from using gathers, which are slower.
                            let element = from.offset(column * from_column).read_volatile();
                            to.offset(column * to_column).write(element);
                        }
                    }
                }
            }
        }
    }
}

/// One part of complex numbers, points or boxes. A constant step lets the compiler use shuffles.
///
/// # Safety
/// The pointers cover `len` elements, those of `from` a step apart, and do not overlap.
#[inline(always)]
unsafe fn take_every<T: Copy, const STEP: usize>(to: *mut T, from: *const T, len: usize) {
    // SAFETY: the caller's contract.
    unsafe {
        let to = std::slice::from_raw_parts_mut(to, len);
        to.iter_mut().enumerate().for_each(|(at, to)| *to = *from.add(STEP * at));
    }
}

/// Copies in whole cache lines, the last of which may overlap the one before. Runs are short, and
/// a call to `memcpy` for each would cost more than the copy. They are also too far apart for the
/// hardware to follow, so each asks for the run that lies `ahead` elements on.
///
/// # Safety
/// `to` and `from` each cover `len` elements, and do not overlap.
#[inline(always)]
pub unsafe fn copy_run<T>(to: *mut T, from: *const T, len: usize, ahead: isize) {
    type Line = [u64; 8];
    let ahead = from.wrapping_offset(ahead).cast::<u8>();
    let (to, from, bytes) = (to.cast::<u8>(), from.cast::<u8>(), len * size_of::<T>());
    // SAFETY: all offsets are below `bytes`, which the caller vouches for.
    unsafe {
        let both_ends = |size: usize| {
            to.copy_from_nonoverlapping(from, size);
            to.add(bytes - size).copy_from_nonoverlapping(from.add(bytes - size), size);
        };
        match bytes {
            64..=1024 => {}
            32..64 => return both_ends(32),
            16..32 => return both_ends(16),
            8..16 => return both_ends(8),
            4..8 => return both_ends(4),
            _ => return std::ptr::copy_nonoverlapping(from, to, bytes),
        }
        for start in (0..bytes).step_by(64) {
            let start = start.min(bytes - 64);
            simd::prefetch(ahead.wrapping_add(start));
            let line = from.add(start).cast::<Line>().read_unaligned();
            to.add(start).cast::<Line>().write_unaligned(line);
        }
    }
}

/// Copies `len` words to every second place.
///
/// # Safety
/// The CPU has AVX-512, and the pointers cover those words.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
unsafe fn interleave(to: *mut f32, from: *const f32, len: usize) {
    use std::arch::x86_64::*;
    for start in (0..len).step_by(8) {
        let count = 8.min(len - start);
        // SAFETY: the caller's contract, and the masks leave out all other words.
        unsafe {
            simd::prefetch(to.add(2 * start).cast::<u8>().wrapping_add(simd::PAGE_AHEAD));
            let words = _mm512_maskz_loadu_ps((1 << count) - 1, from.add(start));
            let spread = _mm512_maskz_expand_ps(0x5555, words);
            _mm512_mask_storeu_ps(to.add(2 * start), 0x5555 >> (2 * (8 - count)), spread);
        }
    }
}

/// Transposes 8 x 8 words.
///
/// # Safety
/// The CPU has AVX. Each pointer covers 8 rows of 8 words, its stride apart.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
unsafe fn transpose_block(to: *mut f32, to_row: isize, from: *const f32, from_row: isize) {
    use std::arch::x86_64::*;
    // Loading rows r and r + 4 into the halves of one vector leaves two 4 x 4 transposes.
    for half in [0, 4] {
        // SAFETY: the caller vouches for AVX and for both blocks.
        unsafe {
            let mut rows = [_mm256_setzero_ps(); 4];
            for (r, row) in (0..).zip(&mut rows) {
                let low = from.offset(r * from_row + half);
                *row = _mm256_loadu2_m128(low.offset(4 * from_row), low);
            }
            let [a, b, c, d] = rows;
            let (ab_low, ab_high) = (_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
            let (cd_low, cd_high) = (_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
            let columns = [
                _mm256_shuffle_ps::<0x44>(ab_low, cd_low),
                _mm256_shuffle_ps::<0xEE>(ab_low, cd_low),
                _mm256_shuffle_ps::<0x44>(ab_high, cd_high),
                _mm256_shuffle_ps::<0xEE>(ab_high, cd_high),
            ];
            for (r, column) in (half..).zip(columns) {
                _mm256_storeu_ps(to.offset(r * to_row), column);
            }
        }
    }
}
