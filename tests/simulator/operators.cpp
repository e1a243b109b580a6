// The simulator's operators: the CPU's kernels, on host tensors over the devices' memory.
#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty_like.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <cstring>
#include <optional>
#include <vector>

#include "headrace/comm/streams.h"
#include "headrace/dispatch/random.h"
#include "headrace/graph/graph.h"
#include "tests/simulator/backend.h"
#include "tests/simulator/graphs.h"

namespace headrace::simulator {
namespace {

using at::Tensor;
using comm::current_stream;
using dispatch::Operator;
using dispatch::Stack;
using dispatch::TensorType;

constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

bool is_simulated(const Tensor& tensor) { return tensor.defined() && tensor.is_privateuseone(); }

void use(const Tensor& tensor, c10::Stream stream, Use kind, std::string_view op) {
  if (!is_simulated(tensor) || tensor.numel() == 0) return;
  if (Block* block = block_of(tensor.storage().data_ptr())) note_use(*block, stream, kind, op);
}

Tensor on_host(const Tensor& tensor) {
  if (!is_simulated(tensor)) return tensor;
  TensorType type = TensorType::of(tensor);
  type.device = c10::kCPU;
  const c10::Storage storage(c10::Storage::use_byte_size_t(), tensor.storage().nbytes(),
                             c10::DataPtr(tensor.storage().mutable_data(), c10::kCPU),
                             c10::GetAllocator(c10::kCPU), /*resizable=*/true);
  return dispatch::tensor_over(storage, type);
}

Tensor on_device(const Tensor& host, c10::Device device) {
  TensorType type = TensorType::of(host).at_offset(0);
  type.device = device;
  Tensor tensor = dispatch::allocate(type);
  dispatch::bytes_of(on_host(tensor)).copy_(dispatch::bytes_of(host));
  return tensor;
}

// One call of an operator that reads or writes memory.
class HostCall {
 public:
  HostCall(const Operator& op, Stack& stack) : op_(op), stack_(stack) {}

  void run() {
    const auto& formals = op_.schema().arguments();
    const std::span arguments = std::span(stack_).last(formals.size());
    for (size_t i = 0; i < formals.size(); ++i) {
      const c10::AliasInfo* alias = formals[i].alias_info();
      const Use kind = alias != nullptr && alias->isWrite() ? Use::write : Use::read;
      arguments[i] =
          graph::map_tensors(arguments[i], [&](const Tensor& each) { return lend(each, kind); });
      if (arguments[i].isDevice()) arguments[i] = c10::Device(c10::kCPU);
    }
    if (const std::optional<int> slot = op_.schema().argumentIndexWithName("generator")) {
      const auto given = arguments[*slot].toOptional<at::Generator>();
      arguments[*slot] =
          host_generator(given.value_or(at::globalContext().defaultGenerator(device())));
    }
    op_.callBoxed(stack_);
    for (const Operand& operand : operands_) settle(operand);
    for (c10::IValue& result : std::span(stack_).last(op_.schema().returns().size())) {
      if (!result.isTensor() && !result.isList()) current_stream(device()).synchronize();
      result = graph::map_tensors(result, [&](const Tensor& each) { return take(each); });
    }
  }

 private:
  struct Operand {
    Tensor tensor;
    Tensor host;
    Use kind;
  };

  [[nodiscard]] std::string_view name() const { return op_.schema().name(); }
  [[nodiscard]] c10::Device device() const {
    return operands_.empty() ? comm::resolved(c10::kPrivateUse1) : operands_[0].tensor.device();
  }

  // As on a GPU, a CPU tensor with no dimensions counts as a number.
  Tensor lend(const Tensor& tensor, Use kind) {
    if (!tensor.defined() || (tensor.is_cpu() && tensor.dim() == 0)) return tensor;
    TORCH_CHECK(is_simulated(tensor), name(), " mixes the CPU with a device");
    operands_.push_back({.tensor = tensor, .host = on_host(tensor), .kind = kind});
    TORCH_CHECK(tensor.device() == device(), name(), " mixes ", device(), " and ", tensor.device());
    return operands_.back().host;
  }

  // The kernel may have resized it.
  void settle(const Operand& operand) const {
    const auto& [tensor, host, kind] = operand;
    if (kind == Use::write && host.storage().data() != tensor.storage().data()) {
      const Tensor grown = on_device(host, device());
      dispatch::rebind(tensor, grown.storage(), TensorType::of(grown));
    } else if (kind == Use::write) {
      dispatch::rebind(tensor, tensor.storage(), TensorType::of(host));
    }
    use(tensor, current_stream(device()), kind, name());
  }

  [[nodiscard]] Tensor take(const Tensor& result) const {
    if (!result.defined()) return result;
    for (const Operand& operand : operands_) {
      if (result.is_same(operand.host)) return operand.tensor;
    }
    Tensor tensor = on_device(result, device());
    use(tensor, current_stream(device()), Use::write, name());
    return tensor;
  }

  const Operator& op_;
  Stack& stack_;
  std::vector<Operand> operands_;
};

// As a graph has it: an address, whatever lives there by the time of a replay.
Tensor address_of(const Tensor& tensor) {
  if (!tensor.defined()) return tensor;
  if (!is_simulated(tensor)) return dispatch::is_wrapped_number(tensor) ? tensor : tensor.clone();
  const c10::Storage storage(c10::Storage::use_byte_size_t(), tensor.storage().nbytes(),
                             c10::DataPtr(tensor.storage().mutable_data(), tensor.device()));
  return dispatch::tensor_over(storage, TensorType::of(tensor));
}

Stack with_each_tensor(Stack stack, c10::function_ref<Tensor(const Tensor&)> replace) {
  for (c10::IValue& value : stack) value = graph::map_tensors(value, replace);
  return stack;
}

// It runs on zeros elsewhere, for the shapes of its results.
void capture_call(const Operator& op, Stack& stack) {
  TORCH_CHECK(!dispatch::is_random(op, stack), op.schema().name(), " would always draw the same");
  const Stack operands = with_each_tensor(stack, address_of);
  std::vector<std::pair<Tensor, Tensor>> stand_ins;
  Stack trial;
  outside_capture([&] {
    trial = with_each_tensor(stack, [&](const Tensor& each) {
      if (!is_simulated(each)) return each;
      const Tensor zeros = dispatch::allocate(TensorType::of(each));
      dispatch::bytes_of(on_host(zeros)).zero_();
      return stand_ins.emplace_back(zeros, each).first;
    });
    HostCall(op, trial).run();
  });
  graph::Tensors targets;
  stack = with_each_tensor(trial, [&](const Tensor& result) {
    const auto own = std::ranges::find_if(
        stand_ins, [&](const auto& each) { return each.first.is_same(result); });
    if (!result.defined()) return result;
    const Tensor made =
        own != stand_ins.end() ? own->second : dispatch::allocate(TensorType::of(result));
    targets.push_back(address_of(made));
    return made;
  });
  TORCH_CHECK(!targets.empty(), op.schema().name(), " gives the host a result during a capture");
  add_to_graph([op, operands, targets] {
    Stack results = operands;
    HostCall(op, results).run();
    auto target = targets.begin();
    with_each_tensor(results, [&](const Tensor& result) {
      if (result.defined())
        dispatch::bytes_of(on_host(*target++)).copy_(dispatch::bytes_of(on_host(result)).clone());
      return result;
    });
  });
}

void fall_back(const Operator& op, Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  TORCH_CHECK(!schema.name().ends_with("_for_cpu"), schema.name(),
              " was chosen for another device");
  const bool is_view = !schema.is_mutable() && schema.returns().size() == 1 &&
                       schema.returns()[0].alias_info() != nullptr;
  if (is_view || schema.name() == "aten::set_") {
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
    return;
  }
  const dispatch::Bypass bypass;
  if (is_capturing()) {
    capture_call(op, *stack);
    return;
  }
  note_operator();
  HostCall(op, *stack).run();
}

Tensor empty(c10::IntArrayRef sizes, std::optional<c10::ScalarType> dtype,
             std::optional<c10::Layout> /*layout*/, std::optional<c10::Device> device,
             std::optional<bool> /*pinned*/, std::optional<c10::MemoryFormat> format) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(sizes, allocator(), kKeys, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                     std::optional<c10::ScalarType> dtype, std::optional<c10::Layout> /*layout*/,
                     std::optional<c10::Device> device, std::optional<bool> /*pinned*/) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(sizes, strides, allocator(), kKeys,
                                           c10::dtype_or_default(dtype));
}

// As CUDA's: between two devices it runs on the source's current stream, and the destination's
// waits for it and is waited for. With the CPU, the host waits unless it is told not to.
Tensor copy_from(const Tensor& source, const Tensor& target, bool non_blocking) {
  const dispatch::Bypass bypass;
  if (is_capturing()) {
    TORCH_CHECK(source.device() == target.device(), "a copy leaves the device during a capture");
    add_to_graph(
        [from = address_of(source), to = address_of(target)] { on_host(to).copy_(on_host(from)); });
    return target;
  }
  const c10::Stream stream = current_stream((is_simulated(source) ? source : target).device());
  const c10::Stream other = is_simulated(target) ? current_stream(target.device()) : stream;
  TORCH_CHECK(!non_blocking || !target.is_cpu(), "the host would read a copy that is under way");
  comm::wait_stream(stream, other);
  on_host(target).copy_(on_host(source));
  use(source, stream, Use::read, "copy");
  use(target, stream, Use::write, "copy");
  comm::wait_stream(other, stream);
  if (!non_blocking && (source.is_cpu() || target.is_cpu())) stream.synchronize();
  if (source.device() != target.device() && stream.id() != 0 && other.id() != 0) note_side_copy();
  return target;
}

// The CPU's kernel would draw from the CPU's generator.
std::tuple<Tensor, Tensor> dropout(const Tensor& input, double p, std::optional<bool> /*train*/) {
  const Tensor mask = at::empty_like(input, c10::kBool).bernoulli_(1 - p);
  return {input.mul(mask).div(1 - p), mask};
}

bool can_swap_data(const Tensor& /*self*/, const Tensor& /*from*/) { return true; }

}  // namespace

void register_operators() {
  const auto boxed = [] { return torch::CppFunction::makeFromBoxedFunction<&fall_back>(); };
  const auto library = [](const char* scope) {
    return new torch::Library(torch::Library::IMPL, scope, c10::DispatchKey::PrivateUse1, __FILE__,
                              __LINE__);
  };
  static torch::Library* const all = library("_");
  all->fallback(boxed());
  static torch::Library* const aten = library("aten");
  aten->impl("empty.memory_format", &empty);
  aten->impl("empty_strided", &empty_strided);
  aten->impl("_copy_from", &copy_from);
  aten->impl("native_dropout", &dropout);
  aten->impl("_has_compatible_shallow_copy_type", &can_swap_data);
  // Their kernels for all backends would outrank the fallback.
  for (const char* name :
       {"convolution", "convolution_backward", "native_layer_norm", "mse_loss"}) {
    aten->impl(name, boxed());
  }
}

}  // namespace headrace::simulator
