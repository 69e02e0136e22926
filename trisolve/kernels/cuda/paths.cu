// Levels and the boxes' coordinates: c[i] = max_j (c[j] + (|i - j| >= stride)) over a row's other
// entries, or 0, for three strides. The first is 1, which gives the level. The counterpart of
// find_space in _backends/boxes.py. Overwrites the coordinates and the ticket, which arrive as all
// ones: -1 is the sentinel.
//
// The triangle is valid. Rows stay in their own order, a thread to each. Each coordinate is a word
// of its own, so a row is followed only once all three have been seen.

constexpr int AXES = 3;
constexpr int LONG_ROW = 8 * WARP;  // The whole warp helps a row with more entries left,
constexpr int FEW_ROWS = 8;         // unless it has more such rows than this.

struct Staged {
    Claim notice;
    int coordinates[AXES * THREADS];
};

struct Point {
    int at[AXES] = {};
};

// Where a tile finds the coordinates of a row.
struct Space {
    int *near, *far;
    int n, first;  // The tile has the rows from `first` on.
    int strides[AXES];

    INLINE bool is_near(int row) const { return u32(row) - u32(first) < u32(THREADS); }

    // Raise a row's point past that of another, if that is there. One load serves both memories.
    INLINE bool follow(Point &point, int row, int other, bool wanted) const {
        int *const source = is_near(other) ? near + (other - first) : far + other;
        const i64 step = is_near(other) ? THREADS : n;
        int found[AXES];
        bool solved = wanted;
#pragma unroll
        for (int axis = 0; axis < AXES; ++axis)
            found[axis] = wanted ? anywhere(source + axis * step).peek() : 0;
#pragma unroll
        for (int axis = 0; axis < AXES; ++axis) solved &= !is_nan_exact(found[axis]);
        const int distance = max(row - other, other - row);
#pragma unroll
        for (int axis = 0; axis < AXES; ++axis)
            if (solved)
                point.at[axis] = max(point.at[axis], found[axis] + (distance >= strides[axis]));
        return solved;
    }

    INLINE void publish(int row, const Point &point) const {
#pragma unroll
        for (int axis = 0; axis < AXES; ++axis)
            in_shared(near + axis * THREADS + (row - first)).post(point.at[axis]);
#pragma unroll
        for (int axis = 0; axis < AXES; ++axis)
            anywhere(far + axis * i64(n) + row).post(point.at[axis]);
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, PROCESSOR_THREADS / THREADS > 2 ? 3 : 2)
    trace(const i64 *indptr, const int *indices, i64 n, i64 lower, i64 second_stride,
          i64 third_stride, int *coordinates, u64 *ticket) {
    Staged &staged = shared_memory<Staged>();
    const int direction = lower ? 1 : -1, lane = threadIdx.x % WARP;
    for (;;) {
        const i64 start = claim(ticket, 1, staged.notice, staged.coordinates).tile * THREADS;
        if (start >= n) return;
        const int turn = start + threadIdx.x, row = lower ? turn : n - 1 - turn;
        const Space space = {staged.coordinates,
                             coordinates,
                             int(n),
                             int(lower ? start : n - start - THREADS),
                             {1, int(second_stride), int(third_stride)}};

        // The entries that are left, from the farthest on; -1 once the row is published.
        int left = turn < n ? indptr[row + 1] - indptr[row] - 1 : -1;
        i64 at = left <= 0 ? 0 : lower ? indptr[row] : indptr[row + 1] - 1;
        int need = left > 0 ? indices[at] : 0;
        Point point;
        // Rows of one warp may depend on each other, so all its lanes go round one loop.
        for (Backoff backoff; __any_sync(WHOLE_WARP, left >= 0);) {
            int passed = space.follow(point, row, need, left > 0);
            const u32 long_rows = __ballot_sync(WHOLE_WARP, passed && left > LONG_ROW);
            if (long_rows && __popc(long_rows) <= FEW_ROWS) {
                const int helped = WARP - 1 - __clz(long_rows);
                const int other = indices[from_lane(at, helped) + direction * (1 + lane)];
                Point part;
                const bool solved = space.follow(part, from_lane(row, helped), other, true);
                if (!__any_sync(WHOLE_WARP, !solved)) {
#pragma unroll
                    for (int axis = 0; axis < AXES; ++axis) {
                        const int largest = largest_in_warp(part.at[axis]);
                        if (lane == helped) point.at[axis] = max(point.at[axis], largest);
                    }
                    if (lane == helped) passed += WARP;
                }
            }
            left -= passed, at += direction * passed;
            if (passed && left > 0) need = indices[at];
            const bool moved = passed || left == 0;
            if (left == 0) space.publish(row, point), left = -1;
            if (__any_sync(WHOLE_WARP, moved)) backoff = Backoff();
            else backoff.pause(LONG_PAUSE);
        }
        finish_tile();
    }
}
