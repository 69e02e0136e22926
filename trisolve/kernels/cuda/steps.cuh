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
    INLINE int first_link() const { return word >> 20; }    // Of a chain.
    INLINE int first_recent() const { return word >> 20; }  // Of any other step.
};

// Shared memory. x and b hold a row's columns side by side.
struct Staged {
    Solved x[TILE_VALUES];
    Number b[TILE_VALUES];
    Stored link_values[LINK_ROOM];
    int ends[TILE_ROWS];
    u32 steps[TILE_STEPS];
    u32 always_open;
    Claim notice;
    Origin origins[2];  // The tile's and the next one's.
    Column columns[COLUMNS];

    // What the tile's look-up found is read from here each time, since steps need every register.
    INLINE const Column &column() const { return columns[threadIdx.x % COLUMNS]; }
    INLINE int rows() const { return origins[1].place - origins[0].place; }
    INLINE int step_count() const { return agreed(origins[1].step - origins[0].step); }
    INLINE int entries() const { return origins[1].entry - origins[0].entry; }
    INLINE int links() const { return origins[1].value - origins[0].value - entries(); }

    // A step that waits no more makes an open gate of its header, which no valid one is.
    INLINE Gate left_by(int step) { return {in_shared(steps + step)}; }

    // A step may spin only behind the gate of the one that lies half the block's warps before it;
    // or of the tile's first, if there is no such step. So of two warps that lie so far apart at
    // most one spins, and none does while the tile's first step waits for another tile.
    INLINE Gate gate(int step, bool spins) {
        return {in_shared(spins ? steps + max(step - WARPS / 2, 0) : &always_open)};
    }

    // A tile with chains has half the rows, and passes their sums through the other half of b.
    INLINE Number *sums() { return b + TILE_VALUES / 2; }
};

// The tile that a block is solving.
struct Tile {
    Staged &staged;
    const int *all_places;
    const u32 *all_links;
    // This thread's column of x, as it would lie from place 0 on in each memory.
    Solved *polled;
    u32 shared;
    int first;  // The place of the tile's first row.

    // The tile's part of the plan's arrays, and of the values of this thread's item.
    INLINE const int *places() const { return all_places + staged.origins->entry; }
    INLINE const u32 *links() const { return all_links + staged.origins->place; }
    INLINE const Stored *values() const { return pinned_global(staged.column().values); }
    INLINE const Stored *diagonal() const { return pinned_global(staged.column().diagonal); }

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
using Batch = Entries<BATCH>;
constexpr int HALF = BATCH / 2;

// A batch's terms of the sum. Far entries are waited for first, since a near one may be the last.
struct Terms {
    Shared<Solved> near[BATCH];
    bool is_near[BATCH];
    Number factors[BATCH];
    Found<Solved> found[BATCH] = {};

    // Sleep until the far entries are there and, if there are near ones, until the gate is open.
    INLINE Terms(const Tile &tile, const Batch &batch, int step) {
        Anywhere<Solved> far[BATCH];
        bool is_far[BATCH], spins = false;
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
            const int place = batch.places[i];
            spins |= is_near[i] = place >= tile.first;
            is_far[i] = u32(place) < u32(tile.first);
            far[i] = tile.far(place);
            near[i] = tile.near(place);
            factors[i] = negated(converted<Number>(batch.values[i]));
        }
        wait(far, is_far, found, tile.staged.gate(step, spins));
    }

    // total - sum values[i] x[places[i]], over N terms whose x is found.
    template <int FIRST, int N> INLINE Number subtracted(Number total) const {
#pragma unroll
        for (int i = FIRST; i < FIRST + N; ++i)
            total = fused(factors[i], converted<Number>(found[i]), total);
        return total;
    }

    // The same after a wait for the near ones, unless no lane has any.
    template <int FIRST, int N> INLINE Number awaited(Number total, bool any_near = true) {
        if (any_near) spin<N>(near + FIRST, is_near + FIRST, found + FIRST, [] {});
        return subtracted<FIRST, N>(total);
    }

    // The second half. Its products fit in the time of a vote, so they follow each look, unless
    // they would hold up the other warps.
    INLINE Number late_half(Number total) {
        if constexpr (PARTS == 1 && (sizeof(Number) == 4 || FAST_FLOAT64)) {
            Number result;
            spin<HALF>(near + HALF, is_near + HALF, found + HALF,
                       [&] { result = subtracted<HALF, HALF>(total); });
            return result;
        }
        return awaited<HALF, HALF>(total);
    }
};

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
        const Stored *const values = tile.values();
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
    int index;
    Step step;
    Share share;
    Stored pivot;
    int later;  // The batches that follow this one.
    Batch batch;

    // A warp with no step goes through the motions of the last one.
    INLINE Pass(const Tile &tile, int index, int count)
        : index(index), step{tile.staged.steps[min(index, count - 1)]}, share(tile, step),
          pivot(tile.diagonal()[share.row]) {
        const int own = max(share.end - share.begin - 1, 0) / BATCH >> step.log_lanes();
        later = __any_sync(WHOLE_WARP, own) ? agreed(largest_in_warp(own)) : 0;
        batch = share.load(tile, later);
    }

    // The leader's b, less all batches but the last, which is left in `batch`. Each batch is loaded
    // before the wait for the one before it.
    INLINE Number lead_in(const Tile &tile) {
        const int at = share.row * COLUMNS + threadIdx.x % COLUMNS;
        Number total = share.leader ? tile.staged.b[at] : minus_zero<Number>();
        if (!later) return total;
#pragma unroll 1
        while (later--) {
            const Batch next = share.load(tile, later);
            total = Terms(tile, batch, index).awaited<0, BATCH>(total);
            batch = next;
        }
        // The loop needs every register, so these are read again.
        step = {tile.staged.steps[index]}, pivot = tile.diagonal()[share.row];
        return total;
    }

    // Whether any lane has one of the first N entries of the batch at or after a row of the tile.
    template <int N> INLINE bool reaches(const Tile &tile, int row) const {
        int latest = batch.places[0];
#pragma unroll
        for (int i = 1; i < N; ++i) latest = max(latest, batch.places[i]);
        return __any_sync(WHOLE_WARP, latest >= tile.first + row);
    }

    INLINE Terms last_terms(const Tile &tile) const {
        const Terms terms(tile, batch, index);
        // The first step has no near entries, and the others take a while to wake.
        if (index == 0) tile.staged.left_by(0).open();
        return terms;
    }

    // Hand `finish` the total less the last batch. Unless its first half needs the layer just
    // before this step's, that half goes ahead, and only the other is left on the critical path.
    // The sum has the same order either way.
    template <class Finish> INLINE void end(const Tile &tile, Number total, Finish finish) const {
        const bool any_near = reaches<BATCH>(tile, 0);
        if (!any_near || reaches<HALF>(tile, step.first_recent()))
            return finish(last_terms(tile).awaited<0, BATCH>(total, any_near));
        const bool any_early = reaches<HALF>(tile, 0);
        Terms terms = last_terms(tile);
        finish(terms.late_half(terms.awaited<0, HALF>(total, any_early)));
    }
};

// Independent rows: x[i] = round((b[i] - sum_j a[i, j] x[j]) / a[i, i]).
INLINE void solve_step(const Tile &tile, Pass pass) {
    const Share &share = pass.share;
    const Number head = pass.lead_in(tile);
    const Divisor<Number> divisor(converted<Number>(pass.pivot));
    const Outlet<Solved> outlet = tile.outlet(share.row);
    const auto row_sum = [&](Number part) { return sum_over_lanes(part, share.lanes, COLUMNS); };
    const auto publish = [&](Number total) {
        outlet.publish(divisor.template divide<true>(total), share.leader);
    };
    // Each case has its own copy of the waits, so that no choice is left for after them.
    if (__any_sync(WHOLE_WARP, divisor.extreme())) {
        const Number total = row_sum(pass.last_terms(tile).awaited<0, BATCH>(head));
        outlet.publish(divisor.divide(total), share.leader);
    } else if (share.lanes == 1) {
        pass.end(tile, head, publish);
    } else {
        pass.end(tile, head, [&](Number part) { publish(row_sum(part)); });
    }
}

// Rows of chains: sums[i] = b[i] - sum_j a[i, j] x[j], over the j outside i's chain. It keeps the
// arithmetic's width, so this is no rounding of x.
INLINE void sum_step(const Tile &tile, Pass pass) {
    const Share &share = pass.share;
    const Number head = pass.lead_in(tile);
    const Shared<Number> sum = in_shared(tile.staged.sums() + share.row);
    pass.end(tile, head, [&](Number part) {
        const Number total = escaped(sum_over_lanes(part, share.lanes, 1));
        if (share.leader) sum.post(total);
    });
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
    const Shared<Number> cell = in_shared(tile.staged.sums() + row);
    Number sum = {};
    const Gate gate = tile.staged.gate(pass.index, true);
    for (Backoff backoff; __any_sync(WHOLE_WARP, gate.is_closed());) backoff.pause(BRIEF_PAUSE);
    spin<1>(&cell, &active, &sum, [] {});
    const Number value = ordinary ? substituted<true>(sum, divisor, link, rounds)
                                  : substituted<false>(sum, divisor, link, rounds);
    outlet.publish(value, active);
}
