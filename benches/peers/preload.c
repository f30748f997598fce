/* Times MPI_Allreduce, which the preloaded library takes over, beside PMPI_Allreduce, which it doesn't see.
 *
 *     mpirun -n 8 -x LD_PRELOAD=liballcomm_preload.so ./preload SECONDS [BYTES...]
 *
 * The method and the JSON are those of `allcomm bench`. With no sizes, it times calls that the library passes on to MPI.
 */

#include <mpi.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <time.h>

#include "report.h"

enum {
    /* The sides take this many turns each. */
    ROUNDS = 7,
    WARM_UP_CALLS = 2,
    /* The ranks' counters lie this far apart, so that no two share a pair of cache lines. */
    COUNTER_BYTES = 128,
    /* After so many spins, a rank that waits in line_up lets MPI make progress. */
    SPINS_BEFORE_POLLING = 10000,
    /* The inputs start from a number that counts the calls modulo this, so that all sums are exact. */
    DIFFERENT_INPUTS = 1000,
    PASSED_THROUGH_CALLS = 200000,
};

typedef int allreduce(const void *, void *, int, MPI_Datatype, MPI_Op, MPI_Comm);
static allreduce *const contenders[SIDES] = {[PRELOADED] = MPI_Allreduce, [PLAIN_MPI] = PMPI_Allreduce};

static int rank;
static int size;

/* Shared memory in which each rank counts its calls of line_up. */
static char *counters;

static atomic_long *counter_of(int owner) {
    return (atomic_long *)(counters + owner * COUNTER_BYTES);
}

static double now_us(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e6 + time.tv_nsec / 1e3;
}

/* A barrier that uses neither side's collectives. */
static void line_up(void) {
    static long arrivals;
    arrivals++;
    atomic_store_explicit(counter_of(rank), arrivals, memory_order_release);
    bool is_anyone_absent = true;
    for (int spins = 0; is_anyone_absent; spins++) {
        is_anyone_absent = false;
        for (int other = 0; other < size; other++) is_anyone_absent |= *counter_of(other) < arrivals;
        if (spins > SPINS_BEFORE_POLLING) {
            int found;
            MPI_Iprobe(MPI_ANY_SOURCE, 0, MPI_COMM_WORLD, &found, MPI_STATUS_IGNORE);
        }
    }
}

/* Times `calls` all-reduces of `len` doubles one by one, and checks each. `times` gets the slowest rank's time for each. */
static void time_calls(allreduce *call, double *src, double *dst, int len, double *times, int calls) {
    static int first;
    for (int index = 0; index < calls; index++) {
        first = (first + 1) % DIFFERENT_INPUTS;
        for (int i = 0; i < len; i++) src[i] = first + rank + i;
        /* The ranks leave a second barrier closer together than the first. */
        line_up();
        line_up();
        double start = now_us();
        call(src, dst, len, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
        times[index] = now_us() - start;
        line_up();
        bool is_wrong = false;
        for (int i = 0; i < len; i++) is_wrong |= dst[i] != size * (first + i + (size - 1) / 2.0);
        if (is_wrong) abort_on_wrong_result("all-reduce");
    }
    PMPI_Allreduce(MPI_IN_PLACE, times, calls, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
}

/* Compares the sides' all-reduces of `len` doubles, for about so many `seconds` each. */
static void compare_all_reduces(int len, double seconds) {
    double *src = calloc(len, sizeof *src);
    double *dst = calloc(len, sizeof *dst);
    double warm_up_times[WARM_UP_CALLS];
    for (int side = 0; side < SIDES; side++) time_calls(contenders[side], src, dst, len, warm_up_times, WARM_UP_CALLS);

    /* Writing, lining up and checking are taken to cost as much again as MPI's call, and 2 us more. */
    double cost_us = 2 * warm_up_times[WARM_UP_CALLS - 1] + 2;
    int calls_per_round = 1 + seconds * 1e6 / ROUNDS / cost_us;
    int calls = ROUNDS * calls_per_round;
    double *times[SIDES];
    for (int side = 0; side < SIDES; side++) times[side] = calloc(calls, sizeof(double));
    for (int round = 0; round < ROUNDS; round++) {
        for (int side = 0; side < SIDES; side++) {
            time_calls(contenders[side], src, dst, len, times[side] + round * calls_per_round, calls_per_round);
        }
    }
    if (rank == 0) {
        print_row("all-reduce", len * sizeof(double), median(times[PRELOADED], calls), median(times[PLAIN_MPI], calls));
    }
    for (int side = 0; side < SIDES; side++) free(times[side]);
    free(src);
    free(dst);
}

/* Returns the time of a scalar call on one rank, where MPI's own part is smallest. The calls are made back to back. */
static double time_on_one_rank(allreduce *call, MPI_Op op) {
    double start = now_us();
    for (double value = 0; value < PASSED_THROUGH_CALLS; value++) {
        double result;
        call(&value, &result, 1, MPI_DOUBLE, op, MPI_COMM_SELF);
        if (result != value) abort_on_wrong_result("all-reduce");
    }
    return (now_us() - start) / PASSED_THROUGH_CALLS;
}

static void compare_passed_through(const char *name, MPI_Op op) {
    double times[SIDES][ROUNDS];
    for (int round = 0; round < ROUNDS; round++) {
        for (int side = 0; side < SIDES; side++) times[side][round] = time_on_one_rank(contenders[side], op);
    }
    if (rank == 0) print_row(name, sizeof(double), median(times[PRELOADED], ROUNDS), median(times[PLAIN_MPI], ROUNDS));
}

/* A user's operator. One rank has nothing to reduce, so MPI never calls it. */
static void never_called(void *in, void *inout, int *len, MPI_Datatype *type) {
    (void)in;
    (void)inout;
    (void)len;
    (void)type;
    abort();
}

/* Sets up `counters`, in a window that rank 0 allocates. */
static MPI_Win share_counters(void) {
    MPI_Win window;
    MPI_Aint bytes = rank == 0 ? size * COUNTER_BYTES : 0;
    int displacement_unit = 1;
    MPI_Win_allocate_shared(bytes, displacement_unit, MPI_INFO_NULL, MPI_COMM_WORLD, &counters, &window);
    MPI_Win_shared_query(window, 0, &bytes, &displacement_unit, &counters);
    *counter_of(rank) = 0;
    PMPI_Barrier(MPI_COMM_WORLD);
    return window;
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Win window = share_counters();

    for (int arg = 2; arg < argc; arg++) compare_all_reduces(atol(argv[arg]) / sizeof(double), atof(argv[1]));
    if (argc == 2) {
        MPI_Op user_op;
        int commutes = 1;
        MPI_Op_create(never_called, commutes, &user_op);
        compare_passed_through("one rank", MPI_SUM);
        compare_passed_through("a user's operator", user_op);
    }
    if (rank == 0) print_end_of_report();
    MPI_Win_free(&window);
    return MPI_Finalize();
}
