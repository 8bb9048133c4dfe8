//! `burnish._core`: Python's handles on the core. It converts arguments, maps errors and releases
//! the GIL, and holds no logic of its own.

mod arguments;
mod arrays;
mod checks;
mod compiled_op;
mod devices;
mod dlpack;
mod dtypes;
mod entry;
mod files;
mod functions;
mod gil;
mod interrupt;
mod jit;
mod profile;
mod programs;
mod release;
mod routines;
mod sizes;
mod tensor;
mod transforms;

use pyo3::prelude::*;

/// Adds each `#[pyfunction]` to the module `$m`.
macro_rules! export {
    ($m:ident: $($name:ident)+) => {
        $($m.add_function(pyo3::wrap_pyfunction!($name, $m)?)?;)+
    };
}
use export;

#[pymodule(gil_used = true)]
fn _core(m: &Bound<'_, PyModule>) -> PyResult<()> {
    m.add("__version__", env!("CARGO_PKG_VERSION"))?;
    entry::register(m)?;
    dtypes::register(m)?;
    devices::register(m)?;
    tensor::register(m)?;
    functions::register(m)?;
    transforms::register(m)?;
    jit::register(m)?;
    sizes::register(m)?;
    checks::register(m)?;
    routines::register(m)?;
    compiled_op::register(m)?;
    dlpack::register(m)?;
    files::register(m)?;
    profile::register(m)?;
    programs::register(m)?;
    // PyO3 lists every name there. `stubs.py` finds the public ones.
    m.delattr("__all__")
}
