//! DLPack, version 1 and unversioned: lending memory to other libraries, and borrowing or copying
//! theirs.

use std::ffi::{CStr, c_void};

use burnish_core::{DType, Device, DeviceKind, Kind, Layout, MAX_RANK, Value, bail, device};
use pyo3::ffi;
use pyo3::prelude::*;

use crate::arguments::{Object, wrong_type};
use crate::entry::{Failure, Outcome};
use crate::release::Owner;
use crate::tensor::reading::check_exportable;
use crate::tensor::{PyTensor, make};

const HOST: (i32, i32) = (1, 0);
const CUDA: i32 = 2;
const READ_ONLY: u64 = 1;
const IS_COPIED: u64 = 2;

#[repr(C)]
struct Description {
    data: *mut c_void,
    device: [i32; 2],
    rank: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

type Deleter<T> = Option<unsafe extern "C" fn(*mut T)>;

#[repr(C)]
struct Unversioned {
    description: Description,
    context: *mut c_void,
    deleter: Deleter<Unversioned>,
}

#[repr(C)]
struct Versioned {
    version: [u32; 2],
    context: *mut c_void,
    deleter: Deleter<Versioned>,
    flags: u64,
    description: Description,
}

/// What a capsule points to.
trait Managed: Sized + 'static {
    /// The capsule's name before and after it has been taken.
    const NAMES: [&'static CStr; 2];

    fn new(description: Description, flags: u64, deleter: Deleter<Self>) -> Self;
    /// `None` for a version that is laid out otherwise.
    fn description(&self) -> Option<&Description>;
    fn deleter(&self) -> Deleter<Self>;
}

impl Managed for Unversioned {
    const NAMES: [&'static CStr; 2] = [c"dltensor", c"used_dltensor"];

    fn new(description: Description, _: u64, deleter: Deleter<Self>) -> Self {
        Unversioned { description, context: std::ptr::null_mut(), deleter }
    }

    fn description(&self) -> Option<&Description> {
        Some(&self.description)
    }

    fn deleter(&self) -> Deleter<Self> {
        self.deleter
    }
}

impl Managed for Versioned {
    const NAMES: [&'static CStr; 2] = [c"dltensor_versioned", c"used_dltensor_versioned"];

    fn new(description: Description, flags: u64, deleter: Deleter<Self>) -> Self {
        Versioned { version: [1, 0], context: std::ptr::null_mut(), deleter, flags, description }
    }

    fn description(&self) -> Option<&Description> {
        (self.version[0] == 1).then_some(&self.description)
    }

    fn deleter(&self) -> Deleter<Self> {
        self.deleter
    }
}

fn code(dtype: DType) -> (u8, u8) {
    let code = match dtype.kind() {
        Kind::Int => u8::from(dtype.is_unsigned_int()),
        Kind::Float if dtype == DType::BF16 => 4,
        Kind::Float => 2,
        Kind::Complex => 5,
        Kind::Bool => 6,
    };
    (code, 8 * dtype.size() as u8)
}

/// The error that the protocol asks for, which is also one of ours.
fn refusal(py: Python<'_>, op: &str, reason: String) -> Failure {
    let error = py
        .import("burnish._errors")
        .and_then(|errors| errors.call_method1("ExchangeError", (op, reason)));
    error.map_or_else(|failure| failure, PyErr::from_value).into()
}

/// A loan of ours. The pointer to its first field is the pointer to the whole.
#[repr(C)]
struct Loan<M> {
    managed: M,
    _sizes: Vec<i64>,
    _owner: Box<dyn Send>,
}

/// Dense memory to lend.
struct Offer {
    address: *mut c_void,
    device: (i32, i32),
    dtype: DType,
    layout: Layout,
    is_copy: bool,
    owner: Box<dyn Send>,
}

impl Offer {
    fn on_host(x: &Value, wants_copy: bool) -> Outcome<Offer> {
        let (mut host, is_here) = (x.to_host()?, x.device() == Device::CPU);
        let is_copy = wants_copy || !is_here || !host.layout().is_dense();
        if is_copy && is_here || !host.layout().is_dense() {
            host = x.copy_as(x.dtype())?.to_host()?;
        }
        host.expose();
        let (address, layout) = (host.address().cast_mut().cast(), host.layout().clone());
        Ok(Offer {
            address,
            device: HOST,
            dtype: x.dtype(),
            layout,
            is_copy,
            owner: Box::new(host),
        })
    }

    fn on_cuda(x: &Value, wants_copy: bool) -> Outcome<Offer> {
        let loan = device::lend_cuda(x, wants_copy)?;
        Ok(Offer {
            address: std::ptr::without_provenance_mut(loan.address as usize),
            device: (CUDA, x.device().index.into()),
            dtype: x.dtype(),
            layout: loan.layout.clone(),
            is_copy: loan.is_copy,
            owner: Box::new(loan),
        })
    }
}

fn lend<M: Managed>(py: Python<'_>, offer: Offer) -> PyResult<Object<'_>> {
    /// # Safety
    /// `managed` is the start of a boxed `Loan`, which is not used again.
    unsafe extern "C" fn delete<M>(managed: *mut M) {
        // SAFETY: it was boxed below, and the protocol calls this once.
        drop(unsafe { Box::from_raw(managed.cast::<Loan<M>>()) });
    }
    /// # Safety
    /// `capsule` was made below, and Python is destroying it.
    unsafe extern "C" fn delete_if_untaken<M: Managed>(capsule: *mut ffi::PyObject) {
        // SAFETY: under its first name, the capsule still owns the loan.
        unsafe {
            if ffi::PyCapsule_IsValid(capsule, M::NAMES[0].as_ptr()) == 1 {
                delete::<M>(ffi::PyCapsule_GetPointer(capsule, M::NAMES[0].as_ptr()).cast());
            }
        }
    }
    // Other libraries look even at the strides of axes of size 1.
    let (own, (code, bits)) = (&offer.layout, code(offer.dtype));
    let layout = match own.is_contiguous() {
        true => Layout::contiguous(&own.shape),
        false => Layout::dense(&own.shape, own.order().into_iter()),
    };
    let (rank, shape) = (layout.shape.len(), layout.shape.iter().map(|&size| size as i64));
    let sizes: Vec<i64> = shape.chain(layout.strides.iter().map(|&stride| stride as i64)).collect();
    let description = Description {
        data: offer.address,
        device: offer.device.into(),
        rank: rank as i32,
        code,
        bits,
        lanes: 1,
        shape: sizes.as_ptr(),
        strides: sizes[rank..].as_ptr(),
        byte_offset: 0,
    };
    let flags = if offer.is_copy { IS_COPIED } else { READ_ONLY };
    let managed = M::new(description, flags, Some(delete::<M>));
    let loan = Box::into_raw(Box::new(Loan { managed, _sizes: sizes, _owner: offer.owner }));
    // SAFETY: the name is static, and the result is a new reference or null.
    unsafe {
        let capsule =
            ffi::PyCapsule_New(loan.cast(), M::NAMES[0].as_ptr(), Some(delete_if_untaken::<M>));
        Bound::from_owned_ptr_or_err(py, capsule)
    }
}

#[pymethods]
impl PyTensor {
    fn __dlpack_device__(&self) -> PyResult<(i32, i32)> {
        self.read("__dlpack_device__", |x| {
            let kind = match x.device().kind {
                DeviceKind::Cpu => HOST.0,
                DeviceKind::Cuda => CUDA,
                DeviceKind::Vulkan => 7,
                DeviceKind::Metal => 8,
            };
            Ok((kind, x.device().index.into()))
        })
    }

    /// A DLPack capsule, which must not be written to unless it is a copy.
    ///
    /// A dense or transposed tensor on the CPU or on CUDA shares its memory, and any other is copied.
    /// A tensor on another GPU can only be copied to the CPU.
    ///
    /// >>> np.from_dlpack(bn.arange(3).to("cpu"))
    /// array([0, 1, 2])
    #[pyo3(signature = (*, stream = None, max_version = None, dl_device = None, copy = None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<&Object>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(i32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Object<'py>> {
        self.read("__dlpack__", |x| {
            check_exportable(x, self.0.is_leaf(), "DLPack")?;
            let refuse = |reason: String| Err(refusal(py, "__dlpack__", reason));
            let (own, wants_copy) = (self.__dlpack_device__()?, copy == Some(true));
            let offer = match dl_device.unwrap_or(own) {
                HOST if stream.is_some() => {
                    bail!(Argument, "host memory has no stream; pass stream=None")
                }
                HOST => Offer::on_host(x, wants_copy)?,
                // The elements are there by the time that this returns, so any stream may read them.
                wanted @ (CUDA, _) if wanted == own => Offer::on_cuda(x, wants_copy)?,
                _ => {
                    let remedy =
                        "only the CPU and a tensor's own CUDA device get it; use x.to(\"cpu\")";
                    return refuse(format!("this tensor is on {}, and {remedy}", x.device()));
                }
            };
            if offer.is_copy && copy == Some(false) {
                let reason = "only a dense or transposed tensor needs no copy, on its own device";
                return refuse(format!("{reason}; leave out copy=False"));
            }
            Ok(match max_version {
                Some((1.., _)) => lend::<Versioned>(py, offer)?,
                _ => lend::<Unversioned>(py, offer)?,
            })
        })
    }
}

/// Another library's memory, which is handed back when this is dropped.
struct Borrowed {
    _lender: Owner,
    bytes: (*const u8, usize),
}

// SAFETY: the memory is only read.
unsafe impl Send for Borrowed {}

impl AsRef<[u8]> for Borrowed {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the lender vouches for the range that its shape and strides cover.
        unsafe { std::slice::from_raw_parts(self.bytes.0, self.bytes.1) }
    }
}

struct Lender<M: Managed>(*mut M);

// SAFETY: the protocol lets any thread call the deleter.
unsafe impl<M: Managed> Send for Lender<M> {}

impl<M: Managed> Drop for Lender<M> {
    fn drop(&mut self) {
        // SAFETY: the capsule has been renamed, so only this calls the deleter.
        unsafe { (*self.0).deleter().inspect(|delete| delete(self.0)) };
    }
}

/// The value in `capsule`, if that has the name of an `M`.
fn take<M: Managed>(capsule: &Object) -> Outcome<Option<Value>> {
    let (py, raw, [name, used]) = (capsule.py(), capsule.as_ptr(), M::NAMES.map(CStr::as_ptr));
    // SAFETY: a capsule of this name points to an `M`, which lives until its deleter is called.
    let (managed, description) = unsafe {
        if ffi::PyCapsule_IsValid(raw, name) != 1 {
            return Ok(None);
        }
        let managed = ffi::PyCapsule_GetPointer(raw, name).cast::<M>();
        (managed, (*managed).description())
    };
    let Some(d) = description.filter(|d| [HOST.0, CUDA].contains(&d.device[0])) else {
        return Err(refusal(
            py,
            "from_dlpack",
            "expected host or CUDA memory under version 1 of DLPack".into(),
        ));
    };
    let Some(dtype) =
        DType::ALL.into_iter().find(|&dtype| (code(dtype), 1) == ((d.code, d.bits), d.lanes))
    else {
        bail!(DType, "Burnish has no dtype for DLPack's kind {} of {} bits", d.code, d.bits);
    };
    let Some(rank) = usize::try_from(d.rank).ok().filter(|&rank| rank <= MAX_RANK) else {
        bail!(Shape, "a tensor has at most {MAX_RANK} axes, got {}", d.rank);
    };
    // SAFETY: the shape, and the strides if they are given, have an entry for each axis.
    let read =
        |list: *const i64| (0..rank).map(|axis| unsafe { *list.add(axis) }).collect::<Vec<_>>();
    let mut layout = Layout::contiguous(&burnish_core::ops::shape_of(&read(d.shape))?);
    let device =
        if d.device[0] == CUDA { format!("cuda:{}", d.device[1]).parse()? } else { Device::CPU };
    if layout.numel() == 0 {
        return Ok(Some(Value::from_bytes(&[], &layout.shape, dtype, device)?));
    } else if !d.strides.is_null() {
        layout.strides = read(d.strides).into_iter().map(|stride| stride as isize).collect();
    }
    let ((low, high), size) = (layout.span(), dtype.size() as isize);
    let first = d.data.cast::<u8>().wrapping_offset(d.byte_offset as isize + low * size);
    layout.offset = -low;
    // SAFETY: the name is static. From here on the memory is ours to hand back.
    unsafe { ffi::PyCapsule_SetName(raw, used) };
    let lender = Owner::new(Lender(managed));
    if device != Device::CPU {
        // SAFETY: the lender vouches for the range that its shape and strides cover.
        return Ok(Some(unsafe { device::copy_cuda(device, first.addr() as u64, layout, dtype) }?));
    }
    let borrowed = Borrowed { _lender: lender, bytes: (first, ((high - low) * size) as usize) };
    Ok(Some(Value::borrow(borrowed, layout, dtype)?))
}

/// A tensor on the host memory in a DLPack capsule, or a copy of its CUDA memory.
#[pyfunction]
#[pyo3(signature = (capsule, /))]
fn borrow_dlpack(capsule: &Object) -> PyResult<PyTensor> {
    make("from_dlpack", || match take::<Versioned>(capsule)? {
        Some(value) => Ok(value),
        None => take::<Unversioned>(capsule)?
            .ok_or_else(|| wrong_type("an unused DLPack capsule", capsule)),
    })
}

pub fn register(m: &Bound<'_, PyModule>) -> PyResult<()> {
    crate::export!(m: borrow_dlpack);
    Ok(())
}
