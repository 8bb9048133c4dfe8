//! The pooling functions of `burnish.nn.functional`, which take PyTorch's arguments.

use burnish_core::ops::{self, PoolOptions};
use pyo3::prelude::*;

use crate::arguments::{Ints, Object, value};
use crate::tensor::{PyTensor, make};

/// Each row is the two names, the number of spatial axes, their names, and for the examples, a
/// shape of 8 elements and the two results.
macro_rules! poolings {
    ($($max:ident $avg:ident $axes:literal $spatial:literal $shape:literal $maxima:literal $means:literal;)+) => {
        $(#[doc = concat!(
            "The maximum of each window of `(batch, channels, ", $spatial, ")`.\n\n",
            "The batch axis may be left out. NaN wins, and a tie goes to the first.\n\n",
            ">>> nn.functional.", stringify!($max), "(bn.arange(8.0).reshape(", $shape, "), 2).tolist()\n",
            $maxima
        )]
        #[pyfunction]
        #[pyo3(
            signature = (input, kernel_size, stride = None, padding = Ints::one(0),
                dilation = Ints::one(1), ceil_mode = false),
            text_signature = "(input, kernel_size, stride=None, padding=0, dilation=1, \
                ceil_mode=False)"
        )]
        fn $max(
            input: &Object,
            kernel_size: Ints,
            stride: Option<Ints>,
            padding: Ints,
            dilation: Ints,
            ceil_mode: bool,
        ) -> PyResult<PyTensor> {
            let (size, stride) = (&kernel_size, stride.as_deref());
            let options =
                PoolOptions { size, stride, padding: &padding, dilation: &dilation, ceil_mode };
            make(stringify!($max), || Ok(ops::max_pool($axes, &value(input)?, &options)?))
        }

        #[doc = concat!(
            "The mean of each window of `(batch, channels, ", $spatial, ")`.\n\n",
            ">>> nn.functional.", stringify!($avg), "(bn.arange(8.0).reshape(", $shape, "), 2).tolist()\n",
            $means
        )]
        #[pyfunction]
        #[pyo3(
            signature = (input, kernel_size, stride = None, padding = Ints::one(0),
                ceil_mode = false, count_include_pad = true),
            text_signature = "(input, kernel_size, stride=None, padding=0, ceil_mode=False, \
                count_include_pad=True)"
        )]
        fn $avg(
            input: &Object,
            kernel_size: Ints,
            stride: Option<Ints>,
            padding: Ints,
            ceil_mode: bool,
            count_include_pad: bool,
        ) -> PyResult<PyTensor> {
            let (size, stride) = (&kernel_size, stride.as_deref());
            let options = PoolOptions { size, stride, padding: &padding, dilation: &[1], ceil_mode };
            make(stringify!($avg), || {
                Ok(ops::avg_pool($axes, &value(input)?, &options, count_include_pad)?)
            })
        })+

        pub fn register(m: &Bound<'_, PyModule>) -> PyResult<()> {
            crate::export!(m: $($max $avg)+);
            Ok(())
        }
    };
}

poolings! {
    max_pool1d avg_pool1d 1 "length" "1, 8" "[[1.0, 3.0, 5.0, 7.0]]" "[[0.5, 2.5, 4.5, 6.5]]";
    max_pool2d avg_pool2d 2 "height, width" "1, 2, 4" "[[[5.0, 7.0]]]" "[[[2.5, 4.5]]]";
    max_pool3d avg_pool3d 3 "depth, height, width" "1, 2, 2, 2" "[[[[7.0]]]]" "[[[[3.5]]]]";
}
