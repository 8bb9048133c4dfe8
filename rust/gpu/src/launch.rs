//! A kernel bound to memory.

use cubecl_core::InfoBuilder;
use cubecl_core::prelude::{Client, CubeCount};
use cubecl_core::server::{Handle, KernelArguments, MetadataBindingInfo};
use smallvec::SmallVec;

use crate::code::{GRID_WIDTH, Kernel, Source, Variant};
use crate::device::Outcome;
use crate::memory::{ALIGNMENT, Block};

/// A block of at least this size is bound from near the operand, so that offsets stay small.
const HUGE: usize = 1 << 30;

/// A block, and an offset in elements that adds to those of the operands in it.
pub type Place<'a> = (&'a Block, isize);

pub struct Call {
    pub variant: Variant,
    /// Each buffer, and whether the kernel writes it.
    pub buffers: SmallVec<[(Handle, bool); 8]>,
    parameters: Vec<u32>,
    pub groups: usize,
}

impl Call {
    pub fn new<'a>(kernel: &Kernel, find: impl Fn(Source) -> Place<'a>) -> Call {
        let places: SmallVec<[Place; 8]> = kernel.bindings.iter().map(|b| find(b.source)).collect();
        let (mut aliases, mut buffers) = (SmallVec::new(), SmallVec::new());
        let mut parameters = kernel.parameters.clone();
        for (index, (binding, &(block, offset))) in kernel.bindings.iter().zip(&places).enumerate()
        {
            let (lowest, end) = (offset + binding.span.0, offset + binding.span.1);
            assert!(lowest >= 0 && end as usize * binding.element_size <= block.size);
            let skipped = match block.size >= HUGE {
                true => lowest as usize * binding.element_size / ALIGNMENT * ALIGNMENT,
                false => 0,
            };
            let first = offset + binding.offset - (skipped / binding.element_size) as isize;
            parameters[binding.parameter] = first as u32;
            if kernel.wide {
                parameters[binding.parameter + 1] = (first >> 32) as u32;
            }

            let mut same = (0..places.len()).filter(|&other| places[other].0.id == block.id);
            let written = same.clone().any(|other| kernel.bindings[other].written);
            match same.next().filter(|&earliest| written && earliest < index) {
                Some(earliest) => aliases.push((index as u8, earliest as u8)),
                None => buffers.push((block.handle.clone().offset_start(skipped as u64), written)),
            }
        }
        Call { variant: Variant::new(kernel, aliases), buffers, parameters, groups: kernel.groups }
    }

    /// The same kernel with nothing to do, on `spare` in place of each buffer.
    pub fn idle(&self, spare: &Handle) -> Call {
        Call {
            variant: self.variant.clone(),
            buffers: self.buffers.iter().map(|_| (spare.clone(), true)).collect(),
            parameters: vec![0; self.parameters.len()],
            groups: 1,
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
