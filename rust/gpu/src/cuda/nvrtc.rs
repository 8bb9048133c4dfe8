//! NVIDIA's run-time compiler, from its pip package or from a toolkit.

use std::ffi::{CString, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::ptr::{null, null_mut};

use libloading::Library;

use super::RELEASE;
use crate::discovery::{Found, NVIDIA_FOLDERS};

const PACKAGES: &str = "\"nvidia-cuda-nvrtc>=13,<14\" \"nvidia-cuda-runtime>=13,<14\" \
    \"nvidia-cuda-crt>=13,<14\" \"nvidia-cuda-cccl>=13,<14\"";
/// A header from each of the last three. Only kernels for tensor cores include any.
const HEADERS: [&str; 3] = ["mma.h", "crt/mma.h", "nv/target"];
const LIBRARY: &str = if cfg!(windows) { "nvrtc64_130_0.dll" } else { "libnvrtc.so.13" };

type Program = *mut c_void;
type Texts = *const *const c_char;
/// Functions that give a result's size, and the result.
type Getters = (
    unsafe extern "C" fn(Program, *mut usize) -> c_int,
    unsafe extern "C" fn(Program, *mut c_char) -> c_int,
);

pub struct Nvrtc {
    pub version: (i32, i32),
    includes: [PathBuf; 2],
    create: unsafe extern "C" fn(
        *mut Program,
        *const c_char,
        *const c_char,
        c_int,
        Texts,
        Texts,
    ) -> c_int,
    compile: unsafe extern "C" fn(Program, c_int, Texts) -> c_int,
    destroy: unsafe extern "C" fn(*mut Program) -> c_int,
    log: Getters,
    code: Getters,
}

impl Nvrtc {
    pub fn load() -> Found<&'static Nvrtc> {
        let toolkit = std::env::var_os("CUDA_PATH").map(PathBuf::from);
        let roots = NVIDIA_FOLDERS.get().into_iter().flatten().chain(&toolkit);
        let mut places = roots.flat_map(|root| {
            ["lib", "lib64", "bin/x86_64", "bin/x64"].map(|folder| (root, root.join(folder)))
        });
        let Some((root, folder)) = places.find(|(_, folder)| folder.join(LIBRARY).is_file()) else {
            return Err(format!(
                "NVRTC ({LIBRARY}) was not found; run pip install {PACKAGES}, or set CUDA_PATH to \
                 a CUDA {RELEASE} toolkit"
            ));
        };
        let includes = [root.join("include"), root.join("include/cccl")];
        let is_missing = |header: &&str| !includes.iter().any(|at| at.join(header).is_file());
        if let Some(header) = HEADERS.into_iter().find(is_missing) {
            let folder = includes[0].display();
            return Err(format!(
                "the header {header} is not in {folder}; run pip install {PACKAGES}"
            ));
        }
        // SAFETY: the folder is NVIDIA's, and the fields have the types that `nvrtc.h` declares.
        let nvrtc = unsafe { Nvrtc::open(&folder, includes) }.map_err(|error| {
            let cause = std::error::Error::source(&error).unwrap_or(&error).to_string();
            format!("NVRTC failed to load ({cause}); run pip install --force-reinstall {PACKAGES}")
        })?;
        Ok(Box::leak(Box::new(nvrtc)))
    }

    /// # Safety
    /// `folder` holds NVIDIA's own libraries, whose initialisers this runs.
    unsafe fn open(folder: &Path, includes: [PathBuf; 2]) -> Result<Nvrtc, libloading::Error> {
        // SAFETY: the caller's contract. The libraries are never unloaded.
        unsafe {
            // NVRTC asks for its companion by bare name, which finds it only once it is loaded.
            for file in folder.read_dir().into_iter().flatten().flatten() {
                let name = file.file_name().to_string_lossy().into_owned();
                if name.contains("nvrtc-builtins.so.") || name.contains("nvrtc-builtins64") {
                    std::mem::forget(Library::new(file.path())?);
                }
            }
            let library = Box::leak(Box::new(Library::new(folder.join(LIBRARY))?));
            let mut version = (0, 0);
            library
                .get::<unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int>(b"nvrtcVersion")?(
                &mut version.0,
                &mut version.1,
            );
            Ok(Nvrtc {
                version,
                includes,
                create: *library.get(b"nvrtcCreateProgram")?,
                compile: *library.get(b"nvrtcCompileProgram")?,
                destroy: *library.get(b"nvrtcDestroyProgram")?,
                log: (
                    *library.get(b"nvrtcGetProgramLogSize")?,
                    *library.get(b"nvrtcGetProgramLog")?,
                ),
                code: (*library.get(b"nvrtcGetCUBINSize")?, *library.get(b"nvrtcGetCUBIN")?),
            })
        }
    }

    /// Machine code, or the compiler's complaints.
    pub fn compile(&self, source: &str, architecture: i32) -> Result<Vec<c_char>, String> {
        // A product is fused into a sum only where a kernel asks, so results are those of the CPU.
        let target = format!("--gpu-architecture=sm_{architecture}");
        let options = [target, "--fmad=false".into(), "--no-cache".into()];
        let includes = self.includes.iter().map(|at| format!("--include-path={}", at.display()));
        let text = |text: &str| CString::new(text).expect("code and paths have no NUL");
        let options: Vec<_> = options.into_iter().chain(includes).map(|o| text(&o)).collect();
        let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        let (source, mut program) = (text(source), null_mut());
        // SAFETY: each pointer is to a live value of the size that NVRTC expects or has given.
        unsafe {
            if (self.create)(&mut program, source.as_ptr(), null(), 0, null(), null()) != 0 {
                return Err("NVRTC could not create a program".into());
            }
            let fetch = |(size, contents): Getters| {
                let mut len = 0;
                size(program, &mut len);
                let mut bytes = vec![0; len];
                contents(program, bytes.as_mut_ptr());
                bytes
            };
            let outcome = match (self.compile)(program, options.len() as c_int, options.as_ptr()) {
                0 => Ok(fetch(self.code)),
                _ => Err(String::from_utf8_lossy(bytemuck::cast_slice(&fetch(self.log)))
                    .replace('\0', "")),
            };
            (self.destroy)(&mut program);
            outcome
        }
    }
}
