/* A tensor map that the launch itself writes. A fence must release it after the write, and then one in the block that
 * uses it must acquire it. The start of a launch does both for what was written before. */
#include "shadow.h"

enum { MAP_BYTES = 128 };

static void warp_publish_map(u32 **lanes, u32 members) {
  void **places = (void **)lanes[0];
  sim_warp_access(places[1], MAP_BYTES, READ), sim_warp_access(places[0], MAP_BYTES, WRITE | MAP);
  memcpy(places[0], places[1], MAP_BYTES);
}

void sim_publish_map(void *target, const void *source) { sim_collective(warp_publish_map, (u32 *)(const void *[]){target, source}, ALIGNED); }

static int is_released(const Actor *actor, const Cell *cell) {
  EACH_ACCESS(each, &cell->writes)
    if (each->flags & MAP ? unfollowed(actor, each) : unfenced(actor, each, MAPS_FENCED) == each->lanes) return 0;
  return 1;
}

/* The fence is recorded as a read of the cells that it finds released. */
void sim_acquire_map(const void *map) {
  if (!SELF->clock || !is_global(map)) return;
  Actor actor = thread_actor();
  actor.clock = 0;
  publish(SELF, &actor.clock, ALL_PLANES);
  for (const u8 *at = map; at < (const u8 *)map + MAP_BYTES; at += 16) {
    Cell *cell = open_global(at);
    if (!cell->writes.count || !is_released(&actor, cell)) continue;
    join_read(&actor, cell, MAP);
    close_global();
  }
  drop(&actor.clock);
}

static int is_acquired(const Actor *actor, const Cell *cell) {
  EACH_ACCESS(each, &cell->reads) {
    int is_own = each->cluster == this_cluster && rank_of_access(each) == sim_thread->rank;
    if (each->flags & MAP && is_own && unfollowed(actor, each) != each->lanes) return 1;
  }
  return 0;
}

static void check_fences(const Actor *actor, const Cell *cell) {
  if (!cell->writes.count || is_acquired(actor, cell)) return;
  const Access *write = cell->writes.items;
  if (!unfollowed(actor, write) && is_news(PROXY_FENCE, write->line))
    report(PROXY_FENCE, write->line, "a tensor map is used after a write, and no fence.proxy.tensormap %s.\n%s writes at @%u\n"
           "%s uses it at @%u", is_released(actor, cell) ? "in this block has acquired it since its release" : "has released the write",
           name_in(write->cluster, write->group + __builtin_ctz(write->lanes)), write->line, name_of(SELF->agent), sim_line);
}

/* The map has been read once the copy has reported to its mbarrier, or a later bulk group has read its sources. */
void use_map(const Actor *copy, const void *map, void *barrier) {
  if (!copy->clock || !is_global(map)) return;
  for (const u8 *at = map; at < (const u8 *)map + MAP_BYTES; at += 16) check_fences(copy, open_global(at));
  u32 agent = queue_of(SELF, MAP_READS), time = barrier ? next_bulk_time() : copy->time;
  touch(&(Actor){copy->clock, agent & ~31, 1u << agent % 32, time, ASYNC}, map, MAP_BYTES, READ);
  if (barrier) track_on(barrier, agent, time);
}
