//! Convolution by cuDNN.
//!
//! Only algorithms that multiply the factors as they are may be chosen. Winograd's and the FFT lose
//! digits and spread a NaN, and those that add with atomics do not repeat their results.

use std::ffi::c_void;
use std::ptr::from_ref;
use std::sync::Arc;

use burnish_ir::{ConvKind, DType, Layout, Precision};
use cubecl_core::prelude::Client;
use cubecl_core::server::Handle;
use cudarc::cudnn::sys::cudnnConvolutionBwdDataAlgo_t::{self as InputGrad, *};
use cudarc::cudnn::sys::cudnnConvolutionBwdFilterAlgo_t::{self as WeightGrad, *};
use cudarc::cudnn::sys::cudnnConvolutionFwdAlgo_t::{self as Forward, *};
use cudarc::cudnn::sys::{self, cudnnDataType_t as Type, cudnnMathType_t as Math};
use cudarc::driver::sys::CUstream;

use super::libraries::{CUDNN, call};
use super::native::{Owned, Raw, addresses, failure};
use crate::device::Outcome;
use crate::native::{Pin, Routine};
use crate::problem::ConvProblem;

const MAX_WORKSPACE: usize = 256 << 20;
/// More than any direction has algorithms, counting each kind of arithmetic.
const MAX_CHOICES: usize = 32;

#[derive(Clone, Copy)]
pub struct Library(pub Raw<sys::cudnnHandle_t>);

#[derive(Clone, Copy)]
enum Algorithm {
    Forward(Forward),
    InputGrad(InputGrad),
    WeightGrad(WeightGrad),
}

struct Convolution {
    library: Library,
    x: Owned<sys::cudnnTensorStruct>,
    w: Owned<sys::cudnnFilterStruct>,
    y: Owned<sys::cudnnTensorStruct>,
    how: Owned<sys::cudnnConvolutionStruct>,
    algorithm: Algorithm,
    workspace_bytes: usize,
}

fn tensor(kind: Type, shape: [usize; 4]) -> Option<Owned<sys::cudnnTensorStruct>> {
    let strides: Vec<i32> =
        Layout::channels_last(&shape).strides.iter().map(|&n| n as i32).collect();
    // SAFETY: the descriptor is live until it is dropped, and both lists have four entries.
    unsafe {
        let tensor = Owned::new(
            |at| call!(CUDNN.cudnnCreateTensorDescriptor(at)).ok(),
            |it| _ = call!(CUDNN.cudnnDestroyTensorDescriptor(it)),
        )?;
        call!(CUDNN.cudnnSetTensorNdDescriptor(
            tensor.get(),
            kind,
            4,
            shape.map(|n| n as i32).as_ptr(),
            strides.as_ptr(),
        ))
        .ok()?;
        Some(tensor)
    }
}

impl Library {
    pub fn new(stream: Raw<CUstream>) -> Option<Library> {
        let mut handle = std::ptr::null_mut();
        // SAFETY: the pointer is to a live handle.
        unsafe { call!(CUDNN.cudnnCreate(&mut handle)) }.ok()?;
        // SAFETY: both are live for good.
        unsafe { call!(CUDNN.cudnnSetStream(handle, stream.0.cast())) }
            .ok()
            .map(|()| Library(Raw(handle)))
    }

    pub fn prepare(&self, problem: &ConvProblem) -> Option<Arc<dyn Routine>> {
        let ConvProblem { conv, shapes, dtype, .. } = problem;
        let (element, math) = match (dtype, conv.precision) {
            (DType::F16, _) => (Type::CUDNN_DATA_HALF, Math::CUDNN_TENSOR_OP_MATH),
            (DType::BF16, _) => (Type::CUDNN_DATA_BFLOAT16, Math::CUDNN_TENSOR_OP_MATH),
            (_, Precision::Tf32) => (Type::CUDNN_DATA_FLOAT, Math::CUDNN_TENSOR_OP_MATH),
            _ => (Type::CUDNN_DATA_FLOAT, Math::CUDNN_FMA_MATH),
        };
        let window = [&conv.window.padding, &conv.window.stride, &conv.window.dilation];
        let [padding, stride, dilation] = window.map(|pair| [pair[0] as i32, pair[1] as i32]);
        let (x, y) = (tensor(element, shapes[0])?, tensor(element, shapes[2])?);
        // SAFETY: each descriptor is live until it is dropped, each list has the entries that it is
        // said to have, and zeros are a valid entry of a list of choices.
        unsafe {
            let w = Owned::new(
                |at| call!(CUDNN.cudnnCreateFilterDescriptor(at)).ok(),
                |it| _ = call!(CUDNN.cudnnDestroyFilterDescriptor(it)),
            )?;
            let (format, shape) =
                (sys::cudnnTensorFormat_t::CUDNN_TENSOR_NHWC, shapes[1].map(|n| n as i32));
            call!(CUDNN.cudnnSetFilterNdDescriptor(w.get(), element, format, 4, shape.as_ptr()))
                .ok()?;
            let how = Owned::new(
                |at| call!(CUDNN.cudnnCreateConvolutionDescriptor(at)).ok(),
                |it| _ = call!(CUDNN.cudnnDestroyConvolutionDescriptor(it)),
            )?;
            let (mode, sums) =
                (sys::cudnnConvolutionMode_t::CUDNN_CROSS_CORRELATION, Type::CUDNN_DATA_FLOAT);
            call!(CUDNN.cudnnSetConvolutionNdDescriptor(
                how.get(),
                2,
                padding.as_ptr(),
                stride.as_ptr(),
                dilation.as_ptr(),
                mode,
                sums,
            ))
            .ok()?;
            call!(
                CUDNN
                    .cudnnSetConvolutionGroupCount(how.get(), (shapes[0][1] / shapes[1][1]) as i32)
            )
            .ok()?;
            call!(CUDNN.cudnnSetConvolutionMathType(how.get(), math)).ok()?;

            // The best of the `allowed` algorithms that works with our own kind of arithmetic.
            macro_rules! choose {
                ($variant:ident, $list:ident, $workspace:ident, $a:ident, $b:ident, $c:ident, $allowed:pat) => {{
                    let (handle, a, b, how, c) =
                        (self.0.0, $a.get(), $b.get(), how.get(), $c.get());
                    let (mut choices, mut count) = ([std::mem::zeroed(); MAX_CHOICES], 0);
                    call!(CUDNN.$list(
                        handle,
                        a,
                        b,
                        how,
                        c,
                        MAX_CHOICES as i32,
                        &mut count,
                        choices.as_mut_ptr(),
                    ))
                    .ok()?;
                    choices[..count as usize].iter().find_map(|choice| {
                        let repeats =
                            choice.determinism == sys::cudnnDeterminism_t::CUDNN_DETERMINISTIC;
                        let mut bytes = 0;
                        choice
                            .status
                            .result()
                            .ok()
                            .filter(|()| repeats && matches!(choice.algo, $allowed))?;
                        call!(CUDNN.$workspace(handle, a, b, how, c, choice.algo, &mut bytes))
                            .ok()?;
                        (bytes <= MAX_WORKSPACE)
                            .then_some((Algorithm::$variant(choice.algo), bytes))
                    })?
                }};
            }
            #[rustfmt::skip]
            let (algorithm, workspace_bytes) = match conv.kind {
                ConvKind::Forward => choose!(
                    Forward, cudnnGetConvolutionForwardAlgorithm_v7,
                    cudnnGetConvolutionForwardWorkspaceSize, x, w, y,
                    CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_GEMM
                        | CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM
                ),
                ConvKind::InputGrad => choose!(
                    InputGrad, cudnnGetConvolutionBackwardDataAlgorithm_v7,
                    cudnnGetConvolutionBackwardDataWorkspaceSize, w, y, x,
                    CUDNN_CONVOLUTION_BWD_DATA_ALGO_0 | CUDNN_CONVOLUTION_BWD_DATA_ALGO_1
                ),
                ConvKind::WeightGrad => choose!(
                    WeightGrad, cudnnGetConvolutionBackwardFilterAlgorithm_v7,
                    cudnnGetConvolutionBackwardFilterWorkspaceSize, x, y, w,
                    CUDNN_CONVOLUTION_BWD_FILTER_ALGO_0 | CUDNN_CONVOLUTION_BWD_FILTER_ALGO_1
                ),
            };
            Some(Arc::new(Convolution { library: *self, x, w, y, how, algorithm, workspace_bytes }))
        }
    }
}

impl Routine for Convolution {
    fn workspace_bytes(&self) -> usize {
        self.workspace_bytes
    }

    unsafe fn launch(&self, client: &Client, buffers: &[Handle]) -> Outcome<Vec<Pin>> {
        let (at, pins) = addresses(client, buffers)?;
        let [a, b, c, room] = [0, 1, 2, 3].map(|buffer| at[buffer] as *mut c_void);
        let [one, zero] = [&1f32, &0f32].map(|factor| from_ref(factor).cast());
        let (handle, how, bytes) = (self.library.0.0, self.how.get(), self.workspace_bytes);
        let (x, w, y) = (self.x.get(), self.w.get(), self.y.get());
        // SAFETY: the caller's contract. Only the device's thread gets here.
        #[rustfmt::skip]
        let status = unsafe {
            match self.algorithm {
                Algorithm::Forward(algorithm) => call!(CUDNN.cudnnConvolutionForward(
                    handle, one, x, a, w, b, how, algorithm, room, bytes, zero, y, c)),
                Algorithm::InputGrad(algorithm) => call!(CUDNN.cudnnConvolutionBackwardData(
                    handle, one, w, b, y, a, how, algorithm, room, bytes, zero, x, c)),
                Algorithm::WeightGrad(algorithm) => call!(CUDNN.cudnnConvolutionBackwardFilter(
                    handle, one, x, a, y, b, how, algorithm, room, bytes, zero, w, c)),
            }
        };
        status.map(|()| pins).map_err(|error| failure("cuDNN", error))
    }
}
