//! Elementwise functions of floats that are formulas of the primitives.
//!
//! A formula that is accurate everywhere has branches, and its own derivative would be neither
//! accurate nor finite. So each function states its derivatives.

use std::sync::Arc;

use burnish_ir::{Result, bail};

use super::promote::{common_device, common_dtype, common_shape};
use super::{Expr, Term};
use crate::Value;
use crate::calls::{Forward, Rule, custom};
use crate::composite::{composite, label};

#[derive(Clone, Copy)]
pub(super) struct Formula<const N: usize> {
    pub name: &'static str,
    /// For operands of float32 or float64.
    pub value: fn([Expr; N]) -> Expr,
    /// From the operands and the value, the derivative by each operand.
    pub derivatives: fn([Expr; N], Expr) -> [Expr; N],
}

/// `terms` as real floats of one dtype and shape.
pub(super) fn floats<const N: usize>(terms: [Term; N]) -> Result<Vec<Value>> {
    let (dtype, device) = (common_dtype(&terms).or_float(), common_device(&terms)?);
    if dtype.is_complex() {
        bail!(DType, "expected real numbers, got {dtype}"; got = dtype);
    }
    let shape = common_shape(&terms.map(Term::sizes))?;
    terms.iter().map(|term| term.to_value(dtype, &shape, device)).collect()
}

fn widened<const N: usize>(values: &[Value]) -> [Expr; N] {
    std::array::from_fn(|at| values[at].widen().into())
}

impl<const N: usize> Formula<N> {
    pub fn of(self, terms: [Term; N]) -> Result<Value> {
        Ok(custom(Arc::new(self), &floats(terms)?)?.swap_remove(0))
    }
}

impl<const N: usize> Rule for Formula<N> {
    fn primal(&self, args: &[Value]) -> Result<Vec<Value>> {
        let define = |args: &[Value]| (self.value)(widened(args)).value()?.cast(args[0].dtype);
        Ok(vec![composite(label!(self.name), &args.iter().collect::<Vec<_>>(), define)?])
    }

    fn forward(&self, args: &[Value]) -> Result<Forward> {
        let (outputs, formula) = (custom(Arc::new(*self), args)?, *self);
        let backward = move |saved: &[Value], cotangents: &[Value], wanted: &[bool]| {
            let gradient = |by: usize| {
                let define = |all: &[Value]| {
                    let derivatives = (formula.derivatives)(widened(all), all[N].widen().into());
                    (&derivatives[by] * &all[N + 1]).value()?.cast(all[N].dtype)
                };
                let inputs: Vec<_> = saved.iter().chain(cotangents).collect();
                composite(label!("gradient", of = formula.name, by), &inputs, define)
            };
            (0..N).map(|by| wanted[by].then(|| gradient(by)).transpose()).collect()
        };
        Ok(Forward { residuals: [args, &outputs].concat(), outputs, backward: Arc::new(backward) })
    }
}

/// Each entry is a function of one tensor: its value, its derivative, and perhaps its complex form.
macro_rules! formulas {
    ($($name:ident($x:ident) $value:block derivative($y:pat) $derivative:block $(, complex $complex:ident)?)+) => {$(
        pub fn $name(x: &$crate::Value) -> burnish_ir::Result<$crate::Value> {
            $(if x.dtype.is_complex() {
                return super::complex::map(stringify!($name), x, super::complex::Z::$complex);
            })?
            #[allow(unused_variables, reason = "a derivative may need only the value")]
            let derivatives = |[$x]: [super::Expr; 1], $y: super::Expr| [$derivative];
            super::formula::Formula { name: stringify!($name), value: |[$x]| $value, derivatives }.of([x.into()])
        }
    )+};
}
pub(super) use formulas;
