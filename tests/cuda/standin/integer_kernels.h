// CUDA's integer products, with the limits that the real ones check. They get their tensors on the host.

constexpr int64_t TILE_ROWS = 8, TILE_COLUMNS = 16;
// The real layout is opaque, so nothing may read codes from it.
constexpr int SCRAMBLE = 0xA5;

at::Tensor int_mm(const at::Tensor& left, const at::Tensor& right) {
  TORCH_CHECK(left.dim() == 2 && right.dim() == 2 && left.size(1) == right.size(0), "_int_mm needs two matrices that fit");
  TORCH_CHECK(left.scalar_type() == at::kChar && right.scalar_type() == at::kChar, "_int_mm takes int8");
  TORCH_CHECK(left.size(0) > 16, "_int_mm needs more than 16 rows, and got ", left.size(0));
  for (const int64_t size : right.sizes())
    TORCH_CHECK(size > 0 && size % 8 == 0, "_int_mm needs a multiple of 8, and got ", size);
  TORCH_CHECK(left.is_contiguous() && right.t().is_contiguous(), "cuBLAS has this layout of _int_mm only on some GPUs");
  return left.to(at::kDouble).mm(right.to(at::kDouble)).to(at::kInt);
}

at::Tensor convert_weight_to_int4pack(const at::Tensor& pairs, int64_t tiles) {
  TORCH_CHECK(pairs.dim() == 2 && pairs.scalar_type() == at::kByte && pairs.is_contiguous(),
              "_convert_weight_to_int4pack takes a contiguous uint8 matrix");
  TORCH_CHECK(tiles == 2 || tiles == 4 || tiles == 8, "innerKTiles must be 2, 4 or 8");
  const int64_t columns = 2 * pairs.size(1);
  TORCH_CHECK(columns % (tiles * TILE_COLUMNS) == 0, "16 times innerKTiles must divide ", columns);
  const auto padded = at::constant_pad_nd(pairs, {0, 0, 0, (TILE_ROWS - pairs.size(0) % TILE_ROWS) % TILE_ROWS});
  return padded.bitwise_xor(SCRAMBLE).view(at::kInt).view({-1, columns / (tiles * TILE_COLUMNS), 32, tiles / 2});
}

at::Tensor weight_int4pack_mm(const at::Tensor& input, const at::Tensor& packed, int64_t group, const at::Tensor& grid) {
  TORCH_CHECK(input.dim() == 2 && input.scalar_type() == at::kBFloat16 && input.is_contiguous(),
              "_weight_int4pack_mm takes a contiguous bfloat16 matrix");
  TORCH_CHECK(input.size(0) > 0, "CUDA error: invalid configuration argument");
  TORCH_CHECK(packed.dim() == 4 && packed.scalar_type() == at::kInt && packed.is_contiguous(), "the weight is not packed");
  const int64_t rows = packed.size(0) * TILE_ROWS, columns = input.size(1);
  TORCH_CHECK(packed.numel() * 8 == rows * columns, "the weight has other columns than the input");
  TORCH_CHECK((group == 32 || group == 64 || group == 128 || group == 256) && columns % group == 0,
              "the group size must be 32, 64, 128 or 256, and divide ", columns);
  TORCH_CHECK(grid.scalar_type() == at::kBFloat16 && grid.is_contiguous() && grid.sizes() == at::IntArrayRef({columns / group, rows, 2}),
              "the scales and zeros must be contiguous bfloat16 of [groups, ", rows, ", 2]");
  const auto pairs = packed.view({rows, -1}).view(at::kByte).bitwise_xor(SCRAMBLE);
  const auto codes = at::stack({pairs.bitwise_right_shift(4), pairs.bitwise_and(15)}, -1).view({rows, -1, group});
  const auto parts = grid.transpose(0, 1).to(at::kFloat).chunk(2, -1);
  const auto weight = codes.to(at::kFloat).sub(8).mul(parts[0]).add(parts[1]).to(at::kBFloat16).view({rows, columns});
  return input.to(at::kFloat).mm(weight.to(at::kFloat).t()).to(at::kBFloat16);
}

// Nothing unless `name` is one of these.
std::optional<at::Tensor> call_integer_kernel(const std::string& name, std::span<c10::IValue> arguments) {
  const auto tensor = [&](size_t at) { return arguments[at].toTensor(); };
  if (name == "aten::_int_mm") return int_mm(tensor(0), tensor(1));
  if (name == "aten::_convert_weight_to_int4pack") return convert_weight_to_int4pack(tensor(0), arguments[1].toInt());
  if (name == "aten::_weight_int4pack_mm") return weight_int4pack_mm(tensor(0), tensor(1), arguments[2].toInt(), tensor(3));
  return std::nullopt;
}
