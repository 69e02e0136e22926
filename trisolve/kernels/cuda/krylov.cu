// One pass of a Krylov method: its updates, its dot products, and then its work on scalars.
// kernels/cpu/instructions.py describes them. Vectors are Stored, and arithmetic is in Number.
//
// A thread keeps to its own rows, so only a product reads what another thread wrote, in an earlier
// launch. Each block writes its share of the dot products. The block that finishes last adds the
// shares in the order of the blocks, so no sum depends on which one that is, and none ever waits.

struct Instruction {
    int operation, target, a, b, c, count;
};

constexpr int DOTS_AT_ONCE = 4;

struct Scratch {
    Number totals[DOTS_AT_ONCE][WARPS];
    bool is_last;
};

// The vectors' entries in one row. The one that was written last is not read from memory again.
struct Row {
    Stored *first;
    i64 stride;
    int latest = op::ABSENT;
    Stored written = {};

    INLINE Number operator[](int vector) const {
        return converted<Number>(vector == latest ? Stored(written) : first[vector * stride]);
    }
    INLINE void put(int vector, Number value) {
        first[vector * stride] = written = converted<Stored>(value);
        latest = vector;
    }
};

INLINE Number updated(const Instruction &own, Row v, const Number *s) {
    if (own.operation == op::TIMES) return times(v[own.a], v[own.b]);
    Number total = own.a == op::ABSENT ? Number{} : v[own.a];
#pragma unroll 4
    for (int k = 0; k < own.count; ++k) {
        const Number factor = s[own.c + k];
        total = fused(own.operation == op::ADD ? factor : negated(factor), v[own.b + k], total);
    }
    return total;
}

INLINE Number plus_term(Number total, const Instruction &own, Row v) {
    const Number a = v[own.a], b = v[own.b];
    if (own.c == op::ABSENT) return fused(conjugated(a), b, total);
    return fused(conjugated(times(v[own.c], a)), times(v[own.c], b), total);
}

// Whole numbers and flags are kept in the bits of a scalar's real part.
INLINE u64 &word_of(Number *s, int number) { return *reinterpret_cast<u64 *>(s + number); }

// One thread does a pass's work on scalars, and returns the machine's state.
INLINE int conclude(const Instruction *code, const Instruction *end, Number *s, double goal) {
#pragma unroll 1
    for (; code < end; ++code) {
        const auto [operation, target, a, b, c, count] = *code;
        if (operation == op::UNIT) s[target] = from_real(1.0);
        else if (operation == op::PRODUCT) s[target] = times(s[a], s[b]);
        else if (operation == op::NEGATIVE) s[target] = negated(s[a]);
        else if (operation == op::ROOT) s[target] = from_real(square_root(real_part(s[a])));
        else if (operation == op::INNER) {
            Number total = {};
#pragma unroll 2
            for (int k = 0; k < count; ++k) total = fused(conjugated(s[a + k]), s[b + k], total);
            s[target] = total;
        } else if (operation == op::RATIO) {
#pragma unroll 1
            for (int k = 0; k < count; ++k)
                s[target + k] = is_zero(s[b + k]) ? Number{} : over(s[a + k], s[b + k]);
        } else if (operation == op::SUM) {
#pragma unroll 1
            for (int k = 0; k < count; ++k)
                s[target + k] = sum(a == op::ABSENT ? Number{} : s[a + k],
                                    b == op::ABSENT ? Number{} : s[b + k]);
        } else if (operation == op::REQUIRE) {
            if (!lies_above(0.0, real_part(s[a]))) return op::BROKEN;
        } else {
            const double size = real_part(s[a]);
            s[op::HISTORY + word_of(s, op::STEPS)++] = s[a];
            if (!lies_above(goal, size) || !lies_above(size, double(op::CEILING)))
                return op::REPORTED;
        }
    }
    return op::RUNNING;
}

// `partials` has a share for each dot product and block. The ticket starts and ends as zero.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
    run_pass(i64 updates, i64 dots, i64 scalars, i64 end, double goal, const Instruction *code,
             const i64 *indptr, const int *indices, const Stored *values, i64 n, i64 log_lanes,
             Stored *vectors, i64 stride, Number *s, Number *partials, u32 *ticket) {
    if (word_of(s, op::HALTED) != op::RUNNING) return;  // Only a launch's last block writes it.
    Scratch &scratch = shared_memory<Scratch>();
    const bool multiplies = updates < dots && code[updates].operation == op::MULTIPLY;
    int batch = dots;
    do {
        const int count = min(int(scalars) - batch, DOTS_AT_ONCE);
        Number totals[DOTS_AT_ONCE] = {};
        for_each_row(n, [&](i64 row) {
            Row v = {vectors + row, stride};
            if (batch == dots && multiplies) {
                const Stored *const x = vectors + code[updates].a * stride;
                const Number total =
                    RowSums(indptr, n, row, log_lanes).total<Number>([&](Number own, i64 at, int) {
                        return fused(converted<Number>(values[at]),
                                     converted<Number>(x[indices[at]]), own);
                    });
                if (row < n) v.put(code[updates].target, total);
            }
            if (row >= n) return;
#pragma unroll 1
            for (int at = updates + multiplies; at < dots && batch == dots; ++at)
                v.put(code[at].target, updated(code[at], v, s));
#pragma unroll
            for (int k = 0; k < DOTS_AT_ONCE; ++k)
                if (k < count) totals[k] = plus_term(totals[k], code[batch + k], v);
        });
        if (dots == end) return;
        const Number share = over_block(totals, count, scratch.totals,
                                        [](Number a, Number b, int) { return sum(a, b); });
        if (int(threadIdx.x) < count)
            anywhere(partials + (batch - dots + threadIdx.x) * gridDim.x + blockIdx.x).post(share);
    } while ((batch += DOTS_AT_ONCE) < scalars);

    // The barriers and fences put every block's reads and writes before the last block's next ones.
    __syncthreads();  // Its shares are posted.
    if (threadIdx.x == 0) {
        __threadfence();
        scratch.is_last = atomicAdd(ticket, 1u) == gridDim.x - 1;
        __threadfence();
    }
    __syncthreads();  // All warps learn whether it is the last.
    if (!scratch.is_last) return;
    for (int dot = threadIdx.x / WARP; dot < scalars - dots; dot += WARPS) {
        Number total = {};
        for (u32 block = threadIdx.x % WARP; block < gridDim.x; block += WARP)
            total = sum(total, anywhere(partials + i64(dot) * gridDim.x + block).peek());
        total = sum_over_lanes(total, WARP, 1);
        if (threadIdx.x % WARP == 0) s[code[dots + dot].target] = total;
    }
    __syncthreads();  // The dot products are whole.
    if (threadIdx.x == 0) {
        store_relaxed(ticket, 0u);
        word_of(s, op::HALTED) = conclude(code + scalars, code + end, s, goal);
    }
}
