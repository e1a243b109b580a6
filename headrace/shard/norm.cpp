#include "headrace/shard/norm.h"

#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/stack.h>

#include <algorithm>

#include "headrace/shard/local_shard.h"

namespace headrace::shard {

std::vector<at::Tensor> norms_by_mesh(const std::vector<at::Tensor>& tensors) {
  struct Squares {
    Grid* grid = nullptr;
    c10::ScalarType dtype = c10::kFloat;
    std::vector<at::Tensor> terms;
  };
  std::vector<Squares> meshes;
  for (const at::Tensor& tensor : tensors) {
    const LocalShard& own = *LocalShard::of(tensor);
    const c10::ScalarType dtype = c10::toRealValueType(tensor.scalar_type());
    auto mesh = std::ranges::find(meshes, own.grid().get(), &Squares::grid);
    if (mesh == meshes.end()) mesh = meshes.insert(mesh, {own.grid().get(), dtype});
    mesh->dtype = c10::promoteTypes(mesh->dtype, dtype);
    int copies = own.grid()->mesh().group().size();
    for (const layout::Part& part : own.layout().parts()) copies /= part.size;
    const at::Tensor norm =
        at::linalg_vector_norm(own.read_as(own.layout().with_pending(0)), 2, std::nullopt, false,
                               c10::promoteTypes(tensor.scalar_type(), c10::kFloat));
    mesh->terms.push_back(norm.to(c10::kDouble).square().div(copies));
  }
  std::vector<at::Tensor> norms;
  for (const auto& [grid, dtype, terms] : meshes) {
    layout::Axes all = 0;
    for (int axis = 0; axis < std::ssize(grid->shape()); ++axis) all |= layout::axis_bit(axis);
    const Layout whole = Layout::replicated({});
    norms.push_back(
        grid->move(at::stack(terms).sum(), whole.with_pending(all), whole, {}).sqrt().to(dtype));
  }
  return norms;
}

}  // namespace headrace::shard
