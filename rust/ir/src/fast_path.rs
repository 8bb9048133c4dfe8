//! The ways to compute that a device has to prove before it is trusted with them.

use std::fmt;

use crate::DType;

/// Each has a plain way that gives the same results more slowly.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum FastPath {
    /// For matmul and convolution, on factors of this dtype. Float32 stands for TF32.
    TensorCores(DType),
    /// The same on halves, with NVIDIA's own instructions and asynchronous copies.
    Pipeline(DType),
    Attention,
    AttentionOnTensorCores(DType),
    /// On halves, with NVIDIA's own instructions.
    FlashAttention(DType),
    /// For scatters, which add as this dtype. Those that put go with uint32.
    Atomics(DType),
    /// For threads that combine their values with no barrier.
    Subgroups,
    Graphs,
    CublasLt(DType),
    Cudnn(DType),
    CudnnAttention(DType),
    BurnMatmul(DType),
    BurnConv(DType),
}

impl FastPath {
    pub fn all() -> impl Iterator<Item = FastPath> {
        let products = [
            Self::TensorCores,
            Self::AttentionOnTensorCores,
            Self::CublasLt,
            Self::Cudnn,
            Self::BurnMatmul,
            Self::BurnConv,
        ];
        let products = products.map(|path| [DType::F32, DType::F16, DType::BF16].map(path));
        let atomics = [DType::F32, DType::F64, DType::U32, DType::U64].map(Self::Atomics);
        let halves = [Self::Pipeline, Self::FlashAttention, Self::CudnnAttention]
            .map(|path| [DType::F16, DType::BF16].map(path));
        products.into_iter().flatten().chain(halves.into_iter().flatten()).chain(atomics).chain([
            Self::Attention,
            Self::Subgroups,
            Self::Graphs,
        ])
    }
}

impl fmt::Display for FastPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::TensorCores(dtype) => write!(f, "tensor cores ({dtype})"),
            Self::Pipeline(dtype) => write!(f, "pipelined products ({dtype})"),
            Self::Attention => write!(f, "attention"),
            Self::AttentionOnTensorCores(dtype) => write!(f, "attention on tensor cores ({dtype})"),
            Self::FlashAttention(dtype) => write!(f, "flash attention ({dtype})"),
            Self::Atomics(dtype) => write!(f, "atomics ({dtype})"),
            Self::Subgroups => write!(f, "subgroups"),
            Self::Graphs => write!(f, "graphs"),
            Self::CublasLt(dtype) => write!(f, "cuBLASLt ({dtype})"),
            Self::Cudnn(dtype) => write!(f, "cuDNN ({dtype})"),
            Self::CudnnAttention(dtype) => write!(f, "cuDNN's attention ({dtype})"),
            Self::BurnMatmul(dtype) => write!(f, "Burn's matmul ({dtype})"),
            Self::BurnConv(dtype) => write!(f, "Burn's convolution ({dtype})"),
        }
    }
}
