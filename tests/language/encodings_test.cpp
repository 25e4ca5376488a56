// How encoded inputs are declared, passed and checked.
#include "language/definition.h"
#include "tests/language/errors.h"

namespace isobit::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

std::string copy_of(std::string_view parameter, std::string_view generics = "K") {
  return fmt::format("kernel copy<{}>({}) -> (y: f32[N, K]) {{ y[n, k] = w[n, k] }}\n", generics,
                     parameter);
}

std::vector<std::string> arguments_of(const std::string& text) {
  std::vector<std::string> arguments;
  const auto kernels = language::parse({"", text});
  for (const Parameter& each : kernels.back().signature.parameters) {
    if (each.role == Role::Output) continue;
    arguments.push_back(fmt::format("{}: {}[{}]", each.name, each.type, each.axes.back()));
  }
  return arguments;
}

TEST(Encodings, ACallPassesBytesOrWords) {
  EXPECT_THAT(arguments_of(copy_of("w: e2m1[N, K]")), ElementsAre("w: u8[(K + 1)/2]"));
  EXPECT_THAT(arguments_of(copy_of("w: e8m0[N, K]")), ElementsAre("w: u8[K]"));
  const std::string plain = copy_of("w: bf16[N, K]");
  EXPECT_THAT(arguments_of(plain + "kernel small = copy(w = i4)"), ElementsAre("w: u8[(K + 1)/2]"));
  const std::vector<std::string> lossless = arguments_of(copy_of("packed w: bf16[N, K]"));
  EXPECT_THAT(lossless, ElementsAre("w: u32[12*N]", "w.headers: u32[N]", "w.escapes: u32[16]"));
  EXPECT_EQ(arguments_of(plain + "kernel small = copy(w = packed)"), lossless);
}

TEST(Encodings, AnOptionMayHoldOneAndBeComparedWithIt) {
  EXPECT_THAT(arguments_of("kernel f(w: codes[8]) -> (y: f32[8]) option codes = bf16 {"
                           "  y[i] = if codes == u4 then w[i] - 8.0 else w[i] }"
                           "kernel g = f(codes = u4)"),
              ElementsAre("w: u8[(8 + 1)/2]"));
}

TEST(Encodings, TheirWordsRemainFreeAsNames) {
  EXPECT_THAT(arguments_of(copy_of("w: u4[N, K]", "u4")), ElementsAre("w: u4[K]"));
  EXPECT_THAT(arguments_of("kernel f(packed: f32[N]) -> (y: f32[N]) { y[i] = packed[i] }"),
              ElementsAre("packed: f32[N]"));
}

TEST(Encodings, AnAxisOfWholeBytesBindsItsSize) {
  const auto kernels =
      language::parse({"", "kernel f(w: u4[32*G]) -> (y: u8[32*G]) { y[i] = w[i] }"});
  const std::array<int64_t, 1> shape{48};
  const TensorView bytes = TensorView::compact(nullptr, DType::U8, shape);
  EXPECT_EQ(language::bind(kernels[0], {&bytes, 1}).sizes.at("G"), 3);
}

TEST(Encodings, AnIndexPastTheLastElementReadsZero) {
  HostTensors tensors(
      program_from("kernel f(w: u4[3], at: index[N]) -> (y: u8[N]) { y[i] = w[at[i]] }",
                   {{{"N", 4}}}),
      {});
  tensors.set("w", {0x21, 0x43}).set("at", {2, 3, -1, 1}).interpret({});
  EXPECT_THAT(tensors.values("y"), ElementsAre(3, 0, 0, 2));
}

TEST(Encodings, AreRefusedWhereTheyMeanNothing) {
  expect_all({
      {"kernel f(x: f32[4]) -> (y: u4[4]) { y[i] = 0 }", "`y` is u4, so it can only be read", "u8"},
      {"kernel f(packed inout y: bf16[4, 4]) { y[i, j] = 0 }", "can only be read", "input"},
      {"kernel f(w: u4) -> (y: u8) { y = w }", "too few axes", "1 or more"},
      {"kernel f(packed w: u4[4]) -> (y: u8) { y = w[0] }", "too few axes", "2 or more"},
      {copy_of("packed w: f16[N, K]"), "can't be packed, as it is f16", "bf16, e2m1 and u4"},
      {copy_of("packed w: i4[N, K]"), "can't be packed, as it is i4", "bf16, e2m1 and u4"},
      {"kernel f(w: u4[3]) -> (y: u8) { y = w[3] }", "its size, 3", "guard"},
  });
  EXPECT_THAT(
      compile_error(copy_of("packed w: F[N, K]", "F"), {{{"N", 2}, {"K", 2}}, {{"F", DType::F16}}}),
      HasSubstr("can't be packed, as it is f16"));
}

}  // namespace
}  // namespace isobit::testing
