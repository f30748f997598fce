/* What the C programs here share: the median of their times, and the JSON of `allcomm bench`. */

#ifndef REPORT_H
#define REPORT_H

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

/* The two sides of a comparison. The preloaded library takes over the MPI_ names, and doesn't see the PMPI_ ones. */
enum side { PRELOADED, PLAIN_MPI, SIDES };

static int ascending(const void *left, const void *right) {
    double a = *(const double *)left;
    double b = *(const double *)right;
    return (a > b) - (a < b);
}

/* Sorts the times, and returns their median. */
static double median(double *times, int count) {
    qsort(times, count, sizeof *times, ascending);
    return times[count / 2];
}

/* Prints one row, and before the first row the opening of the report. Only rank 0 calls it. */
static void print_row(const char *name, long bytes, double preloaded_us, double plain_us) {
    static int rows_printed;
    fputs(rows_printed == 0 ? "{\"rows\": [\n" : ",\n", stdout);
    rows_printed++;
    printf("{\"collective\": \"%s\", \"bytes\": %ld, \"time_us\": %g,", name, bytes, preloaded_us);
    printf(" \"peers\": [{\"name\": \"mpi\", \"time_us\": %g}]}", plain_us);
}

static void print_end_of_report(void) {
    puts("\n]}");
}

static void abort_on_wrong_result(const char *name) {
    fprintf(stderr, "wrong result of %s\n", name);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

#endif
