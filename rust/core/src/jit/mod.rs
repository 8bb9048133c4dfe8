//! Tracing a function once and replaying it.
//!
//! A trace notes every handle from outside that the function reads or assigns. Those are the
//! program's inputs and its extra outputs, and tracing itself changes none of them.

mod capture;
mod replay;
mod trace;

use burnish_ir::Layout;

use self::replay::Settings;
pub use self::replay::{Compiled, Outcome};
pub(crate) use self::trace::Trace;
use crate::graph::Graph;
use crate::scope::{self, Context};
use crate::value::Data;
use crate::{Error, Tensor, Value};

/// Whether this thread is inside a transform. A compiled function then runs as plain code,
/// so that its operations join the outer trace or tape.
pub fn in_transform() -> bool {
    scope::with(|context| context.root() != 0)
}

fn in_trace<R>(trace: Trace, f: impl FnOnce() -> R) -> (R, Trace) {
    let context = Context { trace: Some(Box::new(trace)), ..Context::default() };
    let (result, context) = scope::in_context(context, f);
    (result, *context.trace.expect("only this function ends a trace"))
}

/// Traces `function`, which gets a stand-in for each of `args` and returns its results.
pub(crate) fn trace<T, E: From<Error>>(
    args: &[Tensor],
    function: impl FnOnce(&[Tensor]) -> Result<(Vec<Value>, T), E>,
) -> Result<(Trace, Vec<Value>, T), E> {
    let mut trace = Trace::new();
    let stand_ins = args.iter().map(|arg| trace.argument(arg)).collect::<Result<Vec<_>, _>>()?;
    let (result, trace) = in_trace(trace, || function(&stand_ins));
    let (results, extra) = result?;
    Ok((trace, results, extra))
}

/// Traces and compiles `function`.
pub fn compile<T, E: From<Error>>(
    args: &[Tensor],
    function: impl FnOnce(&[Tensor]) -> Result<(Vec<Value>, T), E>,
) -> Result<(Compiled, T), E> {
    let (trace, results, extra) = trace(args, function)?;
    Ok((Compiled::new(trace, &results, Some(Settings::current()))?, extra))
}

/// As [`compile`], for a function that neither the default device nor the precision affects.
pub(crate) fn compile_in_any_context(
    args: &[Tensor],
    function: impl FnOnce(&[Tensor]) -> crate::Result<Vec<Value>>,
) -> crate::Result<Compiled> {
    let (trace, results, ()) = trace(args, |args| function(args).map(|results| (results, ())))?;
    Compiled::new(trace, &results, None)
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
