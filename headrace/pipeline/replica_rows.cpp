#include "headrace/pipeline/replica_rows.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>

#include <algorithm>

#include "headrace/dispatch/copies.h"
#include "headrace/dispatch/modes.h"
#include "headrace/pipeline/microbatch.h"

namespace headrace::pipeline {
namespace {

bool differ_only_along(const at::Tensor& left, const at::Tensor& right, int64_t dim) {
  std::vector<int64_t> sizes = left.sizes().vec();
  sizes[dim] = right.size(dim);
  return right.sizes() == sizes;
}

at::Tensor repeated_to(const at::Tensor& own, int64_t dim, int64_t size) {
  const at::Tensor picks = at::arange(size, at::dtype(c10::kLong).device(own.device()));
  return own.detach().index_select(dim, picks.remainder(own.size(dim)));
}

// Takes each replica's part of it.
void join_next_input(JointInputs& joint, graph::Tensors& parts, int self) {
  Input& input = joint.inputs[joint.starts.size()];
  int64_t& start = joint.starts.emplace_back();
  joint.lengths.push_back(input.dim ? input.tensor.size(*input.dim) : 0);
  if (!input.dim) return;
  for (int replica = 0; replica < std::ssize(parts); ++replica) {
    at::Tensor& part = parts[replica];
    if (replica < self) start += part.size(*input.dim);
    if (joint.are_apart) part = repeated_to(input.tensor, *input.dim, part.size(*input.dim));
  }
  parts[self] = input.tensor;
  input.tensor = at::cat(parts, *input.dim);
}

}  // namespace

at::Tensor JointInputs::own_rows(size_t input, const at::Tensor& whole) const {
  const std::optional<int64_t>& dim = inputs[input].dim;
  return dim ? whole.narrow(*dim, starts[input], lengths[input]) : whole;
}

void offer_rows(const Call& call, runtime::Coordinator::SyncPoint& point) {
  const std::vector<Input> inputs = batch_inputs(call);
  count_rows(call.name, inputs);  // which throws if there are none
  std::vector<std::string> kinds;
  for (const Input& input : inputs) {
    if (!input.dim) continue;
    kinds.push_back(concat(input.name, " (", input.tensor.scalar_type(), ", ",
                           counted(input.tensor.dim(), "dimension"), ')'));
    point.to_replicas.tensors.push_back(input.tensor.variable_data());
  }
  point.facts.push_back(
      {runtime::Fact::About::replicas, "the list of batched arguments", join(kinds)});
}

JointInputs join_replicas(const Call& call, const std::vector<Input>& inputs,
                          const runtime::Messages& gathered, int self) {
  const dispatch::NoAutocast no_autocast;
  JointInputs joint{.inputs = inputs};
  if (call.is_on_all_replicas) {
    joint.rows.resize(gathered.size());
    joint.is_alike.assign(inputs.size(), true);
    joint.starts.resize(inputs.size());
    for (const Input& input : inputs)
      joint.lengths.push_back(input.dim ? input.tensor.size(*input.dim) : 0);
    return joint;
  }
  std::vector<graph::Tensors> parts(inputs.size());
  for (size_t i = 0, next = 0; i < inputs.size(); ++i) {
    Input& input = joint.inputs[i];
    bool has_rows = true;
    for (size_t replica = 0; input.dim && replica < gathered.size(); ++replica) {
      parts[i].push_back(
          dispatch::bring_to(gathered[replica].tensors.at(next), input.tensor.device()));
      if (joint.rows.size() == replica) joint.rows.push_back(parts[i].back().size(*input.dim));
      has_rows &= parts[i].back().size(*input.dim) == joint.rows[replica];
    }
    next += call.inputs[i].dim ? 1 : 0;
    joint.is_alike.push_back(std::ranges::all_of(
        parts[i], [&](const at::Tensor& each) { return each.equal(parts[i][0]); }));
    if (!has_rows && !input.is_given && joint.is_alike[i]) input.dim.reset();
    for (size_t replica = 0; input.dim && replica < gathered.size(); ++replica)
      joint.are_apart |= !differ_only_along(input.tensor, parts[i][replica], *input.dim);
  }
  for (graph::Tensors& each : parts) join_next_input(joint, each, self);
  return joint;
}

void check_dealable(const Call& call, const graph::Capture& capture) {
  const bool has_gradient = std::ranges::any_of(capture.gradients, [&](const graph::Term& term) {
    return capture.sources[term.source].kind == graph::Source::Kind::argument;
  });
  if (!has_gradient && capture.updates.empty()) return;
  fail<ArgumentError>(
      call.name, ": the replicas share out the batches, so none could ",
      has_gradient ? "give each argument its gradient" : "write to a buffer in their order",
      R"(. Pass mesh={"dp": 1}, or call step.)");
}

std::pair<std::vector<int64_t>, std::vector<size_t>> rows_by_microbatch(
    const std::vector<int64_t>& rows, const std::function<std::vector<int64_t>(int64_t)>& divide) {
  std::vector<int64_t> counts;
  std::vector<size_t> owners;
  for (size_t replica = 0; replica < rows.size(); ++replica) {
    std::ranges::copy(divide(rows[replica]), std::back_inserter(counts));
    owners.resize(counts.size(), replica);
  }
  return {counts, owners};
}

void refuse_apart(const std::string& caller, const std::string& cause) {
  fail<ArgumentError>(caller, ": the replicas' arguments differ in more than their rows, so they ",
                      "make no one batch, and ", cause, "\nPad them alike, name another batch ",
                      "dimension in chunk_spec, or pass per_microbatch=True.");
}

void check_apart(const std::string& caller, const shard::Partition& partition) {
  const graph::Capture& capture = partition.capture;
  for (const graph::Guard& guard : capture.guards) {
    if (guard.ref.type.dtype != c10::kBool &&
        capture.graph.values[guard.ref.value].depends_on_batch)
      refuse_apart(caller, guard.reason + " needs one.");
  }
  if (partition.is_split && !partition.joins_rows) return;
  refuse_apart(caller,
               partition.barriers.empty() ? "the model mixes their rows." : partition.barriers[0]);
}

}  // namespace headrace::pipeline
