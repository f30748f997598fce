/* A story is one short MPI program. Run one with: stories NAME [ARGUMENT] */

#ifndef STORIES_H
#define STORIES_H

#define _GNU_SOURCE
#include <mpi.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define WORLD MPI_COMM_WORLD

/* Ends the job unless the claim holds. The tests look for ": not " in the output. */
#define EXPECT(claim) expect((claim), #claim, __FILE__, __LINE__)
void expect(bool holds, const char *claim, const char *file, int line);

/* This rank and the number of ranks in the world. Both are 0 until MPI_Init has returned. */
extern int rank, size;

/* The argument after the story's name, or NULL. */
extern const char *argument;

bool argument_is(const char *text);

/* Counts the ranks of `comm` with one all-reduce. */
int count_ranks(MPI_Comm comm);

/* valid.c has programs that a careless layer would break. */
void types(void);
void communicators(void);
void progress(void);
void threads_at_once(void);
void threads_in_turn(void);
void contexts(void);
void children(void);
void load(void);
void callback(void);
void awake(void);
void odd(void);
void reuse(void);

/* ahead.c has programs in which a sender runs ahead of its receivers. */
void ahead(void);
void first(void);
void far(void);
void held(void);

/* started.c has programs with non-blocking collectives. */
void elsewhere(void);
void crowd(void);
void mixed(void);
void unlike(void);

/* wrong.c has programs that the layer must report. */
void errors(void);
void room(void);
void mismatch(void);
void late(void);
void eager(void);

/* device.c has programs that need the stand-in for the CUDA driver. */
void refusals(void);
void mirrors(void);
void external(void);
void reductions(void);

#endif
