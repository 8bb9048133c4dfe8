//! Lending CUDA memory to another library, and copying from that library's.
//!
//! Each waits for the whole device, so it is right whichever streams the other library uses.

use burnish_ir::{Buffer, Result};

use crate::device::Gpu;
use crate::memory::Memory;
use crate::native::Pin;

struct Loan {
    gpu: &'static Gpu,
    _buffer: Buffer,
    _pins: Vec<Pin>,
}

/// The borrower may still have work queued that reads the memory, which is about to be used again.
impl Drop for Loan {
    fn drop(&mut self) {
        let _ = self.gpu.cuda().and_then(|cuda| self.gpu.submit(|client| cuda.await_all(client)));
    }
}

pub fn lend(gpu: &'static Gpu, buffer: &Buffer) -> Result<(u64, Box<dyn Send>)> {
    let (cuda, memory) = (gpu.cuda()?, Memory::of(buffer));
    gpu.backlog.settle(gpu)?;
    gpu.faults.read(gpu, &[memory], Vec::new())?;
    let (address, pins) = gpu.submit(|client| {
        client.check([&memory.block.handle])?;
        cuda.await_all(client)?;
        cuda.address(client, &memory.block.handle)
    })?;
    Ok((address, Box::new(Loan { gpu, _buffer: buffer.clone(), _pins: pins })))
}

/// # Safety
/// `address` is memory of this device, of so many `bytes`.
pub unsafe fn copy(gpu: &'static Gpu, address: u64, bytes: usize) -> Result<Buffer> {
    let (cuda, memory) = (gpu.cuda()?, gpu.pool.take(gpu, bytes, false)?);
    gpu.launch(|client| {
        cuda.await_all(client)?;
        // SAFETY: the caller's contract.
        unsafe { cuda.copy(client, &memory.block.handle, address, bytes)? };
        cuda.await_all(client)
    })?;
    Ok(memory)
}
