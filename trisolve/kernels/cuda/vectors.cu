// The vector operations of `refine`, on Number: double or Complex<double>.
// A reduction leaves one result for each warp, and the host finishes it in a fixed order.

INLINE i64 first_index() { return i64(blockIdx.x) * blockDim.x + threadIdx.x; }
INLINE i64 index_step() { return i64(gridDim.x) * blockDim.x; }

INLINE double conjugated(double value) { return value; }
INLINE Complex<double> conjugated(Complex<double> value) { return {value.re, negated(value.im)}; }

INLINE double modulus(double value) { return value; }
INLINE double modulus(Complex<double> value) { return hypot(value.re, value.im); }

INLINE void set(double &number, double re, double) { number = re; }
INLINE void set(Complex<double> &number, double re, double im) { number = {re, im}; }

// result = A x for CSR, with 2^log_lanes lanes a row.
extern "C" __global__ void __launch_bounds__(THREADS)
    multiply(const i64 *indptr, const int *indices, const Number *data, i64 n, i64 log_lanes,
             const Number *x, Number *result) {
    const int lanes = 1 << log_lanes, lane = threadIdx.x % WARP, share = lane & (lanes - 1);
    for (i64 at = first_index(); at - lane < n << log_lanes; at += index_step()) {
        const i64 row = at >> log_lanes;
        Number total = {};
        if (row < n)
            for (i64 entry = indptr[row] + share; entry < indptr[row + 1]; entry += lanes)
                total = fused(data[entry], x[indices[entry]], total);
        total = sum_over_lanes(total, lanes, 1);
        if (row < n && share == 0) result[row] = total;
    }
}

// result = y + (re + i im) x; a null y stands for zeros.
extern "C" __global__ void __launch_bounds__(THREADS)
    add_multiple(const Number *y, double re, double im, const Number *x, i64 n, Number *result) {
    Number factor;
    set(factor, re, im);
    for (i64 at = first_index(); at < n; at += index_step())
        result[at] = fused(factor, x[at], y ? y[at] : Number{});
}

// The sum of conj(x) y.
extern "C" __global__ void __launch_bounds__(THREADS)
    dot(const Number *x, const Number *y, i64 n, Number *partial) {
    Number total = {};
    for (i64 at = first_index(); at < n; at += index_step())
        total = fused(conjugated(x[at]), y[at], total);
    total = sum_over_lanes(total, WARP, 1);
    if (threadIdx.x % WARP == 0) partial[first_index() / WARP] = total;
}

// The largest modulus. Compared as integers, so that a NaN wins.
extern "C" __global__ void __launch_bounds__(THREADS)
    largest(const Number *x, i64 n, double *partial) {
    u64 size = 0;
    for (i64 at = first_index(); at < n; at += index_step())
        size = max(size, size_of(modulus(x[at])));
    size = largest_in_warp(size);
    if (threadIdx.x % WARP == 0) partial[first_index() / WARP] = reinterpreted<double>(size);
}

// result[at * stride] = x[at]: one column of a row-major block.
extern "C" __global__ void __launch_bounds__(THREADS)
    place_column(const Number *x, i64 n, i64 stride, Number *result) {
    for (i64 at = first_index(); at < n; at += index_step()) result[at * stride] = x[at];
}
