/* Memory that is given back all at once. A cluster's chunks serve the next, so it touches no new pages. */
#include <stdlib.h>

#include "machine.h"

enum { CHUNK = 1 << 20, ALIGNMENT = 32 };

typedef struct Chunk { struct Chunk *next; u64 size; _Alignas(ALIGNMENT) u8 bytes[]; } Chunk;

PER_LAUNCH Arena launch_arena;
PER_CLUSTER Arena cluster_arena;
static Chunk *spares;

static Chunk *take_chunk(u64 size) {
  for (Chunk **link = &spares, *chunk; (chunk = *link); link = &chunk->next)
    if (chunk->size == size) return *link = chunk->next, chunk;
  Chunk *chunk = aligned_alloc(ALIGNMENT, sizeof *chunk + size);
  chunk->size = size;
  return chunk;
}

void *allocate(Arena *arena, u64 size) {
  size = (size + ALIGNMENT - 1) & -ALIGNMENT;
  if (size > (u64)(arena->end - arena->next)) {
    Chunk *chunk = take_chunk(size > CHUNK ? size : CHUNK);
    chunk->next = arena->chunks;
    *arena = (Arena){chunk, chunk->bytes, chunk->bytes + chunk->size};
  }
  arena->next += size;
  return memset(arena->next - size, 0, size);
}

void empty_arena(Arena *arena) {
  for (Chunk *chunk; (chunk = arena->chunks); spares = chunk) arena->chunks = chunk->next, chunk->next = spares;
  *arena = (Arena){0};
}

void free_spare_chunks(void) {
  for (Chunk *chunk; (chunk = spares); free(chunk)) spares = chunk->next;
}
