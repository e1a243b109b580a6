#include "headrace/pipeline/eager/task.h"

#include <c10/core/AutogradState.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <iterator>
#include <mutex>
#include <utility>

#include "headrace/comm/errors.h"
#include "headrace/dispatch/modes.h"
#include "headrace/pipeline/eager/whole_loss.h"
#include "headrace/runtime/gradients.h"
#include "headrace/runtime/records.h"

namespace headrace::pipeline {
namespace {

// Refuses the layer if its error may come from seeing only some of the rows.
void blame_microbatch(RowTracker& rows, const std::string& error) {
  rows.check();
  // Python checks an index before it calls any operator.
  if (error.find("is out of bounds for dimension") == std::string::npos) return;
  refuse_mixing("an index may be meant for the whole batch (" + error.substr(0, error.find('\n')) +
                ')');
}

}  // namespace

using detail::Tensors;

EagerTask::EagerTask(EagerContext& context, const Options& options)
    : context_(context), options_(options), observer_(options.seed, context.deferred_statistics) {
  if (!context.replicas.empty()) observer_.replicas = &context.replicas[options.stage];
  if (context.access) observer_.access = &*context.access;
}

std::span<const int> EagerTask::senders(Pass pass) const {
  const EagerContext::Stage& stage = context_.stages[options_.stage];
  if (pass == Pass::weight_gradient) return {};
  return pass == Pass::forward ? stage.earlier : stage.later;
}

std::span<const int> EagerTask::receivers(Pass pass) const {
  if (pass == Pass::weight_gradient) return {};
  return senders(pass == Pass::forward ? Pass::input_gradient : Pass::forward);
}

bool EagerTask::is_last() const { return options_.stage + 1 == std::ssize(context_.stages); }

void EagerTask::add_inputs(const Tensors& tensors, const Tensors& origins,
                           std::span<const std::optional<int64_t>> dims) {
  Tensors packed;
  std::optional<RowTracker> rows;
  for (size_t i = 0; context_.rows && i < dims.size(); ++i) {
    if (!rows) rows.emplace(*context_.rows, options_.stage, options_.rows);
    if (!dims[i]) continue;
    rows->admit(tensors[i],
                {.kind = options_.rows > 1 ? RowNote::Kind::rows : RowNote::Kind::unlocated,
                 .dim = *dims[i],
                 .count = options_.rows});
  }
  Packer packer(packed, rows ? &*rows : nullptr);
  packer.add_value({.tensors = tensors});
  own_inputs_.push_back(std::move(packer).finish(0));
  for (const at::Tensor& tensor : packed) {
    const auto is_it = [&](const at::Tensor& each) { return each.is_same(tensor); };
    origins_.push_back(origins[std::ranges::find_if(tensors, is_it) - tensors.begin()]);
  }
}

runtime::Messages EagerTask::run(Pass pass, runtime::Messages received) {
  if (!context_.serializer) return run_pass(pass, std::move(received));
  HeaderCodec& serializer = *context_.serializer;
  for (comm::Message& message : received) {
    if (!message.note)
      message = serializer.open(runtime::decode<Header>(message.text), message.tensors);
  }
  runtime::Messages sent = run_pass(pass, std::move(received));
  const Schedule& schedule = context_.layout->plan.schedule;
  for (size_t i = 0; i < sent.size(); ++i) {
    if (schedule.rank_of(receivers(pass)[i]) == schedule.rank_of(options_.stage)) continue;
    sent[i].text = runtime::encode(serializer.header_of(Metadata::of(sent[i])));
    sent[i].note.reset();
  }
  return sent;
}

runtime::Messages EagerTask::run_pass(Pass pass, runtime::Messages received) {
  if (pass == Pass::forward) {
    runtime::Messages sent;
    const auto proceed = [&] { sent = forward(std::move(received)); };
    context_.pace ? context_.pace(options_.microbatch, options_.stage, proceed) : proceed();
    return sent;
  }
  if (pass == Pass::input_gradient && !is_last())
    awaits_loss_ = Metadata::of(received[0]).is_postponed;
  if (awaits_loss_) return pass == Pass::input_gradient ? send_back({}) : runtime::Messages();
  std::shared_lock shared(context_.generator, std::defer_lock);
  std::unique_lock alone(context_.generator, std::defer_lock);
  observer_.seeding.may_rewind() ? alone.lock() : shared.lock();
  const at::ThreadLocalStateGuard state(context_.backward_state);
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);  // ranks are the threads
  if (pass == Pass::input_gradient) return input_gradients(std::move(received));
  weight_gradients();
  return {};
}

// Inputs are what the earlier stages sent, in order, and then the caller's own.
runtime::Messages EagerTask::forward(runtime::Messages received) {
  const std::shared_lock lock(context_.generator);
  const at::ThreadLocalStateGuard state(context_.forward_state);
  for (const comm::Message& message : received) {
    check_unwritten(message);
    received_counts_.push_back(message.tensors.size());
  }
  if (!received.empty()) first_stream_ = Metadata::of(received.back()).next_stream;
  std::ranges::move(std::exchange(own_inputs_, {}), std::back_inserter(received));
  if (context_.is_dry_run) return dry_run(std::move(received));
  if (options_.recompute) {
    recomputation_.emplace(received, context_.layout->layers_of(context_.chain, options_.stage));
    rewind_attributes_ = save_attributes();
  }
  std::optional<RowTracker> rows;
  if (context_.rows) observer_.rows = &rows.emplace(*context_.rows, options_.stage, options_.rows);
  observer_.is_first_forward = true;
  observer_.arguments = context_.arguments;
  const auto stop_tracking = c10::make_scope_exit([this] {
    observer_.rows = nullptr;
    observer_.is_first_forward = false;
  });
  const bool is_split = rows && !context_.rows->allows_mixing();
  // The first micro-batch may fill a cache. What the second changes would happen once unsplit.
  const bool is_watched = rows && options_.microbatch == 1 && watch_layers();
  Ran ran;
  const auto run = [&] {
    ran =
        run_layers(received, observer_.rows, options_.recompute ? Run::checkpointing : Run::plain);
  };
  const bool watches_code =
      options_.microbatch == 0 && context_.checked != nullptr && !context_.checked->has_run;
  try {
    if (!watches_code) run();
    const detail::CodeTraits code = watches_code ? watch_code(run) : detail::CodeTraits();
    if (watches_code && code.measures && code.computes) rows.value().suspect_counting();
  } catch (...) {
    if (is_split) blame_microbatch(*rows, comm::describe(std::current_exception()));
    throw;
  }
  has_user_code_ = tape_->has_user_code();
  if (rows) finish_tracking(*rows, ran.outputs);
  if (is_split && options_.microbatch == 0) check_attributes(*rows);
  if (is_watched) check_unchanged();
  check_writes_are_private(received);
  is_random_ = observer_.seeding.next_stream() != first_stream_;
  weights_ = tape_->weights();
  for (const at::Tensor& output : ran.outputs) output_devices_.push_back(output.device());
  if (recomputation_) leave_to_recomputation(ran);
  if (!is_last()) return std::move(ran.sent);
  take_output(ran.sent);
  return {};
}

void EagerTask::finish_tracking(RowTracker& rows, const Tensors& outputs) {
  rows.note_outputs(outputs);
  rows.finish();
  check_counter(rows);
  if (has_user_code_) forward_rows_ = rows.take_forward_rows();
}

void EagerTask::leave_to_recomputation(const Ran& ran) {
  // A second run might give its hooks other numbers, and no other micro-batch would show that.
  const bool keeps_tape = options_.is_whole_batch && has_user_code_;
  if (!keeps_tape) {
    recomputation_->note_outputs(ran.outputs, ran.digest);
    tape_.reset();
  }
  if (keeps_tape || std::ranges::none_of(ran.outputs, &at::Tensor::requires_grad))
    recomputation_.reset();
}

void EagerTask::take_output(runtime::Messages& sent) {
  if (context_.whole_loss != nullptr) {
    std::optional<Tensors> cotangents = context_.whole_loss->take(options_.microbatch, sent[0]);
    awaits_loss_ = !cotangents;
    cotangents_ = std::move(cotangents).value_or(Tensors());
  } else if (!context_.weigh) {
    output_ = std::move(sent[0]);
  }
}

// Layers that read a phantom run again, with values.
runtime::Messages EagerTask::dry_run(runtime::Messages received) {
  observer_.is_first_forward = true;
  const auto stop_tracking = c10::make_scope_exit([this] {
    observer_.rows = nullptr;
    observer_.large_results = nullptr;
  });
  for (bool computes = context_.needs_values;; computes = true) {
    RowTracker rows(context_.rows.value(), options_.stage, options_.rows);
    LargeResults large_results(computes);
    observer_.rows = &rows;
    observer_.large_results = &large_results;
    runtime::Messages sent;
    try {
      sent = run_layers(received, &rows, Run::plain).sent;
    } catch (const std::exception& error) {
      if (large_results.has_made_phantoms()) continue;
      rows.check();
      refuse_mixing(concat("the whole batch raises an error (", error.what(), ')'));
    }
    tape_.reset();
    if (is_last()) sent.clear();
    for (const comm::Message& message : sent)
      std::ranges::for_each(message.tensors, fill_with_zeros);
    rows.finish();
    return sent;
  }
}

EagerTask::Ran EagerTask::run_layers(runtime::Messages& inputs, RowTracker* rows, Run run) {
  const RunGuard guard(run);
  dispatch::set_autocast_cache(false);
  tape_.emplace();
  Stash stash;
  std::vector<detail::Value> values;
  for (const comm::Message& message : inputs)
    values.push_back(unpack(message, *tape_, stash, rows));
  const bool has_loss = is_last() && context_.weigh;
  const Tensors targets = has_loss ? std::move(values.back().tensors) : Tensors();
  detail::Value value = std::move(values[values.size() - (has_loss ? 2 : 1)]);
  observer_.seeding.begin_forward(first_stream_);
  observer_.digest = run == Run::plain ? std::nullopt : std::optional(RunDigest());
  {
    const dispatch::Interception interception(observer_);
    const std::vector<size_t>& bounds = context_.layout->bounds;
    const detail::Chain& chain = context_.chain_of(options_.microbatch);
    value = chain.run(bounds[options_.stage], bounds[options_.stage + 1], std::move(value));
    if (has_loss) value = {.tensors = chain.loss(std::move(value), targets)};
    if (has_loss && context_.divides_losses)
      value.tensors = divide_by_count(std::move(value.tensors));
  }
  if (has_loss && run != Run::recomputing) note_loss(value.tensors);
  Ran ran = has_loss ? Ran{.outputs = {value.tensors.at(0)}} : pack(value, inputs, stash, rows);
  ran.digest = std::exchange(observer_.digest, std::nullopt).value_or(RunDigest());
  tape_->close(ran.outputs);
  return ran;
}

// It would hold one micro-batch's result, and a later stage in another process an old one.
void EagerTask::check_attributes(RowTracker& rows) const {
  if (!context_.chain.attributes) return;
  const auto later = std::span(context_.layout->plan.schedule.placement()).subspan(options_.stage);
  const std::vector<size_t>& bounds = context_.layout->bounds;
  for (const auto& [name, tensor] :
       context_.chain.attributes(bounds[options_.stage], bounds[options_.stage + 1])) {
    if (!rows.follows(tensor)) continue;
    if (!context_.serializer || std::ranges::count(later, later[0]) == std::ssize(later))
      refuse_mixing("a layer leaves a result in \"" + name + '"');
    fail("Pipeline: a layer leaves a result in \"", name, "\", where no other process can see it. ",
         "Return it or stash it. If no later layer reads it, pass per_microbatch=True.");
  }
}

detail::CodeTraits EagerTask::watch_code(const std::function<void()>& run) const {
  detail::CodeTraits code;
  if (context_.chain.watch_code) {
    code = context_.chain.watch_code(run);
  } else {
    run();
  }
  if (code.measures) context_.checked->measures = true;
  if (code.computes) context_.checked->computes = true;
  if (code.has_counter) context_.checked->has_counter = true;
  return code;
}

// A counter may pass a threshold just between two steps, and so look like a change of the caller's.
void EagerTask::check_counter(const RowTracker& rows) const {
  Checked* checked = context_.checked;
  if (options_.microbatch > 0 || checked == nullptr || !checked->has_counter) return;
  const auto [sizes, computation] = rows.digests();
  const std::scoped_lock lock(checked->mutex);
  if (checked->computations
          .try_emplace(concat(options_.stage, ' ', sizes, dispatch::describe_modes()), computation)
          .first->second == computation)
    return;
  fail(
      "Pipeline: stage ", options_.stage, " computes otherwise than in an earlier call, and the ",
      "layers seem to keep a counter outside their modules, which each micro-batch advances. Keep ",
      "it in a module or count in the training loop, or use compile=True.");
}

bool EagerTask::watch_layers() const {
  if (!context_.chain.watch) return false;
  const std::vector<size_t>& bounds = context_.layout->bounds;
  context_.chain.watch(bounds[options_.stage], bounds[options_.stage + 1]);
  return true;
}

void EagerTask::check_unchanged() const {
  const std::string name = context_.chain.changed(context_.layout->bounds[options_.stage]);
  if (name.empty()) return;
  if (!context_.serializer) refuse_mixing('"' + name + "\" changes in each call");
  fail("Pipeline: a layer changes \"", name, "\" in each call, which would happen once for each ",
       "micro-batch and in one process. Keep it in a buffer, or pass per_microbatch=True.");
}

// The last stage's message is for the caller.
EagerTask::Ran EagerTask::pack(const detail::Value& value, const runtime::Messages& inputs,
                               Stash& stash, RowTracker* rows) const {
  const EagerContext::Stage& stage = context_.stages[options_.stage];
  Tensors stashed;
  for (const SkipRoute& route : stage.stashes) stashed.push_back(stash.take(route.skip));
  Ran ran;
  for (const int to : is_last() ? std::vector{options_.stage + 1} : stage.later) {
    Packer packer(ran.outputs, rows, inputs, &context_.buffer_memory);
    const bool is_next = to == options_.stage + 1;
    if (is_next) packer.add_value(value);
    if (is_next) packer.pass_on_underway(to);
    for (size_t i = 0; i < stashed.size(); ++i) {
      const SkipRoute& route = stage.stashes[i];
      if (route.destination == to) packer.add_skip(route.skip, stashed[i]);
      if (is_next && route.destination > to) packer.add_underway(route, stashed[i]);
    }
    ran.sent.push_back(std::move(packer).finish(observer_.seeding.next_stream()));
  }
  return ran;
}

void EagerTask::note_loss(const Tensors& outputs) {
  graph::check_loss(outputs);
  loss_ = {.rows = options_.rows, .value = outputs[0].detach()};
  if (outputs.size() == 2) loss_.count = outputs[1].item<double>();
  cotangents_ = {context_.weigh(loss_)};
}

std::function<void()> EagerTask::save_attributes() const {
  const detail::Chain& chain = context_.chain_of(options_.microbatch);
  const std::vector<size_t>& bounds = context_.layout->bounds;
  if (!chain.save_attributes) return [] {};
  return chain.save_attributes(bounds[options_.stage], bounds[options_.stage + 1]);
}

void EagerTask::recompute() {
  const at::ThreadLocalStateGuard state(context_.forward_state);
  runtime::Messages inputs = recomputation_->take_inputs(context_.retain_graph);
  const std::function<void()> restore_latest = save_attributes();
  rewind_attributes_();
  Ran ran;
  try {
    ran = run_layers(inputs, nullptr, Run::recomputing);
  } catch (...) {
    restore_latest();
    throw;
  }
  restore_latest();
  recomputation_->check_outputs(ran.outputs, ran.digest, options_.stage);
}

runtime::Messages EagerTask::input_gradients(runtime::Messages received) {
  const BufferSnapshot latest =
      recomputation_ ? recomputation_->rewind_buffers() : BufferSnapshot();
  const auto restore = c10::make_scope_exit([&] { latest.restore(); });
  if (recomputation_) recompute();
  Tensors cotangents = std::exchange(cotangents_, {});
  for (comm::Message& message : received)
    std::ranges::move(message.tensors, std::back_inserter(cotangents));
  for (size_t i = 0; i < cotangents.size(); ++i) {
    at::Tensor& cotangent = cotangents[i];
    cotangent = dispatch::bring_to(cotangent, output_devices_.at(i));
    // One that has been expanded would not show its rows.
    if (context_.rows && has_user_code_ && cotangent.defined() && dispatch::is_plain(cotangent) &&
        std::ranges::count(cotangent.strides(), 0) > 0)
      cotangent = cotangent.contiguous();
  }
  used_outputs_.clear();
  for (const at::Tensor& cotangent : cotangents) used_outputs_.push_back(cotangent.defined());
  observer_.seeding.begin_backward(received.empty() ? observer_.seeding.next_stream()
                                                    : Metadata::of(received[0]).next_stream);
  if (!tape_) return send_back({});
  tape_->retain_graph(context_.retain_graph && !recomputation_);
  // Saved tensors that hooks bring back, as a checkpoint's are, would be brought back twice.
  is_whole_ |= observer_.saw_saved_tensor_hooks;
  Tensors gradients;
  observe_backward(is_whole_ ? Pass::backward : Pass::input_gradient, [&] {
    gradients = is_whole_ ? tape_->backward(cotangents, std::bind_front(&EagerTask::collect, this))
                          : tape_->input_gradients(cotangents);
  });
  return send_back(std::move(gradients));
}

void EagerTask::observe_backward(Pass pass, c10::function_ref<void()> run) {
  RowRegistry registry;
  std::optional<RowTracker> rows;
  if (context_.rows && has_user_code_) {
    observer_.rows =
        &rows.emplace(registry, options_.stage, pass, options_.rows, *context_.rows, forward_rows_);
  }
  const auto stop_tracking = c10::make_scope_exit([this] { observer_.rows = nullptr; });
  const dispatch::Interception interception(observer_);
  if (options_.microbatch == 0 && has_user_code_ && context_.checked != nullptr &&
      !context_.checked->backward) {
    if (watch_code(run).has_threshold) context_.checked->has_threshold = true;
  } else {
    run();
  }
  if (!rows) return;
  if (context_.checked != nullptr && rows->has_gradient_numbers())
    context_.checked->computes = true;
  rows->finish_backward();
}

// Missing gradients are undefined.
runtime::Messages EagerTask::send_back(Tensors gradients) {
  const auto note = std::make_shared<const Metadata>(
      Metadata{.next_stream = observer_.seeding.next_stream(), .is_postponed = awaits_loss_});
  runtime::Messages sent;
  size_t next = 0;
  const auto take = [&] {
    return next < gradients.size() ? std::move(gradients[next++]) : at::Tensor();
  };
  for (const size_t count : received_counts_) {
    std::generate_n(
        std::back_inserter(
            sent.emplace_back(comm::Message{.note = note, .may_compact = true}).tensors),
        count, take);
  }
  for (const at::Tensor& origin : origins_) {
    if (const at::Tensor gradient = take(); gradient.defined()) collect(origin, gradient);
  }
  return sent;
}

void EagerTask::weight_gradients() {
  if (tape_ && !is_whole_) {
    // Earlier stages go on from where I ended, so these streams lie far from theirs.
    observer_.seeding.begin_backward(static_cast<uint64_t>(options_.stage + 1) << 32U);
    observe_backward(Pass::weight_gradient,
                     [&] { tape_->weight_gradients(std::bind_front(&EagerTask::collect, this)); });
  }
  if (!context_.retain_graph || recomputation_) tape_.reset();
}

void EagerTask::collect(const at::Tensor& tensor, const at::Tensor& term) const {
  // A recomputation has stand-ins of its own for the tensors that were computed before the step.
  const auto is_it = [&](const at::Tensor& weight) {
    return weight.grad_fn() == tensor.grad_fn() && weight.output_nr() == tensor.output_nr();
  };
  const auto first = tensor.is_leaf() ? weights_.end() : std::ranges::find_if(weights_, is_it);
  const at::Tensor& weight = first != weights_.end() ? *first : tensor;
  context_.gradients->add(
      observer_.replicas != nullptr ? observer_.replicas->original_of(weight) : weight,
      options_.stage, context_.layout->plan.schedule.rank_of(options_.stage), term);
  if (context_.buckets == nullptr) return;
  if (const auto entry = context_.buckets->entry_of(weight)) context_.buckets->note_term(*entry);
}

}  // namespace headrace::pipeline
