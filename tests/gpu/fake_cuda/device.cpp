// Start-up, devices, contexts, error names, and the controls for tests.
#include <pthread.h>

#include <cstdio>
#include <map>

#include "driver.h"

static auto& devices = *new std::map<int, Context>;
static thread_local Context* bound;

static int device_count() { return setting("FAKE_CUDA_DEVICES", 1); }
size_t capacity() { return setting("FAKE_CUDA_MEMORY", 1 << 30); }

size_t shared_limit() {
    if (arch() == 90 || arch() / 10 == 10 || arch() / 10 == 11) return MAX_SHARED;
    return (arch() == 80 || arch() == 87 ? 163 : arch() < 80 ? 64 : 99) << 10;
}

static Context* device(int index) {
    require(index >= 0 && index < device_count(), INVALID_DEVICE);
    return &devices[index];
}

Context* current() {
    require(bound, INVALID_CONTEXT);
    return bound->healthy();
}

API cuInit(unsigned flags) {
    auto start = [&] {
        require(flags == 0, INVALID_VALUE);
        require(device_count() > 0, NO_DEVICE);
        if (initialised) return;
        initialised = true;
        pthread_atfork(nullptr, nullptr, [] { forked = true; });
        report_crashes();
    };
    return call(start, false);
}

API cuDriverGetVersion(int* out) {
    *out = setting("FAKE_CUDA_VERSION", 13000);
    return SUCCESS;
}

API cuDeviceGetCount(int* out) { return call([&] { *out = device_count(); }); }
API cuDeviceGet(int* out, int index) { return call([&] { device(index), *out = index; }); }

API cuDeviceTotalMem_v2(size_t* out, int index) {
    return call([&] { device(index), *out = capacity(); });
}

API cuDeviceGetName(char* out, int size, int index) {
    return call([&] { device(index), snprintf(out, size, "Simulated H100"); });
}

// CubeCL does without an address, and with one could mistake this for a real card.
API cuDeviceGetPCIBusId(char*, int, int) { return NOT_SUPPORTED; }

// NVIDIA's own NVRTC looks here for the driver's cache, and crashes if the symbol is missing.
API cuGetExportTable(const void** out, const void*) { return *out = nullptr, NOT_SUPPORTED; }

API cuDeviceGetAttribute(int* out, int attribute, int index) {
    return call([&] {
        device(index);
        const std::map<int, size_t> values = {
            {1, MAX_THREADS}, {2, MAX_BLOCK.x}, {3, MAX_BLOCK.y}, {4, MAX_BLOCK.z},
            {5, MAX_GRID.x}, {6, MAX_GRID.y}, {7, MAX_GRID.z}, {8, PLAIN_SHARED},
            {10, 32},        // Threads in a warp.
            {16, 132},       // Multiprocessors.
            {38, 50 << 20},  // Bytes of L2 cache.
            {39, 2048},      // Threads on a multiprocessor.
            {75, arch() / 10}, {76, arch() % 10}, {97, shared_limit()},
        };
        require(values.count(attribute), INVALID_VALUE);
        *out = values.at(attribute);
    });
}

API cuDevicePrimaryCtxRetain(Context** out, int index) {
    return call([&] { *out = device(index); });
}

API cuCtxGetCurrent(Context** out) { return call([&] { *out = bound; }); }

API cuCtxSetCurrent(Context* context) {
    return call([&] {
        require(!context || Context::live.count(context), INVALID_CONTEXT);
        bound = context;
    });
}

API cuGetErrorName(Result error, const char** out) {
#define X(name, code) error == code ? "CUDA_ERROR_" #name:
    *out = ERRORS(X) error == SUCCESS ? "CUDA_SUCCESS" : nullptr;
#undef X
    return *out ? SUCCESS : INVALID_VALUE;
}

API cuGetErrorString(Result error, const char** out) { return cuGetErrorName(error, out); }

API fake_cuda_counters(Counters* out) { return call([&] { *out = counters; }, false); }
API fake_cuda_invalidate_next_capture() { return call([] { spoil_next_capture = true; }, false); }

API fake_cuda_hold(size_t bytes, int index) {
    return call([&] { device(index)->held = bytes; }, false);
}

API fake_cuda_fail_next_launch(Result error, int late, int after) {
    auto set = [&] {
        next_failure = error, next_failure_is_late = late, launches_before_failure = after;
    };
    return call(set, false);
}
