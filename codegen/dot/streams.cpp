#include "codegen/dot/streams.h"

#include <algorithm>
#include <bit>
#include <set>

#include "codegen/dot/gemm.h"
#include "codegen/dot/template_step.h"
#include "codegen/plan/index_form.h"
#include "language/encodings.h"

namespace isobit::codegen::dot {
namespace {

using language::Encoding;
using language::Node;
using language::Op;

constexpr size_t kMostStreams = 6;
constexpr int kDeepestStep = 256;
constexpr int64_t kLongestRun = 1 << 20;

struct DecoderKind {
  Encoding encoding;
  std::string_view name;
  int run_bytes;  // Of 32 elements.
};

constexpr DecoderKind kDecoders[] = {
    {Encoding::E2m1, "E2m1Bytes", 16},
    {Encoding::U4, "U4Bytes", 16},
    {Encoding::I4, "I4Bytes", 16},
    {Encoding::PackedE2m1, "PackedE2m1", 16},
    {Encoding::PackedU4, "PackedU4", 16},
    {Encoding::PackedBf16, "PackedBf16", 4 * language::kLosslessRun}};

// Finds the streams of one dot's weights.
class StreamFinder {
 public:
  StreamFinder(const Gemm& gemm, const Operand& weights)
      : gemm_(gemm), program_(gemm.program), weights_(weights) {
    visit(*weights.formula);
  }

  Streams found;

 private:
  void visit(NodeId id) {
    const Node& node = program_[id];
    if (!program_.depends_on(id, weights_.k) || !seen_.insert(id).second) return;
    if (node.op == Op::Decoded) {
      if (!add_decoder(id)) visit(node.operands[0]);
    } else if (node.op != Op::Load || !add_load(id)) {
      for (const NodeId operand : node.operands) visit(operand);
    }
  }

  bool add_decoder(NodeId id) {
    const Node& node = program_[id];
    const auto tensor = static_cast<TensorId>(node.value);
    const Encoding encoding = program_.tensors[tensor].encoding;
    const auto* kind = std::ranges::find(kDecoders, encoding, &DecoderKind::encoding);
    if (found.decoder || kind == std::end(kDecoders) ||
        !program_.is_variable(node.operands.back(), weights_.k)) {
      return false;
    }
    const std::vector<NodeId> line(node.operands.begin() + 1, node.operands.end() - 1);
    std::vector<Stream> own{{tensor, language::kPackedRun, kind->run_bytes, {id}, {line}}};
    if (encoding == Encoding::PackedBf16) {
      if (gemm_.dtype != DType::BF16) return false;
      own.push_back({tensor + 1, language::kHeaderRun, 4, {id}, {line}});
    }
    if (!std::ranges::all_of(own, [&](const Stream& each) { return can_copy(each); })) return false;
    found.all.insert(found.all.begin(), own.begin(), own.end());
    found.decoder = kind->name;
    return true;
  }

  // A step must read whole runs, or lie within one.
  bool add_load(NodeId id) {
    const Node& node = program_[id];
    const int64_t run = divisor_of(program_, node.operands.back(), weights_.k).value_or(0);
    if (run == 0 || run > kLongestRun || found.all.size() >= kMostStreams ||
        !(std::has_single_bit<uint64_t>(run) || run % kDeepestStep == 0)) {
      return false;
    }
    const Stream stream{static_cast<TensorId>(node.value),
                        static_cast<int>(run),
                        size_of(node.type.dtype),
                        {id},
                        {{node.operands.begin(), node.operands.end() - 1}}};
    if (!can_copy(stream)) return false;
    found.all.push_back(stream);
    return true;
  }

  bool can_copy(const Stream& stream) const {
    const Layout layout = gemm_.problem.layouts[stream.tensor];
    const std::vector<NodeId>& shape = program_.tensors[stream.tensor].shape;
    const int64_t length = program_.constant(shape.back()).value_or(INT32_MAX);
    if (!layout.unit_stride || layout.alignment < 4 || length > 1 << 26) return false;
    for (size_t axis = 0; axis + 1 < shape.size(); ++axis) {
      if (!steps_with_columns(stream.lines[0][axis], shape[axis])) return false;
    }
    return true;
  }

  // Whether a tile's lines lie evenly apart on this axis, and all exist if the first does.
  bool steps_with_columns(NodeId index, NodeId extent) const {
    const auto is_group = [&](int axis) { return program_[weights_.load].operands[axis] == index; };
    if (std::ranges::any_of(gemm_.grouping.axes, is_group)) return true;
    if (program_.is_variable(index, gemm_.column) && extent == gemm_.columns) return true;
    const auto [least, most] = plan::Intervals(program_)[index];
    return plan::as_progression(program_, index, gemm_.column) && least >= 0 &&
           most < program_.constant(extent).value_or(0);
  }

  const Gemm& gemm_;
  const language::Program& program_;
  const Operand& weights_;
  std::set<NodeId> seen_;
};

}  // namespace

std::optional<int64_t> divisor_of(const language::Program& program, NodeId index, VarId k) {
  if (program.is_variable(index, k)) return 1;
  const auto quotient = plan::as_quotient(program, index);
  const auto inner = quotient ? divisor_of(program, quotient->dividend, k) : std::nullopt;
  if (!inner || quotient->divisor > INT32_MAX / *inner) return std::nullopt;
  return *inner * quotient->divisor;
}

// The narrowest asynchronous copy is a word.
int Stream::window_bytes(int depth) const { return std::max(std::max(depth / run, 1) * bytes, 4); }

int Stream::window_pitch(int depth) const {
  const int window = window_bytes(depth);
  return window % 32 == 0 ? window + 16 : window;
}

Streams::Streams(const Gemm& gemm) {
  if (!gemm.computes_weights() || gemm.problem.target.vendor != Vendor::Nvidia) return;
  Streams first = StreamFinder(gemm, gemm.weights.front()).found;
  const Streams last = StreamFinder(gemm, gemm.weights.back()).found;
  const auto are_alike = [](const Stream& a, const Stream& b) {
    return a.tensor == b.tensor && a.run == b.run;
  };
  if (first.decoder != last.decoder || !std::ranges::equal(first.all, last.all, are_alike)) return;
  for (size_t i = 0; i < first.all.size() && gemm.dot_count() == 2; ++i) {
    first.all[i].readers.push_back(last.all[i].readers[0]);
    first.all[i].lines.push_back(last.all[i].lines[0]);
  }
  *this = std::move(first);
}

int Streams::line_bytes(int depth) const {
  int bytes = 0;
  for (const Stream& stream : all) bytes += stream.window_pitch(depth);
  return std::max(bytes, 4);
}

void Streams::describe(const Gemm& gemm, int depth, TemplateLaunch& launch) const {
  std::string windows;
  int start = 0;
  for (const Stream& stream : all) {
    const language::Tensor& tensor = gemm.program.tensors[stream.tensor];
    const int window = stream.window_bytes(depth);
    const bool is_wide = window % 16 == 0 && gemm.problem.layouts[stream.tensor].alignment == 16;
    windows += fmt::format("{{{}, {}, {}, {}, {}, {}, {}}}, ", stream.run, stream.bytes,
                           *gemm.program.constant(tensor.shape.back()) * size_of(tensor.dtype),
                           window, stream.window_pitch(depth), start, is_wide ? 16 : 4);
    start += stream.window_pitch(depth);
  }
  launch.constant("kStreams", static_cast<int>(all.size()));
  launch.constant("kLineBytes", line_bytes(depth));
  launch.config += fmt::format("  static constexpr Window kWindows[] = {{{}{{}}}};\n", windows);
  launch.part("Decoder", {decoder.value_or("NoDecoder"), "feeds/decoders.cuh"});
}

}  // namespace isobit::codegen::dot
