//! The one path that every primitive takes.

use std::sync::Arc;

use burnish_ir::{
    DType, Device, KernelOp, Prim, Result, Scalar, Size, Type, Typed, Types, bail, check_shape,
    examples,
};
use smallvec::SmallVec;

use crate::value::{Data, is_known_empty};
use crate::{Value, autodiff, batch, device, eager, ops, scope};

/// Applies a primitive whose result's type follows from its operands.
pub(crate) fn apply(prim: Prim<Size>, inputs: &[&Value]) -> Result<Value> {
    apply_on(prim, inputs, None, common_device(inputs)?)
}

/// Applies one whose result's type has to be asked for.
pub(crate) fn apply_as(
    prim: Prim<Size>,
    inputs: &[&Value],
    sizes: &[Size],
    dtype: DType,
) -> Result<Value> {
    apply_on(prim, inputs, Some((sizes, dtype)), common_device(inputs)?)
}

/// The sizes and the dtype that a caller wants of a result.
pub(crate) type Asked<'a> = Option<(&'a [Size], DType)>;

/// As [`apply`] or [`apply_as`], with the result's device.
pub(crate) fn apply_on(
    prim: Prim<Size>,
    inputs: &[&Value],
    asked: Asked,
    device: Device,
) -> Result<Value> {
    let wants_complex = asked.is_some_and(|(_, dtype)| dtype.is_complex());
    if !wants_complex && inputs.iter().all(|input| input.is_plain()) {
        return evaluate(&prim, inputs, &infer(&prim, inputs, asked)?[0], device);
    }
    if wants_complex || inputs.iter().any(|input| input.dtype.is_complex()) {
        return ops::complex::lower(prim, inputs, asked, device);
    }
    let adopted = scope::in_body().then(|| scope::adopt(inputs.iter().copied()));
    let adopted = adopted.as_ref().map(|values| values.iter().collect::<Vec<_>>());
    let inputs = adopted.as_deref().unwrap_or(inputs);
    let result = &infer(&prim, inputs, asked)?[0];
    let output = match batch::innermost(inputs.iter().copied())? {
        Some(lanes) => lanes
            .example(ops::batch(&prim, &lanes.operands(inputs, result, device))?.swap_remove(0)),
        None => evaluate(&prim, inputs, result, device)?,
    };
    Ok(autodiff::record(prim, inputs, output))
}

/// Applies a primitive that has several results, to real operands that are not empty.
pub(crate) fn apply_several(op: KernelOp, inputs: &[Value]) -> Result<Vec<Value>> {
    let inputs = scope::adopt(inputs);
    let (inputs, prim) = (&inputs.iter().collect::<Vec<_>>()[..], Prim::Kernel(op.clone()));
    let (results, device) = (infer(&prim, inputs, None)?, common_device(inputs)?);
    let outputs = match batch::innermost(inputs.iter().copied())? {
        Some(lanes) => {
            let wholes = ops::batch(&prim, &lanes.operands(inputs, &results[0], device))?;
            wholes.into_iter().map(|all| lanes.example(all)).collect()
        }
        None => {
            let record = |context: &mut scope::Context| {
                Some(context.trace.as_mut()?.record_several(&op, inputs, &results, device))
            };
            scope::with(record).unwrap_or_else(|| eager::run_several(&op, inputs, device))?
        }
    };
    Ok(autodiff::record_multi_vjp(
        &autodiff::recording_tapes(inputs),
        Arc::new(op),
        inputs,
        outputs,
    ))
}

/// The checked types of a primitive's results.
#[inline]
pub(crate) fn infer(prim: &Prim<Size>, inputs: &[&Value], asked: Asked) -> Result<Types> {
    let inputs: SmallVec<[Typed; 3]> = inputs.iter().map(|input| input.typed()).collect();
    let shape = asked.map(|(sizes, _)| examples(sizes)).unwrap_or_default();
    check_shape(&shape)?;
    prim.infer(&inputs, asked.map(|(sizes, dtype)| Typed { dtype, shape: &shape, sizes }))
}

pub(crate) fn common_device(inputs: &[&Value]) -> Result<Device> {
    let device = inputs.first().map_or(Device::CPU, |input| input.device);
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
        apply_on(Prim::Transfer, &[self], None, device)
    }
}

/// As [`apply`], for operands with no wrapper and a known `result`, and without the tape.
pub(crate) fn evaluate(
    prim: &Prim<Size>,
    inputs: &[&Value],
    result: &Type,
    device: Device,
) -> Result<Value> {
    let (Type { dtype, sizes }, shape) = (result, examples(&result.sizes));
    check_shape(&shape)?;
    device::check_dtype(device, *dtype)?;
    let filled = |scalar| Ok(Value::splat(scalar, sizes, device));
    // Empty tensors end here, so that no backend has to know of them. A graph with free sizes
    // comes this way again for sizes that make one empty.
    if is_known_empty(sizes) {
        return filled(Scalar::zero(*dtype));
    }
    if inputs.iter().any(|input| input.is_known_empty()) {
        return match prim {
            Prim::Reduce(op, _) => filled(op.identity(*dtype)),
            Prim::Scatter(_) | Prim::Update(_) => Ok(inputs[0].detached()),
            Prim::Concat { .. } => {
                let rest: Vec<_> = inputs.iter().copied().filter(|x| !x.is_known_empty()).collect();
                evaluate(prim, &rest, result, device)
            }
            // A product of no terms is 0. No other primitive makes something of nothing.
            _ => filled(Scalar::zero(*dtype)),
        };
    }
    if let (Prim::View(_) | Prim::Transfer, Some(Data::Splat(scalar))) =
        (prim, inputs.first().map(|x| &x.data))
    {
        return filled(scalar.bitcast(*dtype));
    }
    let traced = scope::with(|context| {
        context.trace.as_mut().map(|trace| trace.record(prim, inputs, result, device))
    });
    traced.unwrap_or_else(|| {
        sizes.iter().for_each(|size| _ = size.fix());
        eager::run(&prim.fixed(), inputs, &shape, *dtype, device)
    })
}
