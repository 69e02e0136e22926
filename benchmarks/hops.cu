// Two threads hand a value back and forth along `count` entries, by the sentinel protocol: two
// warps of one block through shared memory if `far` is null, else two blocks through `far`, all
// ones.

extern "C" __global__ void ping_pong(double *far, i64 count, i64 capacity) {
    double *const near = static_cast<double *>(shared_memory());
    for (int at = threadIdx.x; at < capacity; at += blockDim.x) unsolve(near + at);
    __syncthreads();
    if (threadIdx.x % WARP) return;
    double *const x = far ? far : near;
    for (int at = far ? blockIdx.x : threadIdx.x / WARP; at < count; at += 2) {
        double value = 1.0;
        if (at > 0)
            for (Backoff backoff; is_nan_exact(value = peek(x + at - 1));)
                if (far) backoff.pause();
        post(x + at, value);
    }
}
