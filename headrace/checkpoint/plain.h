// A checkpoint, used with no pipeline.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <filesystem>
#include <string>
#include <utility>
#include <vector>

namespace torch::optim {
class Optimizer;
}  // namespace torch::optim

namespace headrace {

namespace detail {
int64_t load_plain(const std::filesystem::path& path,
                   const std::vector<std::pair<std::string, at::Tensor>>& parameters,
                   const std::vector<std::pair<std::string, at::Tensor>>& buffers,
                   torch::optim::Optimizer* optimizer);
}  // namespace detail

/// Whether a save to `path` has ever finished. The folder alone may be that of a killed one.
bool is_checkpoint(const std::filesystem::path& path);

/// `Pipeline::load` for the unsplit model: a module holder, or a pointer to a module.
template <class Module>
int64_t load(const std::filesystem::path& path, const Module& model) {
  return detail::load_plain(path, model->named_parameters().pairs(), model->named_buffers().pairs(),
                            nullptr);
}

template <class Module>
int64_t load(const std::filesystem::path& path, const Module& model,
             torch::optim::Optimizer& optimizer) {
  return detail::load_plain(path, model->named_parameters().pairs(), model->named_buffers().pairs(),
                            &optimizer);
}

}  // namespace headrace
