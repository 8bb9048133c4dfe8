// What the simulated cuBLASLt and cuDNN share. NVIDIA's own libraries keep the descriptors, which
// needs no card, so that their checks of arguments run too.
#pragma once
#include <dlfcn.h>

#include <algorithm>
#include <cstdio>
#include <mutex>
#include <set>

#include "include/narrow.h"
#include "work.h"

// All that NVIDIA's headers need from those of the CUDA runtime, which are slow to compile.
using cudaStream_t = Stream*;
using cudaGraph_t = struct Graph*;
struct cuComplex;
struct cuDoubleComplex;
struct __half;
struct __nv_bfloat16;
#define __host__
#define __device__

inline void* real_symbol(const char* name) {
    static void* library = dlopen(REAL_LIBRARY, RTLD_LAZY);
    void* symbol = library ? dlsym(library, name) : nullptr;
    if (!symbol) fprintf(stderr, "fake CUDA: %s has no %s\n", REAL_LIBRARY, name), abort();
    return symbol;
}

#define REAL(name) reinterpret_cast<decltype(&name)>(real_symbol(#name))

struct Refusal {
    int status;
    std::string reason;
    bool is_misuse;  // Otherwise it answers a fair question.
};

// Each library defines these, with its own statuses.
void valid_if(bool condition, const char* otherwise);
void supported_if(bool condition, const char* otherwise);
void launched_if(bool condition, const std::string& otherwise);

// For a call that computes: its caller should have asked the heuristics first.
template <class F> auto insisting(F body) {
    try {
        return body();
    } catch (Refusal& refusal) {
        refusal.is_misuse = true;
        throw;
    }
}

inline void real_accepts(int status) {
    if (status) throw Refusal{status, "NVIDIA's library refuses the arguments", true};
}

// A call of the library, and its entry in the record that tests read.
struct Call {
    std::string function, entry = "{\"function\": \"" + function + "\"";

    void note(const char* key, const char* text) { field(key, std::string("\"") + text + "\""); }
    void note(const char* key, size_t number) { field(key, std::to_string(number)); }
    void field(const char* key, const std::string& value) {
        entry += std::string(", \"") + key + "\": " + value;
    }

    void submit(Stream* stream, std::vector<Access> accesses, std::function<void()> run) {
        for (const Access& one : accesses)
            for (const Access& other : accesses)
                valid_if(&one == &other || !one.conflicts(other),
                         "the result or the workspace overlaps another argument");
        Work work = {KERNEL_NODE, function, std::move(accesses), std::move(run)};
        bool captured;
        Result error = fake_cuda_library_submit(stream, &work, &captured);
        valid_if(error != ILLEGAL_ADDRESS, "an argument reaches outside the device's memory");
        valid_if(error != INVALID_HANDLE, "the stream is not one of the current context");
        launched_if(!error, "the driver gave error " + std::to_string(error));
        note("captured", captured);
    }
};

inline std::mutex library_lock;

// Runs the body of a call, which reports an error by throwing it. A caller may hide a failure by
// falling back to its own kernels, so misuse is reported on stderr as well.
inline int serve(const char* function, const std::function<void(Call&)>& body) {
    std::lock_guard guard(library_lock);
    Call call = {function};
    int status = 0;
    try {
        body(call);
    } catch (const Refusal& refusal) {
        status = refusal.status;
        call.note("reason", refusal.reason.c_str());
        if (refusal.is_misuse)
            fprintf(stderr, "fake CUDA: %s: %s\n", function, refusal.reason.c_str());
    }
    call.note("status", status);
    fake_cuda_library_note((call.entry + "}").c_str());
    return status;
}

// The descriptors that exist, so that a stale one is an error and not a crash.
template <class T> inline auto& live = *new std::set<T>;

template <class T> T alive(T descriptor) {
    valid_if(live<T>.count(descriptor), "a descriptor is null or has been destroyed");
    return descriptor;
}

template <class T> void created(T* out, int status) { real_accepts(status), live<T>.insert(*out); }

template <class T, class F> void destroy(T descriptor, F real) {
    real_accepts(real(alive(descriptor)));
    live<T>.erase(descriptor);
}

// A library's handle, which belongs to the context that was current when it was made.
struct Session {
    Context* context;
    Stream* stream;
};

template <class T> void open_session(T* out) {
    Context* context;
    launched_if(!fake_cuda_library_context(&context, true),
                "there is no usable context, or a capture is under way");
    live<T>.insert(*out = reinterpret_cast<T>(new Session{context, nullptr}));
}

template <class T> Session& session(T handle) {
    valid_if(live<T>.count(handle), "the handle is null or has been destroyed");
    Context* context;
    Result error = fake_cuda_library_context(&context, false);
    valid_if(error != INVALID_CONTEXT, "this thread has no current context");
    launched_if(!error, "the driver gave error " + std::to_string(error));
    auto& found = *reinterpret_cast<Session*>(handle);
    valid_if(found.context == context, "the handle belongs to another device");
    return found;
}

template <class T> void close_session(T handle) {
    delete reinterpret_cast<Session*>(alive(handle));
    live<T>.erase(handle);
}

enum class Number { Float32, TF32, Float16, BFloat16 };

inline const char* name_of(Number type) {
    const char* names[] = {"float32", "tf32", "float16", "bfloat16"};
    return names[int(type)];
}

inline size_t size_of(Number type) { return type >= Number::Float16 ? 2 : 4; }

inline float round_to(Number type, float x) {
    if (type == Number::Float16) return sim::Float16(x);
    if (type == Number::BFloat16) return sim::BFloat16(x);
    return type == Number::TF32 ? sim::round_to_tf32(x) : x;
}

inline bool is_aligned(const void* pointer, size_t alignment) {
    return size_t(pointer) % alignment == 0;
}

// Numbers in the device's memory. Axes that are not used have one element.
struct Array {
    static constexpr int RANK = 5;
    Number type;
    size_t shape[RANK] = {1, 1, 1, 1, 1}, strides[RANK] = {};
    char* start = nullptr;

    size_t count() const { return shape[0] * shape[1] * shape[2] * shape[3] * shape[4]; }

    size_t span() const {
        size_t last = 0;
        for (int i = 0; i < RANK; i++) last += (shape[i] - 1) * strides[i];
        return last + 1;
    }

    Access access(bool writes) const { return {start, span() * size_of(type), writes}; }

    void place(const void* pointer) {
        valid_if(pointer, "a pointer to data is null");
        valid_if(is_aligned(pointer, size_of(type)), "a pointer is not aligned to its elements");
        start = static_cast<char*>(const_cast<void*>(pointer));
    }

    // Visits the offset of each element, with the last axis fastest.
    template <class F> void each(F visit, int axis = 0, size_t offset = 0) const {
        if (axis == RANK) return visit(offset);
        for (size_t i = 0; i < shape[axis]; i++) each(visit, axis + 1, offset + i * strides[axis]);
    }

    bool overlaps_itself() const {
        std::vector<bool> seen(span());
        bool found = false;
        each([&](size_t at) { found |= seen[at], seen[at] = true; });
        return found;
    }

    std::vector<float> read(Number rounding = Number::Float32) const {
        std::vector<float> values;
        values.reserve(count());
        each([&](size_t at) {
            float x = type == Number::Float16    ? float(as<sim::Float16>(at))
                      : type == Number::BFloat16 ? float(as<sim::BFloat16>(at))
                                                 : as<float>(at);
            values.push_back(round_to(rounding, x));
        });
        return values;
    }

    void write(const std::vector<float>& values) const {
        const float* next = values.data();
        each([&](size_t at) {
            if (type == Number::Float16) as<sim::Float16>(at) = *next++;
            else if (type == Number::BFloat16) as<sim::BFloat16>(at) = *next++;
            else as<float>(at) = *next++;
        });
    }

    template <class T> T& as(size_t at) const { return reinterpret_cast<T*>(start)[at]; }
};

// Scales a result and adds what was there before, which is not read if `beta` is zero.
inline void blend(std::vector<float>& values, float alpha, float beta, const Array& before) {
    for (float& x : values) x *= alpha;
    if (beta == 0) return;
    std::vector<float> old = before.read();
    for (size_t i = 0; i < values.size(); i++) values[i] += beta * old[i];
}

inline float scalar(const void* pointer) {
    valid_if(pointer, "alpha or beta is null");
    return *static_cast<const float*>(pointer);
}

// The library may use all the workspace that it is given.
struct Workspace {
    char* start;
    size_t size, used;

    Workspace(void* pointer, size_t given, size_t needed, size_t alignment)
        : start(static_cast<char*>(pointer)), size(given), used(needed) {
        valid_if(given >= needed, "the workspace is smaller than the algorithm needs");
        valid_if(pointer || !given, "the workspace is null");
        valid_if(is_aligned(pointer, alignment), "the workspace is not aligned");
    }

    Access access() const { return {start, size, true}; }
    void spoil() const { std::fill_n(start, used, char(UNWRITTEN)); }
};

inline bool heuristics_are(const char* how) { return text_setting("FAKE_CUDA_HEURISTICS") == how; }
