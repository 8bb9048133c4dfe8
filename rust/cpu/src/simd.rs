//! Choosing vector instructions at run time.
//!
//! A [`Routine`] is compiled once for each instruction set, and [`select`] gives the version that
//! this CPU runs. Most routines are plain loops that the compiler vectorises; those that keep
//! vectors in registers use [`Real`].

use std::sync::OnceLock;

use burnish_ir::DType;
use bytemuck::Pod;
use pulp::{Simd, WithSimd};

use crate::widening::Widening;

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Level {
    /// What every CPU of the architecture has: SSE2 or NEON.
    Baseline,
    Avx2,
    Avx512,
}

impl Level {
    pub fn name(self) -> &'static str {
        match self {
            Level::Baseline if cfg!(target_arch = "aarch64") => "neon",
            Level::Baseline => "baseline",
            Level::Avx2 => "avx2",
            Level::Avx512 => "avx512",
        }
    }
}

/// The best level that this CPU has, unless `BURNISH_SIMD` names a lower one.
pub fn level() -> Level {
    static LEVEL: OnceLock<Level> = OnceLock::new();
    *LEVEL.get_or_init(|| {
        let best = detect();
        let asked = std::env::var("BURNISH_SIMD").unwrap_or_default();
        let lower = [Level::Baseline, Level::Avx2].into_iter().filter(|&level| level < best);
        lower.into_iter().find(|level| level.name() == asked).unwrap_or(best)
    })
}

/// Whether the CPU is to act as an older one, which has none of the extensions of that level either.
#[cfg(target_arch = "x86_64")]
pub fn is_lowered() -> bool {
    level() < detect()
}

fn detect() -> Level {
    #[cfg(target_arch = "x86_64")]
    if !is_x86_feature_detected!("f16c") {
        return Level::Baseline;
    } else if pulp::x86::V4::is_available() {
        return Level::Avx512;
    } else if pulp::x86::V3::is_available() {
        return Level::Avx2;
    }
    Level::Baseline
}

/// An instruction set.
pub trait Isa: Widening {
    /// Whether a fused multiply-add is one instruction.
    const FMA: bool = true;
    const REGISTERS: usize = 32;

    /// # Safety
    /// The CPU has these instructions.
    unsafe fn assume() -> Self;
}

macro_rules! isa {
    ($isa:ty = $token:expr $(, $name:ident: $type:ty = $value:expr)*) => {
        impl Isa for $isa {
            $(const $name: $type = $value;)*

            #[inline(always)]
            #[allow(unused_unsafe)]
            unsafe fn assume() -> Self {
                // SAFETY: the caller vouches for the instructions.
                unsafe { $token }
            }
        }
    };
}

#[cfg(target_arch = "x86_64")]
isa!(pulp::x86::V4 = Self::new_unchecked());
#[cfg(target_arch = "x86_64")]
isa!(pulp::x86::V3 = Self::new_unchecked(), REGISTERS: usize = 16);
#[cfg(target_arch = "aarch64")]
pub type Baseline = pulp::aarch64::Neon;
#[cfg(target_arch = "aarch64")]
isa!(Baseline = Self::new_unchecked());
#[cfg(not(target_arch = "aarch64"))]
pub type Baseline = pulp::Scalar128b;
#[cfg(not(target_arch = "aarch64"))]
isa!(Baseline = pulp::Scalar128b, FMA: bool = false, REGISTERS: usize = 16);

/// The bytes in a vector, and the number of vector registers, at the level in use.
pub fn registers() -> (usize, usize) {
    match level() {
        Level::Baseline => (16, Baseline::REGISTERS),
        Level::Avx2 => (32, 16),
        Level::Avx512 => (64, 32),
    }
}

/// The lanes of `T` in a vector, at the level in use.
pub fn lanes_in_use<T>() -> usize {
    registers().0 / size_of::<T>()
}

/// How many bytes a kernel's working set may take. It is under half of the L2 cache, which is 1 MB
/// or more with AVX-512.
pub fn cache_share() -> usize {
    if level() == Level::Avx512 { 384 << 10 } else { 256 << 10 }
}

/// How many bytes ahead to ask for a stream. The hardware's own prefetching stops at each page.
pub const PAGE_AHEAD: usize = 4096;

/// Asks for the cache line at `address`, which need not be valid.
#[inline(always)]
pub fn prefetch(address: *const u8) {
    // SAFETY: a prefetch never faults, and every x86-64 CPU has it.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(address.cast());
    }
    let _ = address;
}

/// Repeats `$body` for each `$i` below the constant `$count`, which is at most 8. The sums stay in
/// registers only if every loop over them is unrolled, and the compiler gives up on the larger
/// ones.
macro_rules! unroll {
    ($i:ident < $count:expr => $body:expr) => {
        unroll!(@$i, $count, $body, 0 1 2 3 4 5 6 7)
    };
    ($i:ident < $count:expr, at most 4 => $body:expr) => {
        unroll!(@$i, $count, $body, 0 1 2 3)
    };
    (@$i:ident, $count:expr, $body:expr, $($index:literal)+) => {{
        $(if const { $index < $count } {
            let $i: usize = $index;
            $body;
        })+
    }};
}
pub(crate) use unroll;

pub trait Routine {
    type Args;

    /// False for rare work, which is compiled for the baseline alone to keep the library small.
    const COMMON: bool = true;

    /// Implementations, and all that they call, are `#[inline(always)]`: only inlined code gets
    /// the instructions of `S`.
    ///
    /// # Safety
    /// As `Args` states.
    unsafe fn run<S: Isa>(simd: S, args: &Self::Args);
}

pub type Entry<Args> = unsafe fn(&Args);

pub fn select<R: Routine>() -> Entry<R::Args> {
    #[cfg(target_arch = "x86_64")]
    if R::COMMON {
        match level() {
            Level::Avx512 => return enter::<R, pulp::x86::V4>,
            Level::Avx2 => return enter::<R, pulp::x86::V3>,
            Level::Baseline => {}
        }
    }
    enter::<R, Baseline>
}

/// # Safety
/// The CPU has the instructions of `S`, and `args` meets the routine's contract.
unsafe fn enter<R: Routine, S: Isa>(args: &R::Args) {
    struct Call<'a, R: Routine, S>(S, &'a R::Args);

    impl<R: Routine, S: Isa> WithSimd for Call<'_, R, S> {
        type Output = ();

        #[inline(always)]
        fn with_simd<Any: Simd>(self, _: Any) {
            // SAFETY: the caller of `enter` upholds the routine's contract.
            unsafe { R::run(self.0, self.1) }
        }
    }

    // SAFETY: `select` hands out this function only if the CPU has `S`.
    let simd = unsafe { S::assume() };
    simd.vectorize(Call::<R, S>(simd, args));
}

/// Whether the processor multiplies bfloat16 faster than float32. Intel's have the same instruction,
/// at a lower rate than their multiply-add.
pub fn has_fast_bf16() -> bool {
    static HAS: OnceLock<bool> = OnceLock::new();
    *HAS.get_or_init(|| {
        #[cfg(target_arch = "x86_64")]
        if level() == Level::Avx512 && is_x86_feature_detected!("avx512bf16") {
            return std::arch::x86_64::__cpuid(0).ebx.to_le_bytes() == *b"Auth";
        }
        false
    })
}

/// As [`select`], for a routine that calls [`dot_bf16`].
pub fn select_bf16<R: Routine>() -> Entry<R::Args> {
    assert!(has_fast_bf16());
    #[cfg(target_arch = "x86_64")]
    {
        #[target_feature(enable = "avx512f,avx512bw,avx512cd,avx512dq,avx512vl,avx512bf16")]
        #[target_feature(enable = "bmi1,bmi2,lzcnt,popcnt")]
        unsafe fn enter<R: Routine>(args: &R::Args) {
            // SAFETY: the CPU has these instructions, and the caller upholds the routine's contract.
            unsafe { R::run(pulp::x86::V4::assume(), args) }
        }
        enter::<R>
    }
    #[cfg(not(target_arch = "x86_64"))]
    unreachable!("only x86-64 has them")
}

/// To each float32 of `c`, adds the products of the two bfloat16 values in that lane of `a` and `b`.
///
/// # Safety
/// The routine has come from [`select_bf16`].
#[inline(always)]
pub unsafe fn dot_bf16<V: Pod>(abc: [V; 3]) -> V {
    #[cfg(target_arch = "x86_64")]
    if const { size_of::<V>() == 64 } {
        use std::mem::transmute_copy as cast;
        let [a, b, c] = &abc;
        // SAFETY: the caller vouches for the instruction, and all these types are 64 plain bytes.
        return unsafe { cast(&std::arch::x86_64::_mm512_dpbf16_ps(cast(c), cast(a), cast(b))) };
    }
    let _ = abc;
    unreachable!("only AVX-512 has it")
}

/// Each word of the result is the word of `vector` at that one of the `positions`.
///
/// # Safety
/// `V` is a vector of the instruction set that the caller is compiled for.
#[inline(always)]
pub unsafe fn permute<V: Pod>(vector: V, positions: &[u32; 16]) -> V {
    // SAFETY: the caller vouches for the instructions, and all these types are plain bytes.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        use std::arch::x86_64::{_mm256_permutevar8x32_ps, _mm512_permutexvar_ps};
        use std::mem::transmute_copy as cast;
        if const { size_of::<V>() == 64 } {
            return cast(&_mm512_permutexvar_ps(cast(positions), cast(&vector)));
        } else if const { size_of::<V>() == 32 } {
            return cast(&_mm256_permutevar8x32_ps(cast(&vector), cast(positions)));
        }
    }
    let words: [u32; 4] = bytemuck::cast(vector);
    bytemuck::cast([0, 1, 2, 3].map(|at| words[positions[at] as usize % 4]))
}

/// A float type with explicit vectors.
pub trait Real: Pod + Send + Sync + PartialOrd + std::ops::AddAssign + From<f32> {
    const DTYPE: DType;
    type Vector<S: Isa>: Pod;

    fn splat<S: Isa>(simd: S, x: Self) -> Self::Vector<S>;
    fn add<S: Isa>(simd: S, a: Self::Vector<S>, b: Self::Vector<S>) -> Self::Vector<S>;
    fn mul<S: Isa>(simd: S, a: Self::Vector<S>, b: Self::Vector<S>) -> Self::Vector<S>;
    /// `a * b + c`.
    fn mul_add<S: Isa>(simd: S, abc: [Self::Vector<S>; 3]) -> Self::Vector<S>;
    /// The sum of the lanes.
    fn total<S: Isa>(simd: S, a: Self::Vector<S>) -> Self;
    /// `if a < b { x } else { y }`.
    fn if_less<S: Isa>(simd: S, abxy: [Self::Vector<S>; 4]) -> Self::Vector<S>;
    /// `if a == b { x } else { y }`.
    fn if_equal<S: Isa>(simd: S, abxy: [Self::Vector<S>; 4]) -> Self::Vector<S>;

    /// Reads `count` elements, or a whole vector if that is fewer.
    ///
    /// # Safety
    /// Those elements are readable.
    unsafe fn load<S: Isa>(simd: S, from: *const Self, count: usize) -> Self::Vector<S>;

    /// Writes `count` elements, or a whole vector if that is fewer.
    ///
    /// # Safety
    /// Those elements are writable.
    unsafe fn store<S: Isa>(simd: S, to: *mut Self, count: usize, value: Self::Vector<S>);
}

pub const fn lanes<T: Real, S: Isa>() -> usize {
    size_of::<T::Vector<S>>() / size_of::<T>()
}

/// The first `bytes` of a vector, if it is AVX-512's. `pulp` would jump through a table of routines.
///
/// # Safety
/// Those bytes are readable, and are whole words and less than the vector.
#[inline(always)]
unsafe fn load_masked<V: Pod>(from: *const f32, bytes: usize) -> Option<V> {
    #[cfg(target_arch = "x86_64")]
    if const { size_of::<V>() == 64 } {
        let mask = (1 << (bytes / 4)) - 1;
        // SAFETY: the caller's contract, and only AVX-512 has such vectors.
        return Some(unsafe {
            std::mem::transmute_copy(&std::arch::x86_64::_mm512_maskz_loadu_ps(mask, from))
        });
    }
    let _ = (from, bytes);
    None
}

/// The same for a store. It tells whether it has been done.
///
/// # Safety
/// Those bytes are writable, and are whole words and less than the vector.
#[inline(always)]
unsafe fn store_masked<V: Pod>(to: *mut f32, bytes: usize, value: V) -> bool {
    #[cfg(target_arch = "x86_64")]
    if const { size_of::<V>() == 64 } {
        let mask = (1 << (bytes / 4)) - 1;
        // SAFETY: the caller's contract, and only AVX-512 has such vectors.
        unsafe {
            std::arch::x86_64::_mm512_mask_storeu_ps(to, mask, std::mem::transmute_copy(&value))
        };
        return true;
    }
    let _ = (to, bytes, value);
    false
}

macro_rules! real {
    ($t:ty, $dtype:ident, $vector:ident, $splat:ident, $add:ident, $mul:ident, $mul_add:ident,
     $less:ident, $equal:ident, $select:ident, $load:ident, $store:ident, $total:ident) => {
        impl Real for $t {
            const DTYPE: DType = DType::$dtype;
            type Vector<S: Isa> = S::$vector;

            #[inline(always)]
            fn splat<S: Isa>(simd: S, x: $t) -> S::$vector {
                simd.$splat(x)
            }

            #[inline(always)]
            fn add<S: Isa>(simd: S, a: S::$vector, b: S::$vector) -> S::$vector {
                simd.$add(a, b)
            }

            #[inline(always)]
            fn mul<S: Isa>(simd: S, a: S::$vector, b: S::$vector) -> S::$vector {
                simd.$mul(a, b)
            }

            #[inline(always)]
            fn mul_add<S: Isa>(simd: S, [a, b, c]: [S::$vector; 3]) -> S::$vector {
                if S::FMA { simd.$mul_add(a, b, c) } else { simd.$add(simd.$mul(a, b), c) }
            }

            #[inline(always)]
            fn total<S: Isa>(simd: S, a: S::$vector) -> $t {
                simd.$total(a)
            }

            #[inline(always)]
            fn if_less<S: Isa>(simd: S, [a, b, x, y]: [S::$vector; 4]) -> S::$vector {
                simd.$select(simd.$less(a, b), x, y)
            }

            #[inline(always)]
            fn if_equal<S: Isa>(simd: S, [a, b, x, y]: [S::$vector; 4]) -> S::$vector {
                simd.$select(simd.$equal(a, b), x, y)
            }

            #[inline(always)]
            unsafe fn load<S: Isa>(simd: S, from: *const $t, count: usize) -> S::$vector {
                // SAFETY: the caller vouches for the elements that are read.
                unsafe {
                    if count >= lanes::<$t, S>() {
                        from.cast::<S::$vector>().read_unaligned()
                    } else if let Some(part) = load_masked(from.cast(), count * size_of::<$t>()) {
                        part
                    } else {
                        simd.$load(std::slice::from_raw_parts(from, count))
                    }
                }
            }

            #[inline(always)]
            unsafe fn store<S: Isa>(simd: S, to: *mut $t, count: usize, value: S::$vector) {
                // SAFETY: the caller vouches for the elements that are written.
                unsafe {
                    if count >= lanes::<$t, S>() {
                        to.cast::<S::$vector>().write_unaligned(value)
                    } else if !store_masked(to.cast(), count * size_of::<$t>(), value) {
                        simd.$store(std::slice::from_raw_parts_mut(to, count), value)
                    }
                }
            }
        }
    };
}

#[rustfmt::skip]
real!(f32, F32, f32s, splat_f32s, add_f32s, mul_f32s, mul_add_f32s,
    less_than_f32s, equal_f32s, select_f32s, partial_load_f32s, partial_store_f32s, reduce_sum_f32s);
#[rustfmt::skip]
real!(f64, F64, f64s, splat_f64s, add_f64s, mul_f64s, mul_add_f64s,
    less_than_f64s, equal_f64s, select_f64s, partial_load_f64s, partial_store_f64s, reduce_sum_f64s);
