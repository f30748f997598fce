// The kernels of gpu.rs. `cargo xtask codegen ptx` compiles them to kernels.ptx, without fused
// multiply-adds, so that they round as cpu.rs does.
//
// Each works on elements [begin, end) of its fields, whatever the number of blocks.

// As in gpu.rs. A power of two.
constexpr unsigned THREADS = 256;

static __device__ size_t thread_index() { return size_t(blockIdx.x) * THREADS + threadIdx.x; }
static __device__ size_t thread_count() { return size_t(gridDim.x) * THREADS; }

// Leaves one sum for each block. Atomic additions would come in a different order on every run.
static __device__ void add_up(double sum, double* block_sums) {
    __shared__ double sums[THREADS];
    sums[threadIdx.x] = sum;
    for (unsigned half = THREADS / 2; half > 0; half /= 2) {
        __syncthreads();
        if (threadIdx.x < half) sums[threadIdx.x] += sums[threadIdx.x + half];
    }
    if (threadIdx.x == 0) block_sums[blockIdx.x] = sums[0];
}

// A plane has `rows` rows of length `row`, both with the border.
extern "C" __global__ void apply(size_t begin, size_t end, unsigned rows, unsigned row,
                                 const double* __restrict__ p, double* __restrict__ ap, double* block_sums) {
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
    add_up(sum, block_sums);
}

extern "C" __global__ void update_residual(size_t begin, size_t end, double alpha, const double* __restrict__ ap,
                                           double* __restrict__ r, double* block_sums) {
    double sum = 0.0;
    for (size_t at = begin + thread_index(); at < end; at += thread_count()) {
        r[at] -= alpha * ap[at];
        sum += r[at] * r[at];
    }
    add_up(sum, block_sums);
}

extern "C" __global__ void advance(size_t begin, size_t end, double alpha, double beta, const double* __restrict__ r,
                                   double* __restrict__ x, double* __restrict__ p) {
    for (size_t at = begin + thread_index(); at < end; at += thread_count()) {
        x[at] += alpha * p[at];
        p[at] = r[at] + beta * p[at];
    }
}
