//! From a graph to a program.
//!
//! The passes run in the order of [`compile`] and [`build`]. Layouts need no pass of their own: a
//! view is only strides, which every kernel takes, and a fused kernel's output keeps its inputs'
//! memory order. So a transpose folds into a matmul, and a chain of convolutions stays
//! channels-last.

mod epilogue;
mod explain;
mod fuse;
mod kernel;
mod lower;
mod memory;
mod program;
mod simplify;

use burnish_ir::{Device, Dims, Launch, Layout, Op, Operand, Result};

pub(crate) use self::program::Program;
use crate::device;
use crate::graph::Graph;

/// Where an output has to end up.
#[derive(Clone)]
pub(crate) enum Target {
    /// Anywhere, even as a view of an input.
    Any,
    /// In new memory with this dense layout.
    Layout(Layout),
    /// It is the next value of this input, so it takes its layout and, if it can, its memory.
    State(usize),
}

/// Compiles a traced function, working out now whatever does not depend on its inputs.
pub(crate) fn compile(graph: Graph, targets: &[Target], device: Device) -> Result<Program> {
    build(simplify::simplify(simplify::remove_dead(graph)?, Some(device))?, targets, device)
}

/// Compiles one eager operation. Folding runs eager operations, so this must not fold.
pub(crate) fn compile_eager(graph: Graph, target: Target, device: Device) -> Result<Program> {
    build(simplify::simplify(graph, None)?, &[target], device)
}

fn build(graph: Graph, targets: &[Target], device: Device) -> Result<Program> {
    let graph = epilogue::absorb(simplify::remove_dead(graph)?)?;
    let graph = simplify::remove_dead(graph)?;
    let units = fuse::schedule(&graph);
    let plan = lower::lower(&graph, &units, targets);
    Program::new(plan, graph.inputs, device)
}

/// Asks a device's backend for a launch, giving rank 0 the shape `(1,)`.
pub(crate) fn prepare(
    device: Device,
    op: &Op,
    inputs: &[Operand],
    outputs: &[Operand],
) -> Result<Box<dyn Launch>> {
    let backend = device::backend(device)?;
    match op {
        Op::Fused(kernel) if kernel.shape.is_empty() => {
            let vector =
                |layout: &Layout| Layout { offset: layout.offset, ..Layout::contiguous(&[1]) };
            let operands = |operands: &[Operand]| -> Vec<Operand> {
                operands
                    .iter()
                    .map(|o| Operand { dtype: o.dtype, layout: vector(&o.layout) })
                    .collect()
            };
            let mut kernel = kernel.clone();
            kernel.shape = Dims::from_slice(&[1]);
            kernel.indices.iter_mut().for_each(|layout| *layout = vector(layout));
            backend.prepare(&Op::Fused(kernel), &operands(inputs), &operands(outputs))
        }
        _ => backend.prepare(op, inputs, outputs),
    }
}
