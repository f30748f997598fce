/* A library to preload under an MPICH that runs on UCX. It has a rank give up its core whenever it finds nothing to do,
 * as Open MPI's mpi_yield_when_idle does. */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <sched.h>

static unsigned (*real_progress)(void *worker);

__attribute__((constructor)) static void find_real_progress(void) {
    real_progress = dlsym(RTLD_NEXT, "ucp_worker_progress");
}

unsigned ucp_worker_progress(void *worker) {
    unsigned events = real_progress(worker);
    if (events == 0) {
        sched_yield();
    }
    return events;
}
