// The steps of the planned solve. A step is one pass of a warp; planner/layout.py describes them.
//
// All that a step can do without x comes before its wait, since what follows the wait is on the
// critical path. With several columns, neighbouring lanes take neighbouring columns, and what is
// left of a lane's number is its slot.

constexpr int TILE_ROWS = TILE_VALUES / COLUMNS;

struct Step {
    u32 word;

    INLINE int first() const { return word & 0x3FF; }
    INLINE int height() const { return (word >> 10 & 0x1F) + 1; }
    INLINE int log_lanes() const { return word >> 15 & 0x7; }
    INLINE int kind() const { return word >> 18 & 0x3; }
    INLINE int first_link() const { return word >> 20; }
};

// A tile's size and where its x goes. That waits in shared memory: the steps need every register.
struct Task {
    i64 item, first_column, place;
    int rows, steps;
};

// Shared memory. x and b hold a row's columns side by side.
struct Staged {
    Solved x[TILE_VALUES];
    Number b[TILE_VALUES];
    Stored link_values[COLUMNS == 1 ? TILE_LINKS : 1];
    Stored diagonal[COLUMNS == 1 ? 1 : TILE_ROWS];  // With many columns, there is room for it.
    int ends[TILE_ROWS];
    Step steps[TILE_STEPS];
    Claim notice;
    Task task;

    // A tile with chains has half the rows, and passes their sums through the other half of b.
    INLINE Number *sums() { return b + TILE_VALUES / 2; }
};

// The tile that a block is solving. The plan's arrays are given from where its part of them begins.
struct Tile {
    Staged &staged;
    const int *places;
    const Stored *values, *diagonal;
    const u32 *links;
    // This thread's column of x, as it would lie from place 0 on in each memory.
    Solved *polled;
    u32 shared;
    int first;  // The place of the tile's first row.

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
        begin = !active ? end : row ? tile.staged.ends[row - 1] : 0;
    }

    // The batch that `later` more follow.
    INLINE Batch load(const Tile &tile, int later) const {
        Batch batch;
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
            const int at = end + offset + (i - (later + 1) * BATCH) * lanes;
            batch.places[i] = at >= begin ? tile.places[at] : -1;
            batch.values[i] = at >= begin ? tile.values[at] : Stored{};
        }
        return batch;
    }

    // The leader's b, less all batches but the last, which is left in `batch`. Each batch is loaded
    // before the wait for the one before it.
    INLINE Number lead_in(const Tile &tile, Step step, Batch &batch) const {
        Number total =
            leader ? tile.staged.b[row * COLUMNS + threadIdx.x % COLUMNS] : minus_zero<Number>();
        const int own = max(end - begin - 1, 0) / BATCH >> step.log_lanes();
        int later = __any_sync(WHOLE_WARP, own) ? agreed(largest_in_warp(own)) : 0;
        batch = load(tile, later);
#pragma unroll 1
        while (later--) {
            const Batch next = load(tile, later);
            total = subtracted(tile, total, batch);
            batch = next;
        }
        return total;
    }
};

// Independent rows: x[i] = round((b[i] - sum_j a[i, j] x[j]) / a[i, i]).
INLINE void solve_step(const Tile &tile, Step step) {
    const Share share(tile, step);
    const Stored pivot = COLUMNS == 1 ? tile.diagonal[share.row] : tile.staged.diagonal[share.row];
    Batch batch;
    const Number head = share.lead_in(tile, step, batch);
    const Divisor<Number> divisor(converted<Number>(pivot));
    const Outlet<Solved> outlet = tile.outlet(share.row);
    if (share.lanes == 1 && !__any_sync(WHOLE_WARP, divisor.extreme)) {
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
INLINE void sum_step(const Tile &tile, Step step) {
    const Share share(tile, step);
    Batch batch;
    const Number head = share.lead_in(tile, step, batch);
    const Shared<Number> sum = in_shared(tile.staged.sums() + share.row);
    const Number total = sum_over_lanes(subtracted(tile, head, batch), share.lanes, 1);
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
INLINE void chain_step(const Tile &tile, Step step) {
    const int lane = threadIdx.x % WARP;
    const bool active = lane < step.height();
    const int row = step.first() + (active ? lane : 0);
    const u32 needs = active ? tile.links[row] : 0;
    const int position = 32 - __clz(needs);  // Each row needs the one before it.
    const int rounds = agreed(largest_in_warp(position));
    const Link link = {needs, lane - position,
                       tile.staged.link_values + step.first_link() + sum_below(__popc(needs))};
    const Divisor<Number> divisor(converted<Number>(tile.diagonal[row]));
    const bool ordinary = !__any_sync(WHOLE_WARP, divisor.extreme);
    const Outlet<Solved> outlet = tile.outlet(row);
    Number sum[1] = {};
    wait({in_shared(tile.staged.sums() + row)}, {active}, sum);
    const Number value = ordinary ? substituted<true>(sum[0], divisor, link, rounds)
                                  : substituted<false>(sum[0], divisor, link, rounds);
    if (active) outlet.publish(value);
}
