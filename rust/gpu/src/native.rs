//! What a driver offers beside CubeCL: its vendor's libraries, and a faster way to upload.

#![cfg_attr(not(feature = "cuda"), allow(dead_code))]

use std::any::Any;
use std::sync::Arc;

use burnish_ir::FastPath;
use cubecl_core::prelude::Client;
use cubecl_core::server::Handle;

use crate::device::Outcome;
use crate::discovery::Found;
use crate::problem::Problem;

/// Each operand of a [`Routine`], or of one of Burn's kernels, begins at a multiple of this many bytes.
pub const OPERAND_ALIGNMENT: usize = burnish_burn::ALIGNMENT;

/// Its methods that take a client are called on the device's thread.
pub trait Native: Send + Sync {
    /// Whether a library for such problems is in use.
    fn offers(&self, problem: &Problem) -> bool;

    /// What tells the library behind `path` from other builds; or what is missing for `path`.
    fn build_for(&self, path: FastPath) -> Found<String>;

    /// The library's way to solve `problem`, if it has one.
    fn prepare(&self, client: &Client, problem: &Problem) -> Option<Arc<dyn Routine>>;

    /// Queues a copy of `bytes` that does not wait for the kernels before it, or returns false.
    fn upload(&self, client: &Client, to: &Handle, bytes: &[u8]) -> Outcome<bool>;

    /// Calls `f` with the stream and the address of each buffer.
    fn expose(
        &self,
        client: &Client,
        buffers: &[Handle],
        f: &mut dyn FnMut(usize, &[u64]),
    ) -> Outcome<()>;

    /// Waits for all of the process's work on the device, on whichever library's stream.
    fn await_all(&self, client: &Client) -> Outcome<()>;

    /// The address of `buffer`, which holds while the pins are kept.
    fn address(&self, client: &Client, buffer: &Handle) -> Outcome<(u64, Vec<Pin>)>;

    /// Queues a copy of another library's memory.
    ///
    /// # Safety
    /// `from` is memory of this device, and both it and `to` have `len` bytes.
    unsafe fn copy(&self, client: &Client, to: &Handle, from: u64, len: usize) -> Outcome<()>;

    /// Frees the memory that uploads pass through.
    fn release(&self);
}

/// It keeps some memory where it is.
pub type Pin = Box<dyn Any + Send>;

pub trait Routine: Send + Sync {
    fn workspace_bytes(&self) -> usize;

    /// Queues it.
    ///
    /// # Safety
    /// A product's `buffers` are the two factors, the result, the workspace and any bias. Attention's
    /// are its four tensors, the logarithms and the workspace. Each is from its first element, and as
    /// large and as aligned as the problem says.
    unsafe fn launch(&self, client: &Client, buffers: &[Handle]) -> Outcome<Vec<Pin>>;
}
