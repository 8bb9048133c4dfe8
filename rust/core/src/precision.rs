//! How exact this thread wants its products to be.

use std::cell::Cell;

use burnish_ir::{DType, Precision, Result};

use crate::Value;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Precisions {
    pub matmul: Precision,
    pub conv: Precision,
    /// Whether a quantized layer may round its input to 8 bits.
    pub rounds_quantized: bool,
    /// The half dtype that products convert their factors to.
    pub autocast: Option<DType>,
}

thread_local! {
    static CURRENT: Cell<Precisions> = const {
        Cell::new(Precisions {
            matmul: Precision::Highest,
            conv: Precision::Tf32,
            rounds_quantized: true,
            autocast: None,
        })
    };
}

pub fn current() -> Precisions {
    CURRENT.get()
}

/// A factor of a product, as `autocast` has it. Float64 is left alone.
pub(crate) fn factor(x: &Value) -> Result<Value> {
    x.cast(current().autocast.filter(|_| x.dtype.widened() == DType::F32).unwrap_or(x.dtype))
}

/// The dtype in which a norm or a loss of `dtype` is returned.
pub(crate) fn sensitive(dtype: DType) -> DType {
    if current().autocast.is_some() { dtype.widened() } else { dtype }
}

pub fn set(precisions: Precisions) {
    CURRENT.set(precisions);
}
