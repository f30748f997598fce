/* Programs that pass device memory. They need the stand-in for the CUDA driver, on whose memory the CPU faults. */

#include "stories.h"

#include <arpa/inet.h>
#include <dlfcn.h>
#ifdef OPEN_MPI
#include <mpi-ext.h>
#endif

#if defined(OPEN_MPI) && OMPI_MAJOR_VERSION < 5
#define MPI_Allreduce_init MPIX_Allreduce_init
#endif

static void *driver;

/* Loads the driver, and returns room for `count` integers on its GPU. */
static int *device_integers(size_t count) {
    driver = dlopen("libcuda.so.1", RTLD_NOW);
    int (*init)(int) = dlsym(driver, "cuInit");
    int (*allocate)(int **, size_t) = dlsym(driver, "cuMemAlloc_v2");
    int *device;
    init(0);
    allocate(&device, count * sizeof(int));
    return device;
}

/* Writes one integer on the GPU. */
static void poke(int *device, int value) {
    int (*copy_up)(int *, int *, size_t) = dlsym(driver, "cuMemcpyHtoD_v2");
    copy_up(device, &value, sizeof value);
}

/* Reads one integer on the GPU. */
static int peek(int *device) {
    int (*copy_down)(int *, int *, size_t) = dlsym(driver, "cuMemcpyDtoH_v2");
    int value;
    copy_down(&value, device, sizeof value);
    return value;
}

/* A receive that is freed has still arrived once the program can know that it has. */
static void freed_receive_after_a_barrier(int *device) {
    int value = 7;
    MPI_Request request;
    MPI_Irecv(device, 1, MPI_INT, (rank + 1) % size, 0, WORLD, &request);
    MPI_Request_free(&request);
    MPI_Barrier(WORLD);
    MPI_Ssend(&value, 1, MPI_INT, (rank + size - 1) % size, 0, WORLD);
    MPI_Barrier(WORLD);
    EXPECT(peek(device) == 7);
}

/* A one-sided call refuses device memory, but takes the host's, and managed memory. */
static void one_sided(int *device) {
    int *managed = dlsym(driver, "managed");
    int value = 7;
    int exposed;
    MPI_Win window;
    MPI_Win_create(&exposed, sizeof exposed, sizeof exposed, MPI_INFO_NULL, WORLD, &window);
    MPI_Win_set_errhandler(window, MPI_ERRORS_RETURN);
    MPI_Win_fence(0, window);
    EXPECT(MPI_Put(device, 1, MPI_INT, 0, 0, 1, MPI_INT, window) == MPI_ERR_BUFFER);
    EXPECT(MPI_Put(&value, 1, MPI_INT, rank, 0, 1, MPI_INT, window) == MPI_SUCCESS);
    MPI_Win_fence(0, window);
    EXPECT(MPI_Get(managed, 1, MPI_INT, rank, 0, 1, MPI_INT, window) == MPI_SUCCESS);
    MPI_Win_fence(0, window);
    MPI_Win_free(&window);
    EXPECT(*managed == 7 && exposed == 7);
}

/* The argument is the path of a file to make. */
void refusals(void) {
    int *device = device_integers(1);
    freed_receive_after_a_barrier(device);
    one_sided(device);
    MPI_File file;
    MPI_File_open(WORLD, argument, MPI_MODE_CREATE | MPI_MODE_WRONLY, MPI_INFO_NULL, &file);
    int code = MPI_File_write_at(file, 0, device, 1, MPI_INT, MPI_STATUS_IGNORE);
    MPI_File_close(&file);
    EXPECT(code == MPI_ERR_BUFFER);
}

/* A message of this many integers is too long for MPI to send at once. */
enum { LONG = 1 << 16 };

/* A kernel writes a ghost past a closed edge while the exchange is under way. */
static void ghost_with_no_neighbour(int *device) {
    int *ghosts = device + 2;
    int peer = 1 - rank;
    int sent = 5;
    int is_periodic = 0;
    MPI_Comm line;
    MPI_Request request;
    MPI_Cart_create(WORLD, 1, &size, &is_periodic, 0, &line);
    poke(ghosts + rank, 0);
    MPI_Ineighbor_allgather(&sent, 1, MPI_INT, ghosts, 1, MPI_INT, line, &request);
    poke(ghosts + rank, 9);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    EXPECT(peek(ghosts + rank) == 9 && peek(ghosts + peer) == 5);
}

static void packing_at_a_position(int *device) {
    int host[2] = {5, 6};
    int bytes = LONG * sizeof(int);
    int position = 8;
    poke(device + 1, 1);
    poke(device + 4, 4);
    MPI_Pack(host, 2, MPI_INT, device, bytes, &position, WORLD);
    EXPECT(position == 16);
    EXPECT(peek(device + 1) == 1 && peek(device + 2) == 5 && peek(device + 3) == 6 && peek(device + 4) == 4);
    position = 12;
    MPI_Unpack(device, bytes, &position, host, 2, MPI_INT, WORLD);
    EXPECT(host[0] == 6 && host[1] == 4);
}

/* A probe for a later message shows that a freed receive is over. */
static void freed_receive_after_a_probe(int *device) {
    enum { DATA_TAG = 1, LATER_TAG = 2 };
    if (rank == 0) {
        int value = 6;
        MPI_Barrier(WORLD);
        usleep(20000);
        MPI_Ssend(&value, 1, MPI_INT, 1, DATA_TAG, WORLD);
        MPI_Send(NULL, 0, MPI_INT, 1, LATER_TAG, WORLD);
        return;
    }
    MPI_Request request;
    MPI_Irecv(device, 1, MPI_INT, 0, DATA_TAG, WORLD, &request);
    MPI_Request_free(&request);
    poke(device, 0);
    MPI_Barrier(WORLD);
    MPI_Probe(0, LATER_TAG, WORLD, MPI_STATUS_IGNORE);
    EXPECT(peek(device) == 6);
    MPI_Recv(NULL, 0, MPI_INT, 0, LATER_TAG, WORLD, MPI_STATUS_IGNORE);
}

/* A buffered send starts again before its last message has left. */
static void restarted_buffered_send(int *device) {
    enum { TAG = 3, MESSAGES = 3 };
    static char attached[(MESSAGES + 1) * LONG * sizeof(int)];
    static int received[LONG];
    MPI_Request request;
    MPI_Buffer_attach(attached, sizeof attached);
    MPI_Bsend_init(device, LONG, MPI_INT, 1 - rank, TAG, WORLD, &request);
    if (rank == 0) {
        for (int i = 0; i < MESSAGES; i++) {
            poke(device, i);
            MPI_Start(&request);
            MPI_Wait(&request, MPI_STATUS_IGNORE);
        }
    }
    MPI_Barrier(WORLD);
    MPI_Request_free(&request);
    if (rank == 1) {
        for (int i = 0; i < MESSAGES; i++) {
            MPI_Recv(received, LONG, MPI_INT, 0, TAG, WORLD, MPI_STATUS_IGNORE);
            EXPECT(received[0] == i);
        }
    }
}

#ifdef OPEN_MPI
/* The room that the root doesn't fill keeps its values. */
static void broadcast_into_more_room(int *device) {
    MPI_Request request;
    poke(device, rank);
    poke(device + 1, 77);
    MPI_Ibcast(device, 1 + rank, MPI_INT, 0, WORLD, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    EXPECT(peek(device) == 0 && peek(device + 1) == 77);
}
#endif

/* Staging must move all that MPI would, and nothing else. This needs two ranks. */
void mirrors(void) {
    int *device = device_integers(LONG);
    ghost_with_no_neighbour(device);
    packing_at_a_position(device);
    freed_receive_after_a_probe(device);
    restarted_buffered_send(device);
#ifdef OPEN_MPI
    broadcast_into_more_room(device);
#endif
}

/* Packs to big-endian bytes, from and into device memory. */
void external(void) {
    int *device = device_integers(8);
    int *packed = device + 4;
    for (int i = 0; i < 8; i++) poke(device + i, i + 1);
    MPI_Aint position = 4;
    MPI_Pack_external("external32", device, 2, MPI_INT, packed, 16, &position);
    EXPECT(position == 12 && peek(packed) == 5 && peek(packed + 3) == 8);
    EXPECT(peek(packed + 1) == (int)htonl(1) && peek(packed + 2) == (int)htonl(2));
    position = 8;
    MPI_Unpack_external("external32", packed, 16, &position, device + 2, 1, MPI_INT);
    EXPECT(position == 12 && peek(device + 2) == 2 && peek(device + 3) == 4);
}

/* These are the reductions in which a CUDA-aware Open MPI would read the GPU's memory with the CPU. They need two ranks. */
void reductions(void) {
    int *device = device_integers(4);
    int *small = device;
    int *large = device + 1;
    int *result = device + 2;
    int *product = device + 3;
    int counts[2] = {1, 1};
    MPI_Request request;
    poke(small, 1 + rank);
    poke(large, 10 + rank);

    MPI_Iallreduce(small, result, 1, MPI_INT, MPI_SUM, WORLD, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    EXPECT(peek(result) == 3);

    MPI_Reduce_scatter(device, result, counts, MPI_INT, MPI_MAX, WORLD);
    EXPECT(peek(result) == (rank == 0 ? 2 : 11));

    MPI_Iscan(large, result, 1, MPI_INT, MPI_SUM, WORLD, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    EXPECT(peek(result) == (rank == 0 ? 10 : 21));

    MPI_Allreduce_init(small, product, 1, MPI_INT, MPI_PROD, WORLD, MPI_INFO_NULL, &request);
    MPI_Start(&request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    MPI_Request_free(&request);
    EXPECT(peek(product) == 2);

    MPI_Reduce_local(small, large, 1, MPI_INT, MPI_SUM);
    EXPECT(peek(large) == 11 + 2 * rank);
}
