//! Our kernels, Burn's and the vendor's routines, bound to memory.

use std::sync::Arc;

use cubecl_common::bytes::Bytes;
use cubecl_core::InfoBuilder;
use cubecl_core::prelude::{Client, CubeCount};
use cubecl_core::server::{Handle, KernelArguments, MetadataBindingInfo};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::burn::BurnKernel;
use crate::code::{Binding, Body, GRID_WIDTH, Kernel, Source, Variant, VariantKey};
use crate::device::{Gpu, Outcome};
use crate::memory::{ALIGNMENT, Block};
use crate::native::{OPERAND_ALIGNMENT, Pin, Routine};

/// A block of at least this size is bound from near the operand, so that offsets stay small.
const HUGE: usize = 1 << 30;

/// A block, and an offset in elements that adds to those of the operands in it.
pub type Place<'a> = (&'a Block, isize);

pub enum Step {
    Kernel(Kernel),
    Burn(BurnStep),
    Library(LibraryStep),
}

pub struct BurnStep {
    pub kernel: BurnKernel,
    pub bindings: Vec<Binding>,
    pub work: usize,
}

pub struct LibraryStep {
    pub routine: Arc<dyn Routine>,
    pub bindings: Vec<Binding>,
}

impl Step {
    pub fn bindings(&self) -> &[Binding] {
        match self {
            Step::Kernel(Kernel { bindings, .. })
            | Step::Burn(BurnStep { bindings, .. })
            | Step::Library(LibraryStep { bindings, .. }) => bindings,
        }
    }

    /// Those of a vendor's routine are not known.
    pub fn groups(&self) -> usize {
        match self {
            Step::Kernel(kernel) => kernel.groups,
            Step::Burn(step) => {
                step.kernel.launch.grid.iter().map(|&count| count as usize).product()
            }
            Step::Library(_) => 0,
        }
    }

    pub fn work(&self) -> usize {
        match self {
            Step::Kernel(Kernel { work, .. }) | Step::Burn(BurnStep { work, .. }) => *work,
            Step::Library(_) => 0,
        }
    }

    pub fn bind<'a>(&self, find: impl Fn(Source) -> Place<'a>) -> Launch {
        let from_first = |binding: &Binding| {
            let place @ (block, offset) = find(binding.source);
            check_bounds(binding, place);
            let start = (offset + binding.offset) as usize * binding.element_size;
            assert!(start.is_multiple_of(OPERAND_ALIGNMENT));
            block.handle.clone().offset_start(start as u64)
        };
        match self {
            Step::Kernel(kernel) => Launch::Kernel(Call::new(kernel, &find)),
            Step::Burn(BurnStep { kernel: BurnKernel { variant, launch }, bindings, work }) => {
                let buffer = |&at: &usize| (from_first(&bindings[at]), bindings[at].written);
                let [x, y, z] = launch.grid;
                Launch::Kernel(Call {
                    variant: variant.clone(),
                    buffers: launch.buffers.iter().map(buffer).collect(),
                    info: copy_of(&launch.info),
                    grid: CubeCount::Static(x, y, z),
                    work: *work,
                })
            }
            Step::Library(LibraryStep { routine, bindings }) => {
                Launch::Library(routine.clone(), bindings.iter().map(from_first).collect())
            }
        }
    }
}

fn copy_of(info: &MetadataBindingInfo) -> MetadataBindingInfo {
    MetadataBindingInfo::new(info.data.clone(), info.dynamic_metadata_offset)
}

fn check_bounds(binding: &Binding, (block, offset): Place) {
    let (lowest, end) = (offset + binding.span.0, offset + binding.span.1);
    assert!(lowest >= 0 && end as usize * binding.element_size <= block.size);
}

#[allow(clippy::large_enum_variant, reason = "nearly all are kernels")]
pub enum Launch {
    Kernel(Call),
    Library(Arc<dyn Routine>, Vec<Handle>),
}

impl Launch {
    pub fn call(&self) -> Option<&Call> {
        if let Launch::Kernel(call) = self { Some(call) } else { None }
    }

    /// Queues them all. A graph that has captured them has to keep what this gives.
    pub fn queue(launches: &[Launch], gpu: &Gpu, client: &Client) -> Outcome<Vec<Pin>> {
        let mut pins = Vec::new();
        for launch in launches {
            match launch {
                Launch::Kernel(call) => {
                    gpu.submissions.admit(client, call.work)?;
                    call.launch(client)?;
                }
                Launch::Library(routine, buffers) => {
                    // SAFETY: `bind` has checked the buffers against the step's operands.
                    pins.extend(unsafe { routine.launch(client, buffers)? })
                }
            }
        }
        Ok(pins)
    }
}

pub struct Call {
    pub variant: Variant,
    /// Each buffer, and whether the kernel writes it.
    pub buffers: SmallVec<[(Handle, bool); 8]>,
    info: MetadataBindingInfo,
    grid: CubeCount,
    pub work: usize,
}

impl Call {
    pub fn new<'a>(kernel: &Kernel, find: impl Fn(Source) -> Place<'a>) -> Call {
        let places: SmallVec<[Place; 8]> = kernel.bindings.iter().map(|b| find(b.source)).collect();
        let (mut aliases, mut unpacked) = (SmallVec::new(), SmallVec::new());
        let mut buffers: SmallVec<_> = SmallVec::new();
        let mut parameters = kernel.parameters.clone();
        let is_aligned = |binding: &Binding, offset: isize| {
            (offset + binding.offset).unsigned_abs().is_multiple_of(binding.run)
        };
        // For each block: its first binding, the lowest element of any, whether any writes, and
        // whether all can move runs of one length.
        let mut uses = FxHashMap::default();
        for (index, (binding, (block, offset))) in kernel.bindings.iter().zip(&places).enumerate() {
            let (earliest, lowest, written, agree) =
                uses.entry(block.id).or_insert((index, isize::MAX, false, true));
            *agree &= binding.run == kernel.bindings[*earliest].run && is_aligned(binding, *offset);
            (*lowest, *written) =
                ((*lowest).min(offset + binding.span.0), *written | binding.written);
        }
        for (index, (binding, &(block, offset))) in kernel.bindings.iter().zip(&places).enumerate()
        {
            check_bounds(binding, (block, offset));
            // Bindings of a block that is written share one pointer.
            let (earliest, shared_lowest, written, agree) = uses[&block.id];
            if binding.run > 1 && !(if written { agree } else { is_aligned(binding, offset) }) {
                unpacked.push(index as u16);
            }
            let lowest = if written { shared_lowest } else { offset + binding.span.0 };
            let skipped = match block.size >= HUGE {
                true => lowest as usize * binding.element_size / ALIGNMENT * ALIGNMENT,
                false => 0,
            };
            let first = offset + binding.offset - (skipped / binding.element_size) as isize;
            parameters[binding.parameter] = first as u32;
            if kernel.wide {
                parameters[binding.parameter + 1] = (first >> 32) as u32;
            }

            match written && earliest < index {
                true => aliases.push((index as u16, earliest as u16)),
                false => buffers.push((block.handle.clone().offset_start(skipped as u64), written)),
            }
        }
        let key = VariantKey { hash: kernel.hash, aliases, unpacked };
        let (mut info, addresses) = (InfoBuilder::default(), kernel.code.addresses());
        parameters.into_iter().for_each(|parameter| info.scalars.push(parameter));
        // CubeCL passes each buffer's length, which no kernel of ours reads.
        buffers.iter().for_each(|_| info.metadata.register_buffer(0, addresses));
        let (columns, rows) = (kernel.groups.min(GRID_WIDTH), kernel.groups.div_ceil(GRID_WIDTH));
        Call {
            variant: Variant { body: Body::Own(kernel.code.clone()), key },
            buffers,
            info: info.finish(addresses),
            grid: CubeCount::Static(columns as u32, rows as u32, 1),
            work: kernel.work,
        }
    }

    /// The same kernel with nothing to do, on `spare` in place of each buffer.
    pub fn idle(&self, client: &Client, spare: &Handle) -> Call {
        let mut info = copy_of(&self.info);
        let grid = match self.variant.body {
            Body::Own(_) => {
                info.data.fill(0);
                CubeCount::Static(1, 1, 1)
            }
            // CubeCL would drop a launch that it knows to have no groups before it compiles it.
            Body::Burn { .. } => {
                CubeCount::Dynamic(client.create(Bytes::from_bytes_vec(vec![0; 12])).binding())
            }
        };
        let buffers = self.buffers.iter().map(|_| (spare.clone(), true)).collect();
        Call { variant: self.variant.clone(), buffers, info, grid, work: 0 }
    }

    /// Queues it, and says whether that worked. CubeCL itself only marks the buffers.
    pub fn launch(&self, client: &Client) -> Outcome<()> {
        let buffers = self.buffers.iter().map(|(handle, _)| handle.clone().binding()).collect();
        let arguments = KernelArguments::new().with_buffers(buffers).with_info(copy_of(&self.info));
        client.launch(Box::new(self.variant.clone()), self.grid.clone(), arguments);
        client.check(self.buffers.iter().filter(|buffer| buffer.1).map(|buffer| &buffer.0))
    }
}
