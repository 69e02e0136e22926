// result = b - A x with no rounding but the last, where x is the sum of `count` vectors. It is the
// arithmetic of double-double, with as many doubles as a row needs. The primitives are opaque to
// the compiler, which therefore cannot fuse a product with a sum and lose its error.

constexpr int LEVELS = 64;  // As in residual.py.

// The rounded sum, by Knuth's method, replaces `a`. Its error replaces `b`.
INLINE void two_sum(double &a, double &b) {
    const double total = sum(a, b), share = minus(total, a);
    b = sum(minus(a, minus(total, share)), minus(b, share));
    a = total;
}

// Each level holds the rounding errors of the one before it. Inf and NaN stay in the first.
struct ExactSum {
    double levels[LEVELS];
    int depth;

    INLINE explicit ExactSum(double first) : depth(1) { levels[0] = first; }

    INLINE void add(double term) {
#pragma unroll 1
        for (int k = 0; k < depth; ++k) two_sum(levels[k], term);
        if (lies_above(0.0, magnitude(term)) && depth < LEVELS) levels[depth++] = term;
    }

    INLINE void add_product(double a, double b) {
        const double rounded = product(a, b);
        add(rounded);
        add(fused(a, b, negated(rounded)));
    }

    // Levels may cancel, so they are added upwards until none changes the one before it.
    INLINE double rounded() {
        bool changed = true;
#pragma unroll 1
        for (int pass = 0; pass < LEVELS && changed && is_finite(levels[0]); ++pass) {
            changed = false;
#pragma unroll 1
            for (int k = depth - 1; k > 0; --k) {
                const u64 before = bits_of(levels[k - 1]);
                two_sum(levels[k - 1], levels[k]);
                changed |= bits_of(levels[k - 1]) != before;
            }
        }
        return levels[0];
    }
};

// A number is `width` doubles: two if it is complex. A thread takes one double of the result, of
// which there are `size`, and waits for no other.
extern "C" __global__ void __launch_bounds__(THREADS)
    residual(const i64 *indptr, const int *indices, const double *values, const double *parts,
             const double *b, double *result, i64 width, i64 count, i64 size) {
    for_each(size, [&](i64 place) {
        const i64 half = place & (width - 1), row = place >> (width - 1);
        ExactSum total(b[place]);
#pragma unroll 1
        for (i64 part = 0; part < count; ++part) {
#pragma unroll 1
            for (i64 at = indptr[row] * width, end = indptr[row + 1] * width; at < end; ++at) {
                const i64 own = at & (width - 1), column = indices[at >> (width - 1)];
                const double x = parts[part * size + column * width + (own ^ half)];
                total.add_product(own > half ? values[at] : negated(values[at]), x);  // i times i
            }
        }
        result[place] = escaped(total.rounded());
    });
}
