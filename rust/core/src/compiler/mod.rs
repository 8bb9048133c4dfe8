//! From a graph to a program.
//!
//! The passes run in the order of [`compile`] and [`build`]. Layouts need no pass of their own: a
//! view is only strides, which every kernel takes, and a fused kernel's output keeps its inputs'
//! memory order. So a transpose folds into a matmul, and a chain of convolutions stays
//! channels-last.

mod assemble;
mod cost;
mod epilogue;
mod explain;
mod fuse;
mod kernel;
mod lower;
mod memory;
mod pipeline;
mod program;
mod simplify;
mod stages;
mod unpool;

use burnish_ir::{Device, Layout, Result};

pub(crate) use self::pipeline::Pipeline;
pub(crate) use self::program::{Program, prepare};
pub(crate) use self::simplify::remove_dead;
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
pub(crate) fn compile(graph: Graph, targets: &[Target]) -> Result<Pipeline> {
    let graph = simplify::simplify(simplify::remove_dead(graph)?, true)?;
    let graph = unpool::hoist(assemble::assemble(simplify::remove_dead(graph)?)?)?;
    let graph = simplify::simplify(simplify::remove_dead(graph)?, false)?;
    Pipeline::new(simplify::remove_dead(graph)?, targets)
}

/// Compiles one eager operation. Folding runs eager operations, so this must not fold.
pub(crate) fn compile_eager(graph: Graph, target: Target, device: Device) -> Result<Program> {
    let targets = vec![target; graph.outputs.len()];
    build(simplify::remove_dead(simplify::simplify(graph, false)?)?, &targets, device)
}

/// Compiles a graph that has no dead code, and whose nodes are all on `device`.
fn build(graph: Graph, targets: &[Target], device: Device) -> Result<Program> {
    let graph = simplify::remove_dead(epilogue::absorb(graph)?)?;
    let units = fuse::schedule(&graph, device::backend(device)?.max_operands());
    let plan = lower::lower(&graph, &units, targets);
    Program::new(plan, graph.inputs, device)
}
