/* Strong accesses to memory, and the release sequences that run through them.
 *
 * A place that has been released to is a flag. It holds a past for each block, each cluster and the whole card: what
 * those threads released there at a scope that includes them all. Atomics carry that on, and any other write ends it. */
#define _GNU_SOURCE
#include <search.h>

#include "machine.h"

typedef struct Release { struct Release *next; u32 scope, cluster, rank; Past *past; } Release;
/* A flag in shared memory belongs to the cluster `owner`. `releaser` is a cluster and its agent. */
typedef struct { const void *address; u32 owner; u64 releaser; Release *releases; } Flag;

PER_LAUNCH Past *ever_released;
PER_LAUNCH static void *flags;
PER_LAUNCH static Release *unused;
/* The latest conversions, for each scope: a thread that has passed a fence may write many flags, and many read one. */
PER_CLUSTER static struct { u32 agent, time; Past *past; } given[SCOPES];
PER_CLUSTER static struct { Past *past; Clock *clock; } taken[SCOPES];

static void keep(void *flag) {}
void forget_flags(void) { tdestroy(flags, keep); }

static void drop_conversions(void) {
  for (u32 scope = 0; scope < SCOPES; scope++) drop_past(&given[scope].past), drop_past(&taken[scope].past), drop(&taken[scope].clock);
}
AT_BLOCK_END(drop_conversions);

static int compare(const void *left, const void *right) {
  const Flag *a = left, *b = right;
  return a->address != b->address ? (a->address > b->address ? 1 : -1) : (a->owner > b->owner) - (a->owner < b->owner);
}

static Flag *flag_at(const void *address, int makes) {
  Flag key = {address, is_shared(address) ? this_cluster : 0}, **found = tfind(&key, &flags, compare);
  if (found || !makes) return found ? *found : 0;
  return *(Flag **)tsearch(memcpy(allocate(&launch_arena, sizeof key), &key, sizeof key), &flags, compare);
}

static u64 releaser(void) { return (u64)this_cluster << 32 | SELF->agent; }

static void remove_release(Release **link) {
  Release *release = *link;
  drop_past(&release->past);
  *link = release->next, release->next = unused, unused = release;
}

static int includes_self(const Release *release) {
  return release->scope == SCOPE_GPU ||
         (release->cluster == this_cluster && (release->scope == SCOPE_CLUSTER || release->rank == sim_thread->rank));
}

/* On the way it removes those that no thread can acquire any more. */
static Release *own_release(Flag *flag, u32 scope) {
  for (Release **link = &flag->releases, *each; (each = *link);) {
    if (each->scope == scope && includes_self(each)) return each;
    if (each->scope != SCOPE_GPU && has_ended(each->cluster)) remove_release(link);
    else link = &each->next;
  }
  Release *release = unused ?: allocate(&launch_arena, sizeof *release);
  unused = release->next;
  *release = (Release){flag->releases, scope, this_cluster, sim_thread->rank};
  return flag->releases = release;
}

static Past *past_from(const View *view, u32 scope) {
  __auto_type latest = &given[scope_of(scope)];
  if (latest->past && latest->agent == view->agent && latest->time == view->done.own) return latest->past;
  drop_past(&latest->past);
  latest->agent = view->agent, latest->time = view->done.own;
  if (scope && latest[-1].past && latest[-1].agent == latest->agent && latest[-1].time == latest->time)
    return latest->past = share_past(latest[-1].past);
  Clock *clock = 0;
  add_view(view, &clock, ALL_PLANES);
  latest->past = past_of(clock);
  drop(&clock);
  return latest->past;
}

static Clock *clock_from(Past *past, u32 scope) {
  __auto_type latest = &taken[scope_of(scope)];
  if (latest->past == past) return latest->clock;
  drop_past(&latest->past), drop(&latest->clock);
  note(&latest->clock, 0, 0, 0);
  const u32 *times = times_in(past, this_cluster);
  if (times) memcpy(latest->clock->times, times, planes * agents * sizeof *times);
  latest->past = share_past(past), latest->clock->past = share_past(past);
  return latest->clock;
}

static void add_release(const void *address, u32 scope, Past *past) {
  Flag *flag = flag_at(address, 1);
  flag->releaser = releaser();
  merge_past(&own_release(flag, scope)->past, past);
  if (scope == SCOPE_GPU) merge_past(&ever_released, past);
}

/* After a tcgen05.fence, even a relaxed flag in shared memory tells how far the tensor work has got. */
static void release_execution(const void *shared, u32 scope) {
  Clock *clock = 0;
  publish(SELF, &clock, ONLY_EXECUTED);
  Past *past = past_of(clock);
  add_release(shared, scope, past);
  drop_past(&past), drop(&clock);
}

static void release_to(const void *address, u32 mode) {
  View now = mode & RELEASES ? view_of(SELF) : (View){0};
  for (u32 scope = SCOPE_CTA; scope <= (is_shared(address) ? SCOPE_CLUSTER : SCOPE_GPU); scope += SCOPE_CLUSTER) {
    const View *view = now.clock && scope_of(scope) <= scope_of(mode) ? &now : &SELF->released[scope_of(scope)];
    if (view->clock) add_release(address, scope, past_from(view, scope));
    if (SELF->has_tensor_fence && is_shared(address)) release_execution(address, scope);
  }
}

static void read_flag(const Flag *flag, u32 mode) {
  for (const Release *each = flag->releases; each; each = each->next) {
    if (!includes_self(each)) continue;
    Clock *clock = clock_from(each->past, each->scope);
    if (!(mode & ACQUIRES) && is_shared(flag->address)) acquire(SELF, clock, ONLY_EXECUTED);
    receive(clock, each->scope, mode);
  }
}

/* A store goes on with a sequence only if its own thread made the latest release. */
static void follow_sequence(const u8 *address, u32 mode) {
  Flag *flag = flag_at(address, 0);
  if (!flag) return;
  int ends = !is_strongly_written(address) || (mode & WRITE && !(mode & UPDATES) && flag->releaser != releaser());
  while (ends && flag->releases) remove_release(&flag->releases);
  if (mode & OBSERVES) read_flag(flag, mode);
}

/* Each word of a wide access is a flag, since another access may take only that word. */
void sim_strong(const void *pointer, u32 size, u32 mode) {
  if (mode & OBSERVES) sim_poll(pointer);
  if (mode & WRITE) note_store();
  if (!SELF->clock || !(is_shared(pointer) || is_global(pointer))) return;
  Actor actor = thread_actor();
  if (is_shared(pointer) && mode & (OBSERVES | UPDATES)) check_initialised(&actor, pointer, size, mode);
  for (u32 at = 0; at < size; at += 4) follow_sequence((const u8 *)pointer + at, mode);
  actor = thread_actor();
  touch(&actor, pointer, size, mode);
  for (u32 at = 0; mode & WRITE && at < size; at += 4) release_to((const u8 *)pointer + at, mode);
}
