//! Handles: the only thing in Burnish that changes.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use burnish_ir::{Error, Result, Tuple, bail, error};
use parking_lot::{Mutex, MutexGuard};

use crate::autodiff::{self, Node};
use crate::ops::{self, Index, Term};
use crate::scope::{self, Context};
use crate::value::Data;
use crate::{Value, batch, device, eager, in_place};

static WAITERS_YIELD: AtomicBool = AtomicBool::new(false);

/// From now on, a replay may call the host language while it holds handles' locks. So a thread that
/// waits for one has to let the host's other threads run.
pub(crate) fn let_waiters_yield() {
    WAITERS_YIELD.store(true, Relaxed);
}

/// A handle on a [`Value`]. Clones are the same handle.
#[derive(Clone)]
pub struct Tensor(Arc<Handle>);

struct Handle {
    id: u64,
    /// The outermost scope that its thread was in when it was made.
    root: u64,
    /// `None` once freed. A replay holds the lock of each handle that it writes.
    value: Mutex<Option<Value>>,
    /// For `requires_grad`: where `backward` collects its gradient, whatever is assigned to it.
    leaf: Option<Arc<Node>>,
}

impl Tensor {
    pub fn new(value: Value) -> Tensor {
        Tensor::with_leaf(value, None)
    }

    /// A handle for which `backward` gives a gradient.
    pub fn requiring_grad(value: Value) -> Result<Tensor> {
        let leaf = autodiff::leaf(&value)?;
        Ok(Tensor::with_leaf(value, Some(leaf)))
    }

    pub(crate) fn with_leaf(mut value: Value, leaf: Option<Arc<Node>>) -> Tensor {
        value.history = leaf.clone().or(value.history);
        let root = scope::with(|context| context.root());
        Tensor(Arc::new(Handle {
            id: scope::next_id(),
            root,
            value: Mutex::new(Some(value)),
            leaf,
        }))
    }

    pub(crate) fn id(&self) -> u64 {
        self.0.id
    }

    /// What gradients are filed under. No other handle has it, bar this one's stand-in in a trace.
    pub fn gradient_key(&self) -> u64 {
        self.0.leaf.as_ref().map_or(self.0.id, |leaf| leaf.id)
    }

    pub(crate) fn leaf(&self) -> Option<&Arc<Node>> {
        self.0.leaf.as_ref()
    }

    pub fn is_leaf(&self) -> bool {
        self.0.leaf.is_some()
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, Option<Value>> {
        loop {
            match self.0.value.try_lock() {
                Some(guard) => return guard,
                None if WAITERS_YIELD.load(Relaxed) => {
                    eager::yielding(|| drop(self.0.value.lock()))
                }
                None => return self.0.value.lock(),
            }
        }
    }

    /// The value outside any scope.
    pub(crate) fn stored(&self) -> Result<Value> {
        self.lock().clone().ok_or_else(freed)
    }

    /// Whether it was made on this thread, inside the open scope `scope`.
    fn made_in(&self, context: &Context, scope: u64) -> bool {
        self.0.root == context.root() && self.0.id > scope
    }

    /// Whether the trace under way, if any, treats it as state.
    fn is_state(&self, context: &Context) -> bool {
        context.trace.as_ref().is_some_and(|trace| !self.made_in(context, trace.id))
    }

    /// Whether it was made in a trace, or stands in for an argument there, and holds no real data.
    pub fn belongs_to_trace(&self) -> bool {
        self.lock().as_ref().is_some_and(Value::is_traced)
    }

    /// The value, as this thread's scopes see it.
    pub fn get(&self) -> Result<Value> {
        scope::with(|context| self.get_in(context))
    }

    pub(crate) fn get_in(&self, context: &mut Context) -> Result<Value> {
        let mut scopes = context.gradients.iter().rev();
        if let Some(value) = scopes.find_map(|scope| scope.watched.get(&self.0.id)) {
            return Ok(value.clone());
        }
        let is_state = self.is_state(context);
        match &mut context.trace {
            Some(trace) if is_state => {
                Ok(trace.touch(self, context.outer.as_deref_mut())?.current.clone())
            }
            _ => self.stored(),
        }
    }

    /// Refuses a value that would outlive the trace or the `vmap` that it belongs to.
    fn check_storable(&self, context: &Context, value: &Value) -> Result<()> {
        match value.real_form().data {
            Data::Traced { trace, .. } if context.trace.as_ref().is_none_or(|t| t.id != trace) => {
                Err(scope::escaped())
            }
            Data::Batched { level, .. } if !self.made_in(context, level) => {
                Err(batch::assigned_outward())
            }
            _ => Ok(()),
        }
    }

    /// Takes a value of the handle's own type. Gradients flow on through it only for the scopes
    /// that the handle was made in.
    pub(crate) fn set(&self, value: Value) -> Result<()> {
        // The old value is dropped last, with no lock held: freeing borrowed memory runs host code.
        let old = scope::with(|context| {
            let value = context.adopt(value);
            self.check_storable(context, &value)?;
            let root = context.root();
            let made_in = |scope| self.0.root == root && self.0.id > scope;
            let keeps = |tape| match tape {
                autodiff::BACKWARD => root == 0 || made_in(root),
                scope => made_in(scope),
            };
            let mut value = autodiff::restrict(context, value, keeps);
            value.history = self.0.leaf.clone().or(value.history);
            for watched in
                context.gradients.iter_mut().filter_map(|s| s.watched.get_mut(&self.0.id))
            {
                *watched = Value { history: watched.history.take(), ..value.clone() };
            }
            let is_state = self.is_state(context);
            match &mut context.trace {
                Some(trace) if is_state => {
                    let state = trace.touch(self, context.outer.as_deref_mut())?;
                    state.written = true;
                    // The transforms outside a body see it only later, when they go through it again.
                    let value = if context.outer.is_some() { value.stop_gradient() } else { value };
                    Ok(std::mem::replace(&mut state.current, value))
                }
                _ => Ok(std::mem::replace(self.lock().as_mut().ok_or_else(freed)?, value)),
            }
        });
        old.map(drop)
    }

    /// Assigns `f` of the value, and returns the old one. No other thread comes in between, so `f`
    /// must not use any handle.
    pub fn modify(&self, f: impl FnOnce(&Value) -> Result<Value> + Send) -> Result<Value> {
        let new = |old: &Value| conform(old, (&f(old)?).into());
        let old = self.get()?;
        // A scope has its own view of the handle, though a gradient's covers only floats.
        if scope::with(|context| {
            context.trace.is_some() || (context.root() != 0 && old.dtype.real().is_float())
        }) {
            self.set(new(&old)?)?;
            return Ok(old);
        }
        eager::run_long(device::effort(old.device, old.numel()), || {
            let mut guard = self.lock();
            let value = guard.as_mut().ok_or_else(freed)?;
            let mut new = new(value)?;
            scope::with(|context| self.check_storable(context, &new))?;
            new.history = self.0.leaf.clone().or(new.history);
            Ok(std::mem::replace(value, new))
        })
    }

    pub fn assign(&self, new: Term) -> Result<()> {
        self.set(conform(&self.get()?, new)?)
    }

    /// Assigns every value or, if one does not fit, none.
    pub fn assign_all(pairs: &[(&Tensor, Term)]) -> Result<()> {
        let values = pairs.iter().map(|(handle, new)| conform(&handle.get()?, *new));
        let values = values.collect::<Result<Vec<_>>>()?;
        pairs.iter().zip(values).try_for_each(|((handle, _), value)| handle.set(value))
    }

    /// `self[indices] = new`, at the cost of `new` alone unless the value is shared.
    pub fn assign_at(&self, indices: &[Index], new: Term) -> Result<()> {
        let (write, direct) = {
            let old = self.get()?;
            let write = ops::Write::new(&old, indices, new, false)?;
            let untracked = !autodiff::is_tracked(&write.values)
                && (self.is_leaf() || !autodiff::is_tracked(&old));
            (write, untracked && scope::with(|context| context.root() == 0))
        };
        let work = device::effort(write.values.device, write.values.numel());
        let in_place = || in_place::write(self.lock().as_ref().ok_or_else(freed)?, &write);
        if direct && eager::run_long(work, in_place)? {
            return Ok(());
        }
        self.set(write.applied_to(&self.get()?)?)
    }

    /// Tells a body under way that this is the state of a random generator, which it has advanced.
    pub(crate) fn mark_as_counter(&self) -> Result<()> {
        scope::with(|context| {
            let is_state = self.is_state(context);
            if let Some(trace) = context.trace.as_mut().filter(|_| is_state) {
                trace.touch(self, context.outer.as_deref_mut())?.is_counter = true;
            }
            Ok(())
        })
    }

    /// Takes a value of any type, with no gradient. Only moving a model needs this.
    pub fn rebind(&self, value: &Value) -> Result<()> {
        scope::with(|context| self.check_storable(context, value))?;
        let value = value.stop_gradient();
        let history = self.0.leaf.clone().filter(|_| !value.dtype.is_complex());
        self.replace(Some(Value { history, ..value }))
    }

    /// Drops this handle's share of its value.
    pub fn free(&self) -> Result<()> {
        self.replace(None)
    }

    fn replace(&self, value: Option<Value>) -> Result<()> {
        if scope::with(|context| self.is_state(context)) {
            bail!(
                Trace,
                "under jit, a tensor from outside the function can only be assigned to; free it, \
                 or change its dtype or device, outside the function"
            );
        }
        let old = std::mem::replace(&mut *self.lock(), value);
        drop(old);
        Ok(())
    }
}

/// `new` with the shape, dtype and device of `old`, if it may replace it.
fn conform(old: &Value, new: Term) -> Result<Value> {
    if let Some(new) = new.value().filter(|new| new.shape() != old.shape()) {
        bail!(
            Shape,
            "expected a value of shape {}, got {}",
            Tuple(old.shape()), Tuple(new.shape());
            expected = old.shape(), got = new.shape()
        );
    }
    ops::storable(new, old, old.shape())
}

pub(crate) fn freed() -> Error {
    error!(Argument, "this tensor has been freed; do not use a tensor after its `free()`")
}
