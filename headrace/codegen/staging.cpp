// Sorts a loop's instructions by how often they change and by the reductions that they wait for.
#include "headrace/codegen/staging.h"

#include <algorithm>
#include <utility>

#include "headrace/base/error.h"
#include "headrace/codegen/loop.h"

namespace headrace::codegen {
namespace {

/// How often a value changes.
enum class Scope : std::uint8_t { launch, row, element };

struct Timing {
  Scope scope = Scope::launch;
  size_t pass = 0;  // the first in which it can be known
};

std::vector<Timing> timings_of(const Loop& loop) {
  std::vector<Timing> timings;
  for (const Instruction& instruction : loop.body) {
    Timing timing;
    if (instruction.opcode == Opcode::load) {
      const bool is_broadcast = loop.inputs[instruction.a].access == Access::broadcast;
      timing.scope = is_broadcast ? Scope::row : Scope::element;
    }
    for (const int argument : arguments_of(instruction)) {
      timing.scope = std::max(timing.scope, timings[argument].scope);
      timing.pass = std::max(timing.pass, timings[argument].pass);
    }
    if (is_reduction(instruction.opcode)) timing = {.scope = Scope::row, .pass = timing.pass + 1};
    timings.push_back(timing);
  }
  return timings;
}

class Stager {
 public:
  Stager(const Loop& loop, bool keeps_costly)
      : loop_(&loop),
        keeps_costly_(keeps_costly),
        timings_(timings_of(loop)),
        was_computed_(loop.body.size()) {}

  Staging run() && {
    staging_.passes.resize(count_passes());
    for (int value = 0; std::cmp_less(value, loop_->body.size()); ++value) place(value);
    for (Pass& pass : staging_.passes) add_element_values(pass);
    return std::move(staging_);
  }

 private:
  [[nodiscard]] size_t count_passes() const {
    size_t count = 1;
    for (const Timing& timing : timings_) count = std::max(count, timing.pass);
    for (const Output& output : loop_->outputs) {
      const Timing& timing = timings_[output.value];
      if (output.access != Access::broadcast) {
        count = std::max(count, timing.pass + 1);
      } else if (timing.scope == Scope::element) {
        fail<ArgumentError>("load_kernels: instruction ", output.value,
                            " is stored once per row, but varies along it. Reduce it first.");
      }
    }
    return count;
  }

  void place(int value) {
    const auto [scope, pass] = timings_[value];
    if (is_reduction(loop_->body[value].opcode)) {
      staging_.passes[pass - 1].reductions.push_back(value);
    } else if (scope == Scope::launch) {
      staging_.launch_values.push_back(value);
    } else if (scope == Scope::row) {
      (pass < staging_.passes.size() ? staging_.passes[pass].row_values : staging_.last_row_values)
          .push_back(value);
    }
  }

  void add_element_values(Pass& pass) {
    std::vector<bool> needed(loop_->body.size());
    for (const int value : pass.reductions) needed[loop_->body[value].a] = true;
    if (&pass == &staging_.passes.back()) {
      for (const Output& output : loop_->outputs) needed[output.value] = true;
    }
    for (int value = static_cast<int>(needed.size()) - 1; value >= 0; --value) {
      if (!needed[value] || timings_[value].scope != Scope::element) continue;
      const Instruction& instruction = loop_->body[value];
      if (keeps_costly_ && was_computed_[value] && is_costly(instruction.opcode)) {
        pass.recalled.push_back(value);
        if (std::ranges::count(staging_.kept, value) == 0) staging_.kept.push_back(value);
        continue;
      }
      was_computed_[value] = true;
      (instruction.opcode == Opcode::load ? pass.loads : pass.element_values).push_back(value);
      for (const int argument : arguments_of(instruction)) needed[argument] = true;
    }
    std::ranges::reverse(pass.loads);
    std::ranges::reverse(pass.element_values);
  }

  const Loop* loop_;
  bool keeps_costly_;
  std::vector<Timing> timings_;
  std::vector<bool> was_computed_;
  Staging staging_;
};

}  // namespace

Staging stage(const Loop& loop, bool keeps_costly) { return Stager(loop, keeps_costly).run(); }

std::int64_t scratch_bytes(const Loop& loop, std::span<const std::int64_t> sizes) {
  constexpr std::int64_t kMostLanes = 16;
  std::int64_t bytes = 0;
  for (const int value : stage(loop).kept) bytes += bytes_of(loop.body[value].type);
  for (int d = loop.depth - loop.row_depth; d < loop.depth - 1; ++d) bytes *= sizes[d];
  return bytes * ((sizes.back() + kMostLanes - 1) / kMostLanes * kMostLanes);
}

}  // namespace headrace::codegen
