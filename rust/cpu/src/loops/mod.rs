//! The vector loops that fused kernels are made of: one for each operation and dtype.
//!
//! A bool is a `u8` of 0 or 1. Halves appear only in casts.

mod binary;
mod cast;
mod float_folds;
mod reduce;
mod unary;

use std::marker::PhantomData;
use std::slice::{from_raw_parts, from_raw_parts_mut};

pub use binary::{Operands, add_scaled, binary, select};
pub use cast::{cast, ramp};
pub use reduce::{Fold, FoldArgs, accumulator, fold_columns, fold_rows, sum_products};
pub use unary::unary;

use crate::simd::{self, Entry, Isa, Routine};

/// Each input that the loop uses has `len` readable elements, or one if it is a scalar. `out` has
/// `len` writable elements and overlaps no input.
pub struct LoopArgs {
    pub out: *mut u8,
    pub inputs: [*const u8; 3],
    pub len: usize,
}

pub type Loop = Entry<LoopArgs>;

impl LoopArgs {
    /// # Safety
    /// The input holds `len` elements of `T`.
    #[inline(always)]
    unsafe fn input<T>(&self, index: usize) -> &[T] {
        // SAFETY: as the caller vouches.
        unsafe { from_raw_parts(self.inputs[index].cast(), self.len) }
    }

    /// # Safety
    /// The output holds `len` elements of `T`, and this is the only reference to it.
    #[inline(always)]
    unsafe fn output<'a, T>(&self) -> &'a mut [T] {
        // SAFETY: as the caller vouches.
        unsafe { from_raw_parts_mut(self.out.cast(), self.len) }
    }
}

trait Element: Copy + Default + PartialOrd + 'static {
    /// Whether models use this type enough to compile its loops for the wider vectors.
    const COMMON: bool;
}

macro_rules! elements {
    ($common:literal: $($t:ty)+) => {$(
        impl Element for $t {
            const COMMON: bool = $common;
        }
    )+};
}

elements!(true: f32 f64 i32 i64 u8 u16 u32 u64);
elements!(false: i8 i16);

/// Evaluates `$body` with `$t` as the Rust type of `$dtype`, for the listed dtypes.
macro_rules! with_type {
    ($dtype:expr, [$($name:ident $type:ty),+], $t:ident => $body:expr) => {
        match $dtype {
            $(burnish_ir::DType::$name => {
                type $t = $type;
                $body
            })+
            other => unreachable!("no such loop for {other}"),
        }
    };
    ($dtype:expr, floats, $t:ident => $body:expr) => {
        with_type!($dtype, [F32 f32, F64 f64], $t => $body)
    };
    ($dtype:expr, signed, $t:ident => $body:expr) => {
        with_type!($dtype, [I8 i8, I16 i16, I32 i32, I64 i64], $t => $body)
    };
    ($dtype:expr, unsigned, $t:ident => $body:expr) => {
        with_type!($dtype, [U8 u8, U16 u16, U32 u32, U64 u64], $t => $body)
    };
    ($dtype:expr, ints, $t:ident => $body:expr) => {
        with_type!($dtype, [I8 i8, I16 i16, I32 i32, I64 i64, U8 u8, U16 u16, U32 u32, U64 u64],
            $t => $body)
    };
    ($dtype:expr, numbers, $t:ident => $body:expr) => {
        with_type!($dtype, [I8 i8, I16 i16, I32 i32, I64 i64, U8 u8, U16 u16, U32 u32, U64 u64,
            F32 f32, F64 f64], $t => $body)
    };
}
use with_type;

/// Evaluates `$body` with `$t` as the Rust type of the float `$dtype`, and `$m` as its functions.
macro_rules! with_math {
    ($dtype:expr, $t:ident, $m:ident => $body:expr) => {
        with_math!(@$dtype, $t, $m, $body, F32 f32 single, F64 f64 double)
    };
    (@$dtype:expr, $t:ident, $m:ident, $body:expr, $($name:ident $type:ident $module:ident),+) => {
        match $dtype {
            $(burnish_ir::DType::$name => {
                use $crate::math::$module as $m;
                type $t = $type;
                $body
            })+
            other => unreachable!("no such loop for {other}"),
        }
    };
}
use with_math;

/// The dtype whose loops serve `dtype`.
fn stored(dtype: burnish_ir::DType) -> burnish_ir::DType {
    if dtype == burnish_ir::DType::Bool { burnish_ir::DType::U8 } else { dtype }
}

/// A function of one element.
trait Function {
    type In: Element;
    type Out: Element;
    /// Whether the compiler's scalar loop for the last few elements would be a large share of the time.
    const IS_COSTLY: bool;
    fn apply(x: Self::In) -> Self::Out;

    /// Whether [`Self::apply`] is right for `x`. Rare others are done again, one by one.
    #[inline(always)]
    fn is_usual(_x: Self::In) -> bool {
        true
    }

    fn apply_unusual(x: Self::In) -> Self::Out {
        Self::apply(x)
    }
}

struct Map<F>(PhantomData<F>);

impl<F: Function> Routine for Map<F> {
    type Args = LoopArgs;
    const COMMON: bool = F::In::COMMON && F::Out::COMMON;

    #[inline(always)]
    unsafe fn run<S: Isa>(_: S, args: &LoopArgs) {
        // SAFETY: the contract of `LoopArgs`.
        let (out, input) = unsafe { (args.output::<F::Out>(), args.input::<F::In>(0)) };
        let (in_blocks, mut unusual) = (F::IS_COSTLY && args.len > 2, 0);
        if in_blocks {
            map_in_blocks::<F>(out, input);
        }
        for (y, &x) in out.iter_mut().zip(input) {
            if !in_blocks {
                *y = F::apply(x);
            }
            unusual |= u32::from(!F::is_usual(x));
        }
        if unusual != 0 {
            let pairs = out.iter_mut().zip(input).filter(|&(_, &x)| !F::is_usual(x));
            pairs.for_each(|(y, &x)| *y = F::apply_unusual(x));
        }
    }
}

/// The last block overlaps the one before, and a run that is shorter than one is padded.
#[inline(always)]
fn map_in_blocks<F: Function>(out: &mut [F::Out], input: &[F::In]) {
    const BLOCK: usize = 16;
    let (len, mut padded) = (input.len(), ([F::Out::default(); BLOCK], [F::In::default(); BLOCK]));
    let (to, from) = match len < BLOCK {
        true => {
            padded.1[..len].copy_from_slice(input);
            (&mut padded.0[..], &padded.1[..])
        }
        false => (&mut *out, input),
    };
    #[inline(always)]
    fn block<F: Function>(to: &mut [F::Out], from: &[F::In]) {
        for at in 0..BLOCK {
            to[at] = F::apply(from[at]);
        }
    }
    for start in (0..len).step_by(BLOCK) {
        let start = start.min(from.len() - BLOCK);
        block::<F>(&mut to[start..][..BLOCK], &from[start..][..BLOCK]);
    }
    if len < BLOCK {
        out.copy_from_slice(&padded.0[..len]);
    }
}

fn map_loop<F: Function>() -> Loop {
    simd::select::<Map<F>>()
}

/// The loop of a function of one element: `map!(f32 => f32, |x| -x)`.
macro_rules! map {
    (costly $($rest:tt)+) => { map!(@true, $($rest)+) };
    (@$is_costly:literal, $input:ty => $output:ty, |$x:ident| $body:expr $(, if $is_usual:expr, else $unusual:expr)?) => {{
        struct This;
        impl $crate::loops::Function for This {
            type In = $input;
            type Out = $output;
            const IS_COSTLY: bool = $is_costly;

            #[inline(always)]
            fn apply($x: $input) -> $output {
                $body
            }

            $(#[inline(always)]
            fn is_usual($x: $input) -> bool {
                $is_usual
            }

            fn apply_unusual($x: $input) -> $output {
                $unusual
            })?
        }
        $crate::loops::map_loop::<This>()
    }};
    ($($rest:tt)+) => { map!(@false, $($rest)+) };
}
use map;
