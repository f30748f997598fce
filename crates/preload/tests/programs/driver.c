/* A stand-in for the CUDA driver, whose work is done when a call returns. The CPU faults on its device memory, as on a GPU's.
 * The test adds the functions that are missing here, which all fail. */

#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

/* Device addresses are in the first half, and their bytes in the second. */
static const size_t HALF = (size_t)16 << 30;
static char *base;
static size_t used, live;

static int on_device(const char *at) { return base && at >= base && at < base + HALF; }

static char *bytes(const char *at, int is_device) { return on_device(at) == is_device ? (char *)at + is_device * HALF : (abort(), NULL); }

int cuInit(void) {
    if (!base) base = mmap(NULL, 2 * HALF, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return mprotect(base + HALF, HALF, PROT_READ | PROT_WRITE);
}

int cuMemAlloc_v2(char **at, size_t n) { return *at = base + used, used += (n + 511) / 256 * 256, live++, 0; }
int cuMemFree_v2(void) { return used = --live ? used : 0, 0; }
int cuMemcpyHtoD_v2(char *to, char *from, size_t n) { return memcpy(bytes(to, 1), bytes(from, 0), n), 0; }
int cuMemcpyDtoH_v2(char *to, char *from, size_t n) { return memcpy(bytes(to, 0), bytes(from, 1), n), 0; }
int cuMemcpyHtoDAsync_v2(char *to, char *from, size_t n) { return cuMemcpyHtoD_v2(to, from, n); }
int cuMemcpyDtoHAsync_v2(char *to, char *from, size_t n) { return cuMemcpyDtoH_v2(to, from, n); }
int cuMemcpyDtoDAsync_v2(char *to, char *from, size_t n) { return memcpy(bytes(to, 1), bytes(from, 1), n), 0; }

typedef struct { size_t x, y; int type; char *host, *device, *array; size_t pitch; } End;
typedef struct { End from, to; size_t width, height; } Copy;

static char *row(End end, size_t y) { return bytes(end.type == 2 ? end.device : end.host, end.type == 2) + y * end.pitch; }

int cuMemcpy2DAsync_v2(Copy *it) {
    for (size_t y = 0; y < it->height; y++) memcpy(row(it->to, y), row(it->from, y), it->width);
    return 0;
}

/* It passes for managed memory. */
int managed[1];

/* The memory's type and its GPU, or whether it is managed. */
int cuPointerGetAttributes(int n, int *asked, int **values, char *at) {
    int is_managed = at == (char *)managed;
    return (void)n, *values[0] = asked[0] == 2 ? 2 * (on_device(at) || is_managed) : is_managed, 0;
}

#define GIVES(name, type, value) int name(type *it) { return *it = value, 0; }
GIVES(cuDeviceGetCount, int, 1) GIVES(cuDeviceGet, int, 0) GIVES(cuDriverGetVersion, int, 13000) GIVES(cuDeviceGetName, char, 0)
GIVES(cuDeviceGetUuid_v2, char, 1) GIVES(cuDevicePrimaryCtxRetain, size_t, 8) GIVES(cuCtxGetCurrent, size_t, 8)
GIVES(cuStreamCreate, size_t, 8) GIVES(cuEventCreate, size_t, 8)

int cuStreamGetId(size_t stream, size_t *id) { return *id = stream, 0; }
int cuMemHostGetDevicePointer_v2(char **at, char *host) { return *at = host, 0; }

#define SUCCEEDS(name) int name(void) { return 0; }
SUCCEEDS(cuCtxSetCurrent) SUCCEEDS(cuThreadExchangeStreamCaptureMode) SUCCEEDS(cuStreamIsCapturing) SUCCEEDS(cuStreamSynchronize)
SUCCEEDS(cuStreamQuery) SUCCEEDS(cuStreamWaitEvent) SUCCEEDS(cuEventRecord) SUCCEEDS(cuEventQuery) SUCCEEDS(cuEventSynchronize)
SUCCEEDS(cuMemHostRegister_v2) SUCCEEDS(cuStreamGetCaptureInfo_v2)
