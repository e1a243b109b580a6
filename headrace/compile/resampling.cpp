#include "headrace/compile/resampling.h"

#include <ATen/Parallel.h>

#include <algorithm>
#include <array>
#include <utility>

#include "headrace/compile/operator_step.h"
#include "headrace/graph/traits.h"

namespace headrace::compile {
namespace {

constexpr int64_t kFewestForThread = 32768;  // pixels

bool has_only(const graph::Node& node, std::string_view name, int64_t number) {
  return std::ranges::all_of(node.argument(name)->constant.toIntVector(),
                             [&](int64_t each) { return each == number; });
}

bool has_windows_of_two(const graph::Node& node, bool is_pooling) {
  if (is_pooling) {
    return has_only(node, "kernel_size", 2) && has_only(node, "stride", 2) &&
           has_only(node, "padding", 0) && node.argument("divisor_override")->constant.isNone();
  }
  return std::ranges::all_of(std::array{"scales_h", "scales_w"}, [&](const char* name) {
    return node.argument(name)->constant.toOptional<double>().value_or(2) == 2;
  });
}

template <class Element>
void sum_windows(const Element* upper, const Element* lower, Element* to, int64_t width,
                 float scale) {
#pragma omp simd
  for (int64_t i = 0; i < width; ++i) {
    const float sum = static_cast<float>(upper[2 * i]) + static_cast<float>(upper[(2 * i) + 1]) +
                      static_cast<float>(lower[2 * i]) + static_cast<float>(lower[(2 * i) + 1]);
    to[i] = sum * scale;
  }
}

template <class Element>
void fill_windows(const Element* from, Element* to, int64_t width, float scale) {
#pragma omp simd
  for (int64_t i = 0; i < width; ++i) {
    const Element each = static_cast<float>(from[i]) * scale;
    to[2 * i] = each;
    to[(2 * i) + 1] = each;
  }
  std::copy_n(to, 2 * width, to + (2 * width));
}

template <class Element>
class ResamplingStep final : public OperatorStep {
 public:
  ResamplingStep(const graph::Graph& graph, const graph::Node& node, bool shrinks, float scale)
      : OperatorStep(graph, node), shrinks_(shrinks), scale_(scale) {
    destinations[0].home = Home::planned;
  }

  void run(Machine& machine) const override {
    const at::Tensor image = machine.read(*node_.operand(0));
    at::Tensor result = machine.allocate(writes[0], graph_.type(writes[0]));
    const c10::IntArrayRef small = (shrinks_ ? result : image).sizes();
    const c10::IntArrayRef strides = image.strides();
    const auto* const pixels = image.const_data_ptr<Element>();
    auto* const results = result.mutable_data_ptr<Element>();
    const int64_t area = result.size(2) * result.size(3);
    const int64_t grain = at::divup(kFewestForThread, area);
    at::parallel_for(0, small[0] * small[1], grain, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        run_plane(pixels + (i / small[1] * strides[0]) + (i % small[1] * strides[1]), strides[2],
                  results + (i * area), small[2], small[3]);
      }
    });
    machine.set(writes[0], std::move(result));
  }

 private:
  // The sizes are those of the smaller image.
  void run_plane(const Element* from, int64_t stride, Element* to, int64_t height,
                 int64_t width) const {
    for (int64_t row = 0; row < height; ++row) {
      if (shrinks_) {
        const Element* upper = from + (2 * row * stride);
        sum_windows(upper, upper + stride, to + (row * width), width, scale_);
      } else {
        fill_windows(from + (row * stride), to + (4 * row * width), width, scale_);
      }
    }
  }

  bool shrinks_;
  float scale_;
};

}  // namespace

std::unique_ptr<Step> make_resampling(const graph::Graph& graph, const graph::Node& node) {
  const bool is_pooling = graph::is_one_of(node.op, {"avg_pool2d", "avg_pool2d_backward"});
  if ((!is_pooling &&
       !graph::is_one_of(node.op, {"upsample_nearest2d", "upsample_nearest2d_backward"})) ||
      !node.op.schema().overload_name().empty() || !has_windows_of_two(node, is_pooling))
    return nullptr;
  const graph::TensorType& image = node.operand(0)->type;
  const graph::TensorType& result = graph.type(node.results[0]);
  const bool shrinks = is_pooling != node.name().ends_with("backward");
  const c10::DimVector& large = shrinks ? image.sizes : result.sizes;
  const c10::DimVector& small = shrinks ? result.sizes : image.sizes;
  if (!result.device.is_cpu() || result.dim() != 4 || result.numel() == 0 ||
      !result.is_contiguous() || image.dtype != result.dtype || image.negative ||
      image.strides[3] != 1 || large[2] != 2 * small[2] || large[3] != 2 * small[3])
    return nullptr;
  const float scale = is_pooling ? 0.25 : 1;
  if (result.dtype == c10::kFloat)
    return std::make_unique<ResamplingStep<float>>(graph, node, shrinks, scale);
  if (result.dtype == c10::kBFloat16)
    return std::make_unique<ResamplingStep<c10::BFloat16>>(graph, node, shrinks, scale);
  return nullptr;
}

}  // namespace headrace::compile
