// An MLIR module under construction, behind plain types. Its source is the only one that includes
// MLIR's headers, which are slow to compile.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace llvm {
class LLVMContext;
class Module;
}  // namespace llvm

namespace isobit::codegen::map {

// A scalar, or a vector of scalars.
struct Type {
  // A Tuple is a struct of `lanes` integers, which is how inline assembly returns several.
  enum Kind : uint8_t { Int, Float, BFloat, Pointer, Tuple } kind = Int;
  int bits = 64;  // Of a Pointer: its address space.
  int lanes = 1;

  constexpr Type with_lanes(int count) const { return {kind, bits, count}; }
  constexpr int bytes() const { return bits / 8 * lanes; }

  friend bool operator==(Type, Type) = default;
};

constexpr Type int_type(int bits, int lanes = 1) { return {Type::Int, bits, lanes}; }
constexpr Type pointer_type(int address_space) { return {Type::Pointer, address_space}; }
inline constexpr Type kBool = int_type(1);
inline constexpr Type kI32 = int_type(32);
inline constexpr Type kI64 = int_type(64);
inline constexpr Type kF32{Type::Float, 32};

// As MLIR spells it: "vector<8xf32>".
std::string to_string(Type type);

struct Value {
  const void* handle = nullptr;
  Type type;

  explicit operator bool() const { return handle != nullptr; }
};

using Values = std::vector<Value>;

class MlirModule {
 public:
  // A region of one block, which no operation owns yet.
  enum class Region : size_t {};

  MlirModule();
  ~MlirModule();

  // Appends an operation of the arith, scf or llvm dialect. `attributes` is the inside of a
  // dictionary, in MLIR's syntax.
  Values add(std::string_view name, std::span<const Value> operands, std::span<const Type> results,
             std::string_view attributes = {}, std::span<const Region> regions = {});

  // Collects what `fill` adds. With no `fill`, the region has no block.
  Region region(std::span<const Type> arguments, const std::function<void(const Values&)>& fill);

  // These put what `fill` adds at the start of the module, or of the function being built.
  void at_module_start(const std::function<void()>& fill);
  void at_function_start(const std::function<void()>& fill);

  std::string print() const;

  // Converts the module to the llvm dialect, in place, and translates it.
  std::unique_ptr<llvm::Module> translate(llvm::LLVMContext& context);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace isobit::codegen::map
