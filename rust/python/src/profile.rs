//! What `burnish.profile` and `burnish.benchmark` need.

use burnish_core::profile::{self, Event, Total};
use pyo3::prelude::*;

use crate::entry::entry;

/// Name, operands, device, calls, seconds, bytes and flops.
type Row = (String, String, String, usize, f64, u128, u128);
/// A row's index, and the start and the length of one of its calls, in seconds.
type Call = (usize, f64, f64);

#[pyfunction]
fn start_profile() -> PyResult<()> {
    entry("profile", || Ok(profile::start()?))
}

/// The seconds since the start, the totals and the timeline.
#[pyfunction]
fn stop_profile() -> (f64, Vec<Row>, Vec<Call>) {
    let Some(profile) = profile::stop() else { return Default::default() };
    let row = |Total { kernel, calls, time }| {
        let [bytes, flops] = [kernel.bytes, kernel.flops].map(|n| n as u128 * calls as u128);
        let device = kernel.device.to_string();
        (kernel.name, kernel.operands, device, calls, time.as_secs_f64(), bytes, flops)
    };
    let call = |Event { kernel, start, time }| (kernel, start.as_secs_f64(), time.as_secs_f64());
    (
        profile.began.elapsed().as_secs_f64(),
        profile.totals.into_iter().map(row).collect(),
        profile.events.into_iter().map(call).collect(),
    )
}

#[pyfunction]
fn synchronize_all() -> PyResult<()> {
    entry("benchmark", || Ok(burnish_core::device::synchronize_all()?))
}

pub fn register(m: &Bound<'_, PyModule>) -> PyResult<()> {
    crate::export!(m: start_profile stop_profile synchronize_all);
    Ok(())
}
