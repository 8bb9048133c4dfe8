//! `vmap`: running a function of one example on a batch of them.
//!
//! The function gets values that look like one example and hold the whole batch. A primitive on
//! them becomes, by its rule in `ops`, primitives on whole batches, which have the examples on
//! their first axis.

use burnish_ir::{DType, Device, Error, Prim, Result, Size, Sizes, Tuple, Type, bail, error};

use crate::dispatch::{apply_on, apply_several};
use crate::scope::{self, OnExit};
use crate::value::Data;
use crate::{Value, autodiff, ops};

/// One call of `vmap`.
#[derive(Clone, Copy)]
pub(crate) struct Lanes {
    pub id: u64,
    /// How many examples it has.
    pub size: Size,
}

/// An open call of `vmap`.
pub(crate) struct Level {
    pub lanes: Lanes,
    /// Each example's position, as an int64 on the CPU.
    position: Value,
    /// Whether a rule is working on its whole batch, and runs code that must not see it.
    suspended: bool,
}

/// What a primitive's batching rule has to work with.
pub(crate) struct Operands {
    pub size: Size,
    /// Whole batches, or else values that all examples share.
    pub inputs: Vec<Value>,
    pub batched: Vec<bool>,
    /// Of the whole result, or of the first.
    pub shape: Sizes,
    pub dtype: DType,
    pub device: Device,
}

impl Operands {
    /// An input as a whole batch.
    pub fn whole(&self, at: usize) -> Result<Value> {
        if self.batched[at] {
            Ok(self.inputs[at].clone())
        } else {
            repeated(&self.inputs[at], self.size)
        }
    }

    /// `prim` of all the whole batches.
    pub fn apply(&self, prim: Prim<Size>) -> Result<Vec<Value>> {
        let inputs = self.all_whole()?;
        match prim {
            Prim::Kernel(op) if op.has_several_results() => apply_several(op, &inputs),
            prim => {
                let asked = Some((&self.shape[..], self.dtype));
                Ok(vec![apply_on(prim, &Vec::from_iter(&inputs), asked, self.device)?])
            }
        }
    }

    pub fn all_whole(&self) -> Result<Vec<Value>> {
        (0..self.inputs.len()).map(|at| self.whole(at)).collect()
    }
}

/// `value` for each of `size` examples.
pub(crate) fn repeated(value: &Value, size: Size) -> Result<Value> {
    value.broadcast_to(&[&[size], value.sizes()].concat())
}

/// The innermost `vmap` that batches `value`.
pub(crate) fn level_of(value: &Value) -> Option<u64> {
    if let Data::Batched { level, .. } = value.real_form().data { Some(level) } else { None }
}

fn find(level: u64) -> Option<Lanes> {
    scope::with(|context| {
        let mut open = context.levels.iter().filter(|open| !open.suspended);
        open.find(|open| open.lanes.id == level).map(|open| open.lanes)
    })
}

/// The innermost `vmap` that batches any of `values`.
pub(crate) fn innermost<'a>(values: impl Iterator<Item = &'a Value>) -> Result<Option<Lanes>> {
    let level = values.filter_map(level_of).max();
    level.map(|level| find(level).ok_or_else(|| unreadable(level))).transpose()
}

/// Runs `f` in a new `vmap` of `size` examples.
pub(crate) fn open<R>(size: Size, f: impl FnOnce(Lanes) -> Result<R>) -> Result<R> {
    let positions = ops::iota(size, Device::CPU)?;
    let lanes = Lanes { id: scope::next_id(), size };
    let level = Level { lanes, position: lanes.example(positions), suspended: false };
    scope::with(|context| context.levels.push(level));
    let _close = OnExit(|| drop(scope::with(|context| context.levels.pop())));
    f(lanes)
}

/// Whether this thread is inside `vmap`.
pub(crate) fn is_open() -> bool {
    scope::with(|context| context.levels.iter().any(|level| !level.suspended))
}

/// A number that differs between all the examples of the open calls of `vmap`, if there are any.
pub(crate) fn example_number() -> Result<Option<Value>> {
    let mut levels = Vec::new();
    scope::with(|context| {
        for context in std::iter::successors(Some(&*context), |context| context.outer.as_deref()) {
            let open = context.levels.iter().filter(|level| !level.suspended);
            levels.extend(open.map(|level| (level.position.clone(), level.lanes.size)));
        }
    });
    levels.into_iter().try_fold(None, |number: Option<Value>, (position, size)| match number {
        Some(number) => number.mul(size)?.add(&position).map(Some),
        None => Ok(Some(position)),
    })
}

impl Lanes {
    /// One example of a whole batch.
    pub fn example(self, all: Value) -> Value {
        all.map_real_form(|all| {
            let (dtype, sizes, device) =
                (all.dtype, Sizes::from_slice(&all.sizes()[1..]), all.device);
            let data = Data::Batched { level: self.id, all: Box::new(all) };
            Value::stand_in(data, dtype, &sizes, device)
        })
    }

    /// An example of each of `values` that is `batched`, and the others as they are.
    pub fn examples(self, values: &[Value], batched: &[bool]) -> Vec<Value> {
        let one = |(x, &batched): (&Value, &bool)| {
            if batched { self.example(x.clone()) } else { x.clone() }
        };
        values.iter().zip(batched).map(one).collect()
    }

    /// `value` as seen from outside this call, and whether that is a whole batch.
    pub fn split(self, value: &Value) -> (Value, bool) {
        match &value.real_form().data {
            Data::Batched { level, all } if *level == self.id => {
                ((**all).clone().complex_if(value.dtype.is_complex()), true)
            }
            _ => {
                let outside = |tape| tape < self.id;
                (scope::with(|context| autodiff::restrict(context, value.clone(), outside)), false)
            }
        }
    }

    pub fn split_all<'a>(
        self,
        values: impl IntoIterator<Item = &'a Value>,
    ) -> (Vec<Value>, Vec<bool>) {
        values.into_iter().map(|value| self.split(value)).unzip()
    }

    /// The whole batch of `value`, even if its examples are all the same.
    pub fn whole(self, value: &Value) -> Result<Value> {
        match self.split(value) {
            (all, true) => Ok(all),
            (shared, false) => repeated(&shared, self.size),
        }
    }

    pub fn operands(self, inputs: &[&Value], result: &Type, device: Device) -> Operands {
        let (inputs, batched) = self.split_all(inputs.iter().copied());
        let shape = [self.size].iter().chain(&result.sizes).copied().collect();
        Operands { size: self.size, inputs, batched, shape, dtype: result.dtype, device }
    }

    /// Runs `f` as if this call, and those inside it, were not open.
    pub fn suspended<R>(self, f: impl FnOnce() -> R) -> R {
        let before: Vec<bool> = scope::with(|context| {
            let suspend = |level: &mut Level| {
                let before = level.suspended;
                level.suspended |= level.lanes.id >= self.id;
                before
            };
            context.levels.iter_mut().map(suspend).collect()
        });
        let _resume = OnExit(|| {
            scope::with(|context| {
                context
                    .levels
                    .iter_mut()
                    .zip(&before)
                    .for_each(|(level, &was)| level.suspended = was);
            });
        });
        f()
    }
}

/// Runs `f` on one example of `inputs`, which lie along the given axes. It returns its results,
/// each with the axis that the examples are to lie along, or `None` if they must all be the same.
pub fn vmap(
    inputs: &[(Value, i64)],
    size: Option<Size>,
    f: impl FnOnce(&[Value]) -> Result<Vec<(Value, Option<i64>)>>,
) -> Result<Vec<Value>> {
    let leading = |(input, axis): &(Value, i64)| ops::moveaxis(input, &[*axis], &[0]);
    let inputs = inputs.iter().map(leading).collect::<Result<Vec<_>>>()?;
    let sizes: Vec<Size> = size.into_iter().chain(inputs.iter().map(|x| x.sizes()[0])).collect();
    let Some(&size) = sizes.first() else {
        bail!(
            Argument,
            "nothing is mapped; give an axis in `in_axes` for a tensor, or `axis_size`"
        );
    };
    if sizes.iter().any(|&other| other != size) {
        bail!(Shape, "the mapped axes must have one size, got {}", Tuple(&sizes); sizes = &sizes[..]);
    }
    open(size, |lanes| {
        let results = f(&lanes.examples(&inputs, &vec![true; inputs.len()]))?;
        let finish = |(position, (result, axis)): (usize, &(Value, Option<i64>))| match axis {
            Some(axis) => ops::moveaxis(&lanes.whole(result)?, &[0], &[*axis]),
            None if level_of(result) == Some(lanes.id) => bail!(
                Argument,
                "result {position} differs between examples, so its entry in `out_axes` cannot be None"
            ),
            None => Ok(result.clone()),
        };
        results.iter().enumerate().map(finish).collect()
    })
}

/// The error for wanting the elements of a value that `level` batches.
pub(crate) fn unreadable(level: u64) -> Error {
    if find(level).is_some() {
        return error!(
            Trace,
            "under vmap this tensor stands for a whole batch, so it has no single value; return it \
             from the function, or use bn.where or bn.cond in place of `if`"
        );
    }
    error!(
        Trace,
        "this tensor was made under vmap, and has escaped from it; return it from the function, \
         and pass it to a custom_vjp as an argument"
    )
}

pub(crate) fn assigned_outward() -> Error {
    error!(
        Trace,
        "under vmap, a value that differs between examples cannot be assigned to a tensor from \
         outside the function; return it, and assign outside"
    )
}
