// Sorting a tiling's rows into plan order, and the table of their runs. The reference is
// _backends/cuda/planner/runs.py, and the launches are in passes.py. A null `cell` is one cell.

// keys[turn] sorts the rows by cell, stage and rank.
extern "C" __global__ void __launch_bounds__(THREADS)
    key_places(GRAPH_PARAMETERS, const int *cell, u64 *keys) {
    const Graph graph = GRAPH;
    for_each(n, [&](i64 turn) {
        const int row = graph.row_at(turn);
        const bool in_chain = graph.continues_chain(turn) || graph.continues_chain(turn + 1);
        const u64 own = !cell ? 0 : graph.is_reversed() ? n - 1 - cell[row] : cell[row];
        const u64 rank = in_chain ? IN_CHAIN : log_slots - graph.log_lanes(row);
        keys[turn] = own << 33 | u64(graph.stage(row)) << 3 | rank;
    });
}

struct Placed {
    int row, batches;
    u64 key;

    // `turns` is the stable order of the keys.
    INLINE Placed(const Graph &graph, const u64 *keys, const i64 *turns, i64 place)
        : row(graph.row_at(turns[place])), key(keys[turns[place]]) {
        const int later = max(graph.outer_entries(row) - 1, 0) / BATCH >> graph.log_lanes(row);
        batches = min(later + 1, MOST_IN_TABLE);
    }
};

// The row at each place, and the reverse. sums[place + 1] = (whether a run begins there, the row's
// entries off the diagonal), and sums[0] = 0. The table is cleared.
extern "C" __global__ void __launch_bounds__(THREADS)
    mark_runs(GRAPH_PARAMETERS, const u64 *keys, const i64 *turns, int *rows, int *places,
              u64 *sums, u64 *table) {
    const Graph graph = GRAPH;
    for_each(n, [&](i64 place) {
        const Placed own(graph, keys, turns, place), before(graph, keys, turns, place - !!place);
        const bool begins = place % LONGEST_RUN == 0 || (own.key & 7) == IN_CHAIN ||
                            own.key != before.key || own.batches != before.batches;
        rows[place] = own.row, places[own.row] = place, table[place] = 0;
        sums[place + 1] = paired(begins, graph.off_diagonal(own.row));
        if (place == 0) sums[0] = 0;
    });
}

// From here on the sums are summed, so they number each place's run from 1.
// table[run - 1] = the largest (stage + 1, run) among the rows of other cells that it needs.
extern "C" __global__ void __launch_bounds__(THREADS)
    reach_back(GRAPH_PARAMETERS, const int *cell, const int *places, const u64 *sums, u64 *table) {
    const Graph graph = GRAPH;
    const auto run_of = [&](int row) { return high_half(sums[places[row] + 1]); };
    for_each(indptr[n], [&](i64 at) {
        const int row = group_of(indptr, n, at), other = indices[at];
        if (cell[other] != cell[row])
            atomicMax(table + run_of(row) - 1, paired(graph.stage(other) + 1, run_of(other)));
    });
}

// Each run's word of the table becomes its record. From the lowest, the bytes are the last one of
// its first place, its gap, log_lanes, batches and links; and at the top, two for `back`.
extern "C" __global__ void __launch_bounds__(THREADS)
    tabulate_runs(GRAPH_PARAMETERS, const u64 *keys, const i64 *turns, const u64 *sums,
                  u64 *table) {
    const Graph graph = GRAPH;
    for_each(n, [&](i64 place) {
        const u32 run = high_half(sums[place + 1]);
        if (run == high_half(sums[place])) return;
        const Placed own(graph, keys, turns, place);
        const u64 most = MOST_IN_TABLE, latest = table[run - 1];
        const u64 gap = place ? min((own.key >> 3) - (keys[turns[place - 1]] >> 3), most) : most;
        const u64 links = graph.off_diagonal(own.row) - graph.outer_entries(own.row);
        const u64 back = latest ? min(run - low_half(latest), 0xFFFFu) : 0;
        table[run - 1] = (place & 0xFF) | gap << 8 | u64(graph.log_lanes(own.row)) << 16 |
                         u64(own.batches) << 24 | links << 32 | back << 48;
    });
}
