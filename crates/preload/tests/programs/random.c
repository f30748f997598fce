/* A random MPI program: random SEED CALLS [gpu]
 *
 * It prints a hash of every buffer, gaps included, and of every status. With `gpu` each buffer is on a GPU or not by chance,
 * and the hashes must be those of the run without.
 */

#include <dlfcn.h>
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define EXPECT(claim) ((claim) ? 0 : (fprintf(stderr, "line %d: not %s\n", __LINE__, #claim), MPI_Abort(MPI_COMM_WORLD, 9)))
#define DRIVER(name, types, ...) EXPECT(((int(*) types)dlsym(driver, name))(__VA_ARGS__) == 0)
enum { MOST = 16 };

static void *driver;
static MPI_Comm comm;
static int rank, size, collectives;
/* The first is alike on all ranks. */
static uint64_t shared, own, hash;

static int pick(uint64_t *state, int n) {
    *state = *state * 6364136223846793005u + 1442695040888963407u;
    return (*state >> 33) % n;
}

static void note(uint64_t value) { hash = (hash ^ value) * 0x100000001b3u + 1; }

static int length(void) { return pick(&shared, (int[]){3, 8, 30, 600, 5000, 40000}[pick(&shared, 6)]); }

/* The buffers and types of the call in progress. */
static struct { int *host, *at, n; } buffers[8];
static MPI_Datatype types[4 * MOST];
static int made, typed;

static int *buffer(int n) {
    int *host = malloc(4 * n + 4), *at = host, value = pick(&own, 50);
    for (int i = 0; i <= n; i++) host[i] = (value + i * 7) % 23;
    if (pick(&own, 4) && driver) {
        DRIVER("cuMemAlloc_v2", (int **, size_t), &at, 4 * n + 4);
        DRIVER("cuMemcpyHtoD_v2", (void *, void *, size_t), at, host, 4 * n + 4);
    }
    buffers[made].host = host, buffers[made].at = at, buffers[made++].n = n + 1;
    return at;
}

static void clear(void) {
    for (int b = 0; b < made; b++) {
        if (buffers[b].at != buffers[b].host) {
            DRIVER("cuMemcpyDtoH_v2", (void *, void *, size_t), buffers[b].host, buffers[b].at, 4 * buffers[b].n);
            DRIVER("cuMemFree_v2", (void *), buffers[b].at);
        }
        for (int i = 0; i < buffers[b].n; i++) note(buffers[b].host[i]);
        free(buffers[b].host);
    }
    while (typed) MPI_Type_free(types + --typed);
    made = 0;
}

/* A way to hold n ints, in `span` of them. */
typedef struct { int count, span; MPI_Datatype type; } Shape;

static Shape shape(int n) {
    MPI_Datatype type, inner;
    int half = n / 2, rest = n - half, span = 2 * n + 2, count = 1;
    switch (n < 2 ? 0 : pick(&own, 16)) {
    default: return (Shape){n, n, MPI_INT};
    case 1: MPI_Type_contiguous(n, MPI_INT, &type), span = n; break;
    case 2: MPI_Type_vector(n, 1, 2, MPI_INT, &type); break;
    case 3: MPI_Type_indexed(2, (int[]){half, rest}, (int[]){rest, 0}, MPI_INT, &type), span = n; break;
    case 4: MPI_Type_dup(MPI_INT, &type), count = n, span = 2; break;
    case 5:
        half = n % 2 ? 1 : 2, span = 3 * (n / half + 1);
        MPI_Type_create_subarray(2, (int[]){3, span / 3}, (int[]){half, n / half}, (int[]){1, 1}, n % 3 ? MPI_ORDER_C : MPI_ORDER_FORTRAN,
                                 MPI_INT, &type);
        break;
    case 6:
        MPI_Type_create_hvector(rest, 1, -8, MPI_INT, &inner);
        MPI_Type_create_struct(2, (int[]){1, half}, (MPI_Aint[]){8 * rest, 8 * rest + 4}, (MPI_Datatype[]){inner, MPI_INT}, &type);
        MPI_Type_free(&inner);
        break;
    case 7:
        span = 4 * n;
        MPI_Type_create_darray(4, 2, 2, (int[]){2, 2 * n}, (int[]){MPI_DISTRIBUTE_BLOCK, MPI_DISTRIBUTE_CYCLIC},
                               (int[]){MPI_DISTRIBUTE_DFLT_DARG, n % 2 ? 1 : 2}, (int[]){2, 2}, MPI_ORDER_C, MPI_INT, &type);
        break;
    case 8: {
        int *offsets = malloc(4 * n);
        for (int i = 0; i < n; i++) offsets[i] = 2 * i + (i % 3 == 0);
        MPI_Type_create_indexed_block(n, 1, offsets, MPI_INT, &type), free(offsets);
    }
    }
    MPI_Type_create_resized(type, 0, 4 * span, types + typed);
    MPI_Type_free(&type);
    MPI_Type_commit(types + typed);
    return (Shape){count, count * span, types[typed++]};
}

/* Parts of these lengths, in reverse order and with gaps. */
typedef struct { int counts[MOST], offsets[MOST], *at; MPI_Datatype type; } Parts;

static Parts parts(const int *lengths, int stride) {
    Parts it = {.type = MPI_INT};
    int end = 0, spread = 1 + (pick(&own, 5) == 0);
    for (int i = size - 1; i >= 0; i--) it.counts[i] = lengths[i * stride], it.offsets[i] = end, end += it.counts[i] + i % 2;
    if (spread > 1) MPI_Type_create_resized(MPI_INT, 0, 8, types + typed), MPI_Type_commit(types + typed), it.type = types[typed++];
    it.at = buffer(end * spread);
    return it;
}

/* Completes up to two requests, in any of the ways. */
static void finish(int n, MPI_Request *requests, MPI_Status *first) {
    MPI_Status statuses[2], status;
    int flag = 0, index, done, indices[2], way = pick(&own, 9), ignores = !first && pick(&own, 2);
    MPI_Status *many = ignores ? MPI_STATUSES_IGNORE : statuses, *one = ignores ? MPI_STATUS_IGNORE : &status;
    if (way == 0) MPI_Waitall(n, requests, many), status = statuses[0];
    if (way == 1) for (; !flag; status = statuses[0]) MPI_Testall(n, requests, &flag, many);
    if (way < 2 && first) *first = status;
    for (int left = way < 2 ? 0 : n; left; left -= done) {
        index = left - 1, done = 1;
        if (way == 8) for (flag = 0; !flag;) MPI_Request_get_status(requests[index], &flag, one);
        if (way == 2 || way == 8) MPI_Wait(requests + index, one);
        if (way == 3) MPI_Test(requests + index, &done, one);
        if (way == 4) MPI_Waitany(n, requests, &index, one);
        if (way == 5) MPI_Testany(n, requests, &index, &done, one);
        if (way == 6 || way == 7) {
            (way == 6 ? MPI_Waitsome : MPI_Testsome)(n, requests, &done, indices, many);
            index = 1;
            for (int i = 0; i < done; i++) if (indices[i] == 0) index = 0, status = statuses[i];
        }
        if (done && index == 0 && first) *first = status;
    }
}

static void messages(void) {
    int n = length(), more = pick(&shared, 3), way = pick(&shared, 9), next = (rank + 1) % size, previous = (rank + size - 1) % size;
    Shape out = shape(n), in = shape(n + more);
    int *src = buffer(out.span), *dst = buffer(in.span), from = pick(&own, 2) ? previous : MPI_ANY_SOURCE, count;
    MPI_Request requests[2];
    MPI_Status status;
    MPI_Message message;
    static int tag;
    tag++;
#define OUT src, out.count, out.type, next, tag, comm
#define IN dst, in.count, in.type, from, tag, comm
    switch (way) {
    case 0: MPI_Sendrecv(src, out.count, out.type, next, tag, IN, &status); break;
    case 1: MPI_Sendrecv_replace(src, out.count, out.type, next, tag, from, tag, comm, &status); break;
    case 2:
        MPI_Irecv(IN, requests), MPI_Barrier(comm), collectives++;
        (int (*[])(const void *, int, MPI_Datatype, int, int, MPI_Comm)){MPI_Send, MPI_Ssend, MPI_Rsend, MPI_Bsend}[pick(&own, 4)](OUT);
        finish(1, requests, &status);
        break;
    case 3:
        (pick(&own, 2) ? MPI_Isend : pick(&own, 2) ? MPI_Issend : MPI_Ibsend)(OUT, requests + 1);
        MPI_Irecv(IN, requests), finish(2, requests, &status);
        break;
    case 4:
        MPI_Recv_init(IN, requests), (pick(&own, 2) ? MPI_Send_init : MPI_Ssend_init)(OUT, requests + 1);
        MPI_Startall(2, requests), finish(2, requests, NULL), MPI_Barrier(comm), collectives++;
        /* The second message must have the source's new values. */
        MPI_Sendrecv_replace(src, out.count, out.type, previous, 0, next, 0, comm, MPI_STATUS_IGNORE);
        MPI_Start(requests), MPI_Start(requests + 1), finish(2, requests, &status);
        MPI_Request_free(requests), MPI_Request_free(requests + 1);
        break;
    case 5:
        MPI_Isend(OUT, requests + 1), MPI_Mprobe(from, tag, comm, &message, &status);
        if (pick(&own, 2)) MPI_Mrecv(dst, in.count, in.type, &message, MPI_STATUS_IGNORE), finish(1, requests + 1, NULL);
        else MPI_Imrecv(dst, in.count, in.type, &message, requests), finish(2, requests, NULL);
        break;
    case 6:
        MPI_Isend(OUT, requests), MPI_Request_free(requests), MPI_Probe(from, tag, comm, &status);
        MPI_Recv(IN, MPI_STATUS_IGNORE), MPI_Barrier(comm), collectives++;
        break;
    case 7:
        MPI_Irecv(IN, requests), MPI_Cancel(requests), finish(1, requests, &status);
        EXPECT(MPI_Test_cancelled(&status, &count) == 0 && count);
        MPI_Irecv(dst, in.count, in.type, MPI_PROC_NULL, tag, comm, requests);
        MPI_Isend(src, out.count, out.type, MPI_PROC_NULL, tag, comm, requests + 1), finish(2, requests, NULL);
        return;
    default: {
        /* Absolute addresses, of two buffers that may be in different places. */
        MPI_Aint addresses[2];
        MPI_Get_address(buffer(n), addresses), MPI_Get_address(buffer(n), addresses + 1);
        MPI_Type_create_hindexed_block(2, n, addresses, MPI_INT, types + typed), MPI_Type_commit(types + typed);
        MPI_Sendrecv_replace(MPI_BOTTOM, 1, types[typed++], next, tag, from, tag, comm, &status);
        return;
    }
    }
    MPI_Get_elements(&status, MPI_INT, &count);
    EXPECT(status.MPI_SOURCE == previous && count == n);
}

/* Makes a collective, or starts it and waits. */
#define CALL(name, started, ...) \
    (collectives++, pick(&shared, 4) ? MPI_##name(__VA_ARGS__) : (MPI_##started(__VA_ARGS__, &request), finish(1, &request, NULL), 0))

static void moves(void) {
    int n = length(), root = pick(&shared, size), in_place = pick(&shared, 4) == 0, lengths[MOST * MOST], way = pick(&shared, 10);
    for (int i = 0; i < size; i++)
        for (int j = 0; j <= i; j++) {
            lengths[i * size + j] = length();
            lengths[j * size + i] = in_place ? lengths[i * size + j] : length();
        }
    int is_kept = in_place && rank == root;
    Shape a = shape(way < 5 ? n : lengths[rank]), b = shape(n);
    /* Open MPI 4.1 hangs in this one if the ranks' types differ in size. */
    if (way == 7) a = (Shape){lengths[rank], lengths[rank], MPI_INT};
    int *one = buffer(a.span), *all = buffer(way < 5 ? size * b.span : 0);
    Parts out = parts(lengths + (way < 8 ? 0 : rank * size), 1), in = parts(lengths + rank, size);
    MPI_Request request;
#define ONE(kept) kept ? MPI_IN_PLACE : one, a.count, a.type
#define PARTS(it, kept) kept ? MPI_IN_PLACE : it.at, it.counts, it.offsets, it.type
    switch (way) {
    case 0: CALL(Bcast, Ibcast, one, a.count, a.type, root, comm); break;
    case 1: CALL(Gather, Igather, ONE(is_kept), all, b.count, b.type, root, comm); break;
    case 2: CALL(Scatter, Iscatter, all, b.count, b.type, ONE(is_kept), root, comm); break;
    case 3: CALL(Allgather, Iallgather, ONE(in_place), all, b.count, b.type, comm); break;
    case 4: one = buffer(size * a.span), CALL(Alltoall, Ialltoall, ONE(in_place), all, b.count, b.type, comm); break;
    case 5: CALL(Gatherv, Igatherv, ONE(is_kept), PARTS(out, 0), root, comm); break;
    case 6: CALL(Scatterv, Iscatterv, PARTS(out, 0), ONE(is_kept), root, comm); break;
    case 7: CALL(Allgatherv, Iallgatherv, ONE(in_place), PARTS(out, 0), comm); break;
    case 8: collectives++, MPI_Alltoallv(PARTS(out, in_place), PARTS(in, 0), comm); break;
    default: {
        MPI_Datatype sent[MOST], received[MOST];
        for (int i = 0; i < size; i++) {
            sent[i] = out.type, out.offsets[i] *= out.type == MPI_INT ? 4 : 8;
            received[i] = in.type, in.offsets[i] *= in.type == MPI_INT ? 4 : 8;
        }
        CALL(Alltoallw, Ialltoallw, out.at, out.counts, out.offsets, sent, in.at, in.counts, in.offsets, received, comm);
    }
    }
}

static void add(void *in, void *inout, int *n, MPI_Datatype *type) {
    (void)type;
    for (int i = 0; i < *n; i++) ((int *)inout)[i] += ((int *)in)[i];
}

static void reductions(MPI_Op users) {
    int n = length(), root = pick(&shared, size), in_place = pick(&shared, 4) == 0, counts[MOST], way = pick(&shared, 7);
    int kind = pick(&shared, 8), width = kind < 5 ? 1 : kind < 7 ? 2 : 4, total = way == 4 ? n * size : way == 5 ? 0 : n;
    MPI_Op op = (MPI_Op[]){MPI_SUM, MPI_MAX, MPI_BXOR, MPI_LAND, users, MPI_MAXLOC, MPI_MINLOC, MPI_MAXLOC}[kind];
    MPI_Datatype type = width == 1 ? MPI_INT : width == 2 ? MPI_2INT : MPI_LONG_INT;
    MPI_Request request;
    for (int i = 0; i < size && way == 5; i++) total += counts[i] = length();
#ifdef MPICH
    /* MPICH 4.0 crashes in a reduce in place to any other root. */
    if (in_place) root = 0;
#endif
    in_place &= way < 4 && (way != 1 || rank == root);
    int *src = in_place ? MPI_IN_PLACE : buffer(total * width), *dst = buffer(total * width), mine = made - 1;
    switch (way) {
    case 0: CALL(Allreduce, Iallreduce, src, dst, n, type, op, comm); break;
    case 1: CALL(Reduce, Ireduce, src, dst, n, type, op, root, comm); break;
    case 2: CALL(Scan, Iscan, src, dst, n, type, op, comm); break;
    case 3: CALL(Exscan, Iexscan, src, dst, n, type, op, comm); break;
    case 4: CALL(Reduce_scatter_block, Ireduce_scatter_block, src, dst, n, type, op, comm); break;
    case 5: CALL(Reduce_scatter, Ireduce_scatter, src, dst, counts, type, op, comm); break;
    default: MPI_Reduce_local(src, dst, n, type, op);
    }
    /* Rank 0's result is undefined. */
    if (way == 3 && rank == 0) buffers[mine].n = 0;
}

static void neighbours(void) {
    MPI_Comm line;
    MPI_Request request;
    int n = length(), counts[2] = {n, n}, offsets[2] = {n + 1, 0}, *src = buffer(2 * n + 1), *dst = buffer(2 * n + 1);
    MPI_Cart_create(comm, 1, &size, (int[]){0}, 0, &line);
    switch (pick(&shared, 5)) {
    case 0: CALL(Neighbor_allgather, Ineighbor_allgather, src, n, MPI_INT, dst, n, MPI_INT, line); break;
    case 1: CALL(Neighbor_allgatherv, Ineighbor_allgatherv, src, n, MPI_INT, dst, counts, offsets, MPI_INT, line); break;
    case 2: CALL(Neighbor_alltoall, Ineighbor_alltoall, src, n, MPI_INT, dst, n, MPI_INT, line); break;
    case 3: CALL(Neighbor_alltoallv, Ineighbor_alltoallv, src, counts, offsets, MPI_INT, dst, counts, offsets, MPI_INT, line); break;
    default: {
        MPI_Aint bytes[2] = {4 * n + 4, 0};
        MPI_Datatype ints[2] = {MPI_INT, MPI_INT};
        CALL(Neighbor_alltoallw, Ineighbor_alltoallw, src, counts, bytes, ints, dst, counts, bytes, ints, line);
    }
    }
    MPI_Comm_free(&line);
}

static void packing(void) {
    int n = length(), position = 0;
    Shape from = shape(n), to = shape(n);
    int *packed = buffer(n + 2);
    MPI_Pack(buffer(from.span), from.count, from.type, packed, 4 * n + 8, &position, comm), position = 0;
    MPI_Unpack(packed, 4 * n + 8, &position, buffer(to.span), to.count, to.type, comm);
}

/* Many short calls with one root, which runs ahead. */
static void burst(void) {
    int root = pick(&shared, size), n = 1 + pick(&shared, 2) * pick(&shared, 900), *data = buffer(300 + n), *sums = buffer(300 + n);
    for (int i = 0, way = pick(&shared, 2); i < 300; i++, collectives++)
        way ? MPI_Bcast(data + i, n, MPI_INT, root, comm) : MPI_Reduce(data + i, sums + i, n, MPI_INT, MPI_SUM, root, comm);
}

int main(int argc, char **argv) {
    void *context;
    MPI_Op users;
    int world_rank, ranks, calls = atoi(argv[2]);
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &world_rank), MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    if (argc > 3) {
        EXPECT(driver = dlopen("libcuda.so.1", RTLD_NOW));
        DRIVER("cuInit", (int), 0), DRIVER("cuDevicePrimaryCtxRetain", (void **, int), &context, 0);
        DRIVER("cuCtxSetCurrent", (void *), context);
    }
    shared = atoi(argv[1]), own = 1000 * shared + world_rank;
    MPI_Buffer_attach(malloc(16 << 20), 16 << 20), MPI_Op_create(add, 1, &users), MPI_Comm_dup(MPI_COMM_WORLD, &comm);
    uint64_t *hashes = calloc(calls, 8);
    for (int call = 0; call < calls; call++) {
        int way = pick(&shared, 64);
        MPI_Comm_rank(comm, &rank), MPI_Comm_size(comm, &size);
        if (way == 0) MPI_Comm_free(&comm), MPI_Comm_split(MPI_COMM_WORLD, 0, pick(&shared, 2) ? -world_rank : 0, &comm);
        else way < 2 ? burst() : way < 4 ? packing() : way < 8 ? neighbours() : way < 22 ? messages() : way < 40 ? reductions(users) : moves();
        hash = way, clear(), hashes[call] = hash;
    }
    PMPI_Allreduce(MPI_IN_PLACE, hashes, calls, MPI_UINT64_T, MPI_BXOR, MPI_COMM_WORLD);
    for (int call = 0; call < calls && world_rank == 0; call++) printf("%d %016llx\n", call, (unsigned long long)hashes[call]);
    if (world_rank == 0) printf("calls %d\n", collectives);
    return MPI_Finalize();
}
