// Slices, functions as arguments, options, optional tensors, variants and imports.
#include <fmt/core.h>
#include <gmock/gmock.h>

#include <cmath>

#include "language/definition.h"
#include "language/digest.h"
#include "language/limits.h"
#include "language/unparse.h"
#include "templates/templates.h"
#include "tests/common/random_kernel.h"
#include "tests/language/errors.h"

namespace isobit::language {
namespace {

using testing::compile_error;
using ::testing::ElementsAre;
using testing::expect_all;
using ::testing::HasSubstr;
using testing::numbered;
using testing::repeat;

Definition last_of(const std::string& text) { return parse({"<source>", text}).back(); }

std::string over_matrix(std::string_view above, std::string_view body) {
  return fmt::format("{}\nkernel k(x: f32[2, 3]) -> (y: f32[2]) {{\n  {}\n}}", above, body);
}

// With x = [[1, 2, 3], [4, 5, 6]].
std::vector<double> results_of(const std::string& text) {
  testing::HostTensors tensors(specialize(last_of(text), {}), {});
  return tensors.set("x", {1, 2, 3, 4, 5, 6}).interpret().values("y");
}

std::vector<double> results_of(std::string_view above, std::string_view body) {
  return results_of(over_matrix(above, body));
}

constexpr std::string_view kTotal = "fn total(a[i]) = sum(k: a[k])\n";

TEST(Slices, AreRowsColumnsAndExpressionsOfThem) {
  EXPECT_THAT(results_of(kTotal, "y[t] = total(x[t, :])"), ElementsAre(6, 15));
  EXPECT_THAT(results_of(kTotal, "y[t] = total(x[:, t])"), ElementsAre(5, 7));
  EXPECT_THAT(results_of(kTotal, "y[t] = total(x[t, :] * x[0, :] + 1)"), ElementsAre(17, 35));
  EXPECT_THAT(results_of(kTotal, "let z[t, h] = -x[t, h] y[t] = total(z[t, :])"),
              ElementsAre(-6, -15));
  EXPECT_THAT(results_of(kTotal, "y[t] = total(x[t, :] / total(x[:, 0]) * 5)"), ElementsAre(6, 15));
  EXPECT_THAT(results_of(std::string(kTotal) + "fn row(m[r, c], r) = total(m[1 - r, :])",
                         "y[t] = row(x[:, :], t)"),
              ElementsAre(15, 6));
}

TEST(Functions, TakeFunctionsAndTypesByName) {
  const std::string twice = "fn twice(f(x), a) = f(f(a)) fn square(a) = a * a ";
  EXPECT_THAT(results_of(twice, "y[t] = twice(square, x[t, 1])"), ElementsAre(16, 625));
  EXPECT_THAT(results_of(twice, "y[t] = twice(abs, -x[t, 1])"), ElementsAre(2, 5));
  EXPECT_THAT(results_of(twice, "y[t] = twice(i8, x[t, 1] / 2)"), ElementsAre(1, 2));
  EXPECT_THAT(results_of(twice, "fn more(a) = a + x[0, 2] y[t] = twice(more, x[t, 0])"),
              ElementsAre(7, 10));
}

TEST(Functions, NameIndexedValuesOfTheirOwn) {
  const std::string spread = R"(fn spread(a[i]) {
    let mean = sum(i: a[i]) / 3
    let off[i] = abs(a[i] - mean)
    return sum(i: off[i])
  })";
  EXPECT_THAT(results_of(spread, "y[t] = spread(x[t, :]) + spread(x[t, :] * x[t, 0])"),
              ElementsAre(4, 10));
}

TEST(Functions, NeverCaptureANameOfTheirCaller) {
  EXPECT_THAT(results_of(kTotal, "y[k] = total(x[k, :])"), ElementsAre(6, 15));
  EXPECT_THAT(results_of(kTotal, "let k = 2.0 y[t] = total(x[t, :] * k)"), ElementsAre(12, 30));
  EXPECT_THAT(results_of(kTotal, "y[t] = total(x[t, :] * sum(k: x[0, k]))"), ElementsAre(36, 90));
  // The imported function calls the prelude's rsqrt.
  EXPECT_THAT(
      results_of("import rows fn rsqrt(a) = 0.0", "y[t] = inverse_rms(x[t, :] * 0, 3, 4.0)"),
      ElementsAre(0.5, 0.5));
  expect_all({
      {over_matrix(kTotal, "y[t] = total(x[k, :])"), "unknown name `k`", ""},
      {over_matrix("", "fn f() = x[t, 0] y[t] = f()"), "unknown name `t`", ""},
  });
}

TEST(Imports, GiveTheShippedFunctions) {
  const std::vector<double> y = results_of("import rows", "y[t] = softmax(x[t, :] * x[t, 0], 2)");
  EXPECT_NEAR(y[0], 1 / (1 + std::exp(-1) + std::exp(-2)), 1e-6);
  EXPECT_NEAR(y[1], 1 / (1 + std::exp(-4) + std::exp(-8)), 1e-6);
  EXPECT_THAT(results_of("import rows fn softmax(a) = -a", "y[t] = softmax(x[t, 0])"),
              ElementsAre(-1, -4));
  for (const std::string_view name : templates::functions_names()) {
    EXPECT_EQ(compile_error(over_matrix(fmt::format("import {}", name), "y[t] = 0")), "");
  }
}

TEST(Imports, HaveTheirFaultsShownAtTheCall) {
  EXPECT_THAT(compile_error(over_matrix("import rows", "y[t] = inverse_rms(x[t, :], 1.5, 0)")),
              HasSubstr(" 3 |   y[t] = inverse_rms(x[t, :], 1.5, 0)\n"));
  EXPECT_THAT(
      testing::error_from(
          ErrorKind::Compile,
          [] {
            last_of("import fused_experts\nkernel k = fused_experts(w1 = e5m2, codes = e4m3)");
          }),
      HasSubstr("<source>:2:8: fused_experts requires given(w1_scale) == fp8"));
}

constexpr std::string_view kWithOptions = R"(fn negate(a) = -a
# A summary.
kernel k<B>(x: f32[2, 3], optional bias: B[if wide then 3 else 1]) -> (y: f32[2])
  option f = relu
  option limit = inf
  option column = 0
  option wide = column > 0
  option side = left | right
  let last = if side == left then column else 2 - column
  requires limit > 0.0
{
  let shift = bias[0]
  let value[t] = f(if limit == inf then x[t, last] else min(x[t, last], limit))
  y[t] = if given(bias) then value[t] + shift else value[t]
}
)";

std::string variant(std::string_view settings) {
  return fmt::format("{}kernel k = k({})", kWithOptions, settings);
}

TEST(Options, HaveDefaultsThatAVariantReplaces) {
  EXPECT_THAT(results_of(std::string(kWithOptions)), ElementsAre(1, 4));
  EXPECT_THAT(results_of(variant("f = negate, limit = 3")), ElementsAre(-1, -3));
  EXPECT_THAT(results_of(variant("column = 1, bias = -0.5")), ElementsAre(1.5, 4.5));
  EXPECT_THAT(results_of(variant("side = right, limit = 1") + " kernel j = k(limit = 5.5)"),
              ElementsAre(3, 5.5));
}

TEST(Options, DecideConditionsOnTheirArithmetic) {
  const std::string text =
      R"(kernel k(x: if 2*n - 1 > 8 then f32[3, 2] else f32[2, 3]) -> (y: f32[2])
    option n = 4
    requires n % 2 == 0
  { y[t] = if n / 2 + 1 == 3 then x[t, 2] else x[2, t] }
  )";
  EXPECT_THAT(results_of(text), ElementsAre(3, 6));
  EXPECT_THAT(results_of(text + "kernel k = k(n = 6)"), ElementsAre(5, 6));
  expect_all({{text + "kernel k = k(n = 3)", "k requires n % 2 == 0", "options"}});
}

TEST(Options, DecideTheSignature) {
  EXPECT_EQ(last_of(variant("bias = false")).signature.text, "k(x: f32[2, 3]) -> (y: f32[2])");
  EXPECT_EQ(last_of(variant("bias = true")).signature.text,
            "k<B>(x: f32[2, 3], bias: B[1]) -> (y: f32[2])");
  const Signature signature = last_of(variant("bias = f16, column = 2")).signature;
  EXPECT_EQ(signature.text, "k(x: f32[2, 3], bias: f16[3]) -> (y: f32[2])");
  EXPECT_EQ(signature.summary, "A summary.");
}

TEST(Options, LeaveNoTraceOfWhatTheyExclude) {
  EXPECT_EQ(unparse(last_of(variant("f = negate"))), R"(fn negate(a) = -a
kernel k(x: f32[2, 3]) -> (y: f32[2]) {
  let value[t] = negate(x[t, 0])
  y[t] = value[t]
}
)");
}

TEST(Variants, SplitAnAxis) {
  const std::string text = "import rms_norm kernel k = rms_norm(T = [A, B], t = [a, b], eps = 0)";
  EXPECT_THAT(last_of(text).signature.dyn_sizes, ElementsAre("A", "B"));
  EXPECT_THAT(unparse(last_of(text)),
              HasSubstr("y[a, b, h] = F(x[a, b, h] * scale[a, b] * weight[h])"));
}

TEST(Variants, GiveAnImportedKernelAFunctionOfTheirOwn) {
  const std::string text =
      "import fused_experts fn swigluoai(a) = a * a\n"
      "kernel k = fused_experts(activation = swigluoai)";
  EXPECT_THAT(unparse(last_of(text)), HasSubstr("F(swigluoai(gate[t, s, i]) * up[t, s, i])"));
}

TEST(Variants, WriteAnOutputOverAnInput) {
  const std::string text = R"(
    kernel k(x: f32[2, N]) -> (y: f32[2, N]) { y[t, n] = x[1 - t, n] + sum(k: x[t, k]) }
    kernel k = k(y = x))";
  testing::HostTensors tensors(specialize(last_of(text), {{{"N", 2}}}), {});
  EXPECT_THAT(tensors.set("x", {1, 2, 3, 4}).interpret().values("x"), ElementsAre(6, 7, 8, 9));
  const Definition moved =
      last_of("kernel k(x: f32[N]) -> (y: f32[dyn N]) { y[n] = -x[n] } kernel k = k(y = x)");
  EXPECT_EQ(moved.signature.text, "k(inout x: f32[dyn N])");
}

TEST(Options, LeaveOutParametersAndTheirStores) {
  const std::string text = R"(
    kernel k(x: f32[2, 3], inout z: if adds then f32[2] else none)
        -> (y: if adds then none else f32[2])
      option adds = false
    {
      z[t] = z[t] + x[t, 0]
      y[t] = x[t, 1]
    })";
  EXPECT_THAT(results_of(text), ElementsAre(2, 5));
  EXPECT_EQ(last_of(text + "kernel k = k(adds = true)").signature.text,
            "k(x: f32[2, 3], inout z: f32[2])");
  EXPECT_THAT(last_of("kernel k<none>(x: if a then none else f32) -> (y: f32) option a = true "
                      "{ y = x }")
                  .signature.type_parameters,
              ElementsAre("none"));
}

TEST(NewWords, AreNotReserved) {
  EXPECT_THAT(results_of(R"(fn given(import) = import + 1 fn import(max) = max(max, 2)
    kernel option(x: f32[2, 3], optional: f32[]) -> (y: f32[2]) {
      let option[import] = given(x[import, 0])
      y[optional_] = import(option[optional_])
    })"),
              ElementsAre(2, 5));
}

TEST(Diagnostics, Composition) {
  const auto call = [](std::string_view value) {
    return over_matrix(std::string(kTotal) + "fn apply(f(x), a) = f(a)",
                       fmt::format("y[t] = {}", value));
  };
  expect_all({
      {call("x[t, :]"), "a slice isn't a value", "fn f(x[i])"},
      {call("exp(x[t, :])"), "a slice isn't a value", "give an index"},
      {"fn f(a) = a[:]", "is one value, and has no axes", "declare the parameter as a[i]"},
      {"fn f(g, a) = g(a)", "unknown function `g`", "declare the parameter as g(value)"},
      {call("total(x[t, 0:2])"), "a `:` must be a whole index", "let part"},
      {call("total(x[t, :2])"), "a `:` must be a whole index", "let part"},
      {call("total(x[t, : / 2])"), "a `:` must be a whole index", "let part"},
      {call("total(x[t, 1 + :])"), "a `:` must be a whole index", "let part"},
      {over_matrix("", "y[:] = x[:, 0]"), "a slice can't be written", "name each index"},
      {call("softmax(x[t, :], 0)"), "unknown function `softmax`", "`import rows`"},
      {over_matrix("", "option a = 1 y[t] = a"), "can't be declared here", "after the kernel's"},
      {"kernel k(x: f32[N]) requires N > 1 option a = 1 {}", "can't be declared here", "before"},
      {call("total(x[t, 0])"), "`a` has 1 axis, but this is one value", "x[t, :]"},
      {call("total(x[:, :])"), "this slice has 2 axes", "one `:` for each"},
      {call("total(x[:])"), "`x` has 2 axes", "each axis"},
      {call("total(x[t, :], 1)"), "takes 1 argument", "remove"},
      {call("apply(1.0, 2.0)"), "`f` is a function", "name of a function"},
      {call("apply(sine, 2.0)"), "unknown function `sine`", ""},
      {call("apply(fma, 2.0)"), "`fma` takes 3 arguments", "missing"},
      {"fn f(g(x)) = g", "is a function, not a value", "call it"},
      {over_matrix("", "fn f(a) = f(a) y[t] = f(1)"), "isn't defined above", "no recursion"},
      {over_matrix("", "fn max(a) = a y[t] = 0"), "built in", "another name"},
      {"import row", "ships no file `row`", "did you mean `rows`"},
      {"kernel j = k()", "unknown kernel `k`", "import it"},
      {variant("limt = 1"), "k has no option `limt`", "did you mean `limit`"},
      {variant("last = 1"), "k has no option `last`", "it has f, limit"},
      {variant("limit = gelu"), "limit must be a number, not gelu", "default is inf"},
      {variant("limit = 1, limit = 2"), "already defined", "another name"},
      {variant("limit = -1"), "k requires limit > 0.0", "options"},
      {variant("column = 0.5"), "must be a whole number", "default is 0"},
      {variant("wide = 2"), "must be true or false", "default is false"},
      {variant("f = nothing"), "f must be a function", "default is relu"},
      {variant("side = up"), "must be one of left, right", "default is left"},
      {variant("y = 1"), "y must be a dtype", "a tensor"},
      {variant("y = x"), "y can't be written over x", "an input that is also f32[2]"},
      {variant("y = y"), "y can't be written over y", "an input"},
      {variant("t = [a, t]"), "can't be split", "new names"},
      {variant("bias = 1") + " kernel j = k() kernel k = j()", "`k` is already defined", "name"},
      {call("if given(x) then 1 else 0"), "name of an optional tensor", "optional bias"},
      {"kernel k(optional b: f32[]) -> (y: f32[]) { y = b }", "isn't given", "if given(b)"},
      {"kernel k() -> (y: f32[]) option a = 1 + 1 { y = a }", "can't be the default", "a | b"},
      {"kernel k() -> (y: f32[]) option a = left | right { y = if a == rigth then 1 else 0 }",
       "no option can be `rigth`", "did you mean `right`"},
      {"kernel k() -> (y: f32[]) option y = 1 { y = 0 }", "`y` is already defined", "name"},
      {"kernel k(x: if N > 1 then f32[N] else f16[N]) {}", "options only", "test an option"},
  });
}

TEST(Limits, BoundWhatASourceExpandsTo) {
  const std::string first = "fn g0(a[i]) = a[0]\n";
  const auto last = [](int count) { return fmt::format("y[t] = g{}(x[t, :])", count); };
  expect_all({
      {over_matrix(first + numbered("fn g{0}(a[i]) = g{1}(a[:]) * g{1}(a[:])", 60), last(60)),
       "more than 400000 parts", "`let`"},
      {over_matrix(first + numbered("fn g{0}(a[i]) = g{1}(a[:] * a[:])", 60), last(60)),
       "more than 400000 parts", "`let`"},
      {over_matrix(first + numbered("fn g{0}(a[i]) = g{1}(a[:])", 3000), last(3000)),
       "256 levels of nesting", "split"},
      {over_matrix("", "fn w(f(x)) = f(f) y[t] = w(w)"), "256 levels of nesting", "split"},
      {"import decode_attention\n" + numbered("kernel k{0} = decode_attention()", 5000),
       "more than 400000 parts", "split the source"},
  });
}

TEST(Limits, AnArgumentThatIsUsedTwiceDoesNotDouble) {
  const std::string nested = repeat("f(", 30) + "x[t, 0]" + repeat(")", 30);
  EXPECT_THAT(results_of("", "fn f(a) = a + a y[t] = " + nested), ElementsAre(0x1p30, 0x1p32));
}

// A variant with no settings is printed from its syntax tree.
TEST(Unparsing, KeepsTheTokensOfRandomKernels) {
  for (int seed = 0; seed < 200; ++seed) {
    const std::string text = testing::random_kernel(seed).text;
    const Definition written = last_of(text);
    const Definition printed =
        last_of(fmt::format("{0}\nkernel {1} = {1}()", text, written.signature.name));
    ASSERT_EQ(digest_of(printed), digest_of(written)) << text << "\n" << unparse(printed);
  }
}

}  // namespace
}  // namespace isobit::language
