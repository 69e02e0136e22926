// Sums along the rows of a whole matrix, and over a block's threads. Each has a fixed order.

constexpr int LONG_ROW = 8 * WARP;  // The whole warp takes a row with more entries.

// The rows from 0 to n that fall to this thread, and after them as many as fill its warp.
template <class Work> INLINE void for_each_row(i64 n, Work work) {
    for_each((n + WARP - 1) / WARP * WARP, work);
}

// A warp's rows of CSR, one for each lane. 2^log_lanes lanes at a time work on a row.
struct RowSums {
    i64 begin, end;
    int log_lanes;

    INLINE RowSums(const i64 *indptr, i64 n, i64 row, int log_lanes)
        : begin(indptr[min(row, n)]), end(indptr[min(row + 1, n)]), log_lanes(log_lanes) {}

    // The total of this lane's row, where `plus(total, at, owner)` adds the entry at an offset, in
    // the row of the lane `owner`. The whole warp calls it.
    template <class N, class Plus> INLINE N total(Plus plus) const {
        const int lane = threadIdx.x % WARP, lanes = 1 << log_lanes, rows = WARP >> log_lanes;
        const auto part = [&](i64 first, i64 stop, int step, int owner) {
            N own = {};
#pragma unroll 2
            for (i64 at = first; at < stop; at += step) own = plus(own, at, owner);
            return own;
        };
        const bool is_long = end - begin > LONG_ROW && lanes < WARP;
        const i64 stop = is_long ? begin : end;
        N result = part(begin, log_lanes ? begin : stop, 1, lane);
#pragma unroll 1
        for (int first = 0; first < WARP && log_lanes; first += rows) {
            const int owner = first + (lane >> log_lanes);
            const N own =
                part(from_lane(begin, owner) + lane % lanes, from_lane(stop, owner), lanes, owner);
            const N whole = from_lane(sum_over_lanes(own, lanes, 1), lane % rows << log_lanes);
            if (lane >= first && lane < first + rows) result = whole;
        }
        for (u32 left = __ballot_sync(WHOLE_WARP, is_long); left;) {
            const int owner = WARP - 1 - __clz(left);
            const N own = part(from_lane(begin, owner) + lane, from_lane(end, owner), WARP, owner);
            const N whole = sum_over_lanes(own, WARP, 1);
            if (lane == owner) result = whole;
            left ^= 1u << owner;
        }
        return result;
    }
};

// Thread k of the block gets all threads' values[k], joined by `join(a, b, k)`, for k below
// `count`. The whole block calls it, and may do so again at once.
template <class N, int COUNT, class Join>
INLINE N over_block(const N (&values)[COUNT], int count, N (&room)[COUNT][WARPS], Join join) {
#pragma unroll
    for (int k = 0; k < COUNT; ++k) {
        if (k >= count) break;
        N own = values[k];
        for (int distance = 1; distance < WARP; distance *= 2)
            own = join(own, exchanged(own, distance), k);
        if (threadIdx.x % WARP == 0) room[k][threadIdx.x / WARP] = own;
    }
    __syncthreads();  // Every warp has written its values.
    N result = {};
    if (int(threadIdx.x) < count)
        for (int warp = 0; warp < WARPS; ++warp)
            result = join(result, room[threadIdx.x][warp], threadIdx.x);
    __syncthreads();  // They have been read.
    return result;
}
