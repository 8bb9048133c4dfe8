// cuDNN: the convolutions of its legacy interface, and attention from a file of its own.
#include "convolution.h"

#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
#pragma GCC visibility push(default)
#include <cudnn_graph.h>
// The rest depend on it.
#include <cudnn_cnn.h>
#pragma GCC visibility pop

#define SERVE(...) \
    return cudnnStatus_t(serve(__func__, [&]([[maybe_unused]] Call& call) __VA_ARGS__))
#define FORWARD_TO(name, it, ...) SERVE({ real_accepts(REAL(name)(alive(it), __VA_ARGS__)); })

using Handle = cudnnHandle_t;
using Tensor = cudnnTensorDescriptor_t;
using Filter = cudnnFilterDescriptor_t;
using Settings = cudnnConvolutionDescriptor_t;

void valid_if(bool condition, const char* otherwise) {
    if (!condition) throw Refusal{CUDNN_STATUS_BAD_PARAM, otherwise, true};
}

void supported_if(bool condition, const char* otherwise) {
    if (!condition) throw Refusal{CUDNN_STATUS_NOT_SUPPORTED, otherwise, false};
}

void launched_if(bool condition, const std::string& otherwise) {
    if (!condition) throw Refusal{CUDNN_STATUS_EXECUTION_FAILED, otherwise, false};
}

size_t cudnnGetVersion() { return REAL(cudnnGetVersion)(); }
const char* cudnnGetErrorString(cudnnStatus_t status) { return REAL(cudnnGetErrorString)(status); }
cudnnStatus_t cudnnCreate(Handle* out) { SERVE({ open_session(out); }); }
cudnnStatus_t cudnnDestroy(Handle handle) { SERVE({ close_session(handle); }); }

cudnnStatus_t cudnnSetStream(Handle handle, cudaStream_t stream) {
    SERVE({ session(handle).stream = stream; });
}

#define DESCRIPTOR(Name) \
    cudnnStatus_t cudnnCreate##Name(cudnn##Name##_t* out) { \
        SERVE({ created(out, REAL(cudnnCreate##Name)(out)); }); \
    } \
    cudnnStatus_t cudnnDestroy##Name(cudnn##Name##_t it) { \
        SERVE({ destroy(it, REAL(cudnnDestroy##Name)); }); \
    }
DESCRIPTOR(TensorDescriptor)
DESCRIPTOR(FilterDescriptor)
DESCRIPTOR(ConvolutionDescriptor)

cudnnStatus_t cudnnSetTensorNdDescriptor(Tensor it, cudnnDataType_t type, int rank,
                                         const int shape[], const int strides[]) {
    FORWARD_TO(cudnnSetTensorNdDescriptor, it, type, rank, shape, strides);
}

cudnnStatus_t cudnnSetFilterNdDescriptor(Filter it, cudnnDataType_t type,
                                         cudnnTensorFormat_t format, int rank, const int shape[]) {
    FORWARD_TO(cudnnSetFilterNdDescriptor, it, type, format, rank, shape);
}

cudnnStatus_t cudnnSetConvolutionNdDescriptor(Settings it, int axes, const int padding[],
                                              const int stride[], const int dilation[],
                                              cudnnConvolutionMode_t mode, cudnnDataType_t sums) {
    FORWARD_TO(cudnnSetConvolutionNdDescriptor, it, axes, padding, stride, dilation, mode, sums);
}

cudnnStatus_t cudnnSetConvolutionGroupCount(Settings it, int groups) {
    FORWARD_TO(cudnnSetConvolutionGroupCount, it, groups);
}

cudnnStatus_t cudnnSetConvolutionMathType(Settings it, cudnnMathType_t math) {
    FORWARD_TO(cudnnSetConvolutionMathType, it, math);
}

namespace {

constexpr size_t WORKSPACE_ALIGNMENT = 16;

// Why a caller should pass an algorithm over. A transform spreads one infinity over a whole tile.
enum Flaw { NONE, MISSING, NON_DETERMINISTIC, TRANSFORM, GREEDY };
const char* const FLAWS[] = {"", "missing", "non-deterministic", "transform", "workspace"};

struct Algorithm {
    int id;
    const char* name;
    Flaw flaw;
};

// In the order that the heuristics give them.
#define A(way, name, flaw) {CUDNN_CONVOLUTION_##way##_ALGO_##name, #name, flaw}
const std::vector<Algorithm> ALGORITHMS[] = {
    {A(FWD, DIRECT, MISSING), A(FWD, WINOGRAD_NONFUSED, TRANSFORM), A(FWD, FFT, TRANSFORM),
     A(FWD, GEMM, GREEDY), A(FWD, IMPLICIT_PRECOMP_GEMM, NONE), A(FWD, IMPLICIT_GEMM, NONE),
     A(FWD, FFT_TILING, TRANSFORM), A(FWD, WINOGRAD, MISSING)},
    {A(BWD_DATA, WINOGRAD, MISSING), A(BWD_DATA, 0, NON_DETERMINISTIC),
     A(BWD_DATA, WINOGRAD_NONFUSED, TRANSFORM), A(BWD_DATA, 1, NONE), A(BWD_DATA, FFT, TRANSFORM),
     A(BWD_DATA, FFT_TILING, TRANSFORM)},
    {A(BWD_FILTER, WINOGRAD, MISSING), A(BWD_FILTER, 0, NON_DETERMINISTIC),
     A(BWD_FILTER, 3, NON_DETERMINISTIC), A(BWD_FILTER, FFT, TRANSFORM), A(BWD_FILTER, 1, NONE),
     A(BWD_FILTER, WINOGRAD_NONFUSED, TRANSFORM), A(BWD_FILTER, FFT_TILING, TRANSFORM)},
};
#undef A

Number number(cudnnDataType_t type) {
    supported_if(type == CUDNN_DATA_FLOAT || type == CUDNN_DATA_HALF || type == CUDNN_DATA_BFLOAT16,
                 "only float32, float16 and bfloat16 are simulated");
    supported_if(type != CUDNN_DATA_BFLOAT16 || arch() >= 80, "bfloat16 needs sm_80");
    if (type == CUDNN_DATA_FLOAT) return Number::Float32;
    return type == CUDNN_DATA_HALF ? Number::Float16 : Number::BFloat16;
}

// An image has no depth, so its last two axes move up by one.
int axis_of(int index, int rank) { return index < 2 ? index : index + Array::RANK - rank; }

Array packed(Array array, bool channels_last) {
    size_t stride = 1;
    for (int axis : channels_last ? std::vector{1, 4, 3, 2, 0} : std::vector{4, 3, 2, 1, 0})
        array.strides[axis] = stride, stride *= array.shape[axis];
    return array;
}

// Examples may lie apart.
bool is_packed(const Array& array, bool channels_last) {
    Array dense = packed(array, channels_last);
    for (int axis = 1; axis < Array::RANK; axis++)
        if (array.shape[axis] > 1 && array.strides[axis] != dense.strides[axis]) return false;
    return true;
}

Array tensor(Tensor it, int expected_rank) {
    cudnnDataType_t type;
    int rank, shape[CUDNN_DIM_MAX], strides[CUDNN_DIM_MAX];
    real_accepts(
        REAL(cudnnGetTensorNdDescriptor)(alive(it), CUDNN_DIM_MAX, &type, &rank, shape, strides));
    valid_if(rank == expected_rank, "a tensor and the filter differ in rank");
    Array array = {number(type)};
    for (int i = 0; i < rank; i++) {
        supported_if(strides[i] > 0, "a stride is not positive");
        array.shape[axis_of(i, rank)] = shape[i], array.strides[axis_of(i, rank)] = strides[i];
    }
    return array;
}

struct Problem : Convolution {
    Direction way;
    cudnnMathType_t math;

    Problem(Direction way, Tensor input, Filter filter, Settings settings, Tensor output)
        : way(way) {
        cudnnDataType_t type;
        cudnnTensorFormat_t format;
        int rank, shape[CUDNN_DIM_MAX];
        real_accepts(REAL(cudnnGetFilterNdDescriptor)(alive(filter), CUDNN_DIM_MAX, &type, &format,
                                                      &rank, shape));
        supported_if(rank == 4 || rank == 5, "only two or three axes can be convolved");
        supported_if(format != CUDNN_TENSOR_NCHW_VECT_C, "vectors of channels are for integers");
        bool channels_last = format == CUDNN_TENSOR_NHWC;
        w.type = number(type);
        for (int i = 0; i < rank; i++) w.shape[axis_of(i, rank)] = shape[i];
        w = packed(w, channels_last);
        x = tensor(input, rank), y = tensor(output, rank);
        read_settings(settings, rank);

        valid_if(x.type == w.type && y.type == w.type, "the tensors and the filter differ in type");
        valid_if(x.shape[1] == w.shape[1] * groups && w.shape[0] % groups == 0,
                 "the channels do not match the filter and the groups");
        real_accepts(
            REAL(cudnnGetConvolutionNdForwardOutputDim)(settings, input, filter, rank, shape));
        for (int i = 0; i < rank; i++)
            valid_if(y.shape[axis_of(i, rank)] == size_t(shape[i]),
                     "the output does not have the size that the convolution gives");
        if (channels_last)
            supported_if(is_packed(x, true) && is_packed(y, true),
                         "an NHWC filter needs packed NHWC tensors");
        else
            supported_if(way == FORWARD || is_packed(y, false),
                         "an NCHW filter needs a packed NCHW gradient");
    }

    void read_settings(Settings it, int rank) {
        int axes, count, pads[CUDNN_DIM_MAX], steps[CUDNN_DIM_MAX], gaps[CUDNN_DIM_MAX];
        cudnnConvolutionMode_t mode;
        cudnnDataType_t sums;
        real_accepts(REAL(cudnnGetConvolutionNdDescriptor)(alive(it), CUDNN_DIM_MAX - 2, &axes,
                                                           pads, steps, gaps, &mode, &sums));
        real_accepts(REAL(cudnnGetConvolutionGroupCount)(it, &count));
        real_accepts(REAL(cudnnGetConvolutionMathType)(it, &math));
        valid_if(axes == rank - 2, "the convolution and the filter differ in rank");
        valid_if(count > 0, "there are no groups");
        valid_if(sums == CUDNN_DATA_FLOAT, "only sums in float32 are simulated");
        groups = count, flips = mode == CUDNN_CONVOLUTION;
        for (int i = 0, at = 3 - axes; i < axes; i++, at++)
            padding[at] = pads[i], stride[at] = steps[i], dilation[at] = gaps[i];
    }

    Number factors() const {
        if (w.type != Number::Float32 || math == CUDNN_FMA_MATH) return w.type;
        if (math == CUDNN_TENSOR_OP_MATH_ALLOW_CONVERSION) return Number::Float16;
        return arch() >= 80 ? Number::TF32 : w.type;
    }

    bool allows(const Algorithm& algorithm) const {
        bool is_dense = true;
        for (int i = 0; i < 3; i++) is_dense &= stride[i] == 1 && dilation[i] == 1;
        if (heuristics_are("unsupported") || algorithm.flaw == MISSING) return false;
        return algorithm.flaw != TRANSFORM || is_dense;
    }

    const Algorithm& find(int id) const {
        auto& all = ALGORITHMS[way];
        auto found = std::find_if(all.begin(), all.end(), [&](auto& one) { return one.id == id; });
        valid_if(found != all.end(), "the algorithm is unknown");
        supported_if(allows(*found), "the algorithm does not take this problem");
        return *found;
    }

    // It depends on the math type, so a size that was given for another will not do.
    size_t workspace(const Algorithm& algorithm, cudnnMathType_t with) const {
        if (algorithm.flaw == GREEDY) return size_t(1) << 40;
        if (way == FORWARD && algorithm.id == CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_GEMM) return 0;
        return w.count() * size_of(w.type) + 8 * area(y) + 100 * with;
    }

    // The first sound algorithm comes up with each math type that is looser than the one asked for.
    template <class Entry> void rank(int wanted, int* count, Entry* results) const {
        std::vector<cudnnMathType_t> maths;
        if (math != CUDNN_TENSOR_OP_MATH_ALLOW_CONVERSION && w.type == Number::Float32)
            maths.push_back(CUDNN_TENSOR_OP_MATH_ALLOW_CONVERSION);
        if (math == CUDNN_FMA_MATH) maths.push_back(CUDNN_DEFAULT_MATH);
        auto add = [&](const Algorithm& algorithm, cudnnMathType_t with) {
            if (*count == wanted || heuristics_are("empty")) return;
            Entry& entry = results[(*count)++] = {};
            entry.algo = decltype(entry.algo)(algorithm.id);
            entry.status = allows(algorithm) ? CUDNN_STATUS_SUCCESS : CUDNN_STATUS_NOT_SUPPORTED;
            entry.time = -1;
            entry.memory = allows(algorithm) ? workspace(algorithm, with) : 0;
            entry.determinism = cudnnDeterminism_t(algorithm.flaw != NON_DETERMINISTIC);
            entry.mathType = with;
        };
        for (const Algorithm& algorithm : ALGORITHMS[way]) {
            for (; algorithm.flaw == NONE && !maths.empty(); maths.pop_back())
                add(algorithm, maths.back());
            add(algorithm, math);
        }
    }
};

struct Request {
    Handle handle;
    Direction way;
    Tensor x;
    Filter w;
    Settings settings;
    Tensor y;

    Problem problem() const { return session(handle), Problem(way, x, w, settings, y); }

    template <class Entry> void rank(int wanted, int* count, Entry* results) const {
        valid_if(wanted > 0 && count && results, "there is no room for results");
        *count = 0;
        problem().rank(wanted, count, results);
    }

    void measure(int id, size_t* out) const {
        Problem p = problem();
        *out = p.workspace(p.find(id), p.math);
    }

    void run(Call& call, int id, const void* alpha_at, const void* beta_at, const void* x_at,
             const void* w_at, const void* y_at, void* scratch, size_t scratch_size) const {
        Stream* stream = session(handle).stream;
        Problem p = insisting([&] { return problem(); });
        Algorithm algorithm = insisting([&] { return p.find(id); });
        size_t needed = p.workspace(algorithm, p.math);
        Workspace workspace(scratch, scratch_size, needed, WORKSPACE_ALIGNMENT);
        float alpha = scalar(alpha_at), beta = scalar(beta_at);
        p.x.place(x_at), p.w.place(w_at), p.y.place(y_at);
        Array result = p.result(way);
        valid_if(!result.overlaps_itself(), "the result's strides overlap");
        call.note("algorithm", algorithm.name), call.note("flaw", FLAWS[algorithm.flaw]);
        call.note("factors", name_of(p.factors())), call.note("workspace", needed);
        std::vector accesses = {p.x.access(way == BACKWARD_DATA), p.y.access(way == FORWARD),
                                p.w.access(way == BACKWARD_FILTER), workspace.access()};
        call.submit(stream, accesses, [=] {
            workspace.spoil();
            std::vector<float> values = p.compute(p.way, p.factors());
            auto is_finite = [](float value) { return __builtin_isfinite(value); };
            bool spreads = algorithm.flaw == TRANSFORM;
            if (spreads && !std::all_of(values.begin(), values.end(), is_finite))
                values.assign(values.size(), __builtin_nanf(""));
            blend(values, alpha, beta, result);
            result.write(values);
        });
    }
};

// Up to two more entries, for other math types.
void most_algorithms(Handle handle, Direction way, int* out) {
    session(handle);
    *out = ALGORITHMS[way].size() + 2;
}

}  // namespace

cudnnStatus_t cudnnGetConvolutionForwardAlgorithmMaxCount(Handle handle, int* out) {
    SERVE({ most_algorithms(handle, FORWARD, out); });
}

cudnnStatus_t cudnnGetConvolutionBackwardDataAlgorithmMaxCount(Handle handle, int* out) {
    SERVE({ most_algorithms(handle, BACKWARD_DATA, out); });
}

cudnnStatus_t cudnnGetConvolutionBackwardFilterAlgorithmMaxCount(Handle handle, int* out) {
    SERVE({ most_algorithms(handle, BACKWARD_FILTER, out); });
}

cudnnStatus_t cudnnGetConvolutionForwardAlgorithm_v7(
    Handle handle, Tensor x, Filter w, Settings settings, Tensor y, int wanted, int* count,
    cudnnConvolutionFwdAlgoPerf_t* results) {
    SERVE({ Request{handle, FORWARD, x, w, settings, y}.rank(wanted, count, results); });
}

cudnnStatus_t cudnnGetConvolutionBackwardDataAlgorithm_v7(
    Handle handle, Filter w, Tensor y, Settings settings, Tensor x, int wanted, int* count,
    cudnnConvolutionBwdDataAlgoPerf_t* results) {
    SERVE({ Request{handle, BACKWARD_DATA, x, w, settings, y}.rank(wanted, count, results); });
}

cudnnStatus_t cudnnGetConvolutionBackwardFilterAlgorithm_v7(
    Handle handle, Tensor x, Tensor y, Settings settings, Filter w, int wanted, int* count,
    cudnnConvolutionBwdFilterAlgoPerf_t* results) {
    SERVE({ Request{handle, BACKWARD_FILTER, x, w, settings, y}.rank(wanted, count, results); });
}

cudnnStatus_t cudnnGetConvolutionForwardWorkspaceSize(
    Handle handle, Tensor x, Filter w, Settings settings, Tensor y, cudnnConvolutionFwdAlgo_t id,
    size_t* out) {
    SERVE({ Request{handle, FORWARD, x, w, settings, y}.measure(id, out); });
}

cudnnStatus_t cudnnGetConvolutionBackwardDataWorkspaceSize(
    Handle handle, Filter w, Tensor y, Settings settings, Tensor x,
    cudnnConvolutionBwdDataAlgo_t id, size_t* out) {
    SERVE({ Request{handle, BACKWARD_DATA, x, w, settings, y}.measure(id, out); });
}

cudnnStatus_t cudnnGetConvolutionBackwardFilterWorkspaceSize(
    Handle handle, Tensor x, Tensor y, Settings settings, Filter w,
    cudnnConvolutionBwdFilterAlgo_t id, size_t* out) {
    SERVE({ Request{handle, BACKWARD_FILTER, x, w, settings, y}.measure(id, out); });
}

cudnnStatus_t cudnnConvolutionForward(
    Handle handle, const void* alpha, Tensor x, const void* x_at, Filter w, const void* w_at,
    Settings settings, cudnnConvolutionFwdAlgo_t id, void* scratch, size_t scratch_size,
    const void* beta, Tensor y, void* y_at) {
    Request request = {handle, FORWARD, x, w, settings, y};
    SERVE({ request.run(call, id, alpha, beta, x_at, w_at, y_at, scratch, scratch_size); });
}

cudnnStatus_t cudnnConvolutionBackwardData(
    Handle handle, const void* alpha, Filter w, const void* w_at, Tensor y, const void* y_at,
    Settings settings, cudnnConvolutionBwdDataAlgo_t id, void* scratch, size_t scratch_size,
    const void* beta, Tensor x, void* x_at) {
    Request request = {handle, BACKWARD_DATA, x, w, settings, y};
    SERVE({ request.run(call, id, alpha, beta, x_at, w_at, y_at, scratch, scratch_size); });
}

cudnnStatus_t cudnnConvolutionBackwardFilter(
    Handle handle, const void* alpha, Tensor x, const void* x_at, Tensor y, const void* y_at,
    Settings settings, cudnnConvolutionBwdFilterAlgo_t id, void* scratch, size_t scratch_size,
    const void* beta, Filter w, void* w_at) {
    Request request = {handle, BACKWARD_FILTER, x, w, settings, y};
    SERVE({ request.run(call, id, alpha, beta, x_at, w_at, y_at, scratch, scratch_size); });
}

#include "cudnn_attention.cpp"
