// Attributes of modules and other objects, as a method reads and sets them.
//
// A number or a tensor that the model sets is state, and lives in a stored tensor. Any other
// attribute that it sets holds its new value until the call ends.

namespace {

class Objects : protected Facts {
 protected:
  using Slot = std::pair<const void*, size_t>;

  std::map<Slot, at::Tensor> state_;
  // What the method has set so far. Nothing where that depends on a branch that has ended.
  std::map<Slot, std::optional<Id>> assigned_;
  std::set<const void*> passed_on_;
  std::set<std::string> forgotten_;
  int loops_ = 0;

  // Makes the value available to the next statement.
  Id use(Id id) {
    const Known* own = known(id);
    if (!own) return id;
    if (!own->value.isObject()) return push_constant(id, *own), id;
    const auto type = own->value.toObject()->type();
    TORCH_CHECK(!type->is_module(), "it chooses the module `", own->path, "` as it runs");
    TORCH_CHECK(type->numAttributes() || !type->findMethod("__getstate__"), "it uses the C++ object `",
                own->path, "`; if the model is already quantized, compress the float one");
    passed_on_.insert(own->value.internalToPointer());
    Ids items;
    for (size_t slot = 0; slot < type->numAttributes(); ++slot) items.push_back(get(id, type->getAttributeName(slot)));
    return call("prim::TupleConstruct", IValue(), items, type);
  }

  Ids use(Ids ids) {
    for (Id& id : ids) id = use(id);
    return ids;
  }

  Id call(const std::string& kind, IValue overload, const Ids& inputs, c10::TypePtr type) {
    const Ids used = use(inputs);
    const Id result = fresh(std::move(type));
    push(kind, overload, used, {result});
    return result;
  }

  Id create(const c10::ClassTypePtr& type) {
    auto object = c10::ivalue::Object::create({type->compilation_unit(), type}, type->numAttributes());
    return remember({object, type->name()->name(), scope_, false, loops_});
  }

  Id get(Id owner_id, const std::string& name) {
    const auto type = types_.at(owner_id)->expect<c10::ClassType>();
    const size_t index = type->getAttributeSlot(name);
    const Known* owner = known(owner_id);
    if (!owner) {
      return call("prim::TupleIndex", "", {owner_id, remember({static_cast<int64_t>(index)})}, type->getAttribute(index));
    }
    const Slot slot{owner->value.internalToPointer(), index};
    Known found{owner->value.toObject()->getSlot(index), path_of(*owner, name), "", type->is_module() && type->is_parameter(index)};
    if (state_.contains(slot)) {
      const Id stored = remember({state_[slot], found.path});
      if (found.value.isTensor()) return call("aten::alias", "", {stored}, c10::TensorType::get());
      const char* kind = found.value.isInt() ? "aten::Int" : found.value.isBool() ? "aten::Bool" : "aten::Float";
      return call(kind, "Tensor", {stored}, found.value.type());
    }
    if (assigned_.contains(slot)) {
      TORCH_CHECK(assigned_[slot], "it sets `", found.path, "` in a branch and reads it afterwards");
      return *assigned_[slot];
    }
    if (found.value.isObject()) {
      found.scope = owner->scope + "/" + found.value.toObject()->type()->name()->name() + "[" + name + "]";
    }
    return remember(found);
  }

  void set(Id owner_id, const std::string& name, Id value) {
    const Known* owner = known(owner_id);
    TORCH_CHECK(owner && !passed_on_.contains(owner->value.internalToPointer()), "it sets `", name,
                "` on an object that it passes around");
    const auto object = owner->value.toObject();
    const Slot slot{object.get(), object->type()->getAttributeSlot(name)};
    const std::string path = path_of(*owner, name), tag = tag_of(object->type()->getAttribute(name));
    if (owner->made_in || !(tag == "Tensor" || tag == "int" || tag == "float" || tag == "bool")) {
      TORCH_CHECK(loops_ == owner->made_in.value_or(0), "it sets `", path, "` in a loop");
      if (!owner->made_in) forgotten_.insert(path);
      assigned_[slot] = value;
      return;
    }
    const IValue& first = object->getSlot(slot.second);
    const auto tensor = c10::TensorType::get();
    state_.try_emplace(slot, first.isTensor() ? first.toTensor() : at::scalar_tensor(first.toScalar(), first.toScalar().type()));
    const Id stored = remember({state_[slot], path});
    if (tag == "bool") value = call("aten::Int", "bool", {value}, c10::IntType::get());
    if (tag != "Tensor") {
      call("aten::fill_", "Scalar", {stored, value}, tensor);
    } else {
      call("aten::set_", "source_Tensor", {stored, call("aten::clone", "", {value, remember({})}, tensor)}, tensor);
    }
  }

 private:
  static std::string path_of(const Known& owner, const std::string& name) {
    return owner.path.empty() ? name : owner.path + "." + name;
  }
};

}  // namespace
