#include "headrace/pipeline/eager/batch.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/ones_like.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <numeric>
#include <ranges>
#include <set>
#include <utility>

#include "headrace/dispatch/autograd.h"
#include "headrace/pipeline/eager/updates.h"
#include "headrace/pipeline/outputs.h"
#include "headrace/pipeline/verification.h"
#include "headrace/runtime/buckets.h"
#include "headrace/runtime/records.h"

namespace headrace::pipeline {
namespace {

Outputs outputs_in(const comm::Message& message, int64_t rows, bool locates_rows) {
  const auto dims = locates_rows ? row_dims_of(message, rows)
                                 : std::vector<std::optional<RowDim>>(message.tensors.size());
  const Metadata& metadata = Metadata::of(message);
  Outputs outputs{.rows = rows, .structure = metadata.structure};
  for (const Metadata::Place place : metadata.value) {
    if (!place) continue;
    const Metadata::Item& item = metadata.items[*place];
    outputs.tensors.push_back({.tensor = message.tensors[*place].variable_data(),
                               .requires_grad = item.requires_grad,
                               .rows = dims[*place]});
  }
  return outputs;
}

}  // namespace

EagerBatch::EagerBatch(std::shared_ptr<runtime::Executor> executor,
                       std::shared_ptr<const Settings> settings,
                       std::shared_ptr<const EagerLayout> layout, detail::Chain chain,
                       graph::Tensors weights, std::vector<Chunk> chunks)
    : Batch(std::move(executor), std::move(settings), std::move(chunks)),
      context_{.chain = std::move(chain), .layout = std::move(layout)},
      weights_(std::move(weights)) {
  connect_stages();
  if (coordinator() != nullptr) context_.serializer.emplace(context_.chain, coordinator()->rank());
}

EagerBatch::EagerBatch(const EagerBatch& like, Chunk chunk)
    : Batch(like, {std::move(chunk)}),
      context_{.chain = like.context_.chain,
               .layout = like.context_.layout,
               .stages = like.context_.stages,
               .replicas = like.context_.replicas,
               .forward_state = like.context_.forward_state,
               .access = like.context_.access},
      weights_(like.weights_),
      dims_(like.dims_),
      may_recompute_(false) {
  if (coordinator() != nullptr) context_.serializer.emplace(context_.chain, coordinator()->rank());
  context_.rows.emplace(context_.chain, /*allows_mixing=*/true)
      .expect_runs_of(like.context_.rows.value());
}

EagerBatch::~EagerBatch() { buffers_.restore(); }

void EagerBatch::keep_exact(Whole whole) {
  context_.checked = whole.checked.get();
  dims_ = whole.dims;
  whole_ = std::move(whole);
  context_.rows.emplace(context_.chain, /*allows_mixing=*/false);
}

void EagerBatch::compare_with(const EagerBatch* trial, std::vector<std::optional<int64_t>> dims) {
  dims_ = std::move(dims);
  context_.rows.emplace(context_.chain, /*allows_mixing=*/true);
  if (trial != nullptr) context_.rows->expect_runs_of(trial->context_.rows.value());
}

void EagerBatch::dry_run(const RowRegistry& microbatches, bool keeps_rows) {
  context_.needs_values = keeps_rows;
  context_.rows.value().expect_runs_of(microbatches);
  context_.is_dry_run = true;
  may_recompute_ = false;
  run(runtime::Passes::forward, nullptr);
  if (coordinator()) share({}, {});
}

void EagerBatch::run_trial(graph::Goal goal) {
  if (goal == graph::Goal::loss) {
    runtime::GradientBuffers buffers;
    runtime::Gradients unused(buffers);
    step(1, unused);
    return;
  }
  run(runtime::Passes::forward, nullptr);
  if (coordinator()) {
    share({}, {});
  } else if (std::ranges::any_of(all_tasks(), &EagerTask::has_user_code)) {
    context_.rows.value().has_made_up_cotangents = true;
    try {
      run_backward_on_ones({});
    } catch (const std::exception& error) {
      if (!mixing_in(error)) throw;
      context_.rows.value().forget_backward();
    }
  }
}

// With no `used_outputs`, all are.
void EagerBatch::run_backward_on_ones(const std::vector<bool>& used_outputs) {
  graph::Tensors cotangents;
  for (const at::Tensor& output : last_task(0).take_output().tensors) {
    const bool is_used = used_outputs.empty() || used_outputs.at(cotangents.size());
    const bool is_real = output.is_floating_point() || output.is_complex();
    cotangents.push_back(is_used && is_real ? at::ones_like(output) : at::Tensor());
  }
  last_task(0).set_cotangents(std::move(cotangents));
  runtime::GradientBuffers buffers;
  runtime::Gradients unused(buffers);
  run(runtime::Passes::backward, &unused);
  if (coordinator()) share({}, {});
}

bool EagerBatch::checks_forward() const {
  return context_.checked != nullptr && !context_.checked->forward;
}

void EagerBatch::check_counting(bool has_backward) const {
  if (!whole_ || context_.checked == nullptr) return;
  Checked& checked = *context_.checked;
  const RowRegistry& rows = context_.rows.value();
  // One row cannot show whether the rows are mixed.
  const bool may_count =
      elsewhere_.may_count_rows || rows.may_count_rows() || std::ranges::max(whole_->rows) == 1;
  std::vector<double> due{!checked.forward && may_count ? 1.0 : 0.0,
                          has_backward && may_count_in_backward() ? 1.0 : 0.0};
  if (whole_->owners.back() > 0 && !(checked.forward && checked.backward))
    due = coordinator()->sum_over_replicas(due);
  if (due[0] > 0) whole_->check_forward(rows, elsewhere_.keeps_rows || rows.keeps_rows());
  checked.forward |= due[0] > 0;
  if (due[1] > 0) check_backward();
  checked.has_run = true;
}

// Whether that is still to be checked.
bool EagerBatch::may_count_in_backward() const {
  const Checked* checked = context_.checked;
  if (checked == nullptr || checked->backward) return false;
  return elsewhere_.may_count_in_backward ||
         (checked->measures && checked->computes &&
          std::ranges::any_of(all_tasks(), &EagerTask::has_user_code));
}

// A backward pass needs its activations, so this has only twice the first micro-batch's rows,
// unless a threshold may lie between those and the whole batch's.
void EagerBatch::check_backward() const {
  const c10::AutoGradMode grad_mode(true);
  const Chunk& first = chunks()[0];
  const std::vector<int64_t>& all = whole_.value().rows;
  const bool has_threshold = elsewhere_.has_threshold || context_.checked->has_threshold;
  Chunk more{.rows = has_threshold ? std::reduce(all.begin(), all.end()) : 2 * first.rows,
             .seed = first.seed};
  for (size_t i = 0; i < first.views.size(); ++i) {
    at::Tensor& copy = more.views.emplace_back(independent_copy(first.views[i]));
    if (i >= dims_.size() || !dims_[i]) continue;
    const at::Tensor rows = at::arange(more.rows, at::dtype(c10::kLong).device(copy.device()));
    copy = copy.index_select(dims_[i].value(), rows.remainder(first.rows));
  }
  more.arguments = more.views;
  EagerBatch batch(*this, std::move(more));
  batch.run(runtime::Passes::forward, nullptr);
  batch.run_backward_on_ones(last_task(0).used_outputs());
  context_.checked->backward = true;
}

void EagerBatch::keep_apart(std::vector<detail::Chain> chains) {
  context_.own_chains = std::move(chains);
  context_.divides_losses = true;
}

void EagerBatch::replicate(const graph::Subject& subject) {
  for (const StagePlan& stage : context_.layout->plan.stages) {
    context_.replicas.emplace_back(subject, stage.device);
  }
}

void EagerBatch::restrict_access(const graph::Subject& subject, const runtime::Holdings& holdings) {
  context_.access.emplace(subject, *coordinator(), holdings);
}

bool EagerBatch::runs(int stage) const {
  return executor().runs(context_.layout->plan.schedule.rank_of(stage));
}

void EagerBatch::connect_stages() {
  const int count = context_.layout->stages();
  std::vector<detail::Skips> all;
  std::vector<std::vector<detail::Skips>> by_stage(count);
  std::set<std::pair<int, int>> edges;
  for (int stage = 0; stage < count; ++stage) {
    for (const detail::Layer& layer : context_.layout->layers_of(context_.chain, stage)) {
      std::ranges::copy(layer.skips, std::back_inserter(all));
      std::ranges::copy(layer.skips, std::back_inserter(by_stage[stage]));
    }
    if (stage > 0) edges.emplace(stage - 1, stage);
  }
  detail::verify_skips(all);
  context_.stages.resize(count);
  const SkipLayout skips(by_stage);
  for (const SkipRoute& route : skips.routes()) {
    edges.emplace(route.source, route.destination);
    context_.stages[route.source].stashes.push_back(route);
  }
  for (const auto& [from, to] : edges) {
    context_.stages[from].later.push_back(to);
    context_.stages[to].earlier.push_back(from);
  }
}

EagerTask& EagerBatch::task(size_t microbatch, size_t stage) const {
  return dynamic_cast<EagerTask&>(*tasks_[microbatch][stage]);
}

EagerTask& EagerBatch::last_task(size_t microbatch) const {
  return task(microbatch, context_.stages.size() - 1);
}

// By micro-batch and then by stage.
std::vector<const EagerTask*> EagerBatch::all_tasks() const {
  std::vector<const EagerTask*> all;
  for (size_t i = 0; i < tasks_.size(); ++i) {
    for (size_t stage = 0; stage < tasks_[i].size(); ++stage) all.push_back(&task(i, stage));
  }
  return all;
}

void EagerBatch::make_tasks(const StageArguments& arguments) {
  const bool has_backward = c10::GradMode::is_enabled();
  for (size_t i = 0; i < chunks().size(); ++i) {
    auto& row = tasks_.emplace_back();
    for (int stage = 0; stage < context_.layout->stages(); ++stage) {
      const EagerTask::Options options{
          .stage = stage,
          .microbatch = static_cast<int>(i),
          .rows = chunks()[i].rows,
          .seed = chunks()[i].seed,
          .recompute = may_recompute_ && has_backward &&
                       recomputes(settings().checkpoint, i, chunks().size()),
          .is_whole_batch =
              (chunks().size() == 1 || chunks()[i].call != nullptr) && !settings().per_microbatch};
      row.push_back(std::make_unique<EagerTask>(context_, options));
    }
    give_inputs(i, arguments.of(i));
  }
  for (const std::vector<Action>& row : context_.layout->plan.schedule.rows()) {
    for (const Action& action : row) {
      if (action.pass != Pass::backward || action.microbatch >= std::ssize(tasks_)) continue;
      task(action.microbatch, action.stage).keep_backward_whole();
    }
  }
}

void EagerBatch::give_inputs(size_t microbatch, const graph::Tensors& passed) {
  const graph::Tensors& origins = chunks()[microbatch].views;
  const auto arguments =
      static_cast<ptrdiff_t>(origins.size() - context_.chain_of(microbatch).targets);
  const auto give = [&](EagerTask& to, ptrdiff_t begin, ptrdiff_t end) {
    to.add_inputs({passed.begin() + begin, passed.begin() + end},
                  {origins.begin() + begin, origins.begin() + end},
                  std::span(dims_).first(begin == 0 ? dims_.size() : 0));
  };
  give(task(microbatch, 0), 0, arguments);
  if (context_.weigh) give(last_task(microbatch), arguments, std::ssize(passed));
}

// A guess: each of a stage's parameters gets a term, the last one first. Only the last micro-batch
// completes their gradients.
void EagerBatch::expect_terms(runtime::Passes passes, runtime::Gradients* gradients) const {
  std::vector<schedule::Use> uses;
  const schedule::Step step{.microbatches = static_cast<int>(tasks_.size()), .has_forward = false};
  std::vector<size_t> runs_left(context_.layout->stages(), tasks_.size());
  for (const Action& action :
       runtime::repeated_runs(context_.layout->plan.schedule, coordinator()->rank(), step)) {
    if (passes == runtime::Passes::forward ||
        action.pass != task(action.microbatch, action.stage).pass_with_terms() ||
        --runs_left[action.stage] > 0)
      continue;
    std::set<size_t> seen;
    for (const detail::Layer& layer :
         std::views::reverse(context_.layout->layers_of(context_.chain, action.stage))) {
      for (const auto& [name, tensor] : std::views::reverse(layer.parameters)) {
        const std::optional<size_t> entry = buckets->entry_of(tensor);
        const auto payload = entry ? buckets->gradient(*entry) : std::nullopt;
        if (payload && seen.insert(*entry).second) uses.push_back({action, *payload});
      }
    }
  }
  buckets->expect(std::move(uses), 0, gradients);
}

// Returns the report of the last stage's process, with its tensors.
std::pair<EagerReport, graph::Tensors> EagerBatch::share(EagerReport own, graph::Tensors tensors) {
  own.is_random = is_random();
  own.uses_half_precision = uses_half_precision();
  own.may_count_rows = context_.rows && context_.rows->may_count_rows();
  own.may_count_in_backward = may_count_in_backward();
  own.has_threshold = context_.checked != nullptr && context_.checked->has_threshold;
  own.keeps_rows = checks_forward() && context_.rows.value().keeps_rows();
  elsewhere_.keeps_rows = false;
  own.written = std::exchange(written_, {});
  for (const auto& [microbatch, argument] : own.written)
    tensors.push_back(chunks()[microbatch].views[argument].clone());
  runtime::Messages gathered =
      exchange_results({.tensors = std::move(tensors), .text = runtime::encode(own)});
  for (comm::Message& message : gathered) {
    const auto report = runtime::decode<EagerReport>(message.text);
    for (const auto& [microbatch, argument] : std::views::reverse(report.written)) {
      const c10::InferenceMode any_tensor;
      chunks()[microbatch].views[argument].copy_(message.tensors.back());
      message.tensors.pop_back();
    }
    elsewhere_.is_random |= report.is_random;
    elsewhere_.uses_half_precision |= report.uses_half_precision;
    elsewhere_.keeps_rows |= report.keeps_rows;
    elsewhere_.may_count_rows |= report.may_count_rows;
    elsewhere_.has_threshold |= report.has_threshold;
    elsewhere_.may_count_in_backward |= report.may_count_in_backward;
  }
  comm::Message& last = gathered[context_.layout->plan.stages.back().rank];
  return {runtime::decode<EagerReport>(last.text), std::move(last.tensors)};
}

void EagerBatch::watch_buffers() {
  buffers_ = BufferSnapshot(context_.chain.layers);
  for (const BufferSnapshot::Entry& entry : buffers_.entries())
    context_.buffer_memory.insert(dispatch::memory_of(entry.tensor));
  if (defers_statistics()) context_.deferred_statistics = identities(buffers_);
}

void EagerBatch::run(runtime::Passes passes, runtime::Gradients* gradients) {
  std::optional<StageArguments> arguments;
  if (passes != runtime::Passes::backward) {
    watch_buffers();
    std::vector<size_t> targets(chunks().size());
    for (size_t i = 0; i < targets.size(); ++i) targets[i] = context_.chain_of(i).targets;
    make_tasks(arguments.emplace(chunks(), targets, context_.layout->plan, settings(),
                                 whole_.has_value()));
  }
  context_.arguments = arguments ? &*arguments : nullptr;
  context_.gradients = gradients;
  context_.buckets = buckets.get();
  if (buckets) expect_terms(passes, gradients);
  context_.backward_state = at::ThreadLocalState();
  for (size_t i = 0; context_.rows && i < weights_.size(); ++i)
    context_.rows->rollback.sheltered.insert(weights_[i].unsafeGetTensorImpl());
  const dispatch::GradientShelter shelter(gradients != nullptr ? weights_ : graph::Tensors());
  execute({.schedule = context_.layout->plan.schedule,
           .tasks = tasks_,
           .passes = passes,
           .attach_thread = context_.chain.attach_thread});
  if (whole_ && shelter.has_new_hooks()) {
    fail("Pipeline: a layer registers a hook on a parameter as it runs, which eager stages would ",
         "lose. Register it before the step, or use compile=True.");
  }
  // Reentrant checkpoints, for one, call backward() themselves.
  for (size_t i = 0; gradients != nullptr && i < weights_.size(); ++i) {
    if (weights_[i].grad().defined())
      gradients->add(weights_[i], runtime::Gradients::kNoStage, 0, weights_[i].grad());
  }
  for (int stage = 0; stage < std::ssize(context_.replicas); ++stage) {
    const Replicas& replicas = context_.replicas[stage];
    if (passes != runtime::Passes::backward) replicas.check_unwritten();
    if (gradients != nullptr) {
      replicas.collect(*gradients, stage, context_.layout->plan.schedule.rank_of(stage));
    }
  }
  if (!arguments) return;
  written_ = arguments->take_back();
  if (context_.access) context_.access->check_unwritten();
  if (whole_) check_no_updates(buffers_);
  if (is_divided() || coordinator()) check_updates(buffers_, context_.chain, *context_.layout);
}

// Counts are known only as the micro-batches arrive. The first gives an estimate of their total,
// which keeps gradients in the range of half precision. Replicas need one in common, and so take
// their rows.
Loss EagerBatch::step(double scale, runtime::Gradients& gradients) {
  if (whole_) return step_whole(scale, gradients);
  const Reduction reduction = this->reduction();
  double rows = 0;
  for (const Chunk& chunk : chunks()) rows += static_cast<double>(chunk.rows);
  std::optional<double> divisor = reduction == Reduction::sum ? std::optional(1.0) : std::nullopt;
  if (executor().replicas() > 1 && !divisor) divisor = coordinator()->sum_over_replicas({rows})[0];
  context_.weigh = [&](const LossShare& share) {
    if (!divisor) divisor = rows * std::max(1.0, share.size() / static_cast<double>(share.rows));
    return filled(graph::TensorType::of(share.value), scale * share.weight(reduction) / *divisor);
  };
  run(runtime::Passes::both, &gradients);
  EagerReport report{.divisor = divisor};
  graph::Tensors values;
  for (size_t i = 0; i < tasks_.size() && runs(context_.layout->stages() - 1); ++i) {
    values.push_back(report.shares.emplace_back(last_task(i).loss()).value);
  }
  if (coordinator()) std::tie(report, values) = share(std::move(report), std::move(values));
  for (size_t i = 0; i < values.size(); ++i) report.shares[i].value = values[i];
  return loss_of(std::move(report.shares), report.divisor.value());
}

Loss EagerBatch::step_whole(double scale, runtime::Gradients& gradients) {
  const Whole& whole = whole_.value();
  std::optional<WholeLoss> loss;
  if (runs(context_.layout->stages() - 1)) {
    context_.whole_loss =
        &loss.emplace(WholeLoss::Setting{.coordinator = coordinator(),
                                         .devices = settings().devices,
                                         .chain = context_.chain,
                                         .traces = *whole.traces,
                                         .registry = context_.rows.value(),
                                         .access = context_.access ? &*context_.access : nullptr,
                                         .gradients = gradients,
                                         .targets = whole.targets,
                                         .rows = whole.rows,
                                         .owners = whole.owners,
                                         .are_apart = whole.are_apart,
                                         .seed = whole.seed,
                                         .scale = scale,
                                         .locate = whole.locate});
  }
  const auto forget_loss = c10::make_scope_exit([this] { context_.whole_loss = nullptr; });
  run(runtime::Passes::both, &gradients);
  EagerReport report;
  if (loss) report = {.barrier = loss->barrier(), .sync_points = loss->sync_points()};
  if (coordinator()) report = share(std::move(report), {}).first;
  graph::Tensors value;
  std::vector<graph::Tensors> cotangents;
  if (loss) value = {loss->finish(cotangents)};
  for (size_t i = 0; !loss && i < report.sync_points.size(); ++i)
    coordinator()->sync({.topic = report.sync_points[i]});
  if (!report.barrier.empty()) {
    *whole.barriers = {report.barrier};
    for (size_t i = 0; i < cotangents.size(); ++i)
      last_task(i).set_cotangents(std::move(cotangents[i]));
    run(runtime::Passes::backward, &gradients);
  }
  loss.reset();  // which holds the outputs
  if (coordinator()) value = share({}, std::move(value)).second;
  check_counting(/*has_backward=*/true);
  return {.value = value.at(0)};
}

runtime::Messages EagerBatch::take_outputs() {
  runtime::Messages outputs;
  for (size_t i = 0; i < tasks_.size() && runs(context_.layout->stages() - 1); ++i) {
    outputs.push_back(last_task(i).take_output());
  }
  if (!context_.serializer) return outputs;
  EagerReport report;
  graph::Tensors tensors;
  for (const comm::Message& output : std::exchange(outputs, {})) {
    report.outputs.push_back(context_.serializer->header_of(Metadata::of(output)));
    std::ranges::copy(output.tensors, std::back_inserter(tensors));
  }
  std::tie(report, tensors) = share(std::move(report), std::move(tensors));
  auto next = tensors.begin();
  for (const Header& header : report.outputs) {
    outputs.push_back(context_.serializer->open(header, {next, next + std::ssize(header.items)}));
    next += std::ssize(header.items);
  }
  return outputs;
}

Gathered EagerBatch::forward_apart() {
  // A write to a copy on another device shows only in its version, which inference tensors lack.
  std::optional<c10::InferenceMode> versioned;
  if (c10::InferenceMode::is_enabled() && (settings().spans_devices() || coordinator())) {
    versioned.emplace(false);
    c10::GradMode::set_enabled(false);
    context_.forward_state = at::ThreadLocalState();
  }
  run(runtime::Passes::forward, nullptr);
  Gathered gathered;
  for (const comm::Message& message : take_outputs()) {
    gathered.microbatches.push_back(
        outputs_in(message, chunks()[output_notes_.size()].rows, whole_ && output_notes_.empty()));
    output_notes_.push_back(message.note);
  }
  return gathered;
}

Gathered EagerBatch::forward() {
  Gathered gathered = forward_apart();
  check_counting(/*has_backward=*/false);
  gathered.knows_rows = whole_.has_value();
  if (!whole_) gathered.follows_batch = find_followers(gathered.microbatches);
  return gathered;
}

std::vector<graph::NamedTensor> EagerBatch::commit() {
  if (defers_statistics()) {
    std::vector<std::vector<DeferredStatistics>> statistics(tasks_.size());
    for (size_t i = 0; i < tasks_.size(); ++i) {
      for (size_t stage = 0; stage < tasks_[i].size(); ++stage) {
        std::ranges::copy(task(i, stage).observer().statistics, std::back_inserter(statistics[i]));
      }
    }
    apply_deferred(statistics, buffers_);
  }
  std::vector<graph::NamedTensor> written;
  const BufferSnapshot changed = coordinator() ? buffers_.changed().retaken() : BufferSnapshot();
  for (const BufferSnapshot::Entry& entry : changed.entries())
    written.push_back({.name = entry.name, .tensor = entry.tensor});
  buffers_ = {};
  if (context_.rows) context_.rows->rollback.commit();
  return written;
}

graph::Tensors EagerBatch::differentiable_inputs() {
  graph::Tensors inputs = weights_;
  for (const EagerTask* each : all_tasks())
    std::ranges::copy(each->weights(), std::back_inserter(inputs));
  for (const Chunk& chunk : chunks()) std::ranges::copy(chunk.views, std::back_inserter(inputs));
  return inputs;
}

void EagerBatch::backward(const graph::Tensors& cotangents, runtime::Gradients& gradients) {
  auto next = cotangents.begin();
  for (size_t i = 0; i < tasks_.size(); ++i) {
    const Metadata& metadata = Metadata::of({.note = output_notes_[i]});
    graph::Tensors sums(metadata.items.size());
    for (const Metadata::Place place : metadata.value) {
      if (!place || !metadata.items[*place].requires_grad) continue;
      const at::Tensor& term = *next++;
      if (term.defined()) sums[*place] = sums[*place].defined() ? sums[*place].add(term) : term;
    }
    last_task(i).set_cotangents(std::move(sums));
  }
  context_.retain_graph = dispatch::is_retaining_graph();
  if (!context_.rows) {
    run(runtime::Passes::backward, &gradients);
    return;
  }
  // A trial has had a cotangent for each output.
  if (!std::ranges::all_of(cotangents, &at::Tensor::defined)) context_.rows->forget_backward();
  const auto forget = c10::make_scope_exit([this] { context_.rows->forget_backward(); });
  run(runtime::Passes::backward, &gradients);
  if (may_count_in_backward()) check_backward();
  context_.rows->rollback.commit();
}

bool EagerBatch::is_random() const {
  return elsewhere_.is_random || std::ranges::any_of(all_tasks(), &EagerTask::is_random);
}

bool EagerBatch::uses_half_precision() const {
  return elsewhere_.uses_half_precision ||
         std::ranges::any_of(all_tasks(), &StageObserver::saw_half_precision, &EagerTask::observer);
}

graph::Tensors EagerBatch::run_unsplit(const Call& /*call*/,
                                       const graph::Tensors& arguments) const {
  const detail::Chain& chain = context_.chain;
  const auto targets = arguments.end() - static_cast<ptrdiff_t>(chain.targets);
  const Stash stash;
  return chain.loss(chain.run(0, chain.layers.size(), {.tensors = {arguments.begin(), targets}}),
                    {targets, arguments.end()});
}

void EagerBatch::rewind() { buffers_.restore(); }

}  // namespace headrace::pipeline
