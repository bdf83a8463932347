/* Fences, and what a signal carries with them or without. Memory is always consistent here, so they matter only to the
 * search for hazards. A fence.sc is taken as acq_rel: the order of two of them is the run's, which nothing may rely on. */
#include "machine.h"

enum { UNSEEN = ALL_PLANES & ~(1 << VISIBLE) };

void release_within(Clock **clock, u32 scope, u32 order) {
  if (order & RELEASES && scope_of(order) >= scope_of(scope)) publish(SELF, clock, ALL_PLANES);
  else add_view(&SELF->released[scope_of(scope)], clock, ALL_PLANES);
}

void signal_unseen(Clock **clock, u32 order) {
  publish(SELF, clock, order & RELEASES ? UNSEEN : ONLY_EXECUTED);
  if (!(order & RELEASES)) add_view(&SELF->released[scope_of(SCOPE_CTA)], clock, UNSEEN);
}

void signal_within(Clock **clock, u32 scope, u32 order) {
  if (!(order & RELEASES) || scope_of(order) < scope_of(scope)) signal_unseen(clock, order);
  release_within(clock, scope, order);
}

void receive(Clock *clock, u32 scope, u32 order) {
  if (order & ACQUIRES && scope_of(order) >= scope_of(scope)) acquire(SELF, clock, ALL_PLANES);
  else join_into(&SELF->unacquired[scope_of(scope)], clock, ALL_PLANES);
}

void sim_fence(u32 order) {
  Thread *t = SELF;
  if (!t->clock) return;
  for (u32 scope = 0; order & ACQUIRES && scope <= scope_of(order); scope++) {
    acquire(t, t->unacquired[scope], ALL_PLANES);
    drop(&t->unacquired[scope]);
  }
  if (!(order & RELEASES)) return;
  View view = view_of(t);
  for (u32 scope = 0; scope <= scope_of(order); scope++) {
    drop(&t->released[scope].clock);
    t->released[scope] = view, share(view.clock);
  }
}

void sim_fence_proxy(u32 proxies) {
  Thread *t = SELF;
  if (!t->clock) return;
  raise_to(&planes, SHARED_FENCED + 32 - __builtin_clz(proxies));
  Clock *copy = changed_for(t, FENCING, proxies);
  Progress done = view_of(t).done;
  EACH_LANE(fence, proxies) {
    t->fenced[fence] = done;
    if (!copy) continue;
    raise_all(plane_of(copy, SHARED_FENCED + fence), plane_of(copy, ORDERED), agents);
    merge_past(&copy->fenced_pasts[fence], copy->past);
  }
}

/* A release and an acquire order tensor work that is over, as they do any access. These fences let a relaxed signal do
 * the same, and let any signal put another thread's MMAs behind those that are only issued. */
void sim_tcgen05_fence(int is_before) {
  Thread *t = SELF;
  if (!t->clock) return;
  u32 issued = is_before ? ticks[queue_of(t, TENSOR_CORE)] : 0, issues = queue_of(t, TENSOR_ISSUES);
  t->has_tensor_fence |= is_before;
  Clock *copy = changed_for(t, TENSOR_FENCING, is_before ? (u64)issues << 32 | issued : 0);
  if (!copy) return;
  u32 *to = plane_of(copy, is_before ? EXECUTED : ORDERED), *from = plane_of(copy, is_before ? ORDERED : EXECUTED);
  for (u32 warp = 0; warp < thread_count; warp += 32) {
    u32 first = queue_of(threads + warp, TENSOR_CORE);
    raise_all(to + first, from + first, JOINT - TENSOR_CORE);
  }
  raise_to(&to[issues], issued);
}
