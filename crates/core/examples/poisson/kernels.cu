// The kernels of gpu.rs. `cargo xtask codegen ptx` compiles them to kernels.ptx, without fused
// multiply-adds, so that they round as cpu.rs does.
//
// Each kernel works on elements [begin, end) of its fields, whatever the number of blocks.

// The threads in a block. It must equal THREADS in gpu.rs.
constexpr unsigned THREADS = 256;

// A factor: the quotient of two numbers on the GPU, or `value` if `top` is null.
struct Ratio {
    const double *top, *bottom;
    double value;

    // Once the residual is zero, further iterations must change nothing.
    __device__ double get() const { return !top ? value : *bottom == 0.0 ? 0.0 : *top / *bottom; }
};

// Where a dot product goes. `parts` has a place for each block's sum, and then a count of the
// blocks that are done.
struct Sum {
    double *parts, *total;
};

static __device__ size_t thread_index() { return size_t(blockIdx.x) * THREADS + threadIdx.x; }
static __device__ size_t thread_count() { return size_t(gridDim.x) * THREADS; }

// Adds up the threads' sums, first within each warp of 32. Only thread 0 gets the block's total.
static __device__ double block_sum(double sum) {
    __shared__ double warps[THREADS / 32];
    for (unsigned lane = 16; lane > 0; lane /= 2) sum += __shfl_down_sync(~0u, sum, lane);
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = sum;
    __syncthreads();
    for (unsigned warp = 1; warp < THREADS / 32 && threadIdx.x == 0; warp++) sum += warps[warp];
    return sum;
}

// Adds up the sums of all threads. The block that finishes last adds the blocks' parts, because
// atomic additions would come in a different order on every run.
static __device__ void add_up(double sum, Sum into) {
    sum = block_sum(sum);
    bool is_last = false;
    if (threadIdx.x == 0) {
        into.parts[blockIdx.x] = sum;
        __threadfence();
        is_last = atomicInc((unsigned*)(into.parts + gridDim.x), gridDim.x - 1) == gridDim.x - 1;
        __threadfence();
    }
    if (!__syncthreads_or(is_last)) return;
    sum = 0.0;
    for (unsigned block = threadIdx.x; block < gridDim.x; block += THREADS) sum += __ldcg(into.parts + block);
    sum = block_sum(sum);
    if (threadIdx.x == 0) *into.total = sum;
}

// A plane has `rows` rows of length `row`, both with the border.
extern "C" __global__ void apply(size_t begin, size_t end, unsigned rows, unsigned row,
                                 const double* __restrict__ p, double* __restrict__ ap, Sum p_ap) {
    const size_t plane = size_t(rows) * row;
    double sum = 0.0;
    for (size_t at = begin + thread_index(); at < end; at += thread_count()) {
        const size_t i = at % row, j = at / row % rows;
        if (i == 0 || i == row - 1 || j == 0 || j == rows - 1) continue;
        const double around = (p[at - 1] + p[at + 1]) + (p[at - row] + p[at + row]) +
                              (p[at - plane] + p[at + plane]);
        ap[at] = 6.0 * p[at] - around;
        sum += p[at] * ap[at];
    }
    add_up(sum, p_ap);
}

extern "C" __global__ void update_residual(size_t begin, size_t end, Ratio alpha_ratio,
                                           const double* __restrict__ ap, double* __restrict__ r, Sum rr) {
    const double alpha = alpha_ratio.get();
    double sum = 0.0;
    for (size_t at = begin + thread_index(); at < end; at += thread_count()) {
        r[at] -= alpha * ap[at];
        sum += r[at] * r[at];
    }
    add_up(sum, rr);
}

extern "C" __global__ void advance(size_t begin, size_t end, Ratio alpha_ratio, Ratio beta_ratio,
                                   const double* __restrict__ r, double* __restrict__ x, double* __restrict__ p) {
    const double alpha = alpha_ratio.get(), beta = beta_ratio.get();
    for (size_t at = begin + thread_index(); at < end; at += thread_count()) {
        x[at] += alpha * p[at];
        p[at] = r[at] + beta * p[at];
    }
}
