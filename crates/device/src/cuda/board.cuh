// The state that a rank's kernels share with each other, with other ranks' kernels, and with the host.
//
// A kernel that gives up *closes* its board, and where the ranks share a GPU, all their boards. No block
// starts on a closed board, and the kernel waits for those that are running. So when its stream goes on, and may
// reuse an array, no other rank is in it.

constexpr unsigned MAX_PEERS = 64;
constexpr unsigned CLOSED = 1u << 31;

enum Failure { NONE, MISMATCH, TIMEOUT, OVERLAP, ABORTED };

struct Board {
  unsigned gate;    // CLOSED, and the number of blocks at work
  unsigned holder;  // the call that is under way, or 0
  unsigned failure;
  unsigned shorts;  // the short calls so far: the meetings that carried data
  u64 blamed;
  unsigned met[MAX_PEERS];      // the meetings with each peer that this rank has come to
  unsigned arrived[MAX_PEERS];  // and that the peer has; it writes this, and the header
  u64 headers[MAX_PEERS][2][4];
};

struct Status {
  unsigned aborts, failure, waits;
  u64 awaited, blamed, compared;
  u64 header[4];
  u64 headers[MAX_PEERS][4];
};

struct Guard {
  Board* board;
  unsigned call;
};

// Makes an access volatile, so that it goes to memory that other kernels or the host use at the same time.
template <typename T> __device__ __forceinline__ volatile T& fresh(T& place) { return *(volatile T*)&place; }

// By one thread. The first cause stands.
__device__ inline void close(Board* board, unsigned failure, u64 blamed) {
  if (atomicCAS(&board->failure, NONE, failure) != NONE) return;
  fresh(board->blamed) = blamed;
  __threadfence();
  atomicOr(&board->gate, CLOSED);
}

// By one thread. Replays that the program launches itself may run beside other calls, which would share the scratch.
__device__ __forceinline__ bool holds(const Guard& guard) {
  const unsigned holder = atomicCAS(&guard.board->holder, 0, guard.call);
  if (holder == 0 || holder == guard.call) return true;
  close(guard.board, OVERLAP, 0);
  return false;
}

// Runs `work` on the whole block, unless the board is closed.
template <typename Work> __device__ __forceinline__ void guarded(const Guard& guard, Work work) {
  const bool speaks = guard.board && threadIdx.x == 0;
  const bool is_shut = speaks && (atomicAdd(&guard.board->gate, 1) & CLOSED) | !holds(guard);
  if (!guard.board || !__syncthreads_or(is_shut)) work();
  if (!guard.board) return;
  __syncthreads();
  if (speaks) {
    __threadfence();
    atomicSub(&guard.board->gate, 1);
  }
}

__device__ __forceinline__ u64 thread_index() { return blockIdx.x * (u64)blockDim.x + threadIdx.x; }
__device__ __forceinline__ u64 thread_count() { return gridDim.x * (u64)blockDim.x; }
