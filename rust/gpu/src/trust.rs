//! Whether a device may take a fast path. Each is tried once, at its first use.

use std::cell::Cell;
use std::sync::{Arc, OnceLock};

use burnish_ir::{Device, ErrorKind, FastPath, Result};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::cache::Cache;
use crate::device::Gpu;
use crate::discovery::Found;
use crate::warnings::warn;

/// Raises unless a path gives the CPU's results.
pub type Trial = fn(Device, FastPath) -> Result<()>;

thread_local! {
    /// The path that this thread is trying, and whether the trial has taken it yet.
    static TRYING: Cell<Option<(FastPath, bool)>> = const { Cell::new(None) };
}

pub fn is_trying() -> bool {
    tried().is_some()
}

/// The path that this thread is trying.
pub fn tried() -> Option<FastPath> {
    TRYING.get().map(|(path, _)| path)
}

/// Says that work has gone the way of `path`. A trial that never does proves nothing.
pub fn note_use(path: FastPath) {
    TRYING.set(TRYING.get().map(|(tried, is_used)| (tried, is_used || tried == path)));
}

pub struct Verdicts {
    /// `None` trusts every path.
    trial: Option<Trial>,
    cache: Option<Cache>,
    known: Mutex<FxHashMap<FastPath, Arc<OnceLock<Found<()>>>>>,
}

impl Verdicts {
    pub fn new(trial: Option<Trial>, cache: Option<Cache>) -> Verdicts {
        Verdicts { trial, cache, known: Mutex::default() }
    }

    /// It must not be called on the device's thread, nor with a lock that a launch takes.
    pub fn allow(&self, gpu: &Gpu, path: FastPath) -> bool {
        match TRYING.get() {
            Some((
                FastPath::AttentionOnTensorCores(_)
                | FastPath::FlashAttention(_)
                | FastPath::CudnnAttention(_),
                _,
            )) if path == FastPath::Attention => true,
            Some((tried, _)) => tried == path,
            None => {
                let verdict = self.known.lock().entry(path).or_default().clone();
                verdict.get_or_init(|| self.decide(gpu, path)).is_ok()
            }
        }
    }

    /// Each path that this process or an earlier one has a verdict on. It tries none.
    pub fn list(&self, gpu: &Gpu) -> Vec<(FastPath, Found<()>)> {
        let known = self.known.lock().clone();
        let verdict = |path| {
            known.get(&path).and_then(|it| it.get().cloned()).or_else(|| self.recall(gpu, path))
        };
        FastPath::all().filter_map(|path| Some((path, verdict(path)?))).collect()
    }

    /// The verdict that needs no trial, if there is one.
    fn recall(&self, gpu: &Gpu, path: FastPath) -> Option<Found<()>> {
        let build = match gpu.native.as_ref().map(|native| native.build_for(path)).transpose() {
            Ok(build) => build,
            Err(obstacle) => return Some(Err(obstacle)),
        };
        let (_, reason) = self.cache.as_ref()?.read((path, build))?;
        Some(if reason.is_empty() { Ok(()) } else { Err(String::from_utf8_lossy(&reason).into()) })
    }

    fn decide(&self, gpu: &Gpu, path: FastPath) -> Found<()> {
        let verdict = match (self.recall(gpu, path), self.trial) {
            (Some(verdict), _) => verdict,
            (None, None) => Ok(()),
            (None, Some(trial)) => match self.hold(gpu, path, trial) {
                Some(verdict) => verdict,
                None => return Err("it did not take its trial, and may in another process".into()),
            },
        };
        if let Err(reason) = &verdict {
            let device = gpu.device;
            warn(format!(
                "{device} will do without {path}, and use a slower way that gives the same \
                 results: {reason}"
            ));
        }
        verdict
    }

    /// Holds a trial, and stores its verdict. There is none if it ran out of memory or threads, or
    /// never took the path.
    fn hold(&self, gpu: &Gpu, path: FastPath, trial: Trial) -> Option<Found<()>> {
        gpu.check_usable().ok()?;
        let attempt = || {
            TRYING.set(Some((path, false)));
            (trial(gpu.device, path), TRYING.get() == Some((path, true)))
        };
        let outcome = std::thread::scope(|scope| {
            std::thread::Builder::new().spawn_scoped(scope, attempt).ok()?.join().ok()
        });
        let verdict = match outcome? {
            (Err(error), true) if error.kind() != ErrorKind::OutOfMemory => Err(format!(
                "it failed its trial ({}); please report this with the output of `burnish info`",
                error.reason()
            )),
            (Ok(()), true) => Ok(()),
            _ => return None,
        };
        // Earlier work, and not the trial, may be what has lost the device.
        if let Some(cache) = self.cache.as_ref().filter(|_| gpu.check_usable().is_ok()) {
            let build = gpu.native.as_ref().and_then(|native| native.build_for(path).ok());
            let reason = verdict.clone().err().unwrap_or_default();
            let _ = cache.write((path, build), &(Vec::new(), reason.into_bytes()));
        }
        Some(verdict)
    }
}
