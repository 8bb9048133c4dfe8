//! Reading and writing safetensors files, straight from and into tensors' memory.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use burnish_ir::{DType, Device, Error, Result, bail, check_shape, error};
use safetensors::tensor::{Metadata, TensorInfo};
use safetensors::{Dtype, SafeTensorError, View};

use crate::{Host, Value, device, eager};

/// The format's own limit.
const MAX_HEADER: u64 = 100_000_000;

pub type TextMap = HashMap<String, String>;

fn file_dtype(dtype: DType) -> Option<Dtype> {
    Some(match dtype {
        DType::Bool => Dtype::BOOL,
        DType::I8 => Dtype::I8,
        DType::I16 => Dtype::I16,
        DType::I32 => Dtype::I32,
        DType::I64 => Dtype::I64,
        DType::U8 => Dtype::U8,
        DType::U16 => Dtype::U16,
        DType::U32 => Dtype::U32,
        DType::U64 => Dtype::U64,
        DType::F16 => Dtype::F16,
        DType::BF16 => Dtype::BF16,
        DType::F32 => Dtype::F32,
        DType::F64 => Dtype::F64,
        DType::C64 => Dtype::C64,
        DType::C128 => return None,
    })
}

impl View for &Host {
    fn dtype(&self) -> Dtype {
        file_dtype(Host::dtype(self)).expect("checked before writing")
    }

    fn shape(&self) -> &[usize] {
        &self.layout().shape
    }

    fn data(&self) -> Cow<'_, [u8]> {
        self.bytes().expect("made contiguous").into()
    }

    fn data_len(&self) -> usize {
        self.data().len()
    }
}

pub(crate) fn file_error(verb: &str, path: &Path, cause: &std::io::Error) -> Error {
    let error = error!(
        File,
        "cannot {verb} {}: {cause}",
        path.display();
        path = path.display().to_string()
    );
    cause.raw_os_error().into_iter().fold(error, |error, code| error.with("errno", i64::from(code)))
}

/// Writes over `path`. For an atomic save, write beside the target and rename.
pub fn write(path: &Path, tensors: &[(String, Value)], metadata: TextMap) -> Result<()> {
    if tensors.iter().any(|(name, _)| name == "__metadata__") {
        bail!(Argument, "the name \"__metadata__\" is reserved by the safetensors format");
    }
    if let Some((name, value)) = tensors.iter().find(|(_, x)| file_dtype(x.dtype).is_none()) {
        bail!(
            DType,
            "the safetensors format has no {}, the dtype of {name:?}; convert it to complex64, or \
             save its real and imaginary parts",
            value.dtype;
            dtype = value.dtype
        );
    }
    let hosts =
        tensors.iter().map(|(_, value)| value.to_contiguous_host()).collect::<Result<Vec<_>>>()?;
    let named = tensors.iter().map(|(name, _)| name).zip(&hosts);
    let metadata = (!metadata.is_empty()).then_some(metadata);
    eager::run_long(usize::MAX, || safetensors::serialize_to_file(named, metadata, path)).map_err(
        |cause| match cause {
            SafeTensorError::IoError(cause) => file_error("write", path, &cause),
            cause => error!(Format, "cannot write {}: {cause}", path.display()),
        },
    )
}

/// The header and the data of a file of real tensors, for a caller that writes more around them.
pub(crate) fn laid_out(
    tensors: &[(String, Value)],
    metadata: TextMap,
) -> Result<(Vec<u8>, Vec<Host>)> {
    let (mut hosts, mut listed, mut end) = (Vec::new(), Vec::new(), 0);
    for (name, value) in tensors {
        let (host, start) = (value.to_contiguous_host()?, end);
        end += (&host).data_len();
        let (dtype, shape) = (View::dtype(&&host), value.shape().to_vec());
        listed.push((name.clone(), TensorInfo { dtype, shape, data_offsets: (start, end) }));
        hosts.push(host);
    }
    let header = Metadata::new(Some(metadata), listed).expect("the offsets follow from the sizes");
    let header = serde_json::to_vec(&header).expect("it is plain data");
    if header.len() as u64 > MAX_HEADER {
        bail!(Argument, "the header takes {} bytes, and may take {MAX_HEADER}", header.len());
    }
    Ok(([&(header.len() as u64).to_le_bytes(), &header[..]].concat(), hosts))
}

/// What a header says of one tensor.
pub struct Entry {
    pub name: String,
    pub dtype: DType,
    pub shape: Vec<usize>,
    /// In bytes, from the start of the file.
    pub offset: u64,
}

/// The file, and its size.
fn open(path: &Path) -> Result<(File, u64)> {
    let sized = |file: File| file.metadata().map(|it| (file, it.len()));
    File::open(path).and_then(sized).map_err(|cause| file_error("read", path, &cause))
}

/// The tensors, in the file's order, and the metadata.
pub fn read(path: &Path) -> Result<(Vec<(String, Value)>, TextMap)> {
    let (file, size) = open(path)?;
    read_from(file, size, path, "safetensors", device::home_for)
}

/// As [`read`], without the elements.
pub fn read_header(path: &Path) -> Result<(Vec<Entry>, TextMap)> {
    let (file, size) = open(path)?;
    read_header_from(file, size, path, "safetensors")
}

/// As [`read`], for the `size` bytes that are left of a file of some `kind`.
pub(crate) fn read_from(
    mut file: impl Read + Send,
    size: u64,
    path: &Path,
    kind: &str,
    home: fn(DType) -> Result<Device>,
) -> Result<(Vec<(String, Value)>, TextMap)> {
    let (entries, metadata) = read_header_from(&mut file, size, path, kind)?;
    let read = |Entry { name, dtype, shape, .. }| {
        let value = Value::from_fill(&shape, dtype, home(dtype)?, |bytes| {
            file.read_exact(bytes).map_err(|cause| file_error("read", path, &cause))
        })?;
        Ok((name, value))
    };
    Ok((entries.into_iter().map(read).collect::<Result<_>>()?, metadata))
}

fn read_header_from(
    mut file: impl Read,
    size: u64,
    path: &Path,
    kind: &str,
) -> Result<(Vec<Entry>, TextMap)> {
    let unreadable = |cause: std::io::Error| file_error("read", path, &cause);
    let damaged = |why: String| {
        error!(
            Format,
            "{} is not a whole {kind} file: {why}",
            path.display();
            path = path.display().to_string()
        )
    };
    let mut start = Vec::new();
    file.by_ref().take(8).read_to_end(&mut start).map_err(unreadable)?;
    let Ok(header_len) = start[..].try_into().map(u64::from_le_bytes) else {
        return Err(damaged(format!("it has only {size} bytes")));
    };
    if header_len > MAX_HEADER.min(size.saturating_sub(8)) {
        return Err(damaged(match &start[..] {
            [b'P', b'K', ..] => "it is a zip archive, as torch.save and numpy.savez write".into(),
            b"version " => {
                "it is a Git LFS pointer; fetch the real file with `git lfs pull`".into()
            }
            _ => format!("it has {size} bytes, but starts by announcing a header of {header_len}"),
        }));
    }
    let mut header = vec![0; header_len as usize];
    file.read_exact(&mut header).map_err(unreadable)?;
    // Parsing also checks that the tensors follow each other and have the sizes of their shapes.
    let header: Metadata =
        serde_json::from_slice(&header).map_err(|cause| damaged(format!("bad header: {cause}")))?;
    let expected = (header.data_len() as u64).saturating_add(8 + header_len);
    if size != expected {
        let hint = if size < expected { "it is truncated: " } else { "" };
        return Err(damaged(format!(
            "{hint}it has {size} bytes, and its header describes {expected}"
        )));
    }

    let mut entries = Vec::new();
    for name in header.offset_keys() {
        let info = header.info(&name).expect("the header lists this name");
        let Some(dtype) =
            DType::ALL.into_iter().find(|&dtype| file_dtype(dtype) == Some(info.dtype))
        else {
            bail!(
                Format,
                "tensor {name:?} in {} has dtype {}, which Burnish lacks",
                path.display(),
                info.dtype
            );
        };
        check_shape(&info.shape)
            .map_err(|cause| damaged(format!("tensor {name:?}: {}", cause.reason())))?;
        let offset = 8 + header_len + info.data_offsets.0 as u64;
        entries.push(Entry { name, dtype, shape: info.shape.clone(), offset });
    }
    Ok((entries, header.metadata().clone().unwrap_or_default()))
}
