// Random operators, whose values do not depend on the layout. Of a large tensor each rank draws
// only its shard, by position. Otherwise every rank draws the whole tensor from the same state, and
// so gets the values of a plain one.
#include <ATen/Context.h>
#include <ATen/ScalarOps.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>

#include <algorithm>
#include <limits>
#include <numbers>

#include "headrace/dispatch/random.h"
#include "headrace/graph/traits.h"
#include "headrace/shard/agreement.h"
#include "headrace/shard/conversion.h"
#include "headrace/shard/rules/table.h"
#include "headrace/shard/uniform.h"

namespace headrace::shard {
namespace {

// Up to here, the whole costs a rank less than the handshake.
constexpr int64_t kMostDrawnWhole = 65'536;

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

// Laid out as `like`, in at least single precision.
at::Tensor uniform_like(const Invocation& call, const at::Tensor& like, bool is_wide) {
  const Spec& spec = *LocalShard::of(like)->spec();
  const SpecPointer own =
      call.grid->dense_spec(spec.layout.with_pending(0), layout::row_major(spec.sizes.size()));
  const at::Tensor blank = at::empty(own->local_sizes, at::device(like.device()).dtype(c10::kByte));
  at::Tensor local;
  const auto draw = [&](const std::optional<at::Generator>& generator) {
    local = uniform_shard(blank, own->layout, call.grid->coordinate(),
                          is_wide ? c10::kDouble : c10::kFloat, generator);
  };
  dispatch::RandomMeshes::note(LocalShard::of(like)->distribution());
  if (dispatch::current_handler() != nullptr) {
    draw(generator_given(call));
  } else {
    draw_together(
        *call.grid, call.op.schema().name(),
        generator_given(call).value_or(at::globalContext().defaultGenerator(like.device())), draw);
  }
  return LocalShard::wrap(call.grid, own, local);
}

at::Tensor operand_or_number(const c10::IValue& value) {
  return value.isTensor() ? value.toTensor() : at::native::wrapped_scalar_tensor(value.toScalar());
}

// Half the distance between two uniform numbers.
double half_step(const at::Tensor& uniform) {
  return (uniform.scalar_type() == c10::kDouble ? std::numeric_limits<double>::epsilon()
                                                : std::numeric_limits<float>::epsilon()) /
         4;
}

// From the middle of each number's interval, so that none is infinite.
at::Tensor standard_normal(const at::Tensor& uniform) {
  return uniform.mul_(2).sub_(1).add_(2 * half_step(uniform)).erfinv_().mul_(std::numbers::sqrt2);
}

// A capture cannot look, and leaves a tensor of them to ATen's own check.
bool are_probabilities(const c10::IValue& p) {
  if (!p.isTensor()) return p.toDouble() >= 0 && p.toDouble() <= 1;
  return dispatch::current_handler() == nullptr &&
         p.toTensor().ge(0).logical_and(p.toTensor().le(1)).all().item<bool>();
}

// From a uniform number, which it may overwrite, to one of the operator's distribution.
using Quantile = at::Tensor (*)(const Invocation&, const at::Tensor&);

// Null if there is none, or the arguments are for ATen to refuse.
Quantile quantile_of(const Invocation& call, std::string_view name, c10::ScalarType dtype) {
  const auto number = [&](std::string_view argument) { return call[argument].toDouble(); };
  if (name == "bernoulli_" && are_probabilities(call["p"])) {
    return [](const Invocation& call, const at::Tensor& uniform) {
      return uniform.lt(operand_or_number(call["p"]));
    };
  }
  if (name == "random_" && call.has("to") && c10::isIntegralType(dtype, /*includeBool=*/false)) {
    const int64_t from = call.has("from") ? call["from"].toInt() : 0;
    const int64_t to = call["to"].toInt();
    if (from < 0 || from >= to || to > std::numeric_limits<int>::max() ||
        c10::elementSize(dtype) < 4)
      return nullptr;
    return [](const Invocation& call, const at::Tensor& uniform) {
      const int64_t from = call.has("from") ? call["from"].toInt() : 0;
      return uniform.mul_(call["to"].toInt() - from).floor_().add_(from);
    };
  }
  if (!c10::isFloatingType(dtype)) return nullptr;
  if (name == "uniform_" && number("from") <= number("to")) {
    return [](const Invocation& call, const at::Tensor& uniform) {
      const double from = call["from"].toDouble();
      const double to = call["to"].toDouble();
      const at::Tensor rounded =
          uniform.mul_(to - from).add_(from).to(call.tensor("self").scalar_type());
      return rounded.masked_fill_(rounded.ge(to), from);
    };
  }
  if (name == "normal_" && number("std") >= 0) {
    return [](const Invocation& call, const at::Tensor& uniform) {
      return standard_normal(uniform).mul_(call["std"].toDouble()).add_(call["mean"].toDouble());
    };
  }
  if (name != "exponential_" || !(number("lambd") > 0)) return nullptr;
  return [](const Invocation& call, const at::Tensor& uniform) {
    return uniform.clamp_min_(half_step(uniform)).neg_().log1p_().div_(-call["lambd"].toDouble());
  };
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

Stack bernoulli(const Invocation& call) {
  at::Tensor blank = at::empty_like(call.tensor("self"));
  if (!call.has("p")) return {blank.bernoulli_(call.tensor("self"), generator_given(call))};
  return {call["p"].isTensor() ? blank.bernoulli_(call.tensor("p"), generator_given(call))
                               : blank.bernoulli_(call["p"].toDouble(), generator_given(call))};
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
  if (is_aten && !writes && name == "bernoulli" && dispatch::is_sharded(call.slots()[0].tensor) &&
      call.slots()[0].tensor.numel() > kMostDrawnWhole)
    return composed(bernoulli);
  const auto is_cut = [](const Slot& slot) { return dispatch::is_sharded(slot.tensor); };
  const Slot& model = *std::ranges::find_if(call.slots(), is_cut);
  Recipe recipe;
  if (is_aten && name.ends_with('_') && !name.starts_with("rrelu")) recipe.unread = {0};
  const bool is_large_fill = is_aten && name.ends_with('_') && model.argument == 0 &&
                             model.tensor.numel() > kMostDrawnWhole;
  return [recipe, writes, is_large_fill, name = std::string(name), argument = model.argument,
          item = model.item](const Invocation& call) {
    const c10::IValue& held = call.stack[argument];
    const at::Tensor model = (item ? held.toListRef()[*item] : held).toTensor();
    if (const Quantile quantile =
            is_large_fill ? quantile_of(call, name, model.scalar_type()) : nullptr) {
      const bool is_wide = model.scalar_type() == c10::kDouble || name == "random_";
      call.stack = {model.copy_(quantile(call, uniform_like(call, model, is_wide)))};
      return;
    }
    dispatch::RandomMeshes::note(LocalShard::of(model)->distribution());
    Recipe drawing = recipe;
    drawing.kernel = [&](const LocalCall& local) { draw_whole(local, model.device()); };
    ShardedCall(call).plan(drawing)(call);
    if (!writes) cut_like(model, call);
  };
}

}  // namespace headrace::shard
