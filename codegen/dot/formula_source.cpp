#include "codegen/dot/formula_source.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <map>
#include <span>

#include "codegen/dot/product_source.h"
#include "codegen/plan/graph.h"
#include "codegen/plan/index_form.h"

namespace isobit::codegen::dot {
namespace {

using language::Encoding;
using language::Node;
using language::Op;
using language::Program;
using language::Type;

// Both 16-bit floats hold every whole number up to this.
constexpr int64_t kExactWhole = 256;
// A lane computes what is the same for this many neighbours once.
constexpr int kSharedRun = 16;

// The exact values of a pair's `codes`.
constexpr std::string_view kValues = "Line::Decoder::value(codes)";

// A function of the line that its arguments `group` and `column` name.
Body line_body(const Gemm& gemm, ArgumentList& arguments, std::string_view prefix) {
  Body body(gemm.program, arguments);
  body.distrust_variables();
  if (!prefix.empty())
    body.line(fmt::format("const int group = {0}group, column = {0}column;", prefix));
  define_line(gemm, body);
  return body;
}

// Prints two neighbouring weights of one dot. Where each step of the formula is exact in the
// weights' own format, and only the last rounds, it works on both at once.
class PairPrinter {
 public:
  PairPrinter(const Gemm& gemm, int dot, ArgumentList& arguments)
      : program_(gemm.program),
        streams_(gemm.streams),
        dot_(dot),
        dtype_(gemm.dtype),
        k_(gemm.weights[dot].k),
        formula_(*gemm.weights[dot].formula),
        codes_(gemm.streams.decoder ? std::optional(gemm.streams.all[0].readers[dot])
                                    : std::nullopt),
        intervals_(program_),
        body_(line_body(gemm, arguments, "line.")) {
    for (const NodeId id : plan::nodes_of(program_, formula_)) {
      const Node& node = program_[id];
      const auto is_shared = [&](NodeId operand) { return is_shared_.at(operand); };
      is_shared_[id] = divisor_of(program_, id, k_).value_or(1) % kSharedRun == 0 ||
                       (node.op == Op::Decoded ? is_shared(node.operands[0])
                        : node.op == Op::Var   ? node.value != k_
                                               : std::ranges::all_of(node.operands, is_shared));
    }
    enter("run", true);
    paired_ = in_pairs();
  }

  bool is_paired() const { return paired_.has_value(); }

  // If the weights are bf16 of e2m1 codes times an e8m0, the stream that holds the latter, or -1.
  int power_stream() const {
    if (!paired_ || dtype_ != DType::BF16 || formula_ == codes_) return -1;
    const Node& product = program_[program_[formula_].operands[0]];
    if (product.op != Op::Mul || encoding_of(*codes_) != Encoding::E2m1) return -1;
    for (const int side : {0, 1}) {
      const Node& factor = program_[product.operands[side]];
      if (!is_codes(product.operands[1 - side]) || factor.op != Op::Widen ||
          encoding_of(factor.operands[0]) != Encoding::E8m0) {
        continue;
      }
      const Node& power = program_[factor.operands[0]];
      for (int i = 1; i < std::ssize(streams_.all); ++i) {
        const Node& reader = program_[streams_.all[i].readers[dot_]];
        if (reader.value == power.value &&
            std::ranges::equal(reader.operands, std::span(power.operands).subspan(1))) {
          return i;
        }
      }
    }
    return -1;
  }

  std::string method() {
    std::string result = paired_.value_or("");
    if (!paired_) {
      const bool rounds = program_[formula_].op == Op::Narrow;
      const NodeId root = rounds ? program_[formula_].operands[0] : formula_;
      const std::string low = one(root, 0);
      const std::string high = one(root, 1);
      result = rounds ? fmt::format("round_pair<kFormat>({}, {})", low, high)
                      : fmt::format("{} | u32({}) << 16", low, high);
    }
    return "  template <typename Line>\n" +
           body_.method(
               fmt::format("u32 pair{}(const Line& line, u32 run, u32 k, u32 codes)", dot_),
               result);
  }

 private:
  // Gives k a value, and points the streams' Loads that are shared, or the others, at their
  // windows.
  void enter(const std::string& k, bool shared) {
    body_.define_variable(k_, fmt::format("i64({})", k));
    for (size_t i = 0; i < streams_.all.size(); ++i) {
      const NodeId reader = streams_.all[i].readers[dot_];
      if (reader == codes_ || is_shared_.at(reader) != shared) continue;
      body_.define(reader, fmt::format("line.template at<{}, {}>({})",
                                       type_name(program_[reader].type), i, k));
    }
  }

  std::string one(NodeId root, int half) {
    for (const auto& [id, is_shared] : is_shared_) {
      if (!is_shared) body_.forget(id);
    }
    enter(fmt::format("k + {}", half), false);
    if (codes_) {
      const DType dtype = program_[*codes_].type.dtype;
      const std::string code = fmt::format("u16({} >> {})", kValues, 16 * half);
      const std::string value = fmt::format("widen_{}({})", name_of(dtype_), code);
      body_.define(*codes_, dtype == dtype_ ? code : narrowed(dtype, value));
    }
    return body_.value(root);
  }

  // The range of a value that is a whole number, and never -0.
  std::optional<plan::Interval> whole(NodeId id) {
    const Node& node = program_[id];
    if (node.type.kind == Type::Int) return intervals_[id];
    if (node.op == Op::ToFloat) return whole(node.operands[0]);
    if (node.op == Op::Const) {
      const auto value = std::bit_cast<float>(static_cast<uint32_t>(node.value));
      if (!(std::abs(value) >= 1 && std::abs(value) <= kExactWhole && value == std::floor(value))) {
        return std::nullopt;
      }
      return plan::Interval{static_cast<int64_t>(value), static_cast<int64_t>(value)};
    }
    if (node.op != Op::Add && node.op != Op::Sub) return std::nullopt;
    const auto a = small_whole(node.operands[0]);
    const auto b = a ? small_whole(node.operands[1]) : std::nullopt;
    if (!a || !b) return std::nullopt;
    return node.op == Op::Add ? plan::Interval{a->least + b->least, a->most + b->most}
                              : plan::Interval{a->least - b->most, a->most - b->least};
  }

  std::optional<plan::Interval> small_whole(NodeId id) {
    if (const auto known = wholes_.find(id); known != wholes_.end()) return known->second;
    const auto range = whole(id);
    const bool is_small = range && range->least >= -kExactWhole && range->most <= kExactWhole;
    return wholes_[id] = is_small ? range : std::nullopt;
  }

  // Without regard to packing.
  Encoding encoding_of(NodeId id) const {
    if (program_[id].op != Op::Decoded) return Encoding::Plain;
    const Encoding encoding = program_.tensors[program_[id].value].encoding;
    return encoding == Encoding::PackedE2m1 ? Encoding::E2m1 : encoding;
  }

  bool is_codes(NodeId id) const {
    const Node& node = program_[id];
    return node.op == Op::ToFloat ? is_codes(node.operands[0])
                                  : node.op == Op::Widen && node.operands[0] == codes_;
  }

  // The constant that a sum or a difference takes from the codes, if their decoder can take it.
  std::optional<int64_t> taken_from_codes(const Node& node) {
    constexpr int64_t kMost = 64;
    const int side = node.op == Op::Add && !is_codes(node.operands[0]) ? 1 : 0;
    const auto other = small_whole(node.operands[1 - side]);
    if (!is_codes(node.operands[side]) || !other || other->least != other->most)
      return std::nullopt;
    const int64_t taken = node.op == Op::Add ? -other->least : other->least;
    return 0 <= taken && taken <= kMost ? std::optional(taken) : std::nullopt;
  }

  bool is_narrow_float(NodeId id) const {
    if (program_[id].op != Op::Widen) return false;
    const Node& element = program_[program_[id].operands[0]];
    return element.type.dtype == dtype_ || is_float8(element.type.dtype) ||
           encoding_of(program_[id].operands[0]) == Encoding::E2m1;
  }

  // The Int or Float of both weights as a pair in their format, if that holds it exactly.
  std::optional<std::string> exactly(NodeId id) {
    const Node& node = program_[id];
    if (is_shared_.at(id)) {
      if (!is_narrow_float(id) && !small_whole(id)) return std::nullopt;
      return fmt::format("twice<kFormat>(float({}))", body_.value(id));
    }
    if (is_codes(id)) return std::string(kValues);
    if (node.op == Op::ToFloat) return exactly(node.operands[0]);
    if ((node.op != Op::Add && node.op != Op::Sub) || !small_whole(id) ||
        !(is_shared_.at(node.operands[0]) || is_shared_.at(node.operands[1]))) {
      return std::nullopt;
    }
    if (const auto taken = taken_from_codes(node)) {
      return fmt::format("Line::Decoder::value(codes, {})", *taken);
    }
    const auto a = exactly(node.operands[0]);
    const auto b = exactly(node.operands[1]);
    if (!a || !b) return std::nullopt;
    return fmt::format("{}_pairs<kFormat>({}, {})", node.op == Op::Add ? "add" : "subtract", *a,
                       *b);
  }

  // The product of two such floats is exact in f32, or too small to matter, so it is rounded once.
  std::optional<std::string> in_pairs() {
    if (formula_ == codes_) return std::string(kValues);
    if (!codes_ || program_[formula_].op != Op::Narrow) return std::nullopt;
    const NodeId root = program_[formula_].operands[0];
    if (program_[root].op != Op::Mul) return exactly(root);
    const auto a = exactly(program_[root].operands[0]);
    const auto b = exactly(program_[root].operands[1]);
    if (!a || !b) return std::nullopt;
    return fmt::format("multiply_pairs<kFormat>({}, {})", *a, *b);
  }

  const Program& program_;
  const Streams& streams_;
  int dot_;
  DType dtype_;
  VarId k_;
  NodeId formula_;
  std::optional<NodeId> codes_;  // The Decoded whose values the decoder gives.
  plan::Intervals intervals_;
  Body body_;
  std::map<NodeId, bool> is_shared_;
  std::map<NodeId, std::optional<plan::Interval>> wholes_;
  std::optional<std::string> paired_;
};

std::string stream_members(const Gemm& gemm, ArgumentList& arguments) {
  Body start = line_body(gemm, arguments, "");
  Body step(gemm.program, arguments);
  for (size_t number = 0; number < gemm.streams.all.size(); ++number) {
    const Stream& stream = gemm.streams.all[number];
    const int bytes = size_of(gemm.program.tensors[stream.tensor].dtype);
    for (size_t dot = 0; dot < stream.lines.size(); ++dot) {
      std::vector<NodeId> line = stream.lines[dot];
      std::string offset = "0";
      std::string distance = "0";
      if (stream.is_across) {
        offset = fmt::format("{} * {}", start.value(line.back()), stream.bytes);
        line.pop_back();
        distance = fmt::format("{} * {}", bytes,
                               arguments.stride(stream.tensor, static_cast<int>(line.size())));
      }
      for (int axis = 0; axis < std::ssize(line) && !stream.is_across; ++axis) {
        distance +=
            fmt::format(" + {} * {}",
                        plan::coefficient_of(gemm.program, line[axis], gemm.column).value() * bytes,
                        arguments.stride(stream.tensor, axis));
      }
      const std::string when = fmt::format("if (number == {} && dot == {})", number, dot);
      const auto [pointer, test] = start.address(stream.tensor, line);
      start.line(fmt::format("{} return {} ? (const u8*)({}) + {} : nullptr;", when,
                             test.empty() ? "true" : test, pointer, offset));
      step.line(fmt::format("{} return {};", when, distance));
    }
  }
  return start.method("const u8* stream(int number, int dot, int group, int column)", "nullptr") +
         step.method("i64 stream_step(int number, int dot)", "0");
}

std::string escape_member(const Gemm& gemm, const Stream& codes, ArgumentList& arguments) {
  Body body = line_body(gemm, arguments, "line.");
  const TensorId escapes = codes.tensor + 2;
  const std::vector<NodeId>& shape = gemm.program.tensors[escapes].shape;
  const int slots = static_cast<int>(shape.size()) - 2;
  const std::string room = body.value(shape[slots]);
  for (size_t dot = 0; dot < codes.lines.size(); ++dot) {
    std::vector<NodeId> indices = codes.lines[dot];
    indices.push_back(indices.back());
    const auto [pointer, test] =
        body.address(escapes, indices, {{slots, "i64(slot)"}, {slots + 1, "i64(word)"}});
    body.line(fmt::format("if (line.dot == {} && within(slot, {}) && {}) return *({});", dot, room,
                          test.empty() ? "true" : test, pointer));
  }
  return "  template <typename Line>\n" +
         body.method("u32 escape(const Line& line, u32 slot, u32 word)", "0");
}

}  // namespace

std::string formula_members(const Gemm& gemm, ArgumentList& arguments) {
  std::string text = stream_members(gemm, arguments);
  if (gemm.streams.decoder &&
      gemm.program.tensors[gemm.streams.all[0].tensor].encoding == Encoding::PackedBf16) {
    text += escape_member(gemm, gemm.streams.all[0], arguments);
  }
  int powers = -1;
  for (int dot = 0; dot < gemm.dot_count(); ++dot) {
    PairPrinter printer(gemm, dot, arguments);
    powers = dot == 0 || printer.power_stream() == powers ? printer.power_stream() : -1;
    text += printer.method();
  }
  text += fmt::format("  static constexpr int kPowerStream = {};\n", powers);
  return text + "  template <typename Line>\n" +
         Body(gemm.program, arguments)
             .method("u32 weight_pair(const Line& line, u32 run, u32 k, u32 codes)",
                     fmt::format(
                         "line.dot == 0 ? pair0(line, run, k, codes) : pair{}(line, run, k, codes)",
                         gemm.dot_count() - 1));
}

double formula_cost(const Gemm& gemm) {
  if (!gemm.computes_weights()) return 0;
  ArgumentList unused(gemm.problem);
  return PairPrinter(gemm, 0, unused).is_paired() ? 3 : gemm.streams.all.empty() ? 20 : 8;
}

}  // namespace isobit::codegen::dot
