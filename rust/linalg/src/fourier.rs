//! Fourier transforms of any length.

use std::cell::RefCell;
use std::sync::Arc;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use realfft::{ComplexToReal, RealFftPlanner, RealToComplex};
use rustfft::num_complex::Complex;
use rustfft::{Fft, FftDirection, FftNum, FftPlanner};

/// How many plans a thread keeps for each precision.
const KEPT: usize = 8;
/// About how many complex numbers are copied and then transformed, while they are in the cache.
const BLOCK: usize = 2048;

/// A transform with no scaling, of a signal of `len` points.
#[derive(Clone, Copy, PartialEq)]
pub struct Transform {
    pub len: usize,
    pub inverse: bool,
    /// Whether the signal is real, and the spectrum only its first `len / 2 + 1` terms.
    pub real: bool,
}

enum Plan<T> {
    Complex(Arc<dyn Fft<T>>),
    OfReal(Arc<dyn RealToComplex<T>>),
    ToReal(Arc<dyn ComplexToReal<T>>),
}

impl<T: FftNum + Pod> Plan<T> {
    fn new(Transform { len, inverse, real }: Transform) -> Plan<T> {
        let direction = if inverse { FftDirection::Inverse } else { FftDirection::Forward };
        match (real, inverse) {
            (false, _) => Plan::Complex(FftPlanner::new().plan_fft(len, direction)),
            (true, false) => Plan::OfReal(RealFftPlanner::new().plan_fft_forward(len)),
            (true, true) => Plan::ToReal(RealFftPlanner::new().plan_fft_inverse(len)),
        }
    }

    fn run(&self, given: &[T], results: &mut [T]) {
        const FITS: &str = "the rows have the plan's lengths";
        match self {
            Plan::Complex(plan) => {
                let mut scratch = vec![Complex::from(T::zero()); plan.get_inplace_scratch_len()];
                let block = 2 * BLOCK.next_multiple_of(2 * plan.len());
                for (given, results) in given.chunks(block).zip(results.chunks_mut(block)) {
                    results.copy_from_slice(given);
                    plan.process_with_scratch(cast_slice_mut(results), &mut scratch);
                }
            }
            Plan::OfReal(plan) => {
                let (mut row, mut scratch) = (plan.make_input_vec(), plan.make_scratch_vec());
                let spectra = cast_slice_mut(results).chunks_mut(plan.complex_len());
                for (given, spectrum) in given.chunks(plan.len()).zip(spectra) {
                    row.copy_from_slice(given);
                    plan.process_with_scratch(&mut row, spectrum, &mut scratch).expect(FITS);
                }
            }
            Plan::ToReal(plan) => {
                let (mut row, mut scratch) = (plan.make_input_vec(), plan.make_scratch_vec());
                let spectra = cast_slice(given).chunks(plan.complex_len());
                for (spectrum, signal) in spectra.zip(results.chunks_mut(plan.len())) {
                    row.copy_from_slice(spectrum);
                    // These terms are their own mirror images, and so real.
                    row[0].im = T::zero();
                    if plan.len() % 2 == 0 {
                        row[plan.len() / 2].im = T::zero();
                    }
                    plan.process_with_scratch(&mut row, signal, &mut scratch).expect(FITS);
                }
            }
        }
    }
}

macro_rules! transforms {
    ($($name:ident $real:ty),+) => {$(
        /// Transforms each row that is `given`. Complex numbers have their parts interleaved.
        pub fn $name(transform: Transform, given: &[$real], results: &mut [$real]) {
            thread_local! {
                static PLANS: RefCell<Vec<(Transform, Plan<$real>)>> = RefCell::default();
            }
            PLANS.with_borrow_mut(|plans| {
                let plan = match plans.iter().position(|(own, _)| *own == transform) {
                    Some(at) => plans.remove(at).1,
                    None => Plan::new(transform),
                };
                plan.run(given, results);
                plans.truncate(KEPT - 1);
                plans.insert(0, (transform, plan));
            });
        }
    )+};
}

transforms!(fourier32 f32, fourier64 f64);
