//! What each primitive asks of its operands. Backends trust these facts with unchecked memory
//! accesses. Operations in `ops` make them true, and a file only claims them.

use std::sync::Arc;

use burnish_ir::{
    AttentionPart, BinaryOp, Conv, ConvKind, DType, Kind, PoolKind, Prim, ReduceOp, Region, Result,
    Scheme, Tuple, UnaryOp, View, Window, bail,
};

use crate::Value;
use crate::calls::Decomposition;
use crate::ops::{MAX_SETTING, MAX_TAPS, check_phases, output_sizes};
use crate::value::check_shape;

/// `prim`, if it can take `inputs` and give `shape` and `dtype`.
pub(super) fn primitive(
    mut prim: Prim,
    inputs: &[Value],
    shape: &[usize],
    dtype: DType,
) -> Result<Prim> {
    let is_filled = !shape.contains(&0) && inputs.iter().all(|x| x.numel() > 0);
    if !is_filled || holds(&prim, inputs, shape, dtype) != Some(true) {
        let given: Vec<String> = inputs.iter().take(8).map(Value::to_string).collect();
        bail!(Shape, "its operation cannot make {dtype}{} of {}", Tuple(shape), Tuple(&given));
    }
    // The step of an axis with one element may be anything, and could overflow a stride.
    let sizes = if matches!(prim, Prim::Update(_)) { inputs[1].shape() } else { shape };
    if let Prim::View(View::Slice(region)) | Prim::Update(region) = &mut prim {
        let steps = Arc::make_mut(region).steps.iter_mut().zip(sizes);
        steps.filter(|(_, size)| **size == 1).for_each(|(step, _)| *step = 1);
    }
    Ok(prim)
}

/// `None` also means that it does not.
fn holds(prim: &Prim, inputs: &[Value], shape: &[usize], dtype: DType) -> Option<bool> {
    let is = |x: &Value, shape: &[usize], dtype| x.shape() == shape && x.dtype == dtype;
    let is_result = |x: &Value| is(x, shape, dtype);
    let all_alike = inputs.iter().all(|x| x.dtype == dtype);
    let is_wide_float = matches!(dtype, DType::F32 | DType::F64);
    let rank = shape.len();
    Some(match (prim, inputs) {
        (Prim::Iota, []) => rank == 1 && dtype == DType::I64,
        (Prim::Unary(op), [x]) => is_result(x) && has_unary(*op, dtype),
        (Prim::Binary(op), [a, b]) => {
            let fits = a.shape() == shape && is(b, shape, a.dtype);
            fits && op.result(a.dtype) == dtype && has_binary(*op, a.dtype)
        }
        (Prim::Select, [condition, a, b]) => {
            is(condition, shape, DType::Bool) && is_result(a) && is_result(b)
        }
        (Prim::Cast, [x]) => x.shape() == shape,
        (Prim::View(View::Bitcast), [x]) => {
            let has_bits = x.dtype != DType::Bool && dtype != DType::Bool;
            x.shape() == shape && x.dtype.size() == dtype.size() && has_bits
        }
        (Prim::Reduce(_, axes), [x]) => {
            all_alike && axes.bits() >> x.rank() == 0 && *axes.shrink(x.shape()) == *shape
        }
        (Prim::Cumulative(ReduceOp::Sum | ReduceOp::Prod, axis), [x]) => {
            is_result(x) && *axis < rank && (is_wide_float || dtype == DType::I64)
        }
        (Prim::ArgSort, [x]) => {
            let has_keys = matches!(x.dtype, DType::U32 | DType::U64);
            x.shape() == shape && rank > 0 && dtype == DType::I64 && has_keys
        }
        (Prim::View(View::Reshape), [x]) => {
            all_alike && x.numel() == shape.iter().product::<usize>()
        }
        (Prim::View(View::Broadcast), [x]) => {
            let stretches = |(&from, &to): (&usize, &usize)| from == to || from == 1;
            all_alike && x.rank() == rank && x.shape().iter().zip(shape).all(stretches)
        }
        (Prim::View(View::Permute(axes)), [x]) => {
            let is_order = axes.len() == rank && (0..rank).all(|axis| axes.contains(&axis));
            let moved = || axes.iter().map(|&axis| &x.shape()[axis]).eq(shape);
            all_alike && x.rank() == rank && is_order && moved()
        }
        (Prim::View(View::Slice(region)), [x]) => all_alike && lies_in(region, shape, x.shape()),
        (Prim::Update(region), [x, new]) => {
            all_alike && is_result(x) && lies_in(region, new.shape(), shape)
        }
        (Prim::Concat { axis }, [_, ..]) => {
            let joins = inputs.iter().all(|x| agree_beside(*axis, x.shape(), shape));
            let total =
                || inputs.iter().try_fold(0usize, |sum, x| sum.checked_add(x.shape()[*axis]));
            all_alike && joins && total()? == shape[*axis]
        }
        (Prim::Gather { axis, .. }, [x, index]) => {
            x.dtype == dtype
                && is(index, shape, DType::I64)
                && agree_beside(*axis, x.shape(), shape)
        }
        (Prim::Scatter(how), [x, index, values]) => {
            let pairs = is(index, values.shape(), DType::I64) && values.dtype == dtype;
            let fits = agree_beside(how.axis, index.shape(), shape);
            is_result(x) && pairs && fits && (!how.adds || dtype.size() >= 4)
        }
        (Prim::Matmul(_), [a, b]) => {
            let (stack, &[m, n]) = shape.split_last_chunk()?;
            let k = *a.shape().last()?;
            let has = |x: &Value, matrix: [usize; 2]| is(x, &[stack, &matrix].concat(), dtype);
            is_wide_float && has(a, [m, k]) && has(b, [k, n])
        }
        (Prim::Dequantize(scheme), [blocks]) => {
            let (last, rest) = shape.split_last()?;
            let stored = [rest, &[stored_size(*scheme, *last)?]].concat();
            dtype == DType::F32 && scheme.dtype() == DType::U8 && is(blocks, &stored, DType::U8)
        }
        (Prim::QuantizedMatmul(scheme), [x, blocks]) => {
            let (&[m, n], k) = (<&[usize; 2]>::try_from(shape).ok()?, *x.shape().last()?);
            let holds_rows = is(blocks, &[n, stored_size(*scheme, k)?], scheme.dtype());
            dtype == DType::F32 && is(x, &[m, k], dtype) && holds_rows
        }
        (Prim::Conv(kind, conv), [a, b]) => {
            let [x, w, y] = match kind {
                ConvKind::Forward => [a.shape(), b.shape(), shape],
                ConvKind::InputGrad => [shape, b.shape(), a.shape()],
                ConvKind::WeightGrad => [a.shape(), shape, b.shape()],
            };
            is_wide_float
                && all_alike
                && convolves(conv, x, w, y)
                && check_phases(*kind, &conv.window).is_ok()
        }
        (Prim::Pool(kind, window), _) => {
            let (large, small) = match (kind, inputs) {
                (PoolKind::Max, [v, x]) if v.shape() == x.shape() => (x.shape(), shape),
                (PoolKind::MaxGrad, [g, x]) if x.shape() == shape => (shape, g.shape()),
                (PoolKind::Sum, [x]) => (x.shape(), shape),
                (PoolKind::SumGrad, [g]) => (shape, g.shape()),
                _ => return None,
            };
            is_wide_float && all_alike && pools(window, large, small)
        }
        (Prim::Attention(part, _), _) => is_wide_float && attends(*part, inputs, shape, dtype)?,
        _ => false,
    })
}

fn has_unary(op: UnaryOp, dtype: DType) -> bool {
    match op {
        UnaryOp::Not => !dtype.is_float(),
        UnaryOp::Neg | UnaryOp::Sign => dtype != DType::Bool,
        UnaryOp::Abs | UnaryOp::Relu => dtype.is_float() || dtype.is_signed_int(),
        _ => dtype.is_float(),
    }
}

fn has_binary(op: BinaryOp, dtype: DType) -> bool {
    use BinaryOp::*;
    match op {
        Eq | Ne | Lt | Le | Max | Min => true,
        Add | Sub | Mul | FloorDiv | Rem | Pow => dtype != DType::Bool,
        Div => dtype.is_float(),
        And | Or | Xor => !dtype.is_float(),
        Shl | Shr => dtype.kind() == Kind::Int,
        Philox => dtype == DType::U64,
    }
}

/// Whether both have `axis`, and the same size on each other one.
fn agree_beside(axis: usize, a: &[usize], b: &[usize]) -> bool {
    a.len() == b.len() && axis < a.len() && (0..a.len()).all(|at| at == axis || a[at] == b[at])
}

fn lies_in(region: &Region, part: &[usize], whole: &[usize]) -> bool {
    let Region { starts, steps } = region;
    let fits = |at: usize| {
        let last = starts[at] as i128 + (part[at] as i128 - 1) * steps[at] as i128;
        starts[at] < whole[at] && steps[at] != 0 && (0..whole[at] as i128).contains(&last)
    };
    [starts.len(), steps.len(), part.len()] == [whole.len(); 3] && (0..whole.len()).all(fits)
}

/// The elements that hold `count` values.
fn stored_size(scheme: Scheme, count: usize) -> Option<usize> {
    let (values, size) = scheme.block();
    count.is_multiple_of(values).then(|| count / values * size)
}

/// Whether `window` suits tensors of these shapes, as far as convolution and pooling agree.
fn slides(window: &Window, large: &[usize], small: &[usize]) -> bool {
    let Window { size, stride, dilation, padding } = window;
    let axes = size.len();
    let within = |list: &[usize], least| {
        list.len() == axes && list.iter().all(|n| (least..=MAX_SETTING as usize).contains(n))
    };
    (1..=3).contains(&axes)
        && [large.len(), small.len()] == [axes + 2; 2]
        && large[0] == small[0]
        && within(stride, 1)
        && within(dilation, 1)
        && within(padding, 0)
}

fn convolves(conv: &Conv, x: &[usize], w: &[usize], y: &[usize]) -> bool {
    let Conv { window: window @ Window { size, stride, dilation, padding }, groups, .. } = conv;
    // Padding "same" may add one zero at the end, and a transposed convolution some elements.
    let fits = |d: usize| {
        let [input, output, size, stride, dilation, padding] =
            [x[2 + d], y[2 + d], size[d], stride[d], dilation[d], padding[d]].map(|n| n as i128);
        let spare = input + 2 * padding - ((output - 1) * stride + (size - 1) * dilation + 1);
        (-1..stride.max(dilation)).contains(&spare)
    };
    // A backend may pad an operand by the window's reach.
    let padded = || {
        let sizes = (0..size.len()).map(|d| 2 * (x[2 + d] + 2 * padding[d] + 1));
        check_shape(&[x[0], x[1].max(y[1])].into_iter().chain(sizes).collect::<Vec<_>>()).is_ok()
    };
    slides(window, x, y)
        && w.get(2..) == Some(size)
        && w[0] == y[1]
        && w[1].checked_mul(*groups) == Some(x[1])
        && w[0].is_multiple_of(*groups)
        && (0..size.len()).all(fits)
        && padded()
}

fn pools(window: &Window, large: &[usize], small: &[usize]) -> bool {
    let Window { size, padding, .. } = window;
    let taps = size.iter().fold(1usize, |taps, &size| taps.saturating_mul(size));
    let gives = |ceil| output_sizes(large, window, padding, ceil).is_ok_and(|it| *it == small[2..]);
    slides(window, large, small)
        && large[1] == small[1]
        && (1..=MAX_TAPS).contains(&taps)
        && padding.iter().zip(size).all(|(&padding, size)| padding <= size / 2)
        && (gives(false) || gives(true))
}

fn attends(part: AttentionPart, inputs: &[Value], shape: &[usize], dtype: DType) -> Option<bool> {
    let [query, key, value, ..] = inputs else { return None };
    let (stack, &[heads, queries, width]) = query.shape().split_last_chunk()?;
    let (&[shared, keys, _], &out) = (key.shape().last_chunk()?, value.shape().last()?);
    let of_queries = |last| [stack, &[heads, queries, last]].concat();
    let of_keys = |last| [stack, &[shared, keys, last]].concat();

    let mut expected = vec![of_queries(width), of_keys(width), of_keys(out), of_queries(1)];
    if part.is_gradient() {
        expected.extend([out, 2, 1].map(of_queries));
    }
    let (given, mask) = inputs.split_at_checked(expected.len())?;
    let fits = |(at, (x, shape)): (usize, (&Value, &Vec<usize>))| {
        x.shape() == shape && x.dtype == if at == 3 { DType::I64 } else { dtype }
    };
    let masks = match mask {
        [] => true,
        [mask] => mask.shape() == of_queries(keys) && [DType::Bool, dtype].contains(&mask.dtype),
        _ => false,
    };
    let result = match part {
        AttentionPart::Output => of_queries(out),
        AttentionPart::Statistics => of_queries(2),
        AttentionPart::QueryGrad => of_queries(width),
        AttentionPart::KeyGrad => of_keys(width),
        AttentionPart::ValueGrad => of_keys(out),
    };
    let all_fit = given.iter().zip(&expected).enumerate().all(fits);
    Some(all_fit && masks && heads.is_multiple_of(shared) && result == shape)
}

/// The complex value whose parts `pairs` holds.
pub(super) fn complex(pairs: &Value) -> Result<Value> {
    if pairs.shape().last() != Some(&2) || !matches!(pairs.dtype, DType::F32 | DType::F64) {
        bail!(Shape, "{pairs} holds no complex numbers");
    }
    Ok(pairs.clone().complex_if(true))
}

/// What `decompose` leaves to its callers.
pub(super) fn linalg(kind: Decomposition, inputs: &[Value]) -> Result<()> {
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
