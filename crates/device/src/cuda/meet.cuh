// The one kernel that waits for other ranks. It is one block, so all ranks' are resident together.
//
// Each pair of ranks counts its meetings. A rank *arrives* by writing its header and then its count to the peer's board,
// and *waits* until the peer's count on its own board has caught up. A peer is at most one meeting ahead, so there are two
// places for a header, and two for the data of a short call. The counts are on the GPU, so a replay advances them.

// The most bytes that a rank brings to a short call, which is a collective that one meeting runs by itself.
constexpr unsigned SHORT = 64 << 10;
// The bytes kept for a board. The two places for a short call's data follow, and end at Rust's `SCRATCH_START`.
constexpr unsigned BOARD = 8 << 10;
static_assert(sizeof(Board) <= BOARD);

// Polls between two looks at the clock and the host's memory: about 0.1 ms.
constexpr unsigned PATIENCE = 256;
// How long the other peers are given, once one is seen to differ, so that the report can list them all.
constexpr u64 STRAGGLERS_NS = 100000000;
// How long a kernel that has given up waits for a host that doesn't answer. One that runs answers within seconds.
constexpr u64 LONGEST_HOLD_NS = 3600 * 1000000000ull;

// The arguments of a short call. This is `ShortCall` in `kernel.rs`, which describes each field.
struct Payload {
  const char* src;
  char* dst;
  unsigned sent, skip, block, first_sender, senders, element, op;
  bool is_present, folds;
};

// The kernel's arguments. `Meeting` in `kernel.rs` describes each field.
struct Meeting {
  Guard guard;
  Status* status;
  unsigned* done;  // Rust's `ticket_word`: the pinned word to which the ticket is written, or null
  u64 peers, timeout_ns, header[4];
  unsigned ticket, rank, size;
  bool arrives, waits, ends_call, quits, shares_gpu;
  Payload payload;
  Board* boards[MAX_PEERS];
};

__device__ __forceinline__ u64 nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

__device__ __forceinline__ void fence(const Meeting& meeting) {
  if (meeting.shares_gpu) __threadfence();
  else __threadfence_system();
}

// Where `rank` puts its data for the short call that follows `shorts` earlier ones.
__device__ __forceinline__ char* data_of(const Meeting& meeting, unsigned rank, unsigned shorts) {
  return (char*)meeting.boards[rank] + BOARD + shorts % 2 * SHORT;
}

// The threads for which `is_set` holds, among the first 64.
__device__ inline u64 ranks_with(bool is_set) {
  __shared__ u64 ranks;
  __syncthreads();
  if (threadIdx.x == 0) ranks = 0;
  __syncthreads();
  if (is_set) atomicOr(&ranks, 1ull << threadIdx.x);
  __syncthreads();
  return ranks;
}

// Thread i waits for peer i. Returns whether all came with this rank's header, and otherwise closes the board.
__device__ __forceinline__ bool wait(const Meeting& meeting, bool has_peer, unsigned count) {
  Board* board = meeting.guard.board;
  volatile Status* status = meeting.status;
  const unsigned peer = threadIdx.x;
  bool is_missing = has_peer, differs = false, stops = false;
  u64 start = 0, header[4];
  for (unsigned polls = 1;; polls++) {
    if (is_missing && int(fresh(board->arrived[peer]) - count) >= 0) {
      fence(meeting);
      is_missing = false;
#pragma unroll
      for (int i = 0; i < 4; i++) header[i] = fresh(board->headers[peer][count % 2][i]);
#pragma unroll
      for (int i = 0; i < 4; i++) differs |= header[i] != meeting.header[i];
    }
    if (!__syncthreads_or(is_missing)) break;
    if (polls % PATIENCE) continue;
    const u64 missing = ranks_with(is_missing), odd = ranks_with(differs);
    if (threadIdx.x == 0) {
      const u64 now = nanoseconds();
      start = start ? start : now;
      status->waits = unsigned(start);
      status->awaited = missing;
      if (status->aborts) close(board, ABORTED, 0);
      else if (!odd && now - start > meeting.timeout_ns) close(board, TIMEOUT, missing);
      stops = fresh(board->gate) & CLOSED || (odd && now - start > STRAGGLERS_NS);
    }
    if (__syncthreads_or(stops)) break;
  }
  if (start) status->awaited = 0;
  if (!__syncthreads_or(is_missing || differs)) return true;
  const u64 odd = ranks_with(differs), compared = ranks_with(has_peer && !is_missing);
  if (odd && has_peer && !is_missing) {
#pragma unroll
    for (int i = 0; i < 4; i++) status->headers[peer][i] = header[i];
    __threadfence_system();
  }
  __syncthreads();
  if (odd && threadIdx.x == 0) {
    status->compared = compared;
    close(board, MISMATCH, odd);
  }
  return false;
}

// By one thread, once its own board is closed or about to be.
__device__ __forceinline__ void give_up(const Meeting& meeting) {
  Board* board = meeting.guard.board;
  volatile Status* status = meeting.status;
  if (status->failure) return;
  while (!(fresh(board->gate) & CLOSED)) {}
  __threadfence();
  const unsigned failure = fresh(board->failure);
  const u64 blamed = fresh(board->blamed);
  const unsigned sharers = meeting.shares_gpu ? meeting.size : 0;
#pragma unroll 1
  for (unsigned rank = 0; rank < sharers; rank++) close(meeting.boards[rank], failure, blamed);
  // Only blocks that are running are counted, and those wait for nothing.
#pragma unroll 1
  for (unsigned rank = 0; rank < sharers; rank++)
    while (fresh(meeting.boards[rank]->gate) != CLOSED) {}
#pragma unroll
  for (int i = 0; i < 4; i++) status->header[i] = meeting.header[i];
  status->blamed = blamed;
  __threadfence_system();
  status->failure = failure;
  __threadfence_system();
}

// By one thread, after it has given up. The stream must not go on before the host has marked its results as wrong, or has
// ended the process.
__device__ __forceinline__ void hold(const Meeting& meeting) {
  volatile Status* status = meeting.status;
  const u64 start = nanoseconds();
  while (!status->aborts && nanoseconds() - start < LONGEST_HOLD_NS) {}
}

template <typename Rule> __device__ __forceinline__ void fold_short(const Meeting& meeting, unsigned shorts) {
  typedef typename Rule::Stored Stored;
  const Payload& payload = meeting.payload;
#pragma unroll 1
  for (unsigned at = threadIdx.x * sizeof(Stored); at < payload.block; at += blockDim.x * sizeof(Stored)) {
    typename Rule::Wide total;
#pragma unroll 1
    for (unsigned first = 0; first < payload.senders; first += 4) {
      // Four loads are under way at once.
      Stored values[4];
#pragma unroll
      for (unsigned i = 0; i < 4; i++)
        values[i] = *(const Stored*)(data_of(meeting, min(first + i, payload.senders - 1), shorts) + payload.skip + at);
#pragma unroll 1
      for (unsigned rank = first; rank < min(first + 4, payload.senders); rank++) {
        total = rank ? Rule::combine(total, Rule::widen(values[0]), payload.op) : Rule::widen(values[0]);
        values[0] = values[1], values[1] = values[2], values[2] = values[3];
      }
    }
    *(Stored*)(payload.dst + at) = Rule::narrow(total, payload.op, payload.senders);
  }
}

__device__ __forceinline__ void receive(const Meeting& meeting, unsigned shorts) {
  const Payload& payload = meeting.payload;
  if (!payload.folds) {
#pragma unroll 1
    for (unsigned i = 0; i < payload.senders; i++) {
      const char* src = data_of(meeting, payload.first_sender + i, shorts) + payload.skip;
      copy_piece({src, payload.dst + i * payload.block, payload.block});
    }
  } else if (payload.senders) {
    switch (payload.element) {
#define FOLD_SHORT(number, name, ...) case number: return fold_short<__VA_ARGS__>(meeting, shorts);
      FOR_EACH_ELEMENT(FOLD_SHORT)
    }
  }
}

extern "C" __global__ void __launch_bounds__(512) meet(const Meeting meeting) {
  Board* board = meeting.guard.board;
  const unsigned peer = threadIdx.x, shorts = board->shorts;
  const bool has_peer = peer < MAX_PEERS && meeting.peers >> peer & 1;
  const unsigned count = has_peer ? board->met[peer] + meeting.arrives : 0;
  // Check that the board is open, and that no other call holds it.
  if (meeting.quits && threadIdx.x == 0) close(board, ABORTED, 0);
  bool is_well = !__syncthreads_or(threadIdx.x == 0 && (fresh(board->gate) & CLOSED) | !holds(meeting.guard));
  // Arrive: publish a short call's data, and then the header and the count.
  if (is_well && meeting.arrives) {
    copy_piece({meeting.payload.src, data_of(meeting, meeting.rank, shorts), meeting.payload.sent});
    __syncthreads();
    if (has_peer) {
      Board* theirs = meeting.boards[peer];
#pragma unroll
      for (int i = 0; i < 4; i++) fresh(theirs->headers[meeting.rank][count % 2][i]) = meeting.header[i];
      fence(meeting);
      // This makes two stores. `met` is this rank's own record, and `arrived` is the signal that the peer waits for.
      fresh(theirs->arrived[meeting.rank]) = board->met[peer] = count;
    }
  }
  if (!meeting.waits) return;
  // Wait for the peers, and receive a short call's result.
  is_well = is_well && wait(meeting, has_peer, count);
  if (is_well && meeting.payload.is_present) receive(meeting, shorts);
  __syncthreads();
  if (threadIdx.x > 0) return;
  // After a failure, report it, and hold the stream until the host releases it.
  if (!is_well) {
    give_up(meeting);
    hold(meeting);
  }
  board->shorts = shorts + meeting.payload.is_present;
  if (!meeting.ends_call) return;
  board->holder = 0;
  // Write the ticket, even after a failure. The host looks for a failure after it has read the ticket.
  if (meeting.done) {
    __threadfence();
    fresh(*meeting.done) = meeting.ticket;
  }
}
