/* An mbarrier keeps its state in its own 8 bytes, so a stray store or a missing init shows. */
#include "simulator.h"

enum { VALID = 1, LIMIT = 1 << 20 };

typedef struct { u64 expected : 20, pending : 20, parity : 1, mark : 2; s64 transactions : 21; } Mbarrier;

static Mbarrier *checked(Mbarrier *barrier) {
  if (barrier->mark != VALID) sim_fail("the mbarrier is not initialised");
  return barrier;
}

void sim_mbarrier_init(void *barrier, u32 count) {
  if (!count || count >= LIMIT) sim_fail("an mbarrier cannot count %u arrivals", count);
  *(Mbarrier *)barrier = (Mbarrier){count, count, 0, VALID, 0};
}

/* Returns the parity of the phase that the update belongs to. */
u32 sim_mbarrier_update(void *address, s32 arrivals, s32 transactions) {
  Mbarrier *barrier = checked(address);
  u32 parity = barrier->parity;
  s64 pending = (s64)barrier->pending - arrivals, owed = (s64)barrier->transactions + transactions;
  if (pending < 0) sim_fail("the mbarrier gets more arrivals than the %u of a phase", (u32)barrier->expected);
  if (owed <= -LIMIT || owed >= LIMIT) sim_fail("an mbarrier cannot count %ld bytes", owed);
  barrier->pending = pending, barrier->transactions = owed;
  if (!pending && !owed) {
    barrier->pending = barrier->expected, barrier->parity ^= 1;
    wake(barrier);
  }
  return parity;
}

u32 sim_mbarrier_wait(void *address, u32 parity) {
  Mbarrier *barrier = checked(address);
  if (barrier->parity == parity) sim_await(barrier);
  return barrier->parity != parity;
}
