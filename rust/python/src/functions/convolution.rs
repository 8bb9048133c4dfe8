//! The convolutions of `burnish.nn.functional`, which take PyTorch's arguments.

use burnish_core::bail;
use burnish_core::ops::{self, ConvOptions, Padding};
use pyo3::prelude::*;

use super::layers::operands;
use crate::arguments::{Int, Ints, Object, value};
use crate::entry::Outcome;
use crate::tensor::{PyTensor, make};

#[derive(FromPyObject)]
enum PaddingArgument {
    #[pyo3(annotation = "str")]
    Name(String),
    #[pyo3(annotation = "int | tuple[int, ...]")]
    Sizes(Ints),
}

impl PaddingArgument {
    fn read(&self) -> Outcome<Padding<'_>> {
        Ok(match self {
            PaddingArgument::Sizes(sizes) => Padding::Each(sizes),
            PaddingArgument::Name(name) if name == "valid" => Padding::Each(&[0]),
            PaddingArgument::Name(name) if name == "same" => Padding::Same,
            PaddingArgument::Name(name) => {
                bail!(Argument, "expected padding to be sizes, \"valid\" or \"same\", got {name:?}")
            }
        })
    }
}

/// A convolution over the spatial axes of a weight of int8, with a scale for each output channel.
#[pyfunction]
#[pyo3(signature = (x, weight, scales, bias, stride, padding, dilation, groups, /))]
#[allow(clippy::too_many_arguments, reason = "they are a convolution's")]
fn int8_conv(
    x: &Object,
    weight: &Object,
    scales: &Object,
    bias: Option<&Object>,
    stride: Ints,
    padding: PaddingArgument,
    dilation: Ints,
    groups: Int,
) -> PyResult<PyTensor> {
    make("conv", || {
        let (padding, groups) = (padding.read()?, groups.0);
        let options = ConvOptions { stride: &stride, padding, dilation: &dilation, groups };
        let (x, weight, bias) = operands(x, weight, bias)?;
        Ok(ops::int8_conv(&x, &weight, &value(scales)?, bias.as_ref(), &options)?)
    })
}

/// Each row is the two names, the number of spatial axes, their names, and their sizes in the
/// examples: of the input, the window, and the transposed convolution's output.
macro_rules! convolutions {
    ($($name:ident $transposed:ident $axes:literal $spatial:literal $input:literal $window:literal $grown:literal;)+) => {
        $(#[doc = concat!(
            "Convolves `(batch, in, ", $spatial, ")` with a weight of `(out, in / groups, window..)`.\n\n",
            "The batch axis may be left out. `padding` may also be \"valid\" or \"same\".\n\n",
            ">>> x, weight = bn.ones((1, 2, ", $input, ")), bn.ones((4, 2, ", $window, "))\n",
            ">>> nn.functional.", stringify!($name), "(x, weight, padding=1).shape\n(1, 4, ", $input, ")"
        )]
        #[pyfunction]
        #[pyo3(
            signature = (input, weight, bias = None, stride = Ints::one(1),
                padding = PaddingArgument::Sizes(Ints::one(0)), dilation = Ints::one(1), groups = Int(1)),
            text_signature = "(input, weight, bias=None, stride=1, padding=0, dilation=1, groups=1)"
        )]
        fn $name(
            input: &Object,
            weight: &Object,
            bias: Option<&Object>,
            stride: Ints,
            padding: PaddingArgument,
            dilation: Ints,
            groups: Int,
        ) -> PyResult<PyTensor> {
            make(stringify!($name), || {
                let (padding, groups) = (padding.read()?, groups.0);
                let options = ConvOptions { stride: &stride, padding, dilation: &dilation, groups };
                let (input, weight, bias) = operands(input, weight, bias)?;
                Ok(ops::conv($axes, &input, &weight, bias.as_ref(), &options)?)
            })
        }

        #[doc = concat!(
            "The transpose of `", stringify!($name), "`, with a weight of `(in, out / groups, window..)`.\n\n",
            "`output_padding` lengthens the result at the far end of each axis.\n\n",
            ">>> x, weight = bn.ones((1, 2, ", $input, ")), bn.ones((2, 4, ", $window, "))\n",
            ">>> nn.functional.", stringify!($transposed), "(x, weight, stride=2).shape\n(1, 4, ", $grown, ")"
        )]
        #[pyfunction]
        #[pyo3(
            signature = (input, weight, bias = None, stride = Ints::one(1), padding = Ints::one(0),
                output_padding = Ints::one(0), groups = Int(1), dilation = Ints::one(1)),
            text_signature = "(input, weight, bias=None, stride=1, padding=0, output_padding=0, \
                groups=1, dilation=1)"
        )]
        #[allow(clippy::too_many_arguments, reason = "they are PyTorch's")]
        fn $transposed(
            input: &Object,
            weight: &Object,
            bias: Option<&Object>,
            stride: Ints,
            padding: Ints,
            output_padding: Ints,
            groups: Int,
            dilation: Ints,
        ) -> PyResult<PyTensor> {
            make(stringify!($transposed), || {
                let (padding, groups) = (Padding::Each(&padding), groups.0);
                let options = ConvOptions { stride: &stride, padding, dilation: &dilation, groups };
                let (input, weight, bias) = operands(input, weight, bias)?;
                Ok(ops::conv_transpose($axes, &input, &weight, bias.as_ref(), &options, &output_padding)?)
            })
        })+

        pub fn register(m: &Bound<'_, PyModule>) -> PyResult<()> {
            crate::export!(m: int8_conv $($name $transposed)+);
            Ok(())
        }
    };
}

convolutions! {
    conv1d conv_transpose1d 1 "length" "5" "3" "11";
    conv2d conv_transpose2d 2 "height, width" "5, 5" "3, 3" "11, 11";
    conv3d conv_transpose3d 3 "depth, height, width" "5, 5, 5" "3, 3, 3" "11, 11, 11";
}
