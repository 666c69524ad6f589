// Looking up and calling any registered operator. One is named by its address in the registry,
// where it stays for the life of the process.

namespace {

// ((name, type, has a default, default, keyword only, may alias, is written), ...)
IValue describe_arguments(c10::ArrayRef<c10::Argument> arguments) {
  Items described;
  for (const auto& argument : arguments) {
    const c10::AliasInfo* alias = argument.alias_info();
    bool written = alias && alias->isWrite();
    if (alias) {
      for (const auto& inner : alias->containedTypes()) written |= inner.isWrite();
    }
    const auto& fallback = argument.default_value();
    described.push_back(record(argument.name(), describe_type(argument.type()),
                               fallback.has_value(), fallback.value_or(IValue()),
                               argument.kwarg_only(), alias != nullptr, written));
  }
  return tuple(described);
}

}  // namespace

extern "C" {

// (name, overload) -> (address, arguments, results, takes any number of arguments, is random)
IValue* tp_find_operator(const IValue* request) {
  return guarded([&] {
    const std::string& name = fields(*request)[0].toStringRef();
    const std::string& overload = fields(*request)[1].toStringRef();
    for (const auto& op : jit::getAllOperatorsFor(c10::Symbol::fromQualString(name))) {
      const auto& schema = op->schema();
      if (schema.overload_name() != overload) continue;
      // Such an operator is made for one node of a graph, and has nothing to call without it.
      TORCH_CHECK(op->hasOperation(), "the operator ", name, " cannot be called on its own");
      const auto tags = op->getTags();
      const bool random = std::ranges::count(tags, at::Tag::nondeterministic_seeded) > 0;
      return record(reinterpret_cast<int64_t>(op.get()), describe_arguments(schema.arguments()),
                    describe_arguments(schema.returns()), schema.is_vararg(), random);
    }
    TORCH_CHECK(false, "this libtorch has no operator ", name, overload.empty() ? "" : ".", overload);
  });
}

// (address, arguments) -> results
IValue* tp_call_operator(const IValue* request) {
  return guarded([&] {
    const auto* op = reinterpret_cast<const jit::Operator*>(fields(*request)[0].toInt());
    jit::Stack stack = fields(fields(*request)[1]).vec();
    if (op->schema().is_vararg()) stack.emplace_back(static_cast<int64_t>(stack.size()));
    op->getOperation()(stack);
    return tuple(std::move(stack));
  });
}

// path -> None. The library registers its operators as it is loaded.
IValue* tp_load_library(const IValue* path) {
  return guarded([&] {
    // The linker drops these, as no symbol refers to them, and such a library cannot find them alone.
    for (const char* name : {"libtorch" LIBRARY_SUFFIX, "libtorch_global_deps" LIBRARY_SUFFIX})
      dlopen(name, RTLD_LAZY | RTLD_LOCAL);
    TORCH_CHECK(dlopen(path->toStringRef().c_str(), RTLD_LAZY | RTLD_LOCAL), dlerror());
    return IValue();
  });
}

}  // extern "C"
