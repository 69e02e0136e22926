// What a planned solve is given: the arrays that planner/layout.py describes, and the right-hand
// sides. A block takes a group of COLUMNS of them, which may be of different items of a batch.

// Where a tile begins in each array of the plan.
struct Origin {
    i64 place, step, entry, value;
};
static_assert(sizeof(Origin) == TILE_FIELDS * sizeof(i64), "a row of the table of tiles");

struct Plan {
    const Origin *tiles;
    const u32 *steps;
    const int *rows;
    const u16 *slots;
    const int *ends;
    const u32 *links;
    const int *places;
    i64 tile_count;
    int log_lanes;  // Of every row of a shallow plan.
};

// Column j of an item of the batch.
struct Side {
    i64 item, j;
    bool live;
};

// Each item has k right-hand sides, and all have `count`. The items of x lie one after another.
//
// `scratch` arrives as all ones. It holds the ticket, and a cache line later the x that gets
// polled: for each group, all rows in plan order.
struct Systems {
    Vectors vectors;
    const Stored *values;
    Items value_items, b_items;
    const int *peaks;
    void *scratch;
    i64 diagonal_start, n, k, count;

    // A whole warp takes the block's next ticket.
    INLINE Claim claim() const {
        return Claim(claim_for_warp(static_cast<u64 *>(scratch)),
                     u64(count + COLUMNS - 1) / COLUMNS);
    }

    INLINE Solved *polled(i64 group) const {
        return static_cast<Solved *>(scratch) + (CACHE_LINE / sizeof(Solved) + group * n * COLUMNS);
    }

    // This thread's right-hand side in a group.
    INLINE Side side(i64 group) const {
        const i64 wanted = group * COLUMNS + threadIdx.x % COLUMNS;
        const i64 own = min(wanted, count - 1);
        const i64 item = k == count ? 0 : k == 1 ? own : own / k;
        return {item, own - item * k, wanted < count};
    }

    // It divides nothing, so its loads can go out together with those before it.
    INLINE Column column(Side side) const {
        const auto [item, j, live] = side;
        const Stored *const own_values = values + u64(value_items[item]) / sizeof(Stored);
        return {vectors.start(vectors.b, b_items[item], j),
                vectors.start(vectors.x, item * n * vectors.x.row_stride, j),
                own_values,
                own_values + diagonal_start,
                AS_IS ? 0 : column_shift(peak_of(peaks, j >> vectors.split())),
                live};
    }
};
