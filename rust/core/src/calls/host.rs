//! Calls from a compiled program back into the host language, as for a collective.

use std::fmt;

use burnish_ir::{Result, Size, bail};

use super::{Call, CallKind, Callee, typed};
use crate::autodiff::MultiVjp;
use crate::{Value, eager, scope, tensor};

type Function = Box<dyn Fn(&[Value]) -> Result<Vec<Value>> + Send + Sync>;

struct Host {
    name: String,
    function: Function,
}

/// `function` of `inputs`, now or at each replay, which gives results of the types of `like`. The
/// compiler drops a call whose results are unused, and orders calls only by their data.
pub fn host_call(
    name: String,
    function: Function,
    inputs: &[Value],
    like: &[Value],
) -> Result<Vec<Value>> {
    if let Some(complex) = inputs.iter().chain(like).find(|x| x.dtype.is_complex()) {
        bail!(DType, "{name} takes real values, got {}", complex.dtype; got = complex.dtype);
    }
    if scope::is_tracing() {
        tensor::let_waiters_yield();
    }
    let results: Vec<Value> = like.iter().map(|like| typed(like, like.sizes())).collect();
    Call::new(Host { name, function }, results).apply(inputs)
}

impl Callee for Host {
    fn run(&self, inputs: Vec<Value>, results: &[Value]) -> Result<Vec<Value>> {
        let given = scope::untraced(|| eager::calling_back(|| (self.function)(&inputs)))?;
        let fits = |(y, like): (&Value, &Value)| y.same_type(like) && !y.is_traced();
        if given.len() != results.len() || !given.iter().zip(results).all(fits) {
            bail!(Internal, "{} has given results of other types than it should", self.name);
        }
        Ok(given.iter().map(Value::stop_gradient).collect())
    }

    fn batch(&self, _: Size, _: &[Value], _: &[bool]) -> Result<Vec<Value>> {
        bail!(Trace, "{} cannot be used under vmap; call it on the whole batch", self.name)
    }

    fn kind(&self) -> CallKind {
        CallKind::Host
    }
}

impl MultiVjp for Host {
    fn pull_back(
        &self,
        _: &[Value],
        _: &[Value],
        _: &[Option<Value>],
        _: &[bool],
    ) -> Result<Vec<Option<Value>>> {
        bail!(
            Trace,
            "{} cannot be differentiated; apply it to the gradients, or bn.stop_gradient to its \
             result",
            self.name
        )
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}
