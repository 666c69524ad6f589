// Runs an operator with the CPU's kernel, under CUDA's rules.

// By name, whether it also takes tensors without axes that lie on the host.
const std::map<std::string, bool> OPERATORS{
#include "operators.inc"
    // These reach CUDA's own code by other ways than the dispatcher.
    {"aten::copy_", true}, {"aten::convolution", false}, {"aten::_convolution", false}};

// These reach cuDNN.
const std::set<std::string> RECURRENT{"aten::lstm.input", "aten::lstm.data", "aten::gru.input", "aten::gru.data"};

const std::set<std::string> PRODUCTS{"aten::mm", "aten::bmm", "aten::addmm", "aten::baddbmm", "aten::addmv",
                                     "aten::dot", "aten::convolution", "aten::_convolution"};

// How often each operator ran on each device, written when the process ends.
struct Counts : std::map<std::string, long> {
  ~Counts() {
    const char* path = getenv("STANDIN_COUNTS");
    if (!path) return;
    std::ofstream file(path, std::ios::app);
    for (const auto& [name, count] : *this) file << name << ' ' << count << '\n';
  }
} counts;

at::Generator& generator() {
  static auto shared = at::detail::createCPUGenerator();
  return shared;
}

template <typename Visit>
void each_tensor(const c10::IValue& value, Visit visit) {
  if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
  if (value.isList())
    for (const c10::IValue& item : value.toListRef()) each_tensor(item, visit);
}

// That of the first argument that is, or lies on, a GPU.
c10::Device device_of(c10::ArrayRef<c10::IValue> arguments) {
  std::optional<c10::Device> found;
  for (const auto& value : arguments) {
    if (value.isDevice() && value.toDevice().is_cuda()) return value.toDevice().has_index() ? value.toDevice() : current_gpu();
    each_tensor(value, [&](const at::Tensor& tensor) { found = !found && tensor.is_cuda() ? tensor.device() : found; });
  }
  return found.value_or(current_gpu());
}

void check(const c10::OperatorHandle& op, const c10::Argument& argument, const at::Tensor& tensor, c10::Device gpu) {
  const std::string& name = op.schema().name();
  TORCH_CHECK(!PRODUCTS.count(name) || !at::isIntegralType(tensor.scalar_type(), true), name,
              " is not implemented for ", tensor.scalar_type(), " on CUDA");
  const bool is_written = argument.alias_info() && argument.alias_info()->isWrite();
  const bool is_index = argument.name() == "indices" && name.find("index") != name.npos;
  const bool is_scalar = !is_written && tensor.dim() == 0 && OPERATORS.at(c10::toString(op.operator_name()));
  TORCH_CHECK(tensor.device() == gpu || name == "aten::copy_" || (tensor.is_cpu() && (is_index || is_scalar)),
              "Expected all tensors to be on the same device, but `", argument.name(), "` of ", name, " is on ",
              tensor.device(), ", and others on ", gpu);
}

// From Ampere on, cuDNN by default keeps 10 bits of each factor's fraction.
void round_to_tf32(std::span<c10::IValue> arguments) {
  const bool is_depthwise = arguments[1].toTensor().size(1) == 1;
  // Tracing records the setting as an argument.
  const bool is_allowed = arguments.size() > 12 ? arguments[12].toBool() : at::globalContext().allowTF32CuDNN(at::Float32Op::CONV);
  if (is_depthwise || !is_allowed) return;
  for (auto& value : arguments.first(2))
    if (value.toTensor().scalar_type() == at::kFloat)
      value = value.toTensor().clone().view(at::kInt).add_(0x1000).bitwise_and_(~0x1FFF).view(at::kFloat);
}

// A GPU sums 16-bit products in float32, and most CPUs would be very slow at them otherwise.
// Returns the type to round the result to.
std::optional<at::ScalarType> widen_factors(std::span<c10::IValue> arguments) {
  const auto type = arguments[0].toTensor().scalar_type();
  if (!at::isReducedFloatingType(type)) return std::nullopt;
  for (auto& value : arguments) {
    if (!value.isTensor() || !value.toTensor().defined()) continue;
    TORCH_CHECK(value.toTensor().scalar_type() == type, "a product got both ", type, " and ", value.toTensor().scalar_type());
    value = value.toTensor().to(at::kFloat);
  }
  return type;
}

void call_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack, size_t first) {
  const at::AutoDispatchBelowADInplaceOrView below;
  const std::string& name = op.schema().name();
  const std::span arguments(stack->begin() + first, stack->end());
  if (auto result = call_integer_kernel(name, arguments)) {
    stack->resize(first);
    return stack->push_back(*result);
  }
  if (name.ends_with("convolution")) round_to_tf32(arguments);
  const bool is_product = PRODUCTS.count(name) && !op.schema().is_mutable();
  const auto narrow_type = is_product ? widen_factors(arguments) : std::nullopt;
  // A GPU draws other numbers than the CPU from the same seed.
  if (op.hasTag(at::Tag::nondeterministic_seeded)) generator().get<at::CPUGeneratorImpl>()->random();
  op.callBoxed(stack);
  if (narrow_type) stack->back() = stack->back().toTensor().to(*narrow_type);
}

void count(const std::string& name, c10::ArrayRef<c10::IValue> arguments, c10::Device gpu) {
  const bool is_download = name == "aten::copy_" && arguments[0].toTensor().is_cpu();
  const bool waits = is_download || name == "aten::_local_scalar_dense" || name == "aten::nonzero" ||
                     name == "aten::masked_select" || name == "aten::equal";
  counts[name]++;
  counts[gpu.str()]++;
  counts["waits"] += waits;
}

void run(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  static std::recursive_mutex busy;
  const std::lock_guard lock(busy);
  const auto& declared = op.schema().arguments();
  const size_t first = stack->size() - declared.size();
  const auto arguments = torch::jit::last(*stack, declared.size());
  const c10::Device gpu = device_of(arguments);
  TORCH_CHECK(gpu.index() < gpu_count(), "CUDA error: invalid device ordinal");
  count(op.schema().name(), arguments, gpu);

  std::vector<at::Tensor> on_host;
  {
    Loan loan;
    for (size_t at = 0; at < declared.size(); at++) {
      c10::IValue& value = (*stack)[first + at];
      each_tensor(value, [&](const at::Tensor& tensor) {
        check(op, declared[at], tensor, gpu);
        tensor.is_cuda() ? loan.add(tensor) : on_host.push_back(tensor);
      });
      if (value.isStorage()) loan.add(value.toStorage());
      if (value.isDevice()) value = HOST;
      if (declared[at].name() == "generator" && value.isNone()) value = generator();
    }
    loan.start();
    call_on_host(op, stack, first);
  }
  for (size_t at = first; at < stack->size(); at++)
    each_tensor((*stack)[at], [&](const at::Tensor& result) {
      const auto is_result = [&](const at::Tensor& tensor) { return tensor.is_same(result); };
      if (std::ranges::none_of(on_host, is_result)) relabel(result, gpu);
    });
}

c10::IValue copied_to(const c10::IValue& value, c10::Device device) {
  if (value.isTensor()) return value.toTensor().to(device);
  if (!value.isTensorList()) return value;
  c10::List<at::Tensor> copies;
  for (const at::Tensor& tensor : value.toTensorVector()) copies.push_back(tensor.to(device));
  return copies;
}

// It goes by way of copies, through which autograd can follow.
void run_recurrent(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& declared = op.schema().arguments();
  const size_t first = stack->size() - declared.size();
  const c10::Device gpu = device_of(torch::jit::last(*stack, declared.size()));
  const bool trains = (*stack)[first + *op.schema().argumentIndexWithName("train")].toBool();
  for (size_t at = 0; at < declared.size(); at++) {
    c10::IValue& value = (*stack)[first + at];
    each_tensor(value, [&](const at::Tensor& tensor) {
      const c10::Device due = declared[at].name() == "batch_sizes" ? HOST : gpu;
      TORCH_CHECK(tensor.device() == due, "`", declared[at].name(), "` of ", op.schema().name(), " must be on ", due);
      // cuDNN keeps what the backward pass needs only if `train` is set.
      TORCH_CHECK(trains || !tensor.requires_grad() || !c10::GradMode::is_enabled(),
                  "cudnn RNN backward can only be called in training mode");
    });
    value = copied_to(value, HOST);
  }
  op.callBoxed(stack);
  for (size_t at = first; at < stack->size(); at++) (*stack)[at] = copied_to((*stack)[at], gpu);
}
