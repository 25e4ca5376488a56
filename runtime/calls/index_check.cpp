#include "runtime/calls/index_check.h"

#include <algorithm>
#include <vector>

#include "runtime/calls/aliasing.h"
#include "support/environment.h"
#include "support/error.h"
#include "support/ieee_arithmetic.h"
#include "support/log.h"

namespace isobit::runtime {
namespace {

constinit IndexChecker installed = nullptr;

}  // namespace

void install_index_checker(IndexChecker checker) { installed = checker; }

bool has_loaded_indices(const language::Program& program) {
  for (language::NodeId id = 0; id < program.node_count(); ++id) {
    if (program[id].checked != 0) return true;
  }
  return std::ranges::any_of(program.stores, [](const auto& store) { return store.checked != 0; });
}

void check_indices_if_asked(const language::Program& program, std::span<const TensorView> tensors,
                            std::span<const int64_t> dyn, Device& device, Stream stream) {
  if (!flag_variable("ISOBIT_CHECK_INDICES")) return;
  ISOBIT_ASSERT(installed);
  const IeeeArithmetic ieee;
  if (device.is_capturing(stream)) {
    warn_once("ISOBIT_CHECK_INDICES", "ISOBIT_CHECK_INDICES can't check a call in a graph capture");
    return;
  }
  std::vector<TensorView> on_host(tensors.begin(), tensors.end());
  std::vector<Buffer> copies;
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (tensors[i].device.kind == DeviceKind::Cpu) break;
    const Footprint footprint = *footprint_of(tensors[i]);
    const Buffer& copy = copies.emplace_back(open_device({}), footprint.bytes());
    if (program.tensors[i].role != Role::Output) {
      device.download(copy.data(), static_cast<std::byte*>(tensors[i].data) + footprint.begin,
                      copy.bytes(), stream);
    }
    on_host[i].data = copy.data() - footprint.begin;
    on_host[i].device = {};
  }
  installed(program, on_host, dyn, device.target().unit);
}

}  // namespace isobit::runtime
