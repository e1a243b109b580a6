// Every operator on a sharded tensor arrives here, and finds its plan by a key.
#include <c10/core/GradMode.h>

#include <bit>
#include <cmath>

#include "headrace/dispatch/sharded.h"
#include "headrace/dispatch/tensor_type.h"
#include "headrace/shard/rules/table.h"

namespace headrace::shard {
namespace {

// 0, another finite number, or neither.
int64_t class_of(double number) { return std::isfinite(number) ? int64_t{number != 0} : 2; }

// All that a plan may depend on. It also checks each tensor, since it meets them all.
class PlanKey {
 public:
  PlanKey(const Grid& grid, const Operator& op, const Stack& stack)
      : grid_(grid),
        op_(op),
        follows_gradients_(c10::GradMode::is_enabled()),
        identity_(std::hash<std::string>()(op.schema().name())) {
    const c10::FunctionSchema& schema = op.schema();
    words_.append({reinterpret_cast<int64_t>(&schema), rules_version()});
    // A library may take its operator away, and another may get the address.
    if (!dispatch::is_aten(op)) add_text(concat(schema));
    for (size_t i = 0; i < stack.size(); ++i) {
      const bool is_scalar = schema.arguments()[i].type()->kind() == c10::TypeKind::NumberType;
      const c10::AliasInfo* alias = schema.arguments()[i].alias_info();
      is_read_ = alias == nullptr || !alias->isWrite();
      if (!is_scalar || !stack[i].isInt()) {
        add(stack[i]);
        continue;
      }
      words_.push_back(int64_t{stack[i].toInt() != 0});
      identity_ = mixed(identity_, stack[i].toInt());
    }
  }

  [[nodiscard]] std::string_view bytes() const {
    return {reinterpret_cast<const char*>(words_.data()), words_.size() * sizeof(int64_t)};
  }

  /// Of the results: from the operator, its sharded operands, and its numbers.
  [[nodiscard]] Identity identity() const { return identity_; }

 private:
  enum Kind : int8_t { kNone = -8, kSharded, kPlain, kNumber, kInteger, kList, kText, kOther };

  void add(const c10::IValue& value) {
    if (value.isTensor()) {
      add_tensor(value.toTensor());
    } else if (value.isInt()) {
      words_.append({kInteger, value.toInt()});
      identity_ = mixed(identity_, value.toInt());
    } else if (value.isBool()) {
      words_.append({kInteger, int64_t{value.toBool()}});
    } else if (value.isDouble()) {
      words_.append({kNumber, class_of(value.toDouble())});
      identity_ = mixed(identity_, std::bit_cast<uint64_t>(value.toDouble()));
    } else if (value.isList()) {
      words_.append({kList, std::ssize(value.toListRef())});
      for (const c10::IValue& item : value.toListRef()) add(item);
    } else if (value.isString()) {
      add_text(value.toStringView());
    } else {
      words_.push_back(value.isNone() ? kNone : kOther);
    }
  }

  void add_text(std::string_view text) {
    words_.append({kText, static_cast<int64_t>(std::hash<std::string_view>()(text))});
  }

  void add_tensor(const at::Tensor& tensor) {
    if (!tensor.defined()) {
      words_.push_back(kNone);
      return;
    }
    if (follows_gradients_ && tensor.requires_grad()) dispatch::keep_gradient_layout(tensor);
    words_.push_back(static_cast<int64_t>(tensor.scalar_type()));
    if (const LocalShard* local_shard = LocalShard::of(tensor)) {
      check_same_mesh(op_.schema().name(), grid_, *local_shard);
      local_shard->check_exposed_copies();
      identity_ = mixed(identity_, local_shard->identity());
      words_.append({kSharded, static_cast<int64_t>(local_shard->spec()->id)});
    } else if (dispatch::is_wrapped_number(tensor)) {
      const bool is_real = tensor.scalar_type() == c10::kDouble;
      const bool is_whole = tensor.scalar_type() == c10::kLong;
      const bool is_nonzero = is_whole && *tensor.const_data_ptr<int64_t>() != 0;
      words_.append(
          {kNumber, is_real ? class_of(*tensor.const_data_ptr<double>()) : int64_t{is_nonzero}});
      if (is_real)
        identity_ = mixed(identity_, std::bit_cast<uint64_t>(*tensor.const_data_ptr<double>()));
      if (is_whole) identity_ = mixed(identity_, *tensor.const_data_ptr<int64_t>());
    } else {
      if (is_read_) grid_.rank()->plain_operands.note(tensor, identity_, op_.schema().name());
      words_.append({kPlain, static_cast<int64_t>(tensor.layout()), tensor.dim()});
      words_.append(tensor.sizes().begin(), tensor.sizes().end());
      if (tensor.layout() != c10::kStrided) return;
      words_.append(tensor.strides().begin(), tensor.strides().end());
    }
  }

  const Grid& grid_;
  const Operator& op_;
  bool follows_gradients_;
  bool is_read_ = true;  // the argument that is being added
  Identity identity_;
  c10::SmallVector<int64_t, 48> words_;
};

}  // namespace

void LocalShard::call(const Operator& op, Stack& stack) const {
  const std::shared_ptr<Grid> grid = grid_;  // the stack may hold the last reference to this
  const dispatch::BelowAutograd below;
  const Invocation invocation{grid, op, stack};
  const PlanKey key(*grid, op, stack);
  std::shared_ptr<const Plan> plan = grid->find_plan(key.bytes());
  if (!plan) plan = grid->add_plan(key.bytes(), plan_for(ShardedCall(invocation)));
  const IdentityScope scope(key.identity());
  (*plan)(invocation);
}

}  // namespace headrace::shard
