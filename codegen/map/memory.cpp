#include "codegen/map/memory.h"

#include <algorithm>
#include <numeric>

namespace isobit::codegen::map {
namespace {

using language::NodeId;
using language::Op;
using language::TensorId;

// The words that start `shift` bytes into `words`, which has four more than are wanted.
Value shift_words(Builder& b, Values words, Value shift) {
  for (const int distance : {2, 1}) {
    const Value moves = b.compare(IntCompare::NotEqual, b.arith("andi", shift, 4 * distance), 0);
    for (size_t i = 0; i + distance < words.size(); ++i) {
      words[i] = b.select(moves, words[i + distance], words[i]);
    }
    words.resize(words.size() - distance);
  }
  const Value bits = b.arith("muli", b.resize(shift, 32), 8);
  for (size_t i = 0; i + 1 < words.size(); ++i) {
    words[i] = b.intrinsic("fshr", {words[i + 1], words[i], bits}, kI32);
  }
  words.pop_back();
  return b.pack(words);
}

}  // namespace

struct Memory::Access {
  LaneMath math;
  TensorId tensor;
  Type element;
  std::vector<Lanes> indices;
  Mask mask;
  int elements = 1;  // That one load reads.

  Type vector() const { return element.with_lanes(math.width()); }
};

struct Memory::WideLoad {
  Value whole;  // Whether it serves all the lanes. If not, it was never issued.
  std::function<Value()> value;
};

// Of the parts of a fused launch, the first waits for all.
Memory::Memory(Builder& builder, Machine& machine, const Launch& launch, const Part& part,
               const Values& arguments, Value local)
    : b_(builder),
      machine_(machine),
      launch_(launch),
      part_(part),
      arguments_(arguments),
      local_(local),
      is_open_(launch.fusion && &part != &launch.parts.front()) {}

Value Memory::argument(Argument wanted) const {
  const auto found = std::ranges::find(launch_.arguments, wanted);
  return arguments_.at(found - launch_.arguments.begin());
}

Lanes Memory::extent(NodeId id) const {
  const language::Node& node = (*launch_.program)[id];
  const LaneMath math(b_, machine_, 1);
  if (node.op == Op::Const) return math.constant(node);
  if (node.op == Op::Size) return {argument({Argument::Size, static_cast<int>(node.value)})};
  std::vector<Lanes> operands;
  operands.reserve(node.operands.size());
  for (const NodeId operand : node.operands) operands.push_back(extent(operand));
  return math.apply(node.op, operands);
}

void Memory::open(Value ready) {
  if (is_open_) return;
  if (launch_.releases_first) machine_.release_next_launch();
  machine_.wait_for_previous_launch(ready);
  if (!launch_.releases_first) machine_.release_next_launch();
  is_open_ = true;
}

Mask Memory::check(const LaneMath& math, TensorId tensor, std::span<const Lanes> indices,
                   unsigned checked, Mask mask) const {
  for (size_t axis = 0; axis < indices.size(); ++axis) {
    if ((checked >> axis & 1) == 0) continue;
    const Lanes size = extent(launch_.program->tensors[tensor].shape[axis]);
    mask.is_checked = true;
    mask = math.narrow(mask, math.apply(Op::LessEqual, math.integer(0), indices[axis]));
    mask = math.narrow(mask, math.apply(Op::Less, indices[axis], size));
  }
  return mask;
}

Memory::Access Memory::make_access(const LaneMath& math, TensorId tensor,
                                   std::vector<Lanes> indices, const Mask& mask) const {
  const Type element = int_type(8 * size_of(launch_.program->tensors[tensor].dtype));
  return {math, tensor, element, std::move(indices), mask};
}

Address Memory::address(const Access& access, Value lane) const {
  const int rank = static_cast<int>(access.indices.size());
  const language::Tensor& tensor = launch_.program->tensors[access.tensor];
  const auto compact_position = [&](int first_axis) {
    Value position = b_.index(0);
    for (int axis = first_axis; axis < rank; ++axis) {
      position = b_.arith("addi", b_.arith("muli", position, extent(tensor.shape[axis]).value),
                          access.math.lane(access.indices[axis], lane));
    }
    return position;
  };
  if (launch_.is_local(access.tensor)) {
    const Fusion::Local& local = launch_.fusion->locals.at(access.tensor);
    const int size = access.element.bytes();
    Value offset = b_.resize(b_.arith("muli", compact_position(launch_.fusion->depth()), size), 32);
    // An excluded load still runs, so it must keep off what other threads are writing.
    const bool may_be_excluded = access.mask.uniform || !access.mask.conditions.empty();
    if (may_be_excluded && access.tensor != part_.store.tensor) {
      offset = b_.arith("minui", offset, std::max(local.bytes - access.elements * size, 0));
    }
    const Value place = b_.arith("addi", b_.resize(offset, 64), local.start);
    return {b_.advance(local_, place, int_type(8)), size};
  }
  Value pointer = argument({Argument::Pointer, access.tensor});
  if (tensor.role == Role::Temporary) {
    return {b_.advance(pointer, compact_position(0), access.element), access.element.bytes()};
  }
  for (int axis = 0; axis < rank; ++axis) {
    Value offset = access.math.lane(access.indices[axis], lane);
    if (axis < rank - 1 || !launch_.layouts[access.tensor].unit_stride) {
      offset = b_.arith("muli", offset, argument({Argument::Stride, access.tensor, axis}));
    }
    pointer = b_.advance(pointer, offset, access.element);
  }
  return {pointer, access.element.bytes()};
}

Address Memory::vector_address(const Access& access) const {
  const Lanes& last = access.indices.back();
  const int64_t offset = std::gcd(last.modulus, last.residue) * access.element.bytes();
  int64_t alignment = std::gcd<int64_t>(offset, launch_.layouts[access.tensor].alignment);
  if (launch_.is_local(access.tensor) && access.tensor != part_.store.tensor) {
    // address() may move it to the tensor's end.
    alignment = std::gcd<int64_t>(alignment, access.elements * access.element.bytes());
  }
  // The stored tensor is read, if at all, only where it is written.
  if (part_.tiling.fringe > 0 && access.tensor == part_.store.tensor) {
    alignment = std::min(access.vector().bytes(), kWidestAccess);
  }
  return {address(access, b_.index(0)).pointer, static_cast<int>(alignment),
          launch_.knobs.stream != 0};
}

// These are Machine's load and store, for local tensors too.
Value Memory::read(const Access& access, const Address& place, Type type, Value condition) const {
  if (!launch_.is_local(access.tensor)) return machine_.load(place, type, condition);
  if (type.bytes() > launch_.fusion->locals.at(access.tensor).bytes) return b_.constant(type, 0);
  const Value loaded = b_.load(place.pointer, type, place.alignment);
  if (!condition || !access.mask.is_checked) return loaded;
  return b_.select(condition, loaded, b_.constant(type, 0));
}

void Memory::write(const Access& access, const Address& place, Value value, Value condition) const {
  if (!launch_.is_local(access.tensor)) return machine_.store(place, value, condition);
  b_.when(condition, [&] { b_.store(place.pointer, value, place.alignment); });
}

// The distance between the lanes' elements if one wide access can cover them, and otherwise 0.
int Memory::interleave(const Access& access) const {
  const Lanes& last = access.indices.back();
  const auto outer = std::span(access.indices).first(access.indices.size() - 1);
  if (!launch_.layouts[access.tensor].unit_stride || last.step < 1 || last.step > kMaxInterleave ||
      !std::ranges::all_of(outer, &Lanes::is_uniform)) {
    return 0;
  }
  // The elements between the lanes' are read too, so they must be in the row.
  const NodeId row = launch_.program->tensors[access.tensor].shape.back();
  const bool fits =
      last.modulus % last.step == 0 && launch_.program->constant(row).value_or(1) % last.step == 0;
  return fits ? static_cast<int>(last.step) : 0;
}

Memory::WideLoad Memory::load_wide(const Access& access, int step) const {
  Access window = access;
  Lanes& start = window.indices.back();
  const int skipped = static_cast<int>(start.residue % step);
  if (skipped > 0) start = access.math.apply(Op::Sub, start, access.math.integer(skipped));
  const int width = access.math.width();
  window.elements = width * step;
  const Address first = vector_address(window);
  const Type type = access.element.with_lanes(width * step);
  if (launch_.knobs.realign && step == 1 && first.alignment < 8 && type.bytes() >= kWidestAccess &&
      !launch_.is_local(access.tensor)) {
    return load_realigned(access, first);
  }
  const Value loaded = read(access, first, type, b_.both(access.mask.uniform, access.mask.whole));
  return {access.mask.whole,
          [=, this] { return step == 1 ? loaded : b_.slice(loaded, skipped, step, width); }};
}

// Whether the row holds this many bytes, from `shift` bytes before the vector.
Value Memory::row_holds(const Access& access, Value shift, int bytes) const {
  if (access.mask.has_margins && !access.mask.whole) return {};
  const int size = access.element.bytes();
  const Value start = b_.arith("subi", b_.arith("muli", access.indices.back().value, size), shift);
  const Value row = extent(launch_.program->tensors[access.tensor].shape.back()).value;
  const Value last_start = b_.arith("subi", b_.arith("muli", row, size), bytes);
  return b_.both(b_.compare(IntCompare::LessEqual, b_.index(0), start),
                 b_.compare(IntCompare::LessEqual, start, last_start));
}

// Reads the aligned 16-byte pieces around the vector. Near the row's ends they would stick out of
// it, so there the lanes are read one by one.
Memory::WideLoad Memory::load_realigned(const Access& access, const Address& first) const {
  const Type type = access.vector();
  const int span = type.bytes() + kWidestAccess;
  const Value shift =
      b_.arith("andi", b_.op("llvm.ptrtoint", {first.pointer}, kI64), kWidestAccess - 1);
  const Value whole = b_.both(access.mask.whole, row_holds(access, shift, span));
  const Value aligned = b_.advance(first.pointer, b_.arith("muli", shift, -1), int_type(8));
  const Value loaded =
      machine_.load({aligned, kWidestAccess, first.streaming}, kI32.with_lanes(span / 4),
                    b_.both(access.mask.uniform, whole));
  return {whole, [=, this] {
            Values words;
            for (int i = 0; i < loaded.type.lanes; ++i) words.push_back(b_.extract(loaded, i));
            return b_.bitcast(shift_words(b_, std::move(words), shift), type);
          }};
}

Value Memory::load_lanes(const Access& access, Value condition) const {
  const auto load_lane = [&](Value lane, Value outer) {
    return read(access, address(access, lane), access.element,
                b_.both(outer, access.math.holds_in(access.mask, lane)));
  };
  const int width = access.math.width();
  if (machine_.unrolls_lanes() || (!access.mask.whole && !condition)) {
    Values lanes;
    for (int lane = 0; lane < width; ++lane) lanes.push_back(load_lane(b_.index(lane), condition));
    return b_.pack(lanes);
  }
  return b_.fold(b_.index(width), b_.constant(access.vector(), 0), [&](Value lane, Value vector) {
    return b_.insert(vector, lane, load_lane(lane, condition));
  });
}

PendingLoad Memory::load(const LaneMath& math, TensorId tensor, std::vector<Lanes> indices,
                         const Mask& mask) {
  Access access = make_access(math, tensor, std::move(indices), mask);
  const auto ready = [](Value value) { return [value] { return Lanes{value}; }; };
  if (!is_open_) open(address(access, b_.index(0)).pointer);
  if (std::ranges::all_of(access.indices, &Lanes::is_uniform)) {
    const Value any = b_.both(mask.uniform, math.holds_in_any(mask));
    return ready(read(access, address(access, b_.index(0)), access.element, any));
  }
  const int step = interleave(access);
  if (step == 0) return ready(load_lanes(access, mask.uniform));

  return [this, access, wide = load_wide(access, step)] {
    if (!wide.whole) return Lanes{wide.value()};
    const Value is_partial = b_.both(access.mask.uniform, b_.negate(wide.whole));
    return Lanes{b_.choose(is_partial, [&] { return load_lanes(access, {}); }, wide.value)};
  };
}

void Memory::store_lanes(const Access& access, const Lanes& value) const {
  const auto store_lane = [&](Value lane) {
    const Address place = address(access, lane);
    const Value element = access.math.lane(value, lane);
    const Value condition = b_.both(access.mask.uniform, access.math.holds_in(access.mask, lane));
    if (!launch_.keeps_max) return write(access, place, element, condition);
    b_.when(condition, [&] { b_.atomic_max(place.pointer, element); });
  };
  const int width = access.math.width();
  if (width > 1 && !machine_.unrolls_lanes()) {
    return b_.loop(b_.index(0), b_.index(width), store_lane);
  }
  for (int lane = 0; lane < width; ++lane) store_lane(b_.index(lane));
}

void Memory::store(const LaneMath& math, TensorId tensor, std::vector<Lanes> indices,
                   const Lanes& value, const Mask& mask) {
  Access access = make_access(math, tensor, std::move(indices), mask);
  if (!is_open_) open(address(access, b_.index(0)).pointer);
  if (math.width() == 1 || launch_.keeps_max || interleave(access) != 1) {
    return store_lanes(access, value);
  }

  write(access, vector_address(access), math.expand(value), b_.both(mask.uniform, mask.whole));
  if (!mask.whole) return;
  access.mask.uniform = {};
  b_.when(b_.both(mask.uniform, b_.negate(mask.whole)), [&] { store_lanes(access, value); });
}

Lanes Memory::misalignment(const LaneMath& math, std::vector<Lanes> indices) const {
  const Access access = make_access(math, part_.store.tensor, std::move(indices), {});
  const Value bytes = b_.op("llvm.ptrtoint", {address(access, b_.index(0)).pointer}, kI64);
  const Value elements = b_.arith("divui", bytes, access.element.bytes());
  return {b_.arith("andi", elements, math.width() - 1)};
}

}  // namespace isobit::codegen::map
