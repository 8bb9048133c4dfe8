//! A factor of a product, and a thread's share in bringing its slices into shared memory.

use burnish_ir::{DType, Scheme};

use super::elementwise::decode;
use super::product::{LEFT, Product, RIGHT, Tiling};
use super::quantized;
use super::steps::clamp;
use super::sums::{SIDE, Slice};
use super::walk::add_offsets;
use crate::code::{Buffer, Packed, THREADS, Var, WIDEST_ACCESS, select};

/// Neighbouring threads fetch whichever neighbours lie closer in memory, in runs if they can.
#[derive(Clone, Copy, PartialEq)]
pub struct Fetching {
    pub along_depth: bool,
    pub run: usize,
}

impl Fetching {
    /// For slices of `elements`.
    pub fn new(product: &Product, side: usize, elements: usize) -> Fetching {
        let lines = [&product.rows, &product.columns][side];
        let along_depth = product.depth.pace(side) < lines.pace(side);
        let run = (WIDEST_ACCESS / product.inputs[side].dtype.size()).min(elements / THREADS);
        let has_runs = run >= 4
            && (side == LEFT || product.packed.is_none())
            && product.has_runs(side, if along_depth { &product.depth } else { lines }, run);
        Fetching { along_depth, run: if has_runs { run } else { 1 } }
    }
}

#[derive(Clone, Copy)]
enum Memory {
    Elements(Packed),
    Blocks(Scheme, Buffer),
}

pub struct Factor<'a> {
    product: &'a Product<'a>,
    side: usize,
    fetching: Fetching,
    memory: Memory,
    pub shares: Vec<Share>,
}

/// A run of each slice that a thread fetches.
pub struct Share {
    /// Where in the slice it begins.
    pub line: Var,
    pub depth: Var,
    /// The streams at the start of its row or column, and whether there is one.
    offsets: Vec<Var>,
    valid: Var,
}

/// For each share, its offset and whether it is there.
pub type Places = Vec<(Var, Var)>;

impl<'a> Factor<'a> {
    pub fn new(
        product: &'a Product,
        tiling: &Tiling,
        side: usize,
        corner: Var,
        batch: &[Var],
        thread: Var,
    ) -> Self {
        let (lines, width) = ([&product.rows, &product.columns][side], SIDE * tiling.block[side]);
        let fetching @ Fetching { along_depth, run } = tiling.fetching[side];
        let across = if along_depth { tiling.depth } else { width } / run;
        let (outer, inner) = (thread / across, thread % across * run);
        let share = |at: usize| {
            let outer = outer + at * (THREADS / across);
            let (line, depth) = if along_depth { (outer, inner) } else { (inner, outer) };
            let (index, valid) = clamp(corner + line, lines.len());
            let mut offsets = lines.offsets(index);
            offsets[side] = offsets[side] + batch[side];
            Share { line, depth, offsets, valid }
        };
        let memory = match product.packed.filter(|_| side == RIGHT) {
            Some((scheme, blocks)) => Memory::Blocks(scheme, blocks.buffer()),
            None => Memory::Elements(product.inputs[side].packed(run)),
        };
        let shares = (0..width * tiling.depth / (run * THREADS)).map(share).collect();
        Factor { product, side, fetching, memory, shares }
    }

    pub fn dtype(&self) -> DType {
        self.product.inputs[self.side].dtype
    }

    pub fn runs(&self) -> Packed {
        let Memory::Elements(runs) = self.memory else { unreachable!("blocks have no runs") };
        runs
    }

    /// Where both factors' shares are, of the slice that begins at depth `start`. Nothing is there
    /// from `end` on.
    pub fn locate(factors: &[Factor; 2], start: Var, end: Var) -> [Places; 2] {
        // A window's depth takes divisions, so shares at one depth have them in common.
        let mut known: Vec<(_, Vec<Var>, Var)> = Vec::new();
        factors.each_ref().map(|Factor { product, side, fetching, shares, .. }| {
            let place = |(nth, share): (usize, &Share)| {
                let key = (*fetching, (!fetching.along_depth).then_some((shares.len(), nth)));
                let at = known.iter().position(|it| it.0 == key).unwrap_or_else(|| {
                    let depth = start + share.depth;
                    known.push((key, product.depth.offsets(depth), depth.lt(end)));
                    known.len() - 1
                });
                let (_, streams, is_within) = &known[at];
                product.locate(
                    *side,
                    &add_offsets(&share.offsets, streams),
                    share.valid & *is_within,
                )
            };
            shares.iter().enumerate().map(place).collect()
        })
    }

    /// The words of each share, which are zeros where it is not there.
    pub fn fetch(&self, places: &Places) -> Vec<Vec<Var>> {
        let fetch = |&(at, valid): &(Var, Var)| match self.memory {
            Memory::Elements(runs) => runs.load_words_if(valid, at, self.fetching.run),
            Memory::Blocks(scheme, blocks) => {
                vec![select(
                    valid,
                    quantized::value(blocks, scheme, select(valid, at, 0)).bits(),
                    0,
                )]
            }
        };
        places.iter().map(fetch).collect()
    }

    /// Puts what was fetched into `slice`: as it is, or else decoded.
    pub fn keep(&self, slice: Slice, fetched: &[Vec<Var>], is_verbatim: bool) {
        for (&Share { line, depth, .. }, words) in self.shares.iter().zip(fetched) {
            let elements = match self.memory {
                Memory::Elements(runs) => runs.split(words.iter().copied()),
                Memory::Blocks(..) => words.clone(),
            };
            for (n, bits) in elements.into_iter().enumerate() {
                let value = if is_verbatim { bits } else { decode(bits, self.dtype()) };
                match self.fetching.along_depth {
                    true => slice.put(depth + n, line, value),
                    false => slice.put(depth, line + n, value),
                }
            }
        }
    }
}
