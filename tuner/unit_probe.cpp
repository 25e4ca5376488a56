#include "tuner/unit_probe.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <random>

#include "reference/reference.h"
#include "runtime/pipeline.h"
#include "runtime/specialization.h"
#include "support/error.h"
#include "support/float16.h"

namespace isobit::tuner {
namespace {

constexpr std::string_view kProbe = R"(
kernel unit_probe<F>(a: F[N, K], b: F[N, K]) -> (c: f32[N, N]) {
  c[m, n] = dot(k: a[m, k], b[n, k])
})";

constexpr int kLines = 64;
constexpr int kDepth = 40;
constexpr int kLinesOfAKind = 8;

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

class Product {
 public:
  explicit Product(DType dtype)
      : bindings_{{{"N", kLines}, {"K", kDepth}}, {{"F", dtype}}},
        program_(language::specialize(runtime::definition_of(kernel_), bindings_)) {
    std::mt19937 random(1);
    for (size_t i = 0; i < operands_.size(); ++i) {
      const auto kind = static_cast<Kind>(i / kDepth % kLines / kLinesOfAKind);
      operands_[i] = double_to_bits(draw(kind, dtype, random), dtype);
    }
  }

  std::vector<uint32_t> on_device(runtime::Device& device) {
    const codegen::Problem problem =
        runtime::specialize(runtime::definition_of(kernel_), bindings_, device.target()).problem;
    const runtime::Pipeline pipeline(device, problem, codegen::default_schedule(problem, {}));
    std::vector<uint32_t> sums(kLines * kLines);
    const runtime::Buffer in(device, operands_.size() * sizeof(uint16_t));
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
    const std::array<void*, 3> data{operands, static_cast<uint16_t*>(operands) + kLines * kDepth,
                                    sums};
    std::array<TensorView, 3> all;
    for (int i = 0; i < std::ssize(all); ++i) {
      all[i] = runtime::compact_view(program_, i, {});
      all[i].data = data[i];
    }
    return all;
  }

  Kernel kernel_ = Kernel::from_source(kProbe);
  Bindings bindings_;
  language::Program program_;
  std::vector<uint16_t> operands_ = std::vector<uint16_t>(2 * kLines * kDepth);
};

bool is_exact(int sum) { return sum / kLines < kLinesOfAKind && sum % kLines < kLinesOfAKind; }

}  // namespace

UnitProbe probe_unit(runtime::Device& device) {
  std::array models = kModels;
  std::ranges::stable_partition(models, [&](auto model) { return model == device.target().unit; });
  UnitProbe probe{.exact_sums_agree = true, .fits = std::vector<ModelFit>(models.size())};
  for (const DType dtype : {DType::BF16, DType::F16}) {
    Product product(dtype);
    const std::vector<uint32_t> found = product.on_device(device);
    for (size_t model = 0; model < models.size(); ++model) {
      const std::vector<uint32_t> expected = product.under(models[model]);
      ModelFit& fit = probe.fits[model];
      fit.model = name_of(models[model]);
      fit.sums += std::ssize(found);
      for (int sum = 0; sum < std::ssize(found); ++sum) {
        if (same_value(found[sum], expected[sum], DType::F32)) continue;
        if (is_exact(sum)) probe.exact_sums_agree = false;
        if (fit.differing++ > 0) continue;
        fit.example = fmt::format("{} [{}, {}] is {:#010x}, not {:#010x}", name_of(dtype),
                                  sum / kLines, sum % kLines, found[sum], expected[sum]);
      }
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
