/* tcgen05 on one CTA, for 128 rows of K-major f16, bf16 or tf32. It follows the PTX ISA; no card has checked it.
 *
 * Copies and MMAs run in order, when a thread waits for the mbarrier that they were committed to. */
#include "simulator.h"

enum { LANES = 128, COLUMNS = 512, MAX_PENDING = 1024, BUFFERS = 4 };

typedef struct { Product product; int copies; u32 line; } Work;

static u32 cells[LANES][COLUMNS], allocated, started, finished, relinquished;
static Work queue[MAX_PENDING];
static u64 collected[BUFFERS];

static u32 *cell(u32 address, u32 lane, u32 column) {
  lane += address >> 16, column += address & 0xffff;
  if (lane >= LANES || column >= allocated) sim_fail("lane %u, column %u of tensor memory is not allocated", lane, column);
  return &cells[lane][column];
}

/* The word at `byte` of a row of the K-major matrix that a descriptor gives. */
static u32 shared_word(u64 descriptor, u32 row, u32 byte) {
  static const u32 widths[8] = {[2] = 128, [4] = 64, [6] = 32};
  u32 width = widths[descriptor >> 61], stride = (descriptor >> 32 & 0x3fff) << 4;
  if (!width || (descriptor >> 46 & 0x7f) != 1) sim_fail("only swizzled descriptors with no base offset are modelled");
  u32 address = ((descriptor & 0x3fff) << 4) + row / 8 * stride + row % 8 * width + byte;
  return *(u32 *)sim_shared(address ^ (address >> 7 & (width / 16 - 1)) << 4, 4, 4);
}

/* The 32 bytes of a row, in the format of an instruction descriptor. Returns the number of elements. */
static int elements(u64 source, int in_tmem, u32 row, u32 format, f32 *out) {
  for (int i = 0; i < 8; i++) {
    u32 word = in_tmem ? *cell(source, row, i) : shared_word(source, row, 4 * i);
    if (format == 2) out[i] = (R32){word & 0xffffe000}.f32;
    else for (int half = 0; half < 2; half++) out[2 * i + half] = decode(word >> 16 * half & 0xffff, format ? BF16 : F16);
  }
  return format == 2 ? 8 : 16;
}

static void multiply(const Product *p) {
  u32 columns = (p->shape >> 17 & 63) * 8, format = p->shape >> 7 & 7;
  if ((p->shape & ~(63u << 17)) != (8 << 24 | 1 << 4 | format << 7 | format << 10) || (format == 2) != p->tf32)
    sim_fail("the instruction descriptor %#x does not suit the kind, or is not modelled", p->shape);
  f32 a[16], b[256][16];
  for (u32 n = 0; n < columns; n++) elements(p->b, 0, n, format, b[n]);
  for (u32 m = 0; m < LANES; m++) {
    if (p->disabled[m / 32] >> m % 32 & 1) continue;
    int depth = elements(p->a, p->a_in_tmem, m, format, a);
    for (u32 n = 0; n < columns; n++) {
      R32 *d = (R32 *)cell(p->d, m, n);
      f64 sum = p->accumulates ? d->f32 : 0;
      for (int k = 0; k < depth; k++) sum += (f64)a[k] * b[n][k];
      d->f32 = sum;
    }
  }
}

static void finish(const Copy *commit) {
  for (; finished < commit->read; finished++) {
    Work *work = &queue[finished % MAX_PENDING];
    sim_line = work->line;
    if (!work->copies) multiply(&work->product);
    else for (u32 i = 0; i < LANES * 8; i++) *cell(work->product.d, i / 8, i % 8) = shared_word(work->product.a, i / 8, i % 8 * 4);
  }
  sim_mbarrier_update(commit->barrier, 1, 0);
}

void sim_tcgen05_start(Product product, int copies) {
  if (started - finished == MAX_PENDING) sim_fail("over %d operations are in flight", MAX_PENDING);
  queue[started++ % MAX_PENDING] = (Work){product, copies, sim_line};
}

void sim_tcgen05_collect(u32 buffer, u64 b, int reads, int keeps) {
  if (reads && collected[buffer] != b) sim_fail("collector buffer %u does not hold this B", buffer);
  collected[buffer] = keeps ? b : 0;
}

void sim_tcgen05_commit(void *barrier) { defer((Copy){finish, .barrier = barrier, .read = started}); }

u32 *sim_tcgen05_cell(u32 address, u32 column) {
  if (address >> 16 != sim_thread->warp % 4 * 32) sim_fail("this warp cannot reach lane %u of tensor memory", address >> 16);
  return cell(address, sim_thread->lane, column);
}

/* The words are the shared address or the tensor-memory one, and the number of columns. */
void warp_tcgen05_alloc(u32 **lanes, u32 members) {
  if (relinquished || allocated + lanes[0][1] > COLUMNS) sim_fail("this allocation would never be granted");
  *(u32 *)sim_shared(lanes[0][0], 4, 4) = allocated;
  allocated += lanes[0][1];
}

void warp_tcgen05_dealloc(u32 **lanes, u32 members) {
  if (lanes[0][0] + lanes[0][1] != allocated || started != finished) sim_fail("these are not the last, idle columns");
  allocated = lanes[0][0];
}

void warp_tcgen05_relinquish_alloc_permit(u32 **lanes, u32 members) { relinquished = 1; }

static void clear(void) {
  allocated = started = finished = relinquished = 0;
  memset(cells, 255, sizeof cells), memset(collected, 0, sizeof collected);
}
AT_BLOCK_START(clear);

static void check_freed(void) {
  if (allocated) sim_fail("the block exits with %u columns of tensor memory allocated", allocated);
}
AT_BLOCK_END(check_freed);
