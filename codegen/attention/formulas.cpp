#include "codegen/attention/formulas.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <optional>
#include <set>

namespace isobit::codegen::attention {

using dot::Body;
using language::Op;

namespace {

bool is_aligned(const Problem& problem, const Attention::Line& line) {
  const language::Node& load = problem.plan.program[line.load];
  const Layout& layout = problem.layouts[load.value];
  return line.axis + 1 == std::ssize(load.operands) && layout.unit_stride && layout.alignment == 16;
}

// Whether exp2_bf16 would round this power to itself. The floats near a large constant are on its
// grid, and so are their differences from it. Further out, the result is 0 or infinite anyway.
bool is_on_grid(const language::Program& program, language::NodeId power) {
  constexpr float kFirstCoarse = 0x1p13F;  // From here on, an ulp is at least 2^-10.
  constexpr float kReach = 256;
  if (program[power].op != Op::Sub) return false;
  const language::Node& offset = program[program[power].operands[1]];
  return offset.op == Op::Const &&
         std::abs(std::bit_cast<float>(static_cast<uint32_t>(offset.value))) >=
             kFirstCoarse + kReach;
}

// Whether `root` depends on any of `targets` other than through `cut`.
bool bypasses(const language::Program& program, language::NodeId root, language::NodeId cut,
              std::initializer_list<language::NodeId> targets) {
  std::set<language::NodeId, std::greater<>> parts{root};
  for (const language::NodeId id : parts) {
    if (id == cut) continue;
    if (std::ranges::count(targets, id) > 0) return true;
    parts.insert(program[id].operands.begin(), program[id].operands.end());
  }
  return false;
}

// The difference of the old and the new peak, if the factor needs no more of the block than that
// and the weights need only the new peak. A block that leaves the peak at rest then costs less.
std::optional<language::NodeId> peak_step(const language::Program& program, const Attention& a) {
  if (bypasses(program, a.weight, a.peak.next, {a.best, a.peak.node})) return std::nullopt;
  for (const language::NodeId id : language::reachable(program, {&a.kept, 1})) {
    if (program[id].op == Op::Sub &&
        std::ranges::is_permutation(program[id].operands, std::array{a.peak.node, a.peak.next}) &&
        !bypasses(program, a.kept, id, {a.best, a.peak.node}))
      return id;
  }
  return std::nullopt;
}

Attention::Line query_line(const language::Program& program, const Attention& a) {
  return {a.query, static_cast<int>(program[a.query].operands.size()) - 1, a.key.width};
}

}  // namespace

bool has_aligned_lines(const Problem& problem, const Attention& attention) {
  const language::Program& program = problem.plan.program;
  const language::Node& query = program[attention.query];
  const auto moves = [&](language::NodeId id) { return program.depends_on(id, attention.depth); };
  return query.op == Op::Load && std::ranges::count_if(query.operands, moves) == 1 &&
         program.is_variable(query.operands.back(), attention.depth) &&
         program.constant(program.tensors[query.value].shape.back()) >= attention.key.width &&
         is_aligned(problem, query_line(program, attention)) &&
         is_aligned(problem, attention.key) && is_aligned(problem, attention.value);
}

Formulas::Formulas(const Problem& problem, int stage)
    : problem_(problem),
      program_(problem.plan.program),
      store_(problem.plan.stages[stage].stores.front()),
      a_(*problem.plan.stages[stage].attention),
      arguments_(problem) {
  add_constant("Format", "kFormat", dot::format_name(a_.dtype));
  add_constant("int", "kDepth", std::to_string(a_.key.width));
  add_constant("int", "kColumns", std::to_string(a_.value.width));
  add_constant("i64", "kHeads", body().value(*program_.variables[a_.head].extent));
  add_constant("i64", "kSegmentBlocks", std::to_string(a_.segment_blocks));
  add_range("segment", a_.segments);
  add_range("block", a_.blocks);
  add_range("key", a_.keys);
  add("u16 query(const Row& row, i64 k)", body(), a_.query);
  add_line("key", a_.key);
  add_line("value", a_.value);
  if (has_aligned_lines(problem, a_)) add_line("query", query_line(program_, a_));
  add_constant("bool", "kKeysAligned", fmt::to_string(is_aligned(problem, a_.key)));
  add_constant("bool", "kValuesAligned", fmt::to_string(is_aligned(problem, a_.value)));
  add_softmax();
  add_totals();
  add_rows();
}

Body Formulas::body() {
  Body result(program_, arguments_);
  result.define_variable(a_.column, "column");
  result.define_variable(a_.segment, "segment");
  result.define_variable(a_.block, "block");
  result.define_variable(a_.member, "member");
  result.define_variable(a_.depth, "k");
  result.define_variable(a_.peak.variable, "peak");
  result.define(a_.best, "best");
  return result;
}

std::string Formulas::value(Body& body, NodeId node) {
  const auto is_of_row = [&](language::VarId variable) {
    return variable == a_.token || variable == a_.head;
  };
  std::set<NodeId, std::greater<>> parts{node};
  for (const NodeId id : parts) {
    const Op op = program_[id].op;
    const std::vector<language::VarId>& free = program_.free_variables(id);
    if (free.empty() || op == Op::Result || is_reduction(op)) continue;
    if (!std::ranges::all_of(free, is_of_row)) {
      parts.insert(program_[id].operands.begin(), program_[id].operands.end());
      continue;
    }
    const auto place = std::ranges::find(row_values_, id) - row_values_.begin();
    if (place == std::ssize(row_values_)) row_values_.push_back(id);
    body.define(id, fmt::format("row.value{}", place));
  }
  return body.value(node);
}

void Formulas::add(std::string_view declaration, Body body, NodeId node) {
  body.serve_only({&node, 1});
  const std::string result = value(body, node);
  members_ += body.method(declaration, result);
}

void Formulas::add_constant(std::string_view type, std::string_view name, std::string_view value) {
  declarations_ += fmt::format("  static constexpr {} {} = {};\n", type, name, value);
}

void Formulas::add_scratch(std::string_view name, language::TensorId tensor, DType dtype) {
  members_ += body().method(fmt::format("{}* {}()", dot::type_name(dtype), name),
                            arguments_.pointer(tensor, dtype));
}

void Formulas::add_range(std::string_view name, const Attention::Range& range) {
  Body code = body();
  const auto join = [&](std::string_view how, const std::vector<NodeId>& bounds, std::string all) {
    for (const NodeId bound : bounds) all = fmt::format("{}({}, {})", how, value(code, bound), all);
    return all;
  };
  const std::string first = join("maximum", range.firsts, "Range::kLeast");
  const std::string last = join("minimum", range.lasts, "Range::kMost");
  members_ += code.method(fmt::format("Range {}s(const Row& row)", name),
                          fmt::format("{{{}, {}}}", first, last));
}

void Formulas::add_line(std::string_view name, const Attention::Line& line) {
  const language::Node& load = program_[line.load];
  const auto tensor = static_cast<language::TensorId>(load.value);
  Body code = body();
  for (int axis = 0; axis < std::ssize(load.operands); ++axis) {
    if (axis != line.axis) value(code, load.operands[axis]);
  }
  const auto [pointer, test] = code.address(tensor, load.operands, {{line.axis, "0"}});
  members_ +=
      code.method(fmt::format("const u16* {}_line(const Row& row, i64 block, i64 member)", name),
                  test.empty() ? pointer : fmt::format("{} ? {} : nullptr", test, pointer));
  members_ +=
      body().method(fmt::format("i64 {}_step()", name), arguments_.stride(tensor, line.axis));
}

void Formulas::add_softmax() {
  const auto with = [&](NodeId node, std::string name) {
    Body code = body();
    code.define(node, std::move(name));
    return code;
  };
  const auto of_key = [](std::string_view start, std::string_view rest) {
    return fmt::format("{}(const Row& row, i64 block, i64 member{})", start, rest);
  };
  Body pattern = body();
  std::string all = "true";
  for (const NodeId id : a_.pattern) all += " && " + value(pattern, id);
  members_ += pattern.method(of_key("bool pattern", ""), all);
  add_constant("bool", "kHasPattern", a_.pattern.empty() ? "false" : "true");

  add(of_key("float score", ", float product"), with(a_.product, "product"), a_.score);
  add(of_key("float rank", ", float score"), with(a_.score, "score"), a_.rank);
  add("float first_peak(const Row& row)", body(), a_.peak.start);
  add("float raise(const Row& row, float peak, float best)", body(), a_.peak.next);
  add("float kept(const Row& row, float peak, float best)", body(), a_.kept);
  const std::optional<NodeId> step = peak_step(program_, a_);
  add_constant("bool", "kMayRest", fmt::to_string(step.has_value()));
  if (step) {
    add("float kept_at_rest(const Row& row)", with(*step, "0.0f"), a_.kept);
  } else {
    members_ += body().method("float kept_at_rest(const Row& row)", "0.0f");
  }

  // A weight comes in two parts, which a loop may overlap with different products. The second is
  // the hardware's exp2, if there is one. It is left unrounded, for the loop rounds two at once.
  Body code = with(a_.score, "score");
  if (step) code.define(a_.peak.next, "raised");
  code.serve_only({&a_.weight, 1});
  const language::Node& weight = program_[a_.weight];
  std::string first;
  std::string second = "exponent";
  if (weight.op == Op::Exp2) {
    const NodeId power = weight.operands[0];
    first = value(code, power);
    second = is_on_grid(program_, power) ? "approximate_exp2(exponent)" : "exp2_on_grid(exponent)";
  } else if (weight.op == Op::Narrow) {
    first = value(code, weight.operands[0]);
  } else {
    first = fmt::format("widen_{}({})", name_of(a_.dtype), value(code, a_.weight));
  }
  members_ += code.method(
      of_key("float exponent", ", float score, float peak, float best, float raised"), first);
  members_ += body().method("float weight(float exponent)", second);
}

void Formulas::add_totals() {
  const auto with_totals = [&] {
    Body code = body();
    code.define(a_.last_peak, "peak");
    code.define(a_.last_mass, "mass");
    code.define(a_.last_part, "part");
    for (size_t i = 0; i < a_.row_totals.size(); ++i) {
      code.define(a_.row_totals[i].node, fmt::format("totals.values[{}]", i));
      code.define(a_.row_totals[i].result, fmt::format("totals.values[{}]", i));
    }
    code.define(a_.column_total.node, "total");
    code.define(a_.column_total.result, "total");
    return code;
  };
  const auto add_each = [&](std::string_view declaration, NodeId language::Carry::* part) {
    Body code = with_totals();
    std::string values;
    std::vector<NodeId> roots;
    roots.reserve(a_.row_totals.size());
    for (const language::Carry& carry : a_.row_totals) roots.push_back(carry.*part);
    code.serve_only(roots);
    for (const NodeId root : roots) values += value(code, root) + ", ";
    members_ += code.method(declaration, fmt::format("{{{{{}}}}}", values));
  };
  declarations_ += fmt::format("  struct Totals {{\n    float values[{}];\n  }};\n",
                               std::max<size_t>(a_.row_totals.size(), 1));
  constexpr std::string_view kSegment =
      "const Row& row, i64 segment, const Totals& totals, float peak, float mass";
  add_each("Totals first_totals(const Row& row)", &language::Carry::start);
  add_each(fmt::format("Totals next_totals({})", kSegment), &language::Carry::next);
  add("float first_total(const Row& row, i64 column)", body(), a_.column_total.start);
  add(fmt::format("float next_total({}, i64 column, float total, float part)", kSegment),
      with_totals(), a_.column_total.next);

  const DType dtype = program_.tensors[store_.tensor].dtype;
  declarations_ += fmt::format("  using Output = {};\n", dot::type_name(dtype));
  add("Output finish(const Row& row, const Totals& totals, i64 column, float total)", with_totals(),
      store_.value);
  Body code = body();
  const std::string place =
      code.address(store_.tensor, store_.indices, {{0, "token"}, {1, "head"}, {2, "column"}})
          .pointer;
  members_ += code.method("Output* output(i64 token, i64 head, i64 column)", place);
  const Layout& layout = problem_.layouts[store_.tensor];
  const language::Node& result = program_[store_.value];
  const bool stores_pieces =
      result.op == Op::Narrow && dtype == a_.dtype && layout.unit_stride && layout.alignment == 16;
  add_constant("bool", "kStoresPieces", fmt::to_string(stores_pieces));
  if (stores_pieces) {
    add("float unrounded(const Row& row, const Totals& totals, i64 column, float total)",
        with_totals(), result.operands[0]);
  }
}

void Formulas::add_rows() {
  const auto at = [&](std::string token) {
    Body code = body();
    code.define_variable(a_.token, std::move(token));
    code.define_variable(a_.head, "head");
    return code;
  };
  Body row = at("token");
  std::string values;
  declarations_ += "  struct Row {\n";
  for (size_t i = 0; i < row_values_.size(); ++i) {
    declarations_ +=
        fmt::format("    {} value{};\n", dot::type_name(program_[row_values_[i]].type), i);
    values += row.value(row_values_[i]) + ", ";
  }
  declarations_ += "  };\n";
  members_ += row.method("Row row(i64 token, i64 head)", fmt::format("{{{}}}", values));

  std::string same = "true";
  for (size_t i = 0; i < a_.sequence.size(); ++i) {
    Body code = at("token");
    const std::string result = code.value(a_.sequence[i]);
    members_ += code.method(fmt::format("i64 sequence{}(i64 token)", i), result);
    same += fmt::format(" && sequence{0}(one) == sequence{0}(other)", i);
  }
  members_ += body().method("bool share_keys(i64 one, i64 other)", same);
  add("i64 tokens()", body(), *program_.variables[a_.token].extent);
}

std::string Formulas::text() const {
  std::string fields;
  for (const auto& field : arguments_.fields())
    fields += fmt::format("  {} {};\n", field.type, field.name);
  return fmt::format("struct Product {{\n{}\n{}\n{}}};\n", declarations_, fields, members_);
}

}  // namespace isobit::codegen::attention
