#include "tuner/checking/instruments.h"

#include <algorithm>
#include <array>
#include <bit>
#include <limits>

#include "runtime/calls/specialization.h"
#include "support/arithmetic.h"
#include "support/thread_pool.h"

namespace isobit::tuner {
namespace {

constexpr int64_t kRow = 4096;
static_assert(DeviceTensor::kGranule % (kRow * sizeof(int64_t)) == 0);

// mix() is one-to-one in the value, so a single changed element always changes its row's sum.
constexpr std::string_view kSource = R"(
fn stir(h) = h ^ ((h >> 32) & 4294967295)
fn mix(value, place) = stir((value + place * 2685821657736338717) * 6364136223846793005)

kernel hash_words<W>(x: W[dyn N, K]) -> (y: i64[N]) {
  y[n] = i64(sum(k: mix(x[n, k], k)))
}

kernel hash_floats<W>(x: W[dyn N, K]) -> (y: i64[N]) {
  y[n] = i64(sum(k: mix(bits(x[n, k]), k)))
}

kernel read<W>(x: W[dyn N, K]) -> (y: W[N]) {
  y[n] = W(sum(k: x[n, k]))
}

kernel copy<W>(x: W[dyn N, K]) -> (y: W[N, K]) {
  y[n, k] = x[n, k]
}
)";

constexpr std::array<int64_t, 1> kManyRows{16384};

codegen::Problem problem_of(std::string_view name, DType dtype, const Target& target) {
  const Kernel kernel = Kernel::from_source(kSource, name, "<tuner>");
  return runtime::specialize(runtime::definition_of(kernel), {{{"K", kRow}}, {{"W", dtype}}},
                             target)
      .problem;
}

// A one-stage kernel under each of its most promising schedules.
std::vector<std::optional<runtime::Pipeline>> variants_of(std::string_view name,
                                                          runtime::Device& device, size_t limit) {
  const codegen::Problem problem = problem_of(name, DType::F32, device.target());
  const auto schedules = codegen::stage_schedules(problem, 0, kManyRows);
  std::vector<std::optional<runtime::Pipeline>> variants(std::min(schedules.size(), limit));
  parallel_for(std::ssize(variants), [&](int64_t i) {
    variants[i].emplace(device, problem, codegen::Schedule{schedules[i]});
  });
  return variants;
}

// Room for `bytes` of f32 rows, and after them for the sums of the rows.
runtime::Buffer readable_memory(runtime::Device& device, int64_t bytes) {
  runtime::Buffer memory(device, bytes + bytes / kRow);
  device.fill(memory.data(), 0x3c, memory.bytes(), nullptr);
  return memory;
}

}  // namespace

const runtime::Pipeline& Instruments::pipeline(std::string_view name, DType dtype) {
  if (const auto found = pipelines_.find({name, dtype}); found != pipelines_.end()) {
    return found->second;
  }
  const codegen::Problem problem = problem_of(name, dtype, device_.target());
  return pipelines_
      .try_emplace({name, dtype}, device_, problem, codegen::default_schedule(problem, kManyRows))
      .first->second;
}

void Instruments::run(const runtime::Pipeline& kernel, std::byte* from, std::byte* to,
                      int64_t bytes, runtime::Stream stream) const {
  const language::Program& program = kernel.executable().program;
  const std::array<int64_t, 1> rows{bytes / kRow / size_of(program.tensors[0].dtype)};
  std::array views{runtime::compact_view(program, 0, rows, device_.info().id),
                   runtime::compact_view(program, 1, rows, device_.info().id)};
  views[0].data = from;
  views[1].data = to;
  kernel.run(views, rows, nullptr, stream);
}

std::vector<int64_t> Instruments::fingerprint(const DeviceTensor& tensor, bool merge_nans) {
  constexpr std::array kWords{DType::U8, DType::U16, DType::U32, DType::I64};
  const DType dtype = tensor.view().dtype;
  const runtime::Pipeline& kernel =
      merge_nans ? pipeline("hash_floats", dtype)
                 : pipeline("hash_words", kWords[std::countr_zero<unsigned>(size_of(dtype))]);
  const auto bytes = static_cast<int64_t>(tensor.storage().bytes());
  std::vector<int64_t> hashes(bytes / kRow / size_of(dtype));
  const size_t hash_bytes = std::span(hashes).size_bytes();
  if (!hashes_ || hashes_->bytes() < hash_bytes) hashes_.emplace(device_, hash_bytes);
  run(kernel, tensor.storage().data(), hashes_->data(), bytes, nullptr);
  device_.download(hashes.data(), hashes_->data(), hash_bytes, nullptr);
  return hashes;
}

void Instruments::evict_cache() {
  const int64_t bytes = round_up(2 * device_.info().l2_bytes + 1, DeviceTensor::kGranule);
  if (!ballast_) ballast_ = readable_memory(device_, bytes);
  run(pipeline("read", DType::F32), ballast_->data(), ballast_->data() + bytes, bytes, nullptr);
}

double Instruments::best_microseconds(std::string_view name, const runtime::Buffer& memory,
                                      int64_t bytes) {
  const bool is_host = device_.info().id.kind == DeviceKind::Cpu;
  // Several passes, so that the cost of starting a graph vanishes.
  const int passes = is_host ? 1 : 4;
  double best = std::numeric_limits<double>::infinity();
  for (const auto& kernel : variants_of(name, device_, is_host ? 1 : 8)) {
    const auto recording = device_.record([&](runtime::Stream stream) {
      for (int i = 0; i < passes; ++i) {
        run(*kernel, memory.data(), memory.data() + bytes, bytes, stream);
      }
    });
    for (int i = 0; i < 4; ++i) best = std::min(best, recording->replay() / passes);
  }
  return best;
}

double Instruments::bytes_per_microsecond() {
  if (const double rated = device_.info().bytes_per_microsecond; rated > 0) return rated;
  if (bandwidth_) return *bandwidth_;
  // A GPU's figure is that of its memory. The host is timed with warm caches, so its own is too.
  const int64_t bytes = device_.info().id.kind == DeviceKind::Cpu
                            ? int64_t{16} << 20
                            : std::bit_floor<uint64_t>(std::clamp<int64_t>(
                                  device_.info().memory_bytes / 64, 64 << 20, 1 << 30));
  const runtime::Buffer memory = readable_memory(device_, bytes);
  bandwidth_ = bytes / std::min(best_microseconds("read", memory, bytes),
                                best_microseconds("copy", memory, bytes / 2));
  return *bandwidth_;
}

}  // namespace isobit::tuner
