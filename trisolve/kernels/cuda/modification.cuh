// The sums by which a modified factorisation moves its dropped fill onto the diagonal:
//
//   spill[i, k] = sum_j u[k, j] v[j], over the j > k that row i has no place for;
//   the pivot of row i loses share (sum_k l[i, k] spill[i, k] - lost[i]) / v[i].
//
// Each spill has a thread, and is polled at the offset of l[i, k]. For a long row k it is the sum
// over all j > k, which lies at the offset of l[k, k], less the terms that row i keeps. The sums
// are those of _compensation in cpu/incomplete.py, term for term.

struct Modification {
    Rows l;  // Whose values are conjugated for Cholesky.
    const i64 *u_indptr;
    const int *u_indices;
    Number *u, *spills;
    const double *v;     // Null for ones.
    const Number *lost;  // v times the entries of A that have no place; null for zeros.
    double share;
    bool cholesky;

    INLINE double weight(int j) const { return v ? v[j] : 1.0; }
    INLINE i64 in_l(int i) const { return l.indptr[i + 1] - l.indptr[i] - 1; }
    INLINE i64 in_u(int i) const { return u_indptr[i + 1] - u_indptr[i]; }
    INLINE bool has(int i, int j) const {
        return offset_of(j < i ? l.indptr : u_indptr, j < i ? l.indices : u_indices, i, j) != ZERO;
    }
};

// One of those sums for row i, which goes on a term at a time.
struct SideSum {
    enum Kind { NONE, DROPPED, KEPT, WHOLE, COMPENSATION } kind = NONE;
    int i = 0, k = 0;
    i64 at = 0, end = 0;
    Number total = {};
    Term term;          // The next one; null at the end.
    double weight = 0;  // Its second factor, but in a COMPENSATION.

    // The spill (i, k); or for k = i, the whole row's sum, if that row is long enough to be read
    // so.
    INLINE static SideSum spill(const Modification &of, int i, int k) {
        SideSum own = {k == i ? WHOLE : DROPPED, i, k, of.u_indptr[k] + 1, of.u_indptr[k + 1]};
        const i64 entries = of.in_l(i) + of.in_u(i);
        if (k == i && of.in_u(k) <= SEARCH_PAYS * 4) return {};
        if (k != i && of.in_u(k) > SEARCH_PAYS * (entries + 4))
            return {KEPT, i, k, 0, entries, {}, {of.spills + of.l.indptr[k + 1] - 1}, 1.0};
        own.advance(of);
        return own;
    }

    INLINE static SideSum compensation(const Modification &of, int i) {
        const Number start = negated(of.lost ? of.lost[i] : Number{});
        SideSum own = {COMPENSATION, i, i, of.l.indptr[i], of.l.indptr[i + 1] - 1, start};
        own.advance(of);
        return own;
    }

    INLINE void advance(const Modification &of) {
        for (term = {}; !term.first && at < end; ++at) {
            if (kind == COMPENSATION) {
                term = {of.l.value(at), of.spills + at};
            } else if (kind == KEPT) {
                const i64 in_l = of.in_l(i);
                const int j = at < in_l ? of.l.indices[of.l.indptr[i] + at]
                                        : of.u_indices[of.u_indptr[i] + at - in_l];
                const i64 found = j > k ? offset_of(of.u_indptr, of.u_indices, k, j) : ZERO;
                if (found != ZERO) term = {of.u + found}, weight = negated(of.weight(j));
            } else if (kind == WHOLE || !of.has(i, of.u_indices[at])) {
                term = {of.u + at}, weight = of.weight(of.u_indices[at]);
            }
        }
    }

    // Add the next term, if it is there.
    INLINE bool takes_term(const Modification &of) {
        const Number first = term.first ? anywhere(term.first).peek() : Number{};
        const Number second = term.second ? anywhere(term.second).peek() : from_real(weight);
        if (!term.first || is_nan_exact(first) || (term.second && is_nan_exact(second)))
            return false;
        const bool conjugates = kind == COMPENSATION && of.cholesky;
        total = sum(total, times(conjugates ? conjugated(first) : first, second));
        advance(of);
        return true;
    }

    INLINE Number loss(const Modification &of) const {
        return over(times(from_real(of.share), total), from_real(of.weight(i)));
    }
};
