/* The record of the accesses that a later one must follow.
 *
 * A cell is 16 bytes of shared or global memory, or 16 lanes of one column of tensor memory. Its parts are those bytes
 * or lanes. */
#pragma once

#include "machine.h"

/* More bits of a mode. An access keeps those of `KEPT`. */
enum {
  SIGNALLED = 1 << 8, /* an mbarrier's initialisation that its own fence has followed */
  FIRST = 1 << 9, /* a strong write that gave shared memory its first value */
  OBSERVED = 1 << 10, /* a strong write whose value, or a later one, a thread has taken */
  MAP = 1 << 11, /* a write that is its own tensor-map fence; as a read, a fence that acquired the map */
  KEPT = (1 << 12) - 1,
  IN_GLOBAL = 1 << 16,
  NONCOHERENT = 1 << 17, /* a read through the cache that no write of the launch updates */
};

typedef struct { u32 time, lanes, line : 20, flags : 12; u16 group, parts; u32 cluster; } Access;
typedef struct { Access *items; u32 count, capacity; } Accesses;
typedef struct { Accesses writes, reads; } Cell;

#define EACH_ACCESS(each, list) for (Access *each = (list)->items; each < (list)->items + (list)->count; each++)

static inline u32 parts_of(const void *address, u32 size) { return ((1u << (size < 16 ? size : 16)) - 1) << (u64)address % 16 & 0xffff; }

static inline Access access_by(const Actor *actor, u32 parts, u32 mode) {
  return (Access){actor->time, actor->lanes, sim_line, mode & KEPT, actor->group, parts, this_cluster};
}

/* shadow.c */
void reserve(Accesses *, u32 count);
/* The lanes of `earlier` that the actor is not known to follow; or not with a proxy fence of this plane between. */
u32 unfollowed(const Actor *, const Access *earlier);
u32 unfenced(const Actor *, const Access *earlier, Plane);
u32 rank_of_access(const Access *);
/* Checks an access and records it. Returns the parts that it reads and that nothing has written. */
u32 access_cell(const Actor *, Cell *, u32 parts, u32 mode);
/* Records a read of the whole cell, with no check. */
void join_read(const Actor *, Cell *, u32 mode);

/* global_shadow.c. A cell is open until the next is opened, and only `close_global` keeps its changes. */
Cell *open_global(const void *);
void close_global(void);
const void *opened_address(void);
void touch_global(const Actor *, const void *, u32 size, u32 mode);
