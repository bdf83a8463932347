/* Exchanges between lanes. instructions/warp.py gives the order of each lane's words. */
#include "machine.h"

enum { ROUNDS_TO_CONVERGE = 64 };

/* Gives the ballot, and the lanes that voted. */
void warp_ballot(u32 **lanes, u32 members) {
  u32 ballot = 0;
  EACH_LANE(lane, members) ballot |= (u32)(lanes[lane][0] != 0) << lane;
  EACH_LANE(lane, members) lanes[lane][0] = ballot, lanes[lane][1] = members;
}

/* A value from a lane that takes no part is poison. */
#define SHUFFLE(mode, source_lane, in_range) \
  void warp_shuffle_##mode(u32 **lanes, u32 members) { \
    u32 values[32]; \
    memset(values, 255, sizeof values); \
    EACH_LANE(lane, members) values[lane] = lanes[lane][0]; \
    EACH_LANE(lane, members) { \
      u32 *v = lanes[lane]; \
      int b = v[1] & 31, segment = v[2] >> 8 & 31, first = lane & segment, bound = first | (v[2] & 31 & ~segment); \
      int source = source_lane; \
      v[1] = in_range; \
      v[0] = values[v[1] ? source : lane]; \
    } \
  }
SHUFFLE(up, lane - b, source >= bound)
SHUFFLE(down, lane + b, source <= bound)
SHUFFLE(bfly, lane ^ b, source <= bound)
SHUFFLE(idx, first | (b & ~segment), source <= bound)

/* Gives the lanes that hold the same two words, and the lanes that took part. */
void warp_match(u32 **lanes, u32 members) {
  u64 values[32];
  EACH_LANE(lane, members) memcpy(&values[lane], lanes[lane], 8), lanes[lane][0] = 0, lanes[lane][1] = members;
  EACH_LANE(lane, members) {
    EACH_LANE(other, members) lanes[lane][0] |= (u32)(values[other] == values[lane]) << other;
  }
}

void warp_reduce(u32 **lanes, u32 members) {
  u32 *first = lanes[__builtin_ctz(members)], total = first[0];
  EACH_LANE(lane, members & (members - 1)) reduce(&total, lanes[lane], 4, (Reduction){first[1], first[2]}, 0);
  EACH_LANE(lane, members) lanes[lane][0] = total;
}

/* Marks a lane that waits at an `activemask`. */
static void converging(u32 **lanes, u32 members) {}

/* The lanes at this `activemask`. `*is_final` says that no other can still come: none runs, or waits at an earlier one. */
static u32 lanes_here(const Thread *lanes, int *is_final) {
  u32 here = 0;
  *is_final = 1;
  EACH_LANE(lane, lanes->warp->alive) {
    const Thread *t = lanes + lane;
    if (t->collective == converging && t->line == sim_line) here |= 1u << lane;
    else if (t->collective == converging ? t->line < sim_line : t->state == RUNNABLE || t->state == POLLING) *is_final = 0;
  }
  return here;
}

/* Lanes run one at a time here. So each waits for those that a card would run with it: all that come by themselves. */
u32 sim_active_lanes(void) {
  Thread *self = SELF, *lanes = self - self->is.lane;
  Warp *warp = self->warp;
  u32 mask = 0;
  self->collective = converging, self->line = sim_line, warp->words[self->is.lane] = &mask;
  for (u32 round = 0; !mask; round++) {
    int is_final;
    u32 here = lanes_here(lanes, &is_final);
    if (here == warp->alive || (round && is_final) || round == ROUNDS_TO_CONVERGE) {
      EACH_LANE(lane, here) *warp->words[lane] = here, lanes[lane].collective = 0, resume(lanes + lane);
      wake(POLLING, &mask); /* nobody awaits it, but this counts as progress */
    } else suspend(POLLING, 0), reschedule();
  }
  return mask;
}
