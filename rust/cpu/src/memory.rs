//! Buffers, and the pool that keeps freed ones, since the page faults of fresh memory cost more
//! than most kernels' arithmetic.

use std::cell::RefCell;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use burnish_ir::{Arg, Buffer, MemoryStats, Operand, Result, Storage, error};
use bytes::Bytes;

use crate::block::{ALIGN, Block};
use crate::fork::PerProcess;
use crate::packed::{self, Reads};

/// From here on, a request is checked against the machine's memory.
const LARGE: usize = 4 << 20;
/// From here on sizes are finer, since a block's spare end takes memory if it lies in a huge page.
const FINE: usize = 128 << 10;
/// The pool may always keep this much. Beyond it, it keeps no more than the peak in use.
const MIN_KEPT: usize = 64 << 20;

static IN_USE: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);
static POOL: PerProcess<Pool> = PerProcess::new();

#[derive(Default)]
struct Pool {
    /// By [`class_of`] their size.
    classes: Vec<Class>,
    kept: usize,
    clock: u64,
}

/// The free blocks of one size.
#[derive(Default)]
struct Class {
    blocks: Vec<Block>,
    last_used: u64,
}

impl Pool {
    /// A block of `size`, or of one of the next few sizes if those are fine.
    fn take(&mut self, size: usize) -> Option<Block> {
        let classes = self.classes.get_mut(class_of(size)..)?.iter_mut();
        let block = classes.take(if size < FINE { 1 } else { 4 }).find_map(|it| it.blocks.pop())?;
        self.kept -= block.size;
        Some(block)
    }

    fn put(&mut self, block: Block) {
        self.clock += 1;
        self.kept += block.size;
        let number = class_of(block.size);
        if number >= self.classes.len() {
            self.classes.resize_with(number + 1, Class::default);
        }
        let class = &mut self.classes[number];
        class.last_used = self.clock;
        class.blocks.push(block);
    }

    /// Frees blocks, those of the sizes longest unused first, until at most `limit` bytes are kept.
    fn trim(&mut self, limit: usize) {
        while self.kept > limit {
            let stocked =
                self.classes.iter().filter_map(|it| Some((it.last_used, it.blocks.last()?.size)));
            let Some((_, size)) = stocked.min() else { return };
            while self.kept > limit && self.take(size).is_some() {}
        }
    }
}

pub struct Pooled {
    block: Option<Block>,
    /// What it counts as, whichever block happened to be at hand.
    size: usize,
    pub reads: Reads,
}

impl Storage for Pooled {
    fn bytes(&self) -> usize {
        self.size
    }

    fn host(&self) -> Option<*mut u8> {
        self.block.as_ref().map(|block| block.start)
    }

    fn is_owned(&self) -> bool {
        true
    }

    fn expose(&self) {
        self.reads.expose();
    }

    fn is_exposed(&self) -> bool {
        self.reads.is_exposed()
    }
}

impl Drop for Pooled {
    fn drop(&mut self) {
        self.reads.reset();
        if let Some(block) = self.block.take() {
            IN_USE.fetch_sub(self.size, Relaxed);
            POOL.lock().put(block);
        }
    }
}

struct Borrowed(Bytes);

impl Storage for Borrowed {
    fn bytes(&self) -> usize {
        self.0.len()
    }

    fn host(&self) -> Option<*mut u8> {
        Some(self.0.as_ptr().cast_mut())
    }

    fn is_owned(&self) -> bool {
        false
    }
}

/// A read-only buffer on `owner`'s bytes, which keeps `owner` alive.
pub fn borrow(owner: impl AsRef<[u8]> + Send + 'static) -> Buffer {
    Arc::new(Borrowed(Bytes::from_owner(owner)))
}

/// Rounds up to one of 8 sizes between powers of two, or of 32, so that near sizes share blocks.
fn size_class(bytes: usize) -> Option<usize> {
    let (bytes, steps) = (bytes.max(ALIGN), if bytes < FINE { 3 } else { 5 });
    bytes.checked_next_multiple_of((1 << (bytes.ilog2() - steps)).max(ALIGN))
}

/// A small number for each size that [`size_class`] gives.
fn class_of(size: usize) -> usize {
    let shift = size.ilog2() as usize - 5;
    32 * shift + (size >> shift & 31)
}

pub fn allocate(bytes: usize) -> Result<Buffer> {
    let found = size_class(bytes).and_then(|size| {
        let kept = POOL.lock().take(size);
        kept.or_else(|| grow(size)).zip(Some(size))
    });
    let (block, size) = found.ok_or_else(|| {
        let in_use = IN_USE.load(Relaxed);
        error!(
            OutOfMemory,
            "cannot allocate {bytes} bytes on cpu, which has {} bytes, with {in_use} in use by \
             tensors",
            capacity();
            requested = bytes, in_use = in_use
        )
    })?;
    let in_use = IN_USE.fetch_add(size, Relaxed) + size;
    if in_use > PEAK.load(Relaxed) {
        PEAK.fetch_max(in_use, Relaxed);
    }
    Ok(Arc::new(Pooled { block: Some(block), size, reads: Reads::default() }))
}

fn grow(size: usize) -> Option<Block> {
    let mut limit = PEAK.load(Relaxed).max(MIN_KEPT);
    if size >= LARGE {
        // The system would grant more than it has, and kill the process when the pages are touched.
        let needed = IN_USE.load(Relaxed).checked_add(size)?;
        let spare = usize::try_from(capacity()).unwrap_or(usize::MAX).checked_sub(needed)?;
        limit = limit.min(spare / 2);
    }
    POOL.lock().trim(limit);
    Block::new(size).or_else(|| {
        empty_cache();
        Block::new(size)
    })
}

/// The bytes that this process could use: the machine's memory and swap, or its container's limit.
pub fn capacity() -> u64 {
    static CAPACITY: OnceLock<u64> = OnceLock::new();
    *CAPACITY.get_or_init(|| {
        let mut system = sysinfo::System::new();
        system.refresh_memory();
        match system.cgroup_limits().map_or(system.total_memory(), |limit| limit.total_memory) {
            0 => u64::MAX,
            memory => memory + system.total_swap(),
        }
    })
}

pub fn stats() -> MemoryStats {
    let in_use = IN_USE.load(Relaxed);
    let reserved = in_use + packed::bytes() + POOL.lock().kept;
    MemoryStats { in_use, peak: PEAK.load(Relaxed), reserved }
}

pub fn empty_cache() {
    packed::forget_all();
    POOL.lock().trim(0);
}

/// The address of the element `offset` places after `arg`'s own offset.
pub fn address<T>(arg: &Arg, offset: isize) -> *mut T {
    start(arg).cast::<T>().wrapping_offset(arg.offset + offset)
}

/// The address of a buffer's first element.
pub fn first<T>(buffer: &Buffer) -> *mut T {
    address(&Arg { buffer, offset: 0 }, 0)
}

/// The address of `operand`'s first element in `arg`.
pub fn operand_address(arg: &Arg, operand: &Operand) -> *mut u8 {
    start(arg).wrapping_offset((arg.offset + operand.layout.offset) * operand.dtype.size() as isize)
}

fn start(arg: &Arg) -> *mut u8 {
    arg.buffer.host().expect("a CPU kernel was given device memory")
}

thread_local! {
    static SCRATCH: RefCell<Vec<Vec<u8>>> = const { RefCell::new(Vec::new()) };
}

/// Working memory of a bounded size, which stays with its thread and so in that core's cache.
pub struct Scratch(Vec<u8>);

impl Scratch {
    pub fn new(bytes: usize) -> Scratch {
        let kept = SCRATCH.with_borrow_mut(Vec::pop).filter(|kept| kept.len() >= bytes + ALIGN);
        Scratch(kept.unwrap_or_else(|| vec![0; bytes + ALIGN]))
    }

    /// The first byte, aligned to a cache line.
    pub fn start(&mut self) -> *mut u8 {
        let first = self.0.as_mut_ptr();
        first.wrapping_add(first.align_offset(ALIGN))
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        SCRATCH.with_borrow_mut(|kept| kept.push(std::mem::take(&mut self.0)));
    }
}
