//! Pooling and its transposes. Each thread gathers one result, so no sum needs atomics.

use burnish_ir::{DType, Layout, Pool, PoolKind, Use, Window};

use super::walk::{Divisor, Walk};
use super::{Array, GpuKernel, LaunchPlan, Operands, math};
use crate::code::{Local, Term, Var, offset, repeat, select, size, word};

struct Pooling<'a> {
    window: &'a Window,
    /// The image that the window slides over, and the one with an element for each window.
    large: &'a Layout,
    small: &'a Layout,
}

impl GpuKernel for Pool {
    fn input_layout(&self, shape: &[usize]) -> Option<Layout> {
        Some(Layout::channels_last(shape))
    }

    fn result_layout(&self, _: usize, shape: &[usize], _: &[Use]) -> Layout {
        Layout::channels_last(shape)
    }

    fn plan(&self, plan: &mut LaunchPlan, launch: &Operands) {
        add(plan, self.kind, &self.window, launch.inputs, &launch.outputs[0]);
    }
}

fn add(plan: &mut LaunchPlan, kind: PoolKind, window: &Window, inputs: &[Array], out: &Array) {
    let (first, dtype) = (&inputs[0], out.dtype);
    let pooling = match kind {
        PoolKind::Max | PoolKind::Sum => {
            Pooling { window, large: &first.layout, small: &out.layout }
        }
        _ => Pooling { window, large: &out.layout, small: &first.layout },
    };
    let (count, reach) = (out.layout.numel(), pooling.reach());
    match kind {
        PoolKind::Sum => plan.for_each("sum_pool", count, reach, |index| {
            let (x, sum) = (first.buffer(), Local::new(0.0.of(dtype)));
            pooling.each_tap(index, |at, valid| {
                sum.set(sum.get() + select(valid, x.load(at), 0).bitcast(dtype));
            });
            out.buffer().store(index, sum.get().bits());
        }),
        PoolKind::Max => plan.for_each("max_pool", count, reach, |index| {
            let (at, found) = pooling.winner(index, &inputs[1]);
            let nothing = if first.source == inputs[1].source { f64::NEG_INFINITY } else { 0.0 };
            out.buffer()
                .store(index, select(found, first.buffer().load(at), nothing.of(dtype).bits()));
        }),
        PoolKind::SumGrad => plan.for_each("sum_pool_grad", count, reach, |index| {
            out.buffer().store(index, pooling.collect(index, first, |_| None).bits());
        }),
        PoolKind::MaxGrad => {
            let kept = if reach < u32::MAX as usize { DType::U32 } else { DType::U64 };
            let winners = plan.scratch(kept, pooling.small.numel());
            plan.for_each("max_pool_winners", pooling.small.numel(), reach, |index| {
                let (at, found) = pooling.winner(index, &inputs[1]);
                winners.buffer().store(index, select(found, at.to(kept), u64::MAX));
            });
            plan.for_each("max_pool_grad", count, reach, |index| {
                let winners = winners.buffer();
                let won = |window| Some(winners.load(window).eq(index.to(kept)));
                out.buffer().store(index, pooling.collect(index, first, won).bits());
            });
        }
    }
}

impl Pooling<'_> {
    fn rank(&self) -> usize {
        self.window.size.len()
    }

    /// How far the window's last tap is from its first.
    fn extent(&self, d: usize) -> usize {
        (self.window.size[d] - 1) * self.window.dilation[d]
    }

    fn reach(&self) -> usize {
        let along = |d: usize| {
            self.small.shape[2 + d].saturating_mul(self.window.stride[d])
                + self.extent(d)
                + self.large.shape[2 + d]
        };
        (0..self.rank()).map(along).fold(self.large.numel().max(self.small.numel()), usize::max)
    }

    /// Strides for a walk whose streams are the spatial coordinates, and then one more.
    fn only(&self, d: usize, stride: isize) -> impl Iterator<Item = isize> {
        (0..=self.rank()).map(move |stream| if stream == d { stride } else { 0 })
    }

    /// The coordinates of element `index` of `image`, and where its batch and channel begin in
    /// `other`. Both are channels-last.
    fn locate(&self, index: Var, image: &Layout, other: &Layout) -> (Vec<Var>, Var) {
        let rank = self.rank();
        let mut walk = Walk::new(rank + 1).with(image.shape[0], self.only(rank, other.strides[0]));
        (0..rank).for_each(|d| walk.push(image.shape[2 + d], self.only(d, 1)));
        let mut coordinates = walk.with(image.shape[1], self.only(rank, 1)).offsets(index);
        let first = coordinates.pop().expect("the last stream");
        (coordinates, first)
    }

    /// Loops over a box of these `sizes`, with the coordinates.
    fn each_in(&self, sizes: impl Fn(usize) -> usize, body: impl FnOnce(Vec<Var>)) {
        let walk = Walk::new(self.rank() + 1);
        let walk = (0..self.rank()).fold(walk, |walk, d| walk.with(sizes(d), self.only(d, 1)));
        repeat(size(walk.len()), |index| body(walk.offsets(index)));
    }

    /// Loops over window `index`, with each tap's offset, which is 0 unless it is valid.
    fn each_tap(&self, index: Var, body: impl FnOnce(Var, Var)) {
        let (Window { stride, dilation, padding, .. }, large) = (self.window, self.large);
        let (window, first) = self.locate(index, self.small, large);
        self.each_in(
            |d| self.window.size[d],
            |tap| {
                let (mut at, mut checks) = (first, Vec::new());
                for d in 0..self.rank() {
                    // A negative position wraps, and so is too large.
                    let position =
                        window[d] * size(stride[d]) + tap[d] * size(dilation[d]) - size(padding[d]);
                    checks.push(position.lt(size(large.shape[2 + d])));
                    at = at + position * offset(large.strides[2 + d]);
                }
                let valid = all(checks);
                body(select(valid, at, 0), valid);
            },
        );
    }

    /// The offset of window `index`'s first maximum or last NaN, and whether it has any element.
    fn winner(&self, index: Var, x: &Array) -> (Var, Var) {
        let (buffer, best) = (x.buffer(), Local::new(0.0.of(x.dtype)));
        let (winner, found) = (Local::new(0.of(word())), Local::new(0.of(DType::U32)));
        self.each_tap(index, |at, valid| {
            let value = buffer.load(at).bitcast(x.dtype);
            let greater = math::ordered(Var::gt, value, best.get());
            let wins = valid & (found.get().eq(0) | greater | math::is_nan(value));
            best.set(math::choose(wins, value, best.get()));
            winner.set(select(wins, at, winner.get()));
            found.set(found.get() | valid.to(DType::U32));
        });
        (winner.get(), found.get().ne(0))
    }

    /// The sum of `g` over the windows that hold element `index`, and that `accepts`.
    fn collect(&self, index: Var, g: &Array, accepts: impl FnOnce(Var) -> Option<Var>) -> Var {
        let (Window { stride, dilation, padding, .. }, small) = (self.window, self.small);
        let (element, first) = self.locate(index, self.large, small);
        let (buffer, sum) = (g.buffer(), Local::new(0.0.of(g.dtype)));
        let candidates = |d: usize| (self.extent(d) / stride[d] + 1).min(small.shape[2 + d]);
        self.each_in(candidates, |back| {
            let (mut at, mut checks) = (first, Vec::new());
            for d in 0..self.rank() {
                let (position, windows) = (element[d] + size(padding[d]), size(small.shape[2 + d]));
                let window = Divisor::new(stride[d]).divide(position).0.min(windows - 1) - back[d];
                let within = position - window * size(stride[d]);
                checks.extend([window.lt(windows), within.le(size(self.extent(d)))]);
                checks.extend((dilation[d] > 1).then(|| (within % size(dilation[d])).eq(0)));
                at = at + window * offset(small.strides[2 + d]);
            }
            let valid = all(checks);
            let at = select(valid, at, 0);
            let valid = accepts(at).map_or(valid, |accepted| valid & accepted);
            sum.set(sum.get() + select(valid, buffer.load(at), 0).bitcast(g.dtype));
        });
        sum.get()
    }
}

fn all(checks: Vec<Var>) -> Var {
    checks.into_iter().reduce(|a, b| a & b).expect("a window has an axis")
}
