// Arithmetic on a Number in double precision, as Numba does it on the host: no operation is fused.

constexpr u64 INF_SIZE = 0x7FFull << 52;

INLINE double minus(double a, double b) { return sum(a, negated(b)); }
INLINE double times(double a, double b) { return product(a, b); }
INLINE double over(double a, double b) { return quotient(a, b); }
INLINE double conjugated(double a) { return a; }
INLINE double real_part(double a) { return a; }
INLINE double magnitude(double a) { return reinterpreted<double>(size_of(a)); }
INLINE bool is_finite(double a) { return size_of(a) < INF_SIZE; }
INLINE bool is_finite(float a) { return size_of(a) < FLOAT_INF; }

INLINE double modulus(double value) { return magnitude(value); }
INLINE double modulus(Complex<double> value) {
    const u64 re = size_of(value.re), im = size_of(value.im);
    const double large = reinterpreted<double>(max(re, im));
    if (min(re, im) == 0) return large;
    const double ratio = quotient(reinterpreted<double>(min(re, im)), large);
    return product(large, square_root(fused(ratio, ratio, 1.0)));
}

// Whether 0 <= low < value < Inf. A NaN fails.
INLINE bool lies_above(double low, double value) {
    return bits_of(low) < bits_of(value) && bits_of(value) < INF_SIZE;
}

#if PARTS == 1
INLINE Number from_real(double a) { return a; }
#else
INLINE Number from_real(double a) { return {a, 0.0}; }
INLINE Number minus(Number a, Number b) { return sum(a, negated(b)); }
INLINE Number conjugated(Number a) { return {a.re, negated(a.im)}; }
INLINE double real_part(Number a) { return a.re; }
INLINE double magnitude(Number a) { return sum(magnitude(a.re), magnitude(a.im)); }  // Or more.
template <class R> INLINE bool is_finite(Complex<R> a) {
    return is_finite(a.re) && is_finite(a.im);
}

INLINE Number times(Number a, Number b) {
    return {minus(product(a.re, b.re), product(a.im, b.im)),
            sum(product(a.re, b.im), product(a.im, b.re))};
}

// Smith's division. A zero numerator would take div.rn's slow routine, so a real b is taken apart.
INLINE Number over(Number a, Number b) {
    const bool flat = size_of(b.re) >= size_of(b.im);
    const double large = flat ? b.re : b.im, small = flat ? b.im : b.re;
    const double ratio =
        bits_of(small) == 0 && lies_above(0.0, large) ? 0.0 : quotient(small, large);
    const double below = sum(large, product(small, ratio));
    const double re = product(a.re, ratio), im = product(a.im, ratio);
    return {quotient(flat ? sum(a.re, im) : sum(re, a.im), below),
            quotient(flat ? minus(a.im, re) : minus(im, a.re), below)};
}
#endif
