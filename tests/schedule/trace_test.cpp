// Timelines as SVG and for Perfetto, and the files that hold them.
#include "headrace/schedule/trace.h"

#include <sys/resource.h>

#include <cmath>
#include <csignal>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "headrace/codegen/disk_cache.h"
#include "headrace/schedule/generate.h"
#include "headrace/schedule/label.h"
#include "tests/schedule/support.h"

namespace headrace::schedule {
namespace {

namespace fs = std::filesystem;
using namespace std::string_literals;
using testing::HasSubstr;
using testing::Not;

Schedule two_stages() { return Schedule(rows_from({"0F0 0B0", "1F0 1B0"})); }

/// A clock's readings in seconds, and nothing else.
Timeline measured_timeline() {
  return {.ranks = {{{{100, 100.001}, {100.004, 100.008}}},
                    {{{100.001, 100.002}, {100.002, 100.004}}}}};
}

std::string simulated_svg(const Schedule& schedule, const StageCost& share = {}) {
  return draw_svg(schedule,
                  simulate(schedule, even_costs(schedule.ranks(), schedule.stages(), share)));
}

TEST(Label, KeepsTextAndReplacesTheRest) {
  EXPECT_EQ(printable("a<é>层😀"), "a<é>层😀");
  EXPECT_EQ(printable("\0|\n|\x1b|\x7f|\u009b|\xef\xbf\xbf"s), "�|�|�|�|�|�");
  EXPECT_EQ(printable("\xff|\xe5\xb1"), "�|�");
  EXPECT_EQ(printable("😀😀😀😀", 2), "😀😀…");
  EXPECT_EQ(printable("😀😀", 2), "😀😀");
}

TEST(Trace, PerfettoGetsASlicePerActionInMicroseconds) {
  const auto trace = nlohmann::json::parse(perfetto_json(
      two_stages(), measured_timeline(), {.unit = TimeUnit::seconds, .stage_labels = {"a", ""}}));
  std::vector<std::string> slices;
  for (const auto& event : trace.at("traceEvents")) {
    if (event.at("ph") != "X") continue;
    slices.push_back(concat(event.at("tid"), ' ', event.at("name"), ' ', event.at("ts"), ' ',
                            event.at("dur"), ' ', event.at("args").value("label", "-")));
  }
  EXPECT_THAT(slices,
              testing::ElementsAre(R"(1 "0F0" 0.0 1000.0 a)", R"(1 "0B0" 4000.0 4000.0 a)",
                                   R"(2 "1F0" 1000.0 1000.0 -)", R"(2 "1B0" 2000.0 2000.0 -)"));
}

TEST(Trace, SvgTakesItsFiguresFromTheIntervals) {
  const std::string svg = draw_svg(two_stages(), measured_timeline(), {.unit = TimeUnit::seconds});
  EXPECT_THAT(svg, HasSubstr("step 8 ms · bubble 50.0%<"));
  EXPECT_THAT(svg, HasSubstr("<title>0B0: 4 ms to 8 ms</title>"));
}

TEST(Trace, LabelsStayText) {
  const std::string name = "</text><x a='\"'>&amp;]]>\\\x01\xff";
  const TraceOptions options{.title = name, .stage_labels = {name, name}};
  const std::string svg = draw_svg(two_stages(), measured_timeline(), options);
  EXPECT_THAT(svg, HasSubstr("stage 1, rank 1: &lt;/text&gt;&lt;x a=&apos;&quot;&apos;&gt;"
                             "&amp;amp;]]&gt;\\��</text>"));
  for (const char* raw : {"<x", "]]>", "\x01", "\xff"}) EXPECT_THAT(svg, Not(HasSubstr(raw)));
  const auto trace =
      nlohmann::json::parse(perfetto_json(two_stages(), measured_timeline(), options));
  EXPECT_EQ(trace.at("traceEvents").back().at("args").at("label"), printable(name));
}

TEST(Trace, SvgHasOnlyFiniteNumbersForAnyCosts) {
  for (const double cost : {0.0, 5e-324, 1e-300, 1e99}) {
    const std::string svg = simulated_svg(two_stages(), {cost, cost, cost});
    for (const char* bad : {"nan", "inf", "='-"}) EXPECT_THAT(svg, Not(HasSubstr(bad))) << cost;
  }
}

TEST(Trace, ALargeScheduleGivesASmallSvgAndNoPerfetto) {
  const Schedule schedule = make_schedule("zb-h1", 256, 2048);
  const Timeline timeline = simulate(schedule, even_costs(256, 256));
  const std::string svg = draw_svg(schedule, timeline);
  EXPECT_LT(svg.size(), 1'000'000);
  EXPECT_THAT(svg, HasSubstr("ranks 248–255"));
  EXPECT_THAT(refusal_of([&] { perfetto_json(schedule, timeline); }),
              HasSubstr("1572864 actions are over the limit of 1048576"));
}

TEST(Trace, RefusesWhatDoesNotMatchTheSchedule) {
  const auto refusal = [](const Timeline& timeline, const TraceOptions& options = {}) {
    return refusal_of([&] { draw_svg(two_stages(), timeline, options); });
  };
  Timeline timeline = measured_timeline();
  EXPECT_THAT(refusal({}), HasSubstr("has 2 ranks but the timeline has 0"));
  EXPECT_THAT(refusal(timeline, {.stage_labels = {"a"}}), HasSubstr("stage_labels has 1"));
  for (const Interval bad : {Interval{101, NAN}, Interval{102, 101}, Interval{99, 101}}) {
    timeline.ranks[1].intervals[1] = bad;
    EXPECT_THAT(refusal(timeline), HasSubstr("trace: 1B0 runs from"));
  }
  timeline.ranks[1].intervals.pop_back();
  EXPECT_THAT(refusal(timeline), HasSubstr("rank 1 has 2 actions but 1 interval."));
}

class TraceFile : public testing::Test {
 protected:
  [[nodiscard]] fs::path path(const char* name) const { return folder_.path() / name; }
  void write(const char* name) const { write_trace(path(name), two_stages(), measured_timeline()); }
  [[nodiscard]] std::string refusal(const char* name) const {
    return refusal_of([&] { write(name); });
  }
  [[nodiscard]] auto files() const { return std::distance(fs::directory_iterator(path("")), {}); }

 private:
  codegen::ScratchFolder folder_{testing::TempDir()};
};

TEST_F(TraceFile, TheExtensionPicksTheFormat) {
  write("a.SVG");
  write("a.json");
  EXPECT_EQ(codegen::read_file(path("a.SVG")), draw_svg(two_stages(), measured_timeline()));
  EXPECT_EQ(codegen::read_file(path("a.json")), perfetto_json(two_stages(), measured_timeline()));
  EXPECT_THAT(refusal("a.png"), HasSubstr("a.png\". End the name with .svg for a picture or"));
  EXPECT_EQ(files(), 2);
}

TEST_F(TraceFile, SaysWhyItCannotWrite) {
  EXPECT_THAT(refusal("absent/a.svg"), HasSubstr("absent/a.svg\": No such file or directory."));
  fs::create_directory(path("folder.svg"));
  EXPECT_THAT(refusal("folder.svg"), HasSubstr("Is a directory"));
}

TEST_F(TraceFile, KeepsLinksAndModes) {
  codegen::write_file(path("real"), "old");
  fs::permissions(path("real"), fs::perms::owner_all);
  fs::create_symlink("real", path("link.svg"));
  write("link.svg");
  EXPECT_THAT(codegen::read_file(path("real")), testing::StartsWith("<svg"));
  EXPECT_EQ(fs::status(path("real")).permissions(), fs::perms::owner_all);
}

TEST_F(TraceFile, AFailedWriteLeavesTheOldFile) {
  codegen::write_file(path("a.svg"), "old");
  rlimit usual{};
  getrlimit(RLIMIT_FSIZE, &usual);
  const rlimit tight{100, usual.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &tight);
  const std::string message = refusal("a.svg");
  setrlimit(RLIMIT_FSIZE, &usual);
  std::signal(SIGXFSZ, handler);
  EXPECT_THAT(message, HasSubstr("File too large"));
  EXPECT_EQ(codegen::read_file(path("a.svg")), "old");
  EXPECT_EQ(files(), 1);
}

}  // namespace
}  // namespace headrace::schedule
