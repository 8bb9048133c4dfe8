// Streams, events, capture and graphs.
#include <chrono>
#include <memory>
#include <thread>
#include <utility>

#include "driver.h"

using Clock = std::chrono::steady_clock;
enum CaptureMode { GLOBAL, THREAD_LOCAL, RELAXED };

constexpr unsigned NON_BLOCKING = 1, NO_TIMING = 2;
// Work that is only ever polled has to end some time.
constexpr size_t PATIENCE = 1000;

struct Graph : Handle<Graph> {
    Context* context = current();
    std::vector<Work> nodes;
};

struct Executable : Handle<Executable> {
    Context* context;
    std::shared_ptr<std::vector<Work>> nodes;  // A launch may outlive the handle.
};

struct Stream : Handle<Stream> {
    Context* context = current();
    Queue* queue = new_queue(context);
    bool blocking = true;
    size_t polls = 0;
    Graph* capture = nullptr;
    CaptureMode mode;
    std::thread::id capturer;
    bool invalidated = false;

    void spoil(Result error) { invalidated = true, throw error; }
    bool captured_here() const { return capturer == std::this_thread::get_id(); }
};

struct Event : Handle<Event> {
    Context* context = current();
    Stream* captured_on = nullptr;
    bool timed = true;
    Position position;
    size_t polls = 0;
    std::shared_ptr<Clock::time_point> time;
};

static thread_local CaptureMode thread_mode = GLOBAL;

static Stream* resolve(Stream* stream) {
    if (!stream) {
        Stream*& fallback = current()->default_stream;
        return fallback ? fallback : fallback = new Stream;
    }
    valid(stream)->context->healthy();
    return stream;
}

static Stream* in_context(Stream* stream) {
    require(resolve(stream)->context == current(), INVALID_HANDLE);
    return resolve(stream);
}

bool capturing(Stream* stream) { return in_context(stream)->capture; }

// For calls that may wait on a device. A capture in global mode forbids them to every thread.
void forbid_during_capture() {
    if (thread_mode == RELAXED) return;
    for (auto handle : Stream::live) {
        auto stream = static_cast<Stream*>(handle);
        if (!stream->capture || stream->mode == RELAXED) continue;
        if (stream->captured_here() || (stream->mode == GLOBAL && thread_mode == GLOBAL))
            stream->spoil(STREAM_CAPTURE_UNSUPPORTED);
    }
}

// The default stream and the blocking streams wait for each other.
Queue* queue_of(Stream* stream) {
    stream = resolve(stream);
    Stream* fallback = stream->context->default_stream;
    for (auto handle : Stream::live) {
        auto other = static_cast<Stream*>(handle);
        bool both_block = stream->blocking && other->blocking && other->context == stream->context;
        if (both_block && (stream == fallback || other == fallback))
            order_after(stream->queue, end_of(other->queue));
    }
    return stream->queue;
}

void submit(Stream* stream, Work work) {
    stream = in_context(stream);
    if (!stream->capture) return enqueue(queue_of(stream), std::move(work));
    require(!stream->invalidated, STREAM_CAPTURE_INVALIDATED);
    stream->capture->nodes.push_back(std::move(work));
}

static void await(Context* context, const Position& position) {
    forbid_during_capture();
    reach(position);
    context->healthy();
}

static void poll(Context* context, const Position& position, size_t& polls) {
    forbid_during_capture();
    require(reached(position) || ++polls >= PATIENCE, NOT_READY);
    polls = 0;
    await(context, position);
}

API cuStreamCreate(Stream** out, unsigned flags) {
    return call([&] {
        require(flags <= NON_BLOCKING, INVALID_VALUE);
        (*out = new Stream)->blocking = flags != NON_BLOCKING;
    });
}

API cuStreamCreateWithPriority(Stream** out, unsigned flags, int) {
    return cuStreamCreate(out, flags);
}

API cuStreamDestroy_v2(Stream* stream) { return call([&] { delete valid(stream); }); }

API cuCtxSynchronize() {
    return call([] { current(), forbid_during_capture(), drain(current()), current(); });
}

API cuCtxGetStreamPriorityRange(int* least, int* greatest) {
    return call([&] { current(), *least = 0, *greatest = -5; });
}

static Stream* outside_capture(Stream* stream) {
    stream = resolve(stream);
    if (stream->capture) stream->spoil(STREAM_CAPTURE_UNSUPPORTED);
    return stream;
}

API cuStreamSynchronize(Stream* stream) {
    return call([&] {
        stream = outside_capture(stream);
        await(stream->context, end_of(queue_of(stream)));
    });
}

API cuStreamQuery(Stream* stream) {
    return call([&] {
        stream = outside_capture(stream);
        poll(stream->context, end_of(queue_of(stream)), stream->polls);
    });
}

API cuStreamIsCapturing(Stream* stream, int* out) {
    return call([&] { stream = resolve(stream), *out = !!stream->capture + stream->invalidated; });
}

API cuEventCreate(Event** out, unsigned flags) {
    return call([&] { (*out = new Event)->timed = !(flags & NO_TIMING); });
}

API cuEventDestroy_v2(Event* event) { return call([&] { delete valid(event); }); }

API cuEventRecord(Event* event, Stream* stream) {
    return call([&] {
        stream = resolve(stream);
        require(valid(event)->context == stream->context, INVALID_HANDLE);
        require(!stream->invalidated, STREAM_CAPTURE_INVALIDATED);
        event->captured_on = stream->capture ? stream : nullptr;
        if (stream->capture) return;
        auto time = event->time = std::make_shared<Clock::time_point>();
        enqueue(queue_of(stream), {EVENT_NODE, "an event", {}, [time] { *time = Clock::now(); }});
        event->position = end_of(stream->queue);
        event->polls = 0;
    });
}

// An event knows its context, so the waiting thread needs none.
static Event* outside_capture(Event* event) {
    valid(event)->context->healthy();
    Stream* stream = event->captured_on;
    if (Stream::live.count(stream) && stream->capture) stream->spoil(CAPTURED_EVENT);
    require(!stream, CAPTURED_EVENT);
    return event;
}

API cuEventSynchronize(Event* event) {
    return call([&] { outside_capture(event), await(event->context, event->position); });
}

API cuEventQuery(Event* event) {
    return call([&] {
        outside_capture(event);
        poll(event->context, event->position, event->polls);
    });
}

API cuEventElapsedTime_v2(float* out, Event* start, Event* end) {
    return call([&] {
        for (Event* event : {start, end}) {
            require(valid(event)->timed && event->time, INVALID_HANDLE);
            require(reached(event->position), NOT_READY);
        }
        *out = std::chrono::duration<float, std::milli>(*end->time - *start->time).count();
    });
}

API cuStreamWaitEvent(Stream* stream, Event* event, unsigned) {
    return call([&] {
        stream = resolve(stream);
        if (valid(event)->captured_on == stream) return;
        if (stream->capture) stream->spoil(STREAM_CAPTURE_ISOLATION);
        require(!event->captured_on, NOT_SUPPORTED);  // A card would spread the capture.
        order_after(stream->queue, event->position);
    });
}

API cuThreadExchangeStreamCaptureMode(CaptureMode* mode) {
    return call([&] { std::swap(*mode, thread_mode); });
}

API cuStreamBeginCapture_v2(Stream* stream, CaptureMode mode) {
    return call([&] {
        require(stream, STREAM_CAPTURE_UNSUPPORTED);
        require(!capturing(stream), ILLEGAL_STATE);
        stream->capture = new Graph;
        stream->mode = mode;
        stream->capturer = std::this_thread::get_id();
        stream->invalidated = std::exchange(spoil_next_capture, false);
        counters.captures++;
    });
}

API cuStreamEndCapture(Stream* stream, Graph** out) {
    return call([&] {
        *out = nullptr;
        require(resolve(stream)->capture, ILLEGAL_STATE);
        require(stream->mode == RELAXED || stream->captured_here(), STREAM_CAPTURE_WRONG_THREAD);
        Graph* graph = std::exchange(stream->capture, nullptr);
        if (std::exchange(stream->invalidated, false)) {
            delete graph;
            throw STREAM_CAPTURE_INVALIDATED;
        }
        *out = graph;
    });
}

API cuGraphGetNodes(Graph* graph, Work** out, size_t* count) {
    return call([&] {
        size_t size = valid(graph)->nodes.size();
        *count = out ? std::min(*count, size) : size;
        for (size_t i = 0; out && i < *count; i++) out[i] = &graph->nodes[i];
    });
}

API cuGraphNodeGetType(Work* node, NodeType* out) { return call([&] { *out = node->type; }); }
API cuGraphDestroy(Graph* graph) { return call([&] { delete valid(graph); }); }

API cuGraphInstantiateWithFlags(Executable** out, Graph* graph, unsigned long long) {
    return call([&] {
        current(), valid(graph);
        auto nodes = std::make_shared<std::vector<Work>>(graph->nodes);
        *out = new Executable{{}, graph->context, nodes};
        counters.live_graphs++;
    });
}

API cuGraphExecDestroy(Executable* graph) {
    return call([&] { delete valid(graph), counters.live_graphs--; });
}

API cuGraphUpload(Executable* graph, Stream* stream) {
    return call([&] { valid(graph), in_context(stream); });
}

API cuGraphLaunch(Executable* graph, Stream* stream) {
    return call([&] {
        require(valid(graph)->context == current(), INVALID_VALUE);
        if (capturing(stream)) stream->spoil(STREAM_CAPTURE_UNSUPPORTED);
        if (launch_is_lost()) return;
        counters.graph_launches++;
        Work work = {COPY_NODE, "a graph", {}, {}};
        for (const Work& node : *graph->nodes) {
            if (node.type == KERNEL_NODE) work.type = KERNEL_NODE;
            work.accesses.insert(work.accesses.end(), node.accesses.begin(), node.accesses.end());
        }
        work.run = [context = graph->context, nodes = graph->nodes] {
            for (const Work& node : *nodes)
                if (!context->fault && !(is_wrong("graphs") && &node == &nodes->front())) node.run();
        };
        submit(stream, std::move(work));
    });
}
