// The sizes of a whole matrix's rows, and of a residual. The reference is kernels/cpu/measures.py.
//
// Each block writes a line of `table`, with the fields of Survey or Norms in _backends/machine.py.

constexpr double TINY = 0x1p-1022;

// Of two numbers that are not negative. A NaN wins.
INLINE double larger(double a, double b) {
    return reinterpreted<double>(max(size_of(a), size_of(b)));
}

#if PARTS == 1
INLINE double larger_part(double a) { return magnitude(a); }
INLINE double imaginary_part(double) { return 0.0; }
#else
INLINE double larger_part(Number a) { return larger(a.re, a.im); }
INLINE double imaginary_part(Number a) { return a.im; }
#endif

// The first SUMS figures add up, and the others are maxima.
template <int SUMS, int COUNT>
INLINE void write_line(const double (&figures)[COUNT], double *table) {
    const double own =
        over_block(figures, COUNT, shared_memory<double[COUNT][WARPS]>(),
                   [](double a, double b, int k) { return k < SUMS ? sum(a, b) : larger(a, b); });
    if (threadIdx.x < COUNT) table[blockIdx.x * COUNT + threadIdx.x] = own;
}

// A number that looks random, from -2^31 to 2^31, and is the same for the mirrored entry.
INLINE double mark(u64 row, u64 column) {
    return double(int((row + column + 1) * ((row ^ column) + 0x2545F491) * 0x61C88647 >> 16));
}

// sums[i] is the size of row i, and not zero.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    survey(const i64 *indptr, const int *indices, const Stored *values, i64 n, i64 log_lanes,
           double *sums, double *table) {
    double figures[5] = {};
    for_each_row(n, [&](i64 row) {
        // The two parts hold the sizes off the diagonal and on it. Any lane can take the skew.
        const auto [others, own] =
            RowSums(indptr, n, row, log_lanes)
                .total<Complex<double>>([&](Complex<double> sizes, i64 at, int owner) {
                    const i64 i = row / WARP * WARP + owner, j = indices[at];
                    const Number value = converted<Number>(values[at]);
                    const double real = real_part(value), size = larger_part(value);
                    const double term = fused(0.7, imaginary_part(value),
                                              j > i   ? real
                                              : j < i ? negated(real)
                                                      : 0.0);
                    figures[0] = fused(product(mark(i, j), 0x1p-31), term, figures[0]);
                    return sum(sizes,
                               j == i ? Complex<double>{0.0, size} : Complex<double>{size, 0.0});
                });
        if (row >= n) return;
        const double size = sums[row] = larger(sum(others, own), TINY);
        figures[1] = sum(figures[1], others);
        figures[2] = larger(figures[2], size);
        figures[3] = larger(figures[3], inverse(size));
        figures[4] = larger(figures[4], inverse(larger(own, TINY)));
    });
    write_line<2>(figures, table);
}

// residual = b - A x. The units multiply b's and x's sizes, to keep their squares in range.
extern "C" __global__ void __launch_bounds__(THREADS)
    measure(const i64 *indptr, const int *indices, const Stored *values, i64 n, i64 log_lanes,
            const double *sums, const Number *x, const Number *b, double b_unit, double x_unit,
            Number *residual, double *table) {
    double figures[9] = {};
    for_each_row(n, [&](i64 row) {
        const RowSums own(indptr, n, row, log_lanes);
        const auto term = [&](i64 at) {
            return times(converted<Number>(values[at]), x[indices[at]]);
        };
        const Number total =
            own.total<Number>([&](Number before, i64 at, int) { return sum(before, term(at)); });
        const double terms = own.total<double>(
            [&](double before, i64 at, int) { return sum(before, larger_part(term(at))); });
        if (row >= n) return;
        const double weight = inverse(sums[row]);
        const double sizes[3] = {modulus(residual[row] = minus(b[row], total)), modulus(b[row]),
                                 sum(terms, larger_part(b[row]))};
#pragma unroll
        for (int k = 0; k < 3; ++k) {
            const double plain = product(sizes[k], b_unit);
            const double scaled = product(product(sizes[k], weight), x_unit);
            figures[k] = fused(plain, plain, figures[k]);
            figures[3 + k] = fused(scaled, scaled, figures[3 + k]);
        }
        figures[6] = larger(figures[6], product(sizes[0], weight));
        figures[7] = larger(figures[7], quotient(sizes[0], sum(sizes[2], TINY)));
        figures[8] = larger(figures[8], larger_part(x[row]));
    });
    write_line<6>(figures, table);
}
