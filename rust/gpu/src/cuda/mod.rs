//! CUDA: the driver, and kernels for it.
//!
//! CubeCL would have NVRTC make PTX, which the driver then compiles again, and which a driver older
//! than that NVRTC refuses. So we make machine code, on many threads, and put it where CubeCL looks
//! for kernels that it has compiled before.

mod cublaslt;
mod cudnn;
mod cudnn_attention;
mod libraries;
mod native;
mod nvrtc;
mod upload;

use std::ffi::c_char;

use cubecl_core::prelude::BufferIOAttr;
use cubecl_core::{Compiler as _, define_kernel};
use cubecl_cpp::shared::{CompilationOptions, CppCompiler};
use cubecl_cpp::target::Cuda;
use cubecl_cuda::{CudaDevice, CudaRuntime};
use cubecl_environment::persistence::{CacheOption, Namespace, Store, StoreOptions};
use cubecl_server::compiler::{KernelCacheKey, build_id_hash};
use cubecl_server::runtime::Runtime;
use cudarc::driver::sys::{self, CUdevice_attribute::*, CUresult};
use cudarc::driver::{DriverError, result};

use self::nvrtc::Nvrtc;

use crate::code::Variant;
use crate::compile::{Compiler, Install};
use crate::device::Started;
use crate::discovery::{Adapter, Found};
use crate::sources;

/// The CUDA release of the NVRTC that we use. Any driver of that release runs its code.
const RELEASE: i32 = 13;
const FIRST_DRIVER: u32 = 580;
/// The oldest architecture that this release compiles for: Turing.
const FIRST_ARCHITECTURE: i32 = 75;

pub fn find() -> Found<Vec<Adapter>> {
    // SAFETY: this only tries to load the driver's library.
    if !unsafe { sys::is_culib_present() } {
        let library = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };
        return Err(format!(
            "the NVIDIA driver's library, {library}, was not found; install driver {FIRST_DRIVER} \
             or newer, and in a container pass the GPU in"
        ));
    }
    let failed = |DriverError(code)| match code {
        CUresult::CUDA_ERROR_NO_DEVICE => {
            "the NVIDIA driver lists no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES".to_owned()
        }
        _ => format!("the NVIDIA driver failed with {code:?}; check nvidia-smi"),
    };
    result::init().map_err(failed)?;
    let mut version = 0;
    // SAFETY: the pointer is to a live integer.
    unsafe { sys::cuDriverGetVersion(&mut version) }.result().map_err(failed)?;
    let driver = format!("CUDA {}.{}", version / 1000, version % 1000 / 10);
    if version / 1000 < RELEASE {
        return Err(format!(
            "the NVIDIA driver serves {driver}, and Burnish needs {RELEASE}; install driver \
             {FIRST_DRIVER} or newer, or use burnish-vulkan"
        ));
    }
    let nvrtc = Nvrtc::load()?;

    // A forked child cannot use a driver that its parent has initialised.
    let process = std::process::id();
    let adapter = |index: i32| {
        let device = result::device::get(index)?;
        // SAFETY: the driver has just given this device.
        let [major, minor] = unsafe {
            [
                CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            ]
            .map(|attribute| result::device::get_attribute(device, attribute))
        };
        let compiler = CudaCompiler { nvrtc, architecture: 10 * major? + minor? };
        let start = move || match std::process::id() == process {
            true => start(index as usize, compiler),
            false => Err(crate::device::FORKED.to_owned()),
        };
        Ok(Adapter::new(result::device::get_name(device)?, driver.clone(), false, start))
    };
    let count = result::device::get_count().map_err(failed)?;
    if count == 0 {
        return Err(failed(DriverError(CUresult::CUDA_ERROR_NO_DEVICE)));
    }
    (0..count).map(|index| adapter(index).map_err(failed)).collect()
}

fn start(index: usize, compiler: CudaCompiler) -> Found<Started> {
    let architecture = compiler.architecture;
    if architecture < FIRST_ARCHITECTURE {
        return Err(format!(
            "CUDA {RELEASE} needs a Turing card or newer, and this is sm_{architecture}; use \
             burnish-vulkan"
        ));
    }
    let native = native::Cuda::load(compiler.nvrtc)?;
    let client = CudaRuntime::client(&CudaDevice { index });
    let memory = client.properties().memory.max_memory().expect("CubeCL asks the driver");
    Ok(Started {
        has_graphs: true,
        // The driver's own interface tells only the release of CUDA that it serves.
        driver_build: std::fs::read_to_string("/proc/driver/nvidia/version").unwrap_or_default(),
        store: Some(compiler.store()),
        compiler: Some(Box::new(compiler)),
        native: Some(Box::new(native)),
        ..Started::new(client, memory, memory)
    })
}

#[derive(Clone, Copy)]
struct CudaCompiler {
    nvrtc: &'static Nvrtc,
    architecture: i32,
}

/// A kernel as `cubecl-cuda` stores it. The driver takes machine code wherever it takes PTX.
#[derive(Clone, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
struct Stored {
    entrypoint_name: String,
    shared_mem_bytes: usize,
    ptx: Vec<c_char>,
    io: Option<Vec<BufferIOAttr>>,
}

impl CudaCompiler {
    fn store(self) -> Namespace {
        Namespace::scoped("cuda", format!("ptx_sm{}-cpp", self.architecture))
    }
}

impl Compiler for CudaCompiler {
    fn version(&self) -> (i32, i32) {
        self.nvrtc.version
    }

    fn compile(&self, variant: &Variant) -> Result<Install, String> {
        let mut options = CompilationOptions::default();
        // The runtime passes parameters this way on every architecture that we accept.
        options.supports_features.grid_constants = true;
        let source = define_kernel(variant)
            .and_then(|kernel| CppCompiler::<Cuda>::default().compile(kernel, &options))
            .map_err(|error| error.to_string())?;
        let (name, text) = (variant.entry_point(), source.source.into_bytes());
        let (file, text) = match sources::folder() {
            Some(folder) => sources::exchange(&folder, variant, "cu", text)?,
            None => (format!("{name}.cu").into(), text),
        };
        let stored = Stored {
            entrypoint_name: name,
            shared_mem_bytes: source.shared_memory_size,
            ptx: self.nvrtc.compile(&file, text, self.architecture)?,
            io: Some(source.io),
        };
        let key = KernelCacheKey::new(
            &cubecl_core::prelude::KernelMetadata::id(variant),
            build_id_hash(),
        );
        let options = StoreOptions::new().storage(self.store()).cache(CacheOption::Lazy);
        Ok(Box::new(move || drop(Store::new(options).insert(key, stored))))
    }
}
