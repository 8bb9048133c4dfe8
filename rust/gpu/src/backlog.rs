//! Launches that their thread does not wait for.
//!
//! CubeCL serves a device from a thread of its own, and a hop there and back takes longer than a
//! small kernel does. So work that updates no state is only posted. That thread takes it in order,
//! and before any call that does wait.

use std::collections::VecDeque;
use std::sync::Arc;

use burnish_ir::{Error, Result};
use cubecl_common::device::{DeviceId, DeviceService, ServerUtilitiesHandle};
use cubecl_common::device_handle::DeviceHandle;
use cubecl_core::prelude::Client;
use parking_lot::Mutex;

use crate::device::{Gpu, Outcome};

/// A thread that is this far ahead waits.
const MAX_JOBS: usize = 256;

pub type Job = Box<dyn FnOnce(&Client) -> Outcome<()> + Send>;

/// Each service of a device runs on its thread. This one only gets us there.
struct Courier;

impl DeviceService for Courier {
    fn init(_: DeviceId) -> Self {
        Courier
    }

    fn utilities(&self) -> ServerUtilitiesHandle {
        Arc::new(())
    }
}

pub struct Backlog {
    courier: DeviceHandle<Courier>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    jobs: VecDeque<Job>,
    /// Whether the device's thread is taking the jobs, or has been asked to.
    is_served: bool,
    /// The first error of a job since the last one was raised.
    refusal: Option<Error>,
}

impl Backlog {
    pub fn new(client: &Client) -> Backlog {
        #[cfg(unix)]
        {
            extern "C" fn finish() {
                crate::discovery::gpus().for_each(|gpu| _ = gpu.backlog.settle(gpu));
            }
            // SAFETY: the function takes nothing, and this library is never unloaded. It runs before
            // the driver's own, which would take the driver away in the middle of a launch.
            unsafe { libc::atexit(finish) };
        }
        Backlog { courier: DeviceHandle::new(client.service_id().device), state: Mutex::default() }
    }

    /// Raises the error of an earlier job, if one is known.
    pub fn post(&self, gpu: &'static Gpu, job: Job) -> Result<()> {
        let mut state = self.state.lock();
        state.refusal.take().map_or(Ok(()), Err)?;
        state.jobs.push_back(job);
        let (is_full, was_served) = (state.jobs.len() >= MAX_JOBS, state.is_served);
        state.is_served = true;
        drop(state);
        if !was_served {
            self.courier.submit(|_| gpu.serve_backlog());
            self.courier.flush_queue();
        }
        if is_full { self.settle(gpu) } else { Ok(()) }
    }

    /// Waits until the driver has every job, and raises the error of any.
    pub fn settle(&self, gpu: &Gpu) -> Result<()> {
        gpu.check_usable()?;
        let is_pending = |state: &State| state.is_served || !state.jobs.is_empty();
        if is_pending(&self.state.lock()) {
            gpu.submit(|_| Ok(()))?;
        }
        // A trial would take the error for its own.
        self.state.lock().refusal.take_if(|_| !crate::trust::is_trying()).map_or(Ok(()), Err)
    }

    /// On the device's thread, hands `run` the next job. It says whether there was one.
    pub fn serve_one(&self, run: impl FnOnce(Job) -> Result<()>) -> bool {
        let mut state = self.state.lock();
        let job = state.jobs.pop_front();
        state.is_served = job.is_some();
        drop(state);
        let Some(job) = job else { return false };
        if let Err(error) = run(job) {
            self.state.lock().refusal.get_or_insert(error);
        }
        true
    }

    /// Leaves the jobs to the next call.
    pub fn postpone(&self) {
        self.state.lock().is_served = false;
    }
}
