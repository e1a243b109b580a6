#include "headrace/pipeline/compiled/binding.h"

#include <utility>

namespace headrace::pipeline {

MicroBatch::MicroBatch(Chunk chunk, std::shared_ptr<const Variant> variant,
                       const std::vector<graph::NamedTensor>& state)
    : Binding(variant->capture(), state, chunk.arguments, chunk.seed),
      chunk_(std::move(chunk)),
      variant_(std::move(variant)),
      running_(variant_.get()),
      unused_(capture().outputs.size()) {}

const graph::Tensors& MicroBatch::sources_of(size_t stage) {
  if (brought_.empty()) brought_.resize(variant().stages().size(), graph::Tensors(sources_.size()));
  return brought_[stage];
}

void MicroBatch::bring_sources(size_t stage, size_t pass, Copies& copies) {
  for (const size_t source : variant().stages()[stage].program.section(pass).sources) {
    brought_.at(stage)[source] = copies.on(variant().device_of(source, stage), sources_[source]);
  }
}

graph::Counted MicroBatch::reduced(size_t output, bool have_run) {
  const graph::Reduced& refs = capture().outputs[output].reduced;
  graph::Counted numbers{.terms = refs.terms, .has_fixed_term = refs.has_fixed_term};
  if (refs.count && (have_run || !capture().graph.values[refs.count->value].depends_on_weights)) {
    numbers.count = evaluate(*refs.count).item<double>();
  }
  for (size_t i = 0; have_run && i < refs.mixed_counts.size(); ++i) {
    numbers.mixed_counts.push_back(evaluate(refs.mixed_counts[i]).item<double>());
  }
  return numbers;
}

void MicroBatch::set_cotangent(size_t output, const at::Tensor& cotangent) {
  unused_[output] = !cotangent.defined();
  const dispatch::Bypass bypass;
  for (size_t i = 0; i < sources_.size(); ++i) {
    const graph::Source& source = capture().sources[i];
    if (source.kind != graph::Source::Kind::cotangent || source.index != output) continue;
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
