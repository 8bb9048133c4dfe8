//! Serializing what serde has no form for here. Each module is for a field's `#[serde(with)]`.

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{Axes, DType, Scheme};

pub mod list {
    use smallvec::{Array, SmallVec};

    use super::*;

    pub fn serialize<A: Array<Item: Serialize>, S: Serializer>(
        list: &SmallVec<A>,
        to: S,
    ) -> Result<S::Ok, S::Error> {
        list[..].serialize(to)
    }

    pub fn deserialize<'a, A: Array<Item: Deserialize<'a>>, D: Deserializer<'a>>(
        from: D,
    ) -> Result<SmallVec<A>, D::Error> {
        Vec::deserialize(from).map(SmallVec::from_vec)
    }
}

pub mod shared {
    use std::sync::Arc;

    use super::*;

    pub fn serialize<T: Serialize, S: Serializer>(it: &Arc<T>, to: S) -> Result<S::Ok, S::Error> {
        T::serialize(it, to)
    }

    pub fn deserialize<'a, T: Deserialize<'a>, D: Deserializer<'a>>(
        from: D,
    ) -> Result<Arc<T>, D::Error> {
        T::deserialize(from).map(Arc::new)
    }
}

/// Serializes a type as another, which `$read` may refuse.
macro_rules! by_way_of {
    ($($kind:ty: $other:ty, $write:expr, $read:expr;)+) => {$(
        impl Serialize for $kind {
            fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
                $write(*self).serialize(to)
            }
        }

        impl<'a> Deserialize<'a> for $kind {
            fn deserialize<D: Deserializer<'a>>(from: D) -> Result<$kind, D::Error> {
                let given = <$other>::deserialize(from)?;
                $read(&given).ok_or_else(|| D::Error::custom(format!("{given:?} is unknown")))
            }
        }
    )+};
}

by_way_of! {
    DType: String, DType::name, DType::from_name;
    Scheme: String, Scheme::name, |name: &str| name.parse().ok();
    Axes: Vec<usize>, |axes: Axes| axes.iter().collect::<Vec<_>>(), |axes: &[usize]| {
        axes.iter().all(|&axis| axis < crate::MAX_RANK).then(|| axes.iter().copied().collect())
    };
    FloatBits: f64, FloatBits::get, |&value| Some(FloatBits::new(value));
}

/// A float that is compared and hashed by its bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FloatBits(u64);

impl FloatBits {
    pub fn new(value: f64) -> FloatBits {
        FloatBits(value.to_bits())
    }

    pub fn get(self) -> f64 {
        f64::from_bits(self.0)
    }
}
