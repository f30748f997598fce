/* Valid programs that a careless layer would break, and wrong ones that it should report. */

#define _GNU_SOURCE
#include <arpa/inet.h>
#include <dlfcn.h>
#include <mpi.h>
#ifdef OPEN_MPI
#include <mpi-ext.h>
#endif
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#define WORLD MPI_COMM_WORLD
#define EXPECT(claim) ((claim) ? 0 : (fprintf(stderr, "line %d: not %s\n", __LINE__, #claim), MPI_Abort(WORLD, 9)))

static int rank, size;

static int count_ranks(MPI_Comm comm) {
    int one = 1, sum = 0;
    EXPECT(MPI_Allreduce(&one, &sum, 1, MPI_INT, MPI_SUM, comm) == MPI_SUCCESS);
    return sum;
}

static void add(void *in, void *inout, int *n, MPI_Datatype *type) {
    (void)type;
    for (int i = 0; i < *n; i++) ((int *)inout)[i] += ((int *)in)[i];
}

static void types(void) {
    MPI_Datatype every_other;
    MPI_Type_vector(4, 1, 2, MPI_INT, &every_other);
    MPI_Type_commit(&every_other);
    for (int odd = 0; odd < size; odd++) {
        int step = rank == odd ? 2 : 1, data[8] = {0}, all[4 * 8];
        for (int i = 0; i < 4 && rank == 0; i++) data[i * step] = i + 1;
        MPI_Bcast(data, step == 2 ? 1 : 4, step == 2 ? every_other : MPI_INT, 0, WORLD);
        MPI_Allgather(data, step == 2 ? 1 : 4, step == 2 ? every_other : MPI_INT, all, 4, MPI_INT, WORLD);
        EXPECT(data[3 * step] == 4 && all[4 * size - 1] == 4 && all[1] == 2);
    }
    int pair[2] = {rank, rank}, sum;
    MPI_Bcast(pair, rank ? 2 : 1, rank ? MPI_INT : MPI_2INT, 1, WORLD);
    EXPECT(pair[0] == 1 && pair[1] == 1);
    struct { double value; int index; } mine[2] = {{rank, rank}, {-rank, rank}}, best[2];
    MPI_Allreduce(mine, best, 2, MPI_DOUBLE_INT, MPI_MAXLOC, WORLD);
    MPI_Bcast(mine, 2, MPI_DOUBLE_INT, 1, WORLD);
    EXPECT(best[0].index == size - 1 && best[1].index == 0 && mine[1].index == 1);
    MPI_Op op;
    MPI_Op_create(add, 1, &op);
    MPI_Allreduce(pair, &sum, 1, MPI_INT, op, WORLD);
    EXPECT(sum == size);
    char unaligned[2][17] = {{0}};
    double value = 0.5;
    memcpy(unaligned[0] + rank, &value, 8);
    MPI_Allreduce(unaligned[0] + rank, unaligned[1] + rank, 1, MPI_DOUBLE, MPI_SUM, WORLD);
    memcpy(&value, unaligned[1] + rank, 8);
    EXPECT(value == 0.5 * size);
}

static int never_copied(MPI_Comm comm, int key, void *extra, void *in, void *out, int *flag) {
    (void)comm, (void)key, (void)extra, (void)in, (void)out, (void)flag;
    return EXPECT(!"an attribute was copied");
}

static void communicators(void) {
    MPI_Comm half, bridge, many[100];
    int key;
    MPI_Comm_split(WORLD, rank % 2, 0, &half);
    MPI_Comm_create_keyval(never_copied, MPI_COMM_NULL_DELETE_FN, &key, NULL);
    MPI_Comm_set_attr(half, key, NULL);
    EXPECT(count_ranks(half) == (size + 1 - rank % 2) / 2 && count_ranks(MPI_COMM_SELF) == 1);
    MPI_Comm_delete_attr(half, key);
    MPI_Intercomm_create(half, 0, WORLD, 1 - rank % 2, 0, &bridge);
    EXPECT(count_ranks(bridge) == (size + rank % 2) / 2);
    /* Freed handles come back, for other groups. */
    for (int i = 0; i < 150; i++) {
        MPI_Comm_split(WORLD, i % 5 ? 0 : rank, 0, many);
        EXPECT(count_ranks(*many) == (i % 5 ? size : 1));
        MPI_Comm_free(many);
    }
    for (int i = 0; i < 100; i++) MPI_Comm_dup(WORLD, many + i), EXPECT(count_ranks(many[i]) == size);
}

/* Rank 1 reaches the barrier only once rank 0, which is in it, has moved a long message. */
static void progress(void) {
    enum { BYTES = 16 << 20 };
    char *data = calloc(BYTES, 1);
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Barrier(WORLD);
    if (rank == 0) MPI_Irecv(data, BYTES, MPI_CHAR, 1, 0, WORLD, &request);
    if (rank == 1) data[BYTES - 1] = 7, usleep(50000), MPI_Ssend(data, BYTES, MPI_CHAR, 0, 0, WORLD);
    MPI_Barrier(WORLD);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    EXPECT(rank > 1 || data[BYTES - 1] == 7);
}

static void *work(void *comm) {
    for (int i = 0; i < 50; i++) EXPECT(count_ranks(*(MPI_Comm *)comm) == size);
    return MPI_Comm_free(comm), NULL;
}

static void threads(int at_once) {
    MPI_Comm comms[3];
    pthread_t workers[3];
    for (int i = 0; i < 3; i++) MPI_Comm_dup(WORLD, comms + i);
    for (int i = 0; i < 3; i++) {
        pthread_create(workers + i, NULL, work, comms + i);
        if (!at_once) pthread_join(workers[i], NULL);
    }
    for (int i = 0; i < 3 && at_once; i++) pthread_join(workers[i], NULL);
}

/* No story makes these calls, so they are the library's, which may make them only inside MPI_Init. */
int MPI_Comm_create(MPI_Comm comm, MPI_Group group, MPI_Comm *made) {
    return EXPECT(size == 0), PMPI_Comm_create(comm, group, made);
}

int MPI_Comm_split_type(MPI_Comm comm, int type, int key, MPI_Info info, MPI_Comm *made) {
    return EXPECT(size == 0), PMPI_Comm_split_type(comm, type, key, info, made);
}

static MPI_Group groups[2];

static void *churn(void *tag) {
    for (int round = 0; round < 100; round++) {
        MPI_Comm comm;
        if (round % 2 && rank == size - 1) continue;
        MPI_Comm_create_group(WORLD, groups[round % 2], (int)(size_t)tag, &comm);
        MPI_Barrier(comm);
        MPI_Comm_free(&comm);
    }
    return NULL;
}

/* Open MPI can deadlock here if the barrier makes a communicator too. */
static void contexts(void) {
    pthread_t workers[4];
    MPI_Comm_group(WORLD, groups);
    MPI_Group_excl(groups[0], 1, (int[]){size - 1}, groups + 1);
    for (size_t i = 0; i < 4; i++) pthread_create(workers + i, NULL, churn, (void *)i);
    for (size_t i = 0; i < 4; i++) pthread_join(workers[i], NULL);
}

/* One child only exits. The other makes calls, on a communicator that is taken over and on one that is new. */
static void children(void) {
    MPI_Comm unused;
    MPI_Comm_dup(WORLD, &unused);
    for (int calls = 0; calls < 2; calls++) {
        int status, many = 100;
        EXPECT(count_ranks(WORLD) == size);
        pid_t child = fork();
        if (child == 0 && !calls) exit(0);
        if (child == 0) exit(!MPI_Allreduce(MPI_IN_PLACE, &many, 1, MPI_INT, MPI_SUM, WORLD) || !MPI_Barrier(unused));
        EXPECT(waitpid(child, &status, 0) == child && status == 0);
    }
    EXPECT(count_ranks(WORLD) == size && count_ranks(unused) == size);
}

/* Rank 1 alone loads a library, between two calls on memory that might be a GPU's. */
static void load(const char *library) {
    int *ones = mmap(NULL, 8, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    ones[0] = ones[1] = 1;
    MPI_Allreduce(MPI_IN_PLACE, ones, 1, MPI_INT, MPI_SUM, WORLD);
    EXPECT(rank != 1 || dlopen(library, RTLD_NOW));
    MPI_Allreduce(MPI_IN_PLACE, ones + 1, 1, MPI_INT, MPI_SUM, WORLD);
    EXPECT(ones[0] == size && ones[1] == size && count_ranks(WORLD) == size);
}

static int on_finalize(MPI_Comm comm, int key, void *value, void *extra) {
    (void)comm, (void)key, (void)value, (void)extra;
    return EXPECT(count_ranks(WORLD) == size);
}

static void callback(void) {
    int key;
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, on_finalize, &key, NULL);
    if (rank == 0) MPI_Comm_set_attr(MPI_COMM_SELF, key, NULL);
    MPI_Barrier(WORLD);
    if (rank != 0) MPI_Comm_set_attr(MPI_COMM_SELF, key, NULL);
}

static int handled;

static void handler(MPI_Comm *comm, int *code, ...) {
    EXPECT(*comm == WORLD);
    MPI_Error_class(*code, &handled);
}

static void errors(void) {
    int data[2] = {1, 1}, sum[2] = {0, 0};
    MPI_Errhandler own;
    MPI_Comm_create_errhandler(handler, &own);
    MPI_Comm_set_errhandler(WORLD, own);
    EXPECT(MPI_Bcast(data, 1, MPI_INT, size, WORLD) && handled == MPI_ERR_ROOT);
    EXPECT(MPI_Bcast(data, -1, MPI_INT, 0, WORLD) && handled == MPI_ERR_COUNT);
#ifdef OPEN_MPI /* MPICH 4.0 crashes on this one, with or without us. */
    EXPECT(MPI_Allreduce(data, sum, -1, MPI_INT, MPI_SUM, WORLD) && handled == MPI_ERR_COUNT);
#endif
    EXPECT(MPI_Allreduce(data, sum, 1, MPI_FLOAT, MPI_BAND, WORLD) && handled == MPI_ERR_OP);
    EXPECT(MPI_Bcast(data, 1, MPI_DATATYPE_NULL, 0, WORLD) && handled == MPI_ERR_TYPE);
    EXPECT(MPI_Allreduce(data, sum, 1 + rank % 2, MPI_INT, MPI_SUM, WORLD) == MPI_ERR_NOT_SAME);
    EXPECT(handled == MPI_ERR_NOT_SAME && sum[0] == 0 && count_ranks(WORLD) == size);
}

/* Receivers offer more room than is sent, which is wrong by the standard, and Open MPI runs. */
static void room(void) {
    enum { ROOM = 100000 };
    static int data[ROOM];
    for (int sent = 3; sent < ROOM; sent *= 150) {
        for (int i = 0; i < ROOM; i++) data[i] = rank ? -1 : i;
        MPI_Bcast(data, rank ? ROOM : sent, MPI_INT, 0, WORLD);
        EXPECT(data[sent - 1] == sent - 1 && (rank == 0 || data[sent] == -1));
    }
}

/* The root makes its calls before any other rank has begun them. */
static void ahead(void) {
    int value = 0;
    MPI_Barrier(WORLD);
    if (rank) MPI_Recv(NULL, 0, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
    for (int i = 0; i < 20; i++) value = rank ? -1 : i, MPI_Bcast(&value, 1, MPI_INT, 0, WORLD), EXPECT(value == i);
    for (int to = 1; to < size && rank == 0; to++) MPI_Send(NULL, 0, MPI_INT, to, 0, WORLD);
}

/* Rank `leader` makes `calls` of `count` integers, and then sends a message that rank `follower` awaits before its own. The standard
 * forbids that, and Open MPI runs it. The data flow from the leader: in broadcasts, or in reductions and gathers in turn. */
static void lead(MPI_Comm comm, int calls, int count, int towards_follower) {
    enum { leader = 0, follower = 1, MOST = 4096 };
    static int data[MOST], all[8 * MOST];
    if (rank == follower) MPI_Recv(NULL, 0, MPI_INT, leader, 0, comm, MPI_STATUS_IGNORE);
    for (int call = 0; call < calls; call++) {
        for (int i = 0; i < count; i++) data[i] = call + i + rank;
        if (!towards_follower) {
            MPI_Bcast(data, count, MPI_INT, leader, comm);
            for (int i = 0; i < count; i++) EXPECT(data[i] == call + i);
        } else if (call % 2) {
            MPI_Reduce(data, all, count, MPI_INT, MPI_SUM, follower, comm);
            for (int i = 0; i < count && rank == follower; i++) EXPECT(all[i] == size * (call + i) + size * (size - 1) / 2);
        } else {
            MPI_Gather(data, count, MPI_INT, all, count, MPI_INT, follower, comm);
            for (int i = 0; i < size * count && rank == follower; i++) EXPECT(all[i] == call + i % count + i / count);
        }
    }
    if (rank == leader) MPI_Send(NULL, 0, MPI_INT, follower, 0, comm);
}

/* The same from a communicator's first collective, however that was made. */
static void first(void) {
    MPI_Comm made[6];
    MPI_Group all;
    lead(WORLD, 1, 1, 0);
    MPI_Comm_group(WORLD, &all);
    MPI_Comm_dup(WORLD, made);
    MPI_Comm_split(WORLD, 0, rank, made + 1);
    MPI_Comm_create_group(WORLD, all, 0, made + 2);
    MPI_Cart_create(WORLD, 1, &size, &(int){0}, 0, made + 3);
    MPI_Cart_sub(made[3], &(int){1}, made + 4);
    MPI_Dist_graph_create_adjacent(WORLD, 0, &rank, &rank, 0, &rank, &rank, MPI_INFO_NULL, 0, made + 5);
    for (int i = 0; i < 6; i++) lead(made[i], 2, 1, i % 2);
    /* Communicators that have no collective leave room for one that has. */
    for (int i = 0; i < 100; i++) MPI_Comm_dup(WORLD, made);
    EXPECT(count_ranks(*made) == size);
}

/* The first of each pair fills the ring of records, and the second the room for payloads. In all they need three backlogs. */
static void far(void) {
    for (int round = 0; round < 4; round++) {
        lead(WORLD, 5000, 1, round % 2);
        lead(WORLD, 750, 4096, round % 2);
        /* In the first two rounds the leader goes straight on, so that it must use the room that the follower frees. */
        if (round < 2) continue;
        /* Once the follower has kept up for a while, the backlog's memory is freed. */
        MPI_Barrier(WORLD);
        for (int i = 0; i < 256; i++) MPI_Bcast(&(int){0}, 1, MPI_INT, 0, WORLD);
    }
}

/* Where the leader can't go on, the report must say why. */
static void held(const char *where) {
    MPI_Comm comm = WORLD;
    MPI_Request request;
    if (!strcmp(where, "first")) MPI_Comm_idup(WORLD, &comm, &request), MPI_Wait(&request, MPI_STATUS_IGNORE);
    lead(comm, 2000, 4096, 0);
}

/* Rank 1 waits in a collective, and must go on serving MPI as MPI's own wait would. */
static void awake(void) {
    struct rusage before, after;
    MPI_Barrier(WORLD);
    if (rank == 0) usleep(500000);
    getrusage(RUSAGE_THREAD, &before);
    MPI_Barrier(WORLD);
    getrusage(RUSAGE_THREAD, &after);
    /* Each nap is a voluntary switch, and there would be hundreds. Yielding is not one. */
    EXPECT(after.ru_nvcsw - before.ru_nvcsw < 20);
}

/* Wrong calls in which somebody doesn't wait. No receiver may be given wrong data. */
static void eager(const char *fault) {
    int data[2] = {rank, rank}, all[64];
    MPI_Barrier(WORLD);
    if (!strcmp(fault, "long")) MPI_Bcast(data, rank ? 1 : 2, MPI_INT, 0, WORLD), EXPECT(rank == 0);
    if (!strcmp(fault, "part")) MPI_Gather(data, rank ? 2 : 1, MPI_INT, all, 1, MPI_INT, 0, WORLD), EXPECT(rank != 0);
    if (!strcmp(fault, "no root")) MPI_Bcast(data, 1, MPI_INT, (rank + 1) % size, WORLD), EXPECT(0);
    if (!strcmp(fault, "operator")) MPI_Reduce(data, all, 1, MPI_INT, rank ? MPI_MAX : MPI_SUM, 0, WORLD), EXPECT(rank != 0);
    if (!strcmp(fault, "other call")) rank ? MPI_Bcast(data, 1, MPI_INT, 0, WORLD) : count_ranks(WORLD), EXPECT(0);
    if (strncmp(fault, "roots", 5) == 0) MPI_Bcast(data, 1, MPI_INT, rank, WORLD);
    if (!strcmp(fault, "roots, a barrier")) MPI_Barrier(WORLD), EXPECT(0);
    if (!strcmp(fault, "roots, a receiver")) MPI_Bcast(data, 1, MPI_INT, 0, WORLD), EXPECT(rank == 0);
    for (int i = 0; !strcmp(fault, "roots for ever"); i++) MPI_Bcast(data, 1, MPI_INT, rank, WORLD), EXPECT(i < 200);
}

/* With the stand-in for the CUDA driver. */
static void device(const char *path) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    int *at, value = 7, code, window[1];
    MPI_Request request;
    MPI_Win win;
    MPI_File file;
    ((int (*)(int))dlsym(driver, "cuInit"))(0), ((int (*)(int **, size_t))dlsym(driver, "cuMemAlloc_v2"))(&at, 4);
    /* A receive that is freed has still arrived once the program can know that it has. */
    MPI_Irecv(at, 1, MPI_INT, (rank + 1) % size, 0, WORLD, &request), MPI_Request_free(&request), MPI_Barrier(WORLD);
    MPI_Ssend(&value, 1, MPI_INT, (rank + size - 1) % size, 0, WORLD), MPI_Barrier(WORLD), value = 0;
    ((int (*)(int *, int *, size_t))dlsym(driver, "cuMemcpyDtoH_v2"))(&value, at, 4);
    EXPECT(value == 7);
    MPI_Win_create(window, 4, 4, MPI_INFO_NULL, WORLD, &win), MPI_Win_set_errhandler(win, MPI_ERRORS_RETURN), MPI_Win_fence(0, win);
    EXPECT(MPI_Put(at, 1, MPI_INT, 0, 0, 1, MPI_INT, win) == MPI_ERR_BUFFER && MPI_Put(&value, 1, MPI_INT, rank, 0, 1, MPI_INT, win) == 0);
    MPI_Win_fence(0, win), EXPECT(MPI_Get(dlsym(driver, "managed"), 1, MPI_INT, rank, 0, 1, MPI_INT, win) == 0);
    MPI_Win_fence(0, win), MPI_Win_free(&win), EXPECT(*(int *)dlsym(driver, "managed") == 7);
    MPI_File_open(WORLD, path, MPI_MODE_CREATE | MPI_MODE_WRONLY, MPI_INFO_NULL, &file);
    code = MPI_File_write_at(file, 0, at, 1, MPI_INT, MPI_STATUS_IGNORE), MPI_File_close(&file);
    EXPECT(code == MPI_ERR_BUFFER && window[0] == 7);
}

static int (*copy_up)(int *, int *, size_t), (*copy_down)(int *, int *, size_t);
static void poke(int *at, int value) { copy_up(at, &value, 4); }
static int peek(int *at) { int value; return copy_down(&value, at, 4), value; }

/* Staging must move all that MPI would, and nothing else. Two ranks, with the stand-in for the CUDA driver. */
static void mirrors(void) {
    enum { LONG = 1 << 16 };
    static char attached[16 * LONG];
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    int *at, host[LONG] = {5, 6}, peer = 1 - rank, position = 8;
    MPI_Request request;
    MPI_Comm line;
    copy_up = dlsym(driver, "cuMemcpyHtoD_v2"), copy_down = dlsym(driver, "cuMemcpyDtoH_v2");
    ((int (*)(int))dlsym(driver, "cuInit"))(0), ((int (*)(int **, size_t))dlsym(driver, "cuMemAlloc_v2"))(&at, 4 * LONG);
    /* A ghost past a closed edge, which a kernel writes meanwhile. */
    MPI_Cart_create(WORLD, 1, &size, &(int){0}, 0, &line), poke(at + 2 + rank, 0);
    MPI_Ineighbor_allgather(host, 1, MPI_INT, at + 2, 1, MPI_INT, line, &request), poke(at + 2 + rank, 9);
    MPI_Wait(&request, MPI_STATUS_IGNORE), EXPECT(peek(at + 2 + rank) == 9 && peek(at + 2 + peer) == 5);
    poke(at + 1, 1), poke(at + 4, 4), MPI_Pack(host, 2, MPI_INT, at, 4 * LONG, &position, WORLD);
    EXPECT(position == 16 && peek(at + 1) == 1 && peek(at + 2) == 5 && peek(at + 3) == 6 && peek(at + 4) == 4);
    position = 12, MPI_Unpack(at, 4 * LONG, &position, host, 2, MPI_INT, WORLD), EXPECT(host[0] == 6 && host[1] == 4);
    /* A probe shows that a freed receive is over. */
    if (rank) MPI_Irecv(at, 1, MPI_INT, 0, 1, WORLD, &request), MPI_Request_free(&request), poke(at, 0);
    MPI_Barrier(WORLD);
    if (rank) MPI_Probe(0, 2, WORLD, MPI_STATUS_IGNORE), EXPECT(peek(at) == 6), MPI_Recv(NULL, 0, MPI_INT, 0, 2, WORLD, MPI_STATUS_IGNORE);
    else usleep(20000), MPI_Ssend(host, 1, MPI_INT, 1, 1, WORLD), MPI_Send(NULL, 0, MPI_INT, 1, 2, WORLD);
    /* Buffered sends that start again before the last has left. */
    MPI_Buffer_attach(attached, sizeof attached), MPI_Bsend_init(at, LONG, MPI_INT, peer, 3, WORLD, &request);
    for (int i = 0; i < 3 && rank == 0; i++) poke(at, i), MPI_Start(&request), MPI_Wait(&request, MPI_STATUS_IGNORE);
    MPI_Barrier(WORLD), MPI_Request_free(&request);
    for (int i = 0; i < 3 && rank; i++) MPI_Recv(host, LONG, MPI_INT, 0, 3, WORLD, MPI_STATUS_IGNORE), EXPECT(host[0] == i);
#ifdef OPEN_MPI
    poke(at, rank), poke(at + 1, 77), MPI_Ibcast(at, 1 + rank, MPI_INT, 0, WORLD, &request), MPI_Wait(&request, MPI_STATUS_IGNORE);
    EXPECT(peek(at) == 0 && peek(at + 1) == 77);
#endif
}

/* Packing to big-endian bytes, from and into device memory. With the stand-in for the driver. */
static void external(void) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    int *at;
    MPI_Aint position = 4;
    copy_up = dlsym(driver, "cuMemcpyHtoD_v2"), copy_down = dlsym(driver, "cuMemcpyDtoH_v2");
    ((int (*)(int))dlsym(driver, "cuInit"))(0), ((int (*)(int **, size_t))dlsym(driver, "cuMemAlloc_v2"))(&at, 32);
    for (int i = 0; i < 8; i++) poke(at + i, i + 1);
    int *packed = at + 4;
    MPI_Pack_external("external32", at, 2, MPI_INT, packed, 16, &position);
    EXPECT(position == 12 && peek(packed) == 5 && peek(packed + 3) == 8);
    EXPECT(peek(packed + 1) == (int)htonl(1) && peek(packed + 2) == (int)htonl(2));
    position = 8;
    MPI_Unpack_external("external32", packed, 16, &position, at + 2, 1, MPI_INT);
    EXPECT(position == 12 && peek(at + 2) == 2 && peek(at + 3) == 4);
}

#ifdef PAUSES_IN_FREE
static void (*after_free)(void);

/* Runs `after_free` once MPI has let go of the handle, and before the preload's call has returned, as another thread may. */
int PMPI_Comm_free(MPI_Comm *comm) {
    int (*real)(MPI_Comm *) = dlsym(RTLD_NEXT, "PMPI_Comm_free");
    void (*then)(void) = after_free;
    after_free = NULL;
    int code = real(comm);
    if (then) then();
    return code;
}

static void broadcast_in_reverse(void) {
    MPI_Comm reversed;
    int value = rank;
    MPI_Comm_split(WORLD, 0, -rank, &reversed);
    MPI_Bcast(&value, 1, MPI_INT, 0, reversed);
    EXPECT(value == size - 1);
    MPI_Comm_free(&reversed);
}

/* A new communicator gets the handle of one that is still being freed, and must not get its state. */
static void reuse(void) {
    for (int round = 0; round < 10; round++) {
        MPI_Comm old;
        MPI_Comm_split(WORLD, 0, rank, &old);
        EXPECT(count_ranks(old) == size);
        after_free = broadcast_in_reverse;
        MPI_Comm_free(&old);
        EXPECT(!after_free);
    }
}
#endif

#ifdef CLAIMS_CUDA
/* As in an Open MPI 4 that was built with CUDA, whether or not that is switched on. */
int MPIX_Query_cuda_support(void) { return 1; }
#endif

/* The reductions in which a CUDA-aware Open MPI would read the GPU's memory with the CPU. Two ranks, with the stand-in for the driver. */
static void reductions(void) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    int *at, ones[2] = {1, 1};
    MPI_Request request;
    copy_up = dlsym(driver, "cuMemcpyHtoD_v2"), copy_down = dlsym(driver, "cuMemcpyDtoH_v2");
    ((int (*)(int))dlsym(driver, "cuInit"))(0), ((int (*)(int **, size_t))dlsym(driver, "cuMemAlloc_v2"))(&at, 16);
    poke(at, 1 + rank), poke(at + 1, 10 + rank);
    MPI_Iallreduce(at, at + 2, 1, MPI_INT, MPI_SUM, WORLD, &request), MPI_Wait(&request, MPI_STATUS_IGNORE);
    EXPECT(peek(at + 2) == 3);
    MPI_Reduce_scatter(at, at + 2, ones, MPI_INT, MPI_MAX, WORLD);
    EXPECT(peek(at + 2) == (rank ? 11 : 2));
    MPI_Iscan(at + 1, at + 2, 1, MPI_INT, MPI_SUM, WORLD, &request), MPI_Wait(&request, MPI_STATUS_IGNORE);
    EXPECT(peek(at + 2) == (rank ? 21 : 10));
#if defined(OPEN_MPI) && OMPI_MAJOR_VERSION < 5
#define MPI_Allreduce_init MPIX_Allreduce_init
#endif
    MPI_Allreduce_init(at, at + 3, 1, MPI_INT, MPI_PROD, WORLD, MPI_INFO_NULL, &request), MPI_Start(&request);
    MPI_Wait(&request, MPI_STATUS_IGNORE), MPI_Request_free(&request);
    EXPECT(peek(at + 3) == 2);
    MPI_Reduce_local(at, at + 1, 1, MPI_INT, MPI_SUM);
    EXPECT(peek(at + 1) == 11 + 2 * rank);
}

static int on_free(MPI_Comm comm, int key, void *value, void *extra) { return (void)key, (void)value, (void)extra, count_ranks(comm) != size; }

/* Addresses in a type, and a collective on a communicator that is being freed, whose handle then goes to other ranks. */
static void odd(void) {
    int data[2] = {rank, rank}, key;
    MPI_Aint address;
    MPI_Datatype absolute;
    MPI_Comm comm;
    MPI_Get_address(data + 1, &address), MPI_Type_create_hindexed(1, &(int){1}, &address, MPI_INT, &absolute), MPI_Type_commit(&absolute);
    MPI_Bcast(MPI_BOTTOM, 1, absolute, 1, WORLD), EXPECT(data[0] == rank && data[1] == 1);
#ifdef OPEN_MPI /* In MPICH the communicator is gone by then. */
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, on_free, &key, NULL);
    for (int i = 0; i < 70; i++) {
        MPI_Comm_dup(WORLD, &comm), MPI_Comm_set_attr(comm, key, NULL), MPI_Barrier(comm), MPI_Comm_free(&comm);
        MPI_Comm_split(WORLD, rank == 0, 0, &comm), EXPECT(count_ranks(comm) == (rank ? size - 1 : 1)), MPI_Comm_free(&comm);
    }
#else
    (void)key, (void)comm, (void)on_free;
#endif
}

int main(int argc, char **argv) {
#define IS(story) (strcmp(argv[1], story) == 0)
    int level;
    if (IS("load first")) dlopen(argv[2], RTLD_NOW);
    MPI_Init_thread(&argc, &argv, IS("threads") || IS("contexts") ? MPI_THREAD_MULTIPLE : MPI_THREAD_SERIALIZED, &level);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
    if (IS("types")) types();
    if (IS("communicators")) communicators();
    if (IS("progress")) progress();
    if (IS("threads") || IS("serialized")) threads(IS("threads"));
    if (IS("contexts")) contexts();
    if (IS("children")) children();
    if (IS("load")) load(argv[2]);
    if (IS("room")) room();
    if (IS("ahead")) ahead();
    if (IS("first")) first();
    if (IS("far")) far();
    if (IS("held")) held(argv[2]);
    if (IS("awake")) awake();
    if (IS("reductions")) reductions();
    if (IS("external")) external();
#ifdef PAUSES_IN_FREE
    if (IS("reuse")) reuse();
#endif
    if (IS("eager")) eager(argv[2]);
    if (IS("device")) device(argv[2]);
    if (IS("mirrors")) mirrors();
    if (IS("odd")) odd();
    if (IS("callback")) callback();
    if (IS("errors")) errors();
    if (IS("mismatch")) rank ? count_ranks(WORLD) : MPI_Barrier(WORLD);
    if (IS("late")) MPI_Barrier(WORLD), sleep(rank == 1 ? 2 : 0), MPI_Barrier(WORLD);
    return MPI_Finalize();
}
