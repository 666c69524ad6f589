// The `tchpress::` operators. Exported files name them, so a schema and its meaning never change: a
// new one gets a new version.

#include <ATen/ExpandUtils.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <torch/library.h>

#include <array>
#include <mutex>

namespace {

using at::Tensor;
using Pair = std::array<size_t, 2>;

template <typename T>
struct Span {
  T* start = nullptr;
  size_t length = 0;
};

struct Output {
  Span<uint8_t> codes;
  Span<float> floats;
};

struct Strided {
  Span<float> values;
  std::array<size_t, 3> strides;
};

}  // namespace

extern "C" {
const char* tk_last_error();
void tk_release(uint64_t key);
uint64_t tk_pack_int8(Span<int8_t> codes, Span<float> scales, Span<float> bias, Span<float> input_factors);
uint64_t tk_pack_int8_weights(Span<int8_t> codes, Span<float> scales, Span<float> bias);
uint64_t tk_pack_int4(Span<uint8_t> codes, Span<float> scales, Span<uint8_t> zero_points, Span<float> bias, size_t inputs);
uint64_t tk_pack_pointwise(Span<int8_t> codes, Span<float> scales, Span<float> bias);
uint64_t tk_pack_depthwise(Span<int8_t> codes, const Pair& size, Span<float> scales, Span<float> bias);
bool tk_linear(uint64_t key, Span<float> input, uint8_t max_code, Span<const char> activation, Span<float> residual, Span<float> output);
bool tk_pointwise(uint64_t key, Span<uint8_t> input, Span<uint8_t> residual, float scale, Output& output);
bool tk_depthwise(uint64_t key, Span<uint8_t> input, const std::array<Pair, 3>& geometry, Output& output);
bool tk_attention(const std::array<Strided, 4>& inputs, const std::array<size_t, 5>& sizes, float scale, Span<float> output);
bool tk_rms_norm(Span<float> input, Span<float> gain, float epsilon, Span<float> output);
bool tk_rotate(const std::array<Strided, 3>& inputs, const std::array<size_t, 3>& sizes, Span<float> output);
}

namespace {

// A checked tensor whose elements lie side by side.
template <typename T>
struct Dense {
  Dense() = default;

  Dense(const Tensor& given, const char* name, at::MemoryFormat format = at::MemoryFormat::Contiguous) {
    constexpr auto type = c10::CppTypeToScalarType<T>::value;
    TORCH_CHECK(given.defined() && given.is_cpu() && given.layout() == at::kStrided && !given.is_nested(),
                "tchpress's kernels run only on a CPU, and `", name, "` is no dense tensor there");
    TORCH_CHECK(given.scalar_type() == type, "`", name, "` must be ", type, ", and is ", given.scalar_type());
    tensor = given.is_neg() ? given.resolve_neg().contiguous(format) : given.contiguous(format);
  }

  operator Span<T>() const {
    if (!tensor.defined()) return {};
    return {const_cast<T*>(tensor.const_data_ptr<T>()), static_cast<size_t>(tensor.numel())};
  }

  Tensor tensor;
};

// What a module holds of a packed layer, as a tensor. The kernels check its sizes again.
struct Handle {
  int64_t key, filters, inputs, height, width;

  static constexpr int64_t FIELDS = 5;

  static Handle of(const Tensor& packed) {
    const Dense<int64_t> fields(packed, "packed");
    TORCH_CHECK(fields.tensor.numel() == FIELDS, "`packed` is no packed weight");
    return *reinterpret_cast<const Handle*>(fields.tensor.const_data_ptr());
  }
};

Tensor owning(uint64_t key, int64_t filters, int64_t inputs, int64_t height = 1, int64_t width = 1) {
  TORCH_CHECK(key != 0, tk_last_error());
  auto* handle = new Handle{static_cast<int64_t>(key), filters, inputs, height, width};
  const auto release = [key](void* memory) {
    tk_release(key);
    delete static_cast<Handle*>(memory);
  };
  return at::from_blob(handle, {Handle::FIELDS}, release, at::kLong);
}

void require_weight(const Tensor& codes, int64_t rank, const Tensor& bias) {
  TORCH_CHECK(codes.dim() == rank, "`codes` must have ", rank, " axes, and has the shape ", codes.sizes());
  TORCH_CHECK(bias.numel() == codes.size(0), "there must be one bias for each filter");
}

Tensor pack_int8(const Tensor& codes, const Tensor& scales, const Tensor& bias, const std::optional<Tensor>& input_factors) {
  require_weight(codes, 2, bias);
  const auto factors = input_factors ? Dense<float>(*input_factors, "input_factors") : Dense<float>();
  const auto key = tk_pack_int8(Dense<int8_t>(codes, "codes"), Dense<float>(scales, "scales"), Dense<float>(bias, "bias"), factors);
  return owning(key, codes.size(0), codes.size(1));
}

Tensor pack_int8_weights(const Tensor& codes, const Tensor& scales, const Tensor& bias) {
  require_weight(codes, 2, bias);
  const auto key = tk_pack_int8_weights(Dense<int8_t>(codes, "codes"), Dense<float>(scales, "scales"), Dense<float>(bias, "bias"));
  return owning(key, codes.size(0), codes.size(1));
}

Tensor pack_int4(const Tensor& codes, const Tensor& scales, const Tensor& zero_points, const Tensor& bias, int64_t inputs) {
  require_weight(codes, 3, bias);
  TORCH_CHECK(scales.numel() == codes.size(0) * codes.size(1), "there must be one scale for each group");
  const auto key = tk_pack_int4(Dense<uint8_t>(codes, "codes"), Dense<float>(scales, "scales"),
                                Dense<uint8_t>(zero_points, "zero_points"), Dense<float>(bias, "bias"), inputs);
  return owning(key, codes.size(0), inputs);
}

Tensor linear(const Tensor& input, const Tensor& packed, uint8_t max_code, c10::string_view activation,
              const std::optional<Tensor>& residual) {
  const auto handle = Handle::of(packed);
  const Dense<float> tokens(input, "input");
  TORCH_CHECK(input.dim() > 0 && input.size(-1) == handle.inputs, "a layer with ", handle.inputs,
              " inputs got the shape ", input.sizes());
  at::DimVector shape(input.sizes());
  shape.back() = handle.filters;
  const Dense<float> output(at::empty(shape, at::kFloat), "output");
  const bool is_fused = residual && residual->scalar_type() == at::kFloat && residual->sizes() == at::IntArrayRef(shape);
  const auto added = is_fused ? Dense<float>(*residual, "residual") : Dense<float>();
  TORCH_CHECK(tk_linear(handle.key, tokens, max_code, {activation.data(), activation.size()}, added, output), tk_last_error());
  return residual && !is_fused ? output.tensor.add(*residual) : output.tensor;
}

Tensor linear_int8(const Tensor& input, const Tensor& packed, int64_t max_code, c10::string_view activation,
                   const std::optional<Tensor>& residual) {
  TORCH_CHECK(max_code >= 1 && max_code <= 255, "the largest code must be from 1 to 255");
  return linear(input, packed, max_code, activation, residual);
}

Tensor linear_on_floats(const Tensor& input, const Tensor& packed, c10::string_view activation, const std::optional<Tensor>& residual) {
  return linear(input, packed, 0, activation, residual);
}

Tensor pack_pointwise(const Tensor& codes, const Tensor& scales, const Tensor& bias) {
  require_weight(codes, 4, bias);
  TORCH_CHECK(codes.size(2) == 1 && codes.size(3) == 1, "the filters must be 1x1");
  const auto key = tk_pack_pointwise(Dense<int8_t>(codes, "codes"), Dense<float>(scales, "scales"), Dense<float>(bias, "bias"));
  return owning(key, codes.size(0), codes.size(1));
}

Tensor pack_depthwise(const Tensor& codes, const Tensor& scales, const Tensor& bias) {
  require_weight(codes, 4, bias);
  const Pair size{static_cast<size_t>(codes.size(2)), static_cast<size_t>(codes.size(3))};
  const auto key = tk_pack_depthwise(Dense<int8_t>(codes, "codes"), size, Dense<float>(scales, "scales"), Dense<float>(bias, "bias"));
  return owning(key, codes.size(0), codes.size(0), codes.size(2), codes.size(3));
}

Dense<uint8_t> images(const Tensor& codes, const char* name, int64_t channels) {
  TORCH_CHECK(codes.dim() == 4 && codes.size(1) == channels, "`", name, "` must be images with ", channels,
              " channels, and has the shape ", codes.sizes());
  return {codes, name, at::MemoryFormat::ChannelsLast};
}

std::pair<Tensor, Output> new_images(at::IntArrayRef shape, bool gives_codes) {
  const auto tensor = at::empty(shape, gives_codes ? at::kByte : at::kFloat, at::MemoryFormat::ChannelsLast);
  const auto length = static_cast<size_t>(tensor.numel());
  if (gives_codes) return {tensor, {.codes = {tensor.mutable_data_ptr<uint8_t>(), length}}};
  return {tensor, {.floats = {tensor.mutable_data_ptr<float>(), length}}};
}

Tensor conv_pointwise(const Tensor& input, const Tensor& packed, bool gives_codes, const std::optional<Tensor>& residual,
                      double residual_scale) {
  const auto handle = Handle::of(packed);
  const auto pixels = images(input, "input", handle.inputs);
  auto [result, output] = new_images({input.size(0), handle.filters, input.size(2), input.size(3)}, gives_codes);
  TORCH_CHECK(!residual || residual->sizes() == result.sizes(), "`residual` must have the shape ", result.sizes());
  const auto added = residual ? images(*residual, "residual", handle.filters) : Dense<uint8_t>();
  TORCH_CHECK(tk_pointwise(handle.key, pixels, added, residual_scale, output), tk_last_error());
  return result;
}

Tensor conv_depthwise(const Tensor& input, const Tensor& packed, bool gives_codes, at::IntArrayRef stride, at::IntArrayRef padding) {
  const auto handle = Handle::of(packed);
  const auto pixels = images(input, "input", handle.inputs);
  TORCH_CHECK(stride.size() == 2 && padding.size() == 2, "`stride` and `padding` must have a height and a width");
  std::array<Pair, 3> geometry;
  std::array<int64_t, 4> shape{input.size(0), handle.filters};
  for (const int axis : {0, 1}) {
    TORCH_CHECK(stride[axis] > 0 && padding[axis] >= 0 && padding[axis] <= INT32_MAX, "`stride` or `padding` is out of range");
    const int64_t spare = input.size(2 + axis) + 2 * padding[axis] - (axis ? handle.width : handle.height);
    TORCH_CHECK(spare >= 0, "the input is smaller than a filter");
    shape[2 + axis] = spare / stride[axis] + 1;
    geometry[0][axis] = input.size(2 + axis);
    geometry[1][axis] = stride[axis];
    geometry[2][axis] = padding[axis];
  }
  auto [result, output] = new_images(shape, gives_codes);
  TORCH_CHECK(tk_depthwise(handle.key, pixels, geometry, output), tk_last_error());
  return result;
}

// With more keys than this, libtorch's own attention is the faster, unless there is one query.
constexpr int64_t MOST_KEYS = 80;

bool has_heads(const Tensor& tensor) {
  return tensor.dim() == 4 && tensor.numel() > 0 && tensor.is_cpu() && tensor.layout() == at::kStrided && !tensor.is_nested() &&
         !tensor.is_neg() && tensor.scalar_type() == at::kFloat && tensor.stride(3) == 1;
}

// An axis of size 1 broadcasts.
Strided strided(const Tensor& tensor) {
  Strided view{{const_cast<float*>(tensor.const_data_ptr<float>()), static_cast<size_t>(tensor.size(3))}};
  for (const int axis : {0, 1, 2}) {
    view.strides[axis] = tensor.size(axis) > 1 ? tensor.stride(axis) : 0;
    view.values.length += (tensor.size(axis) - 1) * view.strides[axis];
  }
  return view;
}

bool fits_attention(const Tensor& query, const Tensor& key, const Tensor& value, const std::optional<Tensor>& mask) {
  if (!has_heads(query) || !has_heads(key) || !has_heads(value) || (mask && !has_heads(*mask))) return false;
  for (const int axis : {0, 1, 2})
    if (mask && mask->size(axis) != 1 && mask->size(axis) != query.size(axis)) return false;
  return key.sizes() == value.sizes() && key.size(0) == query.size(0) && query.size(1) % key.size(1) == 0 &&
         key.size(3) == query.size(3) && key.size(3) % 16 == 0 && (key.size(2) <= MOST_KEYS || query.size(2) == 1) &&
         (!mask || mask->size(3) == key.size(2));
}

// Keys and values may have fewer heads than the queries, which then share them.
Tensor attention(const Tensor& query, const Tensor& key, const Tensor& value, const std::optional<Tensor>& mask,
                 std::optional<double> scale) {
  if (!fits_attention(query, key, value, mask)) {
    const bool shares_heads = query.dim() == 4 && key.dim() == 4 && key.size(1) < query.size(1);
    return at::scaled_dot_product_attention(query, key, value, mask, 0, false, scale, shares_heads);
  }
  const size_t sharing = query.size(1) / key.size(1);
  const size_t heads = query.size(1), queries = query.size(2), keys = key.size(2), width = key.size(3);
  // Token by token, as libtorch's own lies.
  const Dense<float> output(at::empty({query.size(0), query.size(2), query.size(1), query.size(3)}, at::kFloat), "output");
  const std::array inputs{strided(query), strided(key), strided(value), mask ? strided(*mask) : Strided{}};
  TORCH_CHECK(tk_attention(inputs, {heads, queries, keys, width, sharing}, scale.value_or(1 / std::sqrt(width)), output), tk_last_error());
  return output.tensor.transpose(1, 2);
}

Tensor own_rms_norm(const Tensor& input, const Tensor& gain, double epsilon) {
  TORCH_CHECK(input.dim() > 0 && gain.dim() == 1 && input.size(-1) == gain.size(0), "a gain of the shape ", gain.sizes(),
              " got the shape ", input.sizes());
  const Dense<float> output(at::empty(input.sizes(), at::kFloat), "output");
  TORCH_CHECK(tk_rms_norm(Dense<float>(input, "input"), Dense<float>(gain, "gain"), epsilon, output), tk_last_error());
  return output.tensor;
}

// `input * cosines + input.roll(shift, -1) * sines`.
Tensor rotate(const Tensor& input, const Tensor& cosines, const Tensor& sines, int64_t shift) {
  const auto broadcasts = [&](const Tensor& table) {
    return has_heads(table) && table.size(3) == input.size(3) && at::is_expandable_to(table.sizes(), input.sizes());
  };
  if (!has_heads(input) || shift != input.size(3) - shift || !broadcasts(cosines) || !broadcasts(sines))
    return input.mul(cosines).addcmul(input.roll(shift, -1), sines);
  const size_t heads = input.size(1), tokens = input.size(2), width = input.size(3);
  const Dense<float> output(at::empty(input.sizes(), at::kFloat), "output");
  TORCH_CHECK(tk_rotate({strided(input), strided(cosines), strided(sines)}, {heads, tokens, width}, output), tk_last_error());
  return output.tensor;
}

// A file calls this first, so that libtorch names it if the operators are missing.
constexpr const char* MARKER = "tchpress::first_call_register_from_the_crate_tchpress_kernels_v1";

// Without autograd, which would only warn later that these have no gradient.
template <auto function>
void define(torch::Library& library, const char* schema) {
  library.def(schema, torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, TORCH_FN(function)));
  const std::string name(schema, std::strchr(schema, '('));
  library.impl(name.c_str(), c10::DispatchKey::Autograd, torch::CppFunction::makeFallthrough());
}

void define_all() {
  // A program may have both the crate and the shared library.
  if (c10::Dispatcher::singleton().findSchema({MARKER, ""})) return;
  // It is never destroyed, as modules may outlive any static.
  auto& library = *new torch::Library(torch::Library::FRAGMENT, "tchpress", std::nullopt, __FILE__, __LINE__);
  library.def((std::string(MARKER) + "() -> bool").c_str(), [] { return true; });
  define<pack_int8>(library, "pack_int8_v1(Tensor codes, Tensor scales, Tensor bias, Tensor? input_factors) -> Tensor");
  define<linear_int8>(library, "linear_int8_v1(Tensor input, Tensor packed, int max_code, str activation, Tensor? residual) -> Tensor");
  define<pack_int4>(library, "pack_int4_v1(Tensor codes, Tensor scales, Tensor zero_points, Tensor bias, int inputs) -> Tensor");
  define<pack_int8_weights>(library, "pack_int8_weights_v1(Tensor codes, Tensor scales, Tensor bias) -> Tensor");
  define<linear_on_floats>(library, "linear_int8_weights_v1(Tensor input, Tensor packed, str activation, Tensor? residual) -> Tensor");
  define<own_rms_norm>(library, "rms_norm_v1(Tensor input, Tensor gain, float epsilon) -> Tensor");
  define<rotate>(library, "rotate_v1(Tensor input, Tensor cosines, Tensor sines, int shift) -> Tensor");
  define<linear_on_floats>(library, "linear_int4_v1(Tensor input, Tensor packed, str activation, Tensor? residual) -> Tensor");
  define<attention>(library, "attention_v1(Tensor query, Tensor key, Tensor value, Tensor? mask, float? scale) -> Tensor");
  define<pack_pointwise>(library, "pack_pointwise_v1(Tensor codes, Tensor scales, Tensor bias) -> Tensor");
  define<conv_pointwise>(library, "conv_pointwise_v1(Tensor input, Tensor packed, bool gives_codes, Tensor? residual, float residual_scale) -> Tensor");
  define<pack_depthwise>(library, "pack_depthwise_v1(Tensor codes, Tensor scales, Tensor bias) -> Tensor");
  define<conv_depthwise>(library, "conv_depthwise_v1(Tensor input, Tensor packed, bool gives_codes, int[] stride, int[] padding) -> Tensor");
}

}  // namespace

extern "C" void tk_register_operators() {
  static std::once_flag once;
  std::call_once(once, define_all);
}

// `torch.ops.load_library` calls nothing.
[[maybe_unused]] static const bool is_registered = (tk_register_operators(), true);
