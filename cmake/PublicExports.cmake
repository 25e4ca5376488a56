# A script that writes to OUTPUT a linker's version script for all that the headers in INCLUDE/isobit
# declare. CLANG reads the headers, and tells the symbol of each declaration.

file(GLOB headers "${INCLUDE}/isobit/*.h")
list(TRANSFORM headers PREPEND "--include=")
execute_process(
  COMMAND "${CLANG}" -std=c++20 "-I${INCLUDE}" ${headers} -fsyntax-only -x c++ /dev/null
          -Xclang -ast-dump=json -Xclang -ast-dump-filter=isobit
  OUTPUT_VARIABLE declarations COMMAND_ERROR_IS_FATAL ANY)
# A caller's compiler makes its own copy of implicit members and of constants.
string(REGEX REPLACE "\"isImplicit\": true,[^{}]*" "" declarations "${declarations}")
string(REGEX MATCHALL "\"mangledName\": \"(isobit_|_ZNK?6isobit)[^\"]*" symbols "${declarations}")
list(TRANSFORM symbols REPLACE ".*\"" "")
list(FILTER symbols EXCLUDE REGEX "^_ZN6isobit[0-9]+k[A-Z]")

# A class's destructor stands for its vtable and type information too.
set(classes ${symbols})
list(FILTER classes INCLUDE REGEX "D1Ev$")
list(TRANSFORM classes REPLACE "^_Z(.*)D1Ev$" "_ZT[VIS]\\1E")
# Constructors and destructors have variants, of which Clang names the first.
list(TRANSFORM symbols REPLACE "([CD])1E" "\\1[012]E")

list(APPEND symbols ${classes})
list(JOIN symbols ";\n    " lines)
file(WRITE "${OUTPUT}" "{\n  global:\n    ${lines};\n  local:\n    *;\n};\n")
