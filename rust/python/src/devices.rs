//! `Device`, and the functions that ask about devices and set them up.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;

use burnish_core::precision::{self, Precisions};
use burnish_core::{DType, Device, Precision, Processor, bail, device, error};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString, PyTuple, PyType};

use crate::arguments::{Object, wrong_type};
use crate::dtypes::PyDType;
use crate::entry::{Outcome, entry};

/// A place where tensors live. It equals its name, which is accepted wherever a device is.
///
/// >>> bn.Device("cpu") == "cpu"
/// True
#[pyclass(frozen, name = "Device", module = "burnish")]
pub struct PyDevice(pub Device);

#[pymethods]
impl PyDevice {
    #[new]
    fn new(name: &Object) -> PyResult<PyDevice> {
        entry("Device", || existing(name).map(PyDevice))
    }

    /// "cpu", "cuda", "vulkan" or "metal".
    #[getter]
    fn kind(&self) -> &'static str {
        self.0.kind.name()
    }

    #[getter]
    fn index(&self) -> u16 {
        self.0.index
    }

    fn __eq__(&self, other: &Object) -> bool {
        parse(other).is_ok_and(|other| other == self.0)
    }

    fn __hash__(&self, py: Python<'_>) -> PyResult<isize> {
        PyString::new(py, &self.__str__()).hash()
    }

    fn __str__(&self) -> String {
        self.0.to_string()
    }

    fn __repr__(&self) -> String {
        format!("Device('{}')", self.0)
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> (Bound<'py, PyType>, (String,)) {
        (py.get_type::<PyDevice>(), (self.__str__(),))
    }
}

fn parse(given: &Object) -> Outcome<Device> {
    if let Ok(device) = given.cast::<PyDevice>() {
        return Ok(device.get().0);
    }
    match given.extract::<String>() {
        Ok(name) => Ok(name.parse()?),
        Err(_) => Err(wrong_type("a device or its name", given)),
    }
}

/// A device that exists here.
pub fn existing(given: &Object) -> Outcome<Device> {
    let device = parse(given)?;
    device::backend(device)?;
    Ok(device)
}

pub fn device_or_default(given: Option<&Object>) -> Outcome<Device> {
    given.map_or_else(|| Ok(device::default()?), existing)
}

/// The usable devices, best first.
///
/// >>> "cpu" in bn.devices()
/// True
#[pyfunction]
fn devices() -> PyResult<Vec<PyDevice>> {
    entry("devices", || Ok(device::all().into_iter().map(PyDevice).collect()))
}

/// Where new tensors go on this thread: at first, `BURNISH_DEVICE` or else the best device.
///
/// >>> bn.zeros(1).device == bn.default_device()
/// True
#[pyfunction]
fn default_device() -> PyResult<PyDevice> {
    entry("default_device", || Ok(PyDevice(device::default()?)))
}

/// Sets where new tensors go, on every thread that is not inside `use_device`.
///
/// >>> bn.set_default_device(bn.default_device())
#[pyfunction]
#[pyo3(signature = (device, /))]
fn set_default_device(device: &Object) -> PyResult<()> {
    entry("set_default_device", || Ok(device::set_default(parse(device)?)?))
}

/// Sets or clears this thread's own default device, and returns the one that it had.
#[pyfunction]
#[pyo3(signature = (device, /))]
fn swap_thread_device(device: Option<&Object>) -> PyResult<Option<PyDevice>> {
    entry("use_device", || {
        Ok(device::swap_thread_default(device.map(parse).transpose()?)?.map(PyDevice))
    })
}

/// A dict of a device's `device`, `name`, `memory` in bytes and `dtypes`.
///
/// The CPU also has `simd` and `threads`. A GPU has `driver`, and `software` says whether it is
/// emulated. Its `fast_paths` has each that has been tried, with None or the reason that it is off.
///
/// >>> bn.float32 in bn.device_info("cpu")["dtypes"]
/// True
#[pyfunction]
#[pyo3(signature = (device = None))]
fn device_info<'py>(py: Python<'py>, device: Option<&Object>) -> PyResult<Bound<'py, PyDict>> {
    entry("device_info", || {
        let device = device_or_default(device)?;
        let (backend, dict) = (device::backend(device)?, PyDict::new(py));
        let dtypes = DType::ALL.into_iter().filter(|&dtype| backend.supports(dtype));
        let (info, dtypes) = (backend.info(), dtypes.map(|dtype| PyDType::of(py, dtype)));
        dict.set_item("device", PyDevice(device))?;
        dict.set_item("name", info.name)?;
        dict.set_item("memory", info.memory)?;
        dict.set_item("dtypes", dtypes.collect::<PyResult<Vec<_>>>()?)?;
        match info.processor {
            Processor::Cpu { simd, threads } => {
                dict.set_item("simd", simd)?;
                dict.set_item("threads", threads)?;
            }
            Processor::Gpu { driver, software, verdicts } => {
                dict.set_item("driver", driver)?;
                dict.set_item("software", software)?;
                let named =
                    verdicts.into_iter().map(|(path, verdict)| (path.to_string(), verdict.err()));
                dict.set_item("fast_paths", named.collect::<BTreeMap<_, _>>())?;
            }
        }
        Ok(dict)
    })
}

/// Why each backend that has no device is missing, and why each device that has failed to start did.
#[pyfunction]
fn missing_backends() -> PyResult<BTreeMap<String, String>> {
    entry("summary", || Ok(device::missing().into_iter().collect()))
}

/// The folder of compiled kernels, if this build has a GPU backend.
#[pyfunction]
fn kernel_cache() -> Option<OsString> {
    device::kernel_cache().map(PathBuf::into_os_string)
}

/// Names the folders that NVIDIA's pip packages may have been installed into. Only the first call
/// counts.
#[pyfunction]
#[pyo3(signature = (folders, /))]
fn set_nvidia_folders(folders: Vec<PathBuf>) {
    device::set_nvidia_folders(folders);
}

/// How many kernels a GPU has compiled, read from disk and launched, and how many graphs it has
/// captured and replayed.
#[pyfunction]
#[pyo3(signature = (device = None))]
fn counters(device: Option<&Object>) -> PyResult<BTreeMap<&'static str, usize>> {
    entry("counters", || {
        Ok(device::backend(device_or_default(device)?)?.counters().into_iter().collect())
    })
}

/// Whether a device has a dtype.
#[pyfunction]
#[pyo3(signature = (device, dtype, /))]
fn supports(device: &Object, dtype: &Object) -> PyResult<bool> {
    entry("device_info", || Ok(device::supports(parse(device)?, crate::dtypes::dtype(dtype)?)?))
}

/// Sets this thread's precisions, and returns the ones that it had.
#[pyfunction]
#[pyo3(signature = (matmul, conv, quantized, /))]
fn swap_precision(
    matmul: &str,
    conv: &str,
    quantized: Option<&str>,
) -> PyResult<(&'static str, &'static str, &'static str)> {
    const INPUTS: [&str; 2] = ["exact", "int8"];
    const NAMES: [(&str, Precision); 2] =
        [("highest", Precision::Highest), ("tf32", Precision::Tf32)];
    entry("precision", || {
        let read = |what: &str, given: &str| {
            NAMES.iter().find(|pair| pair.0 == given).map(|pair| pair.1).ok_or_else(|| {
                error!(Argument, "expected {what} to be \"highest\" or \"tf32\", got {given:?}"; precision = given.to_owned())
            })
        };
        let old = precision::current();
        let before = INPUTS[usize::from(old.rounds_quantized)];
        let quantized = quantized.unwrap_or(before);
        if !INPUTS.contains(&quantized) {
            Err(
                error!(Argument, "expected quantized to be \"int8\" or \"exact\", got {quantized:?}"; precision = quantized.to_owned()),
            )?;
        }
        precision::set(Precisions {
            rounds_quantized: quantized == INPUTS[1],
            matmul: read("matmul", matmul)?,
            conv: read("conv", conv)?,
            ..old
        });
        Ok((NAMES[old.matmul as usize].0, NAMES[old.conv as usize].0, before))
    })
}

/// Sets or clears this thread's `autocast` dtype, and returns the one that it had.
#[pyfunction]
#[pyo3(signature = (dtype, /))]
fn swap_autocast<'py>(
    py: Python<'py>,
    dtype: Option<&Object>,
) -> PyResult<Option<Bound<'py, PyDType>>> {
    entry("autocast", || {
        let (autocast, old) = (crate::dtypes::optional_dtype(dtype)?, autocast_dtype(py)?);
        if let Some(dtype) = autocast.filter(|&dtype| dtype.widened() == dtype) {
            bail!(DType, "expected float16, bfloat16 or None, got {dtype}"; dtype = dtype);
        }
        precision::set(Precisions { autocast, ..precision::current() });
        Ok(old)
    })
}

#[pyfunction]
fn autocast_dtype(py: Python<'_>) -> PyResult<Option<Bound<'_, PyDType>>> {
    precision::current().autocast.map(|dtype| PyDType::of(py, dtype)).transpose()
}

/// A dict of the bytes `in_use` by tensors, their `peak`, and the bytes `reserved`, which also
/// counts freed memory that is kept for reuse.
///
/// >>> sorted(bn.memory_stats())
/// ['in_use', 'peak', 'reserved']
#[pyfunction]
#[pyo3(signature = (device = None))]
fn memory_stats(device: Option<&Object>) -> PyResult<BTreeMap<&'static str, usize>> {
    entry("memory_stats", || {
        let stats = device::backend(device_or_default(device)?)?.memory_stats()?;
        Ok([("in_use", stats.in_use), ("peak", stats.peak), ("reserved", stats.reserved)].into())
    })
}

/// Returns the memory that is kept for reuse to the system, on every device.
///
/// >>> bn.empty_cache()
#[pyfunction]
fn empty_cache() -> PyResult<()> {
    entry("empty_cache", || {
        device::empty_cache();
        Ok(())
    })
}

/// Waits for a device's queued work, and raises any error that it has met, such as a bad index.
///
/// The CPU has none: each call finishes before it returns.
///
/// >>> bn.synchronize()
#[pyfunction]
#[pyo3(signature = (device = None))]
fn synchronize(device: Option<&Object>) -> PyResult<()> {
    entry("synchronize", || Ok(device::synchronize(device_or_default(device)?)?))
}

/// Sets how many threads share a CPU kernel, from 1 to 1,024. Results do not depend on it.
///
/// >>> bn.set_num_threads(bn.get_num_threads())
#[pyfunction]
#[pyo3(signature = (n, /))]
fn set_num_threads(n: crate::arguments::Int) -> PyResult<()> {
    entry("set_num_threads", || Ok(device::set_thread_count(n.0)?))
}

/// How many threads share a CPU kernel. At first, one for each core that the process may use, within
/// its container's quota, or as few as `OMP_NUM_THREADS` says.
///
/// >>> bn.get_num_threads() >= 1
/// True
#[pyfunction]
fn get_num_threads() -> usize {
    device::thread_count()
}

pub fn register(m: &Bound<'_, PyModule>) -> PyResult<()> {
    m.add_class::<PyDevice>()?;
    m.add("BACKENDS", PyTuple::new(m.py(), device::BACKENDS)?)?;
    crate::export!(m: devices default_device set_default_device swap_thread_device device_info
        missing_backends kernel_cache set_nvidia_folders counters supports swap_precision
        swap_autocast autocast_dtype
        memory_stats empty_cache synchronize set_num_threads get_num_threads);
    Ok(())
}
