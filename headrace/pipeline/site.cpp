#include "headrace/pipeline/site.h"

namespace headrace::pipeline {

Site::Lock Site::lock() {
  if (is_rank_thread()) {
    fail(
        "Pipeline: a layer or a hook calls the pipeline that is running it. Call that outside the "
        "model.");
  }
  return Lock(mutex_);
}

void Site::run(const comm::Streams& streams, const comm::ThreadGroup::Job& job,
               const std::function<void()>& meanwhile) {
  if (streams.empty()) {
    threads_.run(job, meanwhile);
    return;
  }
  // In a round of its own, since a rank that failed here would leave the others waiting.
  threads_.run([&](comm::Transport& self) {
    streams.adopt(settings.devices.empty() ? std::nullopt
                                           : std::optional(settings.devices[self.rank()]));
  });
  if (settings.spans_devices()) {
    run_with_copiers(job, meanwhile);
  } else {
    threads_.run(job, meanwhile);
  }
}

void Site::run_with_copiers(const comm::ThreadGroup::Job& job,
                            const std::function<void()>& meanwhile) {
  if (copiers_.empty()) copiers_.assign(settings.ranks, comm::DeviceCopier(settings.devices));
  std::exception_ptr error;
  try {
    threads_.run([&](comm::Transport& self) { copiers_[self.rank()].serve(self, job); }, meanwhile);
  } catch (...) {
    error = std::current_exception();
  }
  for (comm::DeviceCopier& copier : copiers_) copier.finish();
  if (error) std::rethrow_exception(error);
}

}  // namespace headrace::pipeline
