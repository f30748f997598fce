/* Starts MPI, and runs the story that the first argument names. */

#include "stories.h"

#include <dlfcn.h>
#include <stdio.h>

int rank, size;
const char *argument;

void expect(bool holds, const char *claim, const char *file, int line) {
    if (!holds) {
        fprintf(stderr, "%s:%d: not %s\n", file, line, claim);
        MPI_Abort(WORLD, 9);
    }
}

bool argument_is(const char *text) {
    return strcmp(argument, text) == 0;
}

int count_ranks(MPI_Comm comm) {
    int one = 1;
    int sum = 0;
    EXPECT(MPI_Allreduce(&one, &sum, 1, MPI_INT, MPI_SUM, comm) == MPI_SUCCESS);
    return sum;
}

/* No story makes these two calls, so they are the library's, which may make them only inside MPI_Init. */
int MPI_Comm_create(MPI_Comm comm, MPI_Group group, MPI_Comm *made) {
    EXPECT(size == 0);
    return PMPI_Comm_create(comm, group, made);
}

int MPI_Comm_split_type(MPI_Comm comm, int type, int key, MPI_Info info, MPI_Comm *made) {
    EXPECT(size == 0);
    return PMPI_Comm_split_type(comm, type, key, info, made);
}

#ifdef CLAIMS_CUDA
/* An Open MPI 4 that was built with CUDA says this, whether or not that is switched on. */
int MPIX_Query_cuda_support(void) {
    return 1;
}
#endif

static void load_argument(void) {
    dlopen(argument, RTLD_NOW);
}

typedef struct {
    const char *name;
    /* These run before and after MPI_Init, and either may be NULL. */
    void (*prepare)(void);
    void (*tell)(void);
    bool has_concurrent_threads;
} Story;

static const Story STORIES[] = {
    {"types", .tell = types},
    {"communicators", .tell = communicators},
    {"progress", .tell = progress},
    {"threads", .tell = threads_at_once, .has_concurrent_threads = true},
    {"serialized", .tell = threads_in_turn},
    {"contexts", .tell = contexts, .has_concurrent_threads = true},
    {"children", .tell = children},
    {"load", .tell = load},
    {"load first", .prepare = load_argument},
    {"callback", .tell = callback},
    {"awake", .tell = awake},
    {"odd", .tell = odd},
#ifdef PAUSES_IN_FREE
    {"reuse", .tell = reuse},
#endif
    {"ahead", .tell = ahead},
    {"first", .tell = first},
    {"far", .tell = far},
    {"held", .tell = held},
    {"elsewhere", .tell = elsewhere},
    {"crowd", .tell = crowd},
    {"mixed", .tell = mixed},
    {"unlike", .tell = unlike},
    {"errors", .tell = errors},
    {"room", .tell = room},
    {"mismatch", .tell = mismatch},
    {"late", .tell = late},
    {"eager", .tell = eager},
    {"refusals", .tell = refusals},
    {"mirrors", .tell = mirrors},
    {"external", .tell = external},
    {"reductions", .tell = reductions},
};

static const Story *find_story(const char *name) {
    for (size_t i = 0; i < sizeof STORIES / sizeof *STORIES; i++) {
        if (strcmp(STORIES[i].name, name) == 0) return &STORIES[i];
    }
    fprintf(stderr, "no story is called %s\n", name);
    exit(2);
}

int main(int argc, char **argv) {
    const Story *story = find_story(argv[1]);
    argument = argv[2];
    if (story->prepare) story->prepare();
    int required = story->has_concurrent_threads ? MPI_THREAD_MULTIPLE : MPI_THREAD_SERIALIZED;
    int provided;
    MPI_Init_thread(&argc, &argv, required, &provided);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
    if (story->tell) story->tell();
    return MPI_Finalize();
}
