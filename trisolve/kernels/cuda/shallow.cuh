// The solve of a shallow plan, which has no tiles or steps. Its rows are sorted by level, a ticket
// stands for as many as fill a block, and every x is polled in global memory.

// Only resident rows have loads under way, so a third block is worth having wherever it fits.
constexpr bool THREE_FIT = PROCESSOR_THREADS >= 3 * THREADS && (AS_IS || COLUMNS == 1);
constexpr int BLOCKS_ON_A_PROCESSOR = PARTS > 1 ? 1 : THREE_FIT ? 3 : 2;

// A lane's share of a row: BATCH consecutive entries, and then as many after those of its team.
struct Share {
    const int *places;
    const Column &column;  // In shared memory, so that it holds no registers during a poll.
    u32 at;
    int left, stride;

    INLINE void load(Entries<BATCH> &entries) const {
        const int *const own_places = pinned_global(places + at);
        const Stored *const own_values = pinned_global(column.values + at);
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
            if (i < left) entries.places[i] = own_places[i];
            entries.values[i] = i < left ? own_values[i] : Stored{};
        }
    }
    INLINE void advance() { left = max(left - stride, 0), at += stride; }
};

// What the first warp tells the block of a ticket.
struct Notice {
    int first;  // The place of the block's first row; n or more if there is none left.
    Solved *polled;
    Column columns[COLUMNS];
};

INLINE void solve(const Plan &plan, const Systems &systems) {
    // The other warps may still be reading one of these while the first writes the other.
    Notice(&notices)[2] = shared_memory<Notice[2]>();
    const int n = systems.n;
    for (int turn = 0;; turn ^= 1) {
        Notice *const notice = notices + turn;
        const Team team = {LOG_COLUMNS, plan.log_lanes, pinned(threadIdx.x)};
        if (agreed(threadIdx.x / WARP) == 0) {
            const Claim work = systems.claim();
            if (threadIdx.x < COLUMNS)
                notice->columns[threadIdx.x] = systems.column(systems.side(work.group));
            if (threadIdx.x == 0) {
                notice->first = min(work.tile * team.block_rows(), systems.n);
                notice->polled = systems.polled(work.group);
            }
        }
        __syncthreads();  // The notice is written.
        if (notice->first >= n) return;

        // A thread with no row goes through the motions of the last one.
        const Column &column = notice->columns[team.column()];
        const u32 place = min(notice->first + team.row(), n - 1);
        const bool active = notice->first + team.row() < n && (COLUMNS == 1 || column.live);
        const int *const ends = plan.ends + place;
        const u32 row = plan.rows[place], at = (place ? ends[-1] : 0) + team.lane() * BATCH;
        const int left = active ? max(int(*ends - at), 0) : DONE;
        const Stored pivot = pinned_global(column.diagonal)[place];
        Number b[1];
        systems.vectors.read({row}, {active && team.lane() == 0}, column, b);

        const Share share = {plan.places, column, at, left, team.lanes() * BATCH};
        const auto locate = [&](u32 other) {
            return anywhere(notice->polled + (u64(other) * COLUMNS + team.column()));
        };
        const auto finish = [&](Number total) {
            const Divisor<Number> divisor(converted<Number>(pivot));
            const Solved x = converted<Solved>(divisor.divide(total));
            locate(pinned(place)).post(escaped(x));
            systems.vectors.write(row, column, x);
        };
        substitute<BATCH>(team, share, team.lane() ? minus_zero<Number>() : b[0], locate, finish);
    }
}
