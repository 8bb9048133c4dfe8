//! Burn's kernels for matmul and convolution, from its kernel library, CubeK.
//!
//! Burn's host code picks a kernel for a shape and launches it in one go. Here that code runs once,
//! against a device that only records. The GPU backend then compiles, caches and launches what was
//! recorded as it does its own kernels, on its own memory.
//!
//! It is a crate of its own so that CubeK's generic code is compiled once.

mod convolution;
mod matmul;
mod recorder;

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use cubecl::ir::ElemType;
use cubecl::prelude::{Client, CubeCount, CubeKernel, TensorBinding};
use cubecl_server::server::MetadataBindingInfo;
use cubek_matmul::definition::{MatmulElems, MatmulGlobalElems};
use cubek_matmul::multi_level::components::tile::TileMatmulKind;
use parking_lot::Mutex;

pub use self::convolution::{Convolution, Direction};
use self::recorder::Record;

/// Each operand has to begin at a multiple of this many bytes.
pub const ALIGNMENT: usize = 16;

/// One of Burn's ways to multiply. Those on tensor cores round float32 to TF32 where there is that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Strategy {
    /// NVIDIA's `mma` instructions, after asynchronous copies.
    AsyncMma,
    Mma,
    /// Any vendor's cooperative matrices.
    Cmma,
    /// The same, with double buffering.
    OrderedCmma,
    /// No tensor cores.
    Unit,
    DoubleUnit,
}

impl Strategy {
    fn tile(self) -> TileMatmulKind {
        match self {
            Strategy::AsyncMma | Strategy::Mma => TileMatmulKind::Mma,
            _ => TileMatmulKind::Cmma,
        }
    }
}

impl fmt::Display for Strategy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Strategy::AsyncMma => "async-mma",
            Strategy::Mma => "mma",
            Strategy::Cmma => "cmma",
            Strategy::OrderedCmma => "ordered-cmma",
            Strategy::Unit => "unit",
            Strategy::DoubleUnit => "double-unit",
        })
    }
}

pub struct Operand {
    pub element: ElemType,
    pub shape: Vec<usize>,
    pub strides: Vec<usize>,
}

pub enum Operation {
    /// On a batch of matrices.
    Matmul,
    /// On two spatial axes, with the channels last in every shape.
    Convolution(Convolution),
}

/// All that a launch needs but its memory.
pub struct Launch {
    pub kernel: Arc<dyn CubeKernel>,
    pub grid: [u32; 3],
    /// The operand that each buffer is.
    pub buffers: Vec<usize>,
    pub info: MetadataBindingInfo,
}

/// Burn's kernels for one device.
pub struct Burn {
    /// The lock keeps the launches of two threads apart.
    client: Mutex<Client>,
    record: Record,
}

impl Burn {
    /// A device may have only one.
    pub fn new(device: &Client) -> Burn {
        let (mut properties, record) = (device.properties().clone(), Record::default());
        let widest = &mut properties.hardware.load_width;
        *widest = (*widest).min(8 * ALIGNMENT as u32);
        let (id, target) = (device.service_id().device, device.target_properties().clone());
        Burn { client: recorder::client(id, properties, target, record.clone()).into(), record }
    }

    /// For two factors and their result. There is none if `strategy` declines them, or would first
    /// copy one.
    pub fn launch(
        &self,
        operation: &Operation,
        operands: &[Operand; 3],
        strategy: Strategy,
    ) -> Option<Launch> {
        let client = self.client.lock();
        let tensors = operands.each_ref().map(|operand| tensor(&client, operand));
        let memory = tensors.each_ref().map(|tensor| tensor.handle.memory.id());
        let [lhs, rhs, out] = operands.each_ref().map(|operand| operand.element);
        let elements = MatmulElems::from_globals(&MatmulGlobalElems { lhs, rhs, out });
        let launched = catch_unwind(AssertUnwindSafe(|| match operation {
            Operation::Matmul => matmul::launch(&client, tensors, elements, strategy),
            Operation::Convolution(how) => how.launch(&client, tensors, elements, strategy),
        }));
        client.flush().ok()?;
        let recorded = std::mem::take(&mut *self.record.lock());
        launched.ok()??;
        let Ok([(kernel, CubeCount::Static(x, y, z), arguments)]) = <[_; 1]>::try_from(recorded)
        else {
            return None;
        };
        let buffers = arguments.memory_ids().map(|id| memory.iter().position(|it| *it == id));
        let buffers = buffers.collect::<Option<_>>()?;
        Some(Launch { kernel: kernel.into(), grid: [x, y, z], buffers, info: arguments.info })
    }
}

fn tensor(client: &Client, Operand { element, shape, strides }: &Operand) -> TensorBinding {
    let last: usize = shape.iter().zip(strides).map(|(size, stride)| (size - 1) * stride).sum();
    let handle = client.empty((last + 1) * element.size());
    // SAFETY: the handle covers every element.
    unsafe { TensorBinding::from_raw_parts(handle, strides[..].into(), shape[..].into()) }
}
