// Skip connections between the layers of a Sequential: one layer stashes a tensor and a later one
// pops it. Between stages it travels directly.
#pragma once

#include <ATen/core/Tensor.h>

#include <compare>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "headrace/base/error.h"

namespace headrace {

/// Lets one name stand for several skip connections. Each new one differs from all others.
class Namespace {
 public:
  Namespace();
  /// The one that has this `id()`.
  explicit Namespace(uint64_t id) : id_(id) {}

  [[nodiscard]] uint64_t id() const { return id_; }
  auto operator<=>(const Namespace&) const = default;

 private:
  uint64_t id_;
};

struct SkipName {
  std::optional<Namespace> scope;
  std::string name;

  auto operator<=>(const SkipName&) const = default;
};

namespace detail {

/// What one module declares.
struct Skips {
  std::string module;  // for errors
  std::vector<SkipName> stash;
  std::vector<SkipName> pop;
};

}  // namespace detail

/// A second base class for a module that stashes or pops. Such a model also runs with no pipeline.
class Skippable {
 public:
  struct Names {
    std::vector<std::string> stash;
    std::vector<std::string> pop;
  };

  explicit Skippable(const Names& names);

  /// Moves its names, or only some, into a namespace.
  void isolate(Namespace scope, const std::optional<std::vector<std::string>>& only = {});

  [[nodiscard]] const detail::Skips& skips() const { return skips_; }

 protected:
  /// The tensor may be undefined. Both throw `SkipError` for a name that was not declared.
  void stash(const std::string& name, at::Tensor tensor) const;
  [[nodiscard]] at::Tensor pop(const std::string& name) const;

 private:
  detail::Skips skips_;
};

struct SkipRoute {
  int source = 0;
  int destination = 0;
  SkipName skip;

  auto operator<=>(const SkipRoute&) const = default;
};

/// Who sends what to whom.
class SkipLayout {
 public:
  /// Takes each partition's declarations, in order.
  explicit SkipLayout(const std::vector<std::vector<detail::Skips>>& partitions);

  /// Those between two partitions, by source.
  [[nodiscard]] const std::vector<SkipRoute>& routes() const { return routes_; }
  /// What a partition must receive, by source.
  [[nodiscard]] std::vector<SkipRoute> copy_policy(int partition) const;

 private:
  std::vector<SkipRoute> routes_;
};

namespace detail {

/// Throws `SkipError`, listing each fault, unless every name is stashed once and later popped once.
void verify_skips(const std::vector<Skips>& modules);

/// Of a module and those inside it, in order.
template <class Module>
std::vector<Skips> skips_of(const Module& module, const std::string& name = {}) {
  std::vector<Skips> all;
  for (const auto& item : module->named_modules(name)) {
    if (const auto* skippable = dynamic_cast<const Skippable*>(item.value().get())) {
      all.emplace_back(skippable->skips()).module = item.key();
    }
  }
  return all;
}

}  // namespace detail

/// Throws `SkipError` unless every name is stashed once and later popped once.
template <class Module>
void verify_skippables(const Module& model) {
  detail::verify_skips(detail::skips_of(model));
}

/// Reads the declarations of a list of modules, and runs nothing.
template <class Modules>
SkipLayout inspect_skip_layout(const Modules& partitions) {
  std::vector<std::vector<detail::Skips>> skips;
  for (const auto& partition : partitions) skips.push_back(detail::skips_of(partition));
  return SkipLayout(skips);
}

}  // namespace headrace
