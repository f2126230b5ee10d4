/* libfabric's reliable datagram endpoints: RMA, and then a message, which the peer answers.
 * usage: libfabric PROVIDER IOVECS ordered|delivery|plain
 *   IOVECS    the most entries in one operation, if the provider takes as many
 *   ordered   the message follows the writes by FI_ORDER_SAW
 *   delivery  each write asks for FI_DELIVERY_COMPLETE, and the message follows the last completion
 *   plain     the message follows the provider's default completions
 *
 * Each lane has a domain and an endpoint. Peers reach that of lane 0, since one thread serves them all. */
#include "driver.h"
#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_rma.h>
#include <stddef.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#define INBOXES 64
#define NAME 96
#define OK(call) do { ssize_t rc = (call); if (rc) fprintf(stderr, "%s: %s\n", #call, fi_strerror(-rc)), _exit(1); } while (0)
#define RETRY(lane, call) do { ssize_t result; while ((result = (call)) == -FI_EAGAIN) reap(lane); OK(result); } while (0)

struct card { char name[NAME]; uint64_t base, key; };
/* HELLO brings a name, and WELCOME the number under which the peer knows it. The next two bring that number, and get
 * an ANSWER. FENCE is a NOTICE that is not counted. */
enum kind { HELLO, WELCOME, NOTICE, FENCE, ANSWER };
struct message { uint64_t kind, number; char name[NAME]; };
struct letter { fi_addr_t to; uint64_t kind, number; };
struct link { fi_addr_t address, known_as; uint64_t base, key; int unfenced; };
/* A batch's operations that have not completed, and the link to notify after them, if any. */
struct flight { size_t left; struct link *notify; };

static struct lane {
    struct fid_domain *domain;
    struct fid_ep *ep;
    struct fid_cq *cq;
    struct fid_av *av;
    struct fid_mr *region, *own;
    struct link *links, *greeting;
    /* Messages for which the endpoint has had no room yet, or that arose while completions were read. */
    struct letter *outbox;
    size_t letters, room;
    /* Batches and answers that are awaited. */
    size_t pending;
    struct message inboxes[INBOXES];
    uint64_t operand, old;
} *lanes;
static struct fi_info *info;
static const char *provider;
static size_t lane_count, peer_count, iovecs;
static uint64_t write_flags = FI_COMPLETION, notified;
static int ordered, atomics;
static char *base;

static void post(struct lane *lane, struct letter letter) {
    if (lane->letters == lane->room) REQUIRE(lane->outbox = reallocarray(lane->outbox, lane->room = 2 * lane->room + 64, sizeof letter));
    lane->outbox[lane->letters++] = letter;
}

static void ask(struct lane *lane, struct link *link, enum kind kind) {
    post(lane, (struct letter){link->address, kind, link->known_as});
    lane->pending++;
}

static void send_letters(struct lane *lane) {
    for (; lane->letters; lane->letters--) {
        struct letter *letter = &lane->outbox[lane->letters - 1];
        ssize_t result = fi_inject(lane->ep, (uint64_t[]){letter->kind, letter->number}, offsetof(struct message, name), letter->to);
        if (result == -FI_EAGAIN) return;
        OK(result);
    }
}

static void listen_in(struct lane *lane, struct message *inbox) {
    OK(fi_recv(lane->ep, inbox, sizeof *inbox, fi_mr_desc(lane->own), FI_ADDR_UNSPEC, inbox));
}

static void receive(struct lane *lane, struct message *message) {
    fi_addr_t sender;
    switch (message->kind) {
    case HELLO:
        REQUIRE(fi_av_insert(lane->av, message->name, 1, &sender, 0, NULL) == 1);
        post(lane, (struct letter){sender, WELCOME, sender});
        break;
    case WELCOME:
        lane->greeting->known_as = message->number, lane->pending--;
        break;
    case ANSWER:
        lane->pending--;
        break;
    default:
        notified += message->kind == NOTICE;
        post(lane, (struct letter){message->number, ANSWER});
    }
    listen_in(lane, message);
}

static struct flight *take_off(struct lane *lane, size_t operations, struct link *notify) {
    struct flight *flight = malloc(sizeof *flight);
    REQUIRE(flight);
    *flight = (struct flight){operations, notify};
    lane->pending++;
    return flight;
}

static void land(struct lane *lane, struct flight *flight) {
    if (--flight->left) return;
    if (flight->notify) ask(lane, flight->notify, NOTICE);
    lane->pending--;
    free(flight);
}

/* Answers wait for the next call, so that they do not delay what the caller does about a notification. */
static void reap(struct lane *lane) {
    struct fi_cq_msg_entry entries[64];
    send_letters(lane);
    ssize_t count = fi_cq_read(lane->cq, entries, 64);
    struct fi_cq_err_entry error = {0};
    if (count == -FI_EAVAIL && fi_cq_readerr(lane->cq, &error, 0) == 1) OK(-error.err);
    REQUIRE(count > 0 || count == -FI_EAGAIN);
    /* There may be more threads than cores. */
    if (count < 0 && (lane_count > 1 || peer_count > 1)) sched_yield();
    for (ssize_t i = 0; i < count; i++)
        entries[i].flags & FI_RECV ? receive(lane, entries[i].op_context) : land(lane, entries[i].op_context);
}

static void open_lane(struct fid_fabric *fabric, struct lane *lane) {
    REQUIRE(lane->links = calloc(peer_count, sizeof *lane->links));
    OK(fi_domain(fabric, info, &lane->domain, NULL));
    OK(fi_cq_open(lane->domain, &(struct fi_cq_attr){.size = 8192, .format = FI_CQ_FORMAT_MSG}, &lane->cq, NULL));
    OK(fi_av_open(lane->domain, &(struct fi_av_attr){.type = FI_AV_TABLE}, &lane->av, NULL));
    OK(fi_endpoint(lane->domain, info, &lane->ep, NULL));
    OK(fi_ep_bind(lane->ep, &lane->av->fid, 0));
    OK(fi_ep_bind(lane->ep, &lane->cq->fid, FI_TRANSMIT | FI_RECV));
    OK(fi_enable(lane->ep));
    OK(fi_mr_reg(lane->domain, lane, sizeof *lane, FI_RECV | FI_READ | FI_WRITE, 0, 2, 0, &lane->own, NULL));
    for (size_t i = 0; i < INBOXES; i++) listen_in(lane, &lane->inboxes[i]);
}

static const char *open_library(const struct bench_setup *setup) {
    struct fi_info *hints = fi_allocinfo();
    hints->caps = FI_MSG | FI_RMA | (atomics ? FI_ATOMIC : 0);
    hints->ep_attr->type = FI_EP_RDM;
    hints->fabric_attr->prov_name = strdup(provider);
    hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    hints->tx_attr->msg_order = hints->rx_attr->msg_order = ordered ? FI_ORDER_SAW : 0;
    const char *host = strcmp(provider, "shm") ? setup->host : NULL;
    OK(fi_getinfo(FI_VERSION(1, 17), host, NULL, host ? FI_SOURCE : 0, hints, &info));
    iovecs = MIN(iovecs, MIN(info->tx_attr->iov_limit, info->tx_attr->rma_iov_limit));
    REQUIRE(iovecs && info->tx_attr->inject_size >= sizeof(struct message));

    struct fid_fabric *fabric;
    OK(fi_fabric(info->fabric_attr, &fabric, NULL));
    lane_count = setup->lanes, peer_count = setup->peers;
    REQUIRE(lanes = calloc(lane_count, sizeof *lanes));
    for (size_t i = 0; i < lane_count; i++) open_lane(fabric, &lanes[i]);
    static char version[24];
    snprintf(version, sizeof version, "%d.%d", FI_MAJOR(fi_version()), FI_MINOR(fi_version()));
    return version;
}

static void *enroll(void *memory, uint64_t bytes) {
    REQUIRE(memory);
    for (struct lane *lane = lanes; lane < lanes + lane_count; lane++)
        OK(fi_mr_reg(lane->domain, memory, bytes, FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE, 0, 1, 0, &lane->region, NULL));
    return base = memory;
}

static uint64_t write_card(void *out) {
    struct card card = {.base = info->domain_attr->mr_mode & FI_MR_VIRT_ADDR ? (uintptr_t)base : 0, .key = fi_mr_key(lanes->region)};
    OK(fi_getname(&lanes->ep->fid, card.name, &(size_t){NAME}));
    memcpy(out, &card, sizeof card);
    return sizeof card;
}

static void connect_to(uint64_t peer, const void *in, uint64_t length) {
    struct card card;
    memcpy(&card, in, sizeof card);
    for (struct lane *lane = lanes; lane < lanes + lane_count; lane++) {
        struct link *link = lane->greeting = &lane->links[peer];
        struct message hello = {HELLO};
        *link = (struct link){.base = card.base, .key = card.key};
        REQUIRE(fi_av_insert(lane->av, card.name, 1, &link->address, 0, NULL) == 1);
        OK(fi_getname(&lane->ep->fid, hello.name, &(size_t){NAME}));
        RETRY(lane, (reap(lanes), fi_inject(lane->ep, &hello, sizeof hello, link->address)));
        for (lane->pending++; lane->pending; reap(lane)) reap(lanes);
    }
}

static void start(uint64_t number, const struct bench_batch *b) {
    struct lane *lane = &lanes[number];
    struct link *link = &lane->links[b->peer];
    int at_once = !b->count || (ordered && b->write);
    struct flight *flight = b->count ? take_off(lane, howmany(b->count, iovecs), b->notify && !at_once ? link : NULL) : NULL;
    struct iovec local[iovecs];
    struct fi_rma_iov remote[iovecs];
    void *descriptors[iovecs];
    for (size_t j = 0; j < iovecs; j++) descriptors[j] = fi_mr_desc(lane->region);
    for (size_t i = 0; i < b->count; i += iovecs) {
        size_t n = MIN(iovecs, b->count - i);
        for (size_t j = 0; j < n; j++) {
            local[j] = (struct iovec){base + b->local[i + j], b->sizes[i + j]};
            remote[j] = (struct fi_rma_iov){link->base + b->remote[i + j], b->sizes[i + j], link->key};
        }
        struct fi_msg_rma rma = {local, descriptors, n, link->address, remote, n, flight};
        uint64_t more = i + n < b->count ? FI_MORE : 0;
        RETRY(lane, b->write ? fi_writemsg(lane->ep, &rma, write_flags | more) : fi_readmsg(lane->ep, &rma, FI_COMPLETION | more));
    }
    if (b->count && b->write && !(write_flags & FI_DELIVERY_COMPLETE)) link->unfenced |= !b->notify;
    if (b->notify && at_once) ask(lane, link, NOTICE), send_letters(lane);
}

static void finish(uint64_t number) {
    struct lane *lane = &lanes[number];
    while (!ordered && lane->pending) reap(lane);
    /* Without an answer, a write's completion says only that its source is free. */
    for (struct link *link = lane->links; link < lane->links + peer_count; link++)
        if (link->unfenced) link->unfenced = 0, ask(lane, link, FENCE);
    while (lane->pending) reap(lane);
}

static uint64_t fetch_add(uint64_t peer, uint64_t offset) {
    struct link *link = &lanes->links[peer];
    struct flight *flight = take_off(lanes, 1, NULL);
    void *own = fi_mr_desc(lanes->own);
    lanes->operand = 1;
    RETRY(lanes, fi_fetch_atomic(lanes->ep, &lanes->operand, 1, own, &lanes->old, own, link->address, link->base + offset,
                                 link->key, FI_UINT64, FI_SUM, flight));
    while (lanes->pending) reap(lanes);
    return lanes->old;
}

static uint64_t progress(uint64_t patience) {
    reap(lanes);
    if (patience == BENCH_SERVE) send_letters(lanes);
    return notified;
}

int main(int argc, char **argv) {
    REQUIRE(argc == 4);
    provider = argv[1], iovecs = atoi(argv[2]), ordered = !strcmp(argv[3], "ordered");
    if (!strcmp(argv[3], "delivery")) write_flags |= FI_DELIVERY_COMPLETE;
    else REQUIRE(ordered || !strcmp(argv[3], "plain"));
    /* tcp has no atomics, and rxm has none together with FI_ORDER_SAW. */
    atomics = strcmp(provider, "tcp") && !ordered;
    bench_serve(&(struct bench_driver){
        BENCH_CONFIRMS, open_library, enroll, write_card, connect_to, NULL, start, finish, atomics ? fetch_add : NULL, progress});
}
