#include "headrace/dispatch/random.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/ops/empty_like.h>
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <chrono>
#include <mutex>
#include <utility>

#include "headrace/base/error.h"
#include "headrace/dispatch/modes.h"

namespace headrace::dispatch {
namespace {

c10::Device device_of(const Stack& arguments) {
  c10::Device device = c10::kCPU;
  for (const c10::IValue& argument : arguments) {
    if (argument.isDevice()) return argument.toDevice();
    if (argument.isTensor() && argument.toTensor().defined() && !argument.toTensor().is_cpu()) {
      device = argument.toTensor().device();
    }
  }
  return device;
}

// An accelerator's own dropout draws inside its kernel, in an order that no other operator has.
// Drawing the mask apart gives the numbers that a dropout gets when it is fused.
bool drop_out_by_mask(const Operator& op, Stack& stack, uint64_t seed) {
  if (op.schema().name() != "aten::native_dropout" || op.schema().is_mutable()) return false;
  const at::Tensor input = stack[0].toTensor();
  const double kept = 1 - stack[1].toDouble();
  if (input.is_cpu() || !input.is_floating_point() || kept == 0) return false;
  const Unobserved unobserved;
  const at::Tensor mask =
      at::empty_like(input, c10::kBool).bernoulli_(kept, new_generator(stack, seed));
  stack = {input.mul(mask).mul(1 / kept), mask};
  return true;
}

void restore(at::Generator generator, const at::Generator& earlier) {
  const Bypass bypass;
  const std::scoped_lock lock(generator.mutex());
  generator.set_state(earlier.get_state());
}

std::mutex swapping;  // held while a default generator has an operator's seed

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

at::Generator new_generator(const Stack& arguments, uint64_t seed) {
  const c10::Device device = device_of(arguments);
  if (device.is_cpu() || device.is_meta()) return at::detail::createCPUGenerator(seed);
  at::Generator generator = at::globalContext()
                                .getAcceleratorHooksInterface(device.type())
                                .getNewGenerator(device.index());
  generator.set_current_seed(seed);
  return generator;
}

void run_seeded(const Operator& op, Stack& stack, uint64_t seed, Proceed proceed) {
  if (drop_out_by_mask(op, stack, seed)) return;
  if (const std::optional<int> index = op.schema().argumentIndexWithName("generator")) {
    stack[*index] = new_generator(stack, seed);
    proceed();
    return;
  }
  const std::scoped_lock lock(swapping);
  at::Generator generator = at::globalContext().defaultGenerator(device_of(stack));
  const GeneratorRewind rewind(generator);
  {
    const std::scoped_lock generator_lock(generator.mutex());
    generator.set_current_seed(seed);
  }
  proceed();
}

void call_seeded(const Operator& op, Stack& stack, uint64_t seed) {
  run_seeded(op, stack, seed, [&] { op.callBoxed(stack); });
}

std::unique_lock<std::mutex> lock_seeding() { return std::unique_lock(swapping); }

uint64_t default_seed() {
  const std::scoped_lock lock(swapping);
  return default_generator().current_seed();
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

uint64_t next_seed() { return draw(copy_of(default_generator())); }

std::unique_lock<std::recursive_timed_mutex> lock_generator() {
  static std::recursive_timed_mutex mutex;
  return {mutex, std::chrono::system_clock::now() + std::chrono::seconds(5)};
}

RandomStreams::RandomStreams() {
  const std::scoped_lock lock(swapping);
  start_ = copy_of(default_generator());
  expected_ = copy_of(start_);
}

RandomStreams::~RandomStreams() {
  const std::scoped_lock lock(swapping);
  if (is_seeded_) return;
  if (catch_up(draw(copy_of(default_generator()))) && (is_shared_ || streams_.empty())) return;
  restore(default_generator(), start_);
}

// Whether the number lies ahead in the same sequence, so that nobody has seeded the generator.
bool RandomStreams::catch_up(uint64_t drawn) {
  constexpr int kMostSkippedWords = 1U << 26U;
  if (default_generator().current_seed() != expected_.current_seed()) return false;
  at::Generator ahead = copy_of(expected_);
  auto* const engine = ahead.get<at::CPUGeneratorImpl>();
  uint64_t window = engine->random64();
  for (int skipped = 0; window != drawn; ++skipped) {
    if (skipped == kMostSkippedWords) return false;
    window = (window << 32U) | engine->random();
  }
  is_shared_ |= drawn != draw(std::exchange(expected_, std::move(ahead)));
  return true;
}

std::optional<uint64_t> RandomStreams::next(const Stack& arguments) {
  if (std::ranges::any_of(arguments, &c10::IValue::isGenerator)) return std::nullopt;
  const std::scoped_lock lock(swapping);
  const at::Generator before = copy_of(default_generator());
  const uint64_t drawn = draw(default_generator());
  if (streams_.contains(drawn) || catch_up(drawn))
    return streams_.try_emplace(drawn, streams_.size()).first->second;
  is_seeded_ = true;
  restore(default_generator(), before);
  return std::nullopt;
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

namespace {

// That other ranks may have drawn between a checkpoint's start and its random operator.
constexpr int kMostForeignTokens = 65'536;

void proceed_unobserved(Proceed proceed) {
  const Unobserved unobserved;
  proceed();
}

}  // namespace

void Seeding::begin_forward(uint64_t stream) {
  next_ = stream;
  default_seed_ = default_seed();
  backward_ = false;
  has_backward_ = c10::GradMode::is_enabled();
  tokens_.clear();
  own_uses_ = 0;
}

void Seeding::begin_backward(uint64_t stream) {
  next_ = stream;
  backward_ = true;
}

void Seeding::observe(const Operator& op, Stack& stack, Proceed proceed) {
  const bool has_kernel = has_own_kernel(op);
  if (has_kernel && is_random(op, stack) && !is_tracing()) {
    run_random(op, stack, proceed);
  } else if (has_kernel && is_aten(op)) {
    proceed_unobserved(proceed);
  } else {
    proceed();
  }
}

void Seeding::run_random(const Operator& op, Stack& stack, Proceed proceed) {
  const std::optional<int> slot = op.schema().argumentIndexWithName("generator");
  if (slot && stack[*slot].isGenerator()) {
    if (!backward_) repeat_own_generator(stack[*slot]);
    proceed_unobserved(proceed);
    return;
  }
  if (inner_.defined()) {
    if (slot) stack[*slot] = inner_;
    slot ? proceed_unobserved(proceed) : proceed();
    return;
  }
  if (!part_seed_) {
    const uint64_t stream = backward_ ? backward_stream(op) : forward_stream(op);
    const auto redraw = [&](Stack& part, uint64_t seed) {
      part_seed_ = mix_seed(seed, stream);
      op.callBoxed(part);
    };
    if (divide_ && divide_(op, stack, stream, redraw)) return;
    part_seed_ = mix_seed(seed_, stream);
  }
  const uint64_t seed = *std::exchange(part_seed_, std::nullopt);
  // The CPU's default generator is not swapped, since a checkpoint on another rank may be saving
  // it. ATen's kernels pass the work on to an operator that takes a generator.
  if (!slot && is_aten(op)) {
    const at::Generator generator = new_generator(stack, seed);
    if (generator.device().is_cpu()) {
      inner_ = generator;
      const auto reset = c10::make_scope_exit([this] { inner_ = {}; });
      proceed();
      return;
    }
  }
  run_seeded(op, stack, seed, [&] { proceed_unobserved(proceed); });
}

void Seeding::repeat_own_generator(c10::IValue& generator) {
  if (own_uses_ == own_generators_.size()) {
    own_generators_.push_back(copy_of(generator.toGenerator()));
  } else {
    generator = copy_of(own_generators_[own_uses_]);
  }
  ++own_uses_;
}

uint64_t Seeding::forward_stream(const Operator& op) {
  if (default_seed() != default_seed_) {
    fail("Pipeline: the model seeds the random generator before ", op.schema().name(),
         ", and the ranks share that generator. Seed it before the step, or pass the operator a ",
         "generator of its own.");
  }
  if (has_backward_ && (!c10::GradMode::is_enabled() || has_saved_tensor_hooks())) {
    tokens_[draw(default_generator())] = next_;
  }
  return next_++;
}

uint64_t Seeding::backward_stream(const Operator& op) {
  if (tokens_.empty()) return next_++;
  const at::Generator ahead = copy_of(default_generator());
  for (int draws = 1; draws <= kMostForeignTokens; ++draws) {
    const auto token = tokens_.find(draw(ahead));
    if (token == tokens_.end()) continue;
    for (int i = 0; i < draws; ++i) draw(default_generator());
    return token->second;
  }
  if (c10::GradMode::is_enabled()) {
    fail("Pipeline: the model repeats ", op.schema().name(), " in its backward pass, from another ",
         "state of the generator than the first time. Keep preserve_rng_state=True, and draw no ",
         "numbers on other threads during a step.");
  }
  return next_++;
}

}  // namespace headrace::dispatch
