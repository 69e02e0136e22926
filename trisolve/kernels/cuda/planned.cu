// The planned solve: x[i] = round((b[i] - sum_j a[i, j] x[j]) / a[i, i]). Overwrites x and scratch.
//
// It scales and rounds b on the way in, and scales x back into the result, which may be b. `solve`
// is that of tiles.cuh or of shallow.cuh, as the plan is. Stored, Solved and Number are the types
// of the values, of x and of the arithmetic.

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_ON_A_PROCESSOR)
    KERNEL(const Stored *values, const void *b, void *x, void *scratch, const int *peaks,
           const i64 *value_offsets, const i64 *b_offsets, const short *b_shifts,
           const short *x_shifts, const Origin *tiles, const u32 *steps, const int *rows,
           const u16 *slots, const int *ends, const u32 *links, const int *places, i64 tile_count,
           i64 log_lanes, i64 diagonal_start, i64 value_stride, i64 b_format, i64 b_row_stride,
           i64 b_column_stride, i64 b_item_stride, i64 x_format, i64 x_row_stride,
           i64 x_column_stride, i64 n, i64 k, i64 count, i64 conjugate) {
    const Items value_items = {value_stride, value_offsets}, b_items = {b_item_stride, b_offsets};
    const Strided all_b = {b, Format(b_format), b_row_stride, b_column_stride};
    const Strided all_x = {x, Format(x_format), x_row_stride, x_column_stride};
    const Vectors vectors = {all_b, all_x, b_shifts, x_shifts, !!conjugate};
    solve({tiles, steps, rows, slots, ends, links, places, tile_count, int(log_lanes)},
          {vectors, values, value_items, b_items, peaks, scratch, diagonal_start, n, k, count});
}
