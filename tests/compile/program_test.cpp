// What each pass of a compiled stage holds.
#include "headrace/compile/program.h"

#include <gmock/gmock.h>

#include "headrace/compile/decompose.h"
#include "tests/support/models.h"

namespace headrace::compile {
namespace {

using ::testing::ContainsRegex;
using ::testing::HasSubstr;
using testing::Net;
using ::testing::Not;

// The text of each stage's F, I and W, for a net that is cut at its marks.
std::vector<std::array<std::string, 3>> compiled_text(int layers, Net::Forward loss) {
  const auto net = Net::make(layers, std::move(loss));
  graph::Capture capture = capture_of(*net, testing::random_rows(4));
  const graph::Cut cut = graph::cut_at_markers(capture);
  decompose(capture.graph);
  std::vector<std::array<std::string, 3>> stages;
  for (const Program& program : Program::compile(capture, partition(capture, cut))) {
    const std::string text = program.text(graph::Printer(capture));
    const size_t input = text.find("\nI:\n");
    const size_t weight = text.find("\nW:\n");
    stages.push_back(
        {text.substr(0, input), text.substr(input, weight - input), text.substr(weight)});
  }
  return stages;
}

int occurrences(const std::string& text, const std::string& part) {
  int count = 0;
  for (size_t at = text.find(part); at != std::string::npos; at = text.find(part, at + 1)) ++count;
  return count;
}

TEST(Program, AccumulatesWeightGradientsInsideTheProductsOfW) {
  const auto last = compiled_text(3, [](Net& net, const at::Tensor& x) {
                      const at::Tensor y = net.layer(0, x).tanh();
                      graph::mark("");
                      return net.layer(2, net.layer(1, y).tanh()).square().sum();
                    }).at(1);
  EXPECT_EQ(occurrences(last[kInputGradient], "aten::mm"), 2) << last[kInputGradient];
  EXPECT_THAT(last[kInputGradient], Not(HasSubstr("grad %")));
  EXPECT_EQ(occurrences(last[kWeightGradient], "aten::mm"), 2) << last[kWeightGradient];
  for (const char* name : {"l1", "l2"}) {
    EXPECT_THAT(last[kWeightGradient],
                ContainsRegex(concat("grad %", name, ".weight [^\n]* inside [^\n]*aten::mm")));
  }
}

TEST(Program, FusesBiasAndGeluIntoOneKernel) {
  const std::string forward = compiled_text(1, [](Net& net, const at::Tensor& x) {
                                return at::gelu(net.layer(0, x)).sum();
                              }).at(0)[kForward];
  EXPECT_EQ(occurrences(forward, "kernel"), 1) << forward;
  EXPECT_THAT(forward, ContainsRegex("kernel .4, 8. [{][^}]*aten::add[^}]*aten::gelu[^}]*[}]"));
}

TEST(Program, CountsWhatEachPassHolds) {
  const auto net = Net::make(2, [](Net& net, const at::Tensor& x) {
    const at::Tensor y = net.layer(0, x);
    graph::mark("");
    return net.layer(1, y.sin().sin().sin()).sum();
  });
  graph::Capture capture = capture_of(*net, testing::random_rows(4));
  const graph::Cut cut = graph::cut_at_markers(capture);
  const auto matrices = [](const Section& section) {
    return section.held_bytes / (4 * Net::kWidth * int64_t{sizeof(float)});
  };
  const std::vector<Sections> all = partition(capture, cut);
  EXPECT_EQ(matrices(all[0][kForward]), 1);        // x
  EXPECT_EQ(matrices(all[0][kInputGradient]), 2);  // and the gradient of y
  EXPECT_EQ(matrices(all[1][kForward]), 4);        // y and the three sines
  EXPECT_EQ(all[1][kWeightGradient].held_bytes, 0);
  EXPECT_EQ(matrices(partition_with_min_cut(capture, cut)[1][kForward]), 1);
}

TEST(Program, SendsNoGradientOfATiedWeight) {
  const auto stages = compiled_text(1, [](Net& net, const at::Tensor& x) {
    const at::Tensor y = net.layer(0, x).tanh();
    graph::mark("");
    return y.mm(net.weight(0)).square().sum();
  });
  for (const auto& stage : stages) {
    EXPECT_EQ(occurrences(stage[kWeightGradient], "grad %l0.weight"), 1);
  }
  EXPECT_THAT(stages.at(1)[kInputGradient], ContainsRegex("send %[0-9]+: f32.4, 8. to 0$"));
}

}  // namespace
}  // namespace headrace::compile
