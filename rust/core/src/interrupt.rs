//! Stopping a long loop when the user asks.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use burnish_ir::{Result, bail};

/// Starts to watch for an interrupt, until the result is dropped. That says whether one has come.
pub type Hook = fn() -> Box<dyn Fn() -> bool>;

static HOOK: OnceLock<Hook> = OnceLock::new();

pub fn set_hook(hook: Hook) {
    HOOK.get_or_init(|| hook);
}

pub(crate) struct Watch {
    from: Instant,
    interrupted: Option<Box<dyn Fn() -> bool>>,
}

impl Watch {
    /// An interrupt within `patience` is left for the caller to find afterwards.
    pub fn after(patience: Duration) -> Watch {
        Watch { from: Instant::now() + patience, interrupted: None }
    }

    pub fn check(&mut self) -> Result<()> {
        match &self.interrupted {
            Some(interrupted) if interrupted() => bail!(Interrupted, "interrupted"),
            None if Instant::now() >= self.from => self.interrupted = HOOK.get().map(|hook| hook()),
            _ => {}
        }
        Ok(())
    }
}
