/* What a library must offer to be timed by the benchmark's harness.
 *
 * A driver is a program that hands its functions to bench_serve. The harness draws the batches, keeps the clock and
 * verifies the data; a driver only moves it. Every process runs the same driver, and any may start batches. A driver
 * that meets an error prints it and exits. */
#ifndef BENCH_DRIVER_H
#define BENCH_DRIVER_H

#include <stdint.h>
#include <stdio.h>
#include <unistd.h>

#define REQUIRE(x) do { if (!(x)) { fprintf(stderr, "%s:%d: failed: %s\n", __FILE__, __LINE__, #x); _exit(1); } } while (0)

/* The most bytes in a card. */
#define BENCH_CARD 65536

struct bench_setup {
    /* The IPv4 address at which the other processes reach this one. */
    const char *host;
    /* Threads that start batches at once, numbered from 0. */
    uint64_t lanes;
    /* The most processes that this one connects to, numbered from 0. */
    uint64_t peers;
    /* 0 in the initiator, and 1 or more in a target. */
    uint64_t rank;
};

/* Entry i moves sizes[i] bytes between local[i] and remote[i], which are offsets into the two regions. The lists stay
 * valid until finish returns. */
struct bench_batch {
    uint64_t peer, write, notify;
    /* 0 for a notification alone. */
    uint64_t count;
    const uint64_t *local, *remote, *sizes;
    /* The size of every entry, or 0 if they differ. */
    uint64_t size;
    /* The offsets as page numbers, if every one is a multiple of `size`; otherwise null. */
    const uint64_t *local_pages, *remote_pages;
};

enum bench_patience {
    /* Do whatever serves the peers fastest. Nobody waits for the notifications, so they may be read late. */
    BENCH_SERVE,
    /* As BENCH_SERVE, but return as soon as a notification comes. */
    BENCH_WATCH,
};

enum bench_flags {
    /* The library merges neighbouring entries. For the others the harness does, off the clock. */
    BENCH_MERGES = 1,
    /* When finish returns, the notifications are in the peer's memory. For the others the clock runs until progress in
     * the peer has counted them. */
    BENCH_CONFIRMS = 2,
};

struct bench_driver {
    uint64_t flags;
    /* Starts the library, and returns its version. */
    const char *(*open)(const struct bench_setup *setup);
    /* Makes `bytes` at `memory` the region, or allocates one if that is null. Returns its first byte. Called once. */
    void *(*enroll)(void *memory, uint64_t bytes);
    /* Writes what a peer needs to reach the region, and returns its length. */
    uint64_t (*card)(void *card);
    /* Connects every lane to a peer, which calls connect or progress meanwhile. */
    void (*connect)(uint64_t peer, const void *card, uint64_t length);
    /* May be null. Called off the clock before each turn, with the size of the pages that `local_pages` will count,
     * or 0 if there are none. */
    void (*prepare)(uint64_t size);
    /* Starts a batch, whose notification must follow its data. Several may be started before finish. */
    void (*start)(uint64_t lane, const struct bench_batch *batch);
    /* Returns once all that the lane started is done, and notified. It serves the peers meanwhile. */
    void (*finish)(uint64_t lane);
    /* May be null. Adds 1 to the peer's 64-bit word at `offset`, on lane 0, and returns its old value. */
    uint64_t (*fetch_add)(uint64_t peer, uint64_t offset);
    /* Serves the peers for at most about 5 ms, and returns how many notifications have come since open. It is called
     * in a loop, by the thread of lane 0, whenever this process has no batch of its own under way. */
    uint64_t (*progress)(uint64_t patience);
};

/* Obeys the benchmark until that ends, and then exits. */
void bench_serve(const struct bench_driver *driver);

#endif
