//! Reverse-mode differentiation.
//!
//! There is one web of history, and each node of it lists the *tapes* that it is on: a tape for
//! each open call of `grad`, and [`BACKWARD`] for `requires_grad`. Walking one tape runs ordinary
//! operations, which the other open tapes record. So transforms nest, and trace, with no more code.

mod tape;

use std::sync::Arc;

use burnish_ir::{Result, Tuple, bail};

use self::tape::Tapes;
pub(crate) use self::tape::{BACKWARD, Node, is_transpose, record, restrict};
use crate::scope::{self, GradientScope, OnExit};
use crate::{Tensor, Value, ops};

/// Whether operations on `value` are being recorded.
pub fn is_tracked(value: &Value) -> bool {
    value.history.is_some() && !scope::with(|context| tape::open_tapes(context, value)).is_empty()
}

/// Whether an open call of `grad` or `vjp` is differentiating `value`.
pub fn is_differentiated(value: &Value) -> bool {
    scope::with(|context| tape::open_tapes(context, value)).iter().any(|&tape| tape != BACKWARD)
}

fn check_differentiable(value: &Value) -> Result<()> {
    if !value.dtype.is_float() {
        bail!(DType, "only float tensors have gradients, got {}", value.dtype; dtype = value.dtype);
    }
    Ok(())
}

/// Where `backward` stops. Open calls of `grad` still see through it to `value`.
pub(crate) fn leaf(value: &Value) -> Result<Arc<Node>> {
    check_differentiable(value)?;
    let value = scope::with(|context| restrict(context, value.clone(), |tape| tape != BACKWARD));
    Ok(source(&value, BACKWARD))
}

/// A node at which `tape` begins, and which the other open tapes pass through.
fn source(value: &Value, tape: u64) -> Arc<Node> {
    let mut tapes: Tapes = scope::with(|context| tape::open_tapes(context, value));
    let input = (!tapes.is_empty()).then(|| value.clone());
    tapes.push(tape);
    Node::identity(tapes, input)
}

/// Something to differentiate with respect to.
pub enum Primal {
    /// A function's argument. The function gets a new handle, so that another path to the same
    /// tensor counts as a constant.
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
        check_differentiable(&value)?;
        tracked.push(Value { history: Some(source(&value, tape)), ..value });
    }
    let node = |value: &Value| value.history.clone().expect("set above");
    let mut sources: Vec<_> =
        tracked.iter().map(|value| (node(value), ops::zeros_like(value))).collect();

    let mut open = GradientScope { id: tape, watched: Default::default() };
    for ((primal, value), source) in primals.iter().zip(&tracked).zip(&mut sources) {
        if let Primal::Parameter(handle) = primal {
            // A parameter that two primals share has one gradient, which both report.
            source.0 = node(open.watched.entry(handle.id()).or_insert_with(|| value.clone()));
        }
    }
    scope::with(|context| context.gradients.push(open));
    let close = OnExit(|| drop(scope::with(|context| context.gradients.pop())));
    let handle = |(primal, value): (&Primal, &Value)| match primal {
        Primal::Argument(_) => Tensor::new(value.clone()),
        Primal::Parameter(handle) => handle.clone(),
    };
    let handles: Vec<Tensor> = primals.iter().zip(&tracked).map(handle).collect();
    let (outputs, extra) = function(&handles)?;
    drop(close);

    // What the function assigned to an argument reaches the caller, as it would without `grad`.
    for ((primal, inner), (source, _)) in primals.iter().zip(&handles).zip(&sources) {
        if let (Primal::Argument(outer), Ok(value)) = (primal, inner.stored())
            && !value.history.as_ref().is_some_and(|node| Arc::ptr_eq(node, source))
        {
            outer.set(value)?;
        }
    }
    Ok((Pullback { tape, sources, outputs }, extra))
}

/// `value` without the history that no open tape needs.
pub fn release(value: Value) -> Value {
    scope::with(|context| restrict(context, value, |_| true))
}

impl Pullback {
    pub fn outputs(&self) -> &[Value] {
        &self.outputs
    }

    /// The gradient of each primal, given a cotangent for each output.
    pub fn call(&self, cotangents: &[Value]) -> Result<Vec<Value>> {
        let mut seeds = Vec::new();
        for (output, cotangent) in self.outputs.iter().zip(cotangents) {
            if output.shape() != cotangent.shape() {
                bail!(
                    Shape,
                    "expected a cotangent of shape {}, got {}",
                    Tuple(output.shape()), Tuple(cotangent.shape());
                    expected = output.shape(), got = cotangent.shape()
                );
            }
            seeds.push((output, cotangent.cast(output.dtype)?));
        }
        let found = tape::walk(self.tape, seeds)?;
        let gradient =
            |(node, zero): &(Arc<Node>, Value)| found.get(&node.id).unwrap_or(zero).clone();
        Ok(self.sources.iter().map(gradient).collect())
    }

    /// The gradient of each primal, for a function with one float output of one element.
    /// It frees the recording, which a tensor that the function has kept would otherwise hold on to.
    pub fn gradient(&self) -> Result<Vec<Value>> {
        let gradients = self.call(&[unit_cotangent(&self.outputs[0])?])?;
        tape::consume(self.tape, &self.outputs[0]);
        Ok(gradients)
    }
}

fn unit_cotangent(loss: &Value) -> Result<Value> {
    if loss.numel() != 1 {
        bail!(
            Shape,
            "expected a scalar to differentiate, got shape {}; take its sum or mean, or use vjp",
            Tuple(loss.shape());
            shape = loss.shape()
        );
    }
    check_differentiable(loss)?;
    Ok(ops::full_like(loss, 1.0))
}

/// Consumes the history of `loss`, and gives the gradient of each `requires_grad` tensor in it,
/// under its [`Tensor::gradient_key`].
pub fn backward(loss: &Value) -> Result<Vec<(u64, Value)>> {
    if !loss.history.as_ref().is_some_and(|node| node.is_on(BACKWARD)) {
        bail!(
            Trace,
            "nothing was recorded for this tensor: only tensors made with requires_grad=True \
             record; for a model, use bn.value_and_grad(loss_fn)(model, ...)"
        );
    }
    let seed = unit_cotangent(loss)?;
    scope::with(|context| context.in_backward = true);
    let _resume = OnExit(|| scope::with(|context| context.in_backward = false));
    let mut gradients: Vec<_> = tape::walk(BACKWARD, vec![(loss, seed)])?.into_iter().collect();
    gradients.sort_by_key(|&(key, _)| key);
    // Only now, so that a failure above leaves the tape whole.
    tape::consume(BACKWARD, loss);
    Ok(gradients)
}

/// Whether `backward` could still be called on `value`, or on something computed from it.
pub(crate) fn awaits_backward(value: &Value) -> bool {
    value.history.as_ref().is_some_and(|node| node.is_on(BACKWARD) && !node.is_consumed())
}
