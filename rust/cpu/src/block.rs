//! Zeroed memory from the system, on huge pages where it has them.
//!
//! With small pages, translating addresses takes a tenth of the time of streaming a model's weights.

/// A cache line, and the widest vector.
pub const ALIGN: usize = 64;

/// Memory of which `size` bytes from `start` are usable. It costs nothing until it is used.
pub struct Block {
    /// It is empty for a block that is mapped.
    heap: Vec<u8>,
    pub start: *mut u8,
    pub size: usize,
}

// SAFETY: the block owns what `start` points to. Writes through it follow the contract of
// `Launch::run`.
unsafe impl Send for Block {}
// SAFETY: as above.
unsafe impl Sync for Block {}

impl Block {
    pub fn new(size: usize) -> Option<Block> {
        #[cfg(target_os = "linux")]
        if size >= mapped::SMALLEST {
            return Some(Block { heap: Vec::new(), start: mapped::take(size)?, size });
        }
        let mut heap = bytemuck::allocation::try_zeroed_vec::<u8>(size.checked_add(ALIGN)?).ok()?;
        let first = heap.as_mut_ptr();
        Some(Block { start: first.wrapping_add(first.align_offset(ALIGN)), heap, size })
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        #[cfg(target_os = "linux")]
        if self.heap.is_empty() {
            // SAFETY: these pages are the block's alone.
            unsafe { mapped::release(self.start.addr(), self.size) };
        }
    }
}

/// Blocks are cut from a region in turn, so that neighbours share huge pages. Each is unmapped alone.
#[cfg(target_os = "linux")]
mod mapped {
    use std::ops::Range;

    use crate::fork::PerProcess;

    /// The C library would map a block this large too.
    pub const SMALLEST: usize = 128 << 10;
    const HUGE_PAGE: usize = 2 << 20;
    const REGION: usize = 16 << 20;

    /// The addresses that are left of the latest region.
    static REST: PerProcess<Range<usize>> = PerProcess::new();

    fn in_pages(size: usize) -> Option<usize> {
        // SAFETY: it only reads a setting.
        size.checked_next_multiple_of(unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize)
    }

    pub fn take(size: usize) -> Option<*mut u8> {
        let size = in_pages(size)?;
        if size > REGION / 4 {
            return map(size).map(std::ptr::with_exposed_provenance_mut);
        }
        let mut rest = REST.lock();
        if rest.len() < size {
            let start = map(REGION)?;
            let old = std::mem::replace(&mut *rest, start..start + REGION);
            // SAFETY: no block has those.
            unsafe { release(old.start, old.len()) };
        }
        rest.start += size;
        Some(std::ptr::with_exposed_provenance_mut(rest.start - size))
    }

    /// Whole pages, from the start of a huge one on.
    fn map(size: usize) -> Option<usize> {
        let (len, kind) = (size.checked_add(HUGE_PAGE)?, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: the mapping is new, and only its spare ends are released.
        unsafe {
            let all = libc::mmap(
                std::ptr::null_mut(),
                len,
                libc::PROT_READ | libc::PROT_WRITE,
                kind,
                -1,
                0,
            );
            (all != libc::MAP_FAILED).then(|| libc::madvise(all, len, libc::MADV_HUGEPAGE))?;
            let (first, start) = (all.expose_provenance(), all.addr().next_multiple_of(HUGE_PAGE));
            release(first, start - first);
            release(start + size, first + HUGE_PAGE - start);
            Some(start)
        }
    }

    /// # Safety
    /// Nothing uses the pages that these bytes lie in.
    pub unsafe fn release(start: usize, len: usize) {
        let start = std::ptr::with_exposed_provenance_mut(start);
        // SAFETY: the caller's contract. A process that has too many mappings cannot split one, and
        // gives back only the memory.
        unsafe {
            if len > 0 && libc::munmap(start, len) != 0 {
                libc::madvise(start, len, libc::MADV_DONTNEED);
            }
        }
    }
}
