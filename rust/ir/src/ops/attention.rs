//! Scaled dot-product attention, and its gradient.

use serde::{Deserialize, Serialize};

use super::{Precision, Primitive, ensure};
use crate::{DType, FloatBits, Layout, Size, Sizes, Type, Typed, Types, Use};

/// `softmax(query @ key.T * scale + mask) @ value`, on float32 or float64.
///
/// The operands are a query of `(batch.., heads, L, E)`, a key of `(batch.., shared heads, S, E)`,
/// a value of `(batch.., shared heads, S, V)`, and int64 *limits* of `(batch.., heads, L, 1)`: how
/// many of the first keys each query sees. They lie from 0 to `S`, and never fall along `L`. A last
/// operand, if there is one, is a mask of `(batch.., heads, L, S)`: bools, or floats to add.
///
/// The limits may have further [columns](Limit), for a window and for dropout.
///
/// With a `page_size`, the rows of the key and the value are a pool of pages. In the mask's place is
/// then an int64 *page table* of `(batch.., heads, L, pages)`, which is the same along `L`, and `S` is
/// the number of keys that it names. A page outside the pool counts as the last.
///
/// Its results are the output and the statistics.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Attention {
    pub scale: FloatBits,
    pub precision: Precision,
    /// Before the mask, a score `s` becomes `softcap * tanh(s / softcap)`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub softcap: Option<FloatBits>,
    /// It only repeats what the limits say, so a file does not hold it.
    #[serde(skip)]
    pub pattern: Option<Pattern>,
    /// The keys in a page. It has no gradient, and no file holds it.
    #[serde(skip)]
    pub page_size: Option<usize>,
}

/// Which keys each query sees, where that is known without reading the limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Pattern {
    All,
    /// Those up to its own position.
    Causal,
}

/// The columns of the limits. They have the first one, two or four.
#[derive(Clone, Copy)]
pub enum Limit {
    End,
    /// How many of the first keys the query does not see. It never falls either.
    Start,
    /// A key's probability becomes 0 if [`Attention::draw`] of this and the key is below the
    /// threshold.
    Seed,
    Threshold,
}

/// The gradients by the query, the key and the value. After the limits, it also takes the output's
/// cotangent, the statistics, and each query's *delta*: the dot product of its output and cotangent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct AttentionGrad(pub Attention);

/// The results of both, for kernels that they share.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AttentionResult {
    Output,
    /// For each query, `(a, b)` such that a probability is `exp(score - a) * b`. One logarithm of
    /// the total would lose `b` beside the huge scores that masks make.
    Statistics,
    QueryGrad,
    KeyGrad,
    ValueGrad,
}

impl AttentionResult {
    pub fn is_gradient(self) -> bool {
        !matches!(self, Self::Output | Self::Statistics)
    }

    /// The input that its heads are best laid out like, so that those which were split off a wider
    /// row go back into one with no copy.
    pub fn layout(self, shape: &[usize], inputs: &[Use]) -> Layout {
        let like = match self {
            Self::Output | Self::Statistics | Self::QueryGrad => &inputs[0].operand.layout,
            Self::KeyGrad => &inputs[1].operand.layout,
            Self::ValueGrad => &inputs[2].operand.layout,
        };
        let last = shape.len() - 1;
        let order = if like.is_broadcast() { (0..last).collect() } else { like.order() };
        Layout::dense(shape, order.into_iter().filter(|&axis| axis != last).chain([last]))
    }
}

impl Attention {
    pub const RESULTS: [AttentionResult; 2] =
        [AttentionResult::Output, AttentionResult::Statistics];

    /// `S`, given the shapes of the key and of the last operand.
    pub fn keys(&self, key: &[usize], last: &[usize]) -> usize {
        self.page_size.map_or(key[key.len() - 2], |size| size * last[last.len() - 1])
    }

    /// The step from key to key, and then the shifts and factors of MurmurHash3's finaliser.
    pub const KEY_STEP: u32 = 0x9E37_79B9;
    pub const MIXING: [(u32, u32); 3] = [(16, 0x85EB_CA6B), (13, 0xC2B2_AE35), (16, 1)];

    /// A random word for a key. The gradient draws it again, so that no mask is stored.
    #[inline(always)]
    pub fn draw(seed: u32, key: u32) -> u32 {
        let mix =
            |word: u32, (shift, factor): (u32, u32)| (word ^ word >> shift).wrapping_mul(factor);
        let [first, second, third] = Self::MIXING;
        mix(mix(mix(seed.wrapping_add(key.wrapping_mul(Self::KEY_STEP)), first), second), third)
    }
}

impl AttentionGrad {
    pub const RESULTS: [AttentionResult; 3] =
        [AttentionResult::QueryGrad, AttentionResult::KeyGrad, AttentionResult::ValueGrad];
}

/// Checks the operands of either.
fn check(how: Attention, inputs: &[Typed], is_gradient: bool) -> Option<()> {
    let [query, key, value, ..] = inputs else { return None };
    let (stack, &[heads, queries, width]) = query.shape.split_last_chunk()?;
    let (&[shared, keys, _], &out) = (key.shape.last_chunk()?, value.shape.last()?);
    let of_queries = |last| [stack, &[heads, queries, last]].concat();
    let of_keys = |last| [stack, &[shared, keys, last]].concat();

    let columns = *inputs.get(3)?.shape.last().filter(|count| [1, 2, 4].contains(*count))?;
    let mut expected = vec![of_queries(width), of_keys(width), of_keys(out), of_queries(columns)];
    if is_gradient {
        expected.extend([out, 2, 1].map(of_queries));
    }
    let (given, mask) = inputs.split_at_checked(expected.len())?;
    for (at, (x, shape)) in given.iter().zip(&expected).enumerate() {
        ensure!(x.is(if at == 3 { DType::I64 } else { query.dtype }, shape) && !x.is_empty());
    }
    let masks = |mask: &Typed| {
        mask.shape == of_queries(keys) && [DType::Bool, query.dtype].contains(&mask.dtype)
    };
    if let Some(size) = how.page_size {
        let &[table] = mask else { return None };
        let pages = *table.shape.last()?;
        ensure!(table.is(DType::I64, &of_queries(pages)) && !is_gradient);
        ensure!((1..=keys).contains(&size) && pages.checked_mul(size)? > 0);
    } else {
        ensure!(mask.len() <= 1 && mask.iter().all(masks));
    }
    (query.is_wide_float() && heads.is_multiple_of(shared)).then_some(())
}

/// It counts every pair of query and key.
fn multiply_adds(
    how: Attention,
    inputs: &[Use],
    results: impl Iterator<Item = AttentionResult>,
) -> usize {
    let (key, value) = (inputs[0].last_size(), inputs[2].last_size());
    let (mut widths, mut scores) = (0, key);
    for result in results {
        scores = if result.is_gradient() { key + value } else { key };
        widths += match result {
            AttentionResult::Statistics => 0,
            AttentionResult::QueryGrad | AttentionResult::KeyGrad => key,
            AttentionResult::Output | AttentionResult::ValueGrad => value,
        };
    }
    let shape = |at: usize| &inputs[at].operand.layout.shape;
    let keys = how.keys(shape(1), shape(inputs.len() - 1));
    let pairs = (inputs[0].operand.layout.numel() / key).saturating_mul(keys);
    pairs.saturating_mul(scores + widths)
}

impl Primitive for Attention {
    fn name(&self) -> String {
        "attention".into()
    }

    fn infer(&self, inputs: &[Typed], _: Option<Typed>) -> Option<Types> {
        check(*self, inputs, false)?;
        let (query, last) = (inputs[0], inputs[0].rank() - 1);
        let of_queries = |width: Size| {
            let mut sizes = Sizes::from_slice(query.sizes);
            sizes[last] = width;
            Type { dtype: query.dtype, sizes }
        };
        Some([inputs[2].sizes[last], 2.into()].into_iter().map(of_queries).collect())
    }

    fn has_several_results(&self) -> bool {
        true
    }

    fn can_skip_results(&self) -> bool {
        true
    }

    fn writes_any_rows(&self) -> bool {
        true
    }

    fn takes_halves(&self) -> bool {
        true
    }

    fn multiply_adds(&self, inputs: &[Use], results: &[usize], _: &Layout) -> usize {
        multiply_adds(*self, inputs, results.iter().map(|&at| Attention::RESULTS[at]))
    }
}

impl Primitive for AttentionGrad {
    fn name(&self) -> String {
        "attention_grad".into()
    }

    fn infer(&self, inputs: &[Typed], _: Option<Typed>) -> Option<Types> {
        check(self.0, inputs, true)?;
        Some(inputs[..3].iter().map(|x| Type::new(x.dtype, x.sizes)).collect())
    }

    fn has_several_results(&self) -> bool {
        true
    }

    fn can_skip_results(&self) -> bool {
        true
    }

    fn writes_any_rows(&self) -> bool {
        true
    }

    fn takes_halves(&self) -> bool {
        true
    }

    fn multiply_adds(&self, inputs: &[Use], results: &[usize], _: &Layout) -> usize {
        multiply_adds(self.0, inputs, results.iter().map(|&at| AttentionGrad::RESULTS[at]))
    }
}
