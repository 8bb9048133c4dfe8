//! Views, and the copies that put tensors together.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::{agree_beside, ensure};
use crate::{DType, Dims, Size, Sizes, Strides, Type, Typed, Types, serial};

/// Another arrangement of the same elements.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[serde(bound(serialize = "S: Serialize", deserialize = "S: Deserialize<'de>"))]
pub enum View<S = usize> {
    Reshape,
    /// Stretches axes of size 1. The rank stays.
    Broadcast,
    Permute(#[serde(with = "serial::list")] Dims),
    Slice(#[serde(with = "serial::shared")] Arc<Region<S>>),
    /// The same bits as the result's dtype, which has the same size.
    Bitcast,
}

impl<S> View<S> {
    pub fn map<T, E>(&self, f: impl FnMut(&S) -> Result<T, E>) -> Result<View<T>, E> {
        Ok(match self {
            View::Reshape => View::Reshape,
            View::Broadcast => View::Broadcast,
            View::Permute(axes) => View::Permute(axes.clone()),
            View::Slice(region) => View::Slice(region.map(f)?.into()),
            View::Bitcast => View::Bitcast,
        })
    }
}

impl View<Size> {
    #[inline]
    pub(super) fn infer(&self, x: Typed, asked: Option<Typed>) -> Option<Types> {
        let rank = x.rank();
        ensure!(match self {
            View::Reshape => x.shape.iter().product::<usize>() == asked?.shape.iter().product(),
            View::Broadcast => {
                let stretches = |(&from, &to): (&usize, &usize)| from == to || from == 1;
                asked?.rank() == rank && x.shape.iter().zip(asked?.shape).all(stretches)
            }
            View::Slice(region) => region.lies_in(asked?.shape, x.shape),
            View::Permute(axes) => {
                ensure!(axes.len() == rank && (0..rank).all(|axis| axes.contains(&axis)));
                return Type::only(x.dtype, &axes.iter().map(|&it| x.sizes[it]).collect::<Sizes>());
            }
            View::Bitcast => {
                let dtype = asked?.dtype;
                ensure!(dtype.size() == x.dtype.size() && ![dtype, x.dtype].contains(&DType::Bool));
                return Type::only(dtype, x.sizes);
            }
        });
        Type::only(x.dtype, asked?.sizes)
    }
}

/// Where a slice starts on each axis and how it steps. Its sizes come from the other side's shape.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(bound(serialize = "S: Serialize", deserialize = "S: Deserialize<'de>"))]
pub struct Region<S = usize> {
    #[serde(with = "serial::list")]
    pub starts: SmallVec<[S; 4]>,
    #[serde(with = "serial::list")]
    pub steps: Strides,
}

impl<S> Region<S> {
    pub fn map<T, E>(&self, f: impl FnMut(&S) -> Result<T, E>) -> Result<Region<T>, E> {
        let starts = self.starts.iter().map(f).collect::<Result<_, _>>()?;
        Ok(Region { starts, steps: self.steps.clone() })
    }
}

impl<S: Copy + From<usize>> Region<S> {
    /// Starts at `start` on `axis`, at 0 on the others, and skips nothing.
    pub fn along(rank: usize, axis: usize, start: S) -> Region<S> {
        let starts = (0..rank).map(|a| if a == axis { start } else { 0.into() }).collect();
        Region { starts, steps: Strides::from_elem(1, rank) }
    }
}

impl Region {
    /// The axis along which it takes a run of positions, if its sizes `shape` are those of `whole`
    /// on all the others, and it takes everything in order.
    pub fn only_cut(&self, shape: &[usize], whole: &[usize]) -> Option<usize> {
        let mut cut = (0..whole.len()).filter(|&axis| shape[axis] != whole[axis]);
        let in_order = self.steps.iter().zip(shape).all(|(&step, &size)| step == 1 || size == 1);
        cut.next().filter(|_| cut.next().is_none() && in_order)
    }
}

impl Region<Size> {
    pub fn fixed(&self) -> Region {
        let starts = self.starts.iter().map(|start| start.fixed()).collect();
        Region { starts, steps: self.steps.clone() }
    }

    fn lies_in(&self, part: &[usize], whole: &[usize]) -> bool {
        let Region { starts, steps } = self;
        let fits = |at: usize| {
            let first = i128::from(starts[at].example());
            let last = first + (part[at] as i128 - 1) * steps[at] as i128;
            steps[at] != 0 && [first, last].iter().all(|end| (0..whole[at] as i128).contains(end))
        };
        [starts.len(), steps.len(), part.len()] == [whole.len(); 3]
            && (part.contains(&0) || (0..whole.len()).all(fits))
    }
}

pub(super) fn infer_update(region: &Region<Size>, inputs: &[Typed]) -> Option<Types> {
    let &[x, new] = inputs else { return None };
    ensure!(new.dtype == x.dtype && region.lies_in(new.shape, x.shape));
    x.kept()
}

pub(super) fn infer_concat(axis: usize, inputs: &[Typed]) -> Option<Types> {
    let first = inputs.first()?;
    ensure!(
        inputs.iter().all(|x| x.dtype == first.dtype && agree_beside(axis, x.shape, first.shape))
    );
    let mut sizes = Sizes::from_slice(first.sizes);
    sizes[axis] = inputs.iter().fold(Size::ZERO, |total, x| total + x.sizes[axis]);
    Type::only(first.dtype, &sizes)
}
