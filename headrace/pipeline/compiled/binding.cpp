#include "headrace/pipeline/compiled/binding.h"

#include <algorithm>
#include <utility>

namespace headrace::pipeline {

MicroBatch::MicroBatch(Chunk chunk, std::shared_ptr<const Variant> variant,
                       const std::vector<graph::NamedTensor>& state,
                       const graph::Tensors& constants)
    : Binding(variant->capture(), {state, chunk.arguments, constants}, chunk.seed),
      chunk_(std::move(chunk)),
      variant_(std::move(variant)),
      running_(variant_.get()),
      unused_(std::max(capture().outputs.size(), chunk_.arguments.size())) {}

const graph::Tensors& MicroBatch::sources_of(size_t stage) {
  if (brought_.empty()) brought_.resize(variant().stages().size(), graph::Tensors(sources_.size()));
  return brought_[stage];
}

void MicroBatch::bring_sources(size_t stage, size_t pass, Copies& copies) {
  for (const size_t source : variant().stages()[stage].program.section(pass).sources) {
    brought_.at(stage)[source] = copies.on(variant().device_of(source, stage), sources_[source]);
  }
}

void MicroBatch::set_cotangent(size_t index, const at::Tensor& cotangent) {
  unused_[index] = !cotangent.defined();
  const dispatch::Bypass bypass;
  for (size_t i = 0; i < sources_.size(); ++i) {
    const graph::Source& source = capture().sources[i];
    if (source.kind != graph::Source::Kind::cotangent || source.index != index) continue;
    sources_[i] = compile::laid_out_as(cotangent, capture().graph.type(source.value));
  }
}

bool MicroBatch::drop_unused_outputs(const graph::Cut& cut) {
  const Variant* previous = std::exchange(running_, &variant_->without(unused_, cut));
  return running_ != previous;
}

void MicroBatch::check_sources() const {
  for (size_t i = 0; i < origins_.size(); ++i) {
    const graph::Source& source = capture().sources[i];
    if (!origins_[i].defined() || capture().graph.type(source.value).describes(origins_[i]))
      continue;
    fail("Pipeline: \"", source.name, "\" changed its shape or dtype between the forward and the ",
         "backward pass. Call backward() first.");
  }
}

}  // namespace headrace::pipeline
