// Checking, cutting, sorting and searching the positions of CSR. _backends/cuda/positions.py has
// the launches, with CuPy's sorts and prefix sums between them. Only `inspect` may be given a
// broken matrix. All others trust theirs to be sorted, with fewer than 2^32 entries.

// The words of a census: one that is cleared unless the matrix is valid, sorted and free of
// duplicates; then the counters of the entries below, on and above the diagonal; then those of the
// nonzeros among them.
enum { IS_CLEAN, ENTRIES, SIDES = 3, NONZEROS = ENTRIES + SIDES };

// Take the census of a user's arrays, which have room for `size` entries, and copy them to `indptr`
// and `indices`. sides[i + 1] = (the entries of row i on the diagonal, and below it), and
// sides[0] = 0. The values and `indices` may be null. No index is followed.
extern "C" __global__ void __launch_bounds__(THREADS)
    inspect(const void *given_indptr, i64 wide_indptr, const void *given_indices, i64 wide_indices,
            const void *given_values, i64 format, i64 n, i64 size, i64 *indptr, int *indices,
            u64 *sides, u32 *census) {
    const Indices starts = {given_indptr, !!wide_indptr}, columns = {given_indices, !!wide_indices};
    const Strided values = {given_values, Format(format), Format(format).size, 0};
    bool faulty = false;
    for_each(n + 1, [&](i64 row) {
        const i64 start = indptr[row] = starts[row];
        faulty |= row == 0 ? start != 0 : start < starts[row - 1] || start > size;
        if (row == 0 || start == starts[row - 1]) sides[row] = 0;
    });
    u32 entries[SIDES] = {}, nonzeros[SIDES] = {};
    for_each(n ? min(starts[n], size) : 0, [&](i64 at) {
        const i64 row = group_of(starts, n, at), column = columns[at];
        faulty |= column < 0 || column >= n;
        const i64 nth = at - starts[row], before = at > 0 && nth ? columns[at - 1] : -1;
        faulty |= before >= column;
        if (before < row && (column >= row || at + 1 == starts[row + 1]))
            sides[row + 1] = paired(column == row, nth + (column < row));
        if (indices) indices[at] = column;
        const int own_side = (column >= row) + (column > row);
        const bool is_nonzero = given_values && !is_zero(values.number(at, 0));
#pragma unroll
        for (int side = 0; side < SIDES; ++side)
            entries[side] += side == own_side, nonzeros[side] += side == own_side && is_nonzero;
    });
    if (faulty) store_relaxed(census + IS_CLEAN, 0u);
#pragma unroll
    for (int side = 0; side < SIDES; ++side)
        add_up(census + ENTRIES + side, entries[side]),
            add_up(census + NONZEROS + side, nonzeros[side]);
}

// Write the lower triangle, the upper or both, each with its whole diagonal; the other's arrays are
// null. `sides` has been summed. If there is one triangle, `sources` may ask for the offset of each
// of its entries in the matrix: ZERO for a missing diagonal, and ONE for a `unit` one.
extern "C" __global__ void __launch_bounds__(THREADS)
    cut(const i64 *indptr, const int *indices, const u64 *sides, i64 n, i64 unit, i64 *l_indptr,
        int *l_indices, i64 *u_indptr, int *u_indices, void *sources, i64 wide) {
    const auto l_start = [&](i64 row) { return low_half(sides[row]) + row; };
    const auto u_start = [&](i64 row) {
        return indptr[row] - low_half(sides[row]) - high_half(sides[row]) + row;
    };
    const auto put = [&](int *columns, i64 to, int column, i64 source) {
        if (columns) columns[to] = column;
        if (columns && sources) Indices{sources, !!wide}.put(to, source);
    };
    for_each(n + 1, [&](i64 row) {
        if (l_indptr) l_indptr[row] = l_start(row);
        if (u_indptr) u_indptr[row] = u_start(row);
        if (row == n) return;
        const u64 own = sides[row + 1] - sides[row];
        const i64 source = unit ? ONE : high_half(own) ? indptr[row] + low_half(own) : ZERO;
        put(l_indices, l_start(row + 1) - 1, row, source);
        put(u_indices, u_start(row), row, source);
    });
    for_each(indptr[n], [&](i64 at) {
        const int row = group_of(indptr, n, at), column = indices[at];
        if (column < row) put(l_indices, l_start(row) + (at - indptr[row]), column, at);
        if (column > row) put(u_indices, u_start(row + 1) - (indptr[row + 1] - at), column, at);
    });
}

// keys[i] = (numbers[i], i); or with `last` not negative, (last - numbers[i], i).
extern "C" __global__ void __launch_bounds__(THREADS)
    key_numbers(const int *numbers, i64 last, i64 size, u64 *keys) {
    for_each(size,
             [&](i64 at) { keys[at] = paired(last < 0 ? numbers[at] : last - numbers[at], at); });
}

// Whether an entry lies in the triangle that is not read. `side` is 1 if only the lower one is, -1
// if only the upper one is, and else 0.
INLINE bool is_ignored(int row, int column, int side) { return side * (column - row) > 0; }

// Each entry's key is its (row, column), as `rank` renumbers them if it is there; with `fold`, the
// larger comes first. The key of an ignored entry is all ones.
extern "C" __global__ void __launch_bounds__(THREADS)
    key_positions(const i64 *indptr, const int *indices, i64 n, const int *rank, i64 side, i64 fold,
                  u64 *keys) {
    for_each(indptr[n], [&](i64 at) {
        const int row = group_of(indptr, n, at), column = indices[at];
        const int i = rank ? rank[row] : row, j = rank ? rank[column] : column;
        const u64 key = fold && j > i ? paired(j, i) : paired(i, j);
        keys[at] = is_ignored(row, column, side) ? ~0ull : key;
    });
}

// CSR from sorted keys (row, column). With the indptr of an `original`, the keys are (row, offset
// in the original) instead, and the result is its transpose, with those `offsets`.
extern "C" __global__ void __launch_bounds__(THREADS)
    list_entries(const u64 *keys, i64 n, i64 size, const i64 *original, i64 *indptr, int *indices,
                 void *offsets, i64 wide) {
    for_each(n + 1, [&](i64 row) { indptr[row] = first_from(keys, 0, size, paired(row, 0)); });
    for_each(size, [&](i64 at) {
        const i64 low = low_half(keys[at]);
        indices[at] = original ? group_of(original, n, low) : low;
        if (original) Indices{offsets, !!wide}.put(at, low);
    });
}

// From sorted keys (number, row): the row at each place, and the place of each row if that is
// wanted. With two indptr arrays, sizes[0] = 0, and sizes[place + 1] is the row's length in the
// first, and so many `times` that in the second, plus `extra`.
extern "C" __global__ void __launch_bounds__(THREADS)
    list_rows(const u64 *keys, i64 n, const i64 *first, const i64 *second, i64 times, i64 extra,
              int *rows, int *places, u64 *sizes) {
    for_each(n, [&](i64 place) {
        const int row = rows[place] = low_half(keys[place]);
        if (places) places[row] = place;
        if (!first) return;
        sizes[place + 1] =
            first[row + 1] - first[row] + times * (second[row + 1] - second[row]) + extra;
        if (place == 0) sizes[0] = 0;
    });
}

// inverse[order[i]] = i.
extern "C" __global__ void __launch_bounds__(THREADS)
    invert(const void *order, i64 wide, i64 size, void *inverse) {
    const Indices from = {order, !!wide}, to = {inverse, !!wide};
    for_each(size, [&](i64 at) { to.put(from[at], at); });
}

// The offsets in A of the entries of L and of U, as a Task has them; and in `hits`, if it is there,
// how many of A's entries those are. ZERO stands for fill, and for what A lacks or does not show on
// its `side`. The factors' row i is A's rows[i], and so for the columns. What is not needed is
// null.
extern "C" __global__ void __launch_bounds__(THREADS)
    locate(const i64 *a_indptr, const int *a_indices, const i64 *l_indptr, const int *l_indices,
           const i64 *u_indptr, const int *u_indices, i64 n, const void *flip, i64 wide_flip,
           const bool *l_fill, const bool *u_fill, const int *rows, const int *columns, i64 side,
           void *l_sources, void *u_sources, i64 wide, u32 *hits) {
    const Indices below = {l_sources, !!wide}, above = {u_sources, !!wide};
    u32 found = 0;
    const auto source = [&](int i, int j, bool is_fill, bool counts) {
        const int row = rows ? rows[i] : i, column = columns ? columns[j] : j;
        const bool is_void = is_fill || is_ignored(row, column, side);
        const i64 offset = is_void ? ZERO : offset_of(a_indptr, a_indices, row, column);
        found += counts && offset != ZERO;
        return offset;
    };
    for_each(u_indptr[n], [&](i64 at) {
        const int i = group_of(u_indptr, n, at), j = u_indices[at];
        const bool is_fill = l_fill && (flip ? l_fill[Indices{flip, !!wide_flip}[at]] : u_fill[at]);
        above.put(at, source(i, j, is_fill, true));
        if (flip) below.put(at, source(j, i, is_fill, i != j));
    });
    for_each(flip ? 0 : l_indptr[n], [&](i64 at) {
        const int i = group_of(l_indptr, n, at), j = l_indices[at];
        below.put(at, source(i, j, l_fill && l_fill[at], i != j));
    });
    if (hits) add_up(hits, found);
}
