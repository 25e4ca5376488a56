// The meaning of each encoding, as a formula of its bytes or words. Any bytes decode to something.
// templates/kernels/pack_*.kern are the reverse, and templates/device/feeds/decoders.cuh decodes
// many elements at once.
#include <utility>

#include "language/encodings.h"
#include "support/error.h"

namespace isobit::language {
namespace {

// An Int or a Bool node, with operators.
struct Word {
  Program& program;
  NodeId id;

  Word apply(Op op, Word other) const { return {program, program.apply(op, {id, other.id})}; }
  Word apply(Op op, int64_t value) const { return apply(op, {program, program.integer(value)}); }
  Word operator+(auto other) const { return apply(Op::Add, other); }
  Word operator-(auto other) const { return apply(Op::Sub, other); }
  Word operator*(auto other) const { return apply(Op::Mul, other); }
  Word operator/(auto other) const { return apply(Op::Div, other); }
  Word operator%(auto other) const { return apply(Op::Mod, other); }
  Word operator<<(auto other) const { return apply(Op::Shl, other); }
  Word operator>>(auto other) const { return apply(Op::Shr, other); }
  Word operator&(auto other) const { return apply(Op::And, other); }
  Word operator|(auto other) const { return apply(Op::Or, other); }
  Word operator^(auto other) const { return apply(Op::Xor, other); }
  Word operator<(auto other) const { return apply(Op::Less, other); }
  Word equals(auto other) const { return apply(Op::Equal, other); }
  Word choose(Word then, Word otherwise) const {
    return {program, program.apply(Op::Select, {id, then.id, otherwise.id})};
  }
};

class ElementDecoder {
 public:
  // `load` is of the tensor as it was declared.
  ElementDecoder(Program& program, Node load)
      : program_(program),
        load_(std::move(load)),
        tensor_(program.tensors[load_.value]),
        k_{program, load_.operands.empty() ? program.integer(0) : load_.operands.back()} {}

  NodeId decode() {
    Node decoded{Op::Decoded, load_.type, load_.value, load_.operands, 0, load_.span};
    decoded.operands.insert(decoded.operands.begin(), element());
    const NodeId id = program_.add(std::move(decoded));
    if (tensor_.encoding == Encoding::E8m0) return id;
    // The last byte or run may hold codes that are past the end of the axis, and a line's number
    // may wrap around when it is multiplied.
    NodeId result = id;
    for (size_t axis = 0; axis < load_.operands.size(); ++axis) {
      if (axis + 2 < load_.operands.size() || !is_checked(axis)) continue;
      const Word index{program_, load_.operands[axis]};
      const Word exists = (number(-1) < index) & (index < Word{program_, tensor_.shape[axis]});
      result =
          program_.apply(Op::Select, {exists.id, result, program_.add({Op::Const, load_.type, 0})});
    }
    return result;
  }

 private:
  NodeId element() {
    switch (tensor_.encoding) {
        // clang-format off
      case Encoding::E2m1: return e2m1(nibble());
      case Encoding::U4: return narrow(nibble().id);
      case Encoding::I4: return narrow(((nibble() ^ 8) - 8).id);
      case Encoding::E8m0: return e8m0(load(0, DType::U8, load_.operands, load_.checked));
      case Encoding::PackedE2m1: return e2m1(packed_e2m1());
      case Encoding::PackedU4: return narrow(in_pairs(own_word(4)).id);
      case Encoding::PackedBf16: return bf16(lossless());
      default: ISOBIT_UNREACHABLE();
        // clang-format on
    }
  }

  Word number(int64_t value) const { return {program_, program_.integer(value)}; }
  bool is_checked(size_t axis) const { return (load_.checked >> axis & 1) != 0; }

  Word load(int part, DType dtype, std::vector<NodeId> indices, int checked) const {
    const NodeId id = program_.add({Op::Load,
                                    {Type::Element, dtype},
                                    load_.value + part,
                                    std::move(indices),
                                    static_cast<uint8_t>(checked),
                                    load_.span});
    return {program_, program_.apply(Op::Widen, {id})};
  }

  // From one of the tensors that hold a packed parameter, which has `words` for each run of
  // `length` in each line: a word of the element's own.
  Word read(int part, int length, int words, Word word) const {
    std::vector<NodeId> indices = load_.operands;
    const size_t last = indices.size() - 1;
    indices[last] = (Word{program_, indices[last - 1]} * words + word).id;
    indices[last - 1] = (k_ / length).id;
    const int both = is_checked(last) || is_checked(last - 1) ? 3 << (last - 1) : 0;
    return load(part, DType::U32, std::move(indices), load_.checked | both);
  }

  NodeId narrow(NodeId value) const {
    return program_.add({Op::Narrow, load_.type, 0, {value}, 0, load_.span});
  }
  NodeId bf16(Word bits) const { return narrow(program_.apply(Op::FromBits, {(bits << 16).id})); }

  Word nibble() const {
    std::vector<NodeId> indices = load_.operands;
    indices.back() = (k_ / 2).id;
    return load(0, DType::U8, std::move(indices), load_.checked) >> k_ % 2 * 4 & 15;
  }

  NodeId e2m1(Word code) const {
    const Word size = code & 7;
    return bf16((size < 2).choose(size * 0x3f00, size * 64 + 0x3f00) | (code & 8) << 12);
  }

  // The fma turns the infinity that 255 would be into NaN.
  NodeId e8m0(Word code) const {
    const NodeId value = program_.apply(Op::FromBits, {(code << 23).apply(Op::Max, 1 << 22).id});
    const NodeId zero = program_.add({Op::Const, {Type::Float}, 0});
    return narrow(program_.apply(Op::Fma, {value, zero, value}));
  }

  // A run is four pairs of neighbours for each of four lanes.
  Word pair() const { return k_ / 8 % 4; }
  Word own_word(int run_words) const { return read(0, kPackedRun, run_words, k_ / 2 % 4); }
  Word half_of(Word word) const { return word >> k_ % 2 * 16; }
  Word in_pairs(Word word) const { return half_of(word) >> pair() * 4 & 15; }

  // The last pair has the bits that the others leave, in the other half. One product spreads them.
  Word packed_e2m1() const {
    const Word word = own_word(4);
    const Word rest = word >> ((k_ % 2 ^ 1) * 16 + 10) & 0x1b;
    const Word moved = (pair() < 3).choose(half_of(word) << pair() * 3, rest * 0x888);
    return (moved >> 12 & 8) | (moved >> 6 & 7);
  }

  Word escaped(Word header) const {
    std::vector<NodeId> indices = load_.operands;
    indices.end()[-2] = (header >> 7 & 0xffffff).id;
    indices.back() = (k_ / kPackedRun % 4 * 4 + k_ / 2 % 4).id;
    const int checked = load_.checked | 1 << (indices.size() - 2);
    return in_pairs(load(2, DType::U32, std::move(indices), checked));
  }

  Word lossless() const {
    const Word later = k_ / 16 % 2;
    const Word shift = (pair() % 2 * 2 + k_ % 2) * 8;
    const Word low = read(0, kPackedRun, kLosslessRun, k_ / 2 % 4 + later * 4) >> shift & 255;
    const Word codes = read(0, kPackedRun, kLosslessRun, k_ / 2 % 4 + 8);
    const Word code = (codes | codes << 32) >> (shift + later * 4) & 0x87;
    const Word header = read(1, kHeaderRun, 1, number(0));
    const auto patch = [&](int first) {
      const Word is_here = (header >> first & 127).equals(k_ % kHeaderRun);
      return is_here.choose(header >> (first + 7) & 15, number(0));
    };
    const Word fix = (header < 0x80000000).choose(patch(7) ^ patch(18), escaped(header));
    return ((code + (header & 127).apply(Op::Min, 120)) ^ fix << 3) << 8 | low;
  }

  Program& program_;
  const Node load_;
  const Tensor& tensor_;
  const Word k_;
};

}  // namespace

void decode_loads(Program& program, std::vector<Tensor> arguments) {
  std::vector<NodeId> rebuilt(program.node_count());
  for (NodeId id = 0; id < std::ssize(rebuilt); ++id) {
    Node node = program[id];
    for (NodeId& operand : node.operands) operand = rebuilt[operand];
    if (node.op == Op::Load && program.tensors[node.value].encoding != Encoding::Plain) {
      rebuilt[id] = ElementDecoder(program, std::move(node)).decode();
    } else {
      rebuilt[id] = node.operands == program[id].operands ? id : program.add(std::move(node));
    }
  }
  const auto update = [&](auto&... ids) { ((ids = rebuilt[ids]), ...); };
  for (Let& let : program.lets) update(let.body);
  for (Selection& each : program.selections) {
    update(each.node, each.place, each.contest.condition, each.contest.score);
  }
  for (Store& store : program.stores) {
    update(store.condition, store.value);
    for (NodeId& index : store.indices) update(index);
  }
  program.tensors = std::move(arguments);
}

}  // namespace isobit::language
