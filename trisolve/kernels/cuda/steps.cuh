// The steps of the planned solve. A step is one pass of a warp; planner/layout.py describes them.
//
// All that a step can do without x comes before its wait, since what follows the wait is on the
// critical path. With several columns, neighbouring lanes take neighbouring columns, and what is
// left of a lane's number is its slot.

constexpr int TILE_ROWS = TILE_VALUES / COLUMNS;
constexpr int LINK_ROOM = COLUMNS == 1 ? TILE_LINKS : 1;  // Only one column can have chains.

struct Step {
    u32 word;

    INLINE int first() const { return word & 0x3FF; }
    INLINE int height() const { return (word >> 10 & 0x1F) + 1; }
    INLINE int log_lanes() const { return word >> 15 & 0x7; }
    INLINE int kind() const { return COLUMNS == 1 ? word >> 18 & 0x3 : SOLVE; }
    INLINE int first_link() const { return word >> 20; }
};

// Where a tile begins in each array of the plan.
struct Origin {
    i64 place, step, entry, value;
};
static_assert(sizeof(Origin) == TILE_FIELDS * sizeof(i64), "a row of the table of tiles");

// Shared memory. x and b hold a row's columns side by side.
struct Staged {
    Solved x[TILE_VALUES];
    Number b[TILE_VALUES];
    Stored link_values[LINK_ROOM];
    int ends[TILE_ROWS];
    Step steps[TILE_STEPS];
    Claim notice;
    Origin origins[2];  // The tile's and the next one's.
    Column columns[COLUMNS];

    // What the tile's look-up found is read from here each time, since steps need every register.
    INLINE int rows() const { return origins[1].place - origins[0].place; }
    INLINE int step_count() const { return agreed(origins[1].step - origins[0].step); }
    INLINE int entries() const { return origins[1].entry - origins[0].entry; }
    INLINE int links() const { return origins[1].value - origins[0].value - entries(); }

    // A tile with chains has half the rows, and passes their sums through the other half of b.
    INLINE Number *sums() { return b + TILE_VALUES / 2; }
};

// The tile that a block is solving.
struct Tile {
    Staged &staged;
    const int *all_places;
    const u32 *all_links;
    const Stored *all_values;
    // This thread's column of x, as it would lie from place 0 on in each memory.
    Solved *polled;
    u32 shared;
    int first;  // The place of the tile's first row.

    INLINE const Column &column() const { return staged.columns[threadIdx.x % COLUMNS]; }

    // The tile's part of the plan's arrays, and of the values of this thread's item.
    INLINE const int *places() const { return all_places + staged.origins->entry; }
    INLINE const u32 *links() const { return all_links + staged.origins->place; }
    INLINE const Stored *values() const { return all_values + column().first_value; }
    INLINE const Stored *diagonal() const { return all_values + column().first_diagonal; }

    INLINE Shared<Solved> near(int place) const {
        return {pinned(shared + place * u32(COLUMNS * sizeof(Solved)))};
    }
    INLINE Anywhere<Solved> far(int place) const {
        return anywhere(polled + u64(u32(place)) * COLUMNS);
    }

    INLINE Outlet<Solved> outlet(int row) const {
        return {near(first + row), {pinned(far(first + row).address)}};
    }
};

// Up to BATCH entries of a row; a negative place stands for none.
struct Batch {
    int places[BATCH];
    Stored values[BATCH];
};

// total - sum values[i] x[places[i]]. Far entries come first, since a near one may be the last.
INLINE Number subtracted(const Tile &tile, Number total, const Batch &batch) {
    Anywhere<Solved> far[BATCH];
    Shared<Solved> near[BATCH];
    bool is_far[BATCH], is_near[BATCH];
    Number factors[BATCH];
    Solved found[BATCH] = {};
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
        const int place = batch.places[i];
        is_near[i] = place >= tile.first;
        is_far[i] = u32(place) < u32(tile.first);
        far[i] = tile.far(place);
        near[i] = tile.near(place);
        factors[i] = negated(converted<Number>(batch.values[i]));
    }
    wait(far, is_far, found);
    wait(near, is_near, found);
#pragma unroll
    for (int i = 0; i < BATCH; ++i) total = fused(factors[i], converted<Number>(found[i]), total);
    return total;
}

// One lane's share of a row. Batches are counted back from the row's end, so that the entries that
// are solved last all fall into the last one.
struct Share {
    int row, lanes, begin, end, offset;  // `row` counts from the tile's first.
    bool leader;

    INLINE Share(const Tile &tile, Step step) {
        const int slot = threadIdx.x % WARP / COLUMNS, member = slot >> step.log_lanes();
        const bool active = member < step.height();
        row = step.first() + (active ? member : 0);
        lanes = 1 << step.log_lanes();
        offset = slot & (lanes - 1);
        leader = active && offset == 0;
        end = tile.staged.ends[row];
        begin = !active || step.kind() == CHAIN ? end : row ? tile.staged.ends[row - 1] : 0;
    }

    // The batch that `later` more follow.
    INLINE Batch load(const Tile &tile, int later) const {
        const int *const places = pinned_global(tile.places());
        const Stored *const values = pinned_global(tile.values());
        Batch batch;
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
            const int at = end + offset + (i - (later + 1) * BATCH) * lanes;
            batch.places[i] = at >= begin ? places[at] : -1;
            batch.values[i] = at >= begin ? values[at] : Stored{};
        }
        return batch;
    }
};

// A step that a warp has begun: its first loads are under way.
struct Pass {
    Step step;
    Share share;
    Stored pivot;
    int later;  // The batches that follow this one.
    Batch batch;

    INLINE Pass(const Tile &tile, int index)
        : step(tile.staged.steps[index]), share(tile, step), pivot(tile.diagonal()[share.row]) {
        const int own = max(share.end - share.begin - 1, 0) / BATCH >> step.log_lanes();
        later = __any_sync(WHOLE_WARP, own) ? agreed(largest_in_warp(own)) : 0;
        batch = share.load(tile, later);
    }

    // The leader's b, less all batches but the last, which is left in `batch`. Each batch is loaded
    // before the wait for the one before it.
    INLINE Number lead_in(const Tile &tile) {
        const int at = share.row * COLUMNS + threadIdx.x % COLUMNS;
        Number total = share.leader ? tile.staged.b[at] : minus_zero<Number>();
#pragma unroll 1
        while (later--) {
            const Batch next = share.load(tile, later);
            total = subtracted(tile, total, batch);
            batch = next;
        }
        return total;
    }
};

// Independent rows: x[i] = round((b[i] - sum_j a[i, j] x[j]) / a[i, i]).
INLINE void solve_step(const Tile &tile, Pass pass) {
    const Share &share = pass.share;
    const Batch &batch = pass.batch;
    const Number head = pass.lead_in(tile);
    const Divisor<Number> divisor(converted<Number>(pass.pivot));
    const Outlet<Solved> outlet = tile.outlet(share.row);
    if (share.lanes == 1 && !__any_sync(WHOLE_WARP, divisor.extreme())) {
        // The usual case has a copy of the wait, with no branch or shuffle after it.
        const Number total = subtracted(tile, head, batch);
        if (share.leader) outlet.publish(divisor.template divide<true>(total));
    } else {
        const Number total = sum_over_lanes(subtracted(tile, head, batch), share.lanes, COLUMNS);
        if (share.leader) outlet.publish(divisor.divide(total));
    }
}

// Rows of chains: sums[i] = b[i] - sum_j a[i, j] x[j], over the j outside i's chain. It keeps the
// arithmetic's width, so this is no rounding of x.
INLINE void sum_step(const Tile &tile, Pass pass) {
    const Share &share = pass.share;
    const Number head = pass.lead_in(tile);
    const Shared<Number> sum = in_shared(tile.staged.sums() + share.row);
    const Number total = sum_over_lanes(subtracted(tile, head, pass.batch), share.lanes, 1);
    if (share.leader) sum.post(escaped(total));
}

// One lane's row of a chain.
struct Link {
    u32 needs;  // Bit r stands for the chain's row r.
    int head;   // The lane of the chain's row 0.
    const Stored *values;
};

// Row r of a chain is complete after r rounds, and in the next hands its x to the rows below it.
template <bool ORDINARY>
INLINE Number substituted(Number total, const Divisor<Number> &divisor, Link link, int rounds) {
#pragma unroll 2
    for (int round = 0; round < rounds; ++round) {
        const bool needed = link.needs >> round & 1;
        const Number factor = negated(converted<Number>(needed ? *link.values : Stored{}));
        const Solved own = converted<Solved>(divisor.template divide<ORDINARY>(total));
        const Number found = from_lane(converted<Number>(own), (link.head + round) & (WARP - 1));
        if (needed) total = fused(factor, found, total);
        link.values += needed;
    }
    return divisor.template divide<ORDINARY>(total);
}

// Whole chains, a row to a lane: x[i] = round((sums[i] - sum_j a[i, j] x[j]) / a[i, i]), over the j
// inside i's chain. x passes from lane to lane by shuffles.
INLINE void chain_step(const Tile &tile, const Pass &pass) {
    const int lane = threadIdx.x % WARP, row = pass.share.row;
    const bool active = pass.share.leader;
    const u32 needs = active ? tile.links()[row] : 0;
    const int position = 32 - __clz(needs);  // Each row needs the one before it.
    const int rounds = agreed(largest_in_warp(position));
    const Link link = {needs, lane - position,
                       tile.staged.link_values + pass.step.first_link() + sum_below(__popc(needs))};
    const Divisor<Number> divisor(converted<Number>(pass.pivot));
    const bool ordinary = !__any_sync(WHOLE_WARP, divisor.extreme());
    const Outlet<Solved> outlet = tile.outlet(row);
    Number sum[1] = {};
    wait({in_shared(tile.staged.sums() + row)}, {active}, sum);
    const Number value = ordinary ? substituted<true>(sum[0], divisor, link, rounds)
                                  : substituted<false>(sum[0], divisor, link, rounds);
    if (active) outlet.publish(value);
}

// A warp's steps. The block stages b once the loads of each warp's first step are under way, so
// that both make one trip to memory. A warp with no step goes through the motions of the last one.
INLINE void run_steps(const Tile &tile, const Vectors &vectors, OwnRows own) {
    const int count = tile.staged.step_count();
#pragma unroll 1
    for (int index = agreed(threadIdx.x / WARP); index < max(count, WARPS); index += WARPS) {
        const Pass pass(tile, min(index, count - 1));
        if (index < WARPS) {
            vectors.read(tile.staged.b, tile.staged.rows(), own, tile.column());
            __syncthreads();  // b is staged.
        }
        if (index >= count) return;
        if (pass.step.kind() == SOLVE) solve_step(tile, pass);
        else if (pass.step.kind() == SUM) sum_step(tile, pass);
        else chain_step(tile, pass);
        own = OwnRows();  // So that they hold no registers during a step.
    }
}
