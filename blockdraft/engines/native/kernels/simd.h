// Vectors of the compiler's own, and arithmetic on them.

constexpr Size kLanes = Isa::kLanes;

using Floats = float __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));
using Ints = int32_t __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));

inline Floats load(const void* from) { return *static_cast<const Floats*>(from); }
inline void store(void* to, Floats values) { *static_cast<Floats*>(to) = values; }
inline Floats splat(float value) { return value - Floats{}; }
inline Floats max(Floats a, Floats b) { return a > b ? a : b; }  // `b`, if either is NaN
inline Floats abs(Floats x) { return (Floats)((Ints)x & 0x7fffffff); }

inline float widen(uint16_t half) {
    return std::bit_cast<float>((half & 0x8000U) << 16 | (half & 0x7fffU) << 13) * 0x1p112F;
}

inline Floats fma(Floats a, Floats b, Floats c) { return Isa::fma(a, b, c); }
inline Floats load_halves(const void* from) { return Isa::load_halves(from); }

// Combines the lanes as a tree, in a fixed order.
template <size_t kDistance = kLanes / 2, class Combine, size_t... kLane>
float fold(Floats x, const Combine& combine, std::index_sequence<kLane...> lanes) {
    if constexpr (kDistance == 0) return x[0];
    else return fold<kDistance / 2>(combine(x, Floats{x[kLane ^ kDistance]...}), combine, lanes);
}

inline Floats add(Floats a, Floats b) { return a + b; }
inline float sum_of(Floats x) { return fold(x, add, std::make_index_sequence<kLanes>()); }
inline float max_of(Floats x) { return fold(x, max, std::make_index_sequence<kLanes>()); }

constexpr float kRounder =
    0x1.8p23F;  // added to a small number, it leaves the nearest integer in the low bits

inline Floats nearest(Floats x) { return x + kRounder - kRounder; }

// Returns the largest magnitude. `count` is a whole number of vectors.
inline float peak_of(const float* values, Size count) {
    Floats peaks = {};
    for (Size at = 0; at < count; at += kLanes) peaks = max(abs(load(values + at)), peaks);
    return max_of(peaks);
}

constexpr float kRoundoff = 0x1p-24F;  // This is the largest relative error of one operation.

// Returns at least the true norm, though its squares were rounded or have underflowed.
inline float safe_norm(Floats squares) { return std::sqrt(sum_of(squares)) * 1.01F + 1e-16F; }

// For x <= 0, to 2e-7. A result that could lead to subnormal products, which are slow, becomes 0.
inline Floats exp_negative(Floats x) {
    const Floats shifted = fma(x, splat(1.44269504F), splat(kRounder)), twos = shifted - kRounder;
    const Floats rest = fma(twos, splat(2.12194440e-4F), fma(twos, splat(-0.693359375F), x));
    Floats series = splat(1.F / 720);
    for (const float term : {1.F / 120, 1.F / 24, 1.F / 6, 0.5F, 1.F, 1.F})
        series = fma(series, rest, splat(term));
    return x < -60 ? Floats{} : series * (Floats)(((Bits)shifted + 127) << 23);
}

inline Floats sigmoid(Floats x) {
    const Floats small = exp_negative(-abs(x));
    return (x < 0 ? small : splat(1)) / (small + 1);
}

// The normal distribution's, from Abramowitz and Stegun's 7.1.26.
inline Floats normal_cdf(Floats x) {
    const Floats t = 1 / fma(abs(x), splat(0.3275911F * 0.70710678F), splat(1));
    Floats series = splat(1.061405429F);
    for (const float term : {-1.453152027F, 1.421413741F, -0.284496736F, 0.254829592F})
        series = fma(series, t, splat(term));
    const Floats tail = series * t * exp_negative(x * x * -0.5F) * 0.5F;
    return x < 0 ? tail : 1 - tail;
}

inline Floats activate(Floats x, Activation activation) {
    switch (activation) {
        case Activation::relu: return max(Floats{}, x);
        case Activation::gelu: return x * normal_cdf(x);
        case Activation::gelu_tanh:
            return x * sigmoid(x * fma(x * x, splat(0.0713548163F), splat(1.59576912F)));
        case Activation::silu: return x * sigmoid(x);
        default: return x;
    }
}

struct Exponentials {
    float peak, sum;
};

// Writes exp(score - peak) to `weights`. Both have room up to a whole vector.
inline Exponentials exponentiate(float* scores, Size count, float* weights) {
    std::fill(scores + count, scores + round_up(count, kLanes), -kInfinity);
    Floats peaks = splat(-kInfinity), sums = {};
    for (Size at = 0; at < count; at += kLanes) peaks = max(load(scores + at), peaks);
    const float peak = max_of(peaks);
    for (Size at = 0; at < count; at += kLanes) {
        const Floats weight = exp_negative(load(scores + at) - peak);
        store(weights + at, weight);
        sums += weight;
    }
    return {peak, sum_of(sums)};
}
