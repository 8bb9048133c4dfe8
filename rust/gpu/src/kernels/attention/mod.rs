//! Attention and its gradients, on one tile of the scores at a time.
//!
//! A group owns some queries, or for the gradients of the key and the value some keys, and walks
//! through the other side. A tile's scores stay in registers. Its weights pass through shared
//! memory into the product that adds them to the results, so no two groups write the same element.

mod decoding;
mod flash;
mod library;
mod scores;

use burnish_ir::{
    Attention, AttentionGrad, AttentionResult, DType, FastPath, Layout, ReduceOp, Use,
};

use self::scores::Score;
use super::elementwise::combine;
use super::math::{choose, is_zero};
use super::sums::{Grid, SIDE, fills_cores};
use super::tiles::{Lines, Matrix, PageTable, Tiles};
use super::walk::{Divisor, Walk};
use super::{Array, GpuKernel, LaunchPlan, Operands};
use crate::code::{
    Buffer, Local, TensorCore, Term, Var, WIDEST_ACCESS, offset, repeat, select, size, when,
};

const QUERY: usize = 0;
const KEY: usize = 1;
const VALUE: usize = 2;
const LIMITS: usize = 3;
const PAGES: usize = 4;
const COTANGENT: usize = 4;
const STATISTICS: usize = 5;
const DELTAS: usize = 6;

struct Job<'a> {
    how: Attention,
    dtype: DType,
    /// The inputs, then the results.
    arrays: Vec<&'a Array>,
    mask: Option<usize>,
    /// Each result's kind and place in `arrays`.
    results: Vec<(AttentionResult, usize)>,
    /// Over the query's heads, with a stream for each array.
    heads: Walk,
    /// How many of them share a head of the key.
    group: usize,
    /// The queries and the keys.
    lens: [usize; 2],
    /// Which of those two a group owns.
    owner: usize,
}

fn add(
    plan: &mut LaunchPlan,
    how: Attention,
    results: &[AttentionResult],
    inputs: &[Array],
    outputs: &[Array],
) {
    let (query, key) = (&inputs[QUERY].layout.shape, &inputs[KEY].layout.shape);
    let head = query.len() - 3;
    let given = if results[0].is_gradient() { DELTAS } else { LIMITS } + 1;
    for owner in [QUERY, KEY] {
        let is_owned = |kind| {
            matches!(kind, AttentionResult::KeyGrad | AttentionResult::ValueGrad) == (owner == KEY)
        };
        let (results, outputs): (Vec<AttentionResult>, Vec<&Array>) =
            results.iter().copied().zip(outputs).filter(|&(kind, _)| is_owned(kind)).unzip();
        if results.is_empty() {
            continue;
        }
        let arrays: Vec<&Array> = inputs.iter().chain(outputs).collect();
        let (mut heads, group) = (Walk::new(arrays.len()), query[head] / key[head]);
        let strides = |axis: usize| arrays.iter().map(move |array| array.layout.strides[axis]);
        (0..head).for_each(|axis| heads.push(key[axis], strides(axis)));
        let own = || strides(head).zip(arrays.iter().map(|it| it.layout.shape[head] / key[head]));
        heads.push(key[head], own().map(|(stride, count)| stride * count as isize));
        heads.push(group, own().map(|(stride, count)| if count == 1 { 0 } else { stride }));
        let job = Job {
            how,
            dtype: inputs[QUERY].dtype.widened(),
            mask: (inputs.len() > given && how.page_size.is_none()).then_some(given),
            results: results.into_iter().zip(inputs.len()..).collect(),
            arrays,
            heads,
            group,
            lens: [query[head + 1], how.keys(key, &inputs[inputs.len() - 1].layout.shape)],
            owner,
        };
        if decoding::plan(plan, &job).or_else(|| flash::plan(plan, &job)).is_none() {
            job.plan(plan);
        }
    }
}

impl Job<'_> {
    fn width(&self, array: usize) -> usize {
        *self.arrays[array].layout.shape.last().expect("it has columns")
    }

    fn is_gradient(&self) -> bool {
        self.results[0].0.is_gradient()
    }

    fn result(&self, kind: AttentionResult) -> Option<usize> {
        self.results.iter().find(|result| result.0 == kind).map(|result| result.1)
    }

    fn factors(&self) -> impl Iterator<Item = usize> {
        [QUERY, KEY, VALUE].into_iter().chain(self.is_gradient().then_some(COTANGENT))
    }

    fn tensor_core(&self, plan: &LaunchPlan) -> Option<TensorCore> {
        let dtypes = self.factors().map(|at| self.arrays[at].dtype);
        plan.capabilities.tensor_core(dtypes, self.how.precision)
    }

    /// The longest runs in which an array's rows can be read.
    fn alignment(&self, array: usize) -> usize {
        let Array { layout, dtype, .. } = self.arrays[array];
        let axes = layout.shape.iter().zip(&layout.strides).rev().skip(1);
        let strides = axes.filter(|axis| *axis.0 > 1).map(|axis| axis.1.unsigned_abs());
        let all = strides.fold(self.width(array) | (WIDEST_ACCESS / dtype.size()), |a, b| a | b);
        if layout.strides.last() == Some(&1) { 1 << all.trailing_zeros() } else { 1 }
    }

    /// How many heads of the query a group goes through.
    fn members(&self) -> usize {
        if self.owner == KEY { self.group } else { 1 }
    }

    /// How many heads the side that a group owns has.
    fn owning_heads(&self) -> usize {
        self.heads.len() / self.members()
    }

    fn buffers(&self) -> Vec<Buffer> {
        self.arrays.iter().map(|array| array.buffer()).collect()
    }

    fn reach(&self) -> usize {
        self.arrays.iter().map(|array| array.reach()).fold(0, usize::max)
    }

    /// Each array's matrix for one head of the query.
    fn matrices(&self, buffers: &[Buffer], head: Var) -> Vec<Matrix> {
        let starts = self.heads.offsets(head);
        let matrix = |at: usize| {
            let array = self.arrays[at];
            let &[.., down, across] = &array.layout.strides[..] else { unreachable!("a matrix") };
            let (strides, width) = ([offset(down), offset(across)], size(self.width(at)));
            Matrix {
                buffer: buffers[at],
                dtype: array.dtype,
                start: starts[at],
                strides,
                width,
                pages: None,
            }
        };
        let pages = |at: usize| {
            let page = self.how.page_size.filter(|_| [KEY, VALUE].contains(&at))?;
            let slots = self.arrays[at].layout.shape.iter().nth_back(1)?;
            Some(PageTable {
                numbers: matrix(PAGES).into(),
                size: page,
                last: size(slots / page - 1),
            })
        };
        (0..starts.len()).map(|at| Matrix { pages: pages(at), ..matrix(at) }).collect()
    }

    fn plan(&self, plan: &mut LaunchPlan) {
        // These fit in 32 KB of shared memory, or with tensor cores and the most columns in 48.
        let most = 16 / self.dtype.size();
        let fitting = |len: usize, most: usize| len.div_ceil(SIDE).next_power_of_two().min(most);
        let widest = self.results.iter().map(|&(_, at)| self.width(at)).fold(1, usize::max);
        let block = [self.owner, 1 - self.owner].map(|side| fitting(self.lens[side], most));
        let core = self.tensor_core(plan);
        let is_cramped = core.is_some() && !plan.capabilities.has_large_shared_memory;
        let columns = fitting(widest, if is_cramped { most } else { 2 * most });
        let counts =
            [widest.div_ceil(SIDE * columns), self.lens[self.owner].div_ceil(SIDE * block[0])];
        let core = core.filter(|_| fills_cores(block) && fills_cores([block[0], columns]));
        let core = core
            .filter(|_| plan.trusts(FastPath::AttentionOnTensorCores(self.arrays[QUERY].dtype)));
        let heads = self.owning_heads();
        plan.kernel("attention", heads * counts[0] * counts[1], self.reach(), |group, thread| {
            let (rest, chunk) = Divisor::new(counts[0]).divide(group);
            let (head, tile) = Divisor::new(counts[1]).divide(rest);
            let tiles = Tiles::new(self.dtype, block, columns, thread, core);
            let (first, column) = (tile * (SIDE * block[0]), chunk * (SIDE * columns));
            let work = Work { job: self, tiles, buffers: self.buffers(), first, column };
            if self.is_gradient() { work.backward(head) } else { work.forward(head) }
        });
    }
}

/// What turns odds with this total into probabilities.
fn share(total: Var) -> Var {
    total.like(1.0) / select(is_zero(total), total.like(1.0), total)
}

/// What one group does.
struct Work<'a> {
    job: &'a Job<'a>,
    tiles: Tiles,
    buffers: Vec<Buffer>,
    /// The first of its queries or keys, and of its columns in the results.
    first: Var,
    column: Var,
}

impl Work<'_> {
    /// Calls `f` with the queries and the keys of each tile in which some query sees some key.
    fn walk(&self, m: &[Matrix], f: impl FnOnce([Lines; 2])) {
        let (job, block) = (self.job, self.tiles.block);
        let (step, queries) = (SIDE * block[1], size(job.lens[QUERY]));
        // Some queries, and the keys that they see.
        let lines = |first: Var, count: usize| {
            let end = job.end(m, (first + count).min(queries) - 1);
            [Lines { first, end: queries }, Lines { first: job.first_key(m, first, end), end }]
        };
        if job.owner == QUERY {
            let [queries, Lines { first, end }] = lines(self.first, SIDE * block[0]);
            let turns = (end - first + (step - 1)) / step;
            return repeat(turns, |turn| f([queries, Lines { first: first + turn * step, end }]));
        }
        repeat(size(job.lens[QUERY].div_ceil(step)), |turn| {
            let [queries, keys] = lines(turn * step, step);
            let meets = self.first.lt(keys.end) & keys.first.lt(self.first + SIDE * block[0]);
            when(meets, || f([queries, Lines { first: self.first, ..keys }]));
        });
    }

    /// The products of the rows of `of[QUERY]` and `of[KEY]`.
    fn products(&self, of: [&Matrix; 2], lines: [Lines; 2]) -> Grid<Var> {
        let sides = [self.job.owner, 1 - self.job.owner];
        self.tiles.products(sides.map(|side| (of[side], lines[side])))
    }

    /// This thread's queries or keys in a tile.
    fn positions(&self, lines: [Lines; 2], side: usize) -> Vec<Var> {
        let places = &self.tiles.places[usize::from(side != self.job.owner)];
        places.iter().map(|&place| lines[side].first + place).collect()
    }

    /// Applies `f` to each element of `grid`, with the numbers of its query and key in the block.
    fn map<X: Copy, T>(
        &self,
        grid: &Grid<X>,
        f: impl Fn(X, [usize; 2], [usize; 2]) -> T,
    ) -> Grid<T> {
        let pair = |i, j| if self.job.owner == QUERY { [i, j] } else { [j, i] };
        let row = |(i, row): (usize, &Vec<X>)| {
            row.iter().enumerate().map(|(j, &x)| f(x, pair(i, j), [i, j])).collect()
        };
        grid.iter().enumerate().map(row).collect()
    }

    fn scores(&self, m: &[Matrix], lines: [Lines; 2]) -> Grid<Score> {
        let [queries, keys] = [QUERY, KEY].map(|side| self.positions(lines, side));
        let sights: Vec<_> = queries.iter().map(|&query| self.job.sight(m, query)).collect();
        let scaling = self.job.scaling();
        self.map(&self.products([&m[QUERY], &m[KEY]], lines), |product, [query, key], _| {
            self.job.score(m, (product, scaling), [queries[query], keys[key]], sights[query])
        })
    }

    fn own_lines(&self) -> Lines {
        Lines { first: self.first, end: size(self.job.lens[self.job.owner]) }
    }

    fn forward(&self, head: Var) {
        let (m, tiles, dtype) =
            (&self.job.matrices(&self.buffers, head), &self.tiles, self.job.dtype);
        let (zero, output) =
            (0.0.of(dtype), self.job.result(AttentionResult::Output).map(|at| (at, tiles.sums())));
        // A query's peak is the same in all its threads, and each has a kind of its total.
        let (peaks, totals) = (tiles.per_line(self.job.hidden()), tiles.per_line(zero));
        let shift = |peak: Var| self.job.shift(peak);
        self.walk(m, |lines| {
            let scores = self.scores(m, lines);
            let highest = |(row, peak): (&Vec<Score>, &Local)| {
                row.iter().fold(peak.get(), |a, b| combine(ReduceOp::Max, a, b.value, dtype))
            };
            let highest = tiles.gather(ReduceOp::Max, scores.iter().zip(&peaks).map(highest));
            let odds = self.map(&scores, |score, [query, _], _| {
                self.job.odds(score.value, shift(highest[query]))
            });
            for (query, row) in odds.iter().enumerate() {
                let shrinkage = self.job.odds(peaks[query].get(), shift(highest[query]));
                peaks[query].set(highest[query]);
                totals[query].set(row.iter().fold(totals[query].get() * shrinkage, |a, &b| a + b));
                for sum in output.iter().flat_map(|(_, sums)| &sums[query]) {
                    sum.set(sum.get() * shrinkage);
                }
            }
            if let Some((_, sums)) = &output {
                let weights = self.map(&odds, |odds, _, [i, j]| scores[i][j].kept(odds));
                tiles.accumulate(sums, &weights, &m[VALUE], lines[KEY], self.column);
            }
        });
        let totals = tiles.gather(ReduceOp::Sum, totals.iter().map(|total| total.get()));
        let shares: Vec<Var> = totals.into_iter().map(share).collect();
        if let Some((at, sums)) = &output {
            tiles
                .store(&m[*at], self.own_lines(), self.column, |i, j| sums[i][j].get() * shares[i]);
        }
        if let Some(at) = self.job.result(AttentionResult::Statistics) {
            let is_shift = |j: usize| tiles.places[2][j].eq(0);
            let statistic = |i: usize, j| choose(is_shift(j), shift(peaks[i].get()), shares[i]);
            tiles.store(&m[at], self.own_lines(), self.column, statistic);
        }
    }

    fn backward(&self, head: Var) {
        let (job, tiles) = (self.job, &self.tiles);
        let sums: Vec<_> = job.results.iter().map(|_| tiles.sums()).collect();
        let members = size(job.members());
        repeat(members, |member| {
            let m = &self.job.matrices(&self.buffers, head * members + member);
            self.walk(m, |lines| {
                let given = |query: Var| {
                    [(STATISTICS, 0), (STATISTICS, 1), (DELTAS, 0)].map(|(at, column)| {
                        m[at].get(query, query.like(column), query.lt(lines[QUERY].end))
                    })
                };
                let given: Vec<_> = self.positions(lines, QUERY).into_iter().map(given).collect();
                let scores = self.scores(m, lines);
                let probabilities = self.map(&scores, |score, [query, _], _| {
                    self.job.odds(score.value, given[query][0]) * given[query][1]
                });
                let score_grads = || {
                    let (products, scaling) =
                        (self.products([&m[COTANGENT], &m[VALUE]], lines), self.job.scaling());
                    self.map(&products, |product, [query, _], [i, j]| {
                        let terms = [probabilities[i][j], product, given[query][2]];
                        job.product_grad(scores[i][j], terms, scaling)
                    })
                };
                let weights = || self.map(&probabilities, |it, _, [i, j]| scores[i][j].kept(it));
                for (&(kind, _), sums) in job.results.iter().zip(&sums) {
                    let (weights, factor) = match kind {
                        AttentionResult::QueryGrad => (score_grads(), KEY),
                        AttentionResult::KeyGrad => (score_grads(), QUERY),
                        _ => (weights(), COTANGENT),
                    };
                    tiles.accumulate(sums, &weights, &m[factor], lines[1 - job.owner], self.column);
                }
            });
        });
        let m = self.job.matrices(&self.buffers, head * members);
        for (&(_, at), sums) in job.results.iter().zip(&sums) {
            tiles.store(&m[at], self.own_lines(), self.column, |i, j| sums[i][j].get());
        }
    }
}

/// Both primitives take any layouts, and share their tiles.
macro_rules! kernels {
    ($($primitive:ident: |$it:ident| $how:expr,)+) => {$(
        impl GpuKernel for $primitive {
            fn input_layout(&self, _: &[usize]) -> Option<Layout> {
                None
            }

            fn result_layout(&self, index: usize, shape: &[usize], inputs: &[Use]) -> Layout {
                Self::RESULTS[index].layout(shape, inputs)
            }

            fn plan(&self, plan: &mut LaunchPlan, launch: &Operands) {
                let ($it, stored) = (*self, launch.call.results.iter());
                let results: Vec<_> = stored.map(|&at| Self::RESULTS[at]).collect();
                if results[0].is_gradient() || library::plan(plan, $how, launch).is_none() {
                    add(plan, $how, &results, launch.inputs, launch.outputs);
                }
            }
        }
    )+};
}

kernels! { Attention: |it| it, AttentionGrad: |it| it.0, }
