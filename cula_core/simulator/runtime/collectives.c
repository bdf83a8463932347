/* Instructions at which the lanes of a warp wait for each other. By themselves they order no memory. */
#include "machine.h"

static inline int is_stray(const Thread *t) { return !(t->mask >> t->is.lane & 1); }

void sim_collective(Collective *collective, u32 *words, u64 mask) {
  Thread *self = SELF;
  self->collective = collective, self->mask = mask;
  if (is_stray(self) && is_news(MISUSE, 0))
    report(MISUSE, 0, "a lane is not in the member mask %#lx of its instruction.\n%s is at @%u", mask, name_of(self->agent), sim_line);
  self->warp->words[self->is.lane] = words;
  self->warp->meeting |= 1u << self->is.lane;
  suspend(AT_COLLECTIVE, 0);
  reschedule();
}

/* The lanes that wait with `thread`. One outside its own mask goes with all at the same instruction, as on a card. */
static inline u32 companions(const Thread *first, const Thread *thread) {
  u32 members = 0, has_strays = 0, alongside = 0;
  EACH_LANE(lane, first->warp->meeting) {
    const Thread *other = first + lane;
    if (other->collective != thread->collective) continue;
    members |= (u32)(other->mask == thread->mask && !is_stray(other)) << lane;
    if (other->line == thread->line) alongside |= 1u << lane, has_strays |= is_stray(other);
  }
  return has_strays ? members | alongside : members;
}

static void check_whole(const Thread *first, u32 members) {
  EACH_LANE(lane, members)
    if (first[lane].line != sim_line) sim_fail("the whole warp must execute this.\nlane %u is at @%u", lane, first[lane].line);
  if (~members) sim_fail("the whole warp must execute this, but lanes %#x are gone.", ~members);
}

/* Each runs as its first lane, and may suspend the lanes again. */
void complete_collectives(Thread *first) {
  Warp *warp = first->warp;
  Identity *running = sim_thread;
  for (u32 untried = warp->meeting; untried;) {
    Thread *thread = first + __builtin_ctz(untried);
    u32 members = companions(first, thread);
    untried &= ~members;
    if (thread->mask & warp->alive & ~members) continue;
    sim_thread = &thread->is, sim_line = thread->line;
    if (thread->mask == ALIGNED) check_whole(first, members);
    warp->meeting &= ~members, warp->runnable |= members;
    EACH_LANE(lane, members) first[lane].state = RUNNABLE;
    thread->collective(warp->words, members);
  }
  sim_thread = running;
}
