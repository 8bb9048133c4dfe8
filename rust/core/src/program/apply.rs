//! Going through a file's graph at one batch size, under a trace, and checking each node.

use std::collections::BTreeSet;
use std::sync::Arc;

use burnish_ir::{
    Attention, Conv, DType, Device, Dims, Error, IndexRule, Precision, Prim, Region, Result,
    Scatter, View, bail, error,
};
use parking_lot::Mutex;

use super::check;
use super::schema::{self, Check, Graph, Node, Op, Size, shape_at};
use crate::dispatch::apply_on;
use crate::ops::Expr;
use crate::{MAX_RANK, Value, calls, device};

/// Texts for errors are kept for good, up to this many of up to this length.
const MAX_TEXTS: usize = 1024;
const MAX_TEXT_BYTES: usize = 512;

#[derive(Clone, Copy)]
pub(super) struct Pass<'a> {
    pub batch: usize,
    pub device: Device,
    /// The file's tensor of a name.
    pub tensor: &'a dyn Fn(&str) -> Result<Value>,
}

/// Where values of `dtype` are kept: on `device` or, if it lacks the dtype, on the CPU.
pub(super) fn home(device: Device, dtype: DType) -> Result<Device> {
    Ok(if device::supports(device, dtype)? { device } else { Device::CPU })
}

enum Made {
    Value(Value),
    Results(Vec<Value>),
}

impl Pass<'_> {
    pub fn graph(&self, graph: &Graph, inputs: &[Value]) -> Result<Vec<Value>> {
        let mut made = Vec::with_capacity(graph.nodes.len());
        for (at, node) in graph.nodes.iter().enumerate() {
            let placed =
                |error: Error| Error::new(error.kind(), format!("node {at}: {}", error.reason()));
            made.push(self.node(node, inputs, &made).map_err(placed)?);
        }
        values(&made, &graph.outputs)
    }

    fn node(&self, node: &Node, inputs: &[Value], made: &[Made]) -> Result<Made> {
        let value = if let Op::Result { index } = node.op {
            let call = node.inputs.first().and_then(|&at| made.get(at));
            let Some(Made::Results(results)) = call else { bail!(Format, "it reads no routine") };
            results
                .get(index)
                .cloned()
                .ok_or_else(|| error!(Format, "there is no result {index}"))?
        } else {
            let operands = values(made, &node.inputs)?;
            if let Some(results) = self.routine(&node.op, &operands)? {
                let results = results.iter().map(|y| self.at_home(y));
                return results.collect::<Result<_>>().map(Made::Results);
            }
            self.value(node, inputs, operands)?
        };
        let expected = Value::zeros(&shape_at(&node.shape, self.batch)?, node.dtype, value.device);
        if !value.same_type(&expected) {
            bail!(Shape, "it gives {value}, and should give {expected}");
        }
        self.at_home(&value).map(Made::Value)
    }

    fn at_home(&self, value: &Value) -> Result<Value> {
        value.to_device(home(self.device, value.dtype)?)
    }

    fn value(&self, node: &Node, inputs: &[Value], mut operands: Vec<Value>) -> Result<Value> {
        let (shape, dtype) = (shape_at(&node.shape, self.batch)?, node.dtype);
        if dtype.is_complex() {
            bail!(DType, "a graph holds no {dtype}");
        }
        let mut device = home(self.device, dtype)?;
        let prim = match &node.op {
            Op::Input { index } => {
                return inputs
                    .get(*index)
                    .cloned()
                    .ok_or_else(|| error!(Format, "there is no input {index}"));
            }
            Op::Tensor { name } => return (self.tensor)(name),
            Op::Fill { value } => {
                return Ok(Value::splat(value.at(self.batch, dtype)?, &shape, device));
            }
            op => self.primitive(op)?,
        };
        let prim = check::primitive(prim, &operands, &shape, dtype)?;
        if operands.iter().any(|x| x.device != device) {
            device = Device::CPU;
            operands = operands.iter().map(|x| x.to_device(device)).collect::<Result<_>>()?;
        }
        match &prim {
            // These three leave out what changes nothing, which a backend is never given.
            Prim::Reduce(op, axes) => return operands[0].reduce(*op, *axes),
            Prim::View(View::Reshape) => return operands[0].reshape(&shape),
            Prim::View(View::Broadcast) => return operands[0].broadcast_to(&shape),
            // The kernels trust the limits, whose values no check can see.
            &Prim::Attention(part, how) => {
                let keys = operands[1].shape()[shape.len() - 2] as i128;
                operands[3] = Expr::from(&operands[3]).min(keys).max(0).value()?;
                return crate::ops::attention_part(part, how, &operands);
            }
            _ => {}
        }
        apply_on(prim, &operands.iter().collect::<Vec<_>>(), &shape, dtype, device)
    }

    fn primitive(&self, op: &Op) -> Result<Prim> {
        let precision = |tf32| if tf32 { Precision::Tf32 } else { Precision::Highest };
        let region = |starts: &[Size], steps: &[isize]| -> Result<_> {
            let starts = starts.iter().map(|start| start.at(self.batch)).collect::<Result<_>>()?;
            Ok(Arc::new(Region { starts, steps: steps.into() }))
        };
        let window = |window: &schema::Window| {
            let [size, stride, dilation, padding] =
                [&window.size, &window.stride, &window.dilation, &window.padding]
                    .map(|list| Dims::from_slice(list));
            burnish_ir::Window { size, stride, dilation, padding }
        };
        Ok(match *op {
            Op::Iota => Prim::Iota,
            Op::Unary { function } => Prim::Unary(function),
            Op::Binary { function } => Prim::Binary(function),
            Op::Select => Prim::Select,
            Op::Cast => Prim::Cast,
            Op::Bitcast => Prim::View(View::Bitcast),
            Op::Reduce { ref axes, .. } if axes.iter().any(|&axis| axis >= MAX_RANK) => {
                bail!(Shape, "an axis is out of range")
            }
            Op::Reduce { function, ref axes } => {
                Prim::Reduce(function, axes.iter().copied().collect())
            }
            Op::Cumulative { function, axis } => Prim::Cumulative(function, axis),
            Op::Argsort => Prim::ArgSort,
            Op::Reshape => Prim::View(View::Reshape),
            Op::Broadcast => Prim::View(View::Broadcast),
            Op::Permute { ref axes } => Prim::View(View::Permute(Dims::from_slice(axes))),
            Op::Slice { ref starts, ref steps } => Prim::View(View::Slice(region(starts, steps)?)),
            Op::Update { ref starts, ref steps } => Prim::Update(region(starts, steps)?),
            Op::Concat { axis } => Prim::Concat { axis },
            Op::Gather { axis, ref check } => Prim::Gather { axis, rule: rule(check) },
            Op::Scatter { axis, ref check, adds } => {
                Prim::Scatter(Scatter { axis, rule: rule(check), adds })
            }
            Op::Matmul { tf32 } => Prim::Matmul(precision(tf32)),
            Op::Dequantize { scheme } => Prim::Dequantize(scheme),
            Op::QuantizedMatmul { scheme } => Prim::QuantizedMatmul(scheme),
            Op::Conv { kind, window: ref given, ref groups, tf32 } => {
                let (window, groups) = (window(given), groups.at(self.batch)?);
                Prim::Conv(kind, Arc::new(Conv { window, groups, precision: precision(tf32) }))
            }
            Op::Pool { kind, window: ref given } => Prim::Pool(kind, Arc::new(window(given))),
            Op::Attention { part, scale, tf32 } => Prim::Attention(
                part,
                Attention { scale_bits: scale.to_bits(), precision: precision(tf32) },
            ),
            _ => unreachable!("the caller has dealt with it"),
        })
    }

    /// The results of `op`, if it is a routine. Those check their bodies' types themselves.
    fn routine(&self, op: &Op, operands: &[Value]) -> Result<Option<Vec<Value>>> {
        let inner = Pass { tensor: &|_| bail!(Format, "a body holds a tensor"), ..*self };
        let split = |at: usize| {
            operands.split_at_checked(at).ok_or_else(|| error!(Format, "it has too few inputs"))
        };
        let on_host =
            || operands.iter().map(|x| x.to_device(Device::CPU)).collect::<Result<Vec<_>>>();
        let results = match *op {
            Op::Scan { ref body, carries, sequences, ref length, reverse } => {
                let (looped, constants) = split(carries.saturating_add(sequences))?;
                let ((init, xs), length) = (looped.split_at(carries), length.at(self.batch)?);
                calls::scan(init, xs, Some(length), reverse, |given| {
                    inner.graph(body, &[given, constants].concat())
                })
            }
            Op::While { ref body } => {
                let (init, constants) = split(body.outputs.len().max(1))?;
                let step = |given: &[Value]| inner.graph(body, &[given, constants].concat());
                calls::while_loop(init, |carried| Ok(carried[0].clone()), step)
            }
            Op::Cond { ref if_true, ref if_false } => {
                let (condition, given) = split(1)?;
                let branch = |body| move || inner.graph(body, given);
                calls::cond(&condition[0], branch(if_true), branch(if_false))
            }
            Op::Call { ref body } => calls::apart(operands, |given| inner.graph(body, given)),
            Op::Fourier { inverse } => {
                let [pairs] = &on_host()?[..] else { bail!(Format, "it takes one input") };
                let result = calls::fourier(&check::complex(pairs)?, inverse)?;
                Ok(vec![result.real_form().clone()])
            }
            Op::Linalg { routine: kind, complex } => {
                let dress = |x: &Value| if complex { check::complex(x) } else { Ok(x.clone()) };
                let given = on_host()?.iter().map(dress).collect::<Result<Vec<_>>>()?;
                check::linalg(kind, &given)?;
                let results = calls::decompose(kind, &given[0], given.get(1))?;
                Ok(results.iter().map(|y| y.real_form().clone()).collect())
            }
            _ => return Ok(None),
        };
        results.map(Some)
    }
}

fn values(made: &[Made], positions: &[usize]) -> Result<Vec<Value>> {
    let one = |&at: &usize| match made.get(at) {
        Some(Made::Value(value)) => Ok(value.clone()),
        _ => bail!(Format, "{at} is no earlier node with a value"),
    };
    positions.iter().map(one).collect()
}

fn rule(check: &Check) -> IndexRule {
    let op = kept(&check.name).unwrap_or("program");
    IndexRule { op, wraps: check.wraps, refusal: check.refusal.as_deref().and_then(kept) }
}

/// `text` for as long as the process lives, unless files have brought too much of it.
fn kept(text: &str) -> Option<&'static str> {
    static TEXTS: Mutex<BTreeSet<&'static str>> = Mutex::new(BTreeSet::new());
    let mut texts = TEXTS.lock();
    let is_plain = text.len() <= MAX_TEXT_BYTES && !text.contains(char::is_control);
    if is_plain && texts.len() < MAX_TEXTS && !texts.contains(text) {
        texts.insert(String::leak(text.into()));
    }
    texts.get(text).copied()
}
