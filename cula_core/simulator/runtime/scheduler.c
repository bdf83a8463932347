/* Runs the clusters one after another, with a fiber for each thread of all of a cluster's blocks.
 *
 * A thread runs until it must wait. The next is the first runnable lane of the same warp, so a warp gets as far
 * ahead of the others as its barriers allow. */
#include <stdio.h>
#include <sys/mman.h>

#include "machine.h"

enum { MAX_IDLE_ROUNDS = 2000, POLLS_A_TURN = 16, BRANCHES_A_TURN = 1 << 16 };

Launch sim_launch;
Identity *sim_thread;
u32 sim_line, sim_fuel, sim_blocks, block_size, alive[MAX_BLOCKS];
u64 sim_clock, sim_clusters_started;
Thread threads[MAX_BLOCKS * MAX_THREADS];

static Warp warps[MAX_BLOCKS * MAX_THREADS / 32];
static Clock *known_at_exit[MAX_BLOCKS];
static u32 warp_count, running_blocks, idle_rounds, paused;
static u64 stack_size, waits, waits_at_refuel;
static u8 *stacks;
static void *launcher_stack;

#define RUN_HOOKS(name) do { \
    extern Hook __start_##name[], __stop_##name[]; \
    for (Hook *hook = __start_##name; hook < __stop_##name; hook++) (*hook)(); \
  } while (0)

__attribute__((naked, noipa)) static void switch_stack(void **from, void *to) {
  __asm__("push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15; mov %rsp, (%rdi); mov %rsi, %rsp;"
          "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");
}

void leave_cluster(void) {
  void *abandoned;
  switch_stack(&abandoned, launcher_stack);
  __builtin_unreachable();
}

void resume(Thread *t) {
  t->state = RUNNABLE;
  t->warp->runnable |= 1u << t->is.lane;
}

void wake(int state, const void *what) {
  idle_rounds = 0;
  EVERY_THREAD(t) if (t->awaited == what && t->state == state) resume(t);
}

_Noreturn static void report_deadlock(void) {
  static const char *what[] = {"", "for their warp", "at a barrier", "for their warpgroup", "for a flag"};
  char text[3800] = "";
  u32 used = 0, flags = 0;
  for (u32 rank = 0; rank < sim_blocks; rank++)
    for (u32 first = 0, last; first < block_size && used < sizeof text - 400; first = last + 1) {
      Thread *t = &threads[rank * block_size + first];
      for (last = first; last + 1 < block_size && t[last + 1 - first].line == t->line;) last++;
      if (t->state == EXITED) continue;
      int on_mbarrier = t->state == POLLING && t->awaited;
      flags |= t->state == POLLING && !on_mbarrier;
      used += sprintf(text + used, "\nthreads %u-%u of block (%u, %u, %u) wait %s at @%u", first, last, t->is.block[0],
                      t->is.block[1], t->is.block[2], on_mbarrier ? state_of(t->awaited) : what[t->state], t->line);
    }
  fail(DEADLOCK, "no thread can go on.%s%s",
       flags ? " Clusters run one after another here, so a flag that a later block sets is never seen." : "", text);
}

/* No thread can run, so the polls time out. */
static void idle(void) {
  if (++idle_rounds > MAX_IDLE_ROUNDS) report_deadlock();
  sim_clock += 1000000;
  EVERY_THREAD(t) if (t->state == POLLING) resume(t);
}

static inline Thread *next_thread(u32 warp) {
  for (u32 tried = 0; !warps[warp].runnable; warp = (warp + (sim_launch.reverse ? warp_count - 1 : 1)) % warp_count)
    if (++tried > warp_count) idle(), tried = 0;
  u32 lanes = warps[warp].runnable;
  return &threads[32 * warp + (sim_launch.reverse ? 31 - __builtin_clz(lanes) : __builtin_ctz(lanes))];
}

void suspend(int state, const void *awaited) {
  Thread *self = SELF;
  self->state = state, self->line = sim_line, self->awaited = awaited;
  self->warp->runnable &= ~(1u << self->is.lane);
}

void reschedule(void) {
  Thread *self = SELF, *next = next_thread(self->agent / 32);
  sim_thread = &next->is, waits++;
  if (next != self) switch_stack(&self->stack, next->stack);
  sim_line = self->line;
}

/* Completes the collective that `thread` waits at, if all of its members have come. It runs as that thread. */
static inline void try_collective(Thread *thread) {
  Warp *warp = thread->warp;
  Thread *lanes = thread - thread->is.lane, *self = SELF;
  u32 members = thread->mask & warp->alive;
  if (members & ~warp->meeting) return;
  sim_thread = &thread->is, sim_line = thread->line;
  EACH_LANE(lane, members) {
    if (lanes[lane].mask != thread->mask || lanes[lane].collective != thread->collective) {
      sim_thread = &self->is;
      return;
    }
    if (thread->mask == ALIGNED && lanes[lane].line != thread->line)
      sim_fail("the whole warp must execute this.\nlane %u is at @%u", lane, lanes[lane].line);
  }
  if (thread->mask == ALIGNED && ~members) sim_fail("the whole warp must execute this, but lanes %#x are gone.", ~members);
  join_lanes(lanes, members);
  thread->collective(warp->words, members);
  warp->meeting &= ~members;
  warp->runnable |= members;
  EACH_LANE(lane, members) lanes[lane].state = RUNNABLE;
  sim_thread = &self->is;
}

void sim_collective(Collective *collective, u32 *words, u64 mask) {
  Thread *self = SELF;
  if (!(mask >> self->is.lane & 1)) sim_fail("its lane is not in the member mask %#lx.", mask);
  self->collective = collective, self->mask = mask;
  self->warp->words[self->is.lane] = words;
  self->warp->meeting |= 1u << self->is.lane;
  suspend(AT_COLLECTIVE, 0);
  try_collective(self);
  reschedule();
}

void warp_meet(u32 **lanes, u32 members) {}

/* Called before what a spin loop may consist of, so that the thread which it waits for gets to run. */
void sim_poll(const void *flag) {
  Thread *self = SELF;
  u32 value = flag ? *(const u32 *)((u64)flag & ~3ul) : 0;
  if (flag && (flag != self->polled || value != self->polled_value))
    self->polled = flag, self->polled_value = value, idle_rounds = 0;
  if (++self->polls % POLLS_A_TURN == 0) suspend(POLLING, 0), reschedule();
}

/* Lets the launcher look at the time, and at Ctrl-C. A thread that had the whole turn may be spinning on a plain load. */
void sim_refuel(void) {
  paused = 1;
  switch_stack(&SELF->stack, launcher_stack);
  if (waits == waits_at_refuel) idle_rounds = 0, suspend(POLLING, 0), reschedule();
  waits_at_refuel = waits;
}

static void run_thread(void) {
  sim_launch.kernel();
  Thread *self = SELF;
  Warp *warp = self->warp;
  u32 rank = self->is.rank;
  suspend(EXITED, 0);
  publish(self, &known_at_exit[rank]);
  idle_rounds = 0;
  warp->alive &= ~(1u << self->is.lane);
  if (!--alive[rank]) {
    check_visitors(known_at_exit[rank]);
    RUN_HOOKS(block_end);
    if (!--running_blocks) leave_cluster();
  }
  EACH_LANE(lane, warp->meeting)
    if (warp->meeting >> lane & 1) try_collective(self - self->is.lane + lane);
  RUN_HOOKS(thread_end);
  reschedule();
}

static u64 volume(const u32 *extents) { return (u64)extents[0] * extents[1] * extents[2]; }

static void unravel(u64 index, const u32 *extents, u32 *out) {
  for (int axis = 0; axis < 3; index /= extents[axis++]) out[axis] = index % extents[axis];
}

/* Takes the next cluster of the grid (from its end if `reverse`), and gives its first block. Returns whether there is one. */
static int take_cluster(u32 *first_block) {
  const u32 *grid = sim_launch.grid, *cluster = sim_launch.cluster;
  u32 extents[3] = {grid[0] / cluster[0], grid[1] / cluster[1], grid[2] / cluster[2]};
  if (sim_clusters_started == volume(extents)) return 0;
  u64 turn = sim_clusters_started++;
  unravel(sim_launch.reverse ? volume(extents) - 1 - turn : turn, extents, first_block);
  for (int axis = 0; axis < 3; axis++) first_block[axis] *= cluster[axis];
  return 1;
}

/* It succeeds while any cluster is left. The response is the first block's index, and then whether it succeeded. */
void sim_cancel_cluster(void *response, void *barrier, int multicast) {
  u32 words[4] = {~0u, ~0u, ~0u};
  words[3] = take_cluster(words);
  EACH_LANE(rank, multicast ? (1u << sim_blocks) - 1 : 1u << sim_thread->rank)
    write_async(in_block(response, rank), words, 16, (Reduction){}, in_block(barrier, rank), ASYNC_PROXY);
}

static void start_cluster(const u32 *first_block) {
  u32 count = volume(sim_launch.block);
  memset(warps, 0, warp_count * sizeof *warps);
  memset(known_at_exit, 0, sizeof known_at_exit);
  running_blocks = sim_blocks, idle_rounds = waits = waits_at_refuel = 0;
  for (u32 agent = 0; agent < sim_blocks * block_size; agent++) {
    u32 rank = agent / block_size, index = agent % block_size;
    Thread *t = &threads[agent];
    *t = (Thread){{.rank = rank, .base = rank << RANK_SHIFT, .lane = index % 32, .warp = index / 32}, .state = EXITED,
                  .agent = agent, .warp = &warps[agent / 32]};
    unravel(index, sim_launch.block, t->is.index);
    unravel(rank, sim_launch.cluster, t->is.in_cluster);
    for (int axis = 0; axis < 3; axis++) t->is.block[axis] = first_block[axis] + t->is.in_cluster[axis];
    if (index >= count) continue;
    /* Six saved registers, the address to go to, and a slot that aligns the stack as a call would. */
    void **top = t->stack = (void **)(stacks + (agent + 1) * stack_size) - 8;
    top[6] = run_thread;
    resume(t);
    t->warp->alive = t->warp->runnable, alive[rank] = count;
  }
  start_clocks();
  RUN_HOOKS(cluster_start);
  sim_thread = &next_thread(sim_launch.reverse ? warp_count - 1 : 0)->is;
}

/* A launch is `sim_start`, then `sim_continue` for as long as it returns 1, then `sim_finish`. */
int sim_start(const Launch *launch) {
  extern u32 sim_finding_count;
  sim_launch = *launch;
  sim_blocks = volume(launch->cluster), block_size = (volume(launch->block) + 31) / 32 * 32;
  warp_count = sim_blocks * block_size / 32;
  sim_clusters_started = sim_clock = sim_finding_count = running_blocks = 0;
  /* An odd number of cache lines, so that one register of all threads does not fall in one cache set. */
  stack_size = (launch->stack_size | 4095) + 1 + 5 * 64;
  stacks = mmap(0, 32 * warp_count * stack_size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return stacks != MAP_FAILED;
}

/* Runs for a while. With `overdue`, it only reports where the cluster has got to. */
int sim_continue(int overdue) {
  u32 first_block[3];
  if (overdue && running_blocks) {
    report(TIME_LIMIT, 0, "%s is at @%u", name_of(SELF->agent), sim_line);
    return 0;
  }
  if (!running_blocks) {
    if (!take_cluster(first_block)) return 0;
    start_cluster(first_block);
  }
  paused = 0, sim_fuel = BRANCHES_A_TURN;
  switch_stack(&launcher_stack, SELF->stack);
  return paused || !running_blocks;
}

void sim_finish(void) { munmap(stacks, 32 * warp_count * stack_size); }
