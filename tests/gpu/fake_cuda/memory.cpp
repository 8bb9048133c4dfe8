// Allocation and copies.
#include <sys/mman.h>
#include <unistd.h>

#include <string_view>

#include "driver.h"

struct Allocation {
    size_t size;
    Context* owner;  // Null for pinned host memory.
};

static auto& allocations = *new std::map<const char*, Allocation>;
static const size_t PAGE = sysconf(_SC_PAGESIZE);
constexpr size_t ALIGNMENT = 256;
constexpr int RESERVED = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

static size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

// Memory between two guard pages, which ends exactly at the second.
char* map_guarded(size_t size) {
    size_t span = round_up(size, PAGE);
    auto base = static_cast<char*>(mmap(nullptr, span + 2 * PAGE, PROT_NONE, RESERVED, -1, 0));
    require(base != MAP_FAILED, OUT_OF_MEMORY);
    require(mprotect(base + PAGE, span, PROT_READ | PROT_WRITE) == 0, OUT_OF_MEMORY);
    return base + PAGE + span - size;
}

static size_t available(const Context* context) {
    return capacity() - std::min(capacity(), context->used + context->held);
}

static char* allocate(Context* owner, size_t size) {
    require(size > 0, INVALID_VALUE);
    require(!owner || size <= available(owner), OUT_OF_MEMORY);
    char* start = map_guarded(round_up(size, ALIGNMENT));
    if (setting("FAKE_CUDA_FILL", 1)) memset(start, UNWRITTEN, round_up(size, ALIGNMENT));
    allocations[start] = {size, owner};
    if (owner) owner->used += size;
    (owner ? counters.live_bytes : counters.pinned_bytes) += size;
    return start;
}

static void release(Context* owner, char* start) {
    if (!start) return;
    auto found = allocations.find(start);
    require(found != allocations.end() && found->second.owner == owner, INVALID_VALUE);
    size_t size = found->second.size, lead = size_t(start) % PAGE;
    allocations.erase(found);
    // The addresses stay reserved, so that a stale pointer never lands in a later allocation.
    mmap(start - lead, lead + size, PROT_NONE, RESERVED | MAP_FIXED, -1, 0);
    if (owner) owner->used -= size;
    (owner ? counters.live_bytes : counters.pinned_bytes) -= size;
}

bool on_device(const Context* context, const char* start, size_t size) {
    auto after = allocations.upper_bound(start);
    if (after == allocations.begin()) return false;
    auto& [base, allocation] = *--after;
    return allocation.owner == context && start - base + size <= allocation.size;
}

API cuMemGetInfo_v2(size_t* free, size_t* total) {
    return call([&] { *free = available(current()), *total = capacity(); });
}

API cuMemAlloc_v2(char** out, size_t size) {
    return call([&] { forbid_during_capture(), *out = allocate(current(), size); });
}

// Freeing waits for the device, as NVIDIA's driver does.
API cuMemFree_v2(char* start) {
    return call([&] { forbid_during_capture(), drain(current()), release(current(), start); });
}

API cuMemHostAlloc(char** out, size_t size, unsigned flags) {
    constexpr unsigned ALL_FLAGS = 7;
    return call([&] {
        current(), require(flags <= ALL_FLAGS, INVALID_VALUE), forbid_during_capture();
        *out = allocate(nullptr, size);
    });
}

API cuMemAllocHost_v2(char** out, size_t size) { return cuMemHostAlloc(out, size, 0); }

API cuMemFreeHost(char* start) {
    return call([&] {
        current(), forbid_during_capture(), drain(nullptr);
        release(nullptr, start);
    });
}

API cuMemAllocAsync(char** out, size_t size, Stream* stream) {
    return call([&] {
        // What the stream has been told to free counts as free.
        if (size > available(current())) reach(end_of(queue_of(stream)));
        submit(stream, {ALLOC_NODE, "an allocation", {}, [] {}});
        *out = allocate(current(), size);
    });
}

API cuMemFreeAsync(char* start, Stream* stream) {
    return call([&] {
        auto found = allocations.find(start);
        require(found != allocations.end() && found->second.owner == current(), INVALID_VALUE);
        auto run = [start, context = current()] { release(context, start); };
        submit(stream, {FREE_NODE, "a release", {{start, found->second.size, true}}, run});
    });
}

enum MemoryType { HOST = 1, DEVICE = 2 };

// One side of a two-dimensional copy, laid out as the driver's interface has it.
struct Side {
    size_t x, y;
    MemoryType type;
    char *host, *device;
    void* array;
    size_t pitch;
    char* row(size_t i) const { return (type == HOST ? host : device) + (y + i) * pitch + x; }
};

struct Copy {
    Side from, to;
    size_t width, height;

    size_t span(const Side& side) const { return (height - 1) * side.pitch + width; }
    std::string_view source() const { return {from.row(0), span(from)}; }

    static bool is_pageable(const Side& side) {
        return side.type == HOST && !on_device(nullptr, side.row(0), 1);
    }

    void check(const Context* context) const {
        for (const Side& side : {from, to}) {
            require(side.x + width <= side.pitch && side.row(0), INVALID_VALUE);
            const Context* owner = side.type == HOST ? nullptr : context;
            require(is_pageable(side) || on_device(owner, side.row(0), span(side)), INVALID_VALUE);
        }
    }

    void run(const Context* context, const char* source) const {
        check(context);  // A graph can outlive the memory.
        for (size_t i = 0; i < height; i++) memmove(to.row(i), source + i * from.pitch, width);
    }
};

// The driver takes pageable memory before the call returns, and reads pinned memory at any time
// until the copy is known to be done.
static void plan_upload(const Copy& copy, Context* context, Queue* queue, Work& work) {
    size_t bytes = copy.width * copy.height;
    counters.uploaded_bytes += bytes;
    if (copy.is_pageable(copy.from)) {
        work.run = [=, taken = std::string(copy.source())] { copy.run(context, taken.data()); };
        return;
    }
    if (runs_beside_kernels(queue)) counters.overlapped_bytes += bytes;
    if (will_be_written(copy.source().data(), copy.source().size())) return;
    std::hash<std::string_view> hash;
    work.run = [=, before = hash(copy.source())] {
        copy.run(context, copy.from.row(0));
        if (hash(copy.source()) != before)
            violation(context, "the host changed pinned memory that a copy had yet to read");
    };
}

API cuMemcpy2DAsync_v2(const Copy* request, Stream* stream) {
    return call([&, copy = *request] {
        Context* context = current();
        if (copy.width == 0 || copy.height == 0) return;
        copy.check(context);
        auto place = [](const Side& side) { return side.type == HOST ? "host" : "device"; };
        std::string name = std::string("a copy from ") + place(copy.from) + " to " + place(copy.to);
        Work work = {COPY_NODE, name, {}, [=] { copy.run(context, copy.from.row(0)); }};
        for (const Side* side : {&copy.from, &copy.to})
            if (!copy.is_pageable(*side))
                work.accesses.push_back({side->row(0), copy.span(*side), side == &copy.to});
        if (capturing(stream)) return submit(stream, std::move(work));
        Queue* queue = queue_of(stream);
        if (copy.from.type == HOST) plan_upload(copy, context, queue, work);
        submit(stream, std::move(work));
        if (copy.is_pageable(copy.to)) reach(end_of(queue)), context->healthy();
    });
}

static Result copy_row(MemoryType target, char* to, MemoryType source, char* from, size_t size,
                       Stream* stream) {
    Copy copy = {{0, 0, source, from, from, {}, size}, {0, 0, target, to, to, {}, size}, size, 1};
    return cuMemcpy2DAsync_v2(&copy, stream);
}

API cuMemcpyHtoDAsync_v2(char* to, char* from, size_t size, Stream* stream) {
    return copy_row(DEVICE, to, HOST, from, size, stream);
}

API cuMemcpyDtoHAsync_v2(char* to, char* from, size_t size, Stream* stream) {
    return copy_row(HOST, to, DEVICE, from, size, stream);
}

API cuMemcpyDtoDAsync_v2(char* to, char* from, size_t size, Stream* stream) {
    return copy_row(DEVICE, to, DEVICE, from, size, stream);
}
