// Which isobit this is. The build writes the definitions.
#pragma once

namespace isobit::runtime {

// "0.1.0"
const char* release();
// The release and a hash of the compiler's sources, prelude and templates.
const char* build_id();

}  // namespace isobit::runtime
