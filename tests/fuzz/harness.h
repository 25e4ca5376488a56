// What the fuzzers share. Each defines fuzz(), which may refuse its input with an isobit::Error.
// Any other exception, an internal error or a broken expectation is a finding.
#pragma once

#include <string>
#include <string_view>

#include "support/function_ref.h"

namespace isobit::testing {

void fuzz(std::string_view input);

// Whether `read` ends without refusing its input.
bool accepts(FunctionRef<void()> read);

void expect(bool holds, std::string_view what);

// The path of a file with these bytes, in a folder that only this process uses.
std::string saved_as(std::string_view name, std::string_view bytes);

// An archive with its checksum put right, since no mutation would get past that.
std::string resealed(std::string_view archive);

}  // namespace isobit::testing
