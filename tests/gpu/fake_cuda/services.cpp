// The driver's side of the simulated libraries: their kernels, and the record of their calls.
#include "driver.h"

static auto& notes = *new std::string;

API fake_cuda_library_context(Context** out, bool starting) {
    return call([&] {
        *out = current();
        if (starting) forbid_during_capture();
    });
}

API fake_cuda_library_submit(Stream* stream, const Work* request, bool* captured) {
    return call([&] {
        auto check = [context = current(), accesses = request->accesses] {
            for (const Access& access : accesses)
                require(!access.size || on_device(context, access.start, access.size),
                        ILLEGAL_ADDRESS);
        };
        check();
        *captured = capturing(stream);
        if (launch_is_lost()) return;
        Work work = *request;
        if (is_wrong(work.name.rfind("cudnn", 0) == 0 ? "cudnn" : "cublaslt")) spoil_results(work);
        // A graph can outlive the memory.
        work.run = [check, run = work.run] { check(), run(), counters.library_kernels++; };
        submit(stream, std::move(work));
    });
}

API fake_cuda_library_note(const char* entry) {
    return call([&] { notes.append(entry).append("\n"); }, false);
}

// The text lasts until the next call of a library.
API fake_cuda_library_notes(const char** out) { return call([&] { *out = notes.c_str(); }, false); }

// NVIDIA's cuDNN links these, and calls none while it only checks descriptors.
API cuModuleUnload() { abort(); }
API cuTensorMapEncodeIm2col() { abort(); }
API cuTensorMapEncodeTiled() { abort(); }
