// The part of CUDA C++ that CubeCL emits for our kernels. Standard headers would take longer
// to compile than the kernel does, so there are none.
#pragma once
#include "abi.h"

#define __global__
#define __device__
#define __host__
#define __grid_constant__
#define __shared__ static
#define __launch_bounds__(...)
#define __align__(n) __attribute__((aligned(n)))
#define threadIdx (sim::self->index)
#define blockIdx (sim::self->block)
#define blockDim (sim::self->block_dim)
#define gridDim (sim::self->grid_dim)
#define __syncthreads() sim::self->wait(sim::Wait::Block, __COUNTER__)
#define __syncwarp() sim::self->wait(sim::Wait::Warp, __COUNTER__)
#define __threadfence()

extern "C" int printf(const char*, ...);

namespace sim {

static const Thread* self;

template <class T> constexpr bool is_pointer = false;
template <class T> constexpr bool is_pointer<T*> = true;
template <class T> constexpr bool is_writable = is_pointer<T>;
template <class T> constexpr bool is_writable<const T*> = false;

// Each parameter lies at a multiple of its alignment, and the gaps count towards the limit.
template <class... A> constexpr size_t parameter_bytes() {
    size_t sizes[] = {sizeof(A)..., 0}, alignments[] = {alignof(A)..., 1}, end = 0;
    for (size_t i = 0; i < sizeof...(A); i++)
        end = (end + alignments[i] - 1) / alignments[i] * alignments[i] + sizes[i];
    return end;
}

template <auto kernel> struct Trampoline;
template <class... A, void (*kernel)(A...)> struct Trampoline<kernel> {
    static_assert(parameter_bytes<A...>() <= 32764, "the parameters are too large for a launch");
    Trampoline(const A&... values) { kernel(values...); }
    static void run(const Thread* thread, void** arguments) {
        self = thread;
        Trampoline{*static_cast<A*>(*arguments++)...};  // Only braces evaluate left to right.
    }
    static constexpr Parameter parameters[] = {{sizeof(A), is_pointer<A>, is_writable<A>}..., {}};
    static constexpr Entry entry = {run, sizeof...(A), parameters};
};

// A namespace keeps these overloads apart from the C functions that the builtins call.
namespace device {

constexpr int warpSize = 32;

#define UNARY(name) \
    inline float name(float x) { return __builtin_##name##f(x); } \
    inline double name(double x) { return __builtin_##name(x); }
#define BINARY(name) \
    inline float name(float x, float y) { return __builtin_##name##f(x, y); } \
    inline double name(double x, double y) { return __builtin_##name(x, y); }
UNARY(exp) UNARY(expm1) UNARY(log) UNARY(sqrt) UNARY(erf) UNARY(fabs)
UNARY(floor) UNARY(ceil) UNARY(trunc) UNARY(rint)
UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin) UNARY(acos) UNARY(atan)
UNARY(sinh) UNARY(cosh) UNARY(tanh) UNARY(asinh) UNARY(acosh) UNARY(atanh)
BINARY(pow) BINARY(fmod) BINARY(atan2) BINARY(hypot)
#undef UNARY
#undef BINARY

inline float fma(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
inline double fma(double x, double y, double z) { return __builtin_fma(x, y, z); }
template <class T> T pow(T x, int y) { return T(__builtin_pow(x, y)); }
template <class T> T rsqrt(T x) { return 1 / sqrt(x); }
template <class T> T abs(T x) { return x < 0 ? -x : x; }
template <class T> bool isnan(T x) { return x != x; }
template <class T> bool isinf(T x) { return __builtin_isinf(x); }

// As on a card, a NaN loses to a number, and -0 is less than +0.
template <class T> bool before(T x, T y) {
    return x < y || (x == 0 && y == 0 && __builtin_signbit(double(x)));
}
template <class T> T min(T x, T y) { return isnan(y) || before(x, y) ? x : y; }
template <class T> T max(T x, T y) { return isnan(y) || before(y, x) ? x : y; }
inline float fminf(float x, float y) { return min(x, y); }
inline float fmaxf(float x, float y) { return max(x, y); }

using u64 = unsigned long long;
inline unsigned __umulhi(unsigned x, unsigned y) { return u64(x) * y >> 32; }
inline u64 __umul64hi(u64 x, u64 y) { return static_cast<unsigned __int128>(x) * y >> 64; }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __clz(unsigned x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(u64 x) { return x ? __builtin_clzll(x) : 64; }

// One thread runs at a time, so plain accesses are atomic.
template <class T> T atomicExch(T* p, T x) {
    T old = *p;
    *p = x;
    return old;
}
template <class T> T atomicCAS(T* p, T old, T x) { return atomicExch(p, *p == old ? x : *p); }
template <class T> T atomicOr(T* p, T x) { return atomicExch(p, *p | x); }
template <class T> T atomicAnd(T* p, T x) { return atomicExch(p, *p & x); }
template <class T> T atomicXor(T* p, T x) { return atomicExch(p, *p ^ x); }
template <class T> T atomicMin(T* p, T x) { return atomicExch(p, min(*p, x)); }
template <class T> T atomicMax(T* p, T x) { return atomicExch(p, max(*p, x)); }
template <class T> T atomicAdd(T* p, T x) { return atomicExch(p, T(*p + u64(x))); }
inline double atomicAdd(double* p, double x) { return atomicExch(p, *p + x); }
inline float atomicAdd(float* p, float x) {
    // The instruction flushes subnormal inputs and results.
    auto flush = [](float y) { return fabs(y) < __FLT_MIN__ ? y * 0 : y; };
    return atomicExch(p, flush(flush(*p) + flush(x)));
}

}  // namespace device

// The inline PTX for atomics, which takes an address whatever its type.
template <class T> T atom_add(const void* p, T x) {
    return self->wrong_atomics ? device::atomicExch((T*)p, x) : device::atomicAdd((T*)p, x);
}
template <class T> T atom_min(const void* p, T x) { return device::atomicMin((T*)p, x); }
template <class T> T atom_max(const void* p, T x) { return device::atomicMax((T*)p, x); }

}  // namespace sim

using namespace sim::device;

#include "ptx.h"
