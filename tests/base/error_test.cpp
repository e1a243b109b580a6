// Errors and warnings.
#include "headrace/base/error.h"

#include <gmock/gmock.h>

#include <string>
#include <vector>

namespace headrace {
namespace {

TEST(Fail, ThrowsTheChosenTypeWithThePartsJoined) {
  EXPECT_THAT([] { fail<ArgumentError>("step: got ", 3, " rows."); },
              testing::ThrowsMessage<ArgumentError>(testing::StrEq("step: got 3 rows.")));
}

TEST(Fail, EveryTypeIsAnError) {
  EXPECT_THROW(fail("plain"), Error);
  EXPECT_THROW(fail<ArgumentError>("argument"), Error);
  EXPECT_THROW(fail<CaptureError>("capture"), Error);
}

TEST(Warn, PrintsToStandardErrorByDefault) {
  testing::internal::CaptureStderr();
  warn("slow");
  EXPECT_EQ(testing::internal::GetCapturedStderr(), "headrace: warning: slow\n");
}

TEST(Warn, ReachesAHandlerThatMayItselfWarn) {
  std::vector<std::string> seen;
  const WarningHandler previous = set_warning_handler([&](const std::string& message) {
    seen.push_back(message);
    if (message == "outer") {
      warn("inner");
    }
  });
  warn("outer");
  set_warning_handler(previous);
  EXPECT_THAT(seen, testing::ElementsAre("outer", "inner"));
}

}  // namespace
}  // namespace headrace
