#include "headrace/pipeline/skip.h"

#include <algorithm>
#include <map>
#include <random>
#include <set>
#include <utility>

#include "headrace/pipeline/stash.h"

namespace headrace {
namespace {

const SkipName& declared(const std::vector<SkipName>& skips, const std::string& name,
                         std::string_view verb) {
  const auto found = std::ranges::find(skips, name, &SkipName::name);
  if (found == skips.end()) {
    fail<SkipError>("Skippable: '", name, "' has not been declared. Add it to the module's ", verb,
                    " names.");
  }
  return *found;
}

class SkipChecker {
 public:
  void add(const detail::Skips& module) {
    const auto note = [&](std::string_view verb, const SkipName& skip, std::string_view how) {
      faults_.push_back(concat('\'', module.module, "' ", verb, " '", skip.name, "' ", how));
    };
    for (const SkipName& skip : module.stash) {
      if (std::ranges::count(module.pop, skip) > 0) {
        note("declared", skip, "both as stashable and as poppable");
      } else if (!stashed_.insert(skip).second) {
        note("redeclared", skip, "as stashable but not isolated by namespace");
      }
    }
    for (const SkipName& skip : module.pop) {
      if (std::ranges::count(module.stash, skip) > 0) continue;
      if (!stashed_.contains(skip)) {
        note("declared", skip, "as poppable but it was not stashed");
      } else if (!popped_.insert(skip).second) {
        note("redeclared", skip, "as poppable but not isolated by namespace");
      }
    }
  }

  std::vector<std::string> faults() && {
    for (const SkipName& skip : stashed_) {
      if (popped_.contains(skip)) continue;
      faults_.push_back(concat("no module declared '", skip.name, "' as poppable but stashed"));
    }
    return std::move(faults_);
  }

 private:
  std::set<SkipName> stashed_;
  std::set<SkipName> popped_;
  std::vector<std::string> faults_;
};

}  // namespace

// Random, so that those of a model that was saved do not meet new ones.
Namespace::Namespace() {
  std::random_device device;
  id_ = std::uniform_int_distribution<uint64_t>()(device);
}

Skippable::Skippable(const Names& names) {
  for (const std::string& name : names.stash) skips_.stash.push_back({.name = name});
  for (const std::string& name : names.pop) skips_.pop.push_back({.name = name});
}

void Skippable::isolate(Namespace scope, const std::optional<std::vector<std::string>>& only) {
  for (std::vector<SkipName>* skips : {&skips_.stash, &skips_.pop}) {
    for (SkipName& skip : *skips) {
      if (!only || std::ranges::count(*only, skip.name) > 0) skip.scope = scope;
    }
  }
}

void Skippable::stash(const std::string& name, at::Tensor tensor) const {
  pipeline::Stash::current().put(declared(skips_.stash, name, "stash"), std::move(tensor));
}

at::Tensor Skippable::pop(const std::string& name) const {
  return pipeline::Stash::current().take(declared(skips_.pop, name, "pop"));
}

SkipLayout::SkipLayout(const std::vector<std::vector<detail::Skips>>& partitions) {
  std::map<SkipName, int> sources;
  for (int partition = 0; partition < std::ssize(partitions); ++partition) {
    for (const detail::Skips& module : partitions[partition]) {
      for (const SkipName& skip : module.pop) {
        const auto source = sources.extract(skip);
        if (!source || source.mapped() == partition) continue;
        routes_.push_back({.source = source.mapped(), .destination = partition, .skip = skip});
      }
      for (const SkipName& skip : module.stash) sources[skip] = partition;
    }
  }
  std::ranges::sort(routes_);
}

std::vector<SkipRoute> SkipLayout::copy_policy(int partition) const {
  std::vector<SkipRoute> routes = routes_;
  std::erase_if(routes, [&](const SkipRoute& route) { return route.destination != partition; });
  return routes;
}

void detail::verify_skips(const std::vector<detail::Skips>& modules) {
  SkipChecker checker;
  for (const detail::Skips& module : modules) checker.add(module);
  const std::vector<std::string> faults = std::move(checker).faults();
  if (faults.empty()) return;
  fail<SkipError>("one or more pairs of stash and pop do not match:\n* ", join(faults, "\n* "),
                  "\nStash each name once and pop it once in a later layer. To use a name again, ",
                  "isolate both of its layers in a Namespace.");
}

}  // namespace headrace
