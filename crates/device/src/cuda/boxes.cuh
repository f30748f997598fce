// Copies between boxes of arrays, whose axes may be in different orders.

constexpr int BOX_AXES = 5;
constexpr unsigned EDGE = 32;  // of the squares in which a box is transposed
constexpr unsigned AT_ONCE = 4;  // words for each thread, so that a block of 256 threads takes a square

struct StridedCopy {
  const char* src;
  char* dst;
  u64 lens[BOX_AXES], src_strides[BOX_AXES], dst_strides[BOX_AXES];
  unsigned word;
  bool transposes;
};

struct StridedCopies {
  Guard guard;
  StridedCopy copies[16];
};

// Moves both addresses along the first AXES axes, to the place that has this number among those.
template <int AXES, typename Index>
__device__ __forceinline__ void seek(const StridedCopy& copy, Index number, const char*& src, char*& dst) {
#pragma unroll
  for (int axis = AXES - 1; axis >= 0; axis--) {
    const Index len = copy.lens[axis];
    if (len == 1) continue;
    const Index index = number % len;
    number /= len;
    src += index * copy.src_strides[axis];
    dst += index * copy.dst_strides[axis];
  }
}

// A thread takes several words at a time, so that enough loads are in flight. Dividing is most of its work, and takes a quarter
// as long with an Index of 32 bits.
template <typename Word, typename Index> __device__ __forceinline__ void copy_each_word(const StridedCopy& copy, u64 words) {
#pragma unroll 1
  for (u64 first = blockIdx.x * (u64)blockDim.x * AT_ONCE + threadIdx.x; first < words; first += thread_count() * AT_ONCE) {
    Word values[AT_ONCE];
    char* places[AT_ONCE];
#pragma unroll
    for (unsigned turn = 0; turn < AT_ONCE; turn++) {
      const char* src = copy.src;
      places[turn] = copy.dst;
      seek<BOX_AXES, Index>(copy, min(first + turn * blockDim.x, words - 1), src, places[turn]);
      values[turn] = *(const Word*)src;
    }
#pragma unroll
    for (unsigned turn = 0; turn < AT_ONCE; turn++)
      if (first + turn * blockDim.x < words) *(Word*)places[turn] = values[turn];
  }
}

// A block for each square, with AT_ONCE of its words for each thread. It reads along the last axis but one, and writes along the last.
template <typename Word, typename Index> __device__ __forceinline__ void transpose_squares(const StridedCopy& copy, uint4* shared) {
  constexpr int ACROSS = BOX_AXES - 2, DOWN = BOX_AXES - 1;
  constexpr unsigned WARPS = EDGE / AT_ONCE;
  // The extra column keeps a column's words in different banks.
  Word (*square)[EDGE + 1] = (Word (*)[EDGE + 1])shared;
  const Index squares_across = (copy.lens[ACROSS] + EDGE - 1) / EDGE, squares_down = (copy.lens[DOWN] + EDGE - 1) / EDGE;
  const u64 squares = copy.lens[0] * copy.lens[1] * copy.lens[2] * squares_across * squares_down;
  const unsigned lane = threadIdx.x % EDGE, warp = threadIdx.x / EDGE;
#pragma unroll 1
  for (u64 next = blockIdx.x; next < squares; next += gridDim.x) {
    const Index number = next;
    const u64 top = number % squares_down * EDGE, left = number / squares_down % squares_across * EDGE;
    const char* src = copy.src + top * copy.src_strides[DOWN] + left * copy.src_strides[ACROSS];
    char* dst = copy.dst + top * copy.dst_strides[DOWN] + left * copy.dst_strides[ACROSS];
    seek<ACROSS, Index>(copy, number / squares_down / squares_across, src, dst);
    const unsigned height = min(copy.lens[DOWN] - top, (u64)EDGE), width = min(copy.lens[ACROSS] - left, (u64)EDGE);
    // A thread outside the square reads a word at its edge, so that no branch comes between the loads.
    src += min(lane, width - 1) * copy.src_strides[ACROSS];
    Word values[AT_ONCE];
#pragma unroll
    for (unsigned turn = 0; turn < AT_ONCE; turn++)
      values[turn] = *(const Word*)(src + min(warp + turn * WARPS, height - 1) * copy.src_strides[DOWN]);
#pragma unroll
    for (unsigned turn = 0; turn < AT_ONCE; turn++) square[warp + turn * WARPS][lane] = values[turn];
    __syncthreads();
#pragma unroll
    for (unsigned turn = 0; turn < AT_ONCE; turn++) {
      const unsigned column = warp + turn * WARPS;
      if (column < width && lane < height)
        *(Word*)(dst + lane * copy.dst_strides[DOWN] + column * copy.dst_strides[ACROSS]) = square[lane][column];
    }
    __syncthreads();
  }
}

template <typename Word> __device__ __forceinline__ void copy_strided_as(const StridedCopy& copy, uint4* shared) {
  const u64 words = copy.lens[0] * copy.lens[1] * copy.lens[2] * copy.lens[3] * copy.lens[4];
  const bool is_short = words >> 32 == 0;
  if (copy.transposes && is_short) transpose_squares<Word, unsigned>(copy, shared);
  else if (copy.transposes) transpose_squares<Word, u64>(copy, shared);
  else if (is_short) copy_each_word<Word, unsigned>(copy, words);
  else copy_each_word<Word, u64>(copy, words);
}

// A row of blocks for each copy.
extern "C" __global__ void copy_strided(const StridedCopies all) {
  __shared__ uint4 shared[EDGE * (EDGE + 1)];
  guarded(all.guard, [&] {
    const StridedCopy copy = all.copies[blockIdx.y];
    switch (copy.word) {
      case 16: return copy_strided_as<uint4>(copy, shared);
      case 8: return copy_strided_as<u64>(copy, shared);
      case 4: return copy_strided_as<unsigned>(copy, shared);
      case 2: return copy_strided_as<unsigned short>(copy, shared);
      default: return copy_strided_as<char>(copy, shared);
    }
  });
}
