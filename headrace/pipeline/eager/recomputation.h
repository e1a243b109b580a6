// What a checkpointed eager stage keeps in place of its activations.
#pragma once

#include <cstdint>
#include <span>

#include "headrace/graph/graph.h"
#include "headrace/pipeline/eager/buffers.h"
#include "headrace/runtime/loop.h"

namespace headrace::pipeline {

/// Which run of an eager stage's layers this thread is in.
enum class Run : std::uint8_t { plain, checkpointing, recomputing };

Run current_run();

class RunGuard {
 public:
  explicit RunGuard(Run run);
  RunGuard(const RunGuard&) = delete;
  RunGuard& operator=(const RunGuard&) = delete;
  ~RunGuard();

 private:
  Run outer_;
};

/// Of all that a run of the layers takes from outside tensors: its operators, their numbers and
/// settings, and the tensors that it makes of Python's data.
class RunDigest {
 public:
  void add_call(const graph::Operator& op, const graph::Stack& arguments);
  bool operator==(const RunDigest&) const = default;
  /// Whether the same operators were differentiated, but with other numbers.
  [[nodiscard]] bool changes_gradients(const RunDigest& other) const {
    return differentiated_ == other.differentiated_ && their_numbers_ != other.their_numbers_;
  }

 private:
  uint64_t value_ = 0;
  uint64_t differentiated_ = 0;
  uint64_t their_numbers_ = 0;
};

class Recomputation {
 public:
  /// Before the first run, which may write to its inputs and buffers.
  Recomputation(const runtime::Messages& inputs, std::span<const detail::Layer> layers);

  void note_outputs(const detail::Tensors& outputs, RunDigest digest);

  /// Puts the buffers back to where the first run found them, and returns where they were.
  [[nodiscard]] BufferSnapshot rewind_buffers() const;
  /// For a run that is the last unless `again`.
  runtime::Messages take_inputs(bool again);
  /// Throws `Error` unless they are the first run's: to the bit, or after the same calls to the
  /// rounding of kernels that sum in an order that varies.
  void check_outputs(const detail::Tensors& outputs, RunDigest digest, int stage) const;

 private:
  runtime::Messages inputs_;
  BufferSnapshot buffers_;
  detail::Tensors samples_;
  detail::Tensors checksums_;
  RunDigest digest_;
};

}  // namespace headrace::pipeline
