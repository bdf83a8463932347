/* setmaxnreg: a block's warps give registers to its pool, and wait until they can take them from there. */
#include "machine.h"

/* Both count registers for each lane of one warp, above what the block and the warp started with. */
PER_CLUSTER static s32 pools[MAX_BLOCKS], gains[MAX_BLOCKS * MAX_THREADS / 32];

/* Returns in the third word whether the warp has its registers. Registers go to whole warpgroups, so those of the warps
 * that the last one lacks are in the pool. */
static void warp_set_registers(u32 **lanes, u32 members) {
  s32 *pool = &pools[sim_thread->rank], *gain = &gains[SELF->agent / 32], spare = -(block_size / 32) % 4 * sim_launch.registers;
  u32 *words = lanes[sim_thread->lane];
  s32 wanted = words[0] - sim_launch.registers - *gain, is_due = words[1] ? wanted > 0 : wanted < 0;
  int waits = is_due && wanted > *pool + spare;
  EACH_LANE(lane, members) {
    lanes[lane][2] = !waits;
    if (waits) suspend_thread(first_lane(SELF) + lane, AT_SETMAXNREG, pool);
  }
  if (waits || !is_due) return;
  *pool -= wanted, *gain += wanted;
  if (wanted < 0) wake(AT_SETMAXNREG, pool);
}

void sim_set_registers(u32 count, int increases) {
  for (u32 words[] = {count, increases, !sim_launch.registers}; !words[2];) sim_collective(warp_set_registers, words, ~0u);
}
