//! Warnings that wait for the host language to take them.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;

static WARNINGS: Mutex<Vec<String>> = Mutex::new(Vec::new());
static HAS_WARNINGS: AtomicBool = AtomicBool::new(false);

pub fn warn(text: String) {
    let mut warnings = WARNINGS.lock();
    warnings.push(text);
    HAS_WARNINGS.store(true, Relaxed);
}

/// A warning that the user has not been given yet.
#[inline]
pub fn take_warning() -> Option<String> {
    if !HAS_WARNINGS.load(Relaxed) {
        return None;
    }
    let mut warnings = WARNINGS.lock();
    HAS_WARNINGS.store(warnings.len() > 1, Relaxed);
    (!warnings.is_empty()).then(|| warnings.remove(0))
}
