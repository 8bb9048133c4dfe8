//! Exchanging a CUDA device's memory with another library.

use burnish_ir::{DType, Device, Layout, Result};

use crate::value::Data;
use crate::{Value, eager};

/// A value's memory, which stays as it is while this is kept.
pub struct CudaLoan {
    /// Of the first element.
    pub address: u64,
    /// It is dense.
    pub layout: Layout,
    pub is_copy: bool,
    _memory: Option<Box<dyn Send>>,
}

/// Lends the memory of `x`, or that of a copy if that is wanted or `x` is not dense.
pub fn lend_cuda(x: &Value, wants_copy: bool) -> Result<CudaLoan> {
    eager::check_known(x)?;
    if x.numel() == 0 {
        let layout = Layout::contiguous(x.shape());
        return Ok(CudaLoan { address: 0, layout, is_copy: wants_copy, _memory: None });
    }
    let is_complex = x.dtype.is_complex();
    let is_lent = |real: &Value| {
        let is_dense =
            if is_complex { real.layout.is_contiguous() } else { real.layout.is_dense() };
        matches!(real.data, Data::Buffer(_)) && is_dense
    };
    let is_copy = wants_copy || !is_lent(x.real_form());
    let x = if is_copy { x.copy_as(x.dtype)? } else { x.clone() };
    let Value { data: Data::Buffer(buffer), layout, dtype, .. } = x.real_form() else {
        unreachable!("it is in memory")
    };
    let backend = super::backend(x.device)?;
    let (start, memory) = eager::run_long(usize::MAX, || backend.lend_cuda(buffer))?;
    let address = start + (layout.offset as usize * dtype.size()) as u64;
    let layout = if is_complex { Layout::contiguous(x.shape()) } else { layout.clone() };
    Ok(CudaLoan { address, layout, is_copy, _memory: Some(memory) })
}

/// A copy of the elements of `layout`, which is not empty and counts from `address`.
///
/// # Safety
/// All from `address` to the last of them is memory of `device`.
pub unsafe fn copy_cuda(
    device: Device,
    address: u64,
    layout: Layout,
    dtype: DType,
) -> Result<Value> {
    let (backend, bytes) = (super::backend(device)?, layout.span().1 as usize * dtype.size());
    // SAFETY: the caller's contract.
    let buffer = eager::run_long(usize::MAX, || unsafe { backend.copy_cuda(address, bytes) })?;
    let is_dense = layout.is_dense();
    let value = Value::stored(buffer, dtype, layout, device);
    if is_dense { Ok(value) } else { value.copy_as(dtype) }
}
