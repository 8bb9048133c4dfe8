//! Which axes of a function's arguments are free: those that it has seen change.

use std::hash::{DefaultHasher, Hash, Hasher};

use burnish_ir::{Dims, Result};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::{Tensor, Value};

/// Past this many families, it starts afresh.
const MAX_FAMILIES: usize = 256;

/// By family: the calls whose arguments have the same ranks, dtypes and devices.
#[derive(Default)]
pub struct FreeAxes(Mutex<FxHashMap<u64, Vec<Argument>>>);

/// `free` and `fixed` have a bit for each axis.
struct Argument {
    /// In the last call that was proved.
    shape: Dims,
    free: u32,
    /// Those whose sizes the function needs to know.
    fixed: u32,
}

type Values = SmallVec<[Value; 4]>;

/// The values of `args`, and the hash of their family.
fn family(args: &[Tensor]) -> Result<(Values, u64)> {
    let values = args.iter().map(Tensor::stored).collect::<Result<Values>>()?;
    let mut hasher = DefaultHasher::new();
    values.iter().for_each(|x| (x.rank(), x.dtype, x.device).hash(&mut hasher));
    super::in_transform().hash(&mut hasher);
    Ok((values, hasher.finish()))
}

impl FreeAxes {
    /// A hash of the types of `args`, but for their free sizes.
    pub fn key(&self, args: &[Tensor]) -> Result<u64> {
        let ((values, family), mut hasher) = (family(args)?, DefaultHasher::new());
        family.hash(&mut hasher);
        let families = self.0.lock();
        let known = families.get(&family);
        for (at, x) in values.iter().enumerate() {
            let free = known.and_then(|known| known.get(at)).map_or(0, |it| it.free);
            for (axis, &size) in x.shape().iter().enumerate() {
                hasher.write_usize(if free >> axis & 1 == 1 { usize::MAX } else { size });
            }
        }
        Ok(hasher.finish())
    }

    /// For each of `args`, a bit for each axis that a trace of this call should leave free.
    pub fn wanted(&self, args: &[Tensor]) -> Result<Vec<u32>> {
        let ((values, family), families) = (family(args)?, self.0.lock());
        let Some(known) = families.get(&family).filter(|_| !super::in_transform()) else {
            return Ok(vec![0; args.len()]);
        };
        let wanted = |(x, known): (&Value, &Argument)| {
            let sizes = x.shape().iter().zip(&known.shape).enumerate();
            let changed = sizes.map(|(axis, (now, then))| u32::from(now != then) << axis);
            (known.free | changed.sum::<u32>()) & !known.fixed
        };
        Ok(values.iter().zip(known).map(wanted).collect())
    }

    /// Notes a proved call whose trace was to leave `wanted` free, and had to fix `fixed`.
    pub fn settle(&self, args: &[Tensor], wanted: &[u32], fixed: &[u32]) -> Result<()> {
        let ((values, family), mut families) = (family(args)?, self.0.lock());
        if families.len() >= MAX_FAMILIES {
            families.clear();
        }
        let known = families.entry(family).or_default();
        known.resize_with(values.len(), || Argument { shape: Dims::new(), free: 0, fixed: 0 });
        for (((known, x), wanted), fixed) in known.iter_mut().zip(&values).zip(wanted).zip(fixed) {
            known.shape = x.shape().into();
            known.fixed |= fixed;
            known.free = (known.free | wanted) & !known.fixed;
        }
        Ok(())
    }
}
