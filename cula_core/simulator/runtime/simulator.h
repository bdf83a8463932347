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
typedef union { u128 u128; } R128;

void *memset(void *, int, u64);
void *memcpy(void *, const void *, u64);

/* numbers.c */
typedef enum { F16, BF16, TF32, E4M3, E5M2, E2M3, E3M2, E2M1, UE8M0, F32, F64, U16, U32, S32, U64, S64 } Format;
typedef enum { RN, RM, RP, RZ } Rounding;
enum { SATFINITE = 1, FTZ = 2 };
enum { ADD = 1, MIN, MAX, AND, OR, XOR, INC, DEC, EXCH, NAN_ = 16, XORSIGN_ = 32, ABS_ = 64 };
typedef struct { u32 operation; Format format; } Reduction;

f64 decode(u32 bits, Format);
u32 encode(f64, Format, Rounding, u32 flags);
f64 round_by_noise(f64, u32 noise, Format);
u32 round_to_bf16(f32);
f64 sticky_double(s128);
f64 sticky_fma(f64, f64, f64);
void set_rounding(Rounding);
u32 round_to_tf32(f32, u32 flags);
f32 canonical(f32);
f32 flush(f32);
f32 flush_result(f32);
f32 multiply_flushed(f32, f32);
f32 divide_flushed(f32, f32);
f32 fma_flushed(f32, f32, f32);
f32 divisor(f32);
f64 reduced_angle(f32);
f64 upper_word(f64);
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

/* report.c. In a message, `@n` stands for the instruction at line n of the PTX. */
_Noreturn void sim_fail(const char *format, ...) __attribute__((format(printf, 1, 2)));
u32 sim_print(const char *format, const u8 *arguments);

/* scheduler.c */
typedef struct {
  void (*kernel)(void);
  u8 *parameters;
  const u32 *places; /* for each line of the PTX, a number that the lines from one source line share */
  const u32 *waived; /* for each line of the PTX, a bit for each kind of hazard that is not reported there */
  u32 grid[3], block[3], cluster[3], parameter_size, shared_end, dynamic_shared, stack_size, processors, reverse;
  u32 registers; /* those that a thread starts with, or 0 if setmaxnreg has no effect */
  u32 residents; /* the clusters that the card holds at once */
  u32 checked; /* a bit for each kind of hazard to look for */
  enum { FIRST_RUN, ON_NOISE, ON_ZEROS } replays; /* what shared memory starts as; a replay prints nothing */
} Launch;

/* Gets each lane's array of words, and the mask of the lanes that take part. */
typedef void Collective(u32 **lanes, u32 members);

/* What a kernel may ask about the thread that runs it. `base` is the address of its block's shared memory. */
typedef struct {
  u32 index[3], block[3], in_cluster[3], rank, base, lane, warp, local_size, barrier_total;
  u32 issued, arrived; /* its latest wgmma, and the latest wgmma or tcgen05.ld that it knows to be over */
  u8 *local;
} Identity;

#define ALIGNED 0x1ffffffffull
#define EACH_LANE(lane, mask) for (u32 rest_ = (mask), lane; rest_ && (lane = __builtin_ctz(rest_), 1); rest_ &= rest_ - 1)

extern Launch sim_launch;
extern Identity *sim_thread;
extern u32 sim_line, sim_fuel, sim_blocks;
extern u64 sim_clock;

void sim_collective(Collective *, u32 *words, u64 mask);
void sim_poll(const void *flag);
void sim_refuel(void);

/* clusters.c */
u32 sim_processor(void);
void sim_cancel_cluster(void *response, void *barrier, int multicast);

/* The bits of an access's `mode`, and of a fence's or a barrier's `order`. shadow.h has the others. */
enum {
  READ = 0, WRITE = 1, STRONG = 2, SCOPE_CTA = 0, SCOPE_CLUSTER = 4, SCOPE_GPU = 8,
  OBSERVES = 16, /* a strong access whose result is used */
  UPDATES = 1 << 12, ACQUIRES = 1 << 13, RELEASES = 1 << 14,
};

/* barrier.c */
u32 sim_barrier(u32 index, u32 count, int waits, int aligned, u32 vote);
void sim_warp_barrier(u32 mask);
void sim_cluster_arrive(u32 order, int aligned);
void sim_cluster_wait(int aligned);

/* registers.c */
void sim_set_registers(u32 count, int increases);

/* memory.c. Each of these gives a host pointer to `size` bytes of a state space, or fails. */
extern u8 sim_shared_window[];
void *sim_shared(u64 address, u64 size, u32 alignment);
void *sim_cluster(u64 address, u64 size, u32 alignment);
void *sim_global(u64 address, u64 size, u32 alignment);
void *sim_local(u64 address, u64 size, u32 alignment);
void *sim_param(u64 address, u64 size, u32 alignment);
void *sim_generic(u64 address, u64 size, u32 alignment);
void sim_allow(void *start, u64 size);

/* fences.c. `proxies` has a bit for each kind of memory that the fence hands to the async proxy. */
enum { FENCE_SHARED = 1, FENCE_GLOBAL = 2, FENCE_MAPS = 4 };
void sim_fence(u32 order);
void sim_fence_proxy(u32 proxies);
void sim_tcgen05_fence(int is_before);

/* flags.c. Call it just before a relaxed, volatile, acquiring, releasing or atomic access. */
void sim_strong(const void *, u32 size, u32 mode);

/* shadow.c. These note a weak access by the thread, or by its warp together. */
void *sim_access(void *, u32 size, u32 mode);
void sim_read_noncoherent(void *, u32 size);
void *sim_warp_access(void *, u32 size, u32 mode);
void sim_store(void *, const void *values, u32 size);

/* map_fences.c */
void sim_publish_map(void *target, const void *source);
void sim_acquire_map(const void *map);

/* mbarrier.c */
void sim_mbarrier_init(void *barrier, u32 count);
void sim_fence_mbarrier_init(void);
u32 sim_mbarrier_arrive(void *barrier, s32 arrivals, s32 transactions, int drops, u32 order);
u32 sim_mbarrier_wait(void *barrier, u32 parity, u32 order);

/* async_copy.c. A bulk copy with no `barrier` belongs to a bulk group, and a `multicast` of 0 is none. */
void sim_copy_async(void *target, u64 source, u32 size, u32 read);
void sim_copy_bulk(void *target, const void *source, u32 size, Reduction, void *barrier, u32 multicast);
void sim_store_async(void *target, const void *values, u32 size, Reduction, void *barrier);
void sim_commit(int bulk);
void sim_wait_group(u32 pending);
void sim_wait_bulk_group(u32 pending, int only_reads);
void sim_arrive_after_copies(void *barrier, int increments);

/* tensor_copy.c. With `gathers`, `corner` is a column and four rows. `pair` is `.cta_group::2`. */
typedef struct {
  u32 shared;
  u64 map;
  u32 rank, gathers, operation, multicast, pair;
  void *barrier;
  s32 corner[5];
} TensorCopy;

typedef enum {
  GLOBAL_ADDRESS, GLOBAL_STRIDE, GLOBAL_DIM, BOX_DIM, ELEMENT_STRIDE, RANK, ELEMTYPE, INTERLEAVE_LAYOUT, SWIZZLE_MODE,
  SWIZZLE_ATOMICITY, FILL_MODE,
} MapField;

void sim_copy_tensor(const TensorCopy *);
void replace_field(void *map, MapField, u32 axis, u64 value);

/* wgmma.c. `d` holds indices into `registers`, and into `in_flight`, which says what wgmma last wrote each. */
typedef enum { IN_F16, IN_BF16, IN_TF32, IN_E4M3, IN_E5M2, IN_E2M3, IN_E3M2, IN_E2M1, IN_U8, IN_S8 } Input;
typedef struct {
  R32 *registers;
  u32 *in_flight;
  const u32 *d;
  u32 columns;
  Input a_type, b_type;
  Format d_type;
  u32 saturates, accumulates, negate_a, negate_b, transpose_a, transpose_b, a_in_registers;
  u64 a, b;
  u32 fragment[4];
} Wgmma;

void sim_wgmma(const Wgmma *);
void sim_wgmma_early(u32 ticket);
void sim_wgmma_overwritten(u32 ticket);

/* tensor_memory.c */
typedef enum { SHAPE_32X32B, SHAPE_16X64B, SHAPE_16X128B, SHAPE_16X256B, SHAPE_16X32BX2 } Shape;
void sim_tcgen05_load(u32 address, Shape, u32 packed, u32 split, u32 count, R32 *registers, u32 *in_flight,
                      const u32 *indices);
void sim_tcgen05_used(u32 ticket);
void sim_tcgen05_store(u32 address, Shape, u32 packed, u32 split, u32 count, u32 *values);

/* tensor_core.c. `shape` is the instruction descriptor, and `block` the number of elements that share a scale. */
typedef enum { KIND_F16, KIND_TF32, KIND_F8F6F4, KIND_I8, KIND_MXF8F6F4, KIND_MXF4, KIND_MXF4NVF4 } Kind;
typedef struct {
  Kind kind;
  u32 blocks, stationary, a_in_tmem, d, shape, accumulates, d_shift, block, a_scales, b_scales, disabled[8];
  u64 a, b, zero_columns;
} Product;

void sim_tcgen05_multiply(const Product *);
void sim_tcgen05_copy(u32 target, u64 source, u32 blocks, u32 rows, u32 bytes, u32 spread, u32 bits);
void sim_tcgen05_collect(u32 buffer, u64 matrix, int reads, int keeps);
void sim_tcgen05_commit(void *barrier, u32 multicast);
