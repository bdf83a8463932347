/* What the files of the runtime share, and kernels do not see: the cluster that runs, and the order of its events. */
#pragma once

#include "simulator.h"

/* An address in the cluster's shared memory has its block's rank above the lowest `RANK_SHIFT` bits. */
enum { MAX_BLOCKS = 16, MAX_THREADS = 1024, RANK_SHIFT = 24, SHARED_START = 1024, SHARED_CAPACITY = 256 << 10 };
enum { LANES = 128, COLUMNS = 512 };

/* State that starts as zeros, with each launch or with each cluster. A cluster that waits for another is put aside
 * with its own. What is large comes from `allocate`, and lasts as long. */
#define PER_LAUNCH __attribute__((section("launch_state")))
#define PER_CLUSTER __attribute__((section("cluster_state")))

/* arena.c. The memory is zeroed. */
typedef struct { struct Chunk *chunks; u8 *next, *end; } Arena;
extern Arena launch_arena, cluster_arena;
void *allocate(Arena *, u64 size);
void empty_arena(Arena *);
void free_spare_chunks(void);

/* report.c. findings.py names these in the same order. A read of what nothing has written is only a suspect. */
typedef enum {
  RACE, PROXY_FENCE, REUSE, EARLY_READ, UNINITIALISED, EARLY_EXIT, SCOPE, BARRIER, MISUSE,
  SUSPECT_READ, OUT_OF_BOUNDS, DEADLOCK, TIME_LIMIT, NOT_MODELLED,
} Finding;

/* Whether this kind is looked for, and neither waived nor yet reported, between the instruction that runs and that
 * at `other`. After `report` the launch goes on, and after `fail` it ends. */
int is_news(Finding, u32 other);
void report(Finding, u32 other, const char *format, ...) __attribute__((format(printf, 3, 4)));
_Noreturn void fail(Finding, const char *format, ...) __attribute__((format(printf, 2, 3)));
/* Text such as "thread 3 of block (0, 1, 0)", which lasts for a few calls. */
const char *name_of(u32 agent);
const char *name_in(u32 cluster, u32 agent);

/* clocks.c. An agent is a thread, one of a warp's queues of work, or an mbarrier, which stands for the copies that
 * report to it. Each counts its own time. A clock holds in each plane, for each agent of the cluster, a time up to
 * which that agent's accesses are known to be as the plane's name says. */
typedef enum {
  EXECUTED, /* issued: any barrier tells that, even a relaxed one */
  ORDERED, /* over: it takes a release and an acquire, of any scope */
  VISIBLE, /* and their scopes include both threads, as a thread's writes need */
  SHARED_FENCED, GLOBAL_FENCED, MAPS_FENCED, /* and a proxy fence has followed */
  PLANES,
} Plane;
enum { FENCES = PLANES - SHARED_FENCED, ALL_PLANES = (1 << PLANES) - 1, ONLY_EXECUTED = 1 << EXECUTED };

typedef struct Past Past;
typedef struct Clock {
  u32 references, merged_planes;
  u64 serial, merged;
  struct Clock *next_unused, *next_made;
  /* What it knows of other clusters, and what it knew at its latest fence of each kind. */
  Past *past, *fenced_pasts[FENCES];
  _Alignas(32) u32 times[];
} Clock;

/* JOINT is what the lanes do together and at once, as `ldmatrix`. TENSOR_ISSUES has the times of TENSOR_CORE, for work
 * that is known only to be in the pipeline. The last three share their times too: a copy reads its map, then its source,
 * and then writes. */
typedef enum { TENSOR_CORE, TENSOR_ISSUES, TMEM_LOADS, TMEM_STORES, JOINT, MAP_READS, BULK_READS, BULK_WRITES, QUEUES } Queue;
enum { MBARRIER_AGENTS = 128, GROUPS_KEPT = 64, SCOPES = 3 };

/* The times of a queue at its latest commits. */
typedef struct { u32 count, times[GROUPS_KEPT]; } Groups;

/* A time of a thread, one that all lanes of its warp have reached, and one of the warp's JOINT queue. */
typedef struct { u32 own, lanes, joint; } Progress;
/* All that a thread knew at one moment. */
typedef struct { Clock *clock; u32 agent; Progress done, fenced[FENCES]; } View;

typedef struct {
  u32 alive, runnable, meeting, *words[32];
  /* Every lane knows of the others' accesses up to `synchronised`. With `diverged`, their clocks may differ. */
  u32 synchronised, latest, diverged;
  Clock *common; /* see `common_clock`; null until it is asked for */
  /* A barrier that lanes missed before they exited, and their last store. */
  u32 skipped_barrier, skipped_store;
} Warp;

typedef struct {
  Identity is;
  void *stack;
  enum { RUNNABLE, AT_COLLECTIVE, AT_BARRIER, AT_WGMMA, AT_SETMAXNREG, POLLING, EXITED } state;
  u32 agent, line, time;
  Warp *warp;
  Clock *clock;
  Collective *collective;
  const void *awaited, *polled;
  u64 mask, acquired;
  u32 polls, polled_value;
  u32 polls_in_vain, has_worked; /* it asked the same again, and made no weak access between */
  u32 barrier_votes, failed_waits, cluster_phase, has_tensor_fence;
  u32 last_store; /* the line of its latest store since a barrier */
  Progress fenced[FENCES];
  /* By scope: its view at its latest releasing fence, and what an acquiring fence would give it. */
  View released[SCOPES];
  Clock *unacquired[SCOPES];
} Thread;

/* The threads of all blocks, by their agents' numbers. Each block has `block_size` places, a multiple of 32. */
extern Thread *threads;
extern u32 block_size, thread_count, agents, planes, alive[MAX_BLOCKS], *ticks;
#define SELF ((Thread *)sim_thread)
#define EACH_THREAD(t, rank) for (Thread *t = threads + (rank) * block_size, *end_ = t + block_size; t < end_; t++)
#define EVERY_THREAD(t) for (Thread *t = threads; t < threads + thread_count; t++)

static inline u32 time_of(const Thread *t) { return t->time > t->warp->synchronised ? t->time : t->warp->synchronised + 1; }
static inline u32 queue_of(const Thread *t, Queue queue) { return thread_count + t->agent / 32 * QUEUES + queue; }
static inline Thread *first_lane(Thread *t) { return t - t->is.lane; }
static inline u32 *plane_of(Clock *clock, Plane plane) { return clock->times + plane * agents; }
static inline u32 scope_of(u32 order) { return order / SCOPE_CLUSTER % 4; }
static inline void raise_to(u32 *time, u32 least) { *time = *time > least ? *time : least; }
void raise_all(u32 *restrict times, const u32 *restrict least, u32 count);
u32 mbarrier_agent(u32 rank, u32 index);
/* The first thread of the warp that a thread or a queue belongs to, counted through the cluster. */
u32 warp_start(u32 agent);
u32 rank_of_agent(u32 agent);

/* With no hazard to look for, every clock is null, and these do nothing. A clock that is shared never changes.
 * `which` has a bit for each plane. */
void start_clocks(void);
void end_clocks(void);
Clock *copy_clock(const Clock *);
Clock *share(Clock *);
void drop(Clock **);
/* Puts a copy in the place of `*clock`, for the change that `how` and `what` name. Returns it, or null if it is
 * already so changed, because another lane has just done the same. */
typedef enum { JOINING, NARROWING, LEARNING, FENCING, TENSOR_FENCING } Change;
Clock *changed(Clock **, Change how, u64 what);
/* The same for a thread's own clock. */
Clock *changed_for(Thread *, Change how, u64 what);
void join_into(Clock **, Clock *other, u32 which);
/* Later accesses of the thread are not in the view. It borrows the clock. */
View view_of(Thread *);
/* These add to a clock that is not shared, which they make if need be. */
void add_view(const View *, Clock **, u32 which);
void publish(Thread *, Clock **, u32 which);
void note(Clock **, u32 agent, u32 time, u32 which);
void acquire(Thread *, Clock *, u32 which);
/* `acquire`, of a clock that the thread has published to and that will not change again. */
void adopt(Thread *, Clock *);
/* Tells the thread, or all its warp, that the accesses of `count` agents from `agent` on are over up to `time`. */
void learn(Thread *, u32 agent, u32 count, u32 time);
void learn_together(Thread *, u32 agent, u32 time);
void join_lanes(Thread *first, u32 members);
/* What every lane of the warp has in its clock. It is borrowed. */
Clock *common_clock(Thread *);
/* A new clock of all that every lane knows. */
Clock *common_knowledge(Thread *);
void keep_least(Clock *, const Clock *);
/* Whether some lane of the thread's warp runs only after `agent` has reached `time`. */
int runs_after(Thread *, u32 agent, u32 time);
void close_group(Groups *, u32 time);
u32 finished_time(const Groups *, u32 pending);

/* past.c. A past maps clusters to the times of a clock of theirs. It never changes, and null is the empty one. */
Past *past_of(const Clock *);
Past *share_past(Past *);
void drop_past(Past **);
void merge_past(Past **into, Past *);
const u32 *times_in(const Past *, u32 cluster);

/* fences.c. These add to a clock what the thread's arrival or flag with this `order` carries: all that it releases to
 * the threads within `scope`; all but the visibility of writes, which needs no scope; and both. */
void release_within(Clock **, u32 scope, u32 order);
void signal_unseen(Clock **, u32 order);
void signal_within(Clock **, u32 scope, u32 order);
/* The thread has seen a signal that carries `clock` to those that acquire at `scope` or more. */
void receive(Clock *, u32 scope, u32 order);

/* flags.c. All that any cluster has released to the others. */
extern Past *ever_released;
void forget_flags(void);

/* shadow.c. An actor is who makes an access, with what it knows. A group is 32 agents, named by the first. */
enum { ASYNC = 32, ASYNC_PROXY = 64, PIPELINED = 128, SAME_VALUE = 1 << 15 };
#define PENDING (~0u)
typedef struct {
  Clock *clock;
  u32 group, lanes, time, flags;
  /* Beside its clock, it follows the threads of the group `home` up to `synchronised`, and all accesses of the lanes
   * `own` there and of the lanes `follows` of the group `queues`. */
  u32 home, synchronised, own, queues, follows;
} Actor;

static inline u32 agent_acting(const Actor *actor) { return actor->group + __builtin_ctz(actor->lanes); }
Actor thread_actor(void);
/* The next piece of work of one of the warp's queues, which follows what all its lanes know. */
Actor warp_actor(Queue, u32 flags);
/* Work that the thread starts now, and that is over when `agent` is known to reach the actor's time. Drop its clock. */
Actor async_actor(Thread *, u32 agent, u32 flags);
/* An access to any state space. In shared memory it lies within 16 aligned bytes, or is made of such. */
void touch(const Actor *, const void *, u32 size, u32 mode);
void touch_tmem(const Actor *, u32 rank, u32 first_lane, u32 lanes, u32 column, u32 columns, u32 mode);
/* The use of an mbarrier must follow its initialisation, which `release_init` lets a relaxed barrier tell. */
void check_written(const void *barrier);
void release_init(const void *barrier);
/* A flag, or what an atomic changes, must be known to have a value. */
void check_initialised(const Actor *, const void *shared, u32 size, u32 mode);
int is_strongly_written(const void *);
/* Gives the thread's PENDING access its agent and time. */
void settle(const void *, u32 size, u32 mode, u32 agent, u32 time);

/* map_fences.c. A copy by `actor` reads a tensor map. `barrier` is where it reports, or null. */
void use_map(const Actor *, const void *map, void *barrier);

/* exits.c. Notes that the actor needs that block to be running still. */
void visit(const Actor *, u32 rank);

static inline u64 shared_address(const void *pointer) { return (const u8 *)pointer - sim_shared_window; }
static inline int is_shared(const void *pointer) { return shared_address(pointer) < MAX_BLOCKS << RANK_SHIFT; }
static inline u32 rank_of(const void *shared) { return shared_address(shared) >> RANK_SHIFT; }
static inline u32 offset_of(const void *shared) { return shared_address(shared) & ((1 << RANK_SHIFT) - 1); }

static inline int is_global(const void *pointer) {
  return !is_shared(pointer) && (u64)((const u8 *)pointer - sim_thread->local) >= sim_thread->local_size &&
         (u64)((const u8 *)pointer - sim_launch.parameters) >= sim_launch.parameter_size;
}

/* clusters.c. A cluster's number is its turn in the launch. */
extern u32 this_cluster, parked_count;
extern u64 cluster_count;
int has_ended(u32 cluster);
/* Whether that block has ended to make room for the running one, on a multiprocessor that the kernel can name. */
int has_made_room(u32 cluster, u32 rank);
void locate_block(u32 cluster, u32 rank, u32 index[3]);
void unravel(u64 index, const u32 *extents, u32 *out);
/* Both run in a thread. The first lets the launcher look at the time, and the second lets another cluster run. */
void pause_cluster(void);
void yield_cluster(void);
int is_card_full(void);
_Noreturn void leave_cluster(void);

/* scheduler.c */
extern u32 running_blocks;
void switch_stack(void **from, void *to);
void start_threads(u8 *stacks, u64 stack_size);
void suspend(int state, const void *awaited);
void suspend_thread(Thread *, int state, const void *awaited);
void resume(Thread *);
void reschedule(void);
/* Resumes the threads that are suspended in `state` for `what`. */
void wake(int state, const void *what);

/* What a poll of this address compares. */
static inline u32 word_at(const void *flag) { return *(const u32 *)((u64)flag & ~3ul); }

/* barrier.c */
void report_skipped_barrier(void);
static inline void note_store(void) {
  if ((SELF->last_store = sim_line) == SELF->warp->skipped_store) report_skipped_barrier();
}

/* collectives.c. Completes the instructions at which lanes wait for each other. No lane of the warp can run. */
void complete_collectives(Thread *first);

/* A file names its hooks with these. Those of an end run in the thread that has just exited. */
typedef void (*Hook)(void);
#define HOOK(section_name, function) static Hook __attribute__((used, section(section_name))) hook_##function = function
#define AT_CLUSTER_START(function) HOOK("cluster_start", function)
#define AT_THREAD_END(function) HOOK("thread_end", function)
#define AT_BLOCK_END(function) HOOK("block_end", function)
#define RUN_HOOKS(name) do { \
    extern Hook __start_##name[], __stop_##name[]; \
    for (Hook *hook = __start_##name; hook < __stop_##name; hook++) (*hook)(); \
  } while (0)

/* memory.c */
/* The same place in the shared memory of the block `rank`. */
void *in_block(const void *shared, u32 rank);
/* Text such as "byte 8 of a storage of 256 bytes in global memory". */
const char *describe_global(u64 address);

/* mbarrier.c */
u32 agent_of(void *barrier);
/* The phase under way ends only after `agent` has reached `time`. */
void track_on(void *barrier, u32 agent, u32 time);
/* Work that the thread started arrives or brings its bytes. Only with `RELEASES` in `order` does that tell of more. */
void complete_on(void *barrier, u32 agent, u32 time, u32 arrivals, u32 bytes, u32 order);
const char *state_of(const void *barrier);

/* async_copy.c */
/* A time of the warp's bulk queues, which the thread's next bulk group covers. */
u32 next_bulk_time(void);
/* A copy of a bulk group, as the reader of its source. `bulk_writer` is the same as the writer of its target. */
Actor bulk_group_actor(void);
static inline Actor bulk_writer(Actor actor) { return actor.lanes <<= BULK_WRITES - BULK_READS, actor; }
/* Of a bulk copy's write. Every lane of a warp may make the same copy. */
u32 mode_of_copy(const void *target, const void *source, u32 size, u32 reduces);
void write_async(void *target, const void *values, u32 size, Reduction, void *barrier, u32 flags);

/* matrix.c. An operand of an MMA is 32 or 48 bytes deep, and is unpacked to floats as `[depth][MAX_ROWS]`. */
enum { MAX_DEPTH = 96, MAX_ROWS = 256 };
typedef f32 Panel[MAX_DEPTH][MAX_ROWS];
/* `count` elements fill 16 bytes, and start every `bits` bits. `shift` bits of padding lie below each. */
typedef struct { Input type; u32 count, bits, shift, is_48_bytes_deep; } Packing;

Packing packing_of(Input);
void unpack_words(const void *words, u32 count, Packing, f32 *out, u32 stride);
/* The 16 bytes at `byte` of a row of the K-major matrix that `descriptor` gives, in the block `rank`. */
const u8 *matrix_bytes(const Actor *, u32 rank, u64 descriptor, u32 row, u32 byte);
void read_matrix(const Actor *, u32 rank, u64 descriptor, Packing, int transposed, u32 first, u32 rows, f32 *out);
/* `sums[m][n]`, for 16 rows from `a` on and `columns` from `b` on. Both point into panels. */
void multiply_panels(const f32 *a, const f32 *b, u32 depth, u32 columns, f32 sums[16][MAX_ROWS]);
u32 add_integer(s32 addend, f32 sum, int saturates);

/* tensor_memory.c. The cell at an address of a block, after a check that `lanes` by `columns` are allocated there. */
u32 *tmem_cells(const Actor *, u32 rank, u32 address, u32 lanes, u32 columns, u32 mode);
