// Streams, events, capture and graphs. Work runs as it is submitted, unless it is captured.
#include <chrono>
#include <thread>
#include <utility>

#include "driver.h"

using Clock = std::chrono::steady_clock;
enum CaptureMode { GLOBAL, THREAD_LOCAL, RELAXED };

struct Node {
    NodeType type;
    std::function<void()> work;
};

struct Graph : Handle<Graph> {
    Context* context = current();
    std::vector<Node> nodes;
};

struct Executable : Handle<Executable> {
    Context* context;
    std::vector<Node> nodes;
};

struct Stream : Handle<Stream> {
    Context* context = current();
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
    Clock::time_point time;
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

void submit(Stream* stream, NodeType type, std::function<void()> work) {
    stream = in_context(stream);
    if (!stream->capture) return work();
    require(!stream->invalidated, STREAM_CAPTURE_INVALIDATED);
    stream->capture->nodes.push_back({type, std::move(work)});
}

API cuStreamCreate(Stream** out, unsigned) { return call([&] { *out = new Stream; }); }
API cuStreamCreateWithPriority(Stream** out, unsigned, int) { return cuStreamCreate(out, 0); }
API cuStreamDestroy_v2(Stream* stream) { return call([&] { delete valid(stream); }); }
API cuCtxSynchronize() { return call([] { current(), forbid_during_capture(); }); }

API cuCtxGetStreamPriorityRange(int* least, int* greatest) {
    return call([&] { current(), *least = 0, *greatest = -5; });
}

API cuStreamSynchronize(Stream* stream) {
    return call([&] {
        if (resolve(stream)->capture) stream->spoil(STREAM_CAPTURE_UNSUPPORTED);
        forbid_during_capture();
    });
}

API cuEventCreate(Event** out, unsigned) { return call([&] { *out = new Event; }); }
API cuEventDestroy_v2(Event* event) { return call([&] { delete valid(event); }); }

API cuEventRecord(Event* event, Stream* stream) {
    return call([&] {
        stream = resolve(stream);
        require(valid(event)->context == stream->context, INVALID_HANDLE);
        require(!stream->invalidated, STREAM_CAPTURE_INVALIDATED);
        event->captured_on = stream->capture ? stream : nullptr;
        event->time = Clock::now();
    });
}

// An event knows its context, so the waiting thread needs none.
API cuEventSynchronize(Event* event) {
    return call([&] {
        valid(event)->context->healthy();
        Stream* stream = event->captured_on;
        if (Stream::live.count(stream) && stream->capture) stream->spoil(CAPTURED_EVENT);
        require(!stream, CAPTURED_EVENT);
        forbid_during_capture();
    });
}

API cuEventQuery(Event* event) { return cuEventSynchronize(event); }

API cuEventElapsedTime_v2(float* out, Event* start, Event* end) {
    return call([&] {
        auto elapsed = valid(end)->time - valid(start)->time;
        *out = std::chrono::duration<float, std::milli>(elapsed).count();
    });
}

API cuStreamWaitEvent(Stream* stream, Event* event, unsigned) {
    return call([&] {
        stream = resolve(stream);
        if (valid(event)->captured_on == stream) return;
        if (stream->capture) stream->spoil(STREAM_CAPTURE_ISOLATION);
        require(!event->captured_on, NOT_SUPPORTED);  // A card would spread the capture.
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

API cuGraphGetNodes(Graph* graph, Node** out, size_t* count) {
    return call([&] {
        size_t size = valid(graph)->nodes.size();
        *count = out ? std::min(*count, size) : size;
        for (size_t i = 0; out && i < *count; i++) out[i] = &graph->nodes[i];
    });
}

API cuGraphNodeGetType(Node* node, NodeType* out) { return call([&] { *out = node->type; }); }
API cuGraphDestroy(Graph* graph) { return call([&] { delete valid(graph); }); }

API cuGraphInstantiateWithFlags(Executable** out, Graph* graph, unsigned long long) {
    return call([&] {
        current(), valid(graph);
        *out = new Executable{{}, graph->context, graph->nodes};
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
        for (const Node& node : graph->nodes)
            if (!graph->context->fault) node.work();
    });
}
