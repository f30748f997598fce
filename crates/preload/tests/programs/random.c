/* A random MPI program: random SEED CALLS [gpu]
 *
 * It prints a hash of every buffer, gaps included, and of every status. With `gpu` each buffer is on a GPU or not by chance,
 * and the hashes must be those of the run without.
 */

#include <dlfcn.h>
#include <mpi.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#define EXPECT(claim) expect((claim), #claim, __LINE__)

static void expect(bool holds, const char *claim, int line) {
    if (!holds) {
        fprintf(stderr, "line %d: not %s\n", line, claim);
        MPI_Abort(MPI_COMM_WORLD, 9);
    }
}

/* Calls the CUDA driver's function of that name, whose parameters have those `types`. */
#define DRIVER(name, types, ...) EXPECT(((int(*) types)dlsym(driver, name))(__VA_ARGS__) == 0)

enum { MAX_RANKS = 16, INT = sizeof(int) };

/* This is NULL without a GPU. */
static void *driver;
static MPI_Comm comm;
static int rank, size;
/* The number of collectives so far, which the layer's statistics must match. */
static int collectives;

/* ---- Random choices ---- */

/* All ranks make the same choices with `shared`, and each its own with `own`. */
static uint64_t shared, own;

/* Returns a number below `limit`, from Knuth's linear congruential generator. */
static int pick(uint64_t *state, int limit) {
    *state = *state * 6364136223846793005u + 1442695040888963407u;
    return (*state >> 33) % limit;
}

static int length(void) {
    static const int limits[] = {3, 8, 30, 600, 5000, 40000};
    return pick(&shared, limits[pick(&shared, 6)]);
}

/* ---- The buffers and types of the call in progress ---- */

typedef struct {
    int *host;
    /* MPI gets this, which is `host` or its copy on the GPU. */
    int *passed;
    /* So many integers are hashed after the call. */
    int count;
} Buffer;

static Buffer buffers[8];
static int buffer_count;
static MPI_Datatype types[4 * MAX_RANKS];
static int type_count;

/* Returns `count` integers with random values. One more follows, which no call may write. */
static int *buffer(int count) {
    size_t bytes = (count + 1) * INT;
    int *host = malloc(bytes);
    int *passed = host;
    int first = pick(&own, 50);
    for (int i = 0; i <= count; i++) host[i] = (first + i * 7) % 23;
    bool may_be_on_gpu = pick(&own, 4) != 0;
    if (may_be_on_gpu && driver) {
        DRIVER("cuMemAlloc_v2", (int **, size_t), &passed, bytes);
        DRIVER("cuMemcpyHtoD_v2", (void *, void *, size_t), passed, host, bytes);
    }
    buffers[buffer_count++] = (Buffer){host, passed, count + 1};
    return passed;
}

/* Commits a type, which is freed after the call. */
static MPI_Datatype keep(MPI_Datatype type) {
    MPI_Type_commit(&type);
    types[type_count++] = type;
    return type;
}

/* Frees the call's buffers and types, and returns `hash` with the buffers' values mixed in. */
static uint64_t hash_and_free(uint64_t hash) {
    for (Buffer *used = buffers; used < buffers + buffer_count; used++) {
        if (used->passed != used->host) {
            DRIVER("cuMemcpyDtoH_v2", (void *, void *, size_t), used->host, used->passed, used->count * INT);
            DRIVER("cuMemFree_v2", (void *), used->passed);
        }
        for (int i = 0; i < used->count; i++) hash = (hash ^ (uint64_t)used->host[i]) * 0x100000001b3u + 1;
        free(used->host);
    }
    buffer_count = 0;
    while (type_count > 0) MPI_Type_free(&types[--type_count]);
    return hash;
}

/* A way to hold some integers: `count` elements of `type`, in a buffer of `span` integers. */
typedef struct {
    int count, span;
    MPI_Datatype type;
} Shape;

static Shape plain_shape(int n) {
    return (Shape){n, n, MPI_INT};
}

/* Makes a shape of `count` elements of `type`, each stretched over `extent` integers. */
static Shape stretched(MPI_Datatype type, int count, int extent) {
    MPI_Datatype resized;
    MPI_Type_create_resized(type, 0, extent * INT, &resized);
    MPI_Type_free(&type);
    return (Shape){count, count * extent, keep(resized)};
}

/* Picks a shape for `n` integers. Half of them are plain. */
static Shape shape(int n) {
    enum { CONTIGUOUS = 1, VECTOR, INDEXED, DUPLICATE, SUBARRAY, STRUCT, DARRAY, INDEXED_BLOCK, WAYS = 16 };
    if (n < 2) return plain_shape(n);
    MPI_Datatype type;
    int half = n / 2;
    int rest = n - half;
    int with_gaps = 2 * n + 2;
    switch (pick(&own, WAYS)) {
    case CONTIGUOUS:
        MPI_Type_contiguous(n, MPI_INT, &type);
        return stretched(type, 1, n);
    case VECTOR:
        MPI_Type_vector(n, 1, 2, MPI_INT, &type);
        return stretched(type, 1, with_gaps);
    case INDEXED:
        MPI_Type_indexed(2, (int[]){half, rest}, (int[]){rest, 0}, MPI_INT, &type);
        return stretched(type, 1, n);
    case DUPLICATE:
        MPI_Type_dup(MPI_INT, &type);
        return stretched(type, n, 2);
    case SUBARRAY: {
        int rows = n % 2 ? 1 : 2;
        int columns = n / rows;
        int order = n % 3 ? MPI_ORDER_C : MPI_ORDER_FORTRAN;
        MPI_Type_create_subarray(2, (int[]){3, columns + 1}, (int[]){rows, columns}, (int[]){1, 1}, order, MPI_INT, &type);
        return stretched(type, 1, 3 * (columns + 1));
    }
    case STRUCT: {
        MPI_Datatype backwards;
        MPI_Aint middle = 2 * rest * INT;
        MPI_Type_create_hvector(rest, 1, -2 * INT, MPI_INT, &backwards);
        MPI_Type_create_struct(2, (int[]){1, half}, (MPI_Aint[]){middle, middle + INT}, (MPI_Datatype[]){backwards, MPI_INT}, &type);
        MPI_Type_free(&backwards);
        return stretched(type, 1, with_gaps);
    }
    case DARRAY: {
        int distributions[] = {MPI_DISTRIBUTE_BLOCK, MPI_DISTRIBUTE_CYCLIC};
        int arguments[] = {MPI_DISTRIBUTE_DFLT_DARG, n % 2 ? 1 : 2};
        MPI_Type_create_darray(4, 2, 2, (int[]){2, 2 * n}, distributions, arguments, (int[]){2, 2}, MPI_ORDER_C, MPI_INT, &type);
        return stretched(type, 1, 4 * n);
    }
    case INDEXED_BLOCK: {
        int *offsets = malloc(n * INT);
        for (int i = 0; i < n; i++) offsets[i] = 2 * i + (i % 3 == 0);
        MPI_Type_create_indexed_block(n, 1, offsets, MPI_INT, &type);
        free(offsets);
        return stretched(type, 1, with_gaps);
    }
    default:
        return plain_shape(n);
    }
}

/* A buffer with a block of its own length for each rank. */
typedef struct {
    int counts[MAX_RANKS], offsets[MAX_RANKS];
    int *data;
    MPI_Datatype type;
    /* The integers from one element to the next. */
    int extent;
} Parts;

/* Makes blocks in reverse order and with gaps. That of rank `i` has the length `lengths[i * stride]`. */
static Parts parts(const int *lengths, int stride) {
    Parts made = {.type = MPI_INT, .extent = 1};
    if (pick(&own, 5) == 0) {
        made.extent = 2;
        MPI_Type_create_resized(MPI_INT, 0, made.extent * INT, &made.type);
        made.type = keep(made.type);
    }
    int end = 0;
    for (int i = size - 1; i >= 0; i--) {
        made.counts[i] = lengths[i * stride];
        made.offsets[i] = end;
        end += made.counts[i] + i % 2;
    }
    made.data = buffer(end * made.extent);
    return made;
}

/* ---- Completing requests ---- */

typedef enum { WAITALL, TESTALL, WAIT, TEST, WAITANY, TESTANY, WAITSOME, TESTSOME, GET_STATUS, COMPLETIONS } Completion;

/* Makes one call that completes any of `count` requests, of which so many are `left`, and returns how many it has completed.
 * `statuses` has room for two, or is ignored. If request 0 is among them, `first` is set to the index of its status. */
static int complete_some(Completion way, int count, int left, MPI_Request *requests, MPI_Status *statuses, int *first) {
    MPI_Status *status = statuses == MPI_STATUSES_IGNORE ? MPI_STATUS_IGNORE : statuses;
    int indices[2] = {left - 1};
    int done = 1;
    switch (way) {
    case GET_STATUS:
        for (int is_over = 0; !is_over;) MPI_Request_get_status(requests[indices[0]], &is_over, status);
        MPI_Wait(&requests[indices[0]], status);
        break;
    case WAIT: MPI_Wait(&requests[indices[0]], status); break;
    case TEST: MPI_Test(&requests[indices[0]], &done, status); break;
    case WAITANY: MPI_Waitany(count, requests, indices, status); break;
    case TESTANY: MPI_Testany(count, requests, indices, &done, status); break;
    case WAITSOME: MPI_Waitsome(count, requests, &done, indices, statuses); break;
    default: MPI_Testsome(count, requests, &done, indices, statuses);
    }
    for (int i = 0; i < done; i++) {
        if (indices[i] == 0) *first = i;
    }
    return done;
}

/* Completes one or two requests, in any of the ways. If `first_status` is not NULL, it gets that of request 0. */
static void finish(int count, MPI_Request *requests, MPI_Status *first_status) {
    Completion way = pick(&own, COMPLETIONS);
    bool ignores_statuses = !first_status && pick(&own, 2);
    MPI_Status room[2];
    MPI_Status *statuses = ignores_statuses ? MPI_STATUSES_IGNORE : room;
    if (way == WAITALL || way == TESTALL) {
        if (way == WAITALL) MPI_Waitall(count, requests, statuses);
        for (int are_over = way == WAITALL; !are_over;) MPI_Testall(count, requests, &are_over, statuses);
        if (first_status) *first_status = room[0];
        return;
    }
    for (int left = count; left > 0;) {
        int first = -1;
        left -= complete_some(way, count, left, requests, statuses, &first);
        if (first >= 0 && first_status) *first_status = room[first];
    }
}

/* ---- Messages ---- */

static void barrier(void) {
    MPI_Barrier(comm);
    collectives++;
}

/* Each rank sends a message to the next. */
typedef struct {
    int *src, *dst;
    Shape out, in;
    /* A receive names `from`, which is the previous rank or any. */
    int next, previous, from, tag;
} Shift;

/* These are the leading arguments of a send and of a receive. */
#define OUT(shift) shift.src, shift.out.count, shift.out.type, shift.next, shift.tag, comm
#define IN(shift) shift.dst, shift.in.count, shift.in.type, shift.from, shift.tag, comm

static void shift_by_blocking_send(Shift shift, MPI_Status *status) {
    MPI_Request request;
    MPI_Irecv(IN(shift), &request);
    barrier();
    switch (pick(&own, 4)) {
    case 0: MPI_Send(OUT(shift)); break;
    case 1: MPI_Ssend(OUT(shift)); break;
    case 2: MPI_Rsend(OUT(shift)); break;
    default: MPI_Bsend(OUT(shift));
    }
    finish(1, &request, status);
}

static void shift_by_started_send(Shift shift, MPI_Status *status) {
    MPI_Request requests[2];
    if (pick(&own, 2)) {
        MPI_Isend(OUT(shift), &requests[1]);
    } else if (pick(&own, 2)) {
        MPI_Issend(OUT(shift), &requests[1]);
    } else {
        MPI_Ibsend(OUT(shift), &requests[1]);
    }
    MPI_Irecv(IN(shift), &requests[0]);
    finish(2, requests, status);
}

static void shift_twice_by_persistent_requests(Shift shift, MPI_Status *status) {
    MPI_Request requests[2];
    MPI_Recv_init(IN(shift), &requests[0]);
    if (pick(&own, 2)) {
        MPI_Send_init(OUT(shift), &requests[1]);
    } else {
        MPI_Ssend_init(OUT(shift), &requests[1]);
    }
    MPI_Startall(2, requests);
    finish(2, requests, NULL);
    barrier();
    /* The second message must have the source's new values. */
    MPI_Sendrecv_replace(shift.src, shift.out.count, shift.out.type, shift.previous, 0, shift.next, 0, comm, MPI_STATUS_IGNORE);
    MPI_Start(&requests[0]);
    MPI_Start(&requests[1]);
    finish(2, requests, status);
    MPI_Request_free(&requests[0]);
    MPI_Request_free(&requests[1]);
}

static void shift_by_matched_probe(Shift shift, MPI_Status *status) {
    MPI_Request requests[2];
    MPI_Message message;
    MPI_Isend(OUT(shift), &requests[1]);
    MPI_Mprobe(shift.from, shift.tag, comm, &message, status);
    if (pick(&own, 2)) {
        MPI_Mrecv(shift.dst, shift.in.count, shift.in.type, &message, MPI_STATUS_IGNORE);
        finish(1, &requests[1], NULL);
    } else {
        MPI_Imrecv(shift.dst, shift.in.count, shift.in.type, &message, &requests[0]);
        finish(2, requests, NULL);
    }
}

static void shift_by_freed_send(Shift shift, MPI_Status *status) {
    MPI_Request request;
    MPI_Isend(OUT(shift), &request);
    MPI_Request_free(&request);
    MPI_Probe(shift.from, shift.tag, comm, status);
    MPI_Recv(IN(shift), MPI_STATUS_IGNORE);
    barrier();
}

/* A cancelled receive moves nothing, and nor do messages with no peer. */
static void shift_nothing(Shift shift) {
    MPI_Request requests[2];
    MPI_Status status;
    int is_cancelled;
    MPI_Irecv(IN(shift), &requests[0]);
    MPI_Cancel(&requests[0]);
    finish(1, requests, &status);
    EXPECT(MPI_Test_cancelled(&status, &is_cancelled) == MPI_SUCCESS && is_cancelled);
    shift.from = MPI_PROC_NULL;
    shift.next = MPI_PROC_NULL;
    MPI_Irecv(IN(shift), &requests[0]);
    MPI_Isend(OUT(shift), &requests[1]);
    finish(2, requests, NULL);
}

/* The type has the addresses of two buffers of `n` integers, which may be in different places. */
static void shift_by_addresses(Shift shift, int n) {
    MPI_Aint addresses[2];
    MPI_Datatype type;
    MPI_Status status;
    MPI_Get_address(buffer(n), &addresses[0]);
    MPI_Get_address(buffer(n), &addresses[1]);
    MPI_Type_create_hindexed_block(2, n, addresses, MPI_INT, &type);
    MPI_Sendrecv_replace(MPI_BOTTOM, 1, keep(type), shift.next, shift.tag, shift.from, shift.tag, comm, &status);
}

static void messages(void) {
    enum { SENDRECV, REPLACE, BLOCKING, STARTED, PERSISTENT, MATCHED, FREED, NOTHING, ADDRESSES, WAYS };
    static int last_tag;
    int n = length();
    int spare_room = pick(&shared, 3);
    int way = pick(&shared, WAYS);
    Shift shift = {.next = (rank + 1) % size, .previous = (rank + size - 1) % size, .tag = ++last_tag};
    shift.out = shape(n);
    shift.in = shape(n + spare_room);
    shift.src = buffer(shift.out.span);
    shift.dst = buffer(shift.in.span);
    shift.from = pick(&own, 2) ? shift.previous : MPI_ANY_SOURCE;
    MPI_Status status;
    switch (way) {
    case SENDRECV:
        MPI_Sendrecv(shift.src, shift.out.count, shift.out.type, shift.next, shift.tag, IN(shift), &status);
        break;
    case REPLACE:
        MPI_Sendrecv_replace(shift.src, shift.out.count, shift.out.type, shift.next, shift.tag, shift.from, shift.tag, comm, &status);
        break;
    case BLOCKING: shift_by_blocking_send(shift, &status); break;
    case STARTED: shift_by_started_send(shift, &status); break;
    case PERSISTENT: shift_twice_by_persistent_requests(shift, &status); break;
    case MATCHED: shift_by_matched_probe(shift, &status); break;
    case FREED: shift_by_freed_send(shift, &status); break;
    case NOTHING: shift_nothing(shift); return;
    default: shift_by_addresses(shift, n); return;
    }
    int received;
    MPI_Get_elements(&status, MPI_INT, &received);
    EXPECT(status.MPI_SOURCE == shift.previous && received == n);
}

/* ---- Collectives ---- */

/* Makes a collective, or one time in four starts it and waits. */
#define CALL(blocking, started, ...)              \
    do {                                          \
        collectives++;                            \
        if (pick(&shared, 4) != 0) {              \
            MPI_##blocking(__VA_ARGS__);          \
        } else {                                  \
            MPI_Request request;                  \
            MPI_##started(__VA_ARGS__, &request); \
            finish(1, &request, NULL);            \
        }                                         \
    } while (0)

/* These are the arguments of a buffer of equal blocks, and of one of varying blocks. */
#define BLOCKS(data, shape) data, shape.count, shape.type
#define PARTS(data, parts) data, parts.counts, parts.offsets, parts.type

static void all_to_all_with_types(Parts out, Parts in) {
    MPI_Datatype sent[MAX_RANKS], received[MAX_RANKS];
    for (int i = 0; i < size; i++) {
        sent[i] = out.type;
        received[i] = in.type;
        out.offsets[i] *= out.extent * INT;
        in.offsets[i] *= in.extent * INT;
    }
    CALL(Alltoallw, Ialltoallw, out.data, out.counts, out.offsets, sent, in.data, in.counts, in.offsets, received, comm);
}

static void moves(void) {
    enum { BCAST, GATHER, SCATTER, ALLGATHER, ALLTOALL, GATHERV, SCATTERV, ALLGATHERV, ALLTOALLV, ALLTOALLW, WAYS };
    int n = length();
    int root = pick(&shared, size);
    bool is_in_place = pick(&shared, 4) == 0;
    int way = pick(&shared, WAYS);
    bool is_varying = way >= GATHERV;
    /* In an all-to-all, rank `i` sends `lengths[i * size + j]` to rank `j`. The other varying calls use the first row. */
    int lengths[MAX_RANKS * MAX_RANKS];
    for (int i = 0; i < size; i++) {
        for (int j = 0; j <= i; j++) {
            lengths[i * size + j] = length();
            lengths[j * size + i] = is_in_place ? lengths[i * size + j] : length();
        }
    }
    Shape own_shape = shape(is_varying ? lengths[rank] : n);
    Shape all_shape = shape(n);
    /* Open MPI 4.1 hangs in this one if the ranks' types differ in size. */
    if (way == ALLGATHERV) own_shape = plain_shape(lengths[rank]);
    int *block = buffer(own_shape.span);
    int *all = buffer(is_varying ? 0 : size * all_shape.span);
    Parts out = parts(lengths + (way >= ALLTOALLV ? rank * size : 0), 1);
    Parts in = parts(lengths + rank, size);
    if (way == ALLTOALL) block = buffer(size * own_shape.span);
    void *own_at_root = is_in_place && rank == root ? MPI_IN_PLACE : block;
    void *own_at_all = is_in_place ? MPI_IN_PLACE : block;
    switch (way) {
    case BCAST: CALL(Bcast, Ibcast, BLOCKS(block, own_shape), root, comm); break;
    case GATHER: CALL(Gather, Igather, BLOCKS(own_at_root, own_shape), BLOCKS(all, all_shape), root, comm); break;
    case SCATTER: CALL(Scatter, Iscatter, BLOCKS(all, all_shape), BLOCKS(own_at_root, own_shape), root, comm); break;
    case ALLGATHER: CALL(Allgather, Iallgather, BLOCKS(own_at_all, own_shape), BLOCKS(all, all_shape), comm); break;
    case ALLTOALL: CALL(Alltoall, Ialltoall, BLOCKS(own_at_all, own_shape), BLOCKS(all, all_shape), comm); break;
    case GATHERV: CALL(Gatherv, Igatherv, BLOCKS(own_at_root, own_shape), PARTS(out.data, out), root, comm); break;
    case SCATTERV: CALL(Scatterv, Iscatterv, PARTS(out.data, out), BLOCKS(own_at_root, own_shape), root, comm); break;
    case ALLGATHERV: CALL(Allgatherv, Iallgatherv, BLOCKS(own_at_all, own_shape), PARTS(out.data, out), comm); break;
    case ALLTOALLV:
        collectives++;
        MPI_Alltoallv(PARTS(is_in_place ? MPI_IN_PLACE : out.data, out), PARTS(in.data, in), comm);
        break;
    default: all_to_all_with_types(out, in);
    }
}

static void add(void *in, void *inout, int *count, MPI_Datatype *type) {
    (void)type;
    for (int i = 0; i < *count; i++) ((int *)inout)[i] += ((int *)in)[i];
}

/* An operator, a type that it takes, and the integers in an element of that. */
typedef struct {
    MPI_Op op;
    MPI_Datatype type;
    int width;
} Arithmetic;

static void reductions(MPI_Op users_op) {
    enum { ALLREDUCE, REDUCE, SCAN, EXSCAN, SCATTER_BLOCK, SCATTER, LOCAL, WAYS };
    const Arithmetic choices[] = {
        {MPI_SUM, MPI_INT, 1},  {MPI_MAX, MPI_INT, 1},     {MPI_BXOR, MPI_INT, 1},    {MPI_LAND, MPI_INT, 1},
        {users_op, MPI_INT, 1}, {MPI_MAXLOC, MPI_2INT, 2}, {MPI_MINLOC, MPI_2INT, 2}, {MPI_MAXLOC, MPI_LONG_INT, 4},
    };
    int n = length();
    int root = pick(&shared, size);
    bool wants_in_place = pick(&shared, 4) == 0;
    int way = pick(&shared, WAYS);
    Arithmetic arithmetic = choices[pick(&shared, sizeof choices / sizeof *choices)];
    MPI_Op op = arithmetic.op;
    MPI_Datatype type = arithmetic.type;
    int counts[MAX_RANKS];
    int total = way == SCATTER_BLOCK ? n * size : n;
    if (way == SCATTER) {
        total = 0;
        for (int i = 0; i < size; i++) {
            counts[i] = length();
            total += counts[i];
        }
    }
#ifdef MPICH
    /* MPICH 4.0 crashes in a reduce in place to any other root. */
    if (wants_in_place) root = 0;
#endif
    bool is_in_place = wants_in_place && way <= EXSCAN && (way != REDUCE || rank == root);
    void *src = is_in_place ? MPI_IN_PLACE : buffer(total * arithmetic.width);
    int *dst = buffer(total * arithmetic.width);
    /* Rank 0's result is undefined, so it is not hashed. */
    if (way == EXSCAN && rank == 0) buffers[buffer_count - 1].count = 0;
    switch (way) {
    case ALLREDUCE: CALL(Allreduce, Iallreduce, src, dst, n, type, op, comm); break;
    case REDUCE: CALL(Reduce, Ireduce, src, dst, n, type, op, root, comm); break;
    case SCAN: CALL(Scan, Iscan, src, dst, n, type, op, comm); break;
    case EXSCAN: CALL(Exscan, Iexscan, src, dst, n, type, op, comm); break;
    case SCATTER_BLOCK: CALL(Reduce_scatter_block, Ireduce_scatter_block, src, dst, n, type, op, comm); break;
    case SCATTER: CALL(Reduce_scatter, Ireduce_scatter, src, dst, counts, type, op, comm); break;
    default: MPI_Reduce_local(src, dst, n, type, op);
    }
}

static void neighbours(void) {
    enum { ALLGATHER, ALLGATHERV, ALLTOALL, ALLTOALLV, ALLTOALLW, WAYS };
    int n = length();
    int counts[2] = {n, n};
    int offsets[2] = {n + 1, 0};
    MPI_Aint bytes[2] = {(n + 1) * INT, 0};
    MPI_Datatype ints[2] = {MPI_INT, MPI_INT};
    int *src = buffer(2 * n + 1);
    int *dst = buffer(2 * n + 1);
    int is_periodic = 0;
    MPI_Comm line;
    MPI_Cart_create(comm, 1, &size, &is_periodic, 0, &line);
    switch (pick(&shared, WAYS)) {
    case ALLGATHER: CALL(Neighbor_allgather, Ineighbor_allgather, src, n, MPI_INT, dst, n, MPI_INT, line); break;
    case ALLGATHERV: CALL(Neighbor_allgatherv, Ineighbor_allgatherv, src, n, MPI_INT, dst, counts, offsets, MPI_INT, line); break;
    case ALLTOALL: CALL(Neighbor_alltoall, Ineighbor_alltoall, src, n, MPI_INT, dst, n, MPI_INT, line); break;
    case ALLTOALLV:
        CALL(Neighbor_alltoallv, Ineighbor_alltoallv, src, counts, offsets, MPI_INT, dst, counts, offsets, MPI_INT, line);
        break;
    default: CALL(Neighbor_alltoallw, Ineighbor_alltoallw, src, counts, bytes, ints, dst, counts, bytes, ints, line);
    }
    MPI_Comm_free(&line);
}

/* Makes many short calls with one root, which runs ahead. */
static void burst(void) {
    enum { CALLS = 300 };
    int root = pick(&shared, size);
    int is_long = pick(&shared, 2);
    int n = 1 + is_long * pick(&shared, 900);
    int *data = buffer(CALLS + n);
    int *sums = buffer(CALLS + n);
    bool broadcasts = pick(&shared, 2);
    for (int i = 0; i < CALLS; i++) {
        if (broadcasts) {
            MPI_Bcast(data + i, n, MPI_INT, root, comm);
        } else {
            MPI_Reduce(data + i, sums + i, n, MPI_INT, MPI_SUM, root, comm);
        }
    }
    collectives += CALLS;
}

/* ---- The program ---- */

static void packing(void) {
    int n = length();
    Shape from = shape(n);
    Shape to = shape(n);
    int *packed = buffer(n + 2);
    int packed_bytes = (n + 2) * INT;
    int position = 0;
    MPI_Pack(buffer(from.span), from.count, from.type, packed, packed_bytes, &position, comm);
    position = 0;
    MPI_Unpack(packed, packed_bytes, &position, buffer(to.span), to.count, to.type, comm);
}

/* Goes on with a new communicator, whose ranks may be in reverse order. */
static void change_communicator(int world_rank) {
    MPI_Comm_free(&comm);
    MPI_Comm_split(MPI_COMM_WORLD, 0, pick(&shared, 2) ? -world_rank : 0, &comm);
}

static void start_gpu(void) {
    void *context;
    driver = dlopen("libcuda.so.1", RTLD_NOW);
    EXPECT(driver != NULL);
    DRIVER("cuInit", (int), 0);
    DRIVER("cuDevicePrimaryCtxRetain", (void **, int), &context, 0);
    DRIVER("cuCtxSetCurrent", (void *), context);
}

/* Makes one random call, or a few that belong together, and returns the hash of their buffers. */
static uint64_t step(int world_rank, MPI_Op users_op) {
    MPI_Comm_rank(comm, &rank);
    MPI_Comm_size(comm, &size);
    int draw = pick(&shared, 64);
    if (draw < 1) {
        change_communicator(world_rank);
    } else if (draw < 2) {
        burst();
    } else if (draw < 4) {
        packing();
    } else if (draw < 8) {
        neighbours();
    } else if (draw < 22) {
        messages();
    } else if (draw < 40) {
        reductions(users_op);
    } else {
        moves();
    }
    return hash_and_free(draw);
}

int main(int argc, char **argv) {
    enum { ATTACHED_BYTES = 16 << 20 };
    int calls = atoi(argv[2]);
    int world_rank;
    MPI_Op users_op;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &world_rank);
    if (argc > 3) start_gpu();
    shared = atoi(argv[1]);
    own = 1000 * shared + world_rank;
    MPI_Buffer_attach(malloc(ATTACHED_BYTES), ATTACHED_BYTES);
    MPI_Op_create(add, 1, &users_op);
    MPI_Comm_dup(MPI_COMM_WORLD, &comm);

    uint64_t *hashes = calloc(calls, sizeof *hashes);
    for (int call = 0; call < calls; call++) hashes[call] = step(world_rank, users_op);
    PMPI_Allreduce(MPI_IN_PLACE, hashes, calls, MPI_UINT64_T, MPI_BXOR, MPI_COMM_WORLD);
    if (world_rank == 0) {
        for (int call = 0; call < calls; call++) printf("%d %016llx\n", call, (unsigned long long)hashes[call]);
        printf("calls %d\n", collectives);
    }
    return MPI_Finalize();
}
