// Incomplete Cholesky and LU on any pattern, a thread to each entry (i, j), over k < min(i, j):
//
//   LU:        t = a[i, j] - sum_k l[i, k] u[k, j];        l[i, j] = t / u[j, j], or u[i, j] = t.
//   Cholesky:  t = a[j, i] - sum_k conj(u[k, i]) u[k, j];  u[i, j] = t / u[i, i], or the root of t.
//
// There U is L^T. Each sum runs over ascending k and nothing is fused, so the bits are those of
// cpu/incomplete.py. Stored is the type of A and of the results; Number, that of the arithmetic.
//
// Overwrites the results, and what arrives as all ones: the ticket, the verdict, and the copies
// that get polled. Those are U's entries; for LU, L's too; and if MODIFIED, the spills of
// modification.cuh. With `floors`, a pivot of LU below its row's floor gives way to its substitute,
// and the one thread that reads that substitute negates it.
//
// A ticket is a warp of entries. They come row by row in the order of L's levels, and from left to
// right, so each needs only earlier ones. Whatever an entry comes to, it is published.

// The verdict's words: the least 2 i + (its entries are finite) of a row i that breaks down; the
// least 2^30 (it is U's) + i of a row that leaves Stored's range; and one that is cleared if A may
// not be Hermitian, finite and positive on its diagonal.
enum { BREAKDOWN, OUT_OF_RANGE, DOUBT };

constexpr double ROUNDING = 0x1p-50;  // A pivot this far below its diagonal is rounding error.

// A's values, through the offsets of a FactorMap.
struct Sources {
    const Stored *values;
    Indices offsets;

    INLINE Number operator[](i64 at) const {
        const i64 offset = offsets[at];
        return offset < 0 ? Number{} : converted<Number>(values[offset]);
    }
};

// Cholesky's a[j, i], for U's entry `at`. It has a[j, i] among `below` and a[i, j] among `above`.
// Unless `both` are stored, one of them is zero.
struct Hermitian {
    Sources below, above;
    const i64 *u_indptr;
    bool both;
    double tolerance;

    INLINE Number entry(int i, int j, i64 at, bool &doubt) const {
        const Number value = below[at];
        if (i == j) {
            const double gap = magnitude(minus(value, conjugated(value)));
            doubt = !lies_above(gap, product(tolerance, real_part(value)));
            return from_real(real_part(value));
        }
        const Number mirror = conjugated(above[at]), gap = minus(value, mirror);
        doubt = !is_finite(gap);
        if (!both) return sum(value, mirror);
        if (!is_zero(gap)) {
            const auto root = [&](int k) { return square_root(real_part(below[u_indptr[k]])); };
            doubt = !lies_above(magnitude(gap), product(product(tolerance, root(i)), root(j)));
        }
        return value;
    }
};

// An entry (i, j) of a factor, at an offset there; or the spill that is polled at that offset of L.
struct Entry {
    int i, j;
    i64 at;
    bool is_lower, is_spill;
};

// A factor's positions, and where its results go.
struct Factor {
    const i64 *indptr;
    const int *indices;
    Indices slots;
    Stored *result;

    INLINE void put(i64 at, Stored value) const { result[slots[at]] = value; }
};

struct Factors {
    Factor l, u;
    Indices flip;  // From U's entries to L's. It is null for LU.

    // The entry of row i that is followed by so many more. If MODIFIED, the spills of L's entries
    // come just before U's entries, and the sum of those after them.
    INLINE Entry entry(int i, i64 later) const {
        const i64 in_u = u.indptr[i + 1] - u.indptr[i], last = l.indptr[i + 1] - 1;
        if (MODIFIED && later-- == 0) return {i, i, last, false, true};
        const bool in_l = later >= in_u;
        const bool is_spill = MODIFIED && in_l && later - in_u < last - l.indptr[i];
        if (MODIFIED && in_l && !is_spill) later -= last - l.indptr[i];
        const i64 at = in_l ? last - 1 - (later - in_u) : u.indptr[i + 1] - 1 - later;
        return {i, (in_l ? l.indices : u.indices)[at], at, in_l && !is_spill, is_spill};
    }

    // Write an entry out, and enter what is wrong with it in the verdict.
    INLINE void finish(Entry entry, Number value, u32 *verdict) const {
        const auto [i, j, at, is_lower, is_spill] = entry;
        const Stored result = escaped(converted<Stored>(value));
        if (is_lower) l.put(at, result);
        else u.put(at, result);
        if (flip.array) l.put(flip[at], result);
        else if (i == j) l.put(l.indptr[i + 1] - 1, converted<Stored>(from_real(1.0)));

        const bool finite = is_finite(value);
        if (flip.array ? i == j && !finite : !finite || (i == j && is_zero(value)))
            atomicMin(verdict + BREAKDOWN, 2u * i + finite);
        if (!is_finite(result) || (i == j && is_zero(result)))
            atomicMin(verdict + OUT_OF_RANGE, flip.array ? u32(j) : u32(!is_lower) << 30 | i);
    }
};

// `order` has the rows by place, and `starts` the first entry of each. The rows of c are U's
// columns. The offsets are all `wide` or all not.
extern "C" __global__ void __launch_bounds__(THREADS, PARTS == 1 && !MODIFIED ? 2 : 1)
    factorise(const Stored *values, const i64 *l_indptr, const int *l_indices, const i64 *u_indptr,
              const int *u_indices, const i64 *c_indptr, const int *c_indices, const int *order,
              const i64 *starts, const void *l_sources, const void *u_sources, const void *l_slots,
              const void *u_slots, const void *c_offsets, const void *flip, i64 wide,
              Stored *l_result, Stored *u_result, u64 *ticket, u32 *verdict, Number *u,
              Number *l_polled, Number *spills, const double *floors, double *substitutes,
              double share, const double *v, const Number *lost, i64 n, double one_plus_shift,
              i64 both, double tolerance) {
    const bool cholesky = flip;
    const auto indices = [&](const void *array) { return Indices{array, !!wide}; };
    const Factors factors = {{l_indptr, l_indices, indices(l_slots), l_result},
                             {u_indptr, u_indices, indices(u_slots), u_result},
                             indices(flip)};
    const Rows columns = {c_indptr, c_indices, indices(c_offsets), u};
    // The left factors: L's row i, which for Cholesky is U's column i.
    const Rows rows = {l_indptr, l_indices, indices(cholesky ? c_offsets : nullptr),
                       cholesky ? u : l_polled};
    const Sources below = {values, indices(l_sources)}, above = {values, indices(u_sources)};
    const Hermitian A = {below, above, u_indptr, !!both, tolerance};
    const Modification modification = {rows, u_indptr, u_indices, u,       spills,
                                       v,    lost,     share,     cholesky};

    for (;;) {
        const i64 wanted = claim_for_warp(ticket) * WARP + threadIdx.x % WARP;
        const bool active = wanted < starts[n];
        if (!__any_sync(WHOLE_WARP, active)) return;
        const i64 number = min(wanted, starts[n] - 1);
        const int place = group_of(starts, n, number);
        const Entry entry = factors.entry(order[place], starts[place + 1] - 1 - number);
        const auto [i, j, at, is_lower, is_spill] = entry;

        bool doubt = false;
        Number total = {};
        if (!is_spill)
            total = cholesky ? A.entry(i, j, at, doubt) : is_lower ? below[at] : above[at];
        if (doubt) store_relaxed(verdict + DOUBT, 0u);
        const bool is_pivot = i == j && !is_spill, is_root = cholesky && is_pivot;
        const bool divides = is_lower || (cholesky && !is_pivot && !is_spill);
        if (is_root) total = from_real(product(real_part(total), one_plus_shift));
        const bool has_floor = floors && is_pivot;
        const double least_pivot = has_floor ? floors[i] : product(ROUNDING, magnitude(total));
        Number *const own = (is_spill ? spills : is_lower ? rows.polled : u) + at;
        Number *unseen_pivot = divides ? u + u_indptr[min(i, j)] : nullptr;
        Number pivot = {};
        // Terms are found one ahead, so that no search lies between the last of them and the
        // publish.
        Terms terms = {Cursor(rows, i), Cursor(columns, j), is_spill ? 0 : min(i, j)};
        Term term = terms.next(rows, columns),
             later = term.first ? terms.next(rows, columns) : Term{};
        SideSum side;
        if (active && is_spill) side = SideSum::spill(modification, i, j);
        if (MODIFIED && active && is_pivot) side = SideSum::compensation(modification, i);

        // Entries of one warp may depend on each other, so all its lanes go round one loop.
        Backoff backoff;
        for (bool waiting = active; __any_sync(WHOLE_WARP, waiting);) {
            const bool has_term = waiting && term.first;
            const Number left = has_term ? anywhere(term.first).peek() : Number{};
            const Number right = has_term ? anywhere(term.second).peek() : Number{};
            if (waiting && unseen_pivot) pivot = anywhere(unseen_pivot).peek();
            if (!is_nan_exact(pivot)) unseen_pivot = nullptr;
            const bool moved = has_term && !is_nan_exact(left) && !is_nan_exact(right);
            if (moved) {
                total = minus(total, times(right, cholesky ? conjugated(left) : left));
                term = later;
            }
            const bool side_moved = MODIFIED && side.takes_term(modification);
            const bool ready = waiting && !term.first && !unseen_pivot && !side.term.first;
            if (ready) {
                if (is_spill) total = side.total;
                if (MODIFIED && is_pivot) total = minus(total, side.loss(modification));
                if (divides) total = over(total, pivot);
                if (is_root) {
                    const bool positive = lies_above(least_pivot, real_part(total));
                    total = from_real(square_root(positive ? real_part(total) : -1.0));
                }
                if (has_floor && bits_of(magnitude(total)) < bits_of(least_pivot)) {
                    total = from_real(substitutes[i]);
                    substitutes[i] = negated(real_part(total));
                }
                anywhere(own).post(escaped(total));
                waiting = false;
            }
            if (!__any_sync(WHOLE_WARP, moved || side_moved || ready)) backoff.pause(LONG_PAUSE);
            else backoff = Backoff();
            if (moved && term.first) later = terms.next(rows, columns);
        }
        if (active && !is_spill) factors.finish(entry, total, verdict);
        __syncwarp();  // Else the compiler cannot tell that lanes meet again, and guards each vote.
    }
}
