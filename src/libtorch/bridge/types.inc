// TorchScript types as records: (tag, contained types, name, field names).

namespace {

const std::vector<std::pair<std::string, c10::TypePtr>>& simple_types() {
  static const std::vector<std::pair<std::string, c10::TypePtr>> types = {
      {"Tensor", c10::TensorType::get()},    {"int", c10::IntType::get()},
      {"float", c10::FloatType::get()},      {"bool", c10::BoolType::get()},
      {"str", c10::StringType::get()},       {"number", c10::NumberType::get()},
      {"Device", c10::DeviceObjType::get()}, {"None", c10::NoneType::get()},
      {"Any", c10::AnyType::get()},
  };
  return types;
}

std::string tag_of(const c10::TypePtr& type) {
  for (const auto& [tag, simple] : simple_types()) {
    if (type->kind() == simple->kind()) return tag;
  }
  switch (type->kind()) {
    case c10::TypeKind::ListType: return "List";
    case c10::TypeKind::OptionalType: return "Optional";
    case c10::TypeKind::TupleType: return "Tuple";
    case c10::TypeKind::DictType: return "Dict";
    default: return "Other";
  }
}

IValue describe_type(const c10::TypePtr& type) {
  const std::string tag = tag_of(type);
  if (tag == "Other") return record(tag, tuple({}), type->annotation_str(), tuple({}));
  Items contained, names;
  std::string name;
  for (const auto& inner : type->containedTypes()) contained.push_back(describe_type(inner));
  if (auto named = type->cast<c10::TupleType>(); named && named->schema()) {
    name = named->name()->qualifiedName();
    for (const auto& field : named->schema()->arguments()) names.emplace_back(field.name());
  }
  return record(tag, tuple(contained), name, tuple(names));
}

// A file may define a named tuple only once, so equal names must give the same object.
using NamedTypes = std::unordered_map<std::string, c10::TypePtr>;

c10::TypePtr build_type(const IValue& description, NamedTypes& named) {
  const auto parts = fields(description);
  const std::string &tag = parts[0].toStringRef(), &name = parts[2].toStringRef();
  for (const auto& [known, simple] : simple_types()) {
    if (tag == known) return simple;
  }
  std::vector<c10::TypePtr> inner;
  for (const auto& item : fields(parts[1])) inner.push_back(build_type(item, named));
  if (tag == "List") return c10::ListType::create(inner.at(0));
  if (tag == "Optional") return c10::OptionalType::create(inner.at(0));
  if (tag == "Dict") return c10::DictType::create(inner.at(0), inner.at(1));
  TORCH_CHECK(tag == "Tuple", "values of type ", name, " are not supported");
  if (name.empty()) return c10::TupleType::create(inner);
  if (!named.contains(name)) {
    std::vector<std::string> names;
    for (const auto& field : fields(parts[3])) names.push_back(field.toStringRef());
    named[name] = c10::TupleType::createNamed(c10::QualifiedName(name), names, inner);
  }
  return named[name];
}

}  // namespace
