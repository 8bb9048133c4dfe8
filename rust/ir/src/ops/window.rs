//! What convolution and pooling share.

use serde::{Deserialize, Serialize};

use crate::{Dims, Result, Size, Sizes, Tuple, bail, serial};

/// A window that slides over the spatial axes of `(batch, channels, spatial..)`. Output `o` reads
/// input `o * stride + tap * dilation - padding`; how far it slides follows from the shapes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Window {
    #[serde(with = "serial::list")]
    pub size: Dims,
    #[serde(with = "serial::list")]
    pub stride: Dims,
    #[serde(with = "serial::list")]
    pub dilation: Dims,
    /// Before the first element.
    #[serde(with = "serial::list")]
    pub padding: Dims,
}

impl Window {
    /// Far beyond any real window, and small enough that offsets cannot overflow.
    pub const MAX_SETTING: usize = 1 << 20;

    /// The output's spatial sizes, with `after` as the padding at the far end. With `ceil`, a last
    /// window that hangs over the end counts, unless it would start in the padding.
    pub fn output_sizes(&self, shape: &[Size], after: &[usize], ceil: bool) -> Result<Sizes> {
        let size = |d: usize| {
            let (input, stride) = (shape[2 + d], self.stride[d]);
            let reach = self.size[d].saturating_sub(1).saturating_mul(self.dilation[d]) + 1;
            let margin = self.padding[d] + after[d] + if ceil { stride - 1 } else { 0 };
            if self.size[d] == 0 || input < reach.saturating_sub(margin).max(1) {
                bail!(
                    Shape,
                    "a window of {} with dilation {} does not fit an input of {} with padding {}",
                    Tuple(&self.size), Tuple(&self.dilation), Tuple(&shape[2..]),
                    Tuple(&self.padding);
                    shape = shape, window = &self.size
                );
            }
            let count = (input + margin - reach) / stride + 1;
            Ok(if ceil { count.min((input + self.padding[d]).div_ceil(stride)) } else { count })
        };
        (0..self.size.len()).map(size).collect()
    }

    /// Whether it suits tensors of these shapes, as far as convolution and pooling agree.
    pub(super) fn slides(&self, large: &[usize], small: &[usize]) -> bool {
        let axes = self.size.len();
        let within = |list: &[usize], least| {
            list.len() == axes && list.iter().all(|n| (least..=Window::MAX_SETTING).contains(n))
        };
        (1..=3).contains(&axes)
            && [large.len(), small.len()] == [axes + 2; 2]
            && large[0] == small[0]
            && within(&self.stride, 1)
            && within(&self.dilation, 1)
            && within(&self.padding, 0)
    }
}
