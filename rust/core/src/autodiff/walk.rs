//! Walking history backwards.

use std::collections::BTreeMap;
use std::sync::Arc;

use burnish_ir::{Prim, Result, Scatter, View, bail};
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use super::sum::Sum;
use super::tape::{self, Kind, Node, Step};
use crate::Value;
use crate::ops::{self, Derivative};

fn node_on(value: &Value, tape: u64) -> Option<&Arc<Node>> {
    value.history.as_ref().filter(|node| node.is_on(tape))
}

/// The cotangent so far of each result of a node.
type Sums = SmallVec<[Option<Sum>; 1]>;

struct Pending {
    tape: u64,
    by_id: BTreeMap<u64, (Arc<Node>, Sums)>,
}

impl Pending {
    /// The sum for one result of the node of `value`, if that is on the tape.
    fn sum(&mut self, value: &Value, result: usize) -> Option<&mut Sum> {
        let node = node_on(value, self.tape)?;
        let (_, sums) = self.by_id.entry(node.id).or_insert_with(|| (node.clone(), Sums::new()));
        sums.resize_with(sums.len().max(result + 1), || None);
        Some(sums[result].get_or_insert_with(|| Sum::new(value, None)))
    }

    fn add(&mut self, value: &Value, result: usize, cotangent: Value) -> Result<()> {
        self.sum(value, result).map_or(Ok(()), |sum| sum.add(cotangent))
    }
}

/// Carries each seed's cotangent back along `tape`, and gives the sums at the nodes where it
/// begins. A sum that has one of `starts` is not rounded to 16 bits, and none is unless it `rounds`.
pub(super) fn walk(
    tape: u64,
    seeds: Vec<(&Value, Value)>,
    starts: Vec<(Arc<Node>, Sum)>,
    rounds: bool,
) -> Result<FxHashMap<u64, Value>> {
    let started: FxHashSet<u64> = starts.iter().map(|(node, _)| node.id).collect();
    let entry = |(node, sum): (Arc<Node>, Sum)| (node.id, (node, Sums::from_buf([Some(sum)])));
    let mut pending = Pending { tape, by_id: starts.into_iter().map(entry).collect() };
    for (output, cotangent) in seeds {
        pending.add(output, 0, cotangent)?;
    }

    let mut found = FxHashMap::default();
    // The latest node has no reader left, so its sums are complete.
    while let Some((id, (node, mut sums))) = pending.by_id.pop_last() {
        let Some(Step { kind, inputs }) = node.step.lock().clone() else {
            bail!(
                Trace,
                "an earlier `backward` has consumed part of this tensor's history; compute it \
                 again, or add the losses up and call `backward` once"
            );
        };
        let wanted: Vec<bool> = inputs.iter().map(|input| node_on(input, tape).is_some()).collect();
        let is_started = |input| node_on(input, tape).is_some_and(|it| started.contains(&it.id));
        let mut only = || sums[0].take().expect("a node with one result is reached through it");
        let gradients = match kind {
            Kind::Identity => {
                match wanted.iter().position(|&wanted| wanted) {
                    Some(at) => pending.add(&inputs[at], 0, only().finish()?)?,
                    None if !rounds || started.contains(&id) => {
                        _ = found.insert(id, only().unrounded()?)
                    }
                    None => _ = found.insert(id, only().finish()?),
                }
                continue;
            }
            Kind::Cut => bail!(
                Trace,
                "the gradient cannot follow a tensor that another thread computed from what is \
                 being differentiated; do that work on this thread, or say that it is a constant \
                 with bn.stop_gradient"
            ),
            Kind::Part(index) => {
                let cotangent = only().finish()?;
                pending.add(&inputs[0], index, cotangent.clone())?;
                vec![None, Some(cotangent)]
            }
            Kind::Prim(Prim::View(View::Slice(region)), output)
                if ops::is_small_part(&output, &inputs[0]) =>
            {
                let cotangent = only().finish()?;
                if let Some(sum) = pending.sum(&inputs[0], 0) {
                    sum.add_in(region, cotangent)?;
                }
                continue;
            }
            // A loop's sum is updated in place, at the cost of the rows that a turn has read.
            Kind::Prim(Prim::Gather { axis, rule }, output)
                if is_started(&inputs[0])
                    || ops::is_small_part(&output, &inputs[0])
                        && pending.sum(&inputs[0], 0).is_some_and(Sum::note_gather) =>
            {
                let sum = pending.sum(&inputs[0], 0).expect("it is on the tape");
                sum.add_at(Scatter { axis, rule, adds: true }, &inputs[1], &only().finish()?)?;
                continue;
            }
            Kind::Prim(Prim::Update(region), _) => {
                let (mut sum, [old, new]) = (only(), [&inputs[0], &inputs[1]]);
                let part = ops::is_small_part(new, old).then(|| sum.take_out(&region, new));
                match part.transpose()?.flatten() {
                    Some(part) => {
                        pending.sum(old, 0).map_or(Ok(()), |earlier| earlier.merge(sum))?;
                        vec![None, Some(part).filter(|_| wanted[1])]
                    }
                    None => ops::update_derivative(&region, sum.finish()?, new, &wanted)?,
                }
            }
            Kind::Prim(Prim::Scatter(how @ Scatter { adds: false, .. }), _)
                if wanted[0]
                    && inputs[1].sizes()[how.axis].is(1)
                    && ops::is_small_part(&inputs[2], &inputs[0]) =>
            {
                let mut sum = only();
                let part = sum.take_out_at(how, &inputs[1])?;
                pending.sum(&inputs[0], 0).expect("it is on the tape").merge(sum)?;
                vec![None, None, Some(part).filter(|_| wanted[2])]
            }
            Kind::Prim(prim, output) => {
                let outputs = &[Value { history: Some(node), ..output }];
                let d =
                    Derivative { inputs: &inputs, outputs, cotangents: &[Some(only().finish()?)] };
                ops::pull_back(&prim, &d, &wanted)?
            }
            Kind::MultiVjp(vjp, outputs) => {
                sums.resize_with(outputs.len(), || None);
                let cotangents = sums.into_iter().map(|sum| sum.map(Sum::finish).transpose());
                let cotangents = cotangents.collect::<Result<Vec<_>>>()?;
                vjp.pull_back(&inputs, &tape::parts(&node, &outputs), &cotangents, &wanted)?
            }
        };
        for (input, gradient) in inputs.iter().zip(gradients) {
            if let Some(gradient) = gradient {
                debug_assert_eq!(
                    gradient.layout.shape, input.layout.shape,
                    "a rule's shape is wrong"
                );
                pending.add(input, 0, gradient)?;
            }
        }
    }
    Ok(found)
}

/// The nodes on `tape` that `values` were computed from, of those made after `since`.
pub(crate) fn ancestors<'a>(
    tape: u64,
    values: impl IntoIterator<Item = &'a Value>,
    since: u64,
) -> FxHashMap<u64, Arc<Node>> {
    let own = values.into_iter().filter_map(|value| node_on(value.real_form(), tape));
    let (mut pending, mut found) = (own.cloned().collect::<Vec<_>>(), FxHashMap::default());
    while let Some(node) = pending.pop() {
        if node.id > since && found.insert(node.id, node.clone()).is_none() {
            let step = node.step.lock();
            let inputs = step.iter().flat_map(|step| &step.inputs);
            pending.extend(inputs.filter_map(|input| node_on(input, tape)).cloned());
        }
    }
    found
}

/// The ids of the nodes on `tape` that `values` depend on. Unlike [`ancestors`], it tells apart the
/// results of an operation that has several.
pub(super) fn reached<'a>(
    tape: u64,
    values: impl IntoIterator<Item = &'a Value>,
) -> FxHashSet<u64> {
    type Marks = BTreeMap<u64, (Arc<Node>, SmallVec<[usize; 2]>)>;
    let mark = |pending: &mut Marks, value: &Value, result: usize| {
        if let Some(node) = node_on(value, tape) {
            pending
                .entry(node.id)
                .or_insert_with(|| (node.clone(), SmallVec::new()))
                .1
                .push(result);
        }
    };
    let (mut pending, mut found) = (Marks::new(), FxHashSet::default());
    values.into_iter().for_each(|value| mark(&mut pending, value, 0));
    while let Some((id, (node, results))) = pending.pop_last() {
        found.insert(id);
        let step = node.step.lock();
        let Some(Step { kind, inputs }) = &*step else { continue };
        let (sources, first) = match kind {
            Kind::MultiVjp(vjp, outputs) => {
                let mut given = vec![false; outputs.len()];
                results.iter().for_each(|&result| given[result] = true);
                (vjp.sources(&given), 0)
            }
            &Kind::Part(result) => (None, result),
            Kind::Identity | Kind::Cut | Kind::Prim(..) => (None, 0),
        };
        for (at, input) in inputs.iter().enumerate() {
            if sources.as_ref().is_none_or(|sources| sources[at]) {
                mark(&mut pending, input, if at == 0 { first } else { 0 });
            }
        }
    }
    found
}

/// Frees what `loss` was computed from, bar the leaves and what another tape is on.
pub(super) fn consume(tape: u64, loss: &Value) {
    for node in ancestors(tape, [loss], 0).into_values() {
        let mut step = node.step.lock();
        let computes = step.as_ref().is_some_and(|step| !matches!(step.kind, Kind::Identity));
        if node.tapes[..] == [tape] && computes {
            *step = None;
        }
    }
}
