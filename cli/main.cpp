// The `headrace` command: declares its options and hands them to a subcommand.
#include <CLI/CLI.hpp>
#include <exception>
#include <iostream>
#include <string>

#include "cli/check_command.h"
#include "cli/info_command.h"
#include "cli/schedule_command.h"
#include "headrace/base/error.h"
#include "headrace/base/version.h"
#include "headrace/schedule/generate.h"
#include "headrace/schedule/sizes.h"

namespace headrace::cli {
namespace {

constexpr int kFailureStatus = 1;
constexpr int kUsageStatus = 2;

constexpr const char* kMainFooter = R"(Each subcommand has its own --help.

Examples:
  headrace schedule zb-v --ranks 4 --microbatches 8
  headrace schedule 1f1b --ranks 4 --microbatches 8 --csv > 1f1b.csv
  headrace check 1f1b.csv --cost 2,2,1,0.1
  headrace info)";

constexpr const char* kUnitsFooter =
    R"(F is forward, I the gradient of a stage's inputs, W that of its weights, B both.
Costs and memory are for one micro-batch through one rank's whole share of the model.
F adds 1 to memory, I frees all but --kept-for-w, W frees the rest. 1f1b needs P.
The bubble is 1 - M(F+I+W)/T, where T is the last finish (step) or the longest time
from one rank's first action to its last (span).

)";

constexpr const char* kScheduleExamples = R"(Examples:
  headrace schedule zb-v --ranks 4 --microbatches 8
  headrace schedule auto --ranks 8 --microbatches 24 --cost 18.5,18.1,9.3,0.6 --memory 6
  headrace schedule 1f1b --ranks 4 --microbatches 8 --csv > 1f1b.csv
  headrace schedule zb-h1 --ranks 4 --microbatches 8 --svg zb-h1.svg)";

constexpr const char* kCheckFooter =
    R"(The file has a row per rank and cells such as 0F3, 2I0, 2W0 and 1B5: stage, pass and
micro-batch. Blank cells and PyTorch's send, receive and sharding cells are skipped.
The status is 0 for a valid schedule. Otherwise it is 2, and the message names the bad
cell, the missing action, the wrong order or the deadlock.

Examples:
  headrace schedule 1f1b --ranks 4 --microbatches 8 --csv > mine.csv
  headrace check mine.csv
  headrace check mine.csv --cost 2,2,1,0.1 --memory 4 --svg mine.svg
  headrace check mine.csv --trace mine.json)";

constexpr const char* kInfoFooter = R"x(Examples:
  headrace info
  cmake -S . -B build -DHeadrace_DIR="$(headrace info --cmake-dir)")x";

void add_size_options(CLI::App& command, ScheduleRequest& request) {
  command.add_option("NAME", request.name, join(schedule::names()) + ", or auto for the fastest")
      ->type_name("")
      ->required();
  command.add_option("--ranks", request.ranks, "Ranks in the pipeline")->type_name("P")->required();
  command.add_option("--microbatches", request.microbatches, "Micro-batches in a step")
      ->type_name("M")
      ->required();
  command
      .add_option_function<int>(
          "--stages-per-rank", [&request](int count) { request.stages_per_rank = count; },
          concat("For interleaved, looped-bfs and interleaved-zb (default: 2), and for auto ",
                 "(default: the best from 1 to ", schedule::kMostSearchedStagesPerRank, ")"))
      ->type_name("V");
}

void add_timing_options(CLI::App& command, TimingRequest& request, const char* memory_help) {
  command
      .add_option("--cost", request.cost,
                  concat("Time of each pass and of a message (default: ", request.cost, ")"))
      ->type_name("F,I,W[,LATENCY]");
  command
      .add_option_function<double>(
          "--memory", [&request](double memory) { request.memory = memory; }, memory_help)
      ->type_name("N");
  command
      .add_option("--kept-for-w", request.kept_for_w,
                  concat("Memory that I leaves for W (default: ", request.kept_for_w, ")"))
      ->type_name("FRACTION");
  command
      .add_option_function<std::string>(
          "--objective",
          [&request](const std::string& word) {
            request.objective =
                word == "span" ? schedule::Objective::span : schedule::Objective::step;
          },
          "The time T that counts (default: step)")
      ->type_name("step|span")
      ->check(CLI::IsMember({"step", "span"}).description(""));
}

CLI::Option* add_file_option(CLI::App& command, OutputRequest& request, const char* name,
                             Format format, const char* help) {
  const auto choose = [&request, format](const std::string& file) { request = {format, file}; };
  return command.add_option_function<std::string>(name, choose, help)->type_name("FILE");
}

void add_output_options(CLI::App& command, OutputRequest& request) {
  CLI::App& group = *command.add_option_group("Output", "Instead of a timeline in the terminal");
  group.add_flag_callback(
      "--csv", [&request] { request.format = Format::csv; },
      "Print only the actions, in PyTorch's compute-only format");
  group.add_flag_callback(
      "--json", [&request] { request.format = Format::json; },
      "Print the figures and the times of every action");
  add_file_option(group, request, "--svg", Format::svg, "Draw the timeline as SVG");
  add_file_option(group, request, "--trace", Format::trace,
                  "Write the timeline for Perfetto (.json) or as SVG (.svg)");
  group.require_option(0, 1);
}

void add_schedule_command(CLI::App& app, ScheduleRequest& request) {
  CLI::App& command =
      *app.add_subcommand("schedule", "Draw a pipeline schedule, with its bubble and peak memory");
  add_size_options(command, request);
  add_timing_options(command, request.timing, "Activation limit per rank (default for auto: P)");
  add_output_options(command, request.output);
  command.footer(concat(kUnitsFooter, kScheduleExamples));
  command.callback([&request] { std::cout << run_schedule(request); });
}

void add_check_command(CLI::App& app, CheckRequest& request) {
  CLI::App& command = *app.add_subcommand("check", "Verify and time a schedule written elsewhere");
  command.add_option("FILE", request.file, "A schedule in PyTorch's CSV format")
      ->type_name("")
      ->required();
  add_timing_options(command, request.timing, "Fail if a rank's activations exceed this");
  add_output_options(command, request.output);
  command.footer(concat(kUnitsFooter, kCheckFooter));
  command.callback([&request] { std::cout << run_check(request); });
}

void add_info_command(CLI::App& app) {
  CLI::App& command =
      *app.add_subcommand("info", "Show versions, devices, transports and the kernel compiler");
  const CLI::Option* cmake_dir =
      command.add_flag("--cmake-dir")
          ->description("Print only the folder that holds HeadraceConfig.cmake");
  command.footer(kInfoFooter);
  command.callback([cmake_dir] { std::cout << (*cmake_dir ? run_cmake_dir() : run_info()); });
}

int run(int argc, const char* const* argv) {
  CLI::App app("Pipeline-parallel training for PyTorch models.", "headrace");
  app.set_version_flag("--version", std::string(kVersion));
  app.require_subcommand(0, 1);
  ScheduleRequest schedule_request;
  add_schedule_command(app, schedule_request);
  CheckRequest check_request;
  add_check_command(app, check_request);
  add_info_command(app);
  app.footer(kMainFooter);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kUsageStatus;
  }
  if (app.get_subcommands().empty()) {
    std::cerr << app.help();
    return kUsageStatus;
  }
  if (!std::cout.flush()) {
    fail("cannot write to standard output.");
  }
  return 0;
}

}  // namespace
}  // namespace headrace::cli

int main(int argc, char** argv) {
  try {
    return headrace::cli::run(argc, argv);
  } catch (const headrace::ArgumentError& error) {
    std::cerr << "headrace: " << error.what() << '\n';
    return headrace::cli::kUsageStatus;
  } catch (const std::exception& error) {
    std::cerr << "headrace: " << error.what() << '\n';
    return headrace::cli::kFailureStatus;
  }
}
