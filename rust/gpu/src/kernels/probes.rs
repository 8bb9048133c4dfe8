//! Operands to time a kernel on, and a check of what it has made of them.

use burnish_ir::{BinaryOp, DType, Layout, Number, Operand, Scalar};

use super::LaunchPlan;
use super::elementwise::{binary, cast, decode, encode, scalar};
use super::math::is_nan;
use crate::code::{Buffer, Source, Term, Var, parameter, when};

/// All the elements up to the last of `operand`, and a function that binds them in a slot.
fn whole(operand: &Operand) -> (usize, impl Fn(usize) -> Buffer) {
    let (len, dtype) = (operand.layout.span().1 as usize, operand.dtype);
    (len, move |slot| Buffer::new(Source::Slot(slot), dtype, &Layout::contiguous(&[len])))
}

impl LaunchPlan {
    /// Fills slot 0 with scattered multiples of an eighth from -1 to 1, or else with zeros and ones.
    pub fn fill_with_eighths(&mut self, operand: &Operand, seed: usize) {
        let ((len, buffer), dtype) = (whole(operand), operand.dtype);
        self.for_each("eighths", len, len, |index| {
            let mix = |word: Var| (word ^ word >> 15) * 0x9E37_79B9_u64;
            let draw =
                mix(mix(index.to(DType::U32) + parameter(1009 * seed as u64, DType::U32))) >> 16;
            let value = match dtype.is_float() {
                true => (draw % 17).to(DType::F32) * 0.125 - 1.0,
                false => draw & 1,
            };
            buffer(0).store(index, encode(cast(value, dtype), dtype));
        });
    }

    /// Makes the first word of slot 2 say whether slots 0 and 1 differ, floats by more than `tolerance`.
    pub fn compare(&mut self, operand: &Operand, tolerance: f64) {
        let ((len, buffer), dtype) = (whole(operand), operand.dtype);
        let flag = || Buffer::new(Source::Slot(2), DType::U32, &Layout::contiguous(&[1]));
        self.for_each("clear", 1, 1, |index| flag().store(index, 0.of(DType::U32)));
        self.for_each("compare", len, len, |index| {
            let [a, b] = [0, 1].map(|slot| decode(buffer(slot).load(index), dtype));
            let is_equal = binary(BinaryOp::Eq, a, b, dtype);
            let is_near = || {
                let most = scalar(Scalar::new(Number::Float(tolerance), a.dtype));
                !is_nan(a - b) & (a - b).le(most) & (b - a).le(most)
            };
            let is_same = if dtype.is_float() {
                is_equal | is_nan(a) & is_nan(b) | is_near()
            } else {
                is_equal
            };
            let flag = flag();
            when(!is_same, || flag.store(index.like(0), 1.of(DType::U32)));
        });
    }
}
