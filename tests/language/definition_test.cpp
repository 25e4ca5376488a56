// Signatures, and the binding of their sizes and types.
#include "language/definition.h"

#include <gmock/gmock.h>

#include "support/files.h"
#include "support/text.h"
#include "templates/templates.h"
#include "tests/language/errors.h"

namespace isobit::language {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

Definition define(std::string_view text) { return parse({"<source>", std::string(text)}).at(0); }

Definition shipped(std::string_view name) { return define(templates::kernel_source(name).value()); }

TensorView shaped(DType dtype, const std::vector<int64_t>& shape) {
  return TensorView::compact(nullptr, dtype, shape);
}

// The bindings, or the error.
std::string bound(const Definition& kernel, const std::vector<TensorView>& arguments,
                  const Bindings& given = {}) {
  std::string result;
  const std::string error = testing::error_from(ErrorKind::Argument, [&] {
    const Bindings bindings = language::bind(kernel, arguments, given);
    dyn_values(specialize(kernel, bindings), bindings);
    result = to_string(bindings);
  });
  return result + error;
}

TEST(Signature, DescribesTheDeclaration) {
  const Signature signature = define(R"(
    # Not this.

    # Does a thing,
    # and more.
    kernel k<F, W>(x: F[T, 2*D],  # T is dyn here too.
                   inout b: index[(dyn T + 1) / 2]) -> (y: f32[W]) requires W > 0 {
      y[w] = 0; b[i] = 0
    })")
                                  .signature;
  EXPECT_EQ(signature.summary, "Does a thing, and more.");
  EXPECT_EQ(signature.text,
            "k<F, W>(x: F[T, 2*D], inout b: index[(dyn T + 1) / 2]) -> (y: f32[W]) requires W > 0");
  EXPECT_THAT(signature.type_parameters, ElementsAre("F"));
  EXPECT_THAT(signature.static_sizes, ElementsAre("W", "D"));
  EXPECT_THAT(signature.dyn_sizes, ElementsAre("T"));
  EXPECT_THAT(signature.parameters[0].dynamic, ElementsAre(true, false));
  EXPECT_THAT(signature.parameters[1].axes, ElementsAre("(T + 1)/2"));
  EXPECT_EQ(signature.parameters[1].role, Role::InOut);
  EXPECT_EQ(signature.parameters[2].role, Role::Output);
}

TEST(Signature, ACastAnywhereMakesItsNameAType) {
  const std::vector<Definition> kernels = parse({"k.kern",
                                                 "kernel k<I, C>(x: f32[N], inout y: f32[N]) {"
                                                 "  y[I(x[n])] = x[n] where C(x[n]) > 0 }"});
  EXPECT_EQ(kernels[0].signature.type_parameters, (std::vector<std::string>{"I", "C"}));
}

TEST(Source, ReadsAlikeWithAByteOrderMarkAndAnyLineEnding) {
  const Definition clean = shipped("moe");
  for (const std::string_view ending : {"\r\n", "\r"}) {
    std::string text = "\xef\xbb\xbf";
    for (const char c : clean.source->text) text += c == '\n' ? ending : std::string_view(&c, 1);
    const Definition saved = define(text);
    EXPECT_EQ(saved.source->text, clean.source->text);
    EXPECT_EQ(saved.signature.summary, clean.signature.summary);
  }
}

TEST(Bind, InfersSizesAndTypesOrNamesTheDisagreement) {
  const Definition moe = shipped("moe");
  const std::vector good{shaped(DType::BF16, {3, 4096}), shaped(DType::BF16, {8, 1536, 4096}),
                         shaped(DType::BF16, {8, 4096, 768}), shaped(DType::F32, {3, 2}),
                         shaped(DType::I32, {3, 2})};
  const auto with = [&](size_t i, const TensorView& argument) {
    std::vector arguments = good;
    arguments.resize(std::max(i + 1, good.size()));
    arguments[i] = argument;
    return bound(moe, arguments);
  };
  EXPECT_EQ(bound(moe, good), "E=8 F=bf16 H=4096 I=768 S=2 T=3 expert=i32");
  EXPECT_EQ(with(2, shaped(DType::BF16, {8, 4096, 1024})),
            "moe: w2 is [8, 4096, 1024], but w13 makes I = 768");
  EXPECT_EQ(with(1, shaped(DType::BF16, {8, 7, 4096})),
            "moe: w13 is [8, 7, 4096], but no size I makes 2*I equal 7");
  EXPECT_EQ(with(0, shaped(DType::BF16, {3})), "moe: x is [3], but it must have rank 2: [T, H]");
  EXPECT_EQ(with(2, shaped(DType::F16, {8, 4096, 768})), "moe: w2 is f16, but x makes F = bf16");
  EXPECT_EQ(with(3, shaped(DType::F16, {3, 2})), "moe: weight is f16, but it must be f32");
  EXPECT_EQ(with(4, shaped(DType::U8, {3, 2})),
            "moe: expert is u8, but an index tensor must be i32 or i64");
  EXPECT_EQ(with(5, shaped(DType::BF16, {4, 4096})), "moe: y is [4, 4096], but x makes T = 3");
  EXPECT_EQ(with(6, {}), "moe has 6 parameters, but is given 7 tensors");
  EXPECT_EQ(bound(moe, good, {{{"I", 4}}}),
            "moe: w13 is [8, 1536, 4096], but I is set to 4, so 2*I = 8");
}

TEST(Bind, WaitsForTheSizesThatAnAxisNeeds) {
  const Definition kernel = define(
      "kernel k(a: f32[(H*D + 3) / 4], b: f32[H*D, 3], c: f32[dyn L + 1, D]) -> (y: f32[]) { y = 0 "
      "}");
  const auto with = [&](int64_t a, int64_t three, int64_t slots) {
    return bound(kernel, {shaped(DType::F32, {a}), shaped(DType::F32, {30, three}),
                          shaped(DType::F32, {slots, 5})});
  };
  EXPECT_EQ(with(8, 3, 10), "D=5 H=6 L=9");
  EXPECT_EQ(with(7, 3, 10), "k: a is [7], but b makes H = 6 and c makes D = 5, so (H*D + 3)/4 = 8");
  EXPECT_EQ(with(8, 2, 10), "k: b is [30, 2], but its axis 1 must be 3");
  EXPECT_EQ(with(8, 3, 0), "k: c is [0, 5], but no size L makes L + 1 equal 0");
}

TEST(Bind, ChecksWhatIsGiven) {
  const auto gather = [](Bindings given) {
    given.sizes.insert({{"M", 1}, {"P", 1}, {"K", 1}});
    given.dtypes.emplace("F", DType::F64);
    return bound(shipped("gather"), {}, given);
  };
  EXPECT_EQ(gather({}), "F=f64 K=1 M=1 P=1 row=i64");
  EXPECT_EQ(gather({{{"k", 1}}}), "gather has no size named k; did you mean `K`?");
  EXPECT_EQ(gather({{{"Width", 1}}}), "gather has no size named Width; it has K, M, P");
  EXPECT_EQ(gather({{{"F", 1}}}), "gather: F is not a size; give it a dtype, such as bf16");
  EXPECT_EQ(gather({{}, {{"K", DType::F32}}}), "gather: K is not a type; give it a whole number");
  EXPECT_THAT(gather({{}, {{"row", DType::F32}}}), HasSubstr("must be i32 or i64"));
  EXPECT_EQ(gather({{{"M", -1}}}), "gather: M = -1, but a size must be from 0 to 2^40");
  EXPECT_THAT(gather({{{"P", 1LL << 40}, {"K", 1LL << 40}}}), HasSubstr("overflows"));
  EXPECT_THAT(bound(shipped("gather"), {}), HasSubstr("nothing gives the type F a value"));
  EXPECT_THAT(bound(shipped("pad"), {shaped(DType::U8, {2, 2})}), HasSubstr("the size R2"));
}

TEST(Bind, RefusesSizesThatCannotBe) {
  const auto output = [](const std::string& size, int64_t n) {
    return bound(define("kernel k<dyn N>() -> (y: u8[" + size + "]) { y[i] = 0 }"), {},
                 {{{"N", n}}});
  };
  EXPECT_EQ(output("N * N * N", 1 << 30), "k: the size N*N*N overflows 64 bits");
  EXPECT_EQ(output("8 / N", 0), "k: the size 8/N divides by zero");
  EXPECT_THAT(output("N - 2", 1), HasSubstr("y would be [-1]"));
}

TEST(Requirements, AreCheckedWhenTheirSizesAreKnown) {
  EXPECT_EQ(bound(shipped("pad"), {shaped(DType::U8, {4, 2})}, {{{"R2", 3}, {"C2", 2}}}),
            "pad requires R2 >= R, but has C=2 C2=2 R=4 R2=3");
  const Program program = specialize(
      define("kernel k(x: u8[dyn N]) -> (y: u8[N - 1]) requires N % 2 == 0 { y[i] = x[i + 1] }"),
      {});
  const auto error_at = [&](int64_t n) {
    return testing::error_from(ErrorKind::Argument, [&] { dyn_values(program, {{{"N", n}}}); });
  };
  EXPECT_THAT(dyn_values(program, {{{"N", 4}}}), ElementsAre(4));
  EXPECT_EQ(error_at(3), "k requires N % 2 == 0, but has N=3");
  EXPECT_EQ(error_at(0), "k requires N - 1 >= 0, but has N=0");
}

}  // namespace
}  // namespace isobit::language
