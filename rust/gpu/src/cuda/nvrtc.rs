//! NVIDIA's run-time compiler, from its pip package or from a toolkit.

use std::ffi::{CString, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::ptr::{null, null_mut};

use libloading::Library;

use super::RELEASE;
use super::libraries::{cause, locate, roots};
use crate::discovery::Found;

const PACKAGES: &str = "\"nvidia-cuda-nvrtc>=13,<14\" \"nvidia-cuda-runtime>=13,<14\" \
    \"nvidia-cuda-crt>=13,<14\" \"nvidia-cuda-cccl>=13,<14\"";
/// A header from each of the last three. Only Burn's kernels and some of ours for tensor cores
/// include any.
const HEADERS: [&str; 3] = ["mma.h", "crt/mma.h", "nv/target"];
const LIBRARY: &str = if cfg!(windows) { "nvrtc64_130_0.dll" } else { "libnvrtc.so.13" };

type NvrtcProgram = *mut c_void;
type Texts = *const *const c_char;
/// Functions that give a result's size, and the result.
type Getters = (
    unsafe extern "C" fn(NvrtcProgram, *mut usize) -> c_int,
    unsafe extern "C" fn(NvrtcProgram, *mut c_char) -> c_int,
);

pub struct Nvrtc {
    pub version: (i32, i32),
    /// Their packages may lie in several folders.
    includes: Vec<PathBuf>,
    /// The architectures that it knows, as in 90 for sm_90.
    architectures: Vec<c_int>,
    create: unsafe extern "C" fn(
        *mut NvrtcProgram,
        *const c_char,
        *const c_char,
        c_int,
        Texts,
        Texts,
    ) -> c_int,
    compile: unsafe extern "C" fn(NvrtcProgram, c_int, Texts) -> c_int,
    destroy: unsafe extern "C" fn(*mut NvrtcProgram) -> c_int,
    log: Getters,
    code: Getters,
    ptx: Getters,
}

impl Nvrtc {
    pub fn load() -> Found<&'static Nvrtc> {
        let Some(library) = locate(LIBRARY) else {
            return Err(format!(
                "NVRTC ({LIBRARY}) was not found; run pip install {PACKAGES}, or set CUDA_PATH to \
                 a CUDA {RELEASE} toolkit"
            ));
        };
        let folders = || roots().flat_map(|root| [root.join("include"), root.join("include/cccl")]);
        let holder = |header| folders().find(|folder| folder.join(header).is_file());
        // In the order of the roots, so that each header comes from the first that has it.
        let holders: Vec<PathBuf> = HEADERS.into_iter().filter_map(holder).collect();
        let includes = folders().filter(|folder| holders.contains(folder)).collect();
        // SAFETY: the folder is NVIDIA's, and the fields have the types that `nvrtc.h` declares.
        let nvrtc = unsafe { Nvrtc::open(library.parent().expect("it is a file"), includes) };
        let nvrtc = nvrtc.map_err(|error| {
            let cause = cause(&error);
            format!("NVRTC failed to load ({cause}); run pip install --force-reinstall {PACKAGES}")
        })?;
        Ok(Box::leak(Box::new(nvrtc)))
    }

    /// Names a header that tensor cores need and that is missing, if one is.
    pub fn check_headers(&self) -> Found<()> {
        let is_missing = |header: &&str| !self.includes.iter().any(|at| at.join(header).is_file());
        HEADERS.into_iter().find(is_missing).map_or(Ok(()), |header| {
            Err(format!("NVIDIA's header {header} was not found; run pip install {PACKAGES}"))
        })
    }

    /// # Safety
    /// `folder` holds NVIDIA's own libraries, whose initialisers this runs.
    unsafe fn open(folder: &Path, includes: Vec<PathBuf>) -> Result<Nvrtc, libloading::Error> {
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
            let list = |name: &str| {
                library.get::<unsafe extern "C" fn(*mut c_int) -> c_int>(name.as_bytes())
            };
            let mut count = 0;
            list("nvrtcGetNumSupportedArchs")?(&mut count);
            let mut architectures = vec![0; count as usize];
            list("nvrtcGetSupportedArchs")?(architectures.as_mut_ptr());
            Ok(Nvrtc {
                version,
                architectures,
                includes,
                create: *library.get(b"nvrtcCreateProgram")?,
                compile: *library.get(b"nvrtcCompileProgram")?,
                destroy: *library.get(b"nvrtcDestroyProgram")?,
                log: (
                    *library.get(b"nvrtcGetProgramLogSize")?,
                    *library.get(b"nvrtcGetProgramLog")?,
                ),
                code: (*library.get(b"nvrtcGetCUBINSize")?, *library.get(b"nvrtcGetCUBIN")?),
                ptx: (*library.get(b"nvrtcGetPTXSize")?, *library.get(b"nvrtcGetPTX")?),
            })
        }
    }

    /// Machine code for the `source` of `file`, or the compiler's complaints. A card that is newer
    /// than NVRTC gets PTX, which its driver compiles.
    pub fn compile(&self, file: &Path, source: Vec<u8>, architecture: i32) -> Found<Vec<c_char>> {
        let known = self.architectures.iter().copied().filter(|&known| known <= architecture).max();
        let (target, getters) = match known {
            Some(older) if older < architecture => (format!("compute_{older}"), self.ptx),
            _ => (format!("sm_{architecture}"), self.code),
        };
        // A product is fused into a sum only where a kernel asks, so results are those of the CPU.
        let options = ["--fmad=false", "--no-cache", "--generate-line-info"].map(String::from);
        let options = [format!("--gpu-architecture={target}")].into_iter().chain(options);
        let includes = self.includes.iter().map(|at| format!("--include-path={}", at.display()));
        let text = |text: &str| CString::new(text).expect("a path has no NUL");
        let options: Vec<_> = options.chain(includes).map(|option| text(&option)).collect();
        let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        let source = CString::new(source).map_err(|_| format!("{} holds a NUL", file.display()))?;
        let (file, mut program) = (text(&file.to_string_lossy()), null_mut());
        // SAFETY: each pointer is to a live value of the size that NVRTC expects or has given.
        unsafe {
            if (self.create)(&mut program, source.as_ptr(), file.as_ptr(), 0, null(), null()) != 0 {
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
                0 => Ok(fetch(getters)),
                _ => Err(String::from_utf8_lossy(bytemuck::cast_slice(&fetch(self.log)))
                    .replace('\0', "")),
            };
            (self.destroy)(&mut program);
            outcome
        }
    }
}
