/* Runs a cluster, with a fiber for each thread of all its blocks.
 *
 * A thread runs until it must wait. The next is the first runnable lane of the same warp, so a warp gets as far
 * ahead of the others as its barriers allow. */
#include <stdio.h>

#include "machine.h"

enum { MAX_IDLE_ROUNDS = 2000, POLLS_A_TURN = 16 };
/* A cluster lets another run once its stall reaches `PATIENCE`. Asking the same again weighs most. */
enum { PATIENCE = 256, STALL_IN_VAIN = 64, STALL_OF_A_TURN = 16 };

u32 sim_line;
PER_LAUNCH u64 sim_clock;
PER_LAUNCH static u32 idle_rounds;

PER_CLUSTER Identity *sim_thread;
PER_CLUSTER Thread *threads;
PER_CLUSTER u32 alive[MAX_BLOCKS], running_blocks;
PER_CLUSTER static Warp *warps;
PER_CLUSTER static u32 stall;
PER_CLUSTER static u64 waits, waits_at_refuel;

__attribute__((naked, noipa)) void switch_stack(void **from, void *to) {
  __asm__("push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15; mov %rsp, (%rdi); mov %rsi, %rsp;"
          "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");
}

void resume(Thread *t) {
  t->state = RUNNABLE;
  t->warp->runnable |= 1u << t->is.lane;
}

void wake(int state, const void *what) {
  idle_rounds = 0;
  for (u32 warp = 0; warp < thread_count / 32; warp++)
    EACH_LANE(lane, warps[warp].alive & ~warps[warp].runnable & ~warps[warp].meeting) {
      Thread *t = &threads[32 * warp + lane];
      if (t->awaited == what && t->state == state) resume(t);
    }
}

static int awaits_flag(const Thread *t) { return t->state == POLLING && !t->awaited; }

_Noreturn static void report_deadlock(void) {
  static const char *what[] = {"", "for their warp", "at a barrier", "for their warpgroup",
                               "for more registers than their block has released", "for a flag"};
  char text[3800] = "";
  u32 used = 0, flags = 0;
  for (u32 rank = 0; rank < sim_blocks; rank++)
    for (u32 first = 0, last; first < block_size && used < sizeof text - 400; first = last + 1) {
      Thread *t = &threads[rank * block_size + first];
      for (last = first; last + 1 < block_size && t[last + 1 - first].line == t->line;) last++;
      if (t->state == EXITED) continue;
      flags |= awaits_flag(t);
      used += sprintf(text + used, "\nthreads %u-%u of block (%u, %u, %u) wait %s at @%u", first, last, t->is.block[0],
                      t->is.block[1], t->is.block[2], t->state == POLLING && t->awaited ? state_of(t->awaited) : what[t->state], t->line);
    }
  fail(DEADLOCK, "no thread can go on.%s%s",
       flags && is_card_full() ? " The card is full of blocks that wait, so the rest of the grid never starts." : "", text);
}

/* No thread can run, so the polls time out. It is a deadlock only once every parked cluster has had its turns too. */
static void idle(void) {
  if (++idle_rounds > MAX_IDLE_ROUNDS + 2 * PATIENCE * parked_count) report_deadlock();
  u32 weight = 0;
  EVERY_THREAD(t)
    if (awaits_flag(t) && t->polled && !is_shared(t->polled)) raise_to(&weight, t->polls_in_vain ? STALL_IN_VAIN : 1);
  if (parked_count && weight) idle_rounds += weight - 1;
  if ((stall += weight) >= PATIENCE) stall = 0, yield_cluster();
  sim_clock += 1000000;
  EVERY_THREAD(t) if (t->state == POLLING) resume(t);
}

static inline Thread *next_thread(u32 warp) {
  u32 count = thread_count / 32;
  for (u32 tried = 0; !warps[warp].runnable; warp = (warp + (sim_launch.reverse ? count - 1 : 1)) % count)
    if (++tried > count) idle(), tried = 0;
  u32 lanes = warps[warp].runnable;
  return &threads[32 * warp + (sim_launch.reverse ? 31 - __builtin_clz(lanes) : __builtin_ctz(lanes))];
}

void suspend_thread(Thread *t, int state, const void *awaited) {
  t->state = state, t->awaited = awaited;
  t->warp->runnable &= ~(1u << t->is.lane);
}

void suspend(int state, const void *awaited) {
  SELF->line = sim_line;
  suspend_thread(SELF, state, awaited);
}

void reschedule(void) {
  Thread *self = SELF;
  if (!self->warp->runnable && self->warp->meeting) complete_collectives(first_lane(self));
  Thread *next = next_thread(self->agent / 32);
  sim_thread = &next->is, waits++;
  if (next != self) switch_stack(&self->stack, next->stack);
  sim_line = self->line;
}

/* Called before what a spin loop may consist of, so that the thread which it waits for gets to run. */
void sim_poll(const void *flag) {
  Thread *self = SELF;
  if (flag) {
    int is_same = flag == self->polled && word_at(flag) == self->polled_value;
    if (!is_same) self->polled = flag, self->polled_value = word_at(flag), idle_rounds = 0;
    self->polls_in_vain = is_same && !self->has_worked, self->has_worked = 0;
  }
  if (++self->polls % POLLS_A_TURN == 0) suspend(POLLING, 0), reschedule();
}

/* A thread that had the whole turn may be spinning on a plain load. */
void sim_refuel(void) {
  pause_cluster();
  if (waits == waits_at_refuel) idle_rounds = 0, stall += STALL_OF_A_TURN, suspend(POLLING, 0), reschedule();
  waits_at_refuel = waits;
}

static void run_thread(void) {
  sim_launch.kernel();
  Thread *self = SELF;
  u32 rank = self->is.rank;
  suspend(EXITED, 0);
  idle_rounds = 0;
  self->warp->alive &= ~(1u << self->is.lane), alive[rank]--;
  RUN_HOOKS(thread_end);
  if (!alive[rank]) {
    RUN_HOOKS(block_end);
    if (!--running_blocks) leave_cluster();
  }
  reschedule();
}

void start_threads(u8 *stacks, u64 stack_size) {
  u32 count = sim_launch.block[0] * sim_launch.block[1] * sim_launch.block[2];
  threads = allocate(&cluster_arena, thread_count * sizeof *threads);
  warps = allocate(&cluster_arena, thread_count / 32 * sizeof *warps);
  running_blocks = sim_blocks, idle_rounds = 0;
  for (u32 agent = 0; agent < thread_count; agent++) {
    u32 rank = agent / block_size, index = agent % block_size;
    Thread *t = &threads[agent];
    if (index) t->is = t[-1].is;
    else unravel(rank, sim_launch.cluster, t->is.in_cluster), locate_block(this_cluster, rank, t->is.block);
    t->is.rank = rank, t->is.base = rank << RANK_SHIFT, t->is.lane = index % 32, t->is.warp = index / 32;
    t->state = EXITED, t->agent = agent, t->warp = &warps[agent / 32];
    unravel(index, sim_launch.block, t->is.index);
    if (index >= count) continue;
    /* Six saved registers, the address to go to, and a slot that aligns the stack as a call would. */
    void **top = t->stack = (void **)(stacks + (agent + 1) * stack_size) - 8;
    top[6] = run_thread;
    resume(t);
    t->warp->alive = t->warp->runnable, alive[rank] = count;
  }
  sim_thread = &next_thread(sim_launch.reverse ? thread_count / 32 - 1 : 0)->is;
}
