//! Bad indices and exponents, which a kernel finds long after its call has returned.
//!
//! The kernel skips the access and notes the first fault in a record on the device (`report.rs`).
//! While the record holds one, programs leave their state as it was (`kernels/rollback.rs`).
//!
//! The record serves one *span* at a time: one thread's launches, from the first that can fail
//! until the record is read. The buffers that those may spoil are marked with it. Its fault is
//! raised once on its own thread, and once on each other that uses such a buffer.

mod report;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread::{self, ThreadId};

use burnish_ir::{Error, Result};
use cubecl_common::bytes::Bytes;
use cubecl_core::prelude::Client;
use cubecl_core::server::Handle;
use parking_lot::Mutex;

pub use self::report::{Fault, Reporter, has_fault, position};
use crate::device::Gpu;
use crate::memory::{ALIGNMENT, Block, Memory};

/// How many faults are kept for the threads that may yet use what they have spoiled.
const REMEMBERED: usize = 256;

/// What a program does with the record.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Access {
    None,
    Reads,
    Reports,
}

pub struct Faults {
    pub record: Block,
    spans: Mutex<Spans>,
}

#[derive(Default)]
struct Spans {
    open: Option<Span>,
    failed: Vec<Failure>,
}

#[derive(Clone, Copy)]
struct Span {
    /// Never 0, which marks no span.
    id: u64,
    thread: ThreadId,
}

struct Failure {
    span: Span,
    error: Error,
    told: Vec<ThreadId>,
}

fn blank() -> Bytes {
    Bytes::from_bytes_vec(vec![0; ALIGNMENT])
}

impl Span {
    fn is_own(self) -> bool {
        self.thread == thread::current().id()
    }

    fn has_written(self, buffers: &[&Memory]) -> bool {
        buffers.iter().any(|buffer| buffer.span.load(Relaxed) == self.id)
    }
}

impl Spans {
    /// Reads `handles` and the record, and so ends the open span.
    fn close(&mut self, gpu: &Gpu, mut handles: Vec<Handle>) -> Result<Vec<Bytes>> {
        let record = &gpu.faults.record;
        handles.push(record.part(0, report::RECORD_BYTES));
        let mut bytes = gpu.read(handles)?;
        let error = bytes.pop().and_then(|record| report::read(&record));
        if let Some((span, error)) = self.open.take().zip(error) {
            self.failed.drain(..self.failed.len().saturating_sub(REMEMBERED));
            self.failed.push(Failure { span, error, told: Vec::new() });
            gpu.submit(|client| {
                gpu.write(client, &record.handle, blank());
                Ok(())
            })?;
        }
        Ok(bytes)
    }

    /// Raises a fault of this thread, or one that has spoiled `buffers`, unless it has before.
    fn raise(&mut self, buffers: &[&Memory]) -> Result<()> {
        for Failure { span, error, told } in &mut self.failed {
            let here = thread::current().id();
            if !told.contains(&here) && (span.is_own() || span.has_written(buffers)) {
                told.push(here);
                return Err(error.clone());
            }
        }
        Ok(())
    }
}

impl Faults {
    pub fn new(client: &Client) -> Faults {
        Faults { record: Block::new(client.create(blank()), ALIGNMENT), spans: Mutex::default() }
    }

    /// Makes the record usable again after a launch that the driver has refused.
    pub fn mend(&self, gpu: &Gpu, client: &Client) {
        if client.check([&self.record.handle]).is_err() {
            gpu.write(client, &self.record.handle, blank());
        }
    }

    /// Calls `launch`, which uses `buffers`, and whose results are in `results`.
    pub fn around(
        &self,
        gpu: &Gpu,
        access: Access,
        (buffers, results): (&[&Memory], &[&Memory]),
        launch: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        let mut spans = self.spans.lock();
        let may_spoil = |span: &Span| access > Access::None || span.has_written(buffers);
        if spans.open.filter(may_spoil).is_some_and(|span| !span.is_own()) {
            spans.close(gpu, Vec::new())?;
        }
        spans.raise(buffers)?;
        if access == Access::Reports && spans.open.is_none() {
            spans.open =
                Some(Span { id: NEXT.fetch_add(1, Relaxed), thread: thread::current().id() });
        }
        if let Some(span) = spans.open.filter(may_spoil) {
            results.iter().for_each(|result| result.span.store(span.id, Relaxed));
        }
        launch()
    }

    /// Reads `handles`, which lie in `buffers`, or raises a fault that this thread has to know of.
    /// With no handles, it waits for the device only if there may be such a fault.
    pub fn read(&self, gpu: &Gpu, buffers: &[&Memory], handles: Vec<Handle>) -> Result<Vec<Bytes>> {
        gpu.check_usable()?;
        let mut spans = self.spans.lock();
        if spans.open.is_some_and(|span| span.is_own() || span.has_written(buffers)) {
            let bytes = spans.close(gpu, handles)?;
            return spans.raise(buffers).map(|()| bytes);
        }
        spans.raise(buffers)?;
        drop(spans);
        if handles.is_empty() { Ok(Vec::new()) } else { gpu.read(handles) }
    }
}
