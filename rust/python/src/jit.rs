//! What the Python side of `jit` calls. It sees flat lists of tensors, not trees.

use std::sync::Mutex;

use burnish_core::error;
use burnish_core::jit::{self, Urgency};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::PyList;

use crate::arguments::Object;
use crate::entry::{Outcome, entry};
use crate::sizes::{self, PySize};
use crate::tensor::PyTensor;
use crate::transforms::{handles, tensors};

/// The programs of one function, by the structure of its traces.
#[pyclass(frozen, module = "burnish._core")]
struct Programs(jit::Programs);

#[pymethods]
impl Programs {
    #[new]
    fn new(max_entries: usize, max_bytes: usize) -> Programs {
        Programs(jit::Programs::new(max_entries, max_bytes))
    }

    #[getter]
    fn compilations(&self) -> usize {
        self.0.compilations()
    }
}

/// Which axes of one function's arguments are free.
#[pyclass(frozen, module = "burnish._core")]
struct FreeAxes(jit::FreeAxes);

#[pymethods]
impl FreeAxes {
    #[new]
    fn new() -> FreeAxes {
        FreeAxes(jit::FreeAxes::default())
    }

    fn key(&self, args: Vec<Bound<'_, PyTensor>>) -> PyResult<u64> {
        entry("jit", || Ok(self.0.key(&handles(&args))?))
    }

    fn wanted(&self, args: Vec<Bound<'_, PyTensor>>) -> PyResult<Vec<u32>> {
        entry("jit", || Ok(self.0.wanted(&handles(&args))?))
    }

    fn settle(
        &self,
        args: Vec<Bound<'_, PyTensor>>,
        wanted: Vec<u32>,
        fixed: Vec<u32>,
    ) -> PyResult<()> {
        entry("jit", || Ok(self.0.settle(&handles(&args), &wanted, &fixed)?))
    }
}

/// One trace of a function, ready to be replayed.
#[pyclass(frozen, module = "burnish._core")]
struct Compiled(jit::Replay);

#[pymethods]
impl Compiled {
    /// The tensors and then the numbers that it gives, or the reason that a guard fails. Unless it
    /// is to `run`, it only checks.
    #[pyo3(signature = (args, run = true))]
    fn call<'py>(
        &self,
        py: Python<'py>,
        args: Vec<Bound<'py, PyTensor>>,
        run: bool,
    ) -> PyResult<Object<'py>> {
        entry("jit", || {
            Ok(match self.0.call(&handles(&args), run)? {
                (jit::Outcome::Done(results), numbers) => {
                    let results = PyList::new(py, tensors(results))?;
                    numbers.into_iter().try_for_each(|it| results.append(sizes::plain(py, it)?))?;
                    results.into_any()
                }
                (jit::Outcome::Miss(reason), _) => reason.into_bound_py_any(py)?,
            })
        })
    }

    fn explain(&self, args: Vec<Bound<'_, PyTensor>>) -> PyResult<String> {
        entry("explain", || Ok(self.0.explain(&handles(&args))?))
    }

    /// A number that changes whenever a captured tensor does, or `None` if one could change unseen.
    fn stamp(&self) -> Option<u64> {
        self.0.stamp()
    }

    #[getter]
    fn is_compiled(&self) -> bool {
        self.0.is_compiled()
    }

    #[getter]
    fn nbytes(&self) -> usize {
        self.0.bytes()
    }
}

/// The trace of one call. `replay`, `finish`, `explain` and `abandon` each use it up.
#[pyclass(frozen, module = "burnish._core")]
struct Recording(Mutex<Option<jit::Recording>>);

impl Recording {
    fn with<T>(&self, f: impl FnOnce(&mut Option<jit::Recording>) -> Option<T>) -> Outcome<T> {
        let found = self.0.try_lock().ok().and_then(|mut recording| f(&mut recording));
        Ok(found.ok_or_else(|| error!(Trace, "this trace has been used up"))?)
    }
}

#[pymethods]
impl Recording {
    fn has_made(&self, x: &PyTensor) -> PyResult<bool> {
        entry("jit", || self.with(|it| Some(it.as_ref()?.has_made(&x.0))))
    }

    /// Why it cannot be replayed, as far as the core can tell.
    fn obstacle(&self, results: Vec<Bound<'_, PyTensor>>) -> PyResult<Option<&'static str>> {
        entry("jit", || self.with(|it| Some(it.as_ref()?.obstacle(&handles(&results)))))
    }

    fn fixed_axes(&self, count: usize) -> PyResult<Vec<u32>> {
        entry("jit", || self.with(|it| Some(it.as_mut()?.fixed_axes(count))))
    }

    /// With `at_once`, it is compiled even if its structure may not come again.
    fn replay(
        &self,
        programs: &Programs,
        results: Vec<Bound<'_, PyTensor>>,
        numbers: Vec<Bound<'_, PySize>>,
        pinned: Vec<bool>,
        at_once: bool,
    ) -> PyResult<Compiled> {
        let by = if at_once { Urgency::Now } else { Urgency::Replay };
        entry("jit", || {
            let recording = self.with(Option::take)?;
            let numbers: Vec<_> = numbers.iter().map(|number| number.get().0).collect();
            Ok(Compiled(recording.replay(
                &programs.0,
                &handles(&results),
                &numbers,
                &pinned,
                by,
            )?))
        })
    }

    /// Runs it, and tells whether that was better than the plain call.
    fn finish(&self, programs: &Programs) -> PyResult<bool> {
        entry("jit", || Ok(self.with(Option::take)?.finish(&programs.0)?))
    }

    fn explain(&self, programs: &Programs) -> PyResult<String> {
        entry("explain", || Ok(self.with(Option::take)?.explain(&programs.0)?))
    }

    /// Gives the tensors that the call has stored their values, unless it has been used up.
    fn abandon(&self) -> PyResult<()> {
        entry("jit", || {
            self.with(Option::take).into_iter().for_each(jit::Recording::abandon);
            Ok(())
        })
    }
}

/// Traces a call of `function`, which takes nothing. `free` has a bit for each free axis of each
/// of `args`. Returns the recording and the result.
#[pyfunction]
fn trace<'py>(
    function: &Object<'py>,
    args: Vec<Bound<'py, PyTensor>>,
    free: Vec<u32>,
) -> PyResult<(Recording, Object<'py>)> {
    entry("jit", || {
        let (recording, result) =
            jit::record(&handles(&args), &free, || Outcome::Ok(function.call0()?))?;
        Ok((Recording(Mutex::new(Some(recording))), result))
    })
}

/// Whether the trace under way has assigned to `x`, which is older than it.
#[pyfunction]
#[pyo3(signature = (x, /))]
fn is_assigned(x: &PyTensor) -> bool {
    jit::is_assigned(&x.0)
}

/// Whether a compiled function has to run as plain code: since the user has asked for that, or so
/// that its operations join an outer trace.
#[pyfunction]
fn jit_is_off() -> bool {
    burnish_core::is_tracing()
        || std::env::var_os("BURNISH_JIT").is_some_and(|setting| setting == "0")
}

pub fn register(m: &Bound<'_, PyModule>) -> PyResult<()> {
    m.add_class::<Programs>()?;
    m.add_class::<FreeAxes>()?;
    m.add_class::<Compiled>()?;
    m.add_class::<Recording>()?;
    crate::export!(m: trace is_assigned jit_is_off);
    Ok(())
}
