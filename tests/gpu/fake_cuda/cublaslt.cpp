// cuBLASLt: products of column-major matrices, in strided batches.
#include "library.h"

#pragma GCC visibility push(default)
#include <cublasLt.h>
#pragma GCC visibility pop

#define SERVE(...) \
    return cublasStatus_t(serve(__func__, [&]([[maybe_unused]] Call& call) __VA_ARGS__))

void valid_if(bool condition, const char* otherwise) {
    if (!condition) throw Refusal{CUBLAS_STATUS_INVALID_VALUE, otherwise, true};
}

void supported_if(bool condition, const char* otherwise) {
    if (!condition) throw Refusal{CUBLAS_STATUS_NOT_SUPPORTED, otherwise, false};
}

void launched_if(bool condition, const std::string& otherwise) {
    if (!condition) throw Refusal{CUBLAS_STATUS_EXECUTION_FAILED, otherwise, false};
}

size_t cublasLtGetVersion() { return REAL(cublasLtGetVersion)(); }
const char* cublasLtGetStatusName(cublasStatus_t s) { return REAL(cublasLtGetStatusName)(s); }
const char* cublasLtGetStatusString(cublasStatus_t s) { return REAL(cublasLtGetStatusString)(s); }
cublasStatus_t cublasLtCreate(cublasLtHandle_t* out) { SERVE({ open_session(out); }); }
cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) { SERVE({ close_session(handle); }); }

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* out, cublasComputeType_t compute,
                                        cudaDataType_t scale) {
    SERVE({ created(out, REAL(cublasLtMatmulDescCreate)(out, compute, scale)); });
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* out, cudaDataType type,
                                          uint64_t rows, uint64_t columns, int64_t leading) {
    SERVE({ created(out, REAL(cublasLtMatrixLayoutCreate)(out, type, rows, columns, leading)); });
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* out) {
    SERVE({ created(out, REAL(cublasLtMatmulPreferenceCreate)(out)); });
}

#define DESCRIPTOR(Name, Attribute) \
    cublasStatus_t Name##Destroy(Name##_t it) { SERVE({ destroy(it, REAL(Name##Destroy)); }); } \
    cublasStatus_t Name##SetAttribute(Name##_t it, Attribute key, const void* from, size_t size) { \
        SERVE({ real_accepts(REAL(Name##SetAttribute)(alive(it), key, from, size)); }); \
    } \
    template <class T> static T get(Name##_t it, Attribute key) { \
        T value; \
        real_accepts(REAL(Name##GetAttribute)(alive(it), key, &value, sizeof value, nullptr)); \
        return value; \
    }
DESCRIPTOR(cublasLtMatmulDesc, cublasLtMatmulDescAttributes_t)
DESCRIPTOR(cublasLtMatrixLayout, cublasLtMatrixLayoutAttribute_t)
DESCRIPTOR(cublasLtMatmulPreference, cublasLtMatmulPreferenceAttributes_t)

namespace {

constexpr size_t WORKSPACE_ALIGNMENT = 256, WIDEST_LOAD = 16, SPLITS = 4;

Number number(int type) {
    supported_if(type == CUDA_R_32F || type == CUDA_R_16F || type == CUDA_R_16BF,
                 "only float32, float16 and bfloat16 are simulated");
    supported_if(type != CUDA_R_16BF || arch() >= 80, "bfloat16 needs sm_80");
    if (type == CUDA_R_32F) return Number::Float32;
    return type == CUDA_R_16F ? Number::Float16 : Number::BFloat16;
}

enum Axis { BATCH, ROW, COLUMN };

Array matrix(cublasLtMatrixLayout_t layout, int operation = CUBLAS_OP_N) {
    auto rows = get<uint64_t>(layout, CUBLASLT_MATRIX_LAYOUT_ROWS);
    auto columns = get<uint64_t>(layout, CUBLASLT_MATRIX_LAYOUT_COLS);
    auto leading = get<int64_t>(layout, CUBLASLT_MATRIX_LAYOUT_LD);
    auto batches = get<int32_t>(layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT);
    auto step = get<int64_t>(layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET);
    valid_if(get<int32_t>(layout, CUBLASLT_MATRIX_LAYOUT_ORDER) == CUBLASLT_ORDER_COL,
             "only column-major matrices are simulated");
    valid_if(rows > 0 && columns > 0 && batches > 0, "a matrix is empty");
    valid_if(leading >= int64_t(rows), "a leading dimension is less than the number of rows");
    valid_if(step >= 0, "the stride of a batch is negative");
    valid_if(operation >= CUBLAS_OP_N && operation <= CUBLAS_OP_C, "a transposition is unknown");
    supported_if(columns <= INT32_MAX && leading <= INT32_MAX, "a matrix is too large");
    Array array = {number(get<uint32_t>(layout, CUBLASLT_MATRIX_LAYOUT_TYPE)),
                   {size_t(batches), rows, columns, 1, 1},
                   {size_t(step), 1, size_t(leading)}};
    if (operation != CUBLAS_OP_N) {
        std::swap(array.shape[ROW], array.shape[COLUMN]);
        std::swap(array.strides[ROW], array.strides[COLUMN]);
    }
    return array;
}

// What the heuristics choose. It lives in NVIDIA's opaque structure.
struct Algorithm {
    size_t problem, workspace;
    uint32_t reduction, alignments[4], bias_alignment;
};
static_assert(sizeof(Algorithm) <= sizeof(cublasLtMatmulAlgo_t));

struct Product {
    Array a, b, c, d, bias;
    Number factors;
    bool has_bias, has_relu;
    const void* bias_pointer;

    Product(cublasLtMatmulDesc_t operation, cublasLtMatrixLayout_t a_layout,
            cublasLtMatrixLayout_t b_layout, cublasLtMatrixLayout_t c_layout,
            cublasLtMatrixLayout_t d_layout) {
        auto attribute = [&](auto key) { return get<int32_t>(operation, key); };
        a = matrix(a_layout, attribute(CUBLASLT_MATMUL_DESC_TRANSA));
        b = matrix(b_layout, attribute(CUBLASLT_MATMUL_DESC_TRANSB));
        c = matrix(c_layout), d = matrix(d_layout);
        valid_if(a.shape[COLUMN] == b.shape[ROW], "the factors differ in depth");
        for (const Array& result : {c, d})
            valid_if(result.shape[ROW] == a.shape[ROW] && result.shape[COLUMN] == b.shape[COLUMN],
                     "C or D does not have the product's shape");
        for (const Array& other : {a, b, c})
            valid_if(other.shape[BATCH] == d.shape[BATCH], "the batch counts differ");
        supported_if(attribute(CUBLASLT_MATMUL_DESC_TRANSC) == CUBLAS_OP_N, "C is transposed");
        valid_if(attribute(CUBLASLT_MATMUL_DESC_POINTER_MODE) == CUBLASLT_POINTER_MODE_HOST,
                 "only scalars on the host are simulated");

        int compute = attribute(CUBLASLT_MATMUL_DESC_COMPUTE_TYPE);
        bool fast = compute == CUBLAS_COMPUTE_32F_FAST_TF32;
        valid_if(fast || compute == CUBLAS_COMPUTE_32F || compute == CUBLAS_COMPUTE_32F_PEDANTIC,
                 "only sums in float32 are simulated");
        valid_if(attribute(CUBLASLT_MATMUL_DESC_SCALE_TYPE) == CUDA_R_32F,
                 "sums in float32 need a scale type of float32");
        supported_if(a.type == b.type && c.type == d.type, "A and B, or C and D, differ in type");
        supported_if(d.type == a.type || d.type == Number::Float32,
                     "the result is neither of the factors' type nor float32");
        supported_if(!fast || a.type == Number::Float32, "TF32 is for factors of float32");
        factors = fast && arch() >= 80 ? Number::TF32 : a.type;

        int epilogue = attribute(CUBLASLT_MATMUL_DESC_EPILOGUE);
        has_bias = epilogue == CUBLASLT_EPILOGUE_BIAS || epilogue == CUBLASLT_EPILOGUE_RELU_BIAS;
        has_relu = epilogue == CUBLASLT_EPILOGUE_RELU || epilogue == CUBLASLT_EPILOGUE_RELU_BIAS;
        valid_if(has_bias || has_relu || epilogue == CUBLASLT_EPILOGUE_DEFAULT,
                 "only the epilogues for bias and relu are simulated");
        int bias_type = attribute(CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE);
        supported_if(!has_bias || bias_type == -1 || number(bias_type) == d.type,
                     "the bias does not have the result's type");
        bias_pointer = get<const void*>(operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER);
        bias = d;
        bias.strides[BATCH] = get<int64_t>(operation, CUBLASLT_MATMUL_DESC_BIAS_BATCH_STRIDE);
        bias.strides[COLUMN] = 0;
    }

    // An algorithm suits only the problem that it was chosen for.
    size_t fingerprint() const {
        size_t hash = int(factors) * 4 + has_bias * 2 + has_relu;
        for (const Array& array : {a, b, c, d})
            for (int axis : {BATCH, ROW, COLUMN})
                for (size_t x : {array.shape[axis], array.strides[axis], size_t(array.type)})
                    hash = (hash ^ x) * 0x100000001b3;
        return hash;
    }

    // Those that round partial sums to the result's type come first, as they may on a card.
    std::vector<Algorithm> algorithms(size_t workspace, uint32_t reductions, Algorithm base) const {
        base.problem = fingerprint();
        base.bias_alignment = WIDEST_LOAD;
        while (!is_aligned(bias_pointer, base.bias_alignment)) base.bias_alignment /= 2;
        const std::pair<uint32_t, size_t> schemes[] = {
            {CUBLASLT_REDUCTION_SCHEME_OUTPUT_TYPE, SPLITS * d.count() * size_of(d.type)},
            {CUBLASLT_REDUCTION_SCHEME_INPLACE, 1024},
            {CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE, SPLITS * d.count() * sizeof(float)},
            {CUBLASLT_REDUCTION_SCHEME_NONE, 0},
        };
        std::vector<Algorithm> found;
        for (auto [scheme, bytes] : schemes) {
            base.reduction = scheme, base.workspace = bytes;
            if ((scheme & reductions) == scheme && bytes <= workspace) found.push_back(base);
        }
        return found;
    }

    std::vector<float> multiply(size_t splits, Number partial) const {
        size_t m = d.shape[ROW], n = d.shape[COLUMN], depth = a.shape[COLUMN];
        std::vector<float> left = a.read(factors), right = b.read(factors), out(d.count()), sums(n);
        for (size_t row = 0; row < d.shape[BATCH] * m; row++) {
            for (size_t split = 0; split < splits; split++) {
                sums.assign(n, 0);
                for (size_t k = depth * split / splits; k < depth * (split + 1) / splits; k++) {
                    const float x = left[row * depth + k], *y = &right[(row / m * depth + k) * n];
                    for (size_t j = 0; j < n; j++) sums[j] += x * y[j];
                }
                for (size_t j = 0; j < n; j++) out[row * n + j] += round_to(partial, sums[j]);
            }
        }
        return out;
    }

    void finish(std::vector<float> values, float alpha, float beta) const {
        blend(values, alpha, beta, c);
        if (has_bias) blend(values, 1, 1, bias);
        // Nothing is promised for a NaN, and a card's plain maximum drops it.
        for (float& x : values) x = has_relu && !(x > 0) ? 0 : x;
        d.write(values);
    }
};

}  // namespace

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(
    cublasLtHandle_t handle, cublasLtMatmulDesc_t operation, cublasLtMatrixLayout_t a,
    cublasLtMatrixLayout_t b, cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
    cublasLtMatmulPreference_t preference, int wanted, cublasLtMatmulHeuristicResult_t results[],
    int* count) {
    SERVE({
        session(handle);
        valid_if(wanted > 0 && results && count, "there is no room for results");
        *count = 0;
        for (int i = 0; i < wanted; i++) (results[i] = {}).state = CUBLAS_STATUS_NOT_SUPPORTED;
        Product product(operation, a, b, c, d);
        Algorithm base = {};
        uint32_t* alignment = base.alignments;
        for (auto key : {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
                         CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
                         CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
                         CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
            *alignment = get<uint32_t>(preference, key);
            valid_if(__builtin_popcount(*alignment++) == 1, "an alignment is not a power of two");
        }
        supported_if(!heuristics_are("unsupported"), "the heuristics are switched off");
        if (heuristics_are("empty")) return;
        auto workspace = get<uint64_t>(preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES);
        auto reductions = get<uint32_t>(preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK);
        for (const Algorithm& algorithm : product.algorithms(workspace, reductions, base)) {
            if (*count == wanted) break;
            auto& result = results[(*count)++];
            memcpy(&result.algo, &algorithm, sizeof algorithm);
            result.workspaceSize = algorithm.workspace;
            result.state = CUBLAS_STATUS_SUCCESS;
            result.wavesCount = 1;
        }
    });
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation,
                              const void* alpha_at, const void* a, cublasLtMatrixLayout_t a_layout,
                              const void* b, cublasLtMatrixLayout_t b_layout, const void* beta_at,
                              const void* c, cublasLtMatrixLayout_t c_layout, void* d,
                              cublasLtMatrixLayout_t d_layout, const cublasLtMatmulAlgo_t* chosen,
                              void* scratch, size_t scratch_size, cudaStream_t stream) {
    SERVE({
        session(handle);
        Product p =
            insisting([&] { return Product(operation, a_layout, b_layout, c_layout, d_layout); });
        // With no algorithm, the library chooses one under the default preference.
        Algorithm algorithm = p.algorithms(0, 0, {0, 0, 0, {256, 256, 256, 256}, 0}).front();
        if (chosen) memcpy(&algorithm, chosen, sizeof algorithm);
        valid_if(algorithm.problem == p.fingerprint(), "the algorithm is for another problem");
        const uint32_t* alignment = algorithm.alignments;
        for (const void* pointer : {a, b, c, static_cast<const void*>(d)})
            valid_if(is_aligned(pointer, *alignment++),
                     "a matrix is less aligned than the preference promised");
        Workspace workspace(scratch, scratch_size, algorithm.workspace, WORKSPACE_ALIGNMENT);
        float alpha = scalar(alpha_at), beta = scalar(beta_at);

        p.a.place(a), p.b.place(b), p.d.place(d);
        std::vector accesses = {p.a.access(false), p.b.access(false), p.d.access(true),
                                workspace.access()};
        valid_if(!p.d.overlaps_itself(), "the matrices of D overlap");
        valid_if(c != d || !memcmp(p.c.strides, p.d.strides, sizeof p.c.strides),
                 "C is D, with another layout");
        if (beta != 0) p.c.place(c);
        if (beta != 0 && c != d) accesses.push_back(p.c.access(false));
        if (p.has_bias) {
            p.bias.place(p.bias_pointer);
            valid_if(is_aligned(p.bias_pointer, algorithm.bias_alignment),
                     "the bias is less aligned than the one that the heuristics saw");
            accesses.push_back(p.bias.access(false));
        }

        size_t splits = algorithm.reduction ? SPLITS : 1;
        bool is_coarse = algorithm.reduction & ~CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
        Number partial = is_coarse ? p.d.type : Number::Float32;
        call.note("factors", name_of(p.factors)), call.note("sums", name_of(partial));
        call.note("result", name_of(p.d.type)), call.note("batches", p.d.shape[BATCH]);
        call.note("bias", p.has_bias), call.note("relu", p.has_relu);
        call.note("workspace", algorithm.workspace);
        call.submit(stream, accesses, [=] {
            workspace.spoil();
            p.finish(p.multiply(splits, partial), alpha, beta);
        });
    });
}
