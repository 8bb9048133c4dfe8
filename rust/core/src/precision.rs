//! How exact this thread wants its float32 products to be.

use std::cell::Cell;

use burnish_ir::Precision;

#[derive(Clone, Copy, PartialEq)]
pub struct Precisions {
    pub matmul: Precision,
    pub conv: Precision,
}

thread_local! {
    static CURRENT: Cell<Precisions> =
        const { Cell::new(Precisions { matmul: Precision::Highest, conv: Precision::Tf32 }) };
}

pub fn current() -> Precisions {
    CURRENT.get()
}

pub fn set(precisions: Precisions) {
    CURRENT.set(precisions);
}
