//! Safetensors files, for `burnish.save` and `burnish.load`.

use std::path::PathBuf;

use burnish_core::weights::{self, Entry, TextMap};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::arguments::value;
use crate::dtypes::PyDType;
use crate::entry::{Outcome, entry};
use crate::tensor::PyTensor;

/// Writes over `path`, not atomically.
#[pyfunction]
fn write_safetensors(
    path: PathBuf,
    tensors: &Bound<'_, PyDict>,
    metadata: TextMap,
) -> PyResult<()> {
    entry("save", || {
        let named = tensors.iter().map(|(name, tensor)| Ok((name.extract()?, value(&tensor)?)));
        Ok(weights::write(&path, &named.collect::<Outcome<Vec<_>>>()?, metadata)?)
    })
}

/// A file's tensors by name, and its metadata.
#[pyfunction]
fn read_safetensors(py: Python<'_>, path: PathBuf) -> PyResult<(Bound<'_, PyDict>, TextMap)> {
    entry("load", || {
        let ((tensors, metadata), dict) = (weights::read(&path)?, PyDict::new(py));
        tensors
            .into_iter()
            .try_for_each(|(name, value)| dict.set_item(name, PyTensor::from(value)))?;
        Ok((dict, metadata))
    })
}

/// Each tensor's dtype, shape and offset in the file by name, and the metadata.
#[pyfunction]
fn read_safetensors_header(
    py: Python<'_>,
    path: PathBuf,
) -> PyResult<(Bound<'_, PyDict>, TextMap)> {
    entry("load", || {
        let ((entries, metadata), dict) = (weights::read_header(&path)?, PyDict::new(py));
        for Entry { name, dtype, shape, offset } in entries {
            dict.set_item(name, (PyDType::of(py, dtype)?, shape, offset))?;
        }
        Ok((dict, metadata))
    })
}

pub fn register(m: &Bound<'_, PyModule>) -> PyResult<()> {
    crate::export!(m: write_safetensors read_safetensors read_safetensors_header);
    Ok(())
}
