//! Causal attention to keys and values that lie in a pool of pages, as a language model caches them.

use burnish_ir::{DType, Device, FloatBits, IndexRule, Result, Size, Tuple, bail};

use super::{Attention, attention, default_scale, kernel};
use crate::ops::gather::{as_indices, take_axis};
use crate::ops::promote::layer_dtype;
use crate::ops::{Expr, Term, concat, positions};
use crate::{Value, precision};

/// With more queries, a copy of their keys is a small part of a GPU's work, and has faster kernels.
const FEW_QUERIES: usize = 4;

pub struct Pages {
    /// The pages of each example in order, as `(batch, pages)`.
    pub table: Value,
    /// The keys in a page.
    pub size: usize,
}

/// The query is `(batch, heads, L, E)`, and each pool `(shared heads, slots, width)`. An example's
/// query `i` sees the keys up to its element of `starts` plus `i`, or only the last `window` of them.
pub fn paged_attention(
    query: &Value,
    pools @ [keys, values]: [&Value; 2],
    pages: &Pages,
    starts: &Value,
    scale: Option<f64>,
    window: Option<usize>,
) -> Result<Value> {
    let dtype = layer_dtype(query, &[Some(keys), Some(values)])?;
    let (table, starts) = (&as_indices(&pages.table)?, as_indices(starts)?);
    let (&[batch, heads, queries, _], &[_, count], [3, 3]) =
        (query.sizes(), table.sizes(), pools.map(Value::rank))
    else {
        bail!(
            Shape,
            "expected a query of 4 axes, pools of 3 and pages of 2, got {}, {}, {} and {}",
            Tuple(query.sizes()),
            Tuple(keys.sizes()),
            Tuple(values.sizes()),
            Tuple(table.sizes())
        );
    };
    let (scale, window) =
        (scale.unwrap_or_else(|| default_scale(query)), window.map(|it| it.min(1 << 60)));
    // The CPU would widen a whole pool of halves.
    let is_quick =
        if query.device == Device::CPU { dtype == dtype.widened() } else { queries <= FEW_QUERIES };
    if !is_quick || query.is_empty() || !kernel::has_kernel(std::slice::from_ref(query))? {
        let slots = table.unsqueeze(2)?.broadcast_to(&[batch, count, pages.size.into()])?;
        let slots = (Expr::from(&slots) * pages.size as i128 + positions(&slots, 2)).value()?;
        let slots = slots.reshape(&[batch, count * pages.size])?;
        let [keys, values] = pools.map(|pool| {
            take_axis(pool, &slots, 1, IndexRule::new("paged_attention", false))?
                .permute([1, 0, 2, 3][..].into())
        });
        let (scale, q_offset) = (Some(scale), Some(starts));
        let options = Attention { causal: true, scale, q_offset, window, ..Attention::default() };
        return attention(query, &keys?, &values?, &options)?.cast(dtype);
    }

    let of_queries = |x: &Value, last: Size| x.broadcast_to(&[batch, heads, queries, last]);
    let starts = Expr::from(starts.along(4, 0)).min(1 << 61).max(-1 << 61);
    let ends = starts + positions(query, 2) + 1;
    let total = Term::from(count * pages.size).to_value(DType::I64, &[], query.device);
    let mut limits = of_queries(&ends.min(total).max(0).value()?, Size::ONE)?;
    if let Some(window) = window {
        let unseen = of_queries(&(ends - window as i128).max(0).value()?, Size::ONE)?;
        limits = concat(&[limits, unseen], Some(-1))?;
    }
    let [keys, values] = pools.map(|it| it.widen()?.broadcast_to(&[&[batch], it.sizes()].concat()));
    let table = of_queries(&table.unsqueeze(1)?.unsqueeze(1)?, count)?;
    let how = burnish_ir::Attention {
        scale: FloatBits::new(scale),
        precision: precision::current().matmul,
        softcap: None,
        pattern: None,
        page_size: Some(pages.size),
    };
    kernel::forward(how, &[query.widen()?, keys?, values?, limits, table])?
        .swap_remove(0)
        .cast(dtype)
}
