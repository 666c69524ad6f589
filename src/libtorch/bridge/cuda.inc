// libtorch's CUDA half, and its settings.
//
// The linker drops libtorch_cuda, as no symbol refers to it. libtorch asks only once whether it has
// CUDA, and a program may well make it ask before it first calls us. So we answer that question
// ourselves, by loading the library then.

namespace {

constexpr const char* HOOKS = "CUDAHooks";
std::atomic<bool> loads_when_asked = true;

bool load_cuda() { return dlopen("libtorch_cuda" LIBRARY_SUFFIX, RTLD_NOW | RTLD_GLOBAL) != nullptr; }

// As it is loaded, the library registers its own maker of hooks in this one's place.
std::unique_ptr<at::CUDAHooksInterface> make_hooks(at::CUDAHooksArgs arguments) {
  const bool is_loaded = loads_when_asked.exchange(false) && load_cuda();
  return is_loaded ? at::CUDAHooksRegistry()->Create(HOOKS, arguments) : nullptr;
}

[[maybe_unused]] const bool is_registered = [] {
  if (!at::CUDAHooksRegistry()->Has(HOOKS)) at::CUDAHooksRegistry()->Register(HOOKS, make_hooks, c10::REGISTRY_FALLBACK);
  return true;
}();

}  // namespace

extern "C" {

bool tp_load_cuda() { return load_cuda(); }

void tp_load_cuda_only_on_request() { loads_when_asked = false; }

// (whether cuDNN may round to TF32, whether cuBLAS may) -> the same, as they were
IValue* tp_allow_tf32(const IValue* request) {
  return guarded([&] {
    auto& context = at::globalContext();
    const auto before = record(context.allowTF32CuDNN(at::Float32Op::CONV), context.allowTF32CuBLAS());
    context.setAllowTF32CuDNN(fields(*request)[0].toBool());
    context.setAllowTF32CuBLAS(fields(*request)[1].toBool());
    return before;
  });
}

}  // extern "C"
