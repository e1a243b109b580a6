// Keeps the variants of a model, and finds the one that a micro-batch may use.
#pragma once

#include <list>
#include <memory>
#include <string>

#include "headrace/pipeline/call.h"
#include "headrace/pipeline/compiled/variant.h"

namespace headrace::pipeline {

/// Everything but the micro-batch that decides what a capture records, by cause.
struct CallKey {
  /// If the pipeline `places` the state, it does not matter where that is now.
  CallKey(const Call& call, graph::Goal goal, bool places);

  std::string modes;
  std::string arguments;
  std::string attributes;
  std::string state;
};

class VariantCache {
 public:
  /// Forgets the variants that were good for one call only.
  void begin_call();

  /// Null if the model must be captured again.
  std::shared_ptr<const Variant> find(const CallKey& key, const Call& call,
                                      const graph::Tensors& arguments, uint64_t seed);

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

  std::list<Entry> entries_;  // the most recently used first
  std::string why_missed_;
  bool captured_in_call_ = false;
  int capturing_calls_ = 0;  // in a row
  bool warned_ = false;
};

}  // namespace headrace::pipeline
