//! Exported programs, for `burnish.export` and `burnish.load_program`.

use std::path::PathBuf;

use burnish_core::program::{self, FreeSizes, Names, Port, Returns};
use pyo3::prelude::*;

use crate::arguments::{Object, Site, values};
use crate::devices::{PyDevice, device_or_default};
use crate::dtypes::PyDType;
use crate::entry::entry;
use crate::sizes::MUST_STAY_FREE;
use crate::tensor::PyTensor;
use crate::transforms::{call_flat, tensors};

const RETURNS: [(Returns, &str); 3] =
    [(Returns::Tensor, "tensor"), (Returns::Tuple, "tuple"), (Returns::Dict, "dict")];

/// The traces of one function.
#[pyclass(module = "burnish._core")]
#[derive(Default)]
struct Recorder(program::Recorder);

#[pymethods]
impl Recorder {
    #[new]
    fn new() -> Recorder {
        Recorder::default()
    }

    /// Traces `function` on tensors of the types of `like`, but for the `axes` that have a symbol.
    /// It gives the first symbol that each has to equal, or None if it was fixed, and the function's
    /// second result.
    fn trace<'py>(
        &mut self,
        like: &Object,
        symbols: Vec<(String, usize)>,
        axes: Vec<Vec<Option<usize>>>,
        function: &Object<'py>,
    ) -> PyResult<(Vec<Option<usize>>, Object<'py>)> {
        let (names, examples) = symbols.into_iter().unzip();
        let (free, outer) = (FreeSizes { names, examples, axes }, MUST_STAY_FREE.replace(true));
        let outcome = entry("export", || {
            self.0.trace(&values(like, Site::DEFAULT)?, &free, |args| call_flat(function, args))
        });
        MUST_STAY_FREE.set(outer);
        outcome
    }

    fn accepts(&self, sizes: Vec<usize>) -> bool {
        self.0.accepts(&sizes)
    }

    fn position(&self, x: &PyTensor) -> Option<usize> {
        self.0.position(&x.0)
    }

    fn finish(
        &mut self,
        inputs: Vec<String>,
        outputs: Vec<String>,
        returns: &str,
        named: Vec<(Bound<'_, PyTensor>, String)>,
    ) -> PyResult<Program> {
        entry("export", || {
            let returns = RETURNS.iter().find(|known| known.1 == returns).expect("a known kind").0;
            let tensors = named.into_iter().map(|(x, name)| (x.get().0.clone(), name)).collect();
            let names = Names { inputs, outputs, returns, tensors };
            Ok(Program(std::mem::take(&mut self.0).finish(names)?))
        })
    }
}

type Described<'py> = (String, Bound<'py, PyDType>, Vec<Option<usize>>);

fn described<'py>(py: Python<'py>, ports: &[Port]) -> PyResult<Vec<Described<'py>>> {
    let one = |port: &Port| {
        Ok((
            port.name.clone(),
            PyDType::of(py, port.dtype)?,
            port.shape.iter().map(|size| size.fixed()).collect(),
        ))
    };
    ports.iter().map(one).collect()
}

#[pyclass(frozen, module = "burnish._core")]
struct Program(program::Program);

#[pymethods]
impl Program {
    fn inputs<'py>(&self, py: Python<'py>) -> PyResult<Vec<Described<'py>>> {
        described(py, self.0.inputs())
    }

    fn outputs<'py>(&self, py: Python<'py>) -> PyResult<Vec<Described<'py>>> {
        described(py, self.0.outputs())
    }

    fn returns(&self) -> &'static str {
        RETURNS.iter().find(|known| known.0 == self.0.returns()).expect("all are listed").1
    }

    fn writes(&self) -> Vec<String> {
        self.0.writes().to_vec()
    }

    fn device(&self) -> PyDevice {
        PyDevice(self.0.device())
    }

    fn conditions(&self) -> Vec<Vec<String>> {
        self.0.conditions()
    }

    fn description(&self) -> String {
        self.0.description()
    }

    /// The live handle of each tensor.
    fn handles(&self) -> PyResult<Vec<(&str, PyTensor)>> {
        let handle = |name| Ok((name, PyTensor(self.0.tensor(name)?.clone())));
        entry("load_state_dict", || self.0.tensor_names().map(handle).collect())
    }

    fn snapshot(&self) -> PyResult<Vec<(String, PyTensor)>> {
        entry("state_dict", || {
            Ok(self.0.tensors()?.into_iter().map(|(name, value)| (name, value.into())).collect())
        })
    }

    fn run(&self, inputs: &Object) -> PyResult<Vec<PyTensor>> {
        entry("program", || Ok(tensors(self.0.run(&values(inputs, Site::at(self.0.device()))?)?)))
    }

    fn save(&self, path: PathBuf) -> PyResult<()> {
        entry("save", || Ok(self.0.save(&path)?))
    }
}

#[pyfunction]
#[pyo3(signature = (path, device, /))]
fn read_program(path: PathBuf, device: Option<&Object>) -> PyResult<Program> {
    entry("load_program", || {
        Ok(Program(program::Program::read(&path, device_or_default(device)?)?))
    })
}

pub fn register(m: &Bound<'_, PyModule>) -> PyResult<()> {
    m.add_class::<Recorder>()?;
    m.add_class::<Program>()?;
    crate::export!(m: read_program);
    Ok(())
}
