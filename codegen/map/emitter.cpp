#include "codegen/map/emitter.h"

#include "codegen/map/evaluator.h"

namespace isobit::codegen::map {
namespace {

using language::Op;

class PartEmitter {
 public:
  PartEmitter(Builder& builder, Machine& machine, const Launch& launch, const Part& part,
              const Values& arguments, Value thread)
      : b_(builder),
        launch_(launch),
        store_(part.store),
        tiling_(part.tiling),
        column_(part.nest.scope(Nest::kColumn).variable),
        memory_(builder, machine, launch, part, arguments),
        e_(builder, machine, memory_, launch, part.nest, thread),
        math_(e_.math(tiling_.width)) {}

  Value blocks() const { return memory_.extent(tiling_.blocks).value; }

  // The block is counted from the part's first.
  void emit_block(Value block) {
    const Lanes items = memory_.extent(tiling_.items);
    const Value first = b_.arith("muli", block, tiling_.batch);
    if (!launch_.target.is_gpu()) {
      const Value last = b_.arith("minsi", b_.arith("addi", first, tiling_.batch), items.value);
      return b_.loop(first, last, [&](Value item) { emit_item(item, {}); });
    }
    const Value item = b_.arith("addi", first, b_.arith("divui", e_.thread, tiling_.group));
    // Threads past the end carry on with their accesses masked, as others may wait for them.
    const bool fills_blocks = items.constant.value_or(1) % tiling_.batch == 0;
    emit_item(item, fills_blocks ? Value{} : b_.compare(IntCompare::Less, item, items.value));
  }

 private:
  // Binds the row's variables, and returns the chunk.
  Value locate(Value item, Frame& row) const {
    // A grid on AMD has under 2^32 threads. Elsewhere LLVM turns a division by a constant into a
    // product, and tries 32 bits first for the others.
    const bool is_narrow =
        launch_.target.vendor == Vendor::Amd ||
        launch_.program->constant(tiling_.items).value_or(INT64_MAX) <= UINT32_MAX;
    Value rest = b_.resize(item, is_narrow ? 32 : 64);
    const auto take = [&](language::NodeId extent) {
      const Value size = b_.resize(memory_.extent(extent).value, rest.type.bits);
      const Value position = b_.arith("remui", rest, size);
      rest = b_.arith("divui", rest, size);
      return b_.resize(position, 64);
    };
    const Value chunk = take(tiling_.chunks);
    for (int i = static_cast<int>(store_.variables.size()) - (column_ ? 2 : 1); i >= 0; --i) {
      const language::VarId variable = store_.variables[i];
      row.variables[variable] = {i == 0 ? b_.resize(rest, 64)
                                        : take(*launch_.program->variables[variable].extent)};
    }
    return chunk;
  }

  void emit_item(Value item, Value exists) {
    // The row's frame is first. Column frames point to it, so the list must never move.
    std::vector<Frame> frames;
    frames.reserve(1 + tiling_.unroll);
    Frame& row = frames.emplace_back(Frame{.threads = tiling_.group, .active = {exists}});
    const Value chunk = locate(item, row);
    const Lanes steps = memory_.extent(tiling_.steps);
    const auto add_columns = [&](Value step) {
      for (int i = 0; i < tiling_.unroll; ++i) frames.push_back(column_frame(row, step, i));
    };
    if (steps.constant == 1) {
      // Run together, the columns' loads are issued ahead of the row's reductions.
      add_columns(chunk);
      e_.run(frames);
      return store(std::span(frames).subspan(1));
    }
    e_.run(frames);
    memory_.open(item);
    const Value first = b_.arith("muli", chunk, steps.value);
    b_.loop(first, b_.arith("addi", first, steps.value), [&](Value step) {
      add_columns(step);
      e_.run(std::span(frames).subspan(1));
      store(std::span(frames).subspan(1));
    });
  }

  // The thread's i-th vector in a step, which is counted from the start of the row.
  Frame column_frame(const Frame& row, Value step, int i) const {
    Frame frame{Nest::kColumn, &row, tiling_.width, 1, row.active};
    const Lanes member{b_.arith("andi", e_.thread, tiling_.group - 1)};
    if (!column_) {
      frame.active = math_.narrow(frame.active, math_.apply(Op::Equal, member, math_.integer(0)));
      return frame;
    }
    const Lanes turn = math_.scale_add({step}, tiling_.unroll, math_.integer(i));
    Lanes column = math_.apply(Op::Mul, math_.scale_add(turn, tiling_.group, member),
                               math_.integer(tiling_.width));
    column.step = tiling_.width > 1 ? 1 : 0;
    if (tiling_.peels) {
      column = math_.apply(Op::Sub, column, row_misalignment(row));
      if (i == 0) {
        frame.active =
            math_.narrow(frame.active, math_.apply(Op::LessEqual, math_.integer(0), column));
      }
    }
    const Lanes columns = memory_.extent(e_.nest.extent(Nest::kColumn));
    if (!is_always_inside(i, columns)) {
      frame.active = math_.narrow(frame.active, math_.apply(Op::Less, column, columns));
    }
    frame.variables[*column_] = column;
    return frame;
  }

  bool is_always_inside(int i, const Lanes& columns) const {
    const auto chunks = launch_.program->constant(tiling_.chunks);
    const auto steps = launch_.program->constant(tiling_.steps);
    if (!chunks || !steps) return false;
    const int64_t last_turn = (*chunks * *steps - 1) * tiling_.unroll + i;
    return (last_turn + 1) * tiling_.group * tiling_.width <= columns.constant;
  }

  Lanes row_misalignment(const Frame& row) const {
    std::vector<Lanes> indices;
    indices.reserve(store_.variables.size());
    for (const language::VarId variable : store_.variables) {
      indices.push_back(variable == column_ ? math_.integer(0) : row.variables.at(variable));
    }
    return memory_.misalignment(math_, std::move(indices));
  }

  void store(std::span<const Frame> frames) {
    const std::vector<Literal> condition = e_.nest.conjuncts({store_.condition});
    for (const Frame& frame : frames) {
      std::vector<Lanes> indices = e_.values(frame, store_.indices);
      const Mask mask =
          memory_.check(math_, store_.tensor, indices, store_.checked, e_.mask(frame, condition));
      memory_.store(math_, std::move(indices), e_.value(frame, store_.value), mask);
    }
  }

  Builder& b_;
  const Launch& launch_;
  const language::Store& store_;
  const Tiling& tiling_;
  std::optional<language::VarId> column_;
  Memory memory_;
  Evaluator e_;
  LaneMath math_;
};

}  // namespace

void emit_launch(MlirModule& module, const Launch& launch, std::string_view symbol) {
  Builder b(module);
  const std::unique_ptr<Machine> machine = make_machine(b, launch.target);
  const FunctionShape shape{symbol, launch.arguments, launch.threads()};
  machine->define(shape, [&](const Values& arguments, Value block, Value thread) {
    for (const Part& part : launch.parts) {
      PartEmitter emitter(b, *machine, launch, part, arguments, thread);
      if (launch.parts.size() == 1) return emitter.emit_block(block);
      const Value blocks = emitter.blocks();
      b.when(b.compare(IntCompare::UnsignedLess, block, blocks),
             [&] { emitter.emit_block(block); });
      block = b.arith("subi", block, blocks);
    }
  });
}

}  // namespace isobit::codegen::map
