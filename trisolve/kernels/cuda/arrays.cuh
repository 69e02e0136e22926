// The caller's arrays: reading and writing any dtype through any strides.

// The indices from 0 to `count` that fall to this thread.
template <class Work> INLINE void for_each(i64 count, Work work) {
#pragma unroll 1
    for (i64 at = i64(blockIdx.x) * blockDim.x + threadIdx.x; at < count;
         at += i64(gridDim.x) * blockDim.x)
        work(at);
}

struct Indices {
    const void *array;
    bool wide;

    INLINE i64 operator[](i64 at) const {
        return wide ? static_cast<const i64 *>(array)[at] : static_cast<const int *>(array)[at];
    }
    INLINE void put(i64 at, i64 value) const {
        if (wide) static_cast<i64 *>(const_cast<void *>(array))[at] = value;
        else static_cast<int *>(const_cast<void *>(array))[at] = value;
    }
};

// A NumPy dtype, which the host passes as kind << 8 | size.
struct Format {
    int kind, size;

    INLINE explicit Format(int code) : kind(code >> 8), size(code & 0xFF) {}
    INLINE bool is_complex() const { return kind == 'c'; }
    INLINE Format component() const { return is_complex() ? Format('f' << 8 | size / 2) : *this; }
};

template <class T> INLINE T fetched(const char *address) {
    return *reinterpret_cast<const T *>(address);
}

// The real part that has these bits, exactly; only a 64-bit integer can round.
INLINE double part_of(u64 bits, Format format) {
    const int kind = format.kind, size = format.size, unused = 64 - 8 * size;
    if (kind == 'f')
        return size == 8   ? reinterpreted<double>(bits)
               : size == 4 ? converted<double>(reinterpreted<float>(u32(bits)))
                           : converted<double>(Half{u16(bits)});
    if (kind == 'V') return converted<double>(BFloat{u16(bits)});
    return kind == 'i' ? double(i64(bits << unused) >> unused) : double(bits);
}

// Several real parts, or zeros where they are not wanted. Their loads go out together.
template <int N>
INLINE void fetch_parts(const char *const (&addresses)[N], const bool (&wanted)[N], Format format,
                        double (&parts)[N]) {
    u64 bits[N];
    const auto fetch_as = [&](auto zero) {
#pragma unroll
        for (int i = 0; i < N; ++i)
            bits[i] = wanted[i] ? fetched<decltype(zero)>(addresses[i]) : zero;
    };
    if (format.size == 8) fetch_as(u64());
    else if (format.size == 4) fetch_as(u32());
    else if (format.size == 2) fetch_as(u16());
    else fetch_as((unsigned char)0);
#pragma unroll
    for (int i = 0; i < N; ++i) parts[i] = part_of(bits[i], format);
}

template <class T> INLINE void stored(const char *address, T value) {
    *reinterpret_cast<T *>(const_cast<char *>(address)) = escaped(value);
}

// Strides are in bytes.
struct Strided {
    const void *array;
    Format format;
    i64 row_stride, column_stride;

    INLINE Strided moved(i64 bytes) const {
        return {static_cast<const char *>(array) + bytes, format, row_stride, column_stride};
    }

    // The real part of an entry for `part` 0, and the imaginary part of a complex one for 1.
    INLINE const char *address(i64 i, i64 j, int part) const {
        return static_cast<const char *>(array) + i * row_stride + j * column_stride +
               part * (format.size / 2);
    }

    INLINE double part(i64 i, i64 j, int part) const {
        double found[1];
        fetch_parts({address(i, j, part)}, {true}, format.component(), found);
        return found[0];
    }
    INLINE Complex<double> number(i64 i, i64 j) const {
        return {part(i, j, 0), format.is_complex() ? part(i, j, 1) : 0.0};
    }

    // `to_odd` rounds float32 to odd.
    INLINE void put_part(i64 i, i64 j, int part, double value, bool to_odd = false) const {
        const char *const at = address(i, j, part);
        const int size = format.component().size;
        if (size == 8) stored(at, value);
        else if (size == 4) stored(at, to_odd ? round_to_odd(value) : converted<float>(value));
        else if (format.kind == 'V') stored(at, converted<BFloat>(value));
        else stored(at, converted<Half>(value));
    }
    INLINE void put(i64 i, i64 j, Complex<double> value, bool to_odd = false) const {
        put_part(i, j, 0, value.re, to_odd);
        if (format.is_complex()) put_part(i, j, 1, value.im, to_odd);
    }
};

// Some entries of a row: where the x of each is found, and its value.
template <int N> struct Entries {
    int places[N];
    Stored values[N];
};

// Where each item of a batch begins, in bytes: by one stride, or else by a table.
struct Items {
    i64 stride;
    const i64 *offsets;

    INLINE i64 operator[](i64 item) const { return offsets ? offsets[item] : item * stride; }
};
