/* Farside through its C interface.
 * usage: farside PROVIDER */
#include "driver.h"
#include <farside.h>
#include <stdlib.h>
#include <string.h>

#define NAP_MICROS 5000
#define OK(call) do { if ((call) != FARSIDE_OK) fprintf(stderr, "%s: %s\n", #call, farside_error_message()), _exit(1); } while (0)

static const char *provider;
static farside_engine *engine;
static farside_region *region;
static struct peer { farside_peer *peer; farside_remote_region *region; } *peers;
/* Padded, so that no two share a cache line. */
static struct lane { farside_transfer **started; size_t count, room; char padding[128]; } *lanes;
static uint64_t notified;

static const char *open_library(const struct bench_setup *setup) {
    REQUIRE((peers = calloc(setup->peers, sizeof *peers)) && (lanes = calloc(setup->lanes, sizeof *lanes)));
    OK(farside_engine_open(&(farside_settings){.providers = provider, .listen = setup->host}, &engine));
    return farside_version();
}

static void *enroll(void *memory, uint64_t bytes) {
    OK(memory ? farside_register(engine, memory, bytes, 0, &region) : farside_alloc(engine, bytes, &region));
    return farside_region_data(region);
}

/* The address, a zero byte and the descriptor. */
static uint64_t write_card(void *card) {
    size_t length;
    const void *descriptor = farside_region_descriptor(region, &length);
    char *end = mempcpy(stpcpy(card, farside_engine_address(engine)) + 1, descriptor, length);
    return end - (char *)card;
}

static void connect_to(uint64_t number, const void *card, uint64_t length) {
    struct peer *peer = &peers[number];
    size_t address = strlen(card) + 1;
    OK(farside_connect(engine, card, &peer->peer));
    OK(farside_peer_region(peer->peer, (const char *)card + address, length - address, &peer->region));
}

static void start(uint64_t number, const struct bench_batch *b) {
    struct lane *lane = &lanes[number];
    const struct peer *peer = &peers[b->peer];
    const farside_notice notice = {0};
    const farside_batch batch = {b->count, region, b->local, peer->region, b->remote, b->size ? NULL : b->sizes, b->size};
    if (!b->count && !b->notify) return;
    if (lane->count == lane->room)
        REQUIRE(lane->started = reallocarray(lane->started, lane->room = 2 * lane->room + 64, sizeof *lane->started));
    farside_transfer **transfer = &lane->started[lane->count++];
    if (b->count) OK((b->write ? farside_write : farside_read)(peer->peer, &batch, b->notify ? &notice : NULL, transfer));
    else OK(farside_notify(peer->peer, &notice, transfer));
}

static void finish(uint64_t number) {
    struct lane *lane = &lanes[number];
    for (size_t i = 0; i < lane->count; i++) {
        OK(farside_transfer_wait(lane->started[i], FARSIDE_FOREVER));
        farside_transfer_free(lane->started[i]);
    }
    lane->count = 0;
}

static uint64_t fetch_add(uint64_t peer, uint64_t offset) {
    uint64_t old;
    OK(farside_fetch_add(peers[peer].peer, peers[peer].region, offset, 1, &old));
    return old;
}

static int take_notification(double timeout) {
    farside_notification *note;
    farside_status status = farside_next_notification(engine, timeout, &note);
    if (status == FARSIDE_TIMEOUT) return 0;
    OK(status);
    farside_notification_free(note);
    return 1;
}

/* The engine serves the transfers. Notifications that are read in bulk take no core from them. */
static uint64_t progress(uint64_t patience) {
    if (patience == BENCH_WATCH) return notified += take_notification(NAP_MICROS * 1e-6);
    usleep(NAP_MICROS);
    while (take_notification(0)) notified++;
    return notified;
}

int main(int argc, char **argv) {
    REQUIRE(argc == 2);
    provider = argv[1];
    bench_serve(&(struct bench_driver){
        BENCH_MERGES | BENCH_CONFIRMS, open_library, enroll, write_card, connect_to, NULL, start, finish, fetch_add, progress});
}
