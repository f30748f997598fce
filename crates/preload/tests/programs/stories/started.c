/* Programs with non-blocking all-reduces and barriers, which must keep MPI's rules of progress. */

#include "stories.h"

#ifdef WRAPS_WAIT
/* A profiler that knows only older calls does this. */
int MPI_Wait(MPI_Request *request, MPI_Status *status) {
    return PMPI_Wait(request, status);
}
#endif

static int sum_of(int value) {
    return size * value + size * (size - 1) / 2;
}

/* Rank 0 completes the call while the others are blocked in a receive, of a message that it sends only afterwards. */
void elsewhere(void) {
    int total = 7 + rank;
    MPI_Request requests[2];
    MPI_Iallreduce(MPI_IN_PLACE, &total, 1, MPI_INT, MPI_SUM, WORLD, &requests[0]);
    MPI_Ibarrier(WORLD, &requests[1]);
    if (rank != 0) MPI_Recv(NULL, 0, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
    MPI_Wait(&requests[1], MPI_STATUS_IGNORE);
    MPI_Wait(&requests[0], MPI_STATUS_IGNORE);
    EXPECT(total == sum_of(7) && requests[0] == MPI_REQUEST_NULL);
    if (rank == 0) {
        for (int to = 1; to < size; to++) MPI_Send(NULL, 0, MPI_INT, to, 0, WORLD);
    }
}

/* Rank 0 starts far more calls than a ring holds before the others start any, and the communicator goes before they end. */
void crowd(void) {
    enum { CALLS = 1000, MAX_COUNT = 100 };
    static int data[CALLS][MAX_COUNT];
    static MPI_Request requests[CALLS];
    for (int round = 0; round < 3; round++) {
        MPI_Comm comm;
        MPI_Comm_dup(WORLD, &comm);
        if (rank != 0) MPI_Recv(NULL, 0, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
        for (int call = 0; call < CALLS; call++) {
            int count = call % MAX_COUNT;
            for (int i = 0; i < count; i++) data[call][i] = round + call + i + rank;
            MPI_Iallreduce(MPI_IN_PLACE, data[call], count, MPI_INT, MPI_SUM, comm, &requests[call]);
        }
        if (rank == 0) {
            for (int to = 1; to < size; to++) MPI_Send(NULL, 0, MPI_INT, to, 0, WORLD);
        }
        EXPECT(count_ranks(comm) == size);
        MPI_Comm_free(&comm);
        MPI_Waitall(CALLS, requests, MPI_STATUSES_IGNORE);
        for (int call = 0; call < CALLS; call++) {
            for (int i = 0; i < call % MAX_COUNT; i++) EXPECT(data[call][i] == sum_of(round + call + i));
        }
    }
}

typedef enum { WAITANY, WAITSOME, TESTANY, TESTSOME, TESTALL, GET_STATUS, WAYS } Way;

/* Returns once the second of three `requests` is complete. The first is not active, and the last is null. */
static void complete_second(Way way, MPI_Request *requests) {
    int index = -1;
    int is_over = 0;
    while (!is_over) {
        switch (way) {
        case WAITANY: is_over = MPI_Waitany(3, requests, &index, MPI_STATUS_IGNORE) == MPI_SUCCESS; break;
        case WAITSOME: MPI_Waitsome(3, requests, &is_over, &index, MPI_STATUSES_IGNORE); break;
        case TESTANY: MPI_Testany(3, requests, &index, &is_over, MPI_STATUS_IGNORE); break;
        case TESTSOME: MPI_Testsome(3, requests, &is_over, &index, MPI_STATUSES_IGNORE); break;
        case TESTALL: MPI_Testall(3, requests, &is_over, MPI_STATUSES_IGNORE); break;
        default: MPI_Request_get_status(requests[1], &is_over, MPI_STATUS_IGNORE);
        }
    }
    if (way == GET_STATUS) MPI_Wait(&requests[1], MPI_STATUS_IGNORE);
    EXPECT(requests[1] == MPI_REQUEST_NULL && (way >= TESTALL || index == 1));
}

/* Every kind of test and wait completes our requests, and MPI's own while one of ours can't complete. */
void mixed(void) {
    MPI_Request requests[3] = {MPI_REQUEST_NULL, MPI_REQUEST_NULL, MPI_REQUEST_NULL};
    MPI_Recv_init(NULL, 0, MPI_INT, 0, 1, WORLD, &requests[0]);
    for (Way way = 0; way < WAYS; way++) {
        struct { double value; int rank; } ours = {rank, rank}, most = {-1, -1};
        if (rank == size - 1) usleep(2000);
        MPI_Iallreduce(&ours, &most, 1, MPI_DOUBLE_INT, MPI_MAXLOC, WORLD, &requests[1]);
        complete_second(way, requests);
        EXPECT(most.value == size - 1 && most.rank == size - 1);

        MPI_Request barrier;
        if (rank == 0) {
            MPI_Ibarrier(WORLD, &barrier);
            MPI_Issend(NULL, 0, MPI_INT, 1, 0, WORLD, &requests[1]);
            complete_second(way, requests);
            int is_over = 1;
            MPI_Test(&barrier, &is_over, MPI_STATUS_IGNORE);
            EXPECT(!is_over);
            MPI_Send(NULL, 0, MPI_INT, 1, 0, WORLD);
        } else {
            for (int i = 0; i < 2 && rank == 1; i++) MPI_Recv(NULL, 0, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
            MPI_Ibarrier(WORLD, &barrier);
        }
        MPI_Wait(&barrier, MPI_STATUS_IGNORE);
    }
    MPI_Request_free(&requests[0]);
}

/* The ranks pass different counts, or with the argument "late", rank 1 keeps the others waiting. */
void unlike(void) {
    int data[2] = {1, 1};
    MPI_Request request;
    bool is_late = argument_is("late");
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    if (is_late && rank == 1) usleep(1500000);
    MPI_Iallreduce(MPI_IN_PLACE, data, is_late ? 1 : 1 + rank % 2, MPI_INT, MPI_SUM, WORLD, &request);
    if (is_late) {
        int index;
        EXPECT(MPI_Waitany(1, &request, &index, MPI_STATUS_IGNORE) == MPI_SUCCESS);
    } else {
        /* The error is that call's alone, though the wait for a later one finds it. */
        MPI_Request later;
        int class;
        MPI_Ibarrier(WORLD, &later);
        EXPECT(MPI_Wait(&later, MPI_STATUS_IGNORE) == MPI_SUCCESS);
        MPI_Error_class(MPI_Wait(&request, MPI_STATUS_IGNORE), &class);
        EXPECT(class == MPI_ERR_NOT_SAME);
    }
    EXPECT(data[0] == (is_late ? size : 1));
    elsewhere();
}
