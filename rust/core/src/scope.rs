//! What this thread is in the middle of: at most one trace, and gradient scopes inside it.

use std::cell::RefCell;
use std::sync::atomic::{AtomicU64, Ordering};

use burnish_ir::{Error, error};
use rustc_hash::FxHashMap;

use crate::Value;
use crate::jit::Trace;

#[derive(Default)]
pub(crate) struct Context {
    pub trace: Option<Box<Trace>>,
    /// From the outermost.
    pub gradients: Vec<GradientScope>,
    /// Whether `backward` is running, during which its own tape records nothing.
    pub in_backward: bool,
}

/// One call of `grad` or `vjp`.
pub(crate) struct GradientScope {
    pub id: u64,
    /// What this thread reads from each watched handle, by its id. Other threads are unaffected.
    pub watched: FxHashMap<u64, Value>,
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
        trace.or(self.gradients.first().map(|scope| scope.id)).unwrap_or(0)
    }
}

/// Whether `jit` is tracing on this thread.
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

pub(crate) struct OnExit<F: FnMut()>(pub F);

impl<F: FnMut()> Drop for OnExit<F> {
    fn drop(&mut self) {
        (self.0)();
    }
}

/// The error for wanting the elements of a value that `trace` made.
pub(crate) fn unreadable(trace: u64) -> Error {
    if with(|context| context.trace.as_ref().is_some_and(|current| current.id == trace)) {
        return error!(
            Trace,
            "the values of a tensor are not known while jit traces; return it from the function \
             and read it outside, use bn.where in place of `if`, or set BURNISH_JIT=0"
        );
    }
    escaped()
}

pub(crate) fn escaped() -> Error {
    error!(
        Trace,
        "this tensor was made while jit traced a function, and has escaped from it; return it \
         from that function, or store it with `assign` in a tensor made outside"
    )
}
