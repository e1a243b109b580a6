#include "headrace/pipeline/batch.h"

#include <unordered_set>

#include "headrace/dispatch/autograd.h"
#include "headrace/dispatch/random.h"
#include "headrace/pipeline/distributed/buckets.h"
#include "headrace/pipeline/distributed/link.h"
#include "headrace/pipeline/distributed/records.h"
#include "headrace/pipeline/distributed/stand_in.h"
#include "headrace/pipeline/draws.h"
#include "headrace/pipeline/interruption.h"

namespace headrace::pipeline {
namespace {

graph::Tensors differentiate_batch(Batch& batch, const graph::Tensors& inputs,
                                   const graph::Tensors& cotangents) {
  const auto lock = batch.site().lock();
  return batch.streams().run(cotangents, [&] {
    Gradients gradients(batch.site().gradient_buffers);
    batch.backward(cotangents, gradients);
    graph::Tensors results;
    results.reserve(inputs.size());
    for (const at::Tensor& input : inputs) results.push_back(gradients.take(input));
    return results;
  });
}

}  // namespace

void Batch::consume_seed() const {
  const bool is_guest = site_->coordinator && site_->coordinator->is_guest();
  if (!is_random() || is_guest) return;
  const auto turn = dispatch::lock_generator();  // or another thread's trace might take it back
  dispatch::draw(dispatch::default_generator());
}

dispatch::Seeding Batch::seeding(uint64_t seed) const {
  std::vector<int64_t> rows;
  rows.reserve(chunks_.size());
  for (const Chunk& chunk : chunks_) rows.push_back(chunk.rows);
  return dispatch::Seeding(chunks_[0].seed, divide_draws(rows, seed));
}

void Batch::run_rows(const Rows& rows) {
  if (std::ssize(rows.tasks) > rows.schedule.microbatches()) {
    const Schedule longer = repeated(rows.schedule, static_cast<int>(rows.tasks.size()));
    run_rows({longer, rows.tasks, rows.passes, rows.buckets, rows.facts, rows.attach_thread,
              rows.runs_only_aten});
    return;
  }
  Coordinator* coordinator = site_->coordinator.get();
  const std::vector<schedule::Program>& programs =
      site_->programs.of(rows.schedule, rows.tasks, rows.passes, rows.buckets != nullptr);
  if (coordinator != nullptr) sync({.topic = "running", .facts = rows.facts});
  if (coordinator != nullptr && rows.buckets != nullptr) coordinator->connect_replicas();
  Interruption interruption(coordinator);
  Oversight oversight = interruption.oversight();
  oversight.all_reduce = [&] { rows.buckets->finish(); };
  const auto meanwhile = [&] { interruption.poll(); };
  try {
    if (coordinator != nullptr) {
      run_own_row(rows, programs[coordinator->rank()], oversight, meanwhile);
    } else {
      const auto job = [&](comm::Transport& self) {
        run_row(rows, self.rank(),
                [&] { return run_program(self, programs[self.rank()], rows.tasks, oversight); });
      };
      site_->run(streams_, job, meanwhile);
    }
  } catch (const RankError&) {
    interruption.rethrow();
    if (coordinator != nullptr) coordinator->hear_failure();
    throw;
  }
  interruption.rethrow();
}

void Batch::run_row(const Rows& rows, int rank,
                    c10::function_ref<std::vector<schedule::Interval>()> run) {
  const auto attached = rows.attach_thread ? rows.attach_thread() : nullptr;
  std::vector<schedule::Interval> intervals = run();
  // A step's timeline has an interval for each action.
  if (rows.passes != Passes::backward) timeline_.ranks[rank].intervals = std::move(intervals);
}

void Batch::run_own_row(const Rows& rows, const schedule::Program& program,
                        const Oversight& oversight, const std::function<void()>& meanwhile) {
  Coordinator& coordinator = *site_->coordinator;
  coordinator.begin_run();
  const double start = seconds_now();
  const bool runs_here = rows.runs_only_aten && streams_.empty();
  const auto job = [&](const comm::Transport& /*thread*/) {
    run_row(rows, coordinator.rank(), [&] {
      return run_program(coordinator.pipeline_peers(), program, rows.tasks,
                         runs_here ? for_stand_in(oversight, meanwhile) : oversight);
    });
  };
  runs_here ? stand_in(job, meanwhile) : site_->run(streams_, job, meanwhile);
  // Machines have no clock in common, but they have all just left one sync point.
  for (schedule::Interval& interval : timeline_.ranks[coordinator.rank()].intervals) {
    if (rows.passes == Passes::backward) break;
    interval = {.start = interval.start - start, .end = interval.end - start};
  }
}

void Batch::sync(Coordinator::SyncPoint point) {
  Coordinator& coordinator = *site_->coordinator;
  if (!peak_bytes_.empty())
    point.to_pipeline = {{.text = std::to_string(peak_bytes_[coordinator.rank()])}};
  const Messages heard = coordinator.sync(std::move(point)).pipeline;
  for (size_t rank = 0; rank < peak_bytes_.size(); ++rank)
    peak_bytes_[rank] = std::stoll(heard[rank].text);
}

Messages Batch::compare_notes(comm::Message own) {
  using Notes = std::pair<std::vector<schedule::Interval>, std::string>;
  Coordinator& coordinator = *site_->coordinator;
  own.text = encode(Notes(timeline_.ranks[coordinator.rank()].intervals, std::move(own.text)));
  Messages gathered =
      coordinator.sync_pipeline({.topic = "sharing results", .to_pipeline = {std::move(own)}});
  for (int rank = 0; rank < coordinator.ranks(); ++rank) {
    std::tie(timeline_.ranks[rank].intervals, gathered[rank].text) =
        decode<Notes>(gathered[rank].text);
  }
  return gathered;
}

Loss Batch::loss_of(std::vector<LossShare> shares, double divisor) const {
  graph::Tensors each;
  each.reserve(shares.size());
  for (const LossShare& share : shares) each.push_back(share.value);
  if (site_->replicas() > 1) {
    comm::Message own{.text = encode(shares)};
    for (const LossShare& share : std::exchange(shares, {})) own.tensors.push_back(share.value);
    for (const comm::Message& message :
         site_->coordinator->sync({.topic = "sharing losses", .to_replicas = std::move(own)})
             .replicas) {
      auto value = message.tensors.begin();
      for (LossShare& share : decode<std::vector<LossShare>>(message.text)) {
        shares.emplace_back(std::move(share)).value = *value++;
      }
    }
  }
  Loss loss = combine(shares, reduction(), divisor);
  loss.each = std::move(each);
  return loss;
}

void make_differentiable(const std::shared_ptr<Batch>& batch, const Gathered& gathered) {
  graph::Tensors differentiable;
  for (const Outputs& outputs : gathered.microbatches) {
    for (const Output& output : outputs.tensors) {
      if (output.requires_grad) differentiable.push_back(output.tensor);
    }
  }
  if (differentiable.empty()) return;
  graph::Tensors inputs = batch->differentiable_inputs();
  std::unordered_set<const void*> seen;
  std::erase_if(inputs, [&](const at::Tensor& input) {
    return input.is_inference() || !seen.insert(input.unsafeGetTensorImpl()).second;
  });
  dispatch::attach_backward("PipelineBackward", inputs, differentiable,
                            [batch, inputs](const graph::Tensors& cotangents) {
                              return differentiate_batch(*batch, inputs, cotangents);
                            });
}

graph::Tensors weights_of(const graph::Subject& subject) {
  graph::Tensors weights;
  for (const graph::NamedTensor& entry : subject.state) {
    if (entry.tensor.requires_grad() && entry.tensor.is_leaf()) weights.push_back(entry.tensor);
  }
  return weights;
}

}  // namespace headrace::pipeline
