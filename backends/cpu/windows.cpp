// Depthwise convolution and pooling, on channels-last input with no padded copy. A task makes some
// lines of the output, each in runs of pixels whose windows meet the border in the same way.
#include "epilogue.h"
#include "ir/builder.h"
#include "operand.h"
#include "tactics.h"

namespace tempra::cpu {
namespace {

/// The pixels that go through the epilogue together hold about this many floats.
constexpr int64_t kTileFloats = 4096;

/// One spatial axis.
struct Slide {
  int64_t input;
  int64_t output;
  int64_t window;
  int64_t stride;
  int64_t dilation;
  int64_t before;
  int64_t step;  ///< In the input's memory.

  int64_t start(int64_t pixel) const { return pixel * stride - before; }
  /// The places in the pixel's window that lie inside the input, as a half-open range.
  std::pair<int64_t, int64_t> inside(int64_t pixel) const {
    int64_t first = divide_up(std::max<int64_t>(-start(pixel), 0), dilation);
    int64_t end = divide_up(std::max<int64_t>(input - start(pixel), 0), dilation);
    return {first, std::min(end, window)};
  }
};

/// Neighbouring pixels of a line, with the same places inside.
struct Run {
  int64_t pixel;
  int64_t pixels;
  std::pair<int64_t, int64_t> inside;
};

struct Runner {
  void operator()(const Launch& launch) const {
    launch.parallel(tasks, [&](int64_t task, int member) {
      Part own(lines, tasks, task);
      for (int64_t line = own.begin; line < own.begin + own.size; ++line) {
        make_line(launch, member, line);
      }
    });
  }

  void make_line(const Launch& launch, int member, int64_t line) const {
    const Slide& last = slides.back();
    int64_t weight_step = round_up(channels, simd().lanes);
    // First the taps along the other axes, which the whole line shares.
    Tap* shared = launch.at<Tap>(taps, member);
    shared[0] = {0, 0};
    int64_t count = 1;
    int64_t rest = line;
    int64_t weights_apart = weight_step * last.window;
    for (size_t axis = slides.size() - 1; axis-- > 0;) {
      const Slide& slide = slides[axis];
      int64_t pixel = rest % slide.output;
      rest /= slide.output;
      auto [first, end] = slide.inside(pixel);
      for (int64_t place = end; place-- > first;) {
        int64_t input = (slide.start(pixel) + place * slide.dilation) * slide.step;
        for (int64_t i = 0; i < count; ++i) {
          shared[(place - first) * count + i] = {shared[i].input + input,
                                                 shared[i].weight + place * weights_apart};
        }
      }
      count *= std::max<int64_t>(end - first, 0);
      weights_apart *= slide.window;
    }

    WindowRun work{.pixel_step = last.stride * last.step,
                   .weights = weights ? weights->data<float>(launch) : nullptr,
                   .taps = shared + count,
                   .channels = channels};
    for (const Run& run : runs) {
      Tap* tap = shared + count;
      for (int64_t i = 0; i < count; ++i) {
        for (int64_t place = run.inside.first; place < run.inside.second; ++place) {
          *tap++ = {shared[i].input + place * last.dilation * last.step,
                    shared[i].weight + place * weight_step};
        }
      }
      Rect rect = {line * last.output + run.pixel, run.pixels, 0, channels};
      work.input =
          image.data<float>(launch) + rest * image.strides[0] + last.start(run.pixel) * last.step;
      work.taps_end = tap;
      work.pixels = run.pixels;
      work.sink = outlet.open(launch, member, rect);
      function(work);
      outlet.close(launch, member, rect, work.sink);
    }
  }

  WindowFunction function;
  Array image;
  std::optional<Array> weights;
  int64_t channels;
  int64_t lines;
  int64_t tasks;
  std::vector<Slide> slides;
  std::vector<Run> runs;
  Area taps;
  Outlet outlet;
};

class WindowKernel : public Kernel {
 public:
  WindowKernel(const sdk::Region& region, const ir::Node& anchor)
      : Kernel(region),
        anchor_(anchor),
        image_(Operand::along(graph_, anchor.inputs[0], 1)),
        epilogue_(graph_, anchor, 1) {
    if (anchor.op == ir::Op::window_reduce) {
      window_ = anchor.dims("window");
      function_ = anchor.reduction() == ir::Reduction::max ? simd().window_max : simd().window_sum;
      return;
    }
    const Shape& filters = graph_.shape(anchor.inputs[1]);
    window_.assign(filters.begin() + 2, filters.end());
    weights_.emplace(region, anchor.inputs[1], 0, [](const Ints& shape, const Ints& strides) {
      Matrices result{{}, {}, 1, 0, shape[0], strides[0]};
      for (size_t i = 2; i < shape.size(); ++i) result.taps.add(shape[i], strides[i]);
      return result;
    });
  }

  sdk::Packing packing(uint32_t input) const override {
    return weights_ ? weights_->packing(input) : sdk::Packing{};
  }
  void pack(uint32_t input, sdk::Weights from, void* to) const override {
    weights_->pack(from[input], to);
  }

  void plan(Schedule& schedule) const override {
    Ints input = schedule.sizes(graph_.shape(anchor_.inputs[0]));
    Ints output = schedule.sizes(graph_.shape(anchor_.output()));
    ir::Sliding sliding = ir::Sliding::of(anchor_);
    Runner runner{function_, image_.bind(schedule)};
    if (weights_) runner.weights = weights_->bind(schedule);
    runner.channels = output[1];
    runner.lines = element_count(output) / output[1] / output.back();
    for (size_t i = 0; i < window_.size(); ++i) {
      runner.slides.push_back({input[i + 2], output[i + 2], schedule.size(window_[i]),
                               sliding.strides[i], sliding.dilations[i],
                               schedule.size(sliding.before[i]), runner.image.strides[i + 2]});
    }
    int64_t padded = round_up(runner.channels, simd().lanes);
    int64_t tile_floats = std::max(kTileFloats, 4 * padded);
    int64_t most_pixels = tile_floats / padded / 4 * 4;
    for (int64_t pixel = 0; pixel < output.back(); ++pixel) {
      auto inside = runner.slides.back().inside(pixel);
      std::vector<Run>& runs = runner.runs;
      if (runs.empty() || runs.back().inside != inside || runs.back().pixels == most_pixels) {
        runs.push_back({pixel, 0, inside});
      }
      ++runs.back().pixels;
    }
    int64_t taps = schedule.size(product(window_));
    runner.tasks =
        std::min(runner.lines, schedule.tasks_for_terms(element_count(output) * taps / 8));
    runner.taps = schedule.reserve_for_each_thread((2 * taps + 1) * int64_t{sizeof(Tap)});
    runner.outlet = epilogue_.bind(schedule, tile_floats, false);
    schedule.add(std::move(runner));
  }

 private:
  const ir::Node& anchor_;
  Operand image_;
  Epilogue epilogue_;
  Shape window_;
  WindowFunction function_ = simd().depthwise;
  std::optional<Panels> weights_;
};

}  // namespace

void offer_windows(const sdk::Region& region, const ir::Node& anchor, Offers& offers) {
  bool pools = anchor.op == ir::Op::window_reduce;
  if (!pools) {
    if (anchor.op != ir::Op::conv) return;
    const Shape& filters = region.graph.shape(anchor.inputs[1]);
    if (filters[1] != 1 || filters[0] != anchor.integer("groups")) return;
  }
  offers.push_back({pools ? "pool" : "depthwise",
                    [&] { return std::make_unique<WindowKernel>(region, anchor); },
                    !has_channels_last(region.graph, anchor)});
}

}  // namespace tempra::cpu
