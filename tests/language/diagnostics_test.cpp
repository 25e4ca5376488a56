// Each diagnostic, the limits, and text that is no kernel at all.
#include <fmt/core.h>
#include <gmock/gmock.h>

#include <random>

#include "language/definition.h"
#include "language/limits.h"
#include "templates/templates.h"
#include "tests/language/errors.h"

namespace isobit::language {
namespace {

using testing::compile_error;
using testing::expect_all;
using ::testing::HasSubstr;
using testing::numbered;
using testing::repeat;

std::string with_body(std::string_view body) {
  return fmt::format(
      "kernel k(x: f32[dyn N], half: bf16[N], row: index[N], wide: f64[N], mask: bool[N],\n"
      "         other: f32[dyn M]) -> (y: f32[N]) {{\n  {}\n}}",
      body);
}

std::string with_value(std::string_view value) {
  return with_body(fmt::format("y[i] = {}", value));
}

std::string in_place(std::string_view body) {
  return fmt::format("kernel k(row: index[dyn N], inout a: f32[N], inout b: f32[N]) {{ {} }}",
                     body);
}

TEST(Diagnostics, ShowThePlaceTheLineACaretAndTheRemedy) {
  const Source source{"a.kern", "kernel k(x: f32[4]) -> (y: f32[4]) {\n\ty[i] = sigmiod(x[i])\n}"};
  EXPECT_EQ(testing::error_from(ErrorKind::Compile, [&] { parse(source); }),
            "a.kern:2:9: unknown function `sigmiod`\n"
            " 2 |  y[i] = sigmiod(x[i])\n"
            "   |         ^~~~~~~~~~~~~\n"
            "   = did you mean `sigmoid`?");
}

TEST(Diagnostics, PointAtTheCallForAFaultInsideThePrelude) {
  EXPECT_THAT(compile_error(with_value("exp(wide[i])")),
              HasSubstr(" 3 |   y[i] = exp(wide[i])\n   |          ^~~~~~~~~~~~\n"));
}

TEST(Diagnostics, ShowOnlyPartOfALongLineAndNoControlCharacters) {
  const std::string error = compile_error(with_value(repeat(" ", 5000) + "\x1b[2J"));
  EXPECT_LT(error.size(), 500);
  EXPECT_EQ(error.find('\x1b'), std::string::npos);
}

TEST(Diagnostics, Tokens) {
  expect_all({
      {with_value("x[i] ** 2"), "no `**`", "x * x"},
      {with_value("x[i // 2]"), "no `//`", "rounds integers down"},
      {with_value("if i < 1 && i < 2 then 1 else 0"), "no `&&`", "`and`"},
      {with_value("if !(i < 1) then 1 else 0"), "no `!`", "`not`"},
      {with_body("y[i] += x[i]"), "no `+=`", "sum("},
      {with_value("x[i] @ 2"), "no `@`", "remove"},
      {with_value("x[i] \xe2\x88\x92 1"), "byte 0xe2", "ASCII"},
      {with_value(std::string(1, '\0')), "byte 0x00", "ASCII"},
      {with_value("1.5f"), "not a number", "no suffix"},
      {with_value("0x"), "not a number", "0xff"},
      {with_value("1e39"), "out of range", "inf"},
      {with_value("9223372036854775808"), "out of range", "2^63"},
  });
}

TEST(Diagnostics, Grammar) {
  expect_all({
      {"", "no kernel", "kernel copy"},
      {"def f(x):", "expected `kernel` or `fn`, but found `def`", "write kernel"},
      {"kernel k(x f32[4])", "expected `:`", "name: dtype"},
      {"kernel k(x: f32[4] y: f32[4])", "expected `,` or `)`", "separate"},
      {"kernel k(where: f32[4])", "found the keyword `where`", "name: dtype"},
      {"kernel k() -> (y: f32[4]) { y[i] = 1", "found the end of the text", "stores"},
      {"fn f(x) { let y = x }", "expected `return`", "return value"},
      {with_value("x[i] *"), "expected a value", "a number"},
      {with_value("(x[i]"), "expected `)`", "close"},
      {with_value("if i < 1 then x[i]"), "expected `else`", "else value"},
      {with_value("if 0 < i < 2 then 1 else 0"), "don't chain", "and"},
      {with_value("sum(x[i])"), "expected `:`", "sum(k: term)"},
      {with_value("dot(k: x[k] * x[k])"), "expected `,`", "dot(k: a, b)"},
      {with_value("x[dyn N]"), "belongs in a kernel's signature", "remove"},
  });
}

TEST(Diagnostics, Signatures) {
  expect_all({
      {"kernel k(x: F[4]) {}", "unknown type `F`", "kernel k<F>"},
      {"kernel k(x: bfloat16[4]) {}", "unknown type", "did you mean `bf16`"},
      {"kernel k<f32>(x: f32[4]) {}", "is a dtype", "without declaring"},
      {"kernel k<N, N>(x: f32[N]) {}", "declared twice", "remove"},
      {"kernel k<F>(x: F[F]) {}", "both a type and a size", "rename"},
      {"kernel k(x: f32[1.5]) {}", "can't be part of a shape", "whole numbers"},
      {"kernel k(x: f32[N]) -> (y: f32[M]) {}", "no input has the size `M`", "kernel k<M>"},
      {"kernel k(x: f32[Rows]) -> (y: f32[rows]) {}", "no input has", "did you mean `Rows`"},
      {"kernel k(x: f32[4], x: f32[4]) {}", "`x` is already defined", "another name"},
      {"kernel k(x: f32[4]) {}", "writes nothing", "output"},
      {"kernel k(inout x: f32[4]) {}", "never written", "drop `inout`"},
      {"kernel k(x: f32[]) -> (y: f32[]) requires x > 0 { y = x }", "sizes and whole", "`where`"},
      {with_value("1") + with_value("2"), "`k` is already defined", "another name"},
  });
}

TEST(Diagnostics, Names) {
  expect_all({
      {with_value("halfe[i]"), "unknown name `halfe`", "did you mean `half`"},
      {with_value("x[j]"), "unknown name `j`", "reduction"},
      {with_body("y[i] = late[i] let late[i] = x[i]"), "unknown name", "above this line"},
      {with_body("let a[i] = a[i] y[i] = a[i]"), "unknown name `a`", "above this line"},
      {with_value("x(i)"), "unknown function `x`", "square brackets"},
      {with_value("_decay(x[i])"), "unknown function", "define it"},
      {with_value("sin(x[i])"), "unknown function", "define it"},
      {with_value("float32(i)"), "unknown function", "did you mean `f32`"},
      {with_value("x[i, i]"), "has 1 axis, but is given 2 indices", "each axis"},
      {with_value("x"), "has 1 axis, but is given 0 indices", "each axis"},
      {with_value("fma(1, 2)"), "takes 3 arguments, but is given 2", "missing"},
      {with_value("sum(i: x[i])"), "`i` is already defined", "another name"},
      {"kernel k<F>() -> (y: F[]) { y = F }", "is a type", "F(value)"},
      {"fn f(a) = a * N " + with_value("1"), "unknown name `N`", "pass it in"},
      {"fn f(a) = f(a)", "calls itself", "no recursion"},
      {"fn f(a) = g(a) fn g(a) = f(a)", "defined below its caller", "no recursion"},
      {"fn f(a) = a fn f(a) = a", "already defined", "another name"},
      {"fn min(a) = a", "built in", "another name"},
  });
}

TEST(Diagnostics, Types) {
  expect_all({
      {"kernel k(x: f16[4]) -> (y: f16[4]) { y[i] = x[i] * 2 }", "holds f16, but this is f32",
       "f16("},
      {"kernel k(x: i64[4]) -> (y: i32[4]) { y[i] = x[i] }", "holds i32, but this is i64", "i32("},
      {with_value("row[i]"), "holds f32, but this is i64", "f32("},
      {with_value("x[i] * i"), "meets a float", "f32("},
      {with_value("x[i] * (1/2)"), "rounds down", "1.0 / N"},
      {with_value("-1 / N * x[i]"), "rounds down", "1.0 / N"},
      {with_value("1 / N"), "rounds down", "f32("},
      {with_value("clamp(x[i], 0, 1/2)"), "rounds down", "1.0 / N"},
      {with_body("let part = 1 / N y[i] = x[i] - part"), "rounds down", "1.0 / N"},
      {"fn inv(n) = 1 / n " + with_value("x[i] * inv(N)"), "rounds down", "1.0 / N"},
      {"fn inv(n) { let r = 1 / n return r } " + with_value("inv(N)"), "rounds down", "1.0 / N"},
      {"fn over(a, b) = a / b " + with_value("x[i] * over(1, N)"), "rounds down", "1.0 / N"},
      {with_body("let one = 1 y[i] = x[i] * (one / N)"), "rounds down", "1.0 / N"},
      {with_value("1 / N * 2 * x[i]"), "rounds down", "1.0 / N"},
      {with_value("x[i] * (1 - 1 / N)"), "rounds down", "1.0 / N"},
      {with_value("x[i] * (if i < 2 then 1 / N else 1)"), "rounds down", "1.0 / N"},
      {with_value("x[i] * max(1 / N, 0)"), "rounds down", "1.0 / N"},
      {with_value("x[x[i]]"), "an integer is needed", "i64("},
      {with_value("x[i] % 2"), "an integer is needed", "bits("},
      {with_value("x[i] * (i < 1)"), "a number is needed", "then 1 else 0"},
      {with_value("if x[i] then 1 else 0"), "a condition is needed", "compare"},
      {with_value("if mask[i] then 1 else 0"), "a condition is needed", "u8"},
      {with_value("f32(wide[i])"), "f64 values can only be copied", "use f32"},
      {with_value("f64(x[i])"), "can't be converted to f64", "copied"},
      {with_value("dot(k: x[k], half[k])"), "these are f32 and bf16", "cast"},
  });
}

TEST(Diagnostics, LeaveAloneAQuotientThatIsMeantToBeWhole) {
  for (const char* value :
       {"x[i] * f32(inv(N))", "x[i] * (N / 2)", "x[i] * over(128, 32)", "x[i] * inv(2.0)",
        "x[i] * (inv(N) % 2)", "x[inv(2) * i]", "x[i] * (256 / 48 * 48)"}) {
    EXPECT_EQ(compile_error("fn inv(n) = 1 / n fn over(a, b) = a / b " + with_value(value)), "");
  }
}

TEST(Diagnostics, Ranges) {
  expect_all({
      {with_value("sum(k: x[2 * k])"), "`k` has no range", "k < N"},
      {with_value("sum(k: x[k] * other[k])"), "different sizes, in `x` and `other`", "k < N"},
      {with_value("sum(k < i: x[k])"), "sizes and whole numbers only", "`where`"},
      {with_value("sum(k < 1 << 41: 1.0)"), "at most 2^40", "smaller"},
      {with_value("x[i + 1]"), "axis 0 of `x` may reach its size, N", "guard"},
      {with_value("x[i - 1]"), "axis 0 of `x` may be negative", "guard"},
      {"kernel k(x: f32[2*4]) -> (y: f32[]) { y = x[8] }", "its size, 2*4 = 8", "guard"},
      {in_place("a[2 * i] = 0 b[i] = 0"), "`i` has no range", "by itself"},
  });
}

TEST(Diagnostics, Stores) {
  expect_all({
      {with_body("x[i] = 0"), "`x` can't be written", "`inout`"},
      {with_body("y[i] = 0 y[i] = 1"), "written twice", "`if`"},
      {with_body("y[0] = 0"), "leaves part of the output `y` unwritten", "`inout`"},
      {with_body("y[row[i]] = 0"), "leaves part", "`inout`"},
      {with_body("y[i] = 0 where i < 2"), "leaves part", "`if`"},
      {"kernel k() -> (y: f32[2, 2]) { y[i, i] = 0 }", "leaves part", "new variable"},
      {with_value("y[i]"), "the output `y` can't be read", "`let`"},
      {in_place("a[row[i]] = 0 b[i] = a[i]"), "`a` is read, but it is written by a scatter",
       "race"},
      {in_place("a[row[i]] = a[row[i]] + 1 b[i] = 0"), "by a scatter", "race"},
  });
}

TEST(Limits, AreRefusedByName) {
  const std::string deep = "nests more than 256";
  expect_all({
      {repeat("#", kMaxSourceBytes + 1), "may have 262144", "split"},
      {with_value(repeat("a", kMaxNameLength + 1)), "128 characters", "shorten"},
      {"kernel k(x: f32[1, 1, 1, 1, 1, 1, 1, 1, 1]) {}", "9 axes", "limit is 8"},
      {"kernel k(" + numbered("x{0}: f32[],", 257) + ") {}", "257 parameters", "limit is 256"},
      {with_value(repeat("(", 100'000)), deep, "`let`"},
      {with_value(repeat("-", 100'000) + "1"), deep, "`let`"},
      {with_value(repeat("x[", 100'000)), deep, "`let`"},
      {with_value(repeat("1+", 100'000) + "1"), deep, "reduction"},
      {with_value(repeat("if true then 1 else ", 10'000)), deep, "`let`"},
      {"fn g0(a) = a\n" + numbered("fn g{0}(a) = g{1}(a)", 5000) + with_value("g5000(1)"),
       "256 levels of nesting", "split"},
      {"fn g0(a) = a\n" + numbered("fn g{0}(a) = g{1}(a) * g{1}(a)", 60) + with_value("g60(1)"),
       "100000 operations", "split"},
      {with_body("let a0[i] = x[i]\n" + numbered("let a{0}[i] = a{1}[i] + 1", 2000) + "y[i] = 0"),
       "1024 operations in one chain", "split"},
      {with_body("let a0[i] = x[i % N]\n" +
                 numbered("let a{0}[i] = a{1}[2 * i] + a{1}[2 * i - 1]", 20) + "y[i] = a20[i]"),
       "inlined", "split"},
      {"fn twice(a) = a + a\n" +
           with_value("sum(k < " + repeat("twice(", 60) + "N" + repeat(")", 60) + ": 1.0)"),
       "more than 256 terms", "simplify"},
  });
}

TEST(Limits, AllowWhatIsJustInside) {
  EXPECT_EQ(compile_error(with_value(repeat("x[i] + ", kMaxNesting - 2) + "x[i]")), "");
  EXPECT_EQ(
      compile_error(with_body("let a0[i] = x[i]\n" +
                              numbered("let a{0}[i] = a{1}[i] * a{1}[i]", 300) + "y[i] = a300[i]")),
      "");
}

TEST(Limits, AHardProofEndsInARefusal) {
  std::string guard = "true";
  for (int i = 0; i < 100; ++i) guard += fmt::format(" and i % {} != {}", 1000 + i, i);
  EXPECT_THAT(compile_error(with_value("if " + guard + " then x[i + 1] else 0")),
              HasSubstr("may reach its size"));
}

// Splices pieces of the shipped kernels into one another.
TEST(Mutations, GiveAProgramOrAnErrorForTheUser) {
  std::vector<std::string_view> texts;
  for (const auto name : templates::kernel_names())
    texts.push_back(*templates::kernel_source(name));
  std::mt19937 random(1);
  int accepted = 0;
  constexpr int kRounds = 4000;
  for (int round = 0; round < kRounds; ++round) {
    std::string text(texts[random() % texts.size()]);
    const std::string_view donor = texts[random() % texts.size()];
    const size_t at = random() % text.size();
    const size_t removed = random() % 4;
    const size_t from = random() % donor.size();
    text.replace(at, removed, donor.substr(from, random() % 6));
    try {
      for (const Definition& kernel : parse({"<source>", text})) {
        Bindings bindings;
        const auto dtype = static_cast<DType>(round % 2 == 0 ? 2 : random() % kDTypes.size());
        for (const auto& name : kernel.signature.type_parameters) bindings.dtypes[name] = dtype;
        for (const auto& name : kernel.signature.static_sizes) bindings.sizes[name] = 1;
        accepted += to_string(specialize(kernel, bindings)).starts_with("kernel") ? 1 : 0;
      }
    } catch (const Error& error) {
      ASSERT_NE(error.kind(), ErrorKind::Internal) << error.what() << text;
    }
  }
  EXPECT_GT(accepted, kRounds / 20);
  EXPECT_LT(accepted, kRounds / 2);
}

}  // namespace
}  // namespace isobit::language
