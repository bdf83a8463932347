/* Hopper's MMA of a warpgroup. The four warps meet to multiply, but that orders none of their accesses. */
#include "machine.h"

enum { LINES_KEPT = 256 };

typedef struct { u32 arrived, lines[LINES_KEPT]; const Wgmma *calls[128]; } Warpgroup;

PER_CLUSTER static Warpgroup *warpgroups[MAX_BLOCKS][MAX_THREADS / 128];
PER_CLUSTER static struct { u32 has_fenced; Groups groups; } *warps;

static void start(void) { warps = allocate(&cluster_arena, thread_count / 32 * sizeof *warps); }
AT_CLUSTER_START(start);

static Warpgroup *own_warpgroup(void) {
  Warpgroup **group = &warpgroups[sim_thread->rank][sim_thread->warp / 4];
  return *group = *group ?: allocate(&cluster_arena, sizeof **group);
}

static Thread *first_thread(void) { return SELF - sim_thread->warp % 4 * 32 - sim_thread->lane; }

/* A lane holds pairs of columns, of its own row and of that 8 below. */
static void accumulate(const Wgmma *call, u32 lane, f32 sums[16][MAX_ROWS], u32 ticket) {
  f32 sign = call->negate_a != call->negate_b ? -1 : 1;
  for (u32 pair = 0; pair < call->columns / 4; pair++) {
    const f32 *sum = &sums[lane / 4 + pair % 2 * 8][pair / 2 * 8 + lane % 4 * 2];
    for (u32 i = 0; i < 2; i++) {
      u32 index = call->d[call->d_type == F16 ? pair : 2 * pair + i];
      R32 *d = &call->registers[index];
      u16 *half = (u16 *)d + i;
      call->in_flight[index] = ticket;
      if (call->d_type == F32) d->f32 = (call->accumulates ? d->f32 : 0) + sign * sum[i];
      else if (call->d_type == S32) d->u32 = add_integer(call->accumulates ? d->s32 : 0, sum[i], call->saturates);
      else *half = encode((call->accumulates ? decode(*half, F16) : 0) + sign * sum[i], F16, RN, 0);
    }
  }
}

static void multiply(Warpgroup *group, Thread *first) {
  static Panel a, b;
  static f32 sums[16][MAX_ROWS];
  const Wgmma *call = group->calls[0];
  u32 agent = queue_of(first, TENSOR_CORE), rank = sim_thread->rank, ticket = ++ticks[agent];
  Packing packing = packing_of(call->a_type);
  Actor all;
  for (u32 warp = 0; warp < 4; warp++) {
    Thread *lanes = first + 32 * warp;
    if (!warps[lanes->agent / 32].has_fenced) report(MISUSE, 0, "no wgmma.fence comes before the first wgmma.\n%s is at @%u", name_of(lanes->agent), sim_line);
    Actor actor = {common_knowledge(lanes), agent & ~31, 1u << agent % 32, ticket, ASYNC | ASYNC_PROXY};
    if (!call->a_in_registers) read_matrix(&actor, rank, call->a, packing, call->transpose_a, 16 * warp, 16, &a[0][16 * warp]);
    if (warp) keep_least(all.clock, actor.clock), drop(&actor.clock);
    else all = actor;
  }
  read_matrix(&all, rank, call->b, packing_of(call->b_type), call->transpose_b, 0, call->columns, b[0]);
  drop(&all.clock);
  for (u32 thread = 0; thread < 128; thread++) {
    const Wgmma *own = group->calls[thread];
    if (own->a != call->a || own->b != call->b) sim_fail("thread %u of the warpgroup has other descriptors than its first.", thread);
    for (u32 i = 0; call->a_in_registers && i < 4; i++)
      unpack_words(&own->fragment[i], 1, packing,
                   &a[(i / 2 * 4 + thread % 4) * packing.count / 4][thread / 32 * 16 + i % 2 * 8 + thread % 32 / 4], MAX_ROWS);
  }
  for (u32 thread = 0; thread < 128; thread++) {
    if (thread % 32 == 0) multiply_panels(&a[0][thread / 2], b[0], 2 * packing.count, call->columns, sums);
    accumulate(group->calls[thread], thread % 32, sums, ticket);
    first[thread].is.issued = ticket;
  }
  group->lines[ticket % LINES_KEPT] = sim_line;
}

void sim_wgmma(const Wgmma *call) {
  Warpgroup *group = own_warpgroup();
  Thread *first = first_thread();
  group->calls[SELF - first] = call;
  suspend(AT_WGMMA, group);
  if (++group->arrived == 128) {
    for (Thread *t = first; t < first + 128; t++)
      if (t->line != sim_line) sim_fail("the whole warpgroup must execute this.\n%s is at @%u", name_of(t->agent), t->line);
    multiply(group, first);
    group->arrived = 0;
    wake(AT_WGMMA, group);
  }
  reschedule();
}

void sim_wgmma_early(u32 ticket) {
  u32 line = own_warpgroup()->lines[ticket % LINES_KEPT];
  if (is_news(EARLY_READ, line))
    report(EARLY_READ, line, "an accumulator is read while a wgmma may still write it. Commit the wgmma and wait for its "
           "group first.\nthe warpgroup writes at @%u\n%s reads at @%u", line, name_of(SELF->agent), sim_line);
}

void sim_wgmma_overwritten(u32 ticket) {
  u32 line = own_warpgroup()->lines[ticket % LINES_KEPT];
  if (is_news(REUSE, line))
    report(REUSE, line, "a register is overwritten while a wgmma may still use it. Wait for the wgmma's group first.\n"
           "the warpgroup uses it at @%u\n%s writes at @%u", line, name_of(SELF->agent), sim_line);
}

void warp_wgmma_fence(u32 **lanes, u32 members) { warps[SELF->agent / 32].has_fenced = 1; }

void warp_wgmma_commit_group(u32 **lanes, u32 members) { close_group(&warps[SELF->agent / 32].groups, sim_thread->issued); }

void warp_wgmma_wait_group(u32 **lanes, u32 members) {
  u32 time = finished_time(&warps[SELF->agent / 32].groups, lanes[0][0]);
  if (time <= sim_thread->arrived) return;
  learn_together(SELF, queue_of(first_thread(), TENSOR_CORE), time);
  EACH_LANE(lane, members) first_lane(SELF)[lane].is.arrived = time;
}
