// Random operators get their numbers from a seed, so that thread timing cannot change them.
#pragma once

#include <ATen/core/Generator.h>

#include <cstdint>
#include <functional>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <utility>
#include <vector>

#include "headrace/dispatch/interceptor.h"

namespace headrace::dispatch {

/// False for dropout and attention that are told to drop nothing.
bool is_random(const Operator& op, const Stack& arguments);

uint64_t mix_seed(uint64_t seed, uint64_t value);

/// For the device on which an operator with these arguments runs.
at::Generator new_generator(const Stack& arguments, uint64_t seed);

/// Has `proceed` call the operator. Leaves the default generators as they were.
void run_seeded(const Operator& op, Stack& stack, uint64_t seed, Proceed proceed);

void call_seeded(const Operator& op, Stack& stack, uint64_t seed);

/// While it is held, no operator that is seeded by these uses a default generator.
[[nodiscard]] std::unique_lock<std::mutex> lock_seeding();

/// What the default generator was last seeded with.
uint64_t default_seed();

/// The one that `torch.manual_seed` sets for the CPU.
at::Generator default_generator();

at::Generator copy_of(at::Generator generator);

/// The generator's next number.
uint64_t draw(at::Generator generator);

/// The default generator's next number, which it leaves to be drawn.
uint64_t next_seed();

/// Held by whoever will put the default generator back to an earlier state, so that such threads
/// take turns. A model's code may wait for another thread, so the wait for it is bounded.
[[nodiscard]] std::unique_lock<std::recursive_timed_mutex> lock_generator();

/// Numbers the random operators of one forward and backward pass. Each draws once from the default
/// generator, so that a model which rewinds it, as torch.utils.checkpoint does, gets the same
/// stream. Other threads may draw meanwhile.
class RandomStreams {
 public:
  RandomStreams();
  RandomStreams(const RandomStreams&) = delete;
  RandomStreams& operator=(const RandomStreams&) = delete;
  /// Puts the generator back, unless the model has seeded it or another thread would then draw the
  /// same numbers again.
  ~RandomStreams();

  /// Nothing if the model brings a generator or a seed of its own.
  std::optional<uint64_t> next(const Stack& arguments);

 private:
  bool catch_up(uint64_t drawn);

  std::unique_lock<std::recursive_timed_mutex> turn_ = lock_generator();
  at::Generator start_;
  at::Generator expected_;
  bool is_seeded_ = false;
  bool is_shared_ = false;                          // another thread has drawn
  std::unordered_map<uint64_t, uint64_t> streams_;  // by the number drawn for each
};

/// Puts a generator back to where it stood.
class GeneratorRewind {
 public:
  explicit GeneratorRewind(at::Generator generator);
  GeneratorRewind(const GeneratorRewind&) = delete;
  GeneratorRewind& operator=(const GeneratorRewind&) = delete;
  ~GeneratorRewind();

 private:
  at::Generator generator_;
  at::Tensor state_;
};

// Gives operators that run eagerly the random numbers that a capture of them would get.

/// Each random operator takes the next stream of one seed.
///
/// torch.utils.checkpoint repeats operators in the backward pass, after it has rewound the default
/// generator. So an operator that may be repeated draws a token from that generator, and in the
/// backward pass the first of our tokens that the generator yields says which stream is meant.
class Seeding : public Observer {
 public:
  /// Calls the operator on other arguments, with the same stream of another seed.
  using Redraw = c10::function_ref<void(Stack&, uint64_t seed)>;
  /// May draw an operator's numbers in parts, and then returns true with its results on the stack.
  using Divide = std::function<bool(const Operator&, Stack&, uint64_t stream, Redraw)>;

  explicit Seeding(uint64_t seed, Divide divide = {}) : seed_(seed), divide_(std::move(divide)) {}

  /// Starts a forward pass at that stream. A second one repeats the numbers of the first.
  void begin_forward(uint64_t stream);
  void begin_backward(uint64_t stream);

  /// Leaves the operators inside ATen's own kernels unobserved.
  void observe(const Operator& op, Stack& stack, Proceed proceed) override;

  [[nodiscard]] uint64_t next_stream() const { return next_; }
  /// If so, no other thread may use the default generator during the backward pass.
  [[nodiscard]] bool may_rewind() const { return !tokens_.empty(); }

 private:
  void run_random(const Operator& op, Stack& stack, Proceed proceed);
  void repeat_own_generator(c10::IValue& generator);
  uint64_t forward_stream(const Operator& op);
  uint64_t backward_stream(const Operator& op);

  uint64_t seed_;
  Divide divide_;
  std::optional<uint64_t> part_seed_;  // for the operator that is called next
  uint64_t next_ = 0;
  uint64_t default_seed_ = 0;
  bool backward_ = false;
  bool has_backward_ = false;
  std::unordered_map<uint64_t, uint64_t> tokens_;  // to streams
  at::Generator inner_;                            // for the operators inside the running one
  std::vector<at::Generator> own_generators_;      // the model's, as each use first found it
  size_t own_uses_ = 0;
};

}  // namespace headrace::dispatch
