// The sentinel protocol: ticket, wait and publish.
//
// An unsolved entry of x holds all ones, a quiet NaN in every format. Value and ready flag are one
// word, so a relaxed store publishes it and a relaxed load sees it whole: nothing else is passed
// between rows, and no fence is needed. Bits are compared at x's own width, because a conversion
// changes those of a NaN. A complex value can tear, so each half is a word of its own.

template <class T> INLINE bool is_nan_exact(T value) { return bits_of(value) == Word<T>(~0ull); }
template <class T> INLINE bool is_nan_exact(Complex<T> value) {
    return is_nan_exact(value.re) || is_nan_exact(value.im);
}

// b can hold the sentinel's bits and arithmetic can carry them through. Without the sign they are
// an ordinary NaN.
template <class T> INLINE T escaped(T value) {
    return is_nan_exact(value) ? reinterpreted<T>(size_of(value)) : value;
}
template <class T> INLINE Complex<T> escaped(Complex<T> value) {
    return {escaped(value.re), escaped(value.im)};
}

template <class T> INLINE T peek(const T *address) {
    return reinterpreted<T>(load_relaxed(reinterpret_cast<const Word<T> *>(address)));
}
template <class T> INLINE Complex<T> peek(const Complex<T> *address) {
    return {peek(&address->re), peek(&address->im)};
}

template <class T> INLINE void post(T *address, T value) {
    store_relaxed(reinterpret_cast<Word<T> *>(address), bits_of(value));
}
template <class T> INLINE void post(Complex<T> *address, Complex<T> value) {
    post(&address->re, value.re);
    post(&address->im, value.im);
}

template <class T> INLINE void unsolve(T *address) {
    post(address, reinterpreted<T>(Word<T>(~0ull)));
}
template <class T> INLINE void unsolve(Complex<T> *address) {
    unsolve(&address->re);
    unsolve(&address->im);
}

// Spinning on global memory slows the producer down, so each look waits longer, up to a cap.
struct Backoff {
    u32 nanoseconds = 16;

    INLINE void pause() {
        __nanosleep(nanoseconds);
        nanoseconds = min(2 * nanoseconds, 128u);
    }
};

// A block's work: one tile of rows, for the right-hand sides from `column` on.
struct Claim {
    i64 tile, column;
};

// Take the next ticket and fill `count` entries of the block's shared x with the sentinel.
//
// Tickets go out in dependency order, and only to blocks that are running, so the earliest
// unfinished tile can always finish. The counter starts as all ones, from x's own memset.
template <class X>
INLINE Claim claim(u64 *ticket, i64 k, int log_columns, Claim *notice, X *near, int count) {
    __syncthreads();  // No warp is still at work on the last tile.
    if (threadIdx.x == 0) {
        const u64 number = atomicAdd(ticket, 1ull) + 1, groups = ((k - 1) >> log_columns) + 1;
        *notice = {i64(number / groups), i64(number % groups << log_columns)};
    }
    for (int at = threadIdx.x; at < count; at += blockDim.x) unsolve(near + at);
    __syncthreads();  // No warp can see a value of the last tile.
    return *notice;
}

// One column of x as a thread sees it: its tile's rows in shared memory, and all rows in global.
template <class X> struct Column {
    X *near, *far;
    int near_stride;
    i64 far_stride;
    int first;
    u32 rows;

    INLINE bool is_near(int place) const { return u32(place) - u32(first) < rows; }

    INLINE X *address(int place) const {
        return is_near(place) ? near + (place - first) * near_stride : far + place * far_stride;
    }

    // Round once, and give every reader the same bits.
    template <class N> INLINE X publish(int place, N value) const {
        const X rounded = escaped(converted<X>(value));
        post(near + (place - first) * near_stride, rounded);
        post(far + place * far_stride, rounded);
        return rounded;
    }

    // Spin until several entries are solved; a negative place is padding and gives zero. No lane of
    // the caller's warp may be needed to solve them.
    template <int N> INLINE void wait(const int (&places)[N], X (&found)[N]) const {
        const X *addresses[N];
#pragma unroll
        for (int i = 0; i < N; ++i) {
            addresses[i] = address(max(places[i], 0));
            found[i] = places[i] < 0 ? X{} : peek(addresses[i]);
        }
        for (Backoff backoff;;) {
            bool waiting = false, distant = false;
#pragma unroll
            for (int i = 0; i < N; ++i) {
                waiting |= is_nan_exact(found[i]);
                distant |= is_nan_exact(found[i]) && !is_near(places[i]);
            }
            if (!waiting) return;
            if (distant) backoff.pause();
#pragma unroll
            for (int i = 0; i < N; ++i)
                if (is_nan_exact(found[i])) found[i] = peek(addresses[i]);
        }
    }
};
