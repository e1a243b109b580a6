// A pipeline's eager stages: shares the model's layers out, and binds each call to them.
#pragma once

#include <memory>
#include <string>
#include <utility>

#include "headrace/pipeline/eager/batch.h"
#include "headrace/pipeline/stages.h"

namespace headrace::pipeline {

class EagerStages final : public Stages {
 public:
  explicit EagerStages(std::shared_ptr<Site> site) : site_(std::move(site)) {}

  std::shared_ptr<Batch> bind(const Call& call, graph::Goal goal,
                              std::vector<Chunk> chunks) override;
  /// Runs the layers once more, and undoes what they write. The result serves again while the
  /// shapes stay the same.
  void add_probe(const Call& call, Gathered& gathered) override;
  [[nodiscard]] const Plan* plan() const override { return layout_ ? &layout_->plan : nullptr; }

 private:
  std::shared_ptr<EagerBatch> make_batch(const Call& call, std::vector<Chunk> chunks);
  void lay_out(const Call& call, const detail::Chain& chain);

  std::shared_ptr<Site> site_;
  std::shared_ptr<const EagerLayout> layout_;
  std::string probed_shapes_;
  OutputShapes probe_;
};

}  // namespace headrace::pipeline
