#include "runtime/packing/launches.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <functional>
#include <numeric>
#include <string>

#include "language/sizes.h"
#include "runtime/calls/aliasing.h"
#include "runtime/devices/device.h"
#include "runtime/packing/layout.h"
#include "runtime/packing/published.h"
#include "support/arithmetic.h"
#include "support/error.h"
#include "support/once_map.h"
#include "templates/templates.h"

namespace isobit {
namespace runtime {
namespace {

constexpr int64_t kScratchAlignment = 256;

// A model packs the same few shapes in every layer, so these kernels are kept.
Kernel packing_kernel(std::string_view name, const Options& options = {},
                      const Bindings& bindings = {}) {
  static auto& kernels = *new OnceMap<std::string, Kernel>;
  const std::string text = with_options(*templates::kernel_source(name), options, name);
  return kernels.get(text + to_string(bindings),
                     [&] { return Kernel::from_source(text, name).with_bindings(bindings); });
}

// As [1, rows, columns]. `index` counts through all the leading axes.
TensorView matrix_at(const TensorView& view, int64_t index) {
  const int leading = view.rank - 2;
  TensorView matrix = view;
  for (int axis = leading - 1; axis >= 0; index /= view.shape[axis--]) {
    matrix = moved_by(matrix, index % view.shape[axis] * view.strides[axis] * size_of(view.dtype));
  }
  matrix.rank = 3;
  matrix.shape = {1, view.shape[leading], view.shape[leading + 1]};
  matrix.strides = {0, view.strides[leading], view.strides[leading + 1]};
  return matrix;
}

TensorView transposed(TensorView matrices) {
  std::swap(matrices.shape[1], matrices.shape[2]);
  std::swap(matrices.strides[1], matrices.strides[2]);
  return matrices;
}

std::string packing_text(const Packing& packing, std::span<const int64_t> leading) {
  std::vector<int64_t> shape(leading.begin(), leading.end());
  shape.insert(shape.end(), {packing.rows, packing.columns});
  std::string text = fmt::format("{}{}", format_name(packing.format), language::shape_text(shape));
  if (packing.format != PackedFormat::Int4) return text;
  return fmt::format("{} with {} scales for groups of {} and {}zeros", text,
                     name_of(packing.scale_dtype), packing.group, packing.has_zeros ? "" : "no ");
}

class LaunchLister {
 public:
  LaunchLister(const Weights& weights, const Packed& into, void* scratch)
      : from_(read_published(weights)), into_(into), scratch_(scratch) {
    parts_ = parts_of(into);
    if (from_.packing.format == PackedFormat::Lossless &&
        into.packing.format == PackedFormat::Plain) {
      from_.packing.format = PackedFormat::Plain;
    }
    const auto leading = into.storage.sizes().first(into.storage.rank - 1);
    const std::string given = packing_text(from_.packing, from_.leading);
    if (const std::string held = packing_text(into.packing, leading); held != given) {
      fail(ErrorKind::Argument, "pack: these weights are {}, but the storage is for {}", given,
           held);
    }
    matrices_ = std::reduce(leading.begin(), leading.end(), int64_t{1}, std::multiplies());
  }

  PackLaunches list() {
    if (into_.storage.elements() == 0) return {};
    if (from_.packing.format == PackedFormat::Plain) {
      for (int64_t i = 0; i < matrices_; ++i) {
        copy(matrix_at(from_.values.view, i), matrix_at(parts_.codes.front(), i));
      }
    } else if (from_.packing.format == PackedFormat::Lossless) {
      list_lossless();
    } else {
      if (into_.storage.rank == 1) {
        Packed one = into_;
        one.storage.rank = 2;
        one.storage.shape = {1, into_.storage.shape[0]};
        one.storage.strides = {0, 1};
        parts_ = parts_of(one);
      }
      list_codes();
      list_scales();
    }
    return std::move(result_);
  }

 private:
  TensorView scratch(DType dtype, std::span<const int64_t> shape) {
    const TensorView view = TensorView::compact(scratch_, dtype, shape, into_.storage.device);
    const auto offset = static_cast<int64_t>(result_.scratch_bytes);
    result_.scratch_bytes += round_up(view.elements() * size_of(dtype), kScratchAlignment);
    return moved_by(view, offset);
  }

  void copy(const TensorView& from, const TensorView& to) {
    result_.writes.push_back({pad_, {from, to}});
  }

  Kernel splitter(const Nibbles& words, int64_t columns) const {
    return packing_kernel("split_words", words.options,
                          {.sizes = {{"N", from_.packing.rows}, {"K", columns}}});
  }

  void list_lossless() {
    const Kernel kernel = packing_kernel("pack_bf16");
    const Kernel escaper = packing_kernel("pack_escapes");
    const TensorView trial_codes = scratch(DType::U32, matrix_at(parts_.codes[0], 0).sizes());
    const TensorView trial_headers = scratch(DType::U32, matrix_at(parts_.codes[1], 0).sizes());
    // Each flag has 16 bytes to itself, so that all the launches share one binary.
    constexpr int64_t kFlagStride = 4;
    result_.fits = scratch(DType::I32, std::array{matrices_, kFlagStride});
    for (int64_t i = 0; i < matrices_; ++i) {
      const TensorView weights = matrix_at(from_.values.view, i);
      const TensorView flag =
          moved_by(TensorView::compact(result_.fits.data, DType::I32, std::array<int64_t, 1>{1},
                                       into_.storage.device),
                   i * kFlagStride * size_of(DType::I32));
      const TensorView headers = matrix_at(parts_.codes[1], i);
      result_.trials.push_back({kernel, {weights, trial_codes, trial_headers, flag}});
      result_.writes.push_back({kernel, {weights, matrix_at(parts_.codes[0], i), headers, flag}});
      result_.writes.push_back({escaper, {weights, headers, matrix_at(parts_.codes[2], i)}});
    }
  }

  void list_codes() {
    const Packing& packing = from_.packing;
    const Kernel kernel =
        packing_kernel(packing.format == PackedFormat::Int4 ? "pack_u4" : "pack_e2m1");
    std::optional<Kernel> split;
    TensorView bytes;
    if (from_.values.view.dtype == DType::I32) {
      split = splitter(from_.values, packing.columns);
      bytes = scratch(DType::U8, std::array{int64_t{1}, packing.rows, packing.columns / 2});
    }
    for (int64_t i = 0; i < matrices_; ++i) {
      const TensorView codes = matrix_at(from_.values.view, i);
      if (split) result_.writes.push_back({*split, {codes, bytes}});
      result_.writes.push_back(
          {kernel, {split ? bytes : codes, matrix_at(parts_.codes.front(), i)}});
    }
  }

  void list_scales() {
    copy(transposed(*from_.scales), *parts_.scales);
    if (from_.zeros && from_.zeros->view.dtype == DType::I32) {
      const Kernel split = splitter(*from_.zeros, from_.scales->shape[2]);
      const TensorView bytes = scratch(DType::U8, from_.scales->sizes());
      result_.writes.push_back({split, {from_.zeros->view, bytes}});
      copy(transposed(bytes), *parts_.zeros);
    } else if (from_.zeros) {
      copy(transposed(from_.zeros->view), *parts_.zeros);
    }
    if (!from_.global_scales) return;
    TensorView runs = *parts_.global_scales;
    runs.rank = 3;
    runs.shape = from_.global_scales->shape;
    runs.strides = {runs.strides[0], runs.shape[2], 1};
    copy(*from_.global_scales, runs);
  }

  Published from_;
  const Packed& into_;
  void* scratch_;
  PackedParts parts_;
  int64_t matrices_ = 0;
  Kernel pad_ = packing_kernel("pad3");
  PackLaunches result_;
};

// Compiles them all, so that what is refused has written nothing.
size_t workspace_of(const PackLaunches& launches) {
  size_t most = 0;
  for (const auto* list : {&launches.trials, &launches.writes}) {
    for (const auto& [kernel, arguments] : *list) {
      most = std::max(most, kernel.workspace_bytes(arguments));
    }
  }
  return launches.scratch_bytes + most;
}

// The launches each see one part of the storage, so none of them could tell.
void refuse_overlap(const Weights& weights, const TensorView& storage) {
  for (const auto& view :
       {std::optional(weights.values), weights.scales, weights.zeros, weights.global_scale}) {
    if (view && footprint_of(*view) && footprint_of(storage) && overlaps(*view, storage)) {
      fail(ErrorKind::Argument, "pack: the weights overlap the storage that they are packed into");
    }
  }
}

}  // namespace

PackLaunches pack_launches(const Weights& weights, const Packed& into, void* scratch) {
  return LaunchLister(weights, into, scratch).list();
}

}  // namespace runtime

size_t pack_workspace_bytes(const Weights& weights, const Packed& into) {
  return runtime::workspace_of(runtime::pack_launches(weights, into, nullptr));
}

bool pack(const Weights& weights, const Packed& into, void* stream, Workspace workspace) {
  const runtime::PackLaunches launches = runtime::pack_launches(weights, into, workspace.data);
  runtime::refuse_overlap(weights, into.storage);
  const size_t needed = runtime::workspace_of(launches);
  if (needed > 0 && (workspace.bytes < needed || !workspace.data ||
                     reinterpret_cast<uintptr_t>(workspace.data) % 16 != 0)) {
    fail(ErrorKind::Argument, "pack needs a workspace of {} bytes, aligned to 16, but got {}",
         needed, workspace.bytes);
  }
  const Workspace rest{static_cast<std::byte*>(workspace.data) + launches.scratch_bytes,
                       workspace.bytes - launches.scratch_bytes};
  if (!launches.trials.empty()) {
    runtime::Device& device = runtime::open_device(into.storage.device);
    if (device.is_capturing(stream)) {
      fail(ErrorKind::Argument,
           "lossless packing waits for the device, so no graph can capture it");
    }
    for (const auto& [kernel, arguments] : launches.trials) kernel.launch(arguments, stream, rest);
    std::vector<int32_t> fits(launches.fits.elements());
    device.download(fits.data(), launches.fits.data, fits.size() * sizeof(int32_t), stream);
    for (size_t i = 0; i < fits.size(); i += launches.fits.shape[1]) {
      if (fits[i] == 0) return false;
    }
  }
  for (const auto& [kernel, arguments] : launches.writes) kernel.launch(arguments, stream, rest);
  return true;
}

}  // namespace isobit
