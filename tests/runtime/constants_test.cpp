#include "isobit/constants.h"

#include <gmock/gmock.h>

#include <xmmintrin.h>

#include <array>
#include <cfenv>

#include "isobit/kernel.h"
#include "isobit/moe.h"
#include "isobit/options.h"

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

TEST(Constants, AndLiteralsKeepTheirBitsUnderAnyFloatingPointMode) {
  constexpr unsigned kFlushAndTreatAsZero = 0x8040;
  const auto listing = [] {
    const std::string text = with_constant(
        R"(kernel k(x: f32[4], eps: f32[], c: f32[], d: f32[]) -> (y: f32[4]) {
             y[i] = exp(x[i]) * 0.1 + 0.7 + 1e-40 + eps + c + d
           })",
        "eps", 1e-41F);
    const Kernel kernel = Kernel::from_source(with_options(text, {{"c", 0.1}, {"d", 1e-42}}));
    return kernel.compile({}, "host", Emit::Ir).front().bytes;
  };
  const std::string usual = listing();
  EXPECT_THAT(usual, HasSubstr("1e-40f"));
  for (const int mode : {FE_TOWARDZERO, FE_UPWARD, FE_DOWNWARD, FE_TONEAREST}) {
    std::fesetround(mode);
    _mm_setcsr(_mm_getcsr() | kFlushAndTreatAsZero);
    const std::string other = listing();
    std::fesetenv(FE_DFL_ENV);
    EXPECT_EQ(other, usual) << mode;
  }
}

TEST(Options, AreOneWordEachAndNeverKernelText) {
  const std::string layer = Kernel::load("fused_experts").source();
  for (const char* value : {"gelu, interleaved = true", "gelu) kernel", "gelu # x", " gelu", ""}) {
    EXPECT_THAT([&] { with_options(layer, {{"activation", value}}); },
                ThrowsMessage<Error>(HasSubstr("must be a number, a name, true or false")));
  }
  EXPECT_THAT([&] { with_options(layer, {{"a = 1, b", true}}); },
              ThrowsMessage<Error>(HasSubstr("is not a name")));
  EXPECT_THAT([&] { with_options(kSource, {{"scale", 1e39}}); },
              ThrowsMessage<Error>(HasSubstr("fits f32")));
  EXPECT_THAT([] { moe_source({.more = {{"codes", "e4m3"}}}); },
              ThrowsMessage<Error>(HasSubstr("codes follows from the other arguments")));
}

TEST(Options, AtTheirDefaultsLeaveTheLayerThatTheTablesKnow) {
  EXPECT_EQ(moe_source({.more = {{"interleaved", false}}}), Kernel::load("moe").source());
  EXPECT_THAT(moe_source({.more = {{"interleaved", true}}}), HasSubstr("2*i + 1"));
}

}  // namespace
}  // namespace isobit
