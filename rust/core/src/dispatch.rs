//! The one path that every primitive takes.

use burnish_ir::{DType, Device, Prim, Result, Scalar, bail};

use crate::value::{Data, check_shape};
use crate::{Value, autodiff, batch, device, eager, ops, scope};

/// Applies a primitive whose arguments have been checked, and whose result has `shape` and `dtype`.
pub(crate) fn apply(prim: Prim, inputs: &[&Value], shape: &[usize], dtype: DType) -> Result<Value> {
    apply_on(prim, inputs, shape, dtype, common_device(inputs)?)
}

/// As [`apply`], with the result's device.
pub(crate) fn apply_on(
    prim: Prim,
    inputs: &[&Value],
    shape: &[usize],
    dtype: DType,
    device: Device,
) -> Result<Value> {
    if !dtype.is_complex() && inputs.iter().all(|input| input.is_plain()) {
        return evaluate(&prim, inputs, shape, dtype, device);
    }
    if dtype.is_complex() || inputs.iter().any(|input| input.dtype.is_complex()) {
        return ops::complex::lower(prim, inputs, shape, dtype, device);
    }
    let adopted = scope::in_body().then(|| scope::adopt(inputs.iter().copied()));
    let adopted = adopted.as_ref().map(|values| values.iter().collect::<Vec<_>>());
    let inputs = adopted.as_deref().unwrap_or(inputs);
    let output = match batch::innermost(inputs.iter().copied())? {
        Some(lanes) => ops::batch(&prim, &lanes.operands(inputs, shape, dtype, device))
            .map(|all| lanes.example(all))?,
        None => evaluate(&prim, inputs, shape, dtype, device)?,
    };
    Ok(autodiff::record(prim, inputs, output))
}

pub(crate) fn common_device(inputs: &[&Value]) -> Result<Device> {
    let device = inputs[0].device;
    if let Some(other) = inputs.iter().map(|input| input.device).find(|&other| other != device) {
        bail!(
            Device,
            "tensors are on {device} and on {other}; move one with `to`, as in x.to(\"{device}\")";
            first = device.to_string(), other = other.to_string()
        );
    }
    Ok(device)
}

impl Value {
    /// The same elements on `device`. Gradients flow back.
    pub fn to_device(&self, device: Device) -> Result<Value> {
        if device == self.device {
            return Ok(self.clone());
        }
        apply_on(Prim::Transfer, &[self], self.shape(), self.dtype, device)
    }
}

/// As [`apply`], for operands with no wrapper, and without the tape.
pub(crate) fn evaluate(
    prim: &Prim,
    inputs: &[&Value],
    shape: &[usize],
    dtype: DType,
    device: Device,
) -> Result<Value> {
    check_shape(shape)?;
    device::check_dtype(device, dtype)?;
    // Empty tensors end here, so that no graph or backend has to know of them.
    if shape.contains(&0) {
        return Ok(Value::splat(Scalar::zero(dtype), shape, device));
    }
    if inputs.iter().any(|input| input.numel() == 0) {
        return Ok(match prim {
            Prim::Reduce(op, _) => Value::splat(op.identity(dtype), shape, device),
            Prim::Scatter(_) | Prim::Update(_) => inputs[0].detached(),
            Prim::Concat { .. } => {
                let filled: Vec<_> = inputs.iter().copied().filter(|x| x.numel() > 0).collect();
                evaluate(prim, &filled, shape, dtype, device)?
            }
            _ => Value::splat(Scalar::zero(dtype), shape, device),
        });
    }
    if let (Prim::View(_) | Prim::Transfer, Some(Data::Splat(scalar))) =
        (prim, inputs.first().map(|x| &x.data))
    {
        return Ok(Value::splat(scalar.bitcast(dtype), shape, device));
    }
    let traced = scope::with(|context| {
        context.trace.as_mut().map(|trace| trace.record(prim, inputs, shape, dtype, device))
    });
    traced.unwrap_or_else(|| eager::run(prim, inputs, shape, dtype, device))
}

/// Runs a composite as one compiled program, kept for the next call with such inputs. `name` and
/// `settings` must decide everything that `define` does, apart from its inputs.
pub(crate) fn fused(
    name: &'static str,
    settings: &[u64],
    inputs: &[&Value],
    define: impl FnOnce(&[Value]) -> Result<Value>,
) -> Result<Value> {
    Ok(fused_many(name, settings, inputs, |inputs| Ok(vec![define(inputs)?]))?.swap_remove(0))
}

/// As [`fused`], for up to 64 results.
pub(crate) fn fused_many(
    name: &'static str,
    settings: &[u64],
    inputs: &[&Value],
    define: impl FnOnce(&[Value]) -> Result<Vec<Value>>,
) -> Result<Vec<Value>> {
    if scope::is_tracing() || inputs.iter().any(|x| x.is_traced() || autodiff::is_tracked(x)) {
        return define(&inputs.iter().map(|&input| input.clone()).collect::<Vec<_>>());
    }
    eager::run_composite(name, settings, inputs, common_device(inputs)?, define)
}
