// The one owner of a model's parameters and buffers. It knows which process holds each and on which
// device, brings it there, and knows whether this process's copy is current.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include "headrace/checkpoint/weights.h"
#include "headrace/runtime/holdings.h"

namespace headrace::runtime {

/// By entry of a model's state, the device on which it lives. Nothing for one that no stage reads.
using Homes = std::vector<std::optional<c10::Device>>;

class Parameters {
 public:
  using State = std::vector<graph::NamedTensor>;

  /// A model that was built with no values gets those at `weights`. `coordinator` may be null.
  Parameters(std::optional<std::filesystem::path> weights, Coordinator* coordinator)
      : path_(std::move(weights)), coordinator_(coordinator) {}

  /// Before a capture, which may read the buffers. `entries` are asked for only if there are
  /// weights to read.
  void take_in_buffers(const std::string& caller, const graph::Subject& subject,
                       c10::function_ref<std::vector<checkpoint::Entry>()> entries);
  /// For each call, since the caller may have moved or replaced a tensor. `homes` is empty if the
  /// model stays on its devices.
  void settle(const std::string& caller, const graph::Subject& subject, const Plan& plan,
              Homes homes, bool is_eager);
  /// Whether that has happened once, on every rank.
  [[nodiscard]] bool is_settled() const { return is_settled_; }

  [[nodiscard]] const Holdings& holdings() const { return holdings_; }
  [[nodiscard]] bool holds(const std::string& name) const {
    return coordinator_ == nullptr || holdings_.holds(coordinator_->rank(), name);
  }
  /// Those of them that this process holds.
  State held(std::string_view caller, State parameters);

  // While their results live, ranks have current values in place of stale copies. All ranks of the
  // pipeline make the same calls.

  [[nodiscard]] std::shared_ptr<void> fetch(const State& state, std::vector<Need> needs) const;
  [[nodiscard]] std::shared_ptr<void> fetch_all(const graph::Subject& subject) const;
  /// The same between calls, for the user to read.
  [[nodiscard]] std::shared_ptr<void> gather(const std::string& caller,
                                             const graph::Subject& subject) const;

  /// After a step or a load: the values that count are now those of this pipeline's holders.
  void mark_stale(bool were_loaded) const;

  /// Marks what this process holds and saves. Before a plan, it reads all that `weights` has, so
  /// that those values never replace a checkpoint's.
  void share_out(const std::string& caller, std::vector<checkpoint::Entry>& entries);

  /// Takes those that it holds, and returns the norm over all ranks.
  at::Tensor clip_grad_norm(const State& held, double max_norm) const;

 private:
  void open_weights(const std::vector<checkpoint::Entry>& entries);
  void read_weights(const State& state, const Homes& homes);

  std::optional<std::filesystem::path> path_;
  Coordinator* coordinator_;
  Holdings holdings_;
  bool is_settled_ = false;
  std::optional<checkpoint::Weights> weights_;
  /// What `weights` has and this process has not read, by tensor. Nothing until it is opened.
  std::optional<std::unordered_map<const void*, checkpoint::Entry>> unread_;
};

}  // namespace headrace::runtime
