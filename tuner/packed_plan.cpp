#include "tuner/packed_plan.h"

#include <array>

#include "runtime/calls/specialization.h"
#include "runtime/packing/launches.h"
#include "runtime/packing/published.h"

namespace isobit::tuner {
namespace {

// Code depends on no more of an address than this.
constexpr uintptr_t kWidestAlignment = 16;

Case case_of_launch(const runtime::PackLaunch& launch) {
  const language::Definition& kernel = runtime::definition_of(launch.kernel);
  Case item{launch.kernel, language::bind(kernel, launch.arguments, launch.kernel.bindings())};
  for (size_t i = 0; i < launch.arguments.size(); ++i) {
    const TensorView& view = launch.arguments[i];
    const auto bytes = reinterpret_cast<uintptr_t>(view.data) % kWidestAlignment;
    item.placements[kernel.signature.parameters[i].name] = {
        .strides = {view.strides.begin(), view.strides.begin() + view.rank},
        .offset = static_cast<int64_t>(bytes) / size_of(view.dtype)};
  }
  return item;
}

void add_packing(const Weights& weights, Workload& cases) {
  const Packing packing = packing_of(weights);
  const std::array shape{weights.values.shape[0], matrix_bytes(packing)};
  const Packed into{packing, TensorView::compact(nullptr, DType::U8, shape)};
  // A trial has the layouts of the launch that it stands for.
  for (const auto& launch : runtime::pack_launches(weights, into, nullptr).writes) {
    cases.push_back(case_of_launch(launch));
  }
  if (packing.format != PackedFormat::Lossless) return;
  // An engine updates an expert by unpacking it, writing to it and packing it again.
  const std::string unpack =
      with_options(Kernel::load("unpack").source(), packed_options(packing, "w"));
  cases.push_back(
      {Kernel::from_source(unpack),
       {{{"E", 1}, {"N", packing.rows}, {"K", packing.columns}}, {{"F", DType::BF16}}}});
}

}  // namespace

PackedExperts packed_experts(const WeightFormat& format, const Bindings& layer, bool is_gated) {
  const int64_t hidden = layer.sizes.at("H");
  const int64_t width = layer.sizes.at("I");
  PackedExperts experts;
  const auto add = [&](const char* name, int64_t parts, int64_t rows, int64_t columns) {
    const Packing sizes{
        .rows = parts * rows,
        .columns = columns,
        .group = format.group,
        .scale_dtype = layer.dtypes.at("F") == DType::F16 ? DType::F16 : DType::BF16,
        .has_zeros = format.has_zeros};
    const auto layout = [&](const std::string& source) {
      return runtime::published_layout(source, layer.sizes.at("E"), sizes, parts);
    };
    experts.options.merge(packed_options(packing_of(layout(format.packed_from)), name));
    add_packing(layout(format.packed_from), experts.packing);
    // Engines may transpose compressed-tensors' words as they load them.
    if (format.packed_from == "int4") add_packing(layout("gptq_v2"), experts.packing);
  };
  add("w1", is_gated ? 2 : 1, width, hidden);
  add("w2", 1, hidden, width);
  return experts;
}

}  // namespace isobit::tuner
