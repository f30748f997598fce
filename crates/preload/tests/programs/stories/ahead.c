/* Programs in which a sender makes its collectives before a receiver has begun them. The standard forbids
 * relying on that, and Open MPI runs them. */

#include "stories.h"

enum { LEADER = 0, FOLLOWER = 1, MAX_COUNT = 4096, MAX_RANKS = 8 };

/* The calls in which data flow from the leader to the follower. */
typedef enum { BROADCASTS, REDUCES_AND_GATHERS } Flow;

/* The root makes its calls before any other rank has begun them. */
void ahead(void) {
    MPI_Barrier(WORLD);
    if (rank != 0) MPI_Recv(NULL, 0, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
    for (int i = 0; i < 20; i++) {
        int value = rank == 0 ? i : -1;
        MPI_Bcast(&value, 1, MPI_INT, 0, WORLD);
        EXPECT(value == i);
    }
    if (rank == 0) {
        for (int to = 1; to < size; to++) MPI_Send(NULL, 0, MPI_INT, to, 0, WORLD);
    }
}

static void make_call(MPI_Comm comm, int call, int count, Flow flow) {
    static int data[MAX_COUNT];
    static int all[MAX_RANKS * MAX_COUNT];
    for (int i = 0; i < count; i++) data[i] = call + i + rank;
    if (flow == BROADCASTS) {
        MPI_Bcast(data, count, MPI_INT, LEADER, comm);
        for (int i = 0; i < count; i++) EXPECT(data[i] == call + i);
    } else if (call % 2 == 1) {
        MPI_Reduce(data, all, count, MPI_INT, MPI_SUM, FOLLOWER, comm);
        if (rank != FOLLOWER) return;
        for (int i = 0; i < count; i++) EXPECT(all[i] == size * (call + i) + size * (size - 1) / 2);
    } else {
        MPI_Gather(data, count, MPI_INT, all, count, MPI_INT, FOLLOWER, comm);
        if (rank != FOLLOWER) return;
        for (int i = 0; i < size * count; i++) EXPECT(all[i] == call + i % count + i / count);
    }
}

/* The leader makes so many `calls` of `count` integers, and then sends a message that the follower awaits before its own. */
static void lead(MPI_Comm comm, int calls, int count, Flow flow) {
    if (rank == FOLLOWER) MPI_Recv(NULL, 0, MPI_INT, LEADER, 0, comm, MPI_STATUS_IGNORE);
    for (int call = 0; call < calls; call++) make_call(comm, call, count, flow);
    if (rank == LEADER) MPI_Send(NULL, 0, MPI_INT, FOLLOWER, 0, comm);
}

static Flow flow_of(int round) {
    return round % 2 == 0 ? BROADCASTS : REDUCES_AND_GATHERS;
}

/* The leader runs ahead from a communicator's first collective, however that was made. */
void first(void) {
    enum { WAYS = 6 };
    MPI_Comm made[WAYS];
    MPI_Group all;
    int is_periodic = 0;
    int is_kept = 1;
    lead(WORLD, 1, 1, BROADCASTS);
    MPI_Comm_group(WORLD, &all);
    MPI_Comm_dup(WORLD, &made[0]);
    MPI_Comm_split(WORLD, 0, rank, &made[1]);
    MPI_Comm_create_group(WORLD, all, 0, &made[2]);
    MPI_Cart_create(WORLD, 1, &size, &is_periodic, 0, &made[3]);
    MPI_Cart_sub(made[3], &is_kept, &made[4]);
    MPI_Dist_graph_create_adjacent(WORLD, 0, &rank, &rank, 0, &rank, &rank, MPI_INFO_NULL, 0, &made[5]);
    for (int i = 0; i < WAYS; i++) lead(made[i], 2, 1, flow_of(i));

    /* Communicators that have no collective leave room for one that has. */
    MPI_Comm last;
    for (int i = 0; i < 100; i++) MPI_Comm_dup(WORLD, &last);
    EXPECT(count_ranks(last) == size);
}

/* The short calls fill the ring of records, and the long ones the room for payloads. In all they need three backlogs. */
void far(void) {
    for (int round = 0; round < 4; round++) {
        lead(WORLD, 5000, 1, flow_of(round));
        lead(WORLD, 750, MAX_COUNT, flow_of(round));
        /* In the first two rounds the leader goes straight on, so that it must use the room that the follower frees. */
        if (round < 2) continue;
        /* Once the follower has kept up for a while, the backlog's memory is freed. */
        MPI_Barrier(WORLD);
        for (int i = 0; i < 256; i++) {
            int value = 0;
            MPI_Bcast(&value, 1, MPI_INT, 0, WORLD);
        }
    }
}

/* The leader can't go on, and the report must say why. With the argument "first", it is held by a communicator's set-up. */
void held(void) {
    MPI_Comm comm = WORLD;
    if (argument_is("first")) {
        MPI_Request request;
        MPI_Comm_idup(WORLD, &comm, &request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    }
    lead(comm, 2000, MAX_COUNT, BROADCASTS);
}
