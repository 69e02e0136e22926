// The two products with a pattern's entries. Each overwrites `result`, which is row-major.
// No thread waits for another and every sum has a fixed order, so the bits are repeatable.

// A batch of blocks. Strides are in bytes.
struct Blocks {
    const void *array;
    i64 row_stride, column_stride;
    Items items;

    INLINE Number operator()(i64 item, i64 i, i64 j) const {
        const i64 bytes = items[item] + i * row_stride + j * column_stride;
        return converted<Number>(fetched<Stored>(static_cast<const char *>(array) + bytes));
    }
};

// result[e] = -sum_j left[rows[e], j] right[columns[e], j], or 0 where rows[e] is negative, for
// `size` entries of each of `count` items. 2^log_lanes neighbouring lanes share an entry's columns.
extern "C" __global__ void __launch_bounds__(THREADS)
    sample(const int *rows, const int *columns, const void *left_array, i64 left_row_stride,
           i64 left_column_stride, i64 left_item_stride, const i64 *left_offsets,
           const void *right_array, i64 right_row_stride, i64 right_column_stride,
           i64 right_item_stride, const i64 *right_offsets, Stored *result, i64 count, i64 size,
           i64 k, i64 log_lanes) {
    const Blocks left = {
        left_array, left_row_stride, left_column_stride, {left_item_stride, left_offsets}};
    const Blocks right = {
        right_array, right_row_stride, right_column_stride, {right_item_stride, right_offsets}};
    const int lanes = 1 << log_lanes, lane = threadIdx.x & (lanes - 1);
    const i64 whole_warps = ((count * size << log_lanes) + WARP - 1) / WARP * WARP;
    for_each(whole_warps, [&](i64 thread) {
        const i64 at = thread >> log_lanes, item = count == 1 ? 0 : at / size;
        const bool live = at < count * size;
        const int row = live ? rows[at - item * size] : -1;
        Number total = {};
        if (row >= 0) {
            const int other = columns[at - item * size];
#pragma unroll 1
            for (i64 j = lane; j < k; j += lanes)
                total = fused(negated(left(item, row, j)), right(item, other, j), total);
        }
        total = sum_over_lanes(total, lanes, 1);
        if (live && lane == 0) result[at] = escaped(converted<Stored>(total));
    });
}

// result[i] = -sum_e values[offsets[e]] x[others[e]], for e from starts[i] to starts[i + 1].
// A negative offset stands for a value of one.
extern "C" __global__ void __launch_bounds__(THREADS)
    multiply(const i64 *starts, const i64 *offsets, const int *others, const void *value_array,
             i64 value_stride, i64 value_item_stride, const i64 *value_offsets, const void *x_array,
             i64 x_row_stride, i64 x_column_stride, i64 x_item_stride, const i64 *x_offsets,
             Stored *result, i64 count, i64 n, i64 k) {
    const Blocks values = {value_array, value_stride, 0, {value_item_stride, value_offsets}};
    const Blocks x = {x_array, x_row_stride, x_column_stride, {x_item_stride, x_offsets}};
    for_each(count * n * k, [&](i64 at) {
        const i64 place = k == 1 ? at : at / k, j = at - place * k;
        const i64 item = count == 1 ? 0 : place / n, i = place - item * n;
        Number total = {};
#pragma unroll 1
        for (i64 e = starts[i], end = starts[i + 1]; e < end; ++e) {
            const Number value = offsets[e] < 0 ? Number{1} : values(item, offsets[e], 0);
            total = fused(negated(value), x(item, others[e], j), total);
        }
        result[at] = escaped(converted<Stored>(total));
    });
}
