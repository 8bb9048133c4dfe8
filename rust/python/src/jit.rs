//! What the Python side of `jit` calls. It sees flat lists of tensors, not trees.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Mutex;

use burnish_core::error;
use burnish_core::jit::{self, Urgency};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

use crate::arguments::Object;
use crate::entry::{Outcome, entry};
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

/// One trace of a function, ready to be replayed.
#[pyclass(frozen, module = "burnish._core")]
struct Compiled(jit::Compiled);

#[pymethods]
impl Compiled {
    /// The results, or the reason that a guard fails.
    fn call<'py>(&self, py: Python<'py>, args: Vec<Bound<'py, PyTensor>>) -> PyResult<Object<'py>> {
        entry("jit", || {
            Ok(match self.0.call(&handles(&args))? {
                jit::Outcome::Done(results) => tensors(results).into_bound_py_any(py)?,
                jit::Outcome::Miss(reason) => reason.into_bound_py_any(py)?,
            })
        })
    }

    /// The reason that a guard would fail, or None.
    fn mismatch(&self, args: Vec<Bound<'_, PyTensor>>) -> PyResult<Option<String>> {
        entry("jit", || Ok(self.0.mismatch(&handles(&args))?))
    }

    fn explain(&self) -> PyResult<String> {
        entry("explain", || Ok(self.0.explain()))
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

    /// With `at_once`, it is compiled even if its structure may not come again.
    fn replay(
        &self,
        programs: &Programs,
        results: Vec<Bound<'_, PyTensor>>,
        pinned: Vec<bool>,
        at_once: bool,
    ) -> PyResult<Compiled> {
        let by = if at_once { Urgency::Now } else { Urgency::Replay };
        entry("jit", || {
            let recording = self.with(Option::take)?;
            Ok(Compiled(recording.replay(&programs.0, &handles(&results), &pinned, by)?))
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

/// Traces a call of `function`, which takes nothing. Returns the recording and the result.
#[pyfunction]
fn trace<'py>(
    function: &Object<'py>,
    args: Vec<Bound<'py, PyTensor>>,
) -> PyResult<(Recording, Object<'py>)> {
    entry("jit", || {
        let (recording, result) = jit::record(&handles(&args), || Outcome::Ok(function.call0()?))?;
        Ok((Recording(Mutex::new(Some(recording))), result))
    })
}

/// A hash of the tensors' shapes, dtypes and devices.
#[pyfunction]
#[pyo3(signature = (tensors, /))]
fn hash_types(tensors: Vec<Bound<'_, PyTensor>>) -> PyResult<u64> {
    entry("jit", || {
        let mut hasher = DefaultHasher::new();
        for tensor in &tensors {
            let value = tensor.get().0.get()?;
            (value.shape(), value.dtype(), value.device()).hash(&mut hasher);
        }
        Ok(hasher.finish())
    })
}

/// Whether the trace under way has assigned to `x`, which is older than it.
#[pyfunction]
#[pyo3(signature = (x, /))]
fn is_assigned(x: &PyTensor) -> bool {
    jit::is_assigned(&x.0)
}

/// Whether a compiled function has to run as plain code: since the user has asked for that, or so
/// that its operations join an outer trace or tape.
#[pyfunction]
fn jit_is_off() -> bool {
    jit::in_transform() || std::env::var_os("BURNISH_JIT").is_some_and(|setting| setting == "0")
}

pub fn register(m: &Bound<'_, PyModule>) -> PyResult<()> {
    m.add_class::<Programs>()?;
    m.add_class::<Compiled>()?;
    m.add_class::<Recording>()?;
    crate::export!(m: trace hash_types is_assigned jit_is_off);
    Ok(())
}
