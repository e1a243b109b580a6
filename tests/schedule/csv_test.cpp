// Reading PyTorch's schedule CSV.
#include "headrace/schedule/csv.h"

#include <filesystem>
#include <vector>

#include "headrace/codegen/disk_cache.h"
#include "headrace/schedule/generate.h"
#include "headrace/schedule/label.h"
#include "headrace/schedule/sizes.h"
#include "tests/schedule/support.h"

namespace headrace::schedule {
namespace {

using namespace std::string_literals;
using testing::HasSubstr;

Schedule two_ranks() { return Schedule(rows_from({"0F0 0F1 0B0 0B1", "1F0 1B0 1F1 1I1 1W1"})); }

std::string csv_refusal(std::string_view text) {
  return refusal_of([&] { Schedule::from_csv(text); });
}

std::string repeated(std::string_view piece, size_t times) {
  std::string text;
  for (size_t count = 0; count < times; ++count) text += piece;
  return text;
}

TEST(Csv, SchedulesAreEqualByTheirActionsAlone) {
  EXPECT_EQ(Schedule(two_ranks().rows(), "other"), two_ranks());
  EXPECT_NE(make_schedule("1f1b", 2, 2), make_schedule("gpipe", 2, 2));
}

TEST(Csv, ReadsWhatEveryFamilyWrites) {
  for (const std::string_view name : names()) {
    const Schedule schedule = make_schedule(name, 4, 11);
    EXPECT_EQ(Schedule::from_csv(schedule.csv()), schedule) << name;
  }
}

TEST(Csv, ReadsFilesAsPeopleSaveThem) {
  for (const char* text : {
           "0F0,0F1,0B0,0B1\n1F0,1B0,1F1,1I1,1W1",
           "\ufeff0F0,0F1,0B0,0B1\r\n1F0,1B0,1F1,1I1,1W1\r\n",
           "0F0,0F1,0B0,0B1\r1F0,1B0,1F1,1I1,1W1\r",
           "0F0,0F1,0B0,0B1\r\r\n1F0,1B0,1F1,1I1,1W1\r\r\n",
           ",,\n0F0,0F1,,0B0,0B1,\n\n,1F0,1B0,1F1,1I1,1W1\n,,,\n \n",
           "\ufeff\"0F0\",\"\", \" 0F1\" ,0B0,\"0B1\n\"\n1F0 ,\t1B0,\u00a01F1,1I1,1W1\n",
           "0F0;0F1;;0B0;0B1\n\"(1F0;1B0)OVERLAP_F_B\";(1F1;1I1)OVERLAP_F_B;1W1\n",
           "0F0\t0F1\t\t0B0\t0B1\n\t1F0\t(1B0;1F1)OVERLAP_F_B\t1I1\t1W1\n",
           "0F0,(0F1; 0B0)OVERLAP_F_B,0B1\n01F00,1B0,1F1,1I1,1W1\n",
           "0UNSHARD,0F0,0SEND_F0,0F1,0RECV_B0,0B0,0B1,0RESHARD\n1F0,1B0,1F1,1I1,1W1\n",
           "0F0,0F1,0B0,0B1\n1RECV_F0,1F0,1B0,1SEND_B0,1F1,1I1,1W1,1REDUCE_GRAD\n",
       }) {
    EXPECT_EQ(Schedule::from_csv(text), two_ranks()) << text;
  }
}

TEST(Csv, NamesABadCellAndWhatIsLegal) {
  EXPECT_EQ(
      csv_refusal("0F0,0B0\r\n\r\n,1F0,1X0\r\n"),
      "Schedule: the CSV, row 3, column 3 (C3): \"1X0\" is not an action. A cell is blank; or "
      "a stage, then F, I, W, B, SEND_F, RECV_F, SEND_B or RECV_B, then a micro-batch, as in "
      "2F0; or a stage, then UNSHARD, RESHARD or REDUCE_GRAD; or an overlap, as in "
      "(0F3;7B1)OVERLAP_F_B.");
}

TEST(Csv, CountsCellsAsASpreadsheetDoes) {
  EXPECT_THAT(csv_refusal(std::string(27, ',') + "x"), HasSubstr("row 1, column 28 (AB1)"));
  EXPECT_THAT(csv_refusal("\"0F0\n\",0B0\n1F0,\"x,y\""), HasSubstr("column 2 (B2): \"x,y\""));
  EXPECT_THAT(csv_refusal("(0F0;0B0)OVERLAP_F_B;x"), HasSubstr("(B1)"));
}

TEST(Csv, RefusesCellsThatAreNearlyRight) {
  for (const char* cell : {"0F", "F0", "-1F0", "0F-1", "+0F0", "0F0x", "0F1.0", "0 F 0", "0SEND_F",
                           "0SEND_W0", "0FF0", "()OVERLAP_F_B", "(0F0;0B0)", "(0F0;0B0",
                           "(0F0;)OVERLAP_F_B", "((0F0;0B0)OVERLAP_F_B)OVERLAP_F_B"}) {
    EXPECT_THAT(csv_refusal(concat("0F0,", cell, ",0B0")),
                HasSubstr(concat("(B1): \"", cell, "\" is not an action.")));
  }
}

TEST(Csv, NamesTheCause) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"", "the CSV is empty"},
      {"\ufeff,,\r\n", "the CSV is empty"},
      {"\xff\xfe\x30\0F\0"s, "is UTF-16 or UTF-32 text. Save it as CSV in UTF-8."},
      {"0\0F\0"s, "is UTF-16, UTF-32 or not text at all"},
      {"PK\x03\x04", "is a workbook"},
      {"0F0 0B0", "with commas between cells"},
      {"0F0|0B0", "with commas between cells"},
      {"0F0,\"0B0\n1F0,1B0", "Its quotes do not pair up"},
      {"0f0,0b0", "Letters are upper case"},
      {"rank 0,0F0,0B0", "column of rank names"},
      {",0,1\n0,0F0,0B0", "Remove any title, header"},
      {"0F0,0B0\u200b\x1b", R"("0B0\xe2\x80\x8b\x1b")"},
      {"0F0,0B0\n1UNSHARD\n", "row 2 has no F, I, W or B"},
  };
  for (const auto& [text, message] : cases) EXPECT_THAT(csv_refusal(text), HasSubstr(message));
}

TEST(Csv, LocatesTheActionThatTheVerifierNames) {
  EXPECT_THAT(csv_refusal("0F0,,0B0,0F0"),
              HasSubstr(" 0F0 is at row 1, column 1 (A1) and at row 1, column 4 (D1)."));
  EXPECT_EQ(csv_refusal("0F0,0I0"), refusal_of([] { Schedule(rows_from({"0F0 0I0"})); }));
}

TEST(Csv, RefusesAbsurdSizes) {
  for (const char* cell :
       {"99999999999999999999999F0", "0F4294967296", "2147483647F2147483647", "60000F60000"}) {
    EXPECT_THAT(csv_refusal(cell), HasSubstr(concat("(A1): \"", cell, "\" is over the limit")));
  }
  EXPECT_THAT(csv_refusal(repeated("0F0\n", kMaxStages + 1)), HasSubstr("row past the limit"));
  EXPECT_LT(csv_refusal(std::string(1'000'000, 'x')).size(), 500);
}

TEST(Csv, LoadsAFileUnderItsName) {
  const codegen::ScratchFolder folder(testing::TempDir());
  const std::filesystem::path file = folder.path() / "mine.csv";
  const auto refusal = [](const auto& path) { return refusal_of([&] { Schedule::load(path); }); };
  EXPECT_THAT(refusal(file), HasSubstr("mine.csv\": No such file"));
  EXPECT_THAT(refusal(folder.path()), HasSubstr("Is a directory"));
  codegen::write_file(file, two_ranks().csv());
  EXPECT_EQ(Schedule::load(file), two_ranks());
  EXPECT_EQ(Schedule::load(file).name(), "mine.csv");
  EXPECT_THAT(refusal(file.string() + '\0'), HasSubstr("Invalid argument"));
  std::filesystem::resize_file(file, kMaxCsvBytes + 1);
  EXPECT_THAT(refusal(file), HasSubstr("mine.csv\" is over the limit of 268435456 bytes"));
}

TEST(Csv, TellsTextFromAPath) {
  for (const char* text : {"0F0,0B0", "x\n", "0F0", "(0F0;0B0)OVERLAP_F_B"}) {
    EXPECT_TRUE(looks_like_csv(text)) << text;
  }
  for (const char* path : {"1f1b.csv", "0F0.csv", "1F1B", ""}) {
    EXPECT_FALSE(looks_like_csv(path)) << path;
  }
}

std::string draw_piece(std::mt19937& random, const std::vector<std::string>& pieces) {
  return pieces[draw_between(random, 0, static_cast<int>(pieces.size()) - 1)];
}

Schedule draw_named(std::mt19937& random) {
  const std::string_view name = names()[random() % names().size()];
  const int ranks = draw_between(random, 1, 4);
  return make_schedule(name, ranks, draw_between(random, 1, 5));
}

/// The schedule's CSV with a random choice of everything that should not matter.
std::string draw_saved(std::mt19937& random, const Schedule& schedule) {
  const std::string separator = draw_piece(random, {",", ";", "\t"});
  std::string text = draw_piece(random, {"", "\ufeff"});
  for (const auto& row : schedule.rows()) {
    for (const Action& action : row) {
      const std::string quote = draw_piece(random, {"", "\""});
      text += concat(draw_piece(random, {"", " "}), quote, action, quote, separator);
      text += draw_piece(random, {"", "", separator, "0SEND_F0" + separator});
    }
    text += draw_piece(random, {"\n", "\r\n", "\r", "\n\n"});
  }
  return text;
}

void damage(std::mt19937& random, std::string& text) {
  const std::string byte(1, static_cast<char>(random()));
  const std::string piece = draw_piece(random, {byte, "", ",", ";", "\t", "\"", "\r", "\n", "(",
                                                ")OVERLAP_F_B", "7", "99999999999"});
  const size_t position = random() % (text.size() + 1);
  text.replace(position, random() % 4, piece);
}

TEST(CsvFuzz, HowAFileIsSavedChangesNothing) {
  for (int seed = 0; seed < 500; ++seed) {
    std::mt19937 random(seed);
    const Schedule schedule = draw_named(random);
    SCOPED_TRACE(concat("seed ", seed));
    EXPECT_EQ(Schedule::from_csv(draw_saved(random, schedule)), schedule);
  }
}

TEST(CsvFuzz, ABadCellIsFoundWhereItWasPut) {
  for (int seed = 0; seed < 500; ++seed) {
    std::mt19937 random(seed);
    std::string text = draw_named(random).csv();
    const size_t position = text.find_first_of("FIWB", random() % (text.size() - 2));
    text.at(position) = '?';
    const std::string before = text.substr(0, position);
    const auto row = std::ranges::count(before, '\n') + 1;
    const auto column = std::ranges::count(before.substr(before.rfind('\n') + 1), ',') + 1;
    EXPECT_THAT(csv_refusal(text), HasSubstr(concat("row ", row, ", column ", column, " (")))
        << "seed " << seed;
  }
}

TEST(CsvFuzz, DamageGivesAScheduleOrAShortPrintableRefusal) {
  for (int seed = 0; seed < 5000; ++seed) {
    SCOPED_TRACE(concat("seed ", seed));
    std::mt19937 random(seed);
    std::string text = draw_saved(random, draw_named(random));
    for (int edits = draw_between(random, 1, 4); edits > 0; --edits) damage(random, text);
    try {
      const Schedule schedule = Schedule::from_csv(text);
      EXPECT_EQ(Schedule::from_csv(schedule.csv()), schedule);
    } catch (const ArgumentError& error) {
      EXPECT_THAT(error.what(), testing::StartsWith("Schedule: "));
      EXPECT_EQ(printable(error.what(), 600), error.what());
    }
  }
}

}  // namespace
}  // namespace headrace::schedule
