/* The state spaces. A generic or global address is a host address; the others are offsets. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "machine.h"

enum { PAGE = 4096 };

/* Copies of a page that the launch has touched: from before that, and, once it is run again, from its first end. */
typedef struct { u8 *before, *after; } Page;
typedef struct { u64 start, size; Page *pages; } Region;

_Alignas(4096) u8 sim_shared_window[MAX_BLOCKS << RANK_SHIFT];
static Region *regions, latest;
static u32 region_count;

static void poison_shared(void) {
  for (u32 rank = 0, noise = 1; rank < sim_blocks; rank++) {
    u8 *shared = memset(sim_shared_window + (rank << RANK_SHIFT), sim_launch.replays ? 0 : 255, sim_launch.shared_end);
    for (u32 i = 0; sim_launch.replays == ON_NOISE && i < sim_launch.shared_end; i++) shared[i] = (noise = noise * 1664525 + 1013904223) >> 24;
  }
}
AT_CLUSTER_START(poison_shared);

void sim_allow(void *start, u64 size) {
  regions = realloc(regions, ++region_count * sizeof *regions);
  regions[region_count - 1] = (Region){(u64)start, size, calloc(size / PAGE + 1, sizeof(Page))};
}

#define EACH_COPY(region, page) \
  for (Region *region = regions; region < regions + region_count; region++) \
    for (u64 page = 0; page * PAGE < region->size; page++) \
      if (region->pages[page].before)

static u8 *page_at(const Region *region, u64 page) { return (u8 *)region->start + page * PAGE; }
static u64 page_size(const Region *region, u64 page) { return region->size - page * PAGE < PAGE ? region->size - page * PAGE : PAGE; }

static u8 *copy_page(const Region *region, u64 page) { return memcpy(malloc(PAGE), page_at(region, page), page_size(region, page)); }

/* Gives global memory the contents that the launch found. */
void sim_rewind_memory(void) {
  EACH_COPY(region, page) {
    Page *copies = &region->pages[page];
    copies->after = copies->after ?: copy_page(region, page);
    memcpy(page_at(region, page), copies->before, page_size(region, page));
  }
}

/* Gives it those that the launch's first run left. Returns whether they differ from the latest run's. */
int sim_restore_memory(void) {
  int differs = 0;
  EACH_COPY(region, page) {
    const u8 *first = region->pages[page].after ?: region->pages[page].before;
    if (!memcmp(page_at(region, page), first, page_size(region, page))) continue;
    memcpy(page_at(region, page), first, page_size(region, page)), differs = 1;
  }
  return differs;
}

void sim_forget_memory(void) {
  EACH_COPY(region, page) free(region->pages[page].before), free(region->pages[page].after);
  while (region_count) free(regions[--region_count].pages);
  latest = (Region){0};
}

static inline int holds(Region region, u64 address, u64 size) {
  return size <= region.size && address - region.start <= region.size - size;
}

static inline void check_alignment(const char *space, u64 address, u32 alignment) {
  if (address & (alignment - 1)) sim_fail("the %s address %#lx is not aligned to %u bytes.", space, address, alignment);
}

static inline void *within(const char *space, u8 *base, u64 start, u64 end, u64 address, u64 size, u32 alignment) {
  if (!holds((Region){start, end - start}, address, size))
    fail(OUT_OF_BOUNDS, "%lu bytes at offset %ld are out of bounds of the %lu bytes of %s memory.", size,
         address - start, end - start, space);
  check_alignment(space, address, alignment);
  return base + address;
}

static inline u32 base_of(u32 rank) {
  if (rank >= sim_blocks) fail(OUT_OF_BOUNDS, "the cluster has %u blocks, and none has the rank %u.", sim_blocks, rank);
  return rank << RANK_SHIFT;
}

void *in_block(const void *shared, u32 rank) { return sim_shared_window + base_of(rank) + offset_of(shared); }

static inline void *in_shared(u32 base, u32 address, u64 size, u32 alignment) {
  return within("shared", sim_shared_window, base + SHARED_START, base + sim_launch.shared_end, address, size, alignment);
}

void *sim_cluster(u64 address, u64 size, u32 alignment) {
  u32 rank = (u32)address >> RANK_SHIFT;
  return in_shared(rank < MAX_BLOCKS ? base_of(rank) : sim_thread->base, address, size, alignment);
}

void *sim_shared(u64 address, u64 size, u32 alignment) {
  u32 rank = (u32)address >> RANK_SHIFT;
  if (rank != sim_thread->rank && rank < sim_blocks)
    fail(OUT_OF_BOUNDS, "the address is in the block of rank %u, which only the .shared::cluster form can reach.", rank);
  return in_shared(sim_thread->base, address, size, alignment);
}

void *sim_local(u64 address, u64 size, u32 alignment) {
  return within("local", sim_thread->local, 0, sim_thread->local_size, address, size, alignment);
}

void *sim_param(u64 address, u64 size, u32 alignment) {
  return within("parameter", sim_launch.parameters, 0, sim_launch.parameter_size, address, size, alignment);
}

static Region region_below(u64 address) {
  Region below = {0};
  for (Region *each = regions; each < regions + region_count; each++)
    if (each->start <= address && each->start > below.start) below = *each;
  return below;
}

const char *describe_global(u64 address) {
  static char text[96];
  Region region = region_below(address);
  sprintf(text, "byte %lu of a storage of %lu bytes in global memory", address - region.start, region.size);
  return text;
}

_Noreturn static void report_stray(u64 address, u64 size) {
  Region below = region_below(address);
  fail(OUT_OF_BOUNDS, "%lu bytes at the global address %#lx are out of bounds of every live tensor; the nearest storage below "
       "has %lu bytes, and this is its byte %lu.", size, address, below.size, address - below.start);
}

void *sim_global(u64 address, u64 size, u32 alignment) {
  for (u32 i = region_count; !holds(latest, address, size); latest = regions[--i])
    if (!i) report_stray(address, size);
  check_alignment("global", address, alignment);
  for (u64 page = (address - latest.start) / PAGE; page * PAGE < address - latest.start + size; page++)
    if (!latest.pages[page].before) latest.pages[page].before = copy_page(&latest, page);
  return (void *)address;
}

void *sim_generic(u64 address, u64 size, u32 alignment) {
  u64 offset;
  if (is_shared((void *)address)) return sim_cluster(shared_address((void *)address), size, alignment);
  if ((offset = address - (u64)sim_thread->local) < sim_thread->local_size) return sim_local(offset, size, alignment);
  if ((offset = address - (u64)sim_launch.parameters) < sim_launch.parameter_size) return sim_param(offset, size, alignment);
  return sim_global(address, size, alignment);
}
