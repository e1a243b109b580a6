#include "headrace/pipeline/eager/clocked.h"

#include <condition_variable>
#include <numeric>
#include <utility>

#include "headrace/dispatch/random.h"
#include "headrace/pipeline/eager/batch.h"

namespace headrace::pipeline {
namespace {

// Ends the tasks of later ticks. The failure itself would gain a line of context from each of them.
struct Cancelled : std::exception {};

class Clock {
 public:
  Clock(int microbatches, int stages) : unfinished_(microbatches + stages - 1) {
    for (int i = 0; i < microbatches; ++i) {
      for (int stage = 0; stage < stages; ++stage) ++unfinished_[i + stage];
    }
  }

  void run(int tick, dispatch::Proceed proceed) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock,
                  [&] { return tick == 0 || unfinished_[tick - 1] == 0 || failed_before(tick); });
    if (failed_before(tick)) throw Cancelled();
    lock.unlock();
    try {
      proceed();
    } catch (...) {
      finish(tick, std::current_exception());
      throw;
    }
    finish(tick, nullptr);
  }

  // Once the ranks have stopped.
  [[noreturn]] void throw_failure() const { std::rethrow_exception(error_); }

 private:
  [[nodiscard]] bool failed_before(int tick) const { return error_ && failed_tick_ < tick; }

  void finish(int tick, std::exception_ptr error) {
    const std::scoped_lock lock(mutex_);
    --unfinished_[tick];
    if (error && !error_) {
      error_ = std::move(error);
      failed_tick_ = tick;
    }
    changed_.notify_all();
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<int> unfinished_;  // by tick
  std::exception_ptr error_;
  int failed_tick_ = 0;
};

EagerLayout clocked_layout(int microbatches, int stages) {
  std::vector<std::vector<Action>> rows(stages);
  for (int stage = 0; stage < stages; ++stage) {
    for (int i = 0; i < microbatches; ++i) rows[stage].push_back({stage, Pass::forward, i});
    for (int i = microbatches - 1; i >= 0; --i) rows[stage].push_back({stage, Pass::backward, i});
  }
  std::vector<size_t> bounds(stages + 1);
  std::iota(bounds.begin(), bounds.end(), 0);
  return {.bounds = std::move(bounds), .plan = {.schedule = Schedule(std::move(rows), "clocked")}};
}

Gathered forward_in_ticks(EagerBatch& batch, int microbatches, int stages) {
  const auto clock = std::make_shared<Clock>(microbatches, stages);
  batch.set_pace([clock](int microbatch, int stage, dispatch::Proceed proceed) {
    clock->run(microbatch + stage, proceed);
  });
  try {
    return batch.forward_apart();
  } catch (const Cancelled&) {
    clock->throw_failure();
  }
}

}  // namespace

ClockedPipeline::ClockedPipeline(const PipelineOptions& options)
    : settings_(std::make_shared<const Settings>(options)),
      executor_(std::make_shared<runtime::Executor>(settings_->executor_options())) {}

std::vector<detail::Value> ClockedPipeline::forward(
    detail::Chain chain, detail::Tensors weights, const std::vector<detail::Tensors>& microbatches,
    bool may_recompute) {
  const auto lock = executor_->lock();
  const auto count = static_cast<int>(microbatches.size());
  const int stages = settings_->ranks;
  if (count == 0 || std::ssize(chain.layers) != stages) {
    fail<ArgumentError>("Pipe: it was made for ", counted(stages, "partition"), " and is given ",
                        chain.layers.size(), ", with ", counted(count, "micro-batch"),
                        ". Make a new one.");
  }
  std::vector<Chunk> chunks;
  chunks.reserve(count);
  for (const detail::Tensors& tensors : microbatches)
    chunks.push_back({.rows = 1, .views = tensors});
  assign_seeds(chunks, dispatch::next_seed());
  const auto batch = std::make_shared<EagerBatch>(
      executor_, settings_, std::make_shared<const EagerLayout>(clocked_layout(count, stages)),
      std::move(chain), std::move(weights), std::move(chunks));
  if (!may_recompute) batch->forbid_recomputation();
  const Gathered gathered = forward_in_ticks(*batch, count, stages);
  batch->consume_seed();
  batch->commit();
  make_differentiable(batch, gathered);
  std::vector<detail::Value> values;
  for (const Outputs& outputs : gathered.microbatches) {
    detail::Value& value = values.emplace_back(detail::Value{.structure = outputs.structure});
    for (const Output& output : outputs.tensors) value.tensors.push_back(output.tensor);
  }
  return values;
}

}  // namespace headrace::pipeline
