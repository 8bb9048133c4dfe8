//! Fourier transforms of any length.

use std::cell::RefCell;
use std::sync::Arc;

use rustfft::num_complex::Complex;
use rustfft::{Fft, FftDirection, FftPlanner};

/// How many plans a thread keeps for each precision.
const KEPT: usize = 8;

macro_rules! transforms {
    ($($name:ident $real:ty),+) => {$(
        /// Transforms each row of `len` interleaved complex numbers in place, with no scaling.
        pub fn $name(rows: &mut [$real], len: usize, inverse: bool) {
            thread_local! {
                static PLANS: RefCell<Vec<Arc<dyn Fft<$real>>>> = RefCell::default();
            }
            let direction = if inverse { FftDirection::Inverse } else { FftDirection::Forward };
            PLANS.with_borrow_mut(|plans| {
                let fits = |plan: &Arc<dyn Fft<_>>| (plan.len(), plan.fft_direction()) == (len, direction);
                let plan = match plans.iter().position(fits) {
                    Some(at) => plans.remove(at),
                    None => FftPlanner::new().plan_fft(len, direction),
                };
                plan.process(bytemuck::cast_slice_mut::<_, Complex<$real>>(rows));
                plans.truncate(KEPT - 1);
                plans.insert(0, plan);
            });
        }
    )+};
}

transforms!(fourier32 f32, fourier64 f64);
