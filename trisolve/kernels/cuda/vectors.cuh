// The way of a tile's rows from b into shared memory, and from there into the result.

// The entries of a tile's b and x that fall to each thread. They are all of one column.
constexpr int OWN = TILE_VALUES / THREADS;
static_assert(THREADS % COLUMNS == 0, "a thread keeps to its column");

// A right-hand side: column j of an item of the batch. The last group is filled up with some that
// are not `live`, which solve for zeros.
struct Column {
    i64 j, b_bytes, x_bytes;          // Where its item begins in b and in the result.
    i64 first_value, first_diagonal;  // Where the tile's begin among the values of all items.
    int peak;
    bool live;
};

// The matrix's rows for a thread's entries; -1 where it has none.
struct OwnRows {
    int rows[OWN];

    INLINE OwnRows() {
#pragma unroll
        for (int &row : rows) row = -1;
    }
    INLINE OwnRows(const int *tile_rows, int count) {
        const int first = threadIdx.x / COLUMNS;
#pragma unroll
        for (int i = 0, at = 0; i < OWN; ++i, at += THREADS / COLUMNS)
            rows[i] = first + at < count ? (tile_rows + first)[at] : -1;
    }
};

template <class R> INLINE void set_rounded(R &number, Complex<double> value) {
    // On the way to 16 bits, float32 is rounded to odd.
    if constexpr (sizeof(R) == 4 && sizeof(Solved) == 2) number = round_to_odd(value.re);
    else number = converted<R>(value.re);
}
template <class R> INLINE void set_rounded(Complex<R> &number, Complex<double> value) {
    number = converted<Complex<R>>(value);
}

// b and the result, with the powers of two that lie between them and the solve.
struct Vectors {
    Strided b, x;
    const short *b_shifts, *x_shifts;
    bool conjugate;

    // A real matrix takes the parts of a complex b as columns, and j counts those.
    INLINE int split() const { return PARTS == 1 && b.format.is_complex(); }

    // Ask for a thread's entries of b as soon as their rows are known.
    INLINE void announce(const OwnRows &own, const Column &column) const {
#pragma unroll
        for (const int row : own.rows)
            if (row >= 0) prefetch(b.address(row, column.j >> split(), 0) + column.b_bytes);
    }

    // Scale and round a thread's entries of b into the tile's. All its loads go out together.
    INLINE void read(Number *tile_b, int rows, const OwnRows &own, const Column &column) const {
        const Strided item = b.moved(column.b_bytes);
        const char *addresses[OWN * PARTS];
        bool wanted[OWN * PARTS];
        int shifts[OWN];
#pragma unroll
        for (int at = 0; at < OWN * PARTS; ++at) {
            const int row = own.rows[at / PARTS], part = at % PARTS;
            if (part == 0) shifts[at / PARTS] = row < 0 ? 0 : row_shift(b_shifts, row);
            addresses[at] = item.address(row, column.j >> split(), part + (column.j & split()));
            wanted[at] = row >= 0 && (part == 0 || b.format.is_complex());
        }
        double parts[OWN * PARTS];
        fetch_parts(addresses, wanted, b.format.component(), parts);
#pragma unroll
        for (int i = 0; i < OWN; ++i) {
            const Complex<double> value = {parts[i * PARTS], parts[i * PARTS + PARTS - 1]};
            const int at = i * THREADS + threadIdx.x, shift = shifts[i] + column_shift(column.peak);
            if (at < rows * COLUMNS) set_rounded(tile_b[at], shifted(value, shift, conjugate));
        }
    }

    template <class R> INLINE void put(Strided item, int row, i64 j, R number, int shift) const {
        item.put_part(row, j >> split(), j & split(), shifted(converted<double>(number), shift));
    }
    template <class R>
    INLINE void put(Strided item, int row, i64 j, Complex<R> number, int shift) const {
        item.put(row, j, shifted(converted<Complex<double>>(number), shift, conjugate));
    }

    // Scale a thread's entries of the tile's x back, into the result.
    INLINE void write(const Solved *tile_x, const OwnRows &own, const Column &column) const {
#pragma unroll
        for (int i = 0; i < OWN; ++i)
            if (const int row = own.rows[i]; row >= 0)
                put(x.moved(column.x_bytes), row, column.j, tile_x[i * THREADS + threadIdx.x],
                    row_shift(x_shifts, row) - column_shift(column.peak));
    }
};
