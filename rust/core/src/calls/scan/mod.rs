//! `scan`: a function applied along an axis, which carries values from turn to turn.

mod gradient;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use burnish_ir::{
    Arg, Buffer, Executable, Fused, Layout, Op, Operand, Result, Size, Task, Tuple, Use, bail,
    check_shape, examples,
};

use super::tracer::{Tracer, check_types};
use super::{Body, Call, CallKind, Callee, typed, widened};
use crate::graph::{Graph, NodeOp, Resize, resize};
use crate::interrupt::Watch;
use crate::value::Data;
use crate::{Value, compiler, device, ops};

/// A scan ends by itself, so a program that handles Ctrl-C can usually wait for that.
const PATIENCE: Duration = Duration::from_secs(1);

/// Its inputs are the carried values, the sequences, and constants. Its results are the carried
/// values, and the stacked outputs of the turns.
struct Scan {
    body: Body,
    turns: Turns,
    /// For a gradient, the last outputs of a turn are this many of its products, and then the values
    /// carried into it.
    saved_products: Option<usize>,
}

#[derive(Clone, Copy)]
struct Turns {
    carries: usize,
    sequences: usize,
    length: Size,
    reverse: bool,
}

/// `f` gets the carried values and then a slice of each of `xs`, and returns the next carried
/// values and then its outputs.
pub fn scan(
    init: &[Value],
    xs: &[Value],
    length: Option<Size>,
    reverse: bool,
    f: impl FnOnce(&[Value]) -> Result<Vec<Value>>,
) -> Result<Vec<Value>> {
    if xs.iter().any(|x| x.rank() == 0) {
        bail!(Shape, "each tensor in `xs` needs a first axis to go along, and one has no axes");
    }
    let lengths: Vec<Size> = length.into_iter().chain(xs.iter().map(|x| x.sizes()[0])).collect();
    let Some(&length) = lengths.first() else {
        bail!(Argument, "`xs` holds no tensor, so `length` has to be given");
    };
    if lengths.iter().any(|&other| other != length) {
        bail!(Shape, "`length` and the first axes of `xs` must agree, got {}", Tuple(&lengths));
    }
    let turns = Turns { carries: init.len(), sequences: xs.len(), length, reverse };
    turns.traced(&[init, xs].concat(), &[], None, f)
}

impl Turns {
    fn sequences(self) -> std::ops::Range<usize> {
        self.carries..self.carries + self.sequences
    }

    fn traced(
        self,
        given: &[Value],
        counters: &[usize],
        saved_products: Option<usize>,
        f: impl FnOnce(&[Value]) -> Result<Vec<Value>>,
    ) -> Result<Vec<Value>> {
        let in_a_turn = |(at, x): (usize, &Value)| {
            typed(x, &x.sizes()[self.sequences().contains(&at).into()..])
        };
        let tracer =
            Tracer::new(&given.iter().enumerate().map(in_a_turn).collect::<Vec<_>>()).branch(f)?;
        let roles = ["the initial carry", "the carry that the function returns"];
        check_types(&given[..self.carries], tracer.results(0), roles)?;
        for output in &tracer.results(0)[self.carries..] {
            check_shape(&examples(&[&[self.length], output.real_form().sizes()].concat()))?;
        }
        tracer.finish(Some(self.carries), counters)?.call(&[], given, |[body]: [Body; 1]| {
            let carries = body.carried.expect("it is a loop");
            let result = |(at, y): (usize, &Value)| match at < carries {
                true => y.clone(),
                false => typed(y, &[&[self.length], y.sizes()].concat()),
            };
            let results: Vec<Value> = body.outputs.iter().enumerate().map(result).collect();
            Call::new(Scan { body, turns: Turns { carries, ..self }, saved_products }, results)
        })
    }
}

/// A result that is filled one turn at a time.
struct Stack {
    buffer: Buffer,
    copy: Box<dyn Executable>,
}

impl Stack {
    /// `None` for an empty result.
    fn new(like: &Value) -> Result<Option<Stack>> {
        if like.numel() == 0 {
            return Ok(None);
        }
        let (dtype, row) = (like.dtype, [like.numel() / like.shape()[0]]);
        let uses =
            |slot| vec![Use { slot, operand: Operand { dtype, layout: Layout::contiguous(&row) } }];
        let task = Task {
            op: Op::Fused(Fused::copy(&row, dtype, dtype)),
            inputs: uses(0),
            outputs: uses(1),
        };
        let buffer = device::backend(like.device)?.allocate(like.numel() * dtype.size())?;
        Ok(Some(Stack { buffer, copy: compiler::prepare(like.device, vec![task], &[None; 2])? }))
    }

    fn put(&self, turn: usize, row: &Value) -> Result<()> {
        let Data::Buffer(source) = &row.data else { unreachable!("a loop stores its outputs") };
        let from = Arg { buffer: source, offset: row.layout.offset };
        let to = Arg { buffer: &self.buffer, offset: (turn * row.numel()) as isize };
        // SAFETY: a loop's outputs are contiguous, and nobody else has the stack's buffer yet.
        unsafe { self.copy.run(&[Some(from), Some(to)]) }
    }
}

impl Callee for Scan {
    fn kind(&self) -> CallKind {
        let Turns { carries, sequences, length, reverse } = self.turns;
        CallKind::Scan { carries, sequences, length, reverse }
    }

    fn run(&self, mut inputs: Vec<Value>, results: &[Value]) -> Result<Vec<Value>> {
        let (Turns { carries, reverse, .. }, length) = (self.turns, self.turns.length.fixed());
        // An output that is a sequence's slice, or an earlier output, needs no stack of its own.
        let Graph { nodes, outputs, .. } = &*self.body.graph;
        let sequence = |at: usize| match nodes[outputs[at]].op {
            NodeOp::Input(input) if self.turns.sequences().contains(&input) => {
                Some(input - carries)
            }
            _ => None,
        };
        let earlier = |at: usize| (carries..at).find(|&other| outputs[other] == outputs[at]);
        let stack = |at: usize| match sequence(at).or(earlier(at)) {
            Some(_) => Ok(None),
            None => Stack::new(&results[at]),
        };
        let stacks = (carries..results.len()).map(stack).collect::<Result<Vec<_>>>()?;
        let (sequences, mut watch) =
            (inputs[self.turns.sequences()].to_vec(), Watch::after(PATIENCE));
        for turn in (0..length).map(|turn| if reverse { length - 1 - turn } else { turn }) {
            watch.check()?;
            for (slice, all) in inputs[self.turns.sequences()].iter_mut().zip(&sequences) {
                let Layout { shape, strides, offset } = &all.layout;
                let offset = offset + turn as isize * strides[0];
                let layout =
                    Layout { shape: shape[1..].into(), strides: strides[1..].into(), offset };
                *slice = Value::new(all.data.clone(), all.dtype, layout, all.device);
            }
            let mut outputs = self.body.run(&mut inputs)?;
            for (stack, row) in stacks.iter().zip(outputs.drain(carries..)) {
                stack.iter().try_for_each(|stack| stack.put(turn, &row))?;
            }
            inputs.splice(..carries, outputs);
        }
        inputs.truncate(carries);
        for (at, stack) in (carries..).zip(stacks) {
            let like = &results[at];
            inputs.push(match (stack, sequence(at), earlier(at)) {
                (Some(Stack { buffer, .. }), ..) => {
                    let layout = Layout::contiguous(like.shape());
                    Value::new(Data::Buffer(buffer), like.dtype, layout, like.device)
                }
                (_, Some(sequence), _) => sequences[sequence].clone(),
                (_, _, Some(earlier)) => inputs[earlier].clone(),
                _ => like.clone(),
            });
        }
        Ok(inputs)
    }

    fn spread(&self, batched: &[bool], _: usize) -> Vec<bool> {
        let (flags, carries) = (self.body.spread_over_turns(batched), self.turns.carries);
        [&flags[..carries], &self.body.spread(&flags)[carries..]].concat()
    }

    fn batch(&self, size: Size, inputs: &[Value], batched: &[bool]) -> Result<Vec<Value>> {
        let (flags, whole) = (self.body.spread_over_turns(batched), self.spread(batched, 0));
        // A scan goes along the first axis, so the examples take the second.
        let mut given = widened(size, inputs, batched, &flags)?;
        for at in self.turns.sequences().filter(|&at| flags[at]) {
            given[at] = ops::swapaxes(&given[at], 0, 1)?;
        }
        let map = |given: &[Value]| self.body.map(size, given, &flags, &whole);
        let mut results = self.turns.traced(&given, &self.body.counters, None, map)?;
        for at in (self.turns.carries..results.len()).filter(|&at| whole[at]) {
            results[at] = ops::swapaxes(&results[at], 0, 1)?;
        }
        Ok(results)
    }

    fn instead(&self, inputs: &[Value], is_recorded: bool) -> Result<Option<Vec<Value>>> {
        (is_recorded && self.saved_products.is_none())
            .then(|| self.opened().saving(inputs))
            .transpose()
    }

    fn bodies(&self) -> &[Body] {
        std::slice::from_ref(&self.body)
    }

    fn with_bodies(&self, bodies: Vec<Body>) -> Arc<dyn Callee> {
        Arc::new(Scan { body: super::only(bodies), ..*self })
    }

    fn resized(&self, bodies: Vec<Body>, by: Resize) -> Result<Arc<dyn Callee>> {
        let turns = Turns { length: resize(self.turns.length, by)?, ..self.turns };
        Ok(Arc::new(Scan { body: super::only(bodies), turns, ..*self }))
    }
}

impl fmt::Display for Scan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "scan of {} turns{}", self.turns.length, self.body)
    }
}
