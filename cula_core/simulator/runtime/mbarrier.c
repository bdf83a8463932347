/* An mbarrier keeps its counts in its own 8 bytes, so a stray store or a missing init shows. */
#include <stdio.h>

#include "machine.h"

enum { VALID = 1, LIMIT = 1 << 20, BUCKETS = 64, ARRIVERS_KEPT = 48 };

typedef struct { u64 expected : 20, pending : 20, parity : 1, mark : 2; s64 transactions : 21; } Mbarrier;
/* What arrivals carry to every waiter, and what more to one that acquires at the cluster's scope. */
typedef struct { Clock *near, *far; } Signals;
/* An agent's part in a phase. A warp acts at a time of its JOINT queue, and `lanes` have done the same since. */
typedef struct { u32 agent, time, line, lanes; } Step;
/* A phase ends at a time of the barrier's own agent. */
typedef struct { u32 time, line, count; Step arrivals[ARRIVERS_KEPT]; } Phase;

typedef struct History {
  struct History *next;
  const void *barrier;
  u32 agent, line, initialisers, ended, waiters;
  Signals gathering, completed;
  Phase phases[3]; /* by their numbers: that under way, and the two before */
  Step waits[MAX_THREADS / 32];
} History;

PER_CLUSTER static History *histories[MAX_BLOCKS][BUCKETS];
PER_CLUSTER static u32 counts[MAX_BLOCKS];

static History **bucket_of(const void *barrier) { return &histories[rank_of(barrier)][offset_of(barrier) / 8 % BUCKETS]; }

static History *history_of(const void *barrier) {
  History *history = *bucket_of(barrier);
  while (history && history->barrier != barrier) history = history->next;
  return history;
}

static Phase *phase_of(History *history, u32 age) { return &history->phases[(history->ended + 3 - age) % 3]; }

static void forget(Signals *signals) { drop(&signals->near), drop(&signals->far); }

static Mbarrier *checked(Mbarrier *barrier) {
  if (!is_shared(barrier)) sim_fail("an mbarrier must be in shared memory.");
  check_written(barrier);
  if (barrier->mark != VALID || !history_of(barrier))
    fail(UNINITIALISED, "the mbarrier at byte %u of shared memory is not initialised. Initialise it, and pass a barrier "
         "before its first use.", offset_of(barrier) - SHARED_START);
  return barrier;
}

void sim_mbarrier_init(void *barrier, u32 count) {
  if (!is_shared(barrier)) sim_fail("an mbarrier must be in shared memory.");
  if (!count || count >= LIMIT) sim_fail("an mbarrier cannot count %u arrivals.", count);
  sim_store(barrier, &(Mbarrier){count, count, 0, VALID, 0}, 8);
  History *history = history_of(barrier);
  if (!history) {
    history = allocate(&cluster_arena, sizeof *history);
    history->next = *bucket_of(barrier), *bucket_of(barrier) = history;
    history->barrier = barrier, history->agent = mbarrier_agent(rank_of(barrier), counts[rank_of(barrier)]++);
  }
  forget(&history->gathering), forget(&history->completed);
  history->waiters = 0;
  for (u32 age = 0; age < 3; age++) phase_of(history, age)->time = phase_of(history, age)->count = 0;
  history->line = sim_line, history->initialisers |= 1u << sim_thread->warp;
}

void sim_fence_mbarrier_init(void) {
  for (u32 bucket = 0; SELF->clock && bucket < BUCKETS; bucket++)
    for (History *each = histories[sim_thread->rank][bucket]; each; each = each->next)
      if (each->initialisers >> sim_thread->warp & 1) release_init(each->barrier);
}

u32 agent_of(void *barrier) { return history_of(checked(barrier))->agent; }

const char *state_of(const void *address) {
  static char text[160];
  const Mbarrier *barrier = address;
  sprintf(text, "for the mbarrier at byte %u, which lacks %u of %u arrivals and %d bytes,", offset_of(address) - SHARED_START,
          (u32)barrier->pending, (u32)barrier->expected, (s32)barrier->transactions);
  return text;
}

/* Whether the thread's warp runs only after the end of the phase: after a wait for it, or after all its arrivals. */
static int follows_phase(const History *history, const Phase *phase) {
  if (!phase->time || runs_after(SELF, history->agent, phase->time)) return 1;
  for (const Step *each = phase->arrivals; each < phase->arrivals + phase->count; each++)
    if (!runs_after(SELF, each->agent, each->time)) return 0;
  return 1;
}

/* Returns whether the lane starts a step of its warp, and does not just catch up with one. */
static int take_step(Step *step) {
  u32 lane = 1u << sim_thread->lane, agent = queue_of(SELF, JOINT), starts = !step->lanes || step->lanes & lane;
  if (starts) *step = (Step){agent, ++ticks[agent], sim_line};
  step->lanes |= lane;
  return starts;
}

static Step *arrival_of(History *history, u32 agent) {
  Phase *phase = phase_of(history, 0);
  for (Step *each = phase->arrivals; each < phase->arrivals + phase->count; each++)
    if (each->agent == agent) return each;
  phase->count += phase->count < ARRIVERS_KEPT;
  return memcpy(&phase->arrivals[phase->count - 1], &(Step){agent}, sizeof(Step));
}

static void check_arrival(History *history) {
  const Phase *last = phase_of(history, 1);
  if (!follows_phase(history, last) && is_news(BARRIER, last->line))
    report(BARRIER, last->line, "an arrival at the mbarrier at byte %u may come before its last phase has ended, and would "
           "then count for that. Wait for the phase first.\nthe last phase ends at @%u\n%s arrives at @%u",
           offset_of(history->barrier) - SHARED_START, last->line, name_of(SELF->agent), sim_line);
}

/* A wait names a phase by its parity. So a warp that may wait after the next phase has ended would wait for ever. */
static void check_waiters(History *history) {
  EACH_LANE(warp, history->waiters) {
    const Step *wait = &history->waits[warp];
    if (plane_of(history->gathering.near, EXECUTED)[wait->agent] < wait->time && is_news(BARRIER, wait->line))
      report(BARRIER, wait->line, "the next phase of the mbarrier at byte %u may end before a warp has waited for this one, "
             "and the warp would then hang. Let that phase wait for the warp.\n%s waits at @%u\n%s ends the next phase at @%u",
             offset_of(history->barrier) - SHARED_START, name_of(wait->agent), wait->line, name_of(SELF->agent), sim_line);
  }
  history->waiters = 0;
}

static void end_phase(History *history) {
  if (!SELF->clock) return;
  Phase *phase = phase_of(history, 0);
  phase->time = ++ticks[history->agent], phase->line = sim_line;
  history->ended++, phase_of(history, 0)->count = 0;
  note(&history->gathering.near, history->agent, phase->time, ONLY_EXECUTED);
  check_waiters(history);
  forget(&history->completed);
  history->completed = (Signals){copy_clock(history->gathering.near), copy_clock(history->gathering.far)};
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
  end_phase(history);
  wake(POLLING, barrier);
}

static void signal_to(void *barrier, u32 order) {
  Signals *signals = &history_of(barrier)->gathering;
  if (rank_of(barrier) == sim_thread->rank) return signal_within(&signals->near, SCOPE_CTA, order);
  Actor actor = thread_actor();
  visit(&actor, rank_of(barrier));
  signal_unseen(&signals->near, order);
  release_within(&signals->far, SCOPE_CLUSTER, order);
}

/* Returns the parity of the phase that the arrival belongs to. */
u32 sim_mbarrier_arrive(void *address, s32 arrivals, s32 transactions, int drops, u32 order) {
  Mbarrier *barrier = checked(address);
  u32 parity = barrier->parity;
  History *history = history_of(barrier);
  if (SELF->clock && take_step(arrival_of(history, queue_of(SELF, JOINT))) && arrivals) check_arrival(history);
  signal_to(barrier, order);
  if (drops) barrier->expected -= arrivals;
  update(barrier, arrivals, transactions);
  return parity;
}

void track_on(void *barrier, u32 agent, u32 time) {
  note(&history_of(barrier)->gathering.near, agent, time, ONLY_EXECUTED | 1 << ORDERED);
}

void complete_on(void *barrier, u32 agent, u32 time, u32 arrivals, u32 bytes, u32 order) {
  signal_to(checked(barrier), order);
  track_on(barrier, agent, time);
  arrival_of(history_of(barrier), agent)->time = time;
  update(barrier, arrivals, -bytes);
}

/* A warp that may wait before the last phase has ended would take the end of the one before for that of its own. */
static void note_wait(History *history) {
  const Phase *before = phase_of(history, 2);
  Step *wait = &history->waits[sim_thread->warp];
  if (!(history->waiters >> sim_thread->warp & 1)) wait->lanes = 0;
  history->waiters |= 1u << sim_thread->warp;
  if (take_step(wait) && !follows_phase(history, before) && is_news(BARRIER, before->line))
    report(BARRIER, before->line, "a wait at the mbarrier at byte %u may come a phase early, and would then pass at once. Wait "
           "for each phase in turn.\nthe phase before ends at @%u\n%s waits at @%u", offset_of(history->barrier) - SHARED_START,
           before->line, name_of(SELF->agent), sim_line);
}

/* A first try does not block. It may be a mere peek, which must not stand in for a wait that is missing. */
u32 sim_mbarrier_wait(void *address, u32 parity, u32 order) {
  Mbarrier *barrier = checked(address);
  if (barrier->parity == parity && SELF->failed_waits++) suspend(POLLING, barrier), reschedule();
  if (barrier->parity == parity) return 0;
  SELF->failed_waits = 0;
  if (!SELF->clock) return 1;
  History *history = history_of(barrier);
  note_wait(history);
  if (!(order & ACQUIRES)) acquire(SELF, history->completed.near, ONLY_EXECUTED);
  receive(history->completed.near, SCOPE_CTA, order);
  receive(history->completed.far, SCOPE_CLUSTER, order);
  return 1;
}
