/* A block's 16 barriers, and the cluster's one. */
#include "machine.h"

enum { BARRIERS = 16 };

typedef struct { u32 arrived, expected, votes, line; Clock *clock; } Barrier;

static Barrier barriers[MAX_BLOCKS][BARRIERS];
static struct { u32 arrived, phase; Clock *gathering, *completed; } cluster;

static void clear(void) { memset(barriers, 0, sizeof barriers), memset(&cluster, 0, sizeof cluster); }
AT_CLUSTER_START(clear);

static void try_barrier(Barrier *barrier) {
  if (!barrier->arrived || barrier->arrived < (barrier->expected ?: alive[sim_thread->rank])) return;
  EACH_THREAD(t, sim_thread->rank)
    if (t->state == AT_BARRIER && t->awaited == barrier)
      t->barrier_votes = barrier->votes, t->is.barrier_total = barrier->arrived, adopt(t, barrier->clock);
  wake(AT_BARRIER, barrier);
  drop(&barrier->clock);
  *barrier = (Barrier){0};
}

static void tell_members(u32 **lanes, u32 members) { EACH_LANE(lane, members) lanes[lane][0] = members; }

/* A `count` of 0 means every thread that has not exited. With a count, warps arrive whole, and count as 32. */
u32 sim_barrier(u32 index, u32 count, int waits, u32 vote) {
  Thread *self = SELF;
  if (index >= BARRIERS) sim_fail("there are %d barriers, and none has the number %u.", BARRIERS, index);
  if (count % 32) sim_fail("a barrier's thread count must be a multiple of 32, not %u.", count);
  u32 lanes = 0;
  if (count) sim_collective(tell_members, &lanes, ~0u);
  Barrier *barrier = &barriers[self->is.rank][index];
  if (barrier->arrived && (barrier->expected ?: block_size) != (count ?: block_size))
    sim_fail("barrier %u is in use for %u threads, not %u.\nothers have arrived at @%u", index,
             barrier->expected ?: block_size, count ?: block_size, barrier->line);
  barrier->expected = count, barrier->votes += vote, barrier->line = sim_line;
  barrier->arrived += 1 + (count && self->is.lane == __builtin_ctz(lanes) ? 32 - __builtin_popcount(lanes) : 0);
  publish(self, &barrier->clock);
  if (waits) suspend(AT_BARRIER, barrier);
  try_barrier(barrier);
  if (waits) reschedule();
  return self->barrier_votes;
}

static void try_cluster_barrier(void) {
  u32 expected = 0;
  for (u32 rank = 0; rank < sim_blocks; rank++) expected += alive[rank];
  if (!cluster.arrived || cluster.arrived < expected) return;
  drop(&cluster.completed);
  cluster.completed = cluster.gathering, cluster.gathering = 0, cluster.arrived = 0, cluster.phase++;
  wake(AT_BARRIER, &cluster);
}

void sim_cluster_arrive(void) {
  if (SELF->cluster_phase > cluster.phase) sim_fail("it arrives at the cluster's barrier twice, with no wait between.");
  SELF->cluster_phase = cluster.phase + 1, cluster.arrived++;
  publish(SELF, &cluster.gathering);
  try_cluster_barrier();
}

void sim_cluster_wait(void) {
  if (!SELF->cluster_phase || SELF->cluster_phase > cluster.phase) suspend(AT_BARRIER, &cluster), reschedule();
  acquire(SELF, cluster.completed);
  SELF->cluster_phase = 0;
}

/* A thread that has exited is no longer waited for. */
static void excuse(void) {
  for (u32 i = 0; i < BARRIERS; i++) try_barrier(&barriers[sim_thread->rank][i]);
  cluster.arrived -= SELF->cluster_phase > cluster.phase;
  try_cluster_barrier();
}
AT_THREAD_END(excuse);
