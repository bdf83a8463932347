/* One step of the exported cula_kernels.lightning.decode:example, judged by the recurrence in double.
 * CuTeDSL's runtime library holds the CUDA runtime under names with an underscore, so no toolkit is needed. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "decode.h"

int _cudaMalloc(void **, size_t);
int _cudaMemcpy(void *, const void *, size_t, int);

enum { BATCH = 2, SLOTS = 3, HEADS = 64, SIZE = 128, TOKEN = HEADS * SIZE, TO_DEVICE = 1, TO_HOST = 2 };

static uint16_t q[BATCH][HEADS][SIZE], k[BATCH][HEADS][SIZE], v[BATCH][HEADS][SIZE], o[BATCH][HEADS][SIZE];
static float before[SLOTS][HEADS][SIZE][SIZE], after[SLOTS][HEADS][SIZE][SIZE], rates[HEADS];
static const int32_t slots[BATCH] = {2, 0};

static void check(int status) {
  if (status) exit(fprintf(stderr, "CUDA error %d\n", status) != 0);
}

static void *upload(const void *source, size_t size) {
  void *copy;
  check(_cudaMalloc(&copy, size));
  check(_cudaMemcpy(copy, source, size, TO_DEVICE));
  return copy;
}

static float noise(void) { return (float)rand() / (float)RAND_MAX - 0.5f; }

static uint16_t to_bf16(float value) {
  uint32_t bits;
  memcpy(&bits, &value, 4);
  return bits >> 16;
}

static double from_bf16(uint16_t half) {
  uint32_t bits = (uint32_t)half << 16;
  float value;
  memcpy(&value, &bits, 4);
  return value;
}

static void fill(void) {
  for (int h = 0; h < HEADS; h++) {
    rates[h] = noise() - 0.5f;
    for (int i = 0; i < SIZE; i++) {
      for (int n = 0; n < BATCH; n++)
        q[n][h][i] = to_bf16(noise()), k[n][h][i] = to_bf16(noise()), v[n][h][i] = to_bf16(noise());
      for (int slot = 0; slot < SLOTS; slot++)
        for (int j = 0; j < SIZE; j++) before[slot][h][i][j] = noise();
    }
  }
}

static int count_wrong(double scale) {
  int wrong = memcmp(before[1], after[1], sizeof after[1]) != 0;
  for (int n = 0; n < BATCH; n++)
    for (int h = 0; h < HEADS; h++)
      for (int i = 0; i < SIZE; i++) {
        double sum = 0;
        for (int j = 0; j < SIZE; j++) {
          double state = exp(rates[h]) * before[slots[n]][h][i][j] + from_bf16(v[n][h][i]) * from_bf16(k[n][h][j]);
          wrong += !(fabs(after[slots[n]][h][i][j] - state) < 1e-5);
          sum += scale * state * from_bf16(q[n][h][j]);
        }
        wrong += !(fabs(from_bf16(o[n][h][i]) - sum) < 1e-4 + fabs(sum) / 128);
      }
  return wrong;
}

int main(void) {
  decode_Kernel_Module_t module;
  fill();
  check(decode_Kernel_Module_Load(&module));
  decode_Tensor_q_t queries = {upload(q, sizeof q), {BATCH}, {TOKEN, SIZE}};
  decode_Tensor_k_t keys = {upload(k, sizeof k), {BATCH}, {TOKEN, SIZE}};
  decode_Tensor_v_t values = {upload(v, sizeof v), {BATCH}, {TOKEN, SIZE, 1}};
  decode_Tensor_out_t out = {upload(o, sizeof o), {BATCH}, {TOKEN, SIZE, 1}};
  decode_Tensor_pool_t pool = {upload(before, sizeof before), {SLOTS}, {TOKEN * SIZE, SIZE * SIZE}};
  decode_Tensor_indices_t indices = {upload(slots, sizeof slots), {BATCH}, {1}};
  decode_Tensor_rates_t decay = {upload(rates, sizeof rates), {1}};
  check(cute_dsl_decode_wrapper(&module, &queries, &keys, &values, &pool, &indices, &decay, &out, 0.25f, 0, NULL));
  check(_cudaMemcpy(o, out.data, sizeof o, TO_HOST));
  check(_cudaMemcpy(after, pool.data, sizeof after, TO_HOST));
  check(decode_Kernel_Module_Unload(&module));
  int wrong = count_wrong(0.25);
  if (wrong) fprintf(stderr, "%d values are wrong\n", wrong);
  return wrong != 0;
}
