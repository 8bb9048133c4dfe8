// Modules, and the checks on a launch.
#include <dlfcn.h>
#include <unistd.h>

#include <cstdio>
#include <utility>

#include "driver.h"

// A module has one kernel, so it serves as that function's handle too.
struct Module : Handle<Module> {
    Context* context;
    sim::Image image;
    std::string name;
    const sim::Entry* entry;  // Null if kernels do nothing.
    size_t shared_limit = PLAIN_SHARED;
};

static const sim::Entry* load_object(const char* bytes, size_t size) {
    // The loader recognises a library by its path, so no path may come up twice.
    std::string suffix = "-" + std::to_string(counters.modules), path = temporary_name() + suffix;
    int file = mkstemps(path.data(), suffix.size());
    require(file >= 0, UNKNOWN);
    bool written = write(file, bytes, size) == ssize_t(size);
    close(file);
    void* library = written ? dlopen(path.c_str(), RTLD_NOW) : nullptr;
    unlink(path.c_str());
    if (written && !library) fprintf(stderr, "fake CUDA: %s\n", dlerror());
    require(library, INVALID_IMAGE);
    return static_cast<const sim::Entry*>(dlsym(library, "sim_entry"));
}

// The image that `text` spells out, or nothing if it is not PTX.
static std::string from_ptx(const char* text) {
    std::string image;
    size_t start = strlen(sim::Image::PTX);
    if (strncmp(text, sim::Image::PTX, start) == 0)
        for (text += start; *text; text += 2) image += char((text[0] - 'a') * 16 + text[1] - 'a');
    return image;
}

API cuModuleLoadData(Module** out, const char* bytes) {
    return call([&] {
        Context* context = current();
        sim::Image image;
        std::string compiled = bytes ? from_ptx(bytes) : "";
        bool is_ptx = !compiled.empty();
        if (is_ptx) bytes = compiled.data();
        require(bytes && strncmp(bytes, image.MAGIC, sizeof image.MAGIC) == 0, INVALID_IMAGE);
        memcpy(&image, bytes, sizeof image);
        require(is_ptx || image.arch / 10 == arch() / 10, NO_BINARY_FOR_GPU);
        require(image.arch <= arch(), NO_BINARY_FOR_GPU);
        const char* name = bytes + sizeof image;
        bool runs = setting("FAKE_CUDA_RUN", 1);
        auto entry = runs ? load_object(name + image.name_size, image.object_size) : nullptr;
        *out = new Module{{}, context, image, {name, image.name_size}, entry};
        counters.modules++;
    });
}

API cuModuleGetFunction(Module** out, Module* module, const char* name) {
    return call([&] { current(), require(valid(module)->name == name, NOT_FOUND), *out = module; });
}

API cuFuncSetAttribute(Module* kernel, int attribute, int value) {
    constexpr int MAX_DYNAMIC_SHARED = 8;
    return call([&] {
        require(valid(kernel)->context == current(), INVALID_HANDLE);
        require(attribute == MAX_DYNAMIC_SHARED && size_t(value) <= shared_limit(), INVALID_VALUE);
        kernel->shared_limit = value;
    });
}

// Applies the failure that a test asked for. A late one shows only in the calls that follow.
bool launch_is_lost() {
    if (launches_before_failure > 0) return launches_before_failure--, false;
    Result error = std::exchange(next_failure, SUCCESS);
    if (!error) return false;
    bool sticky = error == ILLEGAL_ADDRESS || error == LAUNCH_TIMEOUT || error == LAUNCH_FAILED;
    if (sticky || next_failure_is_late) current()->fault = error;
    require(next_failure_is_late, error);
    return true;
}

static bool within(sim::Dim size, sim::Dim limit) {
    return size.x - 1 < limit.x && size.y - 1 < limit.y && size.z - 1 < limit.z;
}

using Arguments = std::vector<std::vector<char>>;

static void run(Module* kernel, sim::Dim grid, sim::Dim block, size_t shared, Arguments& values) {
    std::vector<void*> arguments;
    for (size_t i = 0; i < values.size(); i++) {
        arguments.push_back(values[i].data());
        if (!kernel->entry->parameters[i].pointer) continue;
        char* pointer = *static_cast<char**>(arguments[i]);
        if (!pointer || on_device(kernel->context, pointer, 0)) continue;
        return violation(kernel->context, "argument " + std::to_string(i) + " of " + kernel->name +
                                              " is not live memory of its device");
    }
    run_grid(kernel->name.c_str(), *kernel->entry, kernel->image.waits, grid, block, shared,
             arguments.data());
}

API cuLaunchKernel(Module* kernel, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                   unsigned bz, unsigned shared, Stream* stream, char** arguments, void** extra) {
    return call([&] {
        sim::Dim grid = {gx, gy, gz}, block = {bx, by, bz};
        require(valid(kernel)->context == current(), INVALID_HANDLE);
        require(within(grid, MAX_GRID) && within(block, MAX_BLOCK), INVALID_VALUE);
        require(bx * by * bz <= std::min(MAX_THREADS, kernel->image.max_threads), INVALID_VALUE);
        require(shared <= kernel->shared_limit && !extra, INVALID_VALUE);
        bool captured = capturing(stream);
        if (launch_is_lost()) return;
        Arguments values;
        Work work = {KERNEL_NODE, "the kernel " + kernel->name, {}, {}};
        for (size_t i = 0; kernel->entry && i < kernel->entry->count; i++) {
            require(arguments && arguments[i], INVALID_VALUE);
            const sim::Parameter& parameter = kernel->entry->parameters[i];
            values.emplace_back(arguments[i], arguments[i] + parameter.size);
            // How far the kernel reaches from a pointer is not known, so its first byte stands in.
            char* start = parameter.pointer ? *reinterpret_cast<char**>(arguments[i]) : nullptr;
            if (start) work.accesses.push_back({start, 1, parameter.writable});
        }
        work.run = [=, values = std::move(values)]() mutable {
            if (kernel->entry) run(kernel, grid, block, shared, values);
        };
        if (is_wrong("attention") && kernel->name.find("attention") != std::string::npos)
            spoil_results(work);
        submit(stream, std::move(work));
        counters.launches += !captured;
    });
}
