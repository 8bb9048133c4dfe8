// What the driver, the compiler and compiled kernels agree on.
#pragma once

using size_t = decltype(sizeof 0);

namespace sim {

struct Dim {
    unsigned x, y, z;
};

enum class Wait { Exit, Block, Warp };

// What tensor cores multiply.
enum Factor { TF32, FLOAT16, BFLOAT16, FACTORS };

// The running thread's view of its launch.
struct Thread {
    Dim index, block, block_dim, grid_dim;
    char* shared;
    bool leads_warp;  // It runs before the rest of its warp.
    void (*wait)(Wait scope, size_t tag);  // All threads in the scope must give the same tag.
    void (*fail)(const char* problem);
    size_t* tile_products;  // A count for each `Factor`.
    bool wrong_tiles, wrong_atomics, wrong_shuffles;
};

struct Parameter {
    size_t size;
    bool pointer, writable;
};

// Exported by each compiled kernel as `sim_entry`.
struct Entry {
    void (*run)(const Thread*, void** arguments);
    size_t count;
    const Parameter* parameters;
};

// The start of a CUBIN. The kernel's name follows, then its shared object.
struct Image {
    static constexpr char MAGIC[8] = "fakecu1";
    static constexpr char PTX[] = "fakeptx ";  // What PTX begins with, before all this in letters.
    char magic[8];
    unsigned arch, max_threads, waits, name_size;
    size_t object_size;
};

}  // namespace sim
