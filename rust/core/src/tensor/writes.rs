//! Assigning to handles. A handle carries the gradient of what was last assigned to it.

use std::sync::atomic::Ordering::Relaxed;

use burnish_ir::{BinaryOp, Result, Tuple, bail};
use smallvec::SmallVec;

use super::{Locked, Tensor, freed};
use crate::autodiff::{self, BACKWARD};
use crate::ops::{self, Index, Term};
use crate::scope::{self, Context};
use crate::value::Data;
use crate::{Value, batch, calls, device, eager, in_place};

/// Values that have been replaced. They are dropped with no lock held, since freeing borrowed
/// memory or a custom derivative runs host code.
type Replaced = SmallVec<[Value; 1]>;

impl Tensor {
    pub(crate) fn check_writable(&self) -> Result<()> {
        if self.0.is_row {
            bail!(
                Argument,
                "this write would not reach the tensor that is looped over: a row is a new tensor, \
                 not a window on the old one; write w[i] += v, or row = row + v for a new value"
            );
        }
        Ok(())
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

    /// `value` with the history that this handle gives it. Where the handle is itself being
    /// differentiated and `value` is a constant, later uses go on counting towards its gradient.
    fn with_own_history(&self, context: &mut Context, value: Value) -> Value {
        let leaf = self.0.leaf.as_ref().filter(|_| !value.dtype.is_complex());
        let value = autodiff::restrict(context, value, |tape| tape != BACKWARD || leaf.is_none());
        let mut sources: SmallVec<[_; 1]> = leaf.map(|leaf| (BACKWARD, leaf)).into_iter().collect();
        for scope in &context.gradients {
            let watched = scope.watched.get(&self.0.id).filter(|it| it.current.same_type(&value));
            sources.extend(watched.map(|watched| (scope.id, &watched.source)));
        }
        autodiff::or_from(context, value, &sources)
    }

    /// Whether a body assigns a constant to a handle that is itself being differentiated.
    fn is_given_constant_in_body(&self, context: &mut Context, value: &Value) -> bool {
        let mut outside = std::iter::successors(context.outer.as_deref(), |it| it.outer.as_deref());
        let watches =
            |it: &Context| it.gradients.iter().any(|it| it.watched.contains_key(&self.0.id));
        if context.outer.is_none() || !(self.is_leaf() || outside.any(watches)) {
            return false;
        }
        let value = context.adopt(value.clone());
        let is_nested = context.outer.as_ref().is_some_and(|outer| outer.outer.is_some());
        context.trace.as_ref().is_some_and(|trace| trace.is_constant(&value, is_nested))
    }

    /// Takes a value of the handle's own type, as do the other names that `grad` has given it.
    pub(crate) fn set(&self, value: Value) -> Result<()> {
        device::check_indices(value.device)?;
        // The transforms outside a body see it only later, so it has to say what `or_from` would.
        let value = match scope::with(|context| self.is_given_constant_in_body(context, &value)) {
            true => calls::straight_through(&value, &self.get()?)?,
            false => value,
        };
        let mut replaced = Replaced::new();
        scope::with(|context| {
            let value = context.adopt(value);
            for twin in context.twins(self) {
                twin.store(context, value.clone(), &mut replaced)?;
            }
            self.store(context, value, &mut replaced)
        })
    }

    fn store(&self, context: &mut Context, value: Value, replaced: &mut Replaced) -> Result<()> {
        self.check_storable(context, &value)?;
        let value = self.with_own_history(context, value);
        self.note_write(context);
        for at in 0..context.gradients.len() {
            let is_older = !self.made_in(context, context.gradients[at].id);
            let scope = &mut context.gradients[at];
            if let Some(watched) = scope.watched.get_mut(&self.0.id) {
                replaced.push(std::mem::replace(&mut watched.current, value.clone()));
            }
            if is_older && value.real_form().history.is_some() {
                scope.written.entry(self.0.id).or_insert_with(|| self.clone());
            }
        }
        let is_state = self.is_state(context);
        replaced.push(match &mut context.trace {
            Some(trace) if is_state => {
                let state = trace.touch(self, context.outer.as_deref_mut())?;
                state.written = true;
                std::mem::replace(&mut state.current, value)
            }
            _ => std::mem::replace(self.lock().as_mut().ok_or_else(freed)?, value),
        });
        Ok(())
    }

    /// Drops any history that only a `grad` which has returned had a use for.
    pub(crate) fn settle(&self) {
        let _replaced = scope::with(|context| {
            if !self.is_state(context) {
                let mut guard = self.lock();
                let settled = self.with_own_history(context, guard.clone()?);
                return guard.replace(settled);
            }
            let current = context.trace.as_ref()?.find(self)?.current.clone();
            let settled = self.with_own_history(context, current);
            let state = context.trace.as_mut()?.touch(self, None).ok()?;
            Some(std::mem::replace(&mut state.current, settled))
        });
    }

    /// Assigns `f` of the value, and returns the old one. No other thread comes in between, so `f`
    /// must not use any handle.
    pub fn modify(&self, f: impl FnOnce(&Value) -> Result<Value> + Send) -> Result<Value> {
        self.check_writable()?;
        let new = |old: &Value| conform(old, (&f(old)?).into());
        let old = self.get()?;
        // A scope has its own view of the handle, though a gradient's covers only floats.
        if scope::with(|context| {
            context.trace.is_some() || (context.root() != 0 && old.dtype.real().is_float())
        }) {
            self.set(new(&old)?)?;
            return Ok(old);
        }
        eager::run_long(device::effort(old.device, old.layout.numel()), || {
            let mut guard = self.lock();
            let value = guard.as_mut().ok_or_else(freed)?;
            let new = self.storable(new(value)?)?;
            Ok(std::mem::replace(value, new))
        })
    }

    /// Applies one of the four operations of arithmetic in the value's own memory, and tells whether
    /// it could.
    pub fn combine_in_place(&self, op: BinaryOp, other: Term) -> Result<bool> {
        self.check_writable()?;
        if self.is_leaf() || scope::with(|context| context.trace.is_some() || context.root() != 0) {
            return Ok(false);
        }
        let work = self.stored()?.layout.numel();
        let in_place = || in_place::combine(op, self.lock().as_ref().ok_or_else(freed)?, other);
        let is_done = work >= in_place::WORTH_UPDATING && eager::run_long(work, in_place)?;
        if is_done {
            scope::with(|context| self.note_write(context));
        }
        Ok(is_done)
    }

    /// `value` as this handle holds it, for a write that no scope has to know of.
    fn storable(&self, value: Value) -> Result<Value> {
        device::check_indices(value.device)?;
        scope::with(|context| {
            self.check_storable(context, &value)?;
            self.note_write(context);
            Ok(self.with_own_history(context, value))
        })
    }

    pub fn assign(&self, new: Term) -> Result<()> {
        self.check_writable()?;
        self.set(conform(&self.get()?, new)?)
    }

    /// Assigns every value or, if one does not fit, none. No other thread sees only some of them.
    pub fn assign_all(pairs: &[(&Tensor, Term)]) -> Result<()> {
        let conformed = |&(handle, new): &(&Tensor, Term)| {
            handle.check_writable()?;
            conform(&handle.get()?, new)
        };
        let values = pairs.iter().map(conformed).collect::<Result<Vec<_>>>()?;
        let handles = || pairs.iter().map(|&(handle, _)| handle);
        if scope::with(|context| context.root() != 0) {
            return handles().zip(values).try_for_each(|(handle, value)| handle.set(value));
        }
        let values = handles().zip(values).map(|(handle, value)| handle.storable(value));
        let values = values.collect::<Result<Vec<_>>>()?;
        let _replaced: Vec<_> = eager::run_long(0, || {
            let mut locked = Locked::new(handles());
            let put = |(handle, value)| {
                let place = locked.place(handle);
                locked.guards[place].replace(value)
            };
            handles().zip(values).map(put).collect()
        });
        Ok(())
    }

    /// `self[indices] = new`, at the cost of `new` alone unless the value is shared.
    pub fn assign_at(&self, indices: &[Index], new: Term) -> Result<()> {
        self.check_writable()?;
        // Only the old value's type and history are kept, so that its memory is not shared.
        let (write, old) = {
            let old = self.get()?;
            (ops::Write::new(&old, indices, new, false)?, old.without_elements())
        };
        device::check_indices(old.device)?;
        let counts = |tape| tape != BACKWARD || !self.is_leaf();
        let is_recorded = autodiff::is_tracked(&write.values) || autodiff::is_on(&old, counts);
        self.0.is_patched.fetch_or(is_recorded, Relaxed);
        let is_eager = scope::with(|context| context.trace.is_none() && context.levels.is_empty());
        let is_simple = is_eager && is_recorded && !old.dtype.is_complex();
        let step = if is_simple { write.as_primitive(&old)? } else { None };
        let work = device::effort(write.values.device, write.values.layout.numel());
        let in_place = || in_place::write(self.lock().as_ref().ok_or_else(freed)?, &write);
        if !(is_eager && (!is_recorded || step.is_some()) && eager::run_long(work, in_place)?) {
            return self.set(write.applied_to(&self.get()?)?);
        }
        let Some((prim, operands)) = step else {
            scope::with(|context| self.note_write(context));
            return Ok(());
        };
        let inputs: Vec<&Value> = [&old].into_iter().chain(&operands).collect();
        self.set(autodiff::record(prim, &inputs, self.stored()?.detached()))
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

    /// Takes a value of any type. Only moving a model needs this.
    pub fn rebind(&self, value: &Value) -> Result<()> {
        self.check_not_state()?;
        let (value, mut replaced) = (autodiff::without_backward(value.clone()), Replaced::new());
        scope::with(|context| self.store(context, value, &mut replaced))
    }

    /// Drops this handle's share of its value.
    pub fn free(&self) -> Result<()> {
        self.check_not_state()?;
        let _replaced = self.lock().take();
        Ok(())
    }

    fn check_not_state(&self) -> Result<()> {
        if scope::with(|context| self.is_state(context)) {
            bail!(
                Trace,
                "under jit, a tensor from outside the function can only be assigned to; free it, \
                 or change its dtype or device, outside the function"
            );
        }
        Ok(())
    }
}

/// `new` with the shape, dtype and device of `old`, if it may replace it.
fn conform(old: &Value, new: Term) -> Result<Value> {
    if let Some(new) = new.value().filter(|new| new.sizes() != old.sizes()) {
        bail!(
            Shape,
            "expected a value of shape {}, got {}",
            Tuple(old.sizes()), Tuple(new.sizes());
            expected = old.sizes(), got = new.sizes()
        );
    }
    ops::storable(new, old, old.sizes())
}
