//! What batch, layer, group and RMS norm share.
//!
//! It states its own derivative, which needs only the input and two numbers for each row.

use std::sync::Arc;

use burnish_ir::{Axes, DType, Result, Size};

use super::Expr;
use super::promote::layer_dtype;
use super::shape::axes_of;
use crate::calls::{Forward, Rule, custom};
use crate::composite::{Attribute, Label, composite, composite_of_several, label};
use crate::{Value, precision};

/// Its arguments are `x`, and then the weight and the bias that there are, of the same rank.
#[derive(Clone, Copy)]
struct Norm {
    axes: Axes,
    eps: f64,
    centre: bool,
    weighted: bool,
    dtype: DType,
}

/// `x / sqrt(mean(x^2) + eps) * weight + bias` over `axes`. With `centre`, the mean of `x` is
/// taken off first.
pub fn normalize(
    x: &Value,
    axes: &[i64],
    weight: Option<&Value>,
    bias: Option<&Value>,
    eps: f64,
    centre: bool,
) -> Result<Value> {
    let axes: Axes = axes_of(Some(axes), x.rank())?.into_iter().collect();
    let inputs = || [x].into_iter().chain(weight).chain(bias);
    let is_mixed = precision::current().autocast.is_some()
        && inputs().all(|input| input.dtype.widened() == DType::F32);
    let dtype =
        precision::sensitive(layer_dtype(x, &if is_mixed { [None; 2] } else { [weight, bias] })?);
    let ranked = |term: &Value| {
        term.stop_gradient().broadcast_to(x.sizes())?;
        term.reshape(&[&vec![Size::ONE; x.rank() - term.rank()], term.sizes()].concat())
    };
    let args = inputs().map(ranked).collect::<Result<Vec<_>>>()?;
    let norm = Norm { axes, eps, centre, weighted: weight.is_some(), dtype };
    Ok(custom(Arc::new(norm), &args)?.swap_remove(0))
}

impl Norm {
    fn label(self, name: &'static str) -> Label {
        let Norm { axes, eps, centre, weighted, dtype } = self;
        label!(name, axes, eps, centre, weighted, dtype)
    }

    fn total(self, y: &Expr) -> Expr {
        y.map(|y| y.total(self.axes))
    }

    /// The result, each row's factor and, with `centre`, its mean.
    fn apply(self, args: &[Value]) -> Result<Vec<Value>> {
        let (mut y, count) = (Expr::from(args[0].widen()), self.axes.count(args[0].sizes()));
        let mean = self.centre.then(|| self.total(&y) / count);
        y = mean.iter().fold(y, |y, mean| y - mean);
        let factor = (self.total(&(&y * &y)) / count + self.eps).map(super::rsqrt);
        y = y * &factor;
        for (at, term) in args.iter().enumerate().skip(1) {
            y = if at == 1 && self.weighted { y * term.widen() } else { y + term.widen() };
        }
        [y.map(|y| y.cast(self.dtype)), factor].iter().chain(&mean).map(Expr::value).collect()
    }

    /// `saved` is the arguments, and then the results of [`Self::apply`] after the first.
    fn gradients(self, g: &Value, saved: &[Value], wanted: &[bool]) -> Result<Vec<Value>> {
        let (args, rows) = saved.split_at(wanted.len());
        let (x, g, factor) = (Expr::from(args[0].widen()), Expr::from(g.widen()), &rows[0]);
        // It is written unlike the forward pass, so that it is worked out again and not kept.
        let unit = match rows.get(1) {
            Some(mean) => (Expr::from(mean) - x) * -Expr::from(factor),
            None => Expr::from(factor) * x,
        };
        let by_x = || {
            // A weight that is the same all along a row comes out of the sums. They are then the
            // weight's and the bias's own gradients.
            let weight =
                args.get(1).filter(|_| self.weighted).map(|weight| Expr::from(weight.widen()));
            let is_outer = self.weighted && self.axes.count(args[1].sizes()).is(1);
            let (g, factor) = match weight {
                Some(weight) if is_outer => (g.clone(), weight * factor),
                Some(weight) => (&g * weight, factor.into()),
                None => (g.clone(), factor.into()),
            };
            let count = self.axes.count(args[0].sizes());
            let rest = &g - &unit * (self.total(&(&g * &unit)) / count);
            (if self.centre { rest - self.total(&g) / count } else { rest }) * factor
        };
        let gradient = |at: usize| {
            let shape = args[at].sizes();
            let shared =
                |y: &Value| y.total((0..shape.len()).filter(|&a| shape[a].is(1)).collect());
            let wide = match at {
                0 => by_x(),
                1 if self.weighted => (&g * &unit).map(shared),
                _ => g.map(shared),
            };
            wide.value()?.cast(args[at].dtype)
        };
        (0..args.len()).filter(|&at| wanted[at]).map(gradient).collect()
    }
}

impl Rule for Norm {
    fn primal(&self, args: &[Value]) -> Result<Vec<Value>> {
        let define = |args: &[Value]| Ok(self.apply(args)?.swap_remove(0));
        Ok(vec![composite(self.label("normalize"), &args.iter().collect::<Vec<_>>(), define)?])
    }

    fn forward(&self, args: &[Value]) -> Result<Forward> {
        let (norm, inputs) = (*self, args.iter().collect::<Vec<_>>());
        let mut outputs =
            composite_of_several(norm.label("normalize_rows"), &inputs, |v| norm.apply(v))?;
        let residuals = [args, &outputs.split_off(1)].concat();
        let backward = move |saved: &[Value], cotangents: &[Value], wanted: &[bool]| {
            let mut label = norm.label("normalize_gradients");
            let flags = wanted.iter().map(|&wanted| Attribute::Bool(wanted));
            label
                .attributes
                .extend(["by_input", "by_first_term", "by_second_term"].into_iter().zip(flags));
            let inputs: Vec<&Value> = cotangents.iter().chain(saved).collect();
            let define = |v: &[Value]| norm.gradients(&v[0], &v[1..], wanted);
            let found = composite_of_several(label, &inputs, define)?;
            Ok(crate::autodiff::in_places(wanted, found))
        };
        Ok(Forward { outputs, residuals, backward: Arc::new(backward) })
    }
}
