/* The cells of global memory, which last for the whole launch.
 *
 * Most cells have seen the same as their neighbours. So each is only a pointer to a record that never changes, and the
 * same access to the same record gives the same result again, with no second check. */
#include "shadow.h"

enum { PAGE_BITS = 12, TABLE_BITS = 21, BUCKETS = 1024, STEPS_KEPT = 256, OTHERS_KEPT = 16, SIZES = 40 };

/* The writes come first. `cluster` made the latest access. */
typedef struct Record {
  union { struct Record *next_unused; struct { u32 references, cluster; }; };
  u32 writes, reads;
  Access items[];
} Record;

/* What an access made of a record. The three words hold all that tells it from another access. */
typedef struct { Record *from, *to; u64 who, when, what; } Step;

typedef struct Table { struct Table *next; u64 number; Record **pages[1 << (TABLE_BITS - PAGE_BITS)]; } Table;

PER_LAUNCH static Table *tables[BUCKETS];
PER_LAUNCH static Record *unused[SIZES];
PER_LAUNCH static Step steps[STEPS_KEPT];
PER_LAUNCH static struct { u64 number; Record **slots; } latest_page;
PER_CLUSTER static Cell opened;
static const void *opened_at;

static Table *table_of(u64 address) {
  Table **bucket = &tables[(address >> TABLE_BITS) % BUCKETS], *table = *bucket;
  while (table && table->number != address >> TABLE_BITS) table = table->next;
  if (table) return table;
  table = allocate(&launch_arena, sizeof *table);
  table->next = *bucket, table->number = address >> TABLE_BITS;
  return *bucket = table;
}

static void turn_to_page(u64 address) {
  Record ***page = &table_of(address)->pages[address % (1 << TABLE_BITS) >> PAGE_BITS];
  *page = *page ?: allocate(&launch_arena, (1 << PAGE_BITS) / 16 * sizeof **page);
  latest_page.number = address >> PAGE_BITS, latest_page.slots = *page;
}

static inline Record **slot_of(const void *pointer) {
  if ((u64)pointer >> PAGE_BITS != latest_page.number) turn_to_page((u64)pointer);
  return latest_page.slots + (u64)pointer % (1 << PAGE_BITS) / 16;
}

/* Records have room for 1, 2, 3, 4, 8, 16, ... accesses. */
static inline u32 size_class(u32 count) { return count <= 4 ? count : 34 - __builtin_clz(count - 1); }
static inline u32 room_of(u32 size) { return size <= 4 ? size : 1u << (size - 2); }

static inline void assign(Record **place, Record *record) {
  Record *old = *place;
  if ((*place = record)) record->references++;
  if (!old || --old->references) return;
  Record **list = &unused[size_class(old->writes + old->reads)];
  old->next_unused = *list, *list = old;
}

/* Whether no thread can ever be known to follow the access. */
static int is_lost(const Access *access) {
  if (!has_ended(access->cluster)) return 0;
  const u32 *times = times_in(ever_released, access->cluster);
  EACH_LANE(lane, access->lanes)
    if (!times || times[ORDERED * agents + access->group + lane] < access->time) return 1;
  return 0;
}

/* Every block may read the same weights. One access that is lost stands for all of its like from other clusters, and
 * of the rest a few are kept. */
static int is_needed(const Access *access, const Access *kept, u32 count) {
  if (access->cluster == this_cluster || (access->flags & MAP && !has_ended(access->cluster))) return 1;
  u32 alike = 0;
  for (const Access *each = kept; each < kept + count; each++) {
    if (each->cluster == this_cluster || each->flags != access->flags || access->parts & ~each->parts) continue;
    if (is_lost(each)) return 0;
    alike++;
  }
  return alike < OTHERS_KEPT || is_lost(access);
}

static inline void unpack(Accesses *list, const Access *items, u32 count, int thins) {
  list->count = 0;
  if (count > list->capacity) reserve(list, count);
  for (const Access *each = items; each < items + count; each++)
    if (!thins || !list->count || is_needed(each, list->items, list->count)) list->items[list->count++] = *each;
}

static inline Cell *open_record(const void *address, const Record *record) {
  opened_at = (const void *)((u64)address & -16), opened.writes.count = opened.reads.count = 0;
  if (!record) return &opened;
  unpack(&opened.writes, record->items, record->writes, record->cluster != this_cluster);
  unpack(&opened.reads, record->items + record->writes, record->reads, record->cluster != this_cluster);
  return &opened;
}

static inline Record *packed(void) {
  u32 writes = opened.writes.count, reads = opened.reads.count, size = size_class(writes + reads);
  Record *record = unused[size] ?: allocate(&launch_arena, sizeof *record + room_of(size) * sizeof(Access));
  unused[size] = record->next_unused;
  record->references = 0, record->cluster = this_cluster, record->writes = writes, record->reads = reads;
  for (u32 i = 0; i < writes; i++) record->items[i] = opened.writes.items[i];
  for (u32 i = 0; i < reads; i++) record->items[writes + i] = opened.reads.items[i];
  return record;
}

Cell *open_global(const void *address) { return open_record(address, *slot_of(address)); }
void close_global(void) { assign(slot_of(opened_at), packed()); }
const void *opened_address(void) { return opened_at; }

void touch_global(const Actor *actor, const void *pointer, u32 size, u32 mode) {
  u64 who = (u64)actor->group << 32 | actor->lanes, when = (u64)this_cluster << 32 | actor->time;
  for (const u8 *at = pointer, *end = at + size; at < end; at += 16 - (u64)at % 16) {
    Record **slot = slot_of(at);
    u64 parts = parts_of(at, end - at), what = (u64)sim_line << 40 | (u64)mode << 16 | parts;
    Step *step = &steps[((u64)*slot + what + sim_line) * 0x9e3779b97f4a7c15ul >> 56];
    if (step->from != *slot || step->what != what || step->who != who || step->when != when) {
      access_cell(actor, open_record(at, *slot), parts, mode | IN_GLOBAL);
      assign(&step->from, *slot), assign(&step->to, packed());
      step->who = who, step->when = when, step->what = what;
    }
    assign(slot, step->to);
  }
}
