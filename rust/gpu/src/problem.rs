//! A matmul, a convolution or attention, as far as a library needs to know it.

#![cfg_attr(not(feature = "cuda"), allow(dead_code))]

use burnish_ir::{Conv, DType, FastPath, FloatBits, Pattern, Precision};

pub enum Problem {
    Matmul(MatmulProblem),
    Conv(ConvProblem),
    Attention(AttentionProblem),
}

impl Problem {
    pub fn nvidia_path(&self) -> FastPath {
        match self {
            Problem::Matmul(problem) => FastPath::CublasLt(problem.dtype),
            Problem::Conv(problem) => FastPath::Cudnn(problem.dtype),
            Problem::Attention(problem) => FastPath::CudnnAttention(problem.dtype),
        }
    }
}

/// The result is contiguous.
pub struct MatmulProblem {
    pub batches: usize,
    /// The rows, the depth and the columns.
    pub sizes: [usize; 3],
    pub factors: [Matrix; 2],
    pub dtype: DType,
    pub result: DType,
    /// It has the result's dtype.
    pub has_bias: bool,
    pub precision: Precision,
}

#[derive(Clone, Copy)]
pub struct Matrix {
    /// Whether its rows are contiguous, and not its columns.
    pub by_rows: bool,
    /// From one of those to the next.
    pub pitch: usize,
    pub batch_stride: usize,
}

/// On two spatial axes, with the same padding at both ends. All three operands are channels-last.
pub struct ConvProblem {
    pub conv: Conv,
    /// Of the input, the weight and the output.
    pub shapes: [[usize; 4]; 3],
    pub dtype: DType,
    pub result: DType,
}

/// Besides its output, it gives the logarithm of each query's total, as contiguous float32.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct AttentionProblem {
    /// The shapes and the strides of the query, the key, the value and the output, which have
    /// examples, heads, positions and columns.
    pub tensors: [[[i64; 4]; 2]; 4],
    pub dtype: DType,
    pub scale: FloatBits,
    pub pattern: Pattern,
}
