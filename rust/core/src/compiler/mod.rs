//! From a graph to a program.
//!
//! The passes run in the order of [`compile`], [`plan`] and [`build`]. Layouts need no pass of their own: a
//! view is only strides, which every kernel takes, and a fused kernel's output keeps its inputs'
//! memory order. So a transpose folds into a matmul, and a chain of convolutions stays
//! channels-last.

mod assemble;
mod epilogue;
mod explain;
mod fuse;
mod half_precision;
mod horizontal;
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
mod stages;
mod state;

use burnish_ir::{Device, Layout, Result, bail};

use self::memory::Schedule;
pub(crate) use self::pipeline::Pipeline;
pub(crate) use self::program::{DeviceProgram, prepare};
pub(crate) use self::simplify::remove_dead;
use crate::device;
use crate::graph::Graph;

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
pub(crate) fn compile(graph: Graph, targets: &[Target]) -> Result<Pipeline> {
    reserve(graph.nodes.len(), BYTES_PER_NODE)?;
    let graph = simplify::simplify(simplify::remove_dead(graph)?, true)?;
    let graph = max_pool_grad::hoist(assemble::assemble(simplify::remove_dead(graph)?)?)?;
    let graph = simplify::simplify(simplify::remove_dead(graph)?, false)?;
    Pipeline::new(simplify::remove_dead(graph)?, targets)
}

/// Compiles one eager operation. Folding runs eager operations, so this must not fold.
pub(crate) fn compile_eager(graph: Graph, target: Target, device: Device) -> Result<DeviceProgram> {
    let targets = vec![target; graph.outputs.len()];
    let graph = simplify::remove_dead(simplify::simplify(graph, false)?)?;
    // Kernels stay apart, since a GPU would compile each new combination of them.
    let inputs = graph.inputs.clone();
    DeviceProgram::new(plan(graph, &targets, device)?, inputs, &[], device)
}

/// Compiles a graph that has no dead code, and whose nodes are all on `device`.
fn build(graph: Graph, targets: &[Target], device: Device) -> Result<DeviceProgram> {
    let inputs = graph.inputs.clone();
    // The CPU finds a bad index before it writes any state, or takes the write back by itself.
    let states = if device == Device::CPU { &[] } else { targets };
    let plan = state::separate(plan(graph, targets, device)?, states);
    DeviceProgram::new(horizontal::fuse(plan), inputs, states, device)
}

fn plan(graph: Graph, targets: &[Target], device: Device) -> Result<Schedule> {
    let backend = device::backend(device)?;
    let (takes_halves, max_operands) = (backend.takes_halves(), backend.max_operands());
    let mut graph = simplify::remove_dead(epilogue::absorb(graph, takes_halves)?)?;
    if takes_halves && graph.nodes.iter().any(half_precision::is_half) {
        graph = simplify::remove_dead(half_precision::narrow(graph)?)?;
    }
    let mut units = fuse::schedule(&graph, max_operands);
    if let Some(repeated) = recompute::repeat(&graph, &units)? {
        (units, graph) = (fuse::schedule(&repeated, max_operands), repeated);
    }
    reserve(units.len(), BYTES_PER_KERNEL)?;
    Ok(post_layout::fuse(lower::lower(&graph, &units, targets), max_operands))
}
