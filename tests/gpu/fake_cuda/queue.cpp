// The order of work. It runs only when the host waits for it, as late as a card may run it.
// One order of running cannot show every race, so accesses that nothing orders are reported too.
#include <algorithm>
#include <cstdio>
#include <deque>

#include "driver.h"

// A card's queue is finite too. This bounds the memory that waiting work holds.
constexpr size_t QUEUE_DEPTH = 1024;

struct Task {
    Work work;
    Position after;
};

// It outlives its stream, whose work still has to run.
struct Queue {
    Context* context;
    std::deque<Task> tasks;
    size_t done;
    Position end;
};

static auto& queues = *new std::vector<Queue*>;

Queue* new_queue(Context* context) { return queues.emplace_back(new Queue{context, {}, 0, {}}); }
Position end_of(const Queue* queue) { return queue->end; }

void order_after(Queue* queue, const Position& position) {
    for (auto [other, count] : position) queue->end[other] = std::max(queue->end[other], count);
}

void violation(Context* context, const std::string& problem) {
    fprintf(stderr, "fake CUDA: %s\n", problem.c_str());
    context->fault = ILLEGAL_ADDRESS;
}

// Visits the waiting work that the next work of `queue` could run at the same time as.
template <class F> static void each_concurrent(Queue* queue, F visit) {
    for (Queue* other : queues) {
        auto known = queue->end.find(other);
        size_t first = std::max(known == queue->end.end() ? 0 : known->second, other->done);
        for (size_t i = first - other->done; i < other->tasks.size(); i++)
            visit(other->context, other->tasks[i].work);
    }
}

bool runs_beside_kernels(Queue* queue) {
    bool found = false;
    each_concurrent(queue, [&](Context* context, const Work& work) {
        found |= context == queue->context && work.type == KERNEL_NODE;
    });
    return found;
}

static bool conflicts(const Work& work, const Access& access) {
    auto& all = work.accesses;
    return std::any_of(all.begin(), all.end(), [&](auto& one) { return one.conflicts(access); });
}

bool will_be_written(const char* start, size_t size) {
    for (Queue* queue : queues)
        for (const Task& task : queue->tasks)
            if (conflicts(task.work, {start, size, false})) return true;
    return false;
}

void enqueue(Queue* queue, Work work) {
    each_concurrent(queue, [&](Context*, const Work& other) {
        for (const Access& access : work.accesses)
            if (!queue->context->fault && conflicts(other, access))
                violation(queue->context, work.name + " races with " + other.name +
                                              " on another stream; no event orders them");
    });
    queue->tasks.push_back({std::move(work), queue->end});
    queue->end[queue]++;
    if (queue->tasks.size() > QUEUE_DEPTH) reach({{queue, queue->done + 1}});
}

bool reached(const Position& position) {
    auto is_done = [](auto& entry) { return entry.first->done >= entry.second; };
    return std::all_of(position.begin(), position.end(), is_done);
}

void reach(const Position& position) {
    for (auto [queue, count] : position) {
        while (queue->done < count) {
            reach(queue->tasks.front().after);
            Work work = std::move(queue->tasks.front().work);
            queue->tasks.pop_front();
            queue->done++;
            try {
                if (!queue->context->fault) work.run();
            } catch (Result) {
                violation(queue->context, work.name + " used memory that had been freed");
            }
        }
    }
}

void drain(const Context* context) {
    for (Queue* queue : queues)
        if (!context || queue->context == context) reach(queue->end);
}
