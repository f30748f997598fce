// The kernels of gpu.rs. `cargo xtask codegen ptx` compiles them to kernels.ptx, without fused
// multiply-adds, so that they round as cpu.rs does.
//
// Each works on elements [begin, end) of its fields, whatever the number of blocks.

// As in gpu.rs. A power of two.
constexpr unsigned THREADS = 256;

static __device__ size_t thread_index() { return size_t(blockIdx.x) * THREADS + threadIdx.x; }
static __device__ size_t thread_count() { return size_t(gridDim.x) * THREADS; }

// `row` is the length of a row, and the number of rows in a plane, with the border.
extern "C" __global__ void stencil(size_t begin, size_t end, unsigned row,
                                   const double* __restrict__ x, double* __restrict__ y) {
    const size_t plane = size_t(row) * row;
    for (size_t at = begin + thread_index(); at < end; at += thread_count()) {
        const size_t i = at % row, j = at / row % row;
        if (i == 0 || i == row - 1 || j == 0 || j == row - 1) continue;
        const double around = (x[at - 1] + x[at + 1]) + (x[at - row] + x[at + row]) +
                              (x[at - plane] + x[at + plane]);
        y[at] = 6.0 * x[at] - around;
    }
}

extern "C" __global__ void axpby(size_t begin, size_t end, double a, const double* __restrict__ x,
                                 double b, double* __restrict__ y) {
    for (size_t at = begin + thread_index(); at < end; at += thread_count()) {
        y[at] = a * x[at] + b * y[at];
    }
}

// Leaves one sum for each block. Atomic additions would come in a different order on every run.
extern "C" __global__ void dot(size_t begin, size_t end, const double* x, const double* y,
                               double* block_sums) {
    __shared__ double sums[THREADS];
    double sum = 0.0;
    for (size_t at = begin + thread_index(); at < end; at += thread_count()) {
        sum += x[at] * y[at];
    }
    sums[threadIdx.x] = sum;
    for (unsigned half = THREADS / 2; half > 0; half /= 2) {
        __syncthreads();
        if (threadIdx.x < half) sums[threadIdx.x] += sums[threadIdx.x + half];
    }
    if (threadIdx.x == 0) block_sums[blockIdx.x] = sums[0];
}
