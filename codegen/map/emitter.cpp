#include "codegen/map/emitter.h"

#include <algorithm>

#include "codegen/map/evaluator.h"
#include "codegen/plan/index_form.h"
#include "support/arithmetic.h"

namespace isobit::codegen::map {
namespace {

using language::Op;
using plan::is_multiple;

// Takes positions off a flat number, the fastest first.
class Digits {
 public:
  // `count` bounds the number. A grid on AMD has under 2^32 threads. Elsewhere LLVM turns a
  // division by a constant into a product, and tries 32 bits first for the others.
  Digits(Builder& builder, const Launch& launch, Value number, language::NodeId count)
      : b_(builder) {
    const bool is_narrow = (launch.target.vendor == Vendor::Amd && !launch.fusion) ||
                           launch.program->constant(count).value_or(INT64_MAX) <= UINT32_MAX;
    rest_ = b_.resize(number, is_narrow ? 32 : 64);
  }

  Value take(Value extent) {
    const Value size = b_.resize(extent, rest_.type.bits);
    const Value position = b_.arith("remui", rest_, size);
    rest_ = b_.arith("divui", rest_, size);
    return b_.resize(position, 64);
  }

  Value rest() const { return b_.resize(rest_, 64); }

 private:
  Builder& b_;
  Value rest_;
};

// What a thread of a fused launch works on. Other launches have no leading indices.
struct Slice {
  Values indices;
  Value exists;
  Value member;  // The thread's place among the slice's threads, or else the block's.
  Value local;
};

class PartEmitter {
 public:
  PartEmitter(Builder& builder, Machine& machine, const Launch& launch, const Part& part,
              const Values& arguments, Value thread, Slice slice)
      : b_(builder),
        launch_(launch),
        slice_(std::move(slice)),
        store_(part.store),
        tiling_(part.tiling),
        column_(part.nest.scope(Nest::kColumn).variable),
        memory_(builder, machine, launch, part, arguments, slice_.local),
        e_(builder, machine, memory_, launch, part, thread),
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
    const Value item = b_.arith("addi", first, b_.arith("divui", slice_.member, tiling_.group));
    // Threads past the end carry on with their accesses masked, as others may wait for them.
    const bool fills_blocks = is_multiple(*launch_.program, tiling_.items, tiling_.batch);
    const Value exists = fills_blocks ? Value{} : b_.compare(IntCompare::Less, item, items.value);
    emit_item(item, b_.both(slice_.exists, exists));
  }

  // All of the store's elements in the slice.
  void emit_slice() {
    const Lanes turns = memory_.extent(tiling_.blocks);
    if (turns.constant == 1 && !has_idle_waves()) return emit_block(b_.index(0));
    memory_.open(slice_.member);
    if (turns.constant == 1) return emit_if_wave_has_work(b_.index(0));
    b_.loop(b_.index(0), turns.value, [&](Value turn) { emit_if_wave_has_work(turn); });
  }

 private:
  // In the last turn. They may skip it only if no reduction needs a barrier.
  bool has_idle_waves() const {
    const int wave = launch_.target.wave;
    const int64_t items = launch_.program->constant(tiling_.items).value();
    const int64_t idle = (round_up(items, tiling_.batch) - items) * tiling_.group;
    return launch_.target.is_gpu() && idle >= wave && tiling_.group <= wave;
  }

  void emit_if_wave_has_work(Value turn) {
    if (!has_idle_waves()) return emit_block(turn);
    const Value leader = b_.arith("andi", slice_.member, -launch_.target.wave);
    const Value item = b_.arith("addi", b_.arith("muli", turn, tiling_.batch),
                                b_.arith("divui", leader, tiling_.group));
    b_.when(b_.compare(IntCompare::Less, item, memory_.extent(tiling_.items).value),
            [&] { emit_block(turn); });
  }

  // Binds the row's variables, and returns the chunk.
  Value locate(Value item, Frame& row) const {
    const int depth = static_cast<int>(slice_.indices.size());
    for (int i = 0; i < depth; ++i) row.variables[store_.variables[i]] = {slice_.indices[i]};
    Digits digits(b_, launch_, item, tiling_.items);
    const auto take = [&](language::NodeId extent) {
      return digits.take(memory_.extent(extent).value);
    };
    const Value chunk = take(tiling_.chunks);
    for (int i = static_cast<int>(store_.variables.size()) - (column_ ? 2 : 1); i >= depth; --i) {
      const language::VarId variable = store_.variables[i];
      row.variables[variable] = {i == depth ? digits.rest()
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
    const auto columns = [&] { return std::span(frames).subspan(1); };
    if (steps.constant == 1) {
      // Run together, the columns' loads are issued ahead of the row's reductions.
      add_columns(chunk);
      e_.run(frames);
      store(columns());
    } else {
      e_.run(frames);
      memory_.open(item);
      const Value first = b_.arith("muli", chunk, steps.value);
      const Value last = b_.arith("minsi", b_.arith("addi", first, steps.value),
                                  memory_.extent(tiling_.row_steps).value);
      b_.loop(first, last, [&](Value step) {
        add_columns(step);
        e_.run(columns());
        store(columns());
      });
    }
    if (tiling_.fringe > 0) emit_fringe(row, chunk);
    if (const auto& rider = e_.nest.rider()) {
      const Value is_first =
          b_.compare(IntCompare::Equal, b_.arith("ori", chunk, member().value), 0);
      row.active.uniform = b_.both(row.active.uniform, is_first);
      write(*rider, {&row, 1});
    }
  }

  Lanes member() const { return {b_.arith("andi", e_.thread, tiling_.group - 1)}; }

  // The thread's i-th vector in a step, which is counted from the start of the row.
  Frame column_frame(const Frame& row, Value step, int i) const {
    Frame frame{Nest::kColumn, &row, tiling_.width, 1, row.active};
    if (!column_) {
      frame.active = math_.narrow(frame.active, math_.apply(Op::Equal, member(), math_.integer(0)));
      return frame;
    }
    const Lanes turn = math_.scale_add({step}, tiling_.unroll, math_.integer(i));
    Lanes column = math_.apply(Op::Mul, math_.scale_add(turn, tiling_.group, member()),
                               math_.integer(tiling_.width));
    column.step = tiling_.width > 1 ? 1 : 0;
    const Lanes columns = memory_.extent(tiling_.columns);
    if (!is_always_inside(i, columns)) {
      frame.active = math_.narrow(frame.active, math_.apply(Op::Less, column, columns));
    }
    if (tiling_.fringe > 0) {
      column = math_.apply(Op::Add, column, leading_fringe(row));
      frame.active.has_margins = true;
    }
    frame.variables[*column_] = column;
    return frame;
  }

  bool is_always_inside(int i, const Lanes& columns) const {
    const auto steps = launch_.program->constant(tiling_.row_steps);
    if (!steps) return false;
    const int64_t last_turn = (*steps - 1) * tiling_.unroll + i;
    return (last_turn + 1) * tiling_.group * tiling_.width <= columns.constant;
  }

  // The columns before the row's first vector.
  Lanes leading_fringe(const Frame& row) const {
    std::vector<Lanes> start;
    start.reserve(store_.variables.size());
    for (const language::VarId variable : store_.variables) {
      start.push_back(variable == column_ ? math_.integer(0) : row.variables.at(variable));
    }
    return math_.apply(Op::Sub, math_.integer(2 * tiling_.width),
                       memory_.misalignment(math_, std::move(start)));
  }

  // The row's first threads take a column each, in as many rounds as they need.
  void emit_fringe(const Frame& row, Value chunk) {
    const int64_t threads = launch_.program->constant(tiling_.chunks).value() * tiling_.group;
    const Value first = math_.scale_add({chunk}, tiling_.group, member()).value;
    const Value left = b_.arith("subi", b_.index(tiling_.fringe + threads - 1), first);
    b_.loop(b_.index(0), b_.arith("divui", left, threads), [&](Value round) {
      const Value slot = b_.arith("addi", first, b_.arith("muli", round, threads));
      const Value leads = b_.compare(IntCompare::Less, slot, leading_fringe(row).value);
      const Value trailing = b_.arith("addi", slot, memory_.extent(tiling_.columns).value);
      Frame frame{Nest::kColumn, &row, 1, 1, row.active};
      frame.variables[*column_] = {b_.select(leads, slot, trailing)};
      e_.run({&frame, 1});
      store({&frame, 1});
    });
  }

  void store(std::span<const Frame> frames) { write(store_, frames); }

  void write(const language::Store& store, std::span<const Frame> frames) {
    const std::vector<Literal> condition = e_.nest.conjuncts({store.condition});
    for (const Frame& frame : frames) {
      const LaneMath math = e_.math(frame.width);
      std::vector<Lanes> indices = e_.values(frame, store.indices);
      const Mask mask =
          memory_.check(math, store.tensor, indices, store.checked, e_.mask(frame, condition));
      memory_.store(math, store.tensor, std::move(indices), e_.value(frame, store.value), mask);
    }
  }

  Builder& b_;
  const Launch& launch_;
  Slice slice_;
  const language::Store& store_;
  const Tiling& tiling_;
  std::optional<language::VarId> column_;
  Memory memory_;
  Evaluator e_;
  LaneMath math_;
};

class FusedEmitter {
 public:
  FusedEmitter(Builder& builder, Machine& machine, const Launch& launch, const Values& arguments,
               Value thread)
      : b_(builder),
        machine_(machine),
        launch_(launch),
        fusion_(launch.fusion.value()),
        arguments_(arguments),
        thread_(thread),
        sizes_(builder, machine, launch, launch.parts.front(), arguments) {}

  void emit_block(Value block) {
    const int batch = launch_.slicing.batch;
    const Lanes slices = sizes_.extent(launch_.slicing.slices);
    const Value first = b_.arith("muli", block, batch);
    if (!launch_.target.is_gpu()) {
      const Value stack = b_.stack_array(kI32.with_lanes(4), local_bytes(1) / 16, 0);
      const Value last = b_.arith("minsi", b_.arith("addi", first, batch), slices.value);
      return b_.loop(first, last,
                     [&](Value number) { emit_slice({locate(number), {}, thread_, stack}); });
    }
    const int group = launch_.knobs.group;
    const Value place = batch == 1 ? b_.index(0) : b_.arith("divui", thread_, group);
    const Value number = b_.arith("addi", first, place);
    const bool fills_blocks = is_multiple(*launch_.program, launch_.slicing.slices, batch);
    const Value shared = machine_.shared_memory("locals", local_bytes(batch));
    const Value own = b_.advance(shared, b_.arith("muli", place, fusion_.slice_bytes), int_type(8));
    emit_slice({locate(number),
                fills_blocks ? Value{} : b_.compare(IntCompare::Less, number, slices.value),
                b_.arith("andi", thread_, group - 1), own});
  }

 private:
  // An array may not be empty.
  int local_bytes(int slices) const { return std::max(slices * fusion_.slice_bytes, 16); }

  Values locate(Value number) const {
    Digits digits(b_, launch_, number, launch_.slicing.slices);
    Values indices(fusion_.depth());
    for (int i = fusion_.depth() - 1; i >= 0; --i) {
      indices[i] = i == 0 ? digits.rest() : digits.take(sizes_.extent(fusion_.leading[i]).value);
    }
    return indices;
  }

  void emit_slice(const Slice& slice) {
    for (const Part& part : launch_.parts) {
      if (launch_.target.is_gpu() && fusion_.after_barrier.contains(part.store.tensor)) {
        machine_.barrier();
      }
      PartEmitter(b_, machine_, launch_, part, arguments_, thread_, slice).emit_slice();
    }
  }

  Builder& b_;
  Machine& machine_;
  const Launch& launch_;
  const Fusion& fusion_;
  const Values& arguments_;
  Value thread_;
  Memory sizes_;
};

}  // namespace

void emit_launch(MlirModule& module, const Launch& launch, std::string_view symbol) {
  Builder b(module);
  const std::unique_ptr<Machine> machine = make_machine(b, launch.target);
  const FunctionShape shape{symbol, launch.arguments, launch.threads()};
  machine->define(shape, [&](const Values& arguments, Value block, Value thread) {
    if (launch.fusion) {
      return FusedEmitter(b, *machine, launch, arguments, thread).emit_block(block);
    }
    for (const Part& part : launch.parts) {
      PartEmitter emitter(b, *machine, launch, part, arguments, thread, {.member = thread});
      if (launch.parts.size() == 1) return emitter.emit_block(block);
      const Value blocks = emitter.blocks();
      b.when(b.compare(IntCompare::UnsignedLess, block, blocks),
             [&] { emitter.emit_block(block); });
      block = b.arith("subi", block, blocks);
    }
  });
}

}  // namespace isobit::codegen::map
