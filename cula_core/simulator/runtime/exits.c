/* A block must not exit while others, or its own copies, may still use its shared memory. */
#include "machine.h"

/* For each block, each agent's latest access from outside; and all that the block's threads knew as they exited. */
PER_CLUSTER static struct { u32 time, line; } *visits;
PER_CLUSTER static Clock *known_at_exit[MAX_BLOCKS];

static void report_visit(u32 rank, u32 agent, u32 line, u32 exit_line) {
  const u32 *block = threads[rank * block_size].is.block;
  u32 running = sim_line;
  sim_line = line;
  if (is_news(EARLY_EXIT, exit_line))
    report(EARLY_EXIT, exit_line, "block (%u, %u, %u) may exit while its shared memory is still in use. Wait for this access "
           "before the block ends: by its group or mbarrier, or by a cluster barrier.\n%s uses it at @%u\nthe block ends at @%u",
           block[0], block[1], block[2], name_of(agent), line, exit_line);
  sim_line = running;
}

void visit(const Actor *actor, u32 rank) {
  if (!actor->clock) return;
  u32 agent = agent_acting(actor);
  if (!alive[rank]) report_visit(rank, agent, sim_line, threads[rank * block_size].line);
  visits = visits ?: allocate(&cluster_arena, sim_blocks * agents * sizeof *visits);
  visits[rank * agents + agent].time = actor->time, visits[rank * agents + agent].line = sim_line;
}

/* What has not been visited yet need not be known. */
static void check_visitors(void) {
  u32 rank = sim_thread->rank;
  if (!visits) return;
  publish(SELF, &known_at_exit[rank], ONLY_EXECUTED | 1 << ORDERED);
  for (u32 agent = 0; !alive[rank] && agent < agents; agent++) {
    __auto_type last = &visits[rank * agents + agent];
    if (last->time > plane_of(known_at_exit[rank], EXECUTED)[agent] && last->time > plane_of(known_at_exit[rank], ORDERED)[agent])
      report_visit(rank, agent, last->line, SELF->line);
  }
}
AT_THREAD_END(check_visitors);
