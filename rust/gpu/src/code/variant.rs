//! What CubeCL compiles and launches: one of our kernels for some operands, or one of Burn's.

use std::sync::Arc;

use cubecl_common::hash::StableHasher;
use cubecl_core::ir::ElemType;
use cubecl_core::ir::pliron::builtin::op_interfaces::SymbolOpInterface;
use cubecl_core::ir::pliron::identifier::Identifier;
use cubecl_core::ir::settings::Dim3;
use cubecl_core::prelude::{CubeKernel, ExecutionMode, KernelDefinition, KernelId, KernelMetadata};
use smallvec::SmallVec;

use super::{Code, translate};

/// Code for one way in which its buffers coincide and are aligned. CUDA assumes that no two
/// pointers overlap, so a kernel that works in place has to use one pointer for both roles.
#[derive(Clone)]
pub struct Variant {
    pub body: Body,
    pub key: VariantKey,
}

#[derive(Clone)]
pub enum Body {
    Own(Arc<Code>),
    /// It keeps its id, which is slow to work out.
    Burn {
        name: &'static str,
        kernel: Arc<dyn CubeKernel>,
        id: KernelId,
    },
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct VariantKey {
    pub hash: u128,
    /// Pairs of a buffer and the earlier one that it is.
    pub aliases: SmallVec<[(u16, u16); 4]>,
    /// The buffers whose runs have to move element by element.
    pub unpacked: SmallVec<[u16; 4]>,
}

impl VariantKey {
    /// The earlier buffer that stands for `buffer`, if any does.
    pub fn alias(&self, buffer: usize) -> Option<usize> {
        self.aliases.iter().find(|pair| usize::from(pair.0) == buffer).map(|pair| pair.1.into())
    }
}

impl Variant {
    pub fn of_burn(name: &'static str, kernel: Arc<dyn CubeKernel>) -> Variant {
        let id = kernel.id();
        let key = VariantKey { hash: id.stable_hash(), ..VariantKey::default() };
        Variant { body: Body::Burn { name, kernel, id }, key }
    }

    /// What profilers and sanitizers call it.
    pub fn entry_point(&self) -> String {
        format!("burnish_{}_{:012x}", self.name(), StableHasher::hash_one(&self.key) >> 80)
    }
}

impl KernelMetadata for Variant {
    fn name(&self) -> &'static str {
        match &self.body {
            Body::Own(code) => code.name,
            Body::Burn { name, .. } => name,
        }
    }

    fn id(&self) -> KernelId {
        let (threads, addresses, mode) = match &self.body {
            Body::Own(code) => {
                (Dim3::new_1d(code.threads as u32), code.addresses(), ExecutionMode::Unchecked)
            }
            Body::Burn { id, .. } => (id.cube_dim, id.address_type, id.mode),
        };
        let id = KernelId::new::<Variant>().cube_dim(threads).address_type(addresses);
        id.mode(mode).info(self.key.clone())
    }

    fn address_type(&self) -> ElemType {
        match &self.body {
            Body::Own(code) => code.addresses().unsigned_type(),
            Body::Burn { kernel, .. } => kernel.address_type(),
        }
    }
}

impl CubeKernel for Variant {
    fn define(&self) -> KernelDefinition {
        let mut definition = match &self.body {
            Body::Own(code) => translate::define(code, &self.key),
            Body::Burn { kernel, .. } => kernel.define(),
        };
        let (name, function) = (self.entry_point(), definition.body.state().entry_func);
        let symbol = Identifier::try_new(name.clone()).expect("it has only letters and digits");
        function.set_symbol_name(definition.body.ctx_mut(), symbol);
        definition.settings.kernel_name = name;
        definition
    }
}
