/* Makes the collectives of equal blocks on many types and lengths, and prints a digest of all ranks' results. */

#include <complex.h>
#include <mpi.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define WORLD MPI_COMM_WORLD

static int rank, size, calls;

/* This is an FNV-1a hash. */
static uint64_t digest = 14695981039346656037u;
static const uint64_t FNV_PRIME = 1099511628211u;

/* The buffers of the calls on one type and one count. Each has a block for every rank. */
typedef struct {
    MPI_Datatype type;
    int count;
    size_t block_bytes;
    void *src, *dst;
} Case;

/* Notes the first so many `blocks` of a call's result, and sets the destination to the source for the next. */
static void check(const Case *test, int blocks) {
    const unsigned char *result = test->dst;
    for (size_t i = 0; i < blocks * test->block_bytes; i++) digest = (digest ^ result[i]) * FNV_PRIME;
    calls++;
    memcpy(test->dst, test->src, size * test->block_bytes);
}

static void reduce(const Case *test, MPI_Op op) {
    int root = test->count % size;
    MPI_Allreduce(test->src, test->dst, test->count, test->type, op, WORLD);
    check(test, 1);
    MPI_Allreduce(MPI_IN_PLACE, test->dst, test->count, test->type, op, WORLD);
    check(test, 1);
    MPI_Reduce(test->src, rank == root ? test->dst : NULL, test->count, test->type, op, root, WORLD);
    check(test, 1);
    MPI_Reduce(rank == 0 ? MPI_IN_PLACE : test->dst, test->dst, test->count, test->type, op, 0, WORLD);
    check(test, 1);
    MPI_Reduce_scatter_block(test->src, test->dst, test->count, test->type, op, WORLD);
    check(test, 1);
    MPI_Reduce_scatter_block(MPI_IN_PLACE, test->dst, test->count, test->type, op, WORLD);
    check(test, 1);
}

static void move(const Case *test) {
    MPI_Allgather(test->src, test->count, test->type, test->dst, test->count, test->type, WORLD);
    check(test, size);
    MPI_Allgather(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, test->dst, test->count, test->type, WORLD);
    check(test, size);
    MPI_Alltoall(test->src, test->count, test->type, test->dst, test->count, test->type, WORLD);
    check(test, size);
    MPI_Alltoall(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, test->dst, test->count, test->type, WORLD);
    check(test, size);
    MPI_Bcast(test->dst, test->count, test->type, test->count % size, WORLD);
    check(test, 1);
    MPI_Barrier(WORLD);
    check(test, 0);
}

static void run(const Case *test, const MPI_Op *ops, size_t op_count) {
    memcpy(test->dst, test->src, size * test->block_bytes);
    for (size_t i = 0; i < op_count; i++) reduce(test, ops[i]);
    move(test);
}

/* Values are so small that no order of operations rounds or overflows. */
static int value_at(size_t index) {
    return (index * 7 + rank * 5 + index / 3) % 3;
}

static const int COUNTS[] = {0, 1, 151, 22651};

/* Runs every count on the C type `T`, which is MPI's `type`, with the operators that follow. */
#define CASES(T, type, ...)                                             \
    for (size_t n = 0; n < sizeof COUNTS / sizeof *COUNTS; n++) {       \
        MPI_Op ops[] = {__VA_ARGS__};                                   \
        size_t elements = (size_t)COUNTS[n] * size;                     \
        T *src = calloc(elements + 1, sizeof(T));                       \
        T *dst = calloc(elements + 1, sizeof(T));                       \
        for (size_t i = 0; i < elements; i++) src[i] = (T)value_at(i);  \
        Case test = {type, COUNTS[n], COUNTS[n] * sizeof(T), src, dst}; \
        run(&test, ops, sizeof ops / sizeof *ops);                      \
        free(src);                                                      \
        free(dst);                                                      \
    }

#define ARITHMETIC MPI_SUM, MPI_PROD, MPI_MIN, MPI_MAX
#define BITWISE MPI_BAND, MPI_BOR, MPI_BXOR
#define LOGICAL MPI_LAND, MPI_LOR, MPI_LXOR

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
    CASES(double, MPI_DOUBLE, ARITHMETIC)
    CASES(float, MPI_FLOAT, ARITHMETIC)
    CASES(int, MPI_INT, ARITHMETIC, BITWISE, LOGICAL)
    CASES(unsigned long, MPI_UNSIGNED_LONG, ARITHMETIC, BITWISE, LOGICAL)
    CASES(short, MPI_SHORT, ARITHMETIC, LOGICAL)
    CASES(uint8_t, MPI_UINT8_T, ARITHMETIC)
    CASES(unsigned char, MPI_BYTE, BITWISE)
    CASES(bool, MPI_C_BOOL, LOGICAL)
    CASES(double complex, MPI_C_DOUBLE_COMPLEX, MPI_SUM, MPI_PROD)
    CASES(float complex, MPI_C_FLOAT_COMPLEX, MPI_SUM)

    uint64_t *digests = calloc(size, sizeof digest);
    PMPI_Gather(&digest, 1, MPI_UINT64_T, digests, 1, MPI_UINT64_T, 0, WORLD);
    if (rank == 0) {
        for (int other = 0; other < size; other++) printf("digest %016llx\n", (unsigned long long)digests[other]);
        printf("calls %d\n", calls);
    }
    return MPI_Finalize();
}
