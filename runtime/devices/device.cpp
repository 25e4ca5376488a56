#include "runtime/devices/device.h"

#include <chrono>
#include <cstdlib>
#include <cstring>

#include "support/error.h"
#include "support/text.h"

namespace isobit::runtime {
namespace {

class RepeatedCall : public Recording {
 public:
  explicit RepeatedCall(std::function<void(Stream)> run) : run_(std::move(run)) {}

  double replay() override {
    using Clock = std::chrono::steady_clock;
    const Clock::time_point start = Clock::now();
    run_(nullptr);
    return std::chrono::duration<double, std::micro>(Clock::now() - start).count();
  }

 private:
  std::function<void(Stream)> run_;
};

}  // namespace

std::string sku_of(const Target& target) {
  return fmt::format("{}-{}", target.name, target.processors);
}

Target parse_sku(std::string_view text) {
  const auto parts = split(text, '-');
  Target target = find_target(parts[0]);
  if (parts.size() == 1) return target.is_gpu() ? target : open_device({}).target();
  const auto processors = parse_integer(parts[1]);
  if (parts.size() > 2 || !processors || *processors < 1 || *processors > 4096) {
    fail(ErrorKind::Argument, "'{}' is not a target or a SKU; write one as sm_90a or sm_90a-132",
         text);
  }
  target.processors = static_cast<int>(*processors);
  return target;
}

void* Device::allocate(size_t bytes) {
  void* memory = nullptr;
  if (posix_memalign(&memory, 256, bytes) != 0) {
    fail(ErrorKind::OutOfMemory, "the host has no room for {} bytes", bytes);
  }
  return memory;
}

void Device::release(void* memory) noexcept { std::free(memory); }

void Device::upload(void* to, const void* from_host, size_t bytes, Stream /*stream*/) {
  if (bytes > 0) std::memcpy(to, from_host, bytes);
}

void Device::download(void* to_host, const void* from, size_t bytes, Stream /*stream*/) {
  if (bytes > 0) std::memcpy(to_host, from, bytes);
}

void Device::copy(void* to, const void* from, size_t bytes, Stream /*stream*/) {
  if (bytes > 0) std::memcpy(to, from, bytes);
}

void Device::fill(void* to, uint8_t byte, size_t bytes, Stream /*stream*/) {
  if (bytes > 0) std::memset(to, byte, bytes);
}

std::unique_ptr<Recording> Device::record(std::function<void(Stream)> enqueue) {
  return std::make_unique<RepeatedCall>(std::move(enqueue));
}

}  // namespace isobit::runtime
