/* What is known of whole clusters, as a tree by their numbers whose leaves hold the times of a clock.
 *
 * Trees share all that they have in common. So a counter that every block releases to grows by one path for each. */
#include "machine.h"

enum { BITS = 3, CHILDREN = 1 << BITS, MERGES_KEPT = 256 };

/* A leaf has the level 0, and its times where a branch has its children. */
struct Past {
  u32 references, level;
  Past *next_unused;
  _Alignas(32) Past *children[];
};

PER_LAUNCH static Past *unused_leaves, *unused_branches;
/* Many flags get the same two leaves, and should share the result. */
PER_LAUNCH static struct { Past *first, *second, *result; } merges[MERGES_KEPT];

static u32 *times_of(const Past *leaf) { return (u32 *)leaf->children; }
static u32 digit(u32 cluster, u32 level) { return (u64)cluster >> BITS * (level - 1) & (CHILDREN - 1); }

static Past *fresh(u32 level) {
  Past **unused = level ? &unused_branches : &unused_leaves;
  Past *past = *unused ?: allocate(&launch_arena, sizeof *past + (level ? CHILDREN * sizeof past : PLANES * agents * sizeof(u32)));
  *unused = past->next_unused;
  past->references = 1, past->level = level;
  return past;
}

Past *share_past(Past *past) {
  if (past) past->references++;
  return past;
}

void drop_past(Past **place) {
  Past *past = *place;
  *place = 0;
  if (!past || --past->references) return;
  for (u32 i = 0; past->level && i < CHILDREN; i++) drop_past(&past->children[i]);
  Past **unused = past->level ? &unused_branches : &unused_leaves;
  past->next_unused = *unused, *unused = past;
}

static int covers(const Past *leaf, const Past *other) {
  u32 lacks = 0;
  for (u32 i = 0, count = planes * agents; i < count; i++) lacks |= times_of(leaf)[i] < times_of(other)[i];
  return !lacks;
}

static Past *merged_leaves(Past *first, Past *second) {
  if (covers(second, first)) return share_past(second);
  if (covers(first, second)) return share_past(first);
  Past *leaf = fresh(0);
  raise_all(memcpy(times_of(leaf), times_of(first), planes * agents * sizeof(u32)), times_of(second), planes * agents);
  return leaf;
}

static Past *merged_branches(Past *first, Past *second) {
  Past *branch = fresh(first->level);
  int is_first = 1, is_second = 1;
  for (u32 i = 0; i < CHILDREN; i++) {
    branch->children[i] = share_past(first->children[i]);
    merge_past(&branch->children[i], second->children[i]);
    is_first &= branch->children[i] == first->children[i], is_second &= branch->children[i] == second->children[i];
  }
  if (!is_first && !is_second) return branch;
  drop_past(&branch);
  return share_past(is_second ? second : first);
}

void merge_past(Past **into, Past *other) {
  Past *first = *into;
  if (!other || first == other) return;
  if (!first) return (void)(*into = share_past(other));
  __auto_type merge = &merges[((u64)first * 31 + (u64)other) * 0x9e3779b97f4a7c15ul >> 56];
  if (merge->first != first || merge->second != other) {
    Past *result = (first->level ? merged_branches : merged_leaves)(first, other);
    drop_past(&merge->first), drop_past(&merge->second), drop_past(&merge->result);
    merge->first = share_past(first), merge->second = share_past(other), merge->result = result;
  }
  *into = share_past(merge->result);
  drop_past(&first);
}

Past *past_of(const Clock *clock) {
  Past *past = fresh(0);
  memcpy(times_of(past), clock->times, planes * agents * sizeof(u32));
  for (u64 reach = 1; reach < cluster_count; reach *= CHILDREN) {
    Past *branch = fresh(past->level + 1);
    branch->children[digit(this_cluster, branch->level)] = past;
    past = branch;
  }
  merge_past(&past, clock->past);
  return past;
}

const u32 *times_in(const Past *past, u32 cluster) {
  while (past && past->level) past = past->children[digit(cluster, past->level)];
  return past ? times_of(past) : 0;
}
