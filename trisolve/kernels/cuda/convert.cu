// Gathering, scaling and rounding: the counterpart of cpu/convert.py.

// result[i, j] = round(source[take[i], j] factors[i] 2^(shifts[i] + sign column_shift(peaks[j]))).
// take, factors, shifts and peaks may be null. `to_odd` rounds float32 to odd.
extern "C" __global__ void __launch_bounds__(THREADS)
    rescale(const void *array, i64 format, i64 row_stride, i64 column_stride, void *result,
            i64 result_format, i64 result_row_stride, i64 result_column_stride, i64 n, i64 k,
            const int *take, const double *factors, const short *shifts, const int *peaks, i64 sign,
            i64 conjugate, i64 to_odd) {
    const Strided source = {array, Format(format), row_stride, column_stride};
    const Strided target = {result, Format(result_format), result_row_stride, result_column_stride};
    for_each(n * k, [&](i64 at) {
        const i64 i = k == 1 ? at : at / k, j = at - i * k;
        const int shift = row_shift(shifts, i) + sign * column_shift(peak_of(peaks, j));
        Complex<double> number = source.number(take ? take[i] : i, j);
        if (factors) number = {product(number.re, factors[i]), product(number.im, factors[i])};
        target.put(i, j, shifted(number, shift, conjugate), to_odd);
    });
}

// peaks[j] = the largest exponent of source[i, j] plus weights[i], over finite nonzeros.
// Each column has `spread` threads, which take the rows in turn.
extern "C" __global__ void __launch_bounds__(THREADS)
    raise_peaks(const void *array, const short *weights, int *peaks, i64 format, i64 row_stride,
                i64 column_stride, i64 n, i64 k, i64 spread) {
    const Strided source = {array, Format(format), row_stride, column_stride};
    const i64 lane = threadIdx.x % WARP, threads = i64(gridDim.x) * blockDim.x;
    for (i64 at = i64(blockIdx.x) * blockDim.x + threadIdx.x; at - lane < spread * k;
         at += threads) {
        const i64 j = at % k;
        int peak = NO_PEAK;
        for (i64 i = at < spread * k ? at / k : n; i < n; i += spread) {
            const Complex<double> number = source.number(i, j);
            peak = max(peak, max(exponent_of(number.re), exponent_of(number.im)) + weights[i]);
        }
        // Where a warp holds whole rows, one lane for each column speaks for it.
        const int speakers = WARP % k == 0 ? k : WARP;
        peak = largest_in_warp(peak, speakers);
        if (lane < speakers) atomicMax(peaks + j, peak - NO_PEAK);
    }
}
