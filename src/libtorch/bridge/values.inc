// Making and taking apart IValues.

extern "C" {

IValue* tp_none() { return new IValue(); }
IValue* tp_bool(bool value) { return new IValue(value); }
IValue* tp_int(int64_t value) { return new IValue(value); }
IValue* tp_float(double value) { return new IValue(value); }
IValue* tp_string(const char* bytes, size_t size) { return new IValue(std::string(bytes, size)); }
IValue* tp_tensor(const at::Tensor* tensor) { return new IValue(*tensor); }
IValue* tp_clone(const IValue* value) { return new IValue(*value); }
void tp_free(IValue* value) { delete value; }

IValue* tp_tuple(const IValue* const* items, size_t count) {
  Items copies;
  for (size_t i = 0; i < count; ++i) copies.push_back(*items[i]);
  return new IValue(tuple(std::move(copies)));
}

// The numbers are those of `Tag` in value.rs.
int tp_tag(const IValue* value) {
  const bool tests[] = {value->isNone(),   value->isBool(),   value->isInt(),
                        value->isDouble(), value->isString(), value->isDevice(),
                        value->isTensor(), value->isList(),   value->isTuple(),
                        value->isGenericDict()};
  return std::find(std::begin(tests), std::end(tests), true) - std::begin(tests);
}

// The caller has checked the tag, so these cannot throw.
bool tp_as_bool(const IValue* value) { return value->toBool(); }
int64_t tp_as_int(const IValue* value) { return value->toInt(); }
double tp_as_float(const IValue* value) { return value->toDouble(); }
size_t tp_tuple_size(const IValue* value) { return fields(*value).size(); }
IValue* tp_tuple_item(const IValue* value, size_t i) { return new IValue(fields(*value)[i]); }

at::Tensor* tp_as_tensor(const IValue* value) {
  // tch panics on the size of a nested tensor, so that stays an opaque value.
  const auto& tensor = value->toTensor();
  return tensor.defined() && !tensor.is_nested() ? new at::Tensor(tensor) : nullptr;
}

const char* tp_as_string(const IValue* value, size_t* size) {
  *size = value->toStringRef().size();
  return value->toStringRef().data();
}

IValue* tp_device(const IValue* name) {
  return guarded([&] { return IValue(c10::Device(name->toStringRef())); });
}

IValue* tp_device_name(const IValue* device) {
  return guarded([&] { return IValue(device->toDevice().str()); });
}

IValue* tp_type_of(const IValue* value) {
  return guarded([&] { return describe_type(value->type()); });
}

// The items of a list, or the keys and values of a dict in turn.
IValue* tp_items(const IValue* value) {
  return guarded([&] {
    if (value->isList()) return tuple(value->toListRef().vec());
    Items items;
    for (const auto& entry : value->toGenericDict()) {
      items.push_back(entry.key());
      items.push_back(entry.value());
    }
    return tuple(items);
  });
}

// (type, items as tp_items gives them) -> a list, tuple or dict
IValue* tp_container(const IValue* request) {
  return guarded([&]() -> IValue {
    NamedTypes named;
    const auto type = build_type(fields(*request)[0], named);
    const auto items = fields(fields(*request)[1]);
    if (auto list_type = type->cast<c10::ListType>()) {
      c10::impl::GenericList list(list_type->getElementType());
      for (const auto& item : items) list.push_back(item);
      return list;
    }
    if (auto dict_type = type->cast<c10::DictType>()) {
      c10::impl::GenericDict dict(dict_type->getKeyType(), dict_type->getValueType());
      for (size_t i = 0; i + 1 < items.size(); i += 2) dict.insert_or_assign(items[i], items[i + 1]);
      return dict;
    }
    const auto tuple_type = type->expect<c10::TupleType>();
    if (!tuple_type->name()) return tuple(items.vec());
    return c10::ivalue::Tuple::createNamed(items.vec(), type);
  });
}

}  // extern "C"
