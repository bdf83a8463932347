/* The state spaces. A generic or global address is a host address; the others are offsets. */
#include <stdlib.h>

#include "simulator.h"

enum { SHARED_START = 1024, SHARED_WINDOW = 256 << 10 };

typedef struct { u64 start, size; } Region;

_Alignas(4096) u8 sim_shared_window[SHARED_WINDOW];
static Region *regions, latest;
static u32 region_count;

static void poison_shared(void) { memset(sim_shared_window, 255, sim_launch.shared_end); }
AT_BLOCK_START(poison_shared);

void sim_allow(void *start, u64 size) {
  regions = realloc(regions, ++region_count * sizeof *regions);
  regions[region_count - 1] = (Region){(u64)start, size};
}

void forget_allowed(void) { region_count = 0, latest = (Region){0}; }

static inline int holds(Region region, u64 address, u64 size) {
  return size <= region.size && address - region.start <= region.size - size;
}

static inline void check_alignment(const char *space, u64 address, u32 alignment) {
  if (address & (alignment - 1)) sim_fail("the %s address %#lx is not aligned to %u bytes", space, address, alignment);
}

static inline void *within(const char *space, u8 *base, u64 start, u64 end, u64 address, u64 size, u32 alignment) {
  if (!holds((Region){start, end - start}, address, size))
    sim_fail("%lu bytes at offset %ld are out of bounds of the %lu bytes of %s memory", size, address - start, end - start, space);
  check_alignment(space, address, alignment);
  return base + address;
}

void *sim_shared(u64 address, u64 size, u32 alignment) {
  return within("shared", sim_shared_window, SHARED_START, sim_launch.shared_end, address, size, alignment);
}

void *sim_local(u64 address, u64 size, u32 alignment) {
  return within("local", sim_thread->local, 0, sim_thread->local_size, address, size, alignment);
}

void *sim_param(u64 address, u64 size, u32 alignment) {
  return within("parameter", sim_launch.parameters, 0, sim_launch.parameter_size, address, size, alignment);
}

_Noreturn static void report_stray(u64 address, u64 size) {
  Region below = {0};
  for (Region *each = regions; each < regions + region_count; each++)
    if (each->start <= address && each->start > below.start) below = *each;
  sim_fail("%lu bytes at the global address %#lx are out of bounds of every live tensor; the nearest storage below "
           "has %lu bytes, and this is its byte %lu", size, address, below.size, address - below.start);
}

void *sim_global(u64 address, u64 size, u32 alignment) {
  for (u32 i = region_count; !holds(latest, address, size); latest = regions[--i])
    if (!i) report_stray(address, size);
  check_alignment("global", address, alignment);
  return (void *)address;
}

void *sim_generic(u64 address, u64 size, u32 alignment) {
  u64 offset;
  if ((offset = address - (u64)sim_shared_window) < SHARED_WINDOW) return sim_shared(offset, size, alignment);
  if ((offset = address - (u64)sim_thread->local) < sim_thread->local_size) return sim_local(offset, size, alignment);
  if ((offset = address - (u64)sim_launch.parameters) < sim_launch.parameter_size) return sim_param(offset, size, alignment);
  return sim_global(address, size, alignment);
}
