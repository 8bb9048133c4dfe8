//! Our kernels and the vendor's routines, bound to memory.

use std::sync::Arc;

use cubecl_core::InfoBuilder;
use cubecl_core::prelude::{Client, CubeCount};
use cubecl_core::server::{Handle, KernelArguments, MetadataBindingInfo};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::code::{Binding, GRID_WIDTH, Kernel, Source, Variant, VariantKey};
use crate::device::{Gpu, Outcome};
use crate::memory::{ALIGNMENT, Block};
use crate::native::{OPERAND_ALIGNMENT, Pin, Routine};

/// A block of at least this size is bound from near the operand, so that offsets stay small.
const HUGE: usize = 1 << 30;

/// A block, and an offset in elements that adds to those of the operands in it.
pub type Place<'a> = (&'a Block, isize);

pub enum Step {
    Kernel(Kernel),
    Library(LibraryStep),
}

pub struct LibraryStep {
    pub routine: Arc<dyn Routine>,
    pub bindings: Vec<Binding>,
}

impl Step {
    pub fn bindings(&self) -> &[Binding] {
        match self {
            Step::Kernel(Kernel { bindings, .. }) | Step::Library(LibraryStep { bindings, .. }) => {
                bindings
            }
        }
    }

    /// The groups of one of our own kernels.
    pub fn groups(&self) -> usize {
        if let Step::Kernel(kernel) = self { kernel.groups } else { 0 }
    }

    pub fn work(&self) -> usize {
        if let Step::Kernel(kernel) = self { kernel.work } else { 0 }
    }

    pub fn bind<'a>(&self, find: impl Fn(Source) -> Place<'a>) -> Launch {
        match self {
            Step::Kernel(kernel) => Launch::Kernel(Call::new(kernel, find)),
            Step::Library(LibraryStep { routine, bindings }) => {
                let buffer = |binding: &Binding| {
                    let place @ (block, offset) = find(binding.source);
                    check_bounds(binding, place);
                    let start = (offset + binding.offset) as usize * binding.element_size;
                    assert!(start.is_multiple_of(OPERAND_ALIGNMENT));
                    block.handle.clone().offset_start(start as u64)
                };
                Launch::Library(routine.clone(), bindings.iter().map(buffer).collect())
            }
        }
    }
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
    parameters: Vec<u32>,
    pub groups: usize,
    pub work: usize,
}

impl Call {
    pub fn new<'a>(kernel: &Kernel, find: impl Fn(Source) -> Place<'a>) -> Call {
        let places: SmallVec<[Place; 8]> = kernel.bindings.iter().map(|b| find(b.source)).collect();
        let (mut aliases, mut unpacked) = (SmallVec::new(), SmallVec::new());
        let mut buffers = SmallVec::new();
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
        Call {
            variant: Variant { code: kernel.code.clone(), key },
            buffers,
            parameters,
            groups: kernel.groups,
            work: kernel.work,
        }
    }

    /// The same kernel with nothing to do, on `spare` in place of each buffer.
    pub fn idle(&self, spare: &Handle) -> Call {
        Call {
            variant: self.variant.clone(),
            buffers: self.buffers.iter().map(|_| (spare.clone(), true)).collect(),
            parameters: vec![0; self.parameters.len()],
            groups: 1,
            work: 0,
        }
    }

    fn info(&self) -> MetadataBindingInfo {
        let (mut info, addresses) = (InfoBuilder::default(), self.variant.addresses());
        self.parameters.iter().for_each(|&parameter| info.scalars.push(parameter));
        // CubeCL passes each buffer's length, which no kernel of ours reads.
        self.buffers.iter().for_each(|_| info.metadata.register_buffer(0, addresses));
        info.finish(addresses)
    }

    /// Queues it, and says whether that worked. CubeCL itself only marks the buffers.
    pub fn launch(&self, client: &Client) -> Outcome<()> {
        let buffers = self.buffers.iter().map(|(handle, _)| handle.clone().binding()).collect();
        let arguments = KernelArguments::new().with_buffers(buffers).with_info(self.info());
        let (columns, rows) = (self.groups.min(GRID_WIDTH), self.groups.div_ceil(GRID_WIDTH));
        let grid = CubeCount::Static(columns as u32, rows as u32, 1);
        client.launch(Box::new(self.variant.clone()), grid, arguments);
        client.check(self.buffers.iter().filter(|buffer| buffer.1).map(|buffer| &buffer.0))
    }
}
