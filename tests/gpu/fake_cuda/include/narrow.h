// Floats that are narrower than 32 bits, by integer arithmetic so that any host gives the same.
#pragma once

namespace sim {

inline unsigned bits_of(float x) { return __builtin_bit_cast(unsigned, x); }
inline float float_of(unsigned bits) { return __builtin_bit_cast(float, bits); }

// What tensor cores make of a float that was not rounded first.
inline float truncate_to_tf32(float x) { return float_of(bits_of(x) & ~0x1fffu); }

// A tie goes away from zero.
inline float round_to_tf32(float x) {
    return x != x ? x : truncate_to_tf32(float_of(bits_of(x) + 0x1000));
}

// A float of 16 bits, `Fraction` of which follow the point.
template <int Fraction> struct Narrow {
    static constexpr int BIAS = (1 << (14 - Fraction)) - 1;
    static constexpr unsigned SIGN = 0x8000, INFINITE = (2 * BIAS + 1) << Fraction;

    unsigned short bits;

    Narrow() = default;
    template <class T, class = decltype(double(T()))> Narrow(T x) : bits(encode(x)) {}

    operator float() const {
        unsigned sign = (bits & SIGN) << 16, rest = bits & ~SIGN;
        if (BIAS == 127 || rest >= INFINITE)
            return float_of(sign | rest << (23 - Fraction) | (BIAS == 127 ? 0 : 0x7f800000));
        // The product moves the exponent to a float's bias, and normalises a subnormal.
        return float_of(sign | rest << (23 - Fraction)) * float_of((254u - BIAS) << 23);
    }

    // To the nearest, and a tie to the even one.
    static unsigned short encode(double x) {
        if (x != x) return 0x7fff;
        auto all = __builtin_bit_cast(unsigned long long, x);
        unsigned sign = all >> 48 & SIGN;
        int exponent = int(all >> 52 & 0x7ff) - 1023 + BIAS;
        int shift = 52 - Fraction + (exponent < 1 ? 1 - exponent : 0);
        if (shift > 53) return sign;
        auto digits = (all & ((1ull << 52) - 1)) | 1ull << 52;
        digits = (digits + (1ull << (shift - 1)) - 1 + (digits >> shift & 1)) >> shift;
        // The leading digit, or a carry out of it, adds to the exponent.
        if (exponent > 1) digits += (exponent - 1ull) << Fraction;
        return sign | (digits < INFINITE ? digits : INFINITE);
    }
};

using Float16 = Narrow<10>;
using BFloat16 = Narrow<7>;

}  // namespace sim
