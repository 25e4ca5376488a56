#include "borrow.h"

#include <algorithm>

namespace isobit::python {
namespace {

template <typename T>
const T* capsule_pointer(nb::handle capsule, const char* name) {
  if (!PyCapsule_IsValid(capsule.ptr(), name)) return nullptr;
  return static_cast<const T*>(PyCapsule_GetPointer(capsule.ptr(), name));
}

template <typename T>
void append_bytes(std::string& key, const T* values, size_t count = 1) {
  key.append(reinterpret_cast<const char*>(values), count * sizeof(T));
}

// PyTorch's table gives a tensor's address and no more. It may have put off a conjugation or a
// negation, and the address of a view of no storage is its offset from null.
bool may_not_be_its_bytes(nb::handle object, const Borrowed& borrowed) {
  static const nb::handle is_negated = PyUnicode_InternFromString("is_neg");
  static const nb::handle offset = PyUnicode_InternFromString("storage_offset");
  // Each question costs a tenth of a microsecond, and no offset is as large as a GPU's addresses.
  constexpr uintptr_t kLargestStorage = uintptr_t{1} << 40;
  const auto [code, bits, lanes] = borrowed.tensor.dtype;
  const auto address = reinterpret_cast<uintptr_t>(borrowed.data());
  if (code == kDLComplex || object.attr(is_negated)().is(Py_True)) return true;
  return address < kLargestStorage &&
         address == nb::cast<uintptr_t>(object.attr(offset)()) * (bits * lanes / 8);
}

}  // namespace

DeviceId Borrowed::device() const {
  switch (tensor.device.device_type) {
    case kDLCPU:
    case kDLCUDAHost:
    case kDLROCMHost:
      return {};
    case kDLCUDA:
    case kDLCUDAManaged:
      return {DeviceKind::Cuda, tensor.device.device_id};
    case kDLROCM:
      return {DeviceKind::Hip, tensor.device.device_id};
    default:
      throw nb::value_error("it is not on a CPU, CUDA or ROCm device");
  }
}

void Borrowed::append_layout(std::string& key) const {
  const auto address = reinterpret_cast<uintptr_t>(type);
  const char flags = static_cast<char>(int{read_only} | int{tensor.strides != nullptr} << 1);
  append_bytes(key, &address);
  append_bytes(key, &flags);
  append_bytes(key, &tensor.device);
  append_bytes(key, &tensor.dtype);
  append_bytes(key, &tensor.ndim);
  append_bytes(key, tensor.shape, tensor.ndim);
  if (tensor.strides) append_bytes(key, tensor.strides, tensor.ndim);
}

const DLPackExchangeAPI* Borrower::table_of(PyTypeObject* type) {
  if (auto known = types_.find(type); known != types_.end()) return known->second.table;
  const nb::handle handle(reinterpret_cast<PyObject*>(type));
  const auto* header = capsule_pointer<DLPackExchangeAPIHeader>(
      nb::getattr(handle, "__dlpack_c_exchange_api__", nb::none()), "dlpack_exchange_api");
  while (header && header->version.major != DLPACK_MAJOR_VERSION) header = header->prev_api;
  const auto* table = reinterpret_cast<const DLPackExchangeAPI*>(header);
  if (table && !table->dltensor_from_py_object_no_sync) table = nullptr;
  // Only PyTorch's tensors can be asked what a table leaves out.
  if (!nb::hasattr(handle, "is_neg")) table = nullptr;
  types_.emplace(type, KnownType{nb::borrow(handle), table});
  return table;
}

void Borrower::read_capsule(nb::handle object, Borrowed& borrowed) const {
  const nb::object exported = exporter_(object);
  // The capsule is left unconsumed, so its own destructor releases the tensor.
  borrowed.capsule = exported[0];
  const auto* versioned =
      capsule_pointer<DLManagedTensorVersioned>(borrowed.capsule, "dltensor_versioned");
  if (versioned && versioned->version.major == DLPACK_MAJOR_VERSION) {
    borrowed.tensor = versioned->dl_tensor;
    borrowed.read_only = (versioned->flags & DLPACK_FLAG_BITMASK_READ_ONLY) != 0;
  } else if (const auto* plain = capsule_pointer<DLManagedTensor>(borrowed.capsule, "dltensor")) {
    borrowed.tensor = plain->dl_tensor;
  } else {
    throw nb::value_error("its DLPack version is not 1");
  }
  if (const nb::object code = exported[1]; !code.is_none()) {
    borrowed.tensor.dtype.code = nb::cast<uint8_t>(code);
  }
}

Borrowed Borrower::borrow(nb::handle object, Origin origin) {
  Borrowed borrowed;
  if (object.is_none()) return borrowed;
  borrowed.type = Py_TYPE(object.ptr());
  borrowed.table = table_of(borrowed.type);
  if (borrowed.table &&
      borrowed.table->dltensor_from_py_object_no_sync(object.ptr(), &borrowed.tensor) != 0) {
    throw nb::python_error();
  }
  if (!borrowed.table || (origin == Origin::Caller && may_not_be_its_bytes(object, borrowed))) {
    read_capsule(object, borrowed);
  }
  if (!borrowed.tensor.data && std::ranges::count(borrowed.shape(), 0) == 0) {
    throw nb::value_error("it has no memory of its own");
  }
  return borrowed;
}

void Borrower::borrow_all(nb::handle tuple, Origin origin, std::vector<Borrowed>& into) {
  for (nb::handle object : nb::borrow<nb::tuple>(tuple)) into.push_back(borrow(object, origin));
}

}  // namespace isobit::python
