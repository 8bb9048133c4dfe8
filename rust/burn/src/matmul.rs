//! Burn's matmuls, with the settings that its own autotuner tries.

use cubecl::prelude::{Client, TensorBinding};
use cubek_matmul::definition::MatmulElems;
use cubek_matmul::multi_level::BatchMatmulRoutine;
use cubek_matmul::multi_level::components::global::read::async_full_cyclic::AsyncFullCyclicLoading;
use cubek_matmul::multi_level::routines::batch::double_unit::DoubleUnitAlgorithm;
use cubek_matmul::multi_level::routines::batch::launch::launch_ref;
use cubek_matmul::multi_level::routines::batch::ordered_double_buffering::{
    OrderedDoubleBufferingAlgorithm, OrderedSelectionArgs,
};
use cubek_matmul::multi_level::routines::batch::simple::{SimpleAlgorithm, SimpleArgs};
use cubek_matmul::multi_level::routines::batch::simple_unit::SimpleUnitAlgorithm;
use cubek_matmul::multi_level::tile::{ColMajorTilingOrder, RowMajorTilingOrder};
use cubek_matmul::routine::BlueprintStrategy;
use cubek_std::InputBinding;

use crate::Strategy;

type AsyncAlgorithm = SimpleAlgorithm<
    AsyncFullCyclicLoading<ColMajorTilingOrder>,
    AsyncFullCyclicLoading<RowMajorTilingOrder>,
>;

pub fn launch(
    client: &Client,
    tensors: [TensorBinding; 3],
    elements: MatmulElems,
    strategy: Strategy,
) -> Option<()> {
    let (job, tile_matmul) = (Job { client, tensors, elements }, strategy.tile());
    let simple = SimpleArgs { tile_matmul, multi_rows: true };
    match strategy {
        Strategy::AsyncMma => job.run::<AsyncAlgorithm>(simple),
        Strategy::Mma | Strategy::Cmma => job.run::<SimpleAlgorithm>(simple),
        Strategy::OrderedCmma => job.run::<OrderedDoubleBufferingAlgorithm>(OrderedSelectionArgs {
            tile_matmul,
            partition_k: Some(2),
            row_count: Some(8),
            rows_per_plane: Some(2),
        }),
        Strategy::Unit => job.run::<SimpleUnitAlgorithm>(Default::default()),
        Strategy::DoubleUnit => job.run::<DoubleUnitAlgorithm>(Default::default()),
    }
}

struct Job<'a> {
    client: &'a Client,
    tensors: [TensorBinding; 3],
    elements: MatmulElems,
}

impl Job<'_> {
    /// Burn's own entry point would link in every one of its routines.
    fn run<A: BatchMatmulRoutine<()>>(self, settings: A::Strategy) -> Option<()> {
        let Job { client, tensors: [lhs, rhs, out], mut elements } = self;
        let lhs = InputBinding::new(lhs, elements.lhs_global);
        let rhs = InputBinding::new(rhs, elements.rhs_global);
        let settings = BlueprintStrategy::Inferred(settings);
        launch_ref::<A>(client, lhs, rhs, out, &settings, &mut elements).ok()
    }
}
