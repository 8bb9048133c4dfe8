//! The traced values that outlive their trace: in handles that are still alive, and on the tape of
//! `backward`. They become outputs, and get their elements once the graph has run.

use std::sync::Arc;

use super::Trace;
use crate::autodiff::{self, BACKWARD, Node};
use crate::value::Data;
use crate::{Tensor, Value};

pub(super) struct Survivors {
    trace: u64,
    handles: Vec<Tensor>,
    steps: Vec<Arc<Node>>,
}

impl Survivors {
    pub fn of(trace: &Trace) -> Survivors {
        let handles = trace.live_handles();
        let values: Vec<Value> = handles.iter().filter_map(|handle| handle.stored().ok()).collect();
        let written = trace.states.iter().filter(|state| state.written);
        let roots = values.iter().chain(written.map(|state| &state.current));
        let steps = autodiff::ancestors(BACKWARD, roots, trace.id).into_values().collect();
        Survivors { trace: trace.id, handles, steps }
    }

    /// Calls `f` on each value that stands for a node, with that node.
    fn for_each(&self, mut f: impl FnMut(&mut Value, usize)) {
        let mut visit = |value: &mut Value| {
            let value = value.real_form_mut();
            if let Data::Traced { trace, node, .. } = value.data
                && trace == self.trace
            {
                f(value, node);
            }
        };
        self.handles.iter().for_each(|handle| handle.lock().iter_mut().for_each(&mut visit));
        self.steps.iter().for_each(|step| step.for_each_saved(&mut visit));
    }

    /// In order, and each once.
    pub fn nodes(&self) -> Vec<usize> {
        let mut nodes = Vec::new();
        self.for_each(|_, node| nodes.push(node));
        nodes.sort_unstable();
        nodes.dedup();
        nodes
    }

    /// Takes the `values` of its `nodes`.
    pub fn fill(self, nodes: &[usize], values: &[Value]) {
        self.for_each(|value, node| {
            if let Ok(at) = nodes.binary_search(&node) {
                *value = Value { history: value.history.take(), ..values[at].clone() };
            }
        });
        self.handles.iter().for_each(Tensor::settle);
    }
}
