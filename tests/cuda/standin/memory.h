// Device memory is host memory under a label, which an operator takes off for as long as it runs.

const c10::Device HOST(c10::kCPU);
thread_local c10::DeviceIndex current_index = 0;

c10::Device current_gpu() { return {c10::kCUDA, current_index}; }

c10::DeviceIndex gpu_count() {
  const char* count = getenv("STANDIN_DEVICES");
  return count ? atoi(count) : 1;
}

// A device's addresses are not canonical, so host code that reads through one crashes, as with a GPU.
c10::DataPtr moved(c10::DataPtr&& old, c10::Device to) {
  auto address = reinterpret_cast<uintptr_t>(old.get());
  if (address && old.device().is_cuda() != to.is_cuda()) address ^= uintptr_t{1} << 62;
  const auto deleter = old.get_deleter();
  return {reinterpret_cast<void*>(address), old.release_context(), deleter, to};
}

struct Allocator : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override { return moved(c10::GetCPUAllocator()->allocate(bytes), current_gpu()); }
  void copy_data(void*, const void*, size_t) const override { TORCH_CHECK(false, "the stand-in cannot clone lazily"); }
} allocator;

void relabel(const c10::Storage& storage, c10::Device to) {
  if (storage.device() == to) return;
  auto* inner = storage.unsafeGetStorageImpl();
  inner->set_data_ptr_noswap(moved(std::move(inner->_mutable_data_ptr_no_checks()), to));
  inner->set_allocator(to.is_cuda() ? &allocator : c10::GetCPUAllocator());
}

void relabel(const at::Tensor& tensor, c10::Device to) {
  auto* inner = tensor.unsafeGetTensorImpl();
  relabel(inner->unsafe_storage(), to);
  if (tensor.device() == to) return;
  const bool may_change = inner->allow_tensor_metadata_change();
  inner->set_allow_tensor_metadata_change(true);
  inner->_change_backend_component_keys(to);
  inner->set_storage_keep_dtype(inner->unsafe_storage());
  inner->set_allow_tensor_metadata_change(may_change);
}

// Has device tensors on the host for as long as it lives.
class Loan {
 public:
  void add(const at::Tensor& tensor) {
    tensors_.emplace_back(tensor, tensor.device());
    add(tensor.storage());
  }

  void add(const c10::Storage& storage) { storages_.emplace_back(storage, storage.device()); }

  void start() {
    for (const auto& [tensor, _] : tensors_) relabel(tensor, HOST);
    for (const auto& [storage, _] : storages_) relabel(storage, HOST);
  }

  ~Loan() {
    for (const auto& [tensor, device] : tensors_) relabel(tensor, device);
    for (const auto& [storage, device] : storages_) relabel(storage, device);
  }

 private:
  std::vector<std::pair<at::Tensor, c10::Device>> tensors_;
  std::vector<std::pair<c10::Storage, c10::Device>> storages_;
};
