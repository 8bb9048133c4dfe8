//! `while_loop`: a function applied for as long as a condition holds.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use burnish_ir::{Result, Size, bail};

use super::cond::{any, merge, only_active, predicate};
use super::tracer::{Tracer, check_types};
use super::{Body, Call, CallKind, Callee, widened};
use crate::Value;
use crate::autodiff::MultiVjp;
use crate::interrupt::Watch;

/// The first thing that its body carries is whether to go on.
struct While(Body);

pub fn while_loop(
    init: &[Value],
    test: impl Fn(&[Value]) -> Result<Value>,
    step: impl FnOnce(&[Value]) -> Result<Vec<Value>>,
) -> Result<Vec<Value>> {
    let given = [&[predicate(&test(init)?)?], init].concat();
    let results = traced(&given, given.len(), &[], |carry| {
        let next = step(&carry[1..])?;
        check_types(init, &next, ["the initial value", "what the body returns"])?;
        Ok([vec![predicate(&test(&next)?)?.to_device(carry[0].device)?], next].concat())
    });
    Ok(results?.split_off(1))
}

fn traced(
    given: &[Value],
    carries: usize,
    counters: &[usize],
    f: impl FnOnce(&[Value]) -> Result<Vec<Value>>,
) -> Result<Vec<Value>> {
    Tracer::new(given).branch(f)?.finish(Some(carries), counters)?.call(&[], given, |[body]| {
        let results = body.outputs.clone();
        Call::new(While(body), results)
    })
}

impl While {
    /// Which inputs differ between examples in some turn.
    fn varying(&self, batched: &[bool]) -> Vec<bool> {
        let (body, mut flags) = (&self.0, self.0.spread_over_turns(batched));
        if flags[0] {
            (0..body.outputs.len()).for_each(|at| flags[at] |= !body.counters.contains(&at));
        }
        flags
    }
}

impl Callee for While {
    fn kind(&self) -> CallKind {
        CallKind::While
    }

    fn run(&self, mut inputs: Vec<Value>, results: &[Value]) -> Result<Vec<Value>> {
        let mut watch = Watch::after(Duration::ZERO);
        while !inputs[0].item()?.is_zero() {
            watch.check()?;
            let next = self.0.run(&mut inputs)?;
            inputs.splice(..results.len(), next);
        }
        inputs.truncate(results.len());
        Ok(inputs)
    }

    fn spread(&self, batched: &[bool], results: usize) -> Vec<bool> {
        self.varying(batched)[..results].to_vec()
    }

    fn batch(&self, size: Size, inputs: &[Value], batched: &[bool]) -> Result<Vec<Value>> {
        let (body, flags, carries) = (&self.0, self.varying(batched), self.0.outputs.len());
        let given = widened(size, inputs, batched, &flags)?;
        let map = |given: &[Value]| body.map(size, given, &flags, &flags[..carries]);
        if !flags[0] {
            return traced(&given, carries, &body.counters, map);
        }
        // It goes on while any example does. Those that have finished keep their values.
        let given = [vec![any(&given[0])?], given].concat();
        let counters: Vec<usize> = body.counters.iter().map(|at| at + 1).collect();
        let results = traced(&given, carries + 1, &counters, |given| {
            let (active, old) = (&given[1], &given[1..]);
            let mut next = map(&only_active(active, old, &flags)?)?;
            for at in (0..carries).filter(|&at| flags[at]) {
                next[at] = merge(active, &next[at], &old[at])?;
            }
            Ok([vec![any(&next[0])?], next].concat())
        });
        Ok(results?.split_off(1))
    }

    fn bodies(&self) -> &[Body] {
        std::slice::from_ref(&self.0)
    }

    fn with_bodies(&self, bodies: Vec<Body>) -> Arc<dyn Callee> {
        Arc::new(While(super::only(bodies)))
    }
}

impl MultiVjp for While {
    fn pull_back(
        &self,
        _: &[Value],
        _: &[Value],
        _: &[Option<Value>],
        _: &[bool],
    ) -> Result<Vec<Option<Value>>> {
        bail!(
            Trace,
            "while_loop cannot be differentiated, since it keeps nothing of its turns; use bn.scan \
             with a fixed length, give it a custom_vjp, or apply bn.stop_gradient to its result"
        )
    }
}

impl fmt::Display for While {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "while_loop{}", self.0)
    }
}
