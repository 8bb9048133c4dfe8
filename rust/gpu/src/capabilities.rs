//! What a device can do, as far as kernels depend on it.

use burnish_ir::{DType, DeviceKind, Precision};
use cubecl_core::ir::features::{AtomicUsage, Plane, TypeUsage};
use cubecl_core::ir::{AddressType, DeviceProperties, Type};

use crate::code::{Narrow, TensorCore, element};
use crate::discovery::Found;

/// Vulkan and Metal do not say how many cores they have. This is for a large card.
const ASSUMED_CORES: u32 = 64;
const GROUPS_PER_CORE: u32 = 8;
/// The most buffers that a kernel is given anywhere. More would take long to compile.
const MAX_BUFFERS: usize = 1024;
const ADDED: [DType; 4] = [DType::F32, DType::F64, DType::U32, DType::U64];

/// A kernel on this many elements is worth a longer compilation.
const LARGE: usize = 1 << 18;

const LIMITS: [&str; 13] = [
    "all-large",
    "eager-timing",
    "few-kernels",
    "narrow-addresses",
    "no-atomics",
    "no-float-atomics",
    "no-float64",
    "no-subgroups",
    "no-tensor-cores",
    "no-trials",
    "short-submissions",
    "varying-subgroups",
    "wide",
];

fn limits() -> String {
    std::env::var("BURNISH_GPU_LIMITS").unwrap_or_default()
}

pub fn check_limits() -> Found<()> {
    match limits().split_terminator(',').find(|it| !LIMITS.contains(it)) {
        Some(unknown) => Err(format!("BURNISH_GPU_LIMITS has {unknown:?}; choose from {LIMITS:?}")),
        None => Ok(()),
    }
}

/// Whether `BURNISH_GPU_LIMITS` has `name`. So the paths of lesser devices, and of huge tensors and
/// long kernels, can be tested anywhere.
pub fn is_limited(name: &str) -> bool {
    limits().split(',').any(|it| it == name)
}

/// How a device adds to memory that other threads add to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum AtomicAdd {
    Native,
    /// By trying to swap in the sum until no other thread has come between.
    ByExchange,
}

#[derive(Clone, Copy, Debug)]
pub struct Capabilities {
    /// Whether float arithmetic follows IEEE 754, and the elementary functions are accurate.
    pub exact_floats: bool,
    /// Whether it may load in a turn after a loop's last. Lavapipe runs that turn with every thread
    /// masked, and ignores the mask where all threads have one address.
    pub overruns_loops: bool,
    /// Whether a conversion may take its operand for signed, or unsigned, because another use of
    /// the same bits does. CubeCL's SPIR-V has one value for both, and keeps the latest type.
    pub mixes_signs: bool,
    /// Whether a kernel may have instructions of NVIDIA's.
    pub has_ptx: bool,
    /// Whether it has those of Ampere, as every later card does.
    pub is_ampere: bool,
    /// How many neighbouring threads can always exchange values with no barrier.
    pub subgroup: usize,
    /// Whether all subgroups have one size, which Burn's kernels for tensor cores assume.
    pub has_one_subgroup_size: bool,
    /// From how many elements on a kernel is written for speed, and not for a quick compilation.
    pub large: usize,
    /// For each of `Narrow::ALL`.
    tensor_cores: [Option<TensorCore>; 3],
    /// Whether it multiplies small matrices of float32 with no rounding of the factors, as Apple's do.
    pub has_float32_matrices: bool,
    /// Whether a group may have 48 KB of shared memory. Every device gives it 32.
    pub has_large_shared_memory: bool,
    pub max_buffers: usize,
    pub wide_addresses: bool,
    /// Whether to use 64-bit offsets even where 32 bits would do.
    pub always_wide: bool,
    /// How many groups keep it busy.
    pub groups: usize,
    /// Whether it has bytes and 64-bit integers, without which there are no masks or indices.
    pub is_sufficient: bool,
    shorts: bool,
    doubles: bool,
    /// For each of `ADDED`.
    atomic_add: [Option<AtomicAdd>; 4],
}

impl Capabilities {
    pub fn new(kind: DeviceKind, software: bool, properties: &DeviceProperties) -> Capabilities {
        let has = |dtype| properties.type_usage(element(dtype)).contains(TypeUsage::Buffer);
        let can = |dtype, usage| {
            let usages = properties.atomic_type_usage(Type::atomic(element(dtype)));
            usages.contains(usage) && !is_limited("no-atomics")
        };
        let adds = |dtype: DType| {
            if can(dtype, AtomicUsage::Add) && !(dtype.is_float() && is_limited("no-float-atomics"))
            {
                return Some(AtomicAdd::Native);
            }
            can(dtype.bits(), AtomicUsage::CompareExchange).then_some(AtomicAdd::ByExchange)
        };
        let hardware = &properties.hardware;
        let is_usable = !is_limited("no-tensor-cores");
        let most = hardware.plane_size_max << u32::from(is_limited("varying-subgroups"));
        let threads = [hardware.plane_size_min, most].map(|size| size as usize);
        let has_large_shared_memory = hardware.max_shared_memory_size >= 48 << 10;
        let tensor_core = |factors: Narrow| {
            let types = [factors.element(), factors.element(), element(DType::F32)];
            let offered = properties.features.matmul.cmma.iter();
            let offered =
                offered.filter(|it| is_usable && [it.a_type, it.b_type, it.cd_type] == types);
            let cores = offered.filter(|it| it.m == it.n);
            let cores = cores
                .filter_map(|it| TensorCore::new(factors, it.m as usize, it.k as usize, threads));
            cores
                .max_by_key(|core| (core.side, core.depth))
                .filter(|_| has_large_shared_memory || factors != Narrow::Tf32)
        };
        let cores = hardware.num_streaming_multiprocessors.unwrap_or(ASSUMED_CORES);
        let has_ptx = kind == DeviceKind::Cuda;
        let multiplies =
            |factors| properties.features.matmul.cmma.iter().any(|it| it.a_type == factors);
        let has_one_subgroup_size = threads[0] == threads[1];
        let exchanges =
            properties.features.plane.contains(Plane::Ops) && !is_limited("no-subgroups");
        Capabilities {
            exact_floats: kind == DeviceKind::Cuda,
            overruns_loops: software,
            mixes_signs: kind == DeviceKind::Vulkan,
            has_ptx,
            is_ampere: has_ptx && multiplies(Narrow::BF16.element()),
            subgroup: if exchanges { hardware.plane_size_min.clamp(1, 32) as usize } else { 1 },
            has_one_subgroup_size,
            has_float32_matrices: is_usable
                && has_one_subgroup_size
                && multiplies(element(DType::F32)),
            large: if is_limited("all-large") { 0 } else { LARGE },
            tensor_cores: Narrow::ALL.map(tensor_core),
            has_large_shared_memory,
            max_buffers: (hardware.max_bindings as usize)
                .saturating_sub(4)
                .clamp(crate::MAX_OPERANDS, MAX_BUFFERS),
            wide_addresses: properties.supports_address(AddressType::U64)
                && !is_limited("narrow-addresses"),
            always_wide: is_limited("wide"),
            groups: (cores * GROUPS_PER_CORE) as usize,
            is_sufficient: has(DType::U8) && has(DType::U64),
            shorts: has(DType::U16),
            doubles: has(DType::F64) && !is_limited("no-float64"),
            atomic_add: ADDED.map(adds),
        }
    }

    pub fn supports(self, dtype: DType) -> bool {
        (self.shorts || dtype.size() != 2) && (self.doubles || dtype.real() != DType::F64)
    }

    /// The tensor cores that may multiply factors of these dtypes, if there are any.
    pub fn tensor_core(
        self,
        mut factors: impl Iterator<Item = DType>,
        precision: Precision,
    ) -> Option<TensorCore> {
        let first = factors.next()?;
        let narrow = match (first, factors.all(|dtype| dtype == first)) {
            (DType::F16, true) => Narrow::F16,
            (DType::BF16, true) => Narrow::BF16,
            (DType::F32, true) if precision == Precision::Tf32 => Narrow::Tf32,
            _ => return None,
        };
        self.tensor_cores[narrow as usize]
    }

    pub fn atomic_add(self, dtype: DType) -> Option<AtomicAdd> {
        self.atomic_add[ADDED.iter().position(|&added| added == dtype)?]
    }
}
