//! A device that the driver has given up, and waits that end when it does.

use std::cell::RefCell;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::Duration;

/// How soon a wait notices the loss, after which wgpu wakes nobody.
const PATIENCE: Duration = Duration::from_millis(100);

static IS_ANY_LOST: AtomicBool = AtomicBool::new(false);

thread_local! {
    static LAST_PANIC: RefCell<Option<String>> = const { RefCell::new(None) };
}

/// Why a device is lost, once it is.
#[derive(Clone, Default)]
pub struct Loss(Arc<OnceLock<String>>);

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

impl Loss {
    pub fn set(&self, cause: String) {
        self.0.get_or_init(|| cause);
        IS_ANY_LOST.store(true, Relaxed);
    }

    pub fn cause(&self) -> Option<&String> {
        self.0.get()
    }

    /// The result of `work`, or `None` if the device is lost: its copies finish with no numbers.
    pub fn wait<R>(&self, work: impl Future<Output = R>) -> Option<R> {
        let (mut work, waker) = (pin!(work), Waker::from(Arc::new(Unpark(thread::current()))));
        while self.cause().is_none() {
            match work.as_mut().poll(&mut Context::from_waker(&waker)) {
                Poll::Ready(result) => return self.cause().is_none().then_some(result),
                Poll::Pending => thread::park_timeout(PATIENCE),
            }
        }
        None
    }
}

/// CubeCL's thread only logs a panic, and goes on as if the work had been done.
pub fn watch_panics() {
    let previous = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |info| {
        LAST_PANIC.set(Some(info.to_string()));
        // wgpu panics on whichever thread next uses a lost device, and the error says it all.
        if !IS_ANY_LOST.load(Relaxed) {
            previous(info);
        }
    }));
}

/// This thread's last panic since the last call.
pub fn take_panic() -> Option<String> {
    LAST_PANIC.take()
}
