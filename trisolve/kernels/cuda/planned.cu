// The planned solve: x[i] = round((b[i] - sum_j a[i, j] x[j]) / a[i, i]). Overwrites x and scratch.
//
// planner/layout.py describes the plan. A block takes a tile for COLUMNS right-hand sides: it
// scales and rounds their b into shared memory, its warps take the steps in turn, and it scales
// their x back into the result, which may be b. Stored, Solved and Number are the types of the
// values, of x and of the arithmetic.
//
// `scratch` arrives as all ones. It holds the ticket, and a cache line later the x that gets
// polled: for each group of columns, of each item of a batch, all rows in plan order.

// Where a tile begins in each array of the plan.
struct Origin {
    i64 place, step, entry, value;
};
static_assert(sizeof(Origin) == TILE_FIELDS * sizeof(i64), "a row of the table of tiles");

// b and the result, with the powers of two that lie between them and the solve. A real matrix takes
// the parts of a complex b as columns, so `k` counts those.
struct Vectors {
    Strided b, x;
    i64 k;
    const short *b_shifts, *x_shifts;
    const int *peaks;
    bool conjugate;

    // Those of the item that lies so many bytes on.
    INLINE Vectors of(i64 b_bytes, i64 x_bytes) const {
        return {b.moved(b_bytes), x.moved(x_bytes), k, b_shifts, x_shifts, peaks, conjugate};
    }

    template <class R> INLINE void read(i64 i, i64 j, R &number) const {
        const int split = b.format.is_complex();
        const int shift = row_shift(b_shifts, i) + column_shift(peaks, j >> split);
        const double value = shifted(b.part(i, j >> split, j & split), shift);
        // On the way to 16 bits, float32 is rounded to odd.
        if constexpr (sizeof(R) == 4 && sizeof(Solved) == 2) number = round_to_odd(value);
        else number = converted<R>(value);
    }
    template <class R> INLINE void read(i64 i, i64 j, Complex<R> &number) const {
        const int shift = row_shift(b_shifts, i) + column_shift(peaks, j);
        number = converted<Complex<R>>(shifted(b.number(i, j), shift, conjugate));
    }

    template <class R> INLINE void write(i64 i, i64 j, R number) const {
        const int split = b.format.is_complex();
        const int shift = row_shift(x_shifts, i) - column_shift(peaks, j >> split);
        x.put_part(i, j >> split, j & split, shifted(converted<double>(number), shift));
    }
    template <class R> INLINE void write(i64 i, i64 j, Complex<R> number) const {
        const int shift = row_shift(x_shifts, i) - column_shift(peaks, j);
        x.put(i, j, shifted(converted<Complex<double>>(number), shift, conjugate));
    }
};

template <class T> INLINE void stage(T *to, const T *from, int count) {
#pragma unroll 1
    for (int at = threadIdx.x; at < count; at += THREADS) to[at] = from[at];
}

// Ask for the start of an array, a cache line a thread, so that steps find it in the L2 cache.
template <class T> INLINE void announce(const T *array, int count) {
    const int at = threadIdx.x * (CACHE_LINE / sizeof(T));
    if (at < count) prefetch(array + at);
}

// A tile's part of the plan's arrays.
struct Extent {
    Origin origin;
    int rows, steps, entries, links;

    INLINE Extent(Origin first, Origin next)
        : origin(first), rows(next.place - first.place), steps(next.step - first.step),
          entries(next.entry - first.entry), links(next.value - first.value - entries) {}
};

// Copy what every step of a tile reads into shared memory, and announce the rest.
INLINE void stage_plan(const Tile &tile, const Extent &extent, const u32 *steps, const int *ends) {
    Staged &staged = tile.staged;
    announce(tile.places, extent.entries);
    announce(tile.values, extent.entries);
    if (COLUMNS == 1) announce(tile.diagonal, extent.rows);
    else stage(staged.diagonal, tile.diagonal, extent.rows);
    stage(&staged.steps->word, steps + extent.origin.step, extent.steps);
    stage(staged.ends, ends + extent.origin.place, extent.rows);
    if (COLUMNS == 1 && extent.links) {
        stage(staged.link_values, tile.values + extent.entries, extent.links);
        in_shared(staged.sums() + threadIdx.x).unsolve();
    }
}

INLINE void read_b(Staged &staged, const Vectors &vectors, const int *rows, Task tile) {
    const i64 j = tile.first_column + threadIdx.x % COLUMNS;
#pragma unroll 1
    for (int at = threadIdx.x; at < tile.rows * COLUMNS; at += THREADS) {
        if (j < vectors.k) vectors.read(rows[tile.place + at / COLUMNS], j, staged.b[at]);
        else staged.b[at] = {};  // The last group is filled up with zeros.
    }
}

INLINE void write_x(Staged &staged, const Vectors &vectors, const int *rows, Task tile) {
    const i64 j = tile.first_column + threadIdx.x % COLUMNS;
#pragma unroll 1
    for (int at = threadIdx.x; at < tile.rows * COLUMNS && j < vectors.k; at += THREADS)
        vectors.write(rows[tile.place + at / COLUMNS], j, staged.x[at]);
}

INLINE void run_steps(const Tile &tile) {
    const int count = agreed(tile.staged.task.steps);
    for (int s = agreed(threadIdx.x / WARP); s < count; s += THREADS / WARP) {
        const Step step = tile.staged.steps[s];
        if (COLUMNS > 1 || step.kind() == SOLVE) solve_step(tile, step);
        else if (step.kind() == SUM) sum_step(tile, step);
        else chain_step(tile, step);
    }
}

// There are `item_groups` groups of columns for each item, and `groups` in all.
// The items of x lie one after another.
extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS)
    KERNEL(const Stored *all_values, const void *b, void *x, void *scratch, const int *peaks,
           const short *b_shifts, const short *x_shifts, const i64 *value_offsets,
           const i64 *b_offsets, const Origin *origins, const u32 *steps, const int *rows,
           const int *ends, const u32 *links, const int *places, i64 tile_count, i64 diagonal_start,
           i64 value_stride, i64 b_format, i64 b_row_stride, i64 b_column_stride, i64 b_item_stride,
           i64 x_format, i64 x_row_stride, i64 x_column_stride, i64 n, i64 k, i64 groups,
           i64 item_groups, i64 conjugate) {
    Staged &staged = shared_memory<Staged>();
    const Items value_items = {value_stride, value_offsets}, b_items = {b_item_stride, b_offsets};
    const Strided all_b = {b, Format(b_format), b_row_stride, b_column_stride};
    const Strided all_x = {x, Format(x_format), x_row_stride, x_column_stride};
    const Vectors vectors = {all_b, all_x, k, b_shifts, x_shifts, peaks, !!conjugate};
    u64 *const ticket = static_cast<u64 *>(scratch);
    Solved *const polled = static_cast<Solved *>(scratch) + CACHE_LINE / sizeof(Solved);
    const u32 shared = shared_offset(staged.x + threadIdx.x % COLUMNS);

    for (;;) {
        const Claim work = claim(ticket, groups, staged.notice, staged.x);
        if (work.tile >= tile_count) return;
        const Extent extent(origins[work.tile], origins[work.tile + 1]);
        const Origin origin = extent.origin;
        const i64 item = groups == item_groups ? 0 : work.group / item_groups;
        const i64 column = (work.group - item * item_groups) * COLUMNS;
        const Stored *const values = all_values + u64(value_items[item]) / sizeof(Stored);
        const Tile tile = {staged,
                           places + origin.entry,
                           values + origin.value,
                           values + diagonal_start + origin.place,
                           links + origin.place,
                           pinned(polled + (work.group * n * COLUMNS + threadIdx.x % COLUMNS)),
                           pinned(shared - u32(origin.place * COLUMNS * sizeof(Solved))),
                           int(origin.place)};

        stage_plan(tile, extent, steps, ends);
        const Task own = {item, column, origin.place, extent.rows, extent.steps};
        read_b(staged, vectors.of(b_items[item], 0), rows, own);
        if (threadIdx.x == 0) staged.task = own;
        __syncthreads();  // The tile is staged.
        run_steps(tile);
        finish_tile();
        const Task &done = staged.task;
        write_x(staged, vectors.of(0, done.item * n * x_row_stride), rows, done);
    }
}
