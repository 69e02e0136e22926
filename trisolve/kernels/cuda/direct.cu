// The direct solve, on CSR as the user has it: x[i] = round((b[i] - sum_j a[i, j] x[j]) / a[i, i]).
// Overwrites x, which arrives full of the sentinel, and `state`: the ticket, then a word that stays
// all ones unless the input is other than a sorted triangle with a nonzero diagonal.
//
// A tile is a range of rows, each with 2^log_lanes lanes for each of 2^log_columns columns. An
// index is checked before it is followed. A bad row publishes a NaN, so that no reader is stranded.

template <class R> INLINE void set_real(R &number, double value) { number = converted<R>(value); }
template <class R> INLINE void set_real(Complex<R> &number, double value) {
    number = {converted<R>(value), R{}};
}

// Shared memory: x for the tile's rows, with a row's columns side by side.
struct Staged {
    Claim notice;
    Solved x[THREADS];
};

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS)
    KERNEL(const void *indptr_array, i64 wide_indptr, const void *indices_array, i64 wide_indices,
           const Stored *data, i64 n, i64 stored, i64 lower, i64 unit, i64 check, const Number *b,
           Solved *x, u64 *state, i64 k, i64 log_columns, i64 log_lanes) {
    Staged &staged = shared_memory<Staged>();
    const Indices indptr = {indptr_array, wide_indptr != 0},
                  indices = {indices_array, wide_indices != 0};
    const int columns = 1 << log_columns, lanes = 1 << log_lanes, team = lanes * columns;
    const int height = THREADS >> (log_columns + log_lanes), direction = lower ? 1 : -1;
    const int offset = threadIdx.x & (columns - 1),
              share = threadIdx.x >> log_columns & (lanes - 1);
    const u32 teammates = WHOLE_WARP >> (WARP - team) << (threadIdx.x % WARP & ~(team - 1));
    // A row's turn in the substitution, and the row of a turn. Out of range, it is n or more.
    const auto turn_of = [&](u64 index) { return lower ? index : u64(n) - 1 - index; };

    for (;;) {
        const Claim work = claim(state, ((k - 1) >> log_columns) + 1, staged.notice, staged.x);
        const i64 start = work.tile * height, j = (work.group << log_columns) + offset;
        if (start >= n) return;
        const int first = lower ? start : n - start - height;
        const auto is_near = [&](int index) { return u32(index) - u32(first) < u32(height); };
        const auto near = [&](int index) {
            return staged.x + (u32(index) - u32(first)) * columns + offset;
        };
        const auto far = [&](int index) { return x + index * k + j; };
        const u64 turn = start + (threadIdx.x >> (log_columns + log_lanes));
        const bool active = turn < u64(n) && j < k;
        const int row = turn_of(turn);

        // Look the row over. This lane's entries are at, at + direction * lanes, ...: `left` of
        // them.
        i64 at = 0;
        int left = 0;
        bool bad = false;
        Number pivot = minus_zero<Number>();
        if (active) {
            const i64 begin = indptr[row], end = indptr[i64(row) + 1];
            bad = begin < 0 || end < begin || end > stored || (row == 0 && begin != 0);
            const i64 length = bad ? 0 : end - begin, farthest = lower ? begin : begin + length - 1;
            for (i64 nth = share; nth < length && !bad; nth += lanes) {
                const i64 entry = farthest + direction * nth;
                const u64 other = turn_of(indices[entry]);
                bad = other >= u64(n) || (nth > 0 && other <= turn_of(indices[entry - direction]));
                if (other < turn) ++left;
                else if (other == turn) pivot = converted<Number>(data[entry]);
                else if (check) bad |= !is_zero(data[entry]);
            }
            if (length) at = farthest + direction * share;
        }
        pivot = sum_over_lanes(pivot, lanes, columns);
        if (unit) set_real(pivot, 1.0);
        bad = __ballot_sync(WHOLE_WARP, active && (bad || is_zero(pivot))) & teammates;
        Number total = active && share == 0 ? b[row * k + j] : minus_zero<Number>();
        if (bad) {
            store_relaxed(state + 1, 0ull);
            set_real(total, reinterpreted<double>(0x7FF8000000000000ull));
            left = 0;
        }
        const Divisor<Number> divisor(pivot);
        const Outlet<Solved> outlet = {in_shared(near(row)), anywhere(far(row))};

        // Rows of one warp may depend on each other, so all its lanes go round one loop.
        bool published = !active;
        int need = left ? indices[at] : 0;
        Stored factor = left ? data[at] : Stored{};
        Backoff backoff;
        while (__any_sync(WHOLE_WARP, !published)) {
            bool moved = false;
            while (left) {  // Not a spin: it ends at the first entry that is unsolved.
                // One load serves both memories, so that the lanes stay together.
                const Solved found = anywhere(is_near(need) ? near(need) : far(need)).peek();
                if (is_nan_exact(found)) break;
                total = fused(negated(converted<Number>(factor)), converted<Number>(found), total);
                moved = true;
                if (--left) {
                    at += direction * lanes;
                    need = indices[at];
                    factor = data[at];
                }
            }
            const bool ready = !(__ballot_sync(WHOLE_WARP, left) & teammates) && !published;
            if (__any_sync(WHOLE_WARP, ready || moved)) {
                const Number whole = sum_over_lanes(total, lanes, columns);
                if (ready && share == 0) outlet.publish(unit ? whole : divisor.divide(whole));
                published |= ready;
                backoff = Backoff();
            } else if (__any_sync(WHOLE_WARP, left && !is_near(need))) {
                backoff.pause();
            }
        }
        finish_tile();
    }
}
