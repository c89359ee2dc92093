// Makes a fixed list of op calls without returning to Python, whose bindings cost more than most launches.
//
// Tensors live in numbered slots. Slot 0 stays empty and stands for None. The inputs come next, and then each call's
// results, with lists flattened. The calls go through the dispatcher, so profilers and modes see them as usual.
// fusion_backend/runtime/tape.py is the Python side.

#include <ATen/ScalarOps.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/custom_class.h>

#include <utility>
#include <vector>

namespace {

using Slots = std::vector<int64_t>;
using Tensors = std::vector<at::Tensor>;

class Argument {
 public:
  // `constant` holds if there are no slots. Its type was inferred from a Python value, with tuples for lists.
  Argument(c10::TypePtr type, const c10::IValue& constant, Slots slots) : slots_(std::move(slots)) {
    if (const auto optional = type->cast<c10::OptionalType>()) type = optional->getElementType();
    if (const auto list = type->cast<c10::ListType>()) element_ = list->getElementType();
    if (constant.isTuple()) {
      TORCH_CHECK(element_, "fusion: a list was given for an argument of type ", type->str());
      c10::impl::GenericList items(element_);
      for (const c10::IValue& item : constant.toTupleRef().elements()) items.push_back(item);
      constant_ = std::move(items);
    } else if (constant.isScalar() && type->kind() == c10::TypeKind::TensorType) {
      constant_ = at::native::wrapped_scalar_tensor(constant.toScalar());
    } else {
      constant_ = constant;
    }
  }

  c10::IValue value(const Tensors& tensors) const {
    if (slots_.empty()) return constant_;
    const auto read = [&](int64_t slot) { return slot ? c10::IValue(tensors.at(slot)) : c10::IValue(); };
    if (!element_) return read(slots_.front());
    c10::impl::GenericList items(element_);
    items.reserve(slots_.size());
    for (const int64_t slot : slots_) items.push_back(read(slot));
    return items;
  }

 private:
  Slots slots_;
  c10::TypePtr element_;  // null unless it is a list
  c10::IValue constant_;
};

struct Call {
  c10::OperatorHandle op;
  std::vector<Argument> arguments;
  size_t end;  // of the slots that are filled once it has run
  Slots dead;  // which no later call reads
};

void append(Tensors& tensors, c10::IValue result) {
  if (!result.isList()) {
    tensors.push_back(result.isNone() ? at::Tensor() : std::move(result).toTensor());
    return;
  }
  for (const c10::IValue& item : result.toListRef()) append(tensors, item);
}

// Any number of threads may run it, once the last call is added.
class Tape final : public torch::CustomClassHolder {
 public:
  explicit Tape(Slots outputs) : outputs_(std::move(outputs)) {}

  // `constants` is a tuple. It and `reads` have an entry for each argument of the op.
  void add(std::string name, std::string overload, c10::IValue constants, std::vector<Slots> reads, int64_t end,
           Slots dead) {
    Call call{c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), overload.c_str()), {}, size_t(end), dead};
    for (size_t i = 0; const c10::Argument& argument : call.op.schema().arguments()) {
      call.arguments.emplace_back(argument.type(), constants.toTupleRef().elements().at(i), reads.at(i));
      ++i;
    }
    calls_.push_back(std::move(call));
  }

  Tensors run(Tensors tensors) const {
    // The casts that autocast wants are among the calls.
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    tensors.reserve(calls_.empty() ? 0 : calls_.back().end);
    tensors.emplace(tensors.begin());
    torch::jit::Stack stack;
    for (const Call& call : calls_) {
      for (const Argument& argument : call.arguments) stack.push_back(argument.value(tensors));
      call.op.callBoxed(stack);
      for (c10::IValue& result : stack) append(tensors, std::move(result));
      stack.clear();
      TORCH_CHECK(tensors.size() == call.end, call.op.operator_name().name,
                  " gave another number of tensors than when it was traced");
      for (const int64_t slot : call.dead) tensors.at(slot).reset();
    }
    Tensors outputs;
    outputs.reserve(outputs_.size());
    for (const int64_t slot : outputs_) outputs.push_back(tensors.at(slot));
    return outputs;
  }

  // `run` in two steps, between which Python can drop its references to the inputs.
  void hold(Tensors tensors) const { held_ = std::move(tensors); }
  Tensors run_held() const { return run(std::exchange(held_, {})); }

 private:
  static inline thread_local Tensors held_;
  std::vector<Call> calls_;
  Slots outputs_;
};

}  // namespace

// Defines torch.classes.fusion_runtime.Tape, the first time that it is called.
extern "C" __attribute__((visibility("default"))) void fusion_define_tape() {
  static const auto definition = torch::class_<Tape>("fusion_runtime", "Tape")
                                     .def(torch::init<Slots>())
                                     .def("add", &Tape::add)
                                     .def("run", &Tape::run)
                                     .def("hold", &Tape::hold)
                                     .def("run_held", &Tape::run_held);
}
