// The four formats and their complex pairs: exact widening, and narrowing with one rounding.
// The host's counterpart is emit.py.

struct Half {
    u16 bits;
};
struct BFloat {
    u16 bits;
};
template <class T> struct Complex {
    T re, im;
};

template <int bytes> struct Unsigned;
template <> struct Unsigned<2> {
    typedef u16 type;
};
template <> struct Unsigned<4> {
    typedef u32 type;
};
template <> struct Unsigned<8> {
    typedef u64 type;
};
template <class T> using Word = typename Unsigned<sizeof(T)>::type;

template <class To, class From> INLINE To reinterpreted(From value) {
    static_assert(sizeof(To) == sizeof(From), "only the type may change");
    To result;
    memcpy(&result, &value, sizeof result);
    return result;
}

template <class T> INLINE Word<T> bits_of(T value) { return reinterpreted<Word<T>>(value); }

// The bits without the sign, which are ordered as magnitudes are, with NaN above Inf.
template <class T> INLINE Word<T> size_of(T value) { return Word<T>(bits_of(value) << 1) >> 1; }

// The bits of a float64 that hold its sign and exponent, and all those of a narrower format.
// Pinned, or the optimiser takes work on them back to 64 bits.
template <class T> INLINE u32 leading_word(T value) {
    return sizeof(T) == 8 ? pinned(u32(u64(bits_of(value)) >> 32)) : bits_of(value);
}

constexpr u32 FLOAT_INF = 0x7F800000u;

// float64 to float32 such that rounding on to 16 bits equals rounding there at once: an inexact
// result takes the neighbour whose last bit is set, and so cannot pass for a tie.
INLINE float round_to_odd(double value) {
    const float nearest = double_to_float(value);
    const u64 wanted = size_of(value), got = size_of(float_to_double(nearest));
    if (got == wanted || got == 0 || size_of(nearest) >= FLOAT_INF) return nearest;
    return reinterpreted<float>((bits_of(nearest) - (got > wanted)) | 1u);
}

template <class T> INLINE void assign(T &to, T from) { to = from; }
INLINE void assign(double &to, float from) { to = float_to_double(from); }
INLINE void assign(float &to, double from) { to = double_to_float(from); }
INLINE void assign(float &to, Half from) { to = half_to_float(from.bits); }
INLINE void assign(float &to, BFloat from) { to = reinterpreted<float>(u32(from.bits) << 16); }

#ifdef ROUNDS_PAIRS
INLINE void assign(Half &to, float from) { to.bits = floats_to_halves(0, from); }
INLINE void assign(BFloat &to, float from) { to.bits = floats_to_bfloats(0, from); }
#else
INLINE void assign(Half &to, float from) { to.bits = float_to_half(from); }
INLINE void assign(BFloat &to, float from) {
    const u32 bits = bits_of(from);
    to.bits = size_of(from) > FLOAT_INF ? 0x7FC0u : (bits + 0x7FFFu + (bits >> 16 & 1u)) >> 16;
}
#endif

template <class To, class From> INLINE To converted(From value);

INLINE void assign(double &to, Half from) { assign(to, converted<float>(from)); }
INLINE void assign(double &to, BFloat from) { assign(to, converted<float>(from)); }
INLINE void assign(Half &to, double from) { assign(to, round_to_odd(from)); }
INLINE void assign(BFloat &to, double from) { assign(to, round_to_odd(from)); }

INLINE void assign(Complex<double> &to, Complex<float> from) {
    to = {float_to_double(from.re), float_to_double(from.im)};
}
INLINE void assign(Complex<float> &to, Complex<double> from) {
    to = {double_to_float(from.re), double_to_float(from.im)};
}

template <class To, class From> INLINE To converted(From value) {
    To result;
    assign(result, value);
    return result;
}
