//! Handles: the only thing in Burnish that changes.

mod writes;

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use burnish_ir::{Error, Prim, Result, error};
use parking_lot::{Mutex, MutexGuard};

use crate::autodiff::{self, Crossing, Node};
use crate::ops::{self, Index};
use crate::scope::{self, Context};
use crate::value::Data;
use crate::{Value, dispatch, eager};

static WAITERS_YIELD: AtomicBool = AtomicBool::new(false);

/// From now on, a replay may call the host language while it holds handles' locks. So a thread that
/// waits for one has to let the host's other threads run.
pub(crate) fn let_waiters_yield() {
    WAITERS_YIELD.store(true, Relaxed);
}

/// A handle on a [`Value`]. Clones are the same handle.
#[derive(Clone)]
pub struct Tensor(Arc<Handle>);

/// Does not keep its handle alive.
pub(crate) struct WeakTensor(Weak<Handle>);

impl WeakTensor {
    pub fn upgrade(&self) -> Option<Tensor> {
        self.0.upgrade().map(Tensor)
    }
}

struct Handle {
    id: u64,
    /// The outermost scope that its thread was in when it was made.
    root: AtomicU64,
    /// `None` once freed. A replay holds the lock of each handle that it writes.
    value: Mutex<Option<Value>>,
    /// For `requires_grad`: where `backward` collects its gradient, whatever is assigned to it.
    leaf: Option<Arc<Node>>,
    /// Whether it came from iterating over a tensor, which a write to it could not reach.
    is_row: bool,
    /// Whether a part of it has been assigned to while its gradient was recorded.
    is_patched: AtomicBool,
    /// It grows with each write.
    version: AtomicU64,
    crossing: Crossing,
}

impl Tensor {
    pub fn new(value: Value) -> Tensor {
        Tensor::build(value, None, false)
    }

    /// A handle for which `backward` gives a gradient.
    pub fn requiring_grad(value: Value) -> Result<Tensor> {
        let leaf = autodiff::leaf(&value)?;
        Ok(Tensor::build(value, Some(leaf), false))
    }

    /// One row of a loop over a tensor. It refuses writes.
    pub fn row(value: Value) -> Tensor {
        Tensor::build(value, None, true)
    }

    fn build(mut value: Value, leaf: Option<Arc<Node>>, is_row: bool) -> Tensor {
        value.history = leaf.clone().or(value.history);
        let tensor = Tensor(Arc::new(Handle {
            id: scope::next_id(),
            root: AtomicU64::new(0),
            value: Mutex::new(Some(value)),
            leaf,
            is_row,
            is_patched: AtomicBool::new(false),
            version: AtomicU64::new(0),
            crossing: Crossing::default(),
        }));
        scope::with(|context| tensor.enter(context));
        tensor
    }

    /// Makes it count as made in `context`.
    pub(crate) fn enter(&self, context: &mut Context) {
        self.0.root.store(context.root(), Relaxed);
        self.0.crossing.note_write(context);
        if let Some(trace) = &mut context.trace {
            trace.made.push(WeakTensor(Arc::downgrade(&self.0)));
        }
    }

    pub(crate) fn crossing(&self) -> &Crossing {
        &self.0.crossing
    }

    /// A number that grows whenever the value changes, or `None` if that could happen unseen.
    pub(crate) fn version(&self) -> Option<u64> {
        let is_private = |value: &Value| match &value.real_form().data {
            Data::Buffer(buffer) => buffer.is_owned() && !buffer.is_exposed(),
            _ => true,
        };
        self.lock().as_ref().is_some_and(is_private).then(|| self.0.version.load(Relaxed))
    }

    pub(crate) fn advance_version(&self) {
        self.0.version.fetch_add(1, Relaxed);
    }

    fn note_write(&self, context: &mut Context) {
        self.advance_version();
        self.0.crossing.note_write(context);
    }

    pub(crate) fn id(&self) -> u64 {
        self.0.id
    }

    /// What gradients are filed under. No other handle has it.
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
        self.is_from(context.root()) && self.0.id > scope
    }

    /// Whether it was made in the outermost scope `root`.
    pub(crate) fn is_from(&self, root: u64) -> bool {
        self.0.root.load(Relaxed) == root
    }

    /// Whether the trace under way, if any, treats it as state.
    fn is_state(&self, context: &Context) -> bool {
        context.trace.as_ref().is_some_and(|trace| !self.made_in(context, trace.id))
    }

    /// The value, as this thread's scopes see it.
    pub fn get(&self) -> Result<Value> {
        scope::with(|context| self.get_in(context))
    }

    pub(crate) fn get_in(&self, context: &mut Context) -> Result<Value> {
        let mut scopes = context.gradients.iter().rev();
        if let Some(watched) = scopes.find_map(|scope| scope.watched.get(&self.0.id)) {
            return Ok(watched.current.clone());
        }
        let is_state = self.is_state(context);
        let value = match &mut context.trace {
            Some(trace) if is_state => {
                trace.touch(self, context.outer.as_deref_mut())?.current.clone()
            }
            _ => self.stored()?,
        };
        self.0.crossing.note_read(context, &value);
        Ok(self.0.crossing.marked(context, value))
    }

    /// The values of all `handles` at one instant, whatever other threads assign meanwhile.
    pub fn get_all(handles: &[Tensor]) -> Result<Vec<Value>> {
        if scope::with(|context| context.root() != 0) {
            return handles.iter().map(Tensor::get).collect();
        }
        // Without the host's lock, which a replay that holds these handles may be waiting for.
        eager::run_long(usize::MAX, || {
            let locked = Locked::new(handles);
            let value = |handle| locked.guards[locked.place(handle)].clone().ok_or_else(freed);
            handles.iter().map(value).collect()
        })
    }

    /// `self[indices]`.
    pub fn index(&self, indices: &[Index]) -> Result<Value> {
        let whole = self.get()?;
        let part = ops::index(&whole, indices)?;
        // The tape may keep the part. As a view, it would make each later write copy the whole.
        let is_view = |(a, b): (&Data, &Data)| matches!((a, b), (Data::Buffer(a), Data::Buffer(b)) if Arc::ptr_eq(a, b));
        if self.0.is_patched.load(Relaxed)
            && is_view((&part.data, &whole.data))
            && ops::is_small_part(&part, &whole)
        {
            return dispatch::apply_as(Prim::Cast, &[&part], part.sizes(), part.dtype);
        }
        Ok(part)
    }
}

/// The locks of several handles, taken in the order of the ids so that two never wait for each other.
struct Locked<'a> {
    ids: Vec<u64>,
    guards: Vec<MutexGuard<'a, Option<Value>>>,
}

impl<'a> Locked<'a> {
    fn new(handles: impl IntoIterator<Item = &'a Tensor>) -> Locked<'a> {
        let mut handles: Vec<_> = handles.into_iter().collect();
        handles.sort_unstable_by_key(|handle| handle.id());
        handles.dedup_by_key(|handle| handle.id());
        let (ids, guards) = handles.into_iter().map(|handle| (handle.id(), handle.lock())).unzip();
        Locked { ids, guards }
    }

    fn place(&self, handle: &Tensor) -> usize {
        self.ids.binary_search(&handle.id()).expect("it is locked")
    }
}

pub(crate) fn freed() -> Error {
    error!(Argument, "this tensor has been freed; do not use a tensor after its `free()`")
}
