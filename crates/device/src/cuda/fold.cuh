// Folds and copies of long arrays.

enum Results : unsigned { SAME, PREFIXES, BLOCKS };  // as in kernel.rs

struct Operands {  // as `Operands` in kernels.rs
  Guard guard;
  const char* sources[64];
  char* destinations[64];
  u64 stride;  // if not 0, source i is sources[0] + i * stride
  u64 bytes;
  u64 vector_bytes;  // this prefix moves 16 bytes at a time
  unsigned source_count, destination_count, op, ranks;
  Results results;  // a row of blocks makes each different result
};

// Folds bytes [begin, end), each thread taking N elements at a time in one access of type Access.
template <typename Rule, int N, typename Access>
__device__ __forceinline__ void fold_range(const Operands& operands, u64 begin, u64 end) {
  union Group { Access access; typename Rule::Stored elements[N]; };
  const unsigned row = blockIdx.y;
  const u64 block = operands.results == BLOCKS ? row * operands.bytes : 0;
  const unsigned source_count = operands.results == PREFIXES ? row + 1 : operands.source_count;
  const unsigned destination_end = operands.results == SAME ? operands.destination_count : row + 1;
  for (u64 at = begin + thread_index() * sizeof(Access); at < end; at += thread_count() * sizeof(Access)) {
    Group group;
    typename Rule::Wide totals[N];
    group.access = *(const Access*)(operands.sources[0] + block + at);
#pragma unroll
    for (int i = 0; i < N; i++) totals[i] = Rule::widen(group.elements[i]);
#pragma unroll 1
    for (unsigned s = 1; s < source_count; s++) {
      const char* source = operands.stride ? operands.sources[0] + s * operands.stride : operands.sources[s];
      group.access = *(const Access*)(source + block + at);
#pragma unroll
      for (int i = 0; i < N; i++)
        totals[i] = Rule::combine(totals[i], Rule::widen(group.elements[i]), operands.op);
    }
#pragma unroll
    for (int i = 0; i < N; i++) group.elements[i] = Rule::narrow(totals[i], operands.op, operands.ranks);
#pragma unroll 1
    for (unsigned d = row; d < destination_end; d++)
      *(Access*)(operands.destinations[d] + at) = group.access;
  }
}

#define FOLD(number, name, ...)                                                               \
  extern "C" __global__ void fold_##name(const Operands operands) {                           \
    typedef __VA_ARGS__ Rule;                                                                 \
    guarded(operands.guard, [&] {                                                             \
      fold_range<Rule, 16 / sizeof(Rule::Stored), uint4>(operands, 0, operands.vector_bytes); \
      fold_range<Rule, 1, Rule::Stored>(operands, operands.vector_bytes, operands.bytes);     \
    });                                                                                       \
  }
FOR_EACH_ELEMENT(FOLD)

struct Piece {
  const char* src;
  char* dst;
  u64 bytes;
};

template <typename Word> __device__ __forceinline__ u64 copy_words(const Piece piece, u64 begin) {
  const u64 end = piece.bytes / sizeof(Word) * sizeof(Word);
#pragma unroll 1
  for (u64 at = begin + thread_index() * sizeof(Word); at < end; at += thread_count() * sizeof(Word))
    *(Word*)(piece.dst + at) = *(const Word*)(piece.src + at);
  return end;
}

// In the widest words that the addresses allow.
__device__ __forceinline__ void copy_piece(const Piece piece) {
  const u64 bits = (u64)piece.src | (u64)piece.dst;
  u64 copied = 0;
  if (bits % 16 == 0) copied = copy_words<uint4>(piece, 0);
  else if (bits % 4 == 0) copied = copy_words<unsigned>(piece, 0);
  copy_words<char>(piece, copied);
}

struct Pieces {
  Guard guard;
  Piece pieces[16];
};

// A row of blocks for each piece.
extern "C" __global__ void copy_pieces(const Pieces all) {
  guarded(all.guard, [&] { copy_piece(all.pieces[blockIdx.y]); });
}
