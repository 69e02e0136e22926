// Substitution with no steps, for the direct and the shallow solve: each row has a team of lanes,
// which take its entries in turn. Rows of one warp may depend on each other, so all its lanes go
// round one loop.

// The threads of a row: 2^log_lanes lanes for each of 2^log_columns columns, side by side.
struct Team {
    int log_columns, log_lanes;
    u32 thread;

    INLINE int columns() const { return 1 << log_columns; }
    INLINE int lanes() const { return 1 << log_lanes; }
    INLINE int block_rows() const { return THREADS >> (log_columns + log_lanes); }

    // This thread's column, its lane, and its row among the block's.
    INLINE int column() const { return thread & (columns() - 1); }
    INLINE int lane() const { return thread >> log_columns & (lanes() - 1); }
    INLINE int row() const { return thread >> (log_columns + log_lanes); }

    // Whether this holds for any thread of the team.
    INLINE bool any(bool vote) const {
        const int size = lanes() * columns();
        const u32 members = WHOLE_WARP >> (WARP - size) << (thread % WARP & ~(size - 1));
        return __ballot_sync(WHOLE_WARP, vote) & members;
    }

    INLINE Number sum(Number part) const { return sum_over_lanes(part, lanes(), columns()); }
};

constexpr int DONE = -1;  // In place of a count of entries: nothing is left to publish.

// Take a[i, j] x[j] off `total` for a lane's share of a row, N entries at a time, and hand the
// team's sum to `finish` in its first lane. `locate(place)` gives an entry's x.
//
// `share.left` is how many entries there are from the share's next one on. `share.load(entries)`
// brings up to N of them, and `share.advance()` passes those, and stops at zero.
template <int N, class Share, class Locate, class Finish>
INLINE void substitute(Team team, Share share, Number total, Locate locate, Finish finish) {
    Entries<N> entries = {};
    share.load(entries);
    for (Backoff backoff;;) {
        Found<Solved> found[N] = {};
        Anywhere<Solved> cells[N];
#pragma unroll
        for (int i = 0; i < N; ++i) cells[i] = locate(entries.places[i]);
#pragma unroll
        for (int i = 0; i < N; ++i)
            if (i < share.left) found[i] = cells[i].peek();
        const bool moved = share.left > 0 && !has_unsolved<N>(found);
        if (moved) {
#pragma unroll
            for (int i = 0; i < N; ++i)
                total = fused(negated(converted<Number>(entries.values[i])),
                              converted<Number>(found[i]), total);
            share.advance();
            if (share.left > 0) share.load(entries);
        }
        if (__any_sync(WHOLE_WARP, moved && share.left > 0)) {
            backoff = Backoff();
            continue;
        }
        const bool ready = !team.any(share.left > 0) && share.left != DONE;
        if (__any_sync(WHOLE_WARP, ready)) {
            const Number whole = team.sum(total);
            if (ready && team.lane() == 0) finish(whole);
            if (ready) share.left = DONE;
            backoff = Backoff();
        } else {
            backoff.pause(LONG_PAUSE);
        }
        if (!__any_sync(WHOLE_WARP, share.left != DONE)) return;
    }
}
