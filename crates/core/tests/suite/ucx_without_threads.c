/* Preloaded, this makes a UCX answer as one does that was built without --enable-mt. */
#include <dlfcn.h>
#include <stdint.h>

enum { SERIALIZED = 1, MULTI = 2 };

/* How the attributes of both the library and a worker begin. */
struct attributes {
    uint64_t field_mask;
    int thread_mode;
};

int ucp_lib_query(struct attributes *library) {
    library->thread_mode = SERIALIZED;
    return 0;
}

int ucp_worker_query(void *worker, struct attributes *attributes) {
    int (*query)(void *, struct attributes *) =
        dlsym(dlopen("libucp.so.0", RTLD_LAZY | RTLD_NOLOAD), "ucp_worker_query");
    int status = query(worker, attributes);
    if (attributes->thread_mode == MULTI) attributes->thread_mode = SERIALIZED;
    return status;
}
