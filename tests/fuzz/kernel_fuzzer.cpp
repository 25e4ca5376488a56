// Kernel text: parsed, then specialised, printed and planned at small, usual and huge sizes.

#include <cctype>
#include <random>

#include "codegen/plan.h"
#include "language/definition.h"
#include "support/files.h"
#include "support/text.h"
#include "tests/fuzz/harness.h"

namespace isobit::testing {
namespace {

Bindings bind_all(const Signature& signature, int64_t size, DType element, DType index) {
  Bindings bindings;
  for (const std::string& name : signature.static_sizes) bindings.sizes[name] = size;
  for (const std::string& name : signature.type_parameters) bindings.dtypes[name] = element;
  for (const Parameter& parameter : signature.parameters) {
    if (parameter.type == "index") bindings.dtypes[parameter.name] = index;
  }
  return bindings;
}

void plan(const language::Definition& kernel, const Bindings& bindings, std::string_view target) {
  const language::Program program = language::specialize(kernel, bindings);
  language::to_string(program);
  codegen::make_plan(program, find_target(target).unit);
}

// Operands to put in, parted by semicolons. Each @ stands for one from elsewhere in the text.
constexpr std::string_view kForms =
    "@; @; 0; 1; -1; 0.5; 1e38; 2147483648; 1099511627776; 9223372036854775807;"
    "@ + @; @ - @; @ * @; @ / @; @ % @; (@ << @); (@ >> @); (@ & @); (@ ^ ~@); -@;"
    "min(@, @); max(@, @); abs(@); i32(@); i64(@); f32(@); bf16(@); bits(f32(@));"
    "(if @ < @ then @ else @); (if @ == @ or not @ >= @ then @ else @); sum(q < @: @)";

// The place and length of a name or a number, with its indices if it has any.
std::pair<size_t, size_t> pick_operand(std::string_view text, std::minstd_rand& random) {
  const auto is_word = [&](size_t at) { return at < text.size() && std::isalnum(text[at] & 0xff); };
  size_t begin = random() % (text.size() + 1);
  while (begin < text.size() && !is_word(begin)) ++begin;
  while (is_word(begin - 1)) --begin;
  size_t end = begin;
  while (is_word(end)) ++end;
  for (int depth = 0; end < text.size() && (depth > 0 || text[end] == '['); ++end) {
    depth += (text[end] == '[') - (text[end] == ']');
  }
  return {begin, end - begin};
}

// Few changes to bytes get past the parser, and the checker and the prover lie beyond it.
std::string with_new_operand(std::string text, std::minstd_rand& random) {
  static const auto forms = split(kForms, ';');
  std::string operand;
  for (const char c : forms[random() % forms.size()]) {
    const auto [begin, length] = pick_operand(text, random);
    operand += c == '@' ? text.substr(begin, length) : std::string(1, c);
  }
  const auto [begin, length] = pick_operand(text, random);
  return text.replace(begin, length, operand);
}

}  // namespace

void fuzz(std::string_view input) {
  const language::Source source{"<input>", decode_text(input, "<input>")};
  for (const auto& kernel : language::parse(source)) {
    const Signature& signature = kernel.signature;
    accepts([&] { plan(kernel, bind_all(signature, 1, DType::F32, DType::I32), "host"); });
    accepts([&] { plan(kernel, bind_all(signature, 16, DType::BF16, DType::I32), "sm_90a"); });
    accepts([&] { plan(kernel, bind_all(signature, 1 << 19, DType::F16, DType::I64), "gfx942"); });
  }
}

}  // namespace isobit::testing

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t capacity);

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t capacity,
                                          unsigned seed) {
  std::minstd_rand random(seed);
  if (random() % 4 == 0) return LLVMFuzzerMutate(data, size, capacity);
  char* bytes = reinterpret_cast<char*>(data);
  return isobit::testing::with_new_operand({bytes, size}, random).copy(bytes, capacity);
}
