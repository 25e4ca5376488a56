#include "codegen/dot/streams.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <set>

#include "codegen/dot/gemm.h"
#include "codegen/dot/template_step.h"
#include "codegen/plan/index_form.h"
#include "language/encodings.h"
#include "support/arithmetic.h"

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
  bool is_packed = false;
};

constexpr DecoderKind kDecoders[] = {
    {Encoding::E2m1, "E2m1Bytes", 16},
    {Encoding::U4, "U4Bytes", 16},
    {Encoding::I4, "I4Bytes", 16},
    {Encoding::PackedE2m1, "PackedE2m1", 16, true},
    {Encoding::PackedU4, "PackedU4", 16, true},
    {Encoding::PackedBf16, "PackedBf16", 4 * language::kLosslessRun, true}};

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
    std::vector<Stream> own{{.tensor = tensor,
                             .run = language::kPackedRun,
                             .bytes = kind->run_bytes,
                             .is_across = kind->is_packed,
                             .readers = {id},
                             .lines = {line}}};
    if (encoding == Encoding::PackedBf16) {
      if (gemm_.dtype != DType::BF16) return false;
      Stream headers = own[0];
      headers.tensor = tensor + 1;
      headers.run = language::kHeaderRun;
      headers.bytes = 4;
      own.push_back(headers);
    }
    if (!std::ranges::all_of(own, [&](Stream& each) { return can_copy(each); })) return false;
    found.all.insert(found.all.begin(), own.begin(), own.end());
    found.decoder = kind->name;
    return true;
  }

  // A step must read whole runs, or lie within one.
  bool add_load(NodeId id) {
    const Node& node = program_[id];
    const int last = static_cast<int>(node.operands.size()) - 1;
    const bool is_across = last > 0 && !program_.depends_on(node.operands[last], weights_.k);
    const int axis = is_across ? last - 1 : last;
    const int64_t run = divisor_of(program_, node.operands[axis], weights_.k).value_or(0);
    if (run == 0 || run > kLongestRun || found.all.size() >= kMostStreams ||
        !(std::has_single_bit<uint64_t>(run) || run % kDeepestStep == 0)) {
      return false;
    }
    Stream stream{.tensor = static_cast<TensorId>(node.value),
                  .run = static_cast<int>(run),
                  .bytes = size_of(node.type.dtype),
                  .is_across = is_across,
                  .readers = {id},
                  .lines = {node.operands}};
    stream.lines[0].erase(stream.lines[0].begin() + axis);
    if (!can_copy(stream)) return false;
    found.all.push_back(stream);
    return true;
  }

  // It also fills in how the stream is aligned.
  bool can_copy(Stream& stream) const {
    const Layout layout = gemm_.problem.layouts[stream.tensor];
    const language::Tensor& tensor = program_.tensors[stream.tensor];
    const std::vector<NodeId>& line = stream.lines[0];
    const size_t leading = line.size() - (stream.is_across ? 1 : 0);
    const int64_t length = program_.constant(tensor.shape[leading]).value_or(INT32_MAX);
    if (!layout.unit_stride || length > 1 << 26) return false;
    for (size_t axis = 0; axis < leading; ++axis) {
      if (!steps_with_columns(line[axis], tensor.shape[axis])) return false;
      if (stream.is_across && program_.depends_on(line[axis], gemm_.column)) return false;
    }
    stream.alignment = layout.alignment;
    if (stream.is_across) {
      const auto run = plan::as_progression(program_, line.back(), gemm_.column);
      const int64_t lines =
          program_.constant(tensor.shape.back()).value_or(0) * size_of(tensor.dtype) / stream.bytes;
      if (!run || run->start < 0 || run->step < 1 || run->step > gemm_.dot_count() ||
          plan::Intervals(program_)[line.back()].most >= lines) {
        return false;
      }
      stream.alternates = run->step == 2;
      const int64_t first = run->start - run->start % run->step;
      stream.alignment = static_cast<int>(std::gcd(first * stream.bytes, layout.alignment));
    }
    return stream.alignment >= 4;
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

// Whether one copy serves the same stream of two dots.
bool can_join(const language::Program& program, const Stream& a, const Stream& b) {
  if (a.tensor != b.tensor || a.run != b.run || a.is_across != b.is_across ||
      a.alternates != b.alternates) {
    return false;
  }
  const std::vector<NodeId>& line = a.lines[0];
  return !a.alternates || (std::equal(line.begin(), line.end() - 1, b.lines[0].begin()) &&
                           plan::difference(program, b.lines[0].back(), line.back()) == 1 &&
                           plan::Intervals(program)[line.back()].least % 2 == 0);
}

// As in feeds/windows.cuh.
struct Window {
  Window(const Stream& stream, int depth, int columns) {
    const int runs = std::max(depth / stream.run, 1);
    const int dots = static_cast<int>(stream.lines.size());
    blocks = stream.alternates ? 1 : dots;
    rows = stream.is_across ? runs : columns;
    // The narrowest asynchronous copy is a word.
    bytes = std::max((stream.is_across ? columns * dots / blocks : runs) * stream.bytes, 4);
    // Eight lines must lie in different banks.
    pitch = !stream.is_across && bytes % 32 == 0 ? bytes + 16 : bytes;
    size = static_cast<int>(round_up(blocks * rows * pitch, 16));
  }

  int blocks;
  int rows;
  int bytes;
  int pitch;
  int size;
};

}  // namespace

std::optional<int64_t> divisor_of(const language::Program& program, NodeId index, VarId k) {
  if (program.is_variable(index, k)) return 1;
  const auto quotient = plan::as_quotient(program, index);
  const auto inner = quotient ? divisor_of(program, quotient->dividend, k) : std::nullopt;
  if (!inner || quotient->divisor > INT32_MAX / *inner) return std::nullopt;
  return *inner * quotient->divisor;
}

Streams::Streams(const Gemm& gemm) {
  if (!gemm.computes_weights() || gemm.problem.target.vendor != Vendor::Nvidia) return;
  Streams first = StreamFinder(gemm, gemm.weights.front()).found;
  const Streams last = StreamFinder(gemm, gemm.weights.back()).found;
  const auto are_alike = [&](const Stream& a, const Stream& b) {
    return can_join(gemm.program, a, b);
  };
  if (first.decoder != last.decoder || !std::ranges::equal(first.all, last.all, are_alike)) return;
  for (size_t i = 0; i < first.all.size() && gemm.dot_count() == 2; ++i) {
    first.all[i].readers.push_back(last.all[i].readers[0]);
    first.all[i].lines.push_back(last.all[i].lines[0]);
    first.all[i].alignment = std::min(first.all[i].alignment, last.all[i].alignment);
  }
  *this = std::move(first);
}

bool Streams::has_bulk_codes() const {
  return decoder && all[0].is_across && all[0].alignment == 16;
}

int Streams::step_bytes(int depth, int columns) const {
  int bytes = 0;
  for (const Stream& stream : all) bytes += Window(stream, depth, columns).size;
  return std::max(bytes, 16);
}

void Streams::describe(const Gemm& gemm, int depth, int columns, TemplateLaunch& launch) const {
  std::string windows;
  int start = 0;
  for (const Stream& stream : all) {
    const language::Tensor& tensor = gemm.program.tensors[stream.tensor];
    const Window window(stream, depth, columns);
    const int64_t length =
        stream.is_across ? *gemm.program.constant(tensor.shape.end()[-2])
                         : *gemm.program.constant(tensor.shape.back()) * size_of(tensor.dtype);
    windows +=
        fmt::format("{{{}, {}, {}, {}, {}, {}, {}, {}, {}, {}}}, ", stream.run, stream.bytes,
                    stream.is_across, length, window.blocks, window.rows, window.bytes,
                    window.pitch, start, window.bytes % 16 == 0 && stream.alignment == 16 ? 16 : 4);
    start += window.size;
  }
  launch.constant("kStreams", static_cast<int>(all.size()));
  launch.constant("kWindowBytes", step_bytes(depth, columns));
  launch.config += fmt::format("  static constexpr Window kWindows[] = {{{}{{}}}};\n", windows);
  launch.part("Decoder", {decoder.value_or("NoDecoder"), "feeds/decoders.cuh"});
}

}  // namespace isobit::codegen::dot
