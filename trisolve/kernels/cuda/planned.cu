// The planned solve: x[i] = round((b[i] - sum_j a[i, j] x[j]) / a[i, i]). Overwrites x and scratch.
//
// gpu_encode.py describes the plan. `scratch` arrives as all ones; it holds x in plan order, which
// is what gets polled, and the ticket. b and both copies of x are row-major with k columns, of
// which a block takes 2^log_columns at a time. Stored, Solved and Number are the types of the
// values, of x and of the arithmetic.

constexpr int WARPS = THREADS / WARP;

// Where the tile's rows, slices and entries begin.
struct Tile {
    i64 place, slice, entry;
};

struct Slice {
    u32 end, shape;
};

// Shared memory holds this and then the tile's x.
struct Staged {
    Claim notice;
    Slice slices[THREADS];
    int rows[THREADS];
};

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS)
    KERNEL(const Tile *tiles, const Slice *slices, const int *rows, const int *places,
           const Stored *values, const Stored *diagonal, i64 tile_count, const Number *b, Solved *x,
           void *scratch, i64 ticket_word, i64 k, i64 log_width) {
    Solved *const polled = static_cast<Solved *>(scratch);
    u64 *const ticket = static_cast<u64 *>(scratch) + ticket_word;
    Staged *const staged = static_cast<Staged *>(shared_memory());
    Solved *const near = reinterpret_cast<Solved *>(staged + 1);
    const int log_columns = log_width, columns = 1 << log_columns;
    const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    // Neighbouring lanes take neighbouring columns; what is left of the lane number is its slot.
    const int offset = lane & (columns - 1), slot = lane >> log_columns;
    const int log_slots = 5 - log_columns;

    for (;;) {
        const Claim work = claim(ticket, k, log_columns, &staged->notice, near, THREADS * columns);
        if (work.tile >= tile_count) return;
        const Tile tile = tiles[work.tile];
        const u32 row_count = tiles[work.tile + 1].place - tile.place;
        const int slice_count = tiles[work.tile + 1].slice - tile.slice;
        if (threadIdx.x < row_count) staged->rows[threadIdx.x] = rows[tile.place + threadIdx.x];
        if (int(threadIdx.x) < slice_count)
            staged->slices[threadIdx.x] = slices[tile.slice + threadIdx.x];
        __syncthreads();  // The tile's rows and slices are staged.

        const i64 j = work.column + offset;
        const Column<Solved> column = {near + offset,   polled + j, columns, k,
                                       int(tile.place), row_count};

        // With several columns a slice takes up to that many passes of a warp. Pass p of slice s
        // falls to warp (s + p * step) % WARPS, so each warp meets its slices in ascending order.
        const int step = WARPS >> log_columns;
        for (int s = warp & (step - 1); s < slice_count; s += step) {
            const Slice slice = staged->slices[s];
            const int height = slice.shape >> 16 & 0xFF, log_stored = slice.shape >> 24;
            const int log_lanes = min(log_stored, log_slots), lanes = 1 << log_lanes;
            const int pass = (((warp - s) & (WARPS - 1)) << log_columns) / WARPS;
            const int top = pass << (log_slots - log_lanes);
            if (top >= height) continue;

            const int member = top + (slot >> log_lanes), share = slot & (lanes - 1);
            const bool active = member < height && j < k, leader = active && share == 0;
            const int local = (slice.shape & 0xFFFF) + min(member, height - 1);
            const i64 at = staged->rows[local] * k + j;
            const Stored pivot = diagonal[tile.place + local];
            Number total = leader ? b[at] : minus_zero<Number>();

            const u32 begin = s ? staged->slices[s - 1].end : 0;
            const u32 size = active ? slice.end - begin : 0;
            const i64 origin = tile.entry + begin;
            // Where the row's nth entry is stored: the slice's rows take turns, 2^log_stored each.
            const auto entry = [&](u32 nth) {
                const u32 turn = (nth >> log_stored) * height + member;
                return (turn << log_stored) + (nth & ((1u << log_stored) - 1));
            };
            int needs[BATCH];
            Stored factors[BATCH];
            const auto load_batch = [&](u32 nth) {
#pragma unroll
                for (int i = 0; i < BATCH; ++i) {
                    const u32 index = entry(nth + i * lanes);
                    needs[i] = index < size ? places[origin + index] : -1;
                    factors[i] = index < size ? values[origin + index] : Stored{};
                }
            };

            load_batch(share);
            const Divisor<Number> divisor(converted<Number>(pivot));
            for (u32 nth = share;;) {
                Solved found[BATCH];
                column.wait(needs, found);
#pragma unroll
                for (int i = 0; i < BATCH; ++i)
                    total = fused(negated(converted<Number>(factors[i])),
                                  converted<Number>(found[i]), total);
                nth += BATCH * lanes;
                if (entry(nth) >= size) break;
                load_batch(nth);
            }
            total = sum_over_lanes(total, lanes, columns);
            if (leader) x[at] = column.publish(column.first + local, divisor.divide(total));
            __syncwarp();  // No lane spins on the next slice before this one is published.
        }
    }
}
