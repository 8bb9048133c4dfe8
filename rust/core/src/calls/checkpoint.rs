//! `checkpoint`: a function that keeps only its inputs, and runs again for its gradient.

use std::fmt;
use std::sync::Arc;

use burnish_ir::{Result, Size};

use super::tracer::Tracer;
use super::{Body, Call, CallKind, Callee, in_places};
use crate::autodiff::{self, MultiVjp};
use crate::{Value, scope};

struct Checkpoint {
    body: Body,
    /// Whether it stays a stage of its own under `jit`. The second run does, or the compiler would
    /// find the first one's values and keep them.
    apart: bool,
}

pub fn checkpoint(f: impl FnOnce() -> Result<Vec<Value>>) -> Result<Vec<Value>> {
    let mut tracer = Tracer::new(&[]).branch(|_| f())?;
    let (count, survivors) = (tracer.results(0).len(), tracer.keep_survivors());
    let mut results = call(tracer, &[], &[], false)?;
    for (handle, value) in survivors.iter().zip(results.split_off(count)) {
        scope::with(|context| handle.enter(context));
        handle.set(value)?;
    }
    Ok(results)
}

/// `f` of `given`, as a stage of its own.
pub(crate) fn apart(
    given: &[Value],
    f: impl FnOnce(&[Value]) -> Result<Vec<Value>>,
) -> Result<Vec<Value>> {
    traced(given, &[], true, f)
}

fn traced(
    given: &[Value],
    counters: &[usize],
    apart: bool,
    f: impl FnOnce(&[Value]) -> Result<Vec<Value>>,
) -> Result<Vec<Value>> {
    call(Tracer::new(given).branch(f)?, given, counters, apart)
}

fn call(tracer: Tracer, given: &[Value], counters: &[usize], apart: bool) -> Result<Vec<Value>> {
    tracer.finish(None, counters)?.call(&[], given, |[body]| {
        let results = body.outputs.clone();
        Call::new(Checkpoint { body, apart }, results)
    })
}

impl Callee for Checkpoint {
    fn kind(&self) -> CallKind {
        CallKind::Body
    }

    fn run(&self, mut inputs: Vec<Value>, _: &[Value]) -> Result<Vec<Value>> {
        self.body.run(&mut inputs)
    }

    fn spread(&self, batched: &[bool], _: usize) -> Vec<bool> {
        self.body.spread(batched)
    }

    fn batch(&self, size: Size, inputs: &[Value], batched: &[bool]) -> Result<Vec<Value>> {
        let body = &self.body;
        traced(inputs, &body.counters, self.apart, |inputs| {
            body.map(size, inputs, batched, &body.spread(batched))
        })
    }

    fn inlined(&self) -> Option<&Body> {
        (!self.apart).then_some(&self.body)
    }

    fn bodies(&self) -> &[Body] {
        std::slice::from_ref(&self.body)
    }

    fn with_bodies(&self, bodies: Vec<Body>) -> Arc<dyn Callee> {
        Arc::new(Checkpoint { body: super::only(bodies), ..*self })
    }
}

impl MultiVjp for Checkpoint {
    fn pull_back(
        &self,
        inputs: &[Value],
        _: &[Value],
        cotangents: &[Option<Value>],
        wanted: &[bool],
    ) -> Result<Vec<Option<Value>>> {
        let pull =
            |inputs: &[Value]| autodiff::pull(inputs, wanted, cotangents, |x| self.body.apply(x));
        Ok(in_places(wanted, apart(inputs, pull)?))
    }
}

impl fmt::Display for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "checkpoint{}", self.body)
    }
}
