// The short kernel between two enqueued calls of `allcomm bench`. After a change, run `cargo xtask codegen ptx`.

// Thread i takes element i of each block: it notes the last call's result, and changes the next call's input.
extern "C" __global__ void step(double* src, size_t src_blocks, const double* dst, size_t dst_blocks, size_t block,
                                double* notes, double change) {
  for (size_t index = 0; index < dst_blocks; index++)
    notes[index * blockDim.x + threadIdx.x] = dst[index * block + threadIdx.x];
  for (size_t index = 0; index < src_blocks; index++) src[index * block + threadIdx.x] += change;
}
