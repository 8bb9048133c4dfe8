// Allocation and copies.
#include <sys/mman.h>
#include <unistd.h>

#include <map>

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
    memset(start, UNWRITTEN, round_up(size, ALIGNMENT));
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

API cuMemFree_v2(char* start) {
    return call([&] { forbid_during_capture(), release(current(), start); });
}

API cuMemAllocHost_v2(char** out, size_t size) {
    return call([&] { current(), forbid_during_capture(), *out = allocate(nullptr, size); });
}

API cuMemFreeHost(char* start) {
    return call([&] { current(), forbid_during_capture(), release(nullptr, start); });
}

API cuMemAllocAsync(char** out, size_t size, Stream* stream) {
    return call([&] { submit(stream, ALLOC_NODE, [] {}), *out = allocate(current(), size); });
}

API cuMemFreeAsync(char* start, Stream* stream) {
    return call([&] { submit(stream, FREE_NODE, [=] { release(current(), start); }); });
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

    void check() const {
        for (const Side& side : {from, to}) {
            size_t span = (height - 1) * side.pitch + width;
            require(side.x + width <= side.pitch && side.row(0), INVALID_VALUE);
            require(side.type == HOST || on_device(current(), side.row(0), span), INVALID_VALUE);
        }
    }
};

API cuMemcpy2DAsync_v2(const Copy* request, Stream* stream) {
    return call([&, copy = *request] {
        current();
        if (copy.width == 0 || copy.height == 0) return;
        copy.check();
        submit(stream, COPY_NODE, [copy] {
            copy.check();  // A graph can outlive the memory.
            for (size_t i = 0; i < copy.height; i++)
                memmove(copy.to.row(i), copy.from.row(i), copy.width);
        });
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
