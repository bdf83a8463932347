/* What a launch found. findings.py reads it, and gives each `@n` its source line. */
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "machine.h"

enum { MAX_HAZARDS = 24, TEXT = 4096 };

struct { u32 kind, line, other; char text[TEXT]; } sim_findings[MAX_HAZARDS + 1];
PER_LAUNCH u32 sim_finding_count;

int is_news(Finding kind, u32 other) {
  const u32 *places = sim_launch.places, *waived = sim_launch.waived;
  if (!((sim_launch.checked & ~waived[sim_line] & ~waived[other]) >> kind & 1)) return kind == TIME_LIMIT;
  for (u32 i = 0, here = places[sim_line], there = places[other]; i < sim_finding_count; i++) {
    u32 first = places[sim_findings[i].line], second = places[sim_findings[i].other];
    if (sim_findings[i].kind == kind && ((first == here && second == there) || (first == there && second == here))) return 0;
  }
  /* Suspects must leave room for what is certain. */
  return sim_finding_count < (kind == SUSPECT_READ ? MAX_HAZARDS / 2 : MAX_HAZARDS);
}

static void record(Finding kind, u32 other, const char *prefix, const char *format, va_list arguments) {
  __auto_type finding = &sim_findings[sim_finding_count++];
  finding->kind = kind, finding->line = sim_line, finding->other = other;
  int used = sprintf(finding->text, "%s", prefix);
  vsnprintf(finding->text + used, TEXT - used, format, arguments);
}

void report(Finding kind, u32 other, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  if (is_news(kind, other)) record(kind, other, "", format, arguments);
  va_end(arguments);
}

_Noreturn static void record_fatal(Finding kind, const char *format, va_list arguments) {
  record(kind, 0, "", format, arguments);
  char *text = sim_findings[sim_finding_count - 1].text;
  if (kind != DEADLOCK) snprintf(text + strlen(text), TEXT - strlen(text), "\n%s is at @%u", name_of(SELF->agent), sim_line);
  leave_cluster();
}

void fail(Finding kind, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  record_fatal(kind, format, arguments);
}

void sim_fail(const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  record_fatal(MISUSE, format, arguments);
}

const char *name_in(u32 cluster, u32 agent) {
  static char names[4][96];
  static u32 turn;
  char *name = names[turn++ % 4];
  u32 block[3], is_copy = agent >= mbarrier_agent(0, 0), warp = warp_start(agent) % block_size / 32;
  int used = is_copy                                    ? sprintf(name, "an asynchronous copy")
             : agent < thread_count                     ? sprintf(name, "thread %u", agent % block_size)
             : (agent - thread_count) % QUEUES == JOINT ? sprintf(name, "warp %u", warp)
                                                        : sprintf(name, "asynchronous work of warp %u", warp);
  locate_block(cluster, rank_of_agent(agent), block);
  sprintf(name + used, " of block (%u, %u, %u)", block[0], block[1], block[2]);
  return name;
}

const char *name_of(u32 agent) { return name_in(this_cluster, agent); }

/* The device's `vprintf`: each argument lies at its own alignment, and floats come as doubles. */
u32 sim_print(const char *format, const u8 *arguments) {
  u32 count = 0;
  for (u64 length, offset = 0; *format && !sim_launch.replays; format += length) {
    char piece[32] = "";
    if ((length = strcspn(format, "%"))) {
      fwrite(format, 1, length, stdout);
      continue;
    }
    length = strcspn(format + 1, "%cdiouxXpsaAeEfFgG") + 2;
    char letter = format[length - 1];
    if (!letter || length >= sizeof piece || memchr(format, '*', length)) fail(NOT_MODELLED, "this format of printf");
    if (letter == '%') {
      putchar('%');
      continue;
    }
    memcpy(piece, format, length);
    u32 size = strpbrk(piece, "lzpsaAeEfFgG") ? 8 : 4;
    R64 value = {0};
    offset = (offset + size - 1) / size * size;
    memcpy(&value, sim_generic((u64)arguments + offset, size, size), size);
    if (letter == 's') sim_generic(value.u64, 1, 1);
    strchr("aAeEfFgG", letter) ? printf(piece, value.f64) : printf(piece, value.u64);
    offset += size, count++;
  }
  fflush(stdout);
  return count;
}
