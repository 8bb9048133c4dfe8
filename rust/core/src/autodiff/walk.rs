//! Walking history backwards.

use std::collections::BTreeMap;
use std::sync::Arc;

use burnish_ir::{Result, bail};
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use super::tape::{self, Kind, Node, Step};
use crate::Value;
use crate::ops::{self, Derivative};

fn node_on(value: &Value, tape: u64) -> Option<&Arc<Node>> {
    value.history.as_ref().filter(|node| node.is_on(tape))
}

/// The cotangent so far of each result of a node.
type Sums = SmallVec<[Option<Value>; 1]>;

struct Pending {
    tape: u64,
    by_id: BTreeMap<u64, (Arc<Node>, Sums)>,
}

impl Pending {
    /// Adds to the cotangent of one result of the node of `value`, if that is on the tape.
    fn add(&mut self, value: &Value, result: usize, cotangent: Value) -> Result<()> {
        let Some(node) = node_on(value, self.tape) else { return Ok(()) };
        let (_, sums) = self.by_id.entry(node.id).or_insert_with(|| (node.clone(), Sums::new()));
        sums.resize(sums.len().max(result + 1), None);
        sums[result] = Some(match &sums[result] {
            Some(sum) => sum.add(&cotangent)?,
            None => cotangent,
        });
        Ok(())
    }
}

/// Carries each seed's cotangent back along `tape`, and gives the sums at the nodes where it
/// begins.
pub(super) fn walk(tape: u64, seeds: Vec<(&Value, Value)>) -> Result<FxHashMap<u64, Value>> {
    let mut pending = Pending { tape, by_id: BTreeMap::new() };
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
        let mut only = || sums[0].take().expect("a node with one result is reached through it");
        let gradients = match kind {
            Kind::Identity if wanted.is_empty() || !wanted[0] => {
                found.insert(id, only());
                continue;
            }
            Kind::Identity => vec![Some(only())],
            Kind::Part(index) => {
                let cotangent = only();
                pending.add(&inputs[0], index, cotangent.clone())?;
                vec![None, Some(cotangent)]
            }
            Kind::Prim(prim, output) => {
                let output = Value { history: Some(node), ..output };
                let d = Derivative { inputs: &inputs, output: &output, cotangent: &only() };
                ops::pull_back(&prim, &d, &wanted)?
            }
            Kind::Joint(joint, outputs) => {
                sums.resize(outputs.len(), None);
                joint.pull_back(&inputs, &tape::parts(&node, &outputs), &sums, &wanted)?
            }
        };
        for (input, gradient) in inputs.iter().zip(gradients) {
            if let Some(gradient) = gradient {
                debug_assert!(gradient.same_type(input), "a rule gave {gradient} for {input}");
                pending.add(input, 0, gradient)?;
            }
        }
    }
    Ok(found)
}

/// Frees what `loss` was computed from, bar the leaves and what another tape is on.
pub(super) fn consume(tape: u64, loss: &Value) {
    let mut pending: Vec<Arc<Node>> = node_on(loss, tape).into_iter().cloned().collect();
    let mut seen = FxHashSet::default();
    while let Some(node) = pending.pop() {
        let mut step = node.step.lock();
        let inputs = step.iter().flat_map(|step| &step.inputs);
        let parents = inputs.filter_map(|input| node_on(input, tape));
        pending.extend(parents.filter(|parent| seen.insert(parent.id)).cloned());
        let computes = step.as_ref().is_some_and(|step| !matches!(step.kind, Kind::Identity));
        if node.tapes[..] == [tape] && computes {
            *step = None;
        }
    }
}
