// Where a model's stages begin. A cut refers to the model's markers, submodules and parameters, and
// never to a node, so it applies to every capture of that model.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "headrace/graph/capture.h"

namespace headrace::graph {

struct Cut {
  int stages = 1;
  /// The marks that begin the stages after the first, if marks do.
  std::vector<std::string> marks;
  /// The stage that first reads each parameter. It places a capture that lacks those marks.
  std::map<std::string, int> parameters;

  bool operator==(const Cut&) const = default;
};

/// Has one stage if the model has no markers.
Cut cut_at_markers(const Capture& capture);

/// Each submodule begins a stage: at its mark if it has one, or else where its first parameter is
/// read. Throws `ArgumentError` if it has neither.
Cut cut_at_submodules(const Capture& capture, const std::vector<std::string>& names);

// A layer begins at each operator that is the first to read some parameter.

size_t count_layers(const Capture& capture);

/// Each of these layers begins a stage.
Cut cut_at_layers(const Capture& capture, const std::vector<size_t>& layers);

/// For each layer, the bytes that would cross a cut just before it, each way.
std::vector<double> crossing_bytes(const Capture& capture);

/// The stage of each node. Forward values flow to later stages and gradients to earlier ones.
std::vector<int> assign_stages(const Capture& capture, const Cut& cut);

}  // namespace headrace::graph
