// Tensor cores, with float sums. The thread that leads a warp holds the whole fragment and does all
// the work: if every thread did, loading, adding to and storing a tile would add 32 times.
#pragma once
#include "cuda_bf16.h"
#include "cuda_fp16.h"

namespace nvcuda::wmma {

struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major;
struct col_major;
namespace precision {
struct tf32;
}
enum layout_t { mem_row_major, mem_col_major };

// The types of factor that this architecture has, each with the one depth that goes with 16 by 16.
template <class T, int K> struct Kind;
template <class T, sim::Factor F> struct KindOf {
    using Stored = T;
    static constexpr sim::Factor factor = F;
};
template <> struct Kind<__half, 16> : KindOf<__half, sim::FLOAT16> {};
#if __CUDA_ARCH__ >= 800
template <> struct Kind<__nv_bfloat16, 16> : KindOf<__nv_bfloat16, sim::BFLOAT16> {};
template <> struct Kind<precision::tf32, 8> : KindOf<float, sim::TF32> {};
#endif

template <class T, int Rows, int Columns> struct Tile {
    using Stored = T;
    static constexpr int num_elements = Rows * Columns;
    T x[num_elements];
};

template <class Use, int M, int N, int K, class T, class Layout = void> struct fragment;
template <int K, class T, class L>
struct fragment<matrix_a, 16, 16, K, T, L> : Tile<typename Kind<T, K>::Stored, 16, K> {};
template <int K, class T, class L>
struct fragment<matrix_b, 16, 16, K, T, L> : Tile<typename Kind<T, K>::Stored, K, 16> {};
template <> struct fragment<accumulator, 16, 16, 8, float> : Tile<float, 16, 16> {};
template <> struct fragment<accumulator, 16, 16, 16, float> : Tile<float, 16, 16> {};
template <int K> using Sum = fragment<accumulator, 16, 16, K, float>;

inline float __float_to_tf32(float x) { return sim::round_to_tf32(x); }

inline bool meet_warp(size_t tag) {
    auto &at = threadIdx, &size = blockDim;
    unsigned warp = (at.x + size.x * (at.y + size.y * at.z)) / 32;
    if ((warp + 1) * 32 > size.x * size.y * size.z)
        sim::self->fail("a matrix operation in a warp of fewer than 32 threads");
    sim::self->wait(sim::Wait::Warp, tag);
    return sim::self->leads_warp;
}

// Calls `visit` with each element's index in the tile and its offset in memory.
template <class T, int R, int C, class F>
void each(const Tile<T, R, C>&, const T* p, unsigned stride, layout_t layout, F visit) {
    if (size_t(p) % 32) sim::self->fail("a matrix whose address is not a multiple of 32");
    if (stride * sizeof(T) % 16)
        sim::self->fail("a matrix stride that is not a multiple of 16 bytes");
    if (!meet_warp(size_t(p) ^ size_t(stride) << 40 ^ layout)) return;
    for (size_t r = 0; r < R; r++)
        for (size_t c = 0; c < C; c++)
            visit(r * C + c, layout == mem_row_major ? r * stride + c : c * stride + r);
}

template <class T, int R, int C>
void fill_fragment(Tile<T, R, C>& tile, typename Tile<T, R, C>::Stored value) {
    for (T& x : tile.x) x = value;
}

template <class Use, int K, class T, class L>
__attribute__((noinline)) void load_matrix_sync(fragment<Use, 16, 16, K, T, L>& tile,
                                                const typename Kind<T, K>::Stored* p,
                                                unsigned stride) {
    static_assert(__is_same(L, row_major) || __is_same(L, col_major));
    each(tile, p, stride, __is_same(L, row_major) ? mem_row_major : mem_col_major,
         [&](size_t i, size_t at) { tile.x[i] = p[at]; });
}

template <int K>
__attribute__((noinline)) void load_matrix_sync(Sum<K>& tile, const float* p, unsigned stride,
                                                layout_t layout) {
    each(tile, p, stride, layout, [&](size_t i, size_t at) { tile.x[i] = p[at]; });
}

template <int K>
__attribute__((noinline)) void store_matrix_sync(float* p, const Sum<K>& tile, unsigned stride,
                                                 layout_t layout) {
    each(tile, p, stride, layout, [&](size_t i, size_t at) { p[at] = tile.x[i]; });
}

// Every half is a TF32 number too, so one product serves all three.
template <int K, class T, class LA, class LB>
__attribute__((noinline, no_sanitize("undefined"))) void
mma_sync(Sum<K>& d, const fragment<matrix_a, 16, 16, K, T, LA>& a,
         const fragment<matrix_b, 16, 16, K, T, LB>& b, const Sum<K>& c) {
    if (!meet_warp(-1)) return;
    sim::self->tile_products[Kind<T, K>::factor]++;
    using Row = float __attribute__((vector_size(64)));
    Row rows[K], sum;
    for (int i = 0; i < K * 16; i++) rows[i / 16][i % 16] = sim::truncate_to_tf32(b.x[i]);
    for (int i = 0; i < 16; i++) {
        __builtin_memcpy(&sum, c.x + 16 * i, sizeof sum);
        for (int k = 0; k < K; k++) sum += sim::truncate_to_tf32(a.x[i * K + k]) * rows[k];
        __builtin_memcpy(d.x + 16 * i, &sum, sizeof sum);
    }
    if (sim::self->wrong_tiles) d.x[17] += 1;
}

}  // namespace nvcuda::wmma
