/* What the machine allows, with no library in the way, for one lane and one peer.
 * usage: limits copy     two threads copy between shared mappings on huge pages
 *        limits tcp      writes over one connection: small blocks are packed, and large ones spliced */
#include "driver.h"
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <time.h>
#ifdef __x86_64__
#include <immintrin.h>
#endif

#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25
#endif
#define HUGE_PAGE (2ul << 20)
#define LINE 64
#define PAGE 4096
/* Batches of this size and more bypass the cache, unless their blocks are less than four lines. */
#define STREAM_FROM (1ul << 20)

static char *base;

/* ---- Copying ---- */

/* Entry i moves sizes[i] bytes from src + from[i] to dst + to[i]. */
struct list { char *dst; const char *src; const uint64_t *to, *from, *sizes; size_t count, mean; int streams; };

static size_t mean_size(const struct bench_batch *b) {
    size_t sum = 0;
    for (size_t i = 0; !b->size && i < b->count; i++) sum += b->sizes[i];
    return b->size ? b->size : MAX(1, sum / MAX(1, b->count));
}

static int should_stream(size_t count, size_t mean) {
#ifdef __x86_64__
    return __builtin_cpu_supports("avx2") && mean >= 4 * LINE && count * mean >= STREAM_FROM;
#else
    return 0;
#endif
}

#ifdef __x86_64__
/* Copies with non-temporal stores, and meanwhile prefetches as much from `next`, unless that is null. */
__attribute__((target("avx2"))) static void stream(char *dst, const char *src, size_t bytes, const char *next) {
    size_t at = MIN(bytes, -(uintptr_t)dst % LINE);
    if (at) memcpy(dst, src, at);
    for (; at + LINE <= bytes; at += LINE) {
        if (next) __builtin_prefetch(next + at, 0, 2);
        for (size_t half = at; half < at + LINE; half += 32)
            _mm256_stream_si256((void *)(dst + half), _mm256_loadu_si256((const void *)(src + half)));
    }
    if (at < bytes) memcpy(dst + at, src + at, bytes - at);
}
#define END_STREAMS() _mm_sfence()
#else
#define stream(dst, src, bytes, next) memcpy(dst, src, bytes)
#define END_STREAMS()
#endif

/* Of the entries from `first` to `end`, copies the part numbered `slice` of `slices`. */
static void copy(const struct list *l, size_t first, size_t end, size_t slice, size_t slices) {
    size_t ahead = MAX(1, MIN(16, PAGE / l->mean));
    for (size_t i = first; i < end; i++) {
        size_t size = l->sizes[i], at = 0, later = MIN(i + ahead, l->count - 1);
        if (slices > 1) {
            size_t part = roundup(howmany(size, slices), PAGE);
            at = MIN(size, slice * part), size = MIN(part, size - at);
        }
        char *dst = l->dst + l->to[i] + at;
        const char *src = l->src + l->from[i] + at, *next = l->src + l->from[later];
        if (l->streams && size >= 4 * LINE) {
            stream(dst, src, size, size <= PAGE ? next : NULL);
            continue;
        }
        for (size_t k = 0; k < MIN(l->sizes[later], 8 * LINE); k += LINE)
            __builtin_prefetch(next + k), __builtin_prefetch(l->dst + l->to[later] + k, 1);
        memcpy(dst, src, size);
    }
    if (l->streams) END_STREAMS();
}

/* ---- One host. A page after each region counts its notifications. All atomics are sequentially consistent. ---- */

/* The threads claim about this much at a time. */
#define SHARE (64ul << 10)
/* How long the second thread spins for another batch. */
#define LINGER_NANOS 3000000

struct mapping { pid_t pid; int fd; uint64_t bytes; };
static struct mapping own, other;
static char *remote;
/* A job changes only while none of its shares is unclaimed or unfinished. */
static struct { struct list list; size_t shares, entries, slices; } job;
static _Alignas(128) atomic_size_t unclaimed, unfinished;
static _Alignas(128) atomic_int asleep;
static sem_t alarm_clock;

static uint64_t nanos(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000ull + time.tv_nsec;
}

static int copy_shares(void) {
    size_t done = 0;
    for (size_t left; (left = unclaimed);) {
        if (!atomic_compare_exchange_weak(&unclaimed, &left, left - 1)) continue;
        size_t share = job.shares - left, first = share / job.slices * job.entries;
        copy(&job.list, first, MIN(first + job.entries, job.list.count), share % job.slices, job.slices);
        done++;
    }
    if (done) unfinished -= done;
    return done > 0;
}

/* If it misses a wake-up, the first thread copies that batch alone. */
static void *second_thread(void *unused) {
    for (;;) {
        asleep = 1;
        sem_wait(&alarm_clock);
        for (uint64_t busy = nanos(); nanos() - busy < LINGER_NANOS;)
            if (copy_shares()) busy = nanos();
    }
    return unused;
}

static atomic_ulong *counter(char *region, const struct mapping *m) { return (void *)(region + roundup(m->bytes, HUGE_PAGE)); }

static char *map(int fd, uint64_t bytes) {
    size_t length = roundup(bytes, HUGE_PAGE) + PAGE;
    char *space = mmap(NULL, length + HUGE_PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    REQUIRE(fd >= 0 && space != MAP_FAILED && !ftruncate(fd, length));
    char *region = space + -(uintptr_t)space % HUGE_PAGE;
    REQUIRE(mmap(region, length, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, 0) == region);
    /* A range without any page cannot be collapsed. Where the kernel refuses, the pages stay small. */
    for (size_t at = 0; at < bytes; at += HUGE_PAGE) (void)*(volatile char *)(region + at);
    madvise(region, length - PAGE, MADV_COLLAPSE);
    return region;
}

static const char *copy_open(const struct bench_setup *setup) {
    REQUIRE(setup->lanes == 1 && setup->peers == 1);
    REQUIRE(!sem_init(&alarm_clock, 0, 0) && !pthread_create(&(pthread_t){0}, NULL, second_thread, NULL));
    return "";
}

static void *copy_enroll(void *memory, uint64_t bytes) {
    REQUIRE(!memory);
    own = (struct mapping){getpid(), memfd_create("region", 0), bytes};
    return base = map(own.fd, bytes);
}

static uint64_t copy_card(void *card) { return memcpy(card, &own, sizeof own), sizeof own; }

static void copy_connect(uint64_t peer, const void *card, uint64_t length) {
    char path[64];
    memcpy(&other, card, sizeof other);
    snprintf(path, sizeof path, "/proc/%d/fd/%d", other.pid, other.fd);
    remote = map(open(path, O_RDWR), other.bytes);
}

static void copy_start(uint64_t lane, const struct bench_batch *b) {
    size_t mean = mean_size(b);
    struct list list = b->write ? (struct list){remote, base, b->remote, b->local} : (struct list){base, remote, b->local, b->remote};
    list.sizes = b->sizes, list.count = b->count, list.mean = mean, list.streams = should_stream(b->count, mean);
    if (b->count * MAX(mean, 4 * LINE) <= SHARE) {
        copy(&list, 0, b->count, 0, 1);
    } else {
        size_t share = MIN(16 * SHARE, MAX(SHARE / 2, b->count * mean / 64));
        job.list = list, job.entries = MAX(1, share / MAX(mean, 4 * LINE)), job.slices = MAX(1, mean / share);
        unfinished = job.shares = howmany(b->count, job.entries) * job.slices;
        unclaimed = job.shares;
        if (asleep && atomic_exchange(&asleep, 0)) sem_post(&alarm_clock);
        for (copy_shares(); unfinished;) {}
    }
    if (b->notify) ++*counter(remote, &other);
}

static void copy_finish(uint64_t lane) {}

static uint64_t copy_fetch_add(uint64_t peer, uint64_t offset) { return atomic_fetch_add((atomic_ulong *)(remote + offset), 1); }

static uint64_t copy_progress(uint64_t patience) {
    if (patience == BENCH_SERVE) usleep(5000);
    return *counter(base, &own);
}

/* ---- TCP: a header, the offsets, the sizes if they differ, and the data; then a byte comes back. ---- */

#define IOVECS 1024
#define STAGE (64ul << 10)
/* Batches whose blocks are smaller are packed. */
#define SPLICE_FROM 2048

struct header { uint64_t count, size, mean, notify; };
static struct sockaddr_in address = {.sin_family = AF_INET};
static int listener, outgoing, incoming = -1, pipe_ends[2];
static uint64_t unanswered, notified;

/* While data flows, spinning on poll does not contend for the socket. */
static void await(int socket, short event) {
    REQUIRE(errno == EAGAIN);
    while (!poll(&(struct pollfd){socket, event, 0}, 1, 0)) {}
}

enum how { RECEIVE, SEND, SPLICE };

static void move(enum how how, struct iovec *v, size_t n) {
    for (ssize_t done = 0;;) {
        for (; n && (size_t)done >= v->iov_len; v++, n--) done -= v->iov_len;
        if (!n) return;
        v->iov_base = (char *)v->iov_base + done, v->iov_len -= done;
        done = how == RECEIVE ? readv(incoming, v, n) : how == SEND ? writev(outgoing, v, n) : vmsplice(pipe_ends[1], v, n, 0);
        REQUIRE(done);
        if (done < 0) done = 0, how == RECEIVE ? await(incoming, POLLIN) : await(outgoing, POLLOUT);
        for (ssize_t left = how == SPLICE ? done : 0, sent; left; left -= MAX(sent, 0))
            if ((sent = splice(pipe_ends[0], NULL, outgoing, NULL, left, 0)) < 0) await(outgoing, POLLOUT);
    }
}

/* Both ends cut the list alike. The sender's `lead` goes in front. */
static void move_blocks(int sending, const struct header *h, const uint64_t *offsets, const uint64_t *sizes, struct iovec *lead, size_t leads) {
    static _Alignas(LINE) char stage[STAGE];
    static uint64_t packed[STAGE / 8];
    struct iovec v[IOVECS];
    for (size_t i = 0, n, bytes; i < h->count; i += n, leads = 0) {
        for (n = bytes = 0; h->mean < SPLICE_FROM && n < STAGE / 8 && i + n < h->count && bytes + sizes[i + n] <= STAGE; n++)
            packed[n] = bytes, bytes += sizes[i + n];
        if (n) {
            if (sending) copy(&(struct list){stage, base, packed, offsets + i, sizes + i, n, h->mean}, 0, n, 0, 1);
            for (size_t j = 0; j < leads; j++) v[j] = lead[j];
            v[leads] = (struct iovec){stage, bytes};
            move(sending ? SEND : RECEIVE, v, leads + 1);
            int streams = should_stream(h->count, h->mean);
            if (!sending) copy(&(struct list){base, stage, offsets + i, packed, sizes + i, n, h->mean, streams}, 0, n, 0, 1);
            continue;
        }
        n = h->mean < SPLICE_FROM ? 1 : MIN(h->count - i, IOVECS - leads);
        for (size_t j = 0; j < leads; j++) v[j] = lead[j];
        for (size_t j = 0; j < n; j++) v[leads + j] = (struct iovec){base + offsets[i + j], sizes[i + j]};
        if (!sending || h->count * h->mean < STAGE) move(sending ? SEND : RECEIVE, v, leads + n);
        else move(SEND, v, leads), move(SPLICE, v + leads, n);
    }
    move(SEND, lead, leads);
}

static void tune(int socket) {
    REQUIRE(!setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)) && !fcntl(socket, F_SETFL, O_NONBLOCK));
}

static const char *tcp_open(const struct bench_setup *setup) {
    REQUIRE(setup->lanes == 1 && setup->peers == 1 && inet_aton(setup->host, &address.sin_addr));
    listener = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);
    REQUIRE(!bind(listener, (void *)&address, sizeof address) && !listen(listener, 1));
    REQUIRE(!getsockname(listener, (void *)&address, &(socklen_t){sizeof address}));
    REQUIRE(!pipe(pipe_ends) && fcntl(pipe_ends[1], F_SETPIPE_SZ, 1 << 20) > 0);
    return "";
}

static void *tcp_enroll(void *memory, uint64_t bytes) {
    REQUIRE(memory);
    return base = memory;
}

static uint64_t tcp_card(void *card) { return memcpy(card, &address, sizeof address), sizeof address; }

static void tcp_connect(uint64_t peer, const void *card, uint64_t length) {
    REQUIRE(!connect(outgoing = socket(AF_INET, SOCK_STREAM, 0), card, length));
    tune(outgoing);
}

static void tcp_start(uint64_t lane, const struct bench_batch *b) {
    struct header h = {b->count, b->size, mean_size(b), b->notify};
    struct iovec lead[] = {{&h, sizeof h}, {(void *)b->remote, b->count * 8}, {(void *)b->sizes, b->size ? 0 : b->count * 8}};
    REQUIRE(b->write || !b->count);
    move_blocks(1, &h, b->local, b->sizes, lead, 3);
    unanswered++;
}

static uint64_t tcp_progress(uint64_t patience) {
    static uint64_t *offsets, *sizes, room;
    struct header h;
    if (incoming < 0 && (incoming = accept(listener, NULL, NULL)) >= 0) tune(incoming);
    ssize_t got = recv(incoming, &h, sizeof h, 0);
    if (got <= 0) return notified;
    move(RECEIVE, &(struct iovec){(char *)&h + got, sizeof h - got}, 1);
    if (h.count > room) REQUIRE((offsets = reallocarray(offsets, room = h.count, 8)) && (sizes = reallocarray(sizes, room, 8)));
    move(RECEIVE, (struct iovec[]){{offsets, h.count * 8}, {sizes, h.size ? 0 : h.count * 8}}, 2);
    for (size_t i = 0; h.size && i < h.count; i++) sizes[i] = h.size;
    move_blocks(0, &h, offsets, sizes, NULL, 0);
    REQUIRE(send(incoming, "", 1, 0) == 1);
    return notified += !!h.notify;
}

static void tcp_finish(uint64_t lane) {
    char answers[256];
    while (unanswered) {
        ssize_t got = recv(outgoing, answers, sizeof answers, 0);
        REQUIRE(got > 0 || (got && errno == EAGAIN));
        if (got > 0) unanswered -= got;
        else tcp_progress(BENCH_SERVE);
    }
}

int main(int argc, char **argv) {
    REQUIRE(argc == 2 && (!strcmp(argv[1], "copy") || !strcmp(argv[1], "tcp")));
    const struct bench_driver
        copying = {BENCH_CONFIRMS, copy_open, copy_enroll, copy_card, copy_connect, NULL, copy_start, copy_finish, copy_fetch_add, copy_progress},
        tcp = {BENCH_CONFIRMS, tcp_open, tcp_enroll, tcp_card, tcp_connect, NULL, tcp_start, tcp_finish, NULL, tcp_progress};
    bench_serve(strcmp(argv[1], "tcp") ? &copying : &tcp);
}
