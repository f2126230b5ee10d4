/* UCX: puts or gets, a flush, and then an active message. UCX_TLS chooses the transports.
 * usage: ucx [sleep]     with `sleep`, a wait blocks where it would spin
 *
 * Each lane has a worker. Peers reach that of lane 0, since one thread serves them all. */
#include "driver.h"
#include <arpa/inet.h>
#include <ifaddrs.h>
#include <poll.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <ucp/api/ucp.h>

/* The most requests that a lane leaves with UCX, which would otherwise allocate one for each entry. */
#define WINDOW 4096

struct card { uint64_t base, bytes; char address[8192], key[2048]; };
struct link { struct lane *lane; ucp_ep_h ep; ucp_rkey_h key; uint64_t base, bytes; int touched; };
/* Padded, so that no two share a cache line. */
static struct lane { ucp_worker_h worker; struct link *links; size_t pending; int used, fd; char padding[128]; } *lanes;
static size_t lane_count, peer_count;
static ucp_context_h context;
static ucp_mem_h region;
static char *base;
static uint64_t region_bytes, notified;
static int sleeps;

static void step(struct lane *lane) {
    if (ucp_worker_progress(lane->worker)) return;
    if (sleeps && ucp_worker_arm(lane->worker) == UCS_OK) poll(&(struct pollfd){lane->fd, POLLIN, 0}, 1, 5);
    /* There may be more threads than cores. */
    else if (lane_count > 1 || peer_count > 1) sched_yield();
}

/* Counts a request until its callback. Returns whether it is still under way. */
static int track(struct lane *lane, ucs_status_ptr_t request) {
    REQUIRE(!UCS_PTR_IS_ERR(request));
    lane->pending += !!request;
    return !!request;
}

static void completed(void *request, ucs_status_t status, void *link) {
    REQUIRE(status == UCS_OK);
    ((struct link *)link)->lane->pending--;
    ucp_request_free(request);
}

static ucp_request_param_t then(ucp_send_nbx_callback_t callback, struct link *link) {
    return (ucp_request_param_t){
        .op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA, .cb.send = callback, .user_data = link};
}

static void notify(struct link *link) {
    ucp_request_param_t param = then(completed, link);
    track(link->lane, ucp_am_send_nbx(link->ep, 0, NULL, 0, NULL, 0, &param));
}

static void flushed(void *request, ucs_status_t status, void *link) {
    notify(link);
    completed(request, status, link);
}

static ucs_status_t arrived(void *arg, const void *header, size_t header_size, void *data, size_t size, const ucp_am_recv_param_t *param) {
    notified++;
    return UCS_OK;
}

static int uses_tcp(void) { return getenv("UCX_TLS") && strstr(getenv("UCX_TLS"), "tcp"); }

/* Keeps UCX to the interface that has `host`. */
static void choose_interface(const char *host) {
    struct ifaddrs *all;
    REQUIRE(!getifaddrs(&all));
    for (struct ifaddrs *i = all; i; i = i->ifa_next)
        if (i->ifa_addr && i->ifa_addr->sa_family == AF_INET && ((struct sockaddr_in *)i->ifa_addr)->sin_addr.s_addr == inet_addr(host))
            setenv("UCX_NET_DEVICES", i->ifa_name, 0);
    freeifaddrs(all);
}

static const char *open_library(const struct bench_setup *setup) {
    lane_count = setup->lanes, peer_count = setup->peers;
    if (uses_tcp()) choose_interface(setup->host);
    REQUIRE(!ucp_init(&(ucp_params_t){
        .field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED,
        .features = UCP_FEATURE_RMA | UCP_FEATURE_AM | UCP_FEATURE_AMO64 | (sleeps ? UCP_FEATURE_WAKEUP : 0),
        .mt_workers_shared = lane_count > 1}, NULL, &context));
    REQUIRE(lanes = calloc(lane_count, sizeof *lanes));
    for (struct lane *lane = lanes; lane < lanes + lane_count; lane++) {
        REQUIRE(lane->links = calloc(peer_count, sizeof *lane->links));
        REQUIRE(!ucp_worker_create(context, &(ucp_worker_params_t){
            .field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE, .thread_mode = UCS_THREAD_MODE_SERIALIZED}, &lane->worker));
        REQUIRE(!sleeps || !ucp_worker_get_efd(lane->worker, &lane->fd));
    }
    REQUIRE(!ucp_worker_set_am_recv_handler(lanes->worker, &(ucp_am_handler_param_t){
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB, .cb = arrived}));
    return ucp_get_version_string();
}

static void *enroll(void *memory, uint64_t bytes) {
    REQUIRE(!ucp_mem_map(context, &(ucp_mem_map_params_t){
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS,
        .address = memory, .length = region_bytes = bytes, .flags = memory ? 0 : UCP_MEM_MAP_ALLOCATE}, &region));
    ucp_mem_attr_t attributes = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
    REQUIRE(!ucp_mem_query(region, &attributes));
    return base = memory ? memory : attributes.address;
}

static uint64_t write_card(void *out) {
    struct card card = {(uintptr_t)base, region_bytes};
    ucp_address_t *address;
    void *key;
    size_t size;
    REQUIRE(!ucp_worker_get_address(lanes->worker, &address, &size) && size <= sizeof card.address);
    memcpy(card.address, address, size);
    ucp_worker_release_address(lanes->worker, address);
    REQUIRE(!ucp_rkey_pack(context, region, &key, &size) && size <= sizeof card.key);
    memcpy(card.key, key, size);
    ucp_rkey_buffer_release(key);
    memcpy(out, &card, sizeof card);
    return sizeof card;
}

static void connect_to(uint64_t peer, const void *in, uint64_t length) {
    struct card card;
    memcpy(&card, in, sizeof card);
    for (struct lane *lane = lanes; lane < lanes + lane_count; lane++) {
        struct link *link = &lane->links[peer];
        *link = (struct link){.lane = lane, .base = card.base, .bytes = card.bytes};
        REQUIRE(!ucp_ep_create(lane->worker, &(ucp_ep_params_t){
            .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = (void *)card.address}, &link->ep));
        REQUIRE(!ucp_ep_rkey_unpack(link->ep, card.key, &link->key));
        ucp_request_param_t param = then(completed, link);
        for (track(lane, ucp_ep_flush_nbx(link->ep, &param)); lane->pending; step(lane))
            if (lane != lanes) ucp_worker_progress(lanes->worker);
    }
}

/* Takes the page faults of mapped regions off the clock. */
static void prepare(uint64_t size) {
    void *mapped;
    for (struct lane *lane = lanes; lane < lanes + lane_count; lane++)
        for (struct link *link = lane->links; link < lane->links + peer_count; link++)
            if (link->key && !link->touched++ && !ucp_rkey_ptr(link->key, link->base, &mapped))
                REQUIRE(!madvise((char *)mapped - (uintptr_t)mapped % getpagesize(), link->bytes, MADV_POPULATE_WRITE));
}

static void start(uint64_t number, const struct bench_batch *b) {
    struct lane *lane = &lanes[number];
    struct link *link = &lane->links[b->peer];
    ucp_request_param_t entry = then(completed, link), flush = then(b->notify ? flushed : completed, link);
    entry.op_attr_mask |= UCP_OP_ATTR_FIELD_MEMH, entry.memh = region;
    lane->used = 1;
    for (uint64_t i = 0; i < b->count; i++) {
        track(lane, b->write ? ucp_put_nbx(link->ep, base + b->local[i], b->sizes[i], link->base + b->remote[i], link->key, &entry)
                             : ucp_get_nbx(link->ep, base + b->local[i], b->sizes[i], link->base + b->remote[i], link->key, &entry));
        while (lane->pending > WINDOW) step(lane);
    }
    int flushing = b->count && track(lane, ucp_ep_flush_nbx(link->ep, &flush));
    if (b->notify && !flushing) notify(link);
}

static void finish(uint64_t lane) {
    while (lanes[lane].pending) step(&lanes[lane]);
}

static uint64_t fetch_add(uint64_t peer, uint64_t offset) {
    struct link *link = &lanes->links[peer];
    uint64_t one = 1, old;
    ucp_request_param_t param = then(completed, link);
    param.op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REPLY_BUFFER;
    param.datatype = ucp_dt_make_contig(sizeof old), param.reply_buffer = &old;
    track(lanes, ucp_atomic_op_nbx(link->ep, UCP_ATOMIC_OP_ADD, &one, 1, link->base + offset, link->key, &param));
    finish(0);
    return old;
}

static uint64_t progress(uint64_t patience) {
    static uint64_t reported;
    /* A message that has completed may still be in its worker's buffer. */
    for (struct lane *lane = lanes + 1; lane < lanes + lane_count; lane++)
        if (lane->used) ucp_worker_progress(lane->worker);
    if (notified == reported) step(lanes);
    return reported = notified;
}

int main(int argc, char **argv) {
    sleeps = argc == 2 && !strcmp(argv[1], "sleep");
    REQUIRE(argc == 1 + sleeps);
    /* On one host, a message that has completed is in the peer's queue. */
    uint64_t flags = uses_tcp() ? 0 : BENCH_CONFIRMS;
    bench_serve(&(struct bench_driver){flags, open_library, enroll, write_card, connect_to, prepare, start, finish, fetch_add, progress});
}
