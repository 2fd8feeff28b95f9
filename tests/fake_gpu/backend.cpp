// A PyTorch device in host memory, which runs the CPU's kernels. It refuses mixed devices as CUDA does.
#define TORCH_ASSERT_ONLY_METHOD_OPERATORS  // leaves out most of ATen's headers, for a faster build
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <cstring>

// In the order of `Counts` in device.py.
enum Event { KERNEL, UPLOAD, DOWNLOAD, SCALAR_READ, DEVICE_ASSERT, EVENTS };
extern "C" {
long counts[EVENTS];
}

namespace {

using at::IntArrayRef;
using at::Tensor;
using c10::Device;
using c10::Stream;
using std::optional;

constexpr auto TYPE = c10::DeviceType::PrivateUse1;
const Device GPU(TYPE, 0);
const c10::DispatchKeySet KEYS(c10::DispatchKey::PrivateUse1);

// A kernel copies its operands to the host and back. A real one would not, so nothing is counted inside it.
thread_local int kernel_depth = 0;
struct InKernel {
  InKernel() { ++kernel_depth; }
  ~InKernel() { --kernel_depth; }
};
void count(Event event) { counts[event] += kernel_depth == 0; }

struct Allocator : at::Allocator {
  at::DataPtr allocate(size_t bytes) override {
    void* data = bytes ? aligned_alloc(64, (bytes + 63) / 64 * 64) : nullptr;
    return {data, data, &free, GPU};
  }
  at::DeleterFnPtr raw_deleter() const override { return &free; }
  void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }
} allocator;

// One device with one stream, on which all work is done at once.
struct Guard : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return TYPE; }
  Device exchangeDevice(Device) const override { return GPU; }
  Device getDevice() const override { return GPU; }
  void setDevice(Device) const override {}
  void uncheckedSetDevice(Device) const noexcept override {}
  Stream getStream(Device) const override { return Stream(Stream::DEFAULT, GPU); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  void record(void**, const Stream&, const c10::DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void destroyEvent(void*, const c10::DeviceIndex) const noexcept override {}
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream&) const override {}
};

struct Hooks : at::PrivateUse1HooksInterface {
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
};
const bool has_hooks = (at::RegisterPrivateUse1HooksInterface(new Hooks), true);

// The same memory as a CPU tensor.
Tensor on_host(const Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  void* data = const_cast<void*>(tensor.const_data_ptr());
  Tensor alias = at::from_blob(data, tensor.sizes(), tensor.strides(), at::TensorOptions().dtype(tensor.dtype()));
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

Tensor empty(IntArrayRef sizes, optional<at::ScalarType> dtype, optional<at::Layout>, optional<Device>, optional<bool>,
             optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(sizes, &allocator, KEYS, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(IntArrayRef sizes, IntArrayRef strides, optional<at::ScalarType> dtype, optional<at::Layout>,
                     optional<Device>, optional<bool>) {
  return at::detail::empty_strided_generic(sizes, strides, &allocator, KEYS, c10::dtype_or_default(dtype));
}

const Tensor& resize(const Tensor& tensor, IntArrayRef sizes, optional<at::MemoryFormat>) {
  if (tensor.sizes() == sizes) return tensor;
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  size_t bytes = (tensor.numel() + tensor.storage_offset()) * tensor.element_size();
  const auto& storage = tensor.storage();
  if (bytes > storage.nbytes()) {
    auto larger = allocator.allocate(bytes);
    if (storage.nbytes()) memcpy(larger.get(), storage.data(), storage.nbytes());
    storage.set_data_ptr_noswap(std::move(larger));
    storage.set_nbytes(bytes);
  }
  return tensor;
}

Tensor copy_from(const Tensor& from, const Tensor& to, bool) {
  count(from.is_cpu() ? UPLOAD : to.is_cpu() ? DOWNLOAD : KERNEL);
  if (to.numel()) on_host(to).copy_(on_host(from));
  return to;
}

Tensor copy_from_and_resize(const Tensor& from, const Tensor& to) {
  to.is_cpu() ? to.resize_(from.sizes()) : resize(to, from.sizes(), {});
  return copy_from(from, to, false);
}

at::Scalar read_scalar(const Tensor& tensor) {
  count(SCALAR_READ);
  return on_host(tensor).item();
}

Tensor& set_storage(Tensor& tensor, at::Storage storage) {
  int64_t length = storage.nbytes() / tensor.element_size();
  auto* impl = tensor.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(storage);
  impl->set_storage_offset(0);
  impl->set_sizes_contiguous({length});
  return tensor;
}

// CUDA takes a CPU tensor only if it has no dimensions, or is among the indices of `x[...]`.
void require_one_device(const c10::OperatorHandle& op, const torch::jit::Stack& stack) {
  const auto& name = op.schema().name();
  auto arguments = torch::jit::last(stack, op.schema().arguments().size());
  auto check = [&](const Tensor& tensor) {
    TORCH_CHECK(!tensor.defined() || !tensor.is_cpu() || !tensor.dim(),
                "Expected all tensors to be on the same device, but found gpu:0 and cpu in ", name);
  };
  for (size_t k = 0; k < arguments.size(); ++k) {
    if (k == 1 && (name == "aten::index" || name == "aten::_index_put_impl_")) continue;
    if (arguments[k].isTensor()) check(arguments[k].toTensor());
    if (arguments[k].isTensorList())
      for (const Tensor tensor : arguments[k].toTensorList()) check(tensor);
  }
}

void run_kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  require_one_device(op, *stack);
  count(KERNEL);
  try {
    InKernel inside;
    at::native::cpu_fallback(op, stack);
  } catch (const c10::Error& error) {
    // Where the CPU's kernel raises for an index, CUDA's asserts, and the process can use the device no more.
    const std::string& message = error.msg();
    bool is_outside = message.find("out of bounds") != message.npos || message.find("out of range") != message.npos;
    if (is_outside && message.find("Dimension") == message.npos) count(DEVICE_ASSERT);
    throw;
  }
}

}  // namespace

REGISTER_ALLOCATOR(TYPE, &allocator)
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_kernel>());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("_copy_from", copy_from);
  library.impl("_copy_from_and_resize", copy_from_and_resize);
  library.impl("_local_scalar_dense", read_scalar);
  library.impl("set_.source_Storage", set_storage);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("unfold", at::native::unfold);
  library.impl("view_as_real", at::native::view_as_real);
  library.impl("view_as_complex", at::native::view_as_complex);
  // These have a default for unknown devices, which would be taken before the fallback.
  for (auto name : {"convolution", "convolution_backward", "native_layer_norm", "native_group_norm"})
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_kernel>());
}
