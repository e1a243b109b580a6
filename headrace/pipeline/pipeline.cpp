#include "headrace/pipeline/pipeline.h"

#include <algorithm>

#include "headrace/checkpoint/checkpoint.h"
#include "headrace/checkpoint/export.h"
#include "headrace/pipeline/engine.h"
#include "headrace/pipeline/layout_choice.h"
#include "headrace/pipeline/settings.h"

namespace headrace {
namespace {

using detail::Tensors;

// `pattern` with the next of `tensors` in place of each defined one.
Tensors refill(Tensors pattern, const Tensors& tensors) {
  auto next = tensors.begin();
  for (at::Tensor& tensor : pattern) tensor = tensor.defined() ? *next++ : tensor;
  return pattern;
}

detail::Chain chain_for(const detail::Model& model, const Tensors& arguments, bool has_target) {
  detail::Chain chain = model.chain();
  chain.targets = has_target ? 1 : 0;
  chain.run = [run = std::move(chain.run), arguments](size_t begin, size_t end,
                                                      detail::Value input) {
    if (!input.structure) input.tensors = refill(arguments, input.tensors);
    return run(begin, end, std::move(input));
  };
  chain.loss = [loss = model.output_loss](detail::Value output, const Tensors& targets) {
    if (!loss) return std::move(output.tensors);
    if (output.tensors.size() != 1) {
      fail<ArgumentError>("Pipeline.step: the last layer returns ",
                          counted(output.tensors.size(), "tensor"),
                          ", but loss_fn takes one. Have that layer compute the loss.");
    }
    return loss(output.tensors[0], targets.empty() ? at::Tensor() : targets[0]);
  };
  return chain;
}

checkpoint::Request request_for(const detail::Model& model, const char* caller,
                                const std::filesystem::path& path,
                                checkpoint::Optimizer optimizer = {}) {
  return {.caller = caller,
          .folder = path,
          .entries = checkpoint::entries_of(model.parameters(), model.buffers()),
          .optimizer = std::move(optimizer)};
}

}  // namespace

// A call refers to it, to the model and to the tensors.
// NOLINTNEXTLINE(misc-use-internal-linkage): GCC warns of that in a unity build
class CallMaker {
 public:
  CallMaker(const detail::Model& model, const PipelineOptions& options)
      : model_(model), chunk_spec_(options.chunk_spec), is_static_(options.is_static) {}

  [[nodiscard]] pipeline::Call describe(std::string name, const Tensors& arguments,
                                        const at::Tensor& target, bool with_loss) const {
    pipeline::Call call{.name = std::move(name), .key = is_static_ ? model_.attributes() : ""};
    // An undefined tensor stands for an argument that is left out.
    for (size_t i = 0; i < arguments.size(); ++i) add_input(call, concat(i), arguments[i]);
    add_input(call, "target", target);
    check_names(call, arguments.size());
    if (target.defined() && !model_.loss) {
      fail<ArgumentError>(call.name, ": there is a target but no loss_fn to give it to. Pass a ",
                          "loss_fn, or pass the target as one of the model's arguments.");
    }
    call.subject = detail::subject_of(model_);
    call.subject.run = [this, &arguments, &target, with_loss](const Tensors& inputs) {
      const Tensors own = refill(arguments, inputs);
      return graph::Result{.outputs =
                               with_loss && model_.loss
                                   ? model_.loss(own, target.defined() ? inputs.back() : target)
                                   : model_.forward(own)};
    };
    call.has_loss_fn = static_cast<bool>(model_.loss);
    call.outline = model_.attributes;
    call.stored = [this] {
      detail::NamedTensors all = model_.parameters();
      std::ranges::move(model_.buffers(), std::back_inserter(all));
      return all;
    };
    if (model_.chain) {
      call.chain = [this, &arguments, &target] {
        return chain_for(model_, arguments, target.defined());
      };
    } else {
      call.unchained = "it has a forward of its own";
    }
    return call;
  }

 private:
  void add_input(pipeline::Call& call, const std::string& name, const at::Tensor& tensor) const {
    if (!tensor.defined()) return;
    const auto given = chunk_spec_.find(name);
    const auto usual = tensor.dim() > 0 ? std::optional<int64_t>(0) : std::nullopt;
    call.inputs.push_back({.name = name,
                           .tensor = tensor,
                           .dim = given != chunk_spec_.end() ? given->second : usual,
                           .is_given = given != chunk_spec_.end()});
    call.key += name + ' ';
  }

  void check_names(pipeline::Call& call, size_t count) const {
    std::vector<std::string> names{"target"};
    for (size_t i = 0; i < count; ++i) names.push_back(concat(i));
    call.key += concat("of ", count);
    for (const auto& [name, dim] : chunk_spec_) {
      if (std::ranges::find(names, name) != names.end()) continue;
      fail<ArgumentError>(call.name, ": chunk_spec names \"", name, "\", but the arguments are ",
                          join(names), '.');
    }
  }

  const detail::Model& model_;
  decltype(PipelineOptions::chunk_spec) chunk_spec_;
  bool is_static_;
};

class Pipeline::Adapter {
 public:
  Adapter(const PipelineOptions& options, detail::Model model)
      : engine(options, pipeline::asks_launcher(options) ? Group::world() : std::nullopt),
        model(std::move(model)),
        calls_(this->model, options) {}

  pipeline::Call make_call(const std::string& name, const Tensors& arguments,
                           const at::Tensor& target, bool with_loss, bool is_apart = false) {
    try {
      return calls_.describe(name, arguments, target, with_loss);
    } catch (const std::exception& error) {
      engine.withdraw(name, error.what(), is_apart);
      throw;
    }
  }

  [[nodiscard]] std::vector<graph::NamedTensor> parameters() const {
    std::vector<graph::NamedTensor> named;
    for (auto& [name, tensor] : detail::without_repeats(model.parameters()))
      named.push_back({.name = std::move(name), .tensor = std::move(tensor)});
    return named;
  }

  pipeline::Engine engine;
  detail::Model model;

 private:
  CallMaker calls_;
};

Plan detail::dry_run(const Model& model, const Cluster& cluster, const Tensors& arguments,
                     const at::Tensor& target, const PipelineOptions& options) {
  const CallMaker calls(model, options);
  return pipeline::plan_for_cluster(calls.describe("dry_run", arguments, target, true), cluster,
                                    options);
}

void pipe_split() { graph::mark(""); }

Pipeline::Pipeline(const PipelineOptions& options, detail::Model model)
    : adapter_(std::make_unique<Adapter>(options, std::move(model))) {}
Pipeline::Pipeline(Pipeline&&) noexcept = default;
Pipeline& Pipeline::operator=(Pipeline&&) noexcept = default;
Pipeline::~Pipeline() = default;

at::Tensor Pipeline::step(const Tensors& arguments, const at::Tensor& target, double loss_scale) {
  return adapter_->engine.step(adapter_->make_call("Pipeline.step", arguments, target, true),
                               loss_scale);
}

at::Tensor Pipeline::accumulate(const std::vector<Tensors>& batches, double loss_scale) {
  const std::string name = "Pipeline.accumulate";
  if (batches.empty() || std::ranges::any_of(batches, &Tensors::empty)) {
    const std::string reason =
        "there is no batch, or one has no tensor. Skip such steps, on all ranks.";
    adapter_->engine.withdraw(name, reason, /*is_apart=*/false);
    fail<ArgumentError>(name, ": ", reason);
  }
  std::vector<Tensors> arguments = batches;  // the calls refer to these and to the targets
  Tensors targets(batches.size());
  std::vector<pipeline::Call> calls;
  for (size_t i = 0; i < batches.size(); ++i) {
    if (adapter_->model.loss) {
      targets[i] = std::move(arguments[i].back());
      arguments[i].pop_back();
    }
    calls.push_back(adapter_->make_call(name, arguments[i], targets[i], true));
  }
  return adapter_->engine.accumulate(calls, loss_scale);
}

void Pipeline::prepare(const Tensors& arguments, const at::Tensor& target) {
  adapter_->engine.prepare(adapter_->make_call("Pipeline.prepare", arguments, target, true));
}

void Pipeline::verify(const Tensors& arguments, const at::Tensor& target,
                      std::optional<double> tolerance) {
  adapter_->engine.verify(
      adapter_->make_call("Pipeline.verify", arguments, target, true, /*is_apart=*/true),
      tolerance);
}

Tensors Pipeline::forward(const Tensors& arguments) {
  return adapter_->engine
      .forward(adapter_->make_call("Pipeline", arguments, {}, false, /*is_apart=*/true))
      .outputs;
}

at::Tensor Pipeline::operator()(const Tensors& arguments) {
  const Tensors outputs = forward(arguments);
  if (outputs.size() != 1) {
    fail<ArgumentError>("Pipeline: the model returns ", counted(outputs.size(), "tensor"),
                        ". Call forward() to get them all.");
  }
  return outputs[0];
}

at::Tensor Pipeline::operator()(const at::Tensor& argument) { return (*this)(Tensors{argument}); }

const Plan& Pipeline::plan() const { return adapter_->engine.plan(); }

void Pipeline::trace(const std::filesystem::path& path) const { adapter_->engine.trace(path); }

detail::NamedTensors Pipeline::named_parameters() const {
  detail::NamedTensors named;
  for (auto& [name, tensor] : adapter_->engine.held("Pipeline.parameters", adapter_->parameters()))
    named.emplace_back(std::move(name), std::move(tensor));
  return named;
}

Tensors Pipeline::parameters() const {
  Tensors tensors;
  for (const auto& [name, tensor] : named_parameters()) tensors.push_back(tensor);
  return tensors;
}

at::Tensor Pipeline::clip_grad_norm(double max_norm) const {
  return adapter_->engine.clip_grad_norm(adapter_->parameters(), max_norm);
}

void Pipeline::recapture() { adapter_->engine.recapture(); }

int64_t Pipeline::steps() const { return adapter_->engine.steps(); }

void Pipeline::save(const std::filesystem::path& path) const {
  adapter_->engine.save(request_for(adapter_->model, "Pipeline.save", path));
}

void Pipeline::save(const std::filesystem::path& path,
                    const torch::optim::Optimizer& optimizer) const {
  adapter_->engine.save(
      request_for(adapter_->model, "Pipeline.save", path, checkpoint::adapt(&optimizer)));
}

void Pipeline::save_in_background(const std::filesystem::path& path,
                                  const torch::optim::Optimizer* optimizer) const {
  adapter_->engine.save(
      request_for(adapter_->model, "Pipeline.save", path, checkpoint::adapt(optimizer)),
      /*in_background=*/true);
}

void Pipeline::finish_save() const { adapter_->engine.finish_save("Pipeline.finish_save"); }

void Pipeline::export_weights(const std::filesystem::path& path) const {
  const Tensors none;
  const pipeline::Call call = adapter_->make_call("Pipeline.export_weights", none, {}, false);
  const checkpoint::NamedTensors named = call.stored();
  std::vector<pipeline::Engine::NamedTensors> groups;
  for (const auto& [name, tensor] : named) {
    if (!name.starts_with(checkpoint::kLossPrefix)) groups.push_back({{name, tensor}});
  }
  checkpoint::NamedTensors outline;
  for (const auto& group : groups) outline.emplace_back(group[0].name, group[0].tensor);
  std::optional<checkpoint::ExportWriter> writer;
  adapter_->engine.show(call, groups, [&](size_t index, const auto& wholes) {
    if (index == 0) writer.emplace(call.name, path, outline);
    writer->write(wholes[0].name, wholes[0].tensor);
    if (index + 1 == groups.size()) writer->commit();
  });
}

int64_t Pipeline::load(const std::filesystem::path& path) {
  return adapter_->engine.load(request_for(adapter_->model, "Pipeline.load", path));
}

int64_t Pipeline::load(const std::filesystem::path& path, torch::optim::Optimizer& optimizer) {
  return adapter_->engine.load(
      request_for(adapter_->model, "Pipeline.load", path, checkpoint::adapt(&optimizer)));
}

}  // namespace headrace
