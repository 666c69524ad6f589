// Lists a method with its calls inlined and its attributes resolved. libtorch's own inliner
// forgets containers such as ModuleList, which belong in a node's name.
//
// block:     (parameters, statements, result ids)
// variable:  (id, type)
// statement: (kind, overload or None, scope, input ids, outputs, blocks, attribute, constant,
//             whether the constant is a parameter)

namespace {

class Reader {
 public:
  IValue read(const jit::Module& module, const std::string& method) {
    const auto graph = module.get_method(method).graph();
    Environment ids;
    ids[graph->inputs()[0]] = remember({module._ivalue(), "", ""});
    return block(graph->block(), 1, ids, "");
  }

 private:
  using Environment = std::unordered_map<const jit::Value*, int64_t>;

  // A value that is known before the method runs.
  struct Known {
    IValue value;
    std::string path, scope;
  };

  int64_t next_id_ = 0;
  std::unordered_map<int64_t, Known> known_;

  int64_t remember(Known known) {
    known_.emplace(next_id_, std::move(known));
    return next_id_++;
  }

  const Known* known(const jit::Value* value, const Environment& ids) const {
    const auto found = known_.find(ids.at(value));
    return found == known_.end() ? nullptr : &found->second;
  }

  IValue declare(c10::ArrayRef<jit::Value*> values, Environment& ids) {
    Items declared;
    for (const auto* value : values) {
      ids[value] = next_id_++;
      declared.push_back(record(ids[value], describe_type(value->type())));
    }
    return tuple(declared);
  }

  static IValue uses(c10::ArrayRef<jit::Value*> values, const Environment& ids) {
    Items used;
    for (const auto* value : values) used.emplace_back(ids.at(value));
    return tuple(used);
  }

  IValue block(jit::Block* source, size_t skipped, Environment& ids, const std::string& scope) {
    const IValue parameters = declare(source->inputs().slice(skipped), ids);
    Items statements;
    for (auto* node : source->nodes()) statement(node, ids, scope, statements);
    return record(parameters, tuple(statements), uses(source->outputs(), ids));
  }

  void constant(jit::Value* value, Known known, bool parameter, Environment& ids, Items& out) {
    const int64_t id = ids[value] = remember(known);
    if (known.value.isObject()) return;
    out.push_back(record("prim::Constant", IValue(), "", tuple({}),
                         record(record(id, describe_type(value->type()))), tuple({}), known.path,
                         known.value, parameter));
  }

  void attribute(jit::Node* node, const Known& owner, Environment& ids, Items& out) {
    const std::string& name = node->s(jit::attr::name);
    const auto object = owner.value.toObject();
    const size_t slot = object->type()->getAttributeSlot(name);
    Known found{object->getSlot(slot), owner.path.empty() ? name : owner.path + "." + name, ""};
    if (found.value.isObject()) {
      const auto class_name = found.value.toObject()->type()->name()->name();
      found.scope = owner.scope + "/" + class_name + "[" + name + "]";
    }
    constant(node->output(), found, object->type()->is_parameter(slot), ids, out);
  }

  void inline_call(jit::Node* node, jit::Function& callee, c10::ArrayRef<jit::Value*> arguments,
                   Environment& ids, const std::string& scope, Items& out) {
    TORCH_CHECK(callee.isGraphFunction(), "it calls the C++ method ", callee.qualname().qualifiedName());
    const auto graph = jit::toGraphFunction(callee).graph();
    Environment inner;
    for (size_t i = 0; i < arguments.size(); ++i) inner[graph->inputs().at(i)] = ids.at(arguments[i]);
    for (auto* step : graph->nodes()) statement(step, inner, scope, out);
    ids[node->output()] = inner.at(graph->outputs().at(0));
  }

  // A list of plain constants that nothing can change, such as a convolution's strides.
  std::optional<IValue> constant_list(jit::Node* node, const Environment& ids) const {
    for (const auto& use : node->output()->uses()) {
      const auto* schema = use.user->maybeSchema();
      if (!schema || use.offset >= schema->arguments().size()) return std::nullopt;
      if (schema->arguments()[use.offset].alias_info()) return std::nullopt;
    }
    c10::impl::GenericList list(node->output()->type()->containedType(0));
    for (const auto* input : node->inputs()) {
      const Known* item = known(input, ids);
      if (!item || !item->value.isScalar()) return std::nullopt;
      list.push_back(item->value);
    }
    return list;
  }

  void statement(jit::Node* node, Environment& ids, const std::string& scope, Items& out) {
    const auto kind = node->kind();
    if (kind == jit::aten::warn) return;
    if (kind == jit::prim::Constant) {
      if (node->output()->type()->cast<c10::FunctionType>()) return;
      const auto value = jit::toIValue(node->output());
      TORCH_CHECK(value, "it has a constant of type ", node->output()->type()->annotation_str());
      return constant(node->output(), {*value, "", ""}, false, ids, out);
    }
    if (kind == jit::prim::CallFunction) {
      auto* callee = node->input(0)->type()->expect<c10::FunctionType>()->function();
      return inline_call(node, *callee, node->inputs().slice(1), ids, scope, out);
    }
    if (kind == jit::prim::ListConstruct) {
      if (auto list = constant_list(node, ids)) {
        return constant(node->output(), {*list, "", ""}, false, ids, out);
      }
    }
    const Known* owner = node->inputs().empty() ? nullptr : known(node->input(0), ids);
    if (owner && owner->value.isObject()) {
      if (kind == jit::prim::GetAttr) return attribute(node, *owner, ids, out);
      if (kind == jit::prim::CallMethod) {
        auto& callee = owner->value.toObject()->type()->getMethod(node->s(jit::attr::name));
        return inline_call(node, callee, node->inputs(), ids, owner->scope, out);
      }
    }
    Items blocks;
    for (auto* inner : node->blocks()) blocks.push_back(block(inner, 0, ids, scope));
    const auto* schema = node->maybeSchema();
    const IValue inputs = uses(node->inputs(), ids);
    out.push_back(record(kind.toQualString(), schema ? IValue(schema->overload_name()) : IValue(),
                         scope, inputs, declare(node->outputs(), ids), tuple(blocks), "", IValue(),
                         false));
  }
};

}  // namespace

// (module, method name) -> block
extern "C" IValue* tp_read_method(const IValue* request) {
  return guarded([&] {
    const auto parts = fields(*request);
    return Reader().read(jit::Module(parts[0].toObject()), parts[1].toStringRef());
  });
}
