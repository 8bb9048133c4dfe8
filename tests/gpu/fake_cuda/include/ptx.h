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

inline void mov_b32(size_t, u32& d, u32 a) { d = a; }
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

// Lanes 8m to 8m + 7 name the rows of matrix m. Four lanes in a row get one of its rows.
template <bool transposed> void ldmatrix(size_t tag, u32& a, u32& b, u32& c, u32& d, u32 address) {
    together(tag, shared<unsigned short>(address), [&](unsigned short** rows) {
        auto pair = [&](u32 matrix) {
            auto at = [&](u32 i, u32 j) { return u32(transposed ? rows[8 * matrix + j][i] : rows[8 * matrix + i][j]); };
            return at(lane() / 4, lane() % 4 * 2) | at(lane() / 4, lane() % 4 * 2 + 1) << 16;
        };
        a = pair(0), b = pair(1), c = pair(2), d = pair(3);
    });
}
constexpr auto ldmatrix_sync_aligned_m8n8_x4_shared_b16 = ldmatrix<false>;
constexpr auto ldmatrix_sync_aligned_m8n8_x4_trans_shared_b16 = ldmatrix<true>;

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

}  // namespace sim::ptx
