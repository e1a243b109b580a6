// Keeps the variants of a model, and finds the one that a call or a micro-batch may use.
#pragma once

#include <list>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "headrace/compile/variant.h"

namespace headrace::compile {

/// Everything but the tensor arguments that decides what a capture records, by cause.
struct CallKey {
  /// If the caller `places` the state on devices, it does not matter where that is now.
  CallKey(const std::vector<graph::NamedTensor>& state, std::string arguments,
          std::string attributes, graph::Goal goal, bool places = false);

  std::string modes;
  std::string arguments;
  std::string attributes;
  std::string state;
};

class VariantCache {
 public:
  /// `caller` begins its warning.
  explicit VariantCache(std::string_view caller) : caller_(caller) {}

  /// Forgets the variants that were good for one call only.
  void begin_call();

  /// Null if the model must be captured again. `Kind` is that of all the variants added.
  template <class Kind>
  std::shared_ptr<const Kind> find(const CallKey& key, const std::vector<graph::NamedTensor>& state,
                                   const graph::Tensors& arguments, uint64_t seed) {
    return std::static_pointer_cast<const Kind>(find_any(key, state, arguments, seed));
  }

  /// Drops the least recently used if there are too many. Warns, once, if every recent call has
  /// had to capture.
  void add(const CallKey& key, const graph::Tensors& arguments,
           std::shared_ptr<const Variant> variant);

  void clear() { entries_.clear(); }

 private:
  struct Entry {
    CallKey key;
    std::string types;
    std::shared_ptr<const Variant> variant;
  };

  std::shared_ptr<const Variant> find_any(const CallKey& key,
                                          const std::vector<graph::NamedTensor>& state,
                                          const graph::Tensors& arguments, uint64_t seed);

  std::string caller_;
  std::list<Entry> entries_;  // the most recently used first
  std::string why_missed_;
  bool captured_in_call_ = false;
  int capturing_calls_ = 0;  // in a row
  bool warned_ = false;
};

}  // namespace headrace::compile
