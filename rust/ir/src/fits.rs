//! Minimax polynomials for float32 that the backends share, highest power first.

/// `erf(x) / x - 1` in `x^2`, for `|x| <= 1`.
#[rustfmt::skip]
pub const ERF_NEAR: [f32; 7] = [
    7.889_119e-5, -8.020_841e-4, 5.189_535e-3, -2.685_444_4e-2, 0.112_836, -0.376_126_26,
    0.128_379_17,
];

/// `log(erfc(x))`, for `x` in `[1, 4]`.
#[rustfmt::skip]
pub const ERF_FAR: [f32; 8] = [
    -1.804_886_6e-5, 3.944_798_7e-4, -3.953_692e-3, 2.448_373_8e-2, -0.107_197_985,
    -0.634_421_17, -1.128_938, 4.508_841e-5,
];
