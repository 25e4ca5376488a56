#include "isobit/constants.h"

#include <gmock/gmock.h>

#include <array>

#include "isobit/kernel.h"

namespace isobit {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

constexpr std::string_view kSource = R"(# The scale, scale: f32[], comes first {
kernel k<S, F>(scale: F, x: F[N],  # shift: [
         shift: S[min(N, 1), N]) -> (y: f32[N]) requires N > 0 {
  y[n] = x[n] * scale + shift[0, n]
})";

TEST(Constants, ReplaceInputsOfAnyRankAndPlace) {
  const Kernel kernel =
      Kernel::from_source(with_constant(with_constant(kSource, "scale", -0.1F), "shift", 3));
  const std::array<int64_t, 1> shape{2};
  std::array x{0.0F, 1.0F};
  std::array<float, 2> y{};
  kernel.launch(std::array{TensorView::compact(x.data(), DType::F32, shape),
                           TensorView::compact(y.data(), DType::F32, shape)});
  EXPECT_THAT(y, ElementsAre(3.0F, -0.1F + 3));
}

TEST(Constants, TakeTextAsKernelsDo) {
  std::string saved = "\xef\xbb\xbf";
  for (const char c : kSource) saved += c == '\n' ? "\r\n" : std::string(1, c);
  EXPECT_EQ(with_constant(saved, "scale", 2), with_constant(kSource, "scale", 2));
  EXPECT_THAT([] { with_constant(std::string(1 << 20, ' '), "x", 1); },
              ThrowsMessage<Error>(HasSubstr("kernel text may have")));
}

TEST(Constants, NeedOneKernelWithThatInput) {
  EXPECT_THAT([] { with_constant(kSource, "y", 1); },
              ThrowsMessage<Error>(HasSubstr("k: it has no input 'y'")));
  EXPECT_THAT([] { with_constant("", "x", 1); },
              ThrowsMessage<Error>(HasSubstr("one kernel, not 0")));
}

}  // namespace
}  // namespace isobit
