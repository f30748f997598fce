// A kernel for replays.rs. After a change, run `cargo xtask codegen ptx`.

typedef unsigned long long u64;

// One block. It idles for a random time, mostly under 2 us and now and then 0.2 ms, and then mixes each owned cell with its ghost.
extern "C" __global__ void stir(u64* field, u64 len, u64 rank, u64* random) {
  if (threadIdx.x == 0) {
    const u64 bits = (*random = *random * 6364136223846793005ull + 2 * rank + 1) >> 32;
    for (long long end = clock64() + bits % (bits >> 22 ? 4000 : 400000); clock64() < end;) {}
  }
  __syncthreads();
  for (u64 at = threadIdx.x; at < len; at += blockDim.x) field[at] = (field[at] ^ field[len + at] >> 7) * 31 + rank + at;
}
