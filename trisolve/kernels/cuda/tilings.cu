// What the planner measures of a graph, and the cells of its tilings. Each kernel has its reference
// in _backends/cuda/planner/host.py, and its launch in passes.py.

// distances[i] = how far the entry at offsets[i] lies from the diagonal.
extern "C" __global__ void __launch_bounds__(THREADS)
    sample(const i64 *indptr, const int *indices, i64 n, const u32 *offsets, i64 count,
           int *distances) {
    for_each(count, [&](i64 at) {
        const int distance = group_of(indptr, n, offsets[at]) - indices[offsets[at]];
        distances[at] = max(distance, -distance);
    });
}

constexpr int AXES = 3, MAXIMA = SHALLOW_LEVELS + AXES;
struct Maxima {
    int of[MAXIMA];
};

// `found` arrives as all ones. It gets the most entries off the diagonal that a row has in each of
// the first SHALLOW_LEVELS levels; the largest of each coordinate; and the levels of some `rows`.
// A block gathers its maxima first, since atomic operations on one address take turns.
extern "C" __global__ void __launch_bounds__(THREADS)
    survey_levels(const i64 *indptr, const int *coordinates, i64 axes, i64 n, const u32 *rows,
                  i64 count, int *found) {
    int *const own = shared_memory<Maxima>().of;
    if (threadIdx.x < MAXIMA) own[threadIdx.x] = -1;
    __syncthreads();  // The maxima are reset.
    int largest[AXES] = {-1, -1, -1};
    for_each(n, [&](i64 row) {
#pragma unroll
        for (int axis = 0; axis < AXES; ++axis)
            if (axis < axes) largest[axis] = max(largest[axis], coordinates[axis * n + row]);
        if (coordinates[row] < SHALLOW_LEVELS)
            atomicMax(own + coordinates[row], int(indptr[row + 1] - indptr[row] - 1));
    });
#pragma unroll
    for (int axis = 0; axis < AXES; ++axis)
        if (largest[axis] >= 0) atomicMax(own + SHALLOW_LEVELS + axis, largest[axis]);
    __syncthreads();  // The maxima are complete.
    if (threadIdx.x < MAXIMA && own[threadIdx.x] >= 0)
        atomicMax(found + threadIdx.x, own[threadIdx.x]);
    for_each(count, [&](i64 at) { found[MAXIMA + at] = coordinates[rows[at]]; });
}

// Whether a row is the first on its point to enter a table, which starts as all ones and never
// fills. Which row that is depends on a race, but not how many are.
INLINE bool enters(int *table, u32 size, const int *second, const int *third, int row) {
    const u64 hash = paired(second[row], third[row]) * 0x9E3779B97F4A7C15ull;
    for (u32 slot = high_half(u64(high_half(hash)) * size);; slot = (slot + 1) % size) {
        const int other = atomicCAS(table + slot, -1, row);
        if (other < 0) return true;
        if (second[other] == second[row] && third[other] == third[row]) return false;
    }
}

enum { SECTION_ROWS, SECTION_POINTS, SECTION_LANES, BY_STAGE };

// Count a Section into `counters`. With a `table`, that is the rows of the stage `middle`, their
// distinct points and their lanes. With `needs`, each stage has two more counters: for its rows,
// and for those that need two of the stage before. All three arrays arrive as all ones.
extern "C" __global__ void __launch_bounds__(THREADS)
    section(GRAPH_PARAMETERS, const int *second, const int *third, i64 middle, int *table,
            i64 table_size, u32 *needs, u32 *counters) {
    const Graph graph = GRAPH;
    u32 rows = 0, points = 0, lanes = 0;
    for_each(n, [&](i64 row) {
        if (needs) atomicAdd(counters + BY_STAGE + 2 * i64(stages[row]), 1u);
        if (!table || stages[row] != middle) return;
        rows += 1, lanes += 1 << graph.log_lanes(row);
        points += enters(table, table_size, second, third, row);
    });
    for_each(needs ? indptr[n] : 0, [&](i64 at) {
        const int row = group_of(indptr, n, at), stage = stages[row];
        if (stages[indices[at]] == stage - 1 && atomicAdd(needs + row, 1u) == 0)  // The second.
            atomicAdd(counters + BY_STAGE + 2 * i64(stage) + 1, 1u);
    });
    add_up(counters + SECTION_ROWS, rows);
    add_up(counters + SECTION_POINTS, points);
    add_up(counters + SECTION_LANES, lanes);
}

// Each row's box, for sides x, y and z; or with `numbers`, the number of that box. Without `cell`,
// the boxes that have a row are counted in `filled` instead; it and `numbers` arrive as all ones.
extern "C" __global__ void __launch_bounds__(THREADS)
    cells_of_boxes(const int *first, const int *second, const int *third, i64 n, i64 x, i64 y,
                   i64 z, i64 y_count, i64 z_count, int *numbers, int *cell, u32 *filled) {
    u32 entered = 0;
    for_each(n, [&](i64 row) {
        const int box =
            (first[row] / int(x) * y_count + second[row] / int(y)) * z_count + third[row] / int(z);
        if (cell) cell[row] = numbers ? numbers[box] : box;
        else entered += atomicCAS(numbers + box, -1, 0) < 0;
    });
    if (filled) add_up(filled, entered);
}

// keys[turn] = (the band of that row, turn).
extern "C" __global__ void __launch_bounds__(THREADS)
    key_bands(GRAPH_PARAMETERS, i64 depth, u64 *keys) {
    const Graph graph = GRAPH;
    for_each(n, [&](i64 turn) {
        keys[turn] = paired(graph.stage(graph.row_at(turn)) / int(depth), turn);
    });
}

// For the sorted keys: lanes[0] = 0, and lanes[i + 1] = those of the row of keys[i].
extern "C" __global__ void __launch_bounds__(THREADS)
    count_lanes(GRAPH_PARAMETERS, const u64 *keys, u64 *lanes) {
    const Graph graph = GRAPH;
    for_each(n + 1, [&](i64 at) {
        lanes[at] = at ? 1 << graph.log_lanes(graph.row_at(low_half(keys[at - 1]))) : 0;
    });
}

// From here on the lanes are summed. firsts[band] = the lanes before it.
extern "C" __global__ void __launch_bounds__(THREADS)
    find_bands(const u64 *keys, const u64 *lanes, i64 n, i64 bands, u64 *firsts) {
    for_each(bands,
             [&](i64 band) { firsts[band] = lanes[first_from(keys, 0, n, paired(band, 0))]; });
}

// A chain's cell is (the lanes before it + its band's origin) / room.
extern "C" __global__ void __launch_bounds__(THREADS)
    cells_of_bands(GRAPH_PARAMETERS, const u64 *keys, const u64 *lanes, const i64 *origins,
                   i64 room, int *cell) {
    const Graph graph = GRAPH;
    for_each(n, [&](i64 at) {
        const int turn = low_half(keys[at]);
        int back = 0;
        while (graph.continues_chain(turn - back)) ++back;
        cell[graph.row_at(turn)] = (i64(lanes[at - back]) + origins[high_half(keys[at])]) / room;
    });
}

// The chains of the transpose, whose positions are given, from those of a triangle.
extern "C" __global__ void __launch_bounds__(THREADS)
    reverse_chains(GRAPH_PARAMETERS, const i64 *t_indptr, const int *t_indices, int *t_order,
                   int *t_head, int *t_outer) {
    const Graph graph = GRAPH;
    for_each(n, [&](i64 turn) {
        const int row = t_order[n - 1 - turn] = order[turn];
        int last = turn, entries = t_indptr[row + 1] - t_indptr[row] - 1;
        while (graph.continues_chain(last + 1))
            entries -= offset_of(t_indptr, t_indices, row, order[++last]) != ZERO;
        t_head[row] = order[last], t_outer[row] = entries;
    });
}
