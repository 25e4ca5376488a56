// Inputs whose elements aren't stored as they are read: 4-bit dtypes, e8m0, and packed tensors.
//
// A call passes such a parameter as one or three tensors of bytes or words. The kernel is checked
// against the shape that it declares, and each load then becomes the formula that decodes it, so
// nothing later has to know of encodings. docs/packing.md has the layouts.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "language/ir.h"
#include "language/syntax.h"

namespace isobit::language {

inline constexpr int kPackedRun = 32;    // Elements whose codes are reordered together.
inline constexpr int kLosslessRun = 12;  // Words of such a run of bf16.
inline constexpr int kHeaderRun = 128;   // Elements that share a header.

// A dtype that only an input can have.
struct CodeType {
  std::string_view name;
  DType value;  // It holds each element exactly.
  Encoding plain;
  std::optional<Encoding> packed;
};

inline constexpr CodeType kCodeTypes[] = {
    {"e2m1", DType::BF16, Encoding::E2m1, Encoding::PackedE2m1},
    {"u4", DType::U8, Encoding::U4, Encoding::PackedU4},
    {"i4", DType::I8, Encoding::I4},
    {"e8m0", DType::BF16, Encoding::E8m0}};

const CodeType* code_type_named(std::string_view name);
// Null also if the kernel has a generic of that name.
const CodeType* code_type_of(const KernelSyntax& kernel, const ParameterSyntax& parameter);

Encoding encoding_of(const KernelSyntax& kernel, const ParameterSyntax& parameter);

// The tensors that a call passes for the parameter. It refuses one that can't have its encoding.
std::vector<ParameterSyntax> arguments_for(const Source& source, const KernelSyntax& kernel,
                                           const ParameterSyntax& parameter);

// Replaces each Load of an encoded tensor by a Decoded. The program's tensors must be as declared,
// and become `arguments`.
void decode_loads(Program& program, std::vector<Tensor> arguments);

}  // namespace isobit::language
