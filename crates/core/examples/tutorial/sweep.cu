// The kernel of gpu.rs. `cargo xtask codegen ptx` compiles it to sweep.ptx.

// Does what `Block::sweep` does, with a thread for each cell. `*change` must start at zero.
extern "C" __global__ void sweep(size_t rows, size_t columns, const double* old_field,
                                 double* new_field, double* change) {
    const size_t cell = size_t(blockIdx.x) * blockDim.x + threadIdx.x;
    if (cell >= rows * columns) return;
    const size_t row_len = columns + 2;
    const size_t at = (cell / columns + 1) * row_len + cell % columns + 1;
    new_field[at] = (old_field[at - 1] + old_field[at + 1] +
                     old_field[at - row_len] + old_field[at + row_len]) / 4.0;

    // CUDA has no atomic maximum of doubles, but non-negative ones are ordered as their bits are.
    const unsigned long long bits = __double_as_longlong(fabs(new_field[at] - old_field[at]));
    atomicMax((unsigned long long*)change, bits);
}
