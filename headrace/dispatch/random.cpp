#include "headrace/dispatch/random.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>

#include <mutex>
#include <utility>

namespace headrace::dispatch {
namespace {

at::Generator new_generator(c10::Device device, uint64_t seed) {
  if (device.is_cpu()) return at::detail::createCPUGenerator(seed);
  at::Generator generator = at::globalContext()
                                .getAcceleratorHooksInterface(device.type())
                                .getNewGenerator(device.index());
  generator.set_current_seed(seed);
  return generator;
}

}  // namespace

bool is_random(const Operator& op, const Stack& arguments) {
  const auto& formals = op.schema().arguments();
  bool random = op.hasTag(at::Tag::nondeterministic_seeded);
  for (size_t i = 0; i < formals.size(); ++i) {
    const std::string& name = formals[i].name();
    const c10::IValue& value = arguments[i];
    if (name == "dropout_p" && value.isDouble() && value.toDouble() == 0) return false;
    if (name == "train" && value.isBool() && !value.toBool()) return false;
    random = random || name == "generator";
  }
  return random;
}

uint64_t mix_seed(uint64_t seed, uint64_t value) {
  return c10::twang_mix64(c10::twang_mix64(seed) + value);
}

void call_seeded(const Operator& op, Stack& stack, c10::Device device, uint64_t seed) {
  if (const std::optional<int> index = op.schema().argumentIndexWithName("generator")) {
    stack[*index] = new_generator(device, seed);
    op.callBoxed(stack);
    return;
  }
  static std::mutex swapping;
  const std::scoped_lock lock(swapping);
  at::Generator generator = at::globalContext().defaultGenerator(device);
  const GeneratorRewind rewind(generator);
  {
    const std::scoped_lock generator_lock(generator.mutex());
    generator.set_current_seed(seed);
  }
  op.callBoxed(stack);
}

at::Generator default_generator() { return at::detail::getDefaultCPUGenerator(); }

at::Generator copy_of(at::Generator generator) {
  const std::scoped_lock lock(generator.mutex());
  return generator.clone();
}

uint64_t draw(at::Generator generator) {
  const std::scoped_lock lock(generator.mutex());
  return generator.get<at::CPUGeneratorImpl>()->random64();
}

GeneratorRewind::GeneratorRewind(at::Generator generator) : generator_(std::move(generator)) {
  const Bypass bypass;
  const std::scoped_lock lock(generator_.mutex());
  state_ = generator_.get_state();
}

GeneratorRewind::~GeneratorRewind() {
  const Bypass bypass;
  const std::scoped_lock lock(generator_.mutex());
  generator_.set_state(state_);
}

}  // namespace headrace::dispatch
