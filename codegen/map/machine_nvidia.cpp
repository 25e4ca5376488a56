// NVIDIA GPUs. Accesses to tensors are inline PTX, for what LLVM can't promise: they are predicated
// instead of branched around, so a thread's loads are all in flight together, and they stay behind
// the wait for the previous launch. None is ld.global.nc, whose data must not change while the
// kernel lives, as it may when launches overlap.
#include <algorithm>

#include "codegen/map/machine.h"
#include "support/error.h"

namespace isobit::codegen::map {
namespace {

// One ld or st: up to four registers. A single byte travels in a 16-bit one.
class Transfer {
 public:
  Transfer(Type type, const Address& address)
      : bytes_(std::min({type.bytes(), address.alignment, 16})), streaming_(address.streaming) {}

  int bytes() const { return bytes_; }
  int registers() const { return std::max(bytes_ / 4, 1); }
  int word_bits() const { return std::min(bytes_, 4) * 8; }
  int register_bits() const { return std::max(word_bits(), 16); }
  const char* constraint() const { return register_bits() == 16 ? "h" : "r"; }

  // "@$5 ld.global.v4.b32". The operands are the registers, the address, then any condition.
  std::string opcode(std::string_view verb, Value condition) const {
    return fmt::format("{}{}.global{}{}.b{}",
                       condition ? fmt::format("@${} ", registers() + 1) : "", verb,
                       streaming_ ? ".cs" : "",
                       registers() > 1 ? fmt::format(".v{}", registers()) : "", word_bits());
  }

  std::string data() const {
    return registers() == 1 ? "$0" : registers() == 2 ? "{$0, $1}" : "{$0, $1, $2, $3}";
  }

  std::string place(int offset) const { return fmt::format("[${}+{}]", registers(), offset); }

 private:
  int bytes_;
  bool streaming_;
};

class NvidiaMachine : public Machine {
 public:
  NvidiaMachine(Builder& builder, const Target& target)
      : Machine(builder), overlaps_(target.overlaps_launches()), has_e4m3_(target.version >= 89) {}

  void define(const FunctionShape& shape, const Body& body) override {
    // Left to aim at full occupancy, ptxas saves registers by delaying loads until they are needed.
    const std::string attributes =
        fmt::format(R"(CConv = #llvm.cconv<ptx_kernelcc>, passthrough = [["nvvm.maxntid", "{}"], )"
                    R"(["nvvm.minctasm", "1"]])",
                    shape.threads);
    define_kernel(shape, attributes, "nvvm.read.ptx.sreg.ctaid.x", "nvvm.read.ptx.sreg.tid.x",
                  body);
  }

  // ptxas would hoist the wait above all the index arithmetic, which could have overlapped the
  // previous launch. It can't pass a second, harmless wait that hangs on the arithmetic's result.
  void wait_for_previous_launch(Value ready) override {
    if (!overlaps_) return;
    b_.assembly("{ .reg .pred rare; setp.eq.s64 rare, $0, -1; @rare griddepcontrol.wait; }", "l",
                {ready}, std::nullopt);
    b_.assembly("griddepcontrol.wait;", "~{memory}", {}, std::nullopt);
  }

  void release_next_launch() override {
    if (overlaps_) b_.assembly("griddepcontrol.launch_dependents;", "", {}, std::nullopt);
  }

  Value load(const Address& address, Type type, Value condition) override {
    const Transfer transfer(type, address);
    const int count = transfer.registers();
    std::string constraints;
    std::string clear;
    for (int i = 0; i < count; ++i) {
      constraints += fmt::format("={},", transfer.constraint());
      if (condition) clear += fmt::format("mov.b{} ${}, 0; ", transfer.register_bits(), i);
    }
    const Type result{count > 1 ? Type::Tuple : Type::Int, transfer.register_bits(), count};
    Values words;
    for (int offset = 0; offset < type.bytes(); offset += transfer.bytes()) {
      const Value loaded =
          issue(fmt::format("{}{} {}, {};", clear, transfer.opcode("ld", condition),
                            transfer.data(), transfer.place(offset)),
                constraints, {address.pointer}, condition, result);
      for (int i = 0; i < count; ++i) {
        words.push_back(b_.resize(b_.field(loaded, i), transfer.word_bits()));
      }
    }
    return b_.bitcast(b_.pack(words), type);
  }

  void store(const Address& address, Value value, Value condition) override {
    const Transfer transfer(value.type, address);
    const int bits = transfer.word_bits();
    const Value words = b_.bitcast(value, int_type(bits, value.type.bytes() * 8 / bits));
    int word = 0;
    for (int offset = 0; offset < value.type.bytes(); offset += transfer.bytes()) {
      Values operands;
      std::string constraints;
      for (int i = 0; i < transfer.registers(); ++i) {
        operands.push_back(b_.resize(b_.extract(words, word++), transfer.register_bits()));
        constraints += fmt::format("{},", transfer.constraint());
      }
      operands.push_back(address.pointer);
      issue(fmt::format("{} {}, {};", transfer.opcode("st", condition), transfer.place(offset),
                        transfer.data()),
            constraints, operands, condition, std::nullopt);
    }
  }

  bool unrolls_lanes() const override { return true; }

  // A register holds two, and each takes one instruction this way.
  Value widen_bfloat(Value bits) override {
    if (bits.type.lanes == 1) return Machine::widen_bfloat(bits);
    const Value pairs = b_.bitcast(bits, kI32.with_lanes(bits.type.lanes / 2));
    const Value widened = b_.zip(b_.arith("shli", pairs, 16), b_.arith("andi", pairs, 0xffff0000));
    return b_.convert("bitcast", widened, kF32);
  }

  Value round_to_bfloat(Value value) override {
    return b_.convert("bitcast", b_.convert("truncf", value, {Type::BFloat, 16}), int_type(16));
  }

  // cvt.rn.satfinite takes two values, and puts the first in the upper byte.
  Value round_to_float8(Value value, DType dtype) override {
    if (dtype != DType::E4M3 || !has_e4m3_) return Machine::round_to_float8(value, dtype);
    const auto pair = [&](Value low, Value high) {
      return b_.intrinsic("nvvm.ff.to.e4m3x2.rn", {high, low}, int_type(16));
    };
    const int lanes = value.type.lanes;
    if (lanes == 1) return b_.resize(pair(value, value), 8);
    Values pairs;
    for (int i = 0; i < lanes; i += 2) {
      pairs.push_back(pair(b_.extract(value, i), b_.extract(value, i + 1)));
    }
    return b_.bitcast(b_.pack(pairs), int_type(8, lanes));
  }

  void barrier() override {
    b_.intrinsic("nvvm.barrier.cta.sync.aligned.all", {b_.constant(kI32, 0)}, std::nullopt);
  }

  Value shuffle_xor(Value word, int mask) override {
    const Value all_lanes = b_.constant(kI32, -1);
    const Value last_lane = b_.constant(kI32, 31);
    return b_.intrinsic("nvvm.shfl.sync.bfly.i32",
                        {all_lanes, word, b_.constant(kI32, mask), last_lane}, kI32);
  }

  Value max_in_wave(Value word, int) override {
    return b_.intrinsic("nvvm.redux.sync.max", {word, b_.constant(kI32, -1)}, kI32);
  }

 private:
  // `operands` end with the address.
  Value issue(std::string_view text, const std::string& data_constraints, Values operands,
              Value condition, std::optional<Type> result) {
    if (condition) operands.push_back(condition);
    return b_.assembly(text, data_constraints + (condition ? "l,b" : "l"), operands, result);
  }

  bool overlaps_;
  bool has_e4m3_;
};

}  // namespace

std::unique_ptr<Machine> make_nvidia_machine(Builder& builder, const Target& target) {
  return std::make_unique<NvidiaMachine>(builder, target);
}

}  // namespace isobit::codegen::map
