//! The GPU backend: our own kernels and Burn's, which CubeCL compiles and runs on CUDA, Vulkan and Metal.
//!
//! Nothing here starts a driver or a thread until a device is asked about.

#![cfg(any(feature = "cuda", feature = "vulkan", feature = "metal"))]

#[cfg(not(all(persistence, compilation_cache)))]
compile_error!("RUSTFLAGS must include the flags in .cargo/config.toml, which it replaces");

mod backlog;
mod burn;
mod cache;
mod capabilities;
mod choices;
mod code;
mod compile;
#[cfg(feature = "cuda")]
mod cuda;
mod device;
mod discovery;
mod exchange;
mod executable;
mod faults;
mod graph;
mod kernels;
mod launch;
mod loss;
mod memory;
#[cfg(feature = "metal")]
mod metal;
mod native;
mod problem;
mod program;
mod sources;
mod submissions;
mod timing;
mod trust;
#[cfg(feature = "vulkan")]
mod vulkan;
mod warnings;

pub use cache::folder as cache_folder;
pub use discovery::{Adapter, adapters, set_nvidia_folders, started};
pub use warnings::{take_warning, warn};

/// The most inputs and outputs of a fused kernel. Metal binds 31 buffers, and a few are our own.
const MAX_OPERANDS: usize = 26;
