//! Writing into memory that no other value can see.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use burnish_ir::{
    Arg, BinaryOp, Buffer, Device, Executable, Fused, Layout, Level, Op, Operand, Region, Result,
    Scatter, Size, Step, StepOp, Task, Use,
};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::ops::{self, Destination, Term, Write};
use crate::value::Data;
use crate::{Value, compiler, device, eager, scope};

/// Each thread keeps this many kernels, and then starts afresh.
const MAX_KERNELS: usize = 256;
/// Below this many elements, new memory is in the cache too.
pub(crate) const WORTH_UPDATING: usize = 1 << 14;

/// What a kernel does to its target.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Work {
    Copy,
    Scatter(Scatter),
    Combine(BinaryOp),
}

/// With the inputs and then the target, each from an offset of 0.
type Key = (Work, Device, SmallVec<[Operand; 3]>);

thread_local! {
    static KERNELS: RefCell<FxHashMap<Key, Rc<dyn Executable>>> = RefCell::default();
}

pub(crate) fn forget_kernels() {
    KERNELS.take();
}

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
                Work::Scatter(how),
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
    let (work, inputs, layout) = match &write.destination {
        Destination::Region(region) => {
            let mut region = region.fixed();
            region.starts.resize(old.rank(), 0);
            region.steps.resize(old.rank(), 1);
            (Work::Copy, vec![stored(new)?], old.layout.slice(&region, new.shape()))
        }
        Destination::Arrays(selection) => {
            let (how, [indices, values], layout) = write.in_memory(selection, whole)?;
            device::check_indices(old.device)?;
            (Work::Scatter(how), vec![stored(&indices)?, stored(&values)?], layout)
        }
    };
    run(work, &inputs, old, target, layout).map(|()| true)
}

/// Sets the memory of `old` to `op` of it and `other`, if nothing else can see
/// it. The caller holds the lock of the handle that it is in.
pub(crate) fn combine(op: BinaryOp, old: &Value, other: Term) -> Result<bool> {
    let is_alike = match other {
        Term::Value(it) => {
            suits(it) && (it.dtype, it.device, it.sizes()) == (old.dtype, old.device, old.sizes())
        }
        _ => other.dtype().kind() <= old.dtype.kind(),
    };
    let is_float = old.device == Device::CPU && old.dtype.is_float();
    match old.sole_buffer().filter(|_| is_alike && is_float && suits(old) && old.layout.is_dense())
    {
        Some(target) => {
            let other = stored(&other.to_value(old.dtype, old.sizes(), old.device)?)?;
            run(Work::Combine(op), &[other], old, target, old.layout.clone()).map(|()| true)
        }
        None => Ok(false),
    }
}

fn prepare((work, device, operands): &Key) -> Result<Rc<dyn Executable>> {
    let uses = operands.iter().cloned().enumerate().map(|(slot, operand)| Use { slot, operand });
    let mut inputs: Vec<Use> = uses.collect();
    let target = inputs.pop().expect("there is one");
    let (dtype, shape) = (target.operand.dtype, &target.operand.layout.shape);
    let op = match *work {
        Work::Copy => Op::Fused(Fused::copy(shape, operands[0].dtype, dtype)),
        Work::Scatter(how) => Op::Scatter(how),
        Work::Combine(op) => {
            inputs.push(target.clone());
            let steps = [StepOp::Load(0), StepOp::Load(1), StepOp::Binary(op, 1, 0)];
            let steps = steps.map(|op| Step { op, dtype, level: Level::Element }).into();
            Op::Fused(Fused { steps, outputs: vec![2], ..Fused::empty(shape, Default::default()) })
        }
    };
    let task = Task { op, inputs, outputs: vec![target] };
    Ok(compiler::prepare(*device, vec![task], &vec![None; operands.len()])?.into())
}

/// Does `work` on the elements at `layout` of `target`, which is the sole buffer of `old`.
fn run(work: Work, inputs: &[Value], old: &Value, target: &Buffer, layout: Layout) -> Result<()> {
    let operands = inputs.iter().map(Value::operand).chain([Operand { dtype: old.dtype, layout }]);
    let mut key: Key = (work, old.device, operands.collect());
    let arg = |(buffer, operand): (_, &mut Operand)| {
        Some(Arg { buffer, offset: std::mem::take(&mut operand.layout.offset) })
    };
    let args: SmallVec<[_; 3]> =
        inputs.iter().map(buffer).chain([target]).zip(&mut key.2).map(arg).collect();
    let executable = match KERNELS.with_borrow(|kernels| kernels.get(&key).cloned()) {
        Some(known) => known,
        None => {
            let made = prepare(&key)?;
            if KERNELS.with_borrow(FxHashMap::len) >= MAX_KERNELS {
                forget_kernels();
            }
            KERNELS.with_borrow_mut(|kernels| kernels.insert(key, made.clone()));
            made
        }
    };
    // SAFETY: what is written lies in `old`, whose buffer nobody else has, so no other input is in it.
    unsafe { executable.run(&args) }
}
