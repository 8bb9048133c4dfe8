//! The functions in float32. The polynomials are minimax fits, highest power first.

#[path = "functions.rs"]
mod functions;

use std::f32::consts;

use burnish_ir::{ERF_FAR, ERF_NEAR};

pub use self::functions::*;

type Float = f32;
type Bits = u32;
type Int = i32;

/// `ln 2 - LN_2`.
const LN_2_REST: Float = -1.904_654_2e-9;
/// The next two floats of `pi / 2`.
const HALF_PI_REST: [Float; 2] = [-4.371_139e-8, -1.715_124_5e-15];
/// Beyond this, three floats no longer hold enough digits of pi.
pub const SIN_LIMIT: Float = 100_000.0;
/// Where `exp` is zero, and where it is infinite.
const EXP_LIMITS: [Float; 2] = [-104.0, 89.0];
/// From here on, `tanh` is 1, and `erf` too.
const TANH_LIMIT: Float = 10.0;
const ERF_LIMIT: Float = 4.0;
const ERF_CENTRE: Float = 0.0;

const EXP: [Float; 5] = [1.394_644_5e-3, 8.366_583e-3, 4.166_628e-2, 0.166_665_43, 0.5];
const LOG: [Float; 4] = [2.0 / 9.0, 2.0 / 7.0, 2.0 / 5.0, 2.0 / 3.0];
const SIN: [Float; 3] = [-1.950_523_9e-4, 8.332_09e-3, -0.166_666_54];
const COS: [Float; 4] = [2.442_492e-5, -1.388_725_1e-3, 4.166_664_6e-2, -0.5];
