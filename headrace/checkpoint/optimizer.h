// An optimizer of either language, as a checkpoint sees it.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace torch::optim {
class Optimizer;
}  // namespace torch::optim

namespace headrace::checkpoint {

/// None, bools, numbers, strings and tensors, and lists, tuples and string-keyed dicts of them.
using Fields = std::map<std::string, c10::IValue>;

/// Of one optimizer or several. When it is given to those, options and states that are absent stay
/// as they are.
struct OptimizerState {
  struct Member {
    at::Tensor parameter;
    std::optional<Fields> state;
  };
  struct Group {
    std::optional<Fields> options;  // with no tensors
    std::vector<Member> members;
    std::string kind;  // of its optimizer: "AdamW"
  };

  std::vector<Group> groups;
};

/// With no `get`, it stands for no optimizer.
struct Optimizer {
  /// Shares the optimizer's tensors.
  std::function<OptimizerState()> get;
  /// Throws if `set` would. The state's tensors are on the meta device.
  std::function<void(const OptimizerState&)> check = [](const OptimizerState&) {};
  /// Takes the groups and members that `get` gave, in their order.
  std::function<void(const OptimizerState&)> set;
};

/// For SGD, Adam, AdamW, RMSprop and Adagrad; `get` refuses others. `optimizer` may be null, and
/// must outlive the result. A constant one has only `get`.
Optimizer adapt(torch::optim::Optimizer* optimizer);
Optimizer adapt(const torch::optim::Optimizer* optimizer);

}  // namespace headrace::checkpoint
