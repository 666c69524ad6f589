// A stand-in for libtorch_cuda.so, which computes on the CPU under CUDA's rules: devices do not mix,
// the host cannot read device memory, convolutions round to TF32, and an operator that CUDA lacks fails.
// It shows nothing about speed.
//
//   STANDIN_DEVICES=N    how many GPUs there are; 1 by default
//   STANDIN_COUNTS=FILE  gets how often each operator and each device ran, and how often the host waited

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <fstream>
#include <map>
#include <set>
#include <span>

namespace torch::jit {
void overrideCanFuseOnGPU(bool);
}

namespace {

#include "memory.h"

#include "integer_kernels.h"
#include "operators.h"

struct Guard : c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> {
  c10::Device exchangeDevice(c10::Device next) const override { return {c10::kCUDA, std::exchange(current_index, next.index())}; }
  c10::Device getDevice() const override { return current_gpu(); }
  void setDevice(c10::Device next) const override { current_index = next.index(); }
  void uncheckedSetDevice(c10::Device next) const noexcept override { current_index = next.index(); }
  c10::DeviceIndex deviceCount() const noexcept override { return gpu_count(); }
  c10::Stream getStream(c10::Device device) const noexcept override { return c10::Stream(c10::Stream::DEFAULT, device); }
  c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override { return stream; }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
};
C10_REGISTER_GUARD_IMPL(CUDA, Guard);

void add_recurrent(torch::Library& library) {
  for (const auto& name : RECURRENT) library.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<&run_recurrent>());
}

TORCH_LIBRARY_IMPL(aten, AutogradCUDA, library) { add_recurrent(library); }

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  add_recurrent(library);
  for (const auto& [name, _] : OPERATORS) library.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<&run>());
  c10::SetAllocator(c10::kCUDA, &allocator);
  torch::jit::overrideCanFuseOnGPU(false);
}

}  // namespace

namespace at {

struct CUDAHooks : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool hasCUDA() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  int getNumGPUs() const override { return gpu_count(); }
  DeviceIndex deviceCount() const override { return gpu_count(); }
  DeviceIndex getCurrentDevice() const override { return current_index; }
  DeviceIndex current_device() const override { return current_index; }
  void deviceSynchronize(DeviceIndex) const override {}
  const Generator& getDefaultGenerator(DeviceIndex) const override { return generator(); }
};
REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at
