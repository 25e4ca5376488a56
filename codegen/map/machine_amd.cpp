// AMD GPUs with waves of 64 lanes.
#include "codegen/map/machine.h"
#include "support/error.h"

namespace isobit::codegen::map {
namespace {

class AmdMachine : public Machine {
 public:
  using Machine::Machine;

  void define(const FunctionShape& shape, const Body& body) override {
    // The kernel's arguments are then exactly the step's, with no hidden ones after them.
    const std::string attributes = fmt::format(
        R"(CConv = #llvm.cconv<amdgpu_kernelcc>, passthrough = ["nounwind", )"
        R"("amdgpu-no-implicitarg-ptr", "amdgpu-no-dispatch-ptr", "amdgpu-no-queue-ptr", )"
        R"("amdgpu-no-dispatch-id", "amdgpu-no-flat-scratch-init", )"
        R"(["amdgpu-flat-work-group-size", "{0},{0}"]])",
        shape.threads);
    define_kernel(shape, attributes, "amdgcn.workgroup.id.x", "amdgcn.workitem.id.x", body);
  }

  bool unrolls_lanes() const override { return true; }
  int stack_address_space() const override { return 5; }

  // LLVM gives its own fence a scalar register if all lanes hold one value, and then has no way to
  // move a float there from the vector unit, which computed it.
  Value fence(Value floats) override {
    Values lanes;
    for (int lane = 0; lane < floats.type.lanes; ++lane) {
      lanes.push_back(b_.op("llvm.inline_asm", {b_.extract(floats, lane)}, kF32,
                            R"(asm_string = "", constraints = "=v,0")"));
    }
    return b_.pack(lanes);
  }

  // s_barrier alone doesn't wait for the wave's own accesses to shared memory.
  void barrier() override {
    constexpr int kAcquire = 4;
    constexpr int kRelease = 5;
    order_memory(kRelease);
    b_.intrinsic("amdgcn.s.barrier", {}, std::nullopt);
    order_memory(kAcquire);
  }

  // ds_bpermute names the source lane by the byte address of its word.
  Value shuffle_xor(Value word, int mask) override {
    const Value lane = b_.arith("andi", b_.intrinsic("amdgcn.workitem.id.x", {}, kI32), 63);
    const Value source = b_.arith("muli", b_.arith("xori", lane, mask), 4);
    return b_.intrinsic("amdgcn.ds.bpermute", {source, word}, kI32);
  }

 private:
  void order_memory(int ordering) {
    b_.module().add("llvm.fence", {}, {},
                    fmt::format(R"(ordering = {}, syncscope = "workgroup")", ordering));
  }
};

}  // namespace

std::unique_ptr<Machine> make_amd_machine(Builder& builder) {
  return std::make_unique<AmdMachine>(builder);
}

}  // namespace isobit::codegen::map
