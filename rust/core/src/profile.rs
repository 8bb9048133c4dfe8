//! Timing each kernel that one thread runs.

use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};

use burnish_ir::{Device, Result, bail};
use rustc_hash::FxHashMap;

use crate::device;

/// The timeline ends after this many calls. The totals go on.
const MAX_EVENTS: usize = 1 << 20;

/// One kernel on operands of one type.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct KernelInfo {
    pub name: String,
    pub operands: String,
    pub device: Device,
    /// The distinct elements that one call reads and writes.
    pub bytes: usize,
    /// In products alone. A multiply-add is two.
    pub flops: usize,
}

pub struct Total {
    pub kernel: KernelInfo,
    pub calls: usize,
    pub time: Duration,
}

pub struct Event {
    /// Its place in [`Profile::totals`].
    pub kernel: usize,
    pub start: Duration,
    pub time: Duration,
}

pub struct Profile {
    pub totals: Vec<Total>,
    pub events: Vec<Event>,
    pub began: Instant,
    places: FxHashMap<KernelInfo, usize>,
}

thread_local! {
    static IS_ON: Cell<bool> = const { Cell::new(false) };
    static PROFILE: RefCell<Option<Profile>> = const { RefCell::new(None) };
}

pub fn start() -> Result<()> {
    if IS_ON.replace(true) {
        bail!(Argument, "this thread is already being profiled; profiles do not nest");
    }
    let (totals, events, places) = Default::default();
    PROFILE.set(Some(Profile { totals, events, began: Instant::now(), places }));
    Ok(())
}

pub fn stop() -> Option<Profile> {
    IS_ON.set(false);
    PROFILE.take()
}

#[inline]
pub(crate) fn is_on() -> bool {
    IS_ON.get()
}

/// Runs `f`. While profiling, it does so between two waits for `device`, as one call of `kernel`.
pub(crate) fn timed<R>(
    device: Device,
    kernel: impl FnOnce() -> KernelInfo,
    f: impl FnOnce() -> Result<R>,
) -> Result<R> {
    if !is_on() {
        return f();
    }
    device::synchronize(device)?;
    let start = Instant::now();
    let result = f()?;
    device::synchronize(device)?;
    let time = start.elapsed();
    PROFILE.with_borrow_mut(|profile| profile.as_mut().map(|it| it.note(kernel(), start, time)));
    Ok(result)
}

impl Profile {
    fn note(&mut self, kernel: KernelInfo, start: Instant, time: Duration) {
        let totals = &mut self.totals;
        let place = *self.places.entry(kernel).or_insert_with_key(|kernel| {
            totals.push(Total { kernel: kernel.clone(), calls: 0, time: Duration::ZERO });
            totals.len() - 1
        });
        totals[place].calls += 1;
        totals[place].time += time;
        if self.events.len() < MAX_EVENTS {
            self.events.push(Event { kernel: place, start: start - self.began, time });
        }
    }
}

impl KernelInfo {
    /// Work that is no kernel of a program.
    pub(crate) fn plain(name: &str, operands: String, device: Device, bytes: usize) -> KernelInfo {
        KernelInfo { name: name.into(), operands, device, bytes, flops: 0 }
    }
}
