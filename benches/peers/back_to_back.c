/* Times MPI's collectives under the preloaded library beside PMPI's, which it doesn't see, as programs make them: back to back.
 *
 *     mpirun -n 8 -x LD_PRELOAD=liballcomm_preload.so ./back_to_back SECONDS [CALL...]
 *
 * A batch of calls has a buffer for each. All are rewritten before it and checked after it. The two sides' batches alternate, and
 * a time is the median over the batches of the slowest rank's, for one call. A size is that of one rank's block for one other.
 * The JSON is that of `allcomm bench`.
 */

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define WORLD MPI_COMM_WORLD
#define CALL(name, ...) (side ? PMPI_##name(__VA_ARGS__) : MPI_##name(__VA_ARGS__))
#define CALLS(X) \
    X(barrier) X(bcast) X(bcast_derived) X(reduce) X(allreduce) X(maxloc) X(scan) X(exscan) X(reduce_scatter_block) X(reduce_scatter) \
    X(gather) X(gatherv) X(scatter) X(scatterv) X(allgather) X(allgatherv) X(alltoall) X(alltoallv) X(dup_barrier_free) X(messages)
#define NUMBER(name) name##_,
#define NAME(name) #name,
enum { CALLS(NUMBER) KINDS, MOST_BATCHES = 200, MOST_RANKS = 256 };
static const char *const names[] = {CALLS(NAME)};

static int rank, size, counts[MOST_RANKS], offsets[MOST_RANKS];
static MPI_Datatype derived;

static inline void call(int kind, int side, double *src, double *dst, int n) {
    const MPI_Datatype real = MPI_DOUBLE;
    MPI_Comm comm;
    MPI_Request requests[2];
    switch (kind) {
    case barrier_: CALL(Barrier, WORLD); break;
    case bcast_: CALL(Bcast, rank ? dst : src, n, real, 0, WORLD); break;
    case bcast_derived_: CALL(Bcast, rank ? dst : src, 1, derived, 0, WORLD); break;
    case reduce_: CALL(Reduce, src, dst, n, real, MPI_SUM, 0, WORLD); break;
    case allreduce_: CALL(Allreduce, src, dst, n, real, MPI_SUM, WORLD); break;
    case maxloc_: CALL(Allreduce, src, dst, (n + 1) / 2, MPI_DOUBLE_INT, MPI_MAXLOC, WORLD); break;
    case scan_: CALL(Scan, src, dst, n, real, MPI_SUM, WORLD); break;
    case exscan_: CALL(Exscan, src, dst, n, real, MPI_SUM, WORLD); break;
    case reduce_scatter_block_: CALL(Reduce_scatter_block, src, dst, n, real, MPI_SUM, WORLD); break;
    case reduce_scatter_: CALL(Reduce_scatter, src, dst, counts, real, MPI_SUM, WORLD); break;
    case gather_: CALL(Gather, src, n, real, dst, n, real, 0, WORLD); break;
    case gatherv_: CALL(Gatherv, src, n, real, dst, counts, offsets, real, 0, WORLD); break;
    case scatter_: CALL(Scatter, src, n, real, dst, n, real, 0, WORLD); break;
    case scatterv_: CALL(Scatterv, src, counts, offsets, real, dst, n, real, 0, WORLD); break;
    case allgather_: CALL(Allgather, src, n, real, dst, n, real, WORLD); break;
    case allgatherv_: CALL(Allgatherv, src, n, real, dst, counts, offsets, real, WORLD); break;
    case alltoall_: CALL(Alltoall, src, n, real, dst, n, real, WORLD); break;
    case alltoallv_: CALL(Alltoallv, src, counts, offsets, real, dst, counts, offsets, real, WORLD); break;
    case dup_barrier_free_: MPI_Comm_dup(WORLD, &comm), CALL(Barrier, comm), MPI_Comm_free(&comm); break;
    /* To itself, where MPI's own part is smallest. */
    default:
        CALL(Irecv, dst, n, real, rank, 0, WORLD, requests), CALL(Isend, src, n, real, rank, 0, WORLD, requests + 1);
        CALL(Waitall, 2, requests, MPI_STATUSES_IGNORE);
    }
}

/* Whether a result is right. Element i of rank r's source is first + r + i, and its index, if it has one, is r. */
static int is_right(int kind, const double *dst, int n, double first) {
    int from = 0, ranks = 1, blocks = 1, start = 0, wrong = 0;
    switch (kind) {
    case barrier_: case dup_barrier_free_: return 1;
    case bcast_: case bcast_derived_: blocks = rank > 0; break;
    case reduce_: blocks = rank == 0, ranks = size; break;
    case allreduce_: ranks = size; break;
    case maxloc_:
        for (int i = 0; i < n; i += 2) wrong |= dst[i] != first + size - 1 + i || memcmp(dst + i + 1, &(int){size - 1}, sizeof(int));
        return !wrong;
    case scan_: ranks = rank + 1; break;
    case exscan_: ranks = rank, blocks = rank > 0; break;
    case reduce_scatter_block_: case reduce_scatter_: ranks = size, start = rank * n; break;
    case gather_: case gatherv_: blocks = rank ? 0 : size; break;
    case scatter_: case scatterv_: start = rank * n; break;
    case allgather_: case allgatherv_: blocks = size; break;
    case alltoall_: case alltoallv_: blocks = size, start = rank * n; break;
    default: from = rank;
    }
    for (int block = 0; block < blocks; block++)
        for (int i = 0; i < n; i++) wrong |= dst[block * n + i] != ranks * (first + from + block + start + i + (ranks - 1) / 2.0);
    return !wrong;
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void measure(int kind, int n, double seconds) {
    static int rows, first;
    int is_personal = kind == reduce_scatter_block_ || kind == reduce_scatter_ || kind == scatter_ || kind == scatterv_ || kind >= alltoall_;
    size_t sent = (is_personal && kind != messages_ ? size * n : n) + (kind == maxloc_ && n == 1);
    size_t received = kind >= gather_ && kind <= alltoallv_ && kind != scatter_ && kind != scatterv_ ? size * (size_t)n : sent < 3 ? 2 : n;
    int calls = (1 << 17) / (sent > received ? sent : received), batches = 0;
    calls = calls < 4 ? 4 : calls > 1000 ? 1000 : calls;
    double *src = malloc(8 * sent * calls), *dst = malloc(8 * received * calls), times[2][MOST_BATCHES], spent = 0;
    for (int i = 0; i < size; i++) counts[i] = n, offsets[i] = i * n;
    MPI_Type_vector(1, n, n + 8, MPI_DOUBLE, &derived), MPI_Type_commit(&derived);
    /* The first two pairs warm up. */
    for (int turn = -4; turn < 14 || turn % 2 || (spent < seconds && batches < MOST_BATCHES); turn++, first = (first + 1) % 1000) {
        double begin = MPI_Wtime();
        for (int k = 0; k < calls; k++) {
            for (size_t i = 0; i < sent; i++) src[k * sent + i] = first + k + rank + (double)i;
            for (size_t i = 1; i < sent && kind == maxloc_; i += 2) memcpy(src + k * sent + i, &rank, sizeof rank);
        }
        PMPI_Barrier(WORLD);
        double start = MPI_Wtime();
        for (int k = 0; k < calls; k++) call(kind, turn & 1, src + k * sent, dst + k * received, n);
        double took[2] = {MPI_Wtime() - start, MPI_Wtime() - begin};
        PMPI_Allreduce(MPI_IN_PLACE, took, 2, MPI_DOUBLE, MPI_MAX, WORLD);
        for (int k = 0; k < calls; k++)
            if (!is_right(kind, dst + k * received, n, first + k)) fprintf(stderr, "wrong result of %s\n", names[kind]), MPI_Abort(WORLD, 1);
        if (turn >= 0) times[turn & 1][turn / 2] = took[0] * 1e6 / calls, batches = turn / 2 + 1, spent += took[1];
    }
    for (int side = 0; side < 2; side++) qsort(times[side], batches, sizeof(double), ascending);
    if (rank == 0)
        printf("%s{\"collective\": \"%s\", \"bytes\": %d, \"time_us\": %g, \"peers\": [{\"name\": \"mpi\", \"time_us\": %g}]}",
               rows++ ? ",\n" : "{\"rows\": [\n", names[kind], 8 * n, times[0][batches / 2], times[1][batches / 2]);
    free(src), free(dst), MPI_Type_free(&derived);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank), MPI_Comm_size(WORLD, &size);
    if (argc < 2 || size > MOST_RANKS) fprintf(stderr, "usage: back_to_back SECONDS [CALL...], on up to 256 ranks\n"), MPI_Abort(WORLD, 2);
    for (int kind = 0; kind < KINDS; kind++) {
        int is_wanted = argc == 2, has_one_size = kind == barrier_ || kind >= dup_barrier_free_;
        for (int arg = 2; arg < argc; arg++) is_wanted |= strcmp(argv[arg], names[kind]) == 0;
        for (int at = 0; is_wanted && at < (has_one_size ? 1 : 7); at++)
            measure(kind, (int[]){8, 64, 512, 4 << 10, 32 << 10, 256 << 10, 1 << 20}[at] / 8, atof(argv[1]));
    }
    if (rank == 0) puts("\n]}");
    return MPI_Finalize();
}
