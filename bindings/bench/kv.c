// The batches of `farside bench`, from C: `kv PROVIDER ADDRESS DESCRIPTOR_HEX OP BLOCKS BYTES`. compare.py runs it.
// It prints the microseconds that a batch takes.

#define _DEFAULT_SOURCE
#include <farside.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define SAMPLES 5
#define SAMPLE_SECONDS 0.1
#define REQUIRE(holds) ((holds) ? (void)0 : (fprintf(stderr, "%s: %s\n", #holds, farside_error_message()), exit(1)))
#define OK(call) REQUIRE((call) == FARSIDE_OK)

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

// Every block's offset, in random order.
static uint64_t *shuffled(size_t slots, size_t bytes) {
    uint64_t *offsets = calloc(slots, sizeof *offsets);
    REQUIRE(offsets);
    for (size_t i = 0; i < slots; i++) {
        size_t other = random() % (i + 1);
        offsets[i] = offsets[other], offsets[other] = i * bytes;
    }
    return offsets;
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

int main(int argc, char **argv) {
    unsigned char descriptor[1024];
    size_t len = 0;
    REQUIRE(argc == 7);
    while (len < sizeof descriptor && sscanf(argv[3] + 2 * len, "%2hhx", &descriptor[len]) == 1) len++;
    const size_t blocks = atol(argv[5]), bytes = atol(argv[6]);

    farside_engine *engine;
    farside_peer *peer;
    farside_region *local;
    farside_remote_region *remote;
    OK(farside_engine_open(&(farside_settings){.providers = argv[1]}, &engine));
    OK(farside_connect(engine, argv[2], &peer));
    OK(farside_peer_region(peer, descriptor, len, &remote));
    const size_t size = farside_remote_region_len(remote), slots = size / bytes;
    OK(farside_alloc(engine, size, &local));
    char *memory = memset(farside_region_data(local), 1, size);
    uint64_t *ours = shuffled(slots, bytes), *theirs = shuffled(slots, bytes), here[blocks], there[blocks];
    const farside_batch batch = {blocks, local, here, remote, there, NULL, bytes};

    double samples[1 + SAMPLES];  // The first warms up.
    for (size_t sample = 0, next = 0; sample <= SAMPLES; sample++) {
        double busy = 0, count = 0, start, end, deadline = now() + SAMPLE_SECONDS;
        do {
            memcpy(here, ours + next, sizeof here), memcpy(there, theirs + next, sizeof there);
            next = (next + blocks) % slots;
            farside_transfer *transfer;
            start = now();
            OK((*argv[4] == 'w' ? farside_write : farside_read)(peer, &batch, &(farside_notice){0}, &transfer));
            OK(farside_transfer_wait(transfer, FARSIDE_FOREVER));
            farside_transfer_free(transfer);
            end = now(), busy += end - start, count++;
        } while (end < deadline);
        samples[sample] = busy / count;
    }

    // A fresh pattern must survive the trip there and back.
    const int salt = (int)(now() * 1e3) % 100;
    for (size_t i = 0; i < blocks; i++) memset(memory + here[i], 2 + salt + i % 100, bytes);
    OK(farside_write(peer, &batch, NULL, NULL));
    for (size_t i = 0; i < blocks; i++) memset(memory + here[i], 0, bytes);
    OK(farside_read(peer, &batch, NULL, NULL));
    for (size_t i = 0; i < blocks; i++) {
        const char *block = memory + here[i];
        REQUIRE(*block == (char)(2 + salt + i % 100) && !memcmp(block, block + 1, bytes - 1));
    }
    qsort(samples + 1, SAMPLES, sizeof *samples, ascending);
    printf("%f\n", samples[1 + SAMPLES / 2] * 1e6);
    return 0;
}
