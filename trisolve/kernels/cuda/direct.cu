// The direct solve, on CSR as the user has it: x[i] = round((b[i] - sum_j a[i, j] x[j]) / a[i, i]).
// Overwrites x, which arrives full of the sentinel, and `state`: the ticket, then a word that stays
// all ones unless the input is other than a sorted triangle with a nonzero diagonal.
//
// A tile is a range of rows, each with 2^log_lanes lanes for each of 2^log_columns columns. An
// index is checked before it is followed. A bad row publishes a NaN, so that no reader is stranded.
//
// Rows stay in their own order, so only those that are resident at once can run side by side. The
// real kernels therefore keep to the registers that let threads fill a processor: 32 on the
// largest.

template <class R> INLINE void set_real(R &number, double value) { number = converted<R>(value); }
template <class R> INLINE void set_real(Complex<R> &number, double value) {
    number = {converted<R>(value), R{}};
}

// The matrix, none of which is trusted but the lengths of its arrays.
struct Csr {
    Indices indptr, indices;
    const Stored *data;
    i64 n, stored;
    bool lower, check;

    // A row's turn in the substitution, and the row of a turn. Out of range, it is n or more.
    INLINE u64 turn_of(u64 index) const { return lower ? index : u64(n) - 1 - index; }
    INLINE int direction() const { return lower ? 1 : -1; }
};

constexpr int DONE = -1;  // In place of a count of entries: nothing is left to publish.

// One lane's share of a row, from the farthest entry on: those at `at`, a step further, and so on.
struct Share {
    i64 at = 0;
    int left = DONE;  // How many still need an x.
    bool bad = false;
    Number pivot = minus_zero<Number>();

    INLINE void look_over(const Csr &A, int row, int lane, int lanes) {
        left = 0;
        const i64 begin = A.indptr[row], end = A.indptr[i64(row) + 1];
        bad = begin < 0 || end < begin || end > A.stored || end - begin > A.n;
        bad |= row == 0 && begin != 0;
        if (bad) return;
        const int length = end - begin;
        const u32 turn = A.turn_of(row);
        at = (A.lower ? begin : end - 1) + A.direction() * lane;
#pragma unroll 1
        for (int nth = lane; nth < length && !bad; nth += lanes) {
            const i64 entry = at + A.direction() * (nth - lane);
            const u64 other = A.turn_of(A.indices[entry]);
            bad = other >= u64(A.n);
            bad |= nth > 0 && other <= A.turn_of(A.indices[entry - A.direction()]);
            if (other < turn) ++left;
            else if (other == turn) pivot = converted<Number>(A.data[entry]);
            else if (A.check) bad |= !is_zero(A.data[entry]);
        }
    }
};

// Shared memory: x for the tile's rows, with a row's columns side by side.
struct Staged {
    Claim notice;
    Solved x[THREADS];
    Divisor<Number> divisors[THREADS];  // Each thread's own, to save its registers.
};

extern "C" __global__ void __launch_bounds__(THREADS, PARTS == 1 ? PROCESSOR_THREADS / THREADS : 1)
    KERNEL(const void *indptr, i64 wide_indptr, const void *indices, i64 wide_indices,
           const Stored *data, i64 n, i64 stored, i64 lower, i64 unit, i64 check, const Number *b,
           Solved *x, u64 *state, i64 k, i64 log_columns, i64 log_lanes) {
    Staged &staged = shared_memory<Staged>();
    const Csr A = {
        {indptr, !!wide_indptr}, {indices, !!wide_indices}, data, n, stored, !!lower, !!check};
    const int columns = 1 << log_columns, lanes = 1 << log_lanes, team = lanes * columns;
    const int height = THREADS >> (log_columns + log_lanes);

    for (;;) {
        const Claim work = claim(state, ((k - 1) >> log_columns) + 1, staged.notice, staged.x);
        if (work.tile * height >= n) return;
        const u32 thread = pinned(threadIdx.x);
        const int offset = thread & (columns - 1), lane = thread >> log_columns & (lanes - 1);
        const int start = work.tile * height, turn = start + (thread >> (log_columns + log_lanes));
        const i64 j = (work.group << log_columns) + offset;
        const bool active = turn < n && j < k;
        const int row = A.turn_of(turn), first = lower ? start : n - start - height;

        Share share;
        if (active) share.look_over(A, row, lane, lanes);
        Number pivot = sum_over_lanes(share.pivot, lanes, columns);
        if (unit) set_real(pivot, 1.0);
        const u32 teammates = WHOLE_WARP >> (WARP - team) << (thread % WARP & ~(team - 1));
        const bool bad =
            __ballot_sync(WHOLE_WARP, active && (share.bad || is_zero(pivot))) & teammates;
        staged.divisors[thread] = Divisor<Number>(pivot);
        Number total = active && lane == 0 ? b[row * k + j] : minus_zero<Number>();
        if (bad) {
            store_relaxed(state + 1, 0ull);
            set_real(total, reinterpreted<double>(0x7FF8000000000000ull));
            share.left = min(share.left, 0);
        }
        const auto is_near = [&](int index) { return u32(index) - u32(first) < u32(height); };
        const auto near = [&](int index) {
            return staged.x + (u32(index) - u32(first)) * columns + offset;
        };
        const auto far = [&](int index) { return x + index * k + j; };

        // Rows of one warp may depend on each other, so all its lanes go round one loop.
        int need = share.left > 0 ? A.indices[share.at] : 0;
        Stored factor = share.left > 0 ? data[share.at] : Stored{};
        Backoff backoff;
        while (__any_sync(WHOLE_WARP, share.left != DONE)) {
            bool moved = false;
            bool moving = share.left > 0;
            do {  // Not a spin: a lane stops at its first entry that is unsolved.
                // One load serves both memories, so that the lanes stay together.
                Solved *const source = is_near(need) ? near(need) : far(need);
                const Solved found = moving ? anywhere(source).peek() : Solved{};
                if ((moving &= !is_nan_exact(found))) {
                    total =
                        fused(negated(converted<Number>(factor)), converted<Number>(found), total);
                    moved = true;
                    if ((moving = --share.left > 0)) {
                        share.at += A.direction() * lanes;
                        need = A.indices[share.at];
                        factor = data[share.at];
                    }
                }
            } while (__any_sync(WHOLE_WARP, moving));
            const Divisor<Number> divisor = staged.divisors[thread];
            const u32 waiting = __ballot_sync(WHOLE_WARP, share.left > 0);
            const bool ready = !(waiting & teammates) && share.left != DONE;
            if (__any_sync(WHOLE_WARP, ready || moved)) {
                const Number whole = sum_over_lanes(total, lanes, columns);
                const Outlet<Solved> outlet = {in_shared(near(row)), anywhere(far(row))};
                if (ready && lane == 0) outlet.publish(unit ? whole : divisor.divide(whole));
                if (ready) share.left = DONE;
                backoff = Backoff();
            } else {
                backoff.pause(LONG_PAUSE);
            }
        }
        finish_tile();
    }
}
