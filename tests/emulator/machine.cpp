// A hostile GPU: each thread is a fiber, few blocks are resident, and warps stall at random.
//
// Kernels are compiled with -fsanitize=kernel-address, whose callbacks are defined here: every
// access must be aligned, and inside an argument, the block's shared memory or the thread's stack.
#include "machine.h"

#include <ucontext.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <numeric>
#include <random>
#include <vector>

namespace {

constexpr unsigned LANES = 32, MAX_THREADS = 1024, MAX_RESIDENT = 3, MAX_SHARED = 48 * 1024;
constexpr size_t STACK = 32 * 1024 + 192;  // Staggered, so that stacks share no cache sets.
constexpr int QUIET_ROUNDS = 400;  // With no progress for this long, everyone waits for ever.
constexpr int SPINNING = 3;        // So many looks in vain, with no sleep, are a spin.

constexpr size_t SECTOR = 32;  // The bytes that a GPU's memory moves at a time.
constexpr int READ = 1, WRITE = 2;

struct Range {
    uintptr_t begin, end;
};
struct Block;

// The sectors of one argument that a launch has read, and those that it has written.
struct Touched {
    std::unique_ptr<char, void (*)(void *)> marks;

    explicit Touched(Range of)
        : marks(static_cast<char *>(calloc((of.end - of.begin) / SECTOR + 1, 1)), free) {}
    bool is_new(size_t offset, int access) {
        char &own = marks.get()[offset / SECTOR];
        return !(own & access) && (own |= access);
    }
};

struct Fiber {
    void *home[5], *context[5];
    char *stack = nullptr;
    Block *block;
    unsigned thread;
    uint64_t value;
    int operand;
};

struct Warp {
    uint32_t runnable, arrived, exited;
    machine::Collective kind;
    int stall;
    bool saw_sentinel;  // In shared memory, since its last vote.
    int spins;          // The votes in a row that followed such a look, with no sleep among them.
};

struct Block {
    unsigned index, alive = 0, at_barrier;
    alignas(16) char shared[MAX_SHARED];
    Warp warps[MAX_THREADS / LANES];
    Fiber fibers[MAX_THREADS];
};

struct Launch {
    void (*kernel)(void **);
    void **parameters;
    unsigned grid, threads, shared_bytes;
    bool canonical;
    std::vector<Range> ranges;
    std::vector<Touched> touched;
    size_t traffic;
} launch;

Block blocks[MAX_RESIDENT];
Fiber *current;
void *scheduler[5];
char failure[256];
bool progress;

[[noreturn]] __attribute__((noipa)) void jump(void **to) { __builtin_longjmp(to, 1); }

__attribute__((noipa)) void transfer(void **from, void **to) {
    if (!__builtin_setjmp(from)) jump(to);
}

void give_way() { transfer(current->context, scheduler); }

[[noreturn]] void fail(const char *what) {
    snprintf(failure, sizeof failure, "%s (block %u, thread %u)", what, current->block->index,
             current->thread);
    jump(scheduler);
}

Warp &own_warp() { return current->block->warps[current->thread / LANES]; }
uint32_t own_bit() { return 1u << current->thread % LANES; }

// This machine is fair to every warp, but a real one is not: enough spinning ones starve the rest.
void count_spin(Warp &warp) {
    warp.spins = warp.saw_sentinel ? warp.spins + 1 : 0;
    warp.saw_sentinel = false;
    if (warp.spins != SPINNING) return;
    const Warp *const warps = current->block->warps;
    const auto spins = [](const Warp &other) { return other.spins >= SPINNING; };
    if (std::count_if(warps, warps + launch.threads / LANES, spins) * 2 * LANES > launch.threads)
        fail("more than half of a block's warps spin");
}

// A fiber is made once and goes back to `home` for each kernel, also after a failed one.
void fiber_main() {
    if (!__builtin_setjmp(current->home)) jump(scheduler);
    launch.kernel(launch.parameters);
    Warp &warp = own_warp();
    warp.exited |= own_bit();
    warp.runnable &= ~own_bit();
    if (warp.arrived) fail("a lane exited while its warp waits for it");
    if (current->block->at_barrier) fail("a thread exited while its block waits at a barrier");
    --current->block->alive;
    progress = true;
    jump(scheduler);
}

__attribute__((noipa)) void create(Fiber &fiber) {
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack = {fiber.stack = new char[STACK], 0, STACK};
    makecontext(&context, fiber_main, 0);
    current = &fiber;
    if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

void start(Block &block, unsigned index) {
    block.index = index;
    block.alive = launch.threads;
    block.at_barrier = 0;
    memset(block.shared, 0x3C, MAX_SHARED);  // A finite number in every format.
    for (unsigned warp = 0; warp < launch.threads / LANES; ++warp) block.warps[warp] = {~0u};
    for (unsigned thread = 0; thread < launch.threads; ++thread) {
        Fiber &fiber = block.fibers[thread];
        if (!fiber.stack) create(fiber);
        fiber.block = &block;
        fiber.thread = thread;
        memcpy(fiber.context, fiber.home, sizeof fiber.home);
    }
}

// One turn for each runnable lane of each warp that is not stalled.
void run_round(Block &block, std::minstd_rand &random) {
    const unsigned warps = launch.threads / LANES, first = random() % warps;
    for (unsigned i = 0; i < warps && !*failure; ++i) {
        const unsigned number = (first + i) % warps, draw = random();
        Warp &warp = block.warps[number];
        if (warp.stall > 0 ? warp.stall-- : draw % 16 == 0 && (warp.stall = draw / 16 % 12))
            continue;
        const unsigned flip = draw / 256 % LANES;
        const uint32_t runnable = warp.runnable;
        for (unsigned lane = 0; runnable && lane < LANES && !*failure; ++lane)
            if (runnable >> (lane ^ flip) & 1) {
                current = &block.fibers[number * LANES + (lane ^ flip)];
                transfer(scheduler, current->context);
            }
    }
}

// Whether the access is to one of the kernel's arguments.
inline bool check(const void *pointer, size_t bytes, size_t alignment, int access) {
    const uintptr_t address = uintptr_t(pointer);
    if (address - uintptr_t(current->stack) < STACK) return false;
    if (address % alignment) fail("misaligned access");
    const uintptr_t shared = uintptr_t(current->block->shared);
    if (address >= shared && address + bytes <= shared + launch.shared_bytes) return false;
    for (const Range &range : launch.ranges)
        if (address >= range.begin && address + bytes <= range.end) {
            Touched &own = launch.touched[&range - launch.ranges.data()];
            launch.traffic += SECTOR * own.is_new(address - range.begin, access);
            return true;
        }
    fail("access out of bounds");
}

}  // namespace

namespace machine {

Index thread_index() { return {current->thread}; }
Index block_index() { return {current->block->index}; }
Index block_size() { return {launch.threads}; }
Index grid_size() { return {launch.grid}; }
char *shared_memory() { return current->block->shared; }
void use_shared(unsigned bytes) {
    if (bytes > MAX_SHARED) fail("too much shared memory");
    launch.shared_bytes = bytes;
}
void touch(const void *address) { check(address, 1, 1, READ); }
bool canonical_nans() { return launch.canonical; }
void pause() {
    own_warp().spins = 0;
    give_way();
}

// Others run after a load that saw all ones, and before every store: a complex value tears.
void load(void *to, const void *address, unsigned bytes) {
    check(address, bytes, bytes, READ);
    memcpy(to, address, bytes);
    if (memcmp(to, "\xff\xff\xff\xff\xff\xff\xff\xff", bytes)) return;
    own_warp().saw_sentinel |= uintptr_t(address) - uintptr_t(shared_memory()) < MAX_SHARED;
    give_way();
}

void begin_atomic(void *address, unsigned bytes) {
    check(address, bytes, bytes, WRITE);
    give_way();
    progress = true;
}

void store(void *address, const void *from, unsigned bytes) {
    begin_atomic(address, bytes);
    memcpy(address, from, bytes);
}

void sync_block() {
    Block &block = *current->block;
    if (block.alive < launch.threads) fail("a barrier after a thread of the block has exited");
    own_warp().runnable &= ~own_bit();
    if (++block.at_barrier == launch.threads) {
        block.at_barrier = 0;
        for (unsigned warp = 0; warp < launch.threads / LANES; ++warp)
            block.warps[warp].runnable = ~0u;
    }
    give_way();
}

unsigned long long collective(Collective kind, unsigned mask, unsigned long long value,
                              int operand) {
    Warp &warp = own_warp();
    if (mask != ~0u || warp.exited) fail("a warp operation without the whole warp");
    if (warp.arrived && warp.kind != kind) fail("lanes of a warp meet in different operations");
    if (unsigned(operand) >= LANES) fail("a shuffle leaves the warp");
    warp.kind = kind;
    warp.runnable &= ~own_bit();
    current->value = value;
    current->operand = operand;
    if ((warp.arrived |= own_bit()) == ~0u) {
        Fiber *const lanes = current - current->thread % LANES;
        uint64_t values[LANES], votes = 0;
        for (unsigned lane = 0; lane < LANES; ++lane) {
            if (kind == EXCHANGE && lanes[lane].operand != operand)
                fail("lanes of a warp meet in different shuffles");
            values[lane] = lanes[lane].value;
            votes |= uint64_t(values[lane] != 0) << lane;
        }
        for (unsigned lane = 0; lane < LANES; ++lane) {
            const unsigned source = kind == EXCHANGE ? lane ^ operand : lanes[lane].operand;
            lanes[lane].value = kind == BALLOT ? votes : values[source];
        }
        if (kind == BALLOT) count_spin(warp);
        warp.arrived = 0;
        warp.runnable = ~0u;
    }
    give_way();
    return current->value;
}

}  // namespace machine

// A plain load from an argument counts as progress: no wait has one, and a long row has little
// else.
#define CHECKS(bytes)                                                                              \
    void __asan_load##bytes##_noabort(void *at) {                                                  \
        if (check(at, bytes, bytes < 8 ? bytes : 8, READ)) progress = true, own_warp().spins = 0;  \
    }                                                                                              \
    void __asan_store##bytes##_noabort(void *at) { check(at, bytes, bytes < 8 ? bytes : 8, WRITE); }

extern "C" {

CHECKS(1)
CHECKS(2) CHECKS(4) CHECKS(8) CHECKS(16) void __asan_loadN_noabort(void *at, size_t bytes) {
    check(at, bytes, 1, READ);
}
void __asan_storeN_noabort(void *at, size_t bytes) { check(at, bytes, 1, WRITE); }

// The bytes that the last kernel read from its arguments, and those that it wrote, each once.
size_t traffic() { return launch.traffic; }

// Run a kernel to its end. Returns what went wrong, or an empty string.
const char *run(void (*kernel)(void **), void **parameters, unsigned grid, unsigned threads,
                const Range *ranges, unsigned range_count, unsigned seed, bool canonical) {
    if (threads % LANES || threads > MAX_THREADS) return "invalid launch configuration";
    launch = {kernel, parameters, grid, threads, 0, canonical, {ranges, ranges + range_count}};
    for (const Range &range : launch.ranges) launch.touched.emplace_back(range);
    *failure = 0;
    std::minstd_rand random(std::mt19937{seed}());
    const unsigned resident = 2 + random() % (MAX_RESIDENT - 1);

    // Blocks start in any order, and the first one last.
    std::vector<unsigned> waiting(grid);
    std::iota(waiting.begin(), waiting.end(), 0);
    std::shuffle(waiting.begin() + 1, waiting.end(), random);
    for (Block &block : blocks) block.alive = 0;

    for (int quiet = 0; quiet < QUIET_ROUNDS; quiet = progress ? 0 : quiet + 1) {
        bool running = progress = false;
        for (unsigned slot = 0; slot < resident; ++slot) {
            Block &block = blocks[slot];
            if (!block.alive && !waiting.empty()) {
                start(block, waiting.back());
                waiting.pop_back();
            }
            running |= block.alive > 0;
            if (block.alive) run_round(block, random);
        }
        if (*failure || !running) return failure;
    }
    return "deadlock";
}

}  // extern "C"
