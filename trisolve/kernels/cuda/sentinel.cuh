// The sentinel protocol: ticket, wait and publish.
//
// An unsolved entry of x holds all ones, a quiet NaN in every format. Value and ready flag are one
// word, so a relaxed store publishes it and a relaxed load sees it whole: nothing else is passed
// between rows, and no fence is needed. Bits are compared at x's own width, because a conversion
// changes those of a NaN. A complex value can tear, so each half is a word of its own.

template <class T> INLINE bool is_nan_exact(T value) { return bits_of(value) == Word<T>(~0ull); }
template <class T> INLINE bool is_nan_exact(Complex<T> value) {
    return is_nan_exact(value.re) | is_nan_exact(value.im);
}

// b can hold the sentinel's bits and arithmetic can carry them through. Without the sign they are
// an ordinary NaN.
template <class T> INLINE T escaped(T value) {
    return is_nan_exact(value) ? reinterpreted<T>(size_of(value)) : value;
}
template <class T> INLINE Complex<T> escaped(Complex<T> value) {
    return {escaped(value.re), escaped(value.im)};
}

// An entry's address: a pointer to any memory, or an offset into the block's shared memory.
template <class T, class Address> struct Cell {
    Address address;

    INLINE T peek() const {
        Word<T> word;
        load_relaxed(address, word);
        return reinterpreted<T>(word);
    }
    INLINE void post(T value) const { store_relaxed(address, bits_of(value)); }
    INLINE void unsolve() const { store_relaxed(address, Word<T>(~0ull)); }
};
template <class T, class Address> struct Cell<Complex<T>, Address> {
    Address address;

    INLINE Cell<T, Address> re() const { return {address}; }
    INLINE Cell<T, Address> im() const { return {address + u32(sizeof(T))}; }
    INLINE Complex<T> peek() const { return {re().peek(), im().peek()}; }
    INLINE void post(Complex<T> value) const { re().post(value.re), im().post(value.im); }
    INLINE void unsolve() const { re().unsolve(), im().unsolve(); }
};
template <class T> using Anywhere = Cell<T, char *>;
template <class T> using Shared = Cell<T, u32>;

template <class T> INLINE Anywhere<T> anywhere(T *entry) {
    return {reinterpret_cast<char *>(entry)};
}
template <class T> INLINE Shared<T> in_shared(T *entry) { return {shared_offset(entry)}; }

// Where an entry of x goes.
template <class X> struct Outlet {
    Shared<X> near;
    Anywhere<X> far;

    // Round once, and give every reader the same bits: first those of the tile, who are waiting.
    template <class N> INLINE void publish(N value) const {
        const X rounded = escaped(converted<X>(value));
        near.post(rounded);
        far.post(rounded);
    }
};

// A warp that finds nothing to do sleeps, a little longer after each look, up to a cap. It must not
// spin instead: a processor does not share its issue slots fairly, and when it is full of spinning
// warps, the one with work can starve.
struct Backoff {
    u32 nanoseconds = 0;

    INLINE void pause(u32 longest) {
        __nanosleep(nanoseconds);
        nanoseconds = min(nanoseconds + 4, longest);
    }
};
[[maybe_unused]] constexpr u32 BRIEF_PAUSE = 128;  // For a wait, whose loop is short.
[[maybe_unused]] constexpr u32 LONG_PAUSE = 2048;  // For kernels that fill the GPU with long loops.

// The two waits fill found[i] wherever wanted[i], and the rest of `found` must hold no sentinel.
// The whole warp goes round each loop together, so none of its lanes may be needed to end it.

template <class X, int N> INLINE bool any_unsolved(const X (&found)[N]) {
    bool unsolved = false;
#pragma unroll
    for (int i = 0; i < N; ++i) unsolved |= is_nan_exact(found[i]);
    return __any_sync(WHOLE_WARP, unsolved);
}

template <class X, int N>
INLINE void wait(const Shared<X> (&cells)[N], const bool (&wanted)[N], X (&found)[N]) {
    do {
#pragma unroll
        for (int i = 0; i < N; ++i)
            if (wanted[i]) found[i] = cells[i].peek();
    } while (any_unsolved(found));
}

template <class X, int N>
INLINE void wait(const Anywhere<X> (&cells)[N], const bool (&wanted)[N], X (&found)[N]) {
#pragma unroll
    for (int i = 0; i < N; ++i)
        if (wanted[i]) found[i] = cells[i].peek();
    for (Backoff backoff; any_unsolved(found);) {
        backoff.pause(BRIEF_PAUSE);
#pragma unroll
        for (int i = 0; i < N; ++i)
            if (is_nan_exact(found[i])) found[i] = cells[i].peek();
    }
}

// A block's work: one tile of rows, for one group of right-hand sides.
struct Claim {
    i64 tile, group;
};

// Take the next ticket and fill the block's shared x with the sentinel.
//
// Tickets go out in dependency order, and only to blocks that are running, so the earliest
// unfinished tile can always finish. The counter starts as all ones, from x's own memset.
template <class X, int N> INLINE Claim claim(u64 *ticket, u64 groups, Claim &notice, X (&near)[N]) {
    static_assert(N % THREADS == 0, "each thread refills as many entries");
    if (threadIdx.x == 0) {
        const u64 number = atomicAdd(ticket, 1ull) + 1;
        notice = {i64(number / groups), i64(number % groups)};
    }
#pragma unroll
    for (int at = 0; at < N; at += THREADS) in_shared(near + at + threadIdx.x).unsolve();
    __syncthreads();  // No warp can see a value of the last tile.
    return notice;
}

// The next ticket for a warp that works on its own, and polls only global memory.
INLINE i64 claim_for_warp(u64 *counter) {
    return from_lane(threadIdx.x % WARP == 0 ? i64(atomicAdd(counter, 1ull) + 1) : 0, 0);
}

// This comes between a tile and the next claim. After it, a thread may still read those entries of
// the shared x that it will itself refill.
INLINE void finish_tile() {
    __syncthreads();  // No warp is still at work on the tile.
}
