// The arithmetic of a row, real or complex. It follows lanes.py operation for operation, but for
// the division by an extreme diagonal.

template <class R> INLINE Complex<R> sum(Complex<R> a, Complex<R> b) {
    return {sum(a.re, b.re), sum(a.im, b.im)};
}

template <class R> INLINE Complex<R> negated(Complex<R> a) {
    return {negated(a.re), negated(a.im)};
}

template <class R> INLINE Complex<R> fused(Complex<R> a, Complex<R> x, Complex<R> addend) {
    return {fused(negated(a.im), x.im, fused(a.re, x.re, addend.re)),
            fused(a.im, x.re, fused(a.re, x.im, addend.im))};
}

// The one number that changes no sum, not even the sign of a zero.
template <class N> INLINE N minus_zero() { return negated(N{}); }

template <class R> INLINE bool is_zero(R value) { return size_of(value) == 0; }
template <class R> INLINE bool is_zero(Complex<R> value) {
    return is_zero(value.re) && is_zero(value.im);
}

// An exponent field's last place, and the field of the largest finite numbers.
template <class R> constexpr Word<R> EXPONENT_ONE = Word<R>(1) << (sizeof(R) == 8 ? 52 : 23);
template <class R> constexpr Word<R> EXPONENT_TOP = (sizeof(R) == 8 ? 2046 : 254) * EXPONENT_ONE<R>;

// A division prepared before the wait, so that only a product is left on the critical path.
//
// A diagonal is `extreme` if it or its reciprocal may be no normal number. Then a power of two
// makes them so, and the remainder corrects the quotient. That stands in for div.rn, whose routine
// would take most of the direct kernel's registers.
template <class R> struct Divisor {
    R diagonal, reciprocal;

    Divisor() = default;
    INLINE explicit Divisor(R diagonal) : diagonal(diagonal) {
        reciprocal = inverse(extreme() ? scaled(diagonal) : diagonal);
    }

    INLINE bool extreme() const {
        constexpr int REST = 8 * sizeof(R) - 32;
        constexpr u32 ONE = EXPONENT_ONE<R> >> REST, TOP = EXPONENT_TOP<R> >> REST;
        const u32 size = leading_word(diagonal) & ~0u >> 1;
        return size < ONE || size >= TOP - ONE;
    }

    INLINE R scaled(R value) const {
        const bool tiny = size_of(diagonal) < EXPONENT_ONE<R>;
        return product(value, tiny ? reinterpreted<R>(EXPONENT_TOP<R> - EXPONENT_ONE<R>) : R(0.25));
    }

    // `ORDINARY` leaves out the test, for a caller that has made it.
    template <bool ORDINARY = false> INLINE R divide(R total) const {
        if (ORDINARY || !extreme()) return product(total, reciprocal);
        const R guess = product(scaled(total), reciprocal);
        const R remainder = fused(negated(scaled(diagonal)), guess, scaled(total));
        const bool finite = size_of(remainder) < EXPONENT_TOP<R> + EXPONENT_ONE<R>;
        return finite && !is_zero(remainder) ? fused(remainder, reciprocal, guess) : guess;
    }
};

// A power of two brings a complex diagonal near 1, so that its squared modulus is in range.
template <class R> struct Divisor<Complex<R>> {
    R scale;
    Complex<R> reciprocal;

    Divisor() = default;
    INLINE explicit Divisor(Complex<R> diagonal) {
        const Word<R> larger = max(size_of(diagonal.re), size_of(diagonal.im));
        const Word<R> exponent = larger & ~(EXPONENT_ONE<R> - 1);
        scale =
            reinterpreted<R>(EXPONENT_TOP<R> - min(exponent, EXPONENT_TOP<R> - EXPONENT_ONE<R>));
        const R re = product(diagonal.re, scale), im = product(diagonal.im, scale);
        const R modulus = sum(product(re, re), product(im, im));
        reciprocal = {quotient(re, modulus), quotient(negated(im), modulus)};
    }

    INLINE bool extreme() const { return false; }

    template <bool = false> INLINE Complex<R> divide(Complex<R> total) const {
        const Complex<R> scaled = {product(total.re, scale), product(total.im, scale)};
        return fused(reciprocal, scaled, minus_zero<Complex<R>>());
    }
};
