// Warps hand a value on along `count` entries, by the waits of the solves. As in a solve, every
// other warp is waiting for its own turn meanwhile.
//
// If `far` is null, each block does so by itself, through shared memory. Otherwise each hop goes to
// the next block, through `far`, which is all ones; so all blocks must be resident at once.

template <class Locate> INLINE void hand_on(Locate cell, int turn, int warps, int count) {
    for (int at = turn; at < count; at += warps) {
        double found[1] = {1.0};
        wait({cell(max(at - 1, 0))}, {at > 0}, found);
        if (threadIdx.x % WARP == 0) cell(at).post(found[0]);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) relay(double *far, i64 count) {
    double *const near = shared_memory<double[MOST_HOPS]>();
    for (int at = threadIdx.x; at < count; at += blockDim.x) in_shared(near + at).unsolve();
    __syncthreads();
    const int warp = agreed(threadIdx.x / WARP), warps = blockDim.x / WARP;
    const auto in_far = [=](int at) { return anywhere(far + at); };
    if (far) hand_on(in_far, warp * gridDim.x + blockIdx.x, warps * gridDim.x, count);
    else hand_on([=](int at) { return in_shared(near + at); }, warp, warps, count);
}
