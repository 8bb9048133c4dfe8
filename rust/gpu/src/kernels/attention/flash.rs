//! Attention on halves whose scores and weights never leave their registers, for NVIDIA's cards.
//!
//! As in the tiled kernel, a group owns some queries or some keys, and walks through the other
//! side. Each side has two matrices: the query and the cotangent, or the key and the value.

use std::f64::consts::LOG2_E;

use burnish_ir::DType::{F32, U32};
use burnish_ir::{AttentionResult, FastPath, Limit};

use super::scores::{Score, Sight};
use super::{COTANGENT, DELTAS, Job, KEY, QUERY, STATISTICS, VALUE, share};
use crate::code::ptx::{self, Staging, WARP};
use crate::code::{
    Buffer, Local, Narrow, Packed, THREADS, Term, Var, barrier, repeat, select, size, threads,
    when, word,
};
use crate::kernels::LaunchPlan;
use crate::kernels::elementwise::encode;
use crate::kernels::fragments::{Block, RUN, SIDE, Seat, Tile};
use crate::kernels::tiles::{Lines, Matrix};
use crate::kernels::walk::Divisor;

const MATRICES: [[usize; 2]; 2] = [[QUERY, COTANGENT], [KEY, VALUE]];
/// Wider heads would not fit in a thread's registers.
const MAX_WIDTH: usize = 128;
/// The bytes of four words.
const QUAD: usize = 16;

/// The lines that a group of `threads` owns.
fn owned(threads: usize) -> usize {
    threads / WARP * SIDE
}

/// Does nothing unless `job` is of this kind.
pub(super) fn plan(plan: &mut LaunchPlan, job: &Job) -> Option<()> {
    let core = job
        .tensor_core(plan)
        .filter(|it| it.factors != Narrow::Tf32 && plan.capabilities.is_ampere);
    let suits = |at: usize| job.width(at) <= MAX_WIDTH && job.alignment(at) == RUN;
    let lens = SIDE + 1..u32::MAX as usize;
    if core.is_none()
        || job.how.page_size.is_some()
        || !(job.factors().all(suits) && job.lens.iter().all(|len| lens.contains(len)))
        || !plan.trusts(FastPath::FlashAttention(job.arrays[QUERY].dtype))
    {
        return None;
    }
    // The more sums and own lines a thread keeps, the fewer scores it has room for.
    let room = match (job.is_gradient(), job.owner) {
        (false, _) => 8192,
        (true, QUERY) => 4096,
        _ => 2048,
    };
    let step = (room / job.width(KEY).max(job.width(VALUE)).next_power_of_two()).min(64);
    // Smaller groups waste fewer lines of a short side, and fill a device sooner.
    let (len, heads) = (job.lens[job.owner], job.owning_heads());
    let fills = heads * len.div_ceil(owned(THREADS)) >= plan.capabilities.groups / 4;
    let threads = if fills && len > owned(THREADS / 2) { THREADS } else { THREADS / 2 };
    let count = len.div_ceil(owned(threads));
    plan.kernel_of("flash_attention", [heads * count, threads], job.reach(), |group, thread| {
        let (head, tile) = Divisor::new(count).divide(group);
        // Under a causal mask, the last queries and the first keys have the most work.
        let tile = if job.owner == QUERY { size(count - 1) - tile } else { tile };
        let work = Work::new(job, step, tile * owned(threads), thread);
        if job.is_gradient() { work.backward(head) } else { work.forward(head) }
    });
    Some(())
}

/// What the gradients need to know of a query.
#[derive(Clone, Copy)]
struct Given {
    shift: Var,
    share: Var,
    delta: Var,
    sight: Sight,
}

impl Given {
    /// Of a query, or of the last if it is beyond, which then sees nothing.
    fn fetch(job: &Job, m: &[Matrix], query: Var) -> Given {
        let within = query.min(size(job.lens[QUERY] - 1));
        let [shift, share, delta] =
            [(STATISTICS, 0), (STATISTICS, 1), (DELTAS, 0)].map(|(at, column)| {
                m[at].buffer.load(m[at].at(within, query.like(column))).bitcast(F32)
            });
        Given { shift, share, delta, sight: job.sight(m, query) }
    }

    /// In shared memory.
    fn bytes(job: &Job) -> usize {
        if job.has(Limit::Start) { 2 * QUAD } else { QUAD }
    }

    fn store(self, staging: Staging, at: Var) {
        let Given { shift, share, delta, sight: Sight { end, start, dropout } } = self;
        staging.store(at, [shift.bits(), share.bits(), delta.bits(), end.to(U32)]);
        if let Some(start) = start.map(|start| start.to(U32)) {
            let [seed, threshold] = dropout.unwrap_or([start; 2]);
            staging.store(at + QUAD, [start, seed, threshold, start]);
        }
    }

    fn load(job: &Job, staging: Staging, at: Var) -> Given {
        let [shift, share, delta, end] = staging.load(at);
        let [shift, share, delta] = [shift, share, delta].map(|bits| bits.bitcast(F32));
        let more = job.has(Limit::Start).then(|| staging.load(at + QUAD));
        let dropout = more.filter(|_| job.has(Limit::Threshold)).map(|it| [it[1], it[2]]);
        let sight = Sight { end: end.to(word()), start: more.map(|it| it[0].to(word())), dropout };
        Given { shift, share, delta, sight }
    }
}

/// What one group does.
struct Work<'a> {
    job: &'a Job<'a>,
    buffers: Vec<Buffer>,
    seat: Seat,
    own: Lines,
    /// Of the other side's matrices, and where those are.
    tiles: [Tile; 2],
    runs: [Packed; 2],
    /// The first byte of what is given of a tile's queries.
    given: usize,
}

impl<'a> Work<'a> {
    fn new(job: &'a Job, lines: usize, first: Var, thread: Var) -> Work<'a> {
        let others = MATRICES[1 - job.owner];
        let bytes = others.map(|at| lines * Tile::stride(job.width(at)));
        let given = bytes[0] + bytes[1];
        let (staging, half) =
            (Staging::new(given + lines * Given::bytes(job)), job.arrays[QUERY].dtype);
        let tile = |n: usize| {
            let (start, width) = (n * bytes[0], job.width(others[n]));
            Tile { staging, start, half, lines, width, thread: thread.to(U32) }
        };
        Work {
            job,
            buffers: job.buffers(),
            seat: Seat::new(thread),
            own: Lines { first, end: size(job.lens[job.owner]) },
            tiles: [0, 1].map(tile),
            runs: others.map(|at| job.arrays[at].packed(RUN)),
            given,
        }
    }

    fn own_lines(&self) -> [Var; 2] {
        self.seat.lines.map(|line| self.own.first + line)
    }

    /// The own lines of this side's first or second matrix.
    fn own_factor(&self, m: &[Matrix], which: usize) -> Vec<Block> {
        let at = MATRICES[self.job.owner][which];
        self.seat.own(&m[at], self.job.arrays[at].packed(2), self.job.width(at), self.own)
    }

    /// Where what is given of a tile's query lies.
    fn given_at(&self, line: Var) -> Var {
        line.to(U32) * Given::bytes(self.job) + self.given
    }

    /// The other side's lines that meet some own line.
    fn other_lines(&self, m: &[Matrix]) -> Lines {
        let (job, Lines { first, end }) = (self.job, self.own);
        let (own_end, queries) = ((first + owned(threads())).min(end), size(job.lens[QUERY]));
        if job.owner == QUERY {
            let end = job.end(m, own_end - 1);
            return Lines { first: job.first_key(m, first, end), end };
        }
        // How many of the first queries it holds for, by bisection: limits never fall.
        let count = |holds: &dyn Fn(Var) -> Var| {
            let (known, top) = (Local::new(first.like(0)), job.lens[QUERY].ilog2() as usize);
            repeat(size(top + 1), |halvings| {
                let more = known.get() + (size(1 << top) >> halvings);
                known.set(select(more.le(queries) & holds(more - 1), more, known.get()));
            });
            known.get()
        };
        let blind = count(&|query| job.end(m, query).le(first));
        let has_begun = |query| job.first_key(m, query, end).lt(own_end);
        let end = if job.has(Limit::Start) { count(&has_begun).max(blind) } else { queries };
        Lines { first: blind, end }
    }

    /// Calls `f` with the first line of each tile, while the next is fetched.
    fn walk(&self, m: &[Matrix], f: impl FnOnce(Var)) {
        let (Lines { first, end }, others) = (self.other_lines(m), MATRICES[1 - self.job.owner]);
        let Tile { lines: step, staging, thread, .. } = self.tiles[0];
        repeat((end - first + (step - 1)) / step + 1, |turn| {
            let lines = Lines { first: first + turn * step, end };
            let fetched = [0, 1].map(|n| self.tiles[n].fetch(&m[others[n]], self.runs[n], lines));
            let query = lines.first + thread.to(word()) % step;
            let given = (self.job.owner == KEY).then(|| Given::fetch(self.job, m, query));
            when(turn.gt(0), || f(lines.first - step));
            barrier();
            self.tiles.iter().zip(fetched).for_each(|(tile, fetched)| tile.keep(fetched));
            if let Some(given) = given {
                when(thread.lt(step), || given.store(staging, self.given_at(thread)));
            }
            barrier();
        });
    }

    /// Those of the tile that begins at `first`. `sight` takes a block's number and a place in it.
    fn scores(
        &self,
        m: &[Matrix],
        own: &[Block],
        first: Var,
        sight: impl Fn(usize, usize) -> Sight,
    ) -> Vec<[Score; 4]> {
        let (job, scaling, lines) = (self.job, self.job.scaling(), self.own_lines());
        map(&self.tiles[0].products(own), |product, block, at| {
            let mut place = [lines[at / 2], first + self.seat.column(block, at)];
            place.rotate_left(job.owner);
            job.score(m, (product, scaling), place, sight(block, at))
        })
    }

    /// Writes a result from blocks of it.
    fn store(&self, to: &Matrix, blocks: &[Block]) {
        for (number, line) in self.own_lines().into_iter().enumerate() {
            when(line.lt(self.own.end), || {
                for (block, at) in
                    (0..blocks.len()).flat_map(|block| [0, 1].map(|at| (block, 2 * number + at)))
                {
                    let place = to.at(line, self.seat.column(block, at));
                    to.buffer.store(place, encode(blocks[block][at], to.dtype));
                }
            });
        }
    }

    fn forward(&self, head: Var) {
        let (job, m) = (self.job, &self.job.matrices(&self.buffers, head));
        let (queries, sights) =
            (self.own_factor(m, 0), self.own_lines().map(|it| job.sight(m, it)));
        let output = job.result(AttentionResult::Output).map(|at| (at, self.tiles[1].sums()));
        // A query's peak is the same in its four threads, and each has a part of its total.
        let [peaks, totals] = [job.hidden(), 0.0.of(F32)].map(|start| [start; 2].map(Local::new));
        self.walk(m, |first| {
            let scores = self.scores(m, &queries, first, |_, at| sights[at / 2]);
            let highest = [0, 1].map(|line| {
                let own = of_line(&scores, line).map(|score| score.value);
                across_line(own.fold(peaks[line].get(), ptx::max), ptx::max)
            });
            let shifts = highest.map(|peak| job.shift(peak));
            let weights = map(&scores, |score, _, at| odds(score.value, shifts[at / 2]));
            for line in 0..2 {
                let shrinkage = odds(peaks[line].get(), shifts[line]);
                peaks[line].set(highest[line]);
                totals[line].set(
                    of_line(&weights, line).fold(totals[line].get() * shrinkage, |a, b| a + b),
                );
                for sum in output.iter().flat_map(|(_, sums)| of_line(sums, line)) {
                    sum.set(sum.get() * shrinkage);
                }
            }
            let weights = kept(&weights, &scores);
            output.iter().for_each(|(_, sums)| self.tiles[1].accumulate(sums, &weights));
        });
        let shares = totals.map(|total| share(across_line(total.get(), |a, b| a + b)));
        if let Some((at, sums)) = &output {
            self.store(&m[*at], &map(sums, |sum, _, at| sum.get() * shares[at / 2]));
        }
        if let Some(at) = job.result(AttentionResult::Statistics) {
            let [first, second] = peaks.map(|peak| job.shift(peak.get()));
            when(self.seat.column(0, 0).eq(0), || {
                self.store(&m[at], &[[first, shares[0], second, shares[1]]])
            });
        }
    }

    fn backward(&self, head: Var) {
        let job = self.job;
        let members = size(job.members());
        let first_member = &job.matrices(&self.buffers, head * members);
        let own = [0, 1].map(|which| self.own_factor(first_member, which));
        let tile_for = |kind| &self.tiles[usize::from(kind == AttentionResult::ValueGrad)];
        let sums: Vec<_> = job.results.iter().map(|&(kind, _)| tile_for(kind).sums()).collect();
        let of_own = |query: Var| Given::fetch(job, first_member, query);
        let own_given = (job.owner == QUERY).then(|| self.own_lines().map(of_own));
        repeat(members, |member| {
            let m = &job.matrices(&self.buffers, head * members + member);
            self.walk(m, |first| {
                let Tile { staging, lines, .. } = self.tiles[0];
                let staged = |block: usize| {
                    let at = |n: usize| self.given_at(self.seat.column(block, n));
                    let [left, right] = [0, 1].map(|n| Given::load(job, staging, at(n)));
                    [left, right, left, right]
                };
                let given = |block| own_given.map_or_else(|| staged(block), |[a, b]| [a, a, b, b]);
                let given: Vec<[Given; 4]> = (0..lines / RUN).map(given).collect();
                let scores = self.scores(m, &own[0], first, |block, at| given[block][at].sight);
                let probabilities = map(&scores, |score, block, at| {
                    odds(score.value, given[block][at].shift) * given[block][at].share
                });
                let score_grads = || {
                    let scaling = job.scaling();
                    map(&self.tiles[1].products(&own[1]), |product, block, at| {
                        let terms = [probabilities[block][at], product, given[block][at].delta];
                        job.product_grad(scores[block][at], terms, scaling)
                    })
                };
                for (&(kind, _), sums) in job.results.iter().zip(&sums) {
                    let is_value = kind == AttentionResult::ValueGrad;
                    tile_for(kind).accumulate(
                        sums,
                        &if is_value { kept(&probabilities, &scores) } else { score_grads() },
                    );
                }
            });
        });
        for (&(_, at), sums) in job.results.iter().zip(&sums) {
            self.store(&first_member[at], &map(sums, |sum, _, _| sum.get()));
        }
    }
}

/// Applies `f` to each value, with its block's number and its place there.
fn map<T: Copy, R>(blocks: &[[T; 4]], f: impl Fn(T, usize, usize) -> R) -> Vec<[R; 4]> {
    let block =
        |(number, block): (usize, &[T; 4])| std::array::from_fn(|at| f(block[at], number, at));
    blocks.iter().enumerate().map(block).collect()
}

fn kept(weights: &[Block], scores: &[[Score; 4]]) -> Vec<Block> {
    map(weights, |weight, block, at| scores[block][at].kept(weight))
}

/// The values of a thread's first or second line.
fn of_line<T: Copy>(blocks: &[[T; 4]], line: usize) -> impl Iterator<Item = T> {
    blocks.iter().flat_map(move |block| [block[2 * line], block[2 * line + 1]])
}

/// Combines a float32 over the four threads of a line.
fn across_line(value: Var, f: fn(Var, Var) -> Var) -> Var {
    [1, 2].into_iter().fold(value, |value, mask| f(value, value.bits().exchange(mask).bitcast(F32)))
}

/// The difference comes first, since it is exact even for the huge scores that masks make.
fn odds(score: Var, shift: Var) -> Var {
    ptx::exp2((score - shift) * LOG2_E)
}
