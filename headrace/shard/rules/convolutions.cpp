// Convolutions, pooling and resampling: by batch and by channel, with space whole.
#include "headrace/shard/rules/table.h"

namespace headrace::shard {
namespace {

// `i` and `o` are the input's and the output's channels.
Plan plan_convolution(const ShardedCall& call) {
  const size_t input = call.operand("input");
  const size_t weight = call.operand("weight");
  if (call.dims(weight) < 3) return call.gathering();
  const Labels space(call.dims(weight) - 2, kWhole);
  const int64_t groups = call["groups"].toInt();
  // Rows that each have a kernel of their own are folded into the groups.
  const bool folds_rows = groups > 1 && !call.is_across_ranks() && call.sizes(input)[0] == 1;
  const bool has_channels = groups == 1 || folds_rows;
  const Labels in = (has_channels ? "ni" : "n_") + space;
  const Labels out = (has_channels ? "no" : "n_") + space;
  const bool is_transposed = call["transposed"].toBool();
  const Labels channels = is_transposed ? "io" : "oi";
  Labels kernel = (has_channels ? channels : "__") + space;
  if (folds_rows) kernel[1] = kWhole;
  const Labels bias = out.substr(1, 1);
  Recipe recipe;
  if (call.name() == "convolution") {
    recipe.operands = {in, kernel, bias};
    recipe.results = {out};
    recipe.addends = {2};
  } else {
    recipe.operands = {out, in, kernel};
    recipe.results = {in, kernel, bias};
    recipe.size_arguments = {{"bias_sizes", bias}};
    if (!folds_rows) recipe.whole = "i";  // the bias's gradient does not sum over it
  }
  if (folds_rows) {
    const Sizes& sizes = call.sizes(weight);
    recipe.multiples = {{.label = kernel[0], .base = 'g', .inner = sizes[0] / groups},
                        {.label = is_transposed ? 'o' : 'i', .base = 'g', .inner = sizes[1]}};
    recipe.size_arguments.emplace_back("groups", "g");
  }
  recipe.orders = {call.spec(input).order, call.spec(weight).order};
  return call.plan(recipe);
}

// Every tensor has the same leading dimensions, and then `Count` of its own.
template <size_t Count>
Plan plan_spatial(const ShardedCall& call) {
  if (call.dims() < Count) return call.gathering();
  const Labels labels = layout::numbered_labels(call.dims() - Count) + Labels(Count, kWhole);
  Recipe recipe;
  recipe.operands.assign(call.slots().size(), labels);
  recipe.results.assign(call.op.schema().returns().size(), labels);
  recipe.orders.assign(recipe.results.size(), call.spec().order);
  recipe.size_arguments = {{"input_size", labels}};
  return call.plan(recipe);
}

Plan plan_affine_grid(const ShardedCall& call) {
  const Labels grid = 'n' + Labels(call["size"].toListRef().size() - 1, kWhole);
  Recipe recipe = call.recipe("n__->" + grid);
  recipe.size_arguments = {{"size", grid}};
  return call.plan(recipe);
}

}  // namespace

void add_convolutions(Table& table) {
  table.add({"convolution", "convolution_backward"}, plan_convolution);
  table.add({"upsample_nearest1d", "upsample_nearest1d_backward", "upsample_linear1d",
             "upsample_linear1d_backward", "reflection_pad1d", "reflection_pad1d_backward",
             "replication_pad1d", "replication_pad1d_backward"},
            plan_spatial<1>);
  table.add({"max_pool2d_with_indices",
             "max_pool2d_with_indices_backward",
             "avg_pool2d",
             "avg_pool2d_backward",
             "_adaptive_avg_pool2d",
             "_adaptive_avg_pool2d_backward",
             "adaptive_max_pool2d",
             "adaptive_max_pool2d_backward",
             "upsample_nearest2d",
             "upsample_nearest2d_backward",
             "upsample_bilinear2d",
             "upsample_bilinear2d_backward",
             "upsample_bicubic2d",
             "upsample_bicubic2d_backward",
             "reflection_pad2d",
             "reflection_pad2d_backward",
             "replication_pad2d",
             "replication_pad2d_backward",
             "_upsample_nearest_exact2d",
             "_upsample_nearest_exact2d_backward",
             "_upsample_bilinear2d_aa",
             "_upsample_bilinear2d_aa_backward",
             "_upsample_bicubic2d_aa",
             "_upsample_bicubic2d_aa_backward",
             "max_unpool2d"},
            plan_spatial<2>);
  table.add({"max_pool3d_with_indices", "max_pool3d_with_indices_backward", "avg_pool3d",
             "avg_pool3d_backward", "_adaptive_avg_pool3d", "_adaptive_avg_pool3d_backward",
             "upsample_nearest3d", "upsample_nearest3d_backward", "upsample_trilinear3d",
             "upsample_trilinear3d_backward", "pixel_shuffle", "pixel_unshuffle",
             "adaptive_max_pool3d", "adaptive_max_pool3d_backward", "reflection_pad3d",
             "reflection_pad3d_backward", "replication_pad3d", "replication_pad3d_backward"},
            plan_spatial<3>);
  table.add({"affine_grid_generator"}, plan_affine_grid);
  table.add({"im2col"}, "n___->n__");
  table.add({"col2im"}, "n__->n___");
  table.add({"channel_shuffle"}, "n___->n___");
  table.add({"grid_sampler_2d", "cudnn_grid_sampler"}, "n___,n___->n___");
  table.add({"grid_sampler_2d_backward", "cudnn_grid_sampler_backward"},
            "n___,n___,n___->n___,n___");
}

}  // namespace headrace::shard
