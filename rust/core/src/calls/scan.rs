//! `scan`: a function applied along an axis, which carries values from turn to turn.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use burnish_ir::{
    Arg, Buffer, Executable, Fused, Layout, Op, Operand, Result, Size, Task, Tuple, Use, bail,
    check_shape, examples,
};

use super::tracer::{Tracer, check_types};
use super::{Body, Call, CallKind, Callee, typed, widened};
use crate::autodiff::{self, MultiVjp};
use crate::graph::{Resize, resize};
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
    /// Whether the last outputs of a turn are the values carried into it, which a gradient needs.
    saves: bool,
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
    turns.traced(&[init, xs].concat(), &[], false, f)
}

impl Turns {
    fn sequences(self) -> std::ops::Range<usize> {
        self.carries..self.carries + self.sequences
    }

    fn traced(
        self,
        given: &[Value],
        counters: &[usize],
        saves: bool,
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
            Call::new(Scan { body, turns: Turns { carries, ..self }, saves }, results)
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
        let stacks = results[carries..].iter().map(Stack::new).collect::<Result<Vec<_>>>()?;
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
        let stacked = |(stack, like): (Option<Stack>, &Value)| match stack {
            Some(Stack { buffer, .. }) => Value::new(
                Data::Buffer(buffer),
                like.dtype,
                Layout::contiguous(like.shape()),
                like.device,
            ),
            None => like.clone(),
        };
        inputs.truncate(carries);
        inputs.extend(stacks.into_iter().zip(&results[carries..]).map(stacked));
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
        let mut results = self.turns.traced(&given, &self.body.counters, false, map)?;
        for at in (self.turns.carries..results.len()).filter(|&at| whole[at]) {
            results[at] = ops::swapaxes(&results[at], 0, 1)?;
        }
        Ok(results)
    }

    fn instead(&self, inputs: &[Value], is_recorded: bool) -> Result<Option<Vec<Value>>> {
        if self.saves || !is_recorded {
            return Ok(None);
        }
        // A number stands for a carry that is only written to, whose every version would be kept.
        let reads = self.body.reads();
        let saving = |given: &[Value]| {
            let saved =
                |(x, &is_read): (&Value, _)| if is_read { x.clone() } else { typed(x, &[]) };
            let saved = given[..self.turns.carries].iter().zip(&reads).map(saved);
            Ok(self.body.apply(given)?.into_iter().chain(saved).collect())
        };
        let mut results = self.turns.traced(inputs, &self.body.counters, true, saving)?;
        results.truncate(self.body.outputs.len());
        Ok(Some(results))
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

/// A scan the other way, each turn of which runs the body again and pulls back through it. It
/// carries the cotangents of the carried floats, and the sums of those of the constants.
impl MultiVjp for Scan {
    fn pull_back(
        &self,
        inputs: &[Value],
        outputs: &[Value],
        cotangents: &[Option<Value>],
        wanted: &[bool],
    ) -> Result<Vec<Option<Value>>> {
        let (carries, sequences) = (self.turns.carries, self.turns.sequences());
        let floats: Vec<usize> = (0..carries).filter(|&at| inputs[at].dtype.is_float()).collect();
        let sliced: Vec<usize> = sequences.clone().filter(|&at| wanted[at]).collect();
        let summed: Vec<usize> = (sequences.end..inputs.len()).filter(|&at| wanted[at]).collect();
        let seeded: Vec<usize> =
            (carries..outputs.len()).filter(|&at| cotangents[at].is_some()).collect();
        let cotangent =
            |&at: &usize| cotangents[at].clone().unwrap_or_else(|| ops::zeros_like(&outputs[at]));

        let mut given: Vec<Value> = floats.iter().map(cotangent).collect();
        // Sums of 16-bit floats are kept in float32, where small terms still count.
        let wide_zeros = |x: &Value| Value::zeros(x.sizes(), x.dtype.widened(), x.device);
        given.extend(summed.iter().map(|&at| wide_zeros(&inputs[at])));
        let turns = Turns {
            carries: given.len(),
            sequences: seeded.len() + sequences.end,
            reverse: !self.turns.reverse,
            ..self.turns
        };
        given.extend(seeded.iter().map(cotangent));
        given.extend_from_slice(&outputs[outputs.len() - carries..]);
        given.extend_from_slice(&inputs[carries..]);

        let results = turns.traced(&given, &[], false, |given| {
            let (carried, rest) = given.split_at(floats.len());
            let (sums, rest) = rest.split_at(summed.len());
            let (seeds, saved) = rest.split_at(seeded.len());
            let restored = |(saved, like): (&Value, &Value)| match saved.same_type(like) {
                true => saved.clone(),
                false => like.clone(),
            };
            let inputs: Vec<Value> = saved.iter().zip(&self.body.inputs).map(restored).collect();
            let mut cotangents = vec![None; outputs.len()];
            for (&at, cotangent) in floats.iter().zip(carried).chain(seeded.iter().zip(seeds)) {
                cotangents[at] = Some(cotangent.clone());
            }
            let is_wanted =
                |at: usize| if at < carries { inputs[at].dtype.is_float() } else { wanted[at] };
            let wanted: Vec<bool> = (0..inputs.len()).map(is_wanted).collect();
            let turn = |inputs: &[Value]| self.body.apply(inputs);
            let gradients = autodiff::pull_onto(sums, &inputs, &wanted, &cotangents, turn)?;
            let (carried, rest) = gradients.split_at(floats.len());
            let (slices, sums) = rest.split_at(sliced.len());
            Ok([carried, sums, slices].concat())
        })?;
        let mut gradients = vec![None; inputs.len()];
        for (&at, gradient) in floats.iter().chain(&summed).chain(&sliced).zip(results) {
            gradients[at] = Some(gradient.cast(inputs[at].dtype)?);
        }
        Ok(gradients)
    }
}

impl fmt::Display for Scan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "scan of {} turns{}", self.turns.length, self.body)
    }
}
