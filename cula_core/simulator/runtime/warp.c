/* Exchanges between lanes. instructions/warp.py gives the order of each lane's words. */
#include "simulator.h"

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
