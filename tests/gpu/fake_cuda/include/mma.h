// Tensor cores, for TF32. The thread that leads a warp holds the whole fragment and does all the
// work: if every thread did, loading, adding to and storing a tile would add 32 times.
#pragma once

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

template <int Rows, int Columns> struct Tile {
    static constexpr int num_elements = Rows * Columns;
    float x[num_elements];
};

template <class Use, int M, int N, int K, class T, class Layout = void> struct fragment;
template <class L> struct fragment<matrix_a, 16, 16, 8, precision::tf32, L> : Tile<16, 8> {};
template <class L> struct fragment<matrix_b, 16, 16, 8, precision::tf32, L> : Tile<8, 16> {};
template <> struct fragment<accumulator, 16, 16, 8, float> : Tile<16, 16> {};
using Sum = fragment<accumulator, 16, 16, 8, float>;

inline float drop_low_bits(float x, unsigned rounding = 0) {
    return __builtin_bit_cast(float, (__builtin_bit_cast(unsigned, x) + rounding) & ~0x1fffu);
}

inline float __float_to_tf32(float x) { return isnan(x) ? x : drop_low_bits(x, 0x1000); }

inline bool meet_warp(size_t tag) {
    sim::self->wait(sim::Wait::Warp, tag);
    return sim::self->leads_warp;
}

// Calls `visit` with each element's index in the tile and its offset in memory.
template <int R, int C, class F>
void each(const Tile<R, C>&, const float* p, unsigned stride, layout_t layout, F visit) {
    if (size_t(p) % 32 || stride % 4) __builtin_trap();
    if (!meet_warp(size_t(p) ^ size_t(stride) << 40)) return;
    for (size_t r = 0; r < R; r++)
        for (size_t c = 0; c < C; c++)
            visit(r * C + c, layout == mem_row_major ? r * stride + c : c * stride + r);
}

template <int R, int C> void fill_fragment(Tile<R, C>& tile, float value) {
    for (float& x : tile.x) x = value;
}

template <class Use, class L>
void load_matrix_sync(fragment<Use, 16, 16, 8, precision::tf32, L>& tile, const float* p,
                      unsigned stride) {
    each(tile, p, stride, __is_same(L, row_major) ? mem_row_major : mem_col_major,
         [&](size_t i, size_t at) { tile.x[i] = p[at]; });
}

inline void load_matrix_sync(Sum& tile, const float* p, unsigned stride, layout_t layout) {
    each(tile, p, stride, layout, [&](size_t i, size_t at) { tile.x[i] = p[at]; });
}

inline void store_matrix_sync(float* p, const Sum& tile, unsigned stride, layout_t layout) {
    each(tile, p, stride, layout, [&](size_t i, size_t at) { p[at] = tile.x[i]; });
}

__attribute__((noinline, no_sanitize("undefined"))) inline void
mma_sync(Sum& d, const Tile<16, 8>& a, const Tile<8, 16>& b, const Sum& c) {
    if (!meet_warp(-1)) return;
    for (int i = 0; i < Sum::num_elements; i++) {
        float sum = c.x[i];
        for (int k = 0; k < 8; k++)
            sum += drop_low_bits(a.x[i / 16 * 8 + k]) * drop_low_bits(b.x[k * 16 + i % 16]);
        d.x[i] = sum;
    }
}

}  // namespace nvcuda::wmma
