//! Kernels from outside the core, as operations.

use std::sync::Arc;

use burnish_ir::{
    Device, External, ExternalKernel, HostArray, KernelOp, Result, Tuple, Typed, bail, check_shape,
    examples,
};

use super::{Derivative, Rules, stack};
use crate::batch::Operands;
use crate::dispatch::{apply_several, common_device};
use crate::host::Blank;
use crate::{Value, eager, profile};

/// Applies `kernel` to real tensors that are not empty. In a compiled program it is one launch
/// among the others. For a gradient, call this from a [`Rule`](crate::calls::Rule).
pub fn external(kernel: Arc<dyn ExternalKernel>, inputs: &[Value]) -> Result<Vec<Value>> {
    let device = common_device(&Vec::from_iter(inputs))?;
    if inputs.iter().any(|x| x.dtype.is_complex() || x.is_empty()) {
        bail!(
            Argument,
            "{} takes real tensors with elements, got {}",
            kernel.name(),
            Tuple(inputs)
        );
    }
    let on_host = inputs.iter().map(|x| x.to_device(Device::CPU)).collect::<Result<Vec<_>>>()?;
    let results = apply_several(KernelOp::External(External(kernel)), &on_host)?;
    results.iter().map(|result| result.to_device(device)).collect()
}

/// Runs it now, on the CPU.
pub(crate) fn run_external(kernel: &dyn ExternalKernel, inputs: &[&Value]) -> Result<Vec<Value>> {
    let hosts = inputs.iter().map(|x| x.to_contiguous_host()).collect::<Result<Vec<_>>>()?;
    let types = kernel.infer(&inputs.iter().map(|x| x.typed()).collect::<Vec<Typed>>());
    let types = types.expect("its operands have been checked");
    let shapes: Vec<_> = types.iter().map(|it| examples(&it.sizes)).collect();
    let blank = |at: usize| {
        check_shape(&shapes[at]).and_then(|()| Blank::new(&shapes[at], types[at].dtype))
    };
    let mut blanks = (0..types.len()).map(blank).collect::<Result<Vec<_>>>()?;

    let reads = inputs.iter().zip(&hosts).map(|(x, host)| HostArray {
        dtype: x.dtype,
        shape: x.shape(),
        bytes: host.bytes().expect("made contiguous"),
    });
    let results = blanks.iter_mut().zip(&types).zip(&shapes);
    let results = results.map(|((blank, it), shape)| HostArray {
        dtype: it.dtype,
        shape,
        bytes: blank.bytes(),
    });
    let (reads, mut results): (Vec<_>, Vec<_>) = (reads.collect(), results.collect());
    let bytes =
        reads.iter().map(|it| it.bytes.len()).chain(results.iter().map(|it| it.bytes.len())).sum();
    let info = || {
        profile::KernelInfo::plain(&kernel.name(), Tuple(inputs).to_string(), Device::CPU, bytes)
    };
    let run = || eager::run_long(usize::MAX, || kernel.run(&reads, &mut results));
    profile::timed(Device::CPU, info, run)?;
    Ok(blanks.into_iter().map(Blank::finish).collect())
}

impl Rules for External {
    fn derivative(&self, _: &Derivative, _: &[bool]) -> Result<Vec<Option<Value>>> {
        bail!(Trace, "{self:?} has no derivative; give it one with a custom_vjp")
    }

    /// One launch for each example.
    fn batch(&self, b: &Operands) -> Result<Vec<Value>> {
        let mut results = Vec::<Vec<Value>>::new();
        for example in 0..b.size.fixed() {
            let own = |(x, &is_batched): (&Value, &bool)| match is_batched {
                true => x.narrow(0, example, 1)?.reshape(&x.sizes()[1..]),
                false => Ok(x.clone()),
            };
            let inputs = b.inputs.iter().zip(&b.batched).map(own).collect::<Result<Vec<_>>>()?;
            let outputs = external(self.0.clone(), &inputs)?;
            results.resize(outputs.len(), Vec::new());
            results.iter_mut().zip(outputs).for_each(|(all, output)| all.push(output));
        }
        if results.is_empty() {
            bail!(Shape, "{self:?} cannot be mapped over no examples");
        }
        results.iter().map(|all| stack(all, 0)).collect()
    }
}
