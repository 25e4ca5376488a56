# A script that writes to OUTPUT the definitions of runtime/loading/build_id.h: VERSION, and a hash of the
# contents of SOURCES.

set(hashes "")
foreach(source IN LISTS SOURCES)
  file(SHA256 "${source}" hash)
  string(APPEND hashes "${hash}")
endforeach()
string(SHA256 id "${hashes}")
string(SUBSTRING "${id}" 0 16 id)
file(WRITE "${OUTPUT}" "namespace isobit::runtime {
const char* release() { return \"${VERSION}\"; }
const char* build_id() { return \"${VERSION}+${id}\"; }
}
")
