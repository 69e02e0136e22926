// The caller's arrays: reading any dtype through any strides, scaling by powers of two, and
// writing.

// Peaks are stored less this, so that the sentinel's all ones, which is -1, lies below them all.
constexpr int NO_PEAK = -4096;

// A NumPy dtype, which the host passes as kind << 8 | size.
struct Format {
    int kind, size;

    INLINE explicit Format(int code) : kind(code >> 8), size(code & 0xFF) {}
    INLINE bool is_complex() const { return kind == 'c'; }
    INLINE Format component() const { return is_complex() ? Format('f' << 8 | size / 2) : *this; }
};

template <class T> INLINE T fetched(const char *address) {
    return *reinterpret_cast<const T *>(address);
}

// One real part, exactly; only a 64-bit integer can round.
INLINE double part_at(const char *address, Format format) {
    const int kind = format.kind, size = format.size;
    if (kind == 'f')
        return size == 8   ? fetched<double>(address)
               : size == 4 ? converted<double>(fetched<float>(address))
                           : converted<double>(fetched<Half>(address));
    if (kind == 'V') return converted<double>(fetched<BFloat>(address));
    if (kind == 'i')
        return size == 1   ? fetched<signed char>(address)
               : size == 2 ? fetched<short>(address)
               : size == 4 ? fetched<int>(address)
                           : fetched<i64>(address);
    return size == 1   ? fetched<unsigned char>(address)
           : size == 2 ? fetched<u16>(address)
           : size == 4 ? fetched<u32>(address)
                       : fetched<u64>(address);
}

struct Strided {
    const void *array;
    Format format;
    i64 row_stride, column_stride;

    // The real part of an entry for `half` 0, and the imaginary part of a complex one for 1.
    INLINE double part(i64 i, i64 j, int half) const {
        const i64 offset = i * row_stride + j * column_stride + half * (format.size / 2);
        return part_at(static_cast<const char *>(array) + offset, format.component());
    }

    INLINE Complex<double> number(i64 i, i64 j) const {
        return {part(i, j, 0), format.is_complex() ? part(i, j, 1) : 0.0};
    }
};

INLINE int row_shift(const short *shifts, i64 i) { return shifts ? shifts[i] : 0; }

// What brings a column's peak to 2^PEAK_EXPONENT.
INLINE int column_shift(const int *peaks, i64 j) {
    return peaks ? PEAK_EXPONENT - NO_PEAK - peaks[j] : 0;
}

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

template <class T> INLINE void put(void *array, i64 at, T value) {
    static_cast<T *>(array)[at] = escaped(value);
}

// `to_odd` rounds float32 to odd.
INLINE void put_part(void *array, Format format, i64 at, double value, bool to_odd = false) {
    if (format.size == 8) put(array, at, value);
    else if (format.size == 4)
        put(array, at, to_odd ? round_to_odd(value) : converted<float>(value));
    else if (format.kind == 'V') put(array, at, converted<BFloat>(value));
    else put(array, at, converted<Half>(value));
}

INLINE void put_number(void *array, Format format, i64 at, Complex<double> value,
                       bool to_odd = false) {
    const int parts = 1 + format.is_complex();
    put_part(array, format.component(), parts * at, value.re, to_odd);
    if (parts == 2) put_part(array, format.component(), 2 * at + 1, value.im, to_odd);
}
