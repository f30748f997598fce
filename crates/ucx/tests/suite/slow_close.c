/* Preloaded, this makes UCX pause around the closing of a connection's socket, as a busy machine does once in thousands of times. */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <netinet/in.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

static int has_port(int descriptor) {
    struct sockaddr_in address;
    socklen_t len = sizeof address;
    return getsockname(descriptor, (struct sockaddr *)&address, &len) == 0 && address.sin_port != 0;
}

/* Meanwhile an event comes, which UCX queues because the worker is busy. */
int8_t ucs_async_remove_handler(int descriptor, int waits) {
    int8_t (*real)(int, int) = dlsym(dlopen("libucs.so.0", RTLD_NOW), "ucs_async_remove_handler");
    if (has_port(descriptor) && rand() % 2) usleep(rand() % 6000);
    return real(descriptor, waits);
}

/* Meanwhile another connection is given the descriptor. */
int close(int descriptor) {
    int pauses = has_port(descriptor) && rand() % 2;
    int outcome = syscall(SYS_close, descriptor);
    if (pauses) usleep(rand() % 20000);
    return outcome;
}
