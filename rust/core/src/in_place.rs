//! Writing into memory that no other value can see.

use burnish_ir::{Arg, Buffer, Fused, Layout, Op, Operand, Result, Task, Use};

use crate::ops::{Destination, Write, iota};
use crate::value::Data;
use crate::{Value, compiler, eager};

/// `value` in memory, with any strides.
fn stored(value: &Value) -> Result<Value> {
    eager::check_known(value)?;
    let Data::Splat(scalar) = value.data else { return Ok(value.detached()) };
    let one = Value::splat(scalar, &[], value.device).copy_as(value.dtype)?;
    Ok(Value { layout: value.layout.clone(), ..one })
}

fn buffer(value: &Value) -> &Buffer {
    let Data::Buffer(buffer) = &value.data else { unreachable!("it has been stored") };
    buffer
}

/// Carries out `write` on the memory of `old`, if nothing else can see that. The caller holds the
/// lock of the handle that `old` is in.
pub(crate) fn write(old: &Value, write: &Write) -> Result<bool> {
    let (is_complex, old, new) =
        (old.dtype.is_complex(), old.real_form(), write.values.real_form());
    let Some(target) = old.sole_buffer().filter(|_| !old.layout.is_broadcast() && new.numel() > 0)
    else {
        return Ok(false);
    };
    let (op, inputs, layout) = match &write.destination {
        Destination::Region(region) => {
            let mut region = region.clone();
            region.starts.resize(old.rank(), 0);
            region.steps.resize(old.rank(), 1);
            let copy = Op::Fused(Fused::copy(new.shape(), new.dtype, old.dtype));
            (copy, vec![stored(new)?], old.layout.slice(&region, new.shape()))
        }
        Destination::Arrays(selection) => {
            // All that lies between the first element and the last, as a vector.
            let (low, high) = old.layout.span();
            let mut within = Layout { offset: old.layout.offset - low, ..old.layout.clone() };
            let gap = if is_complex { within.shape.pop().and(within.strides.pop()) } else { None };
            let (how, mut offsets, mut values) = write.flattened(selection, &within)?;
            if let Some(gap) = gap {
                let (len, parts) = (offsets.numel(), iota(2, old.device)?.mul(gap as i128)?);
                offsets = offsets.reshape(&[len, 1])?.add(&parts)?.reshape(&[2 * len])?;
                values = values.real_form().reshape(&[2 * len])?;
            }
            let vector = Layout { offset: low, ..Layout::contiguous(&[high.abs_diff(low)]) };
            (Op::Scatter(how), vec![stored(&offsets)?, stored(&values)?], vector)
        }
    };
    let read = |(slot, input): (usize, &Value)| Use { slot, operand: input.operand() };
    let outputs = vec![Use { slot: inputs.len(), operand: Operand { dtype: old.dtype, layout } }];
    let task = Task { op, inputs: inputs.iter().enumerate().map(read).collect(), outputs };
    let executable = compiler::prepare(old.device, vec![task], &vec![None; inputs.len() + 1])?;
    let buffers = inputs.iter().map(buffer).chain([target]);
    let args: Vec<_> = buffers.map(|buffer| Some(Arg { buffer, offset: 0 })).collect();
    // SAFETY: what is written lies in `old`, whose buffer nobody else has, so no input is in it.
    unsafe { executable.run(&args)? };
    Ok(true)
}
