//! Where a scheme keeps each weight, and reading one or a *strip* of 32.
//!
//! In every scheme, each half of a strip has one scale, and its bits lie alike in 16 bytes in a row.

use burnish_ir::{DType, Scheme};

use crate::code::{Buffer, Packed, Term, Var, WIDEST_ACCESS, capabilities, fma, hidden_zero, ptx};
use crate::kernels::Array;
use crate::kernels::elementwise::decode;
use crate::kernels::math::{operand_from_half, settle};

pub const STRIP: usize = 32;
const HALF: usize = STRIP / 2;
/// In this float32, the second byte counts units.
const BIAS: i32 = 1 << 15;

/// Some bits of each of 16 bytes. The first is `at` a block's byte, and `more` bytes further on.
#[derive(Clone, Copy)]
struct Field {
    at: Var,
    more: usize,
    /// How much further on it is for the second half of a strip.
    pace: usize,
    shift: Var,
    width: usize,
}

/// What lies above the low bits of a weight.
enum High {
    None,
    Field(Field),
    /// A bit for each weight.
    Bits(Var),
}

/// Half a strip. A weight is `scale * (q - zero) + least`, and the product is exact.
struct Half {
    low: Field,
    high: High,
    /// `q` is signed where this is 128, and so has its top bit flipped first.
    zero: i32,
    scale: Var,
    least: Option<Var>,
}

fn float(q: Var) -> Var {
    q.to(DType::I32).to(DType::F32)
}

/// The `side` half of a block's `strip`. Its `byte` and `short` are read at a byte and some more,
/// and a `byte` may have other bits above its own.
fn describe(
    scheme: Scheme,
    [strip, side]: [Var; 2],
    byte: impl Fn(Var, usize) -> Var,
    short: impl Fn(Var, usize) -> Var,
) -> Half {
    let start = strip.like(0);
    let half = |at: usize| operand_from_half(short(start, at), DType::F16);
    let field = |at: Var, more, shift: Var, width| Field { at, more, pace: HALF, shift, width };
    let nibbles = |at: usize| Field { pace: 0, ..field(start, at, side << 2, 4) };
    let fifths = |at: usize| High::Bits(short(side << 1, at));
    let plain = |low, high, zero, least| Half { low, high, zero, scale: half(0), least };
    match scheme {
        Scheme::F16 | Scheme::BF16 => unreachable!("halves have no blocks"),
        Scheme::Q8_0 => plain(field(start, 2, start, 8), High::None, 128, None),
        Scheme::Q4_0 => plain(nibbles(2), High::None, 8, None),
        Scheme::Q4_1 => plain(nibbles(4), High::None, 0, Some(half(2))),
        Scheme::Q5_0 => plain(nibbles(6), fifths(2), 16, None),
        Scheme::Q5_1 => plain(nibbles(8), fifths(4), 0, Some(half(2))),
        Scheme::Q4K | Scheme::Q5K => {
            let [first, second, third] = [4, 8, 12].map(|at| byte(strip & 3, at));
            // The last four strips have four bits in the third byte, and two at the top of another.
            let (fall, four) = ((strip & 4) >> 1, (strip >> 2) * 15);
            let six = |top: Var, low: Var| float(top >> fall & (four ^ 63) | low & four);
            let (at, high) = match scheme {
                Scheme::Q5K => (48, High::Field(field(start, 16, strip, 1))),
                _ => (16, High::None),
            };
            Half {
                low: field(strip >> 1 << 5, at, (strip & 1) << 2, 4),
                high,
                zero: 0,
                scale: half(0) * six(first, third),
                least: Some(-settle(half(2) * six(second, third >> 4))),
            }
        }
        Scheme::Q6K => Half {
            low: field(strip >> 2 << 6 | (strip & 1) << 5, 0, (strip & 2) << 1, 4),
            high: High::Field(field(strip >> 2 << 5, 128, (strip & 3) << 1, 2)),
            zero: 32,
            scale: settle(half(208) * float((byte(strip << 1 | side, 192) & 255 ^ 128) - 128)),
            least: None,
        },
    }
}

impl Half {
    /// A byte for the `q` of each of `count` weights from `first` on, whose bytes `read` gives.
    fn quants(&self, first: Var, count: usize, read: impl Fn(Field) -> Var) -> Var {
        let ones = 0x0101_0101_usize >> (8 * (4 - count));
        let take = |field: Field| (read(field) >> field.shift) & (ones * ((1 << field.width) - 1));
        let low = take(self.low);
        match self.high {
            High::None if self.zero == 128 => low ^ (ones * 128),
            High::None => low,
            High::Field(field) => low | take(field) << 4,
            // The product puts each of four bits at the bottom of a byte.
            High::Bits(bits) => low | (((bits >> first & 15) * 0x0020_4081) & ones) << 4,
        }
    }
}

/// The value at `index` of blocks that lie one after another.
pub fn value(blocks: Buffer, scheme: Scheme, index: Var) -> Var {
    let (values, bytes) = scheme.block();
    if values == 1 {
        return decode(blocks.load(index), scheme.dtype());
    }
    let (start, i) = (index / values * bytes, (index % values).to(DType::U32));
    let byte =
        |at: Var, more: usize| blocks.load(start + (at + more).to(start.dtype)).to(DType::U32);
    let short = |at: Var, more: usize| byte(at, more) | byte(at, more + 1) << 8;
    let side = (i / HALF) & 1;
    let half = describe(scheme, [i / STRIP, side], byte, short);
    let q = half.quants(i % HALF, 1, |it| byte(it.at + side * it.pace + i % HALF, it.more));
    let product = half.scale * float(q - half.zero);
    half.least.map_or(product, |least| settle(product) + least)
}

/// Blocks, to be read by the strip.
pub struct Strips {
    scheme: Scheme,
    bytes: Packed,
    shorts: Packed,
    /// In the widest accesses to which every field is aligned.
    fields: Packed,
}

impl Strips {
    pub fn new(scheme: Scheme, blocks: &Array) -> Strips {
        let has_shorts = capabilities().supports(DType::U16);
        let packed = |run: usize| blocks.packed(if run == 2 && !has_shorts { 1 } else { run });
        let alignment = WIDEST_ACCESS.min(1 << scheme.block().1.trailing_zeros());
        Strips { scheme, bytes: packed(1), shorts: packed(2), fields: packed(alignment) }
    }

    /// The weights of strip number `index` after the strip `first`, which begins a block.
    pub fn load(&self, first: Var, index: Var) -> Vec<Var> {
        let (values, bytes) = self.scheme.block();
        let each = values / STRIP;
        let (start, strip) = ((first / each + index / each) * bytes, index % each);
        // Up to four bytes in each word.
        let read = |from: Packed, at: Var, more: usize, len: usize| -> Vec<Var> {
            let words = from.load_words(start + at.to(start.dtype), more, len);
            let size = words[0].dtype.size();
            let join = |words: &[Var]| {
                let placed =
                    words.iter().enumerate().map(|(n, it)| it.to(DType::U32) << (8 * size * n));
                placed.reduce(|a, b| a | b).expect("some words")
            };
            words.chunks(4 / size).map(join).collect()
        };
        // Blocks that are aligned to whole accesses have all their scales in the first.
        let head =
            bytes.is_multiple_of(WIDEST_ACCESS).then(|| read(self.fields, start.like(0), 0, HALF));
        let small = |from: Packed, at: Var, more: usize, len: usize| match &head {
            Some(head) => head[more / 4] >> ((at + more % 4) << 3),
            None => read(from, at, more, len)[0],
        };
        let byte = |at, more| small(self.bytes, at, more, 1);
        let short = |at, more| small(self.shorts, at, more, 2) & 0xFFFF;
        let mut weights = Vec::new();
        for side in 0..2 {
            let half =
                describe(self.scheme, [strip.to(DType::U32), side.of(DType::U32)], byte, short);
            // A scale of 11 bits times the bias and the zero is exact.
            let is_biased = capabilities().is_ampere && half.least.is_none() && values == STRIP;
            let zero = half.zero + if is_biased { BIAS } else { 0 };
            let least = half.least.unwrap_or_else(|| half.scale * f64::from(-zero));
            // These nibbles stay where they lie in their bytes, which saves a shift for each word.
            let stays = self.scheme == Scheme::Q4K;
            let rise = if stays { half.low.shift } else { 0.of(DType::U32) };
            for word in 0..HALF / 4 {
                let field =
                    |it: Field| read(self.fields, it.at, it.more + side * it.pace, HALF)[word];
                let quants = match stays {
                    true => field(half.low) & (0x0f0f_0f0f.of(DType::U32) << half.low.shift),
                    false => half.quants((4 * word).of(DType::U32), 4, field),
                };
                let (quants, unit) =
                    if is_biased { (biased(quants), 1.0) } else { as_floats(quants) };
                // This takes the shift off the exponent.
                let inverse = (1.0 / unit).of(DType::F32).bits() - (rise << 23);
                let scale = half.scale * inverse.bitcast(DType::F32);
                weights.extend(quants.map(|q| fma(q, scale, least)));
            }
        }
        weights
    }
}

/// [`BIAS`] plus each of the four bytes of `word`, in one instruction each.
fn biased(word: Var) -> [Var; 4] {
    let bias = u64::from((BIAS as f32).to_bits()).of(DType::U32);
    [0, 1, 2, 3].map(|byte| ptx::permute(word, bias, 0x7604 | byte << 4).bitcast(DType::F32))
}

/// The four bytes of `word` times a power of two, and that power.
fn as_floats(word: Var) -> ([Var; 4], f64) {
    if !capabilities().is_ampere {
        return ([0, 8, 16, 24].map(|shift| (word >> shift & 255).to(DType::F32)), 1.0);
    }
    // A byte is a subnormal float16, and NVIDIA's cards widen either half of a word at full speed.
    // With a known zero, the assembler would take more instructions to get at each byte.
    let pairs = [0x4140, 0x4342].map(|picks| ptx::permute(word, hidden_zero(), picks));
    let widen = |at: usize| operand_from_half(pairs[at / 2] >> (at % 2 * 16), DType::F16);
    ([0, 1, 2, 3].map(widen), 0.5f64.powi(24))
}
