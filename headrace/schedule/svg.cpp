// Draws a timeline as SVG: a heading, a lane per rank, a time axis, a key and the stages' labels.
#include <algorithm>
#include <array>
#include <cmath>
#include <iomanip>
#include <locale>
#include <numeric>
#include <sstream>
#include <utility>

#include "headrace/base/text.h"
#include "headrace/schedule/drawing.h"
#include "headrace/schedule/label.h"
#include "headrace/schedule/trace.h"

namespace headrace::schedule {
namespace {

// Lengths are in pixels.
constexpr int kEdge = 8;
constexpr int kLanesTop = 56;
constexpr int kLaneHeight = 26;
constexpr int kLanePitch = 30;
constexpr int kLinePitch = 18;
constexpr int kNarrowestPlot = 880;
constexpr int kWidestPlot = 1760;
constexpr double kCharacterWidth = 7;
constexpr double kThinnestBox = 2;

/// Past either, or if most boxes would be too thin to see, shares of time are drawn instead.
constexpr size_t kMaxSvgBoxes = 20'000;
constexpr int kMaxSvgRanks = 128;

constexpr int kShareLanes = 32;
constexpr int kShareSlices = 440;
constexpr int kListedLabels = 64;

/// This grey has a contrast above 4 with both white and black.
constexpr std::string_view kInk = "#757d87";
/// For each pass, a rank's first, third, ... stage and then its second, fourth, ...
constexpr std::array<std::array<std::string_view, 2>, kAllPasses.size()> kFills{{
    {"#2f6fd0", "#9cc3f7"},
    {"#12805c", "#86d9b6"},
    {"#b85c00", "#f7c37e"},
    {"#8250c8", "#cdb4f2"},
}};
constexpr std::array<std::string_view, 2> kInkOnFill{"#ffffff", "#1b1f24"};

std::string_view fill_of(Pass pass, int slot = 0) {
  return kFills.at(static_cast<size_t>(pass)).at(slot % 2);
}

/// `text` must be printable.
std::string escape_xml(std::string_view text) {
  constexpr std::string_view kSpecial = "<>&\"'";
  constexpr std::array kEntities{"&lt;", "&gt;", "&amp;", "&quot;", "&apos;"};
  std::string escaped;
  for (const char c : text) {
    const size_t index = kSpecial.find(c);
    escaped += index == std::string_view::npos ? std::string_view(&c, 1) : kEntities.at(index);
  }
  return escaped;
}

/// As `concat`, but the program's locale cannot put a comma in a coordinate.
template <class... Parts>
std::string markup(const Parts&... parts) {
  std::ostringstream out;
  out.imbue(std::locale::classic());
  (out << ... << parts);
  return out.str();
}

double pixels(double length) { return std::round(length * 100) / 100; }

/// `content` and `style` must be escaped, as must those of `svg_rect`.
std::string svg_text(double x, double y, std::string_view content, std::string_view style = "") {
  return markup("<text x='", pixels(x), "' y='", y, '\'', style, '>', content, "</text>\n");
}

std::string svg_rect(double x, double y, double width, double height, std::string_view style) {
  return markup("<rect x='", pixels(x), "' y='", y, "' width='", pixels(width), "' height='",
                height, "' ", style, "/>");
}

std::string idle_style() { return markup("fill='", kInk, "' fill-opacity='0.16'"); }

/// How times are written: in the unit that suits the step.
struct ShownUnit {
  double factor = 1;
  std::string_view suffix;

  [[nodiscard]] std::string operator()(double time) const { return markup(time * factor, suffix); }
};

ShownUnit shown_unit(TimeUnit unit, double step) {
  if (unit == TimeUnit::none) return {};
  const double micro = microseconds_in(unit);
  if (step * micro >= 1e6) return {micro / 1e6, " s"};
  return step * micro >= 1e3 ? ShownUnit{micro / 1e3, " ms"} : ShownUnit{micro, " \u00b5s"};
}

/// 1, 2 or 5 times a power of ten, giving at most 12 ticks.
double tick_spacing(double length) {
  const double power = std::pow(10, std::floor(std::log10(length / 12)));
  for (const double multiple : {1, 2, 5}) {
    if (length <= 12 * multiple * power) return multiple * power;
  }
  return 10 * power;
}

double width_for(size_t characters) { return (characters * kCharacterWidth) + 3; }

/// Draws from the top down.
class SvgDrawing {
 public:
  SvgDrawing(const Schedule& schedule, const Timeline& timeline, const TraceOptions& options)
      : schedule_(schedule),
        text_(trace_text("trace", schedule, options)),
        timeline_(drawable("trace", schedule, timeline)),
        unit_(shown_unit(options.unit, timeline_.step)),
        objective_(options.objective),
        memory_(options.memory),
        slots_(stage_slots(schedule)) {
    fit_plot();
  }

  std::string draw() && {
    draw_heading();
    const int lanes = boxes_ ? schedule_.ranks() : std::min(schedule_.ranks(), kShareLanes);
    for (int lane = 0; lane < lanes; ++lane) {
      draw_lane(lane * schedule_.ranks() / lanes, ((lane + 1) * schedule_.ranks() / lanes) - 1);
    }
    draw_axis();
    draw_key();
    if (!memory_.empty()) draw_memory();
    draw_labels();
    const int width = left_ + plot_ + (3 * kEdge);
    return markup("<svg xmlns='http://www.w3.org/2000/svg' width='", width, "' height='", y_,
                  "' viewBox='0 0 ", width, ' ', y_, "' fill='", kInk,
                  "' font-family='Helvetica, Arial, sans-serif' font-size='12'>\n<title>",
                  escape_xml(text_.title), "</title>\n", body_, "</svg>\n");
  }

 private:
  /// Widens the plot until a typical box has room for its micro-batch.
  void fit_plot() {
    const double typical = timeline_.step > 0 ? typical_duration(timeline_) / timeline_.step : 1;
    const size_t digits = markup(schedule_.microbatches() - 1).size();
    boxes_ = count_actions(schedule_) <= kMaxSvgBoxes && schedule_.ranks() <= kMaxSvgRanks &&
             typical * kWidestPlot >= kThinnestBox;
    const double wanted = boxes_ ? std::ceil(width_for(digits) / typical) + 1 : 0;
    plot_ = static_cast<int>(std::clamp<double>(wanted, kNarrowestPlot, kWidestPlot));
    full_names_ = typical * plot_ >= width_for(markup(schedule_.stages() - 1).size() + 2 + digits);
    const size_t rank_digits = markup(schedule_.ranks() - 1).size();
    const bool grouped = !boxes_ && schedule_.ranks() > kShareLanes;
    left_ = kEdge + static_cast<int>(width_for(grouped ? 7 + (2 * rank_digits) : 5 + rank_digits));
  }

  [[nodiscard]] double x_of(double time) const {
    return left_ + (timeline_.step > 0 ? time / timeline_.step * plot_ : 0);
  }

  void draw_heading() {
    const bool by_span = objective_ == Objective::span;
    std::string figures =
        markup(counted(schedule_.ranks(), "rank"), ", ", counted(schedule_.stages(), "stage"), ", ",
               counted(schedule_.microbatches(), "micro-batch"), " \u00b7 ",
               by_span ? "span " : "step ", unit_(timeline_.length(objective_)), " \u00b7 bubble ",
               std::fixed, std::setprecision(1), 100 * timeline_.bubble(objective_), '%');
    if (timeline_.peak_memory > 0) figures += markup(" \u00b7 peak memory ", timeline_.peak_memory);
    body_ += svg_text(kEdge, 22, escape_xml(printable(text_.title, 90)),
                      " font-size='16' font-weight='bold'");
    body_ += svg_text(kEdge, 42, figures, " font-size='13'");
  }

  void draw_lane(int first, int last) {
    body_ +=
        svg_text(kEdge, y_ + 17,
                 first == last ? markup("rank ", first) : markup("ranks ", first, "\u2013", last));
    body_ += svg_rect(left_, y_, plot_, kLaneHeight, idle_style()) + '\n';
    if (boxes_) {
      for (size_t index = 0; const Action& action : schedule_.actions(first)) {
        draw_box(action, timeline_.ranks[first].intervals[index++]);
      }
    } else {
      draw_shares(slice_time(schedule_, timeline_, first, last, kShareSlices));
    }
    y_ += kLanePitch;
  }

  void draw_box(const Action& action, const Interval& interval) {
    const double x = x_of(interval.start);
    const double width = x_of(interval.end) - x;
    const double gap = std::min(1.0, width / 8);
    const int slot = slots_[action.stage];
    body_ += markup("<g><title>", tooltip(action, interval), "</title>",
                    svg_rect(x + (gap / 2), y_, width - gap, kLaneHeight,
                             markup("rx='2' fill='", fill_of(action.pass, slot), '\'')));
    const std::string name = full_names_ ? markup(action) : markup(action.microbatch);
    if (width >= width_for(name.size())) {
      body_ += svg_text(x + (width / 2), y_ + 17, name,
                        markup(" text-anchor='middle' fill='", kInkOnFill.at(slot % 2), '\''));
    }
    body_ += "</g>\n";
  }

  [[nodiscard]] std::string tooltip(const Action& action, const Interval& interval) const {
    const std::string& label = text_.labels[action.stage];
    return markup(action, ": ", unit_(interval.start), " to ", unit_(interval.end),
                  label.empty() ? "" : ", ", escape_xml(label));
  }

  /// Stacks the passes by painting the sum of all four, then of the first three, and so on.
  void draw_shares(const std::vector<PassShares>& slices) {
    for (size_t count = kAllPasses.size(); count > 0; --count) {
      const auto present = [&](const PassShares& shares) { return shares[count - 1] > 0; };
      if (std::ranges::none_of(slices, present)) continue;
      body_ += markup("<path fill='", fill_of(kAllPasses.at(count - 1)), "' d='",
                      outline(slices, count), "'/>\n");
    }
  }

  /// The area under the sum of the first `count` shares.
  [[nodiscard]] std::string outline(const std::vector<PassShares>& slices, size_t count) const {
    const int floor = y_ + kLaneHeight;
    std::string path = markup('M', left_, ' ', floor);
    double level = 0;
    for (int slice = 0; slice < kShareSlices; ++slice) {
      const double sum = std::accumulate(slices[slice].begin(), slices[slice].begin() + count, 0.0);
      const double height = std::round(sum * kLaneHeight * 4) / 4;
      if (height != std::exchange(level, height)) {
        path += markup('H', left_ + (slice * plot_ / kShareSlices), 'V', floor - height);
      }
    }
    return path + markup('H', left_ + plot_, 'V', floor, 'Z');
  }

  void draw_axis() {
    const double spacing = tick_spacing(timeline_.step * unit_.factor) / unit_.factor;
    const int last =
        std::isnormal(spacing) ? static_cast<int>(timeline_.step / spacing + 1e-9) : -1;
    for (int tick = 0; tick <= last; ++tick) {
      const double x = x_of(tick * spacing);
      body_ += svg_rect(x - 0.5, y_ - 2, 1, 5, "");
      body_ += svg_text(x, y_ + 16, unit_(tick * spacing), " text-anchor='middle'");
    }
    y_ += 32;
  }

  [[nodiscard]] bool uses(Pass pass) const {
    return std::ranges::any_of(schedule_.rows(), [&](const std::vector<Action>& row) {
      return std::ranges::find(row, pass, &Action::pass) != row.end();
    });
  }

  [[nodiscard]] std::string key_note() const {
    if (!boxes_) return "Heights show each pass's share of the time.";
    const std::string note =
        full_names_ ? "2F3 is stage 2, F, micro-batch 3." : "Numbers are micro-batches.";
    const int most_slot = std::ranges::max(slots_);
    if (most_slot > 1) return note + " Pale is every second stage of a rank.";
    return most_slot == 1 ? note + " Pale is a rank's second stage." : note;
  }

  void draw_key() {
    double x = left_;
    const auto entry = [&](const std::string& style, const std::string& name) {
      body_ += svg_rect(x, y_, 12, 12, "rx='2' " + style) + svg_text(x + 17, y_ + 10, name);
      x += 34 + (name.size() * 5.5);
    };
    for (const Pass pass : kAllPasses) {
      if (!uses(pass)) continue;
      entry(markup("fill='", fill_of(pass), '\''), markup(letter(pass), ' ', pass_name(pass)));
    }
    entry(idle_style(), "idle");
    body_ += svg_text(left_ + plot_, y_ + 10, key_note(), " text-anchor='end'");
    y_ += kLinePitch + kEdge;
  }

  [[nodiscard]] std::int64_t bytes_of(int rank) const {
    std::int64_t bytes = 0;
    for (const MemoryPart& part : memory_) bytes += part.bytes.at(rank);
    return bytes;
  }

  void draw_memory() {
    constexpr int kRoomForTotal = 70;
    const auto style = [](size_t part) {
      return markup("fill='", kFills.at(part % kFills.size())[1], '\'');
    };
    std::int64_t most = 1;
    for (int rank = 0; rank < schedule_.ranks(); ++rank) most = std::max(most, bytes_of(rank));
    const double scale = (plot_ - kRoomForTotal) / static_cast<double>(most);
    draw_line("Peak memory");
    for (int rank = 0; rank < std::min(schedule_.ranks(), kMaxSvgRanks); ++rank) {
      body_ += svg_text(kEdge, y_ + 11, markup("rank ", rank));
      double x = left_;
      for (size_t part = 0; part < memory_.size(); ++part) {
        const double width = scale * static_cast<double>(memory_[part].bytes[rank]);
        body_ += svg_rect(std::exchange(x, x + width), y_, width, 14, style(part));
      }
      body_ += svg_text(x + 6, y_ + 11, in_bytes(bytes_of(rank)));
      y_ += kLinePitch;
    }
    double x = left_;
    for (size_t part = 0; part < memory_.size(); ++part) {
      const std::string kind = printable(memory_[part].kind, 40);
      body_ += svg_rect(x, y_ + 4, 12, 12, "rx='2' " + style(part)) +
               svg_text(x + 17, y_ + 14, escape_xml(kind));
      x += 34 + (kind.size() * 5.5);
    }
    y_ += kLinePitch + (2 * kEdge);
  }

  void draw_labels() {
    int listed = 0;
    for (int stage = 0; stage < schedule_.stages(); ++stage) {
      if (text_.labels[stage].empty() || ++listed > kListedLabels) continue;
      draw_line(markup("stage ", stage, ", rank ", schedule_.rank_of(stage), ": ",
                       escape_xml(printable(text_.labels[stage], 110))));
    }
    if (listed > kListedLabels) draw_line(markup("and ", listed - kListedLabels, " more"));
  }

  void draw_line(const std::string& content) {
    body_ += svg_text(left_, y_ + 10, content);
    y_ += kLinePitch;
  }

  const Schedule& schedule_;
  TraceText text_;
  Timeline timeline_;
  ShownUnit unit_;
  Objective objective_;
  const std::vector<MemoryPart>& memory_;
  std::vector<int> slots_;
  /// A box per action, or else shares of time.
  bool boxes_ = true;
  /// A box says `2F3`, or else `3`.
  bool full_names_ = false;
  int left_ = 0;
  int plot_ = 0;
  int y_ = kLanesTop;
  std::string body_;
};

}  // namespace

std::string draw_svg(const Schedule& schedule, const Timeline& timeline,
                     const TraceOptions& options) {
  return SvgDrawing(schedule, timeline, options).draw();
}

}  // namespace headrace::schedule
