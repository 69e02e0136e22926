// What a kernel can ask of the emulated machine.
#pragma once

namespace machine {

struct Index {
    unsigned x;
};
enum Collective { EXCHANGE, SHUFFLE, BALLOT };

Index thread_index(), block_index(), block_size(), grid_size();
char *shared_memory();
void use_shared(unsigned bytes);
void touch(const void *address);

void load(void *to, const void *address, unsigned bytes);
void store(void *address, const void *from, unsigned bytes);
void begin_atomic(void *address, unsigned bytes);
void pause();
void sync_block();
unsigned long long collective(Collective kind, unsigned mask, unsigned long long value,
                              int operand);

// Whether an operation on a NaN gives the default NaN, as opposed to keeping the payload.
bool canonical_nans();

}  // namespace machine
