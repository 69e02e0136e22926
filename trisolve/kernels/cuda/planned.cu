// The planned solve: x[i] = round((b[i] - sum_j a[i, j] x[j]) / a[i, i]). Overwrites x and scratch.
//
// planner/layout.py describes the plan. A block takes a tile for a group of COLUMNS right-hand
// sides, which may be of different items of a batch: it scales and rounds their b into shared
// memory, its warps take the steps in turn, and it scales their x back into the result, which may
// be b. Stored, Solved and Number are the types of the values, of x and of the arithmetic.
//
// `scratch` arrives as all ones. It holds the ticket, and a cache line later the x that gets
// polled: for each group, all rows in plan order.

// A thread's share of an array on its way into shared memory, where there is room for ROOM items.
template <class T, int ROOM> struct Copy {
    static constexpr int EACH = (ROOM + THREADS - 1) / THREADS;
    T items[EACH];

    INLINE Copy(const T *from, int count) {
#pragma unroll
        for (int i = 0, at = threadIdx.x; i < EACH; ++i, at += THREADS)
            items[i] = at < count ? from[at] : T{};
    }

    INLINE void into(T (&to)[ROOM]) const {
#pragma unroll
        for (int i = 0, at = threadIdx.x; i < EACH; ++i, at += THREADS)
            if (at < ROOM) to[at] = items[i];
    }
};

// Ask for a cache line of an array, if it has that line, so that steps find it in the L2 cache.
template <class T> INLINE void announce(const T *array, int count, int line) {
    const int at = line * (CACHE_LINE / sizeof(T));
    if (at < count) prefetch(array + at);
}

// Copy what every step of a tile reads into shared memory, announce the start of the rest, and
// return this thread's rows. All loads come before the first store, so they make one trip to
// memory.
INLINE OwnRows stage_plan(const Tile &tile, const Step *steps, const int *ends, const int *rows,
                          bool is_batch) {
    Staged &staged = tile.staged;
    const int height = staged.rows(), entries = staged.entries(), step_count = staged.step_count();
    const int links = COLUMNS == 1 ? staged.links() : 0;
    const int own_height = tile.column().live ? height : 0;
    const int line = is_batch ? threadIdx.x / COLUMNS : threadIdx.x;  // Of this thread's item.
    const Stored *const values = tile.values();
    steps += staged.origins->step;
    announce(tile.places(), entries, threadIdx.x);
    announce(values, entries, line);
    announce(tile.diagonal(), height, line);
    const OwnRows own(rows + tile.first, own_height);
    const Copy<Step, TILE_STEPS> own_steps(steps, step_count);
    const Copy<int, TILE_ROWS> own_ends(ends + tile.first, height);
    const Copy<Stored, LINK_ROOM> own_links(values + entries, links);
    own_steps.into(staged.steps);
    own_ends.into(staged.ends);
    if (links) {
        own_links.into(staged.link_values);
        in_shared(staged.sums() + threadIdx.x).unsolve();
    }
    return own;
}

// Each item has k right-hand sides, and all have `count`. The items of x lie one after another.
extern "C" __global__ void __launch_bounds__(THREADS, PARTS == 1 ? 2 : 1)
    KERNEL(const Stored *all_values, const void *b, void *x, void *scratch, const int *peaks,
           const i64 *value_offsets, const i64 *b_offsets, const short *b_shifts,
           const short *x_shifts, const Origin *tiles, const Step *steps, const int *rows,
           const int *ends, const u32 *links, const int *places, i64 tile_count, i64 diagonal_start,
           i64 value_stride, i64 b_format, i64 b_row_stride, i64 b_column_stride, i64 b_item_stride,
           i64 x_format, i64 x_row_stride, i64 x_column_stride, i64 n, i64 k, i64 count,
           i64 conjugate) {
    Staged &staged = shared_memory<Staged>();
    const Items value_items = {value_stride, value_offsets}, b_items = {b_item_stride, b_offsets};
    const Strided all_b = {b, Format(b_format), b_row_stride, b_column_stride};
    const Strided all_x = {x, Format(x_format), x_row_stride, x_column_stride};
    const Vectors vectors = {all_b, all_x, b_shifts, x_shifts, !!conjugate};
    const u64 groups = u64(count + COLUMNS - 1) / COLUMNS;
    u64 *const ticket = static_cast<u64 *>(scratch);
    Solved *const polled = static_cast<Solved *>(scratch) + CACHE_LINE / sizeof(Solved);
    const u32 shared = shared_offset(staged.x + threadIdx.x % COLUMNS);

    // Where a tile lies and which right-hand sides it is for, into shared memory.
    const auto look_up = [&](Claim work) {
        const i64 wanted = work.group * COLUMNS + threadIdx.x;
        const i64 own = min(wanted, count - 1);
        const i64 item = k == count ? 0 : k == 1 ? own : own / k, j = own - item * k;
        const Origin origin = tiles[work.tile], next = tiles[work.tile + 1];
        const i64 values = u64(value_items[item]) / sizeof(Stored), b_bytes = b_items[item];
        const int peak = peak_of(peaks, j >> vectors.split());
        if (threadIdx.x == 0) staged.origins[0] = origin, staged.origins[1] = next;
        staged.columns[threadIdx.x] = {j,
                                       b_bytes,
                                       item * n * x_row_stride,
                                       values + origin.value,
                                       values + diagonal_start + origin.place,
                                       peak,
                                       wanted < count};
    };

    // Three trips to memory lead to a tile's first steps: for the ticket, to look up, and to stage.
    for (;;) {
        const Claim work = claim(ticket, groups, staged.notice, staged.x);
        if (work.tile >= tile_count) return;
        if (threadIdx.x < COLUMNS) look_up(work);
        __syncthreads();  // The tile is looked up.

        const int first = staged.origins->place;
        Solved *const far = polled + (work.group * n * COLUMNS + threadIdx.x % COLUMNS);
        const u32 near = shared - first * u32(COLUMNS * sizeof(Solved));
        const Tile tile = {staged, places, links, all_values, pinned(far), pinned(near), first};
        const OwnRows own = stage_plan(tile, steps, ends, rows, k < count);
        vectors.announce(own, tile.column());
        __syncthreads();  // The plan is staged.

        run_steps(tile, vectors, own);
        const Column column = tile.column();
        const OwnRows solved(rows + staged.origins->place,
                             column.live ? staged.rows() : 0);  // While others work.
        finish_tile();
        vectors.write(staged.x, solved, column);
    }
}
