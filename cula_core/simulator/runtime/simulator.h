/* What translated kernels and the runtime share. A function named sim_* may fail or switch threads. */
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long u64;
typedef unsigned __int128 u128;
typedef signed char s8;
typedef short s16;
typedef int s32;
typedef long s64;
typedef __int128 s128;
typedef float f32;
typedef double f64;

typedef union { u32 u32; s32 s32; f32 f32; u16 u16; s16 s16; u8 u8; s8 s8; } R32;
typedef union { u64 u64; s64 s64; f64 f64; u32 u32; s32 s32; f32 f32; u16 u16; s16 s16; u8 u8; s8 s8; } R64;

void *memset(void *, int, u64);
void *memcpy(void *, const void *, u64);

/* numbers.c */
typedef enum { F16, BF16, TF32, E4M3, E5M2, E2M3, E3M2, E2M1, UE8M0, F32, F64, U16, U32, S32, U64, S64 } Format;
typedef enum { RN, RM, RP, RZ, RNA } Rounding;
enum { SATFINITE = 1, FTZ = 2 };
enum { ADD = 1, MIN, MAX, AND, OR, XOR, INC, DEC, EXCH, NAN_ = 16, XORSIGN_ = 32, ABS_ = 64 };
typedef struct { u32 operation; Format format; } Reduction;

f64 decode(u32 bits, Format);
u32 encode(f64, Format, Rounding, u32 flags);
u32 round_to_bf16(f32);
f64 sticky_double(s128);
void set_rounding(Rounding);
f32 flush(f32);
f64 flush_in(f64, Format);
f64 saturate(f64);
f64 relu(f64);
f64 extreme(f64, f64, u32 options);
void reduce(void *target, const void *source, u32 size, Reduction, int flushes);
u32 lop3(u32, u32, u32, u32 table);
u32 permute(u32, u32, u32 selector);
u64 reverse_bits(u64);
u32 nth_set_bit(u32 mask, u32 base, s32 offset);
u64 extract_field(u64, u32 start, u32 length, int is_signed);
u64 insert_field(u64 field, u64 into, u32 start, u32 length);

/* scheduler.c */
typedef struct {
  void (*kernel)(void);
  u8 *parameters;
  u32 grid[3], block[3], parameter_size, shared_end, dynamic_shared, stack_size, processors, reverse;
} Launch;

/* Gets each lane's array of words, and the mask of the lanes that take part. */
typedef void Collective(u32 **lanes, u32 members);

typedef struct {
  u32 index[3], lane, warp, local_size, barrier_total;
  u8 *local;
  /* The rest is the scheduler's. */
  void *stack;
  enum { RUNNABLE, AT_COLLECTIVE, AT_BARRIER, POLLING, EXITED } state;
  Collective *collective;
  const void *awaited;
  u64 mask;
  u32 line, polls, barrier_votes;
} Thread;

#define ALIGNED 0x1ffffffffull
#define MAX_THREADS 1024
#define EACH_LANE(lane, mask) for (u32 rest_ = (mask), lane; rest_ && (lane = __builtin_ctz(rest_), 1); rest_ &= rest_ - 1)

extern Launch sim_launch;
extern Thread *sim_thread;
extern u32 sim_block[3], sim_line, sim_fuel;
extern u64 sim_clock;

_Noreturn void sim_fail(const char *format, ...) __attribute__((format(printf, 1, 2)));
void sim_collective(Collective *, u32 *words, u64 mask);
u32 sim_barrier(u32 index, u32 count, int waits, u32 vote);
void sim_poll(void);
/* Sleeps until `wake(what)`, or until no thread can run. */
void sim_await(const void *what);
void wake(const void *what);
int is_awaited(const void *what);

/* A file that keeps state for a block names its hooks with these. Idle hooks say whether they did anything. */
#define HOOK(section_name, type, function) static type __attribute__((used, section(section_name))) hook_##function = function
typedef void (*BlockHook)(void);
typedef int (*IdleHook)(void);
#define AT_BLOCK_START(function) HOOK("block_start", BlockHook, function)
#define AT_BLOCK_END(function) HOOK("block_end", BlockHook, function)
#define WHEN_IDLE(function) HOOK("when_idle", IdleHook, function)

/* memory.c. Each of these gives a host pointer to `size` bytes of a state space, or fails. */
extern u8 sim_shared_window[];
void *sim_shared(u64 address, u64 size, u32 alignment);
void *sim_global(u64 address, u64 size, u32 alignment);
void *sim_local(u64 address, u64 size, u32 alignment);
void *sim_param(u64 address, u64 size, u32 alignment);
void *sim_generic(u64 address, u64 size, u32 alignment);
void sim_allow(void *start, u64 size);
void forget_allowed(void);

/* mbarrier.c */
void sim_mbarrier_init(void *barrier, u32 count);
u32 sim_mbarrier_update(void *barrier, s32 arrivals, s32 transactions);
u32 sim_mbarrier_wait(void *barrier, u32 parity);

/* async_copy.c */
typedef struct Copy {
  void (*land)(const struct Copy *);
  void *target, *barrier;
  const void *source;
  u32 size, read, group, line;
  Reduction reduction;
  s32 words[5];
  Thread *thread;
} Copy;

/* Holds a copy back until its mbarrier is waited for, or, if it has none, its bulk group. */
void defer(Copy);
void sim_copy_async(void *target, u64 source, u32 size, u32 read);
void sim_copy_bulk(void *target, const void *source, u32 size, Reduction, void *barrier);
void sim_store_async(void *target, const u32 *words, u32 size, void *barrier);
void sim_commit(int bulk);
void sim_wait_group(int bulk, u32 pending);
void sim_arrive_after_copies(void *barrier, int increments);

/* tensor_copy.c. The fields have the names and the codes of `tensormap.replace`, so `rank` is one too small. */
typedef struct {
  u64 global_address, global_stride[4];
  u32 global_dim[5], box_dim[5], element_stride[5], mark, rank, elemtype, swizzle_mode, fill_mode;
} TensorMap;

TensorMap *sim_tensor_map(void *);
void sim_copy_tensor(u32 shared, u64 map, u32 rank, const s32 *corner, u32 operation, void *barrier);

/* tensor_memory.c. `shape` is the instruction descriptor. A copy uses `d` and `a`. */
typedef struct { u32 d; u64 a, b; u32 shape, accumulates, tf32, a_in_tmem, disabled[4]; } Product;

void sim_tcgen05_start(Product, int copies);
void sim_tcgen05_collect(u32 buffer, u64 b, int reads, int keeps);
void sim_tcgen05_commit(void *barrier);
u32 *sim_tcgen05_cell(u32 address, u32 column);
