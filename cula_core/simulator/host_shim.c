/* Linked into each host function, whose calls into CUDA it sends to host_calls.py. */
#include <setjmp.h>

int (*on_call)(const char *name, const long *arguments);

static __thread int (*entry)(long, long, long, long);
static __thread jmp_buf *way_out;

void cula_choose(void *function) { entry = function; }

/* Runs the chosen function. It returns early when a call fails, and then Python has the error. */
int cula_enter(long a, long b, long c, long d) {
  jmp_buf here;
  way_out = &here;
  return setjmp(here) ? 0 : entry(a, b, c, d);
}

int cula_forward(const char *name, const long *arguments) {
  if (on_call(name, arguments)) longjmp(*way_out, 1);
  return 0;
}

/* Weak, so that host.py may name more functions than are missing. None has over twelve arguments, or a float. */
#define FORWARDED(name) \
  __attribute__((weak)) int name(long a, long b, long c, long d, long e, long f, long g, long h, long i, long j, long k, long l) { \
    return cula_forward(#name, (long[]){a, b, c, d, e, f, g, h, i, j, k, l}); \
  }

int cuda_dialect_init_library_once(void **state, int (*init)(void *), int (*load)(void *, int)) {
  return *state ? 0 : init(state) || load(state, 0);
}

/* These run as the process ends, when Python is gone. */
void cuda_dialect_unload_library_once(void) {}
void cuda_dialect_assert_success_on_teardown(void) {}
