/* A C99 program that uses the whole C ABI. Every later release must pass it unchanged. */
#include <isobit/isobit.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void expect(int holds, const char* text, int line) {
  if (holds) return;
  fprintf(stderr, "c_abi.c:%d: %s is false; the last error is: %s\n", line, text,
          isobit_last_error());
  exit(1);
}

#define EXPECT(condition) expect(condition, #condition, __LINE__)
#define EXPECT_ERROR(call, status, words) \
  EXPECT((call) == (status) && strstr(isobit_last_error(), words) != NULL)

static isobit_tensor matrix(float* data, int64_t rows, int64_t columns) {
  isobit_tensor tensor = {data, ISOBIT_F32, ISOBIT_CPU, 0, 2, {rows, columns}, {columns, 1}};
  return tensor;
}

static void pads_a_matrix(void) {
  float x[4] = {1, 2, 3, 4};
  float y[9];
  const float expected[9] = {1, 2, 0, 3, 4, 0, 0, 0, 0};
  isobit_kernel* pad = NULL;
  isobit_tensor arguments[2];
  arguments[0] = matrix(x, 2, 2);

  EXPECT(isobit_kernel_load("pad", &pad) == ISOBIT_OK);
  EXPECT(isobit_kernel_input_count(pad) == 1 && isobit_kernel_output_count(pad) == 1);
  EXPECT(strstr(isobit_kernel_signature(pad), "R2") != NULL);
  EXPECT_ERROR(isobit_kernel_outputs(pad, arguments, 1, &arguments[1]), ISOBIT_ARGUMENT_ERROR, "2");
  EXPECT_ERROR(isobit_kernel_bind_size(pad, "Q", 3), ISOBIT_ARGUMENT_ERROR, "'Q'");
  EXPECT_ERROR(isobit_kernel_bind_size(pad, "R2", -1), ISOBIT_ARGUMENT_ERROR, "R2 = -1");
  EXPECT(isobit_kernel_bind_size(pad, "R2", 3) == ISOBIT_OK);
  EXPECT(isobit_kernel_bind_size(pad, "C2", 3) == ISOBIT_OK);
  EXPECT(isobit_kernel_bind_dtype(pad, "F", ISOBIT_F32) == ISOBIT_OK);
  EXPECT(isobit_kernel_outputs(pad, arguments, 1, &arguments[1]) == ISOBIT_OK);
  EXPECT(arguments[1].rank == 2 && arguments[1].shape[0] == 3 && arguments[1].strides[0] == 3);
  arguments[1].data = y;
  EXPECT(isobit_kernel_launch(pad, arguments, 2, NULL, NULL, 0) == ISOBIT_OK);
  for (int i = 0; i < 9; ++i) EXPECT(y[i] == expected[i]);
  isobit_kernel_free(pad);
}

static void multiplies_through_a_workspace(void) {
  const char* text =
      "kernel twice(x: f32[dyn T, K], w: f32[K, K]) -> (y: f32[T, K]) {\n"
      "  let once[t, n] = dot(k: x[t, k], w[n, k])\n"
      "  y[t, n] = f32(sum(k: once[t, k] * w[n, k]))\n"
      "}";
  float x[2] = {1, 2};
  float w[4] = {1, 2, 3, 4};
  float y[2];
  size_t bytes = 0;
  isobit_kernel* twice = NULL;
  isobit_tensor arguments[3];
  arguments[0] = matrix(x, 1, 2);
  arguments[1] = matrix(w, 2, 2);
  arguments[2] = matrix(y, 1, 2);

  EXPECT(isobit_kernel_from_source(text, NULL, &twice) == ISOBIT_OK);
  EXPECT(isobit_kernel_prepare(twice, arguments, 3, &bytes) == ISOBIT_OK);
  void* workspace = malloc(bytes);
  EXPECT(isobit_kernel_launch(twice, arguments, 3, NULL, workspace, bytes) == ISOBIT_OK);
  EXPECT(y[0] == 27 && y[1] == 59);

  arguments[0].dtype = 99;
  EXPECT_ERROR(isobit_kernel_prepare(twice, arguments, 3, NULL), ISOBIT_ARGUMENT_ERROR, "99");
  arguments[0] = matrix(x, 1, 2);
  arguments[0].rank = 1000;
  EXPECT_ERROR(isobit_kernel_prepare(twice, arguments, 3, NULL), ISOBIT_ARGUMENT_ERROR, "1000");
  EXPECT_ERROR(isobit_kernel_prepare(twice, NULL, 3, NULL), ISOBIT_ARGUMENT_ERROR, "null");
  free(workspace);
  isobit_kernel_free(twice);
}

static void makes_variants_of_the_moe_layer(void) {
  isobit_moe_options options = {0};
  isobit_kernel* moe = NULL;
  EXPECT(isobit_kernel_moe(&options, &moe) == ISOBIT_OK);
  EXPECT(strncmp(isobit_kernel_signature(moe), "moe<F>(", 7) == 0);
  isobit_kernel_free(moe);

  options.weights_dtype = ISOBIT_F16;
  options.scales = ISOBIT_CHANNEL_SCALES;
  EXPECT_ERROR(isobit_kernel_moe(&options, &moe), ISOBIT_ARGUMENT_ERROR, "e4m3");
  options.codes_dtype = ISOBIT_E4M3_FNUZ;
  options.scales_dtype = ISOBIT_BF16;
  options.has_expert_map = options.has_w1_bias = options.has_w2_bias = 1;
  options.w2_bias_dtype = ISOBIT_F16;
  EXPECT(isobit_kernel_moe(&options, &moe) == ISOBIT_OK);
  EXPECT(strstr(isobit_kernel_signature(moe),
                "w2: e4m3fnuz[E, H, I], topk_weights: f16[T, S], topk_ids: index[T, S], "
                "w1_scale: bf16[E, 2*I], w2_scale: bf16[E, H], expert_map: index[G], "
                "w1_bias: f32[E, 2*I], w2_bias: f16[E, H])") != NULL);
  isobit_kernel_free(moe);

  const isobit_option more[] = {{"interleaved", "true"}, {"interleaved", "sideways"}};
  EXPECT(isobit_kernel_moe_with(&options, more, 1, &moe) == ISOBIT_OK);
  isobit_kernel_free(moe);
  EXPECT_ERROR(isobit_kernel_moe_with(&options, more + 1, 1, &moe), ISOBIT_ARGUMENT_ERROR,
               "interleaved must be true or false");
  EXPECT_ERROR(isobit_kernel_moe_with(&options, more, 2, &moe), ISOBIT_ARGUMENT_ERROR, "twice");
  EXPECT_ERROR(isobit_kernel_moe_with(&options, NULL, 1, &moe), ISOBIT_ARGUMENT_ERROR, "null");

  const isobit_option bias = {"w2_bias", "f16"};
  EXPECT(isobit_kernel_load("fused_experts", &moe) == ISOBIT_OK);
  EXPECT(isobit_kernel_bind_options(moe, &bias, 1) == ISOBIT_OK);
  EXPECT(strstr(isobit_kernel_signature(moe), "index[T, S], w2_bias: f16[E, H])") != NULL);
  isobit_kernel_free(moe);

  options.activation = "unheard_of";
  EXPECT_ERROR(isobit_kernel_moe(&options, &moe), ISOBIT_ARGUMENT_ERROR, "unheard_of");
  options.scales = 99;
  EXPECT_ERROR(isobit_kernel_moe(&options, &moe), ISOBIT_ARGUMENT_ERROR, "99");
  EXPECT_ERROR(isobit_kernel_moe(NULL, &moe), ISOBIT_ARGUMENT_ERROR, "null");
}

static void runs_a_batched_moe_layer_in_place(void) {
  const isobit_moe_options options = {.activation = "relu"};
  const isobit_option more[] = {
      {"layout", "batched"}, {"weighted", "false"}, {"row_out", "hidden_states"}};
  float rows[] = {2, 3, 4, 5}, w1[] = {1, 1, 1, 2}, w2[] = {1, 10};
  int32_t counts[] = {2, 1};
  const isobit_tensor arguments[] = {{rows, ISOBIT_F32, ISOBIT_CPU, 0, 3, {2, 2, 1}, {2, 1, 1}},
                                     {w1, ISOBIT_F32, ISOBIT_CPU, 0, 3, {2, 2, 1}, {2, 1, 1}},
                                     {w2, ISOBIT_F32, ISOBIT_CPU, 0, 3, {2, 1, 1}, {1, 1, 1}},
                                     {counts, ISOBIT_I32, ISOBIT_CPU, 0, 1, {2}, {1}}};
  isobit_kernel* moe = NULL;
  size_t bytes = 0;
  EXPECT(isobit_kernel_moe_with(&options, more, 3, &moe) == ISOBIT_OK);
  EXPECT(isobit_kernel_prepare(moe, arguments, 4, &bytes) == ISOBIT_OK);
  void* workspace = malloc(bytes);
  EXPECT(isobit_kernel_launch(moe, arguments, 4, NULL, workspace, bytes) == ISOBIT_OK);
  EXPECT(rows[0] == 4 && rows[1] == 9 && rows[2] == 320 && rows[3] == 5);
  free(workspace);
  isobit_kernel_free(moe);
}

static void routes_with_constants(void) {
  const char* names[] = {"K", "SIGMOID", "BIASED", "RENORMALIZE", "G", "TOP_G"};
  const int64_t sizes[] = {2, 0, 0, 1, 1, 1};
  float logits[4] = {0, 7, 1, 7};
  float weights[2];
  int32_t experts[2];
  size_t bytes = 0;
  isobit_kernel* route = NULL;
  isobit_tensor arguments[3];
  arguments[0] = matrix(logits, 1, 4);

  EXPECT(isobit_kernel_load("route", &route) == ISOBIT_OK);
  for (int i = 0; i < 6; ++i)
    EXPECT(isobit_kernel_bind_size(route, names[i], sizes[i]) == ISOBIT_OK);
  EXPECT_ERROR(isobit_kernel_bind_constant(route, "weight", 1), ISOBIT_ARGUMENT_ERROR, "'weight'");
  EXPECT(isobit_kernel_bind_constant(route, "scale", 3) == ISOBIT_OK);
  EXPECT(isobit_kernel_bind_constant(route, "bias", 0) == ISOBIT_OK);
  EXPECT(isobit_kernel_outputs(route, arguments, 1, &arguments[1]) == ISOBIT_OK);
  arguments[1].data = weights;
  arguments[2].data = experts;
  EXPECT(isobit_kernel_prepare(route, arguments, 3, &bytes) == ISOBIT_OK);
  void* workspace = malloc(bytes);
  EXPECT(isobit_kernel_launch(route, arguments, 3, NULL, workspace, bytes) == ISOBIT_OK);
  EXPECT(experts[0] == 1 && experts[1] == 3 && weights[0] == 1.5 && weights[1] == 1.5);
  free(workspace);
  isobit_kernel_free(route);
}

static void reports_errors_and_counts(void) {
  isobit_kernel* kernel = NULL;
  int64_t calls = 0;
  const char* text = NULL;
  EXPECT_ERROR(isobit_kernel_from_source("kernel (", NULL, &kernel), ISOBIT_COMPILE_ERROR, "^");
  EXPECT_ERROR(isobit_kernel_load("nothing", &kernel), ISOBIT_ARGUMENT_ERROR, "silu_and_mul");
  EXPECT_ERROR(isobit_kernel_load(NULL, &kernel), ISOBIT_ARGUMENT_ERROR, "null");
  EXPECT_ERROR(isobit_kernel_launch(NULL, NULL, 0, NULL, NULL, 0), ISOBIT_ARGUMENT_ERROR, "null");
  EXPECT(kernel == NULL);
  isobit_kernel_free(NULL);

  EXPECT(isobit_counter("calls", &calls) == ISOBIT_OK && calls == 3);
  EXPECT_ERROR(isobit_counter("cals", &calls), ISOBIT_ARGUMENT_ERROR, "cals");
  EXPECT(isobit_prometheus_stats(&text) == ISOBIT_OK);
  EXPECT(strstr(text, "\nisobit_calls_total 3\n") != NULL);
  EXPECT(strchr(isobit_version(), '.') != NULL);
}

int main(void) {
  pads_a_matrix();
  multiplies_through_a_workspace();
  makes_variants_of_the_moe_layer();
  routes_with_constants();
  reports_errors_and_counts();
  runs_a_batched_moe_layer_in_place();
  puts("The C ABI works.");
  return 0;
}
