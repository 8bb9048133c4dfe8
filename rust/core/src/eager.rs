//! Running one primitive or one composite now.
//!
//! A view only changes a layout, and a small elementwise op calls its loop. Everything else is a
//! little program from the same compiler as `jit`'s, kept by the types and strides of its inputs.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::OnceLock;

use burnish_ir::{
    Arg, DType, DenseArg, DenseOp, Device, Dims, KernelOp, Layout, Prim, Result, Size, Strides,
    Type,
};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::compiler::{self, Pipeline, Target};
use crate::composite::{self, Label};
use crate::precision::{self, Precisions};
use crate::value::Data;
use crate::{Value, batch, device, dispatch, jit, profile, scope};

/// Elementwise ops up to this size skip planning and threads.
const SMALL: usize = 16 << 10;
/// A call of this many elements' work takes tens of microseconds.
const LONG: usize = 100_000;
/// Each thread keeps programs up to this size, some thousands, and then starts afresh.
const MAX_PROGRAM_BYTES: usize = 16 << 20;

/// Runs a long computation. Python's lets other threads run meanwhile.
pub type LongCallHook = fn(&mut (dyn FnMut() + Send));

static HOOK: OnceLock<LongCallHook> = OnceLock::new();

pub fn set_long_call_hook(hook: LongCallHook) {
    HOOK.get_or_init(|| hook);
}

thread_local! {
    static PROGRAMS: RefCell<Programs> = RefCell::default();
    static IN_LONG_CALL: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

/// Runs `f` on this thread, through the hook if `work` is large. The caller must hold no handle's
/// lock unless it is already inside such a call: the hook may wait for a thread that wants it.
pub(crate) fn run_long<R: Send>(work: usize, f: impl FnOnce() -> R + Send) -> R {
    if IN_LONG_CALL.replace(true) {
        return f();
    }
    let _reset = scope::OnExit(|| IN_LONG_CALL.set(false));
    let Some(hook) = HOOK.get().filter(|_| work >= LONG) else { return f() };
    let (mut f, mut result) = (Some(f), None);
    hook(&mut || result = f.take().map(|f| f()));
    result.expect("the hook calls its function")
}

/// Runs the host language's own code from inside a long call. Its calls go through the hook anew.
pub(crate) fn calling_back<R>(f: impl FnOnce() -> R) -> R {
    let was_inside = IN_LONG_CALL.replace(false);
    let _reset = scope::OnExit(|| IN_LONG_CALL.set(was_inside));
    f()
}

/// Runs `wait` through the hook, even inside a long call.
pub(crate) fn yielding(mut wait: impl FnMut() + Send) {
    match HOOK.get() {
        Some(hook) => hook(&mut wait),
        None => wait(),
    }
}

#[derive(Default)]
struct Programs {
    /// Each with whether each of its results is complex.
    by_key: FxHashMap<Key, Rc<(Pipeline, Vec<bool>)>>,
    bytes: usize,
}

impl Programs {
    fn insert(&mut self, key: Key, program: Rc<(Pipeline, Vec<bool>)>) {
        if self.bytes > MAX_PROGRAM_BYTES {
            *self = Programs::default();
        }
        self.bytes += size_of::<Key>() + program.0.retained_bytes();
        self.by_key.insert(key, program);
    }
}

pub(crate) fn forget_programs() {
    PROGRAMS.take();
    composite::forget_definitions();
    crate::in_place::forget_kernels();
}

#[derive(PartialEq, Eq, Hash)]
struct Key {
    work: Work,
    device: Device,
    /// Each input's dtype, rank, shape and strides, and its value if it is a splat.
    inputs: Words,
}

#[derive(PartialEq, Eq, Hash)]
enum Work {
    Primitive(Prim, Dims, DType),
    Several(KernelOp),
    Composite(Label, Precisions),
    Copy(DType, Strides),
}

type Words = SmallVec<[u64; 15]>;

/// Refuses a value whose elements are not known now. Any free size of it is fixed.
pub(crate) fn check_known(value: &Value) -> Result<()> {
    match value.real_form().data {
        Data::Traced { trace, .. } => Err(scope::unreadable(trace)),
        Data::Batched { level, .. } => Err(batch::unreadable(level)),
        _ => {
            value.shape();
            Ok(())
        }
    }
}

fn describe(value: &Value, words: &mut Words) -> Result<()> {
    check_known(value)?;
    let Value { data, layout, .. } = value.real_form();
    let bits = if let Data::Splat(scalar) = data { Some(scalar.bits()) } else { None };
    words.push(
        (layout.shape.len() as u64) << 16 | (value.dtype as u64) << 1 | u64::from(bits.is_some()),
    );
    for (size, stride) in layout.axes() {
        words.push(size as u64);
        words.push(stride as u64);
    }
    bits.into_iter().for_each(|bits| words.push(bits));
    Ok(())
}

fn run_program(
    work: Work,
    inputs: &[&Value],
    device: Device,
    target: Target,
    define: impl FnOnce(&[Value]) -> Result<Vec<Value>>,
) -> Result<Vec<Value>> {
    let mut key = Key { work, device, inputs: Words::new() };
    inputs.iter().try_for_each(|x| describe(x, &mut key.inputs))?;
    let compiled = match PROGRAMS.with_borrow(|programs| programs.by_key.get(&key).cloned()) {
        Some(compiled) => compiled,
        None => {
            let (graph, complex) = jit::trace_values(inputs, define)?;
            let compiled = Rc::new((compiler::compile_eager(graph, target, device)?, complex));
            PROGRAMS.with_borrow_mut(|programs| programs.insert(key, compiled.clone()));
            compiled
        }
    };
    let buffers =
        inputs.iter().map(|x| x.real_form()).filter(|x| matches!(x.data, Data::Buffer(_)));
    let ((program, complex), buffers) = (&*compiled, buffers.collect::<SmallVec<[_; 4]>>());
    let outputs = run_long(program.work(), || program.run(&buffers))?;
    if !complex.contains(&true) {
        return Ok(outputs);
    }
    Ok(outputs
        .into_iter()
        .zip(complex)
        .map(|(output, &complex)| output.complex_if(complex))
        .collect())
}

pub(crate) fn run(
    prim: &Prim,
    inputs: &[&Value],
    shape: &[usize],
    dtype: DType,
    device: Device,
) -> Result<Value> {
    let dense = match prim {
        Prim::View(view) => {
            let input = inputs[0];
            check_known(input)?;
            return match input.layout.view(view, shape) {
                Some(layout) => Ok(Value::new(input.data.clone(), dtype, layout, device)),
                None => {
                    let dense = input.layout.for_reshape(shape);
                    let layout = dense.view(view, shape).expect("it is made for this");
                    Ok(Value { layout, ..copy(input, dtype, &dense)? })
                }
            };
        }
        Prim::Transfer => return inputs[0].transfer(device),
        _ if profile::is_on() => None,
        Prim::Unary(op) => run_dense(DenseOp::Unary(*op), inputs, dtype)?,
        Prim::Binary(op) => run_dense(DenseOp::Binary(*op), inputs, dtype)?,
        _ => None,
    };
    if let Some(output) = dense {
        return Ok(output);
    }
    let work = Work::Primitive(prim.clone(), Dims::from_slice(shape), dtype);
    let define = |inputs: &[Value]| {
        let Ok(prim) = prim.map::<_, std::convert::Infallible>(|&size| Ok(size.into()));
        let (inputs, result) = (Vec::from_iter(inputs), Type::new(dtype, Size::constants(shape)));
        Ok(vec![dispatch::evaluate(&prim, &inputs, &result, device)?])
    };
    Ok(run_program(work, inputs, device, Target::Any, define)?.swap_remove(0))
}

/// Runs a primitive that has several results.
pub(crate) fn run_several(op: &KernelOp, inputs: &[&Value], device: Device) -> Result<Vec<Value>> {
    if let KernelOp::External(kernel) = op {
        return crate::ops::run_external(&*kernel.0, inputs);
    }
    let define = |inputs: &[Value]| dispatch::apply_several(op.clone(), inputs);
    run_program(Work::Several(op.clone()), inputs, device, Target::Any, define)
}

fn run_dense(op: DenseOp, inputs: &[&Value], dtype: DType) -> Result<Option<Value>> {
    let (first, len) = (inputs[0], inputs[0].numel());
    let mut args = SmallVec::<[DenseArg; 2]>::new();
    for input in inputs {
        args.push(match &input.data {
            Data::Buffer(buffer) if len <= SMALL && input.layout.is_contiguous() => {
                DenseArg::Run(Arg { buffer, offset: input.layout.offset })
            }
            Data::Splat(scalar) => DenseArg::Scalar(*scalar),
            _ => return Ok(None),
        });
    }
    // SAFETY: each run is a contiguous value of `len` elements, of one dtype, on this device.
    let buffer = unsafe { device::backend(first.device)?.map_dense(op, first.dtype, &args, len)? };
    Ok(buffer.map(|buffer| {
        Value::new(Data::Buffer(buffer), dtype, Layout::contiguous(first.shape()), first.device)
    }))
}

pub(crate) fn run_composite(
    label: Label,
    inputs: &[&Value],
    device: Device,
    define: impl FnOnce(&[Value]) -> Result<Vec<Value>>,
) -> Result<Vec<Value>> {
    run_program(Work::Composite(label, precision::current()), inputs, device, Target::Any, define)
}

/// `value` as `dtype` in new memory with the dense `layout`.
pub(crate) fn copy(value: &Value, dtype: DType, layout: &Layout) -> Result<Value> {
    let (work, device) = (Work::Copy(dtype, layout.strides.clone()), value.device);
    let define = |inputs: &[Value]| {
        let result = Type::new(dtype, Size::constants(value.shape()));
        Ok(vec![dispatch::evaluate(&Prim::Cast, &[&inputs[0]], &result, device)?])
    };
    Ok(run_program(work, &[value], device, Target::Layout(layout.clone()), define)?.swap_remove(0))
}

/// A copy with the dense `layout`, unless `value` is empty or already in memory with its strides.
pub(crate) fn fit(value: &Value, layout: &Layout) -> Result<Option<Value>> {
    let fits = matches!(value.data, Data::Buffer(_)) && value.layout.same_strides(layout);
    (!fits && value.numel() > 0).then(|| copy(value, value.dtype, layout)).transpose()
}
