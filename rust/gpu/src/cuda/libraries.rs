//! Finding and opening NVIDIA's libraries, and calling the very copy that was opened.
//!
//! cudarc gives their types. It would open a library again by a name with no version, which any
//! toolkit on the loader's path answers to.

use std::path::PathBuf;
use std::sync::OnceLock;

use super::RELEASE;
use crate::discovery::{Found, NVIDIA_FOLDERS};

const VARIABLE: &str = "BURNISH_CUDA_LIBRARIES";

pub static CUBLASLT: Library =
    Library::new("cublaslt", ["libcublasLt.so.13", "cublasLt64_13.dll"], "nvidia-cublas>=13,<14");
pub static CUDNN: Library =
    Library::new("cudnn", ["libcudnn.so.9", "cudnn64_9.dll"], "nvidia-cudnn-cu13>=9,<10");

/// The folders of NVIDIA's pip packages, and then those of toolkits.
pub fn roots() -> impl Iterator<Item = PathBuf> {
    let pip = NVIDIA_FOLDERS.get().into_iter().flatten();
    let pip = pip.flat_map(|root| [root.clone(), root.with_file_name("cudnn")]);
    let named = ["CUDA_PATH", "CUDA_HOME"].into_iter().filter_map(std::env::var_os);
    pip.chain(named.map(PathBuf::from)).chain([format!("/usr/local/cuda-{RELEASE}").into()])
}

/// The first copy of a shared library in [`roots`].
pub fn locate(file: &str) -> Option<PathBuf> {
    let folders = ["lib", "lib64", "bin", "bin/x86_64", "bin/x64"];
    let mut paths = roots().flat_map(|root| folders.map(|folder| root.join(folder).join(file)));
    paths.find(|path| path.is_file())
}

/// What the system's loader has said.
pub fn cause(error: &libloading::Error) -> String {
    std::error::Error::source(error).unwrap_or(error).to_string()
}

/// Whether each of cuBLASLt and cuDNN is wanted. One that the user names has to load.
pub fn chosen() -> Found<[bool; 2]> {
    let (libraries, names) = ([&CUBLASLT, &CUDNN], std::env::var(VARIABLE).unwrap_or_default());
    let names: Vec<String> = names.split(',').map(|name| name.trim().to_lowercase()).collect();
    if let [only] = &names[..]
        && let "" | "none" = &**only
    {
        return Ok([only.is_empty(); 2]);
    }
    for name in names.iter().filter(|name| !name.is_empty()) {
        let Some(library) = libraries.iter().find(|library| library.name == name) else {
            return Err(format!("{VARIABLE} names {name:?}; it takes cublaslt and cudnn, or none"));
        };
        library.open().map_err(|why| format!("{VARIABLE} names {name}, but {why}"))?;
    }
    Ok(libraries.map(|library| names.iter().any(|name| name == library.name)))
}

pub struct Library {
    /// As the user names it.
    name: &'static str,
    file: &'static str,
    package: &'static str,
    path: OnceLock<Option<PathBuf>>,
    opened: OnceLock<Found<libloading::Library>>,
}

impl Library {
    /// With its file on Linux and on Windows, and its pip package.
    const fn new(name: &'static str, files: [&'static str; 2], package: &'static str) -> Library {
        let file = files[cfg!(windows) as usize];
        Library { name, file, package, path: OnceLock::new(), opened: OnceLock::new() }
    }

    fn path(&self) -> Option<&PathBuf> {
        self.path.get_or_init(|| locate(self.file)).as_ref()
    }

    /// It opens it, which takes long.
    pub fn is_installed(&self) -> bool {
        self.open().is_ok() || self.path().is_some()
    }

    /// Tells this build of it from others, unless it is there and has failed to load.
    pub fn build(&self) -> Found<String> {
        if let (Some(_), Some(Err(why))) = (self.path(), self.opened.get()) {
            return Err(why.clone());
        }
        let about = self.path().and_then(|path| path.metadata().ok());
        Ok(format!("{:?} {:?}", self.path(), about.map(|it| (it.len(), it.modified().ok()))))
    }

    pub fn open(&self) -> Found<&libloading::Library> {
        let open = || {
            let path = self.path().cloned().unwrap_or_else(|| self.file.into());
            // SAFETY: it is NVIDIA's library, and stays open for good.
            unsafe { libloading::Library::new(path) }.map_err(|error| {
                let (cause, package) = (cause(&error), self.package);
                format!("it failed to load ({cause}); run pip install \"{package}\"")
            })
        };
        self.opened.get_or_init(open).as_ref().map_err(String::clone)
    }

    /// Its function `name`, which has the signature of `_like`.
    ///
    /// # Safety
    /// `_like` is cudarc's binding of that function.
    pub unsafe fn function<F: Signature>(&self, name: &str, _like: F) -> Found<F::Extern> {
        // SAFETY: the caller's contract.
        let symbol = unsafe { self.open()?.get::<F::Extern>(name.as_bytes()) };
        symbol.map(|symbol| *symbol).map_err(|error| cause(&error))
    }
}

/// A pointer to a Rust function, and to a C function with the same parameters.
pub trait Signature {
    type Extern: Copy;
}

macro_rules! signatures {
    () => {};
    ($first:ident $($rest:ident)*) => {
        impl<R, $first, $($rest),*> Signature for unsafe fn($first, $($rest),*) -> R {
            type Extern = unsafe extern "C" fn($first, $($rest),*) -> R;
        }
        signatures!($($rest)*);
    };
}
signatures!(A B C D E F G H I J K L M N O P);

/// Calls a function of `$library` that the module `sys` declares, and gives its status as a result.
macro_rules! call {
    (@inferred $argument:expr) => { _ };
    ($library:ident.$name:ident($($argument:expr),+ $(,)?)) => {{
        let like: unsafe fn($(call!(@inferred $argument)),+) -> _ = sys::$name;
        match $library.function(stringify!($name), like) {
            Ok(function) => function($($argument),+).result().map_err(|it| format!("{:?}", it.0)),
            Err(why) => Err(why),
        }
    }};
}
pub(super) use call;
