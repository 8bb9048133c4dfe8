//! The programs of one function, found by the structure of its trace.
//!
//! A literal starts as a constant, which the compiler can fold. Once it has been seen to change, it
//! is an input.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use burnish_ir::{Device, Result, Scalar};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::structure::{self, Literal};
use crate::compiler::{self, Pipeline, Target};
use crate::graph::{Graph, Node};
use crate::{Value, eager};

/// This many structures are compiled as soon as they are seen, such as for training and evaluation.
/// Any more may never come again.
const TRUSTED: usize = 2;
/// How often a further structure is run uncompiled first, while there is room and once there is none.
const PATIENCE: [usize; 2] = [1, 8];

pub struct Programs {
    /// From the one used longest ago. An entry is taken out while it is worked on, so that the lock
    /// is never held while compiling.
    entries: Mutex<Vec<Entry>>,
    max_entries: usize,
    max_bytes: usize,
    compilations: AtomicUsize,
}

struct Entry {
    digest: u64,
    /// Without its constants.
    graph: Graph,
    targets: Vec<Target>,
    slots: Vec<Slot>,
    pipeline: Option<Arc<Pipeline>>,
    patience: usize,
    bytes: usize,
}

/// What becomes of one literal.
enum Slot {
    Constant(Literal),
    /// Numbers that have always been equal share an input. Inputs are numbered as they first occur.
    Input(usize),
}

/// How soon a trace has to be compiled.
#[derive(Clone, Copy, PartialEq)]
pub enum Urgency {
    /// It serves one call, so only a structure that recurs is worth it.
    Once,
    /// It may be replayed, so new types of inputs are worth it too.
    Replay,
    Now,
}

/// A way to get a graph's outputs from its inputs.
pub(super) enum Runner {
    Compiled {
        pipeline: Arc<Pipeline>,
        /// Its last inputs.
        literals: Vec<Value>,
    },
    /// One operation at a time.
    Eager(Graph),
}

impl Programs {
    pub fn new(max_entries: usize, max_bytes: usize) -> Programs {
        Programs { entries: Mutex::default(), max_entries, max_bytes, compilations: 0.into() }
    }

    pub fn compilations(&self) -> usize {
        self.compilations.load(Relaxed)
    }

    pub(super) fn runner(&self, graph: Graph, targets: Vec<Target>, by: Urgency) -> Result<Runner> {
        compiler::reserve(graph.nodes.len(), 3 * size_of::<Node>())?;
        let literals = structure::literals(&graph);
        let mut entry = self.take(&graph, targets, &literals, by);
        entry.regroup(&literals);
        let runner = if entry.pipeline.is_none() && entry.patience > 0 && by != Urgency::Now {
            entry.patience -= 1;
            Runner::Eager(graph.pruned())
        } else {
            self.compiled(&mut entry, graph, &literals)?
        };
        self.put(entry);
        Ok(runner)
    }

    /// The entry for `graph`, which is new unless it could be taken out.
    fn take(
        &self,
        graph: &Graph,
        targets: Vec<Target>,
        literals: &[Literal],
        by: Urgency,
    ) -> Entry {
        let (digest, mut entries) = (structure::digest(graph), self.entries.lock());
        let fits = |it: &Entry| {
            it.digest == digest && it.targets == targets && structure::same(&it.graph, graph)
        };
        if let Some(at) = entries.iter().rposition(fits) {
            return entries.remove(at);
        }
        let is_rival = |it: &&Entry| by == Urgency::Once || it.graph.inputs == graph.inputs;
        let patience = match entries.iter().filter(is_rival).count() < TRUSTED {
            true => 0,
            false => PATIENCE[usize::from(entries.len() >= self.max_entries)],
        };
        let slots = literals.iter().cloned().map(Slot::Constant).collect();
        let graph = Graph { constants: Vec::new(), ..graph.clone() };
        Entry { digest, graph, targets, slots, pipeline: None, patience, bytes: 0 }
    }

    fn put(&self, mut entry: Entry) {
        if entry.bytes == 0 {
            entry.bytes = entry.measure();
        }
        let mut entries = self.entries.lock();
        entries.push(entry);
        let mut bytes = 0;
        let fits = |it: &&Entry| {
            bytes += it.bytes;
            bytes <= self.max_bytes
        };
        let kept = entries.iter().rev().take(self.max_entries).take_while(fits).count().max(1);
        let count = entries.len() - kept;
        // They are dropped without the lock, since that may run host code.
        let evicted: Vec<Entry> = entries.drain(..count).collect();
        drop((entries, evicted));
    }

    fn compiled(&self, entry: &mut Entry, graph: Graph, literals: &[Literal]) -> Result<Runner> {
        let inputs = entry.inputs(literals);
        let first = graph.inputs.len();
        if entry.pipeline.is_none() {
            let source = |slot: &Slot| if let Slot::Input(at) = slot { Some(*at) } else { None };
            let sources: Vec<_> = entry.slots.iter().map(source).collect();
            let types: Vec<Value> = inputs.iter().map(|literal| literal.input_type()).collect();
            let graph = structure::lift(graph, &sources, &types)?;
            entry.pipeline = Some(Arc::new(compiler::compile(graph, &entry.targets)?));
            entry.bytes = 0;
            self.compilations.fetch_add(1, Relaxed);
        }
        let pipeline = entry.pipeline.clone().expect("set above");
        let input = |(at, literal): (usize, &Literal)| {
            let value = literal.to_input()?;
            let value = eager::fit(&value, pipeline.layout(at))?.unwrap_or(value);
            if pipeline.passes_through(at) { value.owned() } else { Ok(value) }
        };
        let literals = (first..).zip(inputs).map(input).collect::<Result<_>>()?;
        Ok(Runner::Compiled { pipeline, literals })
    }
}

impl Entry {
    /// The first of `literals` that goes to each input.
    fn inputs<'a>(&self, literals: &'a [Literal]) -> Vec<&'a Literal> {
        let mut inputs = Vec::new();
        for (slot, literal) in self.slots.iter().zip(literals) {
            if matches!(slot, Slot::Input(at) if *at == inputs.len()) {
                inputs.push(literal);
            }
        }
        inputs
    }

    /// Makes inputs of the literals that its program could not take, and then forgets that.
    fn regroup(&mut self, literals: &[Literal]) {
        let inputs = self.inputs(literals);
        let holds = |slot: &Slot, new: &Literal| match slot {
            Slot::Constant(old) => old.equals(new),
            Slot::Input(at) => std::ptr::eq(inputs[*at], new) || inputs[*at].equals(new),
        };
        if self.slots.iter().zip(literals).all(|(slot, new)| holds(slot, new)) {
            return;
        }
        #[derive(PartialEq, Eq, Hash)]
        enum Group {
            WasConstant([Scalar; 2], Device),
            WasInput(usize, Scalar),
            Array(usize),
        }
        let mut groups = FxHashMap::default();
        for (position, (slot, new)) in self.slots.iter_mut().zip(literals).enumerate() {
            let group = match (&*slot, new) {
                (Slot::Constant(old), _) if old.equals(new) => continue,
                (&Slot::Constant(Literal::Number(old, _)), &Literal::Number(new, device)) => {
                    Group::WasConstant([old, new], device)
                }
                (&Slot::Input(at), &Literal::Number(new, _)) => Group::WasInput(at, new),
                _ => Group::Array(position),
            };
            let next = groups.len();
            *slot = Slot::Input(*groups.entry(group).or_insert(next));
        }
        (self.pipeline, self.bytes) = (None, 0);
    }

    fn measure(&self) -> usize {
        let of_slot = |slot: &Slot| match slot {
            Slot::Constant(Literal::Array(x)) => x.numel() * x.dtype.size(),
            _ => size_of::<Slot>(),
        };
        // The program mostly holds the very arrays that the slots do.
        let program = self.pipeline.as_ref().map_or(0, |pipeline| pipeline.retained_bytes());
        program.max(self.slots.iter().map(of_slot).sum())
            + (self.graph.nodes.len() + 1) * size_of::<Node>()
    }
}
