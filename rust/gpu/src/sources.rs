//! `BURNISH_KERNEL_DIR`: a folder that gets each kernel's source, and whose edited copies are used.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use crate::code::Variant;
use crate::discovery::Found;

pub fn folder() -> Option<PathBuf> {
    let chosen = std::env::var_os("BURNISH_KERNEL_DIR").filter(|folder| !folder.is_empty());
    std::path::absolute(chosen?).ok()
}

/// The kernel's file in `folder`, and its contents. If there is none, it is made from `generated`.
#[cfg_attr(not(any(feature = "cuda", feature = "vulkan")), allow(dead_code))]
pub fn exchange(
    folder: &Path,
    variant: &Variant,
    extension: &str,
    generated: Vec<u8>,
) -> Found<(PathBuf, Vec<u8>)> {
    let file = folder.join(variant.entry_point()).with_extension(extension);
    let contents = match std::fs::read(&file) {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            crate::cache::write_whole(&file, &generated).map(|()| generated)
        }
        contents => contents,
    };
    match contents {
        Ok(contents) => Ok((file, contents)),
        Err(error) => Err(format!("cannot use {} in BURNISH_KERNEL_DIR: {error}", file.display())),
    }
}

/// The same for the SPIR-V in an entry of CubeCL's store, which it changes to match the file.
#[cfg(feature = "vulkan")]
pub fn exchange_spirv(folder: &Path, variant: &Variant, entry: &mut Vec<u8>) -> Found<()> {
    let mut stored: cubecl_spirv::SpirvCacheEntry =
        ciborium::from_reader(&entry[..]).map_err(|error| error.to_string())?;
    let words = &mut stored.kernel.assembled_module;
    let magic = words[0].to_ne_bytes();
    let (file, bytes) = exchange(folder, variant, "spv", bytemuck::cast_slice(words).to_vec())?;
    if !bytes.starts_with(&magic) || bytes.len() % 4 != 0 {
        return Err(format!("{} is not SPIR-V", file.display()));
    }
    *words = bytemuck::pod_collect_to_vec(&bytes);
    entry.clear();
    ciborium::into_writer(&stored, entry).map_err(|error| error.to_string())
}
