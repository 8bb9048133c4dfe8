//! What a driver offers beside CubeCL: its vendor's libraries, and a faster way to upload.

#![cfg_attr(not(feature = "cuda"), allow(dead_code))]

use std::any::Any;
use std::sync::Arc;

use burnish_ir::{Conv, DType, FastPath, Precision};
use cubecl_core::prelude::Client;
use cubecl_core::server::Handle;

use crate::device::Outcome;
use crate::discovery::Found;

/// Each operand of a [`Routine`] begins at a multiple of this many bytes.
pub const OPERAND_ALIGNMENT: usize = 16;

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
    /// `buffers` are the two factors, the result, the workspace and any bias, each from its first
    /// element, and as large and as aligned as the problem says.
    unsafe fn launch(&self, client: &Client, buffers: &[Handle]) -> Outcome<Vec<Pin>>;
}

pub enum Problem {
    Matmul(MatmulProblem),
    Conv(ConvProblem),
}

/// The result is contiguous.
pub struct MatmulProblem {
    pub batches: usize,
    /// The rows, the depth and the columns.
    pub sizes: [usize; 3],
    pub factors: [Matrix; 2],
    pub dtype: DType,
    pub result: DType,
    /// It has the result's dtype.
    pub has_bias: bool,
    pub precision: Precision,
}

#[derive(Clone, Copy)]
pub struct Matrix {
    /// Whether its rows are contiguous, and not its columns.
    pub by_rows: bool,
    /// From one of those to the next.
    pub pitch: usize,
    pub batch_stride: usize,
}

/// On two spatial axes, with the same padding at both ends. All three operands are channels-last.
pub struct ConvProblem {
    pub conv: Conv,
    /// Of the input, the weight and the output.
    pub shapes: [[usize; 4]; 3],
    pub dtype: DType,
}
