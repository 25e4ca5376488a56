/* isobit's C ABI, for C99 and for any language that can call C.
 *
 * No function throws or ends the process. One that can fail returns a status, leaves its results
 * untouched on failure, and keeps a message for isobit_last_error(). All are thread-safe, except
 * that a handle must not be in use while it is bound or freed. Later releases only add to this. */
#ifndef ISOBIT_ISOBIT_H
#define ISOBIT_ISOBIT_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum isobit_status {
  ISOBIT_OK = 0,
  ISOBIT_COMPILE_ERROR = 1,     /* Wrong kernel text. */
  ISOBIT_ARGUMENT_ERROR = 2,    /* A wrong tensor, name or file. */
  ISOBIT_ENVIRONMENT_ERROR = 3, /* A missing or failing driver, compiler or device. */
  ISOBIT_OUT_OF_MEMORY = 4,
  ISOBIT_INTERNAL_ERROR = 5 /* A fault in isobit. */
} isobit_status;

enum isobit_dtype {
  ISOBIT_F32 = 0,
  ISOBIT_F16 = 1,
  ISOBIT_BF16 = 2,
  ISOBIT_I8 = 3,
  ISOBIT_I16 = 4,
  ISOBIT_I32 = 5,
  ISOBIT_I64 = 6,
  ISOBIT_U8 = 7,
  ISOBIT_U16 = 8,
  ISOBIT_U32 = 9,
  ISOBIT_U64 = 10,
  ISOBIT_BOOL = 11,
  ISOBIT_F64 = 12,
  ISOBIT_E4M3 = 13,
  ISOBIT_E4M3_FNUZ = 14,
  ISOBIT_E5M2 = 15
};

enum isobit_device_kind { ISOBIT_CPU = 0, ISOBIT_CUDA = 1, ISOBIT_HIP = 2 };

#define ISOBIT_MAX_RANK 8

/* A view of the caller's memory. */
typedef struct isobit_tensor {
  void* data;
  int32_t dtype;       /* An isobit_dtype. */
  int32_t device_kind; /* An isobit_device_kind. */
  int32_t device_index;
  int32_t rank;
  int64_t shape[ISOBIT_MAX_RANK];
  int64_t strides[ISOBIT_MAX_RANK]; /* In elements. They may be zero or negative. */
} isobit_tensor;

/* How many FP8 weights share one scale, and the scales' shape for weights of [E, N, K]. */
enum isobit_moe_scales {
  ISOBIT_NO_SCALES = 0,      /* The weights have the model's dtype. */
  ISOBIT_BLOCK_SCALES = 1,   /* [E, ceil(N / 128), ceil(K / 128)], over gate and up together */
  ISOBIT_CHANNEL_SCALES = 2, /* [E, N] */
  ISOBIT_TENSOR_SCALES = 3   /* [E] */
};

/* A variant of the mixture-of-experts layer. All zeros give the shipped `moe`. The scales, the map
 * and the biases each add their inputs, in that order, after those of `moe`. */
typedef struct isobit_moe_options {
  const char* activation;  /* One that fused_experts.kern lists. Null means "silu". */
  int32_t weight_on_input; /* If not 0, the routing weight scales the expert's input. */
  int32_t weights_dtype;   /* Of the routing weights. */
  int32_t scales;          /* An isobit_moe_scales. */
  int32_t codes_dtype;     /* With scales, the experts' dtype: ISOBIT_E4M3 or ISOBIT_E4M3_FNUZ. */
  int32_t scales_dtype;
  int32_t has_expert_map; /* index[G]: from a global id to a local one, or -1. */
  int32_t has_w1_bias;    /* [E, 2*I] */
  int32_t w1_bias_dtype;
  int32_t has_w2_bias; /* [E, H] */
  int32_t w2_bias_dtype;
} isobit_moe_options;

/* An option that a kernel's text declares, or one of its tensors. The value is one word of kernel
 * text: "7.0", "true", "gelu" or "bf16". */
typedef struct isobit_option {
  const char* name;
  const char* value;
} isobit_option;

/* Matrices as a checkpoint has them. isobit/pack.h describes this and the next two. */
typedef struct isobit_weights {
  const char* format; /* Null means "lossless". */
  const isobit_tensor* values;
  const isobit_tensor* scales; /* Each of these three may be null. */
  const isobit_tensor* zeros;
  const isobit_tensor* global_scale;
  int64_t group;
} isobit_weights;

enum isobit_packed_format {
  ISOBIT_PLAIN = 0,
  ISOBIT_LOSSLESS = 1,
  ISOBIT_MXFP4 = 2,
  ISOBIT_NVFP4 = 3,
  ISOBIT_INT4 = 4
};

/* How one matrix is packed. */
typedef struct isobit_packing {
  int32_t format; /* An isobit_packed_format. */
  int32_t scale_dtype;
  int32_t has_zeros;
  int64_t rows;
  int64_t columns;
  int64_t group;
} isobit_packing;

#define ISOBIT_MAX_PACKED_ARGUMENTS 4

/* A kernel and all that has been compiled for it. Make one and keep it. */
typedef struct isobit_kernel isobit_kernel;

/* "0.1.0" */
const char* isobit_version(void);

/* Why this thread's last failed call failed. Valid until its next failure. */
const char* isobit_last_error(void);

/* A shipped kernel by its name, or "path.kern[:name]". */
isobit_status isobit_kernel_load(const char* name_or_path, isobit_kernel** kernel);

/* A kernel from its text. `name` picks one of several, and may be null. */
isobit_status isobit_kernel_from_source(const char* text, const char* name, isobit_kernel** kernel);

/* The layer that Python's fused_experts runs and that `isobit tune --model` tunes. */
isobit_status isobit_kernel_moe(const isobit_moe_options* options, isobit_kernel** kernel);

/* The same with `count` more of the options that fused_experts.kern declares. */
isobit_status isobit_kernel_moe_with(const isobit_moe_options* options, const isobit_option* more,
                                     size_t count, isobit_kernel** kernel);

/* Launches that are queued, or captured in a graph, stay valid. Null is allowed. */
void isobit_kernel_free(isobit_kernel* kernel);

/* These fix a size or a type that no input shows, such as pad's R2. */
isobit_status isobit_kernel_bind_size(isobit_kernel* kernel, const char* name, int64_t size);
isobit_status isobit_kernel_bind_dtype(isobit_kernel* kernel, const char* name, int32_t dtype);

/* Compiles a number in, in place of every element of an input, which calls then leave out. The
 * kernel must be the only one in its text. `isobit tune --model` tunes `route` with its `scale`
 * bound so, and with its `bias` bound to 0 if the model has none. */
isobit_status isobit_kernel_bind_constant(isobit_kernel* kernel, const char* input, float value);

/* Sets `count` of the kernel's options, which may change its parameters. */
isobit_status isobit_kernel_bind_options(isobit_kernel* kernel, const isobit_option* options,
                                         size_t count);

/* The declaration, on one line. Valid until the kernel is bound or freed. */
const char* isobit_kernel_signature(const isobit_kernel* kernel);

/* A call's arguments are the inputs, `inout` ones included, as declared; then the outputs. */
size_t isobit_kernel_input_count(const isobit_kernel* kernel);
size_t isobit_kernel_output_count(const isobit_kernel* kernel);

/* Describes the outputs for these inputs as compact tensors with null data. `outputs` has room for
 * isobit_kernel_output_count(). It needs no device and compiles nothing. */
isobit_status isobit_kernel_outputs(const isobit_kernel* kernel, const isobit_tensor* inputs,
                                    size_t count, isobit_tensor* outputs);

/* Compiles and loads all that the call needs, and tells how much workspace it takes. The outputs
 * may be left out, and are then taken to be compact and aligned to 16 bytes. Of the data pointers
 * only the alignment counts. `workspace_bytes` may be null. */
isobit_status isobit_kernel_prepare(const isobit_kernel* kernel, const isobit_tensor* arguments,
                                    size_t count, size_t* workspace_bytes);

/* Enqueues the kernel on a CUstream or a hipStream_t; the host runs it at once. It is safe in graph
 * capture. A call that isn't prepared compiles and loads code, which may wait for the device. The
 * workspace is on the arguments' device, aligned to 16 bytes; concurrent calls need one each. */
isobit_status isobit_kernel_launch(const isobit_kernel* kernel, const isobit_tensor* arguments,
                                   size_t count, void* stream, void* workspace,
                                   size_t workspace_bytes);

/* Checks the weights' shapes and dtypes, and tells how they pack. */
isobit_status isobit_packing_of(const isobit_weights* weights, isobit_packing* packing);

/* Packed storage is u8, with the weights' leading axes and then one of this size. */
isobit_status isobit_matrix_bytes(const isobit_packing* packing, int64_t* bytes);

/* Compiles all that isobit_pack() needs, and tells how much workspace it takes. */
isobit_status isobit_pack_prepare(const isobit_weights* weights, const isobit_packing* packing,
                                  const isobit_tensor* storage, size_t* workspace_bytes);

/* Packs on the stream. Lossless packing waits for it, and sets `fits` to 0 and writes nothing if
 * the weights are too irregular. They can then be packed with the format ISOBIT_PLAIN. */
isobit_status isobit_pack(const isobit_weights* weights, const isobit_packing* packing,
                          const isobit_tensor* storage, void* stream, void* workspace,
                          size_t workspace_bytes, int32_t* fits);

/* Has the kernel take packed weights as its parameter `name`. */
isobit_status isobit_kernel_bind_packed(isobit_kernel* kernel, const char* name,
                                        const isobit_packing* packing);

/* The tensors that a call then passes in that parameter's place. `arguments` has room for
 * ISOBIT_MAX_PACKED_ARGUMENTS. */
isobit_status isobit_packed_arguments(const isobit_packing* packing, const isobit_tensor* storage,
                                      isobit_tensor* arguments, size_t* count);

/* One of the process's counters: "compiles", "disk_hits", "launches" and so on. */
isobit_status isobit_counter(const char* name, int64_t* value);

/* All the counters in Prometheus' text format. Valid until this thread calls this again. */
isobit_status isobit_prometheus_stats(const char** text);

#ifdef __cplusplus
}
#endif

#endif
