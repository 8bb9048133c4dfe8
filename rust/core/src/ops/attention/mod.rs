//! Scaled dot-product attention.

pub(crate) mod kernel;
mod paged;

use burnish_ir::{DType, FloatBits, Pattern, Result, Size, Tuple, bail, same_sizes};

pub use self::paged::{Pages, paged_attention};
use super::gather::as_indices;
use super::promote::{common_shape, layer_dtype, stretched};
use super::{Expr, Term, positions};
use crate::composite::{composite, label};
use crate::{Value, precision};

#[derive(Default)]
pub struct Attention {
    /// Bools that say which keys take part, or floats that add to the scores.
    pub mask: Option<Value>,
    /// Whether query `i` sees only the keys up to `q_offset + i`.
    pub causal: bool,
    /// `1 / sqrt(width)` by default.
    pub scale: Option<f64>,
    /// These two are integers, for all or along the first axes.
    pub q_offset: Option<Value>,
    /// How many keys are real. The others may hold anything.
    pub kv_lengths: Option<Value>,
    /// A query sees only the keys that are fewer than this many positions from it.
    pub window: Option<usize>,
    /// A bound on the size of the scores, which they near as `tanh` does 1.
    pub softcap: Option<f64>,
    /// A random 32-bit seed for each query, and how many in 2^32 of the probabilities become 0.
    pub dropout: Option<(Value, Value)>,
}

fn default_scale(query: &Value) -> f64 {
    (query.sizes()[query.rank() - 1].fix().max(1) as f64).powf(-0.5)
}

/// How many heads of the query share each one of the key and the value.
fn sharing(query: &Value, key: &Value, value: &Value) -> Size {
    let heads = |x: &Value| x.rank().checked_sub(3).map_or(Size::ONE, |axis| x.sizes()[axis]);
    let (own, shared) = (heads(query), heads(key));
    // Equal heads share nothing, whether they are asked to or not.
    let is_grouped = !own.matches(shared)
        && shared == heads(value)
        && shared > 0
        && own > shared
        && own % shared == 0;
    if is_grouped { own / shared } else { Size::ONE }
}

/// The shape of the scores.
fn check_shapes(query: &Value, key: &Value, value: &Value, group: Size) -> Result<Vec<Size>> {
    let [q, k, v] = [query, key, value].map(|x| x.sizes().split_last_chunk::<2>());
    if let (Some((q, &[queries, width])), Some((k, &[keys, key_width])), Some((v, &[values, _]))) =
        (q, k, v)
        && (width, keys) == (key_width, values)
    {
        let [k, v] = [k, v].map(|stack| match stack {
            [rest @ .., _] if group > 1 => [rest, &[Size::ONE]].concat(),
            _ => stack.to_vec(),
        });
        if let Ok(stack) = common_shape(&[q, &k, &v]) {
            return Ok([&stack[..], &[queries, keys]].concat());
        }
    }
    bail!(
        Shape,
        "expected a query of (.., heads, L, E), a key of (.., shared heads, S, E) and a value of \
         (.., shared heads, S, V), got {}, {} and {}",
        Tuple(query.sizes()), Tuple(key.sizes()), Tuple(value.sizes());
        query = query.sizes(), key = key.sizes(), value = value.sizes()
    )
}

/// Integers along the first axes, shaped to broadcast against scores of `shape`.
fn leading(name: &str, x: &Value, shape: &[Size]) -> Result<Value> {
    let fits = |(&size, &full): (&Size, &Size)| stretched(size, full).is_some();
    if x.rank() + 2 > shape.len() || !x.sizes().iter().zip(shape).all(fits) {
        bail!(
            Shape,
            "expected {name} to be one integer, or one along the first axes of {}, got shape {}",
            Tuple(&shape[..shape.len() - 2]), Tuple(x.sizes());
            shape = x.sizes()
        );
    }
    as_indices(x)?.reshape(&[x.sizes(), &vec![Size::ONE; shape.len() - x.rank()]].concat())
}

/// A query that sees no key gives zeros.
pub fn attention(query: &Value, key: &Value, value: &Value, options: &Attention) -> Result<Value> {
    let Attention { mask, causal, scale, q_offset, kv_lengths, window, softcap, dropout } = options;
    let [query, key, value] =
        &[precision::factor(query)?, precision::factor(key)?, precision::factor(value)?];
    let (dtype, group) =
        (layer_dtype(query, &[Some(key), Some(value)])?, sharing(query, key, value));
    let shape = check_shapes(query, key, value, group)?;
    let (last, scale) = (shape.len() - 1, scale.unwrap_or_else(|| default_scale(query)));
    if (*causal || window.is_some()) && q_offset.is_none() && shape[last - 1] != shape[last] {
        bail!(
            Argument,
            "{} is ambiguous for {} queries and {} keys; give q_offset, the position of the first \
             query among the keys",
            if *causal { "is_causal" } else { "a window" },
            shape[last - 1],
            shape[last]
        );
    }
    if let Some(mask) =
        mask.as_ref().filter(|mask| mask.dtype != DType::Bool && !mask.dtype.is_float())
    {
        bail!(DType, "expected a mask of bools or floats, got {}", mask.dtype; got = mask.dtype);
    }
    let fits = |mask: &Value| {
        common_shape(&[mask.sizes(), &shape]).is_ok_and(|it| same_sizes(&it, &shape))
    };
    if let Some(mask) = mask.as_ref().filter(|mask| !fits(mask)) {
        bail!(
            Shape,
            "expected a mask that broadcasts to the scores of {}, got shape {}",
            Tuple(&shape), Tuple(mask.sizes());
            mask = mask.sizes(), scores = &shape[..]
        );
    }

    let (seeds, threshold) = &dropout.clone().unzip();
    let optional = [mask, q_offset, kv_lengths, seeds, threshold];
    let inputs: Vec<&Value> =
        [query, key, value].into_iter().chain(optional.into_iter().flatten()).collect();
    let [has_mask, has_q_offset, has_kv_lengths, has_dropout, _] = optional.map(Option::is_some);
    let label = label!(
        "attention",
        causal = *causal,
        scale,
        has_mask,
        has_q_offset,
        has_kv_lengths,
        has_dropout,
        window = window.map_or(0, |window| window as i64),
        softcap = softcap.unwrap_or(0.0)
    );
    composite(label, &inputs, |v| {
        let mut rest = v[3..].iter();
        let [mask, q_offset, kv_lengths, seeds, threshold] =
            optional.map(|given| given.as_ref().and_then(|_| rest.next()));
        // The primitive always has an axis of heads.
        let full = [&[Size::ONE][..usize::from(shape.len() == 2)], &shape].concat();
        let (stack, &[queries, keys]) = full.split_last_chunk().expect("it has two axes");
        let stacked = |x: &Value, group: Size| {
            let mut shape = [stack, &x.sizes()[x.rank() - 2..]].concat();
            shape[stack.len() - 1] = shape[stack.len() - 1] / group;
            x.widen()?.broadcast_to(&shape)
        };
        let mut inputs =
            vec![stacked(&v[0], Size::ONE)?, stacked(&v[1], group)?, stacked(&v[2], group)?];
        let (work, device) = (inputs[0].dtype, inputs[0].device);

        let mut limits = Expr::from(Term::from(keys).to_value(DType::I64, &[], device));
        if let Some(lengths) = kv_lengths {
            limits = limits.min(leading("kv_lengths", lengths, &shape));
        }
        // A larger offset or window would change nothing, but might overflow.
        let reach = window.map(|window| window.min(1 << 60) as i128);
        let mut place = Expr::from(positions(&inputs[0], stack.len()));
        if let Some(offset) = q_offset {
            let offset = Expr::from(leading("q_offset", offset, &shape));
            place = place + offset.min(1 << 61).max(-1 << 61);
        }
        if let Some(ahead) = if *causal { Some(1) } else { reach } {
            limits = limits.min(&place + ahead);
        }
        let mut columns = vec![limits.max(0)];
        if reach.is_some() || seeds.is_some() {
            columns.push(reach.map_or(columns[0].min(0), |reach| (&place - (reach - 1)).max(0)));
        }
        columns.extend(seeds.into_iter().chain(threshold).map(Expr::from));
        let of_queries = [stack, &[queries, Size::ONE]].concat();
        let columns = columns.iter().map(|it| it.value()?.broadcast_to(&of_queries));
        inputs.push(match &columns.collect::<Result<Vec<_>>>()?[..] {
            [ends] => ends.clone(),
            columns => super::concat(columns, Some(-1))?,
        });
        let fitted = |x: &Value, dtype| x.cast(dtype)?.broadcast_to(&shape)?.reshape(&full);
        if let Some(mask) = mask {
            inputs.push(fitted(mask, if mask.dtype == DType::Bool { DType::Bool } else { work })?);
        }

        let how = burnish_ir::Attention {
            scale: FloatBits::new(scale),
            precision: precision::current().matmul,
            softcap: softcap.map(FloatBits::new),
            page_size: None,
            pattern: (optional.iter().all(|it| it.is_none()) && window.is_none())
                .then_some(if *causal { Pattern::Causal } else { Pattern::All }),
        };
        let output = match inputs.iter().all(|x| !x.is_empty()) {
            true => kernel::forward(how, &inputs)?.swap_remove(0),
            false => kernel::composed(how, &inputs)?,
        };
        output.reshape(&output.sizes()[full.len() - shape.len()..])?.cast(dtype)
    })
}
