// The C ABI, over the C++ API.
#include <algorithm>
#include <new>

#include "isobit/constants.h"
#include "isobit/isobit.h"
#include "isobit/kernel.h"
#include "isobit/moe.h"
#include "isobit/pack.h"
#include "isobit/system.h"
#include "runtime/loading/build_id.h"
#include "support/error.h"
#include "support/headroom.h"

struct isobit_kernel {
  isobit::Kernel kernel;
};

namespace isobit {
namespace {

static_assert(ISOBIT_MAX_RANK == kMaxRank);
static_assert(ISOBIT_E5M2 == static_cast<int>(DType::E5M2) && ISOBIT_E5M2 + 1 == kDTypes.size());
static_assert(ISOBIT_HIP == static_cast<int>(DeviceKind::Hip));
static_assert(ISOBIT_TENSOR_SCALES == static_cast<int>(MoeScales::Tensor) + 1);
static_assert(ISOBIT_INT4 == static_cast<int>(PackedFormat::Int4));
static_assert(ISOBIT_INTERNAL_ERROR == static_cast<int>(ErrorKind::Internal) + 1);

// What the results of a thread's calls point into.
struct Storage {
  std::string error;
  std::string stats;
  std::vector<TensorView> views;
};

thread_local const char* last_error = "";

isobit_status failure(isobit_status status, const char* message) noexcept {
  try {
    last_error = per_thread<Storage>().error.assign(message).c_str();
  } catch (const std::bad_alloc&) {
    last_error = "out of memory";
  }
  return status;
}

template <typename Body>
isobit_status guarded(const Body& body) noexcept {
  try {
    body();
    return ISOBIT_OK;
  } catch (const Error& error) {
    return failure(static_cast<isobit_status>(static_cast<int>(error.kind()) + 1), error.what());
  } catch (const std::bad_alloc&) {
    return failure(ISOBIT_OUT_OF_MEMORY, "out of memory");
  } catch (const std::exception& error) {
    return failure(ISOBIT_INTERNAL_ERROR, error.what());
  } catch (...) {
    return failure(ISOBIT_INTERNAL_ERROR, "an unknown exception");
  }
}

template <typename T>
T* required(T* pointer, std::string_view name) {
  if (!pointer) fail(ErrorKind::Argument, "`{}` is null", name);
  return pointer;
}

const Kernel& kernel_of(const isobit_kernel* handle) { return required(handle, "kernel")->kernel; }

DType to_dtype(int32_t number) {
  if (number < 0 || number >= std::ssize(kDTypes)) {
    fail(ErrorKind::Argument, "{} is not an isobit_dtype", number);
  }
  return static_cast<DType>(number);
}

TensorView to_view(const isobit_tensor& tensor) {
  if (tensor.device_kind < ISOBIT_CPU || tensor.device_kind > ISOBIT_HIP) {
    fail(ErrorKind::Argument, "{} is not an isobit_device_kind", tensor.device_kind);
  }
  return {tensor.data,
          to_dtype(tensor.dtype),
          {static_cast<DeviceKind>(tensor.device_kind), tensor.device_index},
          tensor.rank,
          std::to_array(tensor.shape),
          std::to_array(tensor.strides)};
}

isobit_tensor to_tensor(const TensorView& view) {
  isobit_tensor tensor{view.data, static_cast<int32_t>(view.dtype),
                       static_cast<int32_t>(view.device.kind), view.device.index, view.rank};
  std::ranges::copy(view.shape, tensor.shape);
  std::ranges::copy(view.strides, tensor.strides);
  return tensor;
}

Options to_options(const isobit_option* given, size_t count) {
  Options options;
  for (size_t i = 0; i < count; ++i) {
    const char* name = required(required(given, "options")[i].name, "name");
    if (!options.emplace(name, required(given[i].value, "value")).second) {
      fail(ErrorKind::Argument, "the option '{}' is given twice", name);
    }
  }
  return options;
}

MoeOptions to_options(const isobit_moe_options& given) {
  MoeOptions options{.weight_on_input = given.weight_on_input != 0,
                     .weights = to_dtype(given.weights_dtype),
                     .expert_map = given.has_expert_map != 0};
  if (given.activation) options.activation = given.activation;
  if (given.has_w1_bias != 0) options.w1_bias = to_dtype(given.w1_bias_dtype);
  if (given.has_w2_bias != 0) options.w2_bias = to_dtype(given.w2_bias_dtype);
  if (given.scales == ISOBIT_NO_SCALES) return options;
  if (given.scales < ISOBIT_BLOCK_SCALES || given.scales > ISOBIT_TENSOR_SCALES) {
    fail(ErrorKind::Argument, "{} is not an isobit_moe_scales", given.scales);
  }
  options.scales = static_cast<MoeScales>(given.scales - 1);
  options.codes = to_dtype(given.codes_dtype);
  options.scale_dtype = to_dtype(given.scales_dtype);
  return options;
}

Weights to_weights(const isobit_weights* given) {
  const auto optional = [](const isobit_tensor* tensor) {
    return tensor ? std::optional(to_view(*tensor)) : std::nullopt;
  };
  return {required(given, "weights")->format ? given->format : "lossless",
          to_view(*required(given->values, "values")),
          optional(given->scales),
          optional(given->zeros),
          optional(given->global_scale),
          given->group};
}

Packing to_packing(const isobit_packing* given) {
  const int32_t format = required(given, "packing")->format;
  if (format < ISOBIT_PLAIN || format > ISOBIT_INT4) {
    fail(ErrorKind::Argument, "{} is not an isobit_packed_format", format);
  }
  return {static_cast<PackedFormat>(format), given->rows,          given->columns, given->group,
          to_dtype(given->scale_dtype),      given->has_zeros != 0};
}

Packed to_packed(const isobit_packing* packing, const isobit_tensor* storage) {
  return {to_packing(packing), to_view(*required(storage, "storage"))};
}

// Valid until the thread's next call. The storage is reused, so that a launch allocates nothing.
std::span<const TensorView> to_views(const isobit_kernel* kernel, const isobit_tensor* tensors,
                                     size_t count) {
  const Signature& signature = kernel_of(kernel).signature();
  if (count > signature.parameters.size()) {
    fail(ErrorKind::Argument, "{} got {} tensors: {}", signature.name, count, signature.text);
  }
  std::vector<TensorView>& views = per_thread<Storage>().views;
  views.clear();
  for (size_t i = 0; i < count; ++i) views.push_back(to_view(required(tensors, "arguments")[i]));
  return views;
}

void hand_over(Kernel kernel, isobit_kernel** handle) {
  required(handle, "kernel");
  *handle = new isobit_kernel{std::move(kernel)};
}

void bind(isobit_kernel* handle, const Bindings& bindings) {
  const Kernel bound = kernel_of(handle).with_bindings(bindings);
  handle->kernel = bound;
}

void set_options(isobit_kernel* handle, const Options& options) {
  const Kernel& old = kernel_of(handle);
  const std::string& name = old.signature().name;
  const std::string text = with_options(old.source(), options, name);
  handle->kernel = Kernel::from_source(text, name).with_bindings(old.bindings());
}

}  // namespace
}  // namespace isobit

using namespace isobit;

const char* isobit_version() { return runtime::release(); }

const char* isobit_last_error() { return last_error; }

isobit_status isobit_kernel_load(const char* name_or_path, isobit_kernel** kernel) {
  return guarded([&] { hand_over(Kernel::load(required(name_or_path, "name_or_path")), kernel); });
}

isobit_status isobit_kernel_from_source(const char* text, const char* name,
                                        isobit_kernel** kernel) {
  return guarded(
      [&] { hand_over(Kernel::from_source(required(text, "text"), name ? name : ""), kernel); });
}

isobit_status isobit_kernel_moe(const isobit_moe_options* options, isobit_kernel** kernel) {
  return isobit_kernel_moe_with(options, nullptr, 0, kernel);
}

isobit_status isobit_kernel_moe_with(const isobit_moe_options* options, const isobit_option* more,
                                     size_t count, isobit_kernel** kernel) {
  return guarded([&] {
    MoeOptions all = to_options(*required(options, "options"));
    all.more = to_options(more, count);
    hand_over(Kernel::from_source(moe_source(all)), kernel);
  });
}

void isobit_kernel_free(isobit_kernel* kernel) { delete kernel; }

isobit_status isobit_kernel_bind_size(isobit_kernel* kernel, const char* name, int64_t size) {
  return guarded([&] { bind(kernel, {.sizes = {{required(name, "name"), size}}}); });
}

isobit_status isobit_kernel_bind_dtype(isobit_kernel* kernel, const char* name, int32_t dtype) {
  return guarded([&] { bind(kernel, {.dtypes = {{required(name, "name"), to_dtype(dtype)}}}); });
}

isobit_status isobit_kernel_bind_constant(isobit_kernel* kernel, const char* input, float value) {
  return guarded([&] {
    const Kernel& old = kernel_of(kernel);
    const std::string text = with_constant(old.source(), required(input, "input"), value);
    kernel->kernel = Kernel::from_source(text).with_bindings(old.bindings());
  });
}

isobit_status isobit_kernel_bind_options(isobit_kernel* kernel, const isobit_option* options,
                                         size_t count) {
  return guarded([&] { set_options(kernel, to_options(options, count)); });
}

const char* isobit_kernel_signature(const isobit_kernel* kernel) {
  return kernel ? kernel->kernel.signature().text.c_str() : "";
}

size_t isobit_kernel_input_count(const isobit_kernel* kernel) {
  if (!kernel) return 0;
  return kernel->kernel.signature().parameters.size() - isobit_kernel_output_count(kernel);
}

size_t isobit_kernel_output_count(const isobit_kernel* kernel) {
  if (!kernel) return 0;
  return std::ranges::count(kernel->kernel.signature().parameters, Role::Output, &Parameter::role);
}

isobit_status isobit_kernel_outputs(const isobit_kernel* kernel, const isobit_tensor* inputs,
                                    size_t count, isobit_tensor* outputs) {
  return guarded([&] {
    const auto views = kernel_of(kernel).outputs(to_views(kernel, inputs, count));
    if (!views.empty()) std::ranges::transform(views, required(outputs, "outputs"), to_tensor);
  });
}

isobit_status isobit_kernel_prepare(const isobit_kernel* kernel, const isobit_tensor* arguments,
                                    size_t count, size_t* workspace_bytes) {
  return guarded([&] {
    const size_t bytes = kernel_of(kernel).workspace_bytes(to_views(kernel, arguments, count));
    if (workspace_bytes) *workspace_bytes = bytes;
  });
}

isobit_status isobit_kernel_launch(const isobit_kernel* kernel, const isobit_tensor* arguments,
                                   size_t count, void* stream, void* workspace,
                                   size_t workspace_bytes) {
  return guarded([&] {
    kernel_of(kernel).launch(to_views(kernel, arguments, count), stream,
                             Workspace{workspace, workspace_bytes});
  });
}

isobit_status isobit_packing_of(const isobit_weights* weights, isobit_packing* packing) {
  return guarded([&] {
    const Packing found = packing_of(to_weights(weights));
    *required(packing, "packing") = {static_cast<int32_t>(found.format),
                                     static_cast<int32_t>(found.scale_dtype),
                                     found.has_zeros,
                                     found.rows,
                                     found.columns,
                                     found.group};
  });
}

isobit_status isobit_matrix_bytes(const isobit_packing* packing, int64_t* bytes) {
  return guarded([&] { *required(bytes, "bytes") = matrix_bytes(to_packing(packing)); });
}

isobit_status isobit_pack_prepare(const isobit_weights* weights, const isobit_packing* packing,
                                  const isobit_tensor* storage, size_t* workspace_bytes) {
  return guarded([&] {
    const size_t bytes = pack_workspace_bytes(to_weights(weights), to_packed(packing, storage));
    if (workspace_bytes) *workspace_bytes = bytes;
  });
}

isobit_status isobit_pack(const isobit_weights* weights, const isobit_packing* packing,
                          const isobit_tensor* storage, void* stream, void* workspace,
                          size_t workspace_bytes, int32_t* fits) {
  return guarded([&] {
    required(fits, "fits");
    *fits = pack(to_weights(weights), to_packed(packing, storage), stream,
                 {workspace, workspace_bytes});
  });
}

isobit_status isobit_kernel_bind_packed(isobit_kernel* kernel, const char* name,
                                        const isobit_packing* packing) {
  return guarded(
      [&] { set_options(kernel, packed_options(to_packing(packing), required(name, "name"))); });
}

isobit_status isobit_packed_arguments(const isobit_packing* packing, const isobit_tensor* storage,
                                      isobit_tensor* arguments, size_t* count) {
  return guarded([&] {
    required(count, "count");
    const std::vector<TensorView> views = packed_arguments(to_packed(packing, storage));
    std::ranges::transform(views, required(arguments, "arguments"), to_tensor);
    *count = views.size();
  });
}

isobit_status isobit_counter(const char* name, int64_t* value) {
  return guarded([&] {
    const std::vector<Counter> counters = stats();
    const auto found =
        std::ranges::find(counters, std::string_view(required(name, "name")), &Counter::name);
    if (found == counters.end()) fail(ErrorKind::Argument, "there is no counter '{}'", name);
    *required(value, "value") = found->value;
  });
}

isobit_status isobit_prometheus_stats(const char** text) {
  return guarded([&] {
    std::string& kept = per_thread<Storage>().stats;
    kept = prometheus_stats();
    *required(text, "text") = kept.c_str();
  });
}
