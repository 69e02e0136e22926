// Gathering, scaling by powers of two and rounding: the counterpart of cpu/convert.py.
// The source is any array of numbers, with any strides; `kind` and `size` are its dtype's.

constexpr int NO_PEAK = -4096;  // Peaks are stored less this, so that a memset to zero resets them.

template <class T> INLINE T fetched(const char *address) {
    return *reinterpret_cast<const T *>(address);
}

// One real part, exactly; only a 64-bit integer can round.
INLINE double part_at(const char *address, i64 kind, i64 size) {
    if (kind == 'i')
        return size == 1   ? fetched<signed char>(address)
               : size == 2 ? fetched<short>(address)
               : size == 4 ? fetched<int>(address)
                           : fetched<i64>(address);
    if (kind == 'u' || kind == 'b')
        return size == 1   ? fetched<unsigned char>(address)
               : size == 2 ? fetched<u16>(address)
               : size == 4 ? fetched<u32>(address)
                           : fetched<u64>(address);
    if (kind == 'V') return converted<double>(fetched<BFloat>(address));
    if (size == 2) return converted<double>(fetched<Half>(address));
    return size == 4 ? converted<double>(fetched<float>(address)) : fetched<double>(address);
}

INLINE Complex<double> number_at(const char *address, i64 kind, i64 size) {
    if (kind != 'c') return {part_at(address, kind, size), 0.0};
    return {part_at(address, 'f', size / 2), part_at(address + size / 2, 'f', size / 2)};
}

// value 2^shift, in two steps because 2^shift itself may be out of range.
INLINE double shifted(double value, int shift) {
    shift = max(-2044, min(shift, 2044));
    const auto power = [](int exponent) {
        return reinterpreted<double>(u64(exponent + 1023) << 52);
    };
    return product(product(value, power(shift >> 1)), power(shift - (shift >> 1)));
}

// floor(log2 |value|); far below NO_PEAK for zero, Inf and NaN.
INLINE int exponent_of(double value) {
    const int lift = size_of(value) < bits_of(1.0) ? 64 : 0;  // Normalises a subnormal.
    const int field = size_of(shifted(value, lift)) >> 52;
    return 0 < field && field < 2047 ? field - 1023 - lift : 2 * NO_PEAK;
}

template <class T> INLINE void put(void *array, i64 at, T value) {
    static_cast<T *>(array)[at] = escaped(value);
}

INLINE void put_part(void *array, i64 at, i64 kind, i64 size, bool sticky, double value) {
    if (kind == 'V') put(array, at, converted<BFloat>(value));
    else if (size == 2) put(array, at, converted<Half>(value));
    else if (size == 4) put(array, at, sticky ? round_to_odd(value) : converted<float>(value));
    else put(array, at, value);
}

// result[i, j] = round(source[take[i], j] 2^(shifts[i] + sign (target - peaks[j]))), row-major.
// take, shifts and peaks may be null. `sticky` rounds float32 to odd.
extern "C" __global__ void rescale(const void *source, i64 kind, i64 size, i64 row_stride,
                                   i64 column_stride, i64 n, i64 k, const int *take,
                                   const short *shifts, const int *peaks, i64 target, i64 sign,
                                   i64 conjugate, i64 sticky, void *result, i64 result_kind,
                                   i64 result_size) {
    for (i64 at = i64(blockIdx.x) * blockDim.x + threadIdx.x; at < n * k;
         at += i64(gridDim.x) * blockDim.x) {
        const i64 i = k == 1 ? at : at / k, j = at - i * k, from = take ? take[i] : i;
        const char *const address =
            static_cast<const char *>(source) + from * row_stride + j * column_stride;
        const Complex<double> number = number_at(address, kind, size);
        const int shift =
            (shifts ? shifts[i] : 0) + (peaks ? sign * (target - NO_PEAK - peaks[j]) : 0);
        const double re = shifted(number.re, shift), im = shifted(number.im, shift);
        if (result_kind == 'c') {
            put_part(result, 2 * at, 'f', result_size / 2, sticky, re);
            put_part(result, 2 * at + 1, 'f', result_size / 2, sticky,
                     conjugate ? negated(im) : im);
        } else {
            put_part(result, at, result_kind, result_size, sticky, re);
        }
    }
}

// peaks[j] = the largest exponent of source[i, j] plus weights[i], over finite nonzeros.
// Each column has `spread` threads, which take the rows in turn.
extern "C" __global__ void raise_peaks(const void *source, i64 kind, i64 size, i64 row_stride,
                                       i64 column_stride, i64 n, i64 k, const short *weights,
                                       i64 spread, int *peaks) {
    const i64 thread = i64(blockIdx.x) * blockDim.x + threadIdx.x, j = thread % k;
    int peak = NO_PEAK;
    for (i64 i = thread < spread * k ? thread / k : n; i < n; i += spread) {
        const char *const address =
            static_cast<const char *>(source) + i * row_stride + j * column_stride;
        const Complex<double> number = number_at(address, kind, size);
        peak = max(peak, max(exponent_of(number.re), exponent_of(number.im)) + weights[i]);
    }
    // Where a warp holds whole rows, one lane for each column speaks for it.
    const int speakers = WARP % k == 0 ? k : WARP;
    for (int distance = speakers; distance < WARP; distance *= 2)
        peak = max(peak, exchanged(peak, distance));
    if (int(threadIdx.x % WARP) < speakers) atomicMax(peaks + j, peak - NO_PEAK);
}
