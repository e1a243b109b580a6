// When one micro-batch's buffers in a stage come and go, for a memory plan to place them.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "headrace/compile/step.h"

namespace headrace::compile {

/// A buffer serves one value, and then each that overwrites it.
struct Lifetimes {
  struct Buffer {
    int64_t bytes = 0;
    Home home = Home::planned;
    bool is_received = false;
  };
  struct Event {
    int buffer = 0;
    bool frees = false;  // or else it allocates
  };

  std::vector<Buffer> buffers;
  std::array<std::vector<Event>, 3> events;  // by pass. None frees a result.
  std::vector<int> buffer_of;                // by value, and -1 for one that is not the stage's own
};

/// Give it each pass's parts in the order in which they happen.
class LifetimeRecorder {
 public:
  explicit LifetimeRecorder(const graph::Graph& graph);

  void begin_pass(std::span<const graph::ValueId> received);
  /// Puts first, among each result's donors, the one that the plan counts on.
  void run(Step& step);
  void end_pass(std::span<const graph::ValueId> sent, std::span<const graph::ValueId> results,
                std::span<const graph::ValueId> frees);

  [[nodiscard]] Lifetimes finish() && { return std::move(lifetimes_); }

 private:
  enum class Owner : std::uint8_t { stage, also_receiver, caller, next_value };

  int allocate(Lifetimes::Buffer buffer);
  void free(std::span<const graph::ValueId> values);
  bool take_over(const Step& step, graph::ValueId value, std::vector<graph::ValueId>& donors);

  const graph::Graph& graph_;
  Lifetimes lifetimes_;
  std::vector<Owner> owners_;  // of each value's buffer
  size_t pass_ = 0;
};

}  // namespace headrace::compile
