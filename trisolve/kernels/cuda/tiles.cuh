// The solve of a plan with tiles. A block brings a tile's b into shared memory, its warps take the
// steps in turn, and it writes the tile's x out.

constexpr int BLOCKS_ON_A_PROCESSOR = PARTS > 1 ? 1 : 2;

// A thread's share of an array on its way into shared memory, where there is room for ROOM items.
template <class T, int ROOM> struct Copy {
    static constexpr int EACH = (ROOM + THREADS - 1) / THREADS;
    T items[EACH];

    INLINE Copy(const T *from, int count) {
#pragma unroll
        for (int i = 0, at = threadIdx.x; i < EACH; ++i, at += THREADS)
            items[i] = at < count ? from[at] : T{};
    }

    INLINE void into(T (&to)[ROOM]) const {
#pragma unroll
        for (int i = 0, at = threadIdx.x; i < EACH; ++i, at += THREADS)
            if (at < ROOM) to[at] = items[i];
    }
};

// The entries of a tile's b and x that fall to a thread. They are all of one column. Threads take
// the rows in the matrix's order and not in the plan's, so that a warp meets few cache lines.
struct OwnRows {
    static constexpr int EACH = TILE_VALUES / THREADS;
    u32 rows[EACH];
    int slots[EACH];  // -1 where it has none.

    INLINE OwnRows() {
#pragma unroll
        for (int i = 0; i < EACH; ++i) rows[i] = 0, slots[i] = -1;
    }

    INLINE OwnRows(const Plan &plan, const Staged &staged) {
        const int first = threadIdx.x / COLUMNS;
        const int *const tile_rows = plan.rows + staged.origins->place + first;
        const u16 *const tile_slots = plan.slots + staged.origins->place + first;
#pragma unroll
        for (int i = 0, at = 0; i < EACH; ++i, at += THREADS / COLUMNS) {
            const bool inside = first + at < staged.rows();
            rows[i] = inside ? tile_rows[at] : 0;
            slots[i] = inside ? tile_slots[at] : -1;
        }
    }

    INLINE int in_tile(int i) const { return slots[i] * COLUMNS + threadIdx.x % COLUMNS; }

    // Ask for b as soon as its rows are known.
    INLINE void announce(const Vectors &vectors, const Column &column) const {
#pragma unroll
        for (int i = 0; i < EACH; ++i)
            if (slots[i] >= 0) prefetch(column.b + rows[i] * vectors.b.row_stride);
    }

    INLINE void read(const Vectors &vectors, Staged &staged) const {
        Number numbers[EACH];
        bool wanted[EACH];
#pragma unroll
        for (int i = 0; i < EACH; ++i) wanted[i] = slots[i] >= 0;
        vectors.read(rows, wanted, staged.column(), numbers);
#pragma unroll
        for (int i = 0; i < EACH; ++i)
            if (slots[i] >= 0) staged.b[in_tile(i)] = numbers[i];
    }

    INLINE void write(const Vectors &vectors, const Column &column, const Staged &staged) const {
#pragma unroll
        for (int i = 0; i < EACH; ++i)
            if (slots[i] >= 0 && column.live) vectors.write(rows[i], column, staged.x[in_tile(i)]);
    }
};

// The first warp takes the next ticket, and finds where that tile lies and which right-hand sides
// it is for.
INLINE void look_up(const Plan &plan, const Systems &systems, Staged &staged) {
    const Claim work = systems.claim();
    if (threadIdx.x >= COLUMNS) return;
    const i64 tile = min(work.tile, plan.tile_count - 1);
    const Side side = systems.side(work.group);
    const Origin origin = plan.tiles[tile], next = plan.tiles[tile + 1];
    Column column = systems.column(side);
    column.values += origin.value, column.diagonal += origin.place;
    staged.notice = work, staged.origins[0] = origin, staged.origins[1] = next;  // All agree.
    staged.columns[threadIdx.x] = column;
}

// Ask for a cache line of an array, if it has that line, so that steps find it in the L2 cache.
template <class T> INLINE void announce(const T *array, int count, int line) {
    const int at = line * (CACHE_LINE / sizeof(T));
    if (at < count) prefetch(array + at);
}

// Copy what every step of a tile reads into shared memory, announce the start of the rest, and
// return this thread's rows. All loads come before the first store, so they make one trip to
// memory.
INLINE OwnRows stage_plan(const Tile &tile, const Plan &plan, bool is_batch) {
    Staged &staged = tile.staged;
    const int height = staged.rows(), entries = staged.entries(), step_count = staged.step_count();
    const int links = COLUMNS == 1 ? staged.links() : 0;
    const int line = is_batch ? threadIdx.x / COLUMNS : threadIdx.x;  // Of this thread's item.
    const Stored *const values = tile.values();
    announce(tile.places(), entries, threadIdx.x);
    announce(values, entries, line);
    announce(tile.diagonal(), height, line);
    const OwnRows own(plan, staged);
    const Copy<u32, TILE_STEPS> own_steps(plan.steps + staged.origins->step, step_count);
    const Copy<int, TILE_ROWS> own_ends(plan.ends + tile.first, height);
    const Copy<Stored, LINK_ROOM> own_links(values + entries, links);
    refill(staged.x);
    own_steps.into(staged.steps);
    own_ends.into(staged.ends);
    if (links) {
        own_links.into(staged.link_values);
        in_shared(staged.sums() + threadIdx.x).unsolve();
    }
    return own;
}

// A warp's steps. The block stages b once the loads of each warp's first step are under way, so
// that both make one trip to memory.
INLINE void run_steps(const Tile &tile, const Vectors &vectors, OwnRows own) {
    const int count = tile.staged.step_count();
#pragma unroll 1
    for (int index = agreed(threadIdx.x / WARP); index < max(count, WARPS); index += WARPS) {
        const Pass pass(tile, index, count);
        if (index < WARPS) {
            own.read(vectors, tile.staged);
            __syncthreads();  // b is staged.
        }
        if (index >= count) return;
        if (pass.step.kind() == SOLVE) solve_step(tile, pass);
        else if (pass.step.kind() == SUM) sum_step(tile, pass);
        else chain_step(tile, pass);
        __syncwarp();  // Here and below, this shows the compiler that the lanes are together again.
        tile.staged.left_by(index).open();
        own = OwnRows();  // So that they hold no registers during a step.
    }
}

// Three trips to memory lead to a tile's first steps: for the ticket, to look up, and to stage.
INLINE void solve(const Plan &plan, const Systems &systems) {
    Staged &staged = shared_memory<Staged>();
    const u32 shared = shared_offset(staged.x + threadIdx.x % COLUMNS);
    staged.gate(0, false).open();
    for (;;) {
        if (agreed(threadIdx.x / WARP) == 0) look_up(plan, systems, staged);
        __syncthreads();  // The tile is looked up, and the last one's x is written out.
        if (staged.notice.tile >= plan.tile_count) return;

        const int first = staged.origins->place;
        Solved *const far = pinned(systems.polled(staged.notice.group) + threadIdx.x % COLUMNS);
        const u32 near = pinned(shared - first * u32(COLUMNS * sizeof(Solved)));
        const Tile tile = {staged, plan.places, plan.links, far, near, first};
        const OwnRows own = stage_plan(tile, plan, systems.k < systems.count);
        own.announce(systems.vectors, staged.column());
        __syncthreads();  // The plan is staged, and no warp can see a value of the last tile.

        run_steps(tile, systems.vectors, own);
        const Column column = staged.column();
        const OwnRows solved(plan, staged);  // While others work.
        finish_tile();
        solved.write(systems.vectors, column, staged);
        __syncwarp();
    }
}
