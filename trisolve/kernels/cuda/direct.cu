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

// One lane's share of a row, from the farthest entry on: those at `at`, and a stride apart.
struct Share {
    const Csr &A;
    int lanes;
    i64 at = 0;
    int left = DONE;  // How many still need an x.
    bool bad = false;
    Number pivot = minus_zero<Number>();

    INLINE void load(Entries<1> &entry) const {
        if (left > 0) entry = {{int(A.indices[at])}, {A.data[at]}};
    }
    INLINE void advance() { --left, at += A.direction() * lanes; }

    INLINE void look_over(int row, int lane) {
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

    for (;;) {
        const Claim work = claim(state, ((k - 1) >> log_columns) + 1, staged.notice, staged.x);
        const Team team = {int(log_columns), int(log_lanes), pinned(threadIdx.x)};
        const int height = team.block_rows();
        if (work.tile * height >= n) return;
        const int start = work.tile * height, turn = start + team.row();
        const i64 j = (work.group << log_columns) + team.column();
        const bool active = turn < n && j < k;
        const int row = A.turn_of(turn), first = lower ? start : n - start - height;

        Share share = {A, team.lanes()};
        if (active) share.look_over(row, team.lane());
        Number pivot = team.sum(share.pivot);
        if (unit) set_real(pivot, 1.0);
        const bool bad = team.any(active && (share.bad || is_zero(pivot)));
        staged.divisors[team.thread] = Divisor<Number>(pivot);
        Number total = active && team.lane() == 0 ? b[row * k + j] : minus_zero<Number>();
        if (bad) {
            store_relaxed(state + 1, 0ull);
            set_real(total, reinterpreted<double>(0x7FF8000000000000ull));
            share.left = min(share.left, 0);
        }
        const auto near = [&](int index) {
            return staged.x + (u32(index) - u32(first)) * team.columns() + team.column();
        };
        const auto far = [&](int index) { return x + index * k + j; };
        // One load serves both memories, so that the lanes stay together.
        const auto locate = [&](int index) {
            return anywhere(u32(index) - u32(first) < u32(height) ? near(index) : far(index));
        };
        const auto finish = [&](Number whole) {
            const Outlet<Solved> outlet = {in_shared(near(row)), anywhere(far(row))};
            outlet.publish(unit ? whole : staged.divisors[team.thread].divide(whole));
        };
        substitute<1>(team, share, total, locate, finish);
        finish_tile();
    }
}
