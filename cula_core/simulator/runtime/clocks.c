/* What happens before what within a cluster, by vector clocks.
 *
 * Threads that know the same share one clock. A thread's knowledge of itself and of its warp is kept beside its
 * clock, so that a warp's barrier costs next to nothing. */
#include "machine.h"

enum { CHANGES_KEPT = 32 };

/* Only the first `planes` planes are in use. The others hold zeros until a fence first needs them. */
PER_LAUNCH u32 agents, planes;
PER_CLUSTER u32 *ticks;

static u64 serials;
PER_CLUSTER static Clock *made, *unused;
PER_CLUSTER static struct { u64 from, what; Change how; Clock *result; } changes[CHANGES_KEPT];
PER_CLUSTER static u32 change_count;

u32 mbarrier_agent(u32 rank, u32 index) {
  u32 queues = (thread_count / 32 * QUEUES + 31) / 32 * 32;
  return thread_count + queues + rank * MBARRIER_AGENTS + index % MBARRIER_AGENTS;
}

u32 warp_start(u32 agent) { return agent < thread_count ? agent & ~31 : (agent - thread_count) / QUEUES * 32; }

u32 rank_of_agent(u32 agent) {
  return agent < mbarrier_agent(0, 0) ? warp_start(agent) / block_size : (agent - mbarrier_agent(0, 0)) / MBARRIER_AGENTS;
}

static void join_pasts(Clock *into, const Clock *other) {
  if (!other->past) return;
  merge_past(&into->past, other->past);
  for (u32 i = 0; i < FENCES; i++) merge_past(&into->fenced_pasts[i], other->fenced_pasts[i]);
}

static void drop_pasts(Clock *clock) {
  drop_past(&clock->past);
  for (u32 i = 0; i < FENCES; i++) drop_past(&clock->fenced_pasts[i]);
}

static Clock *fresh(const Clock *original) {
  Clock *clock = unused;
  if (clock) unused = clock->next_unused;
  else {
    clock = allocate(&cluster_arena, sizeof *clock + PLANES * agents * sizeof(u32));
    clock->next_made = made, made = clock;
  }
  clock->references = 1, clock->serial = ++serials, clock->merged_planes = ALL_PLANES;
  clock->merged = original ? original->serial : 0;
  if (!original) return memset(clock->times, 0, planes * agents * sizeof(u32)), clock;
  memcpy(clock->times, original->times, planes * agents * sizeof(u32));
  join_pasts(clock, original);
  return clock;
}

Clock *copy_clock(const Clock *original) { return original ? fresh(original) : 0; }

Clock *share(Clock *clock) {
  if (clock) clock->references++;
  return clock;
}

void drop(Clock **clock) {
  if (*clock && !--(*clock)->references) {
    if ((*clock)->past) drop_pasts(*clock);
    (*clock)->next_unused = unused, unused = *clock;
  }
  *clock = 0;
}

static void replace(Clock **place, Clock *clock) {
  share(clock);
  drop(place);
  *place = clock;
}

void start_clocks(void) {
  agents = mbarrier_agent(sim_blocks, 0);
  raise_to(&planes, SHARED_FENCED);
  ticks = allocate(&cluster_arena, agents * sizeof *ticks);
  Clock *nothing = sim_launch.checked ? fresh(0) : 0;
  EVERY_THREAD(t) t->clock = share(nothing);
}

void end_clocks(void) {
  for (; made; made = made->next_made) drop_pasts(made);
}

void raise_all(u32 *restrict times, const u32 *restrict least, u32 count) {
  for (u32 i = 0; i < count; i++) raise_to(&times[i], least[i]);
}

static void join(Clock *into, Clock *other, u32 which) {
  EACH_LANE(plane, which & ((1 << planes) - 1)) raise_all(plane_of(into, plane), plane_of(other, plane), agents);
  if (which >> VISIBLE & 1) join_pasts(into, other);
}

void keep_least(Clock *into, const Clock *other) {
  if (!into) return;
  for (u32 i = 0, count = planes * agents; i < count; i++)
    into->times[i] = into->times[i] < other->times[i] ? into->times[i] : other->times[i];
  into->merged = 0;
}

Clock *changed(Clock **clock, Change how, u64 what) {
  u64 from = *clock ? (*clock)->serial : 0;
  for (u32 age = 1; age <= CHANGES_KEPT; age++) {
    __auto_type change = &changes[(change_count - age) % CHANGES_KEPT];
    if (change->from == from && change->what == what && change->how == how && change->result) return replace(clock, change->result), (Clock *)0;
  }
  __auto_type change = &changes[change_count++ % CHANGES_KEPT];
  drop(&change->result);
  change->from = from, change->what = what, change->how = how, change->result = fresh(*clock);
  replace(clock, change->result);
  return *clock;
}

static inline void diverge(Warp *warp) {
  warp->diverged = 1;
  if (warp->common) drop(&warp->common);
}

Clock *changed_for(Thread *t, Change how, u64 what) {
  diverge(t->warp);
  return changed(&t->clock, how, what);
}

void join_into(Clock **clock, Clock *other, u32 which) {
  if (!other || *clock == other) return;
  if (!*clock && which == ALL_PLANES) return replace(clock, other);
  Clock *copy = changed(clock, JOINING, other->serial << PLANES | which);
  if (copy) join(copy, other, which);
}

View view_of(Thread *t) {
  View view = {t->clock, t->agent, {time_of(t), t->warp->synchronised, ticks[queue_of(t, JOINT)]}};
  memcpy(view.fenced, t->fenced, sizeof view.fenced);
  t->time = view.done.own + 1;
  raise_to(&t->warp->latest, t->time);
  return view;
}

void add_view(const View *view, Clock **clock, u32 which) {
  if (!view->clock) return;
  Clock *into = *clock = *clock ?: fresh(which == ALL_PLANES ? view->clock : 0);
  if (into->merged != view->clock->serial || which & ~into->merged_planes) {
    join(into, view->clock, which);
    into->merged = view->clock->serial, into->merged_planes = which;
  }
  into->serial = ++serials;
  u32 joint = queue_of(threads + view->agent, JOINT);
  EACH_LANE(plane, which & ((1 << planes) - 1)) {
    Progress progress = plane < SHARED_FENCED ? view->done : view->fenced[plane - SHARED_FENCED];
    u32 *times = plane_of(into, plane), *lanes = times + (view->agent & ~31);
    for (u32 lane = 0; lane < 32; lane++) raise_to(&lanes[lane], progress.lanes);
    raise_to(&times[view->agent], progress.own);
    raise_to(&times[joint], progress.joint);
  }
}

void publish(Thread *t, Clock **clock, u32 which) {
  if (!t->clock) return;
  View view = view_of(t);
  add_view(&view, clock, which);
}

void note(Clock **clock, u32 agent, u32 time, u32 which) {
  if (!sim_launch.checked) return;
  *clock = *clock ?: fresh(0);
  EACH_LANE(plane, which) raise_to(&plane_of(*clock, plane)[agent], time);
  (*clock)->serial = ++serials;
}

void adopt(Thread *t, Clock *clock) {
  if (!clock) return;
  replace(&t->clock, clock);
  diverge(t->warp);
}

void acquire(Thread *t, Clock *clock, u32 which) {
  if (!clock || t->acquired == (clock->serial << PLANES | which)) return;
  diverge(t->warp);
  join_into(&t->clock, clock, which);
  t->acquired = clock->serial << PLANES | which;
}

/* That tensor work is over passes through a relaxed barrier only after a tcgen05.fence. */
void learn(Thread *t, u32 agent, u32 count, u32 time) {
  if (!t->clock || plane_of(t->clock, ORDERED)[agent + count - 1] >= time) return;
  Clock *copy = changed_for(t, LEARNING, (u64)(agent * QUEUES + count) << 32 | time);
  for (u32 each = agent; copy && each < agent + count; each++) {
    raise_to(&plane_of(copy, ORDERED)[each], time);
    if ((each - thread_count) % QUEUES >= JOINT) raise_to(&plane_of(copy, EXECUTED)[each], time);
  }
}

void learn_together(Thread *t, u32 agent, u32 time) {
  EACH_LANE(lane, t->warp->alive) learn(first_lane(t) + lane, agent, 1, time);
}

void join_lanes(Thread *first, u32 members) {
  Warp *warp = first->warp;
  if (warp->diverged || members != warp->alive) {
    Clock *clock = 0;
    EACH_LANE(lane, members) publish(first + lane, &clock, ALL_PLANES);
    EACH_LANE(lane, members) adopt(first + lane, clock);
    drop(&clock);
  }
  if (members == warp->alive) {
    raise_to(&warp->latest, warp->synchronised + 1);
    warp->synchronised = warp->latest, warp->diverged = 0;
  }
}

Clock *common_clock(Thread *t) {
  Warp *warp = t->warp;
  if (warp->common || !t->clock) return warp->common;
  Clock *previous = 0;
  EACH_LANE(lane, warp->alive) {
    Clock *own = first_lane(t)[lane].clock;
    if (!previous) warp->common = share(own);
    else if (own != previous) keep_least(changed(&warp->common, NARROWING, own->serial), own);
    previous = own;
  }
  return warp->common;
}

Clock *common_knowledge(Thread *t) {
  View view = {common_clock(t), t->agent, {0, t->warp->synchronised, ticks[queue_of(t, JOINT)]}};
  Progress *least = &view.fenced[0];
  least->lanes = least->joint = ~0u;
  EACH_LANE(lane, t->warp->alive) {
    const Progress *own = &first_lane(t)[lane].fenced[0];
    if (own->lanes < least->lanes) least->lanes = own->lanes;
    if (own->joint < least->joint) least->joint = own->joint;
  }
  Clock *clock = 0;
  add_view(&view, &clock, ALL_PLANES);
  return clock;
}

int runs_after(Thread *t, u32 agent, u32 time) {
  if (!t->clock || agent == queue_of(t, JOINT) || plane_of(t->clock, EXECUTED)[agent] >= time) return 1;
  for (Thread *lane = first_lane(t); lane < first_lane(t) + 32; lane++)
    if (plane_of(lane->clock, EXECUTED)[agent] >= time) return 1;
  return 0;
}

void close_group(Groups *groups, u32 time) { groups->times[groups->count++ % GROUPS_KEPT] = time; }

u32 finished_time(const Groups *groups, u32 pending) {
  if (pending >= GROUPS_KEPT) fail(NOT_MODELLED, "a wait that leaves %u groups pending", pending);
  return groups->count > pending ? groups->times[(groups->count - pending - 1) % GROUPS_KEPT] : 0;
}
