#include "codegen/attention/recogniser.h"

#include <algorithm>
#include <bit>
#include <map>
#include <numeric>
#include <optional>
#include <set>

#include "codegen/attention/attention.h"
#include "codegen/plan/conditions.h"
#include "codegen/plan/graph.h"
#include "codegen/plan/index_form.h"

namespace isobit::codegen::attention {
namespace {

using language::Carry;
using language::Node;
using language::NodeId;
using language::Op;
using language::Program;
using language::VarId;

constexpr int64_t kMostWidth = 256;
constexpr int64_t kWidthUnit = 64;
constexpr int64_t kMostSegmentBlocks = 1 << 20;

struct Mismatch {
  NodeId node = 0;
  std::string_view cause;
};

class Reader {
 public:
  Reader(Program& program, const language::Store& store) : program_(program), store_(store) {}

  // Throws Mismatch.
  Attention read() && {
    expect(store_.variables.size() == 3 && !is_scatter(program_, store_) &&
               (program_.constant(store_.condition) == 1 ||
                program_.tensors[store_.tensor].role == Role::Temporary),
           store_.value,
           "a dot that is in a loop, or has a `from`, must give every element of a tensor [token, "
           "head, column]");
    a_.token = store_.variables[0];
    a_.head = store_.variables[1];
    a_.column = store_.variables[2];
    const std::vector<NodeId> loops = find(store_.value, Op::Loop);
    expect(loops.size() == 2 && contains(loops[1], loops[0]), store_.value,
           "a dot that is in a loop, or has a `from`, needs a loop over blocks inside one over "
           "segments");
    read_bounds(loops[1], loops[0]);
    read_block(loops[0]);
    read_totals(loops[1]);
    read_sharing();
    return std::move(a_);
  }

 private:
  static void expect(bool holds, NodeId node, std::string_view cause) {
    if (!holds) throw Mismatch{node, cause};
  }

  std::vector<NodeId> find(NodeId root, Op op) const {
    std::vector<NodeId> nodes = plan::nodes_of(program_, root);
    std::erase_if(nodes, [&](NodeId id) { return program_[id].op != op; });
    return nodes;
  }

  bool contains(NodeId root, NodeId id) const {
    return std::ranges::binary_search(plan::nodes_of(program_, root), id);
  }

  // What the root reaches without passing through any of `given`, which are left out.
  std::set<NodeId, std::greater<>> above(NodeId root, const std::vector<NodeId>& given) const {
    std::set<NodeId, std::greater<>> nodes{root};
    for (const NodeId id : nodes) {
      if (std::ranges::count(given, id) > 0) continue;
      nodes.insert(program_[id].operands.begin(), program_[id].operands.end());
    }
    for (const NodeId id : given) nodes.erase(id);
    return nodes;
  }

  // Whether it is plain arithmetic on loads, the row, these variables and these nodes.
  bool is_made_of(NodeId root, std::vector<VarId> variables,
                  const std::vector<NodeId>& given = {}) const {
    variables.insert(variables.end(), {a_.token, a_.head});
    return std::ranges::none_of(above(root, given), [&](NodeId id) {
      const Node& node = program_[id];
      if (node.op != Op::Var && node.op != Op::Carried) return is_reduction(node.op);
      return std::ranges::count(variables, node.value) == 0;
    });
  }

  int64_t length_of(VarId variable) const {
    return program_.constant(*program_.variables[variable].extent).value_or(0);
  }

  bool is_real(NodeId id, float value) const {
    if (program_[id].op == Op::Narrow) return is_real(program_[id].operands[0], value);
    if (program_[id].op == Op::ToFloat) return program_.constant(program_[id].operands[0]) == value;
    return program_[id].op == Op::Const && program_[id].type.kind == language::Type::Float &&
           program_[id].value == std::bit_cast<uint32_t>(value);
  }

  NodeId position_of(VarId loop) {
    return program_.add({Op::Carried, {language::Type::Int}, loop});
  }

  NodeId result_of(NodeId loop, VarId carried) {
    const std::vector<Carry> carries = carries_of(program_, program_[loop]);
    const auto carry = std::ranges::find(carries, carried, &Carry::variable);
    return program_.add({Op::Result, program_[carry->node].type, carry - carries.begin(), {loop}});
  }

  // Takes max(a, b, ...) or min(a, b, ...) apart. Returns the one part that follows the segment.
  plan::IndexForm split_bound(NodeId bound, Op op, std::vector<NodeId>& of_row) {
    std::vector<plan::IndexForm> moving;
    std::set<NodeId, std::greater<>> parts{bound};
    for (const NodeId id : parts) {
      if (is_made_of(id, {})) {
        of_row.push_back(id);
      } else if (program_[id].op == op) {
        parts.insert(program_[id].operands.begin(), program_[id].operands.end());
      } else {
        moving.push_back(plan::form_of(program_, id));
      }
    }
    return moving.size() == 1 ? moving[0] : plan::IndexForm{};
  }

  void read_bounds(NodeId outer, NodeId inner) {
    a_.segment = static_cast<VarId>(program_[outer].value);
    a_.block = static_cast<VarId>(program_[inner].value);
    a_.segments = {{program_[outer].operands[0]}, {program_[outer].operands[1]}};
    expect(is_made_of(a_.segments.firsts[0], {}) && is_made_of(a_.segments.lasts[0], {}), outer,
           "the segments may depend on the token and the head only");
    const plan::IndexForm first =
        split_bound(program_[inner].operands[0], Op::Max, a_.blocks.firsts);
    const plan::IndexForm last = split_bound(program_[inner].operands[1], Op::Min, a_.blocks.lasts);
    const int64_t count = a_.segment_blocks = last.constant;
    const std::map<NodeId, int64_t> terms{{position_of(a_.segment), count}};
    expect(count > 0 && count <= kMostSegmentBlocks && first == plan::IndexForm{0, terms} &&
               last.terms == terms,
           inner, "segment s must have the blocks from max(n*s, first) to min(n*s + n, last)");
  }

  // An operand of a reduction over a block, in terms of the one member and the one product.
  NodeId in_block(NodeId reduction, int operand) {
    const auto own = static_cast<VarId>(program_[reduction].value);
    expect(length_of(own) == Attention::kBlockKeys, reduction, "a block must have 64 keys");
    const NodeId renamed =
        plan::rename(program_, program_[reduction].operands[operand], {&own, 1}, {&a_.member, 1});
    const auto unify = [&](NodeId, NodeId id) {
      if (program_[id].op != Op::Dot) return id;
      const auto depth = static_cast<VarId>(program_[id].value);
      std::vector<NodeId> factors = program_[id].operands;
      for (NodeId& factor : factors)
        factor = plan::rename(program_, factor, {&depth, 1}, {&a_.depth, 1});
      const bool is_same =
          factors == program_[a_.product].operands && length_of(depth) == length_of(a_.depth);
      return is_same ? a_.product : id;
    };
    return plan::rewrite(program_, {.condition = renamed, .value = renamed}, unify).value;
  }

  // A factor of a Dot over a block, without the `where` that all of them must have.
  NodeId seen_factor(NodeId dot, int operand, NodeId seen) {
    const NodeId id = in_block(dot, operand);
    if (program_.constant(seen) == 1) return id;
    expect(is_masked(program_, program_[id]) && program_[id].operands[0] == seen, dot,
           "a block's `max` and its dots must have the same `where`");
    return program_[id].operands[1];
  }

  NodeId kept_by(const Carry& carry) const {
    const Node& dot = program_[carry.next];
    const Node& start = program_[dot.operands.back()];
    expect(is_real(carry.start, 0) && dot.operands.size() == 3 && start.op == Op::Mul &&
               std::ranges::count(start.operands, carry.node) == 1,
           carry.next,
           "a block's dot must start at 0.0, and go on `from` its last value times a factor");
    return start.operands[start.operands[0] == carry.node ? 1 : 0];
  }

  void read_block(NodeId loop) {
    std::vector<Carry> carries = carries_of(program_, program_[loop]);
    const auto role = [&](const Carry& carry) {
      return program_[carry.next].op != Op::Dot           ? 0
             : program_.depends_on(carry.next, a_.column) ? 2
                                                          : 1;
    };
    std::ranges::sort(carries, {}, role);
    const std::vector<NodeId> maxima = find(loop, Op::MaxOf);
    expect(carries.size() == 3 && role(carries[0]) == 0 && role(carries[1]) == 1 &&
               role(carries[2]) == 2 && maxima.size() == 1 &&
               program_[maxima[0]].type.kind == language::Type::Float &&
               program_[carries[0].node].type.kind == language::Type::Float,
           loop, "the loop over blocks must have one `max`, and carry a peak and two dots");
    const Carry& mass = carries[1];
    const Carry& part = carries[2];
    a_.peak = carries[0];
    a_.best = maxima[0];
    a_.member = static_cast<VarId>(program_[a_.best].value);
    read_product();

    const NodeId seen = in_block(a_.best, 0);
    read_mask(seen);
    a_.rank = in_block(a_.best, 1);
    const int values = program_.depends_on(program_[part.next].operands[0], a_.column) ? 0 : 1;
    a_.value = read_line(seen_factor(part.next, values, seen), a_.column);
    a_.weight = seen_factor(part.next, 1 - values, seen);
    const int ones = is_real(seen_factor(mass.next, 0, seen), 1) ? 0 : 1;
    expect(is_real(seen_factor(mass.next, ones, seen), 1) &&
               seen_factor(mass.next, 1 - ones, seen) == a_.weight,
           mass.next, "one of a block's dots must multiply the other's weights by 1");
    a_.kept = kept_by(part);
    expect(kept_by(mass) == a_.kept, mass.next, "a block's dots must go on by the same factor");
    a_.score = shared_score();

    const std::vector<NodeId> state{a_.best, a_.peak.node};
    expect(is_made_of(a_.peak.start, {}) && is_made_of(a_.peak.next, {}, state) &&
               is_made_of(a_.kept, {}, state),
           loop,
           "the next peak and the dots' factor may depend on the row, the peak and the `max` only");
    expect(
        is_made_of(a_.rank, {a_.block, a_.member}, {a_.product}) &&
            is_made_of(a_.weight, {a_.block, a_.member}, {a_.product, a_.best, a_.peak.node}),
        a_.weight,
        "a weight may depend on the row, the key, their one product, the peak and the `max` only");
    a_.last_peak = result_of(loop, a_.peak.variable);
    a_.last_mass = result_of(loop, mass.variable);
    a_.last_part = result_of(loop, part.variable);
  }

  void read_product() {
    const std::vector<NodeId> dots = find(program_[a_.best].operands[1], Op::Dot);
    expect(dots.size() == 1 && program_[dots[0]].operands.size() == 2, a_.best,
           "a score must hold one plain dot");
    a_.product = dots[0];
    a_.depth = static_cast<VarId>(program_[a_.product].value);
    const std::vector<NodeId> factors = program_[a_.product].operands;
    const int keys = program_.depends_on(factors[0], a_.member) ? 0 : 1;
    a_.query = factors[1 - keys];
    a_.dtype = program_[a_.query].type.dtype;
    expect(is_made_of(a_.query, {a_.depth}), a_.product, "a query can't depend on the key");
    a_.key = read_line(factors[keys], a_.depth);
  }

  Attention::Line read_line(NodeId id, VarId along) const {
    const Node& load = program_[id];
    const auto moves = [&](NodeId index) { return program_.depends_on(index, along); };
    expect(load.op == Op::Load && std::ranges::count_if(load.operands, moves) == 1 &&
               is_made_of(id, {a_.block, a_.member, along}),
           id, "keys and values must be read from a tensor as they are");
    const auto axis = std::ranges::find_if(load.operands, moves) - load.operands.begin();
    const int64_t width = length_of(along);
    expect(program_.is_variable(load.operands[axis], along) &&
               program_.constant(program_.tensors[load.value].shape[axis]) >= width,
           id, "a key or a value must lie at the start of one axis");
    expect(width > 0 && width % kWidthUnit == 0 && width <= kMostWidth, id,
           "a head must be 64, 128, 192 or 256 wide");
    expect(load.type.dtype == a_.dtype && size_of(a_.dtype) == 2, id,
           "keys and values must both be bf16, or both f16");
    return {id, static_cast<int>(axis), static_cast<int>(width)};
  }

  // Bounds on a key's position let whole blocks skip the mask.
  void read_mask(NodeId seen) {
    expect(is_made_of(seen, {a_.block, a_.member}), seen,
           "a mask may depend on the row and the key only");
    const plan::IndexForm key{
        0, {{position_of(a_.block), Attention::kBlockKeys}, {program_.variable(a_.member), 1}}};
    const auto bounds = [&](NodeId position, NodeId limit) {
      return program_[position].type.kind == language::Type::Int &&
             plan::form_of(program_, position) == key && is_made_of(limit, {});
    };
    // As limit + 1 might wrap.
    const auto after = [&](NodeId limit) {
      return plan::Intervals(program_)[limit].most < INT64_MAX
                 ? std::optional(program_.apply(Op::Add, {limit, program_.integer(1)}))
                 : std::nullopt;
    };
    std::set<NodeId, std::greater<>> parts{seen};
    for (const NodeId id : parts) {
      const Node node = program_[id];
      if (plan::is_conjunction(program_, id)) {
        parts.insert({node.operands[0], node.operands[1]});
        continue;
      }
      std::optional<NodeId> limit;
      if (node.op == Op::Less || node.op == Op::LessEqual) {
        const NodeId low = node.operands[0];
        const NodeId high = node.operands[1];
        const bool is_last = bounds(low, high);
        if (is_last) limit = node.op == Op::Less ? high : after(high);
        if (bounds(high, low)) limit = node.op == Op::Less ? after(low) : low;
        if (limit) (is_last ? a_.keys.lasts : a_.keys.firsts).push_back(*limit);
      }
      if (!limit && program_.constant(id) != 1) a_.pattern.push_back(id);
    }
  }

  // The last Float on every way from the product to the rank and to the weight.
  NodeId shared_score() const {
    for (const NodeId id : above(a_.rank, {})) {
      const auto is_cut = [&](NodeId root) {
        return !above(root, {id, a_.best}).contains(a_.product);
      };
      if (program_[id].type.kind == language::Type::Float && is_cut(a_.rank) && is_cut(a_.weight))
        return id;
    }
    return a_.product;
  }

  void read_totals(NodeId loop) {
    std::vector<Attention::Total> of_column;
    std::vector<NodeId> of_row{a_.last_peak, a_.last_mass};
    std::vector<NodeId> results;
    for (const Carry& carry : carries_of(program_, program_[loop])) {
      expect(program_[carry.node].type.kind == language::Type::Float, loop,
             "the loop over segments must carry floats");
      const bool is_wide = contains(carry.next, a_.last_part);
      results.push_back(result_of(loop, carry.variable));
      (is_wide ? of_column : a_.row_totals).push_back({carry, results.back()});
      if (!is_wide) of_row.push_back(carry.node);
    }
    const auto is_of_row = [&](const Carry& carry) {
      return is_made_of(carry.start, {}) && is_made_of(carry.next, {a_.segment}, of_row);
    };
    expect(of_column.size() == 1 && std::ranges::all_of(a_.row_totals, is_of_row), loop,
           "just one of the values that the segments carry may depend on the column");
    const Carry& total = a_.column_total = of_column[0];
    of_row.insert(of_row.end(), {total.node, a_.last_part});
    expect(is_made_of(total.start, {a_.column}) &&
               is_made_of(total.next, {a_.segment, a_.column}, of_row) &&
               is_made_of(store_.value, {a_.column}, results),
           loop, "no reduction may join the segments or follow them");
  }

  // Looks at the largest parts of the addresses that vary with the token alone or the head alone.
  void read_sharing() {
    const int64_t heads = length_of(a_.head);
    expect(heads > 0, store_.value, "there must be a head, and their number can't be `dyn`");
    a_.sharing_heads = heads;
    std::set<NodeId, std::greater<>> parts{a_.key.load, a_.value.load};
    for (const NodeId id : parts) {
      const std::vector<VarId>& free = program_.free_variables(id);
      const bool is_integer = program_[id].type.kind == language::Type::Int;
      if (is_integer && free == std::vector{a_.token}) {
        a_.sequence.push_back(id);
      } else if (const auto quotient = plan::as_quotient(program_, id);
                 quotient && program_.is_variable(quotient->dividend, a_.head)) {
        a_.sharing_heads = std::gcd(a_.sharing_heads, quotient->divisor);
      } else if (program_.is_variable(id, a_.head)) {
        a_.sharing_heads = 1;
      } else {
        parts.insert(program_[id].operands.begin(), program_[id].operands.end());
      }
    }
  }

  Program& program_;
  const language::Store& store_;
  Attention a_;
};

}  // namespace

void recognise(Plan& plan, int stage) {
  Stage& own = plan.stages[stage];
  const language::Store& store = own.stores.front();
  try {
    own.attention = std::make_shared<const Attention>(Reader(plan.program, store).read());
  } catch (const Mismatch& mismatch) {
    const language::Span span = plan.program[mismatch.node].span;
    own.refusal = {span.length > 0 ? span : store.span, std::string(mismatch.cause),
                   "keep to the form of the shipped kernel `attention`"};
  }
}

}  // namespace isobit::codegen::attention
