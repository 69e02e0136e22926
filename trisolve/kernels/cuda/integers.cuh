// What the kernels of the set-up share: searches, counters, and pairs of numbers in one word.
//
// Most of them give a thread to each entry, which finds its row by bisection. So no row is too long
// for them, and no array of the entries' rows is needed.

// The last group from 0 to count - 1 that starts at or before an item. Whatever `starts` holds, it
// reads no others, and gives one of these.
template <class Starts> INLINE int group_of(Starts starts, int count, i64 item) {
    int group = 0;
    for (int size = count; size > 1; size -= size / 2)
        if (starts[group + size / 2] <= item) group += size / 2;
    return group;
}

// The first offset from `begin` on whose item is not below a bound, or `end`. The items rise.
template <class Item, class Bound>
INLINE i64 first_from(const Item *items, i64 begin, i64 end, Bound bound) {
    while (begin < end) {
        const i64 middle = begin + (end - begin) / 2;
        if (items[middle] < bound) begin = middle + 1;
        else end = middle;
    }
    return begin;
}

// The offset of the entry (row, column) in sorted CSR, or ZERO.
INLINE i64 offset_of(const i64 *indptr, const int *indices, int row, int column) {
    const i64 end = indptr[row + 1], at = first_from(indices, indptr[row], end, column);
    return at < end && indices[at] == column ? at : ZERO;
}

// One sort orders pairs by both halves, and one prefix sum adds up both.
INLINE u64 paired(u32 high, u32 low) { return u64(high) << 32 | low; }
INLINE u32 high_half(u64 pair) { return pair >> 32; }
INLINE u32 low_half(u64 pair) { return u32(pair); }

// The whole warp adds to a counter, at the cost of one atomic operation. A counter starts as all
// ones, so it ends as one less than the sum.
INLINE void add_up(u32 *counter, u32 value) {
    for (int distance = 1; distance < WARP; distance *= 2) value += exchanged(value, distance);
    if (value && threadIdx.x % WARP == 0) atomicAdd(counter, value);
}
