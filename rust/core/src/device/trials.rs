//! Trying a fast path of a GPU on a small input, against the CPU.
//!
//! No size is a multiple of a tile. Every input is a multiple of an eighth, which each dtype holds
//! exactly, so a product's only error is the rounding of its result.

use burnish_ir::{DType, Device, FastPath, IndexRule, Precision, Result, Scatter, bail};

use crate::jit::{self, Outcome};
use crate::ops::{self, ConvOptions, Over, Padding};
use crate::precision::{self, Precisions};
use crate::{Tensor, Value, autodiff, eager};

/// Raises unless `path` gives the CPU's results. It runs on a thread of its own, which has no scope
/// and no programs, and on which the device takes no other fast path.
pub fn run(device: Device, path: FastPath) -> Result<()> {
    let rough = matches!(path, FastPath::TensorCores(_) | FastPath::AttentionOnTensorCores(_));
    let setting = if rough { Precision::Tf32 } else { Precision::Highest };
    precision::set(Precisions { matmul: setting, ..precision::current() });
    let trial = |dtype, shapes, f| Trial { dtype, shapes, f, roundings: 2.0, calls: 1 };
    let attention = |dtype, roundings| Trial {
        roundings,
        ..trial(dtype, &[&[2, 70, 40], &[1, 70, 40], &[1, 70, 40]], attend)
    };
    let trial = match path {
        FastPath::TensorCores(dtype) => trial(dtype, &[&[70, 45], &[75, 45], &[75]], layer),
        FastPath::CublasLt(dtype) | FastPath::BurnMatmul(dtype) | FastPath::Pipeline(dtype) => {
            trial(dtype, &[&[152, 136], &[104, 136], &[104]], layer)
        }
        FastPath::Cudnn(dtype) | FastPath::BurnConv(dtype) => {
            trial(dtype, &[&[3, 16, 19, 17], &[24, 16, 3, 3]], convolve)
        }
        FastPath::Attention => attention(DType::F32, 256.0),
        // TF32 has the digits of float16.
        FastPath::AttentionOnTensorCores(DType::F32) => attention(DType::F32, 4.0 * 8192.0),
        FastPath::AttentionOnTensorCores(dtype)
        | FastPath::FlashAttention(dtype)
        | FastPath::CudnnAttention(dtype) => attention(dtype, 4.0),
        FastPath::Atomics(dtype) => trial(dtype, &[&[7, 3], &[301, 3]], scatter),
        FastPath::Subgroups => trial(DType::F32, &[&[1001, 264], &[65, 4120]], add_rows),
        FastPath::Graphs => {
            Trial { calls: 8, roundings: 256.0, ..trial(DType::F32, &[&[5, 5], &[5, 5]], step) }
        }
    };
    // Inside a long call, nothing reaches for the host language's lock, which the caller may hold.
    eager::run_long(0, || trial.compare(device))
}

struct Trial {
    dtype: DType,
    shapes: &'static [&'static [usize]],
    f: fn(&[Tensor]) -> Result<Vec<Value>>,
    /// The error that a result may have, in roundings of its largest element.
    roundings: f64,
    /// Each further call gets a new last argument.
    calls: usize,
}

impl Trial {
    fn compare(&self, device: Device) -> Result<()> {
        let epsilon = match self.dtype {
            DType::BF16 => 2f64.powi(-7),
            DType::F16 => 2f64.powi(-10),
            _ => f32::EPSILON.into(),
        };
        let found = self.results(device)?;
        // Winograd's method would round the CPU's sums.
        precision::set(Precisions { conv: Precision::Highest, ..precision::current() });
        for (found, expected) in found.iter().zip(self.results(Device::CPU)?) {
            let largest = expected.iter().fold(0.0, |largest: f64, x| largest.max(x.abs()));
            let is_close =
                |(a, b): &(&f64, &f64)| (*a - *b).abs() <= self.roundings * epsilon * largest;
            if let Some((found, expected)) = found.iter().zip(&expected).find(|it| !is_close(it)) {
                bail!(Device, "it gave {found:.6} where the CPU gives {expected:.6}");
            }
        }
        Ok(())
    }

    /// The elements of each result of each call.
    fn results(&self, device: Device) -> Result<Vec<Vec<f64>>> {
        let argument = |at: usize, seed: usize| {
            Ok(Tensor::new(eighths(self.shapes[at], seed, self.dtype)?.transfer(device)?))
        };
        let mut args =
            (0..self.shapes.len()).map(|at| argument(at, at)).collect::<Result<Vec<_>>>()?;
        let (compiled, last, mut results) =
            (jit::compile(&args, self.f)?, args.len() - 1, Vec::new());
        for call in 0..self.calls {
            args[last] = argument(last, last + call)?;
            let Outcome::Done(values) = compiled.call(&args)? else {
                unreachable!("no type changes")
            };
            results.extend(values);
        }
        let elements = |value: &Value| {
            let host = value.transfer(Device::CPU)?.copy_as(DType::F64)?.to_host()?;
            let words = host.bytes().expect("a copy is contiguous").as_chunks().0;
            Ok(words.iter().copied().map(f64::from_le_bytes).collect())
        };
        results.iter().map(elements).collect()
    }
}

/// Scattered multiples of an eighth from -1 to 1, on the CPU. For integers, the numerators from 0.
fn eighths(shape: &[usize], seed: usize, dtype: DType) -> Result<Value> {
    let numerator = |at: usize| ((at + seed * 1009).wrapping_mul(0x9e37_79b9) >> 12) % 17;
    let number = |n: usize| if dtype.is_float() { (n as f32 - 8.0) / 8.0 } else { n as f32 };
    let count = shape.iter().product();
    let bytes: Vec<u8> = (0..count).flat_map(|at| number(numerator(at)).to_le_bytes()).collect();
    Value::from_bytes(&bytes, shape, DType::F32, Device::CPU)?.copy_as(dtype)
}

fn values(args: &[Tensor]) -> Result<Vec<Value>> {
    args.iter().map(Tensor::get).collect()
}

/// The result of `f`, and its gradient by each argument.
fn with_gradients(args: &[Tensor], f: impl Fn(&[Value]) -> Result<Value>) -> Result<Vec<Value>> {
    let inputs = values(args)?;
    let output = f(&inputs)?;
    let cotangent = eighths(output.shape(), inputs.len(), output.dtype)?.transfer(output.device)?;
    let wanted = vec![true; inputs.len()];
    let gradients = autodiff::pull(&inputs, &wanted, &[Some(cotangent)], |x| Ok(vec![f(x)?]))?;
    Ok([vec![output], gradients].concat())
}

fn layer(args: &[Tensor]) -> Result<Vec<Value>> {
    with_gradients(args, |x| ops::linear(&x[0], &x[1], Some(&x[2])))
}

fn convolve(args: &[Tensor]) -> Result<Vec<Value>> {
    let options =
        ConvOptions { stride: &[1], padding: Padding::Each(&[1]), dilation: &[1], groups: 1 };
    with_gradients(args, |x| ops::conv(2, &x[0], &x[1], None, &options))
}

fn attend(args: &[Tensor]) -> Result<Vec<Value>> {
    let options = ops::Attention { causal: true, ..Default::default() };
    with_gradients(args, |x| ops::attention(&x[0], &x[1], &x[2], &options))
}

/// The rows are shorter and longer than one subgroup takes, and enough for a large kernel.
fn add_rows(args: &[Tensor]) -> Result<Vec<Value>> {
    let over = Over { axes: Some(&[1]), keepdims: false };
    values(args)?.iter().map(|x| ops::sum(x, over, None)).collect()
}

/// Many values go to each of a few rows.
fn scatter(args: &[Tensor]) -> Result<Vec<Value>> {
    let [target, terms] = &values(args)?[..] else { unreachable!("it has two shapes") };
    let rows = ops::remainder((&ops::positions(terms, 0)?).into(), target.sizes()[0].into())?;
    let rows = rows.broadcast_to(terms.sizes())?;
    let how = |adds| Scatter { axis: 0, rule: IndexRule::new("scatter", false), adds };
    let ways = [true, false].into_iter().filter(|&adds| adds || target.dtype == DType::U32);
    ways.map(|adds| ops::scatter(how(adds), target, &rows, terms)).collect()
}

/// Several kernels, with state that stays where it is, and a batch and a result that move.
fn step(args: &[Tensor]) -> Result<Vec<Value>> {
    let [state, batch] = &values(args)?[..] else { unreachable!("it has two shapes") };
    let mixed = (0..6).try_fold(batch.clone(), |x, _| ops::matmul(&x, state)?.mul(0.5))?;
    args[0].assign((&state.add(&mixed.add(batch)?.mul(0.125)?)?.mul(0.75)?).into())?;
    Ok(vec![mixed])
}
