// Work for a stream, and what the driver does for the simulated libraries.
#pragma once
#include <functional>
#include <string>
#include <vector>

#include "host.h"

#define ERRORS(X) \
    X(INVALID_VALUE, 1) X(OUT_OF_MEMORY, 2) X(NOT_INITIALIZED, 3) X(NO_DEVICE, 100) \
    X(INVALID_DEVICE, 101) X(INVALID_IMAGE, 200) X(INVALID_CONTEXT, 201) \
    X(NO_BINARY_FOR_GPU, 209) X(INVALID_HANDLE, 400) X(ILLEGAL_STATE, 401) X(NOT_FOUND, 500) \
    X(NOT_READY, 600) X(ILLEGAL_ADDRESS, 700) X(LAUNCH_OUT_OF_RESOURCES, 701) \
    X(LAUNCH_TIMEOUT, 702) X(LAUNCH_FAILED, 719) X(NOT_SUPPORTED, 801) \
    X(STREAM_CAPTURE_UNSUPPORTED, 900) X(STREAM_CAPTURE_INVALIDATED, 901) \
    X(STREAM_CAPTURE_ISOLATION, 905) X(CAPTURED_EVENT, 907) X(STREAM_CAPTURE_WRONG_THREAD, 908) \
    X(UNKNOWN, 999)

#define X(name, code) name = code,
enum Result : int { SUCCESS, ERRORS(X) };
#undef X

#define API extern "C" __attribute__((visibility("default"))) Result

// A NaN in every float type, so that an unwritten value spreads even through a product with zero.
constexpr int UNWRITTEN = 0xff;

struct Context;
struct Stream;

struct Access {
    const char* start;
    size_t size;
    bool writes;

    bool conflicts(const Access& other) const {
        bool overlaps = start < other.start + other.size && other.start < start + size;
        return overlaps && size && other.size && (writes || other.writes);
    }
};

enum NodeType { KERNEL_NODE = 0, COPY_NODE = 1, EVENT_NODE = 7, ALLOC_NODE = 10, FREE_NODE = 11 };

struct Work {
    NodeType type;
    std::string name;
    std::vector<Access> accesses;
    std::function<void()> run;
};

// Makes `work` leave about 12, in any float type but float16, at the start of all that it writes.
inline void spoil_results(Work& work) {
    work.run = [run = work.run, accesses = work.accesses] {
        run();
        for (const Access& access : accesses)
            if (access.writes && access.size) memset(const_cast<char*>(access.start), 0x41, 4);
    };
}

// Gives the calling thread's context. Starting a library allocates, which a capture forbids.
API fake_cuda_library_context(Context** out, bool starting);
// Queues a library's kernel, all of whose accesses must be to the device's memory.
API fake_cuda_library_submit(Stream* stream, const Work* work, bool* captured);
// Adds a JSON object to the record that tests read.
API fake_cuda_library_note(const char* entry);
