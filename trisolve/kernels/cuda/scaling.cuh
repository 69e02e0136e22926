// Scaling by powers of two.

// Peaks are stored less this, so that the sentinel's all ones, which is -1, lies below them all.
constexpr int NO_PEAK = -4096;

INLINE int row_shift(const short *shifts, i64 i) { return shifts ? shifts[i] : 0; }

// Column j's peak as it is stored; without peaks, the one that needs no shift.
INLINE int peak_of(const int *peaks, i64 j) { return peaks ? peaks[j] : PEAK_EXPONENT - NO_PEAK; }

// What brings a column with this peak to 2^PEAK_EXPONENT.
INLINE int column_shift(int peak) { return PEAK_EXPONENT - NO_PEAK - peak; }

// value 2^shift, in two steps because 2^shift itself may be out of range.
INLINE double shifted(double value, int shift) {
    if (shift == 0) return value;
    shift = max(-2044, min(shift, 2044));
    const auto power = [](int exponent) {
        return reinterpreted<double>(u64(exponent + 1023) << 52);
    };
    return product(product(value, power(shift >> 1)), power(shift - (shift >> 1)));
}

INLINE Complex<double> shifted(Complex<double> value, int shift, bool conjugate) {
    return {shifted(value.re, shift), shifted(conjugate ? negated(value.im) : value.im, shift)};
}

// floor(log2 |value|); far below NO_PEAK for zero, Inf and NaN.
INLINE int exponent_of(double value) {
    const int lift = size_of(value) < bits_of(1.0) ? 64 : 0;  // Normalises a subnormal.
    const int field = size_of(shifted(value, lift)) >> 52;
    return 0 < field && field < 2047 ? field - 1023 - lift : 2 * NO_PEAK;
}
