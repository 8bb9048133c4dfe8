//! A compiled function: one program, or stages if it spans devices or has control flow or host calls.

use std::fmt;
use std::sync::Arc;

use burnish_ir::{DType, Device, Layout, Result};
use rustc_hash::FxHashMap;

use super::memory::Output;
use super::stages::{self, Draft, Origin};
use super::{DeviceProgram, Target};
use super::{Graph, NodeOp};
use crate::calls::Call;
use crate::{Value, eager};

pub(crate) enum Pipeline {
    Single(DeviceProgram),
    Staged {
        inputs: Vec<(DType, Layout)>,
        stages: Vec<Stage>,
        outputs: Vec<Origin>,
    },
    /// `tail` takes the same inputs and then the first outputs of `head`, and others share it.
    Chained {
        head: Box<Pipeline>,
        tail: Arc<Pipeline>,
        outputs: Vec<Origin>,
    },
}

pub(crate) struct Stage {
    work: Work,
    reads: Vec<Origin>,
    /// The results of earlier stages that nothing after this one needs.
    frees: Vec<(usize, usize)>,
}

enum Work {
    /// What it reads is moved to its device if it is elsewhere.
    Program(DeviceProgram),
    Call(Call),
    /// Its nodes have all been made in other stages.
    Nothing,
}

/// Whether a graph has a call, or a node on another device.
pub(super) fn needs_stages(graph: &Graph, device: Device) -> bool {
    graph.nodes.iter().any(|node| node.device != device || matches!(node.op, NodeOp::Call(_)))
}

impl Pipeline {
    pub(super) fn new(graph: Graph, targets: &[Target]) -> Result<Pipeline> {
        let device = graph.nodes.first().map_or(Device::CPU, |node| node.device);
        if !needs_stages(&graph, device) {
            return super::build(graph, targets, device).map(Pipeline::Single);
        }
        let (drafts, outputs) = stages::split(&graph, targets);
        let stage = |Draft { call, graph, device, targets, reads, .. }| {
            let work = match call {
                Some(call) => Work::Call(call),
                None if targets.is_empty() => Work::Nothing,
                None => Work::Program(super::build(graph, &targets, device)?),
            };
            Ok(Stage { work, reads, frees: Vec::new() })
        };
        let mut stages: Vec<Stage> = drafts.into_iter().map(stage).collect::<Result<_>>()?;
        let mut last_read = FxHashMap::default();
        for (index, stage) in stages.iter().enumerate() {
            last_read.extend(stage.reads.iter().map(|&origin| (origin, index)));
        }
        outputs.iter().for_each(|origin| _ = last_read.remove(origin));
        for (origin, reader) in last_read {
            if let Origin::Stage(stage, at) = origin {
                stages[reader].frees.push((stage, at));
            }
        }
        Ok(Pipeline::Staged { inputs: graph.inputs, stages, outputs })
    }

    /// The sum of `of_program` and `of_call` over the stages, but for a shared tail.
    fn total(&self, of_program: fn(&DeviceProgram) -> usize, of_call: fn(&Call) -> usize) -> usize {
        let of_stage = |stage: &Stage| match &stage.work {
            Work::Program(program) => of_program(program),
            Work::Call(call) => of_call(call),
            Work::Nothing => 0,
        };
        match self {
            Pipeline::Single(program) => of_program(program),
            Pipeline::Staged { stages, .. } => {
                stages.iter().map(of_stage).fold(0, usize::saturating_add)
            }
            Pipeline::Chained { head, .. } => head.total(of_program, of_call),
        }
    }

    /// The strides that an input must have.
    pub fn layout(&self, input: usize) -> &Layout {
        &self.inputs()[input].1
    }

    fn inputs(&self) -> &[(DType, Layout)] {
        match self {
            Pipeline::Single(DeviceProgram { inputs, .. }) | Pipeline::Staged { inputs, .. } => {
                inputs
            }
            Pipeline::Chained { head, .. } => head.inputs(),
        }
    }

    /// A dense layout for an output of `shape`: its own, if that is known and dense.
    pub fn likely_layout(&self, output: usize, shape: &[usize]) -> Layout {
        let made = match self {
            Pipeline::Single(program) => Some(&program.plan.outputs[output]),
            Pipeline::Staged { stages, outputs, .. } => match outputs[output] {
                Origin::Stage(stage, at) if let Work::Program(program) = &stages[stage].work => {
                    Some(&program.plan.outputs[at])
                }
                _ => None,
            },
            Pipeline::Chained { .. } => None,
        };
        match made {
            Some(Output::Stored(it)) if it.operand.layout.is_dense() => {
                Layout { offset: 0, ..it.operand.layout.clone() }
            }
            _ => Layout::contiguous(shape),
        }
    }

    /// Whether an output may be a view of `input`.
    pub fn passes_through(&self, input: usize) -> bool {
        match self {
            Pipeline::Single(program) => program.passes_through(input),
            Pipeline::Chained { head, tail, .. } => {
                head.passes_through(input) || tail.passes_through(input)
            }
            Pipeline::Staged { stages, .. } => {
                stages.iter().any(|Stage { work, reads, .. }| {
                    let at = reads.iter().position(|&read| read == Origin::Input(input));
                    at.is_some_and(|at| !matches!(work, Work::Program(p) if !p.passes_through(at)))
                })
            }
        }
    }

    pub fn work(&self) -> usize {
        let shared = if let Pipeline::Chained { tail, .. } = self { tail.work() } else { 0 };
        self.total(|program| program.work, |_| usize::MAX).saturating_add(shared)
    }

    pub fn retained_bytes(&self) -> usize {
        self.total(DeviceProgram::retained_bytes, Call::retained_bytes)
    }

    /// As [`DeviceProgram::run`].
    pub fn run(&self, inputs: &[&Value]) -> Result<Vec<Value>> {
        let (stages, outputs) = match self {
            Pipeline::Single(program) => return program.run(inputs),
            Pipeline::Staged { stages, outputs, .. } => (stages, outputs),
            Pipeline::Chained { head, tail, outputs } => {
                return run_chain([head, tail], inputs, outputs);
            }
        };
        fn find<'a>(
            inputs: &[&'a Value],
            results: &'a [Vec<Option<Value>>],
            origin: Origin,
        ) -> &'a Value {
            match origin {
                Origin::Input(at) => inputs[at],
                Origin::Stage(stage, at) => {
                    results[stage][at].as_ref().expect("it is still needed")
                }
            }
        }
        let mut results: Vec<Vec<_>> = Vec::with_capacity(stages.len());
        for Stage { work, reads, frees } in stages {
            let reads = || reads.iter().map(|&origin| find(inputs, &results, origin));
            let outputs = match work {
                Work::Nothing => Vec::new(),
                Work::Call(call) => call.run(reads().cloned().collect())?,
                Work::Program(program) => {
                    let prepare = |(x, (_, layout)): (&Value, &(DType, Layout))| {
                        let moved =
                            (x.device != program.device).then(|| x.transfer(program.device));
                        let moved = moved.transpose()?;
                        Ok(eager::fit(moved.as_ref().unwrap_or(x), layout)?.or(moved))
                    };
                    let made =
                        reads().zip(&program.inputs).map(prepare).collect::<Result<Vec<_>>>()?;
                    let reads =
                        reads().zip(&made).map(|(read, made)| made.as_ref().unwrap_or(read));
                    program.run(&reads.collect::<Vec<_>>())?
                }
            };
            results.push(outputs.into_iter().map(Some).collect());
            frees.iter().for_each(|&(stage, at)| results[stage][at] = None);
        }
        Ok(outputs.iter().map(|&origin| find(inputs, &results, origin).clone()).collect())
    }
}

fn run_chain(
    [head, tail]: [&Pipeline; 2],
    inputs: &[&Value],
    outputs: &[Origin],
) -> Result<Vec<Value>> {
    let mut first = head.run(inputs)?;
    for (x, (_, layout)) in first.iter_mut().zip(&tail.inputs()[inputs.len()..]) {
        if let Some(copy) = eager::fit(x, layout)? {
            *x = copy;
        }
    }
    let second = tail.run(&inputs.iter().copied().chain(&first).collect::<Vec<_>>())?;
    let output = |origin: &Origin| match *origin {
        Origin::Input(at) => inputs[at].clone(),
        Origin::Stage(stage, at) => [&first, &second][stage][at].clone(),
    };
    Ok(outputs.iter().map(output).collect())
}

impl fmt::Display for Pipeline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let stages = match self {
            Pipeline::Single(program) => return write!(f, "{program}"),
            Pipeline::Chained { head, tail, .. } => {
                return write!(f, "{head}\nthen, for all sizes:\n{tail}");
            }
            Pipeline::Staged { stages, .. } => stages,
        };
        let texts = stages.iter().filter_map(|stage| match &stage.work {
            Work::Program(program) => Some(format!(" on {}\n{program}", program.device)),
            Work::Call(call) => Some(format!(": {call}")),
            Work::Nothing => None,
        });
        let numbered = (1..).zip(texts).map(|(number, text)| format!("stage {number}{text}"));
        f.write_str(&numbered.collect::<Vec<_>>().join("\n"))
    }
}
