// The encodings: what their codes are worth, and that reading a packed tensor undoes its packing.
#include <gmock/gmock.h>

#include <random>

#include "support/float16.h"
#include "tests/templates/kernel_trial.h"

namespace isobit {
namespace {

using ::testing::ElementsAreArray;
using ::testing::NanSensitiveDoubleEq;
using ::testing::Pointwise;
using Sizes = std::map<std::string, int64_t, std::less<>>;

constexpr std::array<double, 16> kE2m1{0,    0.5,  1,  1.5,  2,  3,  4,  6,
                                       -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};

// The elements of `w`, which is declared as given and stored as `parts`.
Values elements_of(std::string_view declaration, const Sizes& sizes,
                   const std::map<std::string, Values>& parts) {
  const Bindings bindings{sizes};
  const std::string text =
      fmt::format("kernel read<K>({}[E, N, K]) -> (y: f32[E, N, K]) {{ y[e, n, k] = w[e, n, k] }}",
                  declaration);
  testing::HostTensors tensors(testing::program_from(text, bindings), {});
  for (const auto& [name, values] : parts) tensors.set(name, values);
  tensors.interpret({});
  return tensors.values("y");
}

Values all_bytes() {
  Values bytes(256);
  std::iota(bytes.begin(), bytes.end(), 0);
  return bytes;
}

Values nibbles_of(const Values& bytes, const std::function<double(int)>& value) {
  Values values;
  for (const double byte : bytes) {
    values.insert(values.end(), {value(int(byte) % 16), value(int(byte) / 16)});
  }
  return values;
}

double e2m1(int code) { return kE2m1.at(code); }
double u4(int code) { return code; }

TEST(Encodings, GiveEachCodeItsValue) {
  const Sizes sizes{{"E", 1}, {"N", 2}, {"K", 256}};
  const Values bytes = all_bytes();
  const Values floats = elements_of("w: e2m1", sizes, {{"w", bytes}});
  EXPECT_EQ(floats, nibbles_of(bytes, e2m1));
  EXPECT_TRUE(std::signbit(floats[16]));
  EXPECT_EQ(elements_of("w: u4", sizes, {{"w", bytes}}), nibbles_of(bytes, u4));
  EXPECT_EQ(elements_of("w: i4", sizes, {{"w", bytes}}),
            nibbles_of(bytes, [](int code) { return code < 8 ? code : code - 16; }));

  Values powers;
  for (int code = 0; code < 255; ++code) powers.push_back(std::ldexp(1, code - 127));
  powers.push_back(NAN);
  EXPECT_THAT(elements_of("w: e8m0", {{"E", 1}, {"N", 1}, {"K", 256}}, {{"w", bytes}}),
              Pointwise(NanSensitiveDoubleEq(), powers));
}

auto codes_come_back(const char* declaration, double (*value)(int)) {
  return [=](Trial& trial) {
    trial.bind({{"E", 2}, {"N", 8}, {"B", 53}}, {});
    Values bytes = trial.get("w");
    std::mt19937 random(1);
    std::ranges::generate(bytes, [&] { return random() % 256; });
    trial.set("w", bytes);
    trial.run();
    EXPECT_EQ(
        elements_of(declaration, {{"E", 2}, {"N", 8}, {"K", 106}}, {{"w", trial.get("codes")}}),
        nibbles_of(bytes, value));
  };
}

// Matrix 0 has runs with one, two and many odd weights. Matrix 1 has a NaN, and 2 too many escapes.
void weights_come_back(Trial& trial) {
  if (trial.dtype() != DType::BF16) return;
  constexpr int kLines = 140;
  constexpr int kDepth = 200;
  constexpr int kMatrix = kLines * kDepth;
  const Sizes sizes{{"E", 3}, {"N", kLines}, {"K", kDepth}};
  Trial packer("pack_bf16", DType::BF16);
  Trial escaper("pack_escapes", DType::BF16);
  packer.bind(sizes, {});
  escaper.bind(sizes, {});
  std::mt19937 random(1);
  Values w = packer.get("w");
  std::ranges::generate(w,
                        [&] { return (random() % 2 ? 1 : -1) * (0.01 + random() % 999 * 1e-3); });
  for (int line = 0; line < 128; ++line) w[line * kDepth + line] = std::ldexp(-1.5, -line - 6);
  for (int line = 0; line < 128; line += 3) w[line * kDepth + 127 - line] = 0;
  for (const int line : {7, 131, 139}) {
    for (int k = line == 131 ? 0 : 128; k < (line == 131 ? 128 : kDepth); ++k) {
      w[line * kDepth + k] = bf16_to_float(random() & 0xff7f);
    }
  }
  std::fill_n(&w[135 * kDepth], kDepth, 0);
  w[139 * kDepth + 199] = INFINITY;
  w[kMatrix + 5] = NAN;
  for (int line = 0; line < 4; ++line) w[2 * kMatrix + line * kDepth] = 1e30;
  w = packer.set("w", w);
  packer.run();
  escaper.set("w", w);
  escaper.set("headers", packer.get("headers"));
  escaper.run();
  EXPECT_EQ(packer.get("fits"), (Values{1, 0, 0}));
  const Values read = elements_of("packed w: bf16", sizes,
                                  {{"w", packer.get("codes")},
                                   {"w.headers", packer.get("headers")},
                                   {"w.escapes", escaper.get("escapes")}});
  EXPECT_THAT(std::span(read).first(kMatrix), ElementsAreArray(w.data(), kMatrix));
}

}  // namespace

Checks packing_checks() {
  return {{"pack_bf16", weights_come_back},
          {"pack_escapes", weights_come_back},
          {"pack_e2m1", codes_come_back("packed w: e2m1", e2m1)},
          {"pack_u4", codes_come_back("packed w: u4", u4)}};
}

}  // namespace isobit
