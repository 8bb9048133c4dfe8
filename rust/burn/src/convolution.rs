//! Burn's convolutions: as a product on tensor cores in all three directions, or the direct sum.

use cubecl::prelude::{Client, TensorBinding};
use cubek_convolution::{
    AcceleratedTileKind, ConvAlgorithm, ConvolutionArgs, ConvolutionInputs, DirectTensors,
    launch_direct, launch_ref,
};
use cubek_matmul::definition::MatmulElems;
use cubek_std::InputBinding;

use crate::Strategy;

/// Which operand is computed from which two.
#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    /// From the input and the weight.
    Forward,
    /// From the output's gradient and the weight.
    InputGrad,
    /// From the input and the output's gradient.
    WeightGrad,
}

pub struct Convolution {
    pub direction: Direction,
    pub stride: [usize; 2],
    pub padding: [usize; 2],
    pub dilation: [usize; 2],
    pub groups: usize,
}

impl Convolution {
    pub(crate) fn launch(
        &self,
        client: &Client,
        [a, b, out]: [TensorBinding; 3],
        elements: MatmulElems,
        strategy: Strategy,
    ) -> Option<()> {
        let &Convolution { direction, stride, padding, dilation, groups } = self;
        let (window, element) =
            (ConvolutionArgs { stride, padding, dilation }, elements.lhs_global);
        let tile_kind = match strategy {
            Strategy::Mma => AcceleratedTileKind::Mma,
            Strategy::Cmma => AcceleratedTileKind::Cmma,
            // It sums in the dtype of its operands.
            Strategy::Unit if direction == Direction::Forward && element.size() == 4 => {
                let tensors = DirectTensors { input: a, weight: b, bias: None, out };
                return launch_direct(client, tensors, window, groups, element).ok();
            }
            _ => return None,
        };
        // Burn's backend keeps these from its kernels, which do not check for them.
        if groups > 1 || direction == Direction::InputGrad && stride != [1, 1] {
            return None;
        }
        let [a, b] = [a, b].map(|tensor| InputBinding::new(tensor, element));
        let inputs = match direction {
            Direction::Forward => {
                ConvolutionInputs::Forward { input: a, weight: b, bias: None, out }
            }
            Direction::InputGrad => {
                ConvolutionInputs::BackwardData { out_grad: a, weights: b, in_grad: out }
            }
            Direction::WeightGrad => {
                ConvolutionInputs::BackwardWeight { input: a, out_grad: b, weight_grad: out }
            }
        };
        let algorithm = ConvAlgorithm::SimpleSyncCyclic;
        let strategy = cubek_convolution::Strategy::Inferred { algorithm, tile_kind };
        launch_ref(&strategy, client, inputs, window, elements).ok()
    }
}
