// The HEADRACE_DUMP switches.
#include "headrace/base/environment.h"

#include <gmock/gmock.h>

#include <cstdlib>
#include <optional>
#include <string>

#include "headrace/base/error.h"

namespace headrace {
namespace {

class DumpSwitches : public testing::Test {
 protected:
  static void set(const char* words) { setenv(kVariable, words, 1); }

  void SetUp() override {
    if (const char* words = std::getenv(kVariable)) {
      previous_ = words;
    }
    unsetenv(kVariable);
  }

  void TearDown() override {
    unsetenv(kVariable);
    if (previous_) {
      set(previous_->c_str());
    }
  }

 private:
  static constexpr const char* kVariable = "HEADRACE_DUMP";
  std::optional<std::string> previous_;
};

TEST_F(DumpSwitches, AreOffWhenUnsetOrEmpty) {
  EXPECT_FALSE(dumping(Dump::graph));
  set("");
  EXPECT_FALSE(dumping(Dump::graph));
}

TEST_F(DumpSwitches, SelectTheNamedTopics) {
  set("plan, graph");
  EXPECT_TRUE(dumping(Dump::graph));
  EXPECT_FALSE(dumping(Dump::kernels));
  EXPECT_TRUE(dumping(Dump::plan));
}

TEST_F(DumpSwitches, RejectAnUnknownWordEvenAfterAMatch) {
  set("graph,kernel");
  EXPECT_THAT([] { dumping(Dump::graph); },
              testing::ThrowsMessage<ArgumentError>(
                  testing::StrEq("HEADRACE_DUMP: unknown word \"kernel\". Choose from graph, "
                                 "kernels, plan, program, separated by commas.")));
}

TEST(DumpText, HasATitleAndOneFinalNewline) {
  testing::internal::CaptureStderr();
  dump("plan", "a");
  dump("graph", "b\n");
  EXPECT_EQ(testing::internal::GetCapturedStderr(), "== plan ==\na\n== graph ==\nb\n");
}

}  // namespace
}  // namespace headrace
