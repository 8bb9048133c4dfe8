//! From a graph to a program.
//!
//! The passes run in the order of [`compile`], [`schedule`] and [`build`]. A view is only strides, and a
//! fused kernel's output keeps its inputs' memory order. The backend chooses the layouts of all
//! other kernels. So a transpose folds into a matmul, and a chain of convolutions stays channels-last.

mod assemble;
mod explain;
mod fuse;
mod half_precision;
mod horizontal;
mod int8;
mod kernel;
mod lower;
mod max_pool_grad;
mod memory;
mod merge;
mod pipeline;
mod post_layout;
mod program;
mod recompute;
mod simplify;
mod sparse_update;
mod stages;
mod state;
#[cfg(test)]
mod tests;

use burnish_ir::{Device, Layout, Result, bail};

use self::memory::Schedule;
pub(crate) use self::pipeline::Pipeline;
use self::program::DeviceProgram;
pub(crate) use self::program::prepare;
pub(crate) use self::stages::Origin;
use crate::{device, graph};

// The compiler knows no free sizes.
type Graph = graph::Graph<usize>;
type Node = graph::Node<usize>;
type NodeOp = graph::NodeOp<usize>;

/// Where an output has to end up.
#[derive(Clone, PartialEq)]
pub(crate) enum Target {
    /// Anywhere, even as a view of an input.
    Any,
    /// In new memory with this dense layout.
    Layout(Layout),
    /// It is the next value of this input, so it takes its layout and, if it can, its memory.
    State(usize),
    /// The same for what a loop carries, which an error need not leave as it was.
    Carry(usize),
}

/// About the most that the passes take for a node, and that lowering then takes for a kernel.
const BYTES_PER_NODE: usize = 1 << 10;
const BYTES_PER_KERNEL: usize = 4 << 10;

/// Raises unless the heap has `bytes` for each of `count` operations. A failed allocation would end
/// the process, so a large job asks for all of its memory first, and gives it back untouched.
pub(crate) fn reserve(count: usize, bytes: usize) -> Result<()> {
    let (needed, mut trial) = (count.saturating_mul(bytes), Vec::<u8>::new());
    if needed >= 1 << 20 && trial.try_reserve_exact(needed).is_err() {
        bail!(
            OutOfMemory,
            "compiling {count} operations takes about {} MB more than the process can get; Python \
             loops unroll, so use bn.scan, or compile the body of the loop and call it repeatedly",
            needed >> 20;
            bytes = needed
        );
    }
    std::hint::black_box(trial);
    Ok(())
}

/// Compiles a traced function, working out now whatever does not depend on its inputs.
pub(crate) fn compile(graph: graph::Graph, targets: &[Target]) -> Result<Pipeline> {
    reserve(graph.nodes.len(), BYTES_PER_NODE)?;
    Pipeline::new(optimise(graph.pruned().fixed()?)?, targets)
}

/// The passes that know neither the device nor any layout.
fn optimise(graph: Graph) -> Result<Graph> {
    let graph = simplify::simplify(graph, true)?.pruned();
    let graph = max_pool_grad::hoist(assemble::assemble(graph)?)?.pruned();
    let graph = sparse_update::scatter_into_tables(graph)?.pruned();
    Ok(simplify::simplify(graph, false)?.pruned())
}

/// Compiles one eager operation. Folding runs eager primitives, so those must not be folded.
pub(crate) fn compile_eager(
    graph: graph::Graph,
    target: Target,
    device: Device,
) -> Result<Pipeline> {
    let (targets, graph) = (vec![target; graph.outputs.len()], graph.fixed()?);
    let graph = simplify::simplify(graph, false)?.pruned();
    if pipeline::needs_stages(&graph, device) {
        return Pipeline::new(graph, &targets);
    }
    // Kernels stay apart, since a GPU would compile each new combination of them.
    let inputs = graph.inputs.clone();
    DeviceProgram::new(schedule(graph, &targets, device)?, inputs, &[], device)
        .map(Pipeline::Single)
}

/// Compiles a graph that has no dead code, and whose nodes are all on `device`.
fn build(graph: Graph, targets: &[Target], device: Device) -> Result<DeviceProgram> {
    let inputs = graph.inputs.clone();
    // The CPU finds a bad index before it writes any state, or takes the write back by itself.
    let states = if device == Device::CPU { &[] } else { targets };
    let plan = state::separate(schedule(graph, targets, device)?, states);
    DeviceProgram::new(horizontal::fuse(plan), inputs, states, device)
}

fn schedule(mut graph: Graph, targets: &[Target], device: Device) -> Result<Schedule> {
    let backend = device::backend(device)?;
    if backend.takes_halves() && graph.nodes.iter().any(half_precision::is_half) {
        graph = half_precision::narrow(graph)?.pruned();
    } else if backend.multiplies_bf16() {
        half_precision::mark_bf16(&mut graph);
    }
    if backend.takes_int8() && graph.nodes.iter().any(int8::may_round) {
        graph = int8::narrow(graph)?.pruned();
    }
    let mut units = fuse::schedule(&graph, backend);
    if let Some(repeated) = recompute::repeat(&graph, &units)? {
        (units, graph) = (fuse::schedule(&repeated, backend), repeated);
    }
    reserve(units.len(), BYTES_PER_KERNEL)?;
    Ok(post_layout::fuse(lower::lower(&graph, &units, targets, backend), backend))
}
