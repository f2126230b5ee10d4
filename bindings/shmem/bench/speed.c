/* Times an OpenSHMEM library, with only the routines of 1.4 so that it builds against any. `cargo xtask bench` runs it.
 *
 * Usage: speed MICROSECONDS [ROUTINE BYTES]... Each routine runs for about that long, and PE 0 prints the microseconds
 * that one operation takes. */

#define _DEFAULT_SOURCE
#include <shmem.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { BUFFER = 64 << 20, TABLE = 1 << 20, WINDOW = 1024 };

static int me, pes, next;
static long *source, *dest, *work, global;
static long syncs[2][SHMEM_SYNC_SIZE];
static size_t bytes, words;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e6 + time.tv_nsec / 1e3;
}

static void check(int condition) {
    if (!condition) fputs("a result is wrong\n", stderr), shmem_global_exit(1);
}

/* Word `i` of the source at `pe`. */
static long word(int pe, size_t i) { return (pe + 1) * (0x10101010101010 + (long)i); }

static size_t scatter(long i) { return (i + 1000003 * (size_t)me) * 0x9e3779b97f4a7c15u >> 44; }

/* Each does one round, the `i`th. */
static void put(long i) { shmem_long_p(dest, i, next), shmem_quiet(); }
static void put_global(long i) { shmem_long_p(&global, i, next), shmem_quiet(); }
static void get(long i) { (void)i, check(shmem_long_g(source, next) == word(next, 0)); }
static void fetch_add(long i) { (void)i, shmem_long_atomic_fetch_add(dest, 1, next); }
static void put_block(long i) { (void)i, shmem_putmem(dest, source, bytes, next), shmem_quiet(); }
static void get_block(long i) { (void)i, shmem_getmem(dest, source, bytes, next); }
static void copy_block(long i) { (void)i, memcpy(dest, source, bytes); }

/* What the processor needs for a put and quiet, a get and a fetch-add, with no library. */
static void bare_store(long i) { __atomic_store_n(dest, i, __ATOMIC_SEQ_CST); }
static void bare_load(long i) { (void)i, check(__atomic_load_n(source, __ATOMIC_SEQ_CST) == word(me, 0)); }
static void bare_add(long i) { (void)i, __atomic_fetch_add(dest, 1, __ATOMIC_SEQ_CST); }

static void put_window(long i) {
    for (long n = 0; n < WINDOW; n++) shmem_long_put_nbi(&dest[scatter(i * WINDOW + n)], source, 1, next);
    shmem_quiet();
}

static void ping_pong(long i) {
    static long turn;
    (void)i, turn++;
    if (me == 0) shmem_long_p(work, turn, 1);
    if (me < 2) shmem_long_wait_until(work, SHMEM_CMP_EQ, turn);
    if (me == 1) shmem_long_p(work, turn, 0);
}

static void scattered_puts(long i) {
    for (long n = 0; n < WINDOW; n++) shmem_long_p(&dest[scatter(i * WINDOW + n)], n, (me + n) % pes);
    shmem_barrier_all();
}

static void scattered_adds(long i) {
    for (long n = 0; n < WINDOW; n++) shmem_long_atomic_add(&dest[scatter(i * WINDOW + n)], 1, (me + n) % pes);
    shmem_barrier_all();
}

static void barrier(long i) { (void)i, shmem_barrier_all(); }

/* The root changes, so that no PE runs ahead and reuses a pSync too early. */
static void broadcast(long i) {
    shmem_broadcast64(dest, source, words, i % pes, 0, 0, pes, syncs[i % 2]);
    check(me == i % pes || dest[words - 1] == word(i % pes, words - 1));
    if (pes > 2) shmem_barrier_all();
}

static void reduce(long i) {
    long *result = dest + i % 2 * words;
    shmem_long_sum_to_all(result, source, words, 0, 0, pes, work + 8 + i % 2 * words, syncs[i % 2]);
    check(result[words - 1] == pes * (pes + 1) / 2 * word(0, words - 1));
}

static void alltoall(long i) {
    long *result = dest + i % 2 * pes * words;
    shmem_alltoall64(result, source, words, 0, 0, pes, syncs[i % 2]);
    check(result[pes * words - 1] == word(pes - 1, (me + 1) * words - 1));
}

static const struct routine {
    const char *name;
    void (*round)(long);
    /* Whether every PE runs it, not PE 0 alone. */
    int together;
    int operations;
} routines[] = {
    {"put and quiet", put, 0, 1},
    {"put and quiet, global", put_global, 0, 1},
    {"get", get, 0, 1},
    {"fetch-add", fetch_add, 0, 1},
    {"bare store", bare_store, 0, 1},
    {"bare load", bare_load, 0, 1},
    {"bare fetch-add", bare_add, 0, 1},
    {"ping-pong, one way", ping_pong, 1, 2},
    {"non-blocking put", put_window, 0, WINDOW},
    {"scattered put between barriers", scattered_puts, 1, WINDOW},
    {"scattered add between barriers", scattered_adds, 1, WINDOW},
    {"put of", put_block, 0, 1},
    {"get of", get_block, 0, 1},
    {"memcpy", copy_block, 0, 1},
    {"barrier", barrier, 1, 1},
    {"broadcast of", broadcast, 1, 1},
    {"reduction of", reduce, 1, 1},
    {"all-to-all of", alltoall, 1, 1},
};

static const struct routine *find(const char *name) {
    for (size_t i = 0; i < sizeof routines / sizeof *routines; i++)
        if (!strcmp(routines[i].name, name)) return &routines[i];
    fprintf(stderr, "there is no routine \"%s\"\n", name), exit(2);
}

/* The time of `rounds` rounds at PE 0, which every PE returns. */
static double slice(const struct routine *routine, long rounds) {
    static double time;
    shmem_barrier_all();
    double start = now();
    for (long i = 0; i < rounds && (me == 0 || routine->together); i++) routine->round(i);
    double taken = now() - start;
    shmem_barrier_all();
    time = taken;
    shmem_barrier_all();
    return shmem_double_g(&time, 0);
}

/* Checks that the block at `dest` is the start of the source at `pe`. */
static void check_block(int pe) {
    long last = word(pe, words);
    for (size_t i = 0; i < words; i++) check(dest[i] == word(pe, i));
    check(!memcmp(dest + words, &last, bytes % sizeof(long)));
}

static double measure(const struct routine *routine, double turn) {
    long rounds = 2;
    double time;
    memset(dest, 0, bytes);
    slice(routine, rounds);
    while ((time = slice(routine, rounds)) < turn / 8) rounds *= 4;
    rounds = 2 + rounds * turn / time;
    time = slice(routine, rounds) / rounds / routine->operations;
    if (routine->round == put_block && me == 1) check_block(0);
    if (routine->round == get_block && me == 0) check_block(1);
    return time;
}

int main(int argc, char **argv) {
    for (int i = 0; i < SHMEM_SYNC_SIZE; i++) syncs[0][i] = syncs[1][i] = SHMEM_SYNC_VALUE;
    shmem_init();
    me = shmem_my_pe(), pes = shmem_n_pes(), next = (me + 1) % pes;
    for (int arg = 2; arg + 1 < argc; arg += 2) {
        if (!source) {
            source = shmem_malloc(BUFFER), dest = shmem_calloc(1, BUFFER), work = shmem_calloc(TABLE, sizeof(long));
            check(source && dest && work && pes > 1);
            for (size_t i = 0; i < BUFFER / sizeof(long); i++) source[i] = word(me, i);
        }
        bytes = atol(argv[arg + 1]), words = bytes / sizeof(long);
        double time = measure(find(argv[arg]), atof(argv[1]));
        if (me == 0) printf("time %.6f\n", time);
    }
    shmem_finalize();
}
