// What differs between targets: how a function starts, how threads talk, and how memory is reached.
#pragma once

#include <memory>
#include <span>

#include "codegen/executable.h"
#include "codegen/map/builder.h"
#include "support/target.h"

namespace isobit::codegen::map {

struct FunctionShape {
  std::string_view symbol;
  std::span<const Argument> arguments;
  int threads = 1;
};

// A place in a tensor.
struct Address {
  Value pointer;
  int alignment = 1;
  bool streaming = false;  // Touched once, so not worth keeping in a cache.
};

class Machine {
 public:
  // Emits the work of one thread of one block. Both are i64.
  using Body = std::function<void(const Values& arguments, Value block, Value thread)>;

  explicit Machine(Builder& builder) : b_(builder) {}
  virtual ~Machine() = default;

  virtual void define(const FunctionShape& shape, const Body& body) = 0;

  // Comes before a thread's first access to memory, and after the work that `ready` took.
  virtual void wait_for_previous_launch(Value /*ready*/) {}
  virtual void release_next_launch() {}

  // Where the condition is false these touch nothing, and the load gives zero.
  virtual Value load(const Address& address, Type type, Value condition);
  virtual void store(const Address& address, Value value, Value condition);
  // Whether separate accesses for a vector's lanes should be in flight together, or in a loop.
  virtual bool unrolls_lanes() const { return false; }

  // The same floats, behind something that no optimisation looks through.
  virtual Value fence(Value floats);
  // Between floats and the bits of bf16s.
  virtual Value widen_bfloat(Value bits);
  virtual Value round_to_bfloat(Value value);
  // Between floats and the codes of an 8-bit float.
  Value widen_float8(Value codes, DType dtype);
  virtual Value round_to_float8(Value value, DType dtype);
  virtual int stack_address_space() const { return 0; }

  // For GPUs and their emulation only.

  // Each name is one array.
  virtual Value shared_memory(std::string_view name, int bytes);
  virtual void barrier();
  virtual Value shuffle_xor(Value word, int mask);
  // The greatest signed word of all the wave's threads.
  virtual Value max_in_wave(Value word, int wave);

 protected:
  // Defines a GPU kernel, with the arguments as its parameters.
  void define_kernel(const FunctionShape& shape, std::string_view attributes,
                     std::string_view block_intrinsic, std::string_view thread_intrinsic,
                     const Body& body);

  Builder& b_;
};

std::unique_ptr<Machine> make_host_machine(Builder& builder);
std::unique_ptr<Machine> make_emulated_machine(Builder& builder);
std::unique_ptr<Machine> make_nvidia_machine(Builder& builder, const Target& target);
std::unique_ptr<Machine> make_amd_machine(Builder& builder);

std::unique_ptr<Machine> make_machine(Builder& builder, const Target& target);

}  // namespace isobit::codegen::map
