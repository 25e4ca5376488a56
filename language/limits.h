// The limits that docs/language.md states. They bound the time and the stack that any text can
// take.
#pragma once

#include <cstdint>
#include <string_view>

#include "language/ir.h"

namespace isobit::language {

inline constexpr int kMaxSourceBytes = 256 << 10;
inline constexpr int kMaxNameLength = 128;
inline constexpr int kMaxParameters = 256;
// Brackets, operators and calls inside one another. A chain such as a + b + c nests too.
inline constexpr int kMaxNesting = 256;
// With functions and lets inlined: the operations, and the longest chain of them.
inline constexpr int kMaxOperations = 100'000;
inline constexpr int kMaxChain = 1024;
// The parts of all the kernels that functions and variants expand to, in one source.
inline constexpr int kMaxExpansion = 400'000;
// The operations in one extent, which is evaluated on every call.
inline constexpr int kMaxExtentTerms = 256;
// Leaves room in 64 bits for index arithmetic, which the bounds prover must know to be exact.
inline constexpr int64_t kMaxSize = int64_t{1} << 40;

// Refuses more than `limit` things.
void check_count(const Source& source, size_t count, size_t limit, Span span,
                 std::string_view things);

[[noreturn]] void refuse_past_limit(const Program& program, Span span, int limit,
                                    std::string_view things);
[[noreturn]] void refuse_past_limit(const Source& source, std::string_view kernel, Span span,
                                    int limit, std::string_view things);

}  // namespace isobit::language
