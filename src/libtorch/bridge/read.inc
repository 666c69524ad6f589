// Lists a module's methods with calls inlined, attributes resolved, and only the live side of each
// branch on a constant. libtorch's own inliner forgets containers such as ModuleList, which belong
// in a node's name.

namespace {

class Reader : Objects {
 public:
  Reader(int64_t most_nodes, int64_t most_nesting) : most_nodes_(most_nodes), most_nesting_(most_nesting) {}

  IValue read(const jit::Module& module, c10::ArrayRef<IValue> names) {
    root_ = module._ivalue().get();
    // An attribute that turns out to be state may have been taken for a constant before.
    while (true) {
      const size_t states = state_.size();
      Items bodies, called;
      nodes_ = 0;
      for (const auto& name : names) bodies.push_back(method(module, name.toStringRef()));
      for (const auto& name : names) called.emplace_back(called_.contains(name.toStringRef()));
      if (state_.size() == states) {
        return record(tuple(bodies), tuple(called), tuple(Items(forgotten_.begin(), forgotten_.end())));
      }
    }
  }

 private:
  using Environment = std::unordered_map<const jit::Value*, Id>;

  const int64_t most_nodes_, most_nesting_;
  int64_t nodes_ = 0, nesting_ = 0;
  const void* root_ = nullptr;
  std::set<std::string> called_;

  IValue method(const jit::Module& module, const std::string& name) {
    const auto graph = module.get_method(name).graph();
    Environment ids{{graph->inputs()[0], remember({module._ivalue()})}};
    assigned_.clear();
    passed_on_.clear();
    try {
      return block(graph->block(), 1, ids);
    } catch (const c10::Error& error) {
      TORCH_CHECK(false, "method `", name, "` cannot be imported: ", error.what_without_backtrace());
    }
  }

  static Ids look_up(c10::ArrayRef<jit::Value*> values, const Environment& ids) {
    Ids found;
    for (const auto* value : values) found.push_back(ids.at(value));
    return found;
  }

  Ids declare(c10::ArrayRef<jit::Value*> values, Environment& ids) {
    for (const auto* value : values) ids[value] = fresh(value->type());
    return look_up(values, ids);
  }

  IValue block(jit::Block* source, size_t skipped, Environment& ids) {
    Items parameters, statements;
    for (const Id id : declare(source->inputs().slice(skipped), ids)) parameters.push_back(variable(id));
    Items* outer = std::exchange(out_, &statements);
    const Ids results = use(run(source, ids));
    out_ = outer;
    return record(tuple(parameters), tuple(statements), list_of(results));
  }

  // Lists the block's statements among the present ones, and gives its results.
  Ids run(jit::Block* source, Environment& ids) {
    TORCH_CHECK(++nesting_ <= most_nesting_, "its calls and branches nest past the limit of ", most_nesting_);
    for (auto* node : source->nodes()) {
      TORCH_CHECK(++nodes_ <= most_nodes_, "it is past the limit of ", most_nodes_, " nodes");
      const Ids results = statement(node, look_up(node->inputs(), ids), ids);
      for (size_t i = 0; i < results.size(); ++i) ids[node->output(i)] = results[i];
    }
    --nesting_;
    return look_up(source->outputs(), ids);
  }

  Ids inline_graph(jit::Graph& graph, c10::ArrayRef<Id> arguments, std::string scope) {
    Environment inner;
    for (size_t i = 0; i < arguments.size(); ++i) inner[graph.inputs().at(i)] = arguments[i];
    std::swap(scope, scope_);
    const Ids results = run(graph.block(), inner);
    scope_ = scope;
    return results;
  }

  Ids inline_call(jit::Function& callee, c10::ArrayRef<Id> arguments, const std::string& scope) {
    TORCH_CHECK(callee.isGraphFunction(), "it calls the C++ method ", callee.qualname().qualifiedName());
    return inline_graph(*jit::toGraphFunction(callee).graph(), arguments, scope);
  }

  Ids call_method(const std::string& name, const Ids& inputs) {
    const Known* owner = known(inputs[0]);
    const auto type = types_.at(inputs[0])->cast<c10::ClassType>();
    TORCH_CHECK(type, "it chooses a module as it runs");
    if (owner && owner->value.internalToPointer() == root_) called_.insert(name);
    return inline_call(type->getMethod(name), inputs, owner && type->is_module() ? owner->scope : scope_);
  }

  // `if not self.has_warned: warn(...); self.has_warned = True` is not worth any state.
  static bool only_warns(jit::Node* branch) {
    bool warns = false;
    for (auto* inner : branch->blocks()) {
      for (auto* node : inner->nodes()) {
        warns |= node->kind() == jit::aten::warn;
        const bool sets_flag = node->kind() == jit::prim::SetAttr && node->input(1)->type()->cast<c10::BoolType>();
        if (node->kind() != jit::aten::warn && node->kind() != jit::prim::Constant && !sets_flag) return false;
      }
    }
    return warns && branch->outputs().empty();
  }

  static bool is_no_grad(const jit::Value* value) {
    const auto type = value->type()->cast<c10::ClassType>();
    return type && type->name()->name() == "no_grad";
  }

  // The results, for a node that needs no statement of its own.
  std::optional<Ids> resolve(jit::Node* node, const Ids& inputs, Environment& ids) {
    const Known* first = inputs.empty() ? nullptr : known(inputs[0]);
    switch (node->kind()) {
      case jit::aten::warn: return Ids{};
      case jit::prim::Constant: {
        if (node->output()->type()->cast<c10::FunctionType>()) return Ids{remember({})};
        const auto value = jit::toIValue(node->output());
        TORCH_CHECK(value, "it has a constant of type ", node->output()->type()->annotation_str());
        return Ids{remember({*value})};
      }
      case jit::prim::CallFunction: {
        auto* callee = node->input(0)->type()->expect<c10::FunctionType>()->function();
        return inline_call(*callee, c10::ArrayRef<Id>(inputs).slice(1), scope_);
      }
      case jit::prim::CallMethod: return call_method(node->s(jit::attr::name), inputs);
      case jit::prim::fork: return inline_graph(*node->g(jit::attr::Subgraph), inputs, scope_);
      case jit::aten::wait: return inputs;
      case jit::prim::CreateObject: return Ids{create(node->output()->type()->expect<c10::ClassType>())};
      case jit::prim::GetAttr: return Ids{get(inputs[0], node->s(jit::attr::name))};
      case jit::prim::SetAttr: return set(inputs[0], node->s(jit::attr::name), inputs[1]), Ids{};
      case jit::prim::Enter:
      case jit::prim::Exit:
        if (is_no_grad(node->input(0))) return Ids{remember({})};
        break;
      case jit::prim::unchecked_cast:
        if (is_none(inputs[0]) == false && types_.at(inputs[0])->isSubtypeOf(*node->output()->type())) return inputs;
        break;
      case jit::prim::isinstance: {
        const auto type = types_.at(inputs[0]);
        const auto fits = [&](const c10::TypePtr& wanted) {
          const bool is_container = wanted->kind() == c10::TypeKind::AnyListType && type->cast<c10::ListType>();
          return is_container || type->isSubtypeOf(*wanted);
        };
        const bool holds = std::ranges::any_of(node->tys(jit::attr::types), fits);
        const std::string tag = tag_of(type);
        const bool is_open = tag == "Optional" || tag == "Any" || tag == "Other" || tag == "number";
        if (holds || !is_open) return Ids{remember({holds})};
        break;
      }
      case jit::prim::TupleUnpack:
        if (first && first->value.isTuple()) {
          Ids items;
          for (const auto& item : fields(first->value)) {
            items.push_back(remember({item, first->path + "." + std::to_string(items.size())}));
          }
          return items;
        }
        break;
      case jit::prim::If:
        if (first) return run(node->blocks()[first->value.toBool() ? 0 : 1], ids);
        if (only_warns(node)) return Ids{};
        break;
    }
    if (const auto value = evaluate(node, inputs)) return Ids{remember({*value})};
    return std::nullopt;
  }

  Ids statement(jit::Node* node, const Ids& inputs, Environment& ids) {
    if (const auto results = resolve(node, inputs, ids)) return *results;
    const auto* schema = node->maybeSchema();
    for (size_t i = 0; schema && i < std::min(inputs.size(), schema->arguments().size()); ++i) {
      const Known* own = known(inputs[i]);
      const auto* alias = schema->arguments()[i].alias_info();
      TORCH_CHECK(!own || own->value.isTensor() || !alias || !alias->isWrite(), "it changes the container `",
                  own->path, "` as it runs");
    }
    const auto before = assigned_;
    auto after = before;
    Items blocks;
    loops_ += node->kind() == jit::prim::Loop;
    for (auto* inner : node->blocks()) {
      blocks.push_back(block(inner, 0, ids));
      for (const auto& [slot, id] : std::exchange(assigned_, before)) {
        if (!before.contains(slot) || before.at(slot) != id) after[slot] = std::nullopt;
      }
    }
    loops_ -= node->kind() == jit::prim::Loop;
    assigned_ = after;
    const Ids used = use(inputs), outputs = declare(node->outputs(), ids);
    push(node->kind().toQualString(), schema ? IValue(schema->overload_name()) : IValue(), used, outputs, blocks);
    return outputs;
  }
};

}  // namespace

// (module, method names, most nodes, most nesting)
//   -> (a block for each, whether a method calls it, the attributes that are set only for a call)
extern "C" IValue* tp_read_methods(const IValue* request) {
  return guarded([&] {
    const auto parts = fields(*request);
    return Reader(parts[2].toInt(), parts[3].toInt()).read(jit::Module(parts[0].toObject()), fields(parts[1]));
  });
}
