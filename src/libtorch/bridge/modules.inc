// Loading and running TorchScript modules. A module is its object.

extern "C" {

// (path or archive, whether it is a path, device, name of an extra file)
//   -> (module in eval mode, extra file, whether it was saved in training mode)
IValue* tp_load(const IValue* request) {
  return guarded([&] {
    const auto parts = fields(*request);
    const std::string &source = parts[0].toStringRef(), &extra = parts[3].toStringRef();
    jit::ExtraFilesMap files{{extra, ""}};
    std::istringstream archive(parts[1].toBool() ? "" : source);
    auto module = parts[1].toBool() ? jit::load(source, parts[2].toDevice(), files)
                                    : jit::load(archive, parts[2].toDevice(), files);
    const bool was_training = module.attr("training", false).isBool() && module.attr("training", false).toBool();
    for (auto part : module.modules()) {
      if (was_training && part.hasattr("training")) part.setattr("training", false);
    }
    return record(module._ivalue(), files[extra], was_training);
  });
}

// module -> (class name, ((method name, arguments after self, result type), ...))
IValue* tp_signatures(const IValue* object) {
  return guarded([&] {
    const jit::Module module(object->toObject());
    Items methods;
    for (const auto& method : module.get_methods()) {
      if (method.name() == "__getstate__" || method.name() == "__setstate__") continue;
      const auto& schema = method.function().getSchema();
      const auto arguments = c10::ArrayRef<c10::Argument>(schema.arguments()).slice(1);
      methods.push_back(record(method.name(), describe_arguments(arguments),
                               describe_type(schema.returns().at(0).type())));
    }
    return record(module.type()->name()->name(), tuple(methods));
  });
}

// (module, name) -> attribute
IValue* tp_attribute(const IValue* request) {
  return guarded([&] {
    const auto parts = fields(*request);
    return jit::Module(parts[0].toObject()).attr(parts[1].toStringRef());
  });
}

// (module, method name, arguments) -> result
IValue* tp_call_method(const IValue* request) {
  return guarded([&] {
    const auto parts = fields(*request);
    const jit::Module module(parts[0].toObject());
    return module.get_method(parts[1].toStringRef())(fields(parts[2]).vec());
  });
}

}  // extern "C"
