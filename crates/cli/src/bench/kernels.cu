// The kernels of `allcomm bench`. After a change, run `cargo xtask codegen ptx`.

// Between two enqueued calls. Thread i takes element i of each block: it notes the last call's result, and changes the
// next call's input.
extern "C" __global__ void step(double* src, size_t src_blocks, const double* dst, size_t dst_blocks, size_t block,
                                double* notes, double change) {
  for (size_t index = 0; index < dst_blocks; index++)
    notes[index * blockDim.x + threadIdx.x] = dst[index * block + threadIdx.x];
  for (size_t index = 0; index < src_blocks; index++) src[index * block + threadIdx.x] += change;
}

// Writes a `Ramp` of values.rs, or with a `count` counts the values that are on it. There is a thread for each.
extern "C" __global__ void ramp(double* values, size_t len, double first, double step, unsigned long long* count) {
  const size_t at = size_t(blockIdx.x) * blockDim.x + threadIdx.x;
  const double value = first + step * at;
  if (!count && at < len) values[at] = value;
  const int right = __syncthreads_count(count && at < len && values[at] == value);
  if (right && threadIdx.x == 0) atomicAdd(count, right);
}
