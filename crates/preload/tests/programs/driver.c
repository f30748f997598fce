/* A stand-in for the CUDA driver, whose work is done when a call returns. The CPU faults on its device memory, as on a GPU's.
 * The test adds the functions that are missing here, which all fail. A function ignores any arguments after those that it names. */

#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

/* These are CUDA's numbers. */
enum { SUCCESS = 0, MEMORY_TYPE_DEVICE = 2, ATTRIBUTE_MEMORY_TYPE = 2, ALIGNMENT = 256 };

/* Device addresses are in the first half of one mapping, which has no access. Their bytes are in the second. */
static const size_t HALF = (size_t)16 << 30;
static char *base;

/* Memory is used again only once all allocations are freed. */
static size_t used_bytes, live_allocations;

static bool is_on_device(const char *address) {
    return base && address >= base && address < base + HALF;
}

/* These two return the bytes at an address, and abort if it is on the other side. */
static char *device_bytes(char *address) {
    if (!is_on_device(address)) abort();
    return address + HALF;
}

static char *host_bytes(char *address) {
    if (is_on_device(address)) abort();
    return address;
}

int cuInit(void) {
    if (!base) base = mmap(NULL, 2 * HALF, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return mprotect(base + HALF, HALF, PROT_READ | PROT_WRITE);
}

int cuMemAlloc_v2(char **address, size_t bytes) {
    *address = base + used_bytes;
    /* A gap follows each allocation. */
    used_bytes += ((bytes + ALIGNMENT - 1) / ALIGNMENT + 1) * ALIGNMENT;
    live_allocations++;
    return SUCCESS;
}

int cuMemFree_v2(void) {
    live_allocations--;
    if (live_allocations == 0) used_bytes = 0;
    return SUCCESS;
}

int cuMemcpyHtoD_v2(char *to, char *from, size_t bytes) {
    memcpy(device_bytes(to), host_bytes(from), bytes);
    return SUCCESS;
}

int cuMemcpyDtoH_v2(char *to, char *from, size_t bytes) {
    memcpy(host_bytes(to), device_bytes(from), bytes);
    return SUCCESS;
}

int cuMemcpyHtoDAsync_v2(char *to, char *from, size_t bytes) {
    return cuMemcpyHtoD_v2(to, from, bytes);
}

int cuMemcpyDtoHAsync_v2(char *to, char *from, size_t bytes) {
    return cuMemcpyDtoH_v2(to, from, bytes);
}

int cuMemcpyDtoDAsync_v2(char *to, char *from, size_t bytes) {
    memcpy(device_bytes(to), device_bytes(from), bytes);
    return SUCCESS;
}

/* These two have the layout of CUDA_MEMCPY2D. */
typedef struct {
    size_t x, y;
    int memory_type;
    char *host, *device, *array;
    size_t pitch;
} End;

typedef struct {
    End from, to;
    size_t width, height;
} Copy;

static char *row(End end, size_t y) {
    char *first = end.memory_type == MEMORY_TYPE_DEVICE ? device_bytes(end.device) : host_bytes(end.host);
    return first + y * end.pitch;
}

int cuMemcpy2DAsync_v2(Copy *copy) {
    for (size_t y = 0; y < copy->height; y++) memcpy(row(copy->to, y), row(copy->from, y), copy->width);
    return SUCCESS;
}

/* This passes for managed memory. */
int managed[1];

/* Answers only the first question, which is for the memory's type or for whether it is managed. */
int cuPointerGetAttributes(int count, int *asked, int **answers, char *address) {
    (void)count;
    bool is_managed = address == (char *)managed;
    if (asked[0] == ATTRIBUTE_MEMORY_TYPE) {
        *answers[0] = is_on_device(address) || is_managed ? MEMORY_TYPE_DEVICE : 0;
    } else {
        *answers[0] = is_managed;
    }
    return SUCCESS;
}

int cuStreamGetId(size_t stream, size_t *id) {
    *id = stream;
    return SUCCESS;
}

int cuMemHostGetDevicePointer_v2(char **device, char *host) {
    *device = host;
    return SUCCESS;
}

/* Every context, stream and event has this handle. */
enum { HANDLE = 8 };

/* Defines a function that puts `value` in its first argument. */
#define GIVES(name, type, value) \
    int name(type *answer) {     \
        *answer = value;         \
        return SUCCESS;          \
    }
GIVES(cuDeviceGetCount, int, 1)
GIVES(cuDeviceGet, int, 0)
GIVES(cuDriverGetVersion, int, 13000)
GIVES(cuDeviceGetName, char, 0)
GIVES(cuDeviceGetUuid_v2, char, 1)
GIVES(cuDevicePrimaryCtxRetain, size_t, HANDLE)
GIVES(cuCtxGetCurrent, size_t, HANDLE)
GIVES(cuStreamCreate, size_t, HANDLE)
GIVES(cuEventCreate, size_t, HANDLE)

/* Defines a function that does nothing. */
#define SUCCEEDS(name)  \
    int name(void) {    \
        return SUCCESS; \
    }
SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cuThreadExchangeStreamCaptureMode)
SUCCEEDS(cuStreamIsCapturing)
SUCCEEDS(cuStreamSynchronize)
SUCCEEDS(cuStreamGetFlags)
SUCCEEDS(cuStreamQuery)
SUCCEEDS(cuStreamWaitEvent)
SUCCEEDS(cuEventRecord)
SUCCEEDS(cuEventQuery)
SUCCEEDS(cuEventSynchronize)
SUCCEEDS(cuMemHostRegister_v2)
SUCCEEDS(cuStreamGetCaptureInfo_v2)
