// Work on a matrix's values where they lie. The host's counterpart is _backends/cpu/ops.py.

// The map of _data/maps.py. Null sources are the identity.
struct EntryMap {
    Indices sources, starts, members;

    // Duplicates add up in their order, in float32 if `single`.
    INLINE Complex<double> value(const Strided &values, i64 at, bool single) const {
        const i64 source = sources.array ? sources[at] : at;
        if (source >= 0) return values.number(source, 0);
        if (source > FIRST_SUM) return {source == ONE ? 1.0 : 0.0, 0.0};
        const i64 first = starts[FIRST_SUM - source], end = starts[FIRST_SUM - source + 1];
        Complex<double> total = values.number(members[first], 0);
#pragma unroll 1
        for (i64 member = first + 1; member < end; ++member) {
            total = sum(total, values.number(members[member], 0));
            if (single) total = converted<Complex<double>>(converted<Complex<float>>(total));
        }
        return total;
    }
};

// result[i, t] = array[i, sources[t]], row-major, for `size` values of each of `count` items.
extern "C" __global__ void __launch_bounds__(THREADS)
    gather(const void *array, i64 format, i64 stride, i64 item_stride, const i64 *item_offsets,
           i64 count, i64 size, const void *sources, const void *starts, const void *members,
           i64 wide, void *result, i64 result_format) {
    const EntryMap map = {{sources, !!wide}, {starts, !!wide}, {members, !!wide}};
    const Items items = {item_stride, item_offsets};
    const Format taken(result_format);
    for_each(count * size, [&](i64 at) {
        const i64 item = count == 1 ? 0 : at / size;
        const Strided values = {array, Format(format), stride, 0};
        const Strided target = {result, taken, taken.size, 0};
        const bool single = taken.component().size < 8;
        target.put(at, 0, map.value(values.moved(items[item]), at - item * size, single));
    });
}

// Clears found[0] if two integer arrays differ.
extern "C" __global__ void __launch_bounds__(THREADS)
    compare(const void *first, i64 first_stride, const void *second, i64 second_stride, i64 format,
            i64 size, u32 *found) {
    const Strided a = {first, Format(format), first_stride, 0};
    const Strided b = {second, Format(format), second_stride, 0};
    for_each(size, [&](i64 at) {
        if (bits_of(a.part(at, 0, 0)) != bits_of(b.part(at, 0, 0))) store_relaxed(found, 0u);
    });
}

// The bits of the magnitude of the larger finite part.
INLINE u64 finite_size(Complex<double> value) {
    const auto finite = [](u64 size) { return size >> 52 == 2047 ? 0 : size; };
    return max(finite(size_of(value.re)), finite(size_of(value.im)));
}

// Clears found[0] for a zero, found[1] for any other value, found[2] for a finite size that is not
// zero and lies outside a range, and found[3] for an Inf or a NaN.
extern "C" __global__ void __launch_bounds__(THREADS)
    survey(const void *array, i64 format, i64 size, double low, double high, u32 *found) {
    const Strided values = {array, Format(format), Format(format).size, 0};
    u32 seen = 0;
    for_each(size, [&](i64 at) {
        const Complex<double> value = values.number(at, 0);
        const u64 finite = finite_size(value);
        seen |= is_zero(value) ? 1 : 2;
        if (finite && (finite < size_of(low) || finite > size_of(high))) seen |= 4;
        if (max(size_of(value.re), size_of(value.im)) >> 52 == 2047) seen |= 8;
    });
    for (int flag = 0; flag < 4; ++flag)
        if (__any_sync(WHOLE_WARP, seen >> flag & 1) && threadIdx.x % WARP == 0)
            store_relaxed(found + flag, 0u);
}

// weights[i] = minus the exponent of diagonal[i].
extern "C" __global__ void __launch_bounds__(THREADS)
    weigh(const void *diagonal, i64 format, i64 size, short *weights) {
    const Strided values = {diagonal, Format(format), Format(format).size, 0};
    for_each(size, [&](i64 at) {
        const u64 finite = finite_size(values.number(at, 0));
        weights[at] = finite ? -exponent_of(reinterpreted<double>(finite)) : WEIGHTLESS;
    });
}
