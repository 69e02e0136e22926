// The test of an incomplete LU or SSOR on a probe z, in double precision. The reference is
// _preconditioner/stability.py, and the launches are in _backends/cuda/probes.py.

constexpr u64 LEAST_SCALE = u64(1023 - 511) << 52, MOST_SCALE = u64(1023 + 511) << 52;

INLINE Strided vector_of(const void *array, i64 format) {
    return {array, Format(format), Format(format).size, 0};
}

// The size of each unknown's pivot, which is number rank[i] if there is a rank.
struct Pivots {
    Strided values;
    const int *rank;
    bool squared;

    INLINE double operator[](i64 i) const {
        const double size = modulus(values.number(rank ? rank[i] : i, 0));
        return squared ? product(size, size) : size;
    }
};

// The words of a span, which arrive as all ones: the least bits of a size that is not zero, and the
// least complement of such bits.
enum { SMALLEST, LARGEST };

extern "C" __global__ void __launch_bounds__(THREADS)
    span_pivots(const void *pivots, i64 format, const int *rank, i64 squared, i64 n, u64 *span) {
    const Pivots sizes = {vector_of(pivots, format), rank, !!squared};
    u64 largest = 0, complement = 0;
    for_each(n, [&](i64 i) {
        if (const u64 bits = bits_of(sizes[i]))
            largest = max(largest, bits), complement = max(complement, ~bits);
    });
    largest = largest_in_warp(largest), complement = largest_in_warp(complement);
    if (threadIdx.x % WARP == 0)
        atomicMin(span + SMALLEST, ~complement), atomicMin(span + LARGEST, ~largest);
}

// z = with_random_signs(c), for the scales r and c of _by_diagonal; and whether no entry of
// diag(r) A diag(c) is above `bound`.
extern "C" __global__ void __launch_bounds__(THREADS)
    make_probe(const void *pivots, i64 format, const int *rank, i64 squared, i64 n,
               const i64 *indptr, const int *indices, const void *values, i64 value_format,
               double bound, const u64 *span, u64 *is_bounded, double *z) {
    const Pivots sizes = {vector_of(pivots, format), rank, !!squared};
    const auto root = [](u64 bits) {
        return square_root(square_root(reinterpreted<double>(bits)));
    };
    const double middle = product(root(span[SMALLEST]), root(~span[LARGEST]));
    const auto scale = [&](i64 i) {
        const u64 bits = bits_of(quotient(sizes[i], middle));
        return inverse(reinterpreted<double>(min(max(bits, LEAST_SCALE), MOST_SCALE)));
    };
    bool is_faulty = false;
    for_each(n, [&](i64 i) {
        u64 bits = i + 1;  // As in _data/noise.py.
        for (int round = 0; round < 2; ++round) bits *= 0x9E3779B97F4A7C15ull, bits ^= bits >> 32;
        const double number = product(double(i64(bits)), 0x1p-63);
        z[i] = product(scale(i), sum(number, i64(bits) < 0 ? -1.0 : 1.0));
        is_faulty |= !lies_above(0.0, sizes[i]);
    });
    for_each(indptr[n], [&](i64 at) {
        const double size = modulus(vector_of(values, value_format).number(at, 0));
        is_faulty |= size_of(product(size, scale(indices[at]))) > bits_of(product(bound, middle));
    });
    if (is_faulty) store_relaxed(is_bounded, 0ull);
}

// y = A z, rounded to A's format.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
    multiply_probe(const i64 *indptr, const int *indices, const void *values, i64 format, i64 n,
                   const double *z, void *y) {
    for_each_row(n, [&](i64 row) {
        const auto plus = [&](Complex<double> before, i64 at, int) {
            const Complex<double> value = vector_of(values, format).number(at, 0);
            const double factor = z[indices[at]];
            return sum(before, {product(value.re, factor), product(value.im, factor)});
        };
        const auto total = RowSums(indptr, n, row, 0).total<Complex<double>>(plus);
        if (row < n) vector_of(y, format).put(row, 0, total);
    });
}

// squares[i] = |(x[i] - z[i]) / z[i]|^2.
extern "C" __global__ void __launch_bounds__(THREADS)
    square_errors(const void *x, i64 format, i64 n, const double *z, double *squares) {
    for_each(n, [&](i64 i) {
        const Complex<double> value = vector_of(x, format).number(i, 0);
        const double re = quotient(minus(value.re, z[i]), z[i]), im = quotient(value.im, z[i]);
        squares[i] = sum(product(re, re), product(im, im));
    });
}
