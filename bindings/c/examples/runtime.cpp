// The core of a message-passing runtime. Ranks in a ring each drive a context, and sleep on its descriptor.
// Each puts its number into the next rank, announces that from the put's callback, and takes a ticket from rank 0.
// The ranks are threads here, with an engine each; they could as well be processes on different hosts.
//
//     c++ -std=c++20 runtime.cpp $(pkg-config --cflags --libs farside) -o runtime && ./runtime [PROVIDER]

#include <farside.h>
#include <poll.h>

#include <array>
#include <atomic>
#include <cmath>
#include <cstddef>
#include <cstdlib>
#include <iostream>
#include <memory>
#include <set>
#include <thread>
#include <vector>

namespace {

constexpr int RANKS = 3;
constexpr uint8_t ANNOUNCEMENT = 1;
enum Token : uint64_t { PUT, SEND, TICKET };

void check(farside_status status) {
    if (status != FARSIDE_OK) {
        std::cerr << "error: " << farside_error_message() << '\n';
        std::_Exit(1);
    }
}

// Owns the handle that `open` gives through its last argument.
template <class T, class Open, class... Arguments>
std::shared_ptr<T> own(void (*free)(T *), Open open, Arguments... arguments) {
    T *handle;
    check(open(arguments..., &handle));
    return {handle, free};
}

struct Window {
    uint64_t mine, from_previous, tickets;
};

struct Rank {
    std::shared_ptr<farside_engine> engine;
    std::shared_ptr<farside_region> region;
    std::shared_ptr<farside_context> context;
    std::shared_ptr<farside_peer> next, root;
    uint64_t heard = 0, ticket = 0;
    int awaited = 3;  // The send's completion, the ticket, and the announcement of the previous rank.

    Window &window() const { return *static_cast<Window *>(farside_region_data(region.get())); }

    void open(const char *provider, uint64_t number) {
        farside_settings settings{};
        settings.providers = provider;
        engine = own(farside_engine_free, farside_engine_open, &settings);
        region = own(farside_region_free, farside_alloc, engine.get(), sizeof(Window));
        context = own(farside_context_free, farside_contexts_open, engine.get(), 1, 0);
        check(farside_context_on_completion(context.get(), completed, this));
        check(farside_context_on_message(context.get(), engine.get(), ANNOUNCEMENT, announced, this));
        window().mine = number;
    }

    static void completed(farside_context *context, uint64_t token, farside_status status, uint64_t old, void *user) {
        check(status);
        auto &rank = *static_cast<Rank *>(user);
        if (token == PUT) return check(farside_context_send(context, rank.next.get(), ANNOUNCEMENT, nullptr, 0, SEND));
        if (token == TICKET) rank.ticket = old;
        rank.awaited--;
    }

    static void announced(farside_context *, const farside_peer *, const void *, size_t, void *user) {
        auto &rank = *static_cast<Rank *>(user);
        rank.heard = rank.window().from_previous;
        rank.awaited--;
    }

    auto reach(const Rank &other, std::shared_ptr<farside_peer> &peer) const {
        peer = own(farside_peer_free, farside_connect, engine.get(), farside_engine_address(other.engine.get()));
        size_t len;
        const void *descriptor = farside_region_descriptor(other.region.get(), &len);
        return own(farside_remote_region_free, farside_peer_region, peer.get(), descriptor, len);
    }

    void run(const Rank &after, const Rank &first, std::atomic<int> &unfinished) {
        auto theirs = reach(after, next), roots = reach(first, root);
        check(farside_context_put(context.get(), next.get(), region.get(), offsetof(Window, mine), theirs.get(),
                                  offsetof(Window, from_previous), sizeof(uint64_t), PUT));
        const farside_atomic one{FARSIDE_ATOMIC_ADD, 64, 1, 0};
        check(farside_context_atomic(context.get(), root.get(), roots.get(), offsetof(Window, tickets), &one, TICKET));

        while (awaited > 0) {
            if (farside_context_progress(context.get())) continue;
            double limit;
            check(farside_context_arm(context.get(), &limit));
            pollfd watched{farside_context_fd(context.get()), POLLIN, 0};
            poll(&watched, 1, limit < 0 ? -1 : static_cast<int>(std::ceil(limit * 1000)));
        }
        // A context with a channel serves only while it is driven, so no rank stops before the last has finished.
        for (unfinished--; unfinished > 0;) farside_context_wait(context.get(), 0.01);
    }
};

}  // namespace

int main(int argc, char **argv) {
    std::array<Rank, RANKS> ranks;
    for (int i = 0; i < RANKS; i++) ranks[i].open(argc > 1 ? argv[1] : nullptr, 100 + i);
    std::atomic<int> unfinished = RANKS;
    std::vector<std::jthread> threads;
    for (int i = 0; i < RANKS; i++) {
        threads.emplace_back([&, i] { ranks[i].run(ranks[(i + 1) % RANKS], ranks[0], unfinished); });
    }
    threads.clear();

    std::set<uint64_t> tickets;
    for (int i = 0; i < RANKS; i++) {
        std::cout << "rank " << i << " heard " << ranks[i].heard << " and holds ticket " << ranks[i].ticket << '\n';
        if (ranks[i].heard != ranks[(i + RANKS - 1) % RANKS].window().mine) return 1;
        tickets.insert(ranks[i].ticket);
    }
    return tickets.size() != RANKS;
}
