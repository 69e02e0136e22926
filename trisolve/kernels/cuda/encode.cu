// Writing out the arrays of a plan. The reference is _backends/cuda/planner/encode.py, and the
// launches are in passes.py. `rows`, `places` and `sums` are those of an Order, and `tiles` arrives
// with each tile's first PLACE.

struct FirstPlaces {
    const i64 *tiles;

    INLINE i64 operator[](i64 tile) const { return tiles[tile * TILE_FIELDS + PLACE]; }
};

// By place: the entries off the diagonal that all earlier rows have.
struct Starts {
    const u64 *sums;

    INLINE i64 operator[](i64 place) const { return low_half(sums[place]); }
};

// keys[place] = (its tile, its row).
extern "C" __global__ void __launch_bounds__(THREADS)
    key_tiles(const int *rows, i64 n, const i64 *tiles, i64 tile_count, u64 *keys) {
    for_each(n, [&](i64 place) {
        keys[place] = paired(group_of(FirstPlaces{tiles}, tile_count, place), rows[place]);
    });
}

// The keys of _age_keys, and below them each entry's number in its row. With at most 2^ROW_BITS
// rows, all of that fits a word.
constexpr int AGE_BITS = 5;

extern "C" __global__ void __launch_bounds__(THREADS)
    key_ages(GRAPH_PARAMETERS, const int *rows, const u64 *sums, const i64 *tiles, i64 tile_count,
             u64 *keys) {
    const Graph graph = GRAPH;
    const FirstPlaces firsts = {tiles};
    const Starts starts = {sums};
    for_each(starts[n], [&](i64 at) {
        const int place = group_of(starts, n, at), row = rows[place], nth = at - starts[place];
        const int back = graph.stage(row) - graph.stage(indices[graph.offset(row, nth)]);
        const u64 position = firsts[group_of(firsts, tile_count, place) + (back == 0)] + place;
        const int age = graph.outer_entries(row) > ONE_BATCH ? WARP - __clz(back) : 0;
        keys[at] = (position << AGE_BITS | ((1 << AGE_BITS) - 1 - age)) << ROW_BITS | nth;
    });
}

// `by_tile` and `by_age` are those keys, sorted; null for a shallow plan, and where no entry moves.
// With chains, `outer_starts` is like Starts for the entries that are not links, and the plan's
// links arrive as zeros. The plan has row i of the triangle as renamed[i], if that is there.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
    lay_out(GRAPH_PARAMETERS, const int *rows, const int *places, const u64 *sums,
            const i64 *outer_starts, const u64 *by_tile, const u64 *by_age, const int *renamed,
            i64 tile_count, i64 *tiles, int *plan_rows, u16 *plan_slots, int *plan_ends,
            u32 *plan_links, int *plan_places, void *plan_sources, i64 wide, const int *levels,
            int *plan_levels) {
    const Graph graph = GRAPH;
    const FirstPlaces firsts = {tiles};
    const Starts starts = {sums};
    const Indices sources = {plan_sources, !!wide};
    const auto entries_before = [&](i64 place) {
        return head ? outer_starts[place] : starts[place];
    };
    for_each(tile_count + 1, [&](i64 tile) {
        tiles[tile * TILE_FIELDS + ENTRY] = entries_before(firsts[tile]);
        tiles[tile * TILE_FIELDS + VALUE] = starts[firsts[tile]];
    });
    for_each(n, [&](i64 place) {
        const int first = firsts[group_of(firsts, tile_count, place)], own = rows[place];
        const int listed = by_tile ? low_half(by_tile[place]) : own;
        plan_rows[place] = renamed ? renamed[listed] : listed;
        if (by_tile) plan_slots[place] = places[listed] - first;
        plan_ends[place] = entries_before(place + 1) - entries_before(first);
        sources.put(starts[n] + place, graph.offset(own, graph.off_diagonal(own)));
        if (levels) plan_levels[place] = levels[place];
    });
    for_each(starts[n], [&](i64 at) {
        int place, nth;
        i64 links_before = 0;
        bool is_link = false;
        if (by_age) {
            const int position = by_age[at] >> (AGE_BITS + ROW_BITS);
            const int tile = group_of(firsts, tile_count, position / 2);
            is_link = position >= firsts[tile] + firsts[tile + 1];
            place = position - firsts[tile + is_link], nth = by_age[at] & ((1 << ROW_BITS) - 1);
            links_before = starts[firsts[tile]] - entries_before(firsts[tile]);
        } else {
            place = group_of(starts, n, at), nth = at - starts[place];
        }
        const i64 offset = graph.offset(rows[place], nth);
        const int needed = places[indices[offset]];
        sources.put(at, offset);
        if (is_link) atomicOr(plan_links + place, 1u << (needed - places[head[rows[place]]]));
        else plan_places[at - links_before] = needed;
    });
}
