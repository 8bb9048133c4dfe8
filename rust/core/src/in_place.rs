//! Writing into memory that no other value can see.

use std::sync::Arc;

use burnish_ir::{
    Arg, Buffer, Fused, Layout, Op, Operand, Region, Result, Scatter, Size, Task, Use,
};

use crate::ops::{self, Destination, Write};
use crate::value::Data;
use crate::{Value, compiler, device, eager, scope};

/// `value` in memory, with any strides.
pub(crate) fn stored(value: &Value) -> Result<Value> {
    eager::check_known(value)?;
    let Data::Splat(scalar) = value.data else { return Ok(value.detached()) };
    let one = Value::splat(scalar, &[], value.device).copy_as(value.dtype)?;
    Ok(Value { layout: value.layout.clone(), ..one })
}

fn buffer(value: &Value) -> &Buffer {
    let Data::Buffer(buffer) = &value.data else { unreachable!("it has been stored") };
    buffer
}

/// Whether operations on `value` run at once, with nothing to record.
pub(crate) fn suits(value: &Value) -> bool {
    value.is_plain() && !scope::is_tracing()
}

/// `x` with `new` in `region`, in the memory of `x` if nothing else can see that.
pub(crate) fn update(x: Value, new: &Value, region: Arc<Region<Size>>) -> Result<Value> {
    if suits(&x) && suits(new) && write(&x, &Write::to_region((*region).clone(), new.clone()))? {
        return Ok(x);
    }
    ops::update(&x, new, region)
}

/// As [`ops::scatter`], in the memory of `x` if nothing else can see that. The indices have been
/// checked, and `x` has a dtype that kernels scatter to.
pub(crate) fn scatter(how: Scatter, x: Value, indices: &Value, values: &Value) -> Result<Value> {
    let is_eager = [&x, indices, values].into_iter().all(suits);
    match x.sole_buffer().filter(|_| is_eager && x.layout.is_contiguous() && !values.is_empty()) {
        Some(target) => {
            run(
                Op::Scatter(how),
                &[stored(indices)?, stored(values)?],
                &x,
                target,
                x.layout.clone(),
            )?;
            Ok(x)
        }
        None => ops::scatter(how, &x, indices, values),
    }
}

/// Carries out `write` on the memory of `whole`, if nothing else can see that. The caller holds
/// the lock of the handle that it is in.
pub(crate) fn write(whole: &Value, write: &Write) -> Result<bool> {
    let (old, new) = (whole.real_form(), write.values.real_form());
    let Some(target) = old.sole_buffer().filter(|_| !old.layout.is_broadcast() && new.numel() > 0)
    else {
        return Ok(false);
    };
    let (op, inputs, layout) = match &write.destination {
        Destination::Region(region) => {
            let mut region = region.fixed();
            region.starts.resize(old.rank(), 0);
            region.steps.resize(old.rank(), 1);
            let copy = Op::Fused(Fused::copy(new.shape(), new.dtype, old.dtype));
            (copy, vec![stored(new)?], old.layout.slice(&region, new.shape()))
        }
        Destination::Arrays(selection) => {
            let (how, [indices, values], layout) = write.in_memory(selection, whole)?;
            device::check_indices(old.device)?;
            (Op::Scatter(how), vec![stored(&indices)?, stored(&values)?], layout)
        }
    };
    run(op, &inputs, old, target, layout).map(|()| true)
}

/// Has `op` write to the elements at `layout` of `target`, which is the sole buffer of `old`.
fn run(op: Op, inputs: &[Value], old: &Value, target: &Buffer, layout: Layout) -> Result<()> {
    let read = |(slot, input): (usize, &Value)| Use { slot, operand: input.operand() };
    let outputs = vec![Use { slot: inputs.len(), operand: Operand { dtype: old.dtype, layout } }];
    let task = Task { op, inputs: inputs.iter().enumerate().map(read).collect(), outputs };
    let executable = compiler::prepare(old.device, vec![task], &vec![None; inputs.len() + 1])?;
    let buffers = inputs.iter().map(buffer).chain([target]);
    let args: Vec<_> = buffers.map(|buffer| Some(Arg { buffer, offset: 0 })).collect();
    // SAFETY: what is written lies in `old`, whose buffer nobody else has, so no input is in it.
    unsafe { executable.run(&args) }
}
