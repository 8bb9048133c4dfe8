//! What this thread is in the middle of: at most one trace, and scopes of `grad` and `vmap` inside
//! it. The body of a loop or a branch is traced in a context of its own, which links to the outer.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use burnish_ir::{Error, error};
use rustc_hash::FxHashMap;

use crate::autodiff::Node;
use crate::batch::Level;
use crate::jit::Trace;
use crate::{Tensor, Value};

#[derive(Default)]
pub(crate) struct Context {
    pub trace: Option<Box<Trace>>,
    /// From the outermost.
    pub gradients: Vec<GradientScope>,
    /// From the outermost.
    pub levels: Vec<Level>,
    /// Whether the tape of `backward` is paused: while it is walked, and in a body.
    pub in_backward: bool,
    /// For a body, the context that its routine is called in.
    pub outer: Option<Box<Context>>,
    /// The last tape of another thread whose values it has read, or 0.
    pub foreign_tape: u64,
}

/// One call of `grad` or `vjp`.
#[derive(Default)]
pub(crate) struct GradientScope {
    pub id: u64,
    /// The parameters, by their handles' ids.
    pub watched: FxHashMap<u64, Watched>,
    /// Each argument, and the handle that the function has in its place.
    pub renamed: Vec<[Tensor; 2]>,
    /// The older handles that have been given a history, by their ids.
    pub written: FxHashMap<u64, Tensor>,
}

pub(crate) struct Watched {
    /// Where the tape begins.
    pub source: Arc<Node>,
    /// What this thread reads from the handle. Other threads are unaffected.
    pub current: Value,
}

thread_local! {
    static CONTEXT: RefCell<Context> = RefCell::default();
}

/// `f` must not call back into an operation.
pub(crate) fn with<R>(f: impl FnOnce(&mut Context) -> R) -> R {
    CONTEXT.with_borrow_mut(f)
}

/// Numbers handles, scopes and tape nodes in the order that they are made. Never 0.
pub(crate) fn next_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

impl Context {
    /// The id of the outermost scope, or 0 outside all.
    pub fn root(&self) -> u64 {
        let trace = self.trace.as_ref().map(|trace| trace.id);
        let (tape, level) = (self.gradients.first(), self.levels.first());
        let scopes =
            tape.map(|scope| scope.id).into_iter().chain(level.map(|level| level.lanes.id));
        trace.or(scopes.min()).unwrap_or(0)
    }

    /// Whether `tape` is that of one of its calls of `grad`.
    pub fn has(&self, tape: u64) -> bool {
        self.gradients.iter().any(|scope| scope.id == tape)
    }

    /// The other handles that are `handle` to the program, since `grad` renames its arguments.
    pub fn twins(&self, handle: &Tensor) -> Vec<Tensor> {
        let contexts = || std::iter::successors(Some(self), |context| context.outer.as_deref());
        let (mut twins, mut done) = (Vec::<Tensor>::new(), 0);
        while done <= twins.len() {
            let id = done.checked_sub(1).map_or(handle, |at| &twins[at]).id();
            done += 1;
            let pairs = contexts().flat_map(|it| &it.gradients).flat_map(|scope| &scope.renamed);
            for name in pairs.filter(|pair| pair.iter().any(|name| name.id() == id)).flatten() {
                if [handle].into_iter().chain(&twins).all(|known| known.id() != name.id()) {
                    twins.push(name.clone());
                }
            }
        }
        twins
    }

    /// In a body, a value from outside becomes one of its inputs, and this gives the stand-in.
    pub fn adopt(&mut self, value: Value) -> Value {
        match &mut self.trace {
            Some(trace) if self.outer.is_some() => value.map_real_form(|value| trace.adopt(value)),
            _ => value,
        }
    }
}

pub(crate) fn in_body() -> bool {
    with(|context| context.outer.is_some())
}

/// As [`Context::adopt`], for each of `values`.
pub(crate) fn adopt<'a>(values: impl IntoIterator<Item = &'a Value>) -> Vec<Value> {
    with(|context| values.into_iter().map(|value| context.adopt(value.clone())).collect())
}

/// Whether `jit` or a body is being traced on this thread.
pub fn is_tracing() -> bool {
    with(|context| context.trace.is_some())
}

/// Runs `f` outside every scope of this thread. Handles that it makes count as older than them.
pub fn untraced<R>(f: impl FnOnce() -> R) -> R {
    in_context(Context::default(), f).0
}

/// Runs `f` in `context` and hands that back, with this thread's own restored even after a panic.
pub(crate) fn in_context<R>(context: Context, f: impl FnOnce() -> R) -> (R, Context) {
    let mut outer = with(|current| std::mem::replace(current, context));
    let mut inner = Context::default();
    let restore =
        OnExit(|| inner = with(|current| std::mem::replace(current, std::mem::take(&mut outer))));
    let result = f();
    drop(restore);
    (result, inner)
}

/// Runs `f` in a body that `trace` records, and hands that back.
pub(crate) fn in_body_of<R>(trace: Trace, f: impl FnOnce() -> R) -> (R, Trace) {
    with(|current| {
        let (trace, outer) = (Some(Box::new(trace)), Some(Box::new(std::mem::take(current))));
        *current = Context { trace, outer, in_backward: true, ..Context::default() };
    });
    let mut trace = None;
    let restore = OnExit(|| {
        let inner = with(|current| {
            let outer = current.outer.take().expect("set above");
            std::mem::replace(current, *outer)
        });
        trace = inner.trace;
    });
    let result = f();
    drop(restore);
    (result, *trace.expect("only this function ends the trace"))
}

pub(crate) struct OnExit<F: FnMut()>(pub F);

impl<F: FnMut()> Drop for OnExit<F> {
    fn drop(&mut self) {
        (self.0)();
    }
}

/// The error for wanting the elements of a value that `trace` made.
pub(crate) fn unreadable(trace: u64) -> Error {
    let is_body = |context: &Context| context.trace.as_ref().is_some_and(|it| it.is_loop_body);
    match with(|context| (context.trace.as_ref().map(|trace| trace.id), is_body(context))) {
        (_, true) => error!(
            Trace,
            "the values of a tensor are not known in a function that scan, cond, while_loop or \
             checkpoint traces; return it and read it outside, or use bn.where or bn.cond in place \
             of `if`"
        ),
        (Some(current), _) if current == trace => error!(
            Trace,
            "the values of a tensor are not known while jit traces; return it from the function \
             and read it outside, use bn.where or bn.cond in place of `if`, or set BURNISH_JIT=0"
        ),
        _ => escaped(),
    }
}

pub(crate) fn escaped() -> Error {
    error!(
        Trace,
        "this tensor has no values: it has escaped from a function that scan, cond, while_loop or \
         export traced, or from a compiled call that failed or is running on another thread; return \
         it from that function, or store it with `assign` in a tensor made outside"
    )
}
