#include "tuner/checking/tensors.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <vector>

#include "runtime/calls/aliasing.h"
#include "support/arithmetic.h"
#include "support/error.h"

namespace isobit::tuner {
namespace {

constexpr int64_t kAlignment = 256;
constexpr int64_t kHugePage = 2 << 20;

// How far below its first element a view reaches, through negative strides.
int64_t bytes_below(const TensorView& view) { return -runtime::footprint_of(view).value().begin; }

std::byte* lowest_address(const TensorView& view) {
  return static_cast<std::byte*>(view.data) - bytes_below(view);
}

// A view as equal runs of adjacent bytes, one at each position of its first `outer` axes.
struct Runs {
  int outer;
  int64_t bytes;
};

Runs runs_of(const TensorView& view) {
  int outer = view.rank;
  int64_t length = 1;
  while (outer > 0 && (view.strides[outer - 1] == length || view.shape[outer - 1] == 1)) {
    length *= view.shape[--outer];
  }
  return {outer, length * size_of(view.dtype)};
}

// Calls visit(offset from the lowest address, offset in a compact tensor, bytes) for each run.
template <typename Visit>
void for_each_run(const TensorView& view, const Visit& visit) {
  const Runs runs = runs_of(view);
  const int64_t total = value_bytes(view);
  const int64_t below = bytes_below(view);
  for (int64_t run = 0; run * runs.bytes < total; ++run) {
    int64_t offset = 0;
    int64_t rest = run;
    for (int axis = runs.outer - 1; axis >= 0; --axis) {
      offset += rest % view.shape[axis] * view.strides[axis];
      rest /= view.shape[axis];
    }
    visit(below + offset * size_of(view.dtype), run * runs.bytes, runs.bytes);
  }
}

std::vector<std::byte> download_bytes(runtime::Device& device, const std::byte* from,
                                      int64_t count) {
  std::vector<std::byte> bytes(count);
  if (count > 0) device.download(bytes.data(), from, count, nullptr);
  return bytes;
}

// Moving each run by itself pays when the gaps are far longer than the runs.
bool is_moved_by_runs(const TensorView& view) {
  constexpr int64_t kBytesPerTransfer = 1 << 20;
  const Runs runs = runs_of(view);
  return runs.outer == 0 || value_bytes(view) == 0 ||
         value_bytes(view) / runs.bytes < spanned_bytes(view) / kBytesPerTransfer;
}

bool all_are(std::span<const std::byte> bytes, uint8_t byte) {
  return std::ranges::count(bytes, std::byte{byte}) == std::ssize(bytes);
}

}  // namespace

int64_t value_bytes(const TensorView& view) { return view.elements() * size_of(view.dtype); }

int64_t spanned_bytes(const TensorView& view) {
  return runtime::footprint_of(view).value().bytes();
}

HostTensor::HostTensor(const TensorView& like) {
  const int64_t bytes = value_bytes(like);
  const int64_t alignment = bytes < kHugePage ? kAlignment : kHugePage;
  memory_.reset(std::aligned_alloc(alignment, round_up(bytes + 1, alignment)));
  if (!memory_) fail(ErrorKind::OutOfMemory, "the host has no room for {} bytes", bytes);
  // Page faults would take longer than generating the values.
  if (alignment == kHugePage) madvise(memory_.get(), bytes, MADV_HUGEPAGE);
  view_ = TensorView::compact(memory_.get(), like.dtype, like.sizes());
}

HostTensor HostTensor::clone() const {
  HostTensor copy(view_);
  std::memcpy(copy.view_.data, view_.data, value_bytes(view_));
  return copy;
}

std::span<std::byte> HostTensor::bytes() const {
  return {static_cast<std::byte*>(view_.data), static_cast<size_t>(value_bytes(view_))};
}

std::span<std::byte> HostTensor::row(int64_t index) const {
  const int64_t length = value_bytes(view_) / rows();
  return bytes().subspan(index * length, length);
}

HostTensor download(runtime::Device& device, const TensorView& from) {
  HostTensor to(from);
  std::byte* values = to.bytes().data();
  const std::byte* lowest = lowest_address(from);
  if (is_moved_by_runs(from)) {
    for_each_run(from, [&](int64_t placed, int64_t compact, int64_t count) {
      device.download(values + compact, lowest + placed, count, nullptr);
    });
    return to;
  }
  const auto span = download_bytes(device, lowest, spanned_bytes(from));
  for_each_run(from, [&](int64_t placed, int64_t compact, int64_t count) {
    std::memcpy(values + compact, &span[placed], count);
  });
  return to;
}

void upload(runtime::Device& device, const TensorView& to, const HostTensor& from) {
  const std::byte* values = from.bytes().data();
  std::byte* lowest = lowest_address(to);
  if (is_moved_by_runs(to)) {
    for_each_run(to, [&](int64_t placed, int64_t compact, int64_t count) {
      device.upload(lowest + placed, values + compact, count, nullptr);
    });
    return;
  }
  auto span = download_bytes(device, lowest, spanned_bytes(to));
  for_each_run(to, [&](int64_t placed, int64_t compact, int64_t count) {
    std::memcpy(&span[placed], values + compact, count);
  });
  device.upload(lowest, span.data(), span.size(), nullptr);
}

DeviceTensor::DeviceTensor(runtime::Device& device, const TensorView& layout, int64_t copies)
    : device_(&device),
      layout_(layout),
      origin_(round_up(kGuardBytes + bytes_below(layout), kAlignment) +
              static_cast<int64_t>(reinterpret_cast<uintptr_t>(layout.data) % kAlignment)),
      pitch_(
          round_up(origin_ - bytes_below(layout) + spanned_bytes(layout) + kGuardBytes, kGranule)),
      storage_(device, pitch_ * copies) {
  layout_.device = device.info().id;
}

TensorView DeviceTensor::view(int64_t copy) const {
  TensorView placed = layout_;
  placed.data = storage_.data() + copy * pitch_ + origin_;
  return placed;
}

void DeviceTensor::poison(uint8_t byte) const {
  device_->fill(storage_.data(), byte, storage_.bytes(), nullptr);
}

bool DeviceTensor::surroundings_hold(uint8_t byte) const {
  const TensorView placed = view();
  const std::byte* first = lowest_address(placed);
  const int64_t span = spanned_bytes(placed);
  const int64_t before = first - storage_.data();
  if (!holds_only(*device_, storage_.data(), before, byte) ||
      !holds_only(*device_, first + span, pitch_ - before - span, byte)) {
    return false;
  }
  if (span == value_bytes(placed)) return true;
  auto gaps = download_bytes(*device_, first, span);
  for_each_run(placed, [&](int64_t offset, int64_t /*compact*/, int64_t count) {
    std::memset(&gaps[offset], byte, count);
  });
  return all_are(gaps, byte);
}

void DeviceTensor::replicate(const TensorView& source) const {
  if (source.elements() == 0) return;
  device_->copy(lowest_address(view()), lowest_address(source), spanned_bytes(source), nullptr);
  const auto total = static_cast<int64_t>(storage_.bytes());
  for (int64_t done = pitch_; done < total; done *= 2) {
    device_->copy(storage_.data() + done, storage_.data(), std::min(done, total - done), nullptr);
  }
}

void DeviceTensor::assign(const DeviceTensor& source) const {
  ISOBIT_ASSERT(source.storage_.bytes() == storage_.bytes());
  device_->copy(storage_.data(), source.storage_.data(), storage_.bytes(), nullptr);
}

bool holds_only(runtime::Device& device, const std::byte* memory, int64_t count, uint8_t byte) {
  return all_are(download_bytes(device, memory, count), byte);
}

}  // namespace isobit::tuner
