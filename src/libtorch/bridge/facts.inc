// What is known of a method's values before it runs, and the statements that it comes to.
//
// block:     (parameters, statements, result ids)
// variable:  (id, type)
// statement: (kind, overload or None, scope, input ids, outputs, blocks, attribute, constant,
//             whether the constant is a parameter)

namespace {

using Id = int64_t;
using Ids = std::vector<Id>;

// An object that the model passes around travels as the tuple of its attributes.
c10::TypePtr without_classes(const c10::TypePtr& type, int depth = 0) {
  TORCH_CHECK(depth < 32, "it has a class that contains itself");
  std::vector<c10::TypePtr> inner;
  for (const auto& item : type->containedTypes()) inner.push_back(without_classes(item, depth + 1));
  if (type->cast<c10::ClassType>()) return c10::TupleType::create(inner);
  return inner.empty() || type->cast<c10::EnumType>() ? type : type->withContained(inner);
}

class Facts {
 protected:
  struct Known {
    IValue value;
    std::string path, scope;
    bool is_parameter = false;
    // For an object that the method makes, the number of loops around that place.
    std::optional<int> made_in;
  };

  std::vector<c10::TypePtr> types_;
  std::unordered_map<Id, Known> known_;
  // The statements of the block that is being listed, and the scope of the module that runs them.
  Items* out_ = nullptr;
  std::string scope_;

  Id fresh(c10::TypePtr type) {
    types_.push_back(std::move(type));
    return types_.size() - 1;
  }

  Id remember(Known known) {
    const Id id = fresh(known.value.type());
    known_.emplace(id, std::move(known));
    return id;
  }

  const Known* known(Id id) const {
    const auto found = known_.find(id);
    return found == known_.end() ? nullptr : &found->second;
  }

  IValue variable(Id id) const { return record(id, describe_type(without_classes(types_.at(id)))); }

  static IValue list_of(const Ids& ids) { return tuple(Items(ids.begin(), ids.end())); }

  void push(const std::string& kind, IValue overload, const Ids& inputs, const Ids& outputs,
            Items blocks = {}) {
    Items declared;
    for (const Id id : outputs) declared.push_back(variable(id));
    out_->push_back(record(kind, overload, scope_, list_of(inputs), tuple(declared), tuple(blocks),
                           "", IValue(), false));
  }

  void push_constant(Id id, const Known& own) {
    out_->push_back(record("prim::Constant", IValue(), "", tuple({}), record(variable(id)), tuple({}),
                           own.path, own.value, own.is_parameter));
  }

  // Whether the value is None, if its type or its constant tells.
  std::optional<bool> is_none(Id id) const {
    if (const Known* own = known(id)) return own->value.isNone();
    if (c10::NoneType::get()->isSubtypeOf(*types_.at(id))) return std::nullopt;
    return false;
  }

  // A list of plain constants that nothing can change, such as a convolution's strides.
  std::optional<IValue> constant_list(jit::Node* node, const Ids& inputs) const {
    for (const auto& use : node->output()->uses()) {
      const auto* schema = use.user->maybeSchema();
      if (!schema || use.offset >= schema->arguments().size()) return std::nullopt;
      if (schema->arguments()[use.offset].alias_info()) return std::nullopt;
    }
    c10::impl::GenericList list(node->output()->type()->containedType(0));
    for (const Id input : inputs) {
      const Known* item = known(input);
      if (!item || !item->value.isScalar()) return std::nullopt;
      list.push_back(item->value);
    }
    return list;
  }

  // The node's one result, if that is a plain constant. Conditions are made of these.
  std::optional<IValue> evaluate(jit::Node* node, const Ids& inputs) const {
    const auto kind = node->kind();
    if (kind == jit::prim::ListConstruct) return constant_list(node, inputs);
    if (kind == jit::aten::__is__ || kind == jit::aten::__isnot__) {
      const auto left = is_none(inputs[0]), right = is_none(inputs[1]);
      if (left && right && (*left || *right)) return (*left == *right) == (kind == jit::aten::__is__);
    }
    const auto* schema = node->maybeSchema();
    if (!schema || schema->is_mutable() || node->hasSideEffects() || node->outputs().size() != 1) return std::nullopt;
    jit::Stack stack;
    for (const Id input : inputs) {
      const Known* own = known(input);
      if (!own || own->value.isTensor() || own->value.isObject() || own->value.isDevice()) return std::nullopt;
      stack.push_back(own->value);
    }
    const std::string tag = tag_of(node->output()->type());
    const bool is_plain = tag == "bool" || tag == "int" || tag == "float" || tag == "str" || tag == "Device";
    if (stack.empty() || !is_plain) return std::nullopt;
    try {
      node->getOperation()(stack);
      return stack.back();
    } catch (const std::exception&) {
      // It may lie in a branch that never runs.
      return std::nullopt;
    }
  }
};

}  // namespace
