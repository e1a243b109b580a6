// The `headrace` command: declares its options and hands them to a subcommand.
#include <CLI/CLI.hpp>
#include <exception>
#include <iostream>
#include <string>

#include "cli/info_command.h"
#include "cli/schedule_command.h"
#include "headrace/base/error.h"
#include "headrace/base/version.h"
#include "headrace/schedule/generate.h"

namespace headrace::cli {
namespace {

constexpr int kFailureStatus = 1;
constexpr int kUsageStatus = 2;

constexpr const char* kScheduleFooter =
    R"(F is forward, I the gradient of a stage's inputs, W that of its weights, B both.
Costs and memory are for one micro-batch through one rank's whole share of the model.
F adds 1 to memory, I frees all but --kept-for-w, W frees the rest. 1f1b needs P.
The bubble is 1 - M(F+I+W)/T, where T is the last finish (step) or the longest time
from one rank's first action to its last (span).

Examples:
  headrace schedule zb-v --ranks 4 --microbatches 8
  headrace schedule auto --ranks 8 --microbatches 24 --cost 18.5,18.1,9.3,0.6 --memory 6
  headrace schedule 1f1b --ranks 4 --microbatches 8 --csv > 1f1b.csv)";

void add_size_options(CLI::App& command, ScheduleRequest& request) {
  command.add_option("NAME", request.name, join(schedule::names()) + ", or auto for the fastest")
      ->type_name("")
      ->required();
  command.add_option("--ranks", request.ranks, "Ranks in the pipeline")->type_name("P")->required();
  command.add_option("--microbatches", request.microbatches, "Micro-batches in a step")
      ->type_name("M")
      ->required();
}

void add_cost_options(CLI::App& command, ScheduleRequest& request) {
  command
      .add_option("--cost", request.cost,
                  concat("Time of each pass and of a message (default: ", request.cost, ")"))
      ->type_name("F,I,W[,LATENCY]");
  command
      .add_option_function<double>(
          "--memory", [&request](double memory) { request.memory = memory; },
          "Activation limit per rank (default for auto: P)")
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
          "The time that the bubble and auto go by (default: step)")
      ->type_name("step|span")
      ->check(CLI::IsMember({"step", "span"}).description(""));
}

void add_format_options(CLI::App& command, ScheduleRequest& request) {
  CLI::Option* csv = command.add_flag_callback(
      "--csv", [&request] { request.format = Format::csv; },
      "Print only the actions, in PyTorch's compute-only format");
  command
      .add_flag_callback(
          "--json", [&request] { request.format = Format::json; },
          "Print the figures and the times of every action")
      ->excludes(csv);
}

void add_schedule_command(CLI::App& app, ScheduleRequest& request) {
  CLI::App& command =
      *app.add_subcommand("schedule", "Draw a pipeline schedule, with its bubble and peak memory");
  add_size_options(command, request);
  add_cost_options(command, request);
  add_format_options(command, request);
  command.footer(kScheduleFooter);
  command.callback([&request] { std::cout << run_schedule(request); });
}

int run(int argc, const char* const* argv) {
  CLI::App app("Pipeline-parallel training for PyTorch models.", "headrace");
  app.set_version_flag("--version", std::string(kVersion));
  app.require_subcommand(0, 1);
  ScheduleRequest request;
  add_schedule_command(app, request);
  app.add_subcommand("info", "Show versions, transports, the kernel compiler and its cache")
      ->callback([] { std::cout << run_info(); });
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
