//! Tracing a function, and running its graph.
//!
//! A trace notes every handle from outside that the function reads or assigns. Those are the
//! program's inputs and its extra outputs, and tracing itself changes none of them. A trace
//! is either kept and replayed, or serves one call and finds its program by its structure.

mod axes;
mod capture;
mod programs;
mod recording;
mod replay;
mod structure;
mod survivors;
mod tail;
mod template;
mod trace;
mod transformable;

use std::sync::Arc;

use burnish_ir::Layout;

pub use self::axes::FreeAxes;
use self::programs::Runner;
pub use self::programs::{Programs, Urgency};
pub use self::recording::{Recording, Replay, record};
pub use self::replay::{Compiled, Outcome};
pub(crate) use self::trace::Trace;
use crate::compiler;
use crate::graph::Graph;
use crate::scope::{self, Context};
use crate::value::Data;
use crate::{Tensor, Value};

/// Whether this thread is inside `jit`, `grad`, `vmap` or a body.
pub fn in_transform() -> bool {
    scope::with(|context| context.root() != 0)
}

/// Whether the trace under way has assigned to `handle`, which is older than it.
pub fn is_assigned(handle: &Tensor) -> bool {
    let state = |trace: &Trace| trace.find(handle).is_some_and(|state| state.written);
    scope::with(|context| context.trace.as_deref().is_some_and(state))
}

pub(crate) fn in_trace<R>(trace: Trace, f: impl FnOnce() -> R) -> (R, Trace) {
    let context = Context { trace: Some(Box::new(trace)), ..Context::default() };
    let (result, context) = scope::in_context(context, f);
    (result, *context.trace.expect("only this function ends a trace"))
}

/// Traces and compiles a function that neither the default device nor the precision affects.
pub(crate) fn compile(
    args: &[Tensor],
    function: impl FnOnce(&[Tensor]) -> crate::Result<Vec<Value>>,
) -> crate::Result<Compiled> {
    let (results, trace) = in_trace(Trace::with_arguments(args, &[])?, || function(args));
    trace.compile(&results?, &[], None, |graph, targets| {
        let pipeline = Arc::new(compiler::compile(graph, &targets)?);
        Ok(Runner::Compiled { pipeline, literals: Vec::new() })
    })
}

/// The graph of `define`, with a contiguous input of the type of each of `types`.
pub(crate) fn trace_types(
    types: &[Value],
    keeps_names: bool,
    define: impl FnOnce(&[Value]) -> crate::Result<Vec<Value>>,
) -> crate::Result<Graph> {
    let mut trace = Trace::new();
    trace.keeps_names = keeps_names;
    let inputs: Vec<_> = types.iter().map(|like| trace.contiguous_input(like)).collect();
    let (outputs, mut trace) = in_trace(trace, || define(&inputs));
    trace.graph.outputs = outputs?.iter().map(|x| trace.node(x)).collect::<crate::Result<_>>()?;
    Ok(trace.graph)
}

/// The graph of `define`, with an input for each of `values` that has a buffer, strided as it is,
/// and whether each result is complex.
pub(crate) fn trace_values(
    values: &[&Value],
    define: impl FnOnce(&[Value]) -> crate::Result<Vec<Value>>,
) -> crate::Result<(Graph, Vec<bool>)> {
    let mut trace = Trace::new();
    let stand_in = |value: &&Value| {
        value.stop_gradient().map_real_form(|value| match value.data {
            Data::Buffer(_) => trace.input(&value, Layout { offset: 0, ..value.layout.clone() }),
            _ => value,
        })
    };
    let inputs: Vec<Value> = values.iter().map(stand_in).collect();
    let (outputs, mut trace) = in_trace(trace, || define(&inputs));
    let outputs = outputs?;
    if !trace.states.is_empty() {
        crate::bail!(Trace, "a composite has to take all its tensors as inputs");
    }
    trace.graph.outputs = outputs.iter().map(|y| trace.node(y)).collect::<crate::Result<_>>()?;
    Ok((trace.graph, outputs.iter().map(|y| y.dtype.is_complex()).collect()))
}
