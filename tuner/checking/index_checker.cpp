// Gives the runtime the reference's check of indices. This is the first layer that sees both.
#include "reference/reference.h"
#include "runtime/calls/index_check.h"

namespace isobit {
namespace {

[[gnu::constructor]] void install() { runtime::install_index_checker(reference::check_indices); }

}  // namespace
}  // namespace isobit
