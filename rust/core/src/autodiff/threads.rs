//! Noticing work that a gradient cannot follow, because another thread did it.
//!
//! A tape records only on its own thread. Once another thread has read a value that is on an open
//! tape, the handles that it writes are marked with that tape. The tape's own thread then reads them
//! with a history that raises if a gradient reaches it.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread::{self, ThreadId};

use parking_lot::Mutex;

use super::tape::{self, BACKWARD};
use crate::Value;
use crate::scope::Context;

/// The open tapes of `grad`, and their threads. It is only ever tried, so that a child which was
/// forked while another thread held it cannot hang.
static OPEN: Mutex<Vec<(u64, ThreadId)>> = Mutex::new(Vec::new());

fn with_open<R: Default>(f: impl FnOnce(&mut Vec<(u64, ThreadId)>) -> R) -> R {
    let patience = std::time::Duration::from_millis(1);
    OPEN.try_lock_for(patience).map(|mut open| f(&mut open)).unwrap_or_default()
}

pub(super) fn open(tape: u64) {
    with_open(|open| open.push((tape, thread::current().id())));
}

pub(super) fn close(tape: u64) {
    with_open(|open| open.retain(|&(other, _)| other != tape));
}

fn is_open_elsewhere(tape: u64) -> bool {
    let here = thread::current().id();
    with_open(|open| open.iter().any(|&(other, thread)| other == tape && thread != here))
}

/// How a handle stands to the tapes of other threads. Each field is a tape, or 0.
#[derive(Default)]
pub(crate) struct Crossing {
    /// The tape for which it is a parameter.
    watcher: AtomicU64,
    /// The tape that its value may depend on without being recorded there.
    cut_from: AtomicU64,
}

impl Crossing {
    /// Makes it a parameter of `tape`, and gives the tape that it was one of.
    pub(super) fn watch(&self, tape: u64) -> u64 {
        self.watcher.swap(tape, Relaxed)
    }

    pub fn note_read(&self, context: &mut Context, value: &Value) {
        let marks = [self.watcher.load(Relaxed), self.cut_from.load(Relaxed)];
        let history = value.real_form().history.as_ref();
        if marks == [0, 0] && history.is_none() {
            return;
        }
        for &tape in marks.iter().chain(history.into_iter().flat_map(|node| &node.tapes)) {
            let is_known = tape == BACKWARD || tape == context.foreign_tape || context.has(tape);
            if !is_known && is_open_elsewhere(tape) {
                context.foreign_tape = tape;
            }
        }
    }

    pub fn note_write(&self, context: &Context) {
        self.cut_from.store(context.foreign_tape, Relaxed);
    }

    /// The handle's `value`, as this thread's tapes have to see it.
    pub fn marked(&self, context: &Context, value: Value) -> Value {
        match self.cut_from.load(Relaxed) {
            tape if tape != 0 && context.has(tape) && value.dtype.real().is_float() => {
                value.map_real_form(|value| tape::cut(tape, value))
            }
            _ => value,
        }
    }
}
