// Runs a grid, one thread at a time. Where threads wait for each other, each is a fiber.
#undef _FORTIFY_SOURCE  // It refuses a jump to another stack.
#include <setjmp.h>
#include <signal.h>
#include <ucontext.h>

#include <cstdio>

#include "driver.h"

using sim::Wait;

// Switched with `_longjmp`, since `swapcontext` makes a system call each time.
struct Fiber {
    jmp_buf state;
    bool started;
    sim::Dim index;
    std::pair<Wait, size_t> stop;
};

constexpr size_t STACK = 1 << 20, WARP = 32;

static Fiber fibers[MAX_THREADS], *fiber;
static jmp_buf scheduler;
static sim::Thread thread;
static const char* kernel_name;
static const sim::Entry* kernel;
static void** kernel_arguments;

static void report(const char* problem) {
    auto &b = thread.block, &t = thread.index;
    fprintf(stderr, "fake CUDA: %s in %s, block (%u, %u, %u), thread (%u, %u, %u)\n", problem,
            kernel_name, b.x, b.y, b.z, t.x, t.y, t.z);
}

void report_crashes() {
    static struct sigaction previous[NSIG];
    struct sigaction action = {};
    action.sa_flags = SA_ONSTACK;
    action.sa_handler = [](int signal) {
        if (kernel_name)
            report(signal == SIGSEGV ? "an access out of bounds" : "undefined behaviour");
        sigaction(signal, &previous[signal], nullptr);
        raise(signal);
    };
    for (int signal : {SIGSEGV, SIGILL, SIGTRAP}) sigaction(signal, &action, &previous[signal]);
}

static void yield(Wait scope, size_t tag) {
    fiber->stop = {scope, tag};
    if (!_setjmp(fiber->state)) _longjmp(scheduler, 1);
}

static void fail(const char* problem) {
    report(problem);
    abort();
}

static void serve() {
    for (;;) {
        kernel->run(&thread, kernel_arguments);
        yield(Wait::Exit, 0);
    }
}

static void start() {
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = map_guarded(STACK);
    // Stacks that all start at one offset in a page would evict each other from the cache.
    context.uc_stack.ss_size = STACK - (fiber - fibers) % 64 * 192;
    makecontext(&context, serve, 0);
    fiber->started = true;
    setcontext(&context);
}

static void resume(Fiber& next) {
    fiber = &next;
    thread.index = next.index;
    if (_setjmp(scheduler)) return;
    fiber->started ? _longjmp(fiber->state, 1) : start();
}

static void require_together(const Fiber& one, const Fiber& other) {
    if (one.stop != other.stop)
        fail("a barrier, shuffle or matrix operation that not all threads reach alike");
}

// A warp runs on until it needs the others, which gives a missing barrier its best chance to show.
static void run_fibers(size_t count, bool backwards) {
    size_t warps = (count + WARP - 1) / WARP;
    do {
        for (size_t w = 0; w < warps; w++) {
            size_t first = (backwards ? warps - 1 - w : w) * WARP;
            size_t lanes = std::min(WARP, count - first);
            auto lane = [&](size_t i) { return &fibers[first + (backwards ? lanes - 1 - i : i)]; };
            do {
                for (size_t i = 0; i < lanes; i++) {
                    thread.leads_warp = i == 0;
                    resume(*lane(i));
                    require_together(*lane(i), *lane(0));
                }
            } while (fiber->stop.first == Wait::Warp);
            require_together(*fiber, fibers[backwards ? count - 1 : 0]);
        }
    } while (fiber->stop.first == Wait::Block);
}

template <class F> static void each(sim::Dim size, F visit) {
    for (unsigned z = 0; z < size.z; z++)
        for (unsigned y = 0; y < size.y; y++)
            for (unsigned x = 0; x < size.x; x++) visit(sim::Dim{x, y, z});
}

void run_grid(const char* name, const sim::Entry& entry, bool waits, sim::Dim grid, sim::Dim block,
              size_t shared, void** arguments) {
    static char* shared_end = map_guarded(MAX_SHARED) + MAX_SHARED;
    shared = (shared + 31) / 32 * 32;  // Matrix loads need this alignment.
    thread = {{}, {}, block, grid, shared_end - shared, false, yield, fail, counters.tile_products,
              is_wrong("tensor-cores"), is_wrong("atomics"), is_wrong("subgroups")};
    kernel_name = name, kernel = &entry, kernel_arguments = arguments;
    size_t count = 0;
    each(block, [&](sim::Dim index) { fibers[count++].index = index; });
    // Every other block runs backwards, so that a race cannot hide behind one order.
    bool backwards = false;
    each(grid, [&](sim::Dim index) {
        thread.block = index;
        memset(thread.shared, UNWRITTEN, shared);
        if (waits) run_fibers(count, backwards);
        for (size_t i = 0; !waits && i < count; i++) {
            thread.index = fibers[backwards ? count - 1 - i : i].index;
            entry.run(&thread, arguments);
        }
        backwards = !backwards;
    });
    kernel_name = nullptr;
}
