#include "headrace/checkpoint/plain.h"

#include "headrace/checkpoint/checkpoint.h"
#include "headrace/checkpoint/file.h"
#include "headrace/checkpoint/folder.h"

namespace headrace {

int64_t detail::load_plain(const std::filesystem::path& path,
                           const checkpoint::NamedTensors& parameters,
                           const checkpoint::NamedTensors& buffers,
                           torch::optim::Optimizer* optimizer) {
  return checkpoint::load({.caller = "load",
                           .folder = path,
                           .entries = checkpoint::entries_of(parameters, buffers),
                           .optimizer = checkpoint::adapt(optimizer)});
}

bool is_checkpoint(const std::filesystem::path& path) {
  return checkpoint::on_behalf_of(
      "is_checkpoint", [&] { return checkpoint::exists_by_now(path / checkpoint::kIndexName); });
}

}  // namespace headrace
