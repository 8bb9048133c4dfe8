//! Device memory, and the pool that keeps freed blocks.
//!
//! CubeCL has a pool too, but it refuses a buffer above a quarter of the device, moves live ones,
//! and reports a failure only when the buffer is read. So it serves only small blocks, each large
//! one is an allocation of its own, and each new one is checked at once.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use burnish_ir::{Buffer, Error, ErrorKind, MemoryStats, Result, Storage, error};
use cubecl_core::server::Handle;
use parking_lot::Mutex;

use crate::device::Gpu;

/// Every driver accepts a buffer that begins at a multiple of this.
pub const ALIGNMENT: usize = 512;
/// Larger blocks are allocations of their own. Some drivers allow only 4,096 of those.
const SMALL: usize = 1 << 20;
/// The pool may always keep this much. Beyond it, it keeps no more than the peak in use.
const MIN_KEPT: usize = 256 << 20;

#[derive(Clone)]
pub struct Block {
    /// It stands for the address, and stays the same when the block is used again.
    pub id: u64,
    pub handle: Handle,
    pub size: usize,
}

impl Block {
    pub fn new(handle: Handle, size: usize) -> Block {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Block { id: NEXT.fetch_add(1, Relaxed), handle, size }
    }

    /// `len` bytes from `start`. Copies move whole words.
    pub fn part(&self, start: usize, len: usize) -> Handle {
        let after = self.size - start - len.next_multiple_of(4);
        self.handle.clone().offset_start(start as u64).offset_end(after as u64)
    }
}

#[derive(Default)]
pub struct Pool(Mutex<State>);

#[derive(Default)]
struct State {
    /// By size and id.
    free: BTreeMap<(usize, u64), Block>,
    kept: usize,
    /// The bytes of the blocks that are out: in tensors, and in graphs' workspace.
    in_use: usize,
    workspace: usize,
    peak: usize,
    /// Rises at each failure. An older block may bear CubeCL's mark of it, so it is not kept.
    era: u64,
}

/// A block that is out of the pool.
pub struct Memory {
    gpu: &'static Gpu,
    pub block: Block,
    /// The span of [`crate::faults`] that has last written it, or 0.
    pub span: AtomicU64,
    era: u64,
    is_workspace: bool,
}

impl Memory {
    pub fn of(buffer: &Buffer) -> &Memory {
        (&**buffer as &dyn Any).downcast_ref().expect("the buffer is on a GPU")
    }
}

impl Storage for Memory {
    fn bytes(&self) -> usize {
        self.block.size
    }

    fn host(&self) -> Option<*mut u8> {
        None
    }

    fn is_owned(&self) -> bool {
        true
    }
}

/// All work is on one stream, so a block can be used again before the work on it has run.
impl Drop for Memory {
    fn drop(&mut self) {
        // In a forked child, the lock may be held for ever.
        if self.gpu.is_forked() {
            return;
        }
        let (mut state, block) = (self.gpu.pool.0.lock(), &self.block);
        *state.tally(self.is_workspace) -= block.size;
        if self.era == state.era {
            state.kept += block.size;
            state.free.insert((block.size, block.id), block.clone());
        }
    }
}

impl State {
    fn tally(&mut self, is_workspace: bool) -> &mut usize {
        if is_workspace { &mut self.workspace } else { &mut self.in_use }
    }
}

/// Sizes go up in steps of an eighth at most, so that blocks are likely to fit again.
fn size_class(bytes: usize) -> usize {
    let step = (bytes.next_power_of_two() / 16).clamp(ALIGNMENT, 2 << 20);
    bytes.max(1).next_multiple_of(step)
}

impl Pool {
    pub fn take(&self, gpu: &'static Gpu, bytes: usize, is_workspace: bool) -> Result<Arc<Memory>> {
        gpu.check_usable()?;
        if bytes as u64 > gpu.largest_buffer {
            return Err(self.exhausted(gpu, bytes));
        }
        let size = size_class(bytes);
        let block = self.reuse(size).map_or_else(|| self.grow(gpu, size), Ok)?;
        let mut state = self.0.lock();
        *state.tally(is_workspace) += block.size;
        state.peak = state.peak.max(state.in_use);
        Ok(Arc::new(Memory { gpu, block, span: 0.into(), era: state.era, is_workspace }))
    }

    fn reuse(&self, size: usize) -> Option<Block> {
        let mut state = self.0.lock();
        let (&key, _) = state.free.range((size, 0)..=(size + size / 8, u64::MAX)).next()?;
        state.kept -= key.0;
        state.free.remove(&key)
    }

    fn grow(&self, gpu: &Gpu, size: usize) -> Result<Block> {
        let attempt = || {
            // Some drivers hand out more than there is, and then crawl or are killed.
            if (self.stats().reserved + size) as u64 > gpu.memory {
                return Err(self.exhausted(gpu, size));
            }
            gpu.submit(|client| {
                let handle = match size > SMALL {
                    true => client.memory_dedicated_allocation(size, |size| client.empty(size)),
                    false => client.empty(size),
                };
                client.check([&handle]).map(|()| Block::new(handle, size))
            })
        };
        let is_swollen = |state: &State| state.kept > state.peak.max(MIN_KEPT);
        if is_swollen(&self.0.lock()) {
            self.clear();
        }
        let is_short = |error: &Error| error.kind() == ErrorKind::OutOfMemory;
        match attempt() {
            Err(error) if is_short(&error) => gpu.release_memory()?,
            outcome => return outcome,
        }
        attempt().map_err(|error| if is_short(&error) { self.exhausted(gpu, size) } else { error })
    }

    fn exhausted(&self, gpu: &Gpu, bytes: usize) -> Error {
        let (device, in_use) = (gpu.device, self.stats().in_use);
        let limit = match bytes as u64 > gpu.largest_buffer && gpu.largest_buffer < gpu.memory {
            true => format!("takes at most {} in one tensor", gpu.largest_buffer),
            false => format!("has {}, of which Burnish's tensors hold {in_use}", gpu.memory),
        };
        error!(
            OutOfMemory,
            "cannot allocate {bytes} bytes on {device}, which {limit}; use smaller batches or \
             tensors, or free some";
            bytes = bytes, device = device.to_string()
        )
    }

    pub fn clear(&self) {
        let mut state = self.0.lock();
        state.free.clear();
        state.kept = 0;
    }

    /// Also keeps none of the blocks that are out now.
    pub fn retire(&self) {
        self.0.lock().era += 1;
        self.clear();
    }

    pub fn stats(&self) -> MemoryStats {
        let State { in_use, peak, kept, workspace, .. } = *self.0.lock();
        MemoryStats { in_use, peak, reserved: in_use + workspace + kept }
    }
}
