// A Graph of _backends/cuda/planner/graph.py, as the planner's kernels take it.

// They all begin with these parameters. The last three arrays are null without chains. In a
// reversed graph `stages` counts down from `last_stage`, which is otherwise negative.
#define GRAPH_PARAMETERS                                                                           \
    const i64 *indptr, const int *indices, i64 n, i64 lower, i64 log_slots, const int *stages,     \
        i64 last_stage, const int *order, const int *head, const int *outer
#define GRAPH                                                                                      \
    {indptr, indices, int(n), !!lower, int(log_slots), stages, int(last_stage), order, head, outer}

struct Graph {
    const i64 *indptr;
    const int *indices;
    int n;
    bool lower;
    int log_slots;
    const int *stages;
    int last_stage;
    const int *order, *head, *outer;

    INLINE bool is_reversed() const { return last_stage >= 0; }
    INLINE int stage(int row) const {
        return is_reversed() ? last_stage - stages[row] : stages[row];
    }
    // A row's turn is its position in dependency order, where each chain stays together.
    INLINE int row_at(int turn) const { return order ? order[turn] : lower ? turn : n - 1 - turn; }
    INLINE bool continues_chain(int turn) const {
        return head && turn < n && head[order[turn]] != order[turn];
    }
    INLINE int off_diagonal(int row) const { return indptr[row + 1] - indptr[row] - 1; }
    INLINE int outer_entries(int row) const { return outer ? outer[row] : off_diagonal(row); }
    INLINE int log_lanes(int row) const {
        return min(WARP - __clz(max(outer_entries(row) - 1, 0) / BATCH), log_slots);
    }
    // The offset of a row's entry, where the farthest from the diagonal is number 0.
    INLINE i64 offset(int row, int nth) const {
        return lower ? indptr[row] + nth : indptr[row + 1] - 1 - nth;
    }
};
