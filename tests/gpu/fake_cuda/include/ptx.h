// Inline PTX, as NVIDIA's "Parallel Thread Execution ISA" defines it. An instruction becomes a call
// of its name, with a number for its place in the source, its results and its operands.
#pragma once
#include "narrow.h"

namespace sim::ptx {

using u32 = unsigned;

inline u32 lane() { return self->index.x % warpSize; }

// Calls `f` with what each of the warp's lanes offers.
template <class T, class F> void together(size_t tag, T own, F f) {
    static T offered[warpSize];
    offered[lane()] = own;
    self->wait(Wait::Warp, tag);
    f(offered);
    self->wait(Wait::Warp, tag);
}

inline void prmt_b32(size_t, u32& d, u32 a, u32 b, u32 picks) {
    if (picks & 0x8888) self->fail("a permutation that spreads a sign");
    auto byte = [&](u32 n) { return u32((u64(b) << 32 | a) >> (picks >> 4 * n & 7) * 8 & 255) << 8 * n; };
    d = byte(0) | byte(1) | byte(2) | byte(3);
}
inline void max_f32(size_t, float& d, float a, float b) { d = max(a, b); }
inline void ex2_approx_ftz_f32(size_t, float& d, float a) { d = a < -126 ? 0 : __builtin_exp2f(a); }

inline void cvt_f32_f16(size_t, float& d, unsigned short a) {
    d = (a & 0x7fff) > Float16::INFINITE ? float_of(0x7fffffff) : float(__builtin_bit_cast(Float16, a));
}

template <class Half> void narrow(size_t, u32& d, float high, float low) {
    d = u32(Half(high).bits) << 16 | Half(low).bits;
}
constexpr auto cvt_rn_f16x2_f32 = narrow<Float16>, cvt_rn_bf16x2_f32 = narrow<BFloat16>;

inline void shfl_sync_bfly_b32(size_t tag, u32& d, u32 a, u32 mask) {
    if (mask >= warpSize) self->fail("a shuffle that leaves its warp");
    together(tag, a, [&](u32* all) { d = self->wrong_shuffles ? a : all[lane() ^ mask]; });
}

template <class T> void cvta_to_shared_u64(size_t, T& d, const void* a) { d = (char*)a - self->shared; }

template <class T> T* shared(u32 address) {
    if (address % 16) self->fail("an access to shared memory that is not aligned to 16 bytes");
    return (T*)(self->shared + address);
}

inline void st_shared_v4_b32(size_t, u32 address, u32 a, u32 b, u32 c, u32 d) {
    u32* to = shared<u32>(address);
    to[0] = a, to[1] = b, to[2] = c, to[3] = d;
}

inline void ld_shared_v4_b32(size_t, u32& a, u32& b, u32& c, u32& d, u32 address) {
    u32* from = shared<u32>(address);
    a = from[0], b = from[1], c = from[2], d = from[3];
}

// A copy is made only once its thread waits for it.
struct Copies {
    struct {
        char* to;
        const char* from;
        u32 given, size, batch;
    } pending[64];
    u32 count, batch;

    static Copies& own() {
        static Copies all[1024];
        return all[self->index.x + self->block_dim.x * self->index.y];
    }

    void finish(u32 before) {
        u32 kept = 0;
        for (u32 at = 0; at < count; at++) {
            auto [to, from, given, size, batch] = pending[at];
            if (batch >= before) pending[kept++] = pending[at];
            else for (u32 i = 0; i < size; i++) to[i] = i < given ? from[i] : 0;
        }
        count = kept;
    }
};

inline void cp_async_cg_shared_global(size_t, u32 to, const void* from, u32 given, u32 size) {
    if ((to | size_t(from)) % size || given > size) self->fail("a copy that is misaligned or too long");
    Copies& own = Copies::own();
    own.pending[own.count++] = {self->shared + to, (const char*)from, given, size, own.batch};
}
constexpr auto cp_async_ca_shared_global = cp_async_cg_shared_global;
inline void cp_async_commit_group(size_t) { Copies::own().batch++; }
inline void cp_async_wait_group(size_t, u32 newest) {
    Copies& own = Copies::own();
    own.finish(own.batch - min(newest, own.batch));
}
inline void cp_async_mbarrier_arrive_shared_b64(size_t, u32) { Copies::own().finish(-1); }

// Lanes 8m to 8m + 7 name the rows of matrix m. Four lanes in a row get one of its rows.
template <bool transposed, u32 count> void ldmatrix(size_t tag, u32* const (&to)[count], u32 address) {
    auto row = lane() < 8 * count ? shared<unsigned short>(address) : nullptr;
    together(tag, row, [&](unsigned short** rows) {
        for (u32 matrix = 0; matrix < count; matrix++) {
            auto at = [&](u32 i, u32 j) { return u32(transposed ? rows[8 * matrix + j][i] : rows[8 * matrix + i][j]); };
            *to[matrix] = at(lane() / 4, lane() % 4 * 2) | at(lane() / 4, lane() % 4 * 2 + 1) << 16;
        }
    });
}
template <bool transposed> void two(size_t tag, u32& a, u32& b, u32 address) {
    ldmatrix<transposed>(tag, {&a, &b}, address);
}
template <bool transposed> void four(size_t tag, u32& a, u32& b, u32& c, u32& d, u32 address) {
    ldmatrix<transposed>(tag, {&a, &b, &c, &d}, address);
}
constexpr auto ldmatrix_sync_aligned_m8n8_x2_shared_b16 = two<false>;
constexpr auto ldmatrix_sync_aligned_m8n8_x2_trans_shared_b16 = two<true>;
constexpr auto ldmatrix_sync_aligned_m8n8_x4_shared_b16 = four<false>;
constexpr auto ldmatrix_sync_aligned_m8n8_x4_trans_shared_b16 = four<true>;

// The same the other way, for two matrices.
inline void stmatrix_sync_aligned_m8n8_x2_shared_b16(size_t tag, u32 address, u32 a, u32 b) {
    together(tag, lane() < 16 ? shared<u32>(address) : nullptr, [&](u32** rows) {
        rows[lane() / 4][lane() % 4] = a, rows[8 + lane() / 4][lane() % 4] = b;
    });
}

struct Factors {
    float a[8], b[4];
};

template <class Half, Factor kind>
void mma(size_t tag, float& d0, float& d1, float& d2, float& d3, u32 a0, u32 a1, u32 a2, u32 a3,
         u32 b0, u32 b1, float c0, float c1, float c2, float c3) {
    Factors own;
    u32 words[] = {a0, a1, a2, a3, b0, b1};
    for (u32 i = 0; i < 12; i++) {
        unsigned short bits = words[i / 2] >> i % 2 * 16;
        (i < 8 ? own.a[i] : own.b[i - 8]) = __builtin_bit_cast(Half, bits);
    }
    if (self->leads_warp) self->tile_products[kind]++;
    together(tag, own, [&](Factors* all) {
        auto sum = [&](u32 i, float total) {
            u32 row = lane() / 4 + i / 2 * 8, column = lane() % 4 * 2 + i % 2;
            for (u32 k = self->wrong_tiles; k < 16; k++) {
                float a = all[row % 8 * 4 + k % 8 / 2].a[k / 8 * 4 + row / 8 * 2 + k % 2];
                total += a * all[column * 4 + k % 8 / 2].b[k / 8 * 2 + k % 2];
            }
            return total;
        };
        d0 = sum(0, c0), d1 = sum(1, c1), d2 = sum(2, c2), d3 = sum(3, c3);
    });
}
constexpr auto mma_sync_aligned_m16n8k16_row_col_f32_f16_f16_f32 = mma<Float16, FLOAT16>;
constexpr auto mma_sync_aligned_m16n8k16_row_col_f32_bf16_bf16_f32 = mma<BFloat16, BFLOAT16>;

// Here a thread has one element of a row in each 8 by 4 quarter, and of a column in each half.
inline void mma_sync_aligned_m16n8k8_row_col_f32_tf32_tf32_f32(size_t tag, float& d0, float& d1,
        float& d2, float& d3, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1, float c0, float c1,
        float c2, float c3) {
    auto value = [](u32 bits) { return truncate_to_tf32(float_of(bits)); };
    Factors own = {{value(a0), value(a1), value(a2), value(a3)}, {value(b0), value(b1)}};
    if (self->leads_warp) self->tile_products[TF32]++;
    together(tag, own, [&](Factors* all) {
        auto sum = [&](u32 i, float total) {
            u32 column = lane() % 4 * 2 + i % 2;
            for (u32 k = self->wrong_tiles; k < 8; k++)
                total += all[lane() / 4 * 4 + k % 4].a[k / 4 * 2 + i / 2] * all[column * 4 + k % 4].b[k / 4];
            return total;
        };
        d0 = sum(0, c0), d1 = sum(1, c1), d2 = sum(2, c2), d3 = sum(3, c3);
    });
}

}  // namespace sim::ptx

inline size_t __cvta_generic_to_shared(const void* at) { return (const char*)at - sim::self->shared; }
