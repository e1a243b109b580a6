// Random operators. Every rank draws the whole tensor from the same state and keeps its shard, so
// the values are those that a plain tensor would get.
#include <ATen/Context.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>

#include <algorithm>

#include "headrace/dispatch/random.h"
#include "headrace/graph/traits.h"
#include "headrace/shard/agreement.h"
#include "headrace/shard/conversion.h"
#include "headrace/shard/rules/table.h"

namespace headrace::shard {
namespace {

std::optional<at::Generator> generator_given(const Invocation& call) {
  return call.has("generator") ? std::optional(call["generator"].toGenerator()) : std::nullopt;
}

// A capture's random operators get their seed when the graph runs.
void draw_whole(const LocalCall& call, c10::Device device) {
  if (dispatch::current_handler() != nullptr) {
    call.run();
    return;
  }
  const at::Generator generator =
      generator_given(call).value_or(at::globalContext().defaultGenerator(device));
  draw_together(*call.grid, call.op.schema().name(), generator, [&](const at::Generator& copy) {
    if (call.op.schema().argumentIndexWithName("generator")) {
      call["generator"] = copy;
      call.run();
      return;
    }
    const at::Tensor seed = at::empty({}, at::device(device).dtype(c10::kLong)).random_(copy);
    dispatch::call_seeded(call.op, call.stack, seed.item<int64_t>());
  });
}

// rand_like, randn_like and randint_like need not take a generator, and their fills do.
Stack random_like(const Invocation& call) {
  static const Operator empty_like =
      c10::Dispatcher::singleton().findSchemaOrThrow("aten::empty_like", "");
  Stack stack;
  for (const c10::Argument& formal : empty_like.schema().arguments()) {
    stack.push_back(call[formal.name()]);
  }
  empty_like.callBoxed(stack);
  const at::Tensor& blank = stack[0].toTensor();
  const std::optional<at::Generator> generator = generator_given(call);
  if (call.op.schema().name() == "aten::rand_like") return {blank.uniform_(0, 1, generator)};
  if (call.op.schema().name() == "aten::randn_like") return {blank.normal_(0, 1, generator)};
  const c10::IValue& high = call["high"];
  return {blank.random_(call.has("low") ? call["low"].toInt() : 0,
                        high.isTensor() ? high.toTensor().item<int64_t>() : high.toInt(),
                        generator)};
}

Stack dropout(const Invocation& call) {
  const at::Tensor& input = call.tensor("input");
  const double kept = 1 - call["p"].toDouble();
  const at::Tensor mask = at::empty_like(input, at::dtype(c10::kBool)).bernoulli_(kept);
  return {input.mul(mask).mul(kept == 0 ? 0 : 1 / kept), mask};
}

// Results of the model's shape are cut as it is.
void cut_like(const at::Tensor& model, const Invocation& call) {
  const Spec& spec = *LocalShard::of(model)->spec();
  for (c10::IValue& result : call.stack) {
    if (!result.isTensor() || !dispatch::is_sharded(result.toTensor())) continue;
    if (result.toTensor().sizes() != model.sizes()) continue;
    const SpecPointer cut = gradient_spec(*call.grid, spec);
    result = LocalShard::wrap(
        call.grid, cut, dense_copy(LocalShard::of(result.toTensor())->read_as(cut->layout), *cut));
  }
}

}  // namespace

void describe_random(const ShardedCall& call) {
  if (graph::is_one_of(call.op, {"multinomial"}))
    std::ignore = call.plan(call.recipe("..._->..._"));
  if (graph::is_one_of(
          call.op,
          {"_standard_gamma", "bernoulli", "bernoulli_", "binomial", "cauchy_", "exponential_",
           "geometric_", "log_normal_", "native_dropout", "normal", "normal_", "poisson",
           "rand_like", "randint_like", "randn_like", "random_", "rrelu_with_noise", "uniform_"})) {
    plan_pointwise(call);
  }
}

Plan plan_random(const ShardedCall& call) {
  const std::string_view name = call.name();
  const bool writes = std::ranges::any_of(call.slots(), &Slot::is_written);
  const bool is_aten = dispatch::is_aten(call.op);
  if (is_aten && !writes && name.starts_with("rand") && name.ends_with("_like") &&
      dispatch::is_sharded(call.slots()[0].tensor)) {
    return composed(random_like);
  }
  if (is_aten && !writes && name == "native_dropout") return composed(dropout);
  const auto is_cut = [](const Slot& slot) { return dispatch::is_sharded(slot.tensor); };
  const Slot& model = *std::ranges::find_if(call.slots(), is_cut);
  Recipe recipe;
  if (is_aten && name.ends_with('_') && !name.starts_with("rrelu")) recipe.unread = {0};
  return [recipe, writes, argument = model.argument, item = model.item](const Invocation& call) {
    const c10::IValue& held = call.stack[argument];
    const at::Tensor model = (item ? held.toListRef()[*item] : held).toTensor();
    dispatch::RandomMeshes::note(LocalShard::of(model)->distribution());
    Recipe drawing = recipe;
    drawing.kernel = [&](const LocalCall& local) { draw_whole(local, model.device()); };
    ShardedCall(call).plan(drawing)(call);
    if (!writes) cut_like(model, call);
  };
}

}  // namespace headrace::shard
