//! How a body makes inputs of the values that it uses from outside.

use std::hash::BuildHasher;

use burnish_ir::Quantity;
use rustc_hash::{FxHashMap, FxHashSet};

use super::Trace;
use crate::Value;
use crate::graph::NodeOp;
use crate::value::Data;

#[derive(Default)]
pub(super) struct Captures {
    /// One for each input after the body's parameters.
    values: Vec<Value>,
    stand_ins: FxHashMap<Vec<u64>, Value>,
}

/// Numbers that tell `value` from every other that is alive.
fn identity(value: &Value) -> Vec<u64> {
    let mut key = match &value.data {
        Data::Buffer(buffer) => vec![0, std::sync::Arc::as_ptr(buffer).addr() as u64],
        Data::Splat(scalar) => vec![1, scalar.bits()],
        &Data::Traced { trace, node, stopped } => vec![2, trace, node as u64, stopped.into()],
        Data::Batched { level, all } => [vec![3, *level], identity(all)].concat(),
        Data::Complex(_) => unreachable!("only real forms are captured"),
    };
    let history = value.history.as_ref().map_or(0, |node| node.id);
    key.extend([history, value.dtype as u64, value.layout.offset as u64, value.rank() as u64]);
    key.extend(value.layout.axes().flat_map(|(size, stride)| [size as u64, stride as u64]));
    // Two free sizes may be equal in this call alone.
    let free = value.sizes().iter().filter(|size| size.is_free());
    key.extend(free.map(|&size| rustc_hash::FxBuildHasher.hash_one(Quantity::from(size))));
    key
}

impl Trace {
    pub fn for_body() -> Trace {
        let mut trace = Trace::new();
        (trace.captures, trace.keeps_names, trace.is_loop_body) =
            (Some(Captures::default()), true, true);
        trace
    }

    fn captures(&mut self) -> &mut Captures {
        self.captures.as_mut().expect("this is a body")
    }

    /// The value of each input after the parameters.
    pub fn captured(&self) -> &[Value] {
        self.captures.as_ref().map_or(&[], |captures| &captures.values)
    }

    pub fn take_captured(&mut self) -> Vec<Value> {
        std::mem::take(&mut self.captures().values)
    }

    /// An input for `value` that nothing else shares.
    pub(super) fn capture_anew(&mut self, value: Value) -> Value {
        let stand_in = self.contiguous_input(&value);
        self.captures().values.push(value);
        stand_in
    }

    pub(super) fn capture(&mut self, value: Value) -> Value {
        let key = identity(&value);
        if let Some(stand_in) = self.captures().stand_ins.get(&key) {
            return stand_in.clone();
        }
        let stand_in = self.capture_anew(value);
        self.captures().stand_ins.insert(key, stand_in.clone());
        stand_in
    }

    /// Whether no gradient can pass from a real value of this body to any outside it.
    /// `is_nested` tells whether that is a body too.
    pub fn is_constant(&self, value: &Value, is_nested: bool) -> bool {
        let captured = self.captured();
        let parameters = self.graph.inputs.len() - captured.len();
        let mut pending = match value.data {
            Data::Traced { node, stopped: false, .. } => vec![node],
            Data::Batched { .. } => return false,
            _ => return true,
        };
        let mut seen = FxHashSet::default();
        while let Some(node) = pending.pop().map(|index| &self.graph.nodes[index]) {
            match node.op {
                NodeOp::Stop => {}
                _ if node.has_several_results() => {
                    pending.extend(node.inputs.iter().filter(|&&it| seen.insert(it)))
                }
                _ if !node.dtype.is_float() => {}
                // A value of an outer body has no history yet, but may get one.
                NodeOp::Input(at) => match at.checked_sub(parameters).map(|at| &captured[at]) {
                    Some(outer) if outer.is_plain() && !is_nested => {}
                    _ => return false,
                },
                _ => pending.extend(node.inputs.iter().filter(|&&it| seen.insert(it))),
            }
        }
        true
    }

    /// The stand-in for a real value that belongs to a transform outside, or else the value.
    pub fn adopt(&mut self, value: Value) -> Value {
        let is_foreign = match value.data {
            Data::Traced { trace, .. } => trace != self.id,
            Data::Batched { level, .. } => level < self.id,
            _ => value.history.as_ref().is_some_and(|node| node.id < self.id),
        };
        if is_foreign { self.capture(value) } else { value }
    }
}
