// The way of a row's b into a planned solve, and of its x into the result.
//
// AS_IS says that both have the type Solved, and that nothing is scaled or conjugated. Otherwise
// their formats are known only at run time, and each number passes through float64.

static_assert(THREADS % COLUMNS == 0, "a thread keeps to its column");

// A right-hand side: a column of an item of the batch. The last group is filled up with some that
// are not `live`, which repeat the last one and write no result.
struct Column {
    const char *b, *x;                // Its first entry in b and in the result.
    const Stored *values, *diagonal;  // Its item's; from the tile's first on, if there are tiles.
    int shift;
    bool live;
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
    INLINE int split() const { return !AS_IS && PARTS == 1 && b.format.is_complex(); }

    // Where column j of b or x begins, in the item that lies so many bytes on.
    INLINE const char *start(const Strided &array, i64 bytes, i64 j) const {
        return array.moved(bytes).address(0, j >> split(), j & split());
    }

    // A column as an array of its own.
    INLINE static Strided from(const char *start, const Strided &array) {
        return {pinned_global(start), array.format, array.row_stride, 0};
    }

    // Some rows of b, scaled and rounded, or zeros where they are not wanted. All loads go out
    // together.
    template <int N>
    INLINE void read(const u32 (&rows)[N], const bool (&wanted)[N], const Column &column,
                     Number (&numbers)[N]) const {
        const Strided own = from(column.b, b);
        if constexpr (AS_IS) {
#pragma unroll
            for (int i = 0; i < N; ++i)
                numbers[i] = converted<Number>(
                    wanted[i] ? fetched<Solved>(own.address(rows[i], 0, 0)) : Solved{});
        } else {
            const char *addresses[N * PARTS];
            bool exists[N * PARTS];
            int shifts[N];
#pragma unroll
            for (int at = 0; at < N * PARTS; ++at) {
                const int i = at / PARTS, part = at % PARTS;
                if (part == 0) shifts[i] = wanted[i] ? row_shift(b_shifts, rows[i]) : 0;
                addresses[at] = own.address(rows[i], 0, part);
                exists[at] = wanted[i] && (part == 0 || b.format.is_complex());
            }
            double parts[N * PARTS];
            fetch_parts(addresses, exists, b.format.component(), parts);
#pragma unroll
            for (int i = 0; i < N; ++i) {
                const Complex<double> value = {parts[i * PARTS], parts[i * PARTS + PARTS - 1]};
                set_rounded(numbers[i], shifted(value, shifts[i] + column.shift, conjugate));
            }
        }
    }

    template <class R> INLINE void put(Strided result, u32 row, R number, int shift) const {
        result.put_part(row, 0, 0, shifted(converted<double>(number), shift));
    }
    template <class R>
    INLINE void put(Strided result, u32 row, Complex<R> number, int shift) const {
        result.put(row, 0, shifted(converted<Complex<double>>(number), shift, conjugate));
    }

    // Scale a row's x back, into the result.
    INLINE void write(u32 row, const Column &column, Solved number) const {
        const Strided result = from(column.x, x);
        if constexpr (AS_IS) stored(result.address(row, 0, 0), number);
        else put(result, row, number, row_shift(x_shifts, row) - column.shift);
    }
};
