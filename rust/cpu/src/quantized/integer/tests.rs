//! The Python tests hold the best kernel to `gguf`. This holds each of the others to the same.

use burnish_ir::Scheme::{self, *};

use super::super::blocks::{self, Row};
use super::super::bytes;
use super::{IntegerPlan, Kernel};

const SIZES: [usize; 3] = [6, 512, 37];

pub fn draws(mut state: u32) -> impl Iterator<Item = u8> {
    std::iter::repeat_with(move || {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        (state >> 24) as u8
    })
}

/// Blocks of these bytes, but with finite scales.
fn weight(scheme: Scheme, from: impl Iterator<Item = u8>) -> Vec<u8> {
    let mut blocks: Vec<u8> = from.take(bytes(scheme, SIZES[1] * SIZES[2])).collect();
    let tops: &[usize] = match scheme {
        Q8_0 | Q4_0 | Q5_0 => &[1],
        Q6K => &[209],
        _ => &[1, 3],
    };
    for block in blocks.chunks_mut(scheme.block().1) {
        tops.iter().for_each(|&top| block[top] &= 0xBF);
    }
    blocks
}

/// `x` has integers, and 127 in each span, so it is rounded to itself.
fn check(scheme: Scheme, blocks: &[u8], x: &[f32]) {
    let [rows, depth, columns] = SIZES;
    let mut weights = vec![0.0; columns * depth];
    let row = Row { blocks: blocks.as_ptr(), values: weights.as_mut_ptr(), len: weights.len() };
    // SAFETY: the blocks hold that many values.
    unsafe { blocks::kernels(scheme).0(&row) };
    let kernels = Kernel::all(scheme).into_iter().flatten().enumerate();
    for ((number, kernel), rows) in kernels.flat_map(|it| [(it, 1), (it, rows)]) {
        let mut y = vec![f32::NAN; rows * columns];
        let plan = IntegerPlan::new(scheme, kernel, [rows, depth], [columns, 0, 0]);
        // SAFETY: the operands have these sizes.
        unsafe { plan.multiply(x.as_ptr(), [(blocks.as_ptr(), y.as_mut_ptr()); 3]) }.unwrap();
        for (at, &found) in y.iter().enumerate() {
            let pairs =
                x[at / columns * depth..][..depth].iter().zip(&weights[at % columns * depth..]);
            let terms = pairs.map(|(&x, &w)| f64::from(x) * f64::from(w));
            let (sum, size) = terms.fold((0.0, 0.0), |(sum, size), it| (sum + it, size + it.abs()));
            assert!(
                (f64::from(found) - sum).abs() <= 2e-6 * size,
                "{scheme:?}, kernel {number}: {found}, not {sum}"
            );
        }
    }
}

#[test]
fn every_instruction_set_gives_the_product() {
    let len = SIZES[0] * SIZES[1];
    let level = |(at, byte)| if at % 16 == 5 { 127.0 } else { f32::from((byte as i8).max(-127)) };
    let x: Vec<f32> = draws(1).take(len).enumerate().map(level).collect();
    for scheme in [Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q4K, Q5K, Q6K] {
        check(scheme, &weight(scheme, draws(2)), &x);
        // The largest sums, which a narrow one would saturate at.
        for (byte, x) in [(0xFF, 127.0), (0xFF, -127.0), (0x80, -127.0), (0x7F, 127.0)] {
            check(scheme, &weight(scheme, std::iter::repeat(byte)), &vec![x; len]);
        }
    }
}
