/* Times MPI_Allreduce, which the preloaded library takes, beside PMPI_Allreduce, which it doesn't see.
 *
 *     mpirun -n 8 -x LD_PRELOAD=liballcomm_preload.so ./preload SECONDS [BYTES...]
 *
 * The method and the JSON are those of `allcomm bench`. With no sizes, it times calls that are passed through.
 */

#include <mpi.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#define WORLD MPI_COMM_WORLD
enum { ROUNDS = 7, LINE = 128 / sizeof(atomic_long) };

typedef int allreduce(const void *, void *, int, MPI_Datatype, MPI_Op, MPI_Comm);
static allreduce *const contenders[2] = {MPI_Allreduce, PMPI_Allreduce};

static int rank, size, calls;
static atomic_long *arrivals;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e6 + time.tv_nsec / 1e3;
}

static void meet(void) {
    static long round;
    atomic_store_explicit(arrivals + rank * LINE, ++round, memory_order_release);
    for (int absent = 1, spins = 0, found; absent; spins++) {
        absent = 0;
        for (int other = 0; other < size; other++) absent |= arrivals[other * LINE] < round;
        if (spins > 10000) MPI_Iprobe(MPI_ANY_SOURCE, 0, WORLD, &found, MPI_STATUS_IGNORE);
    }
}

static void batch(allreduce *call, double *src, double *dst, int n, double *times, int count) {
    for (int k = 0; k < count; k++) {
        int first = ++calls % 1000, wrong = 0;
        for (int i = 0; i < n; i++) src[i] = first + rank + i;
        meet(), meet();
        double start = now();
        call(src, dst, n, MPI_DOUBLE, MPI_SUM, WORLD);
        times[k] = now() - start;
        meet();
        for (int i = 0; i < n; i++) wrong |= dst[i] != size * (first + i + (size - 1) / 2.0);
        if (wrong) fprintf(stderr, "wrong result\n"), MPI_Abort(WORLD, 1);
    }
    PMPI_Allreduce(MPI_IN_PLACE, times, count, MPI_DOUBLE, MPI_MAX, WORLD);
}

/* Back to back on one rank, where MPI's own part is smallest. */
static void passed(allreduce *call, MPI_Op op, double *time) {
    enum { CALLS = 200000 };
    double start = now(), result;
    for (double value = 0; value < CALLS; value++) {
        call(&value, &result, 1, MPI_DOUBLE, op, MPI_COMM_SELF);
        if (result != value) fprintf(stderr, "wrong result\n"), MPI_Abort(WORLD, 1);
    }
    *time = (now() - start) / CALLS;
}

static void never_called(void *in, void *inout, int *n, MPI_Datatype *type) {
    (void)in, (void)inout, (void)n, (void)type;
    abort();
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void print_row(const char *name, long bytes, double *times, int count) {
    static int rows;
    for (int side = 0; side < 2; side++) qsort(times + side * count, count, sizeof *times, ascending);
    if (rank == 0)
        printf("%s{\"collective\": \"%s\", \"bytes\": %ld, \"time_us\": %g,"
               " \"peers\": [{\"name\": \"mpi\", \"time_us\": %g}]}",
               rows++ ? ",\n" : "{\"rows\": [\n", name, bytes, times[count / 2], times[count + count / 2]);
}

int main(int argc, char **argv) {
    MPI_Win window;
    MPI_Aint room;
    MPI_Op user;
    int unit;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
    MPI_Win_allocate_shared(rank ? 0 : size * 128, 1, MPI_INFO_NULL, WORLD, &arrivals, &window);
    MPI_Win_shared_query(window, 0, &room, &unit, &arrivals);
    arrivals[rank * LINE] = 0;
    PMPI_Barrier(WORLD);

    for (int arg = 2; arg < argc; arg++) {
        int n = atol(argv[arg]) / sizeof(double);
        double *src = calloc(n, sizeof *src), *dst = calloc(n, sizeof *dst), warm[2];
        for (int side = 0; side < 2; side++) batch(contenders[side], src, dst, n, warm, 2);
        int count = 1 + atof(argv[1]) * 1e6 / ROUNDS / (2 * warm[1] + 2);
        double *times = calloc(2 * ROUNDS * count, sizeof *times);
        for (int turn = 0; turn < 2 * ROUNDS; turn++)
            batch(contenders[turn % 2], src, dst, n, times + (turn % 2 * ROUNDS + turn / 2) * count, count);
        print_row("all-reduce", n * sizeof(double), times, ROUNDS * count);
        free(src), free(dst), free(times);
    }
    MPI_Op_create(never_called, 1, &user);
    for (int kind = 0; kind < 2 && argc == 2; kind++) {
        double times[2 * ROUNDS];
        for (int turn = 0; turn < 2 * ROUNDS; turn++)
            passed(contenders[turn % 2], kind ? user : MPI_SUM, times + turn % 2 * ROUNDS + turn / 2);
        print_row(kind ? "a user's operator" : "one rank", sizeof(double), times, ROUNDS);
    }
    if (rank == 0) puts("\n]}");
    MPI_Win_free(&window);
    return MPI_Finalize();
}
