//! Keeping each submission to Vulkan or Metal short.
//!
//! Windows and Linux's AMD driver reset a device that takes two seconds over one. So launches are
//! submitted once their work reaches a bound, and a kernel with more is launched in parts.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use cubecl_core::prelude::Client;

use crate::device::Outcome;

/// In the units of `Task::work`, of which one is 16 flops or a few steps on one element. A slow
/// integrated GPU takes about a fifth of a second over this, and a slow card over [`LONG`].
#[cfg_attr(not(any(feature = "vulkan", target_os = "macos")), allow(dead_code))]
pub const SHORT: usize = 1 << 29;
#[cfg_attr(not(any(feature = "vulkan", target_os = "macos")), allow(dead_code))]
pub const LONG: usize = 1 << 33;
/// For `BURNISH_GPU_LIMITS=short-submissions`.
pub const TINY: usize = 1 << 12;

pub struct Submissions {
    /// The most work in one, or `None` if the driver takes each launch as it comes.
    pub longest: Option<usize>,
    /// The work since the last one that we have made. CubeCL makes others, which only shortens them.
    pending: AtomicUsize,
    pub count: AtomicUsize,
}

impl Submissions {
    pub fn new(longest: Option<usize>) -> Submissions {
        Submissions { longest, pending: 0.into(), count: 0.into() }
    }

    /// Into how many launches a kernel of so much work has to be cut.
    pub fn parts(&self, work: usize) -> usize {
        self.longest.map_or(1, |longest| work.div_ceil(longest).max(1))
    }

    /// Makes room for a launch. It is called on the device's thread.
    pub fn admit(&self, client: &Client, work: usize) -> Outcome<()> {
        if self.parts(self.pending.load(Relaxed).saturating_add(work)) > 1 {
            self.submit(client)?;
        }
        self.pending.fetch_add(self.longest.map_or(0, |longest| work.min(longest)), Relaxed);
        Ok(())
    }

    pub fn submit(&self, client: &Client) -> Outcome<()> {
        if self.pending.swap(0, Relaxed) == 0 {
            return Ok(());
        }
        self.count.fetch_add(1, Relaxed);
        client.flush()
    }
}
