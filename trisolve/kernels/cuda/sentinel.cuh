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

// A 16-bit entry as a poll finds it. Left in 16 bits, it would be unpacked for every comparison.
template <class T> struct Narrow {
    Extended bits;
};
template <class T> INLINE bool is_nan_exact(Narrow<T> found) { return found.bits == -1; }
template <class To, class T> INLINE void assign(To &to, Narrow<T> found) {
    assign(to, T{u16(found.bits)});
}

// b can hold the sentinel's bits and arithmetic can carry them through. One less in the leading
// word is an ordinary NaN. A minimum gets there in one instruction, with no wait for a comparison.
template <class T> INLINE T escaped(T value) {
    constexpr int REST = sizeof(T) == 8 ? 32 : 0;
    const u64 leading = smaller(leading_word(value), u32(Word<T>(~0ull) >> REST) - 1);
    return reinterpreted<T>(Word<T>(leading << REST | (REST ? u32(bits_of(value)) : 0)));
}
template <class T> INLINE Complex<T> escaped(Complex<T> value) {
    return {escaped(value.re), escaped(value.im)};
}

// An entry's address: a pointer to any memory, or an offset into the block's shared memory.
template <class T, class Address> struct Cell {
    Address address;

    INLINE auto peek() const {
        if constexpr (sizeof(T) == 2) {
            Narrow<T> found;
            load_relaxed(address, found.bits);
            return found;
        } else {
            Word<T> word;
            load_relaxed(address, word);
            return reinterpreted<T>(word);
        }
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
template <class T> using Found = decltype(Shared<T>().peek());

template <class T> INLINE Anywhere<T> anywhere(T *entry) {
    return {reinterpret_cast<char *>(entry)};
}
template <class T> INLINE Shared<T> in_shared(T *entry) { return {shared_offset(entry)}; }

// Where an entry of x goes.
template <class X> struct Outlet {
    Shared<X> near;
    Anywhere<X> far;

    // Round once, and give every reader the same bits: first those of the tile, who are waiting.
    template <class N> INLINE void publish(N value, bool wanted = true) const {
        const X rounded = escaped(converted<X>(value));
        if (!wanted) return;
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

// A word of shared memory that must be all ones before a warp may spin.
struct Gate {
    Shared<u32> word;

    INLINE bool is_closed() const { return word.peek() != ~0u; }
    INLINE void open() const { word.post(~0u); }
};

template <int N, class F> INLINE bool has_unsolved(const F *found) {
    bool unsolved = false;
#pragma unroll
    for (int i = 0; i < N; ++i) unsolved |= is_nan_exact(found[i]);
    return unsolved;
}

// The two waits fill found[i] wherever wanted[i], and the rest of `found` must hold no sentinel.
// The whole warp goes round each loop together, so none of its lanes may be needed to end it.

// The first sleeps, until it has what it wants and each lane's gate is open.
template <class X, int N>
INLINE void wait(const Anywhere<X> (&cells)[N], const bool (&wanted)[N], Found<X> (&found)[N],
                 Gate gate) {
#pragma unroll
    for (int i = 0; i < N; ++i)
        if (wanted[i]) found[i] = cells[i].peek();
    for (Backoff backoff; __any_sync(WHOLE_WARP, has_unsolved<N>(found) | gate.is_closed());) {
        backoff.pause(BRIEF_PAUSE);
#pragma unroll
        for (int i = 0; i < N; ++i)
            if (is_nan_exact(found[i])) found[i] = cells[i].peek();
    }
}

// The second spins, so it belongs behind an open gate. `meanwhile` follows each look, while its
// vote is under way. Only its last call has seen no sentinel.
template <int N, class X, class Work>
INLINE void spin(const Shared<X> *cells, const bool *wanted, Found<X> *found, Work meanwhile) {
    do {
#pragma unroll
        for (int i = 0; i < N; ++i)
            if (wanted[i]) found[i] = cells[i].peek();
        meanwhile();
    } while (__any_sync(WHOLE_WARP, has_unsolved<N>(found)));
}

// A block's work: one tile of rows, for one group of right-hand sides.
struct Claim {
    i64 tile, group;

    Claim() = default;
    INLINE Claim(u64 ticket, u64 groups)
        : tile(groups == 1 ? ticket : ticket / groups), group(ticket - tile * groups) {}
};

// Tickets go out in dependency order, and only to blocks that are running, so the earliest
// unfinished tile can always finish. The counter starts as all ones, from x's own memset.
INLINE u64 next_ticket(u64 *counter) { return atomicAdd(counter, 1ull) + 1; }

// The same for a whole warp.
INLINE i64 claim_for_warp(u64 *counter) {
    return from_lane(threadIdx.x % WARP == 0 ? i64(next_ticket(counter)) : 0, 0);
}

// The whole block fills its shared x with the sentinel. A barrier must follow.
template <class X, int N> INLINE void refill(X (&near)[N]) {
    static_assert(N % THREADS == 0, "each thread refills as many entries");
#pragma unroll
    for (int at = 0; at < N; at += THREADS) in_shared(near + at + threadIdx.x).unsolve();
}

// Take the next ticket for the block, and refill its shared x.
template <class X, int N>
INLINE Claim claim(u64 *counter, u64 groups, Claim &notice, X (&near)[N]) {
    if (threadIdx.x == 0) notice = Claim(next_ticket(counter), groups);
    refill(near);
    __syncthreads();  // No warp can see a value of the last tile.
    return notice;
}

// This comes between a tile's last publish and the next claim.
INLINE void finish_tile() {
    __syncthreads();  // No warp is still at work on the tile.
}
