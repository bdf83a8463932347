/* What the files of the runtime share, and kernels do not see: the cluster that runs, and the order of its events. */
#pragma once

#include "simulator.h"

/* An address in the cluster's shared memory has its block's rank above the lowest `RANK_SHIFT` bits. */
enum { MAX_BLOCKS = 16, MAX_THREADS = 1024, RANK_SHIFT = 24, SHARED_START = 1024, SHARED_CAPACITY = 256 << 10 };
enum { LANES = 128, COLUMNS = 512 };

/* report.c. findings.py names these in the same order. Those from OUT_OF_BOUNDS on end the launch. */
typedef enum {
  RACE, PROXY_FENCE, REUSE, EARLY_READ, UNINITIALISED, EARLY_EXIT, OUT_OF_BOUNDS, DEADLOCK, MISUSE, TIME_LIMIT, NOT_MODELLED,
} Finding;

/* Whether this kind is looked for, and not yet reported between the instruction that runs and that at `other`. */
int is_news(Finding, u32 other);
void report(Finding, u32 other, const char *format, ...) __attribute__((format(printf, 3, 4)));
_Noreturn void fail(Finding, const char *format, ...) __attribute__((format(printf, 2, 3)));
/* Text such as "thread 3 of block (0, 1, 0)", which lasts for a few calls. */
const char *name_of(u32 agent);

/* clocks.c. An agent is a thread, one of a warp's queues of asynchronous work, or an mbarrier, which stands for the
 * copies that report to it. Each counts its own time. A clock holds, for each agent, the time up to which its
 * accesses are known to be over, and then a second time: for most agents that up to which a proxy fence has followed
 * them, and for a TENSOR_CORE queue that up to which they are known to have been issued. */
typedef struct Clock {
  u32 references;
  u64 serial, merged;
  struct Clock *next;
  _Alignas(32) u32 times[];
} Clock;

typedef enum { TENSOR_CORE, TMEM_LOADS, TMEM_STORES, BULK_COPIES, QUEUES } Queue;
enum { MBARRIER_AGENTS = 128, GROUPS_KEPT = 64 };

/* The times of a queue at its latest commits. */
typedef struct { u32 count, times[GROUPS_KEPT]; } Groups;

typedef struct {
  u32 alive, runnable, meeting, *words[32];
  /* Every lane knows of the others' accesses up to `synchronised`. With `diverged`, their clocks may differ. */
  u32 synchronised, latest, diverged;
} Warp;

typedef struct {
  Identity is;
  void *stack;
  enum { RUNNABLE, AT_COLLECTIVE, AT_BARRIER, AT_WGMMA, POLLING, EXITED } state;
  Collective *collective;
  const void *awaited, *polled;
  u64 mask, acquired;
  u32 agent, line, polls, polled_value, barrier_votes, failed_waits, cluster_phase;
  Warp *warp;
  Clock *clock;
  /* Its own time, and the times of its own and of its warp's accesses that it has put a proxy fence after. */
  u32 time, fenced, warp_fenced, has_fenced;
} Thread;

/* The threads of all blocks, by their agents' numbers. Each block has `block_size` places, a multiple of 32. */
extern Thread threads[];
extern u32 block_size, agents, alive[MAX_BLOCKS], ticks[];
#define SELF ((Thread *)sim_thread)
#define EACH_THREAD(t, rank) for (Thread *t = threads + (rank) * block_size, *end_ = t + block_size; t < end_; t++)
#define EVERY_THREAD(t) for (Thread *t = threads; t < threads + sim_blocks * block_size; t++)

static inline u32 time_of(const Thread *t) { return t->time > t->warp->synchronised ? t->time : t->warp->synchronised + 1; }
static inline u32 queue_of(const Thread *t, Queue queue) { return sim_blocks * block_size + t->agent / 32 * QUEUES + queue; }
u32 mbarrier_agent(u32 rank, u32 index);

/* With no hazard to look for, every clock is null, and these do nothing. A thread's clock never changes in place. */
void start_clocks(void);
Clock *copy_clock(const Clock *);
void drop(Clock **);
/* Adds all that the thread knows, and has done so far, to `*clock`, which it makes if need be. */
void publish(Thread *, Clock **);
void note(Clock **, u32 agent, u32 time);
void acquire(Thread *, const Clock *);
/* `acquire`, of a clock that the thread has published to and that will not change again. */
void adopt(Thread *, Clock *);
/* Tells the thread that the agent's accesses up to `time` are over. `learn_together` tells its whole warp. */
void learn(Thread *, u32 agent, u32 time);
void learn_together(Thread *, u32 agent, u32 time);
void join_lanes(Thread *first, u32 members);
void keep_least(Clock *, const Clock *);
void close_group(Groups *, u32 time);
u32 finished_time(const Groups *, u32 pending);

/* shadow.c. An actor is who makes an access, with what it knows. `group` is the first of 32 agents. */
enum { ASYNC = 4, ASYNC_PROXY = 8, PIPELINED = 16, SAME_VALUE = 32 };
#define PENDING (~0u)
typedef struct {
  Clock *clock;
  u32 group, lanes, time, flags;
  u32 follows, synchronised; /* it is after all accesses of the lanes `follows`, and after its group's up to this time */
} Actor;

Actor thread_actor(void);
/* Work that the thread starts now, and that is over when `agent` is known to reach the actor's time. Drop its clock. */
Actor async_actor(Thread *, u32 agent, u32 flags);
void touch(const Actor *, const void *shared, u32 size, u32 mode);
void touch_tmem(const Actor *, u32 rank, u32 first_lane, u32 lanes, u32 column, u32 columns, u32 mode);
void check_written(const void *shared);
/* Gives the thread's PENDING write its agent and time. */
void settle(const void *shared, u32 size, u32 agent, u32 time);
/* Notes that the actor needs that block to be running still. */
void visit(const Actor *, u32 rank);
/* `known` is all that the threads of the block that exits know. */
void check_visitors(const Clock *known);

static inline u64 shared_address(const void *pointer) { return (const u8 *)pointer - sim_shared_window; }
static inline int is_shared(const void *pointer) { return shared_address(pointer) < MAX_BLOCKS << RANK_SHIFT; }
static inline u32 rank_of(const void *shared) { return shared_address(shared) >> RANK_SHIFT; }
static inline u32 offset_of(const void *shared) { return shared_address(shared) & ((1 << RANK_SHIFT) - 1); }

/* scheduler.c */
void suspend(int state, const void *awaited);
void resume(Thread *);
void reschedule(void);
/* Resumes the threads that are suspended in `state` for `what`. */
void wake(int state, const void *what);
void warp_meet(u32 **lanes, u32 members);
_Noreturn void leave_cluster(void);

/* A file that keeps state names its hooks with these. The last two run in the thread that has just exited. */
typedef void (*Hook)(void);
#define HOOK(section_name, function) static Hook __attribute__((used, section(section_name))) hook_##function = function
#define AT_CLUSTER_START(function) HOOK("cluster_start", function)
#define AT_THREAD_END(function) HOOK("thread_end", function)
#define AT_BLOCK_END(function) HOOK("block_end", function)

/* memory.c */
/* The same place in the shared memory of the block `rank`. */
void *in_block(const void *shared, u32 rank);

/* mbarrier.c */
u32 agent_of(void *barrier);
/* Work by `actor`, which the thread started, arrives or brings its bytes. */
void complete_on(void *barrier, const Actor *, u32 arrivals, u32 bytes);
const char *state_of(const void *barrier);

/* async_copy.c */
Actor bulk_group_actor(void);
void write_async(void *target, const void *values, u32 size, Reduction, void *barrier, u32 flags);

/* matrix.c. An operand of an MMA is 32 bytes deep, and is unpacked to floats as `[depth][MAX_ROWS]`. */
enum { MAX_DEPTH = 64, MAX_ROWS = 256 };
typedef f32 Panel[MAX_DEPTH][MAX_ROWS];
/* `count` elements fill 16 bytes, and start every `bits` bits. `shift` bits of padding lie below each. */
typedef struct { Input type; u32 count, bits, shift; } Packing;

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
