//! A program's bytes: a signature, a version, a checksum, and then a safetensors file.

use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, BufWriter, Read, Write};
use std::path::Path;

use burnish_ir::{DType, Device, Error, ErrorKind, Result, bail, error};
use crc32fast::Hasher;

use super::{Program, version1};
use crate::weights::{self, TextMap, file_error};
use crate::{Value, device, eager};

const SIGNATURE: &[u8; 8] = b"BURNISH\0";
const VERSION: u32 = 2;
const FRONT: usize = 16;
const KEY: &str = "program";

/// A reader that sums what passes through.
struct Summed<R>(R, Hasher);

impl<R: Read> Read for Summed<R> {
    fn read(&mut self, to: &mut [u8]) -> io::Result<usize> {
        self.0.read(to).inspect(|&count| self.1.update(&to[..count]))
    }
}

impl Program {
    /// Writes it atomically, with its tensors as they are now.
    pub fn save(&self, path: &Path) -> Result<()> {
        let metadata = TextMap::from([(KEY.into(), self.description())]);
        let (header, hosts) = weights::laid_out(&self.tensors()?, metadata)?;
        eager::run_long(usize::MAX, || {
            let data = hosts.iter().map(|host| host.bytes().expect("it is contiguous"));
            let (mut parts, mut sum) = ([&header[..]].into_iter().chain(data), Hasher::new());
            parts.clone().for_each(|part| sum.update(part));
            let front =
                [&SIGNATURE[..], &VERSION.to_le_bytes(), &sum.finalize().to_le_bytes()].concat();
            replace(path, |file| {
                file.write_all(&front)?;
                parts.try_for_each(|part| file.write_all(part))
            })
        })
        .map_err(|cause| file_error("write", path, &cause))
    }

    /// Reads and checks a whole file.
    pub fn read(path: &Path, device: Device) -> Result<Program> {
        let unreadable = |cause| file_error("read", path, &cause);
        let file = File::open(path).map_err(unreadable)?;
        let size = file.metadata().map_err(unreadable)?.len();
        Program::read_from(file, size, path, device)
    }

    pub fn from_bytes(bytes: &[u8], device: Device) -> Result<Program> {
        Program::read_from(bytes, bytes.len() as u64, Path::new("the buffer"), device)
    }

    fn read_from(
        mut from: impl Read + Send,
        size: u64,
        path: &Path,
        device: Device,
    ) -> Result<Program> {
        device::backend(device)?;
        let refused = |why: String| error!(Format, "{} {why}", path.display(); path = path.display().to_string());
        let damaged = |error: Error| match error.kind() {
            ErrorKind::File | ErrorKind::Device | ErrorKind::OutOfMemory => error,
            _ => refused(format!("is damaged: {}", error.reason())),
        };
        let mut front = Vec::new();
        let read = from.by_ref().take(FRONT as u64).read_to_end(&mut front);
        read.map_err(|cause| file_error("read", path, &cause))?;
        if front.len() < FRONT || !front.starts_with(SIGNATURE) {
            return Err(refused(format!("is no Burnish program: {}", guess(&front))));
        }
        let word = |at: usize| u32::from_le_bytes(front[at..at + 4].try_into().expect("4 bytes"));
        if !(1..=VERSION).contains(&word(8)) {
            let version = word(8);
            let advice = if version > VERSION { "upgrade Burnish" } else { "it is damaged" };
            return Err(refused(format!(
                "has format version {version}, and this release reads up to version {VERSION}; {advice}"
            ))
            .with("version", version as usize));
        }

        let (mut rest, size) = (Summed(from, Hasher::new()), size.saturating_sub(FRONT as u64));
        let (tensors, metadata) =
            weights::read_from(&mut rest, size, path, "program", |_| Ok(Device::CPU))?;
        if rest.1.finalize() != word(12) {
            return Err(refused("is damaged: its checksum does not match".into()));
        }
        tensors.iter().try_for_each(check_tensor).map_err(damaged)?;
        let text = metadata.get(KEY).map_or("", String::as_str);
        let unparsed =
            |cause: serde_json::Error| refused(format!("is damaged: {:.200}", cause.to_string()));
        let description = match word(8) {
            1 => {
                let old = serde_json::from_str(text).map_err(unparsed)?;
                serde_json::from_value(version1::migrate(&old).map_err(damaged)?)
            }
            _ => serde_json::from_str(text),
        };
        let description = description.map_err(unparsed)?;
        Program::new(description, tensors, device).map_err(damaged)
    }
}

/// Puts a new file in the place of `path`, or of what it links to, once `write` has filled it.
fn replace(path: &Path, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> io::Result<()> {
    let target = fs::canonicalize(path).unwrap_or_else(|_| path.into());
    let old = fs::metadata(&target).ok();
    if old.as_ref().is_some_and(|old| !old.is_file()) {
        return Err(io::Error::other("not a regular file"));
    }
    // A rename is atomic only within one file system, so the new file starts beside the old.
    let new =
        target.with_file_name(format!(".burnish-{:016x}.tmp", RandomState::new().hash_one(0)));
    let mut file = BufWriter::new(File::create_new(&new)?);
    let finish = || {
        old.iter().try_for_each(|old| fs::set_permissions(&new, old.permissions()))?;
        write(&mut file)?;
        file.into_inner()?.sync_all()?;
        fs::rename(&new, &target)
    };
    finish().inspect_err(|_| drop(fs::remove_file(&new)))
}

/// What a file that begins with `front` is instead.
fn guess(front: &[u8]) -> &'static str {
    match front {
        [] => "it is empty",
        _ if SIGNATURE.starts_with(front) || front.starts_with(SIGNATURE) => "it is truncated",
        _ if front.starts_with(b"version ") => {
            "it is a Git LFS pointer; fetch the real file with `git lfs pull`"
        }
        [0x1f, 0x8b, ..] | [b'P', b'K', ..] => "it is compressed, or a zip archive",
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => "it holds only weights; read it with bn.load",
        [0x08, ..] => "it looks like ONNX, which Burnish writes and does not read",
        _ => "it does not begin with BURNISH; make one with bn.export",
    }
}

fn check_tensor((name, value): &(String, Value)) -> Result<()> {
    let is_valid = match value.dtype {
        DType::Bool => value.to_contiguous_host()?.bytes().into_iter().flatten().all(|&x| x <= 1),
        dtype => !dtype.is_complex(),
    };
    if !is_valid || name.contains('\0') {
        bail!(Format, "the tensor {name:?} holds what no program does");
    }
    Ok(())
}
