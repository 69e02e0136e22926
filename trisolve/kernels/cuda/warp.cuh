// What the lanes of a warp do together. The whole warp calls each of these.

constexpr int WARP = 32;
constexpr u32 WHOLE_WARP = 0xFFFFFFFFu;

template <class R> INLINE R exchanged(R value, int distance) {
    return __shfl_xor_sync(WHOLE_WARP, value, distance);
}
template <class R> INLINE Complex<R> exchanged(Complex<R> value, int distance) {
    return {exchanged(value.re, distance), exchanged(value.im, distance)};
}

template <class R> INLINE R from_lane(R value, int lane) {
    return __shfl_sync(WHOLE_WARP, value, lane);
}
template <class R> INLINE Complex<R> from_lane(Complex<R> value, int lane) {
    return {from_lane(value.re, lane), from_lane(value.im, lane)};
}

// The sum over each group of `lanes` lanes that lie `stride` apart, in a fixed order. Both are
// powers of two, and the same in every lane.
template <class N> INLINE N sum_over_lanes(N value, int lanes, int stride) {
#pragma unroll
    for (int distance = 1; distance < WARP; distance *= 2) {
        if (distance >= lanes) break;
        value = sum(value, exchanged(value, distance * stride));
    }
    return value;
}

// A value that is the same in every lane, in a form that shows the compiler so. If it cannot tell
// that lanes stay together, it adds a test and a branch to every vote, in the waits too.
INLINE int agreed(int value) { return from_lane(value, 0); }

// The largest among the lanes that lie a multiple of `stride` apart, which is a power of two.
template <class T> INLINE T largest_in_warp(T value, int stride = 1) {
    for (int distance = stride; distance < WARP; distance *= 2)
        value = max(value, exchanged(value, distance));
    return value;
}

// The sum of `value` over the lanes below this one.
INLINE int sum_below(int value) {
    int below = 0;
    for (int distance = 1; distance < WARP; distance *= 2) {
        const int other = exchanged(value, distance);
        if (threadIdx.x & distance) below += other;
        value += other;
    }
    return below;
}
