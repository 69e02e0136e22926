// Warps hand a value on along `count` entries, by the waits of the solves. As in a solve, every
// other warp is waiting for its own turn meanwhile. Only the first `warps` of a block take part.
//
// If `far` is null, each block does so by itself, through shared memory. Otherwise each hop goes to
// the next block, through `far`, which is all ones; so all blocks must be resident at once.

struct Staged {
    double near[MOST_HOPS];
    u32 always_open;
};

extern "C" __global__ void __launch_bounds__(THREADS) relay(double *far, i64 count, i64 warps) {
    Staged &staged = shared_memory<Staged>();
    double *const near = staged.near;
    const Gate gate = {in_shared(&staged.always_open)};
    for (int at = threadIdx.x; at < count; at += THREADS) in_shared(near + at).unsolve();
    gate.open();
    __syncthreads();
    const int warp = agreed(threadIdx.x / WARP), blocks = far ? gridDim.x : 1;
    if (warp >= warps) return;
    for (int at = far ? warp * blocks + blockIdx.x : warp; at < count; at += warps * blocks) {
        // Through shared memory, a warp sleeps until the hop half a block before its own is made.
        const int awaited = at - (far ? 1 : WARPS / 2);
        double found[1] = {1.0};
        wait({anywhere((far ? far : near) + max(awaited, 0))}, {awaited >= 0}, found, gate);
        const Shared<double> last = in_shared(near + max(at - 1, 0));
        const bool wanted = at > 0;
        if (!far) spin<1>(&last, &wanted, found, [] {});
        if (far) anywhere(far + at).post(found[0]);
        else in_shared(near + at).post(found[0]);
    }
}
