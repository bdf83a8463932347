/* Runs the blocks one after another, with a fiber for each thread.
 *
 * A thread runs until it must wait. The next is the first runnable lane of the same warp, so a warp gets as far
 * ahead of the others as its barriers allow, and a missing barrier changes the result. */
#include <stdarg.h>
#include <stdio.h>
#include <sys/mman.h>

#include "simulator.h"

enum { BARRIERS = 17, MAX_IDLE_ROUNDS = 2000, POLLS_A_TURN = 64, BRANCHES_A_BLOCK = 1 << 29 };

typedef struct { u32 alive, runnable, meeting, *words[32]; } Warp;
typedef struct { u32 arrived, expected, votes; } Barrier;

Launch sim_launch;
Thread *sim_thread;
u32 sim_block[3], sim_line, sim_fuel;
u64 sim_clock;
char sim_message[2048];

static Thread threads[MAX_THREADS];
static Warp warps[MAX_THREADS / 32];
static Barrier barriers[BARRIERS];
static u32 thread_count, warp_count, alive, idle_rounds;
static void *launcher_stack;

extern BlockHook __start_block_start[], __stop_block_start[], __start_block_end[], __stop_block_end[];
extern IdleHook __start_when_idle[], __stop_when_idle[];

__attribute__((naked, noipa)) static void switch_stack(void **from, void *to) {
  __asm__("push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15; mov %rsp, (%rdi); mov %rsi, %rsp;"
          "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");
}

_Noreturn static void end_block(void) {
  void *abandoned;
  switch_stack(&abandoned, launcher_stack);
  __builtin_unreachable();
}

void sim_fail(const char *format, ...) {
  u32 *at = sim_thread->index;
  int used = sprintf(sim_message, "Thread (%u, %u, %u) of block (%u, %u, %u): ", at[0], at[1], at[2],
                     sim_block[0], sim_block[1], sim_block[2]);
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(sim_message + used, sizeof sim_message - used, format, arguments);
  va_end(arguments);
  end_block();
}

static void resume(Thread *thread) {
  thread->state = RUNNABLE;
  warps[thread->warp].runnable |= 1u << thread->lane;
}

_Noreturn static void report_deadlock(void) {
  static const char *what[] = {"", "for its warp", "at a barrier", "for an mbarrier or a flag"};
  char text[1600] = "";
  int used = 0;
  for (u32 first = 0, last; first < thread_count && used < 1500; first = last + 1) {
    Thread *t = &threads[first];
    for (last = first; last + 1 < thread_count && t[last + 1 - first].line == t->line;) last++;
    if (t->state == EXITED) continue;
    if (!used) sim_thread = t, sim_line = t->line;
    used += sprintf(text + used, "\n  threads %u-%u wait %s at PTX line %u", first, last, what[t->state], t->line);
  }
  sim_fail("deadlock.%s", text);
}

/* No thread can run: finish asynchronous work that is waited for, or else let the polls time out. */
static void idle(void) {
  for (IdleHook *hook = __start_when_idle; hook < __stop_when_idle; hook++)
    if ((*hook)()) return;
  if (++idle_rounds > MAX_IDLE_ROUNDS) report_deadlock();
  sim_clock += 1000000;
  for (u32 i = 0; i < thread_count; i++)
    if (threads[i].state == POLLING) resume(&threads[i]);
}

static Thread *next_thread(u32 warp) {
  for (u32 tried = 0; !warps[warp].runnable; warp = (warp + (sim_launch.reverse ? warp_count - 1 : 1)) % warp_count)
    if (++tried > warp_count) idle(), tried = 0;
  u32 lanes = warps[warp].runnable;
  return &threads[32 * warp + (sim_launch.reverse ? 31 - __builtin_clz(lanes) : __builtin_ctz(lanes))];
}

static inline void suspend(int state) {
  sim_thread->state = state;
  sim_thread->line = sim_line;
  warps[sim_thread->warp].runnable &= ~(1u << sim_thread->lane);
}

static inline void reschedule(void) {
  Thread *self = sim_thread, *next = next_thread(self->warp);
  sim_thread = next;
  if (next != self) switch_stack(&self->stack, next->stack);
  sim_line = self->line;
}

/* Completes the collective that `thread` waits at, if all of its members have come. */
static inline void try_collective(Thread *thread) {
  Warp *warp = &warps[thread->warp];
  Thread *lanes = thread - thread->lane;
  u32 members = thread->mask & warp->alive;
  if (members & ~warp->meeting) return;
  EACH_LANE(lane, members) {
    if (lanes[lane].mask != thread->mask || lanes[lane].collective != thread->collective) return;
    if (thread->mask == ALIGNED && lanes[lane].line != thread->line)
      sim_fail("the whole warp must execute this, but lane %u is at PTX line %u", lane, lanes[lane].line);
  }
  sim_line = thread->line;
  if (thread->mask == ALIGNED && ~members) sim_fail("the whole warp must execute this, but lanes %#x are gone", ~members);
  thread->collective(warp->words, members);
  warp->meeting &= ~members;
  warp->runnable |= members;
  EACH_LANE(lane, members) lanes[lane].state = RUNNABLE;
}

void sim_collective(Collective *collective, u32 *words, u64 mask) {
  Thread *self = sim_thread;
  if (!(mask >> self->lane & 1)) sim_fail("its lane is not in the member mask %#lx", mask);
  self->collective = collective, self->mask = mask;
  warps[self->warp].words[self->lane] = words;
  warps[self->warp].meeting |= 1u << self->lane;
  suspend(AT_COLLECTIVE);
  try_collective(self);
  reschedule();
}

static void try_barrier(Barrier *barrier) {
  if (!barrier->arrived || barrier->arrived < (barrier->expected ? barrier->expected : alive)) return;
  for (Thread *t = threads; t < threads + thread_count; t++)
    if (t->state == AT_BARRIER && t->awaited == barrier)
      t->barrier_votes = barrier->votes, t->barrier_total = barrier->arrived, resume(t);
  *barrier = (Barrier){0};
  idle_rounds = 0;
}

static void meet(u32 **lanes, u32 members) {}

/* A `count` of 0 means every thread that has not exited. With a count, warps arrive whole, and count as 32. */
u32 sim_barrier(u32 index, u32 count, int waits, u32 vote) {
  Thread *self = sim_thread;
  Barrier *barrier = &barriers[index];
  if (count % 32) sim_fail("a barrier's thread count must be a multiple of 32, not %u", count);
  if (count) sim_collective(meet, 0, ~0u);
  if (barrier->arrived && (barrier->expected ?: 32 * warp_count) != (count ?: 32 * warp_count))
    sim_fail("barrier %u is in use for %u threads, not %u", index, barrier->expected, count);
  u32 lanes = warps[self->warp].alive;
  barrier->expected = count, barrier->votes += vote;
  barrier->arrived += 1 + (count && self->lane == __builtin_ctz(lanes) ? 32 - __builtin_popcount(lanes) : 0);
  if (waits) self->awaited = barrier, suspend(AT_BARRIER);
  try_barrier(barrier);
  if (waits) reschedule();
  return self->barrier_votes;
}

void sim_await(const void *what) {
  sim_thread->awaited = what;
  suspend(POLLING);
  reschedule();
}

void wake(const void *what) {
  idle_rounds = 0;
  for (Thread *t = threads; t < threads + thread_count; t++)
    if (t->state == POLLING && t->awaited == what) resume(t);
}

int is_awaited(const void *what) {
  for (Thread *t = threads; t < threads + thread_count; t++)
    if (t->state == POLLING && t->awaited == what) return 1;
  return 0;
}

/* Called by what a spin loop may consist of, so that the thread which it waits for gets to run. */
void sim_poll(void) {
  if (++sim_thread->polls % POLLS_A_TURN == 0) sim_await(0);
}

static void run_thread(void) {
  sim_launch.kernel();
  Thread *self = sim_thread;
  Warp *warp = &warps[self->warp];
  suspend(EXITED);
  self->line = idle_rounds = 0;
  warp->alive &= ~(1u << self->lane);
  if (!--alive) {
    for (BlockHook *hook = __start_block_end; hook < __stop_block_end; hook++) (*hook)();
    end_block();
  }
  EACH_LANE(lane, warp->meeting)
    if (warp->meeting >> lane & 1) try_collective(self - self->lane + lane);
  for (u32 i = 0; i < BARRIERS; i++) try_barrier(&barriers[i]);
  reschedule();
}

static void run_block(u8 *stacks, u64 stack_size) {
  u32 *extent = sim_launch.block;
  memset(warps, 0, warp_count * sizeof *warps);
  memset(barriers, 0, sizeof barriers);
  alive = thread_count, idle_rounds = 0, sim_fuel = BRANCHES_A_BLOCK;
  for (u32 i = 0; i < thread_count; i++) {
    /* Six saved registers, the address to go to, and a slot that aligns the stack as a call would. */
    void **top = (void **)(stacks + (i + 1) * stack_size) - 8;
    top[6] = run_thread;
    threads[i] = (Thread){{i % extent[0], i / extent[0] % extent[1], i / extent[0] / extent[1]}, i % 32, i / 32, .stack = top};
    warps[i / 32].alive = warps[i / 32].runnable |= 1u << i % 32;
  }
  for (BlockHook *hook = __start_block_start; hook < __stop_block_start; hook++) (*hook)();
  sim_thread = next_thread(sim_launch.reverse ? warp_count - 1 : 0);
  switch_stack(&launcher_stack, sim_thread->stack);
}

/* Returns whether the launch failed. `sim_message` and `sim_line` then say why and where. */
int sim_run(const Launch *launch) {
  sim_launch = *launch;
  thread_count = launch->block[0] * launch->block[1] * launch->block[2];
  warp_count = (thread_count + 31) / 32;
  /* An odd number of cache lines, so that one register of all threads does not fall in one cache set. */
  u64 stack_size = (launch->stack_size | 4095) + 1 + 5 * 64, size = stack_size * thread_count;
  u8 *stacks = mmap(0, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  sprintf(sim_message, stacks == MAP_FAILED ? "There is no memory for the threads' stacks." : "");
  u64 columns = launch->grid[0], rows = launch->grid[1];
  for (u64 i = 0; i < columns * rows * launch->grid[2] && !*sim_message; i++) {
    sim_block[0] = i % columns, sim_block[1] = i / columns % rows, sim_block[2] = i / columns / rows;
    run_block(stacks, stack_size);
  }
  munmap(stacks, size);
  forget_allowed();
  return *sim_message != 0;
}
