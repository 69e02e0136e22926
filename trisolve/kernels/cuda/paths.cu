// Numbers that a row gets from those of the rows that it needs: levels and coordinates, or colours.
// Each kernel overwrites its result and its ticket, which arrive as all ones: -1 is the sentinel.
//
// The matrix is valid. Rows stay in their own order, a thread to each. Each of a row's numbers is a
// word of its own, so a row is followed only once all have been seen.

constexpr int LONG_ROW = 8 * WARP;  // The whole warp helps a row with more entries left,
constexpr int FEW_ROWS = 8;         // unless it has more such rows than this.

// c[i] = max_j (c[j] + (|i - j| >= stride)) over a row's other entries, or 0, for three strides.
// The first is 1, which gives the level.
struct Coordinates {
    static constexpr int WORDS = 3;
    int strides[WORDS], at[WORDS];

    INLINE void absorb(const int (&found)[WORDS], int distance) {
#pragma unroll
        for (int axis = 0; axis < WORDS; ++axis)
            at[axis] = max(at[axis], found[axis] + (distance >= strides[axis]));
    }
    INLINE Coordinates blank_for(int) const { return {{strides[0], strides[1], strides[2]}, {}}; }
    INLINE void absorb_warp(const Coordinates &part, bool wanted) {
#pragma unroll
        for (int axis = 0; axis < WORDS; ++axis) {
            const int largest = largest_in_warp(part.at[axis]);
            if (wanted) at[axis] = max(at[axis], largest);
        }
    }
    INLINE bool starts_again() { return false; }
    INLINE int word(int axis) const { return at[axis]; }
};

// The first colour that none of a row's earlier neighbours has. It looks at 64 colours at a time.
struct Colour {
    static constexpr int WORDS = 1;
    int first;
    u64 taken;

    INLINE void absorb(const int (&found)[WORDS], int) {
        if (u32(found[0] - first) < 64) taken |= 1ull << (found[0] - first);
    }
    INLINE Colour blank_for(int lane) const { return {from_lane(first, lane), 0}; }
    INLINE void absorb_warp(Colour part, bool wanted) {
        for (int distance = 1; distance < WARP; distance *= 2)
            part.taken |= exchanged(part.taken, distance);
        if (wanted) taken |= part.taken;
    }
    INLINE bool starts_again() {
        if (~taken) return false;
        first += 64, taken = 0;
        return true;
    }
    INLINE int word(int) const { return first + __popcll(taken & ~(taken + 1)); }
};

template <int WORDS> struct Staged {
    Claim notice;
    int words[WORDS * THREADS];
};

// Where a tile finds the numbers of a row.
template <class State> struct Numbers {
    int *near, *far;
    int n, first;  // The tile has the rows from `first` on.

    INLINE bool is_near(int row) const { return u32(row) - u32(first) < u32(THREADS); }

    // Let a row absorb the numbers of another, if they are there. One load serves both memories.
    INLINE bool follow(State &state, int row, int other, bool wanted) const {
        int *const source = is_near(other) ? near + (other - first) : far + other;
        const i64 step = is_near(other) ? THREADS : n;
        int found[State::WORDS];
        bool solved = wanted;
#pragma unroll
        for (int word = 0; word < State::WORDS; ++word)
            found[word] = wanted ? anywhere(source + word * step).peek() : 0;
#pragma unroll
        for (int word = 0; word < State::WORDS; ++word) solved &= !is_nan_exact(found[word]);
        if (solved) state.absorb(found, max(row - other, other - row));
        return solved;
    }

    INLINE void publish(int row, const State &state) const {
#pragma unroll
        for (int word = 0; word < State::WORDS; ++word)
            in_shared(near + word * THREADS + (row - first)).post(state.word(word));
#pragma unroll
        for (int word = 0; word < State::WORDS; ++word)
            anywhere(far + word * i64(n) + row).post(state.word(word));
    }
};

// `needed` gives the number of entries that a row follows: its first if `lower`, else its last.
template <class State, class Needed>
INLINE void sweep(const i64 *indptr, const int *indices, i64 n, bool lower, Needed needed,
                  State blank, int *result, u64 *ticket) {
    Staged<State::WORDS> &staged = shared_memory<Staged<State::WORDS>>();
    const int direction = lower ? 1 : -1, lane = threadIdx.x % WARP;
    for (;;) {
        const i64 start = claim(ticket, 1, staged.notice, staged.words).tile * THREADS;
        if (start >= n) return;
        const int turn = start + threadIdx.x, row = lower ? turn : n - 1 - turn;
        const Numbers<State> numbers = {staged.words, result, int(n),
                                        int(lower ? start : n - start - THREADS)};

        // The entries that are left, from the farthest on; -1 once the row is published.
        const int entries = turn < n ? needed(row) : -1;
        int left = entries;
        i64 at = left <= 0 ? 0 : lower ? indptr[row] : indptr[row + 1] - 1;
        int need = left > 0 ? indices[at] : 0;
        State state = blank;
        // Rows of one warp may depend on each other, so all its lanes go round one loop.
        for (Backoff backoff; __any_sync(WHOLE_WARP, left >= 0);) {
            int passed = numbers.follow(state, row, need, left > 0);
            const u32 long_rows = __ballot_sync(WHOLE_WARP, passed && left > LONG_ROW);
            if (long_rows && __popc(long_rows) <= FEW_ROWS) {
                const int helped = WARP - 1 - __clz(long_rows);
                const int other = indices[from_lane(at, helped) + direction * (1 + lane)];
                State part = state.blank_for(helped);
                const bool solved = numbers.follow(part, from_lane(row, helped), other, true);
                if (!__any_sync(WHOLE_WARP, !solved)) {
                    state.absorb_warp(part, lane == helped);
                    if (lane == helped) passed += WARP;
                }
            }
            const bool moved = passed || left == 0;
            if (state.starts_again()) passed = left - entries;
            left -= passed, at += direction * passed;
            if (passed && left > 0) need = indices[at];
            if (left == 0) numbers.publish(row, state), left = -1;
            if (__any_sync(WHOLE_WARP, moved)) backoff = Backoff();
            else backoff.pause(LONG_PAUSE);
        }
        finish_tile();
    }
}

constexpr int RESIDENT_BLOCKS = PROCESSOR_THREADS / THREADS > 2 ? 3 : 2;

// The counterpart of find_space in _backends/boxes.py, for a triangle with its whole diagonal.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    trace(const i64 *indptr, const int *indices, i64 n, i64 lower, i64 second_stride,
          i64 third_stride, int *coordinates, u64 *ticket) {
    const auto needed = [&](int row) { return int(indptr[row + 1] - indptr[row] - 1); };
    const Coordinates blank = {{1, int(second_stride), int(third_stride)}, {}};
    sweep(indptr, indices, n, lower, needed, blank, coordinates, ticket);
}

// The counterpart of colour in cpu/symbolic.py, for sorted CSR that may have duplicates. A row's
// earlier neighbours are its entries below the diagonal.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    colour(const i64 *indptr, const int *indices, i64 n, int *colours, u64 *ticket) {
    const auto needed = [&](int row) {
        return int(first_from(indices, indptr[row], indptr[row + 1], row) - indptr[row]);
    };
    sweep(indptr, indices, n, true, needed, Colour{}, colours, ticket);
}
