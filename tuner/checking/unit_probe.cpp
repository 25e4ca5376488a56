#include "tuner/checking/unit_probe.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <random>

#include "reference/reference.h"
#include "runtime/calls/specialization.h"
#include "runtime/loading/pipeline.h"
#include "support/error.h"
#include "support/float16.h"
#include "support/float8.h"
#include "support/ieee_arithmetic.h"

namespace isobit::tuner {
namespace {

constexpr std::string_view kProbe = R"(
kernel unit_probe<F>(a: F[N, K], b: F[N, K]) -> (c: f32[N, N]) {
  c[m, n] = dot(k: a[m, k], b[n, k])
})";

constexpr int kLines = 64;
constexpr int kDepth = 40;
constexpr int kCodeDepth = 144;
constexpr int kKinds = 8;
constexpr int kLinesOfAKind = kLines / kKinds;

constexpr std::array kModels{MatrixUnit::Portable,  MatrixUnit::Ampere, MatrixUnit::Hopper,
                             MatrixUnit::Blackwell, MatrixUnit::Cdna2,  MatrixUnit::Cdna3};

// What the lines of an operand hold. Each kind meets each other one in the product.
enum Kind { Integers, Level, Positive, Spread, Sparse, Small, Subnormal, Large };

// From the generator's own bits, which unlike a distribution's are the same everywhere.
double draw(Kind kind, DType dtype, std::mt19937& random) {
  const double fraction = std::ldexp(static_cast<int32_t>(random()), -31);
  const int jitter = static_cast<int>(random() % 8);
  const bool is_half = dtype == DType::F16;
  switch (kind) {
      // clang-format off
    case Integers:  return jitter - 4;
    case Level:     return fraction;
    case Positive:  return std::abs(fraction) + 1;
    case Spread:    return std::ldexp(fraction, 3 * jitter - 12);
    case Sparse:    return jitter == 0 ? fraction : 0 * fraction;
    case Small:     return std::ldexp(fraction, (is_half ? -12 : -70) + jitter);
    case Subnormal: return std::ldexp(fraction, (is_half ? -18 : -130) + jitter);
    case Large:     return std::ldexp(fraction, (is_half ? 8 : 59) + jitter);
      // clang-format on
  }
  ISOBIT_UNREACHABLE();
}

// The 8-bit floats have a narrow range and no infinity, so their lines are of other kinds.
enum CodeKind { SmallIntegers, Normal, AnyCode, Zeros, Tiny, Maxima, Cancelling, OneNan };

double draw_code(CodeKind kind, int line, int k, std::mt19937& random) {
  const double fraction = std::ldexp(static_cast<int32_t>(random()), -31);
  const double any = std::copysign(bits_to_double(random() % 0x7f, DType::E4M3), fraction);
  const int jitter = static_cast<int>(random() % 8);
  const double greatest = kE4M3.greatest;
  switch (kind) {
      // clang-format off
    case SmallIntegers: return jitter - 4;
    case Normal:        return fraction * greatest;
    case AnyCode:       return any;
    case Zeros:         return jitter == 0 && line % 4 != 0 ? any : 0 * fraction;
    case Tiny:          return std::ldexp(fraction, jitter % 3 - 7);
    case Maxima:        return line % 2 == 0 ? greatest : -greatest;
    case Cancelling:    return k % 4 == 0 ? greatest : k % 4 == 1 ? -greatest : std::ldexp(fraction, -jitter);
    case OneNan:        return k == line * 19 % kCodeDepth ? std::copysign(NAN, fraction) : any;
      // clang-format on
  }
  ISOBIT_UNREACHABLE();
}

class Product {
 public:
  explicit Product(DType dtype)
      : depth_(is_float8(dtype) ? kCodeDepth : kDepth),
        bindings_{{{"N", kLines}, {"K", depth_}}, {{"F", dtype}}},
        program_(language::specialize(runtime::definition_of(kernel_), bindings_)),
        operands_(2 * kLines * depth_ * size_of(dtype)) {
    std::mt19937 random(1);
    for (int i = 0; i < 2 * kLines * depth_; ++i) {
      const int line = i / depth_;
      const int kind = line % kLines / kLinesOfAKind;
      const double value = is_float8(dtype)
                               ? draw_code(static_cast<CodeKind>(kind), line, i % depth_, random)
                               : draw(static_cast<Kind>(kind), dtype, random);
      store_double(&operands_[i * size_of(dtype)], dtype, value);
    }
  }

  std::vector<uint32_t> on_device(runtime::Device& device) {
    const codegen::Problem problem =
        runtime::specialize(runtime::definition_of(kernel_), bindings_, device.target()).problem;
    const runtime::Pipeline pipeline(device, problem, codegen::default_schedule(problem, {}));
    std::vector<uint32_t> sums(kLines * kLines);
    const runtime::Buffer in(device, operands_.size());
    const runtime::Buffer out(device, sums.size() * sizeof(uint32_t));
    const runtime::Buffer workspace(device, pipeline.workspace_bytes({}));
    device.upload(in.data(), operands_.data(), in.bytes(), nullptr);
    device.fill(out.data(), 0xff, out.bytes(), nullptr);
    pipeline.run(views(in.data(), out.data()), {}, workspace.data(), nullptr);
    device.download(sums.data(), out.data(), out.bytes(), nullptr);
    return sums;
  }

  std::vector<uint32_t> under(MatrixUnit model) {
    std::vector<uint32_t> sums(kLines * kLines);
    reference::interpret(program_, views(operands_.data(), sums.data()), {}, {.unit = model});
    return sums;
  }

 private:
  std::array<TensorView, 3> views(void* operands, void* sums) const {
    const std::array<void*, 3> data{operands,
                                    static_cast<std::byte*>(operands) + operands_.size() / 2, sums};
    std::array<TensorView, 3> all;
    for (int i = 0; i < std::ssize(all); ++i) {
      all[i] = runtime::compact_view(program_, i, {});
      all[i].data = data[i];
    }
    return all;
  }

  Kernel kernel_ = Kernel::from_source(kProbe);
  int depth_;
  Bindings bindings_;
  language::Program program_;
  std::vector<std::byte> operands_;
};

bool is_exact(int sum) { return sum / kLines < kLinesOfAKind && sum % kLines < kLinesOfAKind; }

std::vector<int> differing_sums(std::span<const uint32_t> found,
                                std::span<const uint32_t> expected) {
  std::vector<int> sums;
  for (int sum = 0; sum < std::ssize(found); ++sum) {
    if (!same_value(found[sum], expected[sum], DType::F32)) sums.push_back(sum);
  }
  return sums;
}

// How many of the sums each kind of line has a part in, which points to the rule that is wrong.
std::array<int, kKinds> count_by_kind(std::span<const int> sums) {
  std::array<int, kKinds> counts{};
  for (const int sum : sums) {
    ++counts[sum / kLines / kLinesOfAKind];
    ++counts[sum % kLines / kLinesOfAKind];
  }
  return counts;
}

}  // namespace

UnitProbe probe_unit(runtime::Device& device) {
  const IeeeArithmetic ieee;
  std::array models = kModels;
  std::ranges::stable_partition(models, [&](auto model) { return model == device.target().unit; });
  UnitProbe probe{.exact_sums_agree = true, .fits = std::vector<ModelFit>(models.size())};
  for (const DType dtype : {DType::BF16, DType::F16, DType::E4M3}) {
    Product product(dtype);
    const std::vector<uint32_t> found = product.on_device(device);
    for (size_t model = 0; model < models.size(); ++model) {
      const std::vector<uint32_t> expected = product.under(models[model]);
      const std::vector<int> wrong = differing_sums(found, expected);
      ModelFit& fit = probe.fits[model];
      fit.model = name_of(models[model]);
      fit.sums += std::ssize(found);
      fit.differing += std::ssize(wrong);
      if (std::ranges::any_of(wrong, is_exact)) probe.exact_sums_agree = false;
      if (wrong.empty() || !fit.example.empty()) continue;
      const int sum = wrong.front();
      fit.example = fmt::format("{} [{}, {}] is {:#010x}, not {:#010x}", name_of(dtype),
                                sum / kLines, sum % kLines, found[sum], expected[sum]);
      if (model == 0)
        fit.example += fmt::format("; by kind of line: {}", fmt::join(count_by_kind(wrong), " "));
    }
  }
  return probe;
}

void require_modelled_unit(runtime::Device& device) {
  const UnitProbe probe = probe_unit(device);
  const ModelFit& own = probe.fits.front();
  if (!probe.exact_sums_agree || own.differing == 0) return;
  fail(
      ErrorKind::Environment,
      "the matrix unit of {} doesn't round as isobit's {} model does ({} of {} probe sums differ), "
      "so no schedule of `dot` can be checked there; please report what `isobit selftest` prints",
      device.info().name, own.model, own.differing, own.sums);
}

}  // namespace isobit::tuner

isobit::UnitProbe isobit::probe_matrix_unit(DeviceId device) {
  return tuner::probe_unit(runtime::open_device(device));
}
