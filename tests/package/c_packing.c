/* A C99 program that packs MXFP4 weights and multiplies by them. */
#include <isobit/isobit.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void expect(int holds, int line) {
  if (holds) return;
  fprintf(stderr, "c_packing.c:%d fails; the last error is: %s\n", line, isobit_last_error());
  exit(1);
}

#define EXPECT(condition) expect(condition, __LINE__)

static isobit_tensor matrix(void* data, int32_t dtype, int64_t rows, int64_t columns) {
  isobit_tensor tensor = {data, dtype, ISOBIT_CPU, 0, 2, {rows, columns}, {columns, 1}};
  return tensor;
}

int main(void) {
  /* The rows are (1, 6, 0.5, -2) times 2, and (-1, 0, 0, 3) times 0.5. */
  uint8_t code_bytes[4] = {0x72, 0xc1, 0x0a, 0x50};
  uint8_t scale_bytes[2] = {128, 126};
  float x[4] = {1, 10, 100, 1000};
  float y[2];
  const isobit_tensor codes = matrix(code_bytes, ISOBIT_U8, 2, 2);
  isobit_tensor scales = matrix(scale_bytes, ISOBIT_U8, 1, 2);
  const isobit_weights weights = {"mxfp4", &codes, &scales, NULL, NULL, 0};
  isobit_tensor storage = {NULL, ISOBIT_U8, ISOBIT_CPU, 0, 1, {0}, {1}};
  isobit_tensor arguments[2 + ISOBIT_MAX_PACKED_ARGUMENTS];
  isobit_packing packing;
  isobit_kernel* linear = NULL;
  size_t bytes = 0;
  size_t count = 0;
  int32_t fits = 0;

  EXPECT(isobit_packing_of(&weights, &packing) == ISOBIT_ARGUMENT_ERROR);
  EXPECT(strstr(isobit_last_error(), "must be [2, 1]") != NULL);
  scales = matrix(scale_bytes, ISOBIT_U8, 2, 1);
  EXPECT(isobit_packing_of(&weights, &packing) == ISOBIT_OK);
  EXPECT(packing.format == ISOBIT_MXFP4 && packing.rows == 2 && packing.columns == 4);
  EXPECT(isobit_matrix_bytes(&packing, &storage.shape[0]) == ISOBIT_OK);
  storage.data = malloc((size_t)storage.shape[0]);
  EXPECT(isobit_pack_prepare(&weights, &packing, &storage, &bytes) == ISOBIT_OK);
  void* workspace = malloc(bytes + 1);
  EXPECT(isobit_pack(&weights, &packing, &storage, NULL, workspace, bytes, &fits) == ISOBIT_OK);
  EXPECT(fits);
  free(workspace);

  EXPECT(isobit_kernel_load("linear", &linear) == ISOBIT_OK);
  EXPECT(isobit_kernel_bind_packed(linear, "w", &packing) == ISOBIT_OK);
  arguments[0] = matrix(x, ISOBIT_F32, 1, 4);
  EXPECT(isobit_packed_arguments(&packing, &storage, &arguments[1], &count) == ISOBIT_OK);
  arguments[1 + count] = matrix(y, ISOBIT_F32, 1, 2);
  EXPECT(isobit_kernel_prepare(linear, arguments, count + 2, &bytes) == ISOBIT_OK);
  workspace = malloc(bytes + 1);
  EXPECT(isobit_kernel_launch(linear, arguments, count + 2, NULL, workspace, bytes) == ISOBIT_OK);
  EXPECT(y[0] == -3778 && y[1] == 1499.5);

  packing.columns = -1;
  EXPECT(isobit_packed_arguments(&packing, &storage, arguments, &count) == ISOBIT_ARGUMENT_ERROR);
  EXPECT(isobit_pack(NULL, &packing, &storage, NULL, NULL, 0, &fits) == ISOBIT_ARGUMENT_ERROR);
  isobit_kernel_free(linear);
  free(workspace);
  free(storage.data);
  return 0;
}
