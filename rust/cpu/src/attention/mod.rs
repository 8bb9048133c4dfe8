//! Attention and its gradients, on one tile of the scores at a time.
//!
//! A tile has a row for each key and a lane for each query, so that the softmax of many queries
//! is plain vector arithmetic. The products go through the ordinary kernel.

mod single;

use std::ops::Range;

use burnish_ir::{
    Arg, Attention, AttentionGrad, AttentionResult, DType, KernelCall, Layout, Limit, Operand,
    Result, Task, Use,
};

use self::single::Single;
use crate::copy::{CopyArgs, copier};
use crate::executable::{CpuKernel, Launch, operands};
use crate::memory::{self, Scratch};
use crate::product::{Matrix, Offsets, Small};
use crate::softmax_tile::{Float, Mask, QUERIES, Row, Softmax, TileArgs};
use crate::threads::{self, Shared};

/// The keys in a tile. Two such tiles stay in the second-level cache.
const KEYS: usize = 256;

/// A stack of matrices, with one for each head of the query.
struct Stack {
    operand: Operand,
    heads: Offsets,
    strides: [isize; 2],
}

/// The operands, in the order of the primitive's inputs and then of [`AttentionResult`].
#[derive(Clone, Copy)]
enum Role {
    Query,
    Key,
    Value,
    Limits,
    Cotangent,
    GivenStatistics,
    Deltas,
    Mask,
    Pages,
    Output,
    Statistics,
    QueryGrad,
    KeyGrad,
    ValueGrad,
}
const ROLES: usize = 14;

pub struct AttentionPlan<T> {
    /// For each role that is present, its place among the inputs and outputs.
    stacks: [Option<(usize, Stack)>; ROLES],
    heads: usize,
    /// How many heads of the query share one of the key.
    group: usize,
    queries: usize,
    keys: usize,
    /// The keys in a page, and the pool's last page.
    paging: Option<(usize, usize)>,
    key_width: usize,
    value_width: usize,
    /// How many columns the limits have.
    limits: usize,
    softmax: Softmax<T>,
    scores: Small<T>,
    score_grads: Option<Small<T>>,
    /// The product that adds to each of the results, by [`AttentionResult`].
    sums: [Option<Small<T>>; 5],
    single: Option<Single<T>>,
}

impl<T: Float> AttentionPlan<T> {
    pub fn new(
        how: Attention,
        results: &[AttentionResult],
        inputs: &[Operand],
        outputs: &[Operand],
    ) -> Self {
        let (query, key) = (&inputs[0].layout, &inputs[1].layout);
        let head_axis = query.shape.len() - 3;
        let group = query.shape[head_axis] / key.shape[head_axis];
        let stack = |operand: &Operand| {
            let Layout { shape, strides, .. } = &operand.layout;
            let (stride, own) = (strides[head_axis], shape[head_axis] / key.shape[head_axis]);
            let split = [
                (key.shape[head_axis], stride * own as isize),
                (group, if own == 1 { 0 } else { stride }),
            ];
            let heads = operand.layout.axes().take(head_axis).chain(split).collect();
            let strides = [strides[head_axis + 1], strides[head_axis + 2]];
            Stack { operand: operand.clone(), heads, strides }
        };
        let given = if results[0].is_gradient() { Role::Mask } else { Role::Cotangent } as usize;
        let last = if how.page_size.is_some() { Role::Pages } else { Role::Mask } as usize;
        let roles = (0..inputs.len()).map(|at| if at < given { at } else { last });
        let roles =
            roles.chain(results.iter().map(|&result| Role::Output as usize + result as usize));
        let mut stacks: [_; ROLES] = Default::default();
        for (at, (role, operand)) in roles.zip(inputs.iter().chain(outputs)).enumerate() {
            stacks[role] = Some((at, stack(operand)));
        }

        let strides = |role: Role| stacks[role as usize].as_ref().map(|(_, stack)| stack.strides);
        let turned = |role: Role| strides(role).map(|[down, across]| [across, down]);
        let (key_width, value_width) =
            (key.shape[head_axis + 2], inputs[2].layout.shape[head_axis + 2]);
        let (by_key, by_query) = (Some([QUERIES as isize, 1]), Some([1, QUERIES as isize]));
        let small = |sizes, a: Option<_>, b: Option<_>, c: Option<[isize; 2]>| {
            Some(Small::new(sizes, a?, b?, c?[0]))
        };
        let of_keys = |width, x, sum| small([QUERIES, KEYS, width], by_query, strides(x), sum);
        let of_queries = |width, x, sum| small([KEYS, QUERIES, width], by_key, strides(x), sum);
        let tile = |width, x, y| small([KEYS, width, QUERIES], strides(x), turned(y), by_key);
        let limits = inputs[Role::Limits as usize].layout.shape[head_axis + 2];
        let is_plain = limits <= Limit::Seed as usize && how.softcap.is_none();
        let is_single = is_plain
            && !results[0].is_gradient()
            && query.shape[head_axis + 1] <= single::MAX_QUERIES;
        let given =
            [Role::Query, Role::Key, Role::Value].map(|role| strides(role).expect("it is given"));
        AttentionPlan {
            single: is_single
                .then(|| Single::new(how.scale.get(), [key_width, value_width], given)),
            heads: query.shape[..=head_axis].iter().product(),
            group,
            queries: query.shape[head_axis + 1],
            keys: how.keys(&key.shape, &inputs[inputs.len() - 1].layout.shape),
            paging: how.page_size.map(|size| (size, key.shape[head_axis + 1] / size - 1)),
            key_width,
            value_width,
            limits,
            softmax: Softmax::new(how, query.shape[head_axis + 1]),
            scores: tile(key_width, Role::Key, Role::Query).expect("both are given"),
            score_grads: tile(value_width, Role::Value, Role::Cotangent)
                .filter(|_| results != [AttentionResult::ValueGrad]),
            sums: [
                of_keys(value_width, Role::Value, strides(Role::Output)),
                None,
                of_keys(key_width, Role::Key, strides(Role::QueryGrad)),
                of_queries(key_width, Role::Query, strides(Role::KeyGrad)),
                of_queries(value_width, Role::Cotangent, strides(Role::ValueGrad)),
            ],
            stacks,
        }
    }
}

impl<T: Float> AttentionPlan<T> {
    /// The most keys that each head sees, in all. A page table may name far more than are in use.
    ///
    /// # Safety
    /// The operands lie at `bases`.
    unsafe fn keys_seen(&self, bases: &[*mut u8; ROLES]) -> usize {
        let of_head = |head: usize| {
            let panel = Panel { plan: self, bases, head, rows: 0..0, scores: std::ptr::null_mut() };
            let limits =
                panel.matrix::<i64>(Role::Limits, self.queries - 1).expect("it is an input");
            // SAFETY: the caller's contract.
            unsafe { *limits.start as usize }
        };
        match self.paging {
            Some(_) => (0..self.heads).step_by(self.group).map(of_head).sum::<usize>() * self.group,
            None => self.heads.saturating_mul(self.keys),
        }
    }
}

impl<T: Float> Launch for AttentionPlan<T> {
    unsafe fn run(&self, inputs: &[Arg], outputs: &[Arg]) -> Result<()> {
        let address = |(at, stack): &(usize, Stack)| {
            let arg = inputs.get(*at).unwrap_or_else(|| &outputs[at - inputs.len()]);
            memory::operand_address(arg, &stack.operand)
        };
        let bases =
            self.stacks.each_ref().map(|it| it.as_ref().map_or(std::ptr::null_mut(), address));
        let (bases, panels) = (Shared::new(bases), self.queries.div_ceil(QUERIES));
        // All that adds to one key's gradient stays in one task, so the order of sums is fixed.
        let is_backward = self.stacks[Role::Cotangent as usize].is_some();
        let together = if is_backward { self.group * panels } else { 1 };
        let items = self.heads * panels / together;
        // SAFETY: the caller's contract.
        let pairs = unsafe { self.keys_seen(bases.get()) }.saturating_mul(self.queries);
        // A single query has no others to share the time that it takes to fetch a key.
        let each = (8 + self.key_width / 2) * if self.single.is_some() { 4 } else { 1 };
        let tasks = threads::task_count(items, pairs.saturating_mul(each));
        threads::for_each(tasks, &|task| {
            let mut scratch = Scratch::new(4 * KEYS * size_of::<Row<T>>());
            let (scores, items) = (scratch.start().cast(), threads::share(items, tasks, task));
            for item in items.start * together..items.end * together {
                let (head, first) = (item / panels, item % panels * QUERIES);
                let rows = first..self.queries.min(first + QUERIES);
                let panel = Panel { plan: self, bases: bases.get(), head, rows, scores };
                // SAFETY: the caller's contract. No two tasks write the same rows of a result.
                unsafe {
                    match &self.single {
                        Some(single) => {
                            panel.rows.clone().for_each(|row| single.forward(&panel, row))
                        }
                        None if is_backward => panel.backward(item % together == 0),
                        None => panel.forward(),
                    }
                }
            }
        });
        Ok(())
    }
}

/// Some queries of one head. Its `unsafe` functions have the contract of [`Launch::run`].
struct Panel<'a, T> {
    plan: &'a AttentionPlan<T>,
    bases: &'a [*mut u8; ROLES],
    head: usize,
    rows: Range<usize>,
    /// Room for four tiles.
    scores: *mut Row<T>,
}

impl<T: Float> Panel<'_, T> {
    /// This head's matrix of an operand, from `row` on.
    fn matrix<E>(&self, role: Role, row: usize) -> Option<Matrix<E>> {
        let (_, Stack { heads, strides, .. }) = self.plan.stacks[role as usize].as_ref()?;
        let offset = heads.at(self.head) + row as isize * strides[0];
        let start = self.bases[role as usize].cast::<E>().wrapping_offset(offset);
        Some(Matrix { start, strides: *strides })
    }

    fn start(&self, role: Role, row: usize) -> *mut T {
        self.matrix(role, row).map_or(std::ptr::null_mut(), |matrix| matrix.start)
    }

    /// Cuts `keys` into runs that lie in order in the key and the value. Each comes as its place
    /// among `keys`, its length, and its first row there.
    ///
    /// A sum over the keys has to go `by_page`, or its rounding would depend on where the pages lie.
    unsafe fn runs(&self, keys: Range<usize>, by_page: bool) -> impl Iterator<Item = [usize; 3]> {
        let paging = self.plan.paging.zip(self.matrix::<u64>(Role::Pages, 0));
        let mut next = keys.start;
        std::iter::from_fn(move || {
            let first = Some(next).filter(|&it| it < keys.end)?;
            let mut row = first;
            next = keys.end;
            if let Some(((size, last), table)) = paging {
                // SAFETY: the caller's contract, and the table names every key.
                let page = |at: usize| unsafe { *table.at(0, at) }.min(last as u64) as usize;
                let (place, pages) = (first / size, keys.end.div_ceil(size));
                let gap =
                    (place + 1..pages).find(|&at| by_page || page(at) != page(place) + at - place);
                (row, next) = (page(place) * size + first % size, gap.map_or(next, |at| at * size));
            }
            Some([first - keys.start, next - first, row])
        })
    }

    /// A column of an operand that has a row for each query, and `rest` in the spare lanes.
    unsafe fn lanes<E: Copy>(&self, role: Role, column: usize, rest: E) -> [E; QUERIES] {
        let matrix = self.matrix::<E>(role, self.rows.start).expect("it is an input");
        let mut lanes = [rest; QUERIES];
        for (row, lane) in lanes[..self.rows.len()].iter_mut().enumerate() {
            // SAFETY: these are rows of the operand.
            *lane = unsafe { *matrix.at(row, column) };
        }
        lanes
    }

    /// Calls `f` with each tile's keys, once its scores are in place.
    unsafe fn tiles(&self, mut f: impl FnMut(Range<usize>, TileArgs<T>)) {
        let (plan, count) = (self.plan, self.rows.len());
        // SAFETY: the caller's contract. The limits do not exceed the number of keys.
        unsafe {
            let column = |at: Limit| match (at as usize) < plan.limits {
                true => self.lanes::<i64>(Role::Limits, at as usize, 0),
                false => [0; QUERIES],
            };
            let limits = [Limit::Start, Limit::End].map(column);
            let end = limits[1][count - 1];
            let start = limits[0][..count].iter().fold(end, |least, &it| least.min(it.max(0)));
            let dropout = (plan.limits > Limit::Seed as usize).then(|| {
                let thresholds = column(Limit::Threshold).map(|it| it.clamp(0, u32::MAX.into()));
                [column(Limit::Seed), thresholds].map(|row| row.map(|it| it as u32))
            });
            for first in (start as usize..end as usize).step_by(KEYS) {
                let keys = first..(end as usize).min(first + KEYS);
                let query = self.start(Role::Query, self.rows.start);
                for [at, len, row] in self.runs(keys.clone(), false) {
                    let (key, scores) = (self.start(Role::Key, row), self.scores.add(at).cast());
                    plan.scores.run([len, plan.key_width, count], key, query, scores, false);
                }
                let in_tile =
                    |at: i64| at.saturating_sub(first as i64).clamp(0, KEYS as i64) as i32;
                let tile = TileArgs {
                    scores: self.scores,
                    score_grads: self.scores.add(KEYS),
                    slopes: self.scores.add(2 * KEYS),
                    mask: self.mask(keys.clone(), self.scores.add(3 * KEYS)),
                    first_key: first,
                    keys: keys.len(),
                    seen: limits.each_ref().map(|row| {
                        let mut seen = [0; QUERIES];
                        seen.iter_mut().zip(&row[..count]).for_each(|(to, &at)| *to = in_tile(at));
                        seen
                    }),
                    dropout: dropout.as_ref(),
                };
                plan.softmax.prepare(&tile);
                f(keys, tile);
            }
        }
    }

    /// Copies any mask of `keys` into the tile at `to`.
    unsafe fn mask(&self, keys: Range<usize>, to: *mut Row<T>) -> Mask<T> {
        let Some((_, stack)) = &self.plan.stacks[Role::Mask as usize] else { return Mask::None };
        let (dtype, [down, across]) = (stack.operand.dtype, stack.strides);
        let (row, column) = (self.rows.start as isize, keys.start as isize);
        let offset = stack.heads.at(self.head) + row * down + column * across;
        let copy = CopyArgs {
            to: to.cast(),
            to_strides: [QUERIES as isize, 1],
            from: self.bases[Role::Mask as usize].wrapping_offset(offset * dtype.size() as isize),
            from_strides: [across, down],
            height: keys.len(),
            width: self.rows.len(),
        };
        // SAFETY: the caller's contract, and these queries and keys are in the mask.
        unsafe { copier(dtype.size())(&copy) };
        if dtype == DType::Bool { Mask::Bools(to.cast()) } else { Mask::Biases(to) }
    }

    /// Calls `f` with the number and the elements of `rows` of a result, if that is wanted.
    unsafe fn update(&self, role: Role, rows: Range<usize>, f: impl Fn(usize, &mut [T])) {
        let Some((_, stack)) = &self.plan.stacks[role as usize] else { return };
        let width = *stack.operand.layout.shape.last().expect("it has columns");
        let matrix = self.matrix::<T>(role, rows.start).expect("it is present");
        for row in 0..rows.len() {
            // SAFETY: a row of a result is contiguous, and belongs to this task.
            f(row, unsafe { std::slice::from_raw_parts_mut(matrix.at(row, 0), width) });
        }
    }

    unsafe fn clear(&self, role: Role, rows: Range<usize>) {
        // SAFETY: the caller's contract.
        unsafe { self.update(role, rows, |_, row| row.fill(0.0.into())) }
    }

    unsafe fn forward(&self) {
        let (plan, rows) = (self.plan, || self.rows.clone());
        let (mut peaks, mut totals) = ([T::HIDDEN; QUERIES], [T::from(0.0); QUERIES]);
        // SAFETY: the caller's contract.
        unsafe {
            let scale = |factors: &Row<T>| {
                let f =
                    |at: usize, row: &mut [T]| row.iter_mut().for_each(|y| *y = *y * factors[at]);
                self.update(Role::Output, rows(), f)
            };
            let mut has_sums = false;
            self.tiles(|keys, tile| {
                let shrinkage = plan.softmax.advance(&tile, &mut peaks, &mut totals);
                let Some(sum) = &plan.sums[AttentionResult::Output as usize] else { return };
                if has_sums {
                    scale(&shrinkage);
                }
                let output = self.start(Role::Output, rows().start);
                for [at, len, row] in self.runs(keys, true) {
                    let (odds, value) = (tile.scores.add(at).cast(), self.start(Role::Value, row));
                    sum.run([rows().len(), len, plan.value_width], odds, value, output, has_sums);
                    has_sums = true;
                }
            });
            if !has_sums {
                self.clear(Role::Output, rows());
            }
            let one = T::from(1.0);
            let shares = totals.map(|total| if total == 0.0.into() { one } else { one / total });
            scale(&shares);
            self.update(Role::Statistics, rows(), |at, row| {
                row.copy_from_slice(&[peaks[at].or_zero(), shares[at]])
            });
        }
    }

    unsafe fn backward(&self, is_first: bool) {
        let (plan, first, count) = (self.plan, self.rows.start, self.rows.len());
        // SAFETY: the caller's contract.
        unsafe {
            self.clear(Role::QueryGrad, self.rows.clone());
            if is_first {
                self.clear(Role::KeyGrad, 0..plan.keys);
                self.clear(Role::ValueGrad, 0..plan.keys);
            }
            let given = [(Role::GivenStatistics, 0), (Role::GivenStatistics, 1), (Role::Deltas, 0)]
                .map(|(role, column)| self.lanes(role, column, T::from(0.0)));
            let (query, cotangent) =
                (self.start(Role::Query, first), self.start(Role::Cotangent, first));
            self.tiles(|keys, tile| {
                let of_keys = |role| self.start(role, keys.start);
                let (probabilities, score_grads, len) =
                    (tile.scores.cast(), tile.score_grads.cast(), keys.len());
                if let Some(product) = &plan.score_grads {
                    let sizes = [len, plan.value_width, count];
                    product.run(sizes, of_keys(Role::Value), cotangent, score_grads, false);
                }
                plan.softmax.differentiate(&tile, &given);
                let [_, _, by_query, by_key, by_value] = &plan.sums;
                if let Some(sum) = by_query {
                    let result = self.start(Role::QueryGrad, first);
                    sum.run(
                        [count, len, plan.key_width],
                        score_grads,
                        of_keys(Role::Key),
                        result,
                        true,
                    );
                }
                if let Some(sum) = by_key {
                    sum.run(
                        [len, count, plan.key_width],
                        score_grads,
                        query,
                        of_keys(Role::KeyGrad),
                        true,
                    );
                }
                if let Some(sum) = by_value {
                    let result = of_keys(Role::ValueGrad);
                    sum.run([len, count, plan.value_width], probabilities, cotangent, result, true);
                }
            });
        }
    }
}

/// Both primitives take any layouts, and share one kernel.
macro_rules! kernels {
    ($($primitive:ident: |$it:ident| $how:expr,)+) => {$(
        impl CpuKernel for $primitive {
            fn input_layout(&self, _: &[usize]) -> Option<Layout> {
                None
            }

            fn result_layout(&self, index: usize, shape: &[usize], inputs: &[Use]) -> Layout {
                Self::RESULTS[index].layout(shape, inputs)
            }

            fn prepare(&self, call: &KernelCall, task: &Task) -> Box<dyn Launch> {
                let $it = *self;
                let results: Vec<_> = call.results.iter().map(|&at| Self::RESULTS[at]).collect();
                let (inputs, outputs) = (operands(&task.inputs), operands(&task.outputs));
                if outputs[0].dtype == DType::F32 {
                    Box::new(AttentionPlan::<f32>::new($how, &results, &inputs, &outputs))
                } else {
                    Box::new(AttentionPlan::<f64>::new($how, &results, &inputs, &outputs))
                }
            }
        }
    )+};
}

kernels! { Attention: |it| it, AttentionGrad: |it| it.0, }
