//! Uploads that overlap the kernels before them.
//!
//! The target may be a block that those kernels still use. So the bytes go by pinned memory and a
//! stream of their own to a *stage* on the device, and only the copy from there waits its turn.

use std::collections::VecDeque;
use std::ffi::c_void;

use cudarc::driver::DriverError;
use cudarc::driver::result::{self, event, stream};
use cudarc::driver::sys::{CUevent, CUevent_flags, CUevent_wait_flags, CUstream};

use super::native::Raw;

/// The largest stage, and the most bytes in all, on the host and again on the device.
const PIECE: usize = 8 << 20;
const MAX_BYTES: usize = 256 << 20;
const MAX_STAGES: usize = 48;

type Outcome<T> = Result<T, DriverError>;

/// The device's context has to be current wherever these are used or dropped.
#[derive(Default)]
pub struct Stages {
    stream: Option<Raw<CUstream>>,
    /// From the one that was used longest ago.
    stages: VecDeque<Stage>,
}

/// What has not been made yet is null.
struct Stage {
    size: usize,
    host: Raw<*mut c_void>,
    device: u64,
    arrived: Raw<CUevent>,
    emptied: Raw<CUevent>,
}

impl Stage {
    fn new(size: usize) -> Outcome<Stage> {
        let (host, none) = (Raw(std::ptr::null_mut()), Raw(std::ptr::null_mut()));
        let mut stage = Stage { size, host, device: 0, arrived: none, emptied: none };
        stage.arrived.0 = event::create(CUevent_flags::CU_EVENT_DISABLE_TIMING)?;
        stage.emptied.0 = event::create(CUevent_flags::CU_EVENT_DISABLE_TIMING)?;
        // SAFETY: both are written before they are read.
        unsafe {
            stage.host.0 = result::malloc_host(size, 0)?;
            stage.device = result::malloc_sync(size)?;
        }
        Ok(stage)
    }

    fn is_empty(&self) -> bool {
        // SAFETY: the event is live.
        unsafe { event::query(self.emptied.0) }.is_ok()
    }
}

impl Drop for Stage {
    fn drop(&mut self) {
        // SAFETY: each is freed once, after the work that uses it. A failure leaves nothing to do.
        unsafe {
            for event in [self.arrived.0, self.emptied.0].into_iter().filter(|it| !it.is_null()) {
                let _ = (event::synchronize(event), event::destroy(event));
            }
            if !self.host.0.is_null() {
                let _ = result::free_host(self.host.0);
            }
            if self.device != 0 {
                let _ = result::free_sync(self.device);
            }
        }
    }
}

impl Stages {
    /// A smaller copy takes no longer than the calls that would hide it.
    pub const WORTHWHILE: usize = 256 << 10;

    pub fn clear(&mut self) {
        self.stages.clear();
    }

    /// An empty stage of at least `len` bytes, if there is memory for one.
    fn take(&mut self, len: usize) -> Outcome<Option<Stage>> {
        let size = len.next_power_of_two().max(Self::WORTHWHILE);
        // Stages are emptied in order, so only the oldest that fits has to be asked.
        let oldest = self.stages.iter().position(|stage| stage.size == size);
        let is_full = |stages: &VecDeque<Stage>| {
            stages.len() >= MAX_STAGES
                || stages.iter().map(|it| it.size).sum::<usize>() + size > MAX_BYTES
        };
        if let Some(at) = oldest.filter(|&at| is_full(&self.stages) || self.stages[at].is_empty()) {
            // SAFETY: the event is live.
            unsafe { event::synchronize(self.stages[at].emptied.0)? };
            return Ok(self.stages.remove(at));
        }
        while is_full(&self.stages) {
            self.stages.pop_front();
        }
        Ok(Stage::new(size).ok())
    }

    /// Queues the copy, so that later work on `main` sees it. False means that it has to be redone
    /// in some other way.
    ///
    /// # Safety
    /// `to` is device memory of the length of `bytes`, which only work on `main` uses.
    pub unsafe fn upload(&mut self, main: CUstream, to: u64, bytes: &[u8]) -> Outcome<bool> {
        let side = match self.stream {
            Some(side) => side.0,
            None => self.stream.insert(Raw(stream::create(stream::StreamKind::NonBlocking)?)).0,
        };
        for (piece, to) in bytes.chunks(PIECE).zip((to..).step_by(PIECE)) {
            let Some(stage) = self.take(piece.len())? else { return Ok(false) };
            // SAFETY: the caller's contract. The stage is large enough, no earlier work uses it any
            // more, and none will until `emptied` has passed.
            unsafe {
                let pinned = std::slice::from_raw_parts_mut(stage.host.0.cast::<u8>(), piece.len());
                pinned.copy_from_slice(piece);
                result::memcpy_htod_async(stage.device, pinned, side)?;
                event::record(stage.arrived.0, side)?;
                stream::wait_event(
                    main,
                    stage.arrived.0,
                    CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT,
                )?;
                result::memcpy_dtod_async(to, stage.device, piece.len(), main)?;
                event::record(stage.emptied.0, main)?;
            }
            self.stages.push_back(stage);
        }
        Ok(true)
    }
}
