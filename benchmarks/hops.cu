// Two warps hand a value back and forth along `count` entries, by the waits of the solves: warps of
// one block through shared memory if `far` is null, else two blocks through `far`, all ones.

template <class Locate> INLINE void hand_on(Locate cell, int side, int count) {
    for (int at = side; at < count; at += 2) {
        double found[1] = {1.0};
        wait({cell(max(at - 1, 0))}, {at > 0}, found);
        if (threadIdx.x % WARP == 0) cell(at).post(found[0]);
    }
}

extern "C" __global__ void ping_pong(double *far, i64 count) {
    double *const near = shared_memory<double[MOST_HOPS]>();
    for (int at = threadIdx.x; at < MOST_HOPS; at += blockDim.x) in_shared(near + at).unsolve();
    __syncthreads();
    if (far) hand_on([=](int at) { return anywhere(far + at); }, blockIdx.x, count);
    else hand_on([=](int at) { return in_shared(near + at); }, agreed(threadIdx.x / WARP), count);
}
