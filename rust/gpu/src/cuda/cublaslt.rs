//! Matmul by cuBLASLt.
//!
//! Its matrices are column-major, so it is asked for the result's transpose, `b.T @ a.T`. ReLU is
//! left to our own kernels, since it does not promise to keep a NaN.

use std::ffi::c_void;
use std::ptr::from_ref;
use std::sync::Arc;

use burnish_ir::{DType, Precision};
use cubecl_core::prelude::Client;
use cubecl_core::server::Handle;
use cudarc::cublaslt::sys::cublasLtMatmulDescAttributes_t::*;
use cudarc::cublaslt::sys::cublasLtMatmulPreferenceAttributes_t::*;
use cudarc::cublaslt::sys::cublasLtMatrixLayoutAttribute_t::*;
use cudarc::cublaslt::sys::{self, cublasComputeType_t as Compute, cudaDataType_t as Type};
use cudarc::driver::sys::CUstream;

use super::libraries::{CUBLASLT, call};
use super::native::{Owned, Raw, addresses, failure};
use crate::device::Outcome;
use crate::native::{OPERAND_ALIGNMENT, Pin, Routine};
use crate::problem::{MatmulProblem, Matrix};

/// What NVIDIA recommends for its largest cards.
const MAX_WORKSPACE: u64 = 32 << 20;

#[derive(Clone, Copy)]
pub struct Library {
    handle: Raw<sys::cublasLtHandle_t>,
    stream: Raw<CUstream>,
}

struct Matmul {
    library: Library,
    description: Owned<sys::cublasLtMatmulDescOpaque_t>,
    /// Of `b`, `a` and the result.
    layouts: [Owned<sys::cublasLtMatrixLayoutOpaque_t>; 3],
    choice: sys::cublasLtMatmulHeuristicResult_t,
}

/// Calls one of the `*SetAttribute` functions.
macro_rules! set {
    ($function:ident, $object:expr, $attribute:expr, $value:expr) => {{
        let value = $value;
        call!(CUBLASLT.$function(
            $object.get(),
            $attribute,
            from_ref(&value).cast(),
            size_of_val(&value)
        ))
    }};
}

/// The layout of the transposes of `batches` matrices of `sides`.
fn layout(
    dtype: DType,
    [rows, columns]: [usize; 2],
    matrix: Matrix,
    batches: usize,
) -> Option<Owned<sys::cublasLtMatrixLayoutOpaque_t>> {
    let kind = match dtype {
        DType::F16 => Type::CUDA_R_16F,
        DType::BF16 => Type::CUDA_R_16BF,
        _ => Type::CUDA_R_32F,
    };
    let [rows, columns] = if matrix.by_rows { [columns, rows] } else { [rows, columns] };
    // SAFETY: the layout is live until it is dropped, and each attribute has its documented type.
    unsafe {
        let layout = Owned::new(
            |at| {
                call!(CUBLASLT.cublasLtMatrixLayoutCreate(
                    at,
                    kind,
                    rows as u64,
                    columns as u64,
                    matrix.pitch as i64
                ))
                .ok()
            },
            |layout| _ = call!(CUBLASLT.cublasLtMatrixLayoutDestroy(layout)),
        )?;
        set!(
            cublasLtMatrixLayoutSetAttribute,
            layout,
            CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT,
            batches as i32
        )
        .ok()?;
        set!(
            cublasLtMatrixLayoutSetAttribute,
            layout,
            CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
            matrix.batch_stride as i64
        )
        .ok()?;
        Some(layout)
    }
}

impl Library {
    pub fn new(stream: Raw<CUstream>) -> Option<Library> {
        let mut handle = std::ptr::null_mut();
        // SAFETY: the pointer is to a live handle.
        unsafe { call!(CUBLASLT.cublasLtCreate(&mut handle)) }.ok()?;
        Some(Library { handle: Raw(handle), stream })
    }

    pub fn prepare(&self, problem: &MatmulProblem) -> Option<Arc<dyn Routine>> {
        let MatmulProblem {
            batches, sizes: [rows, depth, columns], factors: [a, b], dtype, ..
        } = *problem;
        let dense = Matrix { by_rows: true, pitch: columns, batch_stride: rows * columns };
        let layouts = [
            layout(dtype, [depth, columns], b, batches)?,
            layout(dtype, [rows, depth], a, batches)?,
            layout(problem.result, [rows, columns], dense, batches)?,
        ];
        let compute = match (dtype, problem.precision) {
            (DType::F32, Precision::Tf32) => Compute::CUBLAS_COMPUTE_32F_FAST_TF32,
            _ => Compute::CUBLAS_COMPUTE_32F,
        };
        // SAFETY: each object is live until it is dropped, and each attribute has its documented type.
        unsafe {
            let description = Owned::new(
                |at| call!(CUBLASLT.cublasLtMatmulDescCreate(at, compute, Type::CUDA_R_32F)).ok(),
                |description| _ = call!(CUBLASLT.cublasLtMatmulDescDestroy(description)),
            )?;
            for (attribute, factor) in
                [(CUBLASLT_MATMUL_DESC_TRANSA, b), (CUBLASLT_MATMUL_DESC_TRANSB, a)]
            {
                // `CUBLAS_OP_N` is 0, and `CUBLAS_OP_T` 1.
                set!(
                    cublasLtMatmulDescSetAttribute,
                    description,
                    attribute,
                    i32::from(!factor.by_rows)
                )
                .ok()?;
            }
            if problem.has_bias {
                let epilogue = sys::cublasLtEpilogue_t::CUBLASLT_EPILOGUE_BIAS;
                set!(
                    cublasLtMatmulDescSetAttribute,
                    description,
                    CUBLASLT_MATMUL_DESC_EPILOGUE,
                    epilogue
                )
                .ok()?;
                // The choice goes by this pointer's alignment. Each launch sets the real one.
                set!(
                    cublasLtMatmulDescSetAttribute,
                    description,
                    CUBLASLT_MATMUL_DESC_BIAS_POINTER,
                    OPERAND_ALIGNMENT
                )
                .ok()?;
            }
            let wishes = Owned::new(
                |at| call!(CUBLASLT.cublasLtMatmulPreferenceCreate(at)).ok(),
                |wishes| _ = call!(CUBLASLT.cublasLtMatmulPreferenceDestroy(wishes)),
            )?;
            set!(
                cublasLtMatmulPreferenceSetAttribute,
                wishes,
                CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                MAX_WORKSPACE
            )
            .ok()?;
            // The other ways to add up partial results round them to the result's dtype.
            let scheme = sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
            set!(
                cublasLtMatmulPreferenceSetAttribute,
                wishes,
                CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                scheme
            )
            .ok()?;
            for attribute in [
                CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
                CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
                CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
                CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES,
            ] {
                set!(
                    cublasLtMatmulPreferenceSetAttribute,
                    wishes,
                    attribute,
                    OPERAND_ALIGNMENT as u32
                )
                .ok()?;
            }
            let [b, a, c] = layouts.each_ref().map(Owned::get);
            let (mut choice, mut count) =
                (std::mem::zeroed::<sys::cublasLtMatmulHeuristicResult_t>(), 0);
            #[rustfmt::skip]
            call!(CUBLASLT.cublasLtMatmulAlgoGetHeuristic(
                self.handle.0, description.get(), b, a, c, c, wishes.get(), 1, &mut choice, &mut count,
            )).ok()?;
            choice.state.result().ok().filter(|()| count > 0)?;
            Some(Arc::new(Matmul { library: *self, description, layouts, choice }))
        }
    }
}

impl Routine for Matmul {
    fn workspace_bytes(&self) -> usize {
        self.choice.workspaceSize
    }

    unsafe fn launch(&self, client: &Client, buffers: &[Handle]) -> Outcome<Vec<Pin>> {
        let (at, pins) = addresses(client, buffers)?;
        let ([a, b, c, workspace], [b_layout, a_layout, c_layout]) = (
            [0, 1, 2, 3].map(|buffer| at[buffer] as *mut c_void),
            self.layouts.each_ref().map(Owned::get),
        );
        let [one, zero] = [&1f32, &0f32].map(|factor| from_ref(factor).cast());
        let failed = |error| failure("cuBLASLt", error);
        // SAFETY: the caller's contract. Only the device's thread gets here.
        unsafe {
            if let Some(&bias) = at.get(4) {
                set!(
                    cublasLtMatmulDescSetAttribute,
                    self.description,
                    CUBLASLT_MATMUL_DESC_BIAS_POINTER,
                    bias
                )
                .map_err(failed)?;
            }
            let Library { handle, stream } = self.library;
            let (description, algorithm, bytes) =
                (self.description.get(), &self.choice.algo, self.workspace_bytes());
            #[rustfmt::skip]
            call!(CUBLASLT.cublasLtMatmul(handle.0, description, one, b, b_layout, a, a_layout, zero, c, c_layout,
                c, c_layout, algorithm, workspace, bytes, stream.0.cast())).map_err(failed)?;
        }
        Ok(pins)
    }
}
