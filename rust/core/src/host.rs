//! Values to and from the host's memory. These work on real data even while tracing.

use burnish_ir::{
    Buffer, DType, Device, Layout, Number, Result, Scalar, Size, Tuple, bail, check_shape,
};

use crate::profile::{self, KernelInfo};
use crate::value::Data;
use crate::{Value, device, eager, scope};

/// A value's elements in host memory, which stay unchanged while this lives.
pub struct Host {
    buffer: Buffer,
    dtype: DType,
    layout: Layout,
}

impl Host {
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Strides and offset count elements.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// The address of the first element.
    pub fn address(&self) -> *const u8 {
        let start = self.buffer.host().expect("the buffer is in host memory");
        start.wrapping_offset(self.layout.offset * self.dtype.size() as isize)
    }

    /// For memory that goes to a library which may ignore that it is read-only.
    pub fn expose(&self) {
        self.buffer.expose();
    }

    /// The elements, if they are contiguous.
    pub fn bytes(&self) -> Option<&[u8]> {
        let len = self.layout.numel() * self.dtype.size();
        // SAFETY: contiguous elements are `len` bytes of a buffer that is shared, so never written.
        self.layout
            .is_contiguous()
            .then(|| unsafe { std::slice::from_raw_parts(self.address(), len) })
    }
}

/// New contiguous memory on the CPU, to be written and then made a value.
pub(crate) struct Blank(Host);

impl Blank {
    pub fn new(shape: &[usize], dtype: DType) -> Result<Blank> {
        let layout = Layout::contiguous(shape);
        let buffer = device::backend(Device::CPU)?.allocate(layout.numel() * dtype.size())?;
        Ok(Blank(Host { buffer, dtype, layout }))
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        let len = self.0.layout.numel() * self.0.dtype.size();
        // SAFETY: the buffer is initialised, at least `len` bytes long, and held only here.
        unsafe { std::slice::from_raw_parts_mut(self.0.address().cast_mut(), len) }
    }

    pub fn finish(self) -> Value {
        Value::stored(self.0.buffer, self.0.dtype, self.0.layout, Device::CPU)
    }
}

impl Value {
    /// The elements of `buffer` at `layout`, which is not empty and counts in `dtype`.
    pub(crate) fn stored(
        buffer: Buffer,
        dtype: DType,
        mut layout: Layout,
        device: Device,
    ) -> Value {
        if dtype.is_complex() {
            layout.strides.iter_mut().for_each(|stride| *stride *= 2);
            layout.offset *= 2;
            layout.shape.push(2);
            layout.strides.push(1);
        }
        Value::new(Data::Buffer(buffer), dtype.real(), layout, device)
            .complex_if(dtype.is_complex())
    }

    /// A new contiguous value, whose bytes `fill` writes.
    pub fn from_fill(
        shape: &[usize],
        dtype: DType,
        device: Device,
        fill: impl FnOnce(&mut [u8]) -> Result<()> + Send,
    ) -> Result<Value> {
        check_shape(shape)?;
        device::check_dtype(device, dtype)?;
        if shape.contains(&0) {
            return Ok(Value::zeros(Size::constants(shape), dtype, device));
        }
        let mut blank = Blank::new(shape, dtype)?;
        eager::run_long(blank.bytes().len() / 4, || fill(blank.bytes()))?;
        let value = blank.finish();
        if device == Device::CPU { Ok(value) } else { value.transfer(device) }
    }

    /// A copy of row-major `bytes`.
    pub fn from_bytes(
        bytes: &[u8],
        shape: &[usize],
        dtype: DType,
        device: Device,
    ) -> Result<Value> {
        check_shape(shape)?;
        let needed = shape.iter().product::<usize>() * dtype.size();
        if bytes.len() != needed {
            bail!(
                Shape,
                "{dtype}{} takes {needed} bytes, got {}",
                Tuple(shape), bytes.len();
                shape = shape, bytes = bytes.len()
            );
        }
        device::check_dtype(device, dtype)?;
        if needed == 0 {
            return Ok(Value::zeros(Size::constants(shape), dtype, device));
        }
        let (backend, work) = (device::backend(device)?, device::effort(device, needed / 4));
        let kernel =
            || KernelInfo::plain("upload", format!("{dtype}{}", Tuple(shape)), device, needed);
        let buffer =
            eager::run_long(work, || profile::timed(device, kernel, || backend.upload(bytes)))?;
        Ok(Value::stored(buffer, dtype, Layout::contiguous(shape), device))
    }

    /// A copy on another device, with no gradient. A dense layout stays as it is.
    pub fn transfer(&self, device: Device) -> Result<Value> {
        device::check_dtype(device, self.dtype)?;
        let buffer = match &self.data {
            Data::Complex(pair) => return Ok(pair.transfer(device)?.complex_if(true)),
            Data::Splat(scalar) => return Ok(Value::splat(*scalar, self.sizes(), device)),
            Data::Buffer(buffer) if self.layout.is_dense() => buffer,
            _ => return self.copy_as(self.dtype)?.transfer(device),
        };
        let (dtype, len) = (self.dtype, self.numel());
        let moved = match buffer.host() {
            Some(_) => {
                let run = Layout { offset: self.layout.offset, ..Layout::contiguous(&[len]) };
                let host = Host { buffer: buffer.clone(), dtype, layout: run };
                Value::from_bytes(
                    host.bytes().expect("a run is contiguous"),
                    &[len],
                    dtype,
                    device,
                )?
            }
            None => {
                let (backend, start) = (device::backend(self.device)?, self.layout.offset as usize);
                let kernel = || {
                    KernelInfo::plain("download", self.to_string(), self.device, len * dtype.size())
                };
                let download = |to: &mut [u8]| {
                    profile::timed(self.device, kernel, || {
                        backend.download(buffer, start * dtype.size(), to)
                    })
                };
                eager::run_long(usize::MAX, || Value::from_fill(&[len], dtype, device, download))?
            }
        };
        Ok(Value { layout: Layout { offset: 0, ..self.layout.clone() }, ..moved })
    }

    /// A value on `owner`'s bytes, which Burnish never writes. The layout must lie within them, and
    /// they must be aligned for `dtype`.
    pub fn borrow(
        owner: impl AsRef<[u8]> + Send + 'static,
        layout: Layout,
        dtype: DType,
    ) -> Result<Value> {
        check_shape(&layout.shape)?;
        if layout.numel() == 0 {
            return Ok(Value::zeros(Size::constants(&layout.shape), dtype, Device::CPU));
        }
        let (bytes, (low, high)) = (owner.as_ref(), layout.span());
        if low < 0
            || high as usize > bytes.len() / dtype.size()
            || bytes.as_ptr().align_offset(dtype.real().size()) != 0
        {
            bail!(Argument, "cannot borrow memory that is misaligned or too short");
        }
        Ok(Value::stored(burnish_cpu::borrow(owner), dtype, layout, Device::CPU))
    }

    /// A contiguous copy in memory of its own, as `dtype`, with no gradient.
    pub fn copy_as(&self, dtype: DType) -> Result<Value> {
        device::check_dtype(self.device, dtype)?;
        if dtype.is_complex() || self.dtype.is_complex() {
            eager::check_known(self)?;
            let cast = scope::untraced(|| self.stop_gradient().cast(dtype))?;
            return Ok(cast.real_form().copy_as(dtype.real())?.complex_if(dtype.is_complex()));
        }
        eager::copy(self, dtype, &Layout::contiguous(self.shape()))
    }

    /// This value or, if its memory is borrowed and so may change, a copy.
    pub fn owned(&self) -> Result<Value> {
        match &self.data {
            _ if !self.is_borrowed() => Ok(self.clone()),
            Data::Complex(pair) => Ok(pair.owned()?.complex_if(true)),
            _ => Ok(Value { history: self.history.clone(), ..self.copy_as(self.dtype)? }),
        }
    }

    pub fn is_borrowed(&self) -> bool {
        matches!(&self.real_form().data, Data::Buffer(buffer) if !buffer.is_owned())
    }

    /// The elements where they lie, with no copy on the CPU.
    pub fn to_host(&self) -> Result<Host> {
        if self.device != Device::CPU {
            return self.transfer(Device::CPU)?.to_host();
        }
        let (buffer, layout) = match &self.data {
            Data::Buffer(buffer) => (buffer.clone(), self.layout.clone()),
            Data::Complex(pair) if self.numel() > 0 => {
                let Host { buffer, layout: Layout { mut strides, offset, .. }, .. } =
                    pair.to_host()?;
                if strides.pop() != Some(1) || strides.iter().chain([&offset]).any(|n| n % 2 != 0) {
                    return self.copy_as(self.dtype)?.to_host();
                }
                let strides = strides.iter().map(|stride| stride / 2).collect();
                (buffer, Layout { shape: self.shape().into(), strides, offset: offset / 2 })
            }
            _ if self.numel() == 0 => {
                (device::backend(Device::CPU)?.allocate(0)?, Layout::contiguous(self.shape()))
            }
            _ => return self.copy_as(self.dtype)?.to_host(),
        };
        Ok(Host { buffer, dtype: self.dtype, layout })
    }

    /// As [`Self::to_host`], with a copy if that is needed for [`Host::bytes`].
    pub fn to_contiguous_host(&self) -> Result<Host> {
        if self.real_form().layout.is_contiguous() {
            self.to_host()
        } else {
            self.copy_as(self.dtype)?.to_host()
        }
    }

    /// The only element.
    pub fn item(&self) -> Result<Number> {
        let [real, imaginary] = self.parts()?.map(Scalar::number);
        let complex = Number::Complex(real.to_f64(), imaginary.to_f64());
        Ok(if self.dtype.is_complex() { complex } else { real })
    }

    pub(crate) fn scalar(&self) -> Result<Scalar> {
        Ok(self.parts()?[0])
    }

    /// The first and last part of the only element. A real one has one part.
    fn parts(&self) -> Result<[Scalar; 2]> {
        if self.numel() != 1 {
            bail!(
                Shape,
                "expected a tensor of one element, got shape {}",
                Tuple(self.shape());
                shape = self.shape()
            );
        }
        let host = self.to_host()?;
        let (bytes, part) = (host.bytes().expect("one element is contiguous"), self.dtype.real());
        Ok([0, bytes.len() - part.size()].map(|at| Scalar::from_bytes(&bytes[at..], part)))
    }
}
