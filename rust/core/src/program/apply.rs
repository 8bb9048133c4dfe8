//! Going through a file's graph at one set of sizes, under a trace. That checks each node, by the
//! same rules as any other application of a primitive.

use burnish_ir::{
    DType, Device, Error, KernelOp, Prim, Result, Size, Values, bail, check_shape, error, examples,
};

use super::schema::{Graph, Node, Op};
use crate::calls::Decomposition;
use crate::dispatch::{self, apply_on, apply_several};
use crate::ops::{Expr, attention_kernel, positions};
use crate::{Value, calls, device};

#[derive(Clone, Copy)]
pub(super) struct Pass<'a> {
    pub sizes: &'a Values,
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
        let (sizes, dtype) = (self.sizes.shape(&node.shape)?, node.dtype);
        check_shape(&examples(&sizes))?;
        if dtype.is_complex() {
            bail!(DType, "a graph holds no {dtype}");
        }
        let (device, operands) = (home(self.device, dtype)?, || values(made, &node.inputs));
        let several = |results: Vec<Value>| {
            results.iter().map(|y| self.at_home(y)).collect::<Result<_>>().map(Made::Results)
        };
        let value = match &node.op {
            Op::Input(at) => {
                inputs.get(*at).cloned().ok_or_else(|| error!(Format, "there is no input {at}"))?
            }
            Op::Tensor(name) => (self.tensor)(name)?,
            Op::Fill(value) => value.at(self.sizes, dtype)?.to_value(dtype, &sizes, device)?,
            Op::Result(index) => {
                let Some(Made::Results(results)) = node.inputs.first().and_then(|&at| made.get(at))
                else {
                    bail!(Format, "it reads no operation with several results")
                };
                results
                    .get(*index)
                    .cloned()
                    .ok_or_else(|| error!(Format, "there is no result {index}"))?
            }
            Op::Prim(prim) => {
                let (prim, mut operands) = (prim.map(|&it| self.sizes.integer(it))?, operands()?);
                let is_apart = operands.iter().any(|x| x.device != device);
                let device = if is_apart { Device::CPU } else { device };
                operands = operands.iter().map(|x| x.to_device(device)).collect::<Result<_>>()?;
                match prim {
                    Prim::Kernel(op) if op.has_several_results() => {
                        return several(kernel(op, operands)?);
                    }
                    prim => {
                        apply_on(prim, &Vec::from_iter(&operands), Some((&sizes, dtype)), device)?
                    }
                }
            }
            op => return several(self.call(op, &operands()?)?),
        };
        let expected = Value::zeros(&sizes, dtype, value.device);
        if !value.same_type(&expected) {
            bail!(Shape, "it gives {value}, and should give {expected}");
        }
        self.at_home(&value).map(Made::Value)
    }

    fn at_home(&self, value: &Value) -> Result<Value> {
        value.to_device(home(self.device, value.dtype)?)
    }

    /// The results of control flow, which checks its bodies' types itself, and the like.
    fn call(&self, op: &Op, operands: &[Value]) -> Result<Vec<Value>> {
        let inner = Pass { tensor: &|_| bail!(Format, "a body holds a tensor"), ..*self };
        let split = |at: usize| {
            operands.split_at_checked(at).ok_or_else(|| error!(Format, "it has too few inputs"))
        };
        let on_host =
            || operands.iter().map(|x| x.to_device(Device::CPU)).collect::<Result<Vec<_>>>();
        match *op {
            Op::Composite { ref body, .. } => inner.graph(body, operands),
            Op::Scan { ref body, carries, sequences, length, reverse } => {
                let (looped, constants) = split(carries.saturating_add(sequences))?;
                let ((init, xs), length) = (looped.split_at(carries), self.sizes.size(length)?);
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
            Op::Fourier { inverse, real } => {
                let [parts] = &on_host()?[..] else { bail!(Format, "it takes one input") };
                let x = match parts.sizes().split_last() {
                    Some((one, sizes)) if one.is(1) && real.is_some() && !inverse => {
                        parts.reshape(sizes)?
                    }
                    _ => complex(parts)?,
                };
                let y = calls::fourier(&x, inverse, real)?;
                Ok(vec![if y.dtype.is_complex() {
                    y.real_form().clone()
                } else {
                    y.unsqueeze(y.rank())?
                }])
            }
            Op::Linalg { routine, complex: is_complex } => {
                let dress = |x: &Value| if is_complex { complex(x) } else { Ok(x.clone()) };
                let given = on_host()?.iter().map(dress).collect::<Result<Vec<_>>>()?;
                check_linalg(routine, &given)?;
                let results = calls::decompose(routine, &given[0], given.get(1))?;
                Ok(results.iter().map(|y| y.real_form().clone()).collect())
            }
            Op::Input(_) | Op::Tensor(_) | Op::Fill(_) | Op::Result(_) | Op::Prim(_) => {
                unreachable!("the caller has dealt with it")
            }
        }
    }
}

/// Applies a primitive that has several results.
fn kernel(op: KernelOp, mut operands: Vec<Value>) -> Result<Vec<Value>> {
    let (how, apply): (_, fn(_, &[Value]) -> _) = match &op {
        KernelOp::Attention(how) => (*how, attention_kernel::forward),
        KernelOp::AttentionGrad(gradient) => (gradient.0, attention_kernel::backward),
        _ => return apply_several(op, &operands),
    };
    dispatch::infer(&op.into(), &Vec::from_iter(&operands), None)?;
    // The kernels trust the limits, whose values no rule can see.
    let keys: Size = operands[1].sizes()[operands[1].rank() - 2];
    let (limits, last) = (Expr::from(&operands[3]), operands[3].rank() - 1);
    let within = limits.min(keys).max(0);
    operands[3] = match operands[3].sizes()[last] == 1 {
        true => within.value()?,
        false => Expr::from(positions(&operands[3], last)).eq(0).select(within, limits).value()?,
    };
    apply(how, &operands)
}

fn values(made: &[Made], positions: &[usize]) -> Result<Vec<Value>> {
    let one = |&at: &usize| match made.get(at) {
        Some(Made::Value(value)) => Ok(value.clone()),
        _ => bail!(Format, "{at} is no earlier node with a value"),
    };
    positions.iter().map(one).collect()
}

/// The complex value whose parts `pairs` holds.
fn complex(pairs: &Value) -> Result<Value> {
    if pairs.layout.shape.last() != Some(&2) || !pairs.typed().is_wide_float() {
        bail!(Shape, "{pairs} holds no complex numbers");
    }
    Ok(pairs.clone().complex_if(true))
}

/// What `decompose` leaves to its callers.
fn check_linalg(kind: Decomposition, inputs: &[Value]) -> Result<()> {
    let holds = match (kind, inputs) {
        (Decomposition::Solve | Decomposition::SolveTriangular { .. }, given) => given.len() == 2,
        (Decomposition::CofactorSlope, [a, b]) => a.same_type(b) && !a.dtype.is_complex(),
        (Decomposition::Cofactors, [a]) => !a.dtype.is_complex(),
        (Decomposition::CofactorSlope | Decomposition::Cofactors, _) => false,
        (_, given) => given.len() == 1,
    };
    if !holds {
        bail!(Shape, "{kind:?} cannot take these {} inputs", inputs.len());
    }
    Ok(())
}
