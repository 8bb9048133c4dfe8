// The driver's state. None of it has a destructor, since other threads may still call at exit.
#pragma once
#include <map>
#include <mutex>
#include <set>

#include "work.h"

constexpr unsigned MAX_THREADS = 1024, PLAIN_SHARED = 48 << 10, MAX_SHARED = 227 << 10;
constexpr sim::Dim MAX_BLOCK = {1024, 1024, 64}, MAX_GRID = {0x7fffffff, 65535, 65535};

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
    Stream* default_stream = nullptr;
    Context* healthy() { return fault ? throw fault : this; }
};

// `simulator.py` lists the same fields.
struct Counters {
    size_t launches, graph_launches, captures, modules, live_bytes, pinned_bytes, live_graphs,
        errors, uploaded_bytes, overlapped_bytes, library_kernels, tile_products[sim::FACTORS];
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
        counters.errors += error != NOT_READY;
        return error;
    }
}

// device.cpp
Context* current();
size_t capacity();
size_t shared_limit();

// memory.cpp
char* map_guarded(size_t size);
bool on_device(const Context* context, const char* start, size_t size);

// queue.cpp
struct Queue;
// A point in the order of work: how many tasks of each queue come before it.
using Position = std::map<Queue*, size_t>;
Queue* new_queue(Context* context);
Position end_of(const Queue* queue);
void order_after(Queue* queue, const Position& position);
void enqueue(Queue* queue, Work work);
bool reached(const Position& position);
void reach(const Position& position);
void drain(const Context* context);  // Every context, if it is null.
bool runs_beside_kernels(Queue* queue);
bool will_be_written(const char* start, size_t size);
void violation(Context* context, const std::string& problem);

// stream.cpp
bool capturing(Stream* stream);
void forbid_during_capture();
Queue* queue_of(Stream* stream);
void submit(Stream* stream, Work work);

// launch.cpp
bool launch_is_lost();

// threads.cpp
void report_crashes();
void run_grid(const char* name, const sim::Entry& entry, bool waits, sim::Dim grid, sim::Dim block,
              size_t shared, void** arguments);
