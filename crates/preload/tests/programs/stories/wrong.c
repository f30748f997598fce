/* Wrong programs, which the layer must report. */

#include "stories.h"

/* The class of the last error that the handler got. */
static int handled;

static void handler(MPI_Comm *comm, int *code, ...) {
    EXPECT(*comm == WORLD);
    MPI_Error_class(*code, &handled);
}

static bool fails_with(int class, int code) {
    return code != MPI_SUCCESS && handled == class;
}

/* Makes an MPI_Alltoallw of one integer for each rank, except that the first rank sends `to_second` to the second. */
static int swap_integers(int to_second) {
    int src[size + 1], dst[size], sent[size], received[size], offsets[size];
    MPI_Datatype ints[size];
    for (int peer = 0; peer < size; peer++) {
        src[peer] = rank;
        dst[peer] = -1;
        sent[peer] = rank == 0 && peer == 1 ? to_second : 1;
        received[peer] = 1;
        offsets[peer] = peer * sizeof(int);
        ints[peer] = MPI_INT;
    }
    int code = MPI_Alltoallw(src, sent, offsets, ints, dst, received, offsets, ints, WORLD);
    for (int peer = 0; peer < size; peer++) EXPECT(dst[peer] == (code == MPI_SUCCESS ? peer : -1));
    return code;
}

void errors(void) {
    int data[2] = {1, 1};
    int sum[2] = {0, 0};
    MPI_Errhandler own;
    MPI_Comm_create_errhandler(handler, &own);
    MPI_Comm_set_errhandler(WORLD, own);
    EXPECT(fails_with(MPI_ERR_ROOT, MPI_Bcast(data, 1, MPI_INT, size, WORLD)));
    EXPECT(fails_with(MPI_ERR_COUNT, MPI_Bcast(data, -1, MPI_INT, 0, WORLD)));
#ifdef OPEN_MPI /* MPICH 4.0 crashes on this one, with or without us. */
    EXPECT(fails_with(MPI_ERR_COUNT, MPI_Allreduce(data, sum, -1, MPI_INT, MPI_SUM, WORLD)));
#endif
    EXPECT(fails_with(MPI_ERR_OP, MPI_Allreduce(data, sum, 1, MPI_FLOAT, MPI_BAND, WORLD)));
    EXPECT(fails_with(MPI_ERR_TYPE, MPI_Bcast(data, 1, MPI_DATATYPE_NULL, 0, WORLD)));
    EXPECT(MPI_Allreduce(data, sum, 1 + rank % 2, MPI_INT, MPI_SUM, WORLD) == MPI_ERR_NOT_SAME);
    EXPECT(handled == MPI_ERR_NOT_SAME && sum[0] == 0 && count_ranks(WORLD) == size);
    /* After the first of these, all ranks but one have a plan for their blocks. */
    EXPECT(swap_integers(1) == MPI_SUCCESS);
    EXPECT(swap_integers(2) == MPI_ERR_NOT_SAME);
    EXPECT((rank == 0 ? MPI_Barrier(WORLD) : swap_integers(1)) == MPI_ERR_NOT_SAME);
    EXPECT(swap_integers(1) == MPI_SUCCESS);
}

/* Receivers offer more room than is sent, which is wrong by the standard, and Open MPI runs. */
void room(void) {
    enum { ROOM = 100000 };
    static int data[ROOM];
    for (int sent = 3; sent < ROOM; sent *= 150) {
        for (int i = 0; i < ROOM; i++) data[i] = rank == 0 ? i : -1;
        MPI_Bcast(data, rank == 0 ? sent : ROOM, MPI_INT, 0, WORLD);
        EXPECT(data[sent - 1] == sent - 1 && (rank == 0 || data[sent] == -1));
    }
}

void mismatch(void) {
    if (rank == 0) {
        MPI_Barrier(WORLD);
    } else {
        count_ranks(WORLD);
    }
}

void late(void) {
    MPI_Barrier(WORLD);
    if (rank == 1) sleep(2);
    MPI_Barrier(WORLD);
}

/* Every rank takes itself for the root, so nobody reads a record that would show the mistake. */
static void broadcast_from_self(int *data) {
    MPI_Bcast(data, 1, MPI_INT, rank, WORLD);
}

/* The argument names a wrong call in which somebody doesn't wait. No receiver may return from it. */
void eager(void) {
    int data[2] = {rank, rank};
    int all[64];
    MPI_Barrier(WORLD);
    if (argument_is("long")) {
        MPI_Bcast(data, rank == 0 ? 2 : 1, MPI_INT, 0, WORLD);
        EXPECT(rank == 0);
    } else if (argument_is("part")) {
        MPI_Gather(data, rank == 0 ? 1 : 2, MPI_INT, all, 1, MPI_INT, 0, WORLD);
        EXPECT(rank != 0);
    } else if (argument_is("no root")) {
        MPI_Bcast(data, 1, MPI_INT, (rank + 1) % size, WORLD);
        EXPECT(false);
    } else if (argument_is("operator")) {
        MPI_Reduce(data, all, 1, MPI_INT, rank == 0 ? MPI_SUM : MPI_MAX, 0, WORLD);
        EXPECT(rank != 0);
    } else if (argument_is("other call")) {
        if (rank == 0) {
            count_ranks(WORLD);
        } else {
            MPI_Bcast(data, 1, MPI_INT, 0, WORLD);
        }
        EXPECT(false);
    } else if (argument_is("roots")) {
        /* Only MPI_Finalize can find this one. */
        broadcast_from_self(data);
        return;
    } else if (argument_is("roots, a barrier")) {
        broadcast_from_self(data);
        MPI_Barrier(WORLD);
        EXPECT(false);
    } else if (argument_is("roots, a receiver")) {
        broadcast_from_self(data);
        MPI_Bcast(data, 1, MPI_INT, 0, WORLD);
        EXPECT(rank == 0);
    } else if (argument_is("roots for ever")) {
        /* The ring of records is shorter than this, and the mistake must show within a lap. */
        for (int call = 0; call < 202; call++) broadcast_from_self(data);
        EXPECT(false);
    }
    /* A sender waits here for its receiver to end the job. Open MPI 4's launcher can crash or hang if one rank aborts
     * while another is in MPI_Finalize. */
    PMPI_Barrier(WORLD);
}
