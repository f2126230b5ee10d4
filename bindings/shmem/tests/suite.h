/* What the cases of the suite share. Every PE runs every case. */

#define _DEFAULT_SOURCE
#include <pthread.h>
#include <shmem.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))
#define COUNT(array) (sizeof(array) / sizeof *(array))

#define CASES(X)                                                                                                  \
    X(computing) X(heap) X(puts_and_gets) X(scattered) X(strided) X(types) X(pointers) X(forks) X(shared_word)   \
    X(atomics) X(ordering) X(signals) X(unattended) X(watches) X(locks) X(threads) X(splits) X(collectives)      \
    X(active_sets) X(concurrent_teams) X(flags)
#define DECLARE(name) void name(void);
CASES(DECLARE)

/* This PE, their number, and this one's neighbours in a ring. */
extern int me, pes, next, previous;
/* The process had a second thread when the library started. */
extern bool thread_first;

_Noreturn void fail(const char *file, int line, const char *condition);
/* Spins, with no call to the library, until the word has that value. */
void compute_until(volatile long *word, long value);
/* Runs `work` on `count` threads, each given a pointer to its number. */
void on_threads(int count, void *(*work)(void *));
