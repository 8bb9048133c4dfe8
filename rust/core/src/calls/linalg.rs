//! Decompositions and solves of stacks of matrices. They run on the CPU, in double precision.

use std::fmt;
use std::sync::Arc;

use burnish_ir::{
    DType, Device, Error, ExternalKernel, HostArray, Result, Size, Tuple, Type, Typed, Types, bail,
    check_shape, error, examples,
};
use burnish_linalg::{Failure, Job, Kind};
use parking_lot::Mutex;
use smallvec::SmallVec;

use super::{Call, CallKind, Callee, linalg_derivatives, widened};
use crate::autodiff::MultiVjp;
use crate::{Value, ops};

#[derive(Clone, Copy)]
struct Linalg {
    kind: Kind,
    complex: bool,
}

/// The results that [`Kind`] names, for `a` or, in a solve, for `a` and `b`.
pub fn decompose(kind: Kind, a: &Value, b: Option<&Value>) -> Result<Vec<Value>> {
    let inputs: Vec<&Value> = [a].into_iter().chain(b).collect();
    if let Some(x) = inputs.iter().find(|x| x.rank() < 2) {
        bail!(Shape, "expected a matrix or a stack of them, got shape {}", Tuple(x.sizes()); shape = x.sizes());
    }
    let matrix = |x: &Value| [x.sizes()[x.rank() - 2], x.sizes()[x.rank() - 1]];
    let [rows, columns] = matrix(a);
    if !matches!(kind, Kind::Qr { .. } | Kind::Svd { .. } | Kind::SingularValues) && rows != columns
    {
        bail!(Shape, "expected square matrices, got shape {}", Tuple(a.sizes()); shape = a.sizes());
    }
    if let Some(b) = b.filter(|b| matrix(b)[0] != rows) {
        bail!(
            Shape,
            "matrices of shape {} take right-hand sides of {rows} rows, got shape {}",
            Tuple(a.sizes()), Tuple(b.sizes());
            left = a.sizes(), right = b.sizes()
        );
    }
    let device = crate::dispatch::common_device(&inputs)?;
    let stacks: Vec<_> = inputs.iter().map(|x| &x.sizes()[..x.rank() - 2]).collect();
    let stack = ops::common_shape(&stacks)?;
    let dtype = ops::promote(inputs.iter().map(|x| x.dtype), std::iter::empty())
        .expect("there is one")
        .or_float();
    let prepare = |x: &&Value| {
        let x = x.to_device(Device::CPU)?.cast(dtype.promote(DType::F64))?;
        x.broadcast_to(&[&stack[..], &matrix(&x)].concat())
    };
    let finish = |y: Value| {
        y.cast(if y.dtype.is_complex() { dtype.complex() } else { dtype.real() })?.to_device(device)
    };
    on_host(kind, &inputs.iter().map(prepare).collect::<Result<Vec<_>>>()?)?
        .into_iter()
        .map(finish)
        .collect()
}

/// As [`decompose`], for checked inputs in double precision on the CPU.
pub(super) fn on_host(kind: Kind, inputs: &[Value]) -> Result<Vec<Value>> {
    let (own, stack) = (inputs[0].dtype, &inputs[0].sizes()[..inputs[0].rank() - 2]);
    let types = result_types(kind, own, &inputs.iter().map(Value::sizes).collect::<Vec<_>>());
    let zeros = |(shape, dtype): &(Vec<Size>, DType)| {
        let shape = [stack, shape].concat();
        check_shape(&examples(&shape)).map(|()| Value::zeros(&shape, *dtype, Device::CPU))
    };
    let results = types.iter().map(zeros).collect::<Result<Vec<_>>>()?;
    if inputs.iter().any(|x| x.is_empty()) {
        // An empty product is 1, and the identity is a basis of any space.
        let of_nothing = |(at, y): (usize, &Value)| match types[at].0[..] {
            [] if at == 0 => y.add(1.0),
            [rows, columns] => {
                ops::eye(rows, columns, 0, y.dtype, y.device)?.broadcast_to(y.sizes())
            }
            _ => Ok(y.clone()),
        };
        return results.iter().enumerate().map(of_nothing).collect();
    }
    let real_forms =
        |values: &[Value]| values.iter().map(|x| x.real_form().clone()).collect::<Vec<_>>();
    let call = Call::new(Linalg { kind, complex: own.is_complex() }, real_forms(&results));
    let outputs = call.apply(&real_forms(inputs))?.into_iter().zip(&results);
    Ok(outputs.map(|(output, like)| output.complex_if(like.dtype.is_complex())).collect())
}

/// The sizes after those of the stack, and the dtype, of each result for inputs of dtype `own`.
fn result_types(kind: Kind, own: DType, inputs: &[&[Size]]) -> Vec<(Vec<Size>, DType)> {
    let (stack, &[m, n]) = inputs[0].split_last_chunk().expect("it has two axes");
    let (k, real) = (m.min(n), DType::F64);
    match kind {
        Kind::Cholesky | Kind::Cofactors | Kind::CofactorSlope => vec![(vec![n, n], own)],
        Kind::Solve | Kind::SolveTriangular { .. } => {
            vec![(inputs[1][stack.len()..].to_vec(), own)]
        }
        Kind::Det => vec![(vec![], own)],
        Kind::LogDet => vec![(vec![], own), (vec![], real)],
        Kind::Qr { complete: true } => vec![(vec![m, m], own), (vec![m, n], own)],
        Kind::Qr { complete: false } => vec![(vec![m, k], own), (vec![k, n], own)],
        Kind::Eigh { vectors: false } | Kind::SingularValues => vec![(vec![k], real)],
        Kind::Eigh { vectors: true } => vec![(vec![n], real), (vec![n, n], own)],
        Kind::Eig => vec![(vec![n], DType::C128), (vec![n, n], DType::C128)],
        Kind::Svd { full: true } => vec![(vec![k], real), (vec![m, m], own), (vec![n, n], own)],
        Kind::Svd { full: false } => vec![(vec![k], real), (vec![m, k], own), (vec![k, n], own)],
    }
}

impl Linalg {
    fn op(self) -> &'static str {
        match self.kind {
            Kind::Cholesky => "cholesky",
            Kind::Solve => "solve",
            Kind::SolveTriangular { .. } => "solve_triangular",
            Kind::Det | Kind::Cofactors | Kind::CofactorSlope => "det",
            Kind::LogDet => "slogdet",
            Kind::Qr { .. } => "qr",
            Kind::Eigh { .. } => "eigh",
            Kind::Eig => "eig",
            Kind::Svd { .. } | Kind::SingularValues => "svd",
        }
    }

    fn error(self, failure: Failure, index: usize, count: usize) -> Error {
        let which =
            if count == 1 { "the matrix".into() } else { format!("matrix {index} of the stack") };
        let why = match failure {
            Failure::Singular => "is singular; for a least-squares answer, use pinv",
            Failure::NotPositiveDefinite => "is not positive definite",
            Failure::NotFinite => "holds NaN or infinity",
            Failure::NoConvergence => "did not converge",
        };
        error!(Argument, "{which} {why}"; matrix = index).in_op(self.op())
    }
}

impl ExternalKernel for Linalg {
    fn name(&self) -> String {
        self.op().into()
    }

    /// `decompose` has checked the operands.
    fn infer(&self, inputs: &[Typed]) -> Option<Types> {
        let own = if self.complex { DType::C128 } else { DType::F64 };
        let shapes: Vec<_> =
            inputs.iter().map(|x| &x.sizes[..x.rank() - usize::from(self.complex)]).collect();
        let stack = &shapes[0][..shapes[0].len() - 2];
        let real_form = |(sizes, dtype): (Vec<Size>, DType)| {
            let pair = &[2.into()][..usize::from(dtype.is_complex())];
            Type::new(dtype.real(), &[stack, &sizes, pair].concat())
        };
        Some(result_types(self.kind, own, &shapes).into_iter().map(real_form).collect())
    }

    fn run(&self, inputs: &[HostArray<&[u8]>], results: &mut [HostArray<&mut [u8]>]) -> Result<()> {
        let shape = &inputs[0].shape[..inputs[0].shape.len() - usize::from(self.complex)];
        let (stack, &[rows, columns]) = shape.split_last_chunk().expect("it has two axes");
        let count: usize = stack.iter().product();
        let work = (count * rows * columns).saturating_mul(4 * rows.min(columns) + 64);
        let per_task = count.div_ceil(burnish_cpu::task_count(count, work));
        let mut tasks: Vec<(usize, SmallVec<[_; 3]>)> =
            (0..count).step_by(per_task).map(|first| (first, SmallVec::new())).collect();
        for result in results {
            let all = bytemuck::cast_slice_mut::<_, f64>(result.bytes);
            let len = all.len() / count;
            for ((_, writes), own) in tasks.iter_mut().zip(all.chunks_mut(per_task * len)) {
                writes.push(own.chunks_mut(len));
            }
        }
        let (threads, failures) = (burnish_cpu::for_each, Mutex::new(Vec::new()));
        burnish_linalg::each(threads, tasks, |(first, mut writes)| {
            for index in first..count.min(first + per_task) {
                let inputs = inputs.iter().map(|it| {
                    let all = bytemuck::cast_slice::<_, f64>(it.bytes);
                    &all[all.len() / count * index..][..all.len() / count]
                });
                let inputs = &inputs.collect::<SmallVec<[_; 2]>>();
                let outputs = writes.iter_mut().flat_map(Iterator::next);
                let outputs = &mut outputs.collect::<SmallVec<[_; 3]>>();
                let job = Job { kind: self.kind, threads, rows, columns, inputs, outputs };
                if let Err(failure) = job.run(self.complex) {
                    return failures.lock().push((index, failure));
                }
            }
        });
        let first = failures.into_inner().into_iter().min_by_key(|&(index, _)| index);
        first.map_or(Ok(()), |(index, failure)| Err(self.error(failure, index, count)))
    }
}

impl Callee for Linalg {
    fn kind(&self) -> CallKind {
        CallKind::Linalg { kind: self.kind, complex: self.complex }
    }

    fn kernel(&self) -> Option<Arc<dyn ExternalKernel>> {
        Some(Arc::new(*self))
    }

    fn batch(&self, size: Size, inputs: &[Value], batched: &[bool]) -> Result<Vec<Value>> {
        let inputs = widened(size, inputs, batched, &[true; 2])?;
        let inputs: Vec<Value> = inputs.into_iter().map(|x| x.complex_if(self.complex)).collect();
        Ok(on_host(self.kind, &inputs)?.iter().map(|y| y.real_form().clone()).collect())
    }
}

impl MultiVjp for Linalg {
    fn pull_back(
        &self,
        inputs: &[Value],
        outputs: &[Value],
        cotangents: &[Option<Value>],
        wanted: &[bool],
    ) -> Result<Vec<Option<Value>>> {
        if self.complex || self.kind == Kind::Eig {
            bail!(DType, "there are no complex gradients, so none through this {}", self.op());
        }
        linalg_derivatives::pull_back(self.kind, inputs, outputs, cotangents, wanted)
    }
}

impl fmt::Display for Linalg {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.op())
    }
}
