// The orderings of farside_device.cuh, for ThreadSanitizer. That cannot see into the real software NIC, so this has a
// small one of its own, which reads entries and sources as plain memory and lags, so that the ring is always full.
//
// The sanitizer knows nothing of fences, so each lane counts its own.

#include <atomic>

static thread_local std::atomic<unsigned long long> *our_fences;
#define __atomic_thread_fence(order) our_fences->fetch_add(1, std::memory_order_relaxed)

#include "../../bindings/c/tests/device_lanes.h"

using namespace farside_detail;

extern "C" const char *farside_error_message() { return "an ordering of the header is missing"; }

constexpr u64 kDepth = 4, kEntriesInRound = 3;

// A table of one rank, with its ring.
struct Block {
    farside_device_table table;
    Row route;
    alignas(64) u64 counters[32], entries[kDepth][8], doorbells[16], stopped, completions[kDepth][8], results[kDepth][2];
} block;

std::atomic<u64> fences[kLanes];
// By lane: how many fences it had made before the round.
u64 heap[kLanes];

void drain() {
    u64 completed = 0;
    for (u64 position = 0; position < kEntriesInRound * kRounds * kLanes; position++) {
        const auto posted = [] { return Posted::of(__atomic_load_n(&block.doorbells[kRecord], __ATOMIC_ACQUIRE)); };
        do relax();
        while (posted() == position);
        const u64 *const entry = block.entries[position % kDepth];
        CHECK(posted() - position <= kDepth && Index::of(entry[Index::kWord]) == position);
        const u64 lane = Remote::of(entry[Remote::kWord]) / 8;
        if (Opcode::of(entry[Opcode::kWord]) == kOpAdd) {
            const u64 cell = ResultLocal::of(entry[ResultLocal::kWord]) / kCellBytes;
            __atomic_store_n(&block.results[cell][kValue], lane, __ATOMIC_RELAXED);
        } else {
            CHECK(fences[lane].load(std::memory_order_relaxed) > heap[lane]);
        }
        if (Signalled::of(entry[Signalled::kWord])) {
            const u64 mark = DoneIndex::with(position) | DoneOwner::with((completed & kDepth) != 0);
            __atomic_store_n(&block.completions[completed++ % kDepth][DoneOwner::kWord], mark, __ATOMIC_RELEASE);
        }
    }
}

void post_rounds(unsigned lane) {
    farside_device_table *const table = &block.table;
    our_fences = &fences[lane];
    for (unsigned round = 0; round < kRounds; round++) {
        heap[lane] = fences[lane].load(std::memory_order_relaxed);
        u64 old = kLanes;
        CHECK(farside_lane_add(table, 0, 8 * lane, 1, &old) == FARSIDE_DEVICE_OK && old == lane);
        CHECK(farside_lane_put_inline(table, 0, 8 * lane, &old, 8) == FARSIDE_DEVICE_OK);
        CHECK(farside_lane_put(table, 0, 8 * lane, 8 * lane, 8) == FARSIDE_DEVICE_OK);
        const u64 before = fences[lane].load(std::memory_order_relaxed);
        CHECK(farside_lane_quiet(table) == FARSIDE_DEVICE_OK && fences[lane].load(std::memory_order_relaxed) > before);
    }
}

int main() {
    farside_device_table &table = block.table;
    table.magic = kMagic, table.block = reinterpret_cast<u64>(&block), table.depth = kDepth;
    table.ranks = table.rings = 1, table.heap_bytes = block.route.heap_bytes = sizeof heap;
#define PLACE(part) block.route.part = offsetof(Block, part)
    PLACE(counters), PLACE(entries), PLACE(doorbells), PLACE(stopped), PLACE(completions), PLACE(results);
    for (u64 *completion : block.completions) DoneKind::set(completion, DoneKind::kMask);

    std::thread nic(drain);
    launch(kLanes, post_rounds);
    nic.join();
    std::puts("the header's orderings hold");
}
