// Random operators get their numbers from a seed, so that thread timing cannot change them.
#pragma once

#include <ATen/core/Generator.h>

#include <cstdint>
#include <mutex>
#include <optional>
#include <unordered_map>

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

}  // namespace headrace::dispatch
