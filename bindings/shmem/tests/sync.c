/* Progress, atomics, ordering, waits, locks and threads. */

#include "suite.h"

/* PE 0 calls nothing until the others have made their first contact with it, and are done. */
void computing(void) {
    static long puts[64], secret = 99, done;
    if (me == 0) {
        compute_until(&done, pes - 1);
        for (int pe = 1; pe < pes; pe++) CHECK(puts[pe] == pe);
        return;
    }
    usleep(100000);
    shmem_long_p(&puts[me], me, 0);
    shmem_quiet();
    CHECK(shmem_long_g(&secret, 0) == 99);
    CHECK(shmem_long_atomic_fetch_add(&done, 1, 0) < pes - 1);
}

/* Every PE, the owner too, adds to one word at once: the total is exact, and no value is fetched twice. */
void shared_word(void) {
    enum { ADDS = 100000, WINDOW = 100 };
    static long word;
    long *fetched = malloc(ADDS * sizeof(long));
    unsigned char *seen = shmem_calloc(pes, ADDS);
    for (int i = 0; i < ADDS; i++) {
        if (i % WINDOW == WINDOW - 1) {
            fetched[i] = shmem_long_atomic_fetch_add(&word, 1, 0);
            shmem_quiet();
        } else {
            shmem_long_atomic_fetch_add_nbi(&fetched[i], &word, 1, 0);
        }
        /* Keeps the PEs abreast, so that the fast ones do not finish before the slow ones start. */
        if (i % (10 * WINDOW) == 0) shmem_sync_all();
    }
    shmem_barrier_all();
    CHECK(shmem_long_atomic_fetch(&word, 0) == (long)pes * ADDS);
    for (int i = 0; i < ADDS; i++) {
        CHECK(fetched[i] >= 0 && fetched[i] < (long)pes * ADDS);
        seen[fetched[i]]++;
    }
    shmem_sum_reduce(SHMEM_TEAM_WORLD, seen, seen, (size_t)pes * ADDS);
    for (int i = 0; i < pes * ADDS; i++) CHECK(seen[i] == 1);
    shmem_free(seen), free(fetched);
}

/* A flag that is lowered as soon as it is seen stays down, although its neighbours were put along with it. */
void flags(void) {
    enum { FLAGS = 1500, ROUNDS = 200 };
    static long words[FLAGS + 4];
    const long up = 1;
    for (int round = 0; round < ROUNDS && pes > 1; round++) {
        long *first = &words[round % 4], *watched = first + 3;
        if (me == 0) {
            for (int i = 0; i < FLAGS; i++) shmem_long_put_nbi(&first[i], &up, 1, 1);
            shmem_quiet();
        } else if (me == 1) {
            compute_until(watched, up);
            *(volatile long *)watched = 0;
        }
        shmem_barrier_all();
        CHECK(*watched == 0);
        memset(words, 0, sizeof words);
        shmem_barrier_all();
    }
}

void atomics(void) {
    static int ints[2] = {-5, 77};
    static uint64_t bits;
    static float real = 1.5f;
    int old;
    CHECK(shmem_atomic_fetch_add(ints, -3, next) == -5 && shmem_atomic_fetch_inc(ints, next) == -8);
    CHECK(shmem_atomic_compare_swap(ints, 0, 1, next) == -7 && shmem_atomic_compare_swap(ints, -7, -1, next) == -7);
    shmem_atomic_swap_nbi(SHMEM_CTX_DEFAULT, &old, ints, 9, next);
    shmem_quiet();
    CHECK(old == -1 && shmem_fetch(ints, next) == 9 && shmem_atomic_fetch(&ints[1], next) == 77);
    CHECK(shmem_atomic_fetch_or(&bits, 0xfull << 40, next) == 0);
    CHECK(shmem_atomic_fetch_and(&bits, 0x6ull << 40, next) == 0xfull << 40);
    shmem_atomic_xor(&bits, 0x3ull << 40, next);
    CHECK(shmem_atomic_swap(&real, -2.25f, next) == 1.5f);
    shmem_barrier_all();
    CHECK(bits == 0x5ull << 40 && real == -2.25f);
}

enum { LONG_WORDS = 1 << 17 };

/* Long data takes other links than the flag that follows it. */
static void pass_round(void (*send)(long *dest, const long *source, size_t words, uint64_t *flag, uint64_t round)) {
    long *dest = shmem_malloc(LONG_WORDS * sizeof(long)), *source = shmem_malloc(LONG_WORDS * sizeof(long));
    uint64_t *flag = shmem_calloc(1, sizeof *flag);
    for (uint64_t round = 1; round <= 36; round++) {
        size_t words = (size_t)1 << round % 18;
        for (size_t i = 0; i < words; i++) source[i] = round + i;
        send(dest, source, words, flag, round);
        CHECK(shmem_signal_wait_until(flag, SHMEM_CMP_GE, round) == round);
        for (size_t i = words; i-- > 0;) CHECK(dest[i] == (long)(round + i));
        shmem_barrier_all();
    }
    shmem_free(dest), shmem_free(source), shmem_free(flag);
}

static void fenced(long *dest, const long *source, size_t words, uint64_t *flag, uint64_t round) {
    shmem_put_nbi(dest, source, words, next);
    shmem_fence();
    shmem_p(flag, round, next);
}

static void signalled(long *dest, const long *source, size_t words, uint64_t *flag, uint64_t round) {
    if (round <= 18) shmem_put_signal(dest, source, words, flag, round, SHMEM_SIGNAL_SET, next);
    else shmem_put_signal_nbi(dest, source, words, flag, 1, SHMEM_SIGNAL_ADD, next);
}

void ordering(void) { pass_round(fenced); }

void signals(void) { pass_round(signalled); }

/* Operations arrive although their PE never calls the library again. */
void unattended(void) {
    static long word, data;
    static uint64_t flag;
    const long one = 1;
    shmem_ctx_t ctx;
    CHECK(shmem_ctx_create(SHMEM_CTX_PRIVATE, &ctx) == 0);
    shmem_long_put_nbi(&word, &one, 1, next);
    shmem_put_signal_nbi(ctx, &data, &one, 1, &flag, 1, SHMEM_SIGNAL_SET, next);
    compute_until(&word, 1);
    compute_until((long *)&flag, 1);
    CHECK(data == 1);
    shmem_ctx_destroy(ctx);
}

void watches(void) {
    static int words[4];
    int bounds[] = {1, 0, 3, 0}, status[] = {0, 1, 0, 1}, none[] = {1, 1, 1, 1}, found = 0;
    size_t indices[4];
    CHECK(!shmem_test(words, SHMEM_CMP_GT, 0) && shmem_test_any(words, 4, NULL, SHMEM_CMP_NE, 0) == SIZE_MAX);
    CHECK(shmem_test_all(words, 4, none, SHMEM_CMP_EQ, 9) && shmem_wait_until_any(words, 4, none, SHMEM_CMP_EQ, 9) == SIZE_MAX);
    CHECK(shmem_wait_until_some(words, 0, indices, NULL, SHMEM_CMP_EQ, 9) == 0);
    shmem_barrier_all();
    shmem_atomic_set(&words[0], 1, next);
    shmem_atomic_set(&words[2], 3, next);
    shmem_wait_until_all_vector(words, 4, status, SHMEM_CMP_EQ, bounds);
    CHECK(shmem_test_some(words, 4, indices, NULL, SHMEM_CMP_LE, 0) == 2 && indices[0] == 1 && indices[1] == 3);
    CHECK(!shmem_test_all(words, 4, NULL, SHMEM_CMP_LT, 3));
    for (int i = 0; i < 200; i++) found |= 1 << shmem_wait_until_any(words, 4, NULL, SHMEM_CMP_GE, 1);
    CHECK(found == 5);
}

void locks(void) {
    static long lock, count;
    for (int i = 0; i < 100; i++) {
        if (i % 4) shmem_set_lock(&lock);
        else while (shmem_test_lock(&lock)) continue;
        shmem_long_p(&count, shmem_long_g(&count, 0) + 1, 0);
        shmem_clear_lock(&lock);
    }
    shmem_barrier_all();
    CHECK(shmem_long_g(&count, 0) == 100 * pes && lock == 0);
}

static long tally, slots[4];

/* Two threads share the default context, and two have their own. */
static void *add_and_put(void *number) {
    int thread = *(int *)number;
    shmem_ctx_t ctx = SHMEM_CTX_DEFAULT;
    CHECK(thread < 2 || shmem_ctx_create(SHMEM_CTX_PRIVATE, &ctx) == 0);
    for (long i = 1; i <= 200; i++) {
        shmem_atomic_inc(ctx, &tally, 0);
        shmem_p(ctx, &slots[thread], i, next);
        shmem_ctx_quiet(ctx);
        CHECK(shmem_g(ctx, &slots[thread], next) == i);
    }
    if (thread >= 2) shmem_ctx_destroy(ctx);
    return NULL;
}

void threads(void) {
    on_threads(4, add_and_put);
    shmem_barrier_all();
    CHECK(me != 0 || tally == 800 * pes);
}
