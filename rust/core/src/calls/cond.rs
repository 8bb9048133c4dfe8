//! `cond`: one of two functions, chosen by a value.

use std::fmt;
use std::sync::Arc;

use burnish_ir::{DType, IndexRule, Result, Size, Tuple, bail};

use super::tracer::{Tracer, check_types};
use super::{Body, Call, CallKind, Callee, in_places, typed};
use crate::Value;
use crate::autodiff::{self, MultiVjp};
use crate::ops::{self, Over};

/// The inputs are the predicate, and those of the bodies for true and for false.
struct Cond([Body; 2]);

/// `value` as a bool with no axes.
pub(super) fn predicate(value: &Value) -> Result<Value> {
    if value.size() != 1 {
        bail!(
            Shape,
            "expected a condition of one element, got shape {}; use any() or all(), or bn.where",
            Tuple(value.sizes());
            shape = value.sizes()
        );
    }
    value.cast(DType::Bool)?.reshape(&[])
}

pub fn cond(
    condition: &Value,
    if_true: impl FnOnce() -> Result<Vec<Value>>,
    if_false: impl FnOnce() -> Result<Vec<Value>>,
) -> Result<Vec<Value>> {
    traced(&predicate(condition)?, &[], &[], |_| if_true(), |_| if_false())
}

fn traced(
    condition: &Value,
    given: &[Value],
    counters: &[usize],
    if_true: impl FnOnce(&[Value]) -> Result<Vec<Value>>,
    if_false: impl FnOnce(&[Value]) -> Result<Vec<Value>>,
) -> Result<Vec<Value>> {
    let tracer = Tracer::new(given).branch(if_true)?.branch(if_false)?;
    check_types(tracer.results(0), tracer.results(1), ["the true branch", "the false branch"])?;
    check_types(tracer.results(1), tracer.results(0), ["the false branch", "the true branch"])?;
    tracer.finish(None, counters)?.call(
        std::slice::from_ref(condition),
        given,
        |bodies: [Body; 2]| {
            let results = bodies[0].outputs.clone();
            Call::new(Cond(bodies), results)
        },
    )
}

/// Whether any example is `active`.
pub(super) fn any(active: &Value) -> Result<Value> {
    ops::any(active, Over { axes: None, keepdims: false })
}

/// `inputs` with an `active` example in the place of each other one. A function may fail, never end
/// or have no finite gradient on the examples that it was not chosen for.
pub(super) fn only_active(
    active: &Value,
    inputs: &[Value],
    batched: &[bool],
) -> Result<Vec<Value>> {
    if active.is_empty() {
        return Ok(inputs.to_vec());
    }
    let own = ops::iota(active.size(), active.device)?;
    let sources = active.select(&own, &ops::argmax(active, None, false)?)?;
    let rule = IndexRule::new("vmap", false);
    let one = |(input, &batched): (&Value, &bool)| match batched {
        true => ops::take_axis(input, &sources.to_device(input.device)?, 0, rule),
        false => Ok(input.clone()),
    };
    inputs.iter().zip(batched).map(one).collect()
}

/// The examples of `a` that are `active`, and the others of `b`.
pub(super) fn merge(active: &Value, a: &Value, b: &Value) -> Result<Value> {
    active.to_device(a.device)?.along(a.rank(), 0)?.select(a, b)
}

impl Callee for Cond {
    fn kind(&self) -> CallKind {
        CallKind::Cond
    }

    fn run(&self, mut inputs: Vec<Value>, _: &[Value]) -> Result<Vec<Value>> {
        self.0[usize::from(inputs[0].item()?.is_zero())].run(&mut inputs[1..])
    }

    fn spread(&self, batched: &[bool], results: usize) -> Vec<bool> {
        let [a, b] = self.0.each_ref().map(|body| body.spread(&batched[1..]));
        let is_chosen = |at| batched[0] && !self.0[0].counters.contains(&at);
        (0..results).map(|at| a[at] || b[at] || is_chosen(at)).collect()
    }

    fn batch(&self, size: Size, inputs: &[Value], batched: &[bool]) -> Result<Vec<Value>> {
        let ([if_true, if_false], counters) = (&self.0, &self.0[0].counters);
        let whole = self.spread(batched, if_true.outputs.len());
        let (condition, given) = (&inputs[0], &inputs[1..]);
        let map = |body: &Body, given: &[Value]| body.map(size, given, &batched[1..], &whole);
        if !batched[0] {
            return traced(condition, given, counters, |x| map(if_true, x), |x| map(if_false, x));
        }
        // Each branch runs if some example takes it.
        let side = |body: &Body, active: &Value| {
            let skip = |given: &[Value]| {
                let one = |(at, like): (usize, &Value)| match whole[at] {
                    true => typed(like, &[&[size], like.sizes()].concat()),
                    false => given[at].clone(),
                };
                Ok(body.outputs.iter().enumerate().map(one).collect())
            };
            let run = |given: &[Value]| map(body, &only_active(active, given, &batched[1..])?);
            traced(&any(active)?, given, counters, run, skip)
        };
        let (a, b) = (side(if_true, condition)?, side(if_false, &ops::logical_not(condition)?)?);
        let one = |((a, b), &whole): ((&Value, &Value), &bool)| match whole {
            true => merge(condition, a, b),
            // A counter moves past all that either branch has drawn.
            false => ops::maximum(a.into(), b.into()),
        };
        a.iter().zip(&b).zip(&whole).map(one).collect()
    }

    fn bodies(&self) -> &[Body] {
        &self.0
    }

    fn with_bodies(&self, bodies: Vec<Body>) -> Arc<dyn Callee> {
        Arc::new(Cond(bodies.try_into().unwrap_or_else(|_| unreachable!("it has two bodies"))))
    }
}

impl MultiVjp for Cond {
    fn pull_back(
        &self,
        inputs: &[Value],
        _: &[Value],
        cotangents: &[Option<Value>],
        wanted: &[bool],
    ) -> Result<Vec<Option<Value>>> {
        let pull = |side: usize| {
            move |given: &[Value]| {
                autodiff::pull(given, &wanted[1..], cotangents, |x| self.0[side].apply(x))
            }
        };
        Ok(in_places(wanted, traced(&inputs[0], &inputs[1..], &[], pull(0), pull(1))?))
    }
}

impl fmt::Display for Cond {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cond, if true{}\n  and if false{}", self.0[0], self.0[1])
    }
}
