// Writes two blocks into another process, and notifies it.
//
//     cc hello.c $(pkg-config --cflags --libs farside) -o hello && ./hello [PROVIDER]

#define _POSIX_C_SOURCE 200809L
#include <farside.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

// What the owner publishes. A real program would send it through its scheduler or its RPC layer.
struct card {
    char address[1024];
    char descriptor[1024];
    size_t descriptor_len;
};

static void check(farside_status status) {
    if (status != FARSIDE_OK) {
        fprintf(stderr, "error: %s\n", farside_error_message());
        exit(1);
    }
}

static int own(farside_engine *engine, FILE *to_sender) {
    char inbox[] = "........";
    farside_region *region;
    check(farside_register(engine, inbox, 8, 0, &region));

    struct card card = {0};
    const void *descriptor = farside_region_descriptor(region, &card.descriptor_len);
    if (card.descriptor_len > sizeof card.descriptor) return 1;
    memcpy(card.descriptor, descriptor, card.descriptor_len);
    snprintf(card.address, sizeof card.address, "%s", farside_engine_address(engine));
    if (fwrite(&card, sizeof card, 1, to_sender) != 1 || fclose(to_sender)) return 1;

    farside_notification *note;
    check(farside_next_notification(engine, 60, &note));
    size_t len;
    const char *payload = farside_notification_payload(note, &len);
    char *provider;
    check(farside_peer_provider(farside_notification_peer(note), &provider));
    printf("%.*s over %s: %s\n", (int)len, payload, provider, inbox);

    // The sender is done only once it has heard that its write arrived, so the engine stays until then.
    int status;
    wait(&status);
    farside_text_free(provider);
    farside_notification_free(note);
    farside_region_free(region);
    return status != 0 || strcmp(inbox, "side.far") != 0;
}

static int send_blocks(farside_engine *engine, FILE *from_owner) {
    struct card card;
    if (fread(&card, sizeof card, 1, from_owner) != 1 || fclose(from_owner)) return 1;

    farside_peer *peer;
    farside_region *words;
    farside_remote_region *inbox;
    check(farside_connect(engine, card.address, &peer));
    check(farside_peer_region(peer, card.descriptor, card.descriptor_len, &inbox));
    check(farside_register(engine, "far side", 8, FARSIDE_READ_ONLY, &words));

    const farside_batch batch = {
        .count = 2,
        .local = words,
        .local_offsets = (uint64_t[]){4, 0},
        .remote = inbox,
        .remote_offsets = (uint64_t[]){0, 5},
        .sizes = (uint64_t[]){4, 3},
    };
    farside_transfer *transfer;
    check(farside_write(peer, &batch, &(farside_notice){.payload = "swapped", .len = 7}, &transfer));
    check(farside_transfer_wait(transfer, FARSIDE_FOREVER));

    farside_transfer_free(transfer);
    farside_region_free(words);
    farside_remote_region_free(inbox);
    farside_peer_free(peer);
    return 0;
}

int main(int argc, char **argv) {
    int ends[2];
    pid_t child;
    if (pipe(ends) || (child = fork()) < 0) return 1;
    close(ends[child ? 0 : 1]);

    farside_engine *engine;
    check(farside_engine_open(&(farside_settings){.providers = argc > 1 ? argv[1] : NULL}, &engine));
    int status = child ? own(engine, fdopen(ends[1], "w")) : send_blocks(engine, fdopen(ends[0], "r"));
    farside_engine_free(engine);
    return status;
}
