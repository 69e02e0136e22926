// The terms of a factorisation's sums, and where their factors are polled.

// Sorted rows, and where the value of each of their entries is polled.
struct Rows {
    const i64 *indptr;
    const int *indices;
    Indices offsets;  // Null for the identity.
    Number *polled;

    INLINE Number *value(i64 at) const { return polled + (offsets.array ? offsets[at] : at); }
};

// What is left of a row. It ends with its diagonal.
struct Cursor {
    i64 at, last;

    INLINE Cursor(const Rows &rows, int row)
        : at(rows.indptr[row]), last(rows.indptr[row + 1] - 1) {}

    // Move to the first index that is k or more; k is not above the diagonal's. The steps double
    // and then halve, so that a dense row costs its readers little.
    INLINE int seek(const int *indices, int k) {
        i64 step = 1;
        for (; at + step <= last && indices[at + step - 1] < k; step *= 2) at += step;
        while (step /= 2)
            if (at + step <= last && indices[at + step - 1] < k) at += step;
        return indices[at];
    }
};

// Where the two factors of a term are polled; null for no term.
struct Term {
    Number *first = nullptr, *second = nullptr;
};

// The terms of an entry's sum: the k below `bound` that two rows have in common.
struct Terms {
    Cursor left, right;
    int bound;

    INLINE Term next(const Rows &left_rows, const Rows &right_rows) {
        for (int k = left_rows.indices[left.at]; k < bound;) {
            const int other = right.seek(right_rows.indices, k);
            if (other == k) return {left_rows.value(left.at++), right_rows.value(right.at++)};
            k = other < bound ? left.seek(left_rows.indices, other) : bound;
        }
        return {};
    }
};
