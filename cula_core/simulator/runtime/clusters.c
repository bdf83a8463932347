/* Runs a launch's clusters one after another. One that waits for a flag in global memory is parked, so that others
 * can run: as many as the card would hold at once. */
#include <stdlib.h>
#include <sys/mman.h>

#include "machine.h"

enum { BRANCHES_A_TURN = 1 << 16, FLAGS_WATCHED = 8 };

/* The stacks of one cluster's threads. */
typedef struct Room { struct Room *next; u8 *stacks; int is_taken; } Room;

/* `saved` holds all that is PER_CLUSTER, and then each block's shared memory. */
typedef struct Parked {
  struct Parked *next;
  u32 flag_count;
  struct { const void *address; u32 value; } flags[FLAGS_WATCHED];
  u8 saved[];
} Parked;

extern u8 __start_launch_state[], __stop_launch_state[], __start_cluster_state[], __stop_cluster_state[];

Launch sim_launch;
u32 sim_fuel, sim_blocks, block_size, thread_count;
u64 cluster_count;
static u64 stack_size;
static void *launcher_stack;
static enum { LEFT, PAUSED, YIELDED } outcome;

/* `sim_progress` grows whenever a cluster starts or ends. */
PER_LAUNCH u64 sim_progress;
PER_LAUNCH u32 parked_count;
PER_LAUNCH static u64 started;
PER_LAUNCH static u8 *is_parked, knows_processor;
PER_LAUNCH static Parked *parked;
PER_LAUNCH static Room *rooms;

PER_CLUSTER u32 this_cluster;
PER_CLUSTER static Room *room;
PER_CLUSTER static Parked *seat;

static u64 volume(const u32 *extents) { return (u64)extents[0] * extents[1] * extents[2]; }

void unravel(u64 index, const u32 *extents, u32 *out) {
  for (int axis = 0; axis < 3; index /= extents[axis++]) out[axis] = index % extents[axis];
}

void locate_block(u32 cluster, u32 rank, u32 index[3]) {
  const u32 *grid = sim_launch.grid, *shape = sim_launch.cluster;
  u32 extents[3] = {grid[0] / shape[0], grid[1] / shape[1], grid[2] / shape[2]}, within[3];
  unravel(sim_launch.reverse ? cluster_count - 1 - cluster : cluster, extents, index);
  unravel(rank, shape, within);
  for (int axis = 0; axis < 3; axis++) index[axis] = index[axis] * shape[axis] + within[axis];
}

int has_ended(u32 cluster) { return cluster != this_cluster && !(parked && is_parked[cluster]); }

static u32 processor_of(u32 cluster, u32 rank) { return ((u64)cluster * sim_blocks + rank) % sim_launch.processors; }

u32 sim_processor(void) {
  knows_processor = 1;
  return processor_of(this_cluster, sim_thread->rank);
}

int has_made_room(u32 cluster, u32 rank) {
  return knows_processor && sim_launch.residents * sim_blocks <= sim_launch.processors && has_ended(cluster) &&
         processor_of(cluster, rank) == processor_of(this_cluster, sim_thread->rank);
}

/* It succeeds while any cluster is left. The response is the first block's index, and then whether it succeeded. */
void sim_cancel_cluster(void *response, void *barrier, int multicast) {
  u32 words[4] = {~0u, ~0u, ~0u, started < cluster_count};
  if (words[3]) locate_block(started++, 0, words), sim_progress++;
  EACH_LANE(rank, multicast ? (1u << sim_blocks) - 1 : 1u << sim_thread->rank)
    write_async(in_block(response, rank), words, 16, (Reduction){}, in_block(barrier, rank), ASYNC_PROXY);
}

void leave_cluster(void) {
  void *abandoned;
  outcome = LEFT;
  switch_stack(&abandoned, launcher_stack);
  __builtin_unreachable();
}

void pause_cluster(void) { outcome = PAUSED, switch_stack(&SELF->stack, launcher_stack); }

int is_card_full(void) { return started < cluster_count && parked_count + 1 >= sim_launch.residents; }

void yield_cluster(void) {
  if (parked || (started < cluster_count && !is_card_full())) outcome = YIELDED, switch_stack(&SELF->stack, launcher_stack);
}

static u64 state_size(void) { return __stop_cluster_state - __start_cluster_state; }
static u8 *saved_shared(Parked *cluster, u32 rank) { return cluster->saved + state_size() + rank * sim_launch.shared_end; }

static void watch_flags(void) {
  seat->flag_count = 0;
  EVERY_THREAD(t) {
    int is_new = t->state == POLLING && !t->awaited && t->polled && !is_shared(t->polled);
    for (u32 i = 0; i < seat->flag_count; i++) is_new &= seat->flags[i].address != t->polled;
    if (!is_new || seat->flag_count == FLAGS_WATCHED) continue;
    seat->flags[seat->flag_count].address = t->polled, seat->flags[seat->flag_count++].value = t->polled_value;
  }
}

static void park(void) {
  seat = seat ?: allocate(&cluster_arena, sizeof *seat + state_size() + sim_blocks * sim_launch.shared_end);
  is_parked = is_parked ?: calloc(cluster_count, 1);
  watch_flags();
  memcpy(seat->saved, __start_cluster_state, state_size());
  for (u32 rank = 0; rank < sim_blocks; rank++) memcpy(saved_shared(seat, rank), in_block(sim_shared_window, rank), sim_launch.shared_end);
  Parked **end = &parked;
  while (*end) end = &(*end)->next;
  *end = seat, seat->next = 0, is_parked[this_cluster] = 1, parked_count++;
  memset(__start_cluster_state, 0, state_size());
}

static void unpark(Parked **link) {
  Parked *cluster = *link;
  memcpy(__start_cluster_state, cluster->saved, state_size());
  for (u32 rank = 0; rank < sim_blocks; rank++) memcpy(in_block(sim_shared_window, rank), saved_shared(cluster, rank), sim_launch.shared_end);
  *link = cluster->next, is_parked[this_cluster] = 0, parked_count--;
}

static Parked **first_with_news(void) {
  for (Parked **link = &parked; *link; link = &(*link)->next)
    for (u32 i = 0; i < (*link)->flag_count; i++)
      if (word_at((*link)->flags[i].address) != (*link)->flags[i].value) return link;
  return 0;
}

static Room *free_room(void) {
  for (Room *each = rooms; each; each = each->next)
    if (!each->is_taken) return each;
  u8 *stacks = mmap(0, thread_count * stack_size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (stacks == MAP_FAILED) return 0;
  Room *made = allocate(&launch_arena, sizeof *made);
  *made = (Room){rooms, stacks};
  return rooms = made;
}

static void start_cluster(void) {
  room = free_room(), room->is_taken = 1;
  this_cluster = started++, sim_progress++;
  start_threads(room->stacks, stack_size);
  start_clocks();
  RUN_HOOKS(cluster_start);
}

static void end_cluster(void) {
  if (room) room->is_taken = 0, sim_progress++;
  end_clocks();
  empty_arena(&cluster_arena);
  memset(__start_cluster_state, 0, state_size());
}

/* Returns whether any is left. After a yield a new one comes first, or each arrival at a counter would wake all that wait. */
static int choose_cluster(void) {
  int has_room = started < cluster_count && parked_count < sim_launch.residents && free_room();
  Parked **ready = has_room && outcome == YIELDED ? 0 : first_with_news();
  if (!ready && has_room) start_cluster();
  else if (parked) unpark(ready ?: &parked);
  return running_blocks > 0;
}

/* A launch is `sim_start`, then `sim_continue` for as long as it returns 1, then `sim_finish`. */
int sim_start(const Launch *launch) {
  memset(__start_launch_state, 0, __stop_launch_state - __start_launch_state);
  sim_launch = *launch;
  sim_blocks = volume(launch->cluster), block_size = (volume(launch->block) + 31) / 32 * 32;
  thread_count = sim_blocks * block_size, cluster_count = volume(launch->grid) / sim_blocks;
  /* An odd number of cache lines, so that one register of all threads does not fall in one cache set. */
  stack_size = (launch->stack_size | 4095) + 1 + 5 * 64;
  return free_room() != 0;
}

/* Runs for a while. With `overdue`, it only reports where the cluster has got to. */
int sim_continue(int overdue) {
  if (!running_blocks && !choose_cluster()) return 0;
  if (overdue && outcome != LEFT) {
    report(TIME_LIMIT, 0, "%s is at @%u", name_of(SELF->agent), outcome == PAUSED ? sim_line : SELF->line ?: sim_line);
    return 0;
  }
  sim_fuel = BRANCHES_A_TURN;
  switch_stack(&launcher_stack, SELF->stack);
  if (outcome == YIELDED) park();
  else if (outcome == LEFT && !running_blocks) end_cluster();
  else return outcome == PAUSED;
  return 1;
}

void sim_finish(void) {
  for (end_cluster(); parked; end_cluster()) unpark(&parked);
  for (Room *each = rooms; each; each = each->next) munmap(each->stacks, thread_count * stack_size);
  forget_flags();
  free(is_parked);
  empty_arena(&launch_arena), free_spare_chunks();
  outcome = LEFT;
}
