#include <algorithm>

#include "codegen/plan/graph.h"
#include "codegen/plan/index_form.h"
#include "codegen/plan/sinks.h"
#include "support/arithmetic.h"

namespace isobit::codegen::plan {
namespace {

using language::Node;

bool is_arithmetic_on(const Program& program, NodeId root, std::vector<NodeId> known) {
  for (const NodeId id : language::reachable(program, {&root, 1})) {
    const Node& node = program[id];
    const auto is_known = [&](NodeId operand) { return std::ranges::count(known, operand) > 0; };
    if (node.op != Op::Var && node.op != Op::Load && !is_reduction(node.op) &&
        std::ranges::all_of(node.operands, is_known)) {
      known.push_back(id);
    }
  }
  return std::ranges::count(known, root) > 0;
}

// Reads the next stage's stores. It adds nodes to a copy of the program, to compare theirs with.
class Matcher {
 public:
  Matcher(const Program& program, const Store& product)
      : program_(program),
        results_(product.tensor),
        shape_(program.tensors[results_].shape),
        run_(program_.integer(kBlockUnit)) {}

  std::optional<Quantizer::Part> scales(const Store& store) {
    const int64_t runs = ceil_div(*program_.constant(shape_.back()), kBlockUnit);
    if (!walks(store, program_.integer(runs))) return std::nullopt;
    const auto part = with_peak(store, store.indices.back());
    return part && is_arithmetic_on(program_, store.value, {part->peak}) ? part : std::nullopt;
  }

  std::optional<Quantizer::Part> codes(const Store& store) {
    if (!walks(store, shape_.back())) return std::nullopt;
    auto part = with_peak(store, program_.apply(Op::Div, {store.indices.back(), run_}));
    if (!part) return std::nullopt;
    for (const NodeId load : loads_of(program_, store, results_)) {
      if (program_[load].operands == store.indices) part->own = load;
    }
    const bool is_plain =
        part->own && is_arithmetic_on(program_, store.value, {part->peak, *part->own});
    return is_plain ? part : std::nullopt;
  }

  bool have_one_peak(const Quantizer::Part& a, const Quantizer::Part& b) {
    return term_on(a, a.member) == term_on(b, a.member);
  }

 private:
  // Whether it writes a new element for each of the results' rows and `length` places.
  bool walks(const Store& store, NodeId length) const {
    const Role role = program_.tensors[store.tensor].role;
    if (store.variables.size() != shape_.size() || is_scatter(program_, store) ||
        role == Role::InOut ||
        (role != Role::Temporary && program_.constant(store.condition) != 1)) {
      return false;
    }
    for (size_t axis = 0; axis < shape_.size(); ++axis) {
      const NodeId wanted = axis + 1 == shape_.size() ? length : shape_[axis];
      if (program_.variables[store.variables[axis]].extent != wanted) return false;
    }
    return true;
  }

  std::optional<Quantizer::Part> with_peak(const Store& store, NodeId run) {
    for (const NodeId id : language::reachable(program_, {&store.value, 1})) {
      const Node peak = program_[id];
      if (peak.op != Op::MaxOf || peak.type.kind != language::Type::Float ||
          program_.variables[peak.value].extent != run_) {
        continue;
      }
      for (const NodeId member : loads_of(program_, store, results_)) {
        if (is_member(member, store, run, peak) &&
            is_arithmetic_on(program_, peak.operands[1], {member})) {
          return Quantizer::Part{store, id, member};
        }
      }
    }
    return std::nullopt;
  }

  // Whether, under `peak`, the load walks the run of the store's row as far as it exists.
  bool is_member(NodeId load, const Store& store, NodeId run, const Node& peak) {
    const std::vector<NodeId> indices = program_[load].operands;
    if (!std::equal(indices.begin(), indices.end() - 1, store.indices.begin())) return false;
    const bool is_whole = *program_.constant(shape_.back()) % kBlockUnit == 0;
    if (peak.operands[0] != program_.apply(Op::Less, {indices.back(), shape_.back()}) &&
        !(is_whole && program_.constant(peak.operands[0]) == 1)) {
      return false;
    }
    const NodeId place = program_.variable(static_cast<VarId>(peak.value));
    return form_of(program_, indices.back()) == IndexForm{.terms = {{run, kBlockUnit}, {place, 1}}};
  }

  NodeId term_on(const Quantizer::Part& part, NodeId member) {
    Store term = part.store;
    term.value = program_[part.peak].operands[1];
    const auto replace = [&](NodeId old, NodeId id) { return old == part.member ? member : id; };
    return rewrite(program_, term, replace).value;
  }

  Program program_;
  language::TensorId results_;
  std::vector<NodeId> shape_;
  NodeId run_;
};

}  // namespace

std::optional<Quantizer> find_quantizer(const Program& program, const Store& product,
                                        const Stage& next) {
  if (program.constant(program.tensors[product.tensor].shape.back()).value_or(1) % 16 != 0) {
    return std::nullopt;
  }
  Matcher matcher(program, product);
  for (const int first : {0, 1}) {
    const Store& bytes = next.stores[first];
    if (size_of(program.tensors[bytes.tensor].dtype) != 1) continue;
    const auto codes = matcher.codes(bytes);
    const auto scales = matcher.scales(next.stores[1 - first]);
    if (codes && scales && matcher.have_one_peak(*scales, *codes))
      return Quantizer{*scales, *codes};
  }
  return std::nullopt;
}

}  // namespace isobit::codegen::plan
