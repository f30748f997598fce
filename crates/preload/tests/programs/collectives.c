/* Every collective that the layer takes, on many types and lengths. Prints a digest of all ranks' results. */

#include <complex.h>
#include <mpi.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int rank, size, calls;
static uint64_t digest = 14695981039346656037u;

static void note(const void *data, size_t bytes) {
    for (size_t i = 0; i < bytes; i++) digest = (digest ^ ((const unsigned char *)data)[i]) * 1099511628211u;
    calls++;
}

/* Values are so small that no order of operations rounds or overflows. */
#define CASES(T, type, ...) \
    for (int n = 0; n < 30000; n = n * 150 + 1) { \
        MPI_Op ops[] = {__VA_ARGS__}; \
        size_t all = (size_t)n * size; \
        T *src = calloc(all + 1, sizeof(T)), *dst = calloc(all + 1, sizeof(T)); \
        for (size_t i = 0; i < all; i++) src[i] = (T)((i * 7 + rank * 5 + i / 3) % 3); \
        MPI_Comm w = MPI_COMM_WORLD; \
        int root = n % size; \
        for (size_t k = 0; k < sizeof ops / sizeof *ops; k++) { \
            STEP(MPI_Allreduce(src, dst, n, type, ops[k], w), n); \
            STEP(MPI_Allreduce(MPI_IN_PLACE, dst, n, type, ops[k], w), n); \
            STEP(MPI_Reduce(src, rank == root ? dst : NULL, n, type, ops[k], root, w), n); \
            STEP(MPI_Reduce(rank ? dst : MPI_IN_PLACE, dst, n, type, ops[k], 0, w), n); \
            STEP(MPI_Reduce_scatter_block(src, dst, n, type, ops[k], w), n); \
            STEP(MPI_Reduce_scatter_block(MPI_IN_PLACE, dst, n, type, ops[k], w), n); \
        } \
        STEP(MPI_Allgather(src, n, type, dst, n, type, w), all); \
        STEP(MPI_Allgather(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, dst, n, type, w), all); \
        STEP(MPI_Alltoall(src, n, type, dst, n, type, w), all); \
        STEP(MPI_Alltoall(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, dst, n, type, w), all); \
        STEP(MPI_Bcast(dst, n, type, root, w), n); \
        STEP(MPI_Barrier(w), 0); \
        free(src), free(dst); \
    }
#define STEP(call, count) memcpy(dst, src, all * sizeof *dst), call, note(dst, (count) * sizeof *dst)

#define ARITHMETIC MPI_SUM, MPI_PROD, MPI_MIN, MPI_MAX
#define BITWISE MPI_BAND, MPI_BOR, MPI_BXOR
#define LOGICAL MPI_LAND, MPI_LOR, MPI_LXOR

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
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
    PMPI_Gather(&digest, 1, MPI_UINT64_T, digests, 1, MPI_UINT64_T, 0, MPI_COMM_WORLD);
    for (int r = 0; r < size && rank == 0; r++) printf("digest %016llx\n", (unsigned long long)digests[r]);
    if (rank == 0) printf("calls %d\n", calls);
    return MPI_Finalize();
}
