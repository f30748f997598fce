/* Times MPI's collectives as programs make them, back to back: under the preloaded library, and beside that by their PMPI_
 * names, which it doesn't see.
 *
 *     mpirun -n 8 -x LD_PRELOAD=liballcomm_preload.so ./back_to_back SECONDS [CALL...]
 *
 * Calls are timed in batches, in which each call has buffers of its own. All sources are rewritten before a batch, and all
 * results are checked after it. The two sides' batches alternate. A time is that of one call on the slowest rank, in the median
 * batch. A size is that of the block that one rank has for one other. The JSON is that of `allcomm bench`.
 */

#include <mpi.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "report.h"

#define WORLD MPI_COMM_WORLD

/* Calls one of MPI's functions by the name that the variable `side` selects. */
#define CALL(name, ...) (side == PLAIN_MPI ? PMPI_##name(__VA_ARGS__) : MPI_##name(__VA_ARGS__))

enum {
    ROOT = 0,
    MAX_RANKS = 256,
    WARM_UP_BATCHES = 2,
    MIN_BATCHES = 7,
    MAX_BATCHES = 200,
    /* A batch has as many calls as make its larger buffers add up to this many doubles, within the next two bounds. */
    BATCH_DOUBLES = 1 << 17,
    MIN_CALLS = 4,
    MAX_CALLS = 1000,
    /* The inputs start from a number that counts the batches modulo this, so that all sums are exact. */
    DIFFERENT_INPUTS = 1000,
    /* One MPI_DOUBLE_INT takes the room of this many doubles. */
    PAIR_LEN = 2,
    /* MPI_Alltoallw transposes: a source is a matrix, of which each rank gets some columns. They are at most so many. */
    MAX_COLUMNS = 64,
};

/* Two of these are odd numbers of doubles. */
static const int SIZES[] = {8, 24, 64, 512, 4 << 10, 32 << 10, 100008, 256 << 10, 1 << 20};

enum kind {
    BARRIER, BCAST, BCAST_DERIVED, REDUCE, ALLREDUCE, MAXLOC, SCAN, EXSCAN, REDUCE_SCATTER_BLOCK, REDUCE_SCATTER,
    GATHER, GATHERV, SCATTER, SCATTERV, ALLGATHER, ALLGATHERV, ALLTOALL, ALLTOALLV, ALLTOALLW, IBARRIER,
    IALLREDUCE, DUP_BARRIER_FREE, MESSAGES, KINDS
};

static const struct {
    const char *name;
    /* Whether the source, or the destination, holds a block for each rank. Otherwise it holds one block. */
    bool sends_to_each;
    bool receives_from_each;
    /* Whether it is timed at the first size only. */
    bool has_one_size;
} kinds[KINDS] = {
    [BARRIER] = {"barrier", .has_one_size = true},
    [BCAST] = {"bcast"},
    [BCAST_DERIVED] = {"bcast_derived"},
    [REDUCE] = {"reduce"},
    [ALLREDUCE] = {"allreduce"},
    [MAXLOC] = {"maxloc"},
    [SCAN] = {"scan"},
    [EXSCAN] = {"exscan"},
    [REDUCE_SCATTER_BLOCK] = {"reduce_scatter_block", .sends_to_each = true},
    [REDUCE_SCATTER] = {"reduce_scatter", .sends_to_each = true},
    [GATHER] = {"gather", .receives_from_each = true},
    [GATHERV] = {"gatherv", .receives_from_each = true},
    [SCATTER] = {"scatter", .sends_to_each = true},
    [SCATTERV] = {"scatterv", .sends_to_each = true},
    [ALLGATHER] = {"allgather", .receives_from_each = true},
    [ALLGATHERV] = {"allgatherv", .receives_from_each = true},
    [ALLTOALL] = {"alltoall", .sends_to_each = true, .receives_from_each = true},
    [ALLTOALLV] = {"alltoallv", .sends_to_each = true, .receives_from_each = true},
    [ALLTOALLW] = {"alltoallw", .sends_to_each = true, .receives_from_each = true},
    [IBARRIER] = {"ibarrier", .has_one_size = true},
    [IALLREDUCE] = {"iallreduce"},
    [DUP_BARRIER_FREE] = {"dup_barrier_free", .has_one_size = true},
    [MESSAGES] = {"messages", .has_one_size = true},
};

static int rank;
static int size;

/* The arguments of the `v` forms, and a derived type of one block. They are set for each size. */
static int counts[MAX_RANKS];
static int offsets[MAX_RANKS];
static MPI_Datatype block_type;

/* The arguments of MPI_Alltoallw, which sends `columns` of a matrix to each rank, and receives whole blocks. */
static struct {
    int columns;
    int ones[MAX_RANKS];
    int src_offsets[MAX_RANKS];
    int dst_offsets[MAX_RANKS];
    MPI_Datatype src_types[MAX_RANKS];
    MPI_Datatype dst_types[MAX_RANKS];
} typed;

/* Sets those arguments for blocks of `len` doubles. Each rank has a type of its own, as in a parallel FFT. */
static void make_typed_arguments(int len) {
    typed.columns = MAX_COLUMNS;
    while (len % typed.columns != 0) typed.columns--;
    int rows = len / typed.columns;
    for (int other = 0; other < size; other++) {
        int matrix[] = {rows, size * typed.columns};
        int part[] = {rows, typed.columns};
        int start[] = {0, other * typed.columns};
        MPI_Type_create_subarray(2, matrix, part, start, MPI_ORDER_C, MPI_DOUBLE, &typed.src_types[other]);
        MPI_Type_commit(&typed.src_types[other]);
        typed.ones[other] = 1;
        typed.src_offsets[other] = 0;
        typed.dst_offsets[other] = other * len * sizeof(double);
        typed.dst_types[other] = MPI_DOUBLE;
    }
}

/* Makes one call, with blocks of `len` doubles. */
static inline void make_call(enum kind kind, enum side side, double *src, double *dst, int len) {
    const MPI_Datatype real = MPI_DOUBLE;
    switch (kind) {
    case BARRIER: CALL(Barrier, WORLD); break;
    case BCAST: CALL(Bcast, rank == ROOT ? src : dst, len, real, ROOT, WORLD); break;
    case BCAST_DERIVED: CALL(Bcast, rank == ROOT ? src : dst, 1, block_type, ROOT, WORLD); break;
    case REDUCE: CALL(Reduce, src, dst, len, real, MPI_SUM, ROOT, WORLD); break;
    case ALLREDUCE: CALL(Allreduce, src, dst, len, real, MPI_SUM, WORLD); break;
    case MAXLOC: CALL(Allreduce, src, dst, (len + 1) / PAIR_LEN, MPI_DOUBLE_INT, MPI_MAXLOC, WORLD); break;
    case SCAN: CALL(Scan, src, dst, len, real, MPI_SUM, WORLD); break;
    case EXSCAN: CALL(Exscan, src, dst, len, real, MPI_SUM, WORLD); break;
    case REDUCE_SCATTER_BLOCK: CALL(Reduce_scatter_block, src, dst, len, real, MPI_SUM, WORLD); break;
    case REDUCE_SCATTER: CALL(Reduce_scatter, src, dst, counts, real, MPI_SUM, WORLD); break;
    case GATHER: CALL(Gather, src, len, real, dst, len, real, ROOT, WORLD); break;
    case GATHERV: CALL(Gatherv, src, len, real, dst, counts, offsets, real, ROOT, WORLD); break;
    case SCATTER: CALL(Scatter, src, len, real, dst, len, real, ROOT, WORLD); break;
    case SCATTERV: CALL(Scatterv, src, counts, offsets, real, dst, len, real, ROOT, WORLD); break;
    case ALLGATHER: CALL(Allgather, src, len, real, dst, len, real, WORLD); break;
    case ALLGATHERV: CALL(Allgatherv, src, len, real, dst, counts, offsets, real, WORLD); break;
    case ALLTOALL: CALL(Alltoall, src, len, real, dst, len, real, WORLD); break;
    case ALLTOALLV: CALL(Alltoallv, src, counts, offsets, real, dst, counts, offsets, real, WORLD); break;
    case ALLTOALLW:
        CALL(Alltoallw, src, typed.ones, typed.src_offsets, typed.src_types, dst, counts, typed.dst_offsets, typed.dst_types, WORLD);
        break;
    case IBARRIER:
    case IALLREDUCE: {
        MPI_Request request;
        if (kind == IBARRIER) {
            CALL(Ibarrier, WORLD, &request);
        } else {
            CALL(Iallreduce, src, dst, len, real, MPI_SUM, WORLD, &request);
        }
        CALL(Wait, &request, MPI_STATUS_IGNORE);
        break;
    }
    case DUP_BARRIER_FREE: {
        MPI_Comm duplicate;
        MPI_Comm_dup(WORLD, &duplicate);
        CALL(Barrier, duplicate);
        MPI_Comm_free(&duplicate);
        break;
    }
    case MESSAGES: {
        /* The rank sends to itself, which makes MPI's own part smallest. */
        const int tag = 0;
        MPI_Request requests[2];
        CALL(Irecv, dst, len, real, rank, tag, WORLD, &requests[0]);
        CALL(Isend, src, len, real, rank, tag, WORLD, &requests[1]);
        CALL(Waitall, 2, requests, MPI_STATUSES_IGNORE);
        break;
    }
    case KINDS: break;
    }
}

/* Writes a call's source. Element i of rank r is first + r + i. For MAXLOC, each second element is replaced by the index r. */
static void write_source(enum kind kind, double *src, size_t len, int first) {
    for (size_t i = 0; i < len; i++) src[i] = first + rank + (double)i;
    if (kind == MAXLOC) {
        for (size_t i = 1; i < len; i += PAIR_LEN) memcpy(&src[i], &rank, sizeof rank);
    }
}

/* Where this rank's result comes from. Its block b is a sum over `terms` ranks in a row, from `first_rank` + b. */
struct origin {
    int blocks;
    int first_rank;
    int terms;
    /* The element of those ranks' sources at which the block starts. */
    int offset;
};

static struct origin origin_of_result(enum kind kind, int len) {
    struct origin origin = {
        .blocks = kinds[kind].receives_from_each ? size : 1,
        .first_rank = 0,
        .terms = 1,
        .offset = kinds[kind].sends_to_each ? rank * len : 0,
    };
    switch (kind) {
    case BARRIER:
    case IBARRIER:
    case DUP_BARRIER_FREE:
        origin.blocks = 0;
        break;
    case BCAST:
    case BCAST_DERIVED:
        if (rank == ROOT) origin.blocks = 0;
        break;
    case GATHER:
    case GATHERV:
        if (rank != ROOT) origin.blocks = 0;
        break;
    case REDUCE:
        if (rank != ROOT) origin.blocks = 0;
        origin.terms = size;
        break;
    case ALLREDUCE:
    case IALLREDUCE:
    case REDUCE_SCATTER_BLOCK:
    case REDUCE_SCATTER:
        origin.terms = size;
        break;
    case SCAN:
        origin.terms = rank + 1;
        break;
    case EXSCAN:
        if (rank == 0) origin.blocks = 0;
        origin.terms = rank;
        break;
    case MESSAGES:
        origin.first_rank = rank;
        break;
    default:
        break;
    }
    return origin;
}

/* Whether a call's result is right, if write_source was given `first`. */
static bool is_right(enum kind kind, const double *dst, int len, double first) {
    bool is_wrong = false;
    if (kind == MAXLOC) {
        const int last_rank = size - 1;
        for (int i = 0; i < len; i += PAIR_LEN) {
            is_wrong |= dst[i] != first + last_rank + i;
            is_wrong |= memcmp(&dst[i + 1], &last_rank, sizeof last_rank) != 0;
        }
        return !is_wrong;
    }
    if (kind == ALLTOALLW) {
        for (int block = 0; block < size; block++) {
            for (int i = 0; i < len; i++) {
                int in_source = (i / typed.columns * size + rank) * typed.columns + i % typed.columns;
                is_wrong |= dst[block * len + i] != first + block + in_source;
            }
        }
        return !is_wrong;
    }
    struct origin origin = origin_of_result(kind, len);
    for (int block = 0; block < origin.blocks; block++) {
        double mean_rank = origin.first_rank + block + (origin.terms - 1) / 2.0;
        for (int i = 0; i < len; i++) {
            is_wrong |= dst[block * len + i] != origin.terms * (first + mean_rank + origin.offset + i);
        }
    }
    return !is_wrong;
}

/* The calls of one kind and size that are timed together, with their buffers one after another. All lengths are in doubles. */
struct batch {
    enum kind kind;
    int block_len;
    int calls;
    size_t src_len;
    size_t dst_len;
    double *src;
    double *dst;
};

static size_t larger(size_t a, size_t b) {
    return a > b ? a : b;
}

static struct batch new_batch(enum kind kind, int block_len) {
    struct batch batch = {.kind = kind, .block_len = block_len};
    size_t one_block = kind == MAXLOC ? (block_len + 1) / PAIR_LEN * PAIR_LEN : block_len;
    batch.src_len = kinds[kind].sends_to_each ? size * one_block : one_block;
    batch.dst_len = kinds[kind].receives_from_each ? size * one_block : one_block;
    batch.calls = BATCH_DOUBLES / larger(batch.src_len, batch.dst_len);
    if (batch.calls < MIN_CALLS) batch.calls = MIN_CALLS;
    if (batch.calls > MAX_CALLS) batch.calls = MAX_CALLS;
    batch.src = malloc(sizeof(double) * batch.src_len * batch.calls);
    batch.dst = malloc(sizeof(double) * batch.dst_len * batch.calls);
    return batch;
}

/* The slowest rank's times for one batch. */
struct timing {
    double us_per_call;
    double seconds_with_writing;
};

static struct timing run_batch(struct batch batch, enum side side) {
    static int first;
    first = (first + 1) % DIFFERENT_INPUTS;
    double before_writing = MPI_Wtime();
    for (int call = 0; call < batch.calls; call++) {
        write_source(batch.kind, batch.src + call * batch.src_len, batch.src_len, first + call);
    }
    PMPI_Barrier(WORLD);

    double start = MPI_Wtime();
    for (int call = 0; call < batch.calls; call++) {
        make_call(batch.kind, side, batch.src + call * batch.src_len, batch.dst + call * batch.dst_len, batch.block_len);
    }
    double end = MPI_Wtime();

    struct timing timing = {.us_per_call = (end - start) * 1e6 / batch.calls, .seconds_with_writing = end - before_writing};
    PMPI_Allreduce(MPI_IN_PLACE, &timing.us_per_call, 1, MPI_DOUBLE, MPI_MAX, WORLD);
    PMPI_Allreduce(MPI_IN_PLACE, &timing.seconds_with_writing, 1, MPI_DOUBLE, MPI_MAX, WORLD);
    for (int call = 0; call < batch.calls; call++) {
        if (!is_right(batch.kind, batch.dst + call * batch.dst_len, batch.block_len, first + call)) {
            abort_on_wrong_result(kinds[batch.kind].name);
        }
    }
    return timing;
}

/* Times one kind of call on both sides, for about so many `seconds` in all, and prints its row. */
static void compare(enum kind kind, int bytes, double seconds) {
    int block_len = bytes / sizeof(double);
    for (int other = 0; other < size; other++) {
        counts[other] = block_len;
        offsets[other] = other * block_len;
    }
    /* A vector of one block has no gaps, whatever its stride. */
    MPI_Type_vector(1, block_len, block_len + 8, MPI_DOUBLE, &block_type);
    MPI_Type_commit(&block_type);
    make_typed_arguments(block_len);
    struct batch batch = new_batch(kind, block_len);

    for (int round = 0; round < WARM_UP_BATCHES; round++) {
        for (enum side side = 0; side < SIDES; side++) run_batch(batch, side);
    }
    double times[SIDES][MAX_BATCHES];
    double spent = 0;
    int batches = 0;
    while (batches < MIN_BATCHES || (spent < seconds && batches < MAX_BATCHES)) {
        for (enum side side = 0; side < SIDES; side++) {
            struct timing timing = run_batch(batch, side);
            times[side][batches] = timing.us_per_call;
            spent += timing.seconds_with_writing;
        }
        batches++;
    }
    if (rank == 0) print_row(kinds[kind].name, bytes, median(times[PRELOADED], batches), median(times[PLAIN_MPI], batches));

    free(batch.src);
    free(batch.dst);
    MPI_Type_free(&block_type);
    for (int other = 0; other < size; other++) MPI_Type_free(&typed.src_types[other]);
}

/* Whether the command line names this kind of call, or names none. */
static bool is_wanted(enum kind kind, int argc, char **argv) {
    for (int arg = 2; arg < argc; arg++) {
        if (strcmp(argv[arg], kinds[kind].name) == 0) return true;
    }
    return argc == 2;
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
    if (argc < 2 || size > MAX_RANKS) {
        fprintf(stderr, "usage: back_to_back SECONDS [CALL...], on up to %d ranks\n", MAX_RANKS);
        MPI_Abort(WORLD, 2);
    }
    for (enum kind kind = 0; kind < KINDS; kind++) {
        if (!is_wanted(kind, argc, argv)) continue;
        size_t sizes = kinds[kind].has_one_size ? 1 : sizeof SIZES / sizeof *SIZES;
        for (size_t index = 0; index < sizes; index++) compare(kind, SIZES[index], atof(argv[1]));
    }
    if (rank == 0) print_end_of_report();
    return MPI_Finalize();
}
