/* An mbarrier keeps its counts in its own 8 bytes, so a stray store or a missing init shows. */
#include <stdio.h>

#include "machine.h"

enum { VALID = 1, LIMIT = 1 << 20 };

typedef struct { u64 expected : 20, pending : 20, parity : 1, mark : 2; s64 transactions : 21; } Mbarrier;
/* What the arrivals so far know, and what those up to the end of the last phase knew. */
typedef struct { u64 cluster; u32 agent, line; Clock *gathering, *completed; } History;

static History histories[MAX_BLOCKS][SHARED_CAPACITY / 8];
static u32 counts[MAX_BLOCKS];
static u64 clusters;

static void clear(void) { clusters++, memset(counts, 0, sizeof counts); }
AT_CLUSTER_START(clear);

static History *history_of(const void *barrier) { return &histories[rank_of(barrier)][offset_of(barrier) / 8]; }

static Mbarrier *checked(Mbarrier *barrier) {
  if (!is_shared(barrier)) sim_fail("an mbarrier must be in shared memory.");
  check_written(barrier);
  if (barrier->mark != VALID || history_of(barrier)->cluster != clusters)
    fail(UNINITIALISED, "the mbarrier at byte %u of shared memory is not initialised. Initialise it, and pass a barrier "
         "before its first use.", offset_of(barrier) - SHARED_START);
  return barrier;
}

void sim_mbarrier_init(void *barrier, u32 count) {
  if (!is_shared(barrier)) sim_fail("an mbarrier must be in shared memory.");
  if (!count || count >= LIMIT) sim_fail("an mbarrier cannot count %u arrivals.", count);
  sim_store(barrier, &(Mbarrier){count, count, 0, VALID, 0}, 8, WRITE);
  History *history = history_of(barrier);
  u32 rank = rank_of(barrier);
  if (history->cluster == clusters) drop(&history->gathering), drop(&history->completed);
  else *history = (History){clusters, mbarrier_agent(rank, counts[rank]++)};
  history->line = sim_line;
}

u32 agent_of(void *barrier) { return history_of(checked(barrier))->agent; }

const char *state_of(const void *address) {
  static char text[160];
  const Mbarrier *barrier = address;
  sprintf(text, "for the mbarrier at byte %u, which lacks %u of %u arrivals and %d bytes,", offset_of(address) - SHARED_START,
          (u32)barrier->pending, (u32)barrier->expected, (s32)barrier->transactions);
  return text;
}

static void update(Mbarrier *barrier, s32 arrivals, s32 transactions) {
  History *history = history_of(barrier);
  s64 pending = (s64)barrier->pending - arrivals, owed = (s64)barrier->transactions + transactions;
  if (pending < 0)
    sim_fail("the mbarrier gets more arrivals than the %u of a phase.\nit is initialised at @%u", (u32)barrier->expected, history->line);
  if (owed <= -LIMIT || owed >= LIMIT) sim_fail("an mbarrier cannot count %ld bytes.", owed);
  barrier->pending = pending, barrier->transactions = owed;
  if (pending || owed) return;
  barrier->pending = barrier->expected, barrier->parity ^= 1;
  drop(&history->completed);
  history->completed = copy_clock(history->gathering);
  wake(POLLING, barrier);
}

static void release_to(void *barrier) {
  Actor actor = thread_actor();
  if (rank_of(barrier) != sim_thread->rank) visit(&actor, rank_of(barrier));
  publish(SELF, &history_of(barrier)->gathering);
}

/* Returns the parity of the phase that the arrival belongs to. */
u32 sim_mbarrier_arrive(void *address, s32 arrivals, s32 transactions, int drops) {
  Mbarrier *barrier = checked(address);
  u32 parity = barrier->parity;
  if (arrivals > 0) release_to(barrier);
  if (drops) barrier->expected -= arrivals;
  update(barrier, arrivals, transactions);
  return parity;
}

void complete_on(void *barrier, const Actor *actor, u32 arrivals, u32 bytes) {
  release_to(checked(barrier));
  note(&history_of(barrier)->gathering, actor->group + __builtin_ctz(actor->lanes), actor->time);
  update(barrier, arrivals, -bytes);
}

/* A first try does not block. It may be a mere peek, which must not stand in for a wait that is missing. */
u32 sim_mbarrier_wait(void *address, u32 parity) {
  Mbarrier *barrier = checked(address);
  if (barrier->parity == parity && SELF->failed_waits++) suspend(POLLING, barrier), reschedule();
  if (barrier->parity == parity) return 0;
  SELF->failed_waits = 0;
  acquire(SELF, history_of(barrier)->completed);
  return 1;
}
