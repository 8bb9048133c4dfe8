//! Reverse-mode differentiation.
//!
//! There is one web of history, and each node of it lists the *tapes* that it is on: a tape for
//! each open call of `grad`, and [`BACKWARD`] for `requires_grad`. Walking one tape runs ordinary
//! operations, which the other open tapes record. So transforms nest, and trace, with no more code.

mod sum;
mod tape;
mod threads;
mod walk;

use std::sync::Arc;

use burnish_ir::{Result, Tuple, bail};

use self::sum::Sum;
use self::tape::Tapes;
pub(crate) use self::tape::{
    BACKWARD, MultiVjp, Node, is_transpose, or_from, record, record_multi_vjp, recording_tapes,
    restrict,
};
pub(crate) use self::threads::Crossing;
pub(crate) use self::walk::ancestors;
use crate::scope::{self, GradientScope, OnExit, Watched};
use crate::value::Data;
use crate::{Tensor, Value, ops};

/// Whether `value`, or what it wraps, is on an open tape that `counts`.
pub(crate) fn is_on(value: &Value, counts: impl Fn(u64) -> bool + Copy) -> bool {
    let own = || scope::with(|context| tape::open_tapes(context, value)).into_iter().any(counts);
    let wrapped = match &value.data {
        Data::Batched { all: inner, .. } | Data::Complex(inner) => is_on(inner, counts),
        _ => false,
    };
    wrapped || (value.history.is_some() && own())
}

/// Whether the history of `value` itself, and not that of what it wraps, is on `tape`.
pub(crate) fn is_own_on(value: &Value, tape: u64) -> bool {
    value.history.as_ref().is_some_and(|node| node.is_on(tape))
}

/// Whether operations on `value` are being recorded.
pub fn is_tracked(value: &Value) -> bool {
    is_on(value, |_| true)
}

/// Whether an open call of `grad` or `vjp` is differentiating `value`.
pub fn is_differentiated(value: &Value) -> bool {
    is_on(value, |tape| tape != BACKWARD)
}

/// Whether a later `backward` could send a gradient through `value`.
pub fn is_recorded(value: &Value) -> bool {
    is_on(value, |tape| tape == BACKWARD) && awaits_backward(value)
}

pub(crate) fn refuse_complex(value: &Value) -> Result<()> {
    if value.dtype.is_complex() {
        bail!(
            DType,
            "there are no complex gradients, and this is {}; differentiate a real function of its \
             real and imaginary parts",
            value.dtype;
            dtype = value.dtype
        );
    }
    Ok(())
}

fn check_differentiable(value: &Value) -> Result<()> {
    refuse_complex(value)?;
    if !value.dtype.is_float() {
        bail!(DType, "only float tensors have gradients, got {}", value.dtype; dtype = value.dtype);
    }
    Ok(())
}

/// Where `backward` stops. Open calls of `grad` still see through it to `value`.
pub(crate) fn leaf(value: &Value) -> Result<Arc<Node>> {
    check_differentiable(value)?;
    if scope::in_body() || matches!(value.data, Data::Batched { .. }) {
        bail!(Trace, "`backward` does not work inside this transform; use bn.grad there");
    }
    Ok(source(&without_backward(value.clone()), BACKWARD))
}

/// `value` as a constant to `backward`. Open calls of `grad` still see through it.
pub fn without_backward(value: Value) -> Value {
    scope::with(|context| restrict(context, value, |tape| tape != BACKWARD))
}

/// A node at which `tape` begins, and which the other open tapes pass through.
fn source(value: &Value, tape: u64) -> Arc<Node> {
    let mut tapes: Tapes = scope::with(|context| tape::open_tapes(context, value));
    let input = (!tapes.is_empty()).then(|| value.without_elements());
    tapes.push(tape);
    Node::identity(tapes, input)
}

/// Something to differentiate with respect to.
pub enum Primal {
    /// A function's argument. The function gets a new handle, so that another path to the same
    /// tensor counts as a constant. A write to either handle reaches both.
    Argument(Tensor),
    /// A handle that the function reaches by itself, such as a module's parameter.
    Parameter(Tensor),
}

/// A finished recording, which can be walked any number of times.
pub struct Pullback {
    tape: u64,
    /// Each primal's node, and a zero of its type.
    sources: Vec<(Arc<Node>, Value)>,
    outputs: Vec<Value>,
}

/// Records `function`, which gets a handle for each primal and returns the outputs and anything
/// else.
pub fn vjp<T, E: From<crate::Error>>(
    primals: &[Primal],
    function: impl FnOnce(&[Tensor]) -> std::result::Result<(Vec<Value>, T), E>,
) -> std::result::Result<(Pullback, T), E> {
    let tape = scope::next_id();
    let mut tracked = Vec::new();
    for Primal::Argument(handle) | Primal::Parameter(handle) in primals {
        let value = handle.get()?;
        let value = scope::with(|context| context.adopt(value));
        check_differentiable(&value)?;
        tracked.push(Value { history: Some(source(&value, tape)), ..value });
    }
    let node = |value: &Value| value.history.clone().expect("set above");
    let mut sources: Vec<_> =
        tracked.iter().map(|value| (node(value), ops::zeros_like(value))).collect();

    let mut open = GradientScope { id: tape, ..Default::default() };
    let mut watchers = Vec::new();
    for ((primal, value), source) in primals.iter().zip(&tracked).zip(&mut sources) {
        if let Primal::Parameter(handle) = primal {
            let watch = || {
                watchers.push((handle, handle.crossing().watch(tape)));
                Watched { source: node(value), current: value.clone() }
            };
            // A parameter that two primals share has one gradient, which both report.
            source.0 = open.watched.entry(handle.id()).or_insert_with(watch).source.clone();
        }
    }
    scope::with(|context| context.gradients.push(open));
    threads::open(tape);
    let close = OnExit(|| {
        threads::close(tape);
        watchers.iter().for_each(|&(handle, before)| _ = handle.crossing().watch(before));
        let closed = scope::with(|context| context.gradients.pop()).expect("pushed above");
        closed.written.values().for_each(Tensor::settle);
    });
    let handle = |(primal, value): (&Primal, Value)| match primal {
        Primal::Argument(outer) => {
            let inner = Tensor::new(value);
            let pair = [outer.clone(), inner.clone()];
            scope::with(|it| it.gradients.last_mut().expect("pushed above").renamed.push(pair));
            inner
        }
        Primal::Parameter(handle) => handle.clone(),
    };
    let handles: Vec<Tensor> = primals.iter().zip(tracked).map(handle).collect();
    let (outputs, extra) = function(&handles)?;
    drop(close);
    outputs.iter().try_for_each(refuse_complex)?;
    Ok((Pullback { tape, sources, outputs }, extra))
}

/// The gradient by each `wanted` one of `inputs` of what `f` makes of them, for those `cotangents`
/// that are given.
pub(crate) fn pull(
    inputs: &[Value],
    wanted: &[bool],
    cotangents: &[Option<Value>],
    f: impl FnOnce(&[Value]) -> Result<Vec<Value>>,
) -> Result<Vec<Value>> {
    pull_onto(&[], inputs, wanted, cotangents, f)
}

/// As [`pull`], with the last gradients added to `sums`, whose dtypes they keep.
pub(crate) fn pull_onto(
    sums: &[Value],
    inputs: &[Value],
    wanted: &[bool],
    cotangents: &[Option<Value>],
    f: impl FnOnce(&[Value]) -> Result<Vec<Value>>,
) -> Result<Vec<Value>> {
    let seeded = |inputs: &[Value]| {
        let outputs = f(inputs)?.into_iter().zip(cotangents);
        Ok(outputs.filter_map(|(y, given)| given.as_ref().map(|_| y)).collect())
    };
    let given: Vec<Value> = cotangents.iter().flatten().cloned().collect();
    record_some(inputs, wanted, seeded)?.call_onto(sums, &given)
}

/// Records `f`, whose primals are the `wanted` ones of its `inputs`.
pub(crate) fn record_some(
    inputs: &[Value],
    wanted: &[bool],
    f: impl FnOnce(&[Value]) -> Result<Vec<Value>>,
) -> Result<Pullback> {
    let chosen = || (0..inputs.len()).filter(|&at| wanted[at]);
    let primals: Vec<_> =
        chosen().map(|at| Primal::Argument(Tensor::new(inputs[at].clone()))).collect();
    let (pullback, ()) = vjp(&primals, |handles| {
        let mut inputs = inputs.to_vec();
        for (at, handle) in chosen().zip(handles) {
            inputs[at] = handle.get()?;
        }
        Result::Ok((f(&inputs)?, ()))
    })?;
    Ok(pullback)
}

/// `gradients`, one for each input that is `wanted`, in those inputs' places.
pub(crate) fn in_places(
    wanted: &[bool],
    gradients: impl IntoIterator<Item = Value>,
) -> Vec<Option<Value>> {
    let mut gradients = gradients.into_iter();
    wanted.iter().map(|&wanted| if wanted { gradients.next() } else { None }).collect()
}

/// `value` without the history that no open tape needs.
pub fn release(value: Value) -> Value {
    scope::with(|context| restrict(context, value, |_| true))
}

impl Pullback {
    pub fn outputs(&self) -> &[Value] {
        &self.outputs
    }

    /// Whether the outputs were computed from each primal. [`Self::gradient`] forgets that.
    pub fn reached(&self) -> Vec<bool> {
        self.reached_by(&vec![true; self.outputs.len()])
    }

    /// The same for the `given` outputs alone.
    pub(crate) fn reached_by(&self, given: &[bool]) -> Vec<bool> {
        let outputs = self.outputs.iter().zip(given).filter(|(_, given)| **given);
        let nodes = walk::reached(self.tape, outputs.map(|(output, _)| output));
        self.sources.iter().map(|(node, _)| nodes.contains(&node.id)).collect()
    }

    /// Whether a gradient can pass through each output.
    pub(crate) fn is_differentiable(&self) -> Vec<bool> {
        self.outputs.iter().map(|output| is_own_on(output, self.tape)).collect()
    }

    /// The gradient of each primal, for the outputs that have a cotangent. `None` stands for zeros.
    /// A sum of 16-bit terms stays in float32, since the caller has more to add.
    pub(crate) fn call_for_some(&self, cotangents: &[Option<Value>]) -> Result<Vec<Option<Value>>> {
        let seeds = self.outputs.iter().zip(cotangents);
        let seeds = seeds.filter_map(|(output, given)| Some((output, given.clone()?)));
        let mut found = walk::walk(self.tape, seeds.collect(), Vec::new(), false)?;
        Ok(self.sources.iter().map(|(node, _)| found.remove(&node.id)).collect())
    }

    /// The gradient of each primal, given a cotangent for each output.
    pub fn call(&self, cotangents: &[Value]) -> Result<Vec<Value>> {
        self.call_onto(&[], cotangents)
    }

    fn call_onto(&self, sums: &[Value], cotangents: &[Value]) -> Result<Vec<Value>> {
        let mut seeds = Vec::new();
        for (output, cotangent) in self.outputs.iter().zip(cotangents) {
            if output.sizes() != cotangent.sizes() {
                bail!(
                    Shape,
                    "expected a cotangent of shape {}, got {}",
                    Tuple(output.sizes()), Tuple(cotangent.sizes());
                    expected = output.sizes(), got = cotangent.sizes()
                );
            }
            refuse_complex(cotangent)?;
            seeds.push((output, cotangent.cast(output.dtype)?));
        }
        let start = |((node, zero), sum): (&(Arc<Node>, Value), &Value)| {
            (node.clone(), Sum::new(zero, Some(sum.clone())))
        };
        let starts = self.sources.iter().rev().zip(sums.iter().rev()).map(start).collect();
        let found = walk::walk(self.tape, seeds, starts, true)?;
        let gradient =
            |(node, zero): &(Arc<Node>, Value)| found.get(&node.id).unwrap_or(zero).clone();
        Ok(self.sources.iter().map(gradient).collect())
    }

    /// The gradient of each primal, for a function with one float output of one element.
    /// It frees the recording, which a tensor that the function has kept would otherwise hold on to.
    pub fn gradient(&self) -> Result<Vec<Value>> {
        let gradients = self.call(&[unit_cotangent(&self.outputs[0])?])?;
        walk::consume(self.tape, &self.outputs[0]);
        Ok(gradients)
    }
}

fn unit_cotangent(loss: &Value) -> Result<Value> {
    if loss.size() != 1 {
        bail!(
            Shape,
            "expected a scalar to differentiate, got shape {}; take its sum or mean, or use vjp",
            Tuple(loss.sizes());
            shape = loss.sizes()
        );
    }
    check_differentiable(loss)?;
    Ok(ops::full_like(loss, 1.0))
}

/// Consumes the history of `loss`, and gives the gradient of each `requires_grad` tensor in it,
/// under its [`Tensor::gradient_key`].
pub fn backward(loss: &Value) -> Result<Vec<(u64, Value)>> {
    refuse_complex(loss)?;
    if !loss.history.as_ref().is_some_and(|node| node.is_on(BACKWARD)) {
        bail!(
            Trace,
            "nothing was recorded for this tensor: only tensors made with requires_grad=True \
             record; for a model, use bn.value_and_grad(loss_fn)(model, ...)"
        );
    }
    let seed = unit_cotangent(loss)?;
    let was_paused = scope::with(|context| std::mem::replace(&mut context.in_backward, true));
    let _resume = OnExit(|| scope::with(|context| context.in_backward = was_paused));
    let found = walk::walk(BACKWARD, vec![(loss, seed)], Vec::new(), true)?;
    let mut gradients: Vec<_> = found.into_iter().collect();
    gradients.sort_by_key(|&(key, _)| key);
    // Only now, so that a failure above leaves the tape whole.
    walk::consume(BACKWARD, loss);
    Ok(gradients)
}

/// Whether `backward` could still be called on `value`, or on something computed from it.
pub(crate) fn awaits_backward(value: &Value) -> bool {
    let history = value.real_form().history.as_ref();
    history.is_some_and(|node| node.is_on(BACKWARD) && !node.is_consumed())
}
