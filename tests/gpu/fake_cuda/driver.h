// The driver's state. None of it has a destructor, since other threads may still call at exit.
#pragma once
#include <functional>
#include <mutex>
#include <set>
#include <vector>

#include "host.h"

#define ERRORS(X) \
    X(INVALID_VALUE, 1) X(OUT_OF_MEMORY, 2) X(NOT_INITIALIZED, 3) X(NO_DEVICE, 100) \
    X(INVALID_DEVICE, 101) X(INVALID_IMAGE, 200) X(INVALID_CONTEXT, 201) \
    X(NO_BINARY_FOR_GPU, 209) X(INVALID_HANDLE, 400) X(ILLEGAL_STATE, 401) X(NOT_FOUND, 500) \
    X(ILLEGAL_ADDRESS, 700) X(LAUNCH_OUT_OF_RESOURCES, 701) X(LAUNCH_TIMEOUT, 702) \
    X(LAUNCH_FAILED, 719) X(NOT_SUPPORTED, 801) X(STREAM_CAPTURE_UNSUPPORTED, 900) \
    X(STREAM_CAPTURE_INVALIDATED, 901) X(STREAM_CAPTURE_ISOLATION, 905) X(CAPTURED_EVENT, 907) \
    X(STREAM_CAPTURE_WRONG_THREAD, 908) X(UNKNOWN, 999)

#define X(name, code) name = code,
enum Result : int { SUCCESS, ERRORS(X) };
#undef X

#define API extern "C" __attribute__((visibility("default"))) Result

constexpr unsigned MAX_THREADS = 1024, PLAIN_SHARED = 48 << 10, MAX_SHARED = 227 << 10;
constexpr sim::Dim MAX_BLOCK = {1024, 1024, 64}, MAX_GRID = {0x7fffffff, 65535, 65535};
// A NaN in every float type, so that an unwritten value spreads even through a product with zero.
constexpr int UNWRITTEN = 0xff;

inline void require(bool condition, Result otherwise) {
    if (!condition) throw otherwise;
}

// Tracks which objects exist, so that a stale handle is an error and not a crash.
template <class T> struct Handle {
    static inline auto& live = *new std::set<Handle*>;
    Handle() { live.insert(this); }
    Handle(const Handle&) = delete;
    ~Handle() { live.erase(this); }
};

template <class T> T* valid(T* handle) {
    require(T::live.count(handle), INVALID_HANDLE);
    return handle;
}

// A device and its primary context.
struct Context : Handle<Context> {
    size_t used = 0, held = 0;
    Result fault = SUCCESS;
    struct Stream* default_stream = nullptr;
    Context* healthy() { return fault ? throw fault : this; }
};

// `simulator.py` lists the same fields.
struct Counters {
    size_t launches, graph_launches, captures, modules, live_bytes, pinned_bytes, live_graphs,
        errors;
};

inline std::mutex lock;
inline bool initialised, forked, spoil_next_capture;
inline Counters counters;
inline Result next_failure;
inline bool next_failure_is_late;
inline int launches_before_failure;

// Runs the body of a driver call, which reports an error by throwing it.
template <class F> Result call(F body, bool needs_init = true) {
    if (forked) return NOT_INITIALIZED;  // Before the lock, which a vanished thread may hold.
    std::lock_guard guard(lock);
    try {
        require(initialised || !needs_init, NOT_INITIALIZED);
        body();
        return SUCCESS;
    } catch (Result error) {
        counters.errors++;
        return error;
    }
}

// device.cpp
Context* current();
size_t arch();
size_t capacity();
size_t shared_limit();

// memory.cpp
char* map_guarded(size_t size);
bool on_device(const Context* context, const char* start, size_t size);

// stream.cpp
enum NodeType { KERNEL_NODE = 0, COPY_NODE = 1, ALLOC_NODE = 10, FREE_NODE = 11 };
bool capturing(Stream* stream);
void forbid_during_capture();
void submit(Stream* stream, NodeType type, std::function<void()> work);

// launch.cpp
bool launch_is_lost();

// threads.cpp
void report_crashes();
void run_grid(const char* name, const sim::Entry& entry, bool waits, sim::Dim grid, sim::Dim block,
              size_t shared, void** arguments);
