//! Arithmetic and elementary functions of complex numbers, with C99's branch cuts.
//!
//! The inverse functions follow Kahan, "Branch Cuts for Complex Elementary Functions".

use std::f64::consts::{FRAC_PI_2, LN_2, LOG2_E, LOG10_E};

use crate::ops::Expr;

/// Beyond this, 1 is nothing beside a square.
const LARGE: f64 = (1u64 << 28) as f64;

#[derive(Clone)]
pub(in crate::ops) struct Z {
    pub re: Expr,
    pub im: Expr,
}

/// `size * wave`, where a wave of 0 wins over a size that is not finite.
fn scaled(size: &Expr, wave: &Expr) -> Expr {
    (wave.eq(0.0) & !size.isfinite()).select(size.lt(0.0).select(-wave, wave), size * wave)
}

impl Z {
    pub fn new(re: impl Into<Expr>, im: impl Into<Expr>) -> Z {
        Z { re: re.into(), im: im.into() }
    }

    pub fn constant(&self, number: f64) -> Z {
        Z::new(self.re.like(number), self.re.like(0.0))
    }

    /// `other` where `condition` holds, and this elsewhere.
    fn unless(&self, condition: Expr, other: Z) -> Z {
        Z::new(condition.select(other.re, &self.re), condition.select(other.im, &self.im))
    }

    fn scale(&self, factor: impl Into<Expr> + Copy) -> Z {
        Z::new(&self.re * factor, &self.im * factor)
    }

    /// `f(i z) / i`, which turns a hyperbolic function into its circular kin.
    fn turned(&self, f: fn(&Z) -> Z) -> Z {
        let Z { re, im } = f(&Z::new(-&self.im, &self.re));
        Z::new(im, -re)
    }

    fn is_zero(&self) -> Expr {
        self.re.eq(0.0) & self.im.eq(0.0)
    }

    fn exceeds(&self, bound: f64) -> Expr {
        self.re.abs().gt(bound) | self.im.abs().gt(bound)
    }

    pub fn size(&self) -> Expr {
        self.re.hypot(&self.im)
    }

    /// `log(2 |z|)`, for a large `z`.
    fn log_twice(&self) -> Expr {
        self.scale(0.5).size().log() + 2.0 * LN_2
    }

    pub fn equals(&self, other: &Z) -> Expr {
        self.re.eq(&other.re) & self.im.eq(&other.im)
    }

    pub fn times(&self, Z { re: c, im: d }: &Z) -> Z {
        Z::new(&self.re * c - &self.im * d, &self.re * d + &self.im * c)
    }

    /// Smith's method, which squares nothing.
    pub fn over(&self, other: &Z) -> Z {
        // Tiny operands are magnified, so that no term that counts is subnormal.
        let up = 2f64.powi(self.re.by_precision(60, 500));
        let [above, below] = [self, other].map(|z| z.exceeds(1.0 / up).select(1.0, z.re.like(up)));
        // Multiplying both by -i makes the divisor's real part the larger.
        let swaps = other.re.abs().lt(other.im.abs());
        let [Z { re: a, im: b }, Z { re: c, im: d }] = [self.scale(&above), other.scale(&below)]
            .map(|z| z.unless(swaps.clone(), Z::new(&z.im, -&z.re)));
        let ratio = c.eq(0.0).select(0.0, &d / &c);
        let divisor = c.eq(0.0).select(c.abs(), &c + d * &ratio);
        let term = |x: &Expr| c.eq(0.0).select(0.0, x * &ratio);
        Z::new((&a + term(&b)) / &divisor, (&b - term(&a)) / &divisor).scale(&(below / above))
    }

    pub fn sign(&self) -> Z {
        let large = self.re.by_precision(1e30, 1e300);
        let z = self.unless(self.exceeds(large), self.scale(0.25));
        let size = z.is_zero().select(1.0, z.size());
        Z::new(&z.re / &size, &z.im / &size).unless(z.is_zero(), self.constant(0.0))
    }

    pub fn sqrt(&self) -> Z {
        let (x, y) = (&self.re, &self.im);
        // An even power of two moves it away from both ends of the range.
        let scale = self.exceeds(1.0).select(0.5, x.like(2f64.powi(27)));
        let z = self.scale(&(&scale * &scale));
        let major = ((z.re.abs() + z.size()) * 0.5).sqrt() / scale;
        let minor = major.eq(0.0).select(y, y / (2.0 * &major));
        let root = Z::new(&major, &minor).unless(x.lt(0.0), Z::new(minor.abs(), major.copysign(y)));
        root.unless(y.isinf(), Z::new(f64::INFINITY, y))
    }

    pub fn exp(&self) -> Z {
        let (x, y) = (&self.re, &self.im);
        // In two factors, since the result may be finite where exp(x) is not.
        let rest = x.gt(80.0).select((x * 0.5).exp(), 1.0);
        let size = x.gt(80.0).select(&rest, x.exp());
        let power = Z::new(&size * y.cos() * &rest, scaled(&rest, &scaled(&size, &y.sin())));
        let limit = Z::new(&size, x.lt(0.0).select(0.0, y.like(f64::NAN)));
        power.unless(x.isinf() & !y.isfinite(), limit)
    }

    pub fn expm1(&self) -> Z {
        let (Z { re, im }, half) = (self.exp(), (&self.im * 0.5).sin());
        let near = self.re.expm1() * self.im.cos() - 2.0 * &half * &half;
        Z::new(self.re.abs().lt(1.0).select(near, re - 1.0), im)
    }

    pub fn log(&self) -> Z {
        let (high, low) = (self.re.abs().max(self.im.abs()), self.re.abs().min(self.im.abs()));
        let near = ((&high - 1.0) * (&high + 1.0) + &low * &low).log1p() * 0.5;
        let far = self.exceeds(LARGE).select(self.log_twice() - LN_2, self.size().log());
        Z::new((high.gt(0.5) & high.lt(2.0)).select(near, far), self.im.atan2(&self.re))
    }

    pub fn log1p(&self) -> Z {
        let (x, y, Z { re, im }) = (&self.re, &self.im, Z::new(&self.re + 1.0, &self.im).log());
        Z::new(self.exceeds(0.25).select(re, (x * (x + 2.0) + y * y).log1p() * 0.5), im)
    }

    pub fn log2(&self) -> Z {
        self.log().scale(LOG2_E)
    }

    pub fn log10(&self) -> Z {
        self.log().scale(LOG10_E)
    }

    pub fn pow(&self, exponent: &Z) -> Z {
        let power = exponent.times(&self.log()).exp();
        let power = power.unless(self.is_zero() & exponent.re.gt(0.0), self.constant(0.0));
        power.unless(exponent.is_zero(), self.constant(1.0))
    }

    /// `(a(x) cos y, b(x) sin y)`. As `y` grows, the limit is known if the factor is 0 or infinite.
    fn hyperbolic(&self, a: Expr, b: Expr) -> Z {
        let (y, is_wild) = (&self.im, !self.im.isfinite());
        let re = (&is_wild & (a.eq(0.0) | self.re.isinf())).select(&a, &a * y.cos());
        Z::new(re, (is_wild & b.eq(0.0)).select(&b, scaled(&b, &y.sin())))
    }

    pub fn sinh(&self) -> Z {
        self.hyperbolic(self.re.sinh(), self.re.cosh())
    }

    pub fn cosh(&self) -> Z {
        self.hyperbolic(self.re.cosh(), self.re.sinh())
    }

    pub fn tanh(&self) -> Z {
        let (x, y, is_far) = (&self.re, &self.im, self.re.abs().gt(20.0));
        let (t, s) = (y.sin() / y.cos(), is_far.select(0.0, x).sinh());
        let secant = 1.0 + &t * &t;
        let divisor = 1.0 + &secant * &s * &s;
        let near = Z::new(
            x.eq(0.0).select(x, secant * (1.0 + &s * &s).sqrt() * &s / &divisor),
            scaled(&(1.0 / divisor), &t),
        );
        let wave = y.isfinite().select(y.sin() * y.cos(), 0.0);
        near.unless(
            is_far & (y.isfinite() | x.isinf()),
            Z::new(x.like(1.0).copysign(x), 4.0 * wave * (-2.0 * x.abs()).exp()),
        )
    }

    pub fn sin(&self) -> Z {
        self.turned(Z::sinh)
    }

    pub fn cos(&self) -> Z {
        Z::new(-&self.im, &self.re).cosh()
    }

    pub fn tan(&self) -> Z {
        self.turned(Z::tanh)
    }

    /// The roots of `1 - z` and `1 + z`, and the imaginary part of `asin(z)`.
    fn arc(&self) -> (Z, Z, Expr) {
        let (a, b) =
            (Z::new(1.0 - &self.re, -&self.im).sqrt(), Z::new(1.0 + &self.re, &self.im).sqrt());
        let near = (&a.re * &b.im - &a.im * &b.re).asinh();
        (a, b, self.exceeds(LARGE).select(self.log_twice().copysign(&self.im), near))
    }

    pub fn asin(&self) -> Z {
        let (a, b, im) = self.arc();
        let cosine = self.exceeds(LARGE).select(self.im.abs(), &a.re * &b.re - &a.im * &b.im);
        Z::new(self.re.eq(0.0).select(&self.re, self.re.atan2(cosine)), im)
    }

    pub fn acos(&self) -> Z {
        let (a, b, im) = self.arc();
        let angle =
            self.exceeds(LARGE).select(self.im.abs().atan2(&self.re), 2.0 * a.re.atan2(b.re));
        Z::new((self.re.eq(0.0) & self.im.isnan()).select(FRAC_PI_2, angle), -im)
    }

    pub fn asinh(&self) -> Z {
        self.turned(Z::asin)
    }

    pub fn acosh(&self) -> Z {
        let Z { re, im } = self.acos();
        Z::new(im.abs(), re.copysign(&self.im))
    }

    pub fn atanh(&self) -> Z {
        let (x, y, size) = (&self.re, &self.im, self.re.abs());
        let distance = (1.0 - &size).hypot(y);
        let growth = (4.0 * &size / &distance / &distance).log1p() * 0.25;
        // Next to the pole, that quotient would overflow.
        let growth =
            distance.lt(1.0 / LARGE).select(((1.0 + &size).log() - distance.log()) * 0.5, growth);
        let near = Z::new(x.odd(growth), (2.0 * y).atan2((1.0 - x) * (1.0 + x) - y * y) * 0.5);
        let radius = self.scale(0.5).size();
        let turn = radius.isfinite().select(y / &radius / &radius * 0.25, 0.0);
        let re = radius.isinf().select(x.like(0.0).copysign(x), x / &radius / &radius * 0.25);
        near.unless(
            self.exceeds(LARGE) & (!x.isnan() | y.isinf()),
            Z::new(re, y.isnan().select(y, y.like(FRAC_PI_2).copysign(y) - turn)),
        )
    }

    pub fn atan(&self) -> Z {
        self.turned(Z::atanh)
    }
}
