// Looks at a framework's tensors through DLPack, without copying them or waiting for a stream.
#pragma once

#include <dlpack.h>
#include <nanobind/nanobind.h>

#include <cstdint>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "isobit/tensor.h"

namespace isobit::python {

namespace nb = nanobind;

// Valid while the tensor lives and isn't resized. None is borrowed as a tensor of no type.
struct Borrowed {
  DLTensor tensor{.device = {kDLCPU}};
  bool read_only = false;
  PyTypeObject* type = nullptr;
  const DLPackExchangeAPI* table = nullptr;
  nb::object capsule;

  void* data() const { return static_cast<char*>(tensor.data) + tensor.byte_offset; }
  DeviceId device() const;
  std::span<const int64_t> shape() const { return {tensor.shape, size_t(tensor.ndim)}; }

  // Appends bytes that two tensors share only if they differ in nothing but their data.
  void append_layout(std::string& key) const;
};

// A tensor that was allocated for the call needs no checks.
enum class Origin { Caller, Allocator };

class Borrower {
 public:
  // `exporter` serves the types that have no exchange table, and judges the tensors that are in
  // doubt. It returns a DLPack capsule, and either None or the DLPack type code that stands in for
  // the capsule's.
  explicit Borrower(nb::callable exporter) : exporter_(std::move(exporter)) {}

  Borrowed borrow(nb::handle object, Origin origin);
  void borrow_all(nb::handle tuple, Origin origin, std::vector<Borrowed>& into);

 private:
  struct KnownType {
    nb::object type;  // Held so that its address is never another type's.
    const DLPackExchangeAPI* table = nullptr;
  };

  const DLPackExchangeAPI* table_of(PyTypeObject* type);
  void read_capsule(nb::handle object, Borrowed& borrowed) const;

  nb::callable exporter_;
  std::unordered_map<PyTypeObject*, KnownType> types_;
};

}  // namespace isobit::python
