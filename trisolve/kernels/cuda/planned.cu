// The planned solve: x[i] = round((b[i] - sum_j a[i, j] x[j]) / a[i, i]). Overwrites x and scratch.
//
// planner/layout.py describes the plan. A block takes a tile for COLUMNS right-hand sides: it
// scales and rounds their b into shared memory, its warps take the steps in turn, and it scales
// their x back into the result, which is row-major. Stored, Solved and Number are the types of the
// values, of x and of the arithmetic.
//
// `scratch` arrives as all ones. It holds the ticket, and a cache line later the x that gets
// polled: for each group of columns, all rows in plan order.

// Where a tile begins in each array of the plan.
struct Origin {
    i64 place, step, entry, value;
};
static_assert(sizeof(Origin) == TILE_FIELDS * sizeof(i64), "a row of the table of tiles");

// b and the result, with the powers of two that lie between them and the solve. A real matrix takes
// the parts of a complex b as columns, so `k` counts those.
struct Vectors {
    Strided b;
    void *x;
    Format x_format;
    i64 k;
    const short *b_shifts, *x_shifts;
    const int *peaks;
    bool conjugate;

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
        const int shift = row_shift(x_shifts, i) - column_shift(peaks, j >> b.format.is_complex());
        put_part(x, x_format.component(), i * k + j, shifted(converted<double>(number), shift));
    }
    template <class R> INLINE void write(i64 i, i64 j, Complex<R> number) const {
        const int shift = row_shift(x_shifts, i) - column_shift(peaks, j);
        put_number(x, x_format, i * k + j,
                   shifted(converted<Complex<double>>(number), shift, conjugate));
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

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS)
    KERNEL(const void *b, void *x, void *scratch, const int *peaks, const Origin *origins,
           const u32 *steps, const int *rows, const int *ends, const u32 *links, const int *places,
           const Stored *values, const Stored *diagonal, i64 tile_count, i64 b_format,
           i64 row_stride, i64 column_stride, i64 n, i64 k, i64 x_format, const short *b_shifts,
           const short *x_shifts, i64 conjugate) {
    Staged &staged = shared_memory<Staged>();
    const Strided source = {b, Format(b_format), row_stride, column_stride};
    const Vectors vectors = {source,   x,     Format(x_format), k, b_shifts,
                             x_shifts, peaks, !!conjugate};
    u64 *const ticket = static_cast<u64 *>(scratch);
    Solved *const polled =
        static_cast<Solved *>(scratch) + CACHE_LINE / sizeof(Solved) + threadIdx.x % COLUMNS;
    const u32 shared = shared_offset(staged.x + threadIdx.x % COLUMNS);
    const int warp = agreed(threadIdx.x / WARP);
    const u64 groups = (k - 1) / COLUMNS + 1;

    for (;;) {
        const Claim work = claim(ticket, groups, staged.notice, staged.x);
        if (work.tile >= tile_count) return;
        const Origin origin = origins[work.tile], next = origins[work.tile + 1];
        const int row_count = next.place - origin.place, step_count = next.step - origin.step;
        const int entry_count = next.entry - origin.entry;
        const int link_count = next.value - origin.value - entry_count;
        const i64 j = work.group * COLUMNS + threadIdx.x % COLUMNS;

        announce(places + origin.entry, entry_count);
        announce(values + origin.value, entry_count);
        announce(diagonal + origin.place, row_count);
        stage(&staged.steps->word, steps + origin.step, step_count);
        stage(staged.ends, ends + origin.place, row_count);
        if (COLUMNS == 1 && link_count) {
            stage(staged.link_values, values + origin.value + entry_count, link_count);
            in_shared(staged.sums() + threadIdx.x).unsolve();
        }
#pragma unroll 1
        for (int at = threadIdx.x; at < row_count * COLUMNS; at += THREADS) {
            if (j < k) vectors.read(rows[origin.place + at / COLUMNS], j, staged.b[at]);
            else staged.b[at] = {};  // The last group is filled up with zeros.
        }
        __syncthreads();  // The tile is staged.

        const Tile tile = {staged,
                           places + origin.entry,
                           values + origin.value,
                           diagonal + origin.place,
                           links + origin.place,
                           pinned(polled + work.group * n * COLUMNS),
                           pinned(shared - u32(origin.place * COLUMNS * sizeof(Solved))),
                           int(origin.place)};
        for (int s = warp; s < step_count; s += THREADS / WARP) {
            const Step step = staged.steps[s];
            if (COLUMNS > 1 || step.kind() == SOLVE) solve_step(tile, step);
            else if (step.kind() == SUM) sum_step(tile, step);
            else chain_step(tile, step);
        }
        finish_tile();

#pragma unroll 1
        for (int at = threadIdx.x; at < row_count * COLUMNS && j < k; at += THREADS)
            vectors.write(rows[origin.place + at / COLUMNS], j, staged.x[at]);
    }
}
