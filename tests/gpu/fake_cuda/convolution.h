// A convolution and its two gradients, straight from their definition.
#pragma once
#include "library.h"

enum Direction { FORWARD, BACKWARD_DATA, BACKWARD_FILTER };

// The axes are (example, channel, depth, row, column), and for `w` (output, input, ...).
struct Convolution {
    Array x, w, y;
    size_t groups = 1;
    long padding[3] = {0, 0, 0}, stride[3] = {1, 1, 1}, dilation[3] = {1, 1, 1};
    bool flips = false;

    static size_t area(const Array& of) { return of.shape[2] * of.shape[3] * of.shape[4]; }

    // For each tap and each position in `y`, the position in `x`, or -1 in the padding.
    std::vector<long> sources() const {
        std::vector<long> found;
        for (size_t tap = 0; tap < area(w); tap++) {
            for (size_t position = 0; position < area(y); position++) {
                size_t t = flips ? area(w) - 1 - tap : tap, p = position;
                long source = 0, unit = 1;
                bool inside = true;
                for (int i = 2; i >= 0; i--) {
                    long at = long(p % y.shape[2 + i]) * stride[i] - padding[i] +
                              long(t % w.shape[2 + i]) * dilation[i];
                    inside &= at >= 0 && at < long(x.shape[2 + i]);
                    source += at * unit, unit *= x.shape[2 + i];
                    p /= y.shape[2 + i], t /= w.shape[2 + i];
                }
                found.push_back(inside ? source : -1);
            }
        }
        return found;
    }

    Array& result(Direction way) { return way == FORWARD ? y : way == BACKWARD_DATA ? x : w; }

    std::vector<float> compute(Direction way, Number factors) const {
        auto values = [&](const Array& array, Direction written_by) {
            return way == written_by ? std::vector<float>(array.count()) : array.read(factors);
        };
        auto xs = values(x, BACKWARD_DATA), ws = values(w, BACKWARD_FILTER);
        auto ys = values(y, FORWARD);
        std::vector<long> table = sources();
        size_t inputs = w.shape[1], outputs = w.shape[0], taps = area(w), positions = area(y);
        for (size_t plane = 0; plane < y.shape[0] * outputs; plane++) {
            size_t example = plane / outputs, output = plane % outputs;
            size_t first = example * x.shape[1] + output / (outputs / groups) * inputs;
            float* out = &ys[plane * positions];
            for (size_t i = 0; i < inputs * taps; i++) {
                float* in = &xs[(first + i / taps) * area(x)];
                float& weight = ws[output * inputs * taps + i];
                const long* source = &table[i % taps * positions];
                for (size_t p = 0; p < positions; p++) {
                    float padded = source[p] < 0 ? 0 : in[source[p]];
                    if (way == FORWARD) out[p] += padded * weight;
                    else if (way == BACKWARD_FILTER) weight += padded * out[p];
                    else if (source[p] >= 0) in[source[p]] += weight * out[p];
                }
            }
        }
        return way == FORWARD ? ys : way == BACKWARD_DATA ? xs : ws;
    }
};
