//! Tracing a function, and running its graph.
//!
//! A trace notes every handle from outside that the function reads or assigns. Those are the
//! program's inputs and its extra outputs, and tracing itself changes none of them. A trace
//! is either kept and replayed, or serves one call and finds its program by its structure.

mod capture;
mod programs;
mod recording;
mod replay;
mod structure;
mod survivors;
mod trace;

use std::sync::Arc;

use burnish_ir::Layout;

use self::programs::Runner;
pub use self::programs::{Programs, Urgency};
pub use self::recording::{Recording, record};
pub use self::replay::{Compiled, Outcome};
pub(crate) use self::trace::Trace;
use crate::compiler;
use crate::graph::Graph;
use crate::scope::{self, Context};
use crate::value::Data;
use crate::{Error, Tensor, Value};

/// Whether this thread is inside a transform. A compiled function then runs as plain code,
/// so that its operations join the outer trace or tape.
pub fn in_transform() -> bool {
    scope::with(|context| context.root() != 0)
}

/// Whether the trace under way has assigned to `handle`, which is older than it.
pub fn is_assigned(handle: &Tensor) -> bool {
    let state = |trace: &Trace| trace.find(handle).is_some_and(|state| state.written);
    scope::with(|context| context.trace.as_deref().is_some_and(state))
}

fn in_trace<R>(trace: Trace, f: impl FnOnce() -> R) -> (R, Trace) {
    let context = Context { trace: Some(Box::new(trace)), ..Context::default() };
    let (result, context) = scope::in_context(context, f);
    (result, *context.trace.expect("only this function ends a trace"))
}

/// Traces `function`, which gets `args` and returns its results. Nothing else may hold `args`.
pub(crate) fn trace<T, E: From<Error>>(
    args: &[Tensor],
    function: impl FnOnce(&[Tensor]) -> Result<(Vec<Value>, T), E>,
) -> Result<(Trace, Vec<Value>, T), E> {
    let (result, trace) = in_trace(Trace::with_arguments(args)?, || function(args));
    let (results, extra) = result?;
    Ok((trace, results, extra))
}

/// Traces and compiles a function that neither the default device nor the precision affects.
pub(crate) fn compile(
    args: &[Tensor],
    function: impl FnOnce(&[Tensor]) -> crate::Result<Vec<Value>>,
) -> crate::Result<Compiled> {
    let (trace, results, ()) = trace(args, |args| function(args).map(|results| (results, ())))?;
    trace.compile(&results, &[], None, |graph, targets| {
        let pipeline = Arc::new(compiler::compile(graph, &targets)?);
        Ok(Runner::Compiled { pipeline, literals: Vec::new() })
    })
}

/// The graph of `define`, with a contiguous input of the type of each of `types`.
pub(crate) fn trace_types(
    types: &[Value],
    define: impl FnOnce(&[Value]) -> crate::Result<Vec<Value>>,
) -> crate::Result<Graph> {
    let mut trace = Trace::new();
    let inputs: Vec<_> = types.iter().map(|like| trace.contiguous_input(like)).collect();
    let (outputs, mut trace) = in_trace(trace, || define(&inputs));
    trace.graph.outputs = outputs?.iter().map(|x| trace.node(x)).collect::<crate::Result<_>>()?;
    Ok(trace.graph)
}

/// The graph of `define`, with an input for each of `values` that has a buffer, strided as it is,
/// and a bit for each result that is complex.
pub(crate) fn trace_values(
    values: &[&Value],
    define: impl FnOnce(&[Value]) -> crate::Result<Vec<Value>>,
) -> crate::Result<(Graph, u64)> {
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
    trace.graph.outputs = outputs.iter().map(|y| trace.node(y)).collect::<crate::Result<_>>()?;
    Ok((
        trace.graph,
        outputs.iter().rfold(0, |bits, y| bits << 1 | u64::from(y.dtype.is_complex())),
    ))
}
